"""Applying any function to a sliding window."""

from collections.abc import Callable, Sequence

import numpy as np

from jobdsl.compute.segments import concat_ranges
from jobdsl.errors import Error
from jobdsl.library.broadcasting import are_all, columnwise, split_arguments_by_column, to_equal_length_columns
from jobdsl.library.higher_order.segments import apply_to_segments, apply_to_windows, unpack_arguments
from jobdsl.library.numeric.operands import require_in_range
from jobdsl.library.numeric.series import Series
from jobdsl.library.numeric.sliding import find_rows_after, get_window_length, make_time_windows
from jobdsl.values import (
    DOUBLE,
    INT,
    LONG,
    VOID,
    ArrayVector,
    Column,
    Duration,
    Function,
    Groups,
    Matrix,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    argsort_rows,
    as_vector,
    cast,
    concat,
    get_form,
    get_raw,
    to_text,
)
from jobdsl.values.arguments import as_int, make_argument_error, require_at_least
from jobdsl.values.broadcast import map_table_columns, may_hold_numbers
from jobdsl.values.operators import gt, neg
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import compute_offsets
from jobdsl.values.types import NANOS_PER_DAY


def _apply_per_column(function: Callable[..., Value], args: list[Value]) -> Value:
    if all(isinstance(arg, Column) for arg in args):
        return function(*to_equal_length_columns(args))
    return columnwise(function)(*args)


def _cast_void_to_double(results: Column) -> Column:
    return cast(results, DOUBLE) if results.type is VOID else results


def _apply_to_time_windows(
    func: Function,
    columns: Sequence[Column],
    series: Series,
    times: Vector,
    window: Value,
    min_periods: int | None = None,
) -> Column:
    """Apply `func` to each row's window, which covers the half-open interval (time - `window`, time]."""
    if len(times) != len(columns[0]):
        raise Error(f"T must have one time per row ({len(columns[0])}), not {len(times)}.")
    starts, stops = make_time_windows(series, times, window).starts, np.arange(len(times)) + 1
    if min_periods is None:
        return _cast_void_to_double(apply_to_windows(func, columns, starts, stops))
    return _apply_to_valid_windows(
        func, columns, starts, stops, stops - starts >= require_at_least(1, min_periods, "minPeriods")
    )


