"""The trigger types. Their tags and fields are a stored format: add fields, but never rename or reorder them.

`get_day_times` returns a trigger's times of day, and `iter_dates` the dates in a range on which they apply. `describe`
returns both in English. `validate` raises `Error` if the trigger is invalid, and otherwise returns warnings.
"""

from collections.abc import Iterator
from datetime import date
from itertools import pairwise
from typing import Literal

import msgspec

from jobdsl.errors import Error
from jobdsl.triggers import descriptions
from jobdsl.triggers.cron import describe_times, matches_some_date, parse_cron
from jobdsl.triggers.times_of_day import DayTimes
from jobdsl.triggers.zones import SECONDS_PER_DAY

MINUTES_PER_DAY = 24 * 60
MIN_GAP_MINUTES = 5
MIN_DAYS_PER_MONTH = 28
MAX_INTERVAL_DAYS = 366
# A Monday, so that an interval of whole weeks starts on that day.
DEFAULT_ANCHOR_DATE = date(2024, 1, 1)

Frequency = Literal["D", "W", "M"]


def iter_date_range(first: date, last: date) -> Iterator[date]:
    """Iterate over the dates from `first` to `last` inclusive."""
    return map(date.fromordinal, range(first.toordinal(), last.toordinal() + 1))


def _includes_date(frequency: Frequency, days: tuple[int, ...], day: date) -> bool:
    if frequency == "W":
        return descriptions.get_weekday_index(day) in days
    return frequency == "D" or day.day in days


def _describe_days(frequency: Frequency, days: tuple[int, ...]) -> str:
    if frequency == "D":
        return ""
    return descriptions.describe_weekdays(days) if frequency == "W" else descriptions.describe_month_days(days)


def _check_days(frequency: Frequency, days: tuple[int, ...]) -> None:
    if frequency == "D":
        return
    if frequency == "W":
        allowed, description = range(7), "days of the week, from 0 (Sunday) to 6 (Saturday)"
    elif frequency == "M":
        allowed, description = range(1, 32), "days of the month, from 1 to 31"
    else:
        raise Error(f"The frequency must be 'D' (daily), 'W' (weekly) or 'M' (monthly), not {frequency!r}.")
    if not days:
        raise Error(f"The frequency '{frequency}' needs `days`: {description}.")
    for day in days:
        if day not in allowed:
            raise Error(f"The days must be {description}, not {day}.")


class Times(msgspec.Struct, frozen=True, tag="times"):
    """Minutes of the day: daily, on days of the week (Sunday is 0) or on days of the month."""

    minutes: tuple[int, ...]
    frequency: Frequency
    days: tuple[int, ...] = ()

    def get_day_times(self) -> DayTimes:
        return DayTimes(tuple(sorted(self.minutes)))

    def iter_dates(self, first: date, last: date) -> Iterator[date]:
        return (day for day in iter_date_range(first, last) if _includes_date(self.frequency, self.days, day))

    def describe(self) -> tuple[str, str]:
        """Return descriptions of the times and of the days. The second is "" for a daily trigger."""
        times = "at " + descriptions.format_list([descriptions.format_time(minute) for minute in sorted(self.minutes)])
        return times, _describe_days(self.frequency, self.days)

    def validate(self) -> list[str]:
        _check_days(self.frequency, self.days)
        self._check_minutes()
        if self.frequency == "D" and self.days:
            return ["The frequency is 'D', so the job runs every day and `days` has no effect."]
        if self.frequency == "M" and (late := [day for day in self.days if day > MIN_DAYS_PER_MONTH]):
            return [
                f"Some months lack the {descriptions.format_ranges(late, descriptions.format_ordinal)}: "
                "a day that is lacking has no slot."
            ]
        return []

    def _check_minutes(self) -> None:
        if not self.minutes:
            raise Error("A schedule needs at least one time of day.")
        for minute in self.minutes:
            if minute not in range(MINUTES_PER_DAY):
                raise Error(f"A time of day must be from 00:00 to 23:59, not {descriptions.format_time(minute)}.")
        minutes = sorted(self.minutes)
        if self._has_consecutive_days():
            minutes.append(minutes[0] + MINUTES_PER_DAY)
        for earlier, later in pairwise(minutes):
            if later - earlier < MIN_GAP_MINUTES:
                both = f"{descriptions.format_time(earlier)} and {descriptions.format_time(later % MINUTES_PER_DAY)}"
                raise Error(
                    f"The times of a job must be at least {MIN_GAP_MINUTES} minutes apart, but {both} are not."
                    " A cron expression has no such limit."
                )

    def _has_consecutive_days(self) -> bool:
        if self.frequency == "W":
            return any((day + 1) % 7 in self.days for day in self.days)
        if self.frequency == "M":
            return any(day + 1 in self.days or (day >= MIN_DAYS_PER_MONTH and 1 in self.days) for day in self.days)
        return True


