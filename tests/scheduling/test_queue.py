import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import PROGRAM, Simulation, parse_instant

from jobdsl import Refused
from jobdsl.scheduling import requests
from jobdsl.scheduling.ids import RunIds
from jobdsl.scheduling.record_repair import RecordRepair
from jobdsl.scheduling.records import Options
from jobdsl.triggers import parse_date


def test_higher_priority_first_then_first_come(sim):
    sim.pool.workers = 1
    for name, priority in (("blocker", 4), ("low", 0), ("mid1", 4), ("high", 9), ("mid2", 4), ("raised", 1)):
        sim.submit(name, priority=priority)
    sim.send_request(requests.SetPriority("raised", 6))
    sim.move_clock(3600)
    sim.finish_all()
    assert sim.list_started_ids() == ["blocker", "high", "raised", "mid1", "mid2", "low"]
    assert sim.get_run("high").options.priority == 8


def test_priority_0_starts_within_90_seconds_of_a_flood(sim):
    sim.pool.workers = 1
    sim.submit("flood", priority=8, count=200)
    sim.submit("meek", priority=0)
    for _ in range(90):
        sim.finish(sim.list_started_ids()[-1])
        sim.move_clock(1)
    assert 70 < sim.list_started_ids().index("meek") < 90


def test_a_paused_run_releases_its_worker_and_resumes_at_once(sim):
    sim.pool.workers = 1
    sim.submit("long")
    sim.submit("next")
    sim.send_request(requests.Pause("long"))
    assert sim.list_started_ids() == ["long"]
    sim.confirm_pause("long")
    sim.send_request(requests.Resume("long"))
    assert [run.state for run in sim.list_runs()] == ["Running", "Running"]


def test_ids_of_submissions_survive_a_purge_and_a_restart(sim):
    assert [sim.submit("eod") for _ in range(3)] == ["eod", "eod20270104", "eod20270104000"]
    sim.finish_all()
    sim.send_request(requests.Purge(parse_instant("2030-01-01")))
    sim.simulate_crash()
    assert sim.submit("eod") == "eod20270104001"


class NullStore:
    def load(self, kind, salvage):
        return []

    def put(self, key, record):
        pass


NAMES = st.sampled_from(
    [
        "a",
        "a1",
        "a001",
        "a002",
        "a1000",
        "a20270104",
        "a20270104000",
        "a20270104001",
        "a0",
        "a-20270104-2",
        "a-20270104-",
    ]
)
ALLOCATORS = st.sampled_from([RunIds.allocate_job_run_id, RunIds.allocate_submission_id, RunIds.allocate_dated_id])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(NAMES, ALLOCATORS, st.sampled_from([1, 2, 1100])), max_size=8))
def test_no_id_is_issued_twice(allocations):
    ids, day = RunIds(NullStore(), RecordRepair(NullStore()), lambda name: False), parse_date("2027-01-04", "day")
    issued = [allocate_id(ids, name, day) for name, allocate_id, count in allocations for _ in range(count)]
    assert len(set(issued)) == len(issued)


def list_running_names(sim):
    return sorted(task.name for task in sim.pool.running.values())


@pytest.mark.parametrize("workers", [1, 2])
def test_submitted_runs_never_keep_a_slot_waiting(sim, workers):
    sim.pool.workers = workers
    sim.submit("hog", count=50, priority=8)
    for name in ("first", "second"):
        sim.schedule(name, at="01:00", priority=0)
    sim.move_clock("2027-01-04T01:00")
    assert list_running_names(sim) == ["first", *["hog"] * workers]
    sim.simulate_crash()
    sim.run_step()
    assert list_running_names(sim) == ["first", *["hog"] * workers]
    sim.finish("first")
    assert list_running_names(sim) == [*["hog"] * workers, "second"]
    sim.finish("hog")
    assert list_running_names(sim) == [*["hog"] * (workers - 1), "second"]


def test_a_waiting_slot_gets_the_last_worker_before_another_submitted_run(sim):
    sim.pool.workers = 3
    sim.submit("hog", count=50)
    for name in ("first", "second"):
        sim.schedule(name, at="01:00")
    sim.move_clock("2027-01-04T01:00")
    for run_id in sim.list_started_ids()[:2]:
        sim.finish(run_id)
    assert list_running_names(sim) == ["first", "hog", "second"]


def test_a_job_made_for_a_later_time_is_a_slot_and_one_made_for_now_is_not(sim):
    sim.submit("hog", count=50)
    sim.create("now")
    sim.create("later", "2027-01-04T01:00")
    sim.move_clock("2027-01-04T01:00")
    assert list_running_names(sim) == ["hog", "hog", "later"]


