"""Rounding of times and numbers to the bar that contains them."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.numeric.operands import require_choice
from jobdsl.library.temporal.offsets import count_units
from jobdsl.values import LONG, Duration, Type, Value, Vector, apply_elementwise, as_vector, make_scalar, to_text
from jobdsl.values.arguments import as_int
from jobdsl.values.arithmetic import combine_null_masks
from jobdsl.values.registry import builtin
from jobdsl.values.types import NANOS_PER_DAY


@builtin(elementwise=True)
def bar(x: Value, interval: Value, closed: str = "left") -> Value:
    """Round X down to a multiple of interval, an integer or a duration, or up if closed is "right"."""
    should_round_up = require_choice(("left", "right"), closed, "closed") == "right"
    if not isinstance(interval, Duration):
        return apply_elementwise(
            lambda values, widths: _round_to_bars(values, widths, should_round_up), x, interval, accepts=_supports_bars
        )

    def round_by_duration(times: Vector) -> Vector:
        return _round_to_bars(times, as_vector(make_scalar(LONG, count_units(interval, times.type))), should_round_up)

    return apply_elementwise(round_by_duration, x, accepts=_supports_bars)


def _supports_bars(type: Type) -> bool:
    return type.is_temporal or type.is_numeric


def _round_to_bars(x: Vector, widths: Vector, should_round_up: bool) -> Vector:
    if not _supports_bars(x.type):
        raise Error(f"X must contain numbers or times, not {x.type} values.")
    sizes = widths.to_floats() if widths.type.is_numeric else None
    if sizes is None or not ((sizes > 0) & (x.type.is_floating | (sizes % 1 == 0))).all():
        raise Error(f"interval must be a positive integer or duration, not {to_text(widths):.60}.")
    if x.type.is_floating:
        counts = x.to_floats() / sizes
        # 0.3 / 0.1 is just under 3.
        is_on_edge = np.isclose(counts, np.rint(counts), rtol=2 * np.finfo(float).eps, atol=0)
        return Vector.from_floats(
            x.type, np.where(is_on_edge, np.rint(counts), (np.ceil if should_round_up else np.floor)(counts)) * sizes
        )
    is_in_range = sizes.max(initial=0) < -x.type.null
    width = widths.data.astype(x.type.dtype if is_in_range else np.int64)
    width = width[0] if len(width) == 1 else width  # NumPy divides much faster by a scalar
    bars = -(-x.data // width) if should_round_up else x.data // width
    bars *= width
    return Vector.from_masked(x.type, bars, combine_null_masks(x, widths))


@builtin
@elementwise(every=True)
def daily_aligned_bar(
    x: Vector, time_offset: Vector, n: Value, time_end: Vector | None = None, merge_session_end: bool = False
) -> Vector:
    """Return the start of the bar of length n that contains each time in X.

    Bars are counted from the session openings in timeOffset.
    """
    if not x.type.is_temporal or not 0 < x.type.nanos <= 10**9:
        raise Error(f"X must contain times with a precision of a second or finer, not {x.type} values.")
    opens = _convert_session_times(time_offset, "timeOffset", x.type)
    width = (
        count_units(n, x.type) if isinstance(n, Duration) else as_int(n, "n") * time_offset.type.nanos // x.type.nanos
    )
    if width < 1:
        raise Error(f"n must be a positive integer or duration, not {to_text(n)}.")
    units_per_day = NANOS_PER_DAY // x.type.nanos
    time_of_day = x.data - x.data // np.int64(units_per_day) * units_per_day
    # A time before the day's first opening gets index -1, which is the session that opened the previous evening.
    order = np.argsort(opens)
    session = order[np.searchsorted(opens[order], time_of_day, "right") - 1]
    elapsed = (time_of_day - opens[session]) % units_per_day
    offset_in_bar = elapsed % width
    if merge_session_end:
        if time_end is None or len(time_end) != len(opens):
            raise Error(
                f"With mergeSessionEnd, timeEnd must have one time for each time in timeOffset ({len(opens)}), not "
                f"{0 if time_end is None else len(time_end)}."
            )
        closes = _convert_session_times(time_end, "timeEnd", x.type)
        offset_in_bar[(offset_in_bar == 0) & (elapsed > 0) & (time_of_day == closes[session])] = width
    starts = x.data - offset_in_bar
    return Vector.from_masked(x.type, starts % units_per_day if x.type.is_time_of_day else starts, x.find_nulls())


def _convert_session_times(times: Vector, name: str, type: Type) -> np.ndarray:
    if not times.type.is_time_of_day or times.type.nanos < type.nanos or times.has_nulls or not len(times):
        raise Error(
            f"{name} must contain times of day that are no more precise than X ({type}), not {to_text(times):.60}."
        )
    return times.data * np.int64(times.type.nanos // type.nanos)
