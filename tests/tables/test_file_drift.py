"""Files whose columns or values change from day to day load with the right values, or fail naming the column."""

import gzip
import lzma
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jobdsl.errors import Error
from jobdsl.values import to_python

TABLES = {
    "memory": "t = keyedTable(`id, first)",
    "shared": "share keyedTable(`id, first) as t",
    "stored": 'db = database("dfs://d", HASH, [INT, 2], engine="PKEY")\n'
    "t = db.createPartitionedTable(first, `t, `id, primaryKey=`id).append!(first)",
}
WRITES = [
    "t.append!(new)",
    "tableInsert(t, new)",
    "t.upsert!(new)",
    "unionAll([new], t)",
    "insert into t select * from new",
    "insert into t values (new)",
]
FIRST = "first = table([0] as id, [1.5] as bid, [2.5] as ask)\n"


@pytest.mark.parametrize("creation", TABLES.values(), ids=TABLES)
def test_writes_match_columns_by_one_rule(run, creation):
    run(FIRST + creation)
    for row_id, write in enumerate(WRITES, 1):
        run(f"new = table([2.5] as ASK, [{row_id}] as id, [1.5] as bid); {write}")
        run(f"new = table([{-row_id}] as id, [1.5] as buy, [2.5] as ask); {write}")
        with pytest.raises(Error, match="'ask' is at index 2 in the table but 1"):
            run(f"new = table([99] as id, [2.5] as ask, [1.5] as buy); {write}")
    assert to_python(run("select bid, ask from t")).values.tolist() == [[1.5, 2.5]] * (2 * len(WRITES) + 1)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("unionAll(first, new)", [1.5, 3.5]),
        ("select * from first union all select * from new", [1.5, 3.5]),
        ("select * from (select * from first union all select * from new)", [1.5, 3.5]),
        ("select bid, ask from first union all select ask, bid from new", [1.5, 4.5]),
        ("insert into first(id, bid, ask) select id, ask, bid from new; first", [1.5, 4.5]),
        ('saveText(first, "a.csv"); saveText(new, "a.csv", append=true); loadText("a.csv")', [1.5, 3.5]),
        ('saveText(first, "a.GZ"); saveText(new, "a.GZ", append=true); loadText("a.GZ")', [1.5, 3.5]),
        ('saveText(first, "a.xz"); saveText(new, "a.xz", append=true); loadText("a.xz")', [1.5, 3.5]),
        ('parquet::saveParquet(new, "a.pq"); parquet::loadParquet("a.pq", columns)', [3.5]),
    ],
)
def test_reordered_columns_match_by_name_unless_listed(run, source, expected):
    run(FIRST + "new = table([1] as id, [4.5] as ask, [3.5] as bid)")
    run("columns = table(`id`bid`ask as name, `INT`DOUBLE`DOUBLE as type)")
    assert to_python(run(source)).bid.tolist() == expected


def test_an_append_to_a_file_finds_the_header_below_a_title(run):
    Path("a.csv").write_text("Quotes\nask,id,bid\n")
    run(FIRST + 'saveText(first, "a.csv", append=true)')
    assert Path("a.csv").read_text() == "Quotes\nask,id,bid\n2.5,0,1.5\n"


def test_an_added_column_may_be_omitted_but_takes_no_other_values(run):
    run(FIRST + 't = database("dfs://d", VALUE, 0 1).createPartitionedTable(first, `t, `id)')
    run("addColumn(t, `low`high, [DOUBLE, DOUBLE]); t.append!(table([0] as id, [1] as bid, [2] as ask, [3] as high))")
    assert run("exec first(high) == 3 and isNull(first(low)) from t") is True


@pytest.mark.parametrize(("text", "row_count"), [("id,bid,ask\n1,,\n", 2), ("id,bid,ask\n", 1)])
def test_columns_without_values_can_be_appended(run, text, row_count):
    Path("a.csv").write_text(text)
    for source in ('unionAll(loadText("a.csv"), first)', 'first.append!(loadText("a.csv"))'):
        frame = to_python(run(FIRST + source))
        assert (len(frame), frame.bid.sum()) == (row_count, 1.5)


@pytest.mark.parametrize(
    "source",
    [
        'loadText("a.csv")',
        "select sum(px) from table(1 1 as day, `XYPA`XYpA as sym, 100 25 as px) pivot by day, sym",
    ],
)
def test_names_that_differ_only_in_case_are_all_renamed(run, source):
    Path("a.csv").write_text("day,XYPA,XYpA\n1,100,25\n")
    assert to_python(run(source)).to_dict("records") == [{"day": 1, "XYPA_1": 100, "XYpA_2": 25}]


