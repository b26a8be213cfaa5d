"""Schedules resume from the corrected time after a clock that was ahead steps back."""

import pytest

from jobdsl.scheduling import requests


def run_slots(sim, *times):
    for time in times:
        sim.move_clock(time)
        sim.finish_all()


def list_finished_slots(sim):
    return [slot for slot, state in sim.list_slots("daily") if state == "Finished"]


@pytest.mark.parametrize("restarts", [False, True])
def test_a_schedule_resumes_and_repeats_no_slot_that_ran(sim, restarts):
    sim.schedule("daily", at="01:00")
    run_slots(sim, "2027-01-07T01:00", "2027-01-08T01:00")
    if restarts:
        sim.scheduler.commit()
        sim.simulate_crash()
    sim.move_clock("2027-01-04T00:10")
    assert sim.list_notifications()[-1] == ("daily", "Problem")
    run_slots(sim, *(f"2027-01-{day:02}T01:00" for day in range(4, 10)))
    assert list_finished_slots(sim) == [f"01-{day:02} 01:00" for day in (7, 8, 4, 5, 6, 9)]
    assert sim.send_request(requests.GetRun("daily", latest=True)).date.day == 9


def test_slots_that_ran_early_are_not_counted_as_missed(sim):
    sim.schedule("daily", at="01:00")
    run_slots(sim, "2027-01-07T01:00", "2027-01-04T00:10")
    run_count = len(sim.list_runs("daily"))
    run_slots(sim, "2027-01-09T12:00")
    assert [(run.state, run.slots) for run in sim.list_runs("daily")[run_count:]] == [("Missed", 3), ("Missed", 2)]


def test_a_retry_does_not_wait_for_the_wrong_time(sim):
    sim.move_clock("2028-01-04T00:00")
    run_id = sim.submit("flaky", retries=1, retry_delay=30)
    sim.fail(run_id)
    sim.move_clock("2027-01-04T00:00")
    assert sim.get_run(run_id).state == "Queued"
    sim.move_clock(31)
    assert sim.get_run(run_id).state == "Running"


def test_a_small_step_sends_no_alert(sim):
    sim.schedule("daily", at="01:00")
    run_slots(sim, "2027-01-04T01:00", "2027-01-04T00:59:30", "2027-01-04T01:00")
    assert (list_finished_slots(sim), sim.list_notifications()) == (["01-04 01:00"], [])
