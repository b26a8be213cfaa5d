"""Moving windows: which rows each one contains, and which results are null."""

from collections.abc import Callable, Sequence

import numpy as np

from jobdsl.compute.windows import Ranges
from jobdsl.errors import Error
from jobdsl.library.numeric.series import Series
from jobdsl.values import Duration, Value, Vector, cast, to_text
from jobdsl.values.arguments import as_int, require_at_least
from jobdsl.values.arithmetic import add_duration


def get_window_length(window: Value) -> int:
    if isinstance(window, Duration):
        raise Error(
            f"window can be a duration ({window}) only if X is an indexed series or matrix. Use a tm function, such "
            "as tmsum, with a time vector."
        )
    return require_at_least(1, as_int(window, "window"), "window")


def compute_moving_statistic(
    series: Series,
    statistic: Callable[..., Vector],
    vectors: Sequence[Vector],
    options: Sequence[Value],
    window: Value,
    min_periods: int | None,
) -> Vector:
    """Compute `statistic` over each moving window of `vectors`.

    The result is null where a window has fewer than `min_periods` non-null values or, if `min_periods` is None, where a
    row-count window is incomplete.
    """
    if min_periods is not None:
        require_at_least(1, min_periods, "minPeriods")
    ranges = Ranges(find_window_starts(series, window))
    is_row_window = series.labels is None
    if is_row_window and min_periods is not None and min_periods > get_window_length(window):
        raise Error(f"minPeriods must be at most the window, {get_window_length(window)}, not {min_periods}.")
    result = statistic(ranges, *vectors, *options)
    if is_row_window and (min_periods is None or not any(x.has_nulls for x in vectors)):
        return overwrite_rows(result, series.get_head_rows((min_periods or get_window_length(window)) - 1), None)
    if min_periods is None:
        return result
    counts = ranges.count_true(~np.any([x.get_null_mask() for x in vectors], axis=0))
    return overwrite_rows(result, np.flatnonzero(counts < min_periods), None)


def find_window_starts(series: Series, window: Value) -> np.ndarray:
    """Return the first row of each window. `window` is a row count, or a label distance in an indexed series."""
    if series.labels is None:
        return series.get_window_starts(get_window_length(window))
    return make_time_windows(series, series.labels, window).starts


def overwrite_rows(vector: Vector, rows: np.ndarray, values: Vector | None) -> Vector:
    """Set `rows` of `vector` to `values`, or to null, and return it. `vector` must not be shared."""
    if vector.type.dtype.kind == "O":
        vector = Vector(vector.type, vector.data)  # Drop the encoded form of the strings.
    vector.data[rows] = vector.type.null if values is None else values.data
    return vector


def make_time_windows(series: Series, times: Vector, window: Value) -> Ranges:
    """Return, for each row, the range of rows up to it whose time is later than its own minus `window`."""
    if (window.count if isinstance(window, Duration) else as_int(window, "window")) < 1:
        raise Error(f"window must be positive, not {window}.")
    return Ranges(find_rows_after(series, times, window))


def find_rows_after(series: Series, times: Vector, distance: Value, inclusive: bool = False) -> np.ndarray:
    """Return, for each row, the first row of its series whose time is later than its own minus `distance`.

    If `inclusive`, an equal time also matches.
    """
    if not (times.type.is_temporal or times.type.is_integral) or times.has_nulls:
        raise Error(f"The times must be temporal values or integers, with no nulls, not {to_text(times):.60}.")
    ticks = times.data.astype(np.int64, copy=False)
    descents = np.flatnonzero(ticks[1:] < ticks[:-1]) + 1
    if len(descents := np.setdiff1d(descents, series.starts, assume_unique=True)):
        raise Error(
            f"The times must be ascending, but decrease at index {descents[0] - series.row_starts[descents[0]]}."
        )
    return series.search(ticks, _subtract_distance(times, ticks, distance) - inclusive)


def _subtract_distance(times: Vector, ticks: np.ndarray, distance: Value) -> np.ndarray:
    if isinstance(distance, Duration) and distance.nanos is None and times.type.has_date:
        shifted = add_duration(times, Duration(-distance.count, distance.unit))
        return cast(shifted, times.type).data.astype(np.int64)
    return ticks - convert_to_ticks(distance, times)


def convert_to_ticks(distance: Value, times: Vector) -> int:
    """Convert `distance` to the unit of `times`. An integer is already in that unit."""
    if not isinstance(distance, Duration):
        return as_int(distance, "window")
    if distance.nanos is None or not times.type.nanos or distance.nanos % times.type.nanos:
        raise Error(f"The duration {distance} is not a multiple of the unit of type {times.type}.")
    return distance.nanos // times.type.nanos
