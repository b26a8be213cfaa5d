from datetime import UTC, date, datetime, timedelta
from itertools import islice, pairwise

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jobdsl import Error
from jobdsl.triggers import (
    Cron,
    Interval,
    Market,
    Schedule,
    Times,
    format_instant,
    next_times,
    to_datetime,
    to_instant,
)

MINUTE = 60_000_000
DAY = 1440 * MINUTE
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=60)


def parse_utc(text):
    return to_instant(datetime.fromisoformat(text).replace(tzinfo=UTC))


NOW = parse_utc("2027-01-04 12:00")
NEW_YORK = "America/New_York"


@pytest.mark.parametrize(
    ("trigger", "zone", "after", "expected"),
    [
        # New York skips 02:00 to 03:00 at 07:00 UTC on 9 March, and repeats 01:00 to 02:00 from 06:00 on 2 November.
        (Times((150,), "D"), NEW_YORK, "2025-03-08", "03-08 07:30, 03-09 07:00, 03-10 06:30"),
        (Times((130, 150, 180), "D"), NEW_YORK, "2025-03-09", "03-09 07:00, 03-10 06:10"),
        (Times((90,), "D"), NEW_YORK, "2025-11-01", "11-01 05:30, 11-02 05:30, 11-03 06:30"),
        (Times((90,), "D"), NEW_YORK, "2025-11-02 06:10", "11-03 06:30"),
        (Cron("0 30 2 * * ?"), NEW_YORK, "2025-03-09", "03-09 07:00, 03-10 06:30"),
        (Cron("30 1 * * *"), NEW_YORK, "2025-11-02", "11-02 05:30, 11-03 06:30"),
        (Cron("*/30 1-2 * * *"), NEW_YORK, "2025-11-02", "11-02 05:00, 11-02 05:30, 11-02 07:00"),
        (Cron("30 * * * *"), NEW_YORK, "2025-03-09 06:00", "03-09 06:30, 03-09 07:30"),
        (Cron("30 * * * *"), NEW_YORK, "2025-11-02 05:00", "11-02 05:30, 11-02 06:30, 11-02 07:30"),
        (Cron("0 30 0/2 * * ?"), "Europe/Berlin", "2025-10-26", "10-26 00:30, 10-26 01:30, 10-26 03:30"),
        # Changes of half an hour, at the start and the end of a day, and of a whole day.
        (Times((135,), "D"), "Australia/Lord_Howe", "2025-10-04", "10-04 15:30, 10-05 15:15"),
        (Times((0,), "D"), "America/Santiago", "2025-09-06 12:00", "09-07 04:00, 09-08 03:00"),
        (Times((1410,), "D"), "America/Santiago", "2025-04-05 12:00", "04-06 02:30, 04-07 03:30"),
        (Times((0, 1410), "D"), "America/Nuuk", "2025-03-29 12:00", "03-30 01:00, 03-31 00:30"),
        (Times((540,), "D"), "Pacific/Apia", "2011-12-29", "12-29 19:00, 12-30 10:00, 12-30 19:00"),
        # Days.
        (Times((0,), "W", (0, 2)), "UTC", "2027-01-04", "01-05 00:00, 01-10 00:00"),
        (Times((0,), "M", (31,)), "UTC", "2027-01-04", "01-31 00:00, 03-31 00:00"),
        (Cron("0 0 * * 0"), "UTC", "2027-01-04", "01-10 00:00"),
        (Cron("0 0 * * 6-7"), "UTC", "2027-01-04", "01-09 00:00, 01-10 00:00, 01-16 00:00"),
        (Cron("0 0 13 * fri"), "UTC", "2027-01-04", "01-08 00:00, 01-13 00:00, 01-15 00:00"),
        (Cron("0 0 1-31 * fri"), "UTC", "2027-01-04", "01-05 00:00, 01-06 00:00"),
        (Cron("0 0 13 * 0-6"), "UTC", "2027-01-04", "01-05 00:00, 01-06 00:00"),
        (Cron("0 0 */2 * 1"), "UTC", "2027-01-04", "01-11 00:00, 01-25 00:00, 02-01 00:00"),
        (Cron("0 0 * * 5L"), "UTC", "2027-01-04", "01-29 00:00"),
        (Cron("0 0 0 * * *"), "UTC", "2027-01-04", "01-05 00:00"),
        (Cron("@monthly"), "UTC", "2027-01-04", "02-01 00:00"),
    ],
)
def test_slots_in_utc(trigger, zone, after, expected):
    schedule, instant, found = Schedule(trigger, zone), parse_utc(after), []
    for _ in expected.split(", "):
        instant = schedule.find_next_slot(instant)
        found.append(f"{to_datetime(instant, 'UTC'):%m-%d %H:%M}")
    assert ", ".join(found) == expected


