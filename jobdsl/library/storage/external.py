"""Other databases, as in DolphinDB's odbc and mysql plugins."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.storage.loading import BatchSource, append_batches, apply_transform, load_batches
from jobdsl.library.storage.text import iter_argument_batches
from jobdsl.mail import is_loopback
from jobdsl.values import Column, Dictionary, Function, Table, Value, resolve_type, to_python
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.storage.connectors import connection as connections
    from jobdsl.storage.connectors import mysql, odbc
else:
    connections = import_lazily("jobdsl.storage.connectors.connection")
    odbc = import_lazily("jobdsl.storage.connectors.odbc")
    mysql = import_lazily("jobdsl.storage.connectors.mysql")


@contextlib.contextmanager
def _open_odbc(conn: Value) -> Iterator[odbc.OdbcConnection]:
    if isinstance(conn, str):
        with contextlib.closing(odbc.OdbcConnection(conn)) as connection:
            yield connection
    elif isinstance(conn, odbc.OdbcConnection):
        yield conn
    else:
        raise make_argument_error(conn, "conn", "a handle from odbc::connect, or a connection string")


def _as_mysql(conn: Value) -> mysql.MysqlConnection:
    if not isinstance(conn, mysql.MysqlConnection):
        raise make_argument_error(conn, "conn", "a handle from mysql::connect")
    return conn


def _convert_parameters(parameters: Value) -> list[object]:
    if parameters is None:
        return []
    values = parameters if isinstance(parameters, Column) else [parameters]
    return [odbc.to_driver_parameter(value) for value in values]


def _get_result_columns(table: Table) -> list[Any]:
    return [connections.ResultColumn(name, [type]) for name, type in zip(table.names, table.types, strict=True)]


def _parse_schema(schema: Table | None) -> list[Any]:
    if schema is not None and len(schema.columns) < 2:
        raise Error("The schema must be a table whose first columns are the names and the types.")
    pairs = [] if schema is None else zip(*schema.columns[:2], strict=True)
    return [connections.ResultColumn(name, [resolve_type(type)]) for name, type in pairs]


@builtin("odbc::connect")
def odbc_connect(connection_string: str, database: str = "") -> Value:
    """Connect to a database with the ODBC connectionString.

    The driver reports the type of database, so database is ignored.
    """
    return odbc.OdbcConnection(connection_string)


@builtin("odbc::query")
def odbc_query(
    conn: Value,
    sql_query: str,
    result_table: Table | None = None,
    batch_size: int = 262_144,
    transform: Function | None = None,
    parameters: Value = None,
) -> Table:
    """Return the rows of sqlQuery, or append them to resultTable and return it. parameters are bound to the query's
    question marks.
    """
    if batch_size < 1:
        raise Error(f"batchSize must be positive, not {batch_size}.")
    with _open_odbc(conn) as connection:
        if result_table is None:
            return apply_transform(connection.load(sql_query, _convert_parameters(parameters)), transform)
        schema = _get_result_columns(result_table) if transform is None else []
        append_batches(
            result_table,
            lambda: connection.iter_batches(sql_query, _convert_parameters(parameters), schema, batch_size),
            transform,
        )
        return result_table


@builtin("odbc::execute")
def odbc_execute(conn: Value, sql_statement: str, parameters: Value = None) -> None:
    """Execute sqlStatement, which returns no rows. parameters are bound to its question marks."""
    with _open_odbc(conn) as connection:
        connection.execute(sql_statement, _convert_parameters(parameters))


@builtin("odbc::append")
def odbc_append(
    conn: Value,
    ddb_table: Value,
    table_name: str,
    create_table_if_not_exists: bool = True,
    ignore_duplicates: bool = False,
) -> None:
    """Insert the rows of ddbTable into tableName in one transaction, matching columns by name."""
    with _open_odbc(conn) as connection:
        connection.append(
            iter_argument_batches(ddb_table, "ddbTable"), table_name, create_table_if_not_exists, ignore_duplicates
        )


@builtin("odbc::close", "mysql::close")
def close_connection(conn: Value) -> None:
    """Close the database connection conn."""
    if not isinstance(conn, connections.Connection):
        raise make_argument_error(conn, "conn", "a handle from odbc::connect or mysql::connect")
    conn.close()


@builtin("mysql::connect")
def mysql_connect(host: str, port: int, user: str, password: str, db: str, config: Dictionary | None = None) -> Value:
    """Connect to the database db on a MySQL or MariaDB server. config may set SSL_ENFORCE and
    SSL_VERIFY_SERVER_CERT.
    """
    settings = {} if config is None else to_python(config)
    tls = settings.pop("SSL_ENFORCE", not is_loopback(host))
    verify = settings.pop("SSL_VERIFY_SERVER_CERT", False)
    if settings:
        raise Error(f"config takes SSL_ENFORCE and SSL_VERIFY_SERVER_CERT, not {next(iter(settings))}.")
    return mysql.MysqlConnection(host, port, user, password, db, bool(tls), bool(verify))


@builtin("mysql::showTables")
def mysql_show_tables(conn: Value) -> Table:
    """Return the names of the tables in the database of conn."""
    return _as_mysql(conn).load("SHOW TABLES")


@builtin("mysql::extractSchema")
def mysql_extract_schema(conn: Value, table_name: str) -> Table:
    """Return the name, the script type and the database type of each column of tableName."""
    return _as_mysql(conn).extract_schema(table_name)


def _build_mysql_query(
    conn: Value, source: str, schema: Table | None, start_row: int, row_num: int | None
) -> tuple[str, list[Any]]:
    if min(start_row, row_num or 0) < 0:
        raise Error(f"startRow and rowNum cannot be negative, but one is {min(start_row, row_num or 0)}.")
    return _as_mysql(conn).build_query(source, start_row, row_num), _parse_schema(schema) or _as_mysql(
        conn
    ).get_table_columns(source)


@builtin("mysql::load")
def mysql_load(
    conn: Value,
    table: str,
    schema: Table | None = None,
    start_row: int = 0,
    row_num: int | None = None,
    allow_empty_table: bool = False,
) -> Table:
    """Return the rows of table, which is a table name or a query."""
    query, columns = _build_mysql_query(conn, table, schema, start_row, row_num)
    rows = _as_mysql(conn).load(query, schema=columns)
    if not len(rows) and not allow_empty_table:
        raise Error("The result has no rows. Pass allowEmptyTable=true to accept an empty result.")
    return rows


@builtin("mysql::loadEx")
def mysql_load_ex(
    conn: Value,
    db_handle: Value,
    table_name: str,
    partition_columns: list[str] | None = None,
    table: str = "",
    schema: Table | None = None,
    start_row: int = 0,
    row_num: int | None = None,
    transform: Function | None = None,
    sort_columns: list[str] | None = None,
    keep_duplicates: int = 0,
    sort_key_mapping_function: Value = None,
) -> Table:
    """Append a MySQL table or query of any size to the stored table tableName in one commit, creating it if
    necessary.
    """
    query, columns = _build_mysql_query(conn, table, schema, start_row, row_num)

    def make_batch_source(existing: Table | None) -> BatchSource:
        result_columns = columns if existing is None else _get_result_columns(existing)
        return lambda: _as_mysql(conn).iter_batches(query, schema=result_columns)

    return load_batches(
        db_handle, table_name, partition_columns, make_batch_source, transform, sort_columns, keep_duplicates
    )
