"""Trading calendars: the days on which a market is open, and its hours."""

import sys
from calendar import monthrange
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import Any

from jobdsl.errors import Error, suggest_name
from jobdsl.triggers.types import iter_date_range

# The supported years of an exchange whose holidays follow rules, and so have no last year.
_RULE_YEARS = range(1970, 2100)
# Closures listed for _MIN_TABLE_YEARS consecutive years, up to _MIN_TABLE_END_YEAR or later, are a table of recurring
# holidays rather than one-off events.
_MIN_TABLE_YEARS = 6
_MIN_TABLE_END_YEAR = 2025

# These exchanges share the holidays of the Shanghai exchange. The futures exchanges have different hours.
_CHINESE_FUTURES = ("CFFEX", "SHFE", "DCE", "CZCE", "INE")
_MAINLAND_CHINA = ("SZSE", "XSHE", *_CHINESE_FUTURES)


class CalendarEnded(Error):
    """The requested date is after the last year whose holidays are known."""


@lru_cache(maxsize=1024)
def resolve_exchange_code(name: str) -> str | None:
    """Return the exchange code for the case-insensitive name or alias `name` (XNYS for nyse), or None."""
    import exchange_calendars

    codes = {code.upper(): code for code in exchange_calendars.get_calendar_names()}
    codes |= dict.fromkeys(_MAINLAND_CHINA, "XSHG")
    return exchange_calendars.resolve_alias(codes[name.upper()]) if name.upper() in codes else None


class TradingCalendar:
    """An exchange's sessions minus the user's holidays. For any other name, weekdays minus the user's holidays."""

    def __init__(self, name: str, holidays: frozenset[date] = frozenset()) -> None:
        self.name = name
        self.holidays = holidays
        self.exchange = resolve_exchange_code(name)
        if self.exchange:
            self.years = _get_supported_years(self.exchange)
        elif holidays:
            self.years = range(min(holidays).year, max(holidays).year + 1)
        else:
            import exchange_calendars

            hint = suggest_name(name, exchange_calendars.get_calendar_names())
            raise Error(f"Unknown calendar {name!r}.{hint or ' Use the code of an exchange, such as XNYS or XLON.'}")

    def is_open(self, day: date) -> bool:
        """Return whether the market trades on `day`. Raise `Error` if `day` is outside the calendar's years."""
        if day.year > self.years[-1]:
            raise CalendarEnded(self.describe_end())
        if day.year < self.years[0]:
            raise Error(f"The calendar {self.name} starts in {self.years[0]}, after {day}. Use a later start date.")
        if day in self.holidays:
            return False
        return day in _load_sessions(self.exchange, day.year // 10) if self.exchange else day.isoweekday() <= 5

    def describe_end(self) -> str:
        """Return a message that states the calendar's last year and how to extend it."""
        remedy = "Upgrade the package exchange_calendars" if self.exchange else "Add holidays with addMarketHoliday"
        return f"The calendar {self.name} is known only to the end of {self.years[-1]}. {remedy} to go further."

    def iter_trading_days(self, first: date, last: date) -> Iterator[date]:
        """Return the trading days from `first` to `last` inclusive."""
        return filter(self.is_open, iter_date_range(first, last))

    def is_trading_day(self, day: date, nth: int | None) -> bool:
        """Return whether `day` is a trading day and, if `nth` is set, the month's `nth` one (-1 for the last)."""
        if not self.is_open(day):
            return False
        if nth is None:
            return True
        if nth == -1:
            month_end = day.replace(day=monthrange(day.year, day.month)[1])
            return all(later == day for later in self.iter_trading_days(day, month_end))
        return day.day >= nth and len(list(self.iter_trading_days(day.replace(day=1), day))) == nth

    def get_hours(self, day: date) -> dict[str, int]:
        """Return the "open" and "close" of the trading day `day`, in seconds since the epoch."""
        if not self.exchange or self.name.upper() in _CHINESE_FUTURES:
            raise Error(f"The calendar {self.name} is a list of holidays, with no open or close. Use a time of day.")
        return _load_sessions(self.exchange, day.year // 10)[day]


@lru_cache(maxsize=256)
def _get_supported_years(exchange: str) -> range:
    import exchange_calendars

    calendar = exchange_calendars.get_calendar(exchange)
    earliest, latest = calendar.bound_min(), calendar.bound_max()
    first = earliest.year + (not earliest.is_year_start) if earliest else _RULE_YEARS[0]
    last = latest.year - (not latest.is_year_end) if latest else _find_last_tabulated_year(calendar)
    return range(max(first, _RULE_YEARS[0]), min(last, _RULE_YEARS[-1]) + 1)


def _find_last_tabulated_year(calendar: Any) -> int:
    """Return the last year of the shortest holiday table of `calendar`.

    Some calendars declare no end but list their lunar holidays year by year. The tables are read from the calendar's
    class and module, because the merged list is as long as the longest table.
    """
    import pandas as pd

    holidays = {pd.Timestamp(day) for day in calendar.adhoc_holidays}
    attributes = vars(sys.modules[type(calendar).__module__]) | vars(type(calendar))
    tables = [holidays] + [
        holidays.intersection(attribute)
        for name, attribute in attributes.items()
        # Miscellaneous closures are not the table of one holiday, however many years they span.
        if "misc" not in name
        and isinstance(attribute, list | pd.DatetimeIndex)
        and all(isinstance(day, date) for day in attribute)
    ]
    end_years = set()
    for table in tables:
        years = sorted({day.year for day in table})[-_MIN_TABLE_YEARS:]
        if (
            len(years) == _MIN_TABLE_YEARS
            and years[-1] - years[0] < _MIN_TABLE_YEARS
            and years[-1] >= _MIN_TABLE_END_YEAR
        ):
            end_years.add(years[-1])
    first = min(end_years, default=_RULE_YEARS[-1])
    # A table appears to end a year before the others if its last holiday falls on a weekend.
    return first + 1 if first + 1 in end_years else first


@lru_cache(maxsize=256)
def _load_sessions(exchange: str, decade: int) -> dict[date, dict[str, int]]:
    import exchange_calendars

    years = _get_supported_years(exchange)
    first, last = max(decade * 10, years[0]), min(decade * 10 + 9, years[-1])
    table = exchange_calendars.get_calendar(exchange, start=f"{first}-01-01", end=f"{last}-12-31").schedule
    opens, closes = (table[column].dt.as_unit("s").astype("int64").tolist() for column in ("open", "close"))
    return {
        day: {"open": opened, "close": closed}
        for day, opened, closed in zip(table.index.date, opens, closes, strict=True)
    }
