import contextlib
import random
import signal
import subprocess
import sys
import time
from datetime import UTC, datetime

import deltalake
import pyarrow as pa
import pytest

from jobdsl import Error
from jobdsl.storage.tables import table as table_module
from jobdsl.storage.tables import transactions
from jobdsl.values import codec, to_python, to_text

CREATE = 'pt = database("dfs://d", VALUE, 0..1).createPartitionedTable(table(1:0, `part`n, [INT, INT]), `t, `part);'
WRITER = """
import sys
from jobdsl.lang import Interpreter
from jobdsl.values.context import Context
Interpreter(Context(home=sys.argv[1])).run(sys.argv[2])
"""


@contextlib.contextmanager
def start_writer(context, script):
    with subprocess.Popen([sys.executable, "-c", WRITER, str(context.home), script]) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def files_read(monkeypatch):
    names = []
    read_file = transactions.Snapshot._read_file

    def record_read(snapshot, file, *rest):
        names.append(file.name)
        return read_file(snapshot, file, *rest)

    monkeypatch.setattr(transactions.Snapshot, "_read_file", record_read)
    return names


def test_small_appends_keep_their_order_in_few_files(run):
    table = run(CREATE + "for (i in 0:60) pt.append!(table(1 0 1 as part, 3 * i + 0 1 2 as n)); pt")
    assert list(run("exec n from pt")) == [*range(1, 180, 3), *(n for n in range(180) if n % 3 != 1)]
    assert max(map(len, table.store.get_snapshot().partitions.values())) < transactions.MAX_SMALL_FILES


def test_other_tools_read_the_table_and_may_compact_it(run, context):
    run(CREATE + "for (i in 0:5) pt.append!(table([0] as part, [i] as n))")
    external_table = deltalake.DeltaTable((context.home / "data/d/t").as_uri())
    rows = pa.table(external_table.scan().read_all()).sort_by([("n", "descending")])
    deltalake.write_deltalake(external_table, rows, mode="overwrite")
    assert list(run("exec n from pt")) == [0, 1, 2, 3, 4]
    assert list(run("pt.append!(table([0] as part, [5] as n)); exec n from pt")) == [0, 1, 2, 3, 4, 5]


def test_a_reader_sees_only_complete_appends_while_two_processes_write_and_one_is_killed(run, context):
    run(CREATE)
    script = (
        'pt = loadTable("dfs://d", `t); for (i in 0:{count}) pt.append!(table(0..3 as part, take({base} + i, 4) as n))'
    )
    with (
        start_writer(context, script.format(count=15, base=0)) as surviving_writer,
        start_writer(context, script.format(count=10**6, base=100)) as killed_writer,
    ):
        while surviving_writer.poll() is None or not run("(exec max(n) from pt) > 100"):
            assert killed_writer.poll() is None
            assert set(to_python(run("select * from pt")).n.value_counts()) <= {4}
            time.sleep(0.1)
        killed_writer.send_signal(signal.SIGKILL)
        assert (surviving_writer.returncode, killed_writer.wait()) == (0, -signal.SIGKILL)
    run("pt.append!(table(0..3 as part, take(-1, 4) as n))")
    rows = to_python(run("select * from pt"))
    assert set(rows.n.value_counts()) == {4}
    assert [n for n in rows[rows.part == 2].n if n < 100] == [*range(15), -1]


def test_a_conflicting_writer_retries(run, monkeypatch):
    table = run(CREATE + "pt")
    monkeypatch.setattr(table_module.StorageDirectory, "lock", lambda self, name: contextlib.nullcontext())
    concurrent_appends = [run("table([0] as part, [1] as n)")]

    def edit(transaction):
        if concurrent_appends:
            table.append(concurrent_appends.pop())
        table.append_in_transaction(transaction, run("table([0] as part, [2] as n)"))

    with run.__self__.context.activate():
        table.run_transaction(edit)
    assert list(run("exec n from pt")) == [1, 2]