CHANGES = [
    (NEW_YORK, "2025-03-09"),
    (NEW_YORK, "2025-11-02"),
    ("Australia/Lord_Howe", "2025-04-05"),
    ("Australia/Lord_Howe", "2025-10-04"),
    ("America/Santiago", "2025-04-06"),
    ("America/Santiago", "2025-09-07"),
    ("America/Havana", "2025-11-02"),
    ("America/Nuuk", "2025-03-30"),
    ("Antarctica/Troll", "2025-10-26"),
]


def watch_the_clock(zone, after, until, minutes, wildcard):
    """The slots found by looking at a wall clock every quarter of an hour."""
    highest, slots = to_datetime(after, zone).replace(tzinfo=None), []
    for instant in range(after + 15 * MINUTE, until + 1, 15 * MINUTE):
        wall = to_datetime(instant, zone).replace(tzinfo=None)
        reached = []
        while highest < wall:
            highest += timedelta(minutes=15)
            reached.append(highest)
        if any(time.hour * 60 + time.minute in minutes for time in ([wall] if wildcard else reached)):
            slots.append(instant)
    return slots


@seeded
@given(
    st.sampled_from(CHANGES),
    st.sets(st.integers(-8, 16), min_size=1),
    st.sampled_from([0, 1, 2]),
    st.integers(0, 4 * DAY),
)
def test_every_question_agrees_with_a_watched_clock(change, quarters, every_hours, offset):
    zone, day = change
    after, until = parse_utc(day) - 2 * DAY, parse_utc(day) + 2 * DAY
    if every_hours:
        of_hour = {quarter % 4 * 15 for quarter in quarters}
        minutes = {hour * 60 + minute for hour in range(0, 24, every_hours) for minute in of_hour}
        trigger = Cron(f"{','.join(map(str, of_hour))} */{every_hours} * * *")
    else:
        minutes = {quarter * 15 % 1440 for quarter in quarters}
        trigger = Times(tuple(minutes), "D")
    schedule, expected = Schedule(trigger, zone), watch_the_clock(zone, after, until, minutes, every_hours)
    assert list(schedule.iter_slots(after, until)) == expected
    assert [schedule.find_next_slot(slot) for slot in expected[:-1]] == expected[1:]
    assert [schedule.find_next_slot(slot - 1) for slot in expected] == expected
    assert [schedule.find_last_slot(slot, after) for slot in expected] == expected
    passed = [slot for slot in expected if slot <= after + offset]
    assert schedule.count_slots(after, after + offset) == len(passed)
    assert schedule.count_slots(after + offset, until) == len(expected) - len(passed)
    assert schedule.find_last_slot(after + offset, after) == max(passed, default=None)


def assert_queries_agree(schedule, after, until, split, expected):
    assert list(schedule.iter_slots(after, until)) == expected
    assert [schedule.find_next_slot(slot) for slot in expected[:-1]] == expected[1:]
    passed = [slot for slot in expected if slot <= split]
    assert schedule.count_slots(after, split) == len(passed)
    assert schedule.count_slots(split, until) == len(expected) - len(passed)
    assert schedule.find_last_slot(split, after) == max(passed, default=None)


@seeded
@given(st.sampled_from(CHANGES), st.integers(1000, 86_399), st.integers(0, 4 * DAY))
def test_gaps_are_equal_across_offset_changes(change, seconds, offset):
    zone, day = change
    after = parse_utc(day) - 2 * DAY
    until = after + 4 * DAY
    origin = round(datetime(2024, 1, 1, tzinfo=to_datetime(0, zone).tzinfo).timestamp()) * 10**6
    step = seconds * 10**6
    expected = list(range(after + step - (after - origin) % step, until + 1, step))
    assert_queries_agree(Schedule(Interval(seconds), zone), after, until, after + offset, expected)


@seeded
@given(
    st.sampled_from(CHANGES),
    st.lists(st.integers(-8, 16), min_size=2, max_size=2, unique=True),
    st.integers(20, 200),
    st.integers(0, 4 * DAY),
)
def test_windows_agree_with_a_sampled_clock(change, quarters, step_minutes, offset):
    zone, day = change
    after = parse_utc(day) - 2 * DAY
    until = after + 4 * DAY
    opening, closing = (quarter * 15 % 1440 for quarter in quarters)
    instants = range(after - 4 * DAY, until + 5 * DAY, 15 * MINUTE)
    samples = [(instant, to_datetime(instant, zone).replace(tzinfo=None)) for instant in instants]

    def find_first_instant(day_offset, minute):
        wall_time = datetime.fromisoformat(day) + timedelta(days=day_offset, minutes=minute)
        return next(instant for instant, sample in samples if sample >= wall_time)

    expected = []
    for day_offset in range(-4, 4):
        end = find_first_instant(day_offset + (closing < opening), closing)
        stop = min(end + 1, find_first_instant(day_offset + 1, opening))
        expected += range(find_first_instant(day_offset, opening), stop, step_minutes * MINUTE)
    expected = [slot for slot in expected if after < slot <= until]
    schedule = Schedule(Interval(step_minutes * 60, (opening, closing)), zone)
    assert_queries_agree(schedule, after, until, after + offset, expected)


