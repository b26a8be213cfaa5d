"""Statements and values that a driver or a server would silently change, on PostgreSQL, MariaDB and SQLite."""

import contextlib
import sqlite3

import pytest

from jobdsl import Error
from jobdsl.lang import Interpreter
from jobdsl.values import to_text
from jobdsl.values.context import Context


class Client:
    """A script session with the ODBC connection `conn`."""

    def __init__(self, home, connection_string):
        self.run = Interpreter(Context(home=home, log=lambda message: None)).run
        self.run(f'conn = odbc::connect("{connection_string}")')

    def execute(self, sql):
        self.run(f'odbc::execute(conn, "{sql}")')

    def query(self, sql, parameters="NULL"):
        """Return the first column of the result of `sql` as text."""
        column = self.run(f'odbc::query(conn, "{sql}", parameters={parameters})').columns[0]
        return [to_text(column.item(index)) for index in range(len(column))]


@pytest.fixture
def connect(request, tmp_path):
    """A function that connects to the database with a given fixture name, which then has no table `t`."""
    with contextlib.ExitStack() as stack:

        def open_client(database):
            client = Client(tmp_path, request.getfixturevalue(database))
            stack.callback(client.run, "odbc::close(conn)")
            client.execute("drop table if exists t")
            return client

        yield open_client


def test_execute_runs_every_postgres_statement_completely(connect):
    client = connect("postgres")
    client.execute("create temp sequence counter; create table t (n int)")
    client.execute("select nextval('counter') from generate_series(1, 20000)")
    client.execute(" (select nextval('counter') from generate_series(1, 20000)); select 1")
    assert client.query("select last_value from counter") == ["40000"]
    client.execute("with source as (select 1 n) insert into t select * from source")
    client.execute("WITH moved AS (delete from t returning n + 1 as n) INSERT INTO t SELECT n FROM moved")
    client.execute("select n into temp copy from t")
    assert client.query("select n from copy") == ["2"]
    assert client.query("with added as (insert into t values (3) returning n) select n from added") == ["3"]
    with pytest.raises(Error, match="division by zero"):
        client.execute("select 1 / (20000 - n) from generate_series(1, 20000) n")


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select 'infinity'::date", "9999.12.31"),
        ("select '-infinity'::date, 1 as n; -- isn't today", "0001.01.01"),
        ("/* ; */ values ('infinity'::timestamp(3));", "9999.12.31T23:59:59.000"),
        ("with days as (select date '2024-02-29' as day, ';--' as note) select * from days", "2024.02.29"),
        ("select time(3) '09:30:00.25'", "09:30:00.250"),
        ("select 1234.56::money", "1234.56"),
        ("insert into t values ('infinity') returning day", "9999.12.31"),
    ],
)
def test_a_postgres_value_is_read_exactly(connect, sql, expected):
    client = connect("postgres")
    client.execute("create table t (day date)")
    assert client.query(sql) == [expected]
    assert client.query("select count(*) from t") == [str(sql.count("insert"))]


def test_a_postgres_query_with_dates_is_executed_once_in_order(connect):
    client = connect("postgres")
    client.execute("create temp sequence counter; create table t (day date); begin")
    sql = "select nextval('counter') as n, current_date + step as day from generate_series(1, ?) step order by 1 desc"
    assert client.query(sql, "3") == ["3", "2", "1"]
    assert client.query("insert into t values (?) returning day", "2024.02.29") == ["2024.02.29"]
    assert client.query("with gone as (delete from t returning 1 as n) select n from gone") == ["1"]
    client.execute("commit")


@pytest.mark.parametrize(
    ("database", "declaration", "literal"),
    [
        ("postgres", "date", "'0044-03-15 BC'"),
        ("postgres", "date", "'12000-01-01'"),
        ("postgres", "timestamp", "'0044-03-15 BC'"),
        ("postgres", "time", "'24:00'"),
        ("postgres", "money", "92233720368547758.07"),
        ("mariadb", "date", "'2024-00-05'"),
        ("mariadb", "time", "'25:00'"),
        ("sqlite", "integer", "'abc'"),
        ("sqlite", "real", "'n/a'"),
        ("sqlite", "boolean", "7"),
        ("sqlite", "datetime", "1700000000"),
    ],
)
def test_an_unrepresentable_value_names_its_column(connect, database, declaration, literal):
    client = connect(database)
    client.execute(f"create table t (amount {declaration})")
    client.execute(f"insert into t values ({literal})")
    with pytest.raises(Error, match="'amount'"):
        client.query("select * from t")


@pytest.mark.parametrize(
    ("database", "declaration", "literal", "expected"),
    [
        ("mariadb", "int unsigned", "4294967295", "4294967295"),
        ("mariadb", "date", "'0000-00-00'", "00d"),
        ("mariadb", "datetime(3)", "'2024-01-02 03:04:05.25'", "2024.01.02T03:04:05.250"),
        ("sqlite", "integer", "5000000000", "5000000000"),
        ("sqlite", "smallint", "-9007199254740993", "-9007199254740993"),
        ("sqlite", "", "5000000000", "5000000000"),
        ("sqlite", "int", "1.5", "1.5"),
        ("sqlite", "numeric", "9007199254740993", "9007199254740993"),
        ("sqlite", "date", "'2024-01-02 03:04'", "2024.01.02T03:04:00"),
        ("sqlite", "datetime", "'2024-01-02T03:04:05.000006+01:00'", "2024.01.02T02:04:05.000006000"),
    ],
)
def test_a_value_outside_the_drivers_type_is_read_exactly(connect, database, declaration, literal, expected):
    client = connect(database)
    client.execute(f"create table t (amount {declaration})")
    client.execute(f"insert into t values ({literal})")
    assert client.query("select * from t") == client.query("select * from t where 1 = ?", "1") == [expected]