class Cron(msgspec.Struct, frozen=True, tag="cron"):
    """A Quartz or Unix cron expression."""

    expression: str

    def get_day_times(self) -> DayTimes:
        return parse_cron(self.expression)[0]

    def iter_dates(self, first: date, last: date) -> Iterator[date]:
        return parse_cron(self.expression)[1].iter_dates(first, last)

    def describe(self) -> tuple[str, str]:
        times, dates = parse_cron(self.expression)
        return describe_times(times), dates.describe()

    def validate(self) -> list[str]:
        if not matches_some_date(parse_cron(self.expression)[1]):
            raise Error(f"The cron expression {self.expression!r} matches no date, so the job would never run.")
        return []


class Market(msgspec.Struct, frozen=True, tag="market"):
    """Seconds after the open or close of each trading day; before it, if negative."""

    anchor: Literal["open", "close"]
    offset: int

    def describe(self) -> tuple[str, str]:
        if not self.offset:
            return f"at the {self.anchor}", ""
        direction = "after" if self.offset > 0 else "before"
        return f"{descriptions.format_duration(abs(self.offset))} {direction} the {self.anchor}", ""

    def validate(self) -> list[str]:
        if self.anchor not in ("open", "close"):
            raise Error(f"A market time is relative to 'open' or 'close', not {self.anchor!r}.")
        if abs(self.offset) >= SECONDS_PER_DAY:
            raise Error(
                f"A time relative to the {self.anchor} must be less than 24 hours from it, not {self.offset} seconds."
            )
        return []


class Interval(msgspec.Struct, frozen=True, tag="interval"):
    """A slot every `seconds`, on the days that `frequency` and `days` select as in `Times`.

    `window` has the inclusive bounds of each day's slots, as minutes of the day or market times, and they are counted
    from its start. Without a window they are counted from midnight on `anchor_date`.
    """

    seconds: int
    window: tuple[int | Market, int | Market] | None = None
    frequency: Frequency = "D"
    days: tuple[int, ...] = ()
    anchor_date: date = DEFAULT_ANCHOR_DATE

    def includes_date(self, day: date) -> bool:
        """Return whether `frequency` and `days` select `day`."""
        return _includes_date(self.frequency, self.days, day)

    def describe(self) -> tuple[str, str]:
        times = descriptions.describe_interval(self.seconds)
        if self.window:
            times += " from " + " to ".join(map(_describe_bound, self.window))
        return times, _describe_days(self.frequency, self.days)

    def validate(self) -> list[str]:
        _check_days(self.frequency, self.days)
        if not 1 <= self.seconds <= MAX_INTERVAL_DAYS * SECONDS_PER_DAY:
            raise Error(f"`every` must be from 1 second to {MAX_INTERVAL_DAYS} days, not {self.seconds} seconds.")
        if self.seconds > SECONDS_PER_DAY and (self.window or self.days):
            duration = descriptions.format_duration(self.seconds)
            raise Error(f"With `between` or `on`, `every` must be at most 1 day, not {duration}.")
        if self.window:
            self._check_window(*self.window)
        return []

    def _check_window(self, opening: int | Market, closing: int | Market) -> None:
        for bound in (opening, closing):
            if isinstance(bound, Market):
                bound.validate()
        is_reversed = (
            isinstance(opening, Market)
            and isinstance(closing, Market)
            and (opening.anchor == "close", opening.offset) > (closing.anchor == "close", closing.offset)
        )
        if opening == closing or is_reversed:
            bounds = f"{_describe_bound(opening)} to {_describe_bound(closing)}"
            raise Error(f"`between` must end after it starts, but is {bounds}.")


def _describe_bound(bound: int | Market) -> str:
    return descriptions.format_time(bound) if isinstance(bound, int) else bound.describe()[0].removeprefix("at ")


Trigger = Times | Cron | Market | Interval