@pytest.mark.parametrize(("zone", "day"), CHANGES)
def test_daily_interval_has_one_slot_per_date(zone, day):
    slots = Schedule(Interval(86_400), zone).iter_slots(parse_utc(day) - 3 * DAY, parse_utc(day) + 3 * DAY)
    dates = [to_datetime(slot, zone).date() for slot in slots]
    assert [(later - earlier).days for earlier, later in pairwise(dates)] == [1] * 5


FIELD = st.sampled_from(["*", "*", "?", "1", "2", "0", "31", "L", "LW", "5L", "2#5", "30W", "*/7", "6-2", "2030"])


@settings(seeded, max_examples=300)
@given(
    st.text() | st.lists(FIELD | st.text("0123*?/-,#LW²", min_size=1, max_size=4), min_size=5, max_size=7).map(" ".join)
)
def test_any_text_gives_times_or_an_error(text):
    try:
        times = next_times(text, datetime(2027, 1, 4))
    except Error as error:
        assert "cron expression" in str(error)
    else:
        assert times == sorted(set(times))
        assert Schedule(Cron(text), "UTC").describe()


def test_ten_years_of_seconds_are_counted_without_being_listed():
    schedule, until = Schedule(Cron("* * * * * ?"), NEW_YORK), NOW + 3653 * DAY
    assert schedule.count_slots(NOW, until) == 3653 * 86_400
    assert schedule.find_last_slot(until + 999_999, NOW) == until
    assert list(islice(schedule.iter_slots(NOW, until), 2)) == [NOW + 1_000_000, NOW + 2_000_000]
    assert Schedule(Cron("0 0 0 1 1 ? 2028"), "UTC").find_last_slot(until, NOW) == parse_utc("2028-01-01")


def test_start_and_end_are_inclusive_dates_in_the_zone():
    schedule = Schedule(Times((0, 1439 - 5), "D"), "Asia/Tokyo", date(2027, 2, 1), date(2027, 2, 1))
    slots = [format_instant(slot, "Asia/Tokyo") for slot in schedule.iter_slots(-(2**63), 2**63)]
    assert slots == ["Mon 2027-02-01 00:00:00 JST", "Mon 2027-02-01 23:54:00 JST"]
    assert schedule.find_next_slot(parse_utc("2027-02-02")) is None


def test_the_ends_of_time_do_not_overflow():
    assert Schedule(Times((0,), "D"), "Asia/Tokyo", date.min, date.max).find_next_slot(2**63) is None
    assert next_times("0 0 1 1 *", datetime.max) == []
    assert len(next_times("0 0 1 1 *", datetime.min, NEW_YORK)) == 5


def test_the_stored_format():
    stored = (
        b'[{"trigger":{"type":"times","minutes":[60],"frequency":"W","days":[1]},"zone":"UTC","start":"2027-01-04"},'
        b'{"trigger":{"type":"cron","expression":"* * * * *"},"zone":"UTC","end":"2027-01-05"},'
        b'{"trigger":{"type":"market","anchor":"open","offset":-60},"zone":"UTC","calendar":"XNYS","trading_day":-1}]'
    )
    assert msgspec.json.decode(stored, type=set[Schedule]) == {
        Schedule(Times((60,), "W", (1,)), "UTC", date(2027, 1, 4)),
        Schedule(Cron("* * * * *"), "UTC", end=date(2027, 1, 5)),
        Schedule(Market("open", -60), "UTC", calendar="XNYS", trading_day=-1),
    }


