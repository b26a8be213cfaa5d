"""Computes a job's slots from its trigger, time zone, date range and calendar."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from functools import lru_cache
from itertools import islice

import msgspec

from jobdsl.errors import Error
from jobdsl.triggers import descriptions
from jobdsl.triggers.calendars import CalendarEnded, TradingCalendar
from jobdsl.triggers.intervals import IntervalSlots
from jobdsl.triggers.times_of_day import SlotRange
from jobdsl.triggers.types import Cron, Interval, Market, Times, Trigger, iter_date_range
from jobdsl.triggers.zones import MICROSECONDS, SECONDS_PER_DAY, get_timezone, to_datetime, to_instant, to_local_date

Holidays = frozenset[date]

FOREVER = 2**63 - 1
MAX_NEXT_TIMES = 100_000
# A session can open on the day before its trading day, and a trigger's offset adds up to one more day.
_MARKET_MARGIN = timedelta(days=2)


class Schedule(msgspec.Struct, frozen=True):
    """When a job is due. Its fields are a stored format, like those of the triggers.

    `start` and `end` are inclusive dates in the zone. `calendar` drops closed days, and `trading_day` keeps only the
    month's nth trading day, or its last for -1. `holidays` are those that the user added to that calendar.
    `start_time` (inclusive) and `end_time` (exclusive) truncate the first and the last day.
    """

    trigger: Trigger
    zone: str
    start: date | None = None
    end: date | None = None
    calendar: str | None = None
    trading_day: int | None = None
    start_time: time | None = None
    end_time: time | None = None

    @property
    def follows_sessions(self) -> bool:
        """Whether its slots are relative to the open or close of a trading session."""
        bounds = self.trigger.window or () if isinstance(self.trigger, Interval) else [self.trigger]
        return any(isinstance(bound, Market) for bound in bounds)

    def get_session_bounds(self, day: date, holidays: Holidays = frozenset()) -> tuple[int, int]:
        """Return an interval `(after, until]` with the slots of the session `day`. Requires `follows_sessions`."""
        trigger = self.trigger
        calendar = TradingCalendar(self.calendar or "", holidays)
        if not calendar.is_trading_day(day, self.trading_day):
            return 0, 0
        if isinstance(trigger, Market):
            first = last = calendar.get_hours(day)[trigger.anchor] + trigger.offset
        else:
            assert isinstance(trigger, Interval)
            span = IntervalSlots(trigger, self.zone, calendar, self.trading_day).get_window_range(day)
            if not (span.indices and trigger.includes_date(day)):
                return 0, 0
            first, last = span.origin, span.get_second(span.indices[-1])
        return first * MICROSECONDS - 1, last * MICROSECONDS

    def find_next_slot(self, instant: int, holidays: Holidays = frozenset()) -> int | None:
        """Return the first slot after `instant`, or None. Raise `CalendarEnded` if the calendar ends before it."""
        for span in self._iter_ranges(instant, FOREVER, holidays):
            return span.get_second(span.indices[0]) * MICROSECONDS
        return None

    def iter_slots(self, after: int, until: int, holidays: Holidays = frozenset()) -> Iterator[int]:
        """Yield the slots in (`after`, `until`], oldest first. Raise `CalendarEnded` at the end of the calendar."""
        for span in self._iter_ranges(after, until, holidays):
            for index in span.indices:
                yield span.get_second(index) * MICROSECONDS

    def find_last_slot(self, instant: int, after: int, holidays: Holidays = frozenset()) -> int | None:
        """Return the last slot in (`after`, `instant`] that is within the calendar's years, or None."""
        window = SECONDS_PER_DAY * MICROSECONDS
        while instant > after:
            since = max(after, instant - window)
            if ranges := list(self._iter_ranges_within_calendar(since, instant, holidays)):
                return ranges[-1].get_second(ranges[-1].indices[-1]) * MICROSECONDS
            instant = since
            window = window * 4
        return None

    def count_slots(self, after: int, until: int, holidays: Holidays = frozenset()) -> int:
        """Return the number of slots in (`after`, `until`] that are within the calendar's years."""
        return _count_slots(self, after, until, holidays)

    def describe(self) -> str:
        """Describe the schedule in English, for listings."""
        times, days = self.trigger.describe()
        if self.trading_day:
            position = "last" if self.trading_day == -1 else descriptions.format_ordinal(self.trading_day)
            trading = f"the {position} {self.calendar} trading day of the month"
            days = f"{days}, if that is {trading}" if days else f"on {trading}"
        elif self.calendar:
            days = f"{days}, if {self.calendar} is open" if days else f"on {self.calendar} trading days"
        elif not days and times.startswith("at "):
            days = "every day"
        bounds = (("from", self.start, self.start_time), ("until", self.end, self.end_time))
        period = " ".join(f"{preposition} {day}{f' {at}' if at else ''}" for preposition, day, at in bounds if day)
        return ", ".join(filter(None, [f"{times} {days}".strip(), period]))

    def validate(self, now: int, holidays: Holidays = frozenset()) -> list[str]:
        """Raise `Error` if the schedule is invalid at the instant `now`. Return warnings for its author."""
        today = to_local_date(now // MICROSECONDS, get_timezone(self.zone).key)
        warnings = self.trigger.validate()
        if self.start and self.end and self.end < self.start:
            raise Error(f"The end date {self.end} is before the start date {self.start}.")
        calendar_warnings = self._check_calendar(max(today, self.start or today), holidays)
        warnings += calendar_warnings
        try:
            if self.find_next_slot(now, holidays) is not None:
                return warnings
        except CalendarEnded:
            message = f"The schedule ({self.describe()}) has no slot on a known trading day."
            raise CalendarEnded(" ".join([message, *calendar_warnings])) from None
        if self.end and self.end < today:
            return [*warnings, f"The end date {self.end} has passed, so the job will never run."]
        return [*warnings, f"The schedule ({self.describe()}) has no slot left, so the job will never run."]

    def _check_calendar(self, first_day: date, holidays: Holidays) -> list[str]:
        if self.trading_day not in (None, -1, *range(1, 32)):
            raise Error(f"The trading day of the month must be from 1 to 31, or the last, not {self.trading_day}.")
        if self.calendar is None:
            if self.trading_day or self.follows_sessions:
                raise Error("A schedule that follows a market's days or hours needs a calendar, such as XNYS.")
            return []
        calendar = TradingCalendar(self.calendar, holidays)
        last_year = calendar.years[-1]
        ends_soon = last_year <= first_day.year + 1 and (self.end is None or self.end.year > last_year)
        return [calendar.describe_end()] if ends_soon else []

    def _iter_ranges_within_calendar(self, after: int, until: int, holidays: Holidays) -> Iterator[SlotRange]:
        with suppress(CalendarEnded):
            yield from self._iter_ranges(after, until, holidays)

    def _iter_ranges(self, after: int, until: int, holidays: Holidays) -> Iterator[SlotRange]:
        """Yield the slots in (`after`, `until`] as non-empty ranges."""
        if self.start and self.start_time:
            after = max(after, to_instant(datetime.combine(self.start, self.start_time, get_timezone(self.zone))) - 1)
        if self.end and self.end_time:
            until = min(until, to_instant(datetime.combine(self.end, self.end_time, get_timezone(self.zone))) - 1)
        after, until = after // MICROSECONDS, until // MICROSECONDS
        first = max(to_local_date(after, self.zone), self.start or date.min)
        last = min(to_local_date(until, self.zone), self.end or date.max)
        if first > last:
            return
        if isinstance(self.trigger, Market):
            candidates = self._iter_market_ranges(self.trigger, first, last, holidays)
        elif isinstance(self.trigger, Interval):
            calendar = TradingCalendar(self.calendar, holidays) if self.calendar else None
            candidates = IntervalSlots(self.trigger, self.zone, calendar, self.trading_day).iter_ranges(first, last)
        else:
            candidates = self._iter_clock_ranges(self.trigger, first, last, holidays)
        for candidate in candidates:
            span = candidate.clip(after, until)
            if span.indices:
                yield span
                # A time moved to the end of a gap may coincide with the next one; they are then one slot.
                after = span.get_second(span.indices[-1])

    def _iter_clock_ranges(
        self, trigger: Times | Cron, first: date, last: date, holidays: Holidays
    ) -> Iterator[SlotRange]:
        times = trigger.get_day_times()
        calendar = TradingCalendar(self.calendar, holidays) if self.calendar else None
        for day in trigger.iter_dates(first, last):
            if calendar is None or calendar.is_trading_day(day, self.trading_day):
                yield from times.iter_slot_ranges(day, self.zone)

    def _iter_market_ranges(self, trigger: Market, first: date, last: date, holidays: Holidays) -> Iterator[SlotRange]:
        calendar = TradingCalendar(self.calendar or "", holidays)
        for day in iter_date_range(first - _MARKET_MARGIN, last + _MARKET_MARGIN):
            if day.year not in calendar.years and not first <= day <= last:
                continue
            if calendar.is_trading_day(day, self.trading_day):
                second = calendar.get_hours(day)[trigger.anchor] + trigger.offset
                if first <= to_local_date(second, self.zone) <= last:
                    yield SlotRange.from_second(second)


# After a long downtime, many jobs with equal schedules count the same interval.
@lru_cache(maxsize=1024)
def _count_slots(schedule: Schedule, after: int, until: int, holidays: Holidays) -> int:
    return sum(len(span.indices) for span in schedule._iter_ranges_within_calendar(after, until, holidays))


def next_times(cron: str, after: datetime | None = None, zone: str = "UTC", count: int = 5) -> list[datetime]:
    """Return the next `count` times at which the expression `cron` fires, as datetimes in `zone`.

    The list is shorter if the expression has fewer times left. `after` defaults to now; a naive `after` is interpreted
    in `zone`.
    """
    if not isinstance(cron, str):
        raise Error(f"`cron` must be a string, not {cron!r}.")
    if not isinstance(count, int) or not 0 <= count <= MAX_NEXT_TIMES:
        raise Error(f"`count` must be an integer from 0 to {MAX_NEXT_TIMES}, not {count!r}.")
    if not isinstance(after, datetime | None):
        raise Error(f"`after` must be a datetime, not {after!r}.")
    zone = str(zone)
    rules = get_timezone(zone)
    after = after or datetime.now(rules)
    instant = to_instant(after if after.tzinfo else after.replace(tzinfo=rules))
    slots = Schedule(Cron(cron), zone).iter_slots(instant, FOREVER)
    return [to_datetime(slot, zone) for slot in islice(slots, count)]
