"""Python values round-trip through serialization, and can be displayed without running their code."""

import collections
import dataclasses
import datetime as dt
import enum
import io
import pickle
import subprocess
import sys
import tracemalloc
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from uuid import UUID

import msgspec
import numpy as np
import pandas as pd
import polars as pl
import polars.testing
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from values.generated import NEW_YORK, generate_wide_tables

from jobdsl import Error
from jobdsl.display.views import find_tables, load_view, to_json_value
from jobdsl.lang import Interpreter
from jobdsl.serialization import format_packed, is_pickled, pack, pack_result, pack_script, unpack
from jobdsl.values.context import Context

NATIVE_VALUES = [
    (1, ("a", [None, b"\0"]), ()),
    {1: "a", "1": "b", (2, 3): {dt.date(2024, 1, 2): frozenset({1})}, None: set()},
    collections.OrderedDict(b=1, a=2),
    collections.Counter("aab"),
    [2**70, -(2**63) - 1, "\udc80", 1 + 2j, range(1, 9, 2), bytearray(b"x"), Fraction(1, 3)],
    [Decimal("1.10"), UUID(int=5), Path("/a/b"), dt.timedelta(-1, 5, 6), dt.time(9, 30, tzinfo=dt.UTC)],
    [dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 9, 30), dt.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=NEW_YORK)],
    dt.datetime.max.replace(tzinfo=dt.timezone(dt.timedelta(hours=5.5), "IST")),
    [np.float32(0.1), np.int8(-128), np.bool_(True), np.datetime64("2024-01"), np.str_("a")],
    np.asfortranarray([[1, 2], [3, 4]]),
    np.array([(1, "a")], [("n", ">i4"), ("s", "U2")]),
    np.array([[1, "a"], [None, (2,)]], object),
    [np.zeros((0, 3)), np.array(5)],
    [pd.Timestamp("2024-11-03 06:30:00.000000001Z").tz_convert("America/New_York"), pd.Timedelta(1), pd.NaT, pd.NA],
    [pd.Period("2024Q1", "Q-MAR"), pd.Interval(0, 1, "both"), pd.Timestamp("9999-12-31"), pd.offsets.BMonthEnd(2)],
    [pd.date_range("2024-01-31", periods=2, freq="ME"), pd.Categorical(["a"]), pd.array([1, None])],
    [
        pd.DataFrame(),
        pd.DataFrame(index=[1, 2]),
        pd.DataFrame([[1, 2.5]], columns=["a", "a"]),
        pd.Series([], dtype=object),
    ],
    pl.Series("n", [1, None]),
]
Point = collections.namedtuple("Point", "x y")
Side = enum.Enum("Side", {"BUY": "B"})


@dataclasses.dataclass
class Report:
    total: Decimal
    rows: pd.DataFrame


class Trap:
    def __reduce__(self):
        return pytest.fail, ("It was unpickled.",)

    def __str__(self):
        return "a trap"


def assert_same(restored, value):
    assert type(restored) is type(value)
    if isinstance(value, pa.Table):
        assert restored.schema.equals(value.schema, check_metadata=True)
        for actual_column, expected_column in zip(restored.columns, value.columns, strict=True):
            assert actual_column.equals(expected_column) or (
                "nan" in str(actual_column) and str(actual_column) == str(expected_column)
            )
    elif isinstance(value, pl.DataFrame):
        polars.testing.assert_frame_equal(restored, value, check_exact=True)
    else:
        check = pd.testing.assert_frame_equal if value.ndim == 2 else pd.testing.assert_series_equal
        check(restored, value, check_exact=True, check_index_type=True)
        # pandas compares None equal to NaN, and 1 equal to True.
        for (_, actual_column), (_, expected_column) in zip(
            pd.DataFrame(restored).items(), pd.DataFrame(value).items(), strict=True
        ):
            assert expected_column.dtype != object or list(map(repr, actual_column)) == list(map(repr, expected_column))


def to_json(packed):
    return msgspec.json.decode(msgspec.json.encode(to_json_value(load_view(packed))))


def to_csv_lines(value, **options):
    load_view(pack_result(value)).write_csv(file := io.BytesIO(), **options)
    return file.getvalue().decode().splitlines()


@pytest.mark.parametrize("value", NATIVE_VALUES, ids=range(len(NATIVE_VALUES)))
def test_ordinary_values_need_no_pickle(value):
    packed = pack(value)
    assert (repr(unpack(packed)), is_pickled(packed)) == (repr(value), False)
    to_json(packed)


