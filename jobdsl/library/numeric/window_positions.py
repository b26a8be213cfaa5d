"""Moving-window functions that find an index or a streak."""

import numpy as np

from jobdsl.library.higher_order.segments import apply_to_windows
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.library.numeric.sliding import get_window_length, make_time_windows
from jobdsl.values import INT, Value, Vector, as_vector
from jobdsl.values.arguments import require_at_least
from jobdsl.values.registry import builtin, get_builtin


def _find_starts(series: Series, window: Value) -> np.ndarray:
    if series.labels is not None:
        return make_time_windows(series, series.labels, window).starts
    return series.get_window_starts(min(get_window_length(window), series.size + 1))


def _is_too_short(series: Series, window: Value, min_periods: int | None) -> np.ndarray:
    """Return a mask of the windows with too few rows. A time window is too short only if `min_periods` is set."""
    if min_periods is None:
        min_periods = get_window_length(window) if series.labels is None else 1
    return np.arange(series.size) + 1 - _find_starts(series, window) < require_at_least(1, min_periods, "minPeriods")


def _find_next_true(flags: np.ndarray) -> np.ndarray:
    """Return, for each row, the first row at or after it where `flags` is true, or the row count."""
    return np.minimum.accumulate(np.where(flags, np.arange(len(flags)), len(flags))[::-1])[::-1]


@register_series_function(1)
def mifirst_not(series: Series, x: Vector, window: Value, min_periods: int | None = None) -> Vector:
    """Return the index of the first non-null value of X in each moving window, or -1."""
    starts = _find_starts(series, window)
    valid_rows = _find_next_true(~x.get_null_mask())[starts]
    return Vector.from_masked(
        INT,
        np.where(valid_rows <= np.arange(len(x)), valid_rows - starts, -1),
        _is_too_short(series, window, min_periods),
    )


@register_series_function(1)
def milast_not(series: Series, x: Vector, window: Value, min_periods: int | None = None) -> Vector:
    """Return the index of the last non-null value of X in each moving window, or -1."""
    valid_rows = np.maximum.accumulate(np.where(x.get_null_mask(), -1, np.arange(len(x))))
    return Vector.from_masked(
        INT, np.maximum(valid_rows - _find_starts(series, window), -1), _is_too_short(series, window, min_periods)
    )


def _limit_to_window(name: str, series: Series, x: Vector, window: Value, min_periods: int | None) -> Vector:
    starts = _find_starts(series, window)
    rows = np.arange(len(x))
    valid_counts = np.append(0, np.cumsum(~x.get_null_mask()))
    is_incomplete = _is_too_short(series, window, min_periods) | (
        valid_counts[1:] - valid_counts[starts] < (min_periods or 1)
    )
    return Vector.from_masked(INT, np.minimum(as_vector(get_builtin(name)(x)).data, rows - starts), is_incomplete)


@register_series_function(1)
def m_low_range(series: Series, x: Vector, window: Value, min_periods: int | None = None) -> Vector:
    """Return `lowRange` of X, limited to each moving window."""
    return _limit_to_window("lowRange", series, x, window, min_periods)


@register_series_function(1)
def m_top_range(series: Series, x: Vector, window: Value, min_periods: int | None = None) -> Vector:
    """Return `topRange` of X, limited to each moving window."""
    return _limit_to_window("topRange", series, x, window, min_periods)


@builtin(aggregate=True)
def max_positive_streak(x: Value) -> Value:
    """Return the maximum sum of consecutive positive values of X."""
    return get_builtin("max")(get_builtin("cumPositiveStreak")(x))


@register_series_function(1)
def mmax_positive_streak(series: Series, x: Vector, window: Value) -> Vector:
    """Return the maximum sum of consecutive positive values of X in each moving window."""
    streaks = as_vector(get_builtin("cumPositiveStreak")(x))
    starts = _find_starts(series, window)
    rows = np.arange(len(x))
    if not len(x):
        return streaks
    # A window can truncate only the streak that contains its first row.
    sums = streaks.data
    breaks = np.minimum(_find_next_true(streaks.data == 0)[starts], rows + 1)
    first_sum = np.where(breaks > starts, sums[breaks - 1] - np.append(0, sums)[starts], 0)
    later_max = as_vector(apply_to_windows(get_builtin("max"), [streaks], np.minimum(breaks, rows), rows + 1)).data
    return Vector.from_masked(
        streaks.type,
        np.where(breaks > rows, first_sum, np.maximum(first_sum, later_max)),
        _is_too_short(series, window, None),
    )
