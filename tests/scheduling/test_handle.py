import pytest
from simulation import parse_instant

from jobdsl import Error, NotFound
from jobdsl.scheduling import requests
from jobdsl.scheduling.states import State

LATER = parse_instant("2027-01-05T00:00")


def test_the_statuses_of_a_job(sim):
    sim.pool.workers = 0
    key = sim.create("watch", "2027-01-04T01:00", priority=7)
    seen = [sim.get_status(key)]
    sim.move_clock("2027-01-04T01:00")
    seen.append(sim.get_status(key))
    sim.pool.workers = 1
    sim.run_step()
    seen.append(sim.get_status(key))
    sim.send_request(requests.Reschedule(key, LATER), run="watch")
    sim.simulate_crash()
    sim.finish("watch")
    seen.append(sim.get_status(key))
    sim.move_clock("2027-01-05T00:00")
    assert sim.pool.started[-1].options.priority == 4
    sim.fail(sim.list_started_ids()[-1])
    seen.append(sim.get_status(key))
    sim.send_request(requests.DeleteJob(key, after_run=True))
    assert [*seen, sim.get_status(key)] == ["New", "Queued", "Running", "Rescheduled", "Error", "Deleted"]
    sim.send_request(requests.Purge(parse_instant("2030-01-01")))
    with pytest.raises(NotFound):
        sim.get_status(key)


def test_a_reschedule_is_lost_with_a_failed_run_unless_committed(sim):
    for name, commits in (("lost", False), ("kept", True)):
        key = sim.create(name)
        sim.send_request(requests.Reschedule(key, LATER), run=name)
        if commits:
            sim.send_request(requests.CommitJob(key, reschedule_at=LATER), run=name)
        sim.fail(name)
    assert (sim.get_status("lost"), sim.get_status("kept")) == ("Error", "Rescheduled")


def test_reschedule_needs_a_future_time(sim):
    with pytest.raises(Error, match="in the future"):
        sim.send_request(requests.Reschedule(sim.create("job"), sim.clock.now))


def test_remove_takes_effect_when_the_run_ends(sim):
    sim.schedule("eod", at="01:00")
    sim.move_clock("2027-01-04T01:00")
    sim.send_request(requests.DeleteJob("eod", after_run=True), run="eod")
    assert len(sim.send_request(requests.ListJobs("eod"))) == 1
    sim.finish("eod")
    assert (sim.send_request(requests.ListJobs("eod")), sim.scheduler.has_pending_work) == ([], False)


def test_one_racer_is_unique_and_its_death_frees_the_claim(sim):
    sim.pool.workers = 50
    keys = [sim.create("racer") for _ in range(50)]
    runs = sim.list_started_ids()

    def reserve_time(number):
        return sim.send_request(requests.Reschedule(keys[number], LATER, only_if_unique=True), run=runs[number])

    assert [reserve_time(number) for number in range(50)] == [True] + [False] * 49
    sim.simulate_crash()
    assert not reserve_time(1)
    sim.fail(runs[0])
    assert reserve_time(1)
    with pytest.raises(Error, match=f"50 jobs are named 'racer'.*{keys[0]}"):
        sim.get_status("racer")


def test_an_oversized_payload_leaves_the_stored_one(sim):
    key = sim.create("job")
    sim.send_request(requests.CommitJob(key, b"first"))
    sim.send_request(requests.CommitJob(key, b"second"))
    with pytest.raises(Error, match="16 MB"):
        sim.send_request(requests.CommitJob(key, bytes(16 * 2**20 + 1)))
    sim.simulate_crash()
    assert sim.send_request(requests.GetPayload(key)) == b"second"


@pytest.mark.parametrize("host_dies", [False, True])
def test_a_run_that_began_as_its_job_was_removed_is_not_called_cancelled(sim, host_dies):
    sim.schedule("job", overlap="allow")
    first = sim.send_request(requests.Trigger("job"))
    sim.send_request(requests.DeleteJob("job", after_run=True), run=first)
    sim.pool.end(sim.get_run(first).number, State.FINISHED)
    second = sim.scheduler.handle_request(requests.Trigger("job"))
    sim.scheduler.dispatch()
    if host_dies:
        sim.simulate_crash()
    sim.run_step()
    assert (sim.list_started_ids(), sim.get_run(second).state) == ([first, second], "Running")
