"""The optimizer rule that reorders inner joins by estimated cost.

The written order yields rows sorted by the row number of each input in turn. A sort by those numbers restores it.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.expressions import find_column_references, make_column_reference, replace_nodes
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.cardinality import collect_statistics, count_base_rows
from jobdsl.query.plan.predicates import count_slots, has_subquery, is_commutable, is_inner_join, is_movable
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n

MIN_COST_TO_REORDER = 100_000  # costs are in probed rows
MAX_COST_RATIO = 0.8  # of a new order to the written order
_BUILD_ROW_COST, _OUTPUT_ROW_COST, _SORT_ROW_COST = 3, 3, 6


class _Column(NamedTuple):
    """The column `slot` of the input `input_index`. `reference` is its unique name in the reordered joins."""

    input_index: int
    slot: int
    reference: n.Node


class _JoinGraph:
    """The inputs, keys and conditions of a tree of inner joins."""

    def __init__(self, root: p.Plan, scope: QueryScope) -> None:
        self.scope = scope
        self.inputs: list[p.Plan] = []
        self.keys: list[tuple[_Column, _Column]] = []
        self.conditions: list[tuple[frozenset[int], n.Node]] = []  # each with the indices of the inputs that it reads
        self.subquery_conditions: list[n.Node] = []  # these come from the where clause, so they are valid on `root`
        self.has_cross_product = False
        self._origins: list[tuple[int, int]] = []  # the input index and slot for each slot of `root`
        self._add_plan(root)

    def _add_plan(self, plan: p.Plan) -> None:
        offset = len(self._origins)
        if not is_reorderable(plan, self.scope):
            self._origins.extend((len(self.inputs), slot) for slot in range(count_slots(plan)))
            self.inputs.append(plan)
            return
        for child in plan.inputs:
            self._add_plan(child)
        if isinstance(plan, p.Filter):
            self._add_conditions(plan.conditions, plan.layout, offset)
        elif isinstance(plan, p.Join):
            self.has_cross_product |= not plan.left_keys
            for left_key, right_key in zip(plan.left_keys, plan.right_keys, strict=True):
                left = self._resolve_column(left_key, plan.left.layout, offset)
                right = self._resolve_column(right_key, plan.right.layout, offset + count_slots(plan.left))
                self.keys.append((left, right))
            self._add_conditions(plan.conditions, plan.left.layout.concat_columns(plan.right.layout), offset)

    def _add_conditions(self, conditions: Sequence[n.Node], layout: Batch, offset: int) -> None:
        for condition in conditions:
            if has_subquery(condition):
                self.subquery_conditions.append(condition)
                continue
            columns = {
                id(node): self._resolve_column(node, layout, offset)
                for node in find_column_references(condition, layout)
            }
            renamed = replace_nodes(condition, {key: column.reference for key, column in columns.items()})
            self.conditions.append((frozenset(column.input_index for column in columns.values()), renamed))

    def _resolve_column(self, node: n.Node, layout: Batch, offset: int) -> _Column:
        input_index, slot = self._origins[offset + (layout.find_slot(node) or 0)]
        return _Column(input_index, slot, make_column_reference(node, _make_column_name(input_index, slot)))

    def list_column_names(self) -> list[str]:
        return [_make_column_name(*origin) for origin in self._origins]


def _make_column_name(input_index: int, slot: int | str) -> str:
    return f"{HIDDEN_PREFIX}input{input_index}_{slot}"


def is_reorderable(plan: p.Plan, scope: QueryScope) -> bool:
    """Return whether `plan` is an inner join on columns, or a filter above one, with only total conditions."""
    if isinstance(plan, p.Filter):
        return (
            plan.is_rowwise
            and is_reorderable(plan.source, scope)
            and all(is_commutable(condition, plan.layout, scope) for condition in plan.conditions)
        )
    if not (isinstance(plan, p.Join) and is_inner_join(plan)):
        return False
    pairs = plan.left.layout.concat_columns(plan.right.layout)
    key_slots = [*map(plan.left.layout.find_slot, plan.left_keys), *map(plan.right.layout.find_slot, plan.right_keys)]
    return None not in key_slots and all(is_movable(condition, pairs, scope) for condition in plan.conditions)


class _JoinTree(NamedTuple):
    """A join order for the inputs `members`, with estimates. `children` is empty, or the probe and build sides."""

    members: frozenset[int]
    rows: float
    cost: float = 0
    children: Sequence[_JoinTree] = ()


class _CostModel:
    """Estimates joins of the inputs of `graph`, assuming that the values of a key are uniformly distributed."""

    def __init__(self, graph: _JoinGraph) -> None:
        statistics = [collect_statistics(plan, graph.scope) for plan in graph.inputs]
        self.leaves = [_JoinTree(frozenset([index]), item.rows) for index, item in enumerate(statistics)]
        self._key_counts: dict[frozenset[int], float] = {}  # the number of distinct keys for each pair of inputs
        for key in graph.keys:
            # A key has no more values than a table that shares it has rows, if one of the tables defines it.
            columns = {column[:2] for column in key}
            related = {column[:2] for other in graph.keys if columns & {other[0][:2], other[1][:2]} for column in other}
            distinct_count = min(
                max(statistics[index].estimate_distinct_count(slot) for index, slot in columns),
                *(statistics[index].base_rows for index, _ in related),
            )
            pair = frozenset(index for index, _ in columns)
            max_count = min(statistics[index].base_rows for index in pair)
            self._key_counts[pair] = max(min(self._key_counts.get(pair, 1) * distinct_count, max_count), 1)

    def list_key_counts(self, left: _JoinTree, right: _JoinTree) -> list[float]:
        return [count for pair, count in self._key_counts.items() if pair & left.members and pair & right.members]

    def join_trees(self, probe: _JoinTree, build: _JoinTree) -> _JoinTree:
        rows = probe.rows * build.rows / math.prod(self.list_key_counts(probe, build))
        cost = probe.cost + build.cost + probe.rows + _BUILD_ROW_COST * build.rows + _OUTPUT_ROW_COST * rows
        return _JoinTree(probe.members | build.members, rows, cost, (probe, build))

    def estimate_written_order(self) -> _JoinTree:
        tree, *leaves = self.leaves
        for leaf in leaves:
            tree = self.join_trees(tree, leaf)
        return tree

    def find_greedy_order(self) -> _JoinTree:
        """Repeatedly join the two trees with the smallest result, preferring those that share a key."""
        trees = self.leaves
        while len(trees) > 1:
            pairs = list(itertools.combinations(sorted(trees, key=lambda tree: -tree.rows), 2))
            connected_pairs = [pair for pair in pairs if self.list_key_counts(*pair)]
            best = min(itertools.starmap(self.join_trees, connected_pairs or pairs), key=lambda tree: tree.rows)
            trees = [best, *(tree for tree in trees if not tree.members & best.members)]
        return trees[0]


def order_joins(plan: p.Plan, scope: QueryScope) -> p.Plan:
    """Return `plan` with its inner joins in a cheaper order, or `plan` itself if none is found."""
    if not is_reorderable(plan, scope):
        return plan
    graph = _JoinGraph(plan, scope)
    if plan.reads_storage and not graph.has_cross_product:
        return plan  # the written order streams its left table, and prunes the partitions of the others by key
    if math.prod(count_base_rows(source) + 1 for source in graph.inputs) < MIN_COST_TO_REORDER:
        return plan
    model = _CostModel(graph)
    written, best = model.estimate_written_order(), model.find_greedy_order()
    if written.cost < MIN_COST_TO_REORDER or best.cost + _SORT_ROW_COST * best.rows >= MAX_COST_RATIO * written.cost:
        return plan
    joined = _build_plan(best, graph)
    orderings = [n.Ordering(_make_row_number(index, source)) for index, source in enumerate(graph.inputs)]
    result = p.RestoreColumns(plan.layout, p.Sort(joined.layout, joined, orderings, True), graph.list_column_names())
    return p.Filter(plan.layout, result, graph.subquery_conditions) if graph.subquery_conditions else result


def _make_row_number(input_index: int, source: p.Plan) -> n.Node:
    label = n.Call(n.FunctionName("rowNo"), (n.Name(source.layout.schema.table or f"input{input_index}"),))
    return make_column_reference(label, _make_column_name(input_index, "row"))


def _build_plan(tree: _JoinTree, graph: _JoinGraph) -> p.Plan:
    """Return the plan of `tree`. Each condition of `graph` is applied at the lowest node that has its inputs."""
    conditions = [
        condition
        for members, condition in graph.conditions
        if members <= tree.members and not any(members <= child.members for child in tree.children)
    ]
    if tree.children:
        left, right = (_build_plan(child, graph) for child in tree.children)
        probe, build = tree.children
        keys = [
            (probe_key.reference, build_key.reference)
            for key in graph.keys
            for probe_key, build_key in (key, key[::-1])
            if probe_key.input_index in probe.members and build_key.input_index in build.members
        ]
        layout = left.layout.concat_columns(right.layout)
        kind = "inner" if keys else "cross"
        return p.Join(layout, kind, left, right, [key for key, _ in keys], [key for _, key in keys], conditions)
    [index] = tree.members
    source = graph.inputs[index]
    slots: list[int | str] = [*range(count_slots(source)), "row"]
    plan = p.NumberRows(Batch.from_names([_make_column_name(index, slot) for slot in slots]), source)
    return p.Filter(plan.layout, plan, conditions) if conditions else plan
