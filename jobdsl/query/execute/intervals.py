"""The operator of `group by interval(...)`: one row per time window, with empty windows filled."""

from typing import NamedTuple

import numpy as np

from jobdsl.compute.nulls import to_sort_keys
from jobdsl.errors import Error
from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.evaluation import Evaluator, evaluate_constant, fold_constants
from jobdsl.query.execute.aggregates import group_by_keys
from jobdsl.query.execute.asof import TimeIndex, evaluate_windows, project_windows, to_unit_count
from jobdsl.query.execute.streams import Stream, concat_batches, execute_plan, partition_by_groups
from jobdsl.query.expressions import bind_call_arguments, compute_structural_key
from jobdsl.query.plan.nodes import Intervals
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import (
    DOUBLE,
    Column,
    Groups,
    Type,
    Value,
    Vector,
    as_vector,
    cast,
    check_size,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
)
from jobdsl.values.arguments import as_bool, as_str
from jobdsl.values.registry import get_builtin
from jobdsl.values.sequences import compute_offsets, expand_ranges
from jobdsl.values.types import NANOS_PER_DAY

_TIME_COLUMN = f"{HIDDEN_PREFIX}time"


class IntervalOptions(NamedTuple):
    duration: Value
    fill: Value
    step: Value
    explicit_offset: Value
    closed: Value
    label: Value
    origin: Value


@execute_plan.register
def execute_intervals(plan: Intervals, scope: QueryScope) -> Stream:
    time_expression, *options = bind_call_arguments(get_builtin("interval"), plan.interval)
    interval = IntervalOptions(*(evaluate_constant(part, scope) for part in options))
    time_extremes: list[int] = []  # each batch's minimum and maximum time, complete before the first group is yielded

    def append_time_column(batch: Batch) -> Batch:
        times = as_vector(Evaluator(batch, scope).evaluate(time_expression))
        if not (times.type.is_integral or times.type.is_temporal) or len(times) != batch.size:
            raise Error(f"interval requires an integral or temporal column, not {times.type}.")
        batch = batch.with_column(_TIME_COLUMN, times)
        batch = batch.select_rows(np.flatnonzero(~times.get_null_mask())) if times.has_nulls else batch
        valid_times = as_vector(batch.get(_TIME_COLUMN)).data
        if batch.size:
            time_extremes.extend([int(valid_times.min()), int(valid_times.max())])
        return batch

    stream = execute_plan(plan.source, scope)
    stream = (
        stream
        if fold_constants(time_expression, plan.source.layout, scope).is_rowwise
        else iter([concat_batches(stream)])
    )
    return (
        _evaluate_intervals(plan, interval, batch, time_extremes, scope)
        for batch in partition_by_groups(map(append_time_column, stream), plan.keys, scope)
    )


def _evaluate_intervals(
    plan: Intervals, interval: IntervalOptions, batch: Batch, time_extremes: list[int], scope: QueryScope
) -> Batch:
    times = as_vector(batch.get(_TIME_COLUMN))
    group_keys = {
        compute_structural_key(key, batch): Evaluator(batch, scope).evaluate_column(key) for key in plan.keys.nodes
    }
    groups = group_by_keys(list(group_keys.values()), batch.size)
    time_index = TimeIndex(groups, to_sort_keys(times.data))
    windows = _compute_windows(interval, time_index, times.type, _get_time_bounds(plan, times.type), time_extremes)
    series = Groups.from_offsets(windows.offsets)
    key_columns = {key: column.take(groups.first).take(series.codes) for key, column in group_keys.items()}
    key_columns[compute_structural_key(plan.interval, batch)] = Vector(times.type, windows.labels)
    sorted_batch = batch.take(time_index.order)

    def evaluate(node: n.Node) -> Column:
        results = evaluate_windows([SelectItem(node, ("value",))], sorted_batch, windows.starts, windows.stops, scope)
        return _fill_nulls(results.get_column(0), interval.fill, series)

    return project_windows(plan.items, plan.having, batch, key_columns, evaluate)


def _get_time_bounds(plan: Intervals, type: Type) -> list[int | None]:
    """Return the inclusive lower and upper time bounds of the where clause of `plan`, with None for a missing bound."""
    bounds: list[int | None] = [None, None]
    for _, operator, value, *casts in plan.bounds:
        if not casts and operator[0] in "<>" and not is_null(value):
            bounds[operator[0] == "<"] = int(get_raw(cast(value, type))) + {">": 1, "<": -1}.get(operator, 0)
    return bounds


