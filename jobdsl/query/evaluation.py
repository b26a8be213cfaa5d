"""Vectorized evaluation of a query's expressions on a batch."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from jobdsl.compute.take import find_true_rows
from jobdsl.compute.threads import map_blocks
from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.decorrelation import decorrelate_subquery, evaluate_decorrelated
from jobdsl.query.expressions import (
    MIRRORED_COMPARISONS,
    check_is_data,
    decompose_expression,
    find_column_references,
    find_outer_references,
    has_column_references,
    is_count_star,
    is_shared,
    make_constant,
    replace_nodes,
)
from jobdsl.query.scope import QueryScope
from jobdsl.query.subqueries import decorrelate_exists, rewrite_for_exists
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values import (
    BOOL,
    VOID,
    Column,
    Function,
    Table,
    Value,
    Vector,
    as_column,
    as_vector,
    copy_value,
    get_size,
    group_rows,
    index_value,
    is_scalar,
    make_integer,
    pack_column,
    typestr,
)
from jobdsl.values.factorize import find_rows

_MIN_ROWS_FOR_BLOCKS = 2**18


class Evaluator:
    """Evaluates expressions on `batch`. A name resolves to a column, then an earlier select item, then a variable.

    Operators and simple calls are interpreted directly, which avoids compilation overhead in short queries.
    """

    def __init__(self, batch: Batch, scope: QueryScope) -> None:
        self.batch, self.scope = batch, scope
        self._shared_results: dict[int, Value] = {}
        self.aliases: dict[str, Value] = {}

    def get(self, name: str) -> Value:
        column = self.batch.get(name)
        return self.aliases.get(name.lower()) if column is None else column

    def __iter__(self) -> Iterator[str]:
        return iter(self.batch)

    def evaluate(self, node: n.Node) -> Value:
        if isinstance(node, n.Constant):
            return node.value if node.identity else copy_value(node.value)
        if (slot := self.batch.find_slot(node)) is not None:
            return self.batch.get_column(slot)
        if not is_shared(node):
            return self._compute_value(node)
        if id(node) not in self._shared_results:
            self._shared_results[id(node)] = self._compute_value(node)
        return self._shared_results[id(node)]

    def _compute_value(self, node: n.Node) -> Value:
        if is_count_star(node):
            return make_integer(self.batch.size)
        subquery = decorrelate_subquery(node, self.batch, self.scope)
        if subquery and (result := evaluate_decorrelated(subquery, self.batch, self.scope)) is not None:
            return result
        match node:
            case n.Name(name) if name.lower() not in self.aliases and name in self.scope.variables:
                return self.scope.lookup(name)
            case n.Query():
                return self._evaluate_subquery(node, _as_operand)
            case n.Call(n.FunctionName("exists"), (n.Query() as query,)):
                return self._evaluate_exists(rewrite_for_exists(query))
        if self.batch.size > _MIN_ROWS_FOR_BLOCKS and self.is_arithmetic(node):
            return self._evaluate_in_blocks(node)
        if self.batch.size > _MIN_ROWS_FOR_BLOCKS and (result := self._evaluate_distinct_symbols(node)) is not None:
            return result
        if operation := decompose_expression(node, self.scope):
            return operation([self._evaluate_argument(part, operation.is_elementwise) for part in operation.parts])
        return self.scope.evaluate(node, self)

    def is_arithmetic(self, node: n.Node) -> bool:
        """Return whether `node` is elementwise over scalars and at least one numeric or temporal column."""
        return has_column_references(node, self.batch) and self._is_elementwise(
            node, lambda x: x.type.dtype.kind != "O"
        )

    def _is_elementwise(self, node: n.Node, accepts: Callable[[Column], bool]) -> bool:
        if (slot := self.batch.find_slot(node)) is not None:
            return accepts(self.batch.get_column(slot))
        if isinstance(node, n.Name):
            is_variable = node.name.lower() not in self.aliases and node.name in self.scope.variables
            return is_variable and is_scalar(self.scope.variables[node.name])
        if isinstance(node, n.Constant):
            return is_scalar(node.value)
        if isinstance(node, n.Pair):
            ends = (self._is_elementwise(end, accepts) for end in n.iter_children(node))
            return not has_column_references(node, self.batch) and all(ends)
        operation = decompose_expression(node, self.scope)
        if operation is None or not operation.is_elementwise or operation.function is index_value:
            return False
        return all(self._is_elementwise(part, accepts) for part in operation.parts)

    def _evaluate_in_blocks(self, node: n.Node) -> Column:
        """Evaluate the arithmetic expression `node` in blocks of rows, in parallel."""
        size = self.batch.size
        view = Batch(self.batch.schema, size, self.batch.get_column)  # its slices are views of the columns
        first = Evaluator(view.slice(0, 1), self.scope).evaluate_column(node)
        if first.type.dtype.kind == "O" and (operation := decompose_expression(node, self.scope)):
            return as_column(operation([self.evaluate(part) for part in operation.parts]))
        data = np.empty(size, first.type.dtype)

        def fill(block: slice) -> None:
            data[block] = as_vector(
                Evaluator(view.slice(block.start, block.stop), self.scope).evaluate_column(node)
            ).data

        map_blocks(fill, size)
        return Vector(first.type, data)

    def _evaluate_distinct_symbols(self, node: n.Node) -> Column | None:
        """Evaluate `node`, such as `sym + venue`, once per distinct combination of its symbol columns.

        Return None if the optimization does not apply.
        """
        slots = {
            slot
            for part in find_column_references(node, self.batch)
            if (slot := self.batch.find_slot(part)) is not None
        }
        if len(slots) < 2 or not self._is_elementwise(node, lambda x: isinstance(x, Vector) and x.is_encoded):
            return None
        groups = group_rows(list(map(self.batch.get_column, slots)))
        if groups.count > self.batch.size // 4:
            return None
        results = Evaluator(self.batch.take(groups.first), self.scope).evaluate_column(node)
        if isinstance(results, Vector) and results.type.is_text:
            results.dictionary_encode()  # so that `take` copies codes instead of strings
        return results.take(groups.codes)

    def _evaluate_argument(self, node: n.Node, is_operand: bool) -> Value:
        """Evaluate a call argument. A subquery's table is unwrapped only if `is_operand`."""
        return self.scope.execute(node) if isinstance(node, n.Query) and not is_operand else self.evaluate(node)

    def evaluate_column(self, node: n.Node) -> Column:
        """Evaluate `node` and broadcast the result to one value per row."""
        return broadcast_to_column(self.evaluate(node), self.batch.size, node)

    def evaluate_mask(self, condition: n.Node) -> np.ndarray:
        return to_condition_mask(self.evaluate_column(condition), condition)

    def _evaluate_exists(self, query: n.Query) -> Value:
        if not (decorrelation := decorrelate_exists(query, self.batch, self.scope)):
            return self._evaluate_subquery(query, lambda result: get_size(result) > 0)
        outer, inner = decorrelation
        return Vector(
            BOOL, find_rows(evaluate_table(inner, self.scope).columns, list(map(self.evaluate_column, outer))) >= 0
        )

    def _evaluate_subquery(self, query: n.Query, finalize: Callable[[Value], Value]) -> Value:
        """Execute `query` and apply `finalize` to its result.

        A correlated subquery runs once per distinct combination of the outer columns that it references.
        """
        references = find_outer_references(query, self.batch)
        if not references:
            return finalize(self.scope.execute(query))
        columns = [self.evaluate_column(reference) for reference in references]
        groups = group_rows(columns)
        results = []
        for row in groups.first.tolist():
            values = {
                id(part): make_constant(column.item(row)) for part, column in zip(references, columns, strict=True)
            }
            result = finalize(self.scope.execute(n.map_children(query, partial(replace_nodes, parts=values))))
            if not is_scalar(result) and get_size(result):
                raise Error(f"A subquery must return 1 value per row, not {get_size(result)}: {unparse(query)}")
            results.append(result if is_scalar(result) else None)
        return pack_column(results).take(groups.codes) if results else Vector.full(VOID, 0)


