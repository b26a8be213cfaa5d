"""Built-ins for the trading calendars that schedules use, including user-added holidays."""

from datetime import date
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.home import require_writable_home
from jobdsl.lazy import import_lazily
from jobdsl.values import DATE, Value, Vector, as_vector, is_scalar, typestr
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl import triggers
else:
    triggers = import_lazily("jobdsl.triggers")


@builtin
def get_market_calendar(market_name: str, start_date: Value = None, end_date: Value = None) -> Vector:
    """Return a market's trading days from startDate to endDate inclusive; by default, for all supported years."""
    calendar = triggers.TradingCalendar(market_name, triggers.read_holidays(get_context().home, market_name))
    first = date(calendar.years[0], 1, 1) if start_date is None else _to_date(start_date, "startDate")
    last = date(calendar.years[-1], 12, 31) if end_date is None else _to_date(end_date, "endDate")
    days = np.array(list(calendar.iter_trading_days(first, last)), "datetime64[D]")
    return Vector(DATE, days.astype(DATE.dtype))


@builtin
def add_market_holiday(market_name: str, holiday: Value, date_type: str = "holidayDate") -> None:
    """Add holiday to the calendar marketName. A new name creates a calendar of weekdays that excludes these days."""
    if date_type != "holidayDate":
        raise Error(f"dateType can only be 'holidayDate', not {date_type!r}. List the days when the market is closed.")
    triggers.add_holidays(require_writable_home(get_context().home), market_name, _to_dates(holiday, "holiday"))


def _to_date(value: Value, parameter: str) -> date:
    if not is_scalar(value):
        raise Error(f"{parameter} must be a single DATE, not {typestr(value)}.")
    return _to_dates(value, parameter)[0]


def _to_dates(value: Value, parameter: str) -> list[date]:
    vector = as_vector(value)
    if vector.type is not DATE:
        raise Error(f"{parameter} must be of type DATE, not {vector.type.name}.")
    # NumPy returns an integer for a date outside Python's range, which includes the null sentinel.
    days = vector.data.astype("datetime64[D]").tolist()
    if not all(isinstance(day, date) for day in days):
        raise Error(f"{parameter} must not be null, or outside the years 1 to 9999.")
    return days
