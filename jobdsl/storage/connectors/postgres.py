"""Workarounds for PostgreSQL's ODBC driver.

The driver reads the date `infinity` as today and a date BC as one AD, even when it is asked for text. So a query is
first described without being executed, and the server then casts the affected columns to text.
"""

import contextlib
import datetime
import re
from collections.abc import Sequence
from typing import Any

from jobdsl.errors import Error
from jobdsl.storage.connectors.connection import ResultColumn
from jobdsl.storage.connectors.odbc_results import Parsers, describe_column, parse_datetime, parse_time

_CURSOR_STATEMENT = re.compile(r"[\s(]*(?:select|with)\b", re.IGNORECASE)
_TOKEN = re.compile(
    r"""(?P<ignored>--[^\n]*|/\*.*?\*/|;)|[eE]'(?:[^'\\]|\\.|'')*+'|'[^']*'|"[^"]*"|(\$\w*\$).*?\2|\w+|\S""", re.DOTALL
)
_QUERY_KEYWORDS = ("(", "select", "with", "values", "table")
_MONEY_PRECISION = 10  # The driver describes money as a float of this precision.
_INFINITE_DATES = {"infinity": "9999-12-31", "-infinity": "0001-01-01"}
_INFINITE_TIMESTAMPS = {"infinity": "9999-12-31 23:59:59", "-infinity": "0001-01-01"}
_PARSERS: Parsers = {
    datetime.time: parse_time,
    datetime.date: lambda text: parse_datetime(_INFINITE_DATES.get(text, text)),
    datetime.datetime: lambda text: parse_datetime(_INFINITE_TIMESTAMPS.get(text, text)),
}
# The base type of each column of a table, with domains resolved.
_COLUMN_TYPES_QUERY = """WITH RECURSIVE resolved(name, type, modifier) AS (
    SELECT attname, atttypid, atttypmod FROM pg_attribute WHERE attrelid = CAST(? AS text)::regclass AND attnum > 0
    UNION ALL
    SELECT name, typbasetype, typtypmod FROM resolved JOIN pg_type ON oid = type AND typtype = 'd'
)
SELECT name, CASE WHEN typname = 'money' THEN 'money(19,' || scale(0::money::numeric) || ')'
    ELSE format_type(type, modifier) END
FROM resolved JOIN pg_type ON oid = type AND typtype <> 'd'"""


def disable_cursor(sql: str) -> str:
    """Return `sql` such that the driver executes all of it, and does not declare a cursor that reads only a part."""
    return f"/**/{sql}" if _CURSOR_STATEMENT.match(sql) else sql


def list_column_types(cursor: Any, table_name: str) -> dict[str, str]:
    """Return the SQL type of each column of the quoted `table_name`."""
    return dict(map(tuple, cursor.execute(_COLUMN_TYPES_QUERY, table_name).fetchall()))


def execute_query(
    cursor: Any, sql: str, parameters: Sequence[object], driver_error: type[Exception]
) -> list[ResultColumn]:
    """Execute `sql` with `parameters` on `cursor`, and return its result columns, if it has any."""
    tokens = [token for token in _TOKEN.finditer(sql) if not token["ignored"]]
    words = [token[0].lower() for token in tokens]
    statement = sql[tokens[0].start() : tokens[-1].end()] if tokens else sql
    is_write = "returning" in words
    original: Sequence[Any] = ()
    # If the description fails, the statement either cannot be nested or reports its own error below.
    with contextlib.suppress(driver_error):
        if is_write:
            original = _describe_write(cursor, statement, parameters)
        elif words and words[0] in _QUERY_KEYWORDS:
            original = cursor.execute(f"SELECT * FROM ({statement}) source LIMIT 0", *parameters).description or ()
    casts = [_get_cast(column) for column in original]
    if any(casts):
        aliases = [f"column{index}" for index in range(len(casts))]
        select_list = ", ".join(alias + cast for alias, cast in zip(aliases, casts, strict=True))
        if is_write:
            sql = f"WITH _source({', '.join(aliases)}) AS ({statement}) SELECT {select_list} FROM _source"
        else:
            sql = f"SELECT {select_list} FROM ({statement}) source({', '.join(aliases)})"
    cursor.execute(disable_cursor(sql) if is_write or not original else sql, *parameters)
    columns = []
    for index, actual in enumerate(cursor.description or ()):
        if _get_cast(actual):
            raise Error(
                f"The statement was executed, but its column '{actual[0]}' cannot be read exactly, because the "
                "statement cannot be nested in a query. Cast that column to text."
            )
        description = original[index] if any(casts) and casts[index] == "::text" else actual
        name = original[index][0] if any(casts) else actual[0]
        columns.append(describe_column(index, (name, *description[1:]), _PARSERS))
    return columns


def _describe_write(cursor: Any, statement: str, parameters: Sequence[object]) -> Sequence[Any]:
    """Return the description of the rows that the data-modifying `statement` returns, without executing it."""
    query = f"WITH _source AS ({statement}) SELECT * FROM _source"
    cursor.execute(f"CREATE TEMPORARY TABLE _jobdsl_description AS {query} WITH NO DATA", *parameters)
    description = cursor.execute("SELECT * FROM _jobdsl_description").description
    cursor.execute("DROP TABLE _jobdsl_description")
    return description


def _get_cast(description: Sequence[Any]) -> str:
    """Return the cast that makes the driver return the column with `description` exactly, or "" if it needs none."""
    _, python_type, _, _, precision, _, _ = description
    if python_type is float and precision == _MONEY_PRECISION:
        return "::numeric"
    return "::text" if python_type in _PARSERS else ""