def evaluate_constant(node: n.Node, scope: QueryScope) -> Value:
    """Evaluate `node`, which references no column."""
    return scope.execute(node) if isinstance(node, n.Query) else Evaluator(Batch.from_row_count(), scope).evaluate(node)


def evaluate_table(node: n.Node, scope: QueryScope) -> Table:
    """Evaluate `node`. Raise `Error` if the result is not a table."""
    table = scope.lookup(node.name) if isinstance(node, n.Name) else evaluate_constant(node, scope)
    if not isinstance(table, Table):
        raise Error(f"A query needs a table, but {unparse(node)} is a {typestr(table)}.")
    return table


def _as_operand(result: Value) -> Value:
    """Convert a one-column table `result` to a vector, or to a scalar if it has one row."""
    if not isinstance(result, Table):
        return result
    if len(result.names) != 1:
        raise Error(f"A subquery in an expression must return one column, not {len(result.names)}.")
    column = result.columns[0]
    return column.item(0) if len(column) == 1 else column


def broadcast_to_column(value: Value, row_count: int, node: n.Node) -> Column:
    """Broadcast `value` to a column. Raise `Error` if it is a vector whose length is not `row_count`."""
    check_is_data(node, value)
    column = as_column(value, row_count)
    if len(column) != row_count:
        raise Error(f"{unparse(node)} returns {len(column)} values for {row_count} rows.")
    return column


