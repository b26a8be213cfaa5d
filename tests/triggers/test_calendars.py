from datetime import UTC, date, datetime

import pytest

from jobdsl import Error
from jobdsl.triggers import (
    CalendarEnded,
    TradingCalendar,
    add_holidays,
    parse_schedule,
    read_holidays,
    to_datetime,
    to_instant,
)


def parse_utc(text):
    return to_instant(datetime.fromisoformat(text).replace(tzinfo=UTC))


def make_new_york_schedule(**options):
    return parse_schedule(**{"zone": "America/New_York", "calendar": "XNYS", **options})


def list_slots(schedule, after, until, holidays=frozenset()):
    found = schedule.iter_slots(parse_utc(after), parse_utc(until), holidays)
    return ", ".join(f"{to_datetime(slot, schedule.zone):%d %H:%M}" for slot in found)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"at": "close+15m"}, "24 16:15, 25 16:15, 26 16:15, 28 13:15"),
        ({"at": "open-30m", "calendar": "nyse"}, "24 09:00, 25 09:00, 26 09:00, 28 09:00"),
        ({"at": "close", "zone": "Asia/Tokyo"}, "25 06:00, 26 06:00, 27 06:00, 29 03:00"),
        ({"at": "close", "zone": "Asia/Tokyo", "start": "2025-11-26", "end": "2025-11-27"}, "26 06:00, 27 06:00"),
        ({"at": "close+23h"}, "25 15:00, 26 15:00, 27 15:00, 29 12:00"),
        ({"at": "close", "on": "last-trading-day"}, "28 13:00"),
        ({"cron": "0 17 * * *"}, "24 17:00, 25 17:00, 26 17:00, 28 17:00"),
        ({"at": "17:00", "on": "thu,fri"}, "28 17:00"),
    ],
)
def test_the_week_of_thanksgiving(options, expected):
    assert list_slots(make_new_york_schedule(**options), "2025-11-24", "2025-12-01") == expected


def test_the_nth_trading_day_counts_added_holidays():
    schedule = make_new_york_schedule(at="08:00", on="trading-day-4")
    assert list_slots(schedule, "2025-07-01", "2025-08-01") == "07 08:00"
    assert list_slots(schedule, "2025-07-01", "2025-08-01", frozenset({date(2025, 7, 2)})) == "08 08:00"


@pytest.mark.parametrize("at", ["17:00", "close+15m"])
def test_a_calendar_says_when_it_has_ended(at):
    year = TradingCalendar("XSHG").years[-1]
    schedule = parse_schedule(at=at, zone="Asia/Shanghai", calendar="XSHG")
    december, later = parse_utc(f"{year}-12-01"), parse_utc(f"{year + 5}-01-01")
    assert schedule.validate(december) == [TradingCalendar("XSHG").describe_end()]
    last = schedule.find_last_slot(later, december)
    assert schedule.count_slots(december, later) == schedule.count_slots(december, last) >= 20
    for ask in (schedule.find_next_slot, schedule.validate):
        with pytest.raises(CalendarEnded, match=f"known only to the end of {year}"):
            ask(last)
    ending = parse_schedule(at=at, zone="Asia/Shanghai", calendar="XSHG", end=date(year, 12, 31))
    assert ending.find_next_slot(last) is None


def test_a_calendar_ends_with_its_table_of_holidays():
    assert TradingCalendar("XBKK").years[-1] < TradingCalendar("XNYS").years[-1] == 2099


@pytest.mark.parametrize(("exchange", "at_least"), [("XIDX", 2027), ("XPHS", 2027), ("XKLS", 2029)])
def test_a_calendar_ends_with_its_shortest_table(exchange, at_least):
    # The Chinese New Year is listed up to 2049, and their other moving holidays for only a few years ahead.
    assert at_least <= TradingCalendar(exchange).years[-1] < 2040


def test_an_unknown_calendar_gets_a_near_spelling():
    with pytest.raises(Error, match="Did you mean 'NASDAQ'"):
        make_new_york_schedule(at="17:00", calendar="NASDQ").validate(parse_utc("2025-01-01"))


def test_a_calendar_of_your_own_is_weekdays_less_holidays():
    holidays, now = frozenset({date(2025, 11, 25)}), parse_utc("2025-06-01")
    schedule = make_new_york_schedule(at="17:00", calendar="DESK")
    assert list_slots(schedule, "2025-11-24", "2025-12-01", holidays) == "24 17:00, 26 17:00, 27 17:00, 28 17:00"
    with pytest.raises(CalendarEnded, match="addMarketHoliday"):
        schedule.find_next_slot(parse_utc("2026-01-01"), holidays)
    with pytest.raises(Error, match="no open or close"):
        make_new_york_schedule(at="close", calendar="DESK").validate(now, holidays)
    with pytest.raises(CalendarEnded, match="no slot on a known trading day"):
        make_new_york_schedule(at="17:00", on="sat", calendar="DESK").validate(now, holidays)


def test_holiday_files_are_shared_by_aliases_and_read_afresh(tmp_path):
    days = [date(2025, 7, day) for day in (1, 2, 3)]
    assert read_holidays(tmp_path, "XNYS") == frozenset()
    add_holidays(tmp_path, "nyse", days[:1])
    assert read_holidays(tmp_path, "XNYS") == set(days[:1])
    (tmp_path / "holidays/NYSE.txt").write_bytes(b"\xef\xbb\xbf# ours\r\n\r\n2025-07-02  # caf\xe9")
    add_holidays(tmp_path, "XNYS", days)
    assert read_holidays(tmp_path, "NYSE") == set(days)
    assert (tmp_path / "holidays/XNYS.txt").read_text() == "2025-07-01\n2025-07-03\n"
    assert read_holidays(tmp_path, "XLON") == frozenset()


def test_a_bad_holiday_line_or_name_is_an_error(tmp_path):
    add_holidays(tmp_path, "DESK", [date(2025, 7, 1)])
    (tmp_path / "holidays/DESK.txt").write_text("2025-07-01\nJuly 2\n")
    with pytest.raises(Error, match=r"Line 2 of .*DESK.txt must be a date .* 'July 2'"):
        read_holidays(tmp_path, "DESK")
    with pytest.raises(Error, match="letters, digits and underscores"):
        add_holidays(tmp_path, "../DESK", [date(2025, 7, 1)])


def test_a_futures_exchange_does_not_borrow_the_hours_of_the_stock_exchange():
    with pytest.raises(Error, match="no open or close"):
        parse_schedule(at="open", calendar="SHFE", zone="Asia/Shanghai").validate(1_700_000_000_000_000)