@pytest.mark.parametrize(
    ("database", "declaration", "rejected", "accepted", "expected"),
    [
        ("postgres", "numeric(28, 6)", "0.12345678", "0.123456", "0.123456"),
        ("postgres", "numeric(5, -2)", "1250", "1200", "1200"),
        ("postgres", "numeric(10, 2)", "'1.239'", "'1.230'", "1.23"),
        ("postgres", "numeric", "09:30:00", "0.1 + 0.2", "0.30000000000000004"),
        ("postgres", "money", "1.239", "1.23", "$1.23"),
        ("postgres", "real", "1234567.891", "0.1", "0.1"),
        ("postgres", "real", "'16777217'", "'NaN'", "NaN"),
        ("postgres", "float8", "9007199254740993", "0.1 + 0.2", "0.30000000000000004"),
        ("postgres", "boolean", "2", "1", "true"),
        ("postgres", "timestamp", "09:30:00", "2024.01.02", "2024-01-02 00:00:00"),
        ("postgres", "date", "09:30:00", "2024.01.02T00:00:00", "2024-01-02"),
        ("postgres", "date", "'2024-01-02 09:30'", "'2024-01-02'", "2024-01-02"),
        ("postgres", "time", "2024.01.02T09:30:00", "09:30m", "09:30:00"),
        ("mariadb", "float", "1234567.891", "0.5", "0.5"),
        ("mariadb", "double(10, 2)", "1.239", "1.23", "1.23"),
        ("mariadb", "decimal(30, 17)", "1e-18", "0.1 + 0.2", "0.30000000000000004"),
        ("mariadb", "int", "'1.5'", "'15'", "15"),
        ("mariadb", "date", "10:11:12", "2024.01.02", "2024-01-02"),
        ("mariadb", "datetime", "'10:11:12'", "'2024-01-02 10:11:12'", "2024-01-02 10:11:12"),
        ("mariadb", "time", "930", "09:30:00", "09:30:00"),
        ("sqlite", "real", "9007199254740993", "1.255", "1.255"),
        ("sqlite", "timestamp", "09:30:00", "2024.01.02T09:30:00.123", "2024-01-02 09:30:00.123"),
    ],
)
def test_append_rejects_a_value_that_its_column_would_change(
    connect, database, declaration, rejected, accepted, expected
):
    client = connect(database)
    client.execute(f"create table t (amount {declaration})")
    with pytest.raises(Error, match="'amount'"):
        client.run(f'odbc::append(conn, table([{rejected}] as amount), "t")')
    client.run(f'odbc::append(conn, table([{accepted}] as amount), "t")')
    assert client.query(f"select cast(amount as {'char' if database == 'mariadb' else 'text'}) from t") == [expected]


def test_append_resolves_a_postgres_domain(connect):
    client = connect("postgres")
    client.execute("create domain pg_temp.price as numeric(10, 2); create temp table t (amount pg_temp.price)")
    with pytest.raises(Error, match="keeps only 2 decimals"):
        client.run('odbc::append(conn, table([1.239] as amount), "t")')


def test_append_is_strict_in_a_permissive_mysql_mode(connect):
    client = connect("mariadb")
    client.execute("create table t (amount tinyint)")
    client.execute("set sql_mode = 'NO_ZERO_DATE'")
    with pytest.raises(Error, match="Out of range"):
        client.run('odbc::append(conn, table([300] as amount), "t")')
    assert client.query("select @@sql_mode") == ["NO_ZERO_DATE"]


def test_execute_runs_a_mariadb_compound_statement(connect):
    client = connect("mariadb")
    client.execute("create table t (n int)")
    client.execute("if 1 then insert into t values (1); select 2; insert into t values (3); end if;")
    assert client.query("select n from t") == ["1", "3"]


def test_sqlite_stores_appended_values_exactly(connect, tmp_path):
    client = connect("sqlite")
    client.execute("create table t (id integer, px real, note text)")
    client.run('odbc::append(conn, table([9007199254740993] as id, [0.1 + 0.2] as px, [1 \\ 3] as note), "t")')
    with contextlib.closing(sqlite3.connect(tmp_path / "market.db")) as connection:
        assert connection.execute("select * from t").fetchall() == [(9007199254740993, 0.1 + 0.2, repr(1 / 3))]
    assert client.run('odbc::query(conn, "select px from t").px[0]') == 0.1 + 0.2


@pytest.mark.parametrize("body", ["select 1 as n", "select 1 as n; select seq from seq_1_to_20000"])
def test_a_procedure_that_fails_after_its_result_is_an_error(connect, mariadb_port, body):
    client = connect("mariadb")
    client.execute(
        f"create or replace procedure report() begin {body}; signal sqlstate '45000' set message_text = 'stale'; end"
    )
    client.run(f'native = mysql::connect(`127.0.0.1, {mariadb_port}, `desk, "a-long-phrase", `market)')
    client.run('db = database("dfs://copy", HASH, [INT, 2])')
    client.run("copy = db.createPartitionedTable(table(1:0, [`n], [INT]), `copy, `n)")
    for call in (
        "mysql::load(native,",
        "mysql::loadEx(native, db, `copy, `n,",
        "odbc::query(conn,",
        "odbc::execute(conn,",
    ):
        with pytest.raises(Error, match="stale"):
            client.run(f'{call} "call report()")')
    assert (client.run('mysql::load(native, "select 2 as n").n[0]'), client.run("size(copy)")) == (2, 0)
    client.run("mysql::close(native)")
