"""The dates that a read covers or a commit changes, from which the scheduler finds stale results.

A table's dates are those of its first partition column with a date or, without one, of its first column with a date.
"""

import contextlib
import functools
from collections.abc import Iterable, Sequence
from datetime import date
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.storage.tables.partitions import Condition, Key, Level
from jobdsl.values import DATE, MONTH, Type, Value, Vector, as_vector, cast

if TYPE_CHECKING:
    from jobdsl.storage.tables.table import TableDefinition

# Inclusive ranges. Results are sorted and disjoint.
type DateRanges = tuple[tuple[date, date], ...]

ALL_DATES: DateRanges = ((date.min, date.max),)
_EPOCH_ORDINAL = date(1970, 1, 1).toordinal()
_MIN_DAY = date.min.toordinal() - _EPOCH_ORDINAL
_MAX_DAY = date.max.toordinal() - _EPOCH_ORDINAL


def merge_ranges(ranges: Iterable[tuple[date, date]]) -> DateRanges:
    """Return the union of `ranges`."""
    merged: list[tuple[date, date]] = []
    for first, last in sorted(ranges):
        if merged and (first - merged[-1][1]).days <= 1:
            merged[-1] = merged[-1][0], max(merged[-1][1], last)
        else:
            merged.append((first, last))
    return tuple(merged)


def intersect_ranges(left: DateRanges, right: DateRanges) -> DateRanges:
    """Return the dates that are in both `left` and `right`."""
    overlaps = ((max(first, start), min(last, end)) for first, last in left for start, end in right)
    return tuple((first, last) for first, last in overlaps if first <= last)


class DateColumn:
    """The column that dates the rows of a table. `name` is empty if there is none, and every range is `ALL_DATES`."""

    def __init__(self, definition: TableDefinition, types: dict[str, Type]) -> None:
        self.name = next((name for name in (*definition.partition_columns, *types) if types[name].has_date), "")
        self._type = types.get(self.name, DATE)
        self._levels = dict(zip(definition.partition_columns, enumerate(definition.levels), strict=True))

    def find_filtered_dates(self, conditions: Sequence[Condition]) -> DateRanges:
        """Return the dates on which a row could satisfy `conditions`, whether or not the table has rows on them."""
        date_conditions = (condition for condition in conditions if condition[0].lower() == self.name.lower())
        return functools.reduce(intersect_ranges, map(self._find_matching_dates, date_conditions), ALL_DATES)

    def find_partition_dates(self, key: Key) -> DateRanges:
        """Return the dates on which the partition `key` can have rows."""
        index, level = self._levels.get(self.name, (0, None))
        if level is None or level.kind == "HASH":
            return ALL_DATES
        _, lows, highs = level.compute_spans([key[index]], self._type)
        return _make_ranges(lows, highs)

    def find_row_dates(self, values: Vector) -> DateRanges:
        """Return the dates of `values`, which are from this column."""
        distinct_values = values if values.type is MONTH else cast(values, DATE)
        distinct_values = Vector(distinct_values.type, np.unique(distinct_values.data))
        return _make_ranges(distinct_values, distinct_values)

    def _find_matching_dates(self, condition: Condition) -> DateRanges:
        # The outcome of a comparison changes only at the day or month of its operand, so one day of each segment
        # between those boundaries is tested, by the rules that prune partitions.
        with contextlib.suppress(Error):
            if (boundaries := _find_boundaries(condition[2])) is not None:
                lasts = np.append(boundaries - 1, _MAX_DAY)
                firsts = np.insert(boundaries, 0, _MIN_DAY)
                level = Level("VALUE", "MONTH" if self._type is MONTH else "DATE", [])
                keys = level.compute_keys(Vector(DATE, np.insert(boundaries, 0, boundaries[0] - 1).astype(DATE.dtype)))
                matching_keys = level.prune_keys(keys, self._type, condition)
                is_matching = np.array([key in matching_keys for key in keys])
                return _convert_day_ranges(firsts[is_matching], lasts[is_matching])
        return ALL_DATES


def _find_boundaries(operand: Value) -> np.ndarray | None:
    """Return the sorted days on which a day or month of `operand` begins or has ended. None if it has no date."""
    values = as_vector(operand)
    if not (values.type.has_date or values.type.is_text):
        return None
    dates = cast(values, DATE)
    days = np.unique(dates.data).astype(np.int64)
    if not len(days) or dates.get_null_mask().any():
        return None
    months = days.astype("datetime64[D]").astype("datetime64[M]")
    month_starts = np.concatenate([months, months + np.timedelta64(1, "M")]).astype("datetime64[D]").astype(np.int64)
    return np.unique(np.concatenate([days, days + 1, month_starts]))


def _make_ranges(lows: Vector, highs: Vector) -> DateRanges:
    """Return the dates from each of `lows` to the corresponding one of `highs`. A null could be on any date."""
    if lows.get_null_mask().any():
        return ALL_DATES
    firsts = cast(lows, DATE).data
    if highs.type is MONTH:
        return _convert_day_ranges(firsts, cast(Vector(MONTH, highs.data + 1), DATE).data - 1)
    return _convert_day_ranges(firsts, cast(highs, DATE).data)


def _convert_day_ranges(firsts: np.ndarray, lasts: np.ndarray) -> DateRanges:
    """Convert the ranges from `firsts` to `lasts`, in days since 1970."""
    bounds = np.clip([firsts, lasts], _MIN_DAY, _MAX_DAY).astype("datetime64[D]").tolist()
    return merge_ranges(zip(*bounds, strict=True))
