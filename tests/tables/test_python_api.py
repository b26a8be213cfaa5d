"""Stored tables from Python, with no script."""

import datetime as dt
from decimal import Decimal

import deltalake
import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jobdsl import Error
from jobdsl.api.tables import TableHandle, create_table
from jobdsl.storage.tables import transactions


@pytest.fixture
def bars(run, context):
    run("""database("dfs://m", VALUE, [2024.01.01]).createPartitionedTable(
               table(1:0, `date`sym`qty, [DATE, SYMBOL, INT]), `bars, `date)""")
    return TableHandle(context, "dfs://m", "bars")


def make_day_frame(date, *quantities):
    return pd.DataFrame({"qty": quantities, "Sym": "a", "date": pd.Timestamp(date)})


def test_columns_match_by_name(bars):
    assert bars.append(make_day_frame("2024-01-02", 1, None)) == 2
    assert list(bars.read().columns) == ["date", "sym", "qty"]
    assert bars.read("qty > 0", ["qty", "SYM"]).to_dict("list") == {"qty": [1], "sym": ["a"]}
    assert list(bars.read(columns="qty").columns) == ["qty"]


def test_replace_can_run_twice(bars):
    bars.append(make_day_frame("2024-01-03", 9))
    for _ in range(2):
        bars.replace(make_day_frame("2024-01-02", 1, 2), "date = day", variables={"day": dt.date(2024, 1, 2)})
    assert bars.read().qty.tolist() == [1, 2, 9]
    with pytest.raises(Error, match="do not match"):
        bars.replace(make_day_frame("2024-01-04", 1), "date = 2024.01.03")
    assert bars.read().qty.tolist() == [1, 2, 9]


@pytest.mark.parametrize(
    ("where", "variables", "message"),
    [
        ("date >= 2024-01-03", {}, "2024.01.03"),
        ("date >= date", {"date": dt.date(2024, 1, 3)}, "'date' is the table's column"),
        ("date >= day", {"day": None}, "'day' is null"),
        ("date >= day", {"day": pd.NaT}, "'day' is null"),
        ("date >= 'soon'", {}, "not a date"),
        ("date <= 20240103", {}, r"compared with a number.*\n    date <= 20240103\n"),
        ("qty > 0 and date > 2024-01", {}, "compared with a number"),
        ("date between 0 and last", {"last": 20240103}, "compared with a number"),
        ("qty > 0; 1", {}, "a condition and nothing else"),
        ("qty > 0 limit 1", {}, "a condition and nothing else"),
        (" ", {}, "where is empty"),
    ],
)
def test_a_condition_that_would_match_every_row_unintentionally_is_rejected(bars, where, variables, message):
    bars.append(make_day_frame("2024-01-02", 1))
    with pytest.raises(Error, match=message):
        bars.replace(make_day_frame("2024-01-03", 2), where, variables=variables)
    assert bars.read().qty.tolist() == [1]


@pytest.mark.parametrize(
    ("where", "variables"),
    [
        ("date = '2024-01-03'", {}),
        ("date between '2024-01-03' : '2024-01-03'", {}),
        ("date in days", {"days": ["2024-01-03"]}),
        ("date = day and day - date < 1 // a note", {"day": dt.date(2024, 1, 3)}),
        ("date > t, date < u", {"t": pd.Timestamp("2024-01-02"), "u": np.datetime64("2024-01-04")}),
    ],
)
def test_dates_in_any_form_skip_partitions(bars, monkeypatch, where, variables):
    bars.append(pd.concat([make_day_frame(f"2024-01-0{n}", n) for n in (2, 3, 4)]))
    files = []
    read_file = transactions.Snapshot._read_file

    def record_read(snapshot, file, *rest):
        files.append(file)
        return read_file(snapshot, file, *rest)

    monkeypatch.setattr(transactions.Snapshot, "_read_file", record_read)
    assert (bars.read(where, variables=variables).qty.tolist(), len(set(files))) == ([3], 1)


@pytest.mark.parametrize(
    ("type", "value", "displayed"),
    [
        ("INT", 1.5, "1.5"),
        ("INT", 2**40, "1099511627776"),
        ("INT", -(2**31), "-2147483648"),
        ("INT", "1", "'1'"),
        ("DOUBLE", 2**53 + 1, "9007199254740993"),
        ("DOUBLE", np.inf, "inf"),
        ("DOUBLE", Decimal("0.10000000000000000001"), "0.10000000000000000001"),
        ("DOUBLE", Decimal(2**53 + 1), "9007199254740993"),
        ("FLOAT", 1 / 3, "0.3333333333333333"),
        ("FLOAT", 1e300, r"1e\+300"),
        ("BOOL", 2, "2"),
        ("STRING", pd.Series(["\udc80"], dtype=object), r"'\\udc80'"),
        ("DATE", pd.Timestamp("2024-01-02 10:00"), "2024.01.02T10:00:00"),
        ("DATETIME", dt.date(2040, 1, 1), "2040.01.01"),
        ("INT[]", [1.5], "1.5"),
    ],
)
def test_an_unrepresentable_value_is_rejected(context, type, value, displayed):
    table = create_table(context, "dfs://d", "t", {"x": type})
    with pytest.raises(Error, match=f"The column 'x' has {displayed}"):
        table.append(pd.DataFrame({"x": value if isinstance(value, pd.Series) else [value]}))
    assert table.read().empty


