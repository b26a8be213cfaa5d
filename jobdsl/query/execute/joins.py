"""The Join operator. It computes pairs of row indices, with -1 for "no row", in the order of the left table.

A row with a null key matches nothing.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from jobdsl.compute.nulls import to_sort_keys
from jobdsl.compute.take import find_true_rows, take_or_fill
from jobdsl.errors import Error
from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.execute.asof import TimeIndex, evaluate_windows, shift_times
from jobdsl.query.execute.row_operators import split_batch
from jobdsl.query.execute.streams import (
    Stream,
    add_row_numbers,
    coalesce_batches,
    concat_batches,
    execute_plan,
    materialize_plan,
    partition_by_groups,
    sort_stream,
    try_materialize,
)
from jobdsl.query.expressions import get_builtin_name, resolve_callee
from jobdsl.query.plan.nodes import Join, Keys, Scan
from jobdsl.query.plan.sources import concat_join_sides
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import (
    STRING,
    Column,
    Groups,
    Pair,
    Value,
    Vector,
    as_column,
    as_vector,
    check_size,
    concat,
    group_rows,
    to_text,
)
from jobdsl.values.factorize import compute_order_codes, convert_to_common_type, make_comparable, match_rows
from jobdsl.values.sequences import expand_ranges

RowPairs = tuple[np.ndarray | None, np.ndarray]  # left and right row indices; None means each left row once

_LEFT_ROW_NUMBER, _RIGHT_ROW_NUMBER = f"{HIDDEN_PREFIX}left", f"{HIDDEN_PREFIX}right"
_MAX_PAIRS_PER_BATCH = 2**21


@execute_plan.register
def execute_join(plan: Join, scope: QueryScope) -> Stream:
    """Stream the left side of `plan` against the materialized right, or join on disk if that exceeds the budget."""
    if not plan.is_rowwise:
        return iter(
            [_BatchJoin(plan, materialize_plan(plan.left, scope), materialize_plan(plan.right, scope), scope).execute()]
        )
    left_stream, right_stream = _open_inputs(plan, scope)
    can_split = bool(_get_equality_keys(plan, plan.left_keys))
    right, right_stream = try_materialize(right_stream) if can_split else (concat_batches(right_stream), right_stream)
    if right is not None and not plan.can_stream_left:
        left, left_stream = try_materialize(left_stream) if can_split else (concat_batches(left_stream), left_stream)
        if left is None:
            right = None
        else:
            left_stream = iter([left])
    if right is None:
        return _join_on_disk(plan, left_stream, right_stream, scope)
    left_stream = coalesce_batches(left_stream, lambda: right.size)
    if not plan.left_keys and plan.can_stream_left and (plan.conditions or plan.left.reads_storage):
        left_stream = (
            part for left in left_stream for part in split_batch(left, _MAX_PAIRS_PER_BATCH // max(right.size, 1) + 1)
        )
    return (_BatchJoin(plan, left, right, scope).execute() for left in left_stream)


def _get_equality_keys(plan: Join, keys: Sequence[n.Node]) -> Sequence[n.Node]:
    return () if plan.kind == "prefix" else keys[: -1 if plan.has_time_key else None]


def _open_inputs(plan: Join, scope: QueryScope) -> tuple[Stream, Stream]:
    """Return the left and right streams of `plan`.

    If the left side fits in memory, a stored right table is pruned to the partitions and rows with the left keys.
    """
    left_stream = execute_plan(plan.left, scope)
    source = plan.right
    left_keys, right_keys = _get_equality_keys(plan, plan.left_keys), _get_equality_keys(plan, plan.right_keys)
    if not (left_keys and source.reads_storage) or plan.kind in ("right", "full"):
        return left_stream, execute_plan(source, scope)
    left, left_stream = try_materialize(left_stream)
    if left is None:
        return left_stream, execute_plan(source, scope)
    keys = list(map(Evaluator(left, scope).evaluate_column, left_keys))
    first_rows = group_rows(keys).first
    keys = [key.take(first_rows) for key in keys]
    if isinstance(source, Scan):
        slots = map(source.layout.find_slot, right_keys)
        names = source.layout.schema.names
        hints = [(names[slot], "in", key) for slot, key in zip(slots, keys, strict=True) if slot is not None]
        source = replace(source, hints=[*source.hints, *hints])

    def filter_by_left_keys(right: Batch) -> Batch:
        groups, codes = _match_keys(list(map(Evaluator(right, scope).evaluate_column, right_keys)), keys)
        return right.select_rows(find_true_rows(take_or_fill(groups.sizes > 0, codes)))

    return left_stream, map(filter_by_left_keys, coalesce_batches(execute_plan(source, scope), lambda: len(keys[0])))


def _join_on_disk(plan: Join, left_stream: Stream, right_stream: Stream, scope: QueryScope) -> Stream:
    """Join `left_stream` and `right_stream` with an external sort.

    Both are merged into one stream, padded with nulls for the other side's columns, so one sort groups equal keys.
    """
    streams = [add_row_numbers(left_stream, _LEFT_ROW_NUMBER), add_row_numbers(right_stream, _RIGHT_ROW_NUMBER)]
    first_batches = list(map(next, streams))
    empty_batches = [first_batch.take(np.empty(0, np.int32)).materialize() for first_batch in first_batches]
    nodes = _get_equality_keys(plan, plan.left_keys), _get_equality_keys(plan, plan.right_keys)
    samples = [
        [as_vector(Evaluator(empty_batches[side], scope).evaluate_column(key)) for key in nodes[side]]
        for side in (0, 1)
    ]
    widths = [len(samples[0]), *(len(empty_batch.schema.names) for empty_batch in empty_batches)]
    names = [f"{HIDDEN_PREFIX}{slot}" for slot in range(sum(widths))]

    def pad_side(side: int) -> Stream:
        for batch in itertools.chain([first_batches.pop(0)], streams[side]):
            key_columns = map(as_vector, map(Evaluator(batch, scope).evaluate_column, nodes[side]))
            keys = (make_comparable(key, sample)[0] for key, sample in zip(key_columns, samples[1 - side], strict=True))
            sides = [
                batch if side_index == side else empty_batches[side_index].take(np.full(batch.size, -1, np.int32))
                for side_index in (0, 1)
            ]
            yield Batch.from_columns(names, [*keys, *sides[0].columns, *sides[1].columns])

    def extract_side(batch: Batch, side: int) -> Batch:
        start = sum(widths[: side + 1])
        rows = Batch(empty_batches[side].schema, batch.size, lambda slot: batch.get_column(start + slot))
        row_numbers = as_vector(rows.get_column(widths[side + 1] - 1))
        valid_rows = np.flatnonzero(~row_numbers.get_null_mask())
        return rows.take(valid_rows.take(np.argsort(row_numbers.data.take(valid_rows))))

    grouped_stream = partition_by_groups(
        itertools.chain(pad_side(0), pad_side(1)), Keys(list(map(n.Name, names[: widths[0]]))), scope
    )
    results: Stream = (
        _BatchJoin(plan, extract_side(batch, 0), extract_side(batch, 1), scope).execute() for batch in grouped_stream
    )
    if plan.kind == "right":
        order = [_RIGHT_ROW_NUMBER, _LEFT_ROW_NUMBER]
    else:
        order = [_LEFT_ROW_NUMBER] if plan.window_spec else [_LEFT_ROW_NUMBER, _RIGHT_ROW_NUMBER]
    results = sort_stream(results, [n.Ordering(n.Name(name), nulls_first=False) for name in order], scope)
    return (batch.drop_columns(*order) for batch in results)


def _match_keys(left: Sequence[Column], right: Sequence[Column]) -> tuple[Groups, np.ndarray]:
    """Return the groups of the `right` keys and each `left` row's group code, which is `count` for a null key."""
    groups, codes = match_rows(right, left)
    for key in map(as_vector, left):
        codes = np.where(key.get_null_mask(), np.int32(groups.count), codes) if key.has_nulls else codes
    return groups, codes


