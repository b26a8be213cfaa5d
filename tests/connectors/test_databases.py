import pytest

from jobdsl import Error
from jobdsl.lang import Interpreter
from jobdsl.values import are_equal, to_text
from jobdsl.values.context import Context

EVERY_TYPE = """t = table(
    [true, NULL, false] as Flag, [1h, NULL, -7h] as small, [2147483647, NULL, 0] as whole,
    [9007199254740993, NULL, -1] as big, [0.1 + 0.2, NULL, 1e300] as px, [2024.02.29, NULL, 9999.12.31] as day,
    [09:30:00.123, NULL, 00:00:00.000] as clock, [2024.01.02T09:30:00, NULL, 1969.12.31T23:59:59] as moment,
    [2024.01.02T09:30:00.123, NULL, 9999.12.31T00:00:00.000] as stamp,
    [2024.01.02T09:30:00.123456000, NULL, 2024.03.10T02:30:00.000000000] as fine,
    ["é😀'); drop table x; --", NULL, "000001"] as note
)"""
STORED = """db = database("dfs://copy", HASH, [INT, 2])
copy = db.createPartitionedTable(table(1:0, `id`px, [INT, DOUBLE]), `copy, `id)"""


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def run(tmp_path, warnings):
    return Interpreter(Context(home=tmp_path, log=warnings.append)).run


@pytest.fixture(params=["postgres", "mariadb"])
def odbc(request, run):
    run(f'conn = odbc::connect("{request.getfixturevalue(request.param)}")')
    run('odbc::execute(conn, "drop table if exists t")')
    yield request.param
    run("odbc::close(conn)")


@pytest.fixture
def mysql(mariadb, mariadb_port, run):
    run(f'conn = mysql::connect(`127.0.0.1, {mariadb_port}, `desk, "a-long-phrase", `market)')
    run(f'def execute(text) {{ odbc::execute("{mariadb}", text) }}; execute("drop table if exists t")')
    yield
    run("mysql::close(conn)")


def format_types(table):
    return " ".join(type.name for type in table.types)


def test_every_type_round_trips_through_odbc(odbc, run):
    run(
        f'{EVERY_TYPE}; odbc::append(conn, t, "T")'
        if odbc == "postgres"
        else f'{EVERY_TYPE}; odbc::append(conn, t, "t")'
    )
    loaded = run('odbc::query(conn, "select * from t")')
    assert format_types(loaded) == format_types(run("t"))
    assert all(map(are_equal, loaded.columns, run("t").columns, strict=False))
    assert format_types(run('odbc::query(conn, "select * from t where 1 = 0")')) == format_types(loaded)


def test_values_are_bound_and_names_are_quoted(odbc, run):
    run("""name = 'a"b`; drop table t'; odbc::execute(conn, "create table t (id int)")""")
    run("""odd = table(1 2 as id).rename!(`id, 'x"y`z'); odbc::append(conn, odd, name)""")
    assert len(run('odbc::query(conn, "select * from t")')) == 0
    run("""odbc::execute(conn, "insert into t values (?), (?)", [7, NULL])""")
    result = run("""odbc::query(conn, "select id from t where id = ? and ? <> 'x'", parameters=(7, "' or 1=1 --"))""")
    assert result.columns[0].data.tolist() == [7]


def test_an_append_is_atomic(odbc, run):
    run('odbc::execute(conn, "create table t (id int primary key, px numeric(10, 2), at time(0))")')
    for rows, cause in [
        ("1 2 1 as id", "(?i)duplicate"),
        ("1 2.5 as id", "'id' has 2.5"),
        ("1 2 as id, 1.25 1.255 as px", "'px' has 1.255, but the database keeps only 2 decimals"),
        ("[1] as id, [09:30:00.500] as at", "'at' has 09:30:00.500"),
        ("[1] as key", "no column 'key'"),
    ]:
        with pytest.raises(Error, match=cause):
            run(f'odbc::append(conn, table({rows}), "t")')
    run('odbc::append(conn, table(1.25 2.5 3 as PX, 1 2 1 as id), "t", ignoreDuplicates=true)')
    assert run('odbc::query(conn, "select px from t order by id").px').data.tolist() == [1.25, 2.5]


@pytest.mark.parametrize(
    ("value", "cause"),
    [("12345678901234567890.5", "12345678901234567890.5"), ("cast(18446744073709551615 as decimal(20))", "1844674")],
)
def test_a_value_that_no_type_represents_is_rejected(odbc, run, value, cause):
    with pytest.raises(Error, match=f"'amount' has {cause}"):
        run(f'odbc::query(conn, "select {value} as amount")')


def test_a_type_does_not_depend_on_the_batch_that_needs_it(odbc, run, monkeypatch):
    monkeypatch.setattr("jobdsl.storage.connectors.connection.BATCH_ROWS", 1)
    run('odbc::execute(conn, "create table t (id int, n decimal(38, 0))")')
    run('odbc::execute(conn, "insert into t values (1, 5), (-2147483648, 9007199254740993)")')
    loaded = run('odbc::query(conn, "select * from t")')
    assert (format_types(loaded), loaded.columns[1].data.tolist()) == ("LONG LONG", [5, 9007199254740993])


