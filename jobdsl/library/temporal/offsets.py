"""Adding durations to times, combining dates with times of day, and converting between time zones."""

from datetime import UTC, timedelta, tzinfo
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.temporal.fields import EPOCH
from jobdsl.library.temporal.markets import add_open_days
from jobdsl.values import (
    DATE,
    DATETIME,
    LONG,
    MINUTE,
    MONTH,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    TIME,
    TIMESTAMP,
    VOID,
    Duration,
    Type,
    Value,
    Vector,
    apply_elementwise,
    cast,
    group_rows,
    make_scalar,
)
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.arithmetic import combine_null_masks
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.values.temporal import add_months
from jobdsl.values.types import NANOS_PER_DAY

if TYPE_CHECKING:
    from jobdsl import triggers
else:
    triggers = import_lazily("jobdsl.triggers")

_MONTHS_PER_UNIT = {"M": 1, "y": 12}
_DATED_TYPES = {MINUTE: DATETIME, SECOND: DATETIME, TIME: TIMESTAMP, NANOTIME: NANOTIMESTAMP}
_ZONE_STEP_SECONDS = 900  # UTC offsets change only on the quarter hour


def _is_temporal(type: Type) -> bool:
    return (type.element or type).is_temporal


def count_units(duration: Duration, type: Type) -> int:
    """Return `duration` as a count of the unit of `type`. Raise `Error` if the count is not an integer."""
    if type is MONTH and duration.unit in _MONTHS_PER_UNIT:
        return duration.count * _MONTHS_PER_UNIT[duration.unit]
    if duration.nanos is None or not type.nanos or duration.nanos % type.nanos:
        raise Error(f"The duration {duration} is not a multiple of the unit of type {type}.")
    return duration.nanos // type.nanos


def _make_temporal_vector(type: Type, raw: np.ndarray, nulls: np.ndarray | None) -> Vector:
    """Return `raw` as a vector of `type`. A value that overflows a 32-bit type becomes null."""
    if type.dtype != np.int64 and (is_out_of_range := np.abs(raw) >= -type.null).any():
        nulls = is_out_of_range if nulls is None else is_out_of_range | nulls
    return Vector.from_masked(type, raw, nulls)


@builtin("temporalAdd", "datetimeAdd", elementwise=True)
def temporal_add(obj: Value, duration: Value, unit: str | None = None) -> Value:
    """Add duration to obj.

    It is a duration such as 3M, or a count of unit, such as "d", "B" or an exchange's trading days.
    """
    if isinstance(duration, Duration):
        return temporal_add.implementation(obj, make_scalar(LONG, duration.count), duration.unit)
    if unit is None:
        raise make_argument_error(duration, "Without a unit, duration", "a duration such as 5d")
    return apply_elementwise(lambda x, counts: _add_units(x, counts, unit), obj, duration, accepts=_is_temporal)


def _add_units(x: Vector, counts: Vector, unit: str) -> Vector:
    type = x.type
    unit = "H" if unit == "h" else unit
    if type is VOID:
        return x
    if not type.is_temporal:
        raise Error(f"obj must be a date or a time, not {type}.")
    if not (counts.type.is_integral or counts.type is VOID):
        raise Error(f"duration must be an integer or a duration, not {counts.type}.")
    nulls = combine_null_masks(x, counts)
    raw = x.data.astype(np.int64, copy=False)
    steps = counts.data.astype(np.int64)
    if nulls is not None:
        if nulls.all():
            return Vector.full(type, len(nulls))
        raw = np.where(x.get_null_mask(), raw.max(), raw)
        steps = np.where(counts.get_null_mask(), 0, steps)
    if (nanos := Duration(1, unit).nanos) is not None and type is not MONTH:
        if nanos >= type.nanos:
            shifted = raw + steps * (nanos // type.nanos)
        elif (steps % (type.nanos // nanos)).any():
            raise Error(f"The duration in the unit '{unit}' is not a multiple of the unit of type {type}.")
        else:
            shifted = raw + steps // (type.nanos // nanos)
        return _make_temporal_vector(
            type, shifted % (NANOS_PER_DAY // type.nanos) if type.is_time_of_day else shifted, nulls
        )
    if type.is_time_of_day or (type is MONTH and unit not in _MONTHS_PER_UNIT):
        raise Error(f"The unit '{unit}' cannot be added to a {type}.")
    if unit in _MONTHS_PER_UNIT:
        return _make_temporal_vector(type, add_months(raw, type, steps * _MONTHS_PER_UNIT[unit]), nulls)
    if unit != "B" and len(unit) < 3:
        raise Error(f"'{unit}' is not a unit. Use one of y M w d B H m s ms us ns, or the name of a calendar.")
    units_per_day = NANOS_PER_DAY // type.nanos
    days, within_day = np.divmod(raw, units_per_day)
    return _make_temporal_vector(type, add_open_days(days, steps, unit) * units_per_day + within_day, nulls)


@builtin("concatDateTime", "concatDT")
@elementwise(2, every=True)
def concat_date_time(date: Vector, time: Vector) -> Vector:
    """Combine date and the time of day time into one value with the precision of time."""
    if date.type is not DATE or time.type not in _DATED_TYPES:
        raise Error(f"Expected a DATE and a time of day, not {date.type} and {time.type}.")
    type = _DATED_TYPES[time.type]
    midnight = cast(date, type)
    raw = midnight.data + time.data * np.int64(time.type.nanos // type.nanos)
    return _make_temporal_vector(type, raw, combine_null_masks(midnight, time))


def _convert_time_zone(x: Vector, source: tzinfo | None, target: tzinfo | None) -> Vector:
    """Convert `x` from the zone `source` to `target`, where None is the system zone.

    The offset is looked up once for each distinct quarter hour.
    """
    if x.type not in _DATED_TYPES.values():
        raise Error(f"Expected DATETIME, TIMESTAMP or NANOTIMESTAMP values, not {x.type}.")
    per_second = 10**9 // x.type.nanos
    steps = np.where(x.get_null_mask(), 0, x.data // np.int64(_ZONE_STEP_SECONDS * per_second))
    groups = group_rows([Vector(LONG, steps)])
    wall_times = [EPOCH + timedelta(seconds=_ZONE_STEP_SECONDS * step) for step in steps[groups.first].tolist()]
    shifts = [
        wall_time.replace(tzinfo=source).astimezone(target).replace(tzinfo=None) - wall_time for wall_time in wall_times
    ]
    seconds = np.array([shift.total_seconds() for shift in shifts], np.int64)
    return _make_temporal_vector(x.type, x.data + (seconds * per_second)[groups.codes], x.find_nulls())


@builtin("convertTZ")
@elementwise(every=True)
def convert_tz(obj: Vector, src_TZ: str, dest_TZ: str) -> Vector:
    """Convert obj from the time zone srcTZ to destTZ, such as "Asia/Tokyo"."""
    return _convert_time_zone(obj, triggers.get_timezone(src_TZ), triggers.get_timezone(dest_TZ))


@builtin
@elementwise(every=True)
def gmtime(x: Vector) -> Vector:
    """Convert X from local time to UTC."""
    return _convert_time_zone(x, get_context().tzinfo, UTC)


@builtin
@elementwise(every=True)
def localtime(x: Vector) -> Vector:
    """Convert X from UTC to local time."""
    return _convert_time_zone(x, UTC, get_context().tzinfo)
