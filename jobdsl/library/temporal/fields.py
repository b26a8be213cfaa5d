"""The current time, and the numeric fields of dates and times."""

from collections.abc import Callable
from datetime import datetime, timedelta

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import elementwise
from jobdsl.values import BOOL, DATE, INT, MONTH, NANOTIMESTAMP, TIMESTAMP, VOID, Type, Value, Vector, cast, make_scalar
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.values.temporal import rescale
from jobdsl.values.types import UNIT_NANOS

EPOCH = datetime(1970, 1, 1)
EPOCH_WEEKDAY = 3  # a Thursday, counting Monday as 0

DayRule = Callable[[np.ndarray], np.ndarray]


@builtin
def now(nano_second: bool = False) -> Value:
    """Return the current date and time as a TIMESTAMP, or as a NANOTIMESTAMP if nanoSecond is true."""
    micros = (get_context().now() - EPOCH) // timedelta(microseconds=1)
    return make_scalar(NANOTIMESTAMP, micros * 1000) if nano_second else make_scalar(TIMESTAMP, micros // 1000)


@builtin
def today() -> Value:
    """Return the current date. In a scheduled run, return the date for which the run was due."""
    return make_scalar(DATE, (get_context().today() - EPOCH.date()).days)


def map_days(x: Vector, rule: DayRule, type: Type) -> Vector:
    """Apply `rule` to each date of `x` as days since 1970. A long vector uses a lookup table over its date range."""
    if not (x.type.has_date or x.type is VOID):
        raise Error(f"X must contain dates, not {x.type} values.")
    dates = cast(x, DATE)
    days = dates.data
    nulls = dates.find_nulls()
    if nulls is not None:
        if nulls.all():
            return Vector.full(type, len(x))
        days = np.where(nulls, days.max(), days)
    if len(days) > 1000 and (last := int(days.max())) - (first := int(days.min())) < len(days):
        return Vector.from_masked(type, rule(np.arange(first, last + 1)).astype(type.dtype).take(days - first), nulls)
    return Vector.from_masked(type, rule(days.astype(np.int64)), nulls)


def to_months(days: np.ndarray) -> np.ndarray:
    return rescale(days, DATE, MONTH)


def get_first_day(months: np.ndarray) -> np.ndarray:
    return rescale(months, MONTH, DATE)


def get_day_of_week(days: np.ndarray) -> np.ndarray:
    return (days + EPOCH_WEEKDAY) % 7


def get_day_of_month(days: np.ndarray) -> np.ndarray:
    return days - get_first_day(to_months(days)) + 1


def _get_day_of_year(days: np.ndarray) -> np.ndarray:
    return days - get_first_day(to_months(days) // 12 * 12) + 1


def _get_week_of_year(days: np.ndarray) -> np.ndarray:
    """Return the ISO week of `days`. A week runs from Monday to Sunday, and belongs to the year of its Thursday."""
    return (_get_day_of_year(days - get_day_of_week(days) + 3) + 6) // 7


def _count_days_in_month(days: np.ndarray) -> np.ndarray:
    return get_first_day(to_months(days) + 1) - get_first_day(to_months(days))


def _is_period_start(days: np.ndarray, months: int) -> np.ndarray:
    return days == get_first_day(to_months(days) // months * months)


def _is_in_leap_year(days: np.ndarray) -> np.ndarray:
    return _count_days_in_month(get_first_day(to_months(days) // 12 * 12 + 1)) == 29


def _register_date_field(names: str, help: str, rule: DayRule, type: Type = INT) -> None:
    @builtin(*names.split(), help=help)
    @elementwise(every=True)
    def field(x: Vector) -> Vector:
        return map_days(x, rule, type)


_register_date_field("year", "Return the year of a date.", lambda days: to_months(days) // 12)
_register_date_field(
    "quarterOfYear", "Return the quarter of a date, from 1 to 4.", lambda days: to_months(days) % 12 // 3 + 1
)
_register_date_field("monthOfYear", "Return the month of a date, from 1 to 12.", lambda days: to_months(days) % 12 + 1)
_register_date_field("weekOfYear", "Return the ISO week of a date, from 1 to 53.", _get_week_of_year)
_register_date_field("dayOfYear", "Return the day of the year, from 1 to 366.", _get_day_of_year)
_register_date_field("dayOfMonth", "Return the day of the month, from 1 to 31.", get_day_of_month)
_register_date_field("dayOfWeek", "Return the day of the week, from 0 for Monday to 6 for Sunday.", get_day_of_week)
_register_date_field("daysInMonth", "Return the number of days in the month of a date.", _count_days_in_month)
_register_date_field(
    "isMonthStart", "Return whether a date is the first of its month.", lambda days: _is_period_start(days, 1), BOOL
)
_register_date_field(
    "isMonthEnd", "Return whether a date is the last of its month.", lambda days: _is_period_start(days + 1, 1), BOOL
)
_register_date_field(
    "isQuarterStart", "Return whether a date is the first of its quarter.", lambda days: _is_period_start(days, 3), BOOL
)
_register_date_field(
    "isQuarterEnd",
    "Return whether a date is the last of its quarter.",
    lambda days: _is_period_start(days + 1, 3),
    BOOL,
)
_register_date_field(
    "isYearStart isYearBegin",
    "Return whether a date is the first of its year.",
    lambda days: _is_period_start(days, 12),
    BOOL,
)
_register_date_field(
    "isYearEnd", "Return whether a date is the last of its year.", lambda days: _is_period_start(days + 1, 12), BOOL
)
_register_date_field("isLeapYear", "Return whether a date is in a leap year.", _is_in_leap_year, BOOL)


@builtin
@elementwise(every=True)
def weekday(x: Vector, start_from_sunday: bool = True) -> Vector:
    """Return the day of the week of X, from 0 to 6. Sunday is 0, or Monday if startFromSunday is false."""
    return map_days(x, lambda days: get_day_of_week(days + start_from_sunday), INT)


def extract_time_field(x: Vector, unit: str, modulus: int) -> np.ndarray:
    """Return the times in `x` as counts of `unit`, modulo `modulus`. The result for nulls is undefined."""
    if x.type is MONTH:
        return np.zeros(len(x), np.int32)
    nanos = UNIT_NANOS[unit]
    raw = x.data
    counts = raw // (nanos // x.type.nanos) if nanos >= x.type.nanos else raw * np.int64(x.type.nanos // nanos)
    return counts - counts // modulus * modulus  # NumPy divides by a constant far faster than it takes remainders


def _register_time_field(names: str, help: str, unit: str, modulus: int) -> None:
    @builtin(*names.split(), help=help)
    @elementwise(every=True)
    def field(x: Vector) -> Vector:
        if x.type is VOID:
            return Vector.full(INT, len(x))
        if not x.type.is_temporal:
            raise Error(f"X must contain times, not {x.type} values.")
        return Vector.from_masked(INT, extract_time_field(x, unit, modulus), x.find_nulls())


_register_time_field("hour hourOfDay", "Return the hour of a time, from 0 to 23.", "h", 24)
_register_time_field("minuteOfHour", "Return the minute of a time, from 0 to 59.", "m", 60)
_register_time_field("secondOfMinute", "Return the second of a time, from 0 to 59.", "s", 60)
_register_time_field("millisecond", "Return the milliseconds past the second.", "ms", 10**3)
_register_time_field("microsecond", "Return the microseconds past the second.", "us", 10**6)
_register_time_field("nanosecond", "Return the nanoseconds past the second.", "ns", 10**9)
