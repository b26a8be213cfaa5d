import contextlib
import datetime as dt
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from values.samples import TYPES, make_sample_vector

from jobdsl import Error
from jobdsl import values as v
from jobdsl.values import arrow_conversion, codec, lossless_conversion
from jobdsl.values.registry import find_builtin

ROWS = v.ArrayVector.from_rows(v.DOUBLE, [v.pack_column([1.5, None]), None, 2])
EVERY_TYPE = v.Table.from_columns({type.name: make_sample_vector(type).slice(0, 3) for type in TYPES} | {"rows": ROWS})
VALUES = [
    None,
    *(item for type in TYPES for item in make_sample_vector(type).slice(0, 3)),
    v.Duration(5, "m"),
    v.Pair(1, None),
    EVERY_TYPE,
    EVERY_TYPE.slice(0, 0),
    v.Matrix(v.pack_column([1, 2]), 1, 2, v.pack_column(["r"]), v.pack_column([1, 2]), "matrix"),
    v.Set(v.INT, v.pack_column([3, 1])),
    v.Dictionary.from_fields({"a": v.Tuple([1, "x", ROWS])}),
]


@pytest.mark.parametrize("value", VALUES, ids=v.typestr)
def test_the_codec_keeps_every_value(value):
    restored = codec.decode(codec.encode(value))
    assert v.are_equal(restored, value)
    assert (v.typestr(restored), v.to_text(restored)) == (v.typestr(value), v.to_text(value))


def test_the_codec_keeps_partial_applications():
    function = codec.decode(codec.encode(v.Partial(find_builtin("sub"), [v.DEFAULT, 2])))
    assert function(5) == 3


def test_the_stored_format_is_stable():
    header = b'["table","t",[],["d"],["vector","DATE",[0,2]]]'
    data = b"JDSLV1" + len(header).to_bytes(8, "little") + header + b"\x01\0\0\0\0\0\0\x80"
    assert v.to_text(codec.decode(data).get_column("d")) == "[1970.01.02,]"
    assert codec.encode(codec.decode(data)) == data


def test_corrupt_bytes_raise_only_jobdsl_errors():
    data = codec.encode(v.Tuple(VALUES[-3:]))
    for position in range(len(data)):
        with pytest.raises(Error):
            codec.decode(data[:position])
        with contextlib.suppress(Error):
            codec.decode(data[:position] + b"9" + data[position + 1 :])


def test_small_values_need_no_heavy_library():
    script = (
        "import sys; from jobdsl.values import codec, pack_column; codec.decode(codec.encode(pack_column(['a'])));"
        "print({'pyarrow', 'pandas'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize("rows", [0, 3])
def test_arrow_keeps_every_type(rows):
    table = EVERY_TYPE.slice(0, rows)
    arrow_table = arrow_conversion.table_to_arrow(table)
    arrow_table.validate(full=True)
    restored = lossless_conversion.table_from_arrow(arrow_table)
    assert restored.types == table.types
    assert v.are_equal(restored, table)


def test_external_arrow_data_gets_script_nulls():
    assert list(arrow_conversion.from_arrow(pa.array([1.0, float("inf"), None])).get_null_mask()) == [False, True, True]
    assert list(arrow_conversion.from_arrow(pa.chunked_array([["a", ""], [None]])).get_null_mask()) == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    ("python", "typestr"),
    [
        (2**40, "LONG"),
        (dt.date(2024, 2, 29), "DATE"),
        (dt.datetime(1969, 12, 31, 23, 59, 59, 5000), "TIMESTAMP"),
        (dt.datetime(2024, 1, 1, 0, 0, 0, 1), "NANOTIMESTAMP"),
        (dt.time(9, 30), "TIME"),
        (dt.timedelta(minutes=90), "DURATION"),
        ({"a": 1, "b": "x"}, "STRING->ANY DICTIONARY"),
        ({1, 2}, "INT SET"),
        ([1, "a"], "ANY VECTOR"),
    ],
)
def test_python_values_come_back_unchanged(python, typestr):
    value = v.from_python(python)
    assert (v.typestr(value), v.to_python(value)) == (typestr, python)


def test_a_frame_keeps_its_nulls_and_its_named_index():
    frame = pd.DataFrame(
        {
            "n": pd.array([2**60 + 1, None], "Int64"),
            "sym": pd.Categorical(["a", None]),
            "at": pd.to_datetime(["2024-01-02 09:30", None]).tz_localize("Asia/Tokyo"),
            "day": [dt.date(2024, 1, 2), None],
        },
        index=pd.Index([7, 8], name="id"),
    )
    table = v.from_python(frame)
    assert table.types == [v.LONG, v.LONG, v.SYMBOL, v.NANOTIMESTAMP, v.DATE]
    restored = v.to_python(table)
    assert restored.iloc[0].tolist() == [
        7,
        2**60 + 1,
        "a",
        pd.Timestamp("2024-01-02 00:30"),
        pd.Timestamp("2024-01-02"),
    ]
    assert restored.iloc[1, 1:].isna().all()


def test_python_and_the_script_do_not_share_arrays():
    array = np.array([1.0, 2.0])
    vector = v.from_python(array)
    array[0] = v.to_python(vector)[1] = 9
    assert list(vector) == [1.0, 2.0]


def test_an_unsupported_object_is_rejected():
    with pytest.raises(Error, match="Python object cannot be passed"):
        v.from_python(object())
