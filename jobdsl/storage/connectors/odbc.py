"""Any database that has an ODBC driver, through pyodbc."""

import contextlib
import datetime
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from jobdsl.errors import Error
from jobdsl.storage.connectors import postgres
from jobdsl.storage.connectors.connection import Connection, ResultColumn, discard_rows, drain_results, import_driver
from jobdsl.storage.connectors.odbc_results import MYSQL_PARSERS, SQLITE_PARSERS, describe_column
from jobdsl.storage.connectors.odbc_targets import TargetColumn, to_driver_values
from jobdsl.values import Table, Type, Value, as_vector, get_value_type, is_scalar, typestr
from jobdsl.values.arrow_conversion import to_arrow
from jobdsl.values.context import get_context

_INSERT_BATCH_ROWS = 10_000
_PASSWORD = re.compile(r"\b(?:pwd|password) *= *(?:\{((?:[^}]|\}\})+)\}|([^;]+))", re.IGNORECASE)
_ROUTINE_DEFINITION = re.compile(
    r"[^;]*?\b(?:create|alter)\b[^;(]*?\b(?:procedure|function|trigger|event)\b", re.IGNORECASE
)
_COMPOUND_STATEMENT = re.compile(r"\s*(?:if|case|loop|while|repeat|for)\b", re.IGNORECASE)
# Without these options, a driver buffers the entire result, or returns booleans as strings.
_OPTIONS = {
    "postgresql": "UseDeclareFetch=1;Fetch=8192;BoolsAsChar=0",
    "mariadb": "NO_CACHE=1;FORWARDONLY=1;STREAMRS=1",
    "mysql": "NO_CACHE=1;FORWARD_CURSOR=1",
}
_MYSQL = ("mysql", "mariadb")
_READS_ISO_TEXT = (*_MYSQL, "postgresql", "sqlite")
_PARSERS = {"sqlite": SQLITE_PARSERS, **dict.fromkeys(_MYSQL, MYSQL_PARSERS)}
_ODBC_TYPE_NAMES: dict[type, list[str]] = {
    bool: ["BIT"],
    int: ["TINYINT", "SMALLINT", "INTEGER", "BIGINT"],
    float: ["REAL", "FLOAT", "DOUBLE"],
    datetime.time: ["TYPE_TIME"],
    datetime.date: ["TYPE_DATE"],
    datetime.datetime: ["TYPE_TIMESTAMP"],
}
_COLUMN_TYPES = {
    "BOOL": "boolean", "CHAR": "smallint", "SHORT": "smallint", "INT": "int", "LONG": "bigint", "FLOAT": "real",
    "DOUBLE": "double precision", "DATE": "date", "MONTH": "date", "MINUTE": "time(0)", "SECOND": "time(0)",
    "TIME": "time(3)", "NANOTIME": "time(6)", "DATEHOUR": "timestamp(0)", "DATETIME": "timestamp(0)",
    "TIMESTAMP": "timestamp(3)", "NANOTIMESTAMP": "timestamp(6)", "SYMBOL": "text", "STRING": "text", "UUID": "text",
}  # fmt: skip
# The type names that differ in each database.
_TYPE_NAME_OVERRIDES = {
    **{name: {"timestamp": "datetime", "text": "longtext", "real": "float", "boolean": "bit"} for name in _MYSQL},
    "microsoft sql server": {"timestamp": "datetime2", "text": "nvarchar(max)", "boolean": "bit"},
    "oracle": {
        "text": "varchar2(4000)",
        "bigint": "number(19)",
        "boolean": "number(1)",
        "double precision": "binary_double",
    },
}
_SKIP_DUPLICATES_CLAUSES = {
    **dict.fromkeys(("postgresql", "sqlite"), "ON CONFLICT DO NOTHING"),
    # INSERT IGNORE would also truncate values that are too large.
    **dict.fromkeys(_MYSQL, "ON DUPLICATE KEY UPDATE {0} = {0}"),
}


