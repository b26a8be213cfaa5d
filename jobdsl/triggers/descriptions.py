"""English descriptions of the parts of a schedule."""

import re
from collections.abc import Callable, Iterable, Sequence
from datetime import date
from itertools import groupby

WEEKDAYS = ("Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday")
MONTHS = (
    *("January", "February", "March", "April", "May", "June"),
    *("July", "August", "September", "October", "November", "December"),
)
UNIT_SECONDS = {"day": 86_400, "hour": 3600, "minute": 60, "second": 1}


def get_weekday_index(day: date) -> int:
    """Return the index of the weekday of `day` in WEEKDAYS."""
    return day.isoweekday() % 7


def format_list(items: Sequence[str]) -> str:
    """Join `items` as in 'a, b and c'."""
    return f"{', '.join(items[:-1])} and {items[-1]}" if len(items) > 1 else "".join(items)


def format_ranges(numbers: Iterable[int], format_number: Callable[[int], str] = str) -> str:
    """Join the names of `numbers`, abbreviating three or more consecutive ones as 'first to last'."""
    parts = []
    for _, pairs in groupby(enumerate(sorted(set(numbers))), key=lambda pair: pair[1] - pair[0]):
        names = [format_number(number) for _, number in pairs]
        parts += [f"{names[0]} to {names[-1]}"] if len(names) > 2 else names
    return format_list(parts)


def format_ordinal(number: int) -> str:
    """Format `number` as in '1st' and '12th'."""
    suffix = "th" if 11 <= number % 100 <= 13 else {1: "st", 2: "nd", 3: "rd"}.get(number % 10, "th")
    return f"{number}{suffix}"


def pluralize(unit: str, count: int) -> str:
    """Return `unit`, with an "s" appended unless `count` is 1."""
    return unit if count == 1 else f"{unit}s"


def format_count(number: int, unit: str) -> str:
    """Format `number` with `unit`, as in '1 hour' and '2 hours'."""
    return f"{number} {pluralize(unit, number)}"


def format_duration(seconds: int) -> str:
    """Format `seconds` as in '1 hour 30 minutes'."""
    parts = []
    for unit, size in UNIT_SECONDS.items():
        number, seconds = divmod(seconds, size)
        if number:
            parts.append(format_count(number, unit))
    return " ".join(parts)


def describe_interval(seconds: int) -> str:
    """Describe a period of `seconds` as in 'every hour' and 'every 15 minutes'."""
    return "every " + re.sub(r"^1 (\w+)$", r"\1", format_duration(seconds))


def format_time(minute_of_day: int, second: int = 0) -> str:
    """Format `minute_of_day` and `second` as in '17:00' and '17:00:30'."""
    return f"{minute_of_day // 60:02}:{minute_of_day % 60:02}" + (f":{second:02}" if second else "")


def describe_weekdays(days: Iterable[int]) -> str:
    """Describe the weekday indices `days` as in 'on Monday to Friday'. Return "" for all seven."""
    from_monday = {day or 7 for day in days}
    return "on " + format_ranges(from_monday, lambda day: WEEKDAYS[day % 7]) if len(from_monday) < 7 else ""


def describe_month_days(days: Iterable[int]) -> str:
    """Describe `days` as in 'on the 1st and 15th of the month'."""
    return f"on the {format_ranges(days, format_ordinal)} of the month"
