"""Who is notified of what, and how often."""

from datetime import date

import pytest
from simulation import Simulation, parse_instant

from jobdsl.scheduling import requests
from jobdsl.scheduling.states import Failure, State

OPS, DESK = "ops@example.com", "desk@example.com"
URL = "jsons://hooks.example.com/T0KEN-OF-THE-DESK"


def list_notifications(sim):
    return sim.scheduler.handle_request(requests.ListNotifications())


def list_subjects(sim, address=OPS):
    return [
        notification.subject.removeprefix("[jobdsl] ")
        for notification in list_notifications(sim)
        if address in notification.email
    ]


def rerun_job(sim, name, day, **options):
    return sim.send_request(
        requests.StartBackfill(name, date(2027, 1, day), date(2027, 1, day), repeat=True, **options)
    )


@pytest.fixture
def delivering_sim(tmp_path):
    """A simulation whose notifications become delivery runs."""
    simulation = Simulation(tmp_path / "home", workers=1, delivers=True)
    yield simulation
    simulation.close()


def test_incidents_go_to_alert_and_good_reports_to_email(sim):
    sim.schedule("pnl", at="01:00", alert=OPS, email=DESK, retries=1)
    sim.move_clock("2027-01-04T01:00")
    sim.fail("pnl")
    assert list_notifications(sim) == []
    sim.move_clock(10)
    sim.fail("pnl")
    sim.simulate_crash()
    assert "jobdsl rerun pnl --date 2027-01-04`" in list_notifications(sim)[0].next_step
    for day in (5, 6):
        sim.move_clock(f"2027-01-0{day}T01:00")
        sim.finish_all()
    assert list_subjects(sim) == ["pnl: Error for 2027-01-04", "pnl: Recovered for 2027-01-05"]
    assert list_subjects(sim, DESK) == ["pnl: Finished for 2027-01-05", "pnl: Finished for 2027-01-06"]


@pytest.mark.parametrize("option", ["alert", "email"])
def test_missed_skipped_and_blocked_slots_send_alerts(sim, option):
    sim.schedule("missed", at="01:00", missed="skip", **{option: OPS})
    sim.schedule("skipped", at="02:00,02:10,02:20", **{option: OPS})
    sim.schedule("blocked", at="02:15", after="absent", deadline="2m", **{option: OPS})
    for time in ("02:00", "02:10", "02:15", "02:20"):
        sim.move_clock(f"2027-01-04T{time}")
    assert list_subjects(sim) == [
        f"{event.lower()}: {event} for 2027-01-04" for event in ("Missed", "Skipped", "Blocked")
    ]
    assert sim.get_run("blocked").failure == "blocked"


def test_the_success_of_an_earlier_slot_is_no_recovery(sim):
    sim.schedule("pnl", at="01:00,01:10,01:20", alert=OPS)
    sim.move_clock("2027-01-04T01:00")
    sim.move_clock("2027-01-04T01:10")
    sim.finish_all()
    sim.send_request(requests.StartBackfill("pnl", date(2026, 12, 1), date(2026, 12, 1)))
    sim.finish_all()
    assert list_subjects(sim) == ["pnl: Skipped for 2027-01-04"]
    assert "jobdsl backfill pnl --from 2027-01-04 --until 2027-01-04" in list_notifications(sim)[0].next_step
    sim.move_clock("2027-01-04T01:20")
    sim.finish_all()
    assert list_subjects(sim)[1:] == ["pnl: Recovered for 2027-01-04"]


def test_a_frequent_job_is_recovered_by_one_run(sim):
    sim.move_clock("2027-01-04T12:00")
    sim.schedule("poll", cron="* * * * *")
    sim.move_clock(60)
    sim.fail("poll")
    assert "`jobdsl trigger poll --date 2027-01-04`" in list_notifications(sim)[0].next_step


def test_one_failure_in_a_pipeline_is_one_alert_for_each_person(sim):
    sim.schedule("load", at="01:00", alert=OPS)
    sim.schedule("factors", after="load", alert=OPS, due="02:00", deadline="03:00")
    sim.schedule("report", after="factors", alert=[OPS, DESK], due="02:00", deadline="03:00")
    sim.move_clock("2027-01-04T01:00")
    sim.fail("load")
    assert "jobdsl rerun load --date 2027-01-04 --downstream" in list_notifications(sim)[-1].next_step
    for time in ("02:00", "03:00"):
        sim.move_clock(f"2027-01-04T{time}")
    assert (list_subjects(sim), list_subjects(sim, DESK)) == (
        ["load: Error for 2027-01-04"],
        ["report: Blocked for 2027-01-04"],
    )
    rerun_job(sim, "load", 4, downstream=True)
    sim.fail(sim.list_started_ids()[-1])
    assert list_subjects(sim) == ["load: Error for 2027-01-04"] * 2
    rerun_job(sim, "load", 4, downstream=True)
    sim.finish_all()
    assert list_subjects(sim)[2:] == ["load: Recovered for 2027-01-04"]
    assert list_subjects(sim, DESK)[-1] == "report: Recovered for 2027-01-04"