class _Windows(NamedTuple):
    """Time windows. `offsets` delimits each group's windows, and `starts` and `stops` each window's rows."""

    offsets: np.ndarray
    labels: np.ndarray
    starts: np.ndarray
    stops: np.ndarray


def _is_right(value: Value, name: str) -> bool:
    if as_str(value, name) not in ("left", "right"):
        raise Error(f'{name} must be "left" or "right", not {value!r:.40}.')
    return value == "right"


def _compute_windows(
    interval: IntervalOptions, time_index: TimeIndex, type: Type, bounds: list[int | None], time_extremes: list[int]
) -> _Windows:
    length = to_unit_count(interval.duration, type)
    step = length if interval.step is None else to_unit_count(interval.step, type)
    if not 0 < step <= length or length % step:
        raise Error(f"The interval duration ({length}) must be positive, and a multiple of its step ({step}).")
    shift = int(_is_right(interval.closed, "closed"))
    edges = time_index.offsets[:-1]
    group_count = len(edges) - 1
    earliest, latest = (
        time_index.times[rows] if bound is None else np.full(group_count, bound)
        for bound, rows in zip(bounds, (edges[:-1], edges[1:] - 1), strict=True)
    )
    extremes = (end(time_extremes) if bound is None else bound for bound, end in zip(bounds, (min, max), strict=True))
    origin = _compute_origin(interval, type, *extremes) if group_count else 0
    first, last = ((times - shift - origin) // step for times in (earliest, latest))
    check_size(int((last - first + 1).sum(dtype=np.float64)), 64)
    offsets = compute_offsets(last - first + 1)
    window_starts = expand_ranges(first, last - first + 1) * step + origin
    codes = Groups.from_offsets(offsets).codes
    starts, stops = (time_index.find_after(codes, window_starts + shift + span - 1) for span in (0, length))
    labels = window_starts + length if _is_right(interval.label, "label") else window_starts
    if interval.fill != "none":
        return _Windows(offsets, labels, starts, stops)
    occupied = np.flatnonzero(stops > starts)
    return _Windows(occupied.searchsorted(offsets), labels[occupied], starts[occupied], stops[occupied])


def _compute_origin(interval: IntervalOptions, type: Type, first: int, last: int) -> int:
    if as_bool(interval.explicit_offset, "explicitOffset"):
        return first
    if not isinstance(interval.origin, str):
        return int(get_raw(cast(interval.origin, type)))
    day = NANOS_PER_DAY // type.nanos if type.nanos else 0
    midnight, next_midnight = (first // day * day, (last // day + 1) * day) if day > 1 else (0, last)
    origins = {"epoch": 0, "start": first, "start_day": midnight, "end": last, "end_day": next_midnight}
    if interval.origin not in origins:
        raise Error(f"origin must be a time or one of {', '.join(origins)}, not {interval.origin!r:.40}.")
    return origins[interval.origin]


def _fill_nulls(column: Column, fill: Value, series: Groups) -> Column:
    """Fill the nulls of `column` by the method or value `fill`, within each group of `series`."""
    if fill in ("null", "none"):
        return column
    null_mask = column.get_null_mask()
    indices = np.arange(len(column))
    if is_scalar(fill) and get_value_type(fill).is_numeric:
        column = column.copy()
        if column.type.is_numeric or column.type.is_temporal:
            column.put(np.flatnonzero(null_mask), cast(fill, column.type))
        return column
    if fill not in ("prev", "post", "linear"):
        raise Error(f'fill must be a number, or one of "prev", "post", "linear", "null" and "none", not {fill!r:.40}.')
    before = np.maximum.accumulate(np.where(null_mask, -1, indices))
    before[before < series.offsets[series.codes]] = -1
    after = np.minimum.accumulate(np.where(null_mask, len(column), indices)[::-1])[::-1]
    after[after >= series.offsets[series.codes + 1]] = -1
    if fill != "linear" or not column.type.is_numeric:
        return column.take(after if fill == "post" else before)
    low, high = (as_vector(column).take(rows).to_floats() for rows in (before, after))
    return cast(Vector(DOUBLE, low + (high - low) * (indices - before) / np.maximum(after - before, 1)), column.type)
