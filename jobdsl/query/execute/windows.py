"""The operators of `context by`: Window, and GroupLimit for queries that select each group's first or last rows."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from jobdsl.compute.take import find_true_rows, scatter_items, take_or_fill
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.execute.aggregates import group_by_keys
from jobdsl.query.execute.sort import argsort_by_orderings, find_limit_candidates
from jobdsl.query.execute.streams import (
    ORIGINAL_INDEX,
    Stream,
    execute_plan,
    map_groups_in_order,
    partition_by_groups,
    reduce_stream,
)
from jobdsl.query.group_evaluation import GroupEvaluator
from jobdsl.query.plan import nodes as p
from jobdsl.query.projection import project_batch, project_rows
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import Column, Groups
from jobdsl.values.factorize import group_into_slots
from jobdsl.values.sequences import expand_ranges


class ContextGroups:
    """The rows of a batch, sorted by group and then by `csort`. Indices refer to this sorted order."""

    def __init__(self, batch: Batch, keys: Sequence[n.Node], csort: Sequence[n.Ordering], scope: QueryScope) -> None:
        evaluate_column = Evaluator(batch, scope).evaluate_column
        self.groups = groups = group_by_keys(list(map(evaluate_column, keys)), batch.size)
        self._sort_order = (
            argsort_by_orderings([evaluate_column(ordering.key) for ordering in csort], csort, within=groups)
            if csort
            else None
        )
        self.batch = (
            batch.map_columns(groups.arrange, batch.size) if self._sort_order is None else batch.take(self._sort_order)
        )
        self.evaluator = GroupEvaluator(self.batch, groups.to_contiguous(), scope)

    @property
    def original_rows(self) -> np.ndarray:
        """The original row number at each sorted index."""
        return self.groups.order if self._sort_order is None else self._sort_order

    def select_indices(self, having: n.Node | None, limits: tuple[int, int] | None = None) -> np.ndarray | None:
        """Return the indices that satisfy `having` and then each group's `limits`, or None for all rows."""
        candidates = None if having is None else find_true_rows(self.evaluator.evaluate_row_mask(having))
        return candidates if limits is None else self.apply_limits(limits, candidates)

    def apply_limits(self, limits: tuple[int, int], candidates: np.ndarray | None = None) -> np.ndarray:
        """Return the indices within each group's `limits`, counting only those in `candidates` if it is set."""
        offsets = self.groups.offsets if candidates is None else candidates.searchsorted(self.groups.offsets)
        skip, stop = limits
        sizes = np.diff(offsets)
        starts = np.maximum(sizes + stop, 0) if stop < 0 else np.minimum(sizes, skip)
        indices = expand_ranges(offsets[:-1] + starts, (sizes if stop < 0 else np.minimum(sizes, stop)) - starts)
        return indices if candidates is None else candidates.take(indices)

    def restore_order(self, column: Column, indices: np.ndarray | None = None) -> Column:
        """Return the items of `column` at `indices` (default: all) in the original row order."""
        if indices is not None:
            return column.take(indices.take(np.argsort(self.original_rows.take(indices))))
        if self._sort_order is None:
            return self.groups.restore(column)
        return column.take(scatter_items(np.arange(len(column), dtype=np.int32), self._sort_order))


@execute_plan.register
def execute_window(plan: p.Window, scope: QueryScope) -> Stream:
    def evaluate_batch(batch: Batch) -> Batch:
        contexts = ContextGroups(batch, plan.keys.nodes, plan.csort, scope)
        indices = contexts.select_indices(plan.having, plan.limits)
        if (
            indices is not None
            and not plan.keeps_order
            and None not in [batch.find_slot(item.node) for item in plan.items]
        ):
            return project_batch(plan.items, batch.take(take_or_fill(contexts.original_rows, indices)), scope)
        result = project_rows(plan.items, contexts.evaluator)
        if not plan.keeps_order:
            return result.take(indices)
        if (row_numbers := contexts.batch.get(ORIGINAL_INDEX)) is not None:
            result = result.with_column(ORIGINAL_INDEX, row_numbers)
        return result.map_columns(
            partial(contexts.restore_order, indices=indices), result.size if indices is None else len(indices)
        )

    stream = execute_plan(plan.source, scope)
    if plan.keeps_order:
        return map_groups_in_order(stream, plan.keys, evaluate_batch, scope)
    return map(evaluate_batch, partition_by_groups(stream, plan.keys, scope))


@execute_plan.register
def execute_group_limit(plan: p.GroupLimit, scope: QueryScope) -> Stream:
    stop = plan.limits[1]

    def select_group_rows(batch: Batch, limits: tuple[int, int]) -> Batch:
        evaluate_column = Evaluator(batch, scope).evaluate_column
        groups: Groups = group_into_slots(list(map(evaluate_column, plan.keys)), in_order=False)
        if plan.csort:
            batch = batch.take(find_limit_candidates(groups, evaluate_column(plan.csort[0].key), plan.csort[0], stop))
        elif abs(stop) == 1:
            batch = batch.take((groups.first if stop > 0 else groups.last)[groups.sizes > 0])
        contexts = ContextGroups(batch, plan.keys, plan.csort, scope)
        return batch.take(contexts.original_rows.take(contexts.apply_limits(limits)))

    stream = reduce_stream(execute_plan(plan.source, scope), partial(select_group_rows, limits=(0, stop)))
    return (select_group_rows(batch, plan.limits) for batch in partition_by_groups(stream, p.Keys(plan.keys), scope))
