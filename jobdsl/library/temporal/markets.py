"""Date arithmetic in weekdays and trading days."""

from datetime import date
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import columnwise, elementwise
from jobdsl.library.temporal.periods import Periods, Weekdays
from jobdsl.values import DATE, Table, Value, Vector, arithmetic, as_column
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.values.temporal import EPOCH_ORDINAL

if TYPE_CHECKING:
    from jobdsl import triggers
else:
    triggers = import_lazily("jobdsl.triggers")

_MAX_CLOSURE_DAYS = 60


class TradingDays(Periods):
    """The trading days of the calendar `name`, from `max_steps` of them before `days` to as many after."""

    def __init__(self, name: str, days: np.ndarray, max_steps: int) -> None:
        calendar = triggers.TradingCalendar(name, triggers.read_holidays(get_context().home, name))
        first_year, last_year = calendar.years[0], calendar.years[-1]
        self._range_error_message = f"The calendar {name} is known only from {first_year} to {last_year}."
        covered_ordinals = range(date(first_year, 1, 1).toordinal(), date(last_year, 12, 31).toordinal() + 1)
        first, last = int(days.min()) + EPOCH_ORDINAL, int(days.max()) + EPOCH_ORDINAL
        if first not in covered_ordinals or last not in covered_ordinals:
            raise Error(self._range_error_message)
        margin = 2 * max_steps + _MAX_CLOSURE_DAYS
        span = max(first - margin, covered_ordinals[0]), min(last + margin, covered_ordinals[-1])
        ordinals = [day.toordinal() for day in calendar.iter_trading_days(*map(date.fromordinal, span))]
        self._open_days = np.array(ordinals, np.int64) - EPOCH_ORDINAL

    def to_period(self, days: np.ndarray) -> np.ndarray:
        return np.searchsorted(self._open_days, days, "right") - 1

    def to_day(self, numbers: np.ndarray) -> np.ndarray:
        if numbers.min() < 0 or numbers.max() >= len(self._open_days):
            raise Error(self._range_error_message)
        return self._open_days[numbers]


def add_open_days(days: np.ndarray, counts: np.ndarray, calendar: str) -> np.ndarray:
    """Add `counts` weekdays ("B") or trading days of `calendar` to `days`.

    From a closed day, moving to the nearest open day counts as one step.
    """
    if not len(days):
        return days
    periods = Weekdays() if calendar == "B" else TradingDays(calendar, days, int(np.abs(counts).max()))
    numbers = periods.to_period(days)
    is_closed = periods.to_period(days - 1) == numbers
    return periods.to_day(numbers + counts + (is_closed & (counts < 0)))


@builtin("temporalDiff", "datetimeDiff")
@elementwise(2, every=True)
def temporal_diff(x: Vector, y: Vector, unit: str | None = None) -> Vector:
    """Return X minus Y in their own unit, or in unit: days ("d"), weekdays ("B") or the trading days of a calendar."""
    if x.type is not y.type or not x.type.is_temporal or (unit and x.type is not DATE):
        raise Error(f"X and Y must be {'dates' if unit else 'times of one type'}, not {x.type} and {y.type}.")
    differences = arithmetic.sub(x, y)
    is_valid = ~differences.get_null_mask()
    if unit in (None, "d") or not is_valid.any():
        return differences
    days = np.array([np.broadcast_to(operand.data, len(differences))[is_valid] for operand in (x, y)], np.int64)
    later, earlier = (Weekdays() if unit == "B" else TradingDays(str(unit), days, 0)).to_period(days)
    counts = differences.data.copy()
    counts[is_valid] = later - earlier
    return Vector(differences.type, counts)


@builtin("temporalDeltas", "datetimeDeltas")
def temporal_deltas(x: Value, unit: str | None = None) -> Value:
    """Return each time in X minus the previous one, as `temporalDiff` counts.

    In a table, other columns are unchanged.
    """
    if isinstance(x, Table):
        return x.with_columns(
            as_column(temporal_deltas(column, unit)) if column.type.is_temporal else column for column in x.columns
        )
    return columnwise(lambda times: temporal_diff(times, times.take(np.arange(len(times)) - 1), unit))(x)
