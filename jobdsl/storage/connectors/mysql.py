"""MySQL and MariaDB, through PyMySQL."""

import contextlib
import datetime
import re
import ssl
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jobdsl.storage.connectors.connection import (
    Connection,
    ResultColumn,
    get_datetime_types,
    get_time_types,
    import_driver,
)
from jobdsl.values import (
    CHAR,
    DATE,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    SHORT,
    STRING,
    SYMBOL,
    TIMESTAMP,
    Table,
    Type,
    Vector,
)

_MAX_SYMBOL_LENGTH = 10
_BYTES_PER_CHARACTER = 4
_INTEGER_TYPES = [CHAR, SHORT, INT, LONG]
# For each integer type of the protocol, the index of the narrowest script type that represents its signed form.
_INTEGER_TYPE_INDICES = {"TINY": 0, "SHORT": 1, "INT24": 2, "YEAR": 2, "LONG": 2, "LONGLONG": 3}
_QUERY = re.compile(r"\s*(?:\(|/\*|--|(?:select|with|show|call|describe|desc|explain)\s)", re.IGNORECASE)


class MysqlConnection(Connection):
    """A connection to one database of a server."""

    def __init__(self, host: str, port: int, user: str, password: str, database: str, tls: bool, verify: bool) -> None:
        pymysql = import_driver("pymysql", "mysql")
        self._type_names = {
            code: name for name, code in reversed(vars(pymysql.constants.FIELD_TYPE).items()) if name.isupper()
        }
        self._flags = import_driver("pymysql.constants.FLAG", "mysql")
        context = ssl.create_default_context() if tls or verify else None
        if context and not verify:
            context.check_hostname = False
            context.verify_mode = ssl.CERT_NONE
        login = {"host": host, "port": port, "user": user, "password": password.encode(), "database": database or None}
        super().__init__(
            pymysql,
            (("password", password),) if password else (),
            lambda: pymysql.connect(**login, ssl=context, autocommit=True, cursorclass=pymysql.cursors.SSCursor),
        )

    @contextlib.contextmanager
    def open_cursor(self) -> Iterator[Any]:
        with super().open_cursor() as cursor:
            try:
                yield cursor
            except BaseException:
                # The driver would read the rest of the result, however long it is and even from a lost connection.
                if cursor._result and cursor._result.unbuffered_active:
                    cursor._result.unbuffered_active = False
                    self.close()
                raise

    def execute_query(self, cursor: Any, sql: str, parameters: Sequence[object]) -> list[ResultColumn]:
        cursor.execute(sql, list(parameters) or None)
        if not cursor.description:
            return []
        # `cursor.description` lacks the flags that mark an unsigned or enumerated column.
        return [ResultColumn(field.name, *self._map_field_type(field)) for field in cursor._result.fields]

    def build_query(self, source: str, first_row: int = 0, row_count: int | None = None) -> str:
        """Return `source` if it is a query, or else a query for `row_count` rows of that table from `first_row`."""
        if _QUERY.match(source):
            return source
        # The server formats a FLOAT with only six digits.
        select_list = ", ".join(
            f"{_quote_identifier(column.name)} + 0e0 AS {_quote_identifier(column.name)}"
            if FLOAT in column.types
            else _quote_identifier(column.name)
            for column in self.get_table_columns(source)
        )
        limit = (
            f" LIMIT {first_row}, {2**64 - 1 if row_count is None else row_count}"
            if first_row or row_count is not None
            else ""
        )
        return f"SELECT {select_list} FROM {_quote_table_name(source)}{limit}"

    def get_table_columns(self, source: str) -> list[ResultColumn]:
        """Return the columns of the table `source`, or an empty list if `source` is a query."""
        if _QUERY.match(source):
            return []
        with self.open_cursor() as cursor:
            return self.execute_query(cursor, f"SELECT * FROM {_quote_table_name(source)} LIMIT 0", ())

    def extract_schema(self, table: str) -> Table:
        """Return the name, the script type and the database type of each column of `table`."""
        with self.open_cursor() as cursor:
            cursor.execute(f"SHOW COLUMNS FROM {_quote_table_name(table)}")
            database_types = {row[0]: row[1] for row in cursor.fetchall()}
        rows = [
            (column.name, column.types[0].name, database_types[column.name]) for column in self.get_table_columns(table)
        ]
        return Table(
            ["name", "type", "MySQLType"], [Vector.from_items(STRING, part) for part in zip(*rows, strict=True)]
        )

    def _map_field_type(self, field: Any) -> tuple[list[Type], Callable[[Any], Any] | None]:
        type_name = self._type_names.get(field.type_code, "")
        if type_name in _INTEGER_TYPE_INDICES:
            is_wider = bool(field.flags & self._flags.UNSIGNED) and type_name in ("TINY", "SHORT", "LONG")
            return _INTEGER_TYPES[_INTEGER_TYPE_INDICES[type_name] + is_wider :], None
        if type_name == "BIT":
            return _INTEGER_TYPES[sum(field.length > bits for bits in (8, 16, 32)) :], int.from_bytes
        if type_name in ("DECIMAL", "NEWDECIMAL"):
            return [LONG, DOUBLE] if field.scale == 0 and field.length > 16 else [DOUBLE, LONG], None
        if type_name in ("DATE", "NEWDATE", "DATETIME", "TIMESTAMP"):
            types = [DATE] if "TIME" not in type_name else get_datetime_types(field.scale)
            return [TIMESTAMP] if type_name == "TIMESTAMP" and field.scale == 0 else types, _replace_zero_date
        if type_name == "TIME":
            return get_time_types(max(field.scale, 1)), _to_time_of_day
        if type_name in ("FLOAT", "DOUBLE"):
            return [FLOAT, DOUBLE] if type_name == "FLOAT" else [DOUBLE], None
        is_short = "STRING" in type_name and field.length <= _MAX_SYMBOL_LENGTH * _BYTES_PER_CHARACTER
        return [SYMBOL if is_short or field.flags & self._flags.ENUM else STRING], None


def _quote_identifier(name: str) -> str:
    return "`{}`".format(name.replace("`", "``"))


def _quote_table_name(name: str) -> str:
    """Quote `name`, which may have a database prefix and may already have backquotes."""
    parts = re.findall(r"`((?:[^`]|``)+)`|([^.]+)", name)
    return ".".join(_quote_identifier(quoted.replace("``", "`") or bare) for quoted, bare in parts) or "``"


def _replace_zero_date(value: Any) -> Any:
    """Return None if `value` is MySQL's all-zero date. Raise `ValueError` for any other invalid date string."""
    if isinstance(value, str) and value.strip("0-:. "):
        raise ValueError(f"{value} is not a valid date")
    return None if isinstance(value, str) else value


def _to_time_of_day(duration: datetime.timedelta) -> datetime.time:
    if duration.days:
        raise ValueError(f"{duration} is not a time of day, so select it as text or seconds")
    return (datetime.datetime.min + duration).time()