def test_a_rerun_recovers_a_pipeline_whose_middle_still_waits_and_whose_end_expired(sim):
    sim.schedule("load", at="01:00")
    sim.schedule("factors", after="load")
    sim.schedule("report", after="factors", deadline="1h")
    sim.move_clock("2027-01-04T01:00")
    sim.fail("load")
    sim.move_clock("2027-01-04T03:00")
    rerun_job(sim, "load", 4, downstream=True)
    sim.finish_all()
    assert [run.state for run in sim.list_runs("report")] == ["Error", "Finished"]
    expired = next(
        notification
        for notification in list_notifications(sim)
        if (notification.name, notification.event) == ("report", "Error")
    )
    assert expired.next_step == "To run it after load: `jobdsl rerun load --date 2027-01-04 --downstream`."


def test_the_followers_of_a_missed_slot_miss_it_too(sim):
    sim.schedule("load", at="01:00", alert=OPS)
    sim.schedule("report", after="load", alert=[OPS, DESK])
    sim.move_clock("2027-01-06T09:00")
    assert (list_subjects(sim), list_subjects(sim, DESK)) == (
        ["load: Missed for 2027-01-06"],
        ["report: Missed for 2027-01-06"],
    )
    assert "backfill load --from 2027-01-04 --until 2027-01-06 --downstream" in list_notifications(sim)[0].next_step
    assert sim.send_request(requests.GetJob("report")).outcome == "Missed"


def test_a_rerun_reaches_a_follower_with_a_schedule_of_its_own(sim):
    sim.schedule("load", at="01:00")
    sim.schedule("report", at="02:00", after="load", deadline="10m")
    sim.move_clock("2027-01-04T01:00")
    sim.fail("load")
    sim.move_clock("2027-01-04T02:00")
    sim.move_clock("2027-01-04T03:00")
    assert rerun_job(sim, "load", 4, downstream=True).followers == ["report"]
    sim.finish_all()
    assert sim.list_slots("report") == [("01-04 02:00", "Error"), ("01-04 02:00", "Finished")]


@pytest.mark.parametrize("due", ["90m", "00:30"])
@pytest.mark.parametrize("status_text", ["still running", "waiting for the file", "suspended"])
def test_due_alerts_once_and_does_not_stop_the_run(sim, tmp_path, due, status_text):
    sim.schedule("pnl", at="23:00", due=due, alert=OPS, wait_for=tmp_path / "px" if "file" in status_text else None)
    if status_text == "suspended":
        sim.send_request(requests.SuspendQueue())
    sim.move_clock("2027-01-04T23:00")
    sim.move_clock("2027-01-05T00:29:59")
    assert list_subjects(sim) == []
    sim.move_clock(1)
    sim.scheduler.commit()
    sim.simulate_crash()
    (tmp_path / "px").touch()
    sim.send_request(requests.ResumeQueue())
    sim.move_clock(20)
    sim.move_clock(20)
    sim.finish("pnl")
    assert list_subjects(sim) == ["pnl: Late for 2027-01-04", "pnl: Recovered for 2027-01-04"]
    assert status_text in list_notifications(sim)[0].message


def test_a_submitted_run_can_be_late_and_recover(sim):
    sim.submit("adhoc", due="10m", alert=OPS)
    sim.move_clock(600)
    sim.finish("adhoc")
    assert list_subjects(sim) == ["adhoc: Late for 2027-01-04", "adhoc: Recovered for 2027-01-04"]


def test_due_is_silent_about_a_run_that_has_ended_or_is_for_the_past(sim):
    sim.schedule("pnl", at="01:00", due="1m", alert=OPS)
    sim.move_clock("2027-01-04T01:00")
    sim.finish("pnl")
    rerun_job(sim, "pnl", 3)
    sim.move_clock(3600)
    assert list_subjects(sim) == []


def test_a_failed_check_sends_no_report_and_releases_no_follower(sim):
    sim.schedule("load", at="01:00", alert=OPS, email=DESK)
    sim.schedule("report", after="load")
    sim.move_clock("2027-01-04T01:00")
    sim.pool.end(sim.get_run("load").number, State.ERROR, failure=Failure.CHECK, has_value=True)
    sim.run_step()
    assert (list_subjects(sim), list_subjects(sim, DESK)) == (["load: Error (check failed) for 2027-01-04"], [])
    assert sim.list_started_ids() == ["load"]


