"""Aggregation of a time series over regular periods."""

import re

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import columnwise
from jobdsl.library.higher_order.segments import aggregate_segments
from jobdsl.library.numeric.operands import require_choice
from jobdsl.library.temporal.markets import TradingDays
from jobdsl.library.temporal.offsets import count_units
from jobdsl.library.temporal.periods import HalfMonths, Months, Periods, WeekdayMonths, Weekdays, Weeks
from jobdsl.values import (
    DATE,
    Duration,
    Function,
    Matrix,
    Value,
    Vector,
    as_vector,
    cast,
    check_size,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    operators,
    pack_column,
    to_text,
)
from jobdsl.values.arguments import as_str, make_argument_error
from jobdsl.values.factorize import find_items
from jobdsl.values.registry import builtin
from jobdsl.values.types import NANOS_PER_DAY

_FIXED_UNITS = {"D": "d", "H": "H", "min": "m", "S": "s", "L": "ms", "U": "us", "N": "ns"}
_PERIODS: dict[str, Periods] = {"B": Weekdays(), "W": Weeks(6, at_end=True)} | {
    ("B" if business else "") + letters + ("" if at_end else "S"): Months(length, 12 if at_end else 1, at_end, business)
    for letters, length in (("M", 1), ("Q", 3), ("SA", 6), ("A", 12))
    for at_end in (True, False)
    for business in (True, False)
}
_PERIODS |= {
    "SM": HalfMonths(labels_previous_day=True),
    "SMS": HalfMonths(),
    "WOM": WeekdayMonths(),
    "LWOM": WeekdayMonths(week=-1),
}
_UNSUPPORTED_RULES = ("REQ", "RE")


def _is_right(side: str | None, name: str, default: bool) -> bool:
    return default if side is None else require_choice(("left", "right"), side, name) == "right"