def _find_matching_pairs(left: Sequence[Column], right: Sequence[Column], only_first: bool = False) -> RowPairs:
    groups, codes = _match_keys(left, right)
    if only_first or np.count_nonzero(groups.first >= 0) == len(groups.codes):  # the right keys are unique
        return None, take_or_fill(groups.first, codes, -1)
    counts = take_or_fill(groups.sizes, codes)
    check_size(counts.sum(), 32)
    left_rows = np.repeat(np.arange(len(codes), dtype=np.int32), counts)
    return left_rows, take_or_fill(groups.order, expand_ranges(take_or_fill(groups.offsets, codes), counts))


def _find_missing_rows(rows: np.ndarray, size: int) -> np.ndarray:
    missing = np.ones(size, bool)
    missing[rows] = False
    return np.flatnonzero(missing)


def _insert_unmatched(outer_rows: np.ndarray, inner_rows: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Insert a pair (row, -1) for each row below `row_count` that is missing from the sorted `outer_rows`."""
    unmatched_rows = _find_missing_rows(outer_rows, row_count)
    if not len(unmatched_rows):
        return outer_rows, inner_rows
    insert_indices = outer_rows.searchsorted(unmatched_rows)
    return np.insert(outer_rows, insert_indices, unmatched_rows), np.insert(inner_rows, insert_indices, -1)


class _BatchJoin:
    """The in-memory join of two batches."""

    def __init__(self, plan: Join, left: Batch, right: Batch, scope: QueryScope) -> None:
        self.plan, self.left, self.right, self.scope = plan, left, right, scope
        self.left_keys = list(map(Evaluator(left, scope).evaluate_column, plan.left_keys))
        self.right_keys = list(map(Evaluator(right, scope).evaluate_column, plan.right_keys))

    def execute(self) -> Batch:
        if self.plan.has_time_key:
            return self._join_by_time()
        left_rows, right_rows = self._compute_row_pairs()
        return concat_join_sides(self.left.take(left_rows), self.right.take(right_rows), self.plan.hidden_keys)

    def _compute_row_pairs(self) -> RowPairs:
        plan = self.plan
        kind = plan.kind
        is_equi_join = not plan.conditions and plan.is_rowwise
        if kind == "prefix":
            return self._match_prefixes()
        if self.left_keys:
            left_rows, right_rows = _find_matching_pairs(
                self.left_keys, self.right_keys, only_first=is_equi_join and kind == "left semi"
            )
        else:
            check_size(self.left.size * self.right.size, 32)
            left_rows = np.repeat(np.arange(self.left.size), self.right.size)
            right_rows = np.tile(np.arange(self.right.size), self.left.size)
        if left_rows is None:
            if is_equi_join and kind.startswith("left"):
                return None, right_rows
            if (is_matched := right_rows >= 0).all() and is_equi_join and kind == "inner":
                return None, right_rows
            left_rows = find_true_rows(is_matched)
            right_rows = take_or_fill(right_rows, left_rows)
        left_rows, right_rows = self._filter_pairs(left_rows, right_rows)
        if kind == "right":
            order = np.argsort(right_rows, kind="stable")
            return _insert_unmatched(right_rows[order], left_rows[order], self.right.size)[::-1]
        if kind == "left semi":
            first = np.flatnonzero(np.diff(left_rows, prepend=-1))
            left_rows, right_rows = left_rows[first], right_rows[first]
        unmatched_rows = _find_missing_rows(right_rows, self.right.size) if kind == "full" else right_rows[:0]
        if kind in ("left", "left semi", "full"):
            left_rows, right_rows = _insert_unmatched(left_rows, right_rows, self.left.size)
        if not len(unmatched_rows):
            return left_rows, right_rows
        return np.append(left_rows, np.full(len(unmatched_rows), -1)), np.append(right_rows, unmatched_rows)

    def _filter_pairs(self, left_rows: np.ndarray, right_rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        for side, flags in enumerate(self.plan.filters):
            if flags is not None:
                mask = _to_filter_mask(flags, (self.left, self.right)[side].size).take((left_rows, right_rows)[side])
                left_rows, right_rows = left_rows[mask], right_rows[mask]
        for condition in self.plan.conditions:
            mask = Evaluator(
                self.left.take(left_rows).concat_columns(self.right.take(right_rows)), self.scope
            ).evaluate_mask(condition)
            left_rows, right_rows = left_rows[mask], right_rows[mask]
        return left_rows, right_rows

    def _match_prefixes(self) -> RowPairs:
        if len(self.left_keys) > 1 or not (self.left_keys[0].type.is_text and self.right_keys[0].type.is_text):
            raise Error("A prefix join requires exactly one matching column, of type STRING or SYMBOL.")
        codes, strings = as_vector(self.left_keys[0]).dictionary_encode()
        prefixes = as_vector(self.right_keys[0])
        lengths = np.array([*map(len, prefixes.data), 0])
        matches = [(np.arange(0), np.arange(0))]
        for length in np.unique(lengths).tolist():
            starts = Vector(STRING, np.array([text[:length] for text in strings], object)).take(codes)
            left_rows, right_rows = _find_matching_pairs([starts], [prefixes])
            exact = np.flatnonzero((right_rows >= 0) & (lengths.take(right_rows) == length))
            matches.append((exact if left_rows is None else left_rows[exact], right_rows[exact]))
        left_rows, right_rows = map(np.concatenate, zip(*matches, strict=True))
        order = np.lexsort((right_rows, left_rows))
        return left_rows[order], right_rows[order]

    def _join_by_time(self) -> Batch:
        """Execute an asof or window join: search each left time among the right rows whose other keys are equal."""
        unify = (
            make_comparable if self.plan.window_spec is None else convert_to_common_type
        )  # a window shifts the times
        left_times, right_times = unify(as_vector(self.left_keys[-1]), as_vector(self.right_keys[-1]))
        if right_times.has_nulls:
            valid_right = self.right.select_rows(np.flatnonzero(~right_times.get_null_mask()))
            return _BatchJoin(self.plan, self.left, valid_right, self.scope).execute()
        if len(self.left_keys) > 1:
            groups, codes = _match_keys(self.left_keys[:-1], self.right_keys[:-1])
        else:
            groups = Groups.from_offsets(np.array([0, len(right_times)]))
            codes = np.zeros(len(left_times), np.int32)
        codes = np.where(left_times.get_null_mask(), np.int32(groups.count), codes) if left_times.has_nulls else codes
        if left_times.type.dtype.kind == "O" and not self.plan.window_spec:
            left_ticks, right_ticks = np.split(
                to_sort_keys(compute_order_codes(concat([left_times, right_times]))[0]), [len(left_times)]
            )
        else:
            left_ticks, right_ticks = to_sort_keys(left_times.data), to_sort_keys(right_times.data)
        time_index = TimeIndex(groups, right_ticks)
        if self.plan.window_spec is None:
            return concat_join_sides(
                self.left, self.right.take(time_index.find_latest(codes, left_ticks)), self.plan.hidden_keys
            )
        window, items, scope = self.plan.window_spec
        count_columns = [
            column_index
            for column_index, item in enumerate(items)
            if get_builtin_name(resolve_callee(item.node, scope)) == "count"
        ]
        starts, stops = self._compute_windows(time_index, codes, left_times, window)
        results = evaluate_windows(items, self.right.take(time_index.order), starts, stops, scope, count_columns)
        return self.left.concat_columns(results.as_table(self.right.schema.table))

    def _compute_windows(
        self, time_index: TimeIndex, codes: np.ndarray, times: Vector, window: Pair | None
    ) -> Sequence[np.ndarray]:
        group_starts = take_or_fill(time_index.offsets, codes)
        if window is None:
            stops = time_index.find_after(codes, to_sort_keys(times.data) - 1)
            series = Groups(codes, len(time_index.offsets))
            starts = series.unpermute(np.roll(series.permute(stops), 1))
            first_rows = series.first[series.first >= 0]
            starts[first_rows] = group_starts[first_rows]
            return starts, stops
        earliest, latest = (to_sort_keys(shift_times(times, end).data) for end in window)
        if (earliest > latest).any():
            raise Error(f"window must not end before it starts, but is {to_text(window)}.")
        if self.plan.kind == "window":
            return time_index.find_after(codes, earliest - 1), time_index.find_after(codes, latest)
        return np.maximum(time_index.find_after(codes, earliest) - 1, group_starts), time_index.find_after(
            codes, latest
        )


def _to_filter_mask(condition: Value, size: int) -> np.ndarray:
    flags = as_vector(as_column(condition, size)).to_bool_mask()
    if len(flags) != size:
        raise Error(f"A join filter must have {size} values, one per table row, not {len(flags)}.")
    return flags
