"""Computes the slots of an `Interval` trigger. They depend only on the schedule, never on when a job last ran."""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import NamedTuple

from jobdsl.triggers.calendars import TradingCalendar
from jobdsl.triggers.times_of_day import Grid, SlotRange
from jobdsl.triggers.types import Interval, Market, iter_date_range
from jobdsl.triggers.zones import SECONDS_PER_DAY, split_day

_ONE_DAY = timedelta(days=1)
# A session can open on the day before its date, and both an offset and the time zone add up to a day.
_WINDOW_MARGIN = timedelta(days=3)


class IntervalSlots(NamedTuple):
    """The slots of `trigger` in `zone`, on the days that `calendar` and `trading_day` select."""

    trigger: Interval
    zone: str
    calendar: TradingCalendar | None
    trading_day: int | None

    def iter_ranges(self, first: date, last: date) -> Iterator[SlotRange]:
        """Yield the slots whose dates in the zone are from `first` to `last` inclusive."""
        if not self.trigger.window:
            yield from map(self._get_day_range, filter(self._is_selected, iter_date_range(first, last)))
            return
        after = _resolve_wall_time(first, 0, self.zone) - 1
        until = _resolve_wall_time(last + _ONE_DAY, 0, self.zone) - 1
        for day in iter_date_range(first - _WINDOW_MARGIN, last + _WINDOW_MARGIN):
            if (first <= day <= last or self._is_known(day)) and self._is_selected(day):
                yield self.get_window_range(day).clip(after, until)

    def get_window_range(self, day: date) -> SlotRange:
        """Return the slots of the window of the selected `day`. It ends early if the next window starts within it."""
        assert self.trigger.window
        opening, closing = self.trigger.window
        is_overnight = isinstance(opening, int) and isinstance(closing, int) and closing < opening
        start = self._resolve_bound(opening, day)
        end = self._resolve_bound(closing, day + _ONE_DAY if is_overnight else day)
        for later_day in iter_date_range(day + _ONE_DAY, day + _WINDOW_MARGIN):
            if self._is_known(later_day) and self._is_selected(later_day):
                end = min(end, self._resolve_bound(opening, later_day) - 1)
                break
        grid = Grid(self.trigger.seconds)
        return SlotRange(start, grid, range(grid.count_before(end + 1 - start)))

    def _get_day_range(self, day: date) -> SlotRange:
        midnight = _resolve_wall_time(day, 0, self.zone)
        next_midnight = _resolve_wall_time(day + _ONE_DAY, 0, self.zone)
        day_count, remainder = divmod(self.trigger.seconds, SECONDS_PER_DAY)
        grid = Grid(self.trigger.seconds)
        if not remainder:
            # Whole days follow the wall clock, so that daylight saving neither skips nor repeats a date.
            is_due = not (day - self.trigger.anchor_date).days % day_count and midnight < next_midnight
            return SlotRange(midnight, grid, range(is_due))
        origin = _resolve_wall_time(self.trigger.anchor_date, 0, self.zone)
        indices = range(grid.count_before(midnight - origin), grid.count_before(next_midnight - origin))
        return SlotRange(origin, grid, indices)

    def _resolve_bound(self, bound: int | Market, day: date) -> int:
        if isinstance(bound, int):
            return _resolve_wall_time(day, bound * 60, self.zone)
        assert self.calendar
        return self.calendar.get_hours(day)[bound.anchor] + bound.offset

    def _is_known(self, day: date) -> bool:
        return self.calendar is None or day.year in self.calendar.years

    def _is_selected(self, day: date) -> bool:
        return self.trigger.includes_date(day) and (
            self.calendar is None or self.calendar.is_trading_day(day, self.trading_day)
        )


def _resolve_wall_time(day: date, second_of_day: int, zone: str) -> int:
    """Return the epoch second of `second_of_day` on `day`: the first pass if repeated, the gap's end if skipped."""
    segment = next(segment for segment in split_day(day, zone) if segment.first <= second_of_day < segment.stop)
    return segment.origin if segment.kind == "skipped" else segment.origin + second_of_day
