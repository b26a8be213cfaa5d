"""The Pivot operator. The last key labels the columns and the other keys label the rows, both in sorted order."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from jobdsl.compute.take import take_or_fill
from jobdsl.query.batches import Batch
from jobdsl.query.column_names import make_unique_name
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.execute.streams import Stream, execute_plan, materialize_plan
from jobdsl.query.expressions import decompose_expression, has_column_references, needs_grid
from jobdsl.query.group_evaluation import GroupEvaluator, PerRow
from jobdsl.query.plan.nodes import Pivot
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import (
    Column,
    Groups,
    Matrix,
    Value,
    as_column,
    as_vector,
    check_size,
    format_scalar,
)
from jobdsl.values.column_matching import rename_case_collisions
from jobdsl.values.factorize import group_rows_sorted


def _factorize_keys(keys: Sequence[Column]) -> tuple[list[Column], np.ndarray]:
    """Return the distinct values of `keys` in sorted order, and each row's index into them."""
    groups = group_rows_sorted(keys)
    return [key.take(groups.first) for key in keys], groups.codes


class _Grid:
    """The cells of a pivot table, numbered in column-major order."""

    def __init__(self, keys: Sequence[SelectItem], batch: Batch, scope: QueryScope) -> None:
        self.batch, self.scope = batch, scope
        *row_keys, column_key = (Evaluator(batch, scope).evaluate_column(key.node) for key in keys)
        self.row_keys, rows = _factorize_keys(row_keys)
        [self.column_keys], columns = _factorize_keys([column_key])
        self.height, self.width = len(self.row_keys[0]), len(self.column_keys)
        size = check_size(self.height * self.width, 24)
        self.all_cells = Groups(columns * np.int32(self.height) + rows, size)

    def evaluate(self, node: n.Node) -> Value:
        """Evaluate `node`. Fill functions and row reductions apply to the matrix, and their arguments to each cell."""
        if not has_column_references(node, self.batch):
            return Evaluator(self.batch, self.scope).evaluate(node)
        operation = decompose_expression(node, self.scope)
        if operation and not operation.is_aggregate and needs_grid(node, self.scope):
            return operation([self.evaluate(part) for part in operation.parts])
        return Matrix(as_vector(self.evaluate_cells(node)), self.height, self.width)

    def evaluate_cells(self, node: n.Node) -> Column:
        """Evaluate `node` per cell. If it is not an aggregate, a cell with several rows takes the last value."""
        if self.batch.find_slot(node) is not None:
            return Evaluator(self.batch, self.scope).evaluate_column(node).take(self.all_cells.last)
        groups, group_codes = self._occupied
        evaluator = GroupEvaluator(self.batch, groups, self.scope)
        result = evaluator.evaluate(node)
        column = (
            result.value.take(groups.last) if isinstance(result, PerRow) else evaluator.to_group_column(result, node)
        )
        return column.take(group_codes)

    @cached_property
    def _occupied(self) -> tuple[Groups, np.ndarray]:
        """The groups of the non-empty cells, and each cell's index among them or -1."""
        cells = self.all_cells
        is_occupied = cells.sizes > 0
        group_codes = np.where(is_occupied, is_occupied.cumsum(dtype=np.int32) - 1, -1)
        if is_occupied.all():
            return cells, group_codes
        groups = Groups(take_or_fill(group_codes, cells.codes), int(is_occupied.sum()))
        groups.sizes = cells.sizes[is_occupied]
        return groups, group_codes

    def evaluate_columns(self, node: n.Node) -> list[Column] | Column:
        """Evaluate `node` to one column per value of the last key, or to a single column if it is a row reduction."""
        if needs_grid(node, self.scope):
            value = self.evaluate(node)
            return list(value.columns) if isinstance(value, Matrix) else as_column(value, self.height)
        cells = self.evaluate_cells(node)
        return [
            cells.slice(column_index * self.height, (column_index + 1) * self.height)
            for column_index in range(self.width)
        ]


def execute_pivot_matrix(plan: Pivot, scope: QueryScope) -> Value:
    """Execute `plan` for `exec`, which returns a labelled matrix."""
    grid = _Grid(plan.keys, materialize_plan(plan.source, scope), scope)
    value = grid.evaluate(plan.items[0].node)
    if not isinstance(value, Matrix):
        return value
    return Matrix(value.values, value.rows, value.cols, as_vector(grid.row_keys[0]), as_vector(grid.column_keys))


@execute_plan.register
def execute_pivot(plan: Pivot, scope: QueryScope) -> Stream:
    grid = _Grid(plan.keys, materialize_plan(plan.source, scope), scope)
    items = plan.items
    names = [key.names[0] for key in plan.keys[:-1]]
    columns = list(grid.row_keys)
    labels = [format_scalar(key) or "NULL" for key in grid.column_keys]
    for node, (name, *_) in items:
        item_columns = grid.evaluate_columns(node)
        if isinstance(item_columns, Column):
            names.append(name)
            columns.append(item_columns)
        else:
            names.extend(labels if len(items) == 1 else (f"{name}_{label}" for label in labels))
            columns.extend(item_columns)
    unique_names: dict[str, str] = {}
    for name in rename_case_collisions(names):
        unique_name = make_unique_name(name, unique_names)
        unique_names[unique_name.lower()] = unique_name
    yield Batch.from_columns(list(unique_names.values()), columns)
