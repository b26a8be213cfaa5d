"""The fast paths for long and dictionary-encoded vectors must return the same results as the general path."""

import numpy as np
import pandas as pd
import pytest

from jobdsl.lang import Interpreter
from jobdsl.values import DATE, STRING, Vector, are_equal
from jobdsl.values.context import Context
from jobdsl.values.vectors import MIN_ARROW_LENGTH

STRINGS = ["", " a_b ", "A%b\\", "né\n", "20240229", "20230229", "1 mar 24", "abcabc"]


@pytest.fixture
def interpreter(tmp_path):
    return Interpreter(Context(home=tmp_path))


@pytest.mark.parametrize(
    "call",
    [
        "strlen(x)", "upper(x)", "lower(x)", "trim(x)", "strip(x)", "left(x, 2)", "right(x, 2)", "right(x, 0)",
        "substr(x, 1, 2)", "lpad(x, 5, '0')", "rpad(x, 5)", "strReplace(x, 'a', '')", "startsWith(x, 'a')",
        "strpos(x, 'b')", 'like(x, "%_b%")', 'like(x, "n??")', 'like(x, "%\\\\")', 'ilike(x, "a%")', 'like(x, "%")',
        'regexReplace(x, "[a-z]+", "-")', 'temporalParse(x, "yyyyMMdd")', 'temporalParse(x, "d MMM yy")',
    ],
)  # fmt: skip
@pytest.mark.parametrize("form", ["repeated", "encoded", "distinct"])
def test_text_functions_agree_at_every_length(interpreter, call, form):
    filler = [f"{number}" for number in range(MIN_ARROW_LENGTH)] if form == "distinct" else STRINGS * 2500
    interpreter.variables["short"] = Vector(STRING, np.array(STRINGS, object))
    interpreter.variables["many"] = Vector(STRING, np.array(STRINGS + filler, object))
    expected = interpreter.run(f"x = short; {call}")
    actual = interpreter.run(f"x = {'symbol(many)' if form == 'encoded' else 'many'}; {call}")
    assert are_equal(actual.slice(0, len(STRINGS)), expected)


@pytest.mark.parametrize(
    ("call", "model"),
    [
        ("year(d)", lambda d: d.year),
        ("dayOfYear(d)", lambda d: d.day_of_year),
        ("weekOfYear(d)", lambda d: d.isocalendar().week),
        ("dayOfWeek(d)", lambda d: d.day_of_week),
        ("monthEnd(d)", lambda d: d + pd.offsets.MonthEnd(0)),
        ("quarterEnd(d, 2)", lambda d: d + pd.offsets.QuarterEnd(0, startingMonth=2)),
        ("yearBegin(d, 4)", lambda d: d.to_period("Y-MAR").start_time),
        ("weekBegin(d)", lambda d: d.to_period("W").start_time),
        ("temporalAdd(d, -7B)", lambda d: d - pd.offsets.BDay(7)),
        ("temporalAdd(d, 3B)", lambda d: d + pd.offsets.BDay(3)),
        ("temporalAdd(d, 13M)", lambda d: d + pd.DateOffset(months=13)),
        ('temporalParse(temporalFormat(d, "d/M/yyyy"), "d/M/y")', lambda d: d),
    ],
)
def test_dates_agree_with_pandas(interpreter, call, model):
    days = np.arange(-1500, 1500)
    interpreter.variables["d"] = Vector(DATE, days)
    expected = np.asarray(model(pd.DatetimeIndex(days.astype("M8[D]"))))
    expected = expected.astype("M8[D]") if expected.dtype.kind == "M" else expected
    assert interpreter.run(call).data.tolist() == expected.astype(int).tolist()