def _exclude_period(period: Value, times: Vector) -> Vector:
    """Return `times` shifted so that the daily `period` has zero length. Raise `Error` if a time is inside it."""
    if period is None:
        return times
    if not (isinstance(period, Pair) and period.type.is_time_of_day and gt(period.second, period.first)):
        raise make_argument_error(period, "excludedPeriod", "an ascending pair of times of day")
    if not times.type.nanos or period.type.nanos % times.type.nanos:
        raise Error(f"A period in {period.type} cannot be excluded from {times.type} values.")
    start, end = (get_raw(bound) * (period.type.nanos // times.type.nanos) for bound in period)
    days, time_of_day = np.divmod(times.data.astype(np.int64), NANOS_PER_DAY // times.type.nanos)
    if ((time_of_day > start) & (time_of_day < end)).any():
        raise Error(f"T has times within excludedPeriod, {to_text(period)}.")
    return Vector.from_masked(
        times.type, times.data - (days + (time_of_day >= end)) * (end - start), times.find_nulls()
    )


def _apply_to_row_windows(
    func: Function, columns: Sequence[Column], series: Series, window: Value, min_periods: int | None
) -> Column:
    size = get_window_length(window)
    min_rows = size if min_periods is None else require_at_least(1, min_periods, "minPeriods")
    if min_rows > size:
        raise Error(f"minPeriods cannot exceed the window ({size}), but is {min_rows}.")
    starts, stops = series.get_window_starts(min(size, series.size + 1)), np.arange(series.size) + 1
    return _apply_to_valid_windows(func, columns, starts, stops, stops - starts >= min_rows)


def _apply_to_valid_windows(
    func: Function, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray, is_valid: np.ndarray
) -> Column:
    results = _cast_void_to_double(apply_to_windows(func, columns, starts[is_valid], stops[is_valid]))
    return results.take(np.where(is_valid, is_valid.cumsum() - 1, -1))


@builtin
def moving(func: Function, func_args: Value, window: Value, min_periods: int | None = None) -> Value:
    """Apply the aggregate func to the window that ends at each row. Windows shorter than minPeriods return null."""
    args = unpack_arguments(func_args)
    time_indexed = (arg for arg in args if isinstance(arg, Matrix) and (arg.indexed or isinstance(window, Duration)))
    times = next((arg.row_labels for arg in time_indexed), None)

    def apply_to_columns(*columns: Column) -> Column:
        if times is not None:
            return _apply_to_time_windows(func, columns, Series.from_column(times), times, window, min_periods)
        return _apply_to_row_windows(func, columns, Series.from_column(columns[0]), window, min_periods)

    return _apply_per_column(apply_to_columns, args)


@builtin
def tmoving(func: Function, T: Vector, func_args: Value, window: Value, excluded_period: Value = None) -> Value:
    """Apply the aggregate func to the rows whose time T is within the window that ends at each row."""
    times = _exclude_period(excluded_period, T)
    return _apply_per_column(
        lambda *columns: _apply_to_time_windows(func, columns, Series.from_column(T), times, window),
        unpack_arguments(func_args),
    )


@moving.register_grouped
def _apply_moving_to_groups(
    groups: Groups, func: Function, func_args: Value, window: Value, min_periods: int | None
) -> Value:
    if not isinstance(func_args, Vector):
        return NotImplemented
    return _apply_to_row_windows(func, [func_args], Series(groups.offsets), window, min_periods)


@builtin
def window(func: Function, func_args: Value, range: Value) -> Value:
    """Apply the aggregate func to the rows within range, an inclusive pair of offsets from each row."""
    args = unpack_arguments(func_args)
    times = next((arg.row_labels for arg in args if isinstance(arg, Matrix) and arg.indexed), None)

    def apply_to_columns(*columns: Column) -> Column:
        indices = Vector(LONG, np.arange(len(columns[0]))) if times is None else times
        return _apply_to_offset_windows(func, columns, Series.from_column(indices), indices, range, 0)

    return _apply_per_column(apply_to_columns, args)


@builtin
def twindow(
    func: Function, func_args: Value, T: Vector, range: Value, prevailing: Value = 0, excluded_period: Value = None
) -> Value:
    """Apply the aggregate func to the rows whose time T is within range, an inclusive pair of offsets from each row."""
    series, times = Series.from_column(T), _exclude_period(excluded_period, T)
    return _apply_per_column(
        lambda *columns: _apply_to_offset_windows(func, columns, series, times, range, prevailing),
        unpack_arguments(func_args),
    )


@tmoving.register_grouped
def _apply_tmoving_to_groups(
    groups: Groups, func: Function, T: Vector, func_args: Value, window: Value, excluded_period: Value
) -> Value:
    if not isinstance(func_args, Vector):
        return NotImplemented
    return _apply_to_time_windows(
        func, [func_args], Series(groups.offsets), _exclude_period(excluded_period, T), window
    )


@window.register_grouped
def _apply_window_to_groups(groups: Groups, func: Function, func_args: Value, range: Value) -> Value:
    return twindow.call_grouped(groups, func, func_args, Vector(LONG, np.arange(groups.offsets[-1])), range)


@twindow.register_grouped
def _apply_twindow_to_groups(
    groups: Groups, func: Function, func_args: Value, T: Vector, range: Value, prevailing: Value, excluded_period: Value
) -> Value:
    if not isinstance(func_args, Vector):
        return NotImplemented
    return _apply_to_offset_windows(
        func, [func_args], Series(groups.offsets), _exclude_period(excluded_period, T), range, prevailing
    )


def _apply_to_offset_windows(
    func: Function, columns: Sequence[Column], series: Series, times: Vector, offsets: Value, prevailing: Value
) -> Column:
    """Apply `func` to the rows whose `times` are within the pair `offsets` of each row's time.

    If `prevailing` is 1, a window starts at the last row at or before its start time. If it is 2, an offset of 0 means
    the current row.
    """
    if len(times) != len(columns[0]):
        raise Error(f"T must have one time per row ({len(columns[0])}), not {len(times)}.")
    if not isinstance(offsets, Pair) or gt(offsets.first, offsets.second):
        raise make_argument_error(offsets, "range", "an ascending pair")
    rule = require_in_range(0, 2, as_int(prevailing, "prevailing"), "prevailing")
    rows = np.arange(len(times))
    low, high = offsets
    starts = find_rows_after(series, times, neg(low), inclusive=rule != 1)
    starts = np.maximum(starts - 1, series.row_starts) if rule == 1 else starts
    stops = find_rows_after(series, times, neg(high))
    if rule == 2:
        starts = starts if get_raw(cast(low, LONG)) else rows
        stops = stops if get_raw(cast(high, LONG)) else rows + 1
    return _apply_to_valid_windows(func, columns, starts, stops, starts < stops)


@builtin("aggrTopN", aggregate=True)
def aggr_top_n(func: Function, func_args: Value, sorting_col: Vector, top: Value, ascending: bool = True) -> Value:
    """Apply the aggregate func to the first rows by sortingCol. top is a row count, or a fraction below 1."""
    *columns, keys = to_equal_length_columns([*unpack_arguments(func_args), sorting_col])
    rows, _ = _select_top_rows(Groups.from_offsets(np.array([0, len(keys)])), keys, top, ascending)
    return func(*(column.take(rows) for column in columns))


@aggr_top_n.register_grouped
def _apply_aggr_top_n_to_groups(
    groups: Groups, func: Function, func_args: Value, sorting_col: Vector, top: Value, ascending: bool
) -> Value:
    if not (func.is_aggregate and isinstance(func_args, Vector) and len(func_args) == len(sorting_col)):
        return NotImplemented
    rows, counts = _select_top_rows(groups, sorting_col, top, ascending)
    return apply_to_segments(func, [func_args.take(rows)], compute_offsets(counts))


def _select_top_rows(groups: Groups, keys: Column, top: Value, ascending: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the `top` rows of each group by `keys`, and the count per group. Null sorts first."""
    if type(top) is float:
        requested_counts = np.maximum(require_in_range(0, 1, top, "top") * groups.sizes, 1).astype(np.intp)
    else:
        requested_counts = np.full(groups.count, require_at_least(1, as_int(top, "top"), "top"))
    counts = np.minimum(requested_counts, groups.sizes)
    order = argsort_rows([Vector(INT, groups.codes), keys], [True, ascending])
    return order[concat_ranges(groups.offsets[:-1], counts)], counts


@builtin
def rolling(func: Function, func_args: Value, window: int, step: int = 1) -> Value:
    """Apply func to complete windows of window rows, starting one every step rows."""
    args = unpack_arguments(func_args)
    require_at_least(1, window, "window")
    require_at_least(1, step, "step")

    def compute_starts(rows: int) -> np.ndarray:
        return np.arange(0, rows - window + 1, step)

    def apply_rolling(parts: Sequence[Value]) -> Column:
        columns = to_equal_length_columns(parts)
        starts = compute_starts(len(columns[0]))
        results = apply_to_windows(func, columns, starts, starts + window)
        return results.values if isinstance(results, ArrayVector) and step == window else _cast_void_to_double(results)

    tabular = next((arg for arg in args if isinstance(arg, Matrix | Table)), None)
    if tabular is None:
        return apply_rolling(args)
    result_columns = [apply_rolling(parts) for parts in split_arguments_by_column(args, len(tabular.columns))]
    if isinstance(tabular, Table):
        return tabular.with_columns(result_columns)
    starts = compute_starts(tabular.rows)
    rows = len(result_columns[0]) if result_columns else 0
    labels = tabular.row_labels and tabular.row_labels.take(starts if rows == len(starts) else np.arange(rows))
    return Matrix.from_columns(result_columns, labels, tabular.col_labels)


@builtin
def talib(func: Function, *args: Value) -> Value:
    """Call the moving function func as TA-Lib does: leading nulls stay null, and windows start after them."""
    tabular = next((arg for arg in args if isinstance(arg, Matrix | Table)), None)
    if tabular is None:
        return _call_after_leading_nulls(func, args)
    if isinstance(tabular, Table):
        return map_table_columns(
            lambda *parts: _call_after_leading_nulls(func, parts), args, tabular.load(), may_hold_numbers
        )
    results = [_call_after_leading_nulls(func, parts) for parts in split_arguments_by_column(args, tabular.cols)]
    if results and are_all(results, Tuple):
        return Tuple(
            [tabular.with_values(concat(list(map(as_vector, columns)))) for columns in zip(*results, strict=True)]
        )
    return tabular.with_values(concat(list(map(as_vector, results))))


@talib.register_grouped
def _apply_talib_to_groups(groups: Groups, func: Function, *args: Value) -> Column | tuple[Column, ...]:
    vectors = [arg for arg in args if isinstance(arg, Vector)]
    if func.is_aggregate or not vectors or any(get_form(arg) and not isinstance(arg, Vector) for arg in args):
        return NotImplemented
    has_started = np.ones(len(groups.codes), bool)
    for vector in vectors:
        non_null_counts = np.append(0, np.cumsum(~vector.get_null_mask()))
        has_started &= non_null_counts[1:] > non_null_counts[groups.first][groups.codes]
    retained_offsets = np.append(0, np.cumsum(has_started))
    if not retained_offsets[-1]:
        return NotImplemented
    filtered_args = (arg.filter(has_started) if isinstance(arg, Vector) else arg for arg in args)
    result = func.call_grouped(Groups.from_offsets(np.unique(retained_offsets[groups.offsets])), *filtered_args)
    if result is NotImplemented:
        return result
    indices = np.where(has_started, retained_offsets[:-1], -1)
    return tuple(part.take(indices) for part in result) if isinstance(result, tuple) else result.take(indices)


def _call_after_leading_nulls(func: Function, args: Sequence[Value]) -> Value:
    vectors = to_equal_length_columns([arg for arg in args if isinstance(arg, Vector)])
    if not vectors:
        raise Error("Expected a vector, a matrix or a table among the arguments.")
    size = len(vectors[0])
    start = max(int(np.append(vector.get_null_mask(), False).argmin()) for vector in vectors)
    # If every value is null, `func` is still called, to determine the result type.
    result = func(*(arg.slice(start if start < size else 0, size) if isinstance(arg, Vector) else arg for arg in args))
    parts = result.items if isinstance(result, Tuple) else [result]
    columns = [part for part in parts if isinstance(part, Column)]
    if len(columns) < len(parts):
        raise Error(f"func must return a value for each row, which {func.name} does not.")
    if start:
        columns = [column.take(np.arange(size) - start) for column in columns]
    return Tuple(columns) if isinstance(result, Tuple) else columns[0]
