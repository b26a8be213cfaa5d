"""The first and last days of weeks, months, quarters and years.

With `offset` and `n`, periods are grouped `n` at a time, counting from the one that contains `offset`.
"""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.numeric.operands import require_in_range
from jobdsl.library.temporal.fields import (
    EPOCH_WEEKDAY,
    get_day_of_month,
    get_day_of_week,
    get_first_day,
    map_days,
    to_months,
)
from jobdsl.values import DATE, Value, Vector, cast, get_raw, get_value_type, is_null, is_scalar
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin


class Periods:
    """A division of the calendar. Each period has a number, and a day that labels it."""

    at_end = False

    @abstractmethod
    def to_period(self, days: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def to_day(self, numbers: np.ndarray) -> np.ndarray: ...

    def find_anchor(self, days: np.ndarray) -> np.ndarray:
        """Return the period to count from for each of `days`.

        With `at_end`, it is the first whose label is not before the day. Otherwise it contains the day.
        """
        numbers = self.to_period(days)
        return numbers + (self.to_day(numbers) < days) if self.at_end else numbers


@dataclass
class Months(Periods):
    """Periods of `length` months, one of which starts with `month`, or ends with it if `at_end`."""

    length: int
    month: int = 1
    at_end: bool = False
    business: bool = False

    def __post_init__(self) -> None:
        if not 1 <= self.month <= 12:
            raise Error(f"A month must be a number from 1 to 12, not {self.month}.")

    def to_period(self, days: np.ndarray) -> np.ndarray:
        return (to_months(days) - self._start) // self.length

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        days = get_first_day((numbers + self.at_end) * self.length + self._start) - self.at_end
        if not self.business:
            return days
        weekday = get_day_of_week(days)
        return np.where(weekday < 5, days, days - weekday + (4 if self.at_end else 7))

    @property
    def _start(self) -> int:
        return self.month if self.at_end else self.month - 1


@dataclass
class Weeks(Periods):
    """Weeks that start with `weekday`, or end with it if `at_end`. Monday is 0."""

    weekday: int
    at_end: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.weekday <= 6:
            raise Error(f"weekday must be from 0 for Monday to 6 for Sunday, not {self.weekday}.")

    def to_period(self, days: np.ndarray) -> np.ndarray:
        return (days + EPOCH_WEEKDAY - self.weekday + 6 * self.at_end) // 7

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        return numbers * 7 + self.weekday - EPOCH_WEEKDAY


class Weekdays(Periods):
    """Monday to Friday. A weekend belongs to its Friday."""

    def to_period(self, days: np.ndarray) -> np.ndarray:
        weeks, weekday = np.divmod(days + EPOCH_WEEKDAY, 7)
        return weeks * 5 + np.minimum(weekday, 4)

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        weeks, weekday = np.divmod(numbers, 5)
        return weeks * 7 + weekday - EPOCH_WEEKDAY


@dataclass
class HalfMonths(Periods):
    """Months split at `split_day`.

    The first half is labeled by its first day, or by the day before if `labels_previous_day`.
    """

    split_day: int = 15
    labels_previous_day: bool = False

    def __post_init__(self) -> None:
        require_in_range(2, 27, self.split_day, "dayOfMonth")

    def to_period(self, days: np.ndarray) -> np.ndarray:
        return to_months(days) * 2 + (get_day_of_month(days) >= self.split_day)

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        months, is_second = np.divmod(numbers, 2)
        return get_first_day(months) + np.where(is_second, self.split_day - 1, -int(self.labels_previous_day))


@dataclass
class WeekdayMonths(Periods):
    """Months that start on `weekday` in the zero-based `week` of the calendar month, or in its last week for -1."""

    weekday: int = 0
    week: int = 0

    def __post_init__(self) -> None:
        Weeks(self.weekday)  # validates `weekday`

    def to_period(self, days: np.ndarray) -> np.ndarray:
        return to_months(days) - (days < self.to_day(to_months(days)))

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        start = get_first_day(numbers + (self.week < 0)) + 7 * self.week
        return start + (self.weekday - get_day_of_week(start)) % 7


def _compute_period_days(x: Vector, periods: Periods, offset: Value, n: int) -> Vector:
    if n < 1:
        raise Error(f"n must be positive, not {n}.")
    if n == 1:
        return map_days(x, lambda days: periods.to_day(periods.to_period(days)), DATE)
    if not is_scalar(offset) or is_null(offset) or not get_value_type(offset).has_date:
        raise make_argument_error(offset, "With n above 1, offset", "the date to count from")
    anchor = periods.find_anchor(np.array([get_raw(cast(offset, DATE))]))

    def map_to_period_day(days: np.ndarray) -> np.ndarray:
        numbers = periods.to_period(days)
        return periods.to_day(numbers + (anchor - numbers) % n if periods.at_end else numbers - (numbers - anchor) % n)

    return map_days(x, map_to_period_day, DATE)


def _register_month_bound(names: str, help: str, periods: Months) -> None:
    @builtin(*names.split(), help=help)
    @elementwise(every=True)
    def bound(x: Vector, offset: Value = None, n: int = 1) -> Vector:
        return _compute_period_days(x, periods, offset, n)


_register_month_bound("monthBegin monthStart", "Return the first day of the month.", Months(1))
_register_month_bound("monthEnd", "Return the last day of the month.", Months(1, at_end=True))
_register_month_bound("businessMonthBegin", "Return the first weekday of the month.", Months(1, business=True))
_register_month_bound(
    "businessMonthEnd", "Return the last weekday of the month.", Months(1, at_end=True, business=True)
)


def _register_bounds(prefix: str, period: str, length: int, business: bool) -> None:
    day = "weekday" if business else "day"

    @builtin(
        f"{prefix}Begin", help=f"Return the first {day} of the {period}, in a year that begins with startingMonth."
    )
    @elementwise(every=True)
    def begin(x: Vector, starting_month: int = 1, offset: Value = None, n: int = 1) -> Vector:
        return _compute_period_days(x, Months(length, starting_month, business=business), offset, n)

    @builtin(f"{prefix}End", help=f"Return the last {day} of the {period}, in a year that ends with endingMonth.")
    @elementwise(every=True)
    def end(x: Vector, ending_month: int = 12, offset: Value = None, n: int = 1) -> Vector:
        return _compute_period_days(x, Months(length, ending_month, at_end=True, business=business), offset, n)


_register_bounds("quarter", "quarter", 3, business=False)
_register_bounds("businessQuarter", "quarter", 3, business=True)
_register_bounds("year", "year", 12, business=False)
_register_bounds("businessYear", "year", 12, business=True)


@builtin
@elementwise(every=True)
def week_begin(x: Vector, weekday: int = 0, offset: Value = None, n: int = 1) -> Vector:
    """Return the first day of the week of X: its Monday, unless weekday specifies another day."""
    return _compute_period_days(x, Weeks(weekday), offset, n)


@builtin("weekEnd", "week")
@elementwise(every=True)
def week_end(x: Vector, weekday: int = 6, offset: Value = None, n: int = 1) -> Vector:
    """Return the last day of the week of X: its Sunday, unless weekday specifies another day."""
    return _compute_period_days(x, Weeks(weekday, at_end=True), offset, n)


@builtin
@elementwise(every=True)
def business_day(x: Vector, offset: Value = None, n: int = 1) -> Vector:
    """Return the date X from Monday to Friday, and the previous Friday on a weekend."""
    return _compute_period_days(x, Weekdays(), offset, n)


@builtin
@elementwise(every=True)
def semi_month_begin(x: Vector, day_of_month: int = 15, offset: Value = None, n: int = 1) -> Vector:
    """Return the first day of the month of X, or dayOfMonth if X is on or after it."""
    return _compute_period_days(x, HalfMonths(day_of_month), offset, n)


@builtin
@elementwise(every=True)
def semi_month_end(x: Vector, day_of_month: int = 15, offset: Value = None, n: int = 1) -> Vector:
    """Return the last day of the month before X, or dayOfMonth if X is on or after it."""
    return _compute_period_days(x, HalfMonths(day_of_month, labels_previous_day=True), offset, n)


@builtin
@elementwise(every=True)
def week_of_month(x: Vector, week: int = 0, weekday: int = 0, offset: Value = None, n: int = 1) -> Vector:
    """Return the latest date up to X that is the given weekday (Monday by default) in the given week of a month, from 0
    to 3.
    """
    require_in_range(0, 3, week, "week")
    return _compute_period_days(x, WeekdayMonths(weekday, week), offset, n)


@builtin
@elementwise(every=True)
def last_week_of_month(x: Vector, weekday: int = 0, offset: Value = None, n: int = 1) -> Vector:
    """Return the latest date up to X that is the last weekday (Monday by default) of a month."""
    return _compute_period_days(x, WeekdayMonths(weekday, -1), offset, n)