SCHEMES = [
    ("VALUE, 2024.01.01..2024.01.02", "at"),
    ("VALUE, 2024.01M..2024.02M", "at"),
    ("RANGE, 1000.01.01 2024.01.31 2024.02.02 9999.01.01", "at"),
    ("VALUE, [`a]", "sym"),
    ('RANGE, ["", "b", "c", "z"]', "sym"),
    ('LIST, [["a", ""], ["b", "c", "d"]]', "sym"),
    ("HASH, [SYMBOL, 3]", "sym"),
    ("HASH, [INT, 3]", "n"),
    ("RANGE, -5 0 2 9", "n"),
    ("VALUE, 0..1", "n"),
]
PROBES = {
    "at": ["2024.01.31", "2024.02.01", "2024.02.01T12:00:00", "2024.01.31T23:59:59.999"],
    "date(at)": ["2024.01.31", "2024.02.02"],
    "month(at)": ["2024.01M", "2024.02M"],
    "sym": ["`a", "`b", "`bb", '""'],
    "n": ["-1", "0", "2", "1.5", "2.0", "00i"],
}


@pytest.mark.parametrize(("scheme", "column"), SCHEMES)
def test_pruning_never_changes_a_result(run, scheme, column):
    run(f"""
        t = table(0..23 as id, take(-2..3, 24) as n, symbol(take(["a", "b", "c", "d", ""], 24)) as sym,
                  nanotimestamp(2024.01.30) + 0..23 * 14400000000000 as at)
        pt = database("dfs://d", {scheme}).createPartitionedTable(t, `t, `{column}).append!(t)""")
    assert run("size(pt)") == 24
    rng = random.Random(scheme)
    for term in (term for term in PROBES if column in term):
        for operator in ["=", "!=", "<", "<=", ">", ">=", "in", "between"]:
            a, b = rng.choice(PROBES[term]), rng.choice(PROBES[term])
            where = f"{term} {operator} " + {"in": f"[{a}, {b}]", "between": f"pair({a}, {a})"}.get(operator, a)
            assert sorted(run(f"exec id from pt where {where}")) == list(run(f"exec id from t where {where}")), where


@pytest.mark.parametrize(
    ("where", "files"),
    [
        ("date(at) = 2024.01.02", 2),
        ("at >= 2024.01.03T00:00:00", 2),
        ("sym = `a", 3),
        ("at < 2024.01.02, sym in [`b]", 1),
        ("month(at) = 2023.12M", 0),
    ],
)
def test_a_filter_on_a_partition_column_reads_only_those_files(run, files_read, where, files):
    run("""
        t = table(datetime(2024.01.01 + take(0..2, 6)) as at, take(`a`b, 6) as sym)
        db = database("dfs://d", COMPO, [database(, VALUE, [2024.01.01]), database(, LIST, [[`a], [`b]])])
        pt = db.createPartitionedTable(t, `t, `at`sym).append!(t)""")
    assert len(run(f"select * from pt where {where}")) == len(files_read) == files


def test_a_scan_yields_bounded_batches(run, context, monkeypatch):
    monkeypatch.setattr(transactions, "FILE_ROWS", 10)
    monkeypatch.setattr(table_module, "BATCH_ROWS", 20)
    table = run(CREATE + "pt.append!(table(take(0, 55) as part, 1..55 as n))")
    with context.activate():
        assert [len(batch) for batch in table.scan(["n"])] == [20, 20, 15]
    assert run("exec sum(n) from pt where n > 50") == run("sum(51..55)")


def test_writes_are_uninterruptible_and_recorded(run, context):
    run(CREATE)
    events = []

    @contextlib.contextmanager
    def uninterruptible():
        events.append("enter")
        yield
        events.append("leave")

    context.uninterruptible = uninterruptible
    context.record_table_access = lambda *access: events.append(access[:3])
    context.records_reads = True
    run("pt.append!(table([0] as part, [1] as n)); select * from pt")
    assert events[:4] == ["enter", ("dfs://d/t", 1, "append"), "leave", ("dfs://d/t", 1, "read")]


def test_rows_outside_the_scheme_are_an_error(run):
    run('t = table(1 5 9 as n); pt = database("dfs://d", RANGE, 0 5).createPartitionedTable(t, `t, `n)')
    with pytest.raises(Error, match=r"2 rows are outside the partition scheme. The first has n->5"):
        run("tableInsert(pt, t)")
    assert run("size(pt)") == 0


