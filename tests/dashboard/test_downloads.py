"""Downloads of a table, read back in pandas."""

import io
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from jobdsl.cli.results import write_result
from jobdsl.dashboard.value_pages import get_value_page, write_value
from jobdsl.serialization import pack_result, pack_script

LARGE_ID = 2**53 + 1
TRADES = pd.DataFrame(
    {
        "id": pd.array([LARGE_ID, None, 3], "Int64"),
        "is_open": pd.array([True, None, False], "boolean"),
        "px": pd.array([0.1, None, 2], "Float32"),
        "shift": ["+25bp", "=1+1", None],
        "book": pd.Categorical(["fx", None, "rates"], ["rates", "fx"], ordered=True),
        "at": pd.to_datetime([1, 2, None], utc=True).tz_convert("Asia/Tokyo"),
        "month": pd.period_range("2027-01", periods=3, freq="M"),
        "fee": [Decimal("0.10"), None, Decimal("1.25")],
        "size": pd.array([LARGE_ID, None, 1], "int64[pyarrow]"),
        "qty": np.array([3, 1, 2], np.int8),
    }
)
QUOTES = pd.DataFrame({"sym": ["A", "A", "B"], "year": [2026, 2027, 2027], "px": [1.0, 2.0, 3.0]})
FRAMES = {
    "dtypes": TRADES,
    "sorted": TRADES.sort_values("qty"),
    "filtered": TRADES[1:],
    "named index": TRADES.set_index("qty"),
    "unnamed index": QUOTES.describe(),
    "index named as a column": QUOTES.set_index("sym", drop=False),
    "two index levels": TRADES.set_index(["at", "shift"]),
    "two column levels": QUOTES.groupby("sym").agg(["min", "max"]),
    "integer labels": QUOTES.pivot_table("px", "sym", "year"),
    "timestamp labels": pd.DataFrame([[1.0, 2.0]], columns=pd.to_datetime(["2027-01-04", "2027-01-05"])),
}


def download(packed, format):
    write_value(memoryview(packed), (), format, file := io.BytesIO())
    return io.BytesIO(file.getvalue())


@pytest.mark.parametrize("name", FRAMES)
def test_parquet_reads_back_equal(name):
    pd.testing.assert_frame_equal(pd.read_parquet(download(pack_result(FRAMES[name]), "parquet")), FRAMES[name])


def test_an_integer_index_with_a_null_reads_back_as_an_exact_column():
    pd.testing.assert_frame_equal(pd.read_parquet(download(pack_result(TRADES.set_index("id")), "parquet")), TRADES)


def test_the_parquet_of_the_command_reads_back_equal(session, tmp_path):
    run = session.submit(lambda frame: frame, FRAMES["named index"])
    write_result(run, output=tmp_path / "trades.parquet", notebook=None, as_json=False)
    pd.testing.assert_frame_equal(pd.read_parquet("trades.parquet"), FRAMES["named index"])


def test_integers_with_a_null_keep_their_digits_in_every_kind_of_table(session):
    ids = [LARGE_ID, None]
    tables = [
        pl.DataFrame({"id": ids}),
        pa.table({"id": ids}),
        pd.DataFrame({"id": pd.Series(ids, dtype=object)}),
        pd.DataFrame({"id": pd.Categorical(pd.array(ids, "Int64"))}),
        pd.Series(ids, dtype="Int64", name="id"),
    ]
    for packed in [*map(pack_result, tables), pack_script(session.interpreter.run(f"table([{LARGE_ID}, NULL] as id)"))]:
        assert pd.read_parquet(download(packed, "parquet"))["id"].tolist() == [LARGE_ID, pd.NA]


def test_only_the_spreadsheet_csv_escapes_formulas():
    frame = pd.DataFrame({"-1d": ["+25bp", "é"], "px": [-1.5, 2.0]})
    pd.testing.assert_frame_equal(pd.read_csv(download(pack_result(frame), "csv")), frame)
    escaped = pd.read_csv(download(pack_result(frame), "spreadsheet.csv"))
    assert escaped.to_dict("list") == {"'-1d": ["'+25bp", "é"], "px": [-1.5, 2.0]}


@pytest.mark.parametrize("labels", [[2, 0, 1], [0, 1, 2], [1, 1, 0], pd.RangeIndex(2, -1, -1)])
def test_small_integer_labels_of_a_series_are_exported(labels):
    series = pd.Series([0.5, 1.5, 2.5], labels, name="pnl")
    packed = pack_result(series)
    assert get_value_page(memoryview(packed), (), 0)["columns"] == ["index", "pnl"]
    assert pd.read_csv(download(packed, "csv"))["index"].tolist() == list(labels)
    pd.testing.assert_series_equal(pd.read_parquet(download(packed, "parquet"))["pnl"], series)