class OdbcConnection(Connection):
    """A connection made from an ODBC connection string."""

    def __init__(self, connection_string: str) -> None:
        self._odbc = import_driver("pyodbc", "odbc")
        secrets = tuple(("password", braced or bare) for braced, bare in _PASSWORD.findall(connection_string))
        super().__init__(self._odbc, secrets, lambda: self._connect(connection_string))

    def _connect(self, connection_string: str) -> Any:
        connection = self._odbc.connect(connection_string, autocommit=True)
        self._dbms_name = connection.getinfo(self._odbc.SQL_DBMS_NAME).lower()
        if options := _OPTIONS.get(self._dbms_name):
            connection.close()
            connection = self._odbc.connect(f"{connection_string.rstrip(' ;')};{options}", autocommit=True)
        if self._dbms_name != "postgresql":
            return connection
        if (zone := connection.execute("SHOW TIME ZONE").fetchval()) not in ("UTC", "Etc/UTC"):
            connection.execute("SET TIME ZONE 'UTC'")  # the driver drops a time's offset
            get_context().log(
                f"This connection's time zone is UTC, not the server's {zone}, because scripts have no zones."
            )
        return connection

    def execute_query(self, cursor: Any, sql: str, parameters: Sequence[object]) -> list[ResultColumn]:
        if self._dbms_name == "postgresql":
            return postgres.execute_query(cursor, sql, parameters, self._odbc.Error)
        descriptions = cursor.execute(self._wrap_compound_statement(sql), *parameters).description or ()
        parsers = _PARSERS.get(self._dbms_name, {})
        # If they were added before the statement, the converters would make the columns appear as text.
        self._add_text_converters()
        return [
            describe_column(index, description, parsers, self._dbms_name == "sqlite")
            for index, description in enumerate(descriptions)
        ]

    def _wrap_compound_statement(self, sql: str) -> str:
        """Return `sql` in a block if it is a compound statement, whose next result crashes MariaDB's driver 3.1."""
        if self._dbms_name == "mariadb" and _COMPOUND_STATEMENT.match(sql):
            return f"BEGIN NOT ATOMIC {sql.rstrip().rstrip(';')}; END"
        return sql

    def _add_text_converters(self) -> None:
        """Make the driver return text for each type that has a parser."""
        for python_type in _PARSERS.get(self._dbms_name, {}):
            for name in _ODBC_TYPE_NAMES[python_type]:
                self._driver_connection.add_output_converter(getattr(self._odbc, f"SQL_{name}"), _decode_text)

    @contextlib.contextmanager
    def open_cursor(self) -> Iterator[Any]:
        with super().open_cursor() as cursor:
            self._driver_connection.clear_output_converters()
            yield cursor

    def execute(self, sql: str, parameters: Sequence[object]) -> None:
        """Execute `sql`, one or more statements, with `parameters`, and discard any rows that they return."""
        with self.open_cursor() as cursor:
            if self._dbms_name == "postgresql":
                cursor.execute(postgres.disable_cursor(sql), *parameters)
                while cursor.nextset():  # An error in a later statement is raised only here.
                    pass
                return
            cursor.execute(self._wrap_compound_statement(sql), *parameters)
            if self._dbms_name in _MYSQL and _ROUTINE_DEFINITION.match(sql):
                return  # MariaDB's driver 3.1 crashes when it is asked for the next result of a routine's definition.
            self._add_text_converters()
            discard_rows(cursor)
            drain_results(cursor)

    def append(self, batches: Iterable[Table], name: str, create: bool, skip_duplicates: bool) -> None:
        """Insert `batches` into the table `name` in one transaction, matching columns by name."""
        if skip_duplicates and self._dbms_name not in _SKIP_DUPLICATES_CLAUSES:
            raise Error(f"ignoreDuplicates is not supported for {self._dbms_name}.")
        with self.open_cursor() as cursor, self._enable_strict_mode(cursor):
            try:
                for table in batches:
                    if self._driver_connection.autocommit:
                        statement, targets = self._prepare_insert(cursor, table, name, create, skip_duplicates)
                        self._driver_connection.autocommit = False
                    for start in range(0, len(table), _INSERT_BATCH_ROWS):
                        part = table.slice(start, start + _INSERT_BATCH_ROWS)
                        pairs = zip(part.columns, targets, strict=True)
                        values = [to_driver_values(*pair, self._dbms_name in _READS_ISO_TEXT) for pair in pairs]
                        cursor.executemany(statement, list(zip(*values, strict=True)))
                self._driver_connection.commit()
            finally:
                self._end_transaction()

    @contextlib.contextmanager
    def _enable_strict_mode(self, cursor: Any) -> Iterator[None]:
        """Make the MySQL session of `cursor` reject a value that is out of range or too long, which some modes
        truncate.
        """
        if self._dbms_name not in _MYSQL:
            yield
            return
        ((mode,),) = cursor.execute("SELECT @@SESSION.sql_mode").fetchall()
        cursor.execute("SET SESSION sql_mode = ?", f"{mode},STRICT_ALL_TABLES".lstrip(","))
        try:
            yield
        finally:
            with contextlib.suppress(self._odbc.Error):  # The connection may be lost.
                cursor.execute("SET SESSION sql_mode = ?", mode)

    def _list_column_types(self, cursor: Any, table_name: str) -> dict[str, str]:
        """Return the SQL type of each column of the quoted `table_name`, where the driver's description is inexact."""
        if self._dbms_name == "postgresql":
            return postgres.list_column_types(cursor, table_name)
        rows = cursor.execute(f"SHOW COLUMNS FROM {table_name}").fetchall() if self._dbms_name in _MYSQL else []
        return {name: sql_type if isinstance(sql_type, str) else sql_type.decode() for name, sql_type, *_ in rows}

    def _end_transaction(self) -> None:
        try:
            self._driver_connection.rollback()
            self._driver_connection.autocommit = True
        except self._odbc.Error:
            self.close()

    def _prepare_insert(
        self, cursor: Any, table: Table, name: str, create: bool, skip_duplicates: bool
    ) -> tuple[str, list[TargetColumn]]:
        """Return the INSERT statement and its target columns, creating the table if `create`."""
        candidates = [
            ".".join(self._quote_identifier(fold(part)) for part in name.split(".")) for fold in (self._fold_case, str)
        ]
        target = candidates[0]
        description = None
        for candidate in dict.fromkeys(candidates):
            try:
                description = cursor.execute(f"SELECT * FROM {candidate} WHERE 1 = 0").description
                target = candidate
                break
            except self._odbc.Error:
                if not create and candidate == candidates[-1]:
                    raise
        if description is None:
            parts = zip(table.names, table.types, strict=True)
            columns = ", ".join(
                f"{self._quote_identifier(self._fold_case(name))} {self._get_sql_type(name, type)}"
                for name, type in parts
            )
            cursor.execute(f"CREATE TABLE {target} ({columns})")
            description = cursor.execute(f"SELECT * FROM {target} WHERE 1 = 0").description
        cursor.fetchall()
        declared_types = self._list_column_types(cursor, target)
        columns_by_name = {
            column[0].casefold(): TargetColumn.from_description(
                column, declared_types.get(column[0], ""), self._dbms_name == "sqlite"
            )
            for column in description
        }
        if unknown := [column_name for column_name in table.names if column_name.casefold() not in columns_by_name]:
            raise Error(
                f"{name} has no column '{unknown[0]}'. It has {', '.join(column[0] for column in description)}."
            )
        targets = [columns_by_name[column_name.casefold()] for column_name in table.names]
        names = [self._quote_identifier(column.name) for column in targets]
        conflict_clause = _SKIP_DUPLICATES_CLAUSES[self._dbms_name].format(names[0]) if skip_duplicates else ""
        return (
            f"INSERT INTO {target} ({', '.join(names)}) VALUES ({', '.join('?' * len(names))}) {conflict_clause}",
            targets,
        )

    def _fold_case(self, name: str) -> str:
        """Return `name` in the letter case that the database uses for unquoted names, so that unquoted SQL finds it."""
        fold = {1: str.upper, 2: str.lower}.get(self._driver_connection.getinfo(self._odbc.SQL_IDENTIFIER_CASE), str)
        return fold(name) if name.isidentifier() else name

    def _quote_identifier(self, name: str) -> str:
        quote = self._driver_connection.getinfo(self._odbc.SQL_IDENTIFIER_QUOTE_CHAR).strip() or '"'
        return quote + name.replace(quote, 2 * quote) + quote

    def _get_sql_type(self, name: str, type: Type) -> str:
        if type.name not in _COLUMN_TYPES:
            raise Error(f"The column '{name}' is of type {type}, which cannot be written to another database.")
        overrides = _TYPE_NAME_OVERRIDES.get(self._dbms_name, {})
        return re.sub("^[a-z ]+", lambda match: overrides.get(match[0], match[0]), _COLUMN_TYPES[type.name])


def _decode_text(data: bytes | None) -> str | None:
    return None if data is None else data.decode(errors="backslashreplace")


def to_driver_parameter(value: Value) -> object:
    """Return the scalar `value` as a driver parameter. A fractional time is a string, as drivers drop fractions."""
    if not is_scalar(value):
        raise Error(f"Each element of parameters must be a scalar, not {typestr(value)}.")
    array = to_arrow(as_vector(value))
    has_fraction = get_value_type(value).is_temporal and 0 < get_value_type(value).nanos < 10**9
    return (array.cast(pa.string()) if has_fraction else array)[0].as_py()
