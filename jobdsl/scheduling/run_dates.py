"""Maps slots to run dates, and run dates to slots.

A slot's run date is its date in the job's time zone or, if it is relative to `open` or `close`, its session's date.
"""

import contextlib
import itertools
from collections.abc import Iterator
from datetime import date, timedelta
from functools import lru_cache

from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.scheduling.clock import get_day_bounds
from jobdsl.triggers import Schedule, to_datetime

# A session can open on the day before its date, and both the offset and the time zone add up to a day.
_SESSION_OFFSETS = (0, -1, 1, -2, 2, -3, 3)


def iter_dates(first: date, last: date) -> Iterator[date]:
    """Iterate over the dates from `first` to `last` inclusive."""
    return map(date.fromordinal, range(first.toordinal(), last.toordinal() + 1))


class RunDates:
    """The run dates of `schedule`, given the `holidays` that the home adds to its calendar.

    Dates before the schedule's `start` have slots too, because a backfill can run them.
    """

    def __init__(self, schedule: Schedule, holidays: frozenset[date]) -> None:
        self.start = schedule.start or date.min
        self._schedule = replace(schedule, start=None)
        self._holidays = holidays

    def get_run_date(self, slot: int) -> date:
        """Return the run date of `slot`."""
        day = to_datetime(slot, self._schedule.zone).date()
        if not self._schedule.follows_sessions:
            return day
        sessions = (day + timedelta(days=offset) for offset in _SESSION_OFFSETS)
        return next((session for session in sessions if self.count_slots(session, slot, slot)), day)

    def get_bounds(self, day: date) -> tuple[int, int]:
        """Return an interval `(after, until]` that contains the slots of the run date `day`, and no others."""
        return _get_bounds(self._schedule, self._holidays, day)

    def iter_slots(self, day: date, after: int | None = None) -> Iterator[int]:
        """Yield the slots of the run date `day`, or only those later than `after`."""
        lower, upper = self.get_bounds(day)
        return self._schedule.iter_slots(lower if after is None else max(lower, after), upper, self._holidays)

    def find_next_slot(self, after: int) -> int | None:
        """Return the first slot later than the instant `after`, or None."""
        return self._schedule.find_next_slot(after, self._holidays)

    def find_last_slot(self, day: date, until: int) -> int | None:
        """Return the last slot of the run date `day` that is not later than the instant `until`, or None."""
        with contextlib.suppress(Error):
            lower, upper = self.get_bounds(day)
            return self._schedule.find_last_slot(min(upper, until), lower, self._holidays)
        return None

    def get_first_slots(self, day: date) -> tuple[int, ...]:
        """Return up to two slots of `day`, which tell whether it has none, one or several."""
        return _get_first_slots(self._schedule, self._holidays, day)

    def count_slots(self, day: date, first: int, last: int) -> int:
        """Return the number of slots of `day` from the instant `first` to `last` inclusive."""
        with contextlib.suppress(Error):
            after, until = self.get_bounds(day)
            return self._schedule.count_slots(max(after, first - 1), min(until, last), self._holidays)
        return 0


def _get_bounds(schedule: Schedule, holidays: frozenset[date], day: date) -> tuple[int, int]:
    if schedule.follows_sessions:
        return schedule.get_session_bounds(day, holidays)
    return get_day_bounds(day, day, schedule.zone)


@lru_cache(maxsize=4096)
def _get_first_slots(schedule: Schedule, holidays: frozenset[date], day: date) -> tuple[int, ...]:
    with contextlib.suppress(Error):  # A date outside the calendar's years has no slot.
        return tuple(itertools.islice(schedule.iter_slots(*_get_bounds(schedule, holidays, day), holidays), 2))
    return ()