def test_the_failed_items_of_a_map_are_one_alert_and_two_submissions_are_two(sim):
    sim.submit("items", count=3, alert=OPS)
    sim.submit("items", alert=OPS)
    while sim.pool.running:
        sim.fail(next(iter(sim.pool.running.values())).id)
    assert [notification.count for notification in list_notifications(sim) if OPS in notification.email] == [3, 1]


def test_a_backfill_alerts_once_if_any_run_failed(sim):
    sim.schedule("load", at="01:00", alert=OPS)
    for run_id in sim.send_request(requests.StartBackfill("load", date(2026, 12, 1), date(2026, 12, 3))).runs:
        sim.fail(run_id)
    assert list_subjects(sim) == ["load: Backfill"]


def test_only_the_notifications_that_are_named_are_marked_read(sim):
    for name in ("a", "b"):
        sim.fail(sim.submit(name))
    sim.send_request(requests.MarkRead(numbers=(list_notifications(sim)[1].number,)))
    assert [notification.name for notification in sim.send_request(requests.ListNotifications(unread=True))] == ["a"]


def test_an_alert_waits_for_no_worker_and_for_no_report(delivering_sim):
    for _ in range(5):
        delivering_sim.finish(delivering_sim.submit("good", email=DESK))
    delivering_sim.submit("bad", alert=OPS)
    delivering_sim.submit("hog", count=3)
    delivering_sim.fail("bad")
    running = [(task.name, task.role) for task in delivering_sim.pool.running.values()]
    assert sorted(running) == [("bad", "delivery"), ("good", "delivery"), ("good", "delivery"), ("hog", "body")]


def test_a_url_is_kept_out_of_the_store(delivering_sim):
    defined = delivering_sim.schedule("pnl", at="01:00", alert=URL)
    assert delivering_sim.schedule("pnl", at="01:00", alert=defined.view.job.options.alert).change == "unchanged"
    assert delivering_sim.schedule("pnl", at="01:00", alert=URL).change == "unchanged"
    delivering_sim.move_clock("2027-01-04T01:00")
    delivering_sim.fail("pnl")
    delivering_sim.scheduler.checkpoint()
    assert len(list_notifications(delivering_sim)[0].undelivered) == 1
    matching_paths = [
        path for path in delivering_sim.home.path.rglob("*") if path.is_file() and b"T0KEN" in path.read_bytes()
    ]
    assert [path.parent.name for path in matching_paths] == ["alert-urls"]
    for is_retained in (True, False):
        delivering_sim.send_request(requests.Purge(2**56))
        assert matching_paths[0].exists() == is_retained
        delivering_sim.finish_all()
        delivering_sim.schedule("pnl", at="01:00")


def test_an_alert_may_be_a_variable_of_the_home(delivering_sim):
    assert "has no recipient" in delivering_sim.schedule("pnl", alert="${ON_CALL}").notices[0]
    delivering_sim.fail(delivering_sim.send_request(requests.Trigger("pnl")))
    assert "$ON_CALL has no recipient" in list_notifications(delivering_sim)[0].delivery_error
    delivering_sim.home.env_file.write_text(f"ON_CALL={OPS}\n")
    delivering_sim.fail(delivering_sim.send_request(requests.Trigger("pnl")))
    assert list_subjects(delivering_sim) == ["pnl: Error for 2027-01-04"]


def test_a_refused_delivery_is_not_tried_again_and_says_why(delivering_sim):
    delivering_sim.fail(delivering_sim.submit("bad", alert=OPS))
    delivering_sim.pool.end(
        *delivering_sim.pool.running, State.ERROR, error="550 no such user", failure=Failure.REFUSED
    )
    delivering_sim.move_clock(3600)
    assert (
        list_notifications(delivering_sim)[0].delivery_error,
        delivering_sim.send_request(requests.Redeliver()),
    ) == (
        "550 no such user",
        0,
    )
    assert not delivering_sim.pool.running


def test_a_follower_of_two_missed_jobs_alerts_once(sim):
    sim.schedule("fx", at="01:00")
    sim.schedule("load", at="02:00")
    sim.schedule("risk", after=["fx", "load"], alert=OPS)
    sim.move_clock("2027-01-04T09:00")
    assert list_subjects(sim) == ["risk: Missed for 2027-01-04"]


def test_a_pause_does_not_hide_the_slots_that_were_missed_before_it(sim):
    sim.schedule("load", at="01:00", alert=OPS)
    sim.clock.now = parse_instant("2027-01-06T01:30")
    sim.send_request(requests.PauseSchedule("load"))
    sim.send_request(requests.ResumeSchedule("load"))
    assert [(run.state, run.slots) for run in sim.list_runs()] == [("Missed", 3)]
    assert list_subjects(sim) == ["load: Missed for 2027-01-06"]
