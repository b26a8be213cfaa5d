"""Evaluation of a query's expressions per group of rows.

The semantics are always those of one evaluation per group. Operators, and built-ins that have a grouped implementation,
are vectorized over all groups; only other calls, such as user-defined functions, run in a loop.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator, broadcast_to_column, to_condition_mask
from jobdsl.query.expressions import (
    Application,
    compute_structural_key,
    decompose_expression,
    has_column_references,
    is_count_star,
    is_shared,
)
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values import (
    DOUBLE,
    INT,
    Column,
    Function,
    Groups,
    Tuple,
    Value,
    Vector,
    as_column,
    concat,
    copy_value,
    get_size,
    is_scalar,
    pack_column,
)


class Constant(NamedTuple):
    """One value, the same in every group."""

    value: Value


class PerGroup(NamedTuple):
    """A column with an item for each group."""

    value: Column


class PerRow(NamedTuple):
    """A column with an item for each row."""

    value: Column


class Irregular(NamedTuple):
    """A value of any form for each group."""

    values: list[Value]


Regular = Constant | PerGroup | PerRow
Result = Regular | Irregular


class GroupEvaluator:
    """Evaluates expressions per group. `key_columns` maps each group key's structural key to its value per group."""

    def __init__(
        self, batch: Batch, groups: Groups, scope: QueryScope, key_columns: dict[Hashable, Column] | None = None
    ) -> None:
        self.batch, self.groups, self.scope = batch, groups, scope
        self.key_columns = key_columns or {}
        self.aliases: dict[str, Result] = {}
        self._batch_evaluator = Evaluator(batch, scope)
        self._shared_results: dict[tuple[int, bool], Result] = {}
        self._group_ordered_cache: dict[int, tuple[Column, Column]] = {}

    def evaluate(self, node: n.Node, resolve_keys: bool = True) -> Result:
        """Evaluate `node` for every group.

        If `resolve_keys`, a group key is one value per group, as in `sym + "!"`. Otherwise it is a column, as inside
        `count(sym)`.
        """
        if not is_shared(node):
            return self._compute_result(node, resolve_keys)
        cache_key = id(node), resolve_keys and bool(self.key_columns)
        if cache_key not in self._shared_results:
            self._shared_results[cache_key] = self._compute_result(node, resolve_keys)
        return self._shared_results[cache_key]

    def _compute_result(self, node: n.Node, resolve_keys: bool) -> Result:
        if resolve_keys and self.key_columns and (key := compute_structural_key(node, self.batch)) in self.key_columns:
            return PerGroup(self.key_columns[key])
        if self.batch.find_slot(node) is not None:
            return PerRow(self._batch_evaluator.evaluate_column(node))
        if isinstance(node, n.Name) and node.name.lower() in self.aliases:
            return self.aliases[node.name.lower()]
        if is_count_star(node):
            return PerGroup(Vector(INT, self.groups.sizes))
        if not self._may_vary(node):
            return Constant(self._batch_evaluator.evaluate(node))
        if isinstance(node, n.Query) or (not (resolve_keys and self.key_columns) and self._is_arithmetic(node)):
            return PerRow(self._batch_evaluator.evaluate_column(node))
        if operation := decompose_expression(node, self.scope):
            return self._apply(operation, resolve_keys)
        return self._compile(node)

    def _is_arithmetic(self, node: n.Node) -> bool:
        names = (part.name.lower() for part in n.walk(node) if isinstance(part, n.Name))
        return self._batch_evaluator.is_arithmetic(node) and not any(
            name in self.aliases and self.batch.get(name) is None for name in names
        )

    def _may_vary(self, node: n.Node) -> bool:
        if has_column_references(node, self.batch):
            return True
        return bool(self.aliases) and any(
            isinstance(part, n.Name) and part.name.lower() in self.aliases for part in n.walk(node)
        )

    def _apply(self, operation: Application, resolve_keys: bool) -> Result:
        results = [self.evaluate(part, resolve_keys and operation.is_elementwise) for part in operation.parts]
        parts = [part for part in results if not isinstance(part, Irregular)]
        result = self._apply_vectorized(operation, parts) if len(parts) == len(results) else None
        return result or self.map_groups(lambda *values: operation(values), results)

    def _apply_vectorized(self, operation: Application, parts: Sequence[Regular]) -> Result | None:
        """Apply `operation` to all groups in one call. Return None if it must be called per group."""
        kinds = set(map(type, parts))
        constants = {part_index: part.value for part_index, part in enumerate(parts) if isinstance(part, Constant)}
        if kinds == {Constant}:
            return Constant(operation([part.value for part in parts]))
        if operation.is_rowwise(constants):
            if PerRow not in kinds:
                return PerGroup(as_column(operation([part.value for part in parts]), self.groups.count))
            values = [self._broadcast_to_rows(part) if isinstance(part, PerGroup) else part.value for part in parts]
            return PerRow(as_column(operation(values), self.batch.size))
        function, groups = operation.function, self.groups
        if PerGroup in kinds or any(isinstance(x, Column) for x in constants.values()):
            return None
        if not isinstance(function, Function):
            return None
        if function.is_aggregate:
            column = operation([part.value for part in parts], partial(function.call_grouped, groups))
            return PerGroup(column) if isinstance(column, Column) else None
        values = [self._order_by_group(part.value) if isinstance(part, PerRow) else part.value for part in parts]
        column = operation(values, partial(function.call_grouped, groups.to_contiguous()))
        if isinstance(column, tuple):
            group_values = zip(
                *(self._iterate_group_values(self._restore_row_order(part)) for part in column), strict=True
            )
            return Irregular(list(map(Tuple, group_values))) if groups.count else None
        return self._restore_row_order(column) if isinstance(column, Column) else None

    def _compile(self, node: n.Node) -> Result:
        """Compile `node` and call it per group, with that group's slice of each column that it may reference."""
        bindings: dict[str, Result] = {}
        for part in n.walk(node):
            if isinstance(part, n.Star):
                bindings["*"] = PerRow(as_column(self.batch.get("*")))
            elif isinstance(part, n.Attribute) and self.batch.find_slot(part) is not None:
                bindings[f"{unparse(part.target)}.{part.name}"] = self.evaluate(part, resolve_keys=False)
            elif isinstance(part, n.Name) and self._may_vary(part):
                bindings[part.name] = self.evaluate(part, resolve_keys=False)
        evaluate = self.scope.compile(node)
        return self.map_groups(
            lambda *values: evaluate(dict(zip(bindings, values, strict=True))), list(bindings.values())
        )

    def map_groups(self, function: Callable[..., Value], parts: Sequence[Result]) -> Result:
        """Call `function` once per group, with that group's value of each of `parts`."""
        if not self.groups.count:
            return self._infer_empty_result(function, parts)
        results = [function(*values) for values in zip(*map(self._iterate_group_values, parts), strict=False)]
        if all(map(is_scalar, results)):
            return PerGroup(pack_column(results))
        columns = [result for result in results if isinstance(result, Column)]
        if list(map(len, columns)) == self.groups.sizes.tolist():
            return self._restore_row_order(concat(columns))
        return Irregular(results)

    def _infer_empty_result(self, function: Callable[..., Value], parts: Sequence[Result]) -> Result:
        """Return an empty result, typed by calling `function` on zero rows, or DOUBLE if that call fails."""
        regular = (part for part in parts if not isinstance(part, Irregular))  # with zero groups, no part is irregular
        try:
            value = function(*(part.value.item(0) if isinstance(part, PerGroup) else part.value for part in regular))
        except Error:
            value = Vector.full(DOUBLE, 0)
        return (PerGroup if is_scalar(value) else PerRow)(as_column(value).slice(0, 0))

    def _iterate_group_values(self, result: Result) -> Iterator[Value]:
        if isinstance(result, Constant):
            return itertools.repeat(result.value, self.groups.count)
        if isinstance(result, PerRow):
            column = self._order_by_group(result.value)
            return itertools.starmap(column.slice, itertools.pairwise(self.groups.offsets.tolist()))
        return iter(result.values if isinstance(result, Irregular) else result.value)

    def _order_by_group(self, column: Column) -> Column:
        if id(column) not in self._group_ordered_cache:
            self._group_ordered_cache[id(column)] = column, self.groups.arrange(column)
        return self._group_ordered_cache[id(column)][1]

    def _restore_row_order(self, arranged: Column) -> Result:
        column = self.groups.restore(arranged)
        self._group_ordered_cache[id(column)] = column, arranged
        return PerRow(column)

    def _broadcast_to_rows(self, result: PerGroup) -> Column:
        return result.value.take(self.groups.codes)

    def to_row_column(self, result: Result, node: n.Node) -> Column:
        """Return `result` with one item per row. A per-group value is broadcast to the rows of its group."""
        if isinstance(result, PerRow):
            return result.value
        if isinstance(result, PerGroup):
            return self._broadcast_to_rows(result)
        if isinstance(result, Constant) and not isinstance(result.value, Column):
            return broadcast_to_column(result.value, self.batch.size, node)
        return self.groups.restore(self.flatten_result(result, self.groups.sizes, node))

    def to_group_column(self, result: Result, node: n.Node) -> Column:
        if isinstance(result, PerGroup):
            return result.value
        if isinstance(result, Constant) and not isinstance(result.value, Column):
            return broadcast_to_column(result.value, self.groups.count, node)
        return self.flatten_result(result, np.ones(self.groups.count, np.intp), node)

    def as_items(self, result: Result) -> Column:
        """Return `result` with one item per group, which is a vector if the group has several values."""
        if isinstance(result, PerGroup):
            return result.value
        return Tuple([copy_value(group_value) for group_value in self._iterate_group_values(result)], columnar=True)

    def count_group_values(self, result: Result) -> np.ndarray | None:
        """Return the number of values of `result` in each group, or None if it is a scalar per group."""
        if isinstance(result, PerRow):
            return self.groups.sizes
        if isinstance(result, PerGroup) or (isinstance(result, Constant) and not isinstance(result.value, Column)):
            return None
        return np.array(
            [get_size(x) if isinstance(x, Column) else 1 for x in self._iterate_group_values(result)], np.intp
        )

    def flatten_result(self, result: Result, lengths: np.ndarray, node: n.Node) -> Column:
        """Concatenate the values of `result` in group order. Raise `Error` unless group g has `lengths[g]` values."""
        if isinstance(result, PerGroup):
            return result.value.take(np.repeat(np.arange(self.groups.count), lengths))
        if isinstance(result, PerRow) and np.array_equal(lengths, self.groups.sizes):
            return self._order_by_group(result.value)
        chunks = []
        for group_value, length in zip(self._iterate_group_values(result), lengths.tolist(), strict=True):
            chunk = as_column(group_value, length)
            if len(chunk) != length:
                raise Error(f"{unparse(node)} returns {len(chunk)} values for a group, expected {length}.")
            chunks.append(chunk)
        return concat(chunks)

    def evaluate_group_mask(self, condition: n.Node) -> np.ndarray:
        return to_condition_mask(self.to_group_column(self.evaluate(condition), condition), condition)

    def evaluate_row_mask(self, condition: n.Node) -> np.ndarray:
        return to_condition_mask(self.to_row_column(self.evaluate(condition), condition), condition)
