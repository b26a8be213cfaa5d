"""Data enters a script, a stored table or a Parquet file losslessly, or the error names its column and value."""

import csv
import datetime as dt
import io
import json
import pickle
import re
import subprocess
import sys
from decimal import Decimal
from fractions import Fraction
from uuid import UUID

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from values.generated import NEW_YORK, generate_single_columns

from jobdsl import Error
from jobdsl import values as v
from jobdsl.api.tables import create_table
from jobdsl.display.views import load_view, to_json_value
from jobdsl.lang import Interpreter
from jobdsl.serialization import pack, pack_script
from jobdsl.values.context import Context
from jobdsl.values.types import UNIT_NANOS

READER = """
import pickle, sys
from jobdsl.api.tables import TableHandle
from jobdsl.serialization import unpack
from jobdsl.values.context import Context
context = Context(sys.argv[1])
read = lambda source: unpack(source) if isinstance(source, bytes) else TableHandle(context, "dfs://d", source).read()
sys.stdout.buffer.write(pickle.dumps([read(source) for source in pickle.load(sys.stdin.buffer)]))
"""


@pytest.fixture
def context(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = Context(tmp_path / "home")
    context.warnings = []
    context.log = context.warnings.append
    with context.activate():
        yield context


def normalize_column(column):
    """Return each item in a canonical form, computed without jobdsl: a fraction, nanoseconds, a string or a list."""
    if isinstance(column, pl.Series):
        column = column.to_list() if column.dtype == pl.Int128 else column.to_arrow()
    if isinstance(column, pd.Series) and isinstance(column.dtype, pd.CategoricalDtype):
        labels = [*normalize_column(pd.Series(column.cat.categories)), None]
        return [labels[code] for code in column.cat.codes]
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return [normalize_arrow_scalar(item) for item in column]
    return list(map(normalize_value, column.array if isinstance(column, pd.Series) else column))


def normalize_arrow_scalar(item):
    type = item.type
    if item.is_valid and pa.types.is_temporal(type) and hasattr(type, "unit"):
        return ("timestamp" if pa.types.is_timestamp(type) else "span", item.value * UNIT_NANOS[type.unit])
    if item.is_valid and isinstance(item, pa.ListScalar):
        return normalize_value(normalize_column(item.values))
    return normalize_value(item.as_py())


def normalize_value(x):
    if isinstance(x, list | np.ndarray):
        items = list(map(normalize_value, x))
        return items or None  # A null list is an empty row of an array vector.
    if isinstance(x, dict):
        return {key: normalize_value(item) for key, item in x.items()}
    if isinstance(x, tuple):
        return x if x[0] in ("timestamp", "span") else normalize_value(list(x))
    if pd.isna(x) if not isinstance(x, Fraction) else False:
        return None
    if isinstance(x, pd.Period):
        return normalize_value(x.start_time) if x.freqstr in ("M", "D") else x
    if isinstance(x, pd.Timestamp | pd.Timedelta):
        x = x.asm8
    if isinstance(x, np.datetime64 | np.timedelta64):
        nanos = int(x.view(np.int64)) * UNIT_NANOS[np.datetime_data(x.dtype)[0]]
        return ("timestamp" if x.dtype.kind == "M" else "span", nanos)
    if isinstance(x, dt.datetime) and x.tzinfo:
        x = x.astimezone(dt.UTC).replace(tzinfo=None)
    if isinstance(x, dt.date):
        return normalize_value(np.datetime64(x, "us"))
    if isinstance(x, dt.time):
        return normalize_value(np.timedelta64(dt.datetime.combine(dt.date.min, x) - dt.datetime.min))
    if isinstance(x, Decimal) and x != x.to_integral_value() and Decimal(repr(float(x))) == x:
        x = float(x)
    if isinstance(x, np.number | np.bool_):
        x = x.item()
    if isinstance(x, int | Decimal) or (isinstance(x, float) and np.isfinite(x)):
        return Fraction(x)
    if isinstance(x, bytes):
        return x.decode(errors="surrogateescape")
    return str(x) if isinstance(x, UUID) else x


def pass_to_script(context, number, table):
    return pack_script(v.from_python(table))


def write_stored_table(context, number, table):
    create_table(context, "dfs://d", f"t{number}", table).append(table)
    return f"t{number}"


def round_trip_parquet(context, number, table):
    with open("t.parquet", "wb") as file:  # noqa: PTH123
        load_view(pack(table)).write_parquet(file)
    return pack_script(Interpreter(context).run('parquet::loadParquet("t.parquet")'))


@pytest.mark.parametrize(
    ("transfer", "sizes"),
    [
        (pass_to_script, [0, 1, 4, 4, 4, 30]),
        (round_trip_parquet, [0, 4, 4]),
        pytest.param(write_stored_table, [0, 4, 4], marks=pytest.mark.slow),
    ],
)
def test_generated_columns_are_equal_in_a_new_process_or_rejected(context, transfer, sizes):
    cases = [case for seed, size in enumerate(sizes) for case in generate_single_columns(seed, size)]
    transferred = []
    for number, (name, table) in enumerate(cases):
        try:
            transferred.append((name, table, transfer(context, number, table)))
        except Error as error:
            if "column 'x'" not in str(error):
                pytest.fail(f"{name}: {error}")
    assert len(transferred) > len(cases) / 2
    sources = pickle.dumps([source for *_, source in transferred])
    frames = pickle.loads(subprocess.check_output([sys.executable, "-c", READER, context.home], input=sources))
    for (name, table, _), actual in zip(transferred, frames, strict=True):
        expected = normalize_column(table["x"])
        if name == "pandas bands":
            expected = [band and str(band) for band in expected]
        assert normalize_column(actual["x"]) == expected, name


@pytest.mark.parametrize(
    ("column", "type"),
    [
        (np.array([-128, 1], np.int8), v.SHORT),
        (np.array([-(2**31)], np.int32), v.LONG),
        (np.array(["2024-01-02", "9999-12-31"], "M8[us]"), v.TIMESTAMP),
        (np.array(["2040-01-02"], "M8[s]"), v.TIMESTAMP),
        ([dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 9, 30)], v.TIMESTAMP),
        ([Decimal("7100000000000000001"), Decimal(2)], v.LONG),
        ([Decimal("0.10"), None], v.DOUBLE),
        ([1, 0.5], v.DOUBLE),
        (pd.array([2**53 + 1, 0.5], object), v.ANY),
        (pd.period_range("2024-01", periods=2, freq="M"), v.MONTH),
        ([[1, 2], None], v.LONG.array),
    ],
)
def test_a_column_takes_a_type_that_holds_it(column, type):
    frame = pd.DataFrame({"x": column})
    table = v.from_python(frame)
    assert table.types == [type]
    assert normalize_column(v.to_python(table).x) == normalize_column(frame.x)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (pd.DataFrame({"r": [1, np.inf]}), r"The column 'r' has inf \(row 1\), which DOUBLE cannot hold"),
        (pd.DataFrame({"r": [[1.0], [2.0, np.inf]]}), r"column 'r' has inf \(row 1\)"),
        (pa.table({"n": [0, -(2**63)]}), r"column 'n' has -9223372036854775808 \(row 1\)"),
        (pl.DataFrame({"at": [dt.datetime.max]}), "column 'at' has 9999-12-31T23:59:59.999999"),
        (pd.DataFrame({"d": [Decimal("0.12345678901234567891")]}), "column 'd' has 0.12345678901234567891"),
        (pd.DataFrame({"wait": pd.to_timedelta(["25h"])}), "column 'wait' .* under 24 hours"),
        (float("inf"), "Cannot convert inf, which DOUBLE cannot hold"),
        (dt.datetime.max, "9999-12-31 23:59:59.999999, which NANOTIMESTAMP cannot hold"),
        ({1: "a", "b": 2}, "keys of a dictionary must be scalars of one type"),
    ],
)
def test_a_conversion_error_names_the_column_and_the_value(value, message):
    with pytest.raises(Error, match=message):
        v.from_python(value)


