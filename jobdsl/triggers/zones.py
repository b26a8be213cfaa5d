"""Instants, time zones, and how the wall clock of one day maps to instants."""

from bisect import bisect_left
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache
from typing import Literal, NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from jobdsl.errors import Error, suggest_name
from jobdsl.triggers.descriptions import WEEKDAYS, get_weekday_index

MICROSECONDS = 1_000_000
SECONDS_PER_DAY = 86_400
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
# A margin inside datetime's range, so that no zone or offset from a market's close can overflow it.
FIRST_DAY, LAST_DAY = date(2, 1, 1), date(9998, 12, 31)


@lru_cache(maxsize=1024)
def get_timezone(name: str) -> ZoneInfo:
    """Return the time zone with the IANA name `name`. Raise `Error`, with a suggestion, if there is none."""
    try:
        return ZoneInfo(name)
    except KeyError, ValueError, OSError, TypeError, ImportError:
        valid_names = sorted(available_timezones())
        city_matches = [
            zone for zone in valid_names if zone.lower().endswith("/" + str(name).lower().replace(" ", "_"))
        ]
        hint = (
            suggest_name(city_matches[0] if city_matches else str(name), valid_names)
            or " Use a name such as 'Europe/London'."
        )
        raise Error(f"Unknown time zone {name!r}.{hint}") from None


def to_instant(timestamp: datetime) -> int:
    """Convert the aware datetime `timestamp` to an instant."""
    return (timestamp - EPOCH) // timedelta(microseconds=1)


def to_datetime(instant: int, zone: str) -> datetime:
    """Convert `instant` to an aware datetime in `zone`."""
    return (EPOCH + timedelta(microseconds=instant)).astimezone(get_timezone(zone))


def format_instant(instant: int, zone: str) -> str:
    """Format `instant` in `zone`, as in `Mon 2027-01-04 17:00:00 EST`."""
    timestamp = to_datetime(instant, zone)
    return f"{WEEKDAYS[get_weekday_index(timestamp)][:3]} {timestamp:%Y-%m-%d %H:%M:%S %Z}"


def to_local_date(second: int, zone: str) -> date:
    """Return the date in `zone` at `second` since the epoch, clamped to [FIRST_DAY, LAST_DAY]."""
    if second >= _LAST_SECOND:
        return LAST_DAY
    return datetime.fromtimestamp(second, get_timezone(zone)).date() if second > _FIRST_SECOND else FIRST_DAY


def _get_utc_midnight(day: date) -> int:
    return (day - EPOCH.date()).days * SECONDS_PER_DAY


_FIRST_SECOND, _LAST_SECOND = (
    _get_utc_midnight(FIRST_DAY) - SECONDS_PER_DAY,
    _get_utc_midnight(LAST_DAY) + SECONDS_PER_DAY,
)


class DaySegment(NamedTuple):
    """The seconds of a day in [`first`, `stop`), during which the UTC offset is constant.

    Second `s` of the day occurs `origin + s` seconds after the epoch. Skipped seconds never occur: for them, `origin`
    is the end of the gap. A repeated segment is the second pass through its seconds.
    """

    kind: Literal["normal", "skipped", "repeated"]
    origin: int
    first: int
    stop: int


@lru_cache(maxsize=16_384)
def split_day(day: date, zone: str) -> tuple[DaySegment, ...]:
    """Return the segments of `day` in `zone` in chronological order: one, unless the UTC offset changes."""
    rules = get_timezone(zone)
    old_offset = _get_utc_offset(datetime(day.year, day.month, day.day, tzinfo=rules))
    new_offset = _get_utc_offset(datetime(day.year, day.month, day.day, 23, 59, 59, tzinfo=rules, fold=1))
    midnight = _get_utc_midnight(day)
    if old_offset == new_offset:
        return (DaySegment("normal", midnight - old_offset, 0, SECONDS_PER_DAY),)

    search_range = range(midnight - SECONDS_PER_DAY, midnight + 2 * SECONDS_PER_DAY)
    transition = search_range[
        bisect_left(
            search_range, True, key=lambda second: _get_utc_offset(datetime.fromtimestamp(second, rules)) == new_offset
        )
    ]
    wall_time_before, wall_time_after = (
        min(max(transition + offset - midnight, 0), SECONDS_PER_DAY) for offset in (old_offset, new_offset)
    )
    return (
        DaySegment("normal", midnight - old_offset, 0, wall_time_before),
        DaySegment("skipped", transition, wall_time_before, wall_time_after)
        if new_offset > old_offset
        else DaySegment("repeated", midnight - new_offset, wall_time_after, wall_time_before),
        DaySegment("normal", midnight - new_offset, max(wall_time_before, wall_time_after), SECONDS_PER_DAY),
    )


def _get_utc_offset(timestamp: datetime) -> int:
    return int((timestamp.utcoffset() or timedelta()).total_seconds())
