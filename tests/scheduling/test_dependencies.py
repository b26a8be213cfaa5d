from datetime import date

import pytest
from simulation import parse_instant

from jobdsl import Error
from jobdsl.api.parameters import pack_parameters
from jobdsl.scheduling import requests


def list_states(sim, name):
    return [(run.date.day, run.state.value) for run in sim.list_runs(name)]


def start_backfill(sim, name, first, last, **options):
    return sim.send_request(requests.StartBackfill(name, date(2026, 12, first), date(2026, 12, last), **options))


@pytest.fixture
def pipeline(sim):
    sim.schedule("load", at="01:00")
    sim.schedule("factors", after="load")
    sim.schedule("report", after=["load", "factors"])
    return sim


def test_followers_run_in_order_for_the_same_date(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    assert pipeline.get_run("report").held_by == "waiting for load, factors to succeed for 2027-01-04"
    pipeline.simulate_crash()
    pipeline.finish_all()
    assert (pipeline.list_started_ids(), pipeline.list_notifications()) == (["load", "factors", "report"], [])


def test_yesterdays_success_does_not_count_and_a_rerun_releases(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.finish_all()
    pipeline.move_clock("2027-01-05T01:00")
    pipeline.fail(pipeline.list_started_ids()[-1])
    assert list_states(pipeline, "factors") == [(4, "Finished"), (5, "Queued")]
    assert {("load", "Error"), ("factors", "Blocked")} <= set(pipeline.list_notifications())
    pipeline.send_request(requests.StartBackfill("load", date(2027, 1, 5), date(2027, 1, 5), repeat=True))
    pipeline.finish_all()
    assert list_states(pipeline, "report") == [(4, "Finished"), (5, "Finished")]


def test_a_run_still_blocked_at_the_next_slot_fails(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.fail("load")
    pipeline.move_clock("2027-01-05T01:00")
    assert list_states(pipeline, "factors") == [(4, "Error"), (5, "Queued")]
    assert (pipeline.get_run("factors").failure, "load" in pipeline.get_run("factors").error) == ("blocked", True)


def test_a_cycle_is_refused(pipeline):
    with pytest.raises(Error, match="cycle: load after factors after load"):
        pipeline.schedule("load", at="01:00", after="factors")


def test_a_file_must_be_there_and_have_stopped_growing(sim, tmp_path):
    sim.schedule("load", at="01:00", wait_for=tmp_path / "{date}.csv")
    sim.move_clock("2027-01-04T01:00")
    for text in ("a", "ab", "abc"):
        assert sim.list_started_ids() == []
        (tmp_path / "2027-01-04.csv").write_text(text)
        sim.move_clock(20)
    sim.move_clock(20)
    assert sim.list_started_ids() == ["load"]


@pytest.mark.parametrize("deadline", ["2h", "03:00"])
def test_a_missing_file_fails_at_the_deadline(sim, tmp_path, deadline):
    sim.schedule("load", at="01:00", wait_for=tmp_path / "never.csv", deadline=deadline)
    for time, state in (("01:00", "Queued"), ("02:59", "Queued"), ("03:00", "Error")):
        sim.move_clock(f"2027-01-04T{time}")
        assert sim.get_run("load").state == state
    assert sim.list_notifications() == [("load", "Error")]


def test_a_backfill_runs_what_has_not_succeeded_oldest_first(pipeline):
    assert len(start_backfill(pipeline, "load", 1, 3, dry_run=True).slots) == 3
    first, second, third = start_backfill(pipeline, "load", 1, 3).runs
    assert start_backfill(pipeline, "load", 1, 3).runs == []
    pipeline.finish(first)
    pipeline.simulate_crash()
    pipeline.fail(second)
    pipeline.finish(third)
    assert (pipeline.list_runs("factors"), pipeline.list_notifications()) == ([], [("load", "Backfill")])
    start_backfill(pipeline, "load", 1, 3, downstream=True)
    pipeline.finish_all()
    assert list_states(pipeline, "load")[3:] == [(2, "Finished")]
    assert list_states(pipeline, "report") == [(1, "Finished"), (2, "Finished"), (3, "Finished")]
    assert start_backfill(pipeline, "load", 1, 3, downstream=True).runs == []


def test_a_backfill_stops_if_the_job_never_reads_its_date(pipeline):
    plan = start_backfill(pipeline, "load", 1, 3)
    pipeline.finish(plan.runs[0], read_date=False)
    assert list_states(pipeline, "load") == [(1, "Finished"), (2, "Cancelled"), (3, "Cancelled")]
    assert "never read its date" in pipeline.send_request(requests.GetBackfill(plan.key)).stopped
    pipeline.finish(start_backfill(pipeline, "load", 1, 3, force=True).runs[0], read_date=False)
    assert list_states(pipeline, "load")[3:] == [(2, "Finished"), (3, "Running")]


def test_a_backfill_goes_parallel_after_its_first_run_if_overlap_is_allowed(sim):
    sim.schedule("load", at="01:00", overlap="allow")
    sim.finish(start_backfill(sim, "load", 1, 3).runs[0])
    assert list_states(sim, "load") == [(1, "Finished"), (2, "Running"), (3, "Running")]


def test_a_long_backfill_of_a_blocked_job_fails_at_once(pipeline):
    plan = pipeline.send_request(requests.StartBackfill("factors", date(2020, 1, 1), date(2020, 3, 1)))
    assert pipeline.send_request(requests.GetBackfill(plan.key)).failed == 61


def test_a_backfill_goes_by_day_after_the_times_have_moved(sim):
    sim.schedule("load", at="09:00,17:00")
    runs = start_backfill(sim, "load", 1, 2).runs
    for run_id in runs:
        if run_id == runs[2]:
            sim.fail(run_id)
        else:
            sim.finish(run_id)
    sim.send_request(requests.Purge(parse_instant("2030-01-01")))
    sim.schedule("load", at="09:30,17:30")
    expected_slots = [parse_instant(f"2026-12-{time}") for time in ("02T09:30", "03T09:30", "03T17:30")]
    assert start_backfill(sim, "load", 1, 3).slots == expected_slots
    sim.schedule("load", at="18:00")
    assert start_backfill(sim, "load", 1, 3).slots == []


def test_the_previous_run_goes_by_date(sim):
    sim.schedule("load", at="01:00")
    (newer,) = start_backfill(sim, "load", 20, 20).runs
    sim.finish(newer)
    oldest, failed, older = start_backfill(sim, "load", 1, 3).runs
    sim.finish(oldest)
    sim.fail(failed)
    sim.finish(older)
    sim.finish(sim.send_request(requests.Trigger("load", pack_parameters({"book": "fx"}))))
    sim.move_clock("2027-01-04T01:00")
    previous = [
        sim.send_request(requests.GetPreviousRun(run_id)) for run_id in (oldest, older, sim.list_started_ids()[-1])
    ]
    assert [run and run.id for run in previous] == [None, oldest, newer]


@pytest.mark.parametrize(
    ("pattern", "calendar", "matched"),
    [
        ("px_{previous}_*.csv", None, ["px_2027-01-01_a.csv"]),
        ("px_{previous}_?.csv", "XNYS", ["px_2026-12-31_a.csv", "px_2026-12-31_b.csv"]),
        ("{previous:yyyy/MM}/*{previous:yyyyMMdd}[ab].csv", "XNYS", ["2026/12/20261231a.csv"]),
        ("**/{yyyyMMdd}*", None, ["2027/01/20270104.csv"]),
    ],
)
def test_a_pattern_takes_wildcards_and_the_previous_trading_day(sim, tmp_path, pattern, calendar, matched):
    directory = tmp_path / "vendor [new]"
    sim.schedule("load", at="01:00", calendar=calendar, wait_for=directory / pattern)
    sim.move_clock("2027-01-04T01:00")
    for name in ("px_2026-12-30_a.csv", "px_2027-01-04_a.csv", "2027/01/.20270104.csv.part", *matched):
        assert sim.list_started_ids() == []
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text("px")
        sim.move_clock(20)
    sim.move_clock(20)
    assert (sim.list_started_ids(), sim.get_run("load").files) == (
        ["load"],
        tuple(str(directory / name) for name in matched),
    )


@pytest.mark.parametrize("later", ["17:00", "23:30"])
def test_a_follower_of_two_leaders_waits_for_the_later_one(sim, later):
    sim.schedule("fx", at="17:00")
    sim.schedule("load", at=later)
    sim.schedule("factors", after="load")
    sim.schedule("risk", after=["fx", "factors"])
    for time in ("17:00", later):
        sim.move_clock(f"2027-01-04T{time}")
        sim.finish_all()
    assert (list_states(sim, "risk"), sim.list_notifications()) == ([(4, "Finished")], [])


@pytest.mark.parametrize("fails", [False, True])
def test_a_diamond_is_blocked_only_by_a_real_failure(sim, fails):
    sim.schedule("load", at="01:00")
    sim.schedule("bars", after="load")
    sim.schedule("clean", after="load")
    sim.schedule("factors", after="clean")
    sim.schedule("pnl", after=["bars", "factors"])
    sim.move_clock("2027-01-04T01:00")
    assert sim.list_notifications() == []
    if fails:
        sim.fail("load")
        notifications = sim.send_request(requests.ListNotifications())
        assert [notification.event for notification in notifications] == ["Error", *["Blocked"] * 4]
        assert all("rerun load " in notification.next_step for notification in notifications)
        sim.send_request(
            requests.StartBackfill("load", date(2027, 1, 4), date(2027, 1, 4), repeat=True, downstream=True)
        )
    sim.finish_all()
    assert (list_states(sim, "pnl"), sim.list_started_ids()[-1]) == ([(4, "Finished")], "pnl")


def test_catching_up_blocks_no_follower_of_two_leaders(sim):
    sim.schedule("fx", at="01:00")
    sim.schedule("load", at="01:10")
    sim.schedule("risk", after=["fx", "load"])
    sim.move_clock("2027-01-06T01:20")
    sim.finish_all()
    assert (6, "Finished") in list_states(sim, "risk")
    assert {event for _, event in sim.list_notifications()} == {"Missed"}


def test_a_failure_after_a_success_of_the_same_day_releases_no_follower(pipeline):
    pipeline.move_clock("2027-01-04T01:00")
    pipeline.finish_all()
    pipeline.fail(pipeline.send_request(requests.Trigger("load")))
    assert list_states(pipeline, "factors") == [(4, "Finished"), (4, "Queued")]
    assert "rerun load " in pipeline.send_request(requests.ListNotifications())[-1].next_step
    pipeline.send_request(requests.Trigger("load"))
    pipeline.finish_all()
    assert list_states(pipeline, "report") == [(4, "Finished")] * 2


def test_a_follower_that_is_still_running_runs_again_for_the_next_slot(sim):
    sim.schedule("load", at="01:00,01:30")
    sim.schedule("report", after="load")
    sim.move_clock("2027-01-04T01:00")
    sim.finish("load")
    sim.move_clock("2027-01-04T01:30")
    sim.finish(sim.list_started_ids()[-1])
    assert sim.list_slots("report") == [("01-04 01:00", "Running"), ("01-04 01:30", "Queued")]
    sim.finish_all()
    assert ([state for _, state in sim.list_slots("report")], sim.list_notifications()) == (["Finished"] * 2, [])


def test_a_paused_job_in_the_middle_blocks_at_once(sim):
    sim.schedule("load", at="02:00")
    sim.schedule("factors", after="load")
    sim.schedule("report", at="01:00", after="factors")
    sim.send_request(requests.PauseSchedule("factors"))
    sim.move_clock("2027-01-04T01:00")
    assert sim.list_notifications() == [("report", "Blocked")]


def test_a_broken_link_does_not_hide_the_other_matches(sim, tmp_path):
    (tmp_path / "a.csv").symlink_to("gone")
    (tmp_path / "b.csv").write_text("px")
    sim.schedule("load", at="01:00", wait_for=tmp_path / "*.csv")
    sim.move_clock("2027-01-04T01:00")
    sim.move_clock(20)
    assert sim.get_run("load").files == (str(tmp_path / "b.csv"),)


def test_a_wait_is_blocked_unless_the_predecessor_is_active_or_about_to_start(pipeline):
    run_id = pipeline.send_request(requests.Trigger("factors"))
    waits = [pipeline.send_request(requests.ExplainWait(name)) for name in (run_id, "report")]
    assert [(wait.is_blocked, "trigger load " in wait.next_step) for wait in waits] == [(True, True)] * 2
    for time in ("00:59:30", "01:00"):
        pipeline.move_clock(f"2027-01-04T{time}")
        assert not pipeline.send_request(requests.ExplainWait("report")).is_blocked
    pipeline.fail("load")
    assert pipeline.send_request(requests.ExplainWait("report")).is_blocked


@pytest.mark.parametrize("when", [{}, {"at": "17:00"}])
def test_a_rerun_repeats_a_triggered_run(sim, when):
    sim.schedule("load", **when)
    sim.schedule("report", after="load")
    rerun = requests.StartBackfill("load", date(2027, 1, 4), date(2027, 1, 4), repeat=True, downstream=True)
    with pytest.raises(Error, match="jobdsl trigger load --date 2027-01-04"):
        sim.send_request(rerun)
    run_id = sim.send_request(requests.Trigger("load"))
    assert "is still running" in sim.send_request(rerun).notices[0]
    sim.fail(run_id)
    assert sim.send_request(rerun).released == ["report"]
    sim.finish_all()
    assert (sim.send_request(requests.GetJob("load")).outcome, list_states(sim, "report")) == (
        "Finished",
        [(4, "Finished")],
    )
