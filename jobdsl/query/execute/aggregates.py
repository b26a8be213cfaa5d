"""The operators of `group by`: Aggregate for built-in aggregates, and Apply for other expressions."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from jobdsl.compute.take import Gather, find_true_rows, take_or_fill
from jobdsl.compute.window_frames import Buckets, Frames, RunningFrames, SingleFrame
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.execute.streams import (
    Stream,
    coalesce_batches,
    estimate_bytes,
    execute_plan,
    get_buffer_budget,
    partition_by_groups,
    peek_single_batch,
)
from jobdsl.query.expressions import (
    compute_structural_key,
    decompose_expression,
    get_frame_aggregate,
    is_count_star,
    resolve_callee,
)
from jobdsl.query.group_evaluation import GroupEvaluator
from jobdsl.query.plan import nodes as p
from jobdsl.query.projection import project_groups
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import INT, Column, Groups, Vector, argsort_rows, concat, group_rows
from jobdsl.values.factorize import group_into_slots, group_rows_sorted
from jobdsl.values.groups import MergeStrategy, gather_column
from jobdsl.values.registry import Builtin

_STATE_BYTES = 64  # approximate memory per group and aggregate


def group_by_keys(columns: Sequence[Column], row_count: int) -> Groups:
    """Group `row_count` rows by `columns` in sorted order. With no columns, all rows form one group."""
    return (
        group_rows_sorted(columns) if columns else Groups.from_offsets(np.array([0, row_count] if row_count else [0]))
    )


class AggregateCall:
    """A built-in aggregate with its arguments evaluated on one batch."""

    def __init__(self, node: n.Node, evaluator: Evaluator) -> None:
        self.operation = None if is_count_star(node) else decompose_expression(node, evaluator.scope)
        self.arguments = [evaluator.evaluate(part) for part in self.operation.parts] if self.operation else []

    def aggregate_frames(self, frames: Frames, first_argument: Column | None = None) -> Column | None:
        """Return the aggregate of each of `frames`, or None if the arguments require one call per frame.

        `first_argument`, if set, replaces the first argument.
        """
        if self.operation is None:
            return Vector(INT, frames.count_rows())
        function = self.operation.function
        assert isinstance(function, Builtin)
        arguments = self.arguments if first_argument is None else [first_argument, *self.arguments[1:]]
        result = self.operation(arguments, partial(function.call_grouped, frames))
        return result if isinstance(result, Column) else None


def _get_merge_strategy(call: n.Node, scope: QueryScope) -> MergeStrategy:
    grouped = None if is_count_star(call) else get_frame_aggregate(resolve_callee(call, scope))
    return grouped.merge_strategy if grouped else MergeStrategy.STATES


@execute_plan.register
def execute_aggregate(plan: p.Aggregate, scope: QueryScope) -> Stream:
    single_batch, stream = peek_single_batch(execute_plan(plan.source, scope))
    if single_batch is None and all(_get_merge_strategy(call, scope) is not MergeStrategy.NEVER for call in plan.calls):
        if (result := _StreamingAggregator(plan, scope).aggregate_stream(stream)) is not None:
            return iter([result])
        stream = execute_plan(plan.source, scope)
    return (_aggregate_batch(plan, batch, scope) for batch in partition_by_groups(stream, p.Keys(plan.keys), scope))


def _build_result(plan: p.Aggregate, columns: Sequence[Column]) -> Batch:
    result = Batch(plan.layout.schema, len(columns[0]), columns.__getitem__)
    result.is_scalar = not plan.keys
    return result


def _aggregate_batch(plan: p.Aggregate, batch: Batch, scope: QueryScope) -> Batch:
    evaluator = Evaluator(batch, scope)
    keys = list(map(evaluator.evaluate_column, plan.keys))
    calls = [AggregateCall(node, evaluator) for node in plan.calls]
    groups: Buckets = group_into_slots(keys) if keys else SingleFrame(batch.size)
    occupied = find_true_rows(groups.sizes > 0) if keys else np.arange(1)
    first = groups.first if len(occupied) == groups.count else take_or_fill(groups.first, occupied)
    columns = _gather_rows(keys, first)
    results = [call.aggregate_frames(groups) for call in calls]
    for node, result in zip(plan.calls, results, strict=True):
        if result is None:
            group_evaluator = GroupEvaluator(batch, group_rows_sorted(keys) if keys else Groups(groups.codes, 1), scope)
            columns.append(group_evaluator.as_items(group_evaluator.evaluate(node)))
        else:
            columns.append(result if len(occupied) == groups.count else result.take(occupied))
    return _build_result(plan, columns)


def _gather_rows(columns: Sequence[Column], rows: np.ndarray) -> list[Column]:
    gather = Gather(rows, len(columns[0]) if columns else 0)
    return [gather_column(column, gather) for column in columns]


class _StreamingAggregator:
    """Accumulates group keys and aggregate states across batches. Groups are numbered in order of appearance."""

    def __init__(self, plan: p.Aggregate, scope: QueryScope) -> None:
        self.plan, self.scope = plan, scope
        self.group_count = 0
        self.keys: list[Column] = []
        self.results: list[Column] = []
        self.states: list[list[np.ndarray]] = [[] for _ in plan.calls]

    def aggregate_stream(self, stream: Stream) -> Batch | None:
        """Aggregate `stream`. Return None if the groups exceed the memory budget or a call is not incremental."""
        for batch in coalesce_batches(stream, lambda: self.group_count):
            if not batch.size:
                return _aggregate_batch(self.plan, batch, self.scope)
            if not self._add_batch(Evaluator(batch, self.scope)):
                return None
            if (
                self.keys
                and estimate_bytes(self.keys) + self.group_count * len(self.results) * _STATE_BYTES
                > get_buffer_budget()
            ):
                return None
        result = _build_result(self.plan, [*self.keys, *self.results])
        return result.take(argsort_rows(self.keys)) if self.keys else result

    def _add_batch(self, evaluator: Evaluator) -> bool:
        previous_codes = np.arange(self.group_count)
        codes, present_codes = self._assign_group_codes(
            list(map(evaluator.evaluate_column, self.plan.keys)), evaluator.batch.size
        )
        groups = Groups(codes, self.group_count)
        results = []
        for call_index, node in enumerate(self.plan.calls):
            call = AggregateCall(node, evaluator)
            has_states = _get_merge_strategy(node, self.scope) is MergeStrategy.STATES
            result = call.aggregate_frames(RunningFrames(groups, self.states[call_index]) if has_states else groups)
            if result is not None and self.results and not has_states:
                combined = concat([self.results[call_index], result.take(present_codes)])
                result = call.aggregate_frames(
                    Groups(np.concatenate([previous_codes, present_codes]), self.group_count), combined
                )
            if result is None:
                return False
            results.append(result)
        self.results = results
        return True

    def _assign_group_codes(self, keys: list[Column], size: int) -> tuple[np.ndarray, np.ndarray]:
        """Register the new groups in `keys`. Return each row's group code and the codes present in this batch."""
        if not keys:
            self.group_count = 1
            return np.zeros(size, np.int32), np.zeros(1, np.int32)
        local = group_into_slots(keys, in_order=False)
        occupied = np.flatnonzero(local.sizes)
        candidate_keys = [key.take(take_or_fill(local.first, occupied)) for key in keys]
        candidate_keys = list(map(concat, zip(self.keys, candidate_keys, strict=True))) if self.keys else candidate_keys
        merged = group_rows(candidate_keys)
        global_codes = np.zeros(local.count, np.int32)
        global_codes[occupied] = present_codes = merged.codes[self.group_count :]
        self.keys = [key.take(merged.first) for key in candidate_keys]
        self.group_count = merged.count
        return take_or_fill(global_codes, local.codes), present_codes


@execute_plan.register
def execute_apply(plan: p.Apply, scope: QueryScope) -> Stream:
    for batch in partition_by_groups(execute_plan(plan.source, scope), plan.keys, scope):
        keys = list(map(Evaluator(batch, scope).evaluate_column, plan.keys.nodes))
        groups = group_rows_sorted(keys)
        key_columns = {
            compute_structural_key(node, batch): key.take(groups.first)
            for node, key in zip(plan.keys.nodes, keys, strict=True)
        }
        yield project_groups(plan.items, GroupEvaluator(batch, groups, scope, key_columns), plan.having)
