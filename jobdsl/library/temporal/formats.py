"""Formatting and parsing of dates and times with a format such as "yyyy-MM-dd HH:mm:ss"."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.temporal.fields import extract_time_field, get_day_of_month, to_months
from jobdsl.library.text.vectorize import apply_to_distinct, check_text
from jobdsl.values import (
    DATE,
    DATEHOUR,
    DATETIME,
    MINUTE,
    MONTH,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    STRING,
    TIME,
    TIMESTAMP,
    VOID,
    Type,
    Vector,
    cast,
)
from jobdsl.values.registry import builtin
from jobdsl.values.temporal import rescale
from jobdsl.values.vectors import MIN_ARROW_LENGTH

if TYPE_CHECKING:
    import pyarrow as pa

    from jobdsl.storage.files import datetime_parser
    from jobdsl.values import arrow_conversion
else:
    pa = import_lazily("pyarrow")
    datetime_parser = import_lazily("jobdsl.storage.files.datetime_parser")
    arrow_conversion = import_lazily("jobdsl.values.arrow_conversion")

_MONTHS = ["JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC"]
_FIELD_LABELS = {"MMM": _MONTHS, "a": ["AM", "PM"], "aa": ["AM", "PM"]}
_FIELD_WIDTHS = {"y": (1, 2, 4), "M": (1, 2, 3), "S": (3,), "n": (6, 9)}
_CLOCK_PARTS = {"H": ("h", 24), "m": ("m", 60), "s": ("s", 60), "S": ("ms", 1000), "n": ("ns", 10**9)}
_TOKEN = re.compile(r"(([yMdHhmsaSn])\2*)|\\?(.)", re.DOTALL)
# The finest field of a format determines the result type: the first with a date, the second without one.
_RESULT_TYPES: dict[str, tuple[Type, Type | None]] = {
    "n": (NANOTIMESTAMP, NANOTIME),
    "S": (TIMESTAMP, TIME),
    "s": (DATETIME, SECOND),
    "m": (DATETIME, MINUTE),
    "H": (DATEHOUR, None),
    "h": (DATEHOUR, None),
    "d": (DATE, None),
    "M": (MONTH, None),
}


def _tokenize_format(pattern: str) -> Iterator[tuple[str, str]]:
    """Split `pattern` into pairs of a field such as "yyyy" and a literal character, one of which is empty."""
    for field, letter, literal in _TOKEN.findall(pattern):
        widths = _FIELD_WIDTHS.get(letter, (1, 2))
        if field and len(field) not in widths:
            valid_fields = " or ".join(letter * width for width in widths)
            raise Error(f"The format '{pattern}' has '{field}' where {valid_fields} is expected.")
        yield field, literal


@lru_cache(maxsize=256)
def _compile_template(pattern: str) -> tuple[str, list[str]]:
    """Return `pattern` as a template for the % operator, and the fields that fill it."""
    tokens = list(_tokenize_format(pattern))
    parts = []
    for field, literal in tokens:
        if field:
            parts.append("%s" if field in _FIELD_LABELS else f"%0{len(field)}d")
        else:
            parts.append(literal.replace("%", "%%"))
    return "".join(parts), [field for field, _ in tokens if field]


def _extract_field(x: Vector, field: str) -> np.ndarray:
    letter = field[0]
    if letter in "yMd":
        if not x.type.has_date:
            raise Error(f"{x.type} has no date for the '{field}' of the format.")
        days = rescale(x.data, x.type, DATE)
        if letter == "d":
            return get_day_of_month(days)
        years, months = np.divmod(to_months(days), 12)
        if letter == "y":
            return years % 100 if field == "yy" else years
        return np.take(_MONTHS, months) if field == "MMM" else months + 1
    if letter in "ha":
        is_pm, hours = np.divmod(extract_time_field(x, "h", 24), 12)
        return np.take(_FIELD_LABELS[field], is_pm) if letter == "a" else hours
    return extract_time_field(x, "us", 10**6) if field == "nnnnnn" else extract_time_field(x, *_CLOCK_PARTS[letter])


def format_times(x: Vector, pattern: str) -> Vector:
    """Return the times in `x` as strings in the format `pattern`."""
    template, fields = _compile_template(pattern)

    def format_distinct(times: Vector) -> Vector:
        rows = zip(*(_extract_field(times, field).tolist() for field in fields), strict=True)
        strings = [template % row for row in rows] if fields else [template % ()] * len(times)
        return Vector.from_masked(STRING, np.array(strings, object), times.find_nulls())

    has_only_date_fields = x.type.has_date and all(field[0] in "yMd" for field in fields)
    return apply_to_distinct(cast(x, DATE) if has_only_date_fields else x, format_distinct)


@builtin("temporalFormat", "datetimeFormat")
@elementwise(every=True)
def temporal_format(x: Vector, format: str) -> Vector:
    """Format the dates or times in X.

    The fields of format are yyyy, MM, MMM, dd, HH, hh, aa, mm, ss, SSS and nnnnnnnnn.
    """
    if x.type is VOID:
        return Vector.full(STRING, len(x))
    if not x.type.is_temporal:
        raise Error(f"X must contain dates or times, not {x.type} values.")
    return format_times(x, format)


@lru_cache(maxsize=256)
def _compile_format(pattern: str) -> tuple[datetime_parser.DatetimeFormat, Type]:
    """Return the compiled `pattern` and its result type. Raise `Error` if a field is missing or repeated."""
    tokens = list(_tokenize_format(pattern))
    fields = [field for field, _ in tokens if field]
    letters = {field[0] for field in fields}
    finest = next((letter for letter in _RESULT_TYPES if letter in letters), None)
    has_date = bool(letters & set("yMd"))
    date_letters = set("yM" if finest == "M" else "yMd")
    type = finest and _RESULT_TYPES[finest][not has_date]
    if not type or len(letters) < len(fields) or (has_date and not date_letters <= letters):
        raise Error(f"The format '{pattern}' does not specify exactly one month, date or time.")
    return datetime_parser.compile_script_format(tokens), type


def _parse_strings(strings: Vector, pattern: str) -> Vector:
    datetime_format, type = _compile_format(pattern)
    if len(strings) >= MIN_ARROW_LENGTH:
        array = arrow_conversion.to_arrow(strings).cast(pa.large_string())
        counts, is_valid = datetime_parser.parse_datetimes(array, datetime_format, type)
    else:
        counts, is_valid = datetime_parser.parse_datetimes(list(strings.to_strings()), datetime_format, type)
    return Vector.from_masked(type, counts, ~is_valid)


@builtin("temporalParse", "datetimeParse")
@elementwise(text=True)
def temporal_parse(x: Vector, format: str) -> Vector:
    """Parse the strings in X as dates or times in a format such as "yyyyMMdd". An invalid string becomes null."""
    return apply_to_distinct(check_text(x), lambda strings: _parse_strings(strings, format))