@pytest.mark.parametrize(
    ("trigger", "options", "words"),
    [
        (Times((1043,), "W", (1, 2, 3, 4, 5)), {}, "at 17:23 on Monday to Friday"),
        (Times((720, 565), "D"), {"end": date(2027, 2, 1)}, "at 09:25 and 12:00 every day, until 2027-02-01"),
        (Times((0,), "W", (0, 6)), {}, "at 00:00 on Saturday and Sunday"),
        (Times((0,), "M", (1, 12, 22)), {}, "at 00:00 on the 1st, 12th and 22nd of the month"),
        (Times((0,), "W", (5,)), {"calendar": "XNYS"}, "at 00:00 on Friday, if XNYS is open"),
        (Times((0,), "D"), {"calendar": "XNYS", "trading_day": 4}, "at 00:00 on the 4th XNYS trading day of the month"),
        (Market("close", 5400), {"calendar": "XLON"}, "1 hour 30 minutes after the close on XLON trading days"),
        (Market("open", 0), {"calendar": "XLON"}, "at the open on XLON trading days"),
        (Cron("* * * * * ?"), {}, "every second"),
        (Cron("0 * * * *"), {}, "every hour"),
        (Cron("*/15 9-16 * * 1-5"), {}, "every 15 minutes from 09:00 to 16:45 on Monday to Friday"),
        (Cron("*/25 * * * *"), {}, "at minutes 0, 25 and 50 of every hour every day"),
        (Cron("5 0 17 ? 3,6 6#3 2030"), {}, "at 17:00:05 on the 3rd Friday of the month in March and June in 2030"),
        (Cron("0 0 17 L-3W * ?"), {}, "at 17:00 on the weekday nearest the 4th last day of the month"),
        (Cron("0 0 17 LW * ?"), {}, "at 17:00 on the last weekday of the month"),
        (Cron("0 0 13 * 5"), {}, "at 00:00 on the 13th of the month and on Friday"),
    ],
)
def test_words(trigger, options, words):
    assert Schedule(trigger, "UTC", **options).describe() == words


@pytest.mark.parametrize(
    ("trigger", "options", "message"),
    [
        (Times((0,), "D"), {"zone": "Europe/Berln"}, "Did you mean 'Europe/Berlin'"),
        (Times((0,), "D"), {"zone": "new york"}, "Did you mean 'America/New_York'"),
        *[(Times((0,), "D"), {"zone": zone}, "Unknown time zone") for zone in ("", "Europe", "../x", "a\0", "x" * 999)],
        (Times((0,), "D"), {"start": date(2027, 2, 2), "end": date(2027, 2, 1)}, "before the start"),
        (Times((60, 64), "D"), {}, "01:00 and 01:04"),
        (Times((60, 60), "D"), {}, "5 minutes apart"),
        (Times((1, 1438), "D"), {}, "23:58 and 00:01"),
        (Times((1, 1438), "W", (6, 0)), {}, "23:58 and 00:01"),
        (Times((1, 1438), "M", (1, 28)), {}, "23:58 and 00:01"),
        (Times((), "D"), {}, "at least one time"),
        (Times((1440,), "D"), {}, "00:00 to 23:59"),
        (Times((0,), "W"), {}, "needs `days`"),
        (Times((0,), "W", (7,)), {}, "not 7"),
        (Times((0,), "M", (0,)), {}, "not 0"),
        (Times((0,), "Y"), {}, "not 'Y'"),
        (Cron("0 0 25 * * ?"), {}, "the hour field has '25'"),
        (Cron("0 0 0 30 2 ?"), {}, "matches no date"),
        (Cron("0 0 0 29 2 ? 2030"), {}, "matches no date"),
        (Cron("0," * 999 + "0 * * * *"), {}, "at most 1000 characters"),
        (Market("close", 0), {}, "needs a calendar"),
        (Market("close", 86_400), {"calendar": "XNYS"}, "less than 24 hours"),
        (Times((0,), "D"), {"trading_day": 1}, "needs a calendar"),
        (Times((0,), "D"), {"trading_day": 0, "calendar": "XNYS"}, "not 0"),
    ],
)
def test_check_refuses(trigger, options, message):
    with pytest.raises(Error, match=message):
        Schedule(trigger, **{"zone": "UTC", **options}).validate(NOW)


@pytest.mark.parametrize(
    ("trigger", "end", "notice"),
    [
        (Times((0, 5, 1435), "D"), None, None),
        (Times((1, 1438), "W", (1, 3)), None, None),
        (Times((0,), "D"), date(2018, 12, 31), "2018-12-31 has passed, so the job will never run"),
        (Times((0,), "D"), date(2027, 1, 4), "will never run"),
        (Cron("0 0 0 * * ? 2011"), None, "will never run"),
        (Times((0,), "M", (1, 31)), None, "Some months lack the 31st"),
        (Times((0,), "D", (1,)), None, "`days` has no effect"),
    ],
)
def test_check_gives_notices(trigger, end, notice):
    notices = Schedule(trigger, "UTC", end=end).validate(NOW)
    assert [notice in text for text in notices] == ([True] if notice else [])


def test_next_times_reads_a_naive_datetime_in_the_zone():
    [time] = next_times("0 9 * * *", datetime(2027, 1, 4, 8), "Asia/Tokyo", count=1)
    assert time.isoformat() == "2027-01-04T09:00:00+09:00"


@pytest.mark.parametrize(
    "arguments", [{"cron": 5}, {"after": "today"}, {"count": -1}, {"count": 10**9}, {"zone": None}]
)
def test_next_times_refuses(arguments):
    with pytest.raises(Error):
        next_times(**{"cron": "* * * * *", **arguments})
