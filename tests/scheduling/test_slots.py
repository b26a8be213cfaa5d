import msgspec
import pytest
from simulation import PROGRAM, parse_instant

from jobdsl import Error
from jobdsl.scheduling import requests
from jobdsl.triggers import add_holidays, parse_date


def run_through(sim, *times):
    for time in times:
        sim.move_clock(time)
        sim.finish_all()


def test_a_slot_starts_at_its_time_and_not_before(sim):
    sim.schedule("eod", at="17:23")
    sim.move_clock("2027-01-04T17:22:59.999")
    assert sim.list_started_ids() == []
    sim.move_clock("2027-01-04T17:23")
    assert sim.list_started_ids() == ["eod"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [("01-04 02:00", "Missed"), ("01-04 03:00", "Running")]),
        ({"grace": "10m"}, [("01-04 03:00", "Missed")]),
        ({"missed": "skip"}, [("01-04 03:00", "Missed")]),
        ({"missed": "all"}, [("01-04 01:00", "Running"), ("01-04 02:00", "Queued"), ("01-04 03:00", "Queued")]),
    ],
)
def test_slots_that_passed_without_a_host(sim, options, expected):
    sim.schedule("hourly", cron="0 * * * *", **options)
    sim.move_clock("2027-01-04T03:30")
    assert sim.list_slots("hourly") == expected
    assert sum(run.slots for run in sim.list_runs("hourly")) == 3


def test_a_ten_year_jump_leaves_one_record(sim):
    sim.schedule("often", cron="0 * * * * ?", missed="skip")
    sim.move_clock("2037-01-04T00:00:30")
    (record,) = sim.list_runs("often")
    assert (record.state, record.slots) == ("Missed", 3653 * 1440)
    assert sim.list_notifications() == [("often", "Missed")]


def test_a_clock_that_steps_back_repeats_no_slot(sim):
    sim.schedule("hourly", cron="0 * * * *")
    run_through(sim, "2027-01-04T01:00", "2027-01-04T00:30")
    sim.schedule("hourly", cron="0 0,1,2 * * *")
    sim.simulate_crash()
    run_through(sim, "2027-01-04T01:00", "2027-01-04T02:00")
    assert sim.list_slots("hourly") == [("01-04 01:00", "Finished"), ("01-04 02:00", "Finished")]


def test_both_daylight_saving_changes_give_one_run(sim):
    for name, time, day in (("spring", "02:30", "2027-03-14"), ("autumn", "01:30", "2027-11-07")):
        sim.schedule(name, at=time, start=day, end=day, timezone="America/New_York")
    run_through(sim, "2027-03-14T07:00", "2027-03-14T07:30", "2027-11-07T05:30", "2027-11-07T06:30")
    assert sim.list_slots("spring") + sim.list_slots("autumn") == [
        ("03-14 07:00", "Finished"),
        ("11-07 05:30", "Finished"),
    ]


@pytest.mark.parametrize(("overlap", "second"), [("skip", "Skipped"), ("queue", "Queued"), ("allow", "Running")])
def test_a_slot_while_the_last_run_is_active(sim, overlap, second):
    sim.schedule("slow", cron="0 * * * *", overlap=overlap)
    sim.move_clock("2027-01-04T01:00")
    sim.simulate_crash()
    sim.move_clock("2027-01-04T02:00")
    assert sim.list_slots("slow") == [("01-04 01:00", "Running"), ("01-04 02:00", second)]
    run_through(sim, "2027-01-04T02:40", "2027-01-04T03:00")
    assert sim.list_slots("slow")[2] == ("01-04 03:00", "Finished")


def test_runs_held_by_suspension_are_not_skipped_and_then_run_in_sequence(sim):
    sim.schedule("hourly", cron="0 * * * *")
    sim.schedule("vital", at="01:00", system=True)
    sim.send_request(requests.SuspendQueue())
    sim.simulate_crash()
    run_through(sim, "2027-01-04T01:00", "2027-01-04T02:00")
    assert sim.list_started_ids() == ["vital"]
    sim.send_request(requests.ResumeQueue())
    assert sim.list_slots("hourly") == [("01-04 01:00", "Running"), ("01-04 02:00", "Queued")]


