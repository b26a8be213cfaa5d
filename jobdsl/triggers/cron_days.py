"""The day-of-month and day-of-week fields of a cron expression."""

import re
from calendar import SATURDAY, SUNDAY, monthrange, weekday
from datetime import datetime, timedelta
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.triggers import descriptions
from jobdsl.triggers.cron_fields import MONTH_DAY, UNIX_WEEKDAY, Field, expand_field

_ANY = ("*", "?")


class SteppedDays(NamedTuple):
    """Days that croniter computes. The fields are normalized to lists of numbers, which it interprets correctly."""

    description: str
    month_days: str = "*"
    weekdays: str = "*"
    either: bool = False

    def list_days(self, year: int, month: int) -> tuple[int, ...]:
        """Return the matching days of `month` in `year`."""
        from croniter import croniter

        start = datetime(year, month, 1) - timedelta(minutes=1)
        iterator = croniter(f"0 0 {self.month_days} * {self.weekdays}", start, day_or=self.either)
        in_month = takewhile(lambda day: (day.year, day.month) == (year, month), iterator.all_next(datetime))
        return tuple(day.day for day in in_month)


class AnchoredDay(NamedTuple):
    """Quartz's L, L-3, 15W, LW and L-3W, which croniter rejects or miscomputes.

    Day 0 is the last day of the month, and -1 the day before.
    """

    day: int
    nearest_weekday: bool

    @property
    def description(self) -> str:
        if self.day == 0:
            return f"on the last {'weekday' if self.nearest_weekday else 'day'} of the month"
        day = (
            descriptions.format_ordinal(self.day)
            if self.day > 0
            else f"{descriptions.format_ordinal(1 - self.day)} last day"
        )
        if self.nearest_weekday:
            return f"on the weekday nearest the {day} of the month"
        return f"on the {day} of the month"

    def list_days(self, year: int, month: int) -> tuple[int, ...]:
        """Return the matching days of `month` in `year`."""
        length = monthrange(year, month)[1]
        day = self.day if self.day > 0 else length + self.day
        if not 1 <= day <= length:
            return ()
        if self.nearest_weekday and weekday(year, month, day) == SATURDAY:
            return (day - 1 if day > 1 else day + 2,)
        if self.nearest_weekday and weekday(year, month, day) == SUNDAY:
            return (day + 1 if day < length else day - 2,)
        return (day,)


DayRule = SteppedDays | AnchoredDay


@lru_cache(maxsize=16_384)
def list_matching_days(rule: DayRule, year: int, month: int) -> tuple[int, ...]:
    """Return the days of `month` in `year` that match `rule`, cached."""
    return rule.list_days(year, month)


@lru_cache(maxsize=4096)
def parse_days(month_days: str, weekdays: str, numbering: Field) -> DayRule:
    """Parse the fields `month_days` and `weekdays`. `numbering` is the day-of-week field of the cron dialect."""
    if month_days == weekdays == "?":
        raise Error("only one of the day-of-month and day-of-week fields can be '?'")
    by_month, by_week = _parse_month_days(month_days), _parse_weekdays(weekdays, numbering)
    if weekdays in _ANY:
        return by_month
    if month_days in _ANY:
        return by_week
    if numbering != UNIX_WEEKDAY or isinstance(by_month, AnchoredDay) or re.search("#|L$", weekdays):
        raise Error("the day-of-month and day-of-week fields are both given; put '?' in one of them")
    # Unix cron fires when either field matches, unless one of them starts with a star.
    either = not (month_days.startswith("*") or weekdays.startswith("*"))
    if either and not (by_month.description and by_week.description):
        return SteppedDays("")
    description = (" and " if either else " if that is ").join(
        filter(None, (by_month.description, by_week.description))
    )
    return SteppedDays(description, by_month.month_days, by_week.weekdays, either)


def _parse_month_days(text: str) -> DayRule:
    if last := re.fullmatch(r"L(?:-([0-9]{1,4}))?(W?)", text):
        if (before := int(last[1] or 0)) > 30:
            raise MONTH_DAY.make_error(text, "at most 30 days can be taken from the last")
        return AnchoredDay(-before, bool(last[2]))
    if nearest := re.fullmatch(r"([0-9]+)W", text):
        return AnchoredDay(MONTH_DAY.parse_value(nearest[1]), True)
    if "," in text and re.search("[LW]", text):
        raise MONTH_DAY.make_error(text, "L and W cannot be part of a list")
    days = expand_field(MONTH_DAY, "*" if text in _ANY else text)
    return SteppedDays(
        descriptions.describe_month_days(days) if len(days) < 31 else "", month_days=",".join(map(str, days))
    )


def _parse_weekdays(text: str, numbering: Field) -> SteppedDays:
    def to_weekday_index(number: int) -> int:
        return (number - numbering.low) % 7

    if "," in text and re.search("[L#]", text):
        raise numbering.make_error(text, "L and # cannot be part of a list")
    if match := re.fullmatch(r"(\w+)(?:L|#(.*))", text):
        day = to_weekday_index(numbering.parse_value(match[1]))
        nth = match[2]
        if nth not in (None, "1", "2", "3", "4", "5"):
            raise numbering.make_error(text, "the number after # must be from 1 to 5")
        position = descriptions.format_ordinal(int(nth)) if nth else "last"
        description = f"on the {position} {descriptions.WEEKDAYS[day]} of the month"
        return SteppedDays(description, weekdays=f"{day}#{nth}" if nth else f"L{day}")
    # L by itself is the last day of the week.
    days = sorted(
        {to_weekday_index(number) for number in expand_field(numbering, {"?": "*", "L": "SAT"}.get(text, text))}
    )
    return SteppedDays(descriptions.describe_weekdays(days), weekdays=",".join(map(str, days)))