def test_zones_become_utc_with_one_warning(context):
    ambiguous_times = [dt.datetime(2024, 11, 3, 1, 30, fold=fold, tzinfo=NEW_YORK) for fold in (0, 1)]
    assert v.to_text(v.from_python(ambiguous_times)) == "[2024.11.03T05:30:00.000,2024.11.03T06:30:00.000]"
    instants = pd.to_datetime(ambiguous_times, utc=True)
    table = v.from_python(pd.DataFrame({"utc": instants, "ny": instants.tz_convert("America/New_York")}))
    assert v.are_equal(*table.columns)
    assert context.warnings == [
        "A time was converted from America/New_York to UTC, because scripts have no zones.",
        "The column 'ny' was converted from America/New_York to UTC, because scripts have no zones.",
    ]


def test_labels_and_large_integers_are_preserved(context):
    assert v.from_python(pd.DataFrame({"k": [1], "px": [2]}).groupby("k").agg(["max"])).names == ["k", "px_max"]
    assert (v.from_python(pd.DataFrame({"x": [1]}, [2024])).names, len(context.warnings)) == (["x"], 1)
    assert v.from_python(pd.DataFrame({"x": [1.0]}).describe()).names == ["index", "x"]
    assert v.from_python(pd.DataFrame({"x": [1, 2]}).query("x > 1")).names == ["x"]
    assert v.to_python(v.from_python([2**53 + 1, None])).tolist() == [2**53 + 1, None]