@pytest.mark.parametrize("row_count", [1, 20_000])
@pytest.mark.parametrize("header", ["sym,px\n", '\ufeff"sym","px"\r\n'])
def test_a_repeated_header_is_skipped(run, header, row_count):
    part = header + "A,1.5\n" * row_count
    Path("a.csv").write_text(part * 2)
    assert to_python(run('loadText("a.csv")')).px.tolist() == [1.5] * 2 * row_count
    Path("a.csv").write_text(part + "px,sym\n1.5,A\n")
    with pytest.raises(Error, match=f"line {row_count + 2}: the header is repeated with its columns in another order"):
        run('loadText("a.csv")')


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", gzip.compress(b"px\n1\n"), "is compressed"),
        ("a.csv.xz", lzma.compress(b"px\n1\n")[:-20], "Cannot decompress"),
        ("a.csv", "px\n1\n".encode("utf-16-le"), "utf-16-le"),
        ("a.csv", "px\n1\n".encode("utf-16-be"), "utf-16-be"),
    ],
    ids=["gzip", "truncated", "little-endian", "big-endian"],
)
def test_an_unreadable_file_gets_the_true_cause(run, name, data, message):
    Path(name).write_bytes(data)
    with pytest.raises(Error, match=message):
        run(f'loadText("{name}")')


@pytest.mark.parametrize(
    ("text", "type", "format", "expected"),
    [
        ("10:00", "MINUTE", "HH:00", "10:00m"),
        ("10:30", "MINUTE", "HH:00", None),
        ("12:30", "MINUTE", "hh:mm", "12:30m"),
        ("12:30 AM", "MINUTE", "hh:mm aa", "00:30m"),
        ("39/01/02", "DATE", "yy/MM/dd", "2039.01.02"),
        ("40/01/02", "DATE", "yy/MM/dd", "1940.01.02"),
    ],
)
def test_schema_formats_check_literals_and_read_short_fields(show, text, type, format, expected):
    Path("a.csv").write_text(f"x\n{text}\n")
    source = f'loadText("a.csv", schema=table([`x] as name, [`{type}] as type, ["{format}"] as format)).x[0]'
    if expected is None:
        with pytest.raises(Error, match="in the column x is not a valid"):
            show(source)
    else:
        assert show(source) == expected


def test_a_null_list_in_parquet_has_no_items(run):
    pq.write_table(pa.table({"sizes": [[1], None, [None]]}), "a.parquet")
    assert [len(row) for row in run('parquet::loadParquet("a.parquet").sizes')] == [1, 0, 1]


# The values that change a column's inferred type.
DRIFTED_VALUES = {"ticker": "000001", "traded": "09:30:00.123", "size": "2.5", "bid": "9007199254740993"}
DRIFTS = ("none", "reorder", "rename", "rename and reorder", "drop", "empty", "no rows", "repeat header", "value")


def make_daily_file(rng, day, drift):
    """Return the text of a file with `drift`, its row as strings, and the name of the changed column."""
    row = {"date": f"2024.01.{day:02}", "ticker": str(600_000 + day), "traded": f"09:30:{day:02}", "size": str(day)}
    row |= {"bid": f"{day}.25", "ask": f"{day}.75"}
    changed_name = rng.choice(list(DRIFTED_VALUES))
    if drift in ("empty", "value"):
        row[changed_name] = DRIFTED_VALUES[changed_name] if drift == "value" else ""
    names = [name for name in row if (name, drift) != (changed_name, "drop")]
    if "reorder" in drift:
        rng.shuffle(names)
    header = ",".join(f"new_{name}" if name == changed_name and "rename" in drift else name for name in names)
    line = ",".join(map(row.get, names))
    lines = {"no rows": [header], "repeat header": [header, header, line]}.get(drift, [header, line])
    return "\n".join(lines) + "\n", row, changed_name


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 6))])
@pytest.mark.parametrize(
    "load",
    [
        'loadTextEx(db, `t, `date, "day.csv")',
        'loadTextEx(db, `t, `date, "day.csv", transform=asis)',
        'parquet::saveParquet(loadText("day.csv"), "day.pq"); parquet::loadParquetEx(db, `t, `date, "day.pq")',
        'loadTable(db, `t).append!(loadText("day.csv"))',
    ],
)
def test_a_month_of_drifting_files_gives_right_values_or_names_the_column(run, load, seed):
    rng = random.Random(seed)
    # `append!` converts values as a script's assignment does, so it is given only changes of layout.
    drifts = DRIFTS[:-1] if "append!" in load else DRIFTS
    text, row, _ = make_daily_file(rng, 1, "none")
    Path("day.csv").write_text(text)
    run('db = database("dfs://d", VALUE, [2024.01M]); loadTextEx(db, `t, `date, "day.csv")')
    expected_rows = [row]
    for day, drift in enumerate(rng.sample(drifts * 4, 30), 2):
        text, row, changed_name = make_daily_file(rng, day, drift)
        Path("day.csv").write_text(text)
        try:
            run(load)
        except Error as error:
            message = error.message
        else:
            expected_rows += [] if drift == "no rows" else [row]
            continue
        assert drift in ("rename and reorder", "drop", "value"), message
        assert changed_name in message
    assert to_python(run("string(select * from loadTable(db, `t))")).fillna("").to_dict("records") == expected_rows
