from datetime import date, time
from itertools import groupby, islice

import msgspec
import pytest
from simulation import parse_instant

from jobdsl import Error
from jobdsl.triggers import Interval, Market, Schedule, parse_schedule, to_datetime

NEW_YORK = "America/New_York"
NOW = parse_instant("2027-01-04 12:00")
DAY = 86_400 * 10**6


def format_slots(schedule, after, count):
    slots = islice(schedule.iter_slots(parse_instant(after), 2**62), count)
    return ", ".join(f"{to_datetime(slot, schedule.zone):%d %H:%M:%S}".removesuffix(":00") for slot in slots)


@pytest.mark.parametrize(
    ("keywords", "after", "expected"),
    [
        ({"every": "90s"}, "2027-01-04 17:00:01", "04 12:01:30, 04 12:03"),
        ({"every": "7m", "start": "2027-01-04"}, "2027-01-05 04:50", "04 23:55, 05 00:02"),
        ({"every": "6h", "on": "sat"}, "2027-01-04", "09 00:00, 09 06:00, 09 12:00, 09 18:00, 16 00:00"),
        ({"every": "2w", "start": "2025-02-28"}, "2025-01-01", "28 00:00, 14 00:00, 28 00:00"),
        ({"every": "1h"}, "2025-11-02 04:30", "02 01:00, 02 01:00, 02 02:00"),
        ({"every": "3h", "between": "09:00..15:00"}, "2025-03-08 19:00", "08 15:00, 09 09:00, 09 12:00"),
        (
            {"every": "2h", "between": (time(22), time(2)), "on": "fri"},
            "2027-01-09 04:00",
            "09 00:00, 09 02:00, 15 22:00",
        ),
        ({"every": "20m", "between": "02:30..03:30"}, "2025-03-09", "09 03:00, 09 03:20, 10 02:30"),
        # Thursday 27 November is a holiday, and Friday closes at 13:00.
        (
            {"every": "3h", "between": "open..close", "calendar": "XNYS"},
            "2025-11-26 19:00",
            "26 15:30, 28 09:30, 28 12:30, 01 09:30",
        ),
        ({"every": "1h", "between": "14:00..close-1h", "calendar": "XNYS"}, "2025-11-26 19:00", "26 15:00, 01 14:00"),
    ],
)
def test_interval_slots(keywords, after, expected):
    schedule = parse_schedule(zone=NEW_YORK, **keywords)
    assert schedule.validate(parse_instant(after)) == []
    assert format_slots(schedule, after, expected.count(",") + 1) == expected


def test_session_bounds_contain_a_session_that_spans_local_midnight():
    schedule = parse_schedule(every="1h", between="open..close", calendar="XNYS", zone="Asia/Tokyo")
    slots = list(schedule.iter_slots(*schedule.get_session_bounds(date(2025, 11, 28))))
    counts = [len(list(group)) for _, group in groupby(slots, lambda slot: to_datetime(slot, "Asia/Tokyo").date())]
    assert counts == [1, 3]
    assert schedule.get_session_bounds(date(2025, 11, 27)) == (0, 0)


def test_ten_years_are_counted_without_being_listed():
    assert Schedule(Interval(1), NEW_YORK).count_slots(NOW, NOW + 3653 * DAY) == 3653 * 86_400


def test_stored_format_and_description():
    stored = (
        b'{"trigger":{"type":"interval","seconds":90,"window":[600,{"type":"market","anchor":"close","offset":-300}],'
        b'"frequency":"W","days":[5],"anchor_date":"2024-01-01"},"zone":"UTC","calendar":"XNYS"}'
    )
    schedule = msgspec.json.decode(stored, type=Schedule)
    assert schedule.trigger == Interval(90, (600, Market("close", -300)), "W", (5,))
    expected = "every 1 minute 30 seconds from 10:00 to 5 minutes before the close on Friday, if XNYS is open"
    assert schedule.describe() == expected


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"every": 0}, "positive whole number"),
        ({"every": "1.5s"}, "positive whole number"),
        ({"every": "often"}, "every: 'often' is not a duration"),
        ({"every": "400d"}, "to 366 days"),
        ({"every": "7d", "on": "tue"}, "at most 1 day"),
        ({"every": "1h", "at": "09:00"}, "cannot be combined"),
        ({"between": "09:00..10:00"}, "needs `every`"),
        ({"every": "1h", "between": "09:00-10:00"}, "two times"),
        ({"every": "1h", "between": "09:00..09:00"}, "end after it starts"),
        ({"every": "1h", "between": "close..open", "calendar": "XNYS"}, "end after it starts"),
        ({"every": "1h", "between": "open..close"}, "needs a calendar"),
    ],
)
def test_invalid_interval_is_rejected(keywords, message):
    with pytest.raises(Error, match=message):
        parse_schedule(zone="UTC", **keywords).validate(NOW)


def test_restart_neither_shifts_nor_starves_the_grid(sim):
    sim.schedule("poll", every="90s")
    for _ in range(4):
        sim.simulate_crash()
        sim.move_clock(70)
        sim.finish_all()
    assert [f"{to_datetime(run.slot, 'UTC'):%M:%S}" for run in sim.list_runs("poll")] == ["01:30", "03:00", "04:30"]


def test_run_date_is_the_date_of_the_session(sim):
    sim.schedule("poll", every="3h", between="open..close", calendar="XNYS", timezone="Asia/Tokyo")
    for timestamp in ("14:30", "17:30", "20:30"):
        sim.move_clock(f"2027-01-04T{timestamp}")
        sim.finish_all()
    assert [run.date for run in sim.list_runs("poll")] == [date(2027, 1, 4)] * 3