def test_an_instant_becomes_utc(postgres, run, warnings):
    timestamp = run(f"""odbc::query("{postgres}", "select timestamptz(0) '2024-07-01 09:30:00-04' as at").at[0]""")
    assert to_text(timestamp) == "2024.07.01T13:30:00"
    assert "America/New_York" in warnings[0]


def test_a_lost_connection_rolls_back_the_load(odbc, run, request):
    rows, connection_id_sql, kill_sql = {
        "postgres": ("generate_series(1, 60000) seq", "pg_backend_pid()", "select pg_terminate_backend(?)"),
        "mariadb": ("seq_1_to_60000", "connection_id()", "kill ?"),
    }[odbc]
    run(f'{STORED}; query = "select seq, 1.5 from {rows}"; odbc::query(conn, query, copy, 25000)')
    assert run("exec count(*) from copy") == 60000
    run(f'other = odbc::connect("{request.getfixturevalue(odbc)}")')
    run(f'def sever(other, id, t) {{ try {{ odbc::execute(other, "{kill_sql}", id) }} catch (e) {{}}; return t }}')
    run(f'id = odbc::query(conn, "select {connection_id_sql} as id").id[0]')
    if odbc == "mariadb":  # its driver reads the entire result before the first batch
        run("sever(other, id, NULL)")
    with pytest.raises(Error):
        run("odbc::query(conn, query, copy, 100, sever{other, id})")
    assert run("exec count(*) from copy") == 60000


def test_passwords_are_masked(postgres, mariadb_port, run):
    for script in (
        f'odbc::connect("{postgres.replace("Uid=desk", "Uid=a-long-phrase")}")',
        f'mysql::connect(`127.0.0.1, {mariadb_port}, "a-long-phrase", "a-long-phrase", `market)',
    ):
        with pytest.raises(Error, match="<password>") as raised:
            run(script)
        assert "a-long-phrase" not in str(raised.value)


def test_mysql_types(mysql, run):
    run("""execute("create table t (a tinyint, b int unsigned, c bit(9), d float, e decimal(10, 2), f date, g time(3), "
        + "h datetime, i varchar(10), j text, k enum('x', 'y'), l year, m datetime(6))")""")
    run("""execute("insert into t values (-128, 4294967295, 257, 1234567.9, 0.1, '0000-00-00', '09:30:00.5', "
        + "'2099-01-02 03:04:05', '000001', 'é😀', 'y', 2024, '2024-01-02 03:04:05.000006')")""")
    table = run("mysql::load(conn, `t)")
    assert (
        format_types(table)
        == "SHORT LONG SHORT FLOAT DOUBLE DATE TIME TIMESTAMP SYMBOL STRING SYMBOL INT NANOTIMESTAMP"
    )
    assert table.get_column("d").data[0] == 1234567.875
    assert [to_text(table.get_column(name).item(0)) for name in "abcefghijklm"] == [
        *("-128", "4294967295", "257", "0.1", "00d", "09:30:00.500", "2099.01.02T03:04:05.000", "000001", "é😀", "y"),
        *("2024", "2024.01.02T03:04:05.000006000"),
    ]
    assert "t" in list(run("mysql::showTables(conn)").columns[0])
    with pytest.raises(Error, match=r"'span'.*not a time of day"):
        run("""mysql::load(conn, "select cast('-01:30:00' as time) as span")""")


def test_mysql_loads_with_a_schema_and_into_a_stored_table(mysql, run):
    run('execute("create table t (id int, px int)")')
    with pytest.raises(Error, match="allowEmptyTable"):
        run("mysql::load(conn, `t)")
    run('execute("insert into t select seq, 2 * seq from seq_1_to_5")')
    run('s = mysql::extractSchema(conn, `t); update s set type = "double" where name = `px')
    assert format_types(table := run("mysql::load(conn, `t, s, 1, 2)")) == "INT DOUBLE"
    assert table.get_column("px").data.tolist() == [4, 6]
    run(f"{STORED}; mysql::loadEx(conn, db, `copy, `id, `t)")
    run(
        'mysql::loadEx(conn, db, `new, `id, "select * from t where id < 3", transform=t -> select id, -px as px from t)'
    )
    assert (run("exec sum(px) from copy"), run("exec avg(px) from loadTable(db, `new)")) == (30, -3)


def test_mysql_loses_no_rows_with_its_connection(mysql, run):
    run(f'{STORED}; id = mysql::load(conn, "select connection_id() as id").id[0]')
    run('def sever(id, t) { execute("kill " + id); return select id, px from t }')
    query = "select seq as id, 1.5 as px, repeat('x', 200) from seq_1_to_9000000"
    with pytest.raises(Error, match=r"(?i)lost|killed"):
        run(f'mysql::loadEx(conn, db, `copy, `id, "{query}", transform=sever{{id}})')
    assert run("exec count(*) from copy") == 0


def test_tls_is_enforced_on_request(mariadb_port, run):
    with pytest.raises(Error, match="SSL"):
        run(
            f'mysql::connect(`127.0.0.1, {mariadb_port}, `desk, "a-long-phrase", `market, dict([`SSL_ENFORCE], [true]))'
        )
