"""Pagination and download of values in the dashboard."""

import io
import tracemalloc
from datetime import date
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jobdsl
from jobdsl.dashboard.value_pages import extract_number, get_value_page, write_value
from jobdsl.serialization import pack_result, pack_script


def get_page(value, *path, offset=0):
    return get_value_page(memoryview(pack_result(value)), path, offset)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (pd.Series([123456789.0, 0.55]).sum(), "123456789.55"),
        (np.int64(2**53 + 1), "9007199254740993"),
        (Decimal("0.10"), "0.10"),
        (np.float64("nan"), "nan"),
        (np.float32(0.1), "0.1"),
        ("two\nlines", "two\nlines"),
        (date(2027, 1, 4), "2027-01-04"),
    ],
)
def test_scalar_values_are_exact(value, text):
    assert get_page(value)["text"] == text


def test_only_finite_numbers_are_plotted():
    values = (np.float64(1.5), 2**53 + 1, True, "1", float("nan"), float("inf"), 10**400)
    numbers = [extract_number(memoryview(pack_result(value))) for value in values]
    assert [number and number["number"] for number in numbers] == [1.5, 2.0**53, *[None] * 5]
    assert [number and number["text"] for number in numbers[:6]] == ["1.5", str(2**53 + 1), None, None, "nan", "inf"]


def test_a_script_float_has_its_shortest_digits(session):
    assert get_value_page(memoryview(pack_script(session.interpreter.run("0.1f"))), (), 0)["text"] == "0.1"
    assert get_page(pd.DataFrame({"x": pd.array([0.1, None], "Float32")}))["rows"] == [["0.1"], [""]]


def test_dictionaries_keep_their_order_and_nested_tables_open():
    frame = pd.DataFrame({"px": [1.5, None]}, index=pd.Index(["A", "B"], name="sym"))
    value = {"z": 1, "a": {"books": [frame]}, "m": None}
    assert [tuple(item.values()) for item in get_page(value)["items"]] == [
        ("z", "1", False),
        ("a", "A dictionary of 1 item", True),
        ("m", "None", False),
    ]
    inner = get_page(value, 1, 0, 0)
    assert inner["breadcrumbs"] == ["a", "books", "0"]
    assert (inner["columns"], inner["rows"]) == (["sym", "px"], [["A", "1.5"], ["B", ""]])
    write_value(memoryview(pack_result(value)), (1, 0, 0), "parquet", written := io.BytesIO())
    assert pd.read_parquet(written).px.tolist()[0] == 1.5
    for path in ((3,), (0, 0)):
        with pytest.raises(jobdsl.NotFound):
            get_page(value, *path)


@pytest.mark.parametrize("language", ["python", "script"])
def test_a_page_of_a_large_table_costs_little_memory(session, language):
    if language == "python":
        packed = pack_result(pd.DataFrame({"x": np.arange(2_000_000)}))
    else:
        packed = pack_script(session.interpreter.run("table(0..1999999 as x)"))
    get_value_page(memoryview(packed), (), 0)  # Exclude imports from the measurement.
    tracemalloc.start()
    try:
        last = get_value_page(memoryview(packed), (), 1_999_990)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()
    assert (last["message"], last["next"]) == ("A table of 2,000,000 rows and 1 column.", None)
    assert last["rows"] == [[str(number)] for number in range(1_999_990, 2_000_000)]


def test_nothing_is_unpickled(tmp_path):
    class Model:
        def __reduce__(self):
            return Path.touch, (tmp_path / "loaded",)

    for value, path in ((Model(), ()), ([Model()], (0,)), ({"inner": {"model": Model()}}, (0, 0))):
        assert "could run code" in get_page(value, *path)["message"]
    assert get_page(pd.DataFrame({"x": [Model()]}))["total"] == 1
    assert not (tmp_path / "loaded").exists()


@pytest.mark.parametrize("damaged", [b"", b"J\xc1", b"F123", b"N123", b"S123", b"M\x01", b"V1"])
def test_a_damaged_value_is_an_error(damaged):
    with pytest.raises(jobdsl.Error):
        get_value_page(memoryview(damaged), (), 0)