class TestParquet:
    @pytest.fixture
    def load(self, context):
        def load(array, type=None, **options):
            pq.write_table(pa.table({"x": array}), "t.parquet", **options)
            schema = f', table([`x] as name, ["{type}"] as type)' if type else ""
            return Interpreter(context).run(f'parquet::loadParquet("t.parquet"{schema})').get_column("x")

        return load

    IDS = pa.array([Decimal(7100000000000000001), Decimal(7100000000000000002)], pa.decimal128(38, 0))
    FAR = pa.array([dt.datetime(2025, 6, 30), dt.datetime(9999, 12, 31)])

    @pytest.mark.parametrize(
        ("array", "type", "text"),
        [
            (IDS, None, "[7100000000000000001,7100000000000000002]"),
            (FAR, None, "[2025.06.30T00:00:00.000,9999.12.31T00:00:00.000]"),
            (FAR, "DATE", "[2025.06.30,9999.12.31]"),
            (pa.array([dt.datetime.max]), "STRING", '["9999-12-31 23:59:59.999999"]'),
            (pa.array([np.inf, 0.1 + 0.2]), "STRING", '["inf","0.30000000000000004"]'),
            (pa.array(["2024-01-02", None]), "DATE", "[2024.01.02,]"),
            (pa.array(["9007199254740993"]), "LONG", "[9007199254740993]"),
            (pa.array([10.23]), "FLOAT", "[10.23]"),
            (pa.array([86_400_000]), "TIMESTAMP", "[1970.01.02T00:00:00.000]"),
        ],
    )
    def test_a_type_that_holds_the_values(self, load, array, type, text):
        assert v.to_text(load(array, type)) == text

    @pytest.mark.parametrize(
        ("array", "type"),
        [(IDS, "DOUBLE"), (IDS, "INT"), (FAR, "NANOTIMESTAMP"), (FAR, "DATETIME"), ([1.5], "INT"), (["1x"], "INT")],
    )
    def test_a_lossy_declared_type_is_rejected(self, load, array, type):
        with pytest.raises(Error, match=f"The column 'x' has .*, which {type} cannot hold"):
            load(array, type)

    def test_int96_timestamps_are_loaded(self, load):
        assert "9999.12.31" in v.to_text(load(self.FAR, use_deprecated_int96_timestamps=True, store_schema=False))
        nanos = pa.array([1], pa.timestamp("ns"))
        assert load(nanos, use_deprecated_int96_timestamps=True, store_schema=False).data.tolist() == [1]

    def test_every_row_group_gets_the_type_that_the_entire_file_needs(self, context):
        pq.write_table(pa.table({"k": [1, 2], "to": self.FAR}), "t.parquet", row_group_size=1)
        run, expected = Interpreter(context).run, "[2025.06.30T00:00:00.000,9999.12.31T00:00:00.000]"
        assert v.to_text(run('mr(parquet::parquetDS("t.parquet"), t -> t.to, join)')) == expected
        run('db = database("dfs://p", HASH, [INT, 1]); t = parquet::loadParquetEx(db, `t, `k, "t.parquet")')
        pq.write_table(pa.table({"to": self.FAR, "k": [3, 4]}), "t.parquet")
        run('parquet::loadParquetEx(db, `t, `k, "t.parquet")')
        assert v.to_text(run("exec to from t where k in 1 4")) == expected
        run("db.createPartitionedTable(table(1:0, `k`to, [INT, NANOTIMESTAMP]), `fine, `k)")
        with pytest.raises(Error, match=r"The column 'to' has 9999.*, which NANOTIMESTAMP cannot hold"):
            run('parquet::loadParquetEx(db, `fine, `k, "t.parquet")')

    def test_periods_are_no_numbers_to_a_process_without_pandas(self, context):
        months = pd.DataFrame({"month": pd.period_range("2024-01", periods=1, freq="M")})
        months.to_parquet("t.parquet")
        read_command = [sys.executable, "-m", "jobdsl", "run", "-c", 'print(parquet::loadParquet("t.parquet").month)']
        assert subprocess.check_output(read_command, text=True) == "[2024.01M]\n"
        display_code = (
            "import sys; from jobdsl.display.views import load_view; "
            "print(load_view(sys.stdin.buffer.read()).format_rows())"
        )
        packed = pack(pa.Table.from_pandas(months))
        assert subprocess.check_output([sys.executable, "-c", display_code], input=packed) == b"[['2024-01']]\n"

    def test_an_index_that_pandas_keeps_as_a_range_is_a_column(self, context):
        pd.DataFrame({"x": [1, 2, 3]}, pd.RangeIndex(2020, 2023, name="year")).to_parquet("t.parquet", row_group_size=2)
        run = Interpreter(context).run
        assert v.to_text(run('parquet::loadParquet("t.parquet").year')) == "[2020,2021,2022]"
        assert v.to_text(run('parquet::loadParquet("t.parquet", , [`year], 1).year')) == "[2022]"

    def test_mixed_scalars_are_saved_only_in_a_type_that_holds_them(self, context):
        with pytest.raises(Error, match="cannot hold the column 'x'"):
            Interpreter(context).run('parquet::saveParquet(table((9007199254740993, 0.5) as x), "t.parquet")')

    def test_the_extracted_schema_loads_the_file(self, context):
        pq.write_table(pa.table({"id": self.IDS, "to": self.FAR, "r": [1, np.inf]}), "t.parquet")
        table = Interpreter(context).run('f = "t.parquet"; parquet::loadParquet(f, parquet::extractParquetSchema(f))')
        assert table.types == [v.LONG, v.TIMESTAMP, v.STRING]


