"""Parses cron expressions: Quartz syntax with six or seven fields, Unix syntax with five."""

import re
from collections.abc import Iterator
from datetime import date
from functools import lru_cache
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.triggers import descriptions
from jobdsl.triggers.cron_days import DayRule, list_matching_days, parse_days
from jobdsl.triggers.cron_fields import (
    HOUR,
    MINUTE,
    MONTH,
    QUARTZ_WEEKDAY,
    SECOND,
    UNIX_WEEKDAY,
    YEAR,
    expand_field,
)
from jobdsl.triggers.times_of_day import DayTimes

MAX_EXPRESSION_LENGTH = 1000
_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
# Within these years every month starts on every weekday, in both leap and common years.
_CALENDAR_CYCLE_YEARS = range(2000, 2028)
_MAX_LISTED_TIMES = 6


class CronDates(NamedTuple):
    """The day, month and year fields of an expression."""

    days: DayRule
    months: tuple[int, ...]
    years: tuple[int, ...] | None

    def iter_dates(self, first: date, last: date) -> Iterator[date]:
        """Yield the matching dates from `first` to `last` inclusive."""
        if not matches_some_date(self):
            return
        for year in self.years or range(first.year, last.year + 1):
            for month in self.months:
                if (year, month) < (first.year, first.month):
                    continue
                if (year, month) > (last.year, last.month):
                    return
                earliest = first.day if (year, month) == (first.year, first.month) else 1
                for day in list_matching_days(self.days, year, month):
                    if day >= earliest and (match := date(year, month, day)) <= last:
                        yield match

    def describe(self) -> str:
        """Describe the dates in English. Return "" if every date matches."""
        parts = [self.days.description]
        if len(self.months) < 12:
            parts.append("in " + descriptions.format_ranges(self.months, lambda month: descriptions.MONTHS[month - 1]))
        if self.years:
            parts.append("in " + descriptions.format_ranges(self.years))
        return " ".join(filter(None, parts))


@lru_cache(maxsize=4096)
def matches_some_date(dates: CronDates) -> bool:
    """Return whether any date matches `dates`, which is false for 30 February."""
    years = dates.years or _CALENDAR_CYCLE_YEARS
    return any(list_matching_days(dates.days, year, month) for year in years for month in dates.months)


@lru_cache(maxsize=16_384)
def parse_cron(expression: str) -> tuple[DayTimes, CronDates]:
    """Return the times of day and the dates of `expression`. Raise `Error` if it is invalid."""
    if len(expression) > MAX_EXPRESSION_LENGTH:
        raise Error(f"A cron expression can have at most {MAX_EXPRESSION_LENGTH} characters, not {len(expression)}.")
    text = expression.strip().upper()
    try:
        return _parse_fields(_NICKNAMES.get(text, text).split())
    except Error as error:
        raise Error(f"Invalid cron expression {expression!r}: {error}.") from None


def _parse_fields(fields: list[str]) -> tuple[DayTimes, CronDates]:
    if not 5 <= len(fields) <= 7:
        raise Error(
            f"it has {descriptions.format_count(len(fields), 'field')}, but Unix cron has 5 and Quartz cron 6 or 7"
        )
    is_unix = len(fields) == 5
    quartz_fields = ["0", *fields] if is_unix else fields
    seconds, minutes, hours, month_days, months, weekdays, years = [*quartz_fields, "*"][:7]
    times = DayTimes(_expand_minutes_of_day(hours, minutes), expand_field(SECOND, seconds), _is_wildcard(hours))
    days = parse_days(month_days, weekdays, UNIX_WEEKDAY if is_unix else QUARTZ_WEEKDAY)
    return times, CronDates(days, expand_field(MONTH, months), None if years == "*" else expand_field(YEAR, years))


@lru_cache(maxsize=4096)
def _expand_minutes_of_day(hours: str, minutes: str) -> tuple[int, ...]:
    minutes_of_hour = expand_field(MINUTE, minutes)
    return tuple(hour * 60 + minute for hour in expand_field(HOUR, hours) for minute in minutes_of_hour)


@lru_cache(maxsize=4096)
def _is_wildcard(hours: str) -> bool:
    """Return whether the field `hours` is *, a step such as */2, or equivalent to those."""
    return len(expand_field(HOUR, hours)) == 24 or bool(re.fullmatch(r"[*0]?/\d+", hours))


def describe_times(times: DayTimes) -> str:
    """Describe `times` in English, as in 'at 09:00 and 17:00' or 'every 15 minutes from 09:00 to 16:45'."""
    count = len(times.minutes) * len(times.seconds)
    if count <= _MAX_LISTED_TIMES:
        return "at " + descriptions.format_list(
            [descriptions.format_time(*divmod(times.get_second(index), 60)) for index in range(count)]
        )
    hours = sorted({minute // 60 for minute in times.minutes})
    minutes = sorted({minute % 60 for minute in times.minutes})
    first, last = times.get_second(0), times.get_second(count - 1)
    step = times.get_second(1) - first
    if all(times.get_second(index) == first + index * step for index in range(count)):
        every = descriptions.describe_interval(step)
        if first == 0 and last + step == descriptions.UNIT_SECONDS["day"]:
            return every
        start, end = (descriptions.format_time(*divmod(minute, 60)) for minute in (first, last))
        return f"{every} from {start} to {end}"
    parts = [
        f"every {unit}"
        if len(values) == size
        else f"{descriptions.pluralize(unit, len(values))} {descriptions.format_ranges(values)}"
        for unit, values, size in (("second", times.seconds, 60), ("minute", minutes, 60), ("hour", hours, 24))
        if (unit, values) != ("second", (0,))
    ]
    return "at " + " of ".join(parts)