def test_representable_values_are_stored(context):
    table = create_table(context, "dfs://d", "t", {"id": "LONG", "px": "FLOAT", "to": "DATE"})
    table.append(pd.DataFrame({"id": [Decimal(2**53 + 1), 2.0], "px": [10.23, Decimal("0.1")], "to": dt.date.max}))
    rows = table.read()
    assert (rows.id.tolist(), list(map(str, rows.px.to_numpy())), rows.to[0].year) == (
        [2**53 + 1, 2],
        ["10.23", "0.1"],
        9999,
    )


def test_a_wrong_column_is_named(bars):
    with pytest.raises(Error, match=r"no column 'qtty'. Did you mean 'qty'"):
        bars.append(make_day_frame("2024-01-02", 1).assign(qtty=1))
    with pytest.raises(Error, match=r"no column 'index'. It is the frame's index"):
        bars.append(make_day_frame("2024-01-02", 1).set_axis(["label"]))


def test_rows_outside_the_scheme_are_an_error(run, context):
    run('database("dfs://r", RANGE, 0 5)')
    table = create_table(context, "dfs://r", "t", {"n": "INT"}, "n")
    for write in (table.append, lambda frame: table.replace(frame, "n > 0"), lambda frame: table.upsert(frame, "n")):
        with pytest.raises(Error, match=r"Nothing was written .* n->7"):
            write(pd.DataFrame({"n": [1, 7]}))
    assert table.read().empty


@pytest.mark.parametrize("make", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_keyed_table_keeps_the_latest_row(context, make):
    def make_rows(*prices):
        return make(
            {"at": [dt.datetime(2024, 1, 2, 9), dt.datetime(2024, 2, 1)], "a.b c": ["x", "y"], "px": list(prices)}
        )

    for _ in range(2):
        table = create_table(context, "dfs://new", "t", make_rows(1.0, 2.0), "month(at)", key="a.b c")
        table.append(make_rows(1.0, 2.0))
    assert table.upsert(make_rows(None, 5.0), ignore_null=True) == 2
    assert table.read().px.tolist() == [1.0, 5.0]
    assert table.read("px > 2", "a.b c").to_dict("list") == {"a.b c": ["y"]}
    with pytest.raises(Error, match="already exists with the key"):
        create_table(context, "dfs://new", "t", make_rows(1.0, 2.0), "month(at)")


def test_tables_of_one_database_may_have_different_partitioning(context, run):
    frame = make_day_frame("2024-01-02", 1)
    for name, columns in {"plain": (), "daily": "date", "both": ["date", "sym"]}.items():
        create_table(context, "dfs://m", name, frame.head(0), columns).append(frame)
    assert run('existsPartition("dfs://m/20240102/a", `both)')
    assert run('schema(loadTable("dfs://m", `daily)).partitionTypeName') == "VALUE"
    run('backupDB("saved", "dfs://m"); dropPartition("dfs://m", 2024.01.02, `daily)')
    assert TableHandle(context, "dfs://m", "daily").read().empty
    run('restoreDB("saved", "dfs://m")')
    assert len(TableHandle(context, "dfs://m", "daily").read()) == 1


def test_a_null_key_matches_nothing(context):
    table = create_table(context, "dfs://d", "t", {"k": "STRING", "n": "INT"})
    with pytest.raises(Error, match="the parameter key is required"):
        table.upsert(pd.DataFrame({"k": ["a"], "n": [0]}))
    for n in (1, 2):
        table.upsert(pd.DataFrame({"k": ["a", None], "n": n}), key="k")
    assert table.read().n.tolist() == [2, 1, 2]


def test_an_earlier_version(bars, run, tmp_path):
    bars.append(make_day_frame("2024-01-02", 1))
    first = bars.version
    bars.replace(make_day_frame("2024-01-02", 2), "date = 2024.01.02")
    run('addColumn(loadTable("dfs://m", `bars), `late, INT)')
    assert bars.read("date = 2024.01.02", version=first).iloc[0].tolist()[1:] == ["a", 1]
    assert (len(bars.read(version=0)), bars.read().qty.tolist()) == (0, [2])
    with pytest.raises(Error, match=r"no version 9. Its versions go from 0 to 3"):
        bars.read(version=9)
    deltalake.DeltaTable(bars.location).vacuum(0, dry_run=False, enforce_retention_duration=False)
    with pytest.raises(Error, match="Version 1 of dfs://m/bars has been vacuumed"):
        bars.read(version=first)


def test_other_tools_see_only_the_current_rows(context):
    table = create_table(context, "dfs://m", "t", make_day_frame("2024-01-02", 1), "date")
    for quantity in (1, 2):
        table.replace(make_day_frame("2024-01-02", quantity), "date = 2024.01.02")
    delta = deltalake.DeltaTable(table.location)
    assert delta.to_pyarrow_dataset().to_table().to_pandas().qty.tolist() == [2]
    assert pl.read_delta(delta)["qty"].to_list() == [2]
    assert duckdb.from_arrow(delta.to_pyarrow_dataset()).filter("qty > 1").sum("qty").fetchall() == [(2,)]
