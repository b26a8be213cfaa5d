"""Parses the schedules, dates and durations of flags and keyword arguments."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from numbers import Real
from typing import cast

from jobdsl.errors import Error, suggest_name
from jobdsl.triggers.cron_fields import MONTH_DAY, UNIX_WEEKDAY, expand_field
from jobdsl.triggers.descriptions import WEEKDAYS
from jobdsl.triggers.schedule import Schedule
from jobdsl.triggers.types import DEFAULT_ANCHOR_DATE, Cron, Frequency, Interval, Market, Times, Trigger

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]{1,9})?"
_DURATION_PART = rf"({_NUMBER}) ?({'|'.join(_UNITS)}) ?"
_MAX_DURATION_SECONDS = 100 * 366 * _UNITS["d"]
_DAY_GROUPS = {"weekdays": "mon-fri", "weekends": "sat,sun"}
_ON_EXAMPLES = "'mon-fri', 'sat,sun', '1,15' (days of the month), 'trading-day-4' or 'last-trading-day'"


def parse_duration(value: object) -> float:
    """Convert `value` to seconds: a number, a timedelta, or a string such as 90s, 15m, 1h30m or 1d."""
    seconds = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, Real) and not isinstance(value, bool):
        seconds = cast("float", value)
    elif isinstance(value, str):
        # An upper-case M is not lowered, because it means months in scripts.
        text = re.sub("[SHDW]", lambda unit: unit[0].lower(), value.strip())
        if re.fullmatch(_NUMBER, text):
            seconds = float(text)
        elif re.fullmatch(f"(?:{_DURATION_PART})+", text):
            seconds = sum(float(number) * _UNITS[unit] for number, unit in re.findall(_DURATION_PART, text))
    if seconds is None:
        raise Error(f"{value!r} is not a duration. Give seconds, or a number with a unit: 90s, 15m, 2h, 1d.")
    if not 0 <= seconds <= _MAX_DURATION_SECONDS:
        raise Error(f"A duration must be from zero to 100 years, not {value!r}.")
    return float(seconds)


def parse_date(value: object, label: str = "The date") -> date:
    """Convert `value` to a date: a date, a datetime, or a string such as 2027-01-04 or 2027.01.04.

    `label` starts the error message.
    """
    with suppress(ValueError, TypeError):
        if isinstance(value, date):
            return date(value.year, value.month, value.day)
        if isinstance(value, str):
            return date.fromisoformat(value.strip().replace(".", "-"))
    raise Error(f"{label} must be a date such as 2027-01-04, not {repr(value)[:80]}.")


def parse_schedule(
    *,
    at: object = None,
    on: object = None,
    cron: str | None = None,
    every: object = None,
    between: object = None,
    zone: str,
    start: date | str | None = None,
    end: date | str | None = None,
    calendar: str | None = None,
) -> Schedule:
    """Return the schedule that `at`, `on`, `cron`, `every` and the other arguments describe.

    Only their syntax is checked; call `validate` on the result.
    """
    for name, value in (("cron", cron), ("timezone", zone), ("calendar", calendar)):
        if not isinstance(value, str | None):
            raise Error(f"`{name}` must be text, not {value!r}.")
    days = None if on is None else ",".join(str(item).strip().lower() for item in _split_items(on))
    trading_day = _parse_trading_day(days or "")
    days = days if trading_day is None else None
    first = None if start is None else parse_date(start, "The start")
    last = None if end is None else parse_date(end, "The end")
    if every is None and between is None:
        trigger = _parse_trigger(at, days, cron)
    elif at is None and cron is None:
        trigger = parse_interval(every, between, days, first)
    else:
        raise Error("`every` and `between` cannot be combined with `at` or `cron`. Use `between` for the times of day.")
    return Schedule(trigger, zone, first, last, calendar, trading_day)


def parse_interval(every: object, between: object, on: str | None, start: date | None) -> Interval:
    """Return the trigger for the options `every`, `between` and `on`. The date `start` anchors its grid."""
    if every is None:
        raise Error("`between` needs `every`, such as 90s or 15m.")
    try:
        seconds = parse_duration(every)
    except Error as error:
        raise Error(f"every: {error}") from None
    if seconds % 1 or not seconds:
        raise Error(f"`every` must be a positive whole number of seconds, not {every!r}.")
    if between is None:
        return Interval(int(seconds), None, *_parse_days(on), start or DEFAULT_ANCHOR_DATE)
    return Interval(int(seconds), _parse_window(between), *_parse_days(on))


def _parse_window(between: object) -> tuple[int | Market, int | Market]:
    bounds = between.split("..") if isinstance(between, str) else _split_items(between)
    with suppress(Error, ValueError):
        opening, closing = (_parse_market_time(bound) or _parse_minute_of_day(bound) for bound in bounds)
        return opening, closing
    raise Error(f"`between` must be two times, such as 09:00..16:00 or open+5m..close, not {between!r}.")


def _split_items(value: object) -> list[object]:
    """Return the items of `value`: a list, a comma-separated string, or a list of such strings."""
    values = list(value) if isinstance(value, Iterable) and not isinstance(value, str | bytes) else [value]
    return [item for value in values for item in (value.split(",") if isinstance(value, str) else [value])]


def _parse_trading_day(on: str) -> int | None:
    if nth := re.fullmatch("trading-day-([0-9]{1,4})", on):
        return int(nth[1])
    return {"first-trading-day": 1, "last-trading-day": -1}.get(on)


def _parse_trigger(at: object, on: str | None, cron: str | None) -> Trigger:
    if cron is not None:
        if at is not None or on is not None:
            raise Error("Give either `cron`, or `at` and `on`: a cron expression has its own times and days.")
        return Cron(cron)
    if at is None:
        raise Error("A schedule needs `at`, such as 17:30 or close+15m, or `cron`, or `every`.")
    times = _split_items(at)
    markets = [market for item in times if (market := _parse_market_time(item))]
    if not markets:
        return Times(tuple(sorted(map(_parse_minute_of_day, times))), *_parse_days(on))
    if len(times) > 1:
        raise Error("A time relative to the open or close cannot be combined with other times. Make a job for each.")
    if on is not None:
        raise Error(
            f"With a time relative to the open or close, `on` can be trading-day-4 or last-trading-day, not {on!r}."
        )
    return markets[0]


def _parse_market_time(item: object) -> Market | None:
    parts = re.fullmatch(r"(open|close)\s*(?:([+-])(.*))?", str(item).strip(), re.IGNORECASE | re.ASCII)
    if not parts:
        return None
    anchor, sign, distance = parts.groups()
    if sign and re.fullmatch(_NUMBER, distance.strip()):
        raise Error(f"{item!r} needs a unit, as in {anchor}{sign}{distance.strip()}m.")
    seconds = parse_duration(distance) if sign else 0
    if seconds % 1:
        raise Error(f"{item!r} must be a whole number of seconds from the {anchor}.")
    return Market("open" if anchor.lower() == "open" else "close", int(-seconds if sign == "-" else seconds))


def _parse_minute_of_day(item: object) -> int:
    parsed = item
    if isinstance(item, str):
        for time_format in ("%H:%M", "%H:%Mm", "%H:%M:%S"):
            with suppress(ValueError):
                parsed = datetime.strptime(item.strip(), time_format).time()
    if not isinstance(parsed, time):
        raise Error(f"`at` must be a time from 00:00 to 23:59, or one such as open-30m or close+15m, not {item!r}.")
    if parsed.tzinfo:
        raise Error(f"`at` must be a time without a time zone, not {parsed}. Pass the zone as `timezone`.")
    if parsed.second or parsed.microsecond:
        raise Error(f"`at` takes whole minutes, not {parsed}. A cron expression can specify seconds.")
    return parsed.hour * 60 + parsed.minute


def _parse_days(on: str | None) -> tuple[Frequency, tuple[int, ...]]:
    if on is None or on == "daily":
        return "D", ()
    text = ",".join(_DAY_GROUPS.get(item, item) for item in on.split(",")).upper()
    with suppress(Error):
        if re.fullmatch("[0-9,-]+", text):
            return "M", expand_field(MONTH_DAY, text)
        if re.fullmatch("[A-Z,-]+", text):
            return "W", expand_field(UNIX_WEEKDAY, text)
    hint = suggest_name(on, [*_DAY_GROUPS, *map(str.lower, WEEKDAYS), "daily", "last-trading-day"])
    raise Error(f"`on` must be days such as {_ON_EXAMPLES}, not {on!r}.{hint}")
