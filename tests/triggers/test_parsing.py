import os
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path
from zoneinfo import TZPATH

import pytest

from jobdsl import Error
from jobdsl.triggers import (
    Cron,
    Market,
    Schedule,
    Times,
    get_local_timezone,
    local_timezone,
    parse_duration,
    parse_schedule,
)


@pytest.mark.parametrize(
    ("options", "trigger", "trading_day"),
    [
        ({"at": "17:23"}, Times((1043,), "D"), None),
        ({"at": "12:00, 9:25", "on": "Mon-Fri"}, Times((565, 720), "W", (1, 2, 3, 4, 5)), None),
        ({"at": [time(1), "02:00m"], "on": ["sat", "sunday"]}, Times((60, 120), "W", (0, 6)), None),
        ({"at": time(1), "on": "weekdays"}, Times((60,), "W", (1, 2, 3, 4, 5)), None),
        ({"at": "01:00", "on": "fri-mon"}, Times((60,), "W", (0, 1, 5, 6)), None),
        ({"at": "01:00", "on": "1,15"}, Times((60,), "M", (1, 15)), None),
        ({"at": "01:00", "on": 15}, Times((60,), "M", (15,)), None),
        ({"at": "01:00", "on": "trading-day-4"}, Times((60,), "D"), 4),
        ({"at": "close+15m", "on": "last-trading-day"}, Market("close", 900), -1),
        ({"at": "Open - 1h30m"}, Market("open", -5400), None),
        ({"at": "open"}, Market("open", 0), None),
        ({"cron": "0 17 * * *", "on": "trading-day-1"}, Cron("0 17 * * *"), 1),
    ],
)
def test_flags_become_a_schedule(options, trigger, trading_day):
    assert parse_schedule(zone="UTC", **options) == Schedule(trigger, "UTC", trading_day=trading_day)


@pytest.mark.parametrize("day", ["2027-01-04", "2027.01.04", date(2027, 1, 4), datetime(2027, 1, 4, 9)])
def test_dates(day):
    schedule = parse_schedule(at="01:00", zone="UTC", start=day, end=day)
    assert schedule.start == schedule.end == date(2027, 1, 4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs `at`"),
        ({"at": "1:00", "cron": "* * * * *"}, "either"),
        ({"on": "mon", "cron": "* * * * *"}, "either"),
        ({"cron": 5}, "must be text"),
        *[({"at": at}, "`at` must be") for at in ("24:00", "5pm", "", 17, b"1")],
        ({"at": "17:00:30"}, "whole minutes"),
        ({"at": time(1, tzinfo=UTC)}, "without a time zone"),
        ({"at": "close+15"}, "needs a unit"),
        ({"at": "close+soon"}, "not a duration"),
        ({"at": "open,close"}, "cannot be combined"),
        ({"at": "close", "on": "fri"}, "not 'fri'"),
        *[({"at": "1:00", "on": on}, "`on` must be") for on in ("mon,15", "0", "32", "", [])],
        ({"at": "1:00", "on": "weekday"}, "Did you mean 'weekdays'"),
        ({"at": "1:00", "end": "2027-02-30"}, "The end must be a date"),
    ],
)
def test_bad_flags(options, message):
    with pytest.raises(Error, match=message):
        parse_schedule(zone="UTC", **options)


def test_durations():
    values = [90, 0.5, "90", "90s", "15m", "2H", "1d", "1h 30m", "1.5h", "250ms", timedelta(minutes=1)]
    assert [parse_duration(value) for value in values] == [90, 0.5, 90, 90, 900, 7200, 86_400, 5400, 5400, 0.25, 60]


@pytest.mark.parametrize("value", ["", "soon", "-1s", "1M", "1" * 999, -1, float("nan"), float("inf"), True, None])
def test_bad_durations(value):
    with pytest.raises(Error, match="duration"):
        parse_duration(value)


def test_the_local_zone_follows_tz(monkeypatch):
    for name in ("Asia/Tokyo", ":Europe/Berlin"):
        monkeypatch.setenv("TZ", name)
        assert get_local_timezone() == name.removeprefix(":")
    for rule, name in {"CST-8": "Etc/GMT-8", "<-03>3": "Etc/GMT+3", "UTC0": "UTC"}.items():
        monkeypatch.setenv("TZ", rule)
        assert get_local_timezone() == name
    monkeypatch.setenv("TZ", "XST-8XDT,M3.1.0,M9.1.0")
    with pytest.raises(Error, match="timezone, or TZ"):
        get_local_timezone()
    assert get_local_timezone(default="UTC") == "UTC"


@pytest.mark.parametrize("name", ["America/New_York", "America/Toronto", "Europe/London", "Asia/Kolkata", "UTC"])
@pytest.mark.parametrize("location", ["localtime", "zoneinfo/Etc/UTC"])
def test_a_copy_of_a_zones_file_is_known_by_its_rules(tmp_path, monkeypatch, name, location):
    (copy := tmp_path / location).parent.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(next(path for directory in TZPATH if (path := Path(directory, name)).exists()).read_bytes())
    monkeypatch.delenv("TZ")
    monkeypatch.setattr(local_timezone, "_LOCALTIME_FILE", str(copy))
    assert get_local_timezone().removeprefix("Etc/") == name
    copy.write_bytes(b"TZif")
    os.utime(copy, (0, 0))
    with pytest.raises(Error, match=r"not a time zone file.*timezone"):
        get_local_timezone()
