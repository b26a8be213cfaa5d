"""Subquery decorrelation: a subquery that is correlated by equalities runs once for all rows of the outer batch."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jobdsl.compute.take import take_or_fill
from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.expressions import (
    MIRRORED_COMPARISONS,
    find_outer_references,
    get_builtin_name,
    is_count_star,
    iterate_table_names,
    make_constant,
    resolve_callee,
    split_conjuncts,
    strip_alias,
)
from jobdsl.query.scope import QueryScope
from jobdsl.query.subqueries import rewrite_for_exists
from jobdsl.query.totality import ARITHMETIC_OPERATORS, are_exact_key_types, is_scalar_constant, is_total_predicate
from jobdsl.syntax import nodes as n
from jobdsl.values import BOOL, STRING, SYMBOL, Column, Table, Vector, as_vector, cast, concat, group_rows, is_scalar
from jobdsl.values.factorize import find_rows, match_rows
from jobdsl.values.operators import BINARY
from jobdsl.values.sequences import expand_ranges

MAX_PAIRS_PER_CHUNK = 2**21
_AGGREGATES = ("sum", "avg", "min", "max", "count", "first", "last")


class Correlation(NamedTuple):
    """The condition `inner operator outer`, where `outer_slot` is a column of the outer batch."""

    inner: n.Node
    operator: str
    outer_slot: int


class DecorrelatedSubquery(NamedTuple):
    """`query` without its correlations: the equalities `keys` and the other `comparisons`.

    `aggregate` is the select item of a scalar subquery, or None for `exists`.
    """

    query: n.Select
    keys: Sequence[Correlation]
    comparisons: Sequence[Correlation]
    aggregate: n.Node | None


def decorrelate_subquery(node: n.Node, outer: Batch, scope: QueryScope) -> DecorrelatedSubquery | None:
    """Decorrelate `node`, an `exists` call or a scalar subquery on `outer`. Return None if the rule does not apply."""
    match node:
        case n.Call(n.FunctionName("exists"), (n.Select() as subquery,)):
            query, aggregate = rewrite_for_exists(subquery), None
        case n.Select((item,)):
            query, aggregate = node, strip_alias(item)
        case _:
            return None
    if not (isinstance(query, n.Select) and query.source and _is_comma_join(query.source)):
        return None
    if query != n.Select(query.items, query.source, query.where, is_exec=query.is_exec):
        return None
    inner = _InnerNames(set(iterate_table_names(query.source)), scope)
    if aggregate is None and query.items != (n.Star(),):
        return None
    if aggregate is not None and not inner.is_aggregate(aggregate):
        return None
    outer_slots = {id(part): outer.find_slot(part) for part in find_outer_references(query, outer)}
    correlations = []
    stages = []
    for stage in query.where:
        conditions = []
        for part in split_conjuncts(stage):
            if correlation := inner.parse_correlation(part, outer_slots):
                correlations.append(correlation)
            elif is_total_predicate(part, inner.is_operand, scope):
                conditions.append(part)
            else:
                return None
        stages.append(conditions)
    keys = [correlation for correlation in correlations if correlation.operator == "=="]
    comparisons = [correlation for correlation in correlations if correlation.operator != "=="]
    if not keys or (comparisons and aggregate is not None):
        return None
    # An empty first stage stays, because equalities in the first stage become join keys, which match no null.
    where = tuple(n.make_conjunction(stage or [make_constant(True)]) for stage in stages if stage or stages[1:])
    return DecorrelatedSubquery(replace(query, where=where, is_exec=False), keys, comparisons, aggregate)


def _is_comma_join(source: n.Node) -> bool:
    if isinstance(source, n.Join):
        return source.kind == "cross" and all(map(_is_comma_join, n.iter_children(source)))
    return isinstance(strip_alias(source), n.Name)


class _InnerNames(NamedTuple):
    """Classifies the expressions of a subquery that reads `tables`, without knowing their columns."""

    tables: set[n.Node]
    scope: QueryScope

    def is_column(self, node: n.Node) -> bool:
        if isinstance(node, n.Attribute):
            return node.target in self.tables
        return isinstance(node, n.Name) and node.name not in self.scope.variables

    def is_operand(self, node: n.Node) -> bool:
        """Return whether `node` is a column or a scalar."""
        if isinstance(node, n.Name) and node.name in self.scope.variables:
            return is_scalar(self.scope.variables[node.name])
        return self.is_column(node) or is_scalar_constant(node)

    def is_aggregate(self, node: n.Node) -> bool:
        """Return whether `node` is arithmetic on built-in aggregates of columns and on scalar constants."""
        match node:
            case n.Binary(operator, left, right) if operator in ARITHMETIC_OPERATORS:
                operands = [operand for operand in (left, right) if not is_scalar_constant(operand)]
                return bool(operands) and all(map(self.is_aggregate, operands))
            case n.Call(_, (argument,), ()) if get_builtin_name(resolve_callee(node, self.scope)) in _AGGREGATES:
                return is_count_star(node) or self.is_column(argument)
        return False

    def parse_correlation(self, node: n.Node, outer_slots: dict[int, int | None]) -> Correlation | None:
        """Parse `node` as a comparison of an inner column with a node whose `id` is a key of `outer_slots`."""
        if not (isinstance(node, n.Binary) and node.operator in MIRRORED_COMPARISONS):
            return None
        if (slot := outer_slots.get(id(node.right))) is not None and self.is_column(node.left):
            return Correlation(node.left, node.operator, slot)
        if (slot := outer_slots.get(id(node.left))) is not None and self.is_column(node.right):
            return Correlation(node.right, MIRRORED_COMPARISONS[node.operator], slot)
        return None


def evaluate_decorrelated(subquery: DecorrelatedSubquery, outer: Batch, scope: QueryScope) -> Column | None:
    """Return the value of `subquery` for each row of `outer`, or None if it must run once per key instead."""
    correlations = [*subquery.keys, *subquery.comparisons]
    outer_columns = [outer.get_column(correlation.outer_slot) for correlation in correlations]
    outer_keys = outer_columns[: len(subquery.keys)]
    if not all(isinstance(key, Vector) and are_exact_key_types(key.type, key.type) for key in outer_keys):
        return None
    try:
        inner_columns = _select_inner_columns(subquery, outer_keys, scope)
    except Error:
        if outer.size:
            return None  # the correlated execution determines whether the query itself raises
        raise
    inner_keys = inner_columns[: len(outer_keys)]
    if not all(isinstance(column, Vector) for column in (*inner_columns, *outer_columns)) or not all(
        are_exact_key_types(inner_key.type, outer_key.type)
        for inner_key, outer_key in zip(inner_keys, outer_keys, strict=True)
    ):
        return None
    if subquery.aggregate is None:
        return Vector(BOOL, _find_matched_rows(subquery, inner_columns, outer_columns))
    values = inner_columns[-1]
    rows = find_rows(inner_keys, outer_keys)
    if (rows >= 0).all():
        return _as_scalar_type(values.take(rows))
    no_keys = [key.slice(0, 0) for key in outer_keys]
    empty_aggregate = _execute_columns(_restrict_to_keys(subquery, no_keys), scope)[0]
    if empty_aggregate.type is not values.type:
        return None
    return _as_scalar_type(concat([empty_aggregate, values]).take(rows + 1))


def _as_scalar_type(values: Column) -> Column:
    """Return `values` in the type of their scalars: an item of a SYMBOL vector is a STRING."""
    return as_vector(cast(values, STRING)) if values.type is SYMBOL else values


def _restrict_to_keys(subquery: DecorrelatedSubquery, outer_keys: Sequence[Column]) -> n.Select:
    """Return the query of `subquery` with a condition that each inner key is in its column of `outer_keys`."""
    conditions = [
        n.Call(n.FunctionName("in"), (key.inner, make_constant(values.take(group_rows([values]).first), "keys")))
        for key, values in zip(subquery.keys, outer_keys, strict=True)
    ]
    first_stage, later_stages = subquery.query.where[:1], subquery.query.where[1:]
    return replace(subquery.query, where=(n.make_conjunction([*conditions, *first_stage]), *later_stages))


def _select_inner_columns(
    subquery: DecorrelatedSubquery, outer_keys: Sequence[Column], scope: QueryScope
) -> Sequence[Column]:
    """Return the inner keys that occur in `outer_keys`, followed by the compared columns or by the aggregate."""
    nodes = [correlation.inner for correlation in (*subquery.keys, *subquery.comparisons)]
    group_by = tuple(nodes) if subquery.aggregate else ()
    if subquery.aggregate:
        nodes.append(subquery.aggregate)
    items = tuple(n.Alias(node, (f"#{index}",)) for index, node in enumerate(nodes))
    return _execute_columns(replace(_restrict_to_keys(subquery, outer_keys), items=items, group_by=group_by), scope)


def _execute_columns(query: n.Select, scope: QueryScope) -> Sequence[Column]:
    table = scope.execute(query)
    assert isinstance(table, Table)
    return table.columns


def _find_matched_rows(subquery: DecorrelatedSubquery, inner: Sequence[Column], outer: Sequence[Column]) -> np.ndarray:
    """Return a mask of the `outer` rows for which a row of `inner` satisfies all correlations of `subquery`."""
    key_count = len(subquery.keys)
    groups, codes = match_rows(inner[:key_count], outer[:key_count])
    counts = take_or_fill(groups.sizes, codes)
    if not subquery.comparisons:
        return counts > 0
    is_matched = np.zeros(len(codes), bool)
    chunk_rows = max(MAX_PAIRS_PER_CHUNK // int(counts.max(initial=1)), 1)
    for start in range(0, len(codes), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        outer_rows = start + np.repeat(np.arange(len(counts[chunk])), counts[chunk])
        inner_rows = take_or_fill(
            groups.order, expand_ranges(take_or_fill(groups.offsets, codes[chunk]), counts[chunk])
        )
        for index, comparison in enumerate(subquery.comparisons, key_count):
            result = BINARY[comparison.operator](inner[index].take(inner_rows), outer[index].take(outer_rows))
            mask = as_vector(result).to_bool_mask()
            outer_rows, inner_rows = outer_rows[mask], inner_rows[mask]
        is_matched[outer_rows] = True
    return is_matched