def test_no_catch_up_after_a_pause_or_a_start_in_the_past(sim):
    sim.schedule("hourly", cron="0 * * * *", start="2020-01-01", missed="all")
    sim.send_request(requests.PauseSchedule("hourly"))
    sim.move_clock("2027-01-04T05:10")
    sim.send_request(requests.ResumeSchedule("hourly"))
    sim.move_clock("2027-01-04T06:00")
    assert sim.list_slots("hourly") == [("01-04 06:00", "Running")]


def test_a_one_off_time_runs_however_late(sim):
    sim.create("once", "2027-01-04T01:00")
    sim.move_clock("2029-01-01T00:00")
    assert sim.list_started_ids() == ["once"]


def test_repeat_count_ends_the_schedule(sim):
    sim.schedule("twice", cron="0 * * * *", repeat_count=2)
    run_through(sim, "2027-01-04T01:00", "2027-01-04T02:00", "2027-01-04T03:00")
    assert len(sim.list_runs("twice")) == 2
    assert not sim.scheduler.has_pending_work


def test_retries_back_off_and_keep_the_slots_date(sim):
    sim.schedule("late", at="23:59", retries=2, retry_delay=100)
    sim.move_clock("2027-01-04T23:59")
    for attempts, delay in ((1, 100), (2, 200)):
        sim.fail("late")
        sim.simulate_crash()
        sim.move_clock(delay - 1)
        assert len(sim.list_started_ids()) == attempts
        sim.move_clock(1)
    sim.fail("late")
    assert [(task.attempt, str(task.date)) for task in sim.pool.started] == [(n, "2027-01-04") for n in (1, 2, 3)]
    assert (sim.get_run("late").state, sim.list_notifications()) == ("Error", [("late", "Error")])


def test_scheduling_again_keeps_history_and_the_paused_flag(sim):
    assert sim.schedule("eod", at="01:00").change == "new"
    run_through(sim, "2027-01-04T01:00")
    sim.send_request(requests.PauseSchedule("eod"))
    assert sim.schedule("eod", at="01:00").change == "unchanged"
    updated = sim.schedule("eod", at="02:00")
    assert (updated.change, updated.view.job.paused, updated.view.job.run_count) == ("updated", True, 1)


def test_a_job_from_another_directory_is_replaced_only_by_force(sim):
    sim.schedule("eod", at="01:00")
    elsewhere = msgspec.structs.replace(
        PROGRAM, environment=msgspec.structs.replace(PROGRAM.environment, directory="/x")
    )
    with pytest.raises(Error, match="another directory, /project"):
        sim.schedule("eod", at="01:00", program=elsewhere)
    assert sim.schedule("eod", at="01:00", program=elsewhere, if_taken="force").change == "updated"


def test_a_duplicate_name_gets_a_suffix_only_while_its_schedule_exists(sim):
    names = [sim.schedule("eod", at="01:00", if_taken="suffix").view.job.name for _ in range(4)]
    assert names == ["eod", "eod20270104", "eod20270104000", "eod20270104001"]
    sim.send_request(requests.DeleteJob("eod"))
    assert sim.schedule("eod", at="01:00", if_taken="suffix").view.job.name == "eod"


def test_an_added_holiday_takes_effect_without_rescheduling(sim):
    sim.schedule("eod", at="17:00", calendar="XNYS")
    add_holidays(sim.home.path, "XNYS", [parse_date("2027-01-04", "day")])
    run_through(sim, "2027-01-04T17:00", "2027-01-05T17:00")
    assert sim.list_slots("eod") == [("01-05 17:00", "Finished")]


def test_a_purged_slot_never_fires_again(sim):
    sim.schedule("eod", at="01:00")
    run_through(sim, "2027-01-04T01:00", "2027-01-04T03:00")
    assert sim.send_request(requests.Purge(parse_instant("2027-01-05"))) == 1
    sim.simulate_crash()
    run_through(sim, "2027-01-04T00:30", "2027-01-04T01:00", "2027-01-04T02:00")
    day = parse_date("2027-01-04", "day")
    assert (sim.list_runs("eod"), sim.send_request(requests.StartBackfill("eod", day, day)).slots) == ([], [])
