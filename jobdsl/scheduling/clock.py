"""Clocks and time arithmetic. An instant is an integer number of microseconds since the epoch."""

import time
from datetime import date, datetime, timedelta

from jobdsl.errors import Error
from jobdsl.triggers import get_timezone, to_datetime, to_instant

SECOND = 1_000_000
DAY = 86_400 * SECOND
# The margins keep zones, deadlines and preceding periods inside the range of `datetime`.
_MIN_RUN_DATE = date(1000, 1, 1)
_MAX_RUN_DATE = date(8999, 12, 31)


class Clock:
    """The wall clock. Calling it returns the current instant."""

    # A virtual clock advances only when it is set, so no other process can follow it.
    is_virtual = False
    # Notifications are recorded and not sent.
    is_rehearsal = False

    def __call__(self) -> int:
        return time.time_ns() // 1000


wall_clock = Clock()


class VirtualClock(Clock):
    """A clock that advances only when `now` is set."""

    is_virtual = True

    def __init__(self, now: int, is_rehearsal: bool = True) -> None:
        self.now = now
        self.is_rehearsal = is_rehearsal

    def __call__(self) -> int:
        return self.now


def to_instant_in_zone(timestamp: datetime | date, zone: str) -> int:
    """Return `timestamp` as an instant. A date means its midnight, and a naive datetime is interpreted in `zone`."""
    if not isinstance(timestamp, datetime):
        timestamp = datetime(timestamp.year, timestamp.month, timestamp.day)
    return to_instant(timestamp if timestamp.tzinfo else timestamp.replace(tzinfo=get_timezone(zone)))


def get_day_bounds(first: date, last: date, zone: str) -> tuple[int, int]:
    """Return the interval `(after, until]` that covers the dates `first` to `last` in `zone`."""
    return to_instant_in_zone(first, zone) - 1, to_instant_in_zone(last + timedelta(days=1), zone) - 1


def resolve_time_limit(start: int, limit: float | str, zone: str) -> int:
    """Return the instant `limit` seconds after `start`, or, if `limit` is "HH:MM", its next occurrence in `zone`."""
    if not isinstance(limit, str):
        return start + round(limit * SECOND)
    timestamp = datetime.fromisoformat(f"{to_datetime(start, zone).date()}T{limit}")
    # `fold` selects the second pass through an hour that repeats when daylight saving time ends.
    candidates = (to_instant_in_zone(timestamp, zone), to_instant_in_zone(timestamp.replace(fold=1), zone))
    return next((at for at in candidates if at > start), None) or to_instant_in_zone(
        timestamp + timedelta(days=1), zone
    )


def check_run_date(day: date) -> None:
    """Raise `Error` if `day` is too early or too late for a run date."""
    if not _MIN_RUN_DATE <= day <= _MAX_RUN_DATE:
        raise Error(f"A run date must be from {_MIN_RUN_DATE} to {_MAX_RUN_DATE}, not {day}.")


def format_log_timestamp(instant: int, zone: str) -> str:
    """Format `instant` in `zone` as the timestamp of a line in a run's log."""
    return to_datetime(instant, zone).isoformat(" ", "microseconds")[:26]