def test_a_cluster_reserves_a_worker_while_a_job_is_scheduled(tmp_path):
    sim = Simulation(tmp_path / "home", workers=3, pool_name="cluster")
    sim.schedule("eod", at="01:00")
    sim.submit("hog", count=50)
    assert list_running_names(sim) == ["hog", "hog"]
    sim.move_clock("2027-01-04T01:00")
    assert list_running_names(sim) == ["eod", "hog", "hog"]
    sim.close()


def test_slots_alone_keep_to_the_number_of_workers(sim):
    for name in "abc":
        sim.schedule(name, at="01:00")
    sim.move_clock("2027-01-04T01:00")
    assert len(list_running_names(sim)) == 2


def start_child(sim, parent):
    request = requests.Submit("child", "", PROGRAM, Options(), [()])
    sim.scheduler.handle_request(request, "", sim.scheduler.accounts.make_run_token(sim.get_run(parent)))
    sim.scheduler.dispatch({sim.get_run(parent).number})


def test_a_slots_child_takes_its_worker_in_a_full_pool(sim):
    sim.submit("hog", count=50)
    sim.schedule("eod", at="01:00")
    sim.move_clock("2027-01-04T01:00")
    start_child(sim, "eod")
    assert list_running_names(sim) == ["child", "eod", "hog", "hog"]


def test_a_waiting_runs_child_starts_before_further_parents(sim):
    sim.submit("parent", count=50, priority=8)
    start_child(sim, "parent")
    assert list_running_names(sim) == ["child", "parent", "parent"]


@pytest.mark.parametrize("cause", ["waiting for a worker", "suspended", "an earlier run"])
def test_a_deadline_ends_any_run_that_still_waits(sim, cause):
    if cause == "suspended":
        sim.send_request(requests.SuspendQueue())
    overlap = "queue" if cause == "an earlier run" else "allow"
    sim.schedule("eod", at="01:00,01:05,01:10", overlap=overlap, deadline="20m")
    for time in ("01:00", "01:05", "01:10", "01:29"):
        sim.move_clock(f"2027-01-04T{time}")
    assert sim.list_runs()[-1].state == "Queued"
    sim.move_clock(60)
    first, _, last = sim.list_runs()
    assert (last.failure, cause in last.error) == ("blocked", True)
    assert first.state == ("Error" if cause == "suspended" else "Running")


def test_a_slot_that_is_caught_up_after_its_deadline_runs_if_it_need_not_wait(sim):
    sim.schedule("eod", at="01:00", deadline="1m")
    sim.move_clock("2027-01-04T01:30")
    assert list_running_names(sim) == ["eod"]


def test_no_retry_starts_after_the_deadline(sim):
    sim.schedule("eod", at="01:00", retries=5, retry_delay="10m", deadline="25m")
    sim.move_clock("2027-01-04T01:00")
    sim.fail("eod")
    sim.move_clock("2027-01-04T01:10")
    sim.fail("eod")
    run = sim.get_run("eod")
    assert (run.state, run.failure, run.attempt) == ("Error", "body", 2)
    assert run.error == "boom\nAttempt 3 would start after the deadline, so there is none."


def test_a_retry_that_finds_no_worker_expires_with_its_own_error(sim):
    sim.submit("eod", retries=1, deadline="1m")
    sim.submit("hog", count=5)
    sim.fail("eod")
    sim.move_clock(20)
    sim.move_clock(60)
    assert (sim.get_run("eod").failure, sim.get_run("eod").error) == (
        "body",
        "boom\nThe run gave up waiting for a worker.",
    )


def test_a_second_slot_gets_the_worker_of_the_last_submitted_run(sim):
    sim.submit("hog", count=50)
    for name in ("first", "second"):
        sim.schedule(name, at="01:00")
    sim.move_clock("2027-01-04T01:00")
    for run_id in sim.list_started_ids()[:2]:
        sim.finish(run_id)
    assert list_running_names(sim) == ["first", "second"]


def test_a_process_left_by_an_earlier_attempt_is_refused(sim):
    sim.submit("eod", retries=1)
    token = sim.pool.started[0].token
    sim.fail("eod")
    sim.move_clock(20)
    with pytest.raises(Refused):
        sim.scheduler.handle_request(requests.WhoAmI(), "", token)
    assert sim.scheduler.handle_request(requests.WhoAmI(), "", sim.pool.started[1].token) == "admin"