def test_handles_are_serialized_by_name(run, context):
    table = run(CREATE + "pt")
    with context.activate():
        encoded = codec.encode(table)
        run("pt.append!(table([0] as part, [1] as n))")
        assert len(codec.decode(encoded)) == 1


@pytest.mark.parametrize("type", ["SYMBOL", "STRING", "TIMESTAMP", "NANOTIMESTAMP", "MONTH", "SECOND", "BOOL", "INT[]"])
@pytest.mark.parametrize("table", ['database("dfs://d", VALUE, 1..2).createPartitionedTable(t, `t, `id)', "shared"])
def test_a_column_of_any_type_can_be_added_to_stored_rows(run, table, type):
    run("t = table(1 2 as id); share table(1:0, [`id], [INT]) as shared")
    run(f"pt = {table}; pt.append!(t); addColumn(pt, `late, {type})")
    run("insert into pt(id) values(1)")
    rows = run("select * from pt")
    assert (len(rows), rows.types[1].name) == (3, type)


def test_retention_deletes_recently_expired_partitions(run, context):
    context.log = (logged := []).append
    context.zone = "UTC"
    context.clock = lambda: datetime(2024, 3, 20, 12, tzinfo=UTC)
    run("""t = table(2024.03.01 2024.03.17 2024.03.18 2024.03.19 as day)
        db = database("dfs://d", VALUE, t.day); pt = db.createPartitionedTable(t, `t, `day).append!(t)
        db.createTable(t, `lookup).append!(t); setRetentionPolicy(db, 48)""")
    assert to_text(run("exec day from pt")) == "[2024.03.01,2024.03.18,2024.03.19]"
    context.clock = lambda: datetime(2024, 3, 21, tzinfo=UTC)
    run("pt.append!(table([2024.03.21] as day))")
    assert to_text(run("exec day from pt")) == "[2024.03.01,2024.03.19,2024.03.21]"
    assert logged[-1] == "dfs://d/t: the retention policy deleted 1 partitions, up to /20240318."
    assert (run("size(loadTable(db, `lookup))"), run("schema(db).retentionHours")) == (4, 48)


def test_a_corrupt_backup_is_detected_and_repaired(run, tmp_path):
    run(CREATE + 'pt.append!(table(take(0, 999) as part, 1..999 as n)); backupDB("saved", "dfs://d")')
    (file,) = tmp_path.glob("saved/d/t/*.parquet")
    data = bytearray(file.read_bytes())
    data[len(data) // 3] ^= 1
    file.write_bytes(data)
    assert to_text(run('checkBackup("saved", "dfs://d").chunkPath')) == '["dfs://d/0"]'
    assert len(run('backupDB("saved", "dfs://d"); checkBackup("saved", "dfs://d", `t, "%/0")')) == 0


def test_columns_are_renamed_and_dropped_in_one_commit(run, context):
    table = run("""t = table(1 0 1 as part, 1..3 as n, `a`b`c as tag, take(2024.01.02T03:04:05, 3) as at)
        pt = database("dfs://d", VALUE, 0..1).createPartitionedTable(t, `t, `part).append!(t).append!(t)
        setColumnComment(pt, {n: "count"}); setTableComment(pt, "all"); pt""")
    with context.activate():
        with pytest.raises(Error, match="'part' is a partition"):
            table.project_columns(["n"], ["n"])
        table.project_columns(["N", "part", "at"], ["tag", "part", "at"])
        assert (table.comments, table.comment) == ({"tag": "count"}, "all")
    run("insert into pt values(9, 1, 2024.01.02T03:04:05)")
    assert to_text(run("exec tag from pt where part = 1")) == "[1,3,1,3,9]"


def test_rows_may_lack_the_columns_that_were_added_later(run):
    run(CREATE + "addColumn(pt, `late, DOUBLE); pt.append!(table([0] as part, [1] as n))")
    assert run("exec isNull(late)[0] from pt") is True
    with pytest.raises(Error, match="has 3 columns, but the new rows have 1"):
        run("pt.append!(table([0] as part))")
