"""The script types of ODBC result columns, and parsers for the values that a driver would convert incorrectly."""

import datetime
import re
from collections.abc import Callable, Sequence
from decimal import Decimal
from typing import Any

from jobdsl.storage.connectors.connection import ResultColumn, get_datetime_types, get_time_types
from jobdsl.values import BOOL, DATE, DATETIME, DOUBLE, INT, LONG, NANOTIMESTAMP, SHORT, STRING, TIMESTAMP, Type

type Parsers = dict[type, Callable[[str], object]]

_FRACTION = r"(\.\d{1,6}0*)?"
_TIME = re.compile(rf"([01]\d|2[0-3]):\d\d(:\d\d{_FRACTION})?")
_DATETIME = re.compile(rf"\d{{4}}-\d\d-\d\d([ T]\d\d:\d\d(:\d\d{_FRACTION})?(Z|[+-][\d:]+)?)?")
_BOOLEANS = {"0": False, "1": True, "false": False, "true": True}
# SQLite stores any value in any column, so a declared type is only the first one to try.
_SQLITE_FALLBACK_TYPES: dict[type, list[Type]] = {
    int: [LONG, DOUBLE],
    float: [LONG],
    datetime.date: [DATETIME, TIMESTAMP, NANOTIMESTAMP],
    datetime.datetime: [NANOTIMESTAMP],
}


def describe_column(index: int, description: Sequence[Any], parsers: Parsers, is_sqlite: bool = False) -> ResultColumn:
    """Return the result column `index` for its DB-API `description`. `parsers` has the types that arrive as text."""
    name, python_type, _, _, precision, scale, _ = description
    types = _get_candidate_types(python_type, precision or 0, scale or 0)
    if is_sqlite:
        types = list(dict.fromkeys([*types, *_SQLITE_FALLBACK_TYPES.get(python_type, ())]))
    return ResultColumn(name or f"col{index}", types, parsers.get(python_type))


def _get_candidate_types(python_type: type, precision: int, scale: int) -> list[Type]:
    if python_type is int:
        return [SHORT, INT, LONG][(precision > 5) + (precision > 10) :]
    if python_type is Decimal:
        return [LONG, DOUBLE] if scale == 0 and precision > 15 else [DOUBLE, LONG]
    if python_type is datetime.datetime:
        return get_datetime_types(scale)
    if python_type is datetime.time:
        return get_time_types(scale)
    return [{bool: BOOL, float: DOUBLE, datetime.date: DATE}.get(python_type, STRING)]


def parse_time(text: str) -> datetime.time:
    """Parse `text` as a time of day. Raise `ValueError` for any other duration."""
    if not _TIME.fullmatch(text):
        raise ValueError(f"{text} is not a time of day, so select it as text")
    return datetime.time.fromisoformat(text)


def parse_datetime(text: str) -> datetime.datetime:
    """Parse `text` as an ISO 8601 date with an optional time, and convert it to UTC if it has an offset."""
    if not _DATETIME.fullmatch(text):
        raise ValueError(f"{text} is not an ISO 8601 date in the years 1 to 9999, so select it as text")
    value = datetime.datetime.fromisoformat(text)
    return value.astimezone(datetime.UTC).replace(tzinfo=None) if value.tzinfo else value


def _parse_mysql_datetime(text: str) -> datetime.datetime | None:
    return parse_datetime(text) if text.strip("0-:. ") else None


def _parse_number(text: str) -> int | float:
    return int(text) if text.removeprefix("-").isdecimal() else float(text)


def _parse_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise ValueError(f"{text} is not a boolean")
    return _BOOLEANS[text.lower()]


# The driver drops the fraction and sign of a time, and wraps an unsigned integer around.
MYSQL_PARSERS: Parsers = {
    int: int,
    datetime.time: parse_time,
    datetime.date: _parse_mysql_datetime,
    datetime.datetime: _parse_mysql_datetime,
}
# The driver forces each value into the declared type of its column.
SQLITE_PARSERS: Parsers = {
    bool: _parse_boolean,
    int: _parse_number,
    float: _parse_number,
    datetime.time: parse_time,
    datetime.date: parse_datetime,
    datetime.datetime: parse_datetime,
}
