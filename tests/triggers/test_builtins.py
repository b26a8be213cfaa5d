import pytest

from jobdsl import Error
from jobdsl.values import DATE, make_null, pack_column, parse_temporal, to_text
from jobdsl.values.context import Context
from jobdsl.values.registry import find_builtin


@pytest.fixture(autouse=True)
def context(tmp_path):
    with Context(home=tmp_path).activate():
        yield


def parse_dates(text):
    return pack_column([parse_temporal(day) for day in text.split()])


@pytest.mark.parametrize(
    ("market", "expected"),
    [("XNYS", "[2025.07.01,2025.07.03,2025.07.07]"), ("DESK", "[2025.07.01,2025.07.03,2025.07.04,2025.07.07]")],
)
def test_added_holidays_leave_the_calendar(market, expected):
    find_builtin("addMarketHoliday")(market, parse_dates("2025.07.02"))
    assert to_text(find_builtin("getMarketCalendar")(market, *parse_dates("2025.07.01 2025.07.07"))) == expected


def test_the_default_range_is_the_known_years():
    find_builtin("addMarketHoliday")("DESK", parse_dates("2024.01.01 2024.12.25"))
    assert len(find_builtin("getMarketCalendar")("DESK")) == 260
    assert len(find_builtin("getMarketCalendar")("DESK", *parse_dates("2024.06.01 2024.06.02"))) == 0


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("getMarketCalendar", ["XNYSS"], "Did you mean 'XNYS'"),
        ("getMarketCalendar", ["XNYS", 5], "startDate must be of type DATE, not INT"),
        ("getMarketCalendar", ["XNYS", parse_dates("2025.01.01")], "single DATE"),
        ("getMarketCalendar", ["XNYS", *parse_dates("2100.01.01 2100.01.02")], "known only to the end of 2099"),
        ("addMarketHoliday", ["DESK", pack_column([make_null(DATE)])], "must not be null"),
        ("addMarketHoliday", ["DESK", parse_dates("2025.01.01"), "tradingDate"], "only be 'holidayDate'"),
    ],
)
def test_bad_arguments(name, arguments, message):
    with pytest.raises(Error, match=message):
        find_builtin(name)(*arguments)