def test_generated_tables_are_equal_in_a_new_process():
    tables = [table for seed, size in enumerate([0, 1, 6, 6]) for table in generate_wide_tables(seed, size)]
    script = (
        "import pickle, sys; from jobdsl.serialization import unpack;"
        "sys.stdout.buffer.write(pickle.dumps([unpack(data) for data in pickle.load(sys.stdin.buffer)]))"
    )
    packed = list(map(pack_result, tables))
    for restored, table in zip(
        pickle.loads(subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(packed))),
        tables,
        strict=True,
    ):
        assert_same(restored, table)
    for packed_table, table in zip(packed, tables, strict=True):
        assert len(to_json(packed_table)) == len(load_view(packed_table).format_rows()) == len(table)


def test_a_frame_comes_back_writable_and_with_its_attrs():
    frame = pd.DataFrame({"a": [1.0], "b": [2.0], "n": pd.array([1])}).set_flags(allows_duplicate_labels=False)
    frame.attrs["source"] = ("vendor", 2)
    restored = unpack(pack(frame))
    assert (restored.attrs, restored.flags) == (frame.attrs, frame.flags)
    restored.loc[0, ["a", "n"]] = 5
    assert restored.iloc[0].tolist() == [5, 2, 5]


def test_other_objects_are_pickled_once_and_keep_their_class():
    shared, loop = collections.deque([1]), []
    loop.append(loop)
    first, second, point = unpack(pack((shared, shared, Point(1, 2))))
    assert (first is second, first, point.y) == (True, shared, 2)
    assert (restored := unpack(pack_result(loop)))[0] is restored


def test_a_pickled_result_is_shown_as_its_run_saw_it():
    rows = pd.DataFrame({"n": [2**53 + 1], "side": [Side.BUY]})
    packed = pack_result({"trap": Trap(), "at": Point(1, 2), "report": Report(Decimal("0.10"), rows), "bare": object()})
    assert to_json(packed) == {
        "trap": "a trap",
        "at": {"x": 1, "y": 2},
        "report": {"total": "0.10", "rows": [{"n": 2**53 + 1, "side": "B"}]},
        "bare": "<a Python object>",
    }
    assert [path for path, _ in find_tables(load_view(packed))] == [("report", "rows")]
    assert "'trap': a trap" in format_packed(packed)
    assert format_packed(pack_result([Trap(), frame := pl.DataFrame({"n": [1]})])) == f"[a trap, {frame!r}]"
    assert to_json(b"P" + pickle.dumps(Trap())) == "<a Python object>"


def test_a_styler_is_shown_without_what_it_hides():
    styled = pd.DataFrame({"px": [1.256], "secret": [7]}).style.format("{:.1f}").hide(["secret"], axis=1)
    table = load_view(pack_result(styled))
    assert (table.names, table.get_rows(), ">1.3<" in table.html) == (["px"], [[1.256]], True)


def test_json_loses_nothing():
    assert to_json(pack({1: np.inf, "1": np.float64(123456789.55)})) == [[1, "Infinity"], ["1", 123456789.55]]
    assert to_json(pack({dt.date(2024, 1, 2): 2**70, (1, "a"): None})) == {"2024-01-02": 2**70, "(1, 'a')": None}
    assert to_json(pack(pd.Series([1.5], [2023]))) == [{"index": 2023, "value": 1.5}]
    assert to_json(pack(pd.Series([1.5, None]))) == [1.5, None]
    assert to_json(pack(pd.DataFrame([[1, 2]], columns=["a", "a"]))) == [{"a": 1, "a.1": 2}]
    assert to_json(pack(pl.DataFrame({"t": pl.Series([1]).cast(pl.Time)}))) == [{"t": "00:00:00.000000001"}]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("[9007199254740993, NULL]", [2**53 + 1, None]),
        ("1..4$2:2", [[1, 3], [2, 4]]),
        ("dict(`b`a, (2024.01M, sum), true)", {"b": "2024-01", "a": "sum"}),
        (
            "table([2024.01.02] as d, [2024.01M] as m, [09:30:00] as t)",
            [{"d": "2024-01-02", "m": "2024-01", "t": "09:30:00"}],
        ),
        ("(1, table([`a] as s, arrayVector([2], 1.5 2) as v))", [1, [{"s": "a", "v": [1.5, 2.0]}]]),
    ],
)
def test_script_values_as_json(source, expected, tmp_path):
    assert to_json(pack_script(Interpreter(Context(tmp_path)).run(source))) == expected


def test_csv_has_labels_levels_and_every_digit():
    months = pd.period_range("2024-01", periods=2, freq="M", name="month")
    frame = pd.DataFrame({("px", "mean"): [0.1 + 0.2, None], ("band", ""): pd.cut([3, 40], [0, 10, 100])}, months)
    assert to_csv_lines(frame) == [
        "month,px.mean,band",
        '2024-01,0.30000000000000004,"(0, 10]"',
        '2024-02,,"(10, 100]"',
    ]
    times = pd.DataFrame({"day": pd.to_datetime(["2024-01-02"] * 2), "at": pd.to_datetime([0, 5], unit="ms")})
    assert to_csv_lines(times)[1] == "2024-01-02,1970-01-01 00:00:00.000"