def _resolve_origin(times: Vector, origin: Value) -> int:
    if not isinstance(origin, str):
        if not is_scalar(origin) or is_null(origin) or not get_value_type(origin).is_temporal:
            raise make_argument_error(origin, "origin", "a time or the name of one")
        return get_raw(cast(origin, times.type))
    first, last = int(times.data[0]), int(times.data[-1])
    units_per_day = NANOS_PER_DAY // times.type.nanos
    origins = {
        "epoch": 0,
        "start": first,
        "start_day": first // units_per_day * units_per_day,
        "end": last,
        "end_day": (last // units_per_day + 1) * units_per_day,
    }
    return origins[require_choice(origins, origin, "origin")]


def _compute_fixed_bins(
    times: Vector, length: Duration, closed: str | None, label: str | None, origin: Value
) -> tuple[np.ndarray, Vector]:
    width = count_units(length, times.type)
    is_from_end = origin in ("end", "end_day")
    start = _resolve_origin(times, origin)
    bins = (times.data.astype(np.int64) - start - _is_right(closed, "closed", is_from_end)) // width
    edges = bins[0] + np.arange(check_size(bins[-1] - bins[0] + 1)) + _is_right(label, "label", is_from_end)
    labels = edges * width + start
    if times.type.is_time_of_day:
        labels %= NANOS_PER_DAY // times.type.nanos
    return bins - bins[0], Vector(times.type, labels)


def _compute_calendar_bins(
    times: Vector, rule: str, n: int, closed: str | None, label: str | None
) -> tuple[np.ndarray, Vector]:
    days = cast(times, DATE).data.astype(np.int64)
    periods = _PERIODS.get(rule) or TradingDays(rule, days, n)
    at_end = periods.at_end
    # If the other side is closed, the day that labels a period belongs to the adjacent period.
    numbers = periods.find_anchor(days + (at_end - _is_right(closed, "closed", at_end)))
    bins = (numbers - numbers[0] + (n - 1) * at_end) // n
    edges = np.arange(bins[-1] + 1) + (_is_right(label, "label", at_end) - at_end)
    return bins, Vector(DATE, periods.to_day(numbers[0] + edges * n))


def _compute_bins(
    times: Vector, rule: str, closed: str | None, label: str | None, origin: Value
) -> tuple[np.ndarray, Vector]:
    """Return the zero-based period of each of the ascending `times`, and the label of every period."""
    match = re.fullmatch(r"([1-9]\d{0,8})?([A-Za-z]\w*)", rule)
    if not match or match[2] in _UNSUPPORTED_RULES:
        raise Error(f"The rule '{rule}' is not supported. Use one of {', '.join([*_PERIODS, *_FIXED_UNITS])}.")
    n, unit = int(match[1] or 1), match[2]
    if unit in _FIXED_UNITS:
        return _compute_fixed_bins(times, Duration(n, _FIXED_UNITS[unit]), closed, label, origin)
    return _compute_calendar_bins(times, unit, n, closed, label)


@builtin
@columnwise
def trans_freq(
    x: Vector, rule: str, closed: str | None = None, label: str | None = None, origin: Value = "start_day"
) -> Vector:
    """Return, for each time in X, the label of the period to which `resample` would assign it."""
    if not x.type.is_temporal:
        raise Error(f"X must contain times, not {x.type} values.")
    times = np.sort(x.data[~x.get_null_mask()])
    if not len(times):
        return x
    label = label or ("left" if origin in ("end", "end_day") else None)
    bins, labels = _compute_bins(Vector(x.type, times), rule, closed, label, origin)
    return labels.take(np.where(x.get_null_mask(), -1, bins[times.searchsorted(x.data)]))


@builtin
def temporal_seq(
    start: Value,
    end: Value,
    rule: str,
    closed: str | None = None,
    label: str | None = None,
    origin: Value = "start_day",
) -> Vector:
    """Return the labels of the periods from start to end, with rule as in `resample`."""
    bounds = pack_column([start, end])
    if (
        not (isinstance(bounds, Vector) and bounds.type.is_temporal)
        or bounds.has_nulls
        or bounds.data[0] > bounds.data[1]
    ):
        raise Error(
            f"start and end must be two times of one type, in ascending order, not {to_text(start):.40} and "
            f"{to_text(end):.40}."
        )
    return _compute_bins(bounds, rule, closed, label, origin)[1]


@builtin
def resample(
    x: Matrix,
    rule: str,
    func: Function,
    closed: str | None = None,
    label: str | None = None,
    origin: Value = "start_day",
) -> Matrix:
    """Aggregate the rows of X, a matrix labeled by time, with func over periods of rule, such as "M", "W", "5min" or
    "XNYS".
    """
    times = _get_row_times(x)
    if not x.rows:
        return x.copy()
    bins, labels = _compute_bins(times, rule, closed, label, origin)
    offsets = np.flatnonzero(np.diff(bins, prepend=-1, append=-1))
    sources = np.full(len(labels), -1)
    sources[bins[offsets[:-1]]] = np.arange(len(offsets) - 1)
    columns = [aggregate_segments(func, column, offsets).take(sources) for column in x.columns]
    return Matrix.from_columns(columns, labels, x.col_labels, x.indexed)


def _get_row_times(x: Matrix) -> Vector:
    times = x.row_labels
    if times is None or not times.type.is_temporal or times.has_nulls or (np.diff(times.data) < 0).any():
        raise Error("X must have times as its row labels, in ascending order and without nulls.")
    return times


@builtin("asFreq", "asfreq")
def as_freq(
    x: Matrix, rule: Value, closed: str | None = None, label: str | None = None, origin: Value = "start_day"
) -> Matrix:
    """Return the rows of the matrix X at the period labels of rule, or at a vector of times, with nulls for missing
    rows.
    """
    times = _get_row_times(x)
    if not x.rows:
        return x.copy()
    if isinstance(rule, Vector) and rule.type.is_temporal:
        labels = rule
    else:
        labels = _compute_bins(times, rule := as_str(rule, "rule"), closed, label or closed, origin)[1]
        if rule.lstrip("0123456789") not in _FIXED_UNITS:
            labels = labels.filter(as_vector(operators.le(labels, times.item(x.rows - 1))).to_bool_mask())
    return Matrix(
        x.select(find_items(times, labels), None).values, len(labels), x.cols, labels, x.col_labels, x.indexed
    )
