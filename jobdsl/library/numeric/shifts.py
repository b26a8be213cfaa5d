"""Functions that compare each row with its neighbours or with its entire series."""

import numpy as np

from jobdsl.compute.window_frames import Buckets
from jobdsl.errors import Error
from jobdsl.library.numeric.operands import make_double_vector, require_choice
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.library.numeric.sliding import make_time_windows
from jobdsl.values import BOOL, Duration, Value, Vector, arithmetic, as_vector
from jobdsl.values.arguments import as_int
from jobdsl.values.operators import ne


def _shift_vector(series: Series, x: Vector, steps: int) -> Vector:
    if x.type.dtype.kind == "O":
        return x.take(series.shift(np.arange(len(x)), steps, -1))
    return Vector(x.type, series.shift(x.data, steps, x.type.null))


@register_series_function(1, every=True, is_shift=True)
def prev(series: Series, x: Vector) -> Vector:
    """Return the previous item for each item of X."""
    return _shift_vector(series, x, 1)


@register_series_function(1, every=True, is_shift=True)
def next_(series: Series, x: Vector) -> Vector:
    """Return the next item for each item of X."""
    return _shift_vector(series, x, -1)


@register_series_function(1, every=True, is_shift=True)
def move(series: Series, x: Vector, steps: Value) -> Vector:
    """Shift X forward by steps items, or backward if steps is negative. An indexed series also takes a duration."""
    if not isinstance(steps, Duration):
        return _shift_vector(series, x, as_int(steps, "steps"))
    if series.labels is None:
        raise Error(
            f"steps can be a duration ({steps}) only if X is an indexed series or matrix. Use tmove with a time vector."
        )
    return _look_up_asof(series, series.labels, x, steps)


@register_series_function(2, every=True)
def tmove(series: Series, T: Vector, x: Vector, window: Value) -> Vector:
    """Return the last value of X at or before each of the ascending times T minus window."""
    return _look_up_asof(series, T, x, window)


def _look_up_asof(series: Series, times: Vector, x: Vector, window: Value) -> Vector:
    window_starts = make_time_windows(series, times, window).starts
    return x.take(np.where(window_starts > series.row_starts, window_starts - 1, -1))


@register_series_function(1)
def deltas(series: Series, x: Vector, n: int = 1) -> Vector:
    """Return each value of X minus the value n items before it."""
    return arithmetic.sub(x, _shift_vector(series, x, n))


@register_series_function(1)
def ratios(series: Series, x: Vector) -> Vector:
    """Return each value of X divided by the previous one."""
    return arithmetic.ratio(x, _shift_vector(series, x, 1))


@register_series_function(1)
def percent_change(series: Series, x: Vector, n: int = 1) -> Vector:
    """Return the fractional change of each value of X from the value n items before it."""
    return make_double_vector(arithmetic.ratio(x, _shift_vector(series, x, n)).to_floats() - 1)


@register_series_function(3)
def true_range(series: Series, high: Vector, low: Vector, close: Vector) -> Vector:
    """Return the range of each period's high, its low and the previous close."""
    prices = np.array([high.to_floats(), low.to_floats(), _shift_vector(series, close, 1).to_floats()])
    return make_double_vector(np.ptp(prices, axis=0))


@register_series_function(1, every=True)
def value_changed(series: Series, x: Vector, mode: str = "prev") -> Vector:
    """Return whether each item of X differs from its neighbours. mode is "prev", "next", "either" or "both"."""
    before = as_vector(ne(x, _shift_vector(series, x, 1))).to_bool_mask()
    before[series.get_head_rows(1)] = False
    after = np.roll(before, -1)
    changes = {"prev": before, "next": after, "either": before | after, "both": before & after}
    return Vector(BOOL, changes[require_choice(changes, mode, "mode")])


def make_series_frames(series: Series) -> Buckets:
    """Return one frame for each series in `series`."""
    return series.as_groups()


@register_series_function(1)
def demean(series: Series, x: Vector) -> Vector:
    """Return each value of X minus the mean of X."""
    return make_double_vector(make_series_frames(series).compute_deviations(x.to_floats()))


@register_series_function(1)
def zscore(series: Series, x: Vector) -> Vector:
    """Return each value's deviation from the mean of X, in sample standard deviations."""
    frames, values = make_series_frames(series), x.to_floats()
    return make_double_vector(
        frames.compute_deviations(values) / frames.broadcast_to_rows(frames.standard_deviation(values, 1))
    )