def parse_like(text, expected):
    """Parse `text` as a value of the same kind as `expected`."""
    if isinstance(expected, Fraction):
        return Fraction({"True": "1", "False": "0"}.get(text, text))
    if isinstance(expected, float):
        return float(text)
    if isinstance(expected, tuple):
        clock, offset = re.fullmatch(r"(.*?)([-+]\d\d:[\d:]+|Z)?", text).groups()
        offset_seconds = dt.time.fromisoformat(f"00:00{offset or 'Z'}").utcoffset() // dt.timedelta(seconds=1)
        return "timestamp", normalize_value(np.datetime64(clock if len(clock) > 7 else f"{clock}-01"))[
            1
        ] - offset_seconds * 10**9
    return text


@pytest.mark.parametrize("form", ["CSV", "JSON"])
def test_generated_numbers_timestamps_and_strings_are_written_with_every_digit(form):
    checked = 0
    for name, table in [*generate_single_columns(0, 6), *generate_single_columns(1, 6)]:
        table_view = load_view(pack(table))
        if form == "CSV":
            table_view.write_csv(file := io.BytesIO())
            cells = [row[0] for row in csv.reader(io.StringIO(file.getvalue().decode(), newline=""))][1:]
        else:
            cells = [
                "" if row["x"] is None else str(row["x"]) for row in json.loads(json.dumps(to_json_value(table_view)))
            ]
        for text, expected in zip(cells, normalize_column(table["x"]), strict=True):
            is_timestamp = isinstance(expected, tuple) and expected[0] == "timestamp"
            if (is_timestamp or isinstance(expected, Fraction | float | str)) and not re.search("inary|mixed", name):
                is_narrow = form == "CSV" and re.search(r"(?i)float(16|32)?$", name)  # written as its shortest text
                narrow_type = np.float16 if re.search("16|half", name) else np.float32
                float_type = narrow_type if is_narrow else float
                is_float = isinstance(expected, Fraction) and re.search(r"\d[.e]", text)
                assert parse_like(text, expected) == expected or (is_float and float(float_type(text)) == expected), (
                    name
                )
                checked += 1
    assert checked > 800