def to_condition_mask(column: Column, condition: n.Node) -> np.ndarray:
    """Return `column`, the result of `condition`, as a boolean mask in which null is false."""
    vector = as_vector(column)
    if not (vector.type.is_numeric or vector.type is VOID):
        raise Error(f"A condition must be true or false, but {unparse(condition)} is of type {vector.type}.")
    return vector.to_bool_mask()


def filter_batch(batch: Batch, stages: Iterable[n.Node], scope: QueryScope) -> Batch:
    """Filter `batch` by the `stages` of a where clause. Each stage sees only the rows that passed the earlier ones."""
    mask = None
    for stage in stages:
        if mask is not None and not _should_defer_selection(stage, mask, batch):
            batch = batch.select_rows(find_true_rows(mask))
            mask = None
        stage_mask = Evaluator(batch, scope).evaluate_mask(stage)
        mask = stage_mask if mask is None else mask & stage_mask
    return batch if mask is None else batch.select_rows(find_true_rows(mask))


def _should_defer_selection(stage: n.Node, mask: np.ndarray, batch: Batch) -> bool:
    """Return whether evaluating `stage` on all rows is faster than first selecting the rows in `mask`.

    This is true when `stage` compares a numeric column with a scalar and many rows are selected.
    """
    match stage:
        case n.Binary(operator, left, n.Constant(_, value)) if operator in MIRRORED_COMPARISONS and is_scalar(value):
            slot = batch.find_slot(left)
            return (
                slot is not None
                and batch.get_column(slot).type.dtype.kind != "O"
                and int(np.count_nonzero(mask)) > len(mask) // 10
            )
    return False


class FoldedExpression(NamedTuple):
    """A constant-folded expression. If `is_rowwise`, each result depends on one row, so any batching is valid."""

    node: n.Node
    is_rowwise: bool


def fold_constants(node: n.Node, rows: Batch, scope: QueryScope) -> FoldedExpression:
    """Return `node` with the operands that reference no column of `rows` replaced by their values."""
    result = _fold_node(node, rows, scope)
    is_nonscalar = isinstance(result.node, n.Constant) and not is_scalar(result.node.value)  # a vector spans all rows
    return FoldedExpression(result.node, False) if is_nonscalar else result


def _fold_node(node: n.Node, rows: Batch, scope: QueryScope) -> FoldedExpression:
    if isinstance(node, n.Constant) or rows.find_slot(node) is not None:
        return FoldedExpression(node, True)
    if not has_column_references(node, rows):
        value = Evaluator(rows, scope).evaluate(node)
        return (
            FoldedExpression(node, False)
            if isinstance(value, Function)
            else FoldedExpression(make_constant(value, unparse(node, 20)), True)
        )
    match node:
        case n.Call(n.FunctionName("exists"), (n.Query(),)):
            return FoldedExpression(node, True)
    operation = decompose_expression(node, scope)
    if not operation or not operation.is_elementwise:
        return FoldedExpression(node, False)
    parts = [_fold_node(part, rows, scope) for part in operation.parts]
    constants = {
        part_index: part.node.value for part_index, part in enumerate(parts) if isinstance(part.node, n.Constant)
    }
    replacements = {id(old): new.node for old, new in zip(operation.parts, parts, strict=True)}
    is_unchanged = all(new.node is old for old, new in zip(operation.parts, parts, strict=True))
    is_rowwise = all(part.is_rowwise for part in parts) and operation.is_rowwise(constants)
    return FoldedExpression(node if is_unchanged else replace_nodes(node, replacements), is_rowwise)
