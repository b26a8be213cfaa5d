"""Maps times of day to instants on one date in one time zone, applying the daylight-saving rules."""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from jobdsl.triggers.zones import split_day


class SlotRange(NamedTuple):
    """Consecutive slots, countable without being listed: `origin + times.get_second(i)` for `i` in `indices`."""

    origin: int
    times: DayTimes | Grid
    indices: range

    @staticmethod
    def from_second(second: int) -> SlotRange:
        """Return the range that contains only the slot at `second`, in seconds since the epoch."""
        return SlotRange(second, _MIDNIGHT, range(1))

    def get_second(self, index: int) -> int:
        """Return the slot at `index`, in seconds since the epoch."""
        return self.origin + self.times.get_second(index)

    def clip(self, after: int, until: int) -> SlotRange:
        """Return the slots in (`after`, `until`], both in seconds since the epoch."""
        origin, times, indices = self
        first = max(indices.start, times.count_before(after + 1 - origin))
        stop = min(indices.stop, times.count_before(until + 1 - origin))
        return SlotRange(origin, times, range(first, stop))


class Grid(NamedTuple):
    """The multiples of `step` seconds. Negative indices precede the origin."""

    step: int

    def get_second(self, index: int) -> int:
        """Return the time at `index`, in seconds since the origin."""
        return index * self.step

    def count_before(self, second: int) -> int:
        """Return the index of the first time at or after `second`."""
        return -(-second // self.step)


class DayTimes(NamedTuple):
    """The times of day formed by each of the sorted `seconds` within each of the sorted `minutes`.

    With `follow_clock`, times occur in both passes of a repeated hour and not in a skipped one. Otherwise they occur
    once: in the first pass, or at the end of the gap.
    """

    minutes: tuple[int, ...]
    seconds: tuple[int, ...] = (0,)
    follow_clock: bool = False

    def get_second(self, index: int) -> int:
        """Return the time at `index`, in seconds since midnight."""
        minute, second = divmod(index, len(self.seconds))
        return self.minutes[minute] * 60 + self.seconds[second]

    def count_before(self, second_of_day: int) -> int:
        """Return the number of times before `second_of_day`."""
        minutes, seconds, _ = self
        minute, second = divmod(second_of_day, 60)
        minute_index = bisect_left(minutes, minute)
        if minute_index < len(minutes) and minutes[minute_index] == minute:
            return minute_index * len(seconds) + bisect_left(seconds, second)
        return minute_index * len(seconds)

    def iter_slot_ranges(self, day: date, zone: str) -> Iterator[SlotRange]:
        """Yield the slots on `day` in `zone`."""
        for kind, origin, first, stop in split_day(day, zone):
            indices = range(self.count_before(first), self.count_before(stop))
            if kind == "normal" or (kind == "repeated" and self.follow_clock):
                yield SlotRange(origin, self, indices)
            elif kind == "skipped" and indices and not self.follow_clock:
                yield SlotRange.from_second(origin)


_MIDNIGHT = DayTimes((0,))
