"""A parameter that was written as text takes the type of its default."""

import datetime as dt
import enum
from decimal import Decimal
from pathlib import Path

import pytest

from jobdsl import Error
from jobdsl.api.click_options import infer_value
from jobdsl.api.parameters.binding import coerce_to_default

Side = enum.Enum("Side", {"BUY": "B", "SELL": "S"})


def coerce_text(text, default):
    return coerce_to_default("p", text, default, infer_value(text))


@pytest.mark.parametrize(
    ("text", "default", "value"),
    [
        ("False", None, False),
        ("007", None, "007"),
        ("007", 1, 7),
        ("1.10", "", "1.10"),
        ("None", "", "None"),
        ("None", 100, None),
        ("no", True, False),
        ("1.10", Decimal(0), Decimal("1.10")),
        ("a/b", Path(), Path("a/b")),
        ("2024.01.02", dt.date.min, dt.date(2024, 1, 2)),
        ("SELL", Side.BUY, Side.SELL),
        ("S", Side.BUY, Side.SELL),
        ('["fx", null]', [], ["fx", None]),
        ("['fx', 'rates']", ("fx",), ("fx", "rates")),
        ("{1: True}", {}, {1: True}),
    ],
)
def test_text_takes_the_type_of_the_default(text, default, value):
    assert repr(coerce_text(text, default)) == repr(value)


@pytest.mark.parametrize(
    ("text", "default"), [("1.5", 1), ("maybe", True), ("fx", ["fx"]), ("5", [1]), ("[1]", {}), ("HOLD", Side.BUY)]
)
def test_text_that_does_not_match_the_default_type_is_rejected(text, default):
    with pytest.raises(Error, match="The parameter p must have the type of its default"):
        coerce_text(text, default)
