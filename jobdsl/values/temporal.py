"""Parsing, formatting and unit conversion of dates and times, which are stored as counts of their unit."""

import re
from datetime import UTC, date, datetime, timedelta

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.scalars import Scalar
from jobdsl.values.types import (
    DATE,
    DATEHOUR,
    DATETIME,
    EPOCH_MONTH,
    MINUTE,
    MONTH,
    NANOS_PER_DAY,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    TIME,
    TIMESTAMP,
    Type,
)  # fmt: skip

EPOCH_ORDINAL = date(1970, 1, 1).toordinal()

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MONTH = re.compile(r"(\d{4})[.-](\d\d?)M?")
_DATE = re.compile(r"(\d{4})(?:[./-](\d\d?)[./-](\d\d?)|(\d\d)(\d\d))(?:[T ](.+))?")
_TIME_OF_DAY = re.compile(r"(\d\d?)(?::(\d\d)(?:m|:(\d\d)(?:\.(\d{1,9}))?)?)?")


def parse_temporal(text: str) -> Scalar | None:
    """Parse `text` as a date or time, inferring the type from its precision. Return None if it is invalid."""
    if match := _MONTH.fullmatch(text):
        return Scalar(MONTH, int(match[1]) * 12 + int(match[2]) - 1) if 1 <= int(match[2]) <= 12 else None
    if not (match := _DATE.fullmatch(text)):
        return _parse_time_of_day(text) if ":" in text else None
    try:
        days = date(int(match[1]), int(match[2] or match[4]), int(match[3] or match[5])).toordinal() - EPOCH_ORDINAL
    except ValueError:
        return None
    if not match[6]:
        return Scalar(DATE, days)
    if not (time_of_day := _parse_time_of_day(match[6])):
        return None
    type = {TIME: TIMESTAMP, NANOTIME: NANOTIMESTAMP}.get(time_of_day.type, DATETIME if ":" in match[6] else DATEHOUR)
    raw = (days * NANOS_PER_DAY + time_of_day.raw * time_of_day.type.nanos) // type.nanos
    return Scalar(type, raw) if abs(raw) < -type.null else None


def parse_iso(text: str) -> Scalar:
    """Parse `text` as a script literal or an ISO 8601 time, converted to UTC. Raise `Error` if it is invalid."""
    if parsed := parse_temporal(text):
        return parsed
    try:
        timestamp = datetime.fromisoformat(text)
    except ValueError:
        raise Error(f"'{text[:40]}' is not a date or time such as 2026-12-21 or 2026-12-21T09:30:00.") from None
    nanos = (timestamp.replace(tzinfo=timestamp.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1) * 1000
    if submicroseconds := re.search(r"[.,]\d{6}(\d{1,3})", text):
        nanos += int(submicroseconds[1].ljust(3, "0"))
    type = NANOTIMESTAMP if nanos % TIMESTAMP.nanos else TIMESTAMP
    if abs(nanos // type.nanos) >= -type.null:
        return Scalar(TIMESTAMP, nanos // TIMESTAMP.nanos)  # as in 9999-12-31 23:59:59.999999
    return Scalar(type, nanos // type.nanos)


def _parse_time_of_day(text: str) -> Scalar | None:
    if not (match := _TIME_OF_DAY.fullmatch(text)):
        return None
    hour, minute, second, fraction = int(match[1]), int(match[2] or 0), int(match[3] or 0), match[4] or ""
    if hour > 23 or minute > 59 or second > 59:
        return None
    if len(fraction) > 3:
        type = NANOTIME
    elif fraction:
        type = TIME
    else:
        type = SECOND if match[3] else MINUTE
    return Scalar(type, (((hour * 60 + minute) * 60 + second) * 10**9 + int(fraction.ljust(9, "0"))) // type.nanos)


def as_datetime64(raw: np.ndarray, type: Type) -> np.ndarray:
    """Convert the `raw` values of `type` to datetime64, with NaT for null. A time of day falls on 1970-01-01."""
    counts = raw.astype(np.int64, copy=False)
    if type.dtype != np.int64:
        counts = np.where(raw == type.null, np.iinfo(np.int64).min, counts - (EPOCH_MONTH if type is MONTH else 0))
    return counts.view(f"datetime64[{type.unit}]")


def format_temporal(raw: np.ndarray, type: Type) -> np.ndarray:
    """Format the `raw` values of `type` as literals, in a NumPy string array. The result for a null is undefined."""
    if not len(raw):
        return np.array([], str)
    strings = np.datetime_as_string(as_datetime64(raw, type))
    code_points = strings.view(np.uint32).reshape(len(raw), -1)
    code_points[code_points == ord("-")] = ord(".")
    if type.is_time_of_day:
        code_points = np.ascontiguousarray(code_points[:, len("1970.01.01T") :])
        strings = code_points.view(f"U{code_points.shape[1]}").ravel()
    return np.char.add(strings, "M" if type is MONTH else "m") if type in (MONTH, MINUTE) else strings


def rescale(raw: np.ndarray, source: Type, target: Type) -> np.ndarray:
    """Convert `raw` from the unit of `source` to that of `target`, rounding down.

    The result for a null is undefined.
    """
    if (source.is_time_of_day and target.has_date) or (source in (DATE, MONTH) and target.is_time_of_day):
        raise Error(f"Cannot convert {source} to {target}.")
    counts = raw.astype(np.int64, copy=False)
    if source is MONTH:
        return rescale(
            (counts - EPOCH_MONTH).view("datetime64[M]").astype("datetime64[D]").view(np.int64), DATE, target
        )
    if target is MONTH:
        return _days_to_months(rescale(raw, source, DATE))
    if source.has_date and target.is_time_of_day:
        per_day = NANOS_PER_DAY // source.nanos
        counts = counts - counts // per_day * per_day  # in NumPy, division by a constant is much faster than modulo
    if source.nanos >= target.nanos:
        return counts * (source.nanos // target.nanos)
    return counts // (target.nanos // source.nanos)


def _days_to_months(days: np.ndarray) -> np.ndarray:
    if len(days) > 1000 and (span := int(days.max()) - (first := int(days.min()))) < len(days) // 2:
        return _days_to_months(np.arange(first, first + span + 1)).take(days - first)
    return days.view("datetime64[D]").astype("datetime64[M]").view(np.int64) + EPOCH_MONTH


def add_months(raw: np.ndarray, type: Type, months: np.ndarray | int) -> np.ndarray:
    """Shift the `raw` dates of `type` by `months`, clamping the day to the end of the resulting month."""
    if type is MONTH:
        return raw + months
    per_day = NANOS_PER_DAY // type.nanos
    days, within_day = np.divmod(raw.astype(np.int64), per_day)
    month = _days_to_months(days)
    day = days - rescale(month, MONTH, DATE)
    shifted = np.minimum(rescale(month + months, MONTH, DATE) + day, rescale(month + months + 1, MONTH, DATE) - 1)
    return shifted * per_day + within_day