def test_a_spreadsheet_gets_no_formulas():
    frame = pd.DataFrame({"=a": pd.Categorical(["@x"]), "mixed": [Decimal(-1)], "n": [-1.5], "s": ["-é"]})
    assert to_csv_lines(frame, for_spreadsheet=True) == ["\ufeff'=a,mixed,n,s", "'@x,-1,-1.5,'-é"]


def test_parquet_holds_a_column_exactly_or_names_it():
    load_view(pack(pd.DataFrame({"id": [2**53 + 1]}, pd.Index(["a"], name="k")))).write_parquet(file := io.BytesIO())
    assert pq.read_table(file).to_pylist() == [{"k": "a", "id": 2**53 + 1}]
    mixed = pd.DataFrame({"when": [dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 9, 30)]})
    with pytest.raises(Error, match=r"column 'when': 2024-01-02 09:30:00 \(row 1\) would become 2024-01-02"):
        load_view(pack(mixed)).write_parquet(io.BytesIO())


@pytest.mark.parametrize("table_factory", [pd.DataFrame, pl.DataFrame, pa.table])
def test_a_page_of_a_large_table_costs_little(table_factory):
    packed = memoryview(pack(table_factory({"x": np.arange(1_000_000)})))
    load_view(packed).format_rows(0, 1)
    tracemalloc.start()
    try:
        assert load_view(packed).format_rows(999_998, 2_000_000) == [["999998"], ["999999"]]
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


def test_frames_of_the_first_format_read_with_their_periods():
    def pack_as_format_1(frame):
        table = pa.Table.from_pandas(frame)
        with pa.ipc.new_stream(sink := io.BytesIO(), table.schema) as writer:
            writer.write_table(table)
        return b"F" + sink.getvalue()

    monthly = pd.DataFrame({"x": [1.0]}, pd.period_range("2024-01", periods=1, freq="M"))
    pd.testing.assert_frame_equal(unpack(b"M" + msgspec.msgpack.encode({"a": pack_as_format_1(monthly)}))["a"], monthly)


def test_damaged_bytes_raise_only_our_error():
    packed = pack({"t": pd.DataFrame({"x": [1]})})
    for end in range(len(packed)):
        with pytest.raises(Error):
            unpack(packed[:end])


def test_an_arrow_table_that_arrow_cannot_read_back_is_pickled():
    table = pa.Table.from_pandas(pd.DataFrame({"band": pd.cut([3], [0, 10])}))
    assert unpack(pack(table)).equals(table)
    assert len(to_json(pack_result(table))) == 1


@pytest.mark.parametrize("storage", ["python", "pyarrow"])
@pytest.mark.parametrize("null", [pd.NA, np.nan])
def test_strings_keep_their_storage_and_null(storage, null):
    series = pd.Series(["é", None], dtype=pd.StringDtype(storage, null))
    pd.testing.assert_series_equal(unpack(pack(series)), series)


def test_strings_and_zones_stored_by_pandas_2_are_read():
    def get_node(value):
        return msgspec.msgpack.decode(pack(value)[1:])[0]

    def unpack_node(node):
        return unpack(b"V" + msgspec.msgpack.encode([node, None]))

    strings = unpack_node(["pandas.text", get_node(pa.chunked_array([["a", None]])), "pyarrow_numpy", False])
    pd.testing.assert_extension_array_equal(strings, pd.array(["a", None], pd.StringDtype("pyarrow", np.nan)))
    timestamp = unpack_node(["pandas.timestamp", get_node(np.datetime64("2024-01-02T12:00:00")), None, "Asia/Tokyo"])
    assert (timestamp.isoformat(), str(timestamp.tz)) == ("2024-01-02T21:00:00+09:00", "Asia/Tokyo")


def test_parquet_keeps_a_null_among_fixed_size_lists():
    table = pa.table({"pair": pa.array([[1, 2], None], pa.list_(pa.int64(), 2))})
    load_view(pack(table)).write_parquet(file := io.BytesIO())
    assert pq.read_table(file).to_pydict() == {"pair": [[1, 2], None]}


def test_a_multi_index_may_repeat_or_omit_level_names():
    index = pd.MultiIndex.from_tuples([("x", 1, 2.5)], names=["a", "a", None])
    assert to_json(pack(index)) == [{"a": "x", "a.1": 1, "2": 2.5}]
