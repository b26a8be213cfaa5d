import random
from collections import Counter

import pytest
from simulation import PROGRAM, Simulation

from jobdsl.scheduling import requests
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.states import State


@pytest.fixture
def sim(tmp_path):
    simulation = Simulation(tmp_path / "home", workers=8)
    simulation.home.settings_file.write_text("[resources]\ndb = 2\n")
    yield simulation
    simulation.close()


def list_running_ids(sim):
    return sorted(task.id for task in sim.pool.running.values())


def get_wait_reason(sim, run_id):
    return next(run.held_by for run in sim.list_runs() if run.id == run_id)


def submit_child(sim, parent, name, **resources):
    options = Options(resources=tuple(resources.items()))
    return sim.send_request(requests.Submit(name, "", PROGRAM, options, [()]), run=parent)[0]


def await_children(sim, **children):
    for parent, child in children.items():
        sim.scheduler.dispatcher.awaited_children.record_wait(sim.get_run(parent), sim.get_run(child))
    sim.scheduler.dispatch({sim.get_run(parent).number for parent in children})
    sim.scheduler.tick()


def test_capacity_is_enforced_across_a_restart(sim):
    for name in "abc":
        sim.submit(name, resources={"db": 1})
    sim.submit("other")
    sim.simulate_crash()
    sim.run_step()
    assert list_running_ids(sim) == ["a", "b", "other"]
    assert get_wait_reason(sim, "c") == "waiting for the resource db, held by a, b"
    sim.fail("a")
    assert list_running_ids(sim) == ["b", "c", "other"]


def test_resource_without_capacity_is_exclusive(sim):
    sim.submit("a", resources={"licence": 0.1})
    sim.submit("b", resources={"licence": 5})
    sim.submit("urgent", resources={"licence": 1}, priority=8)
    assert list_running_ids(sim) == ["a"]
    sim.finish_all()
    assert sim.list_started_ids() == ["a", "urgent", "b"]


def test_large_request_is_not_starved_by_small_or_urgent_ones(sim):
    sim.submit("small", count=30, resources={"db": 1}, priority=6)
    sim.submit("large", resources={"db": 2})
    for _ in range(6):
        sim.move_clock(15)
        sim.finish(next(iter(sim.pool.running.values())).id)
    assert "large" in sim.list_started_ids()


def test_slot_does_not_wait_for_a_whole_map(sim):
    sim.submit("item", count=20, resources={"file": 1})
    sim.schedule("nightly", at="00:10", resources={"file": 1})
    sim.move_clock("2027-01-04T00:10")
    sim.finish_all()
    assert [task.name for task in sim.pool.started[:3]] == ["item", "item", "nightly"]


def test_retry_delay_releases_the_resource(sim):
    sim.submit("a", resources={"file": 1}, retries=1)
    sim.submit("b", resources={"file": 1})
    sim.fail("a")
    assert list_running_ids(sim) == ["b"]


def test_request_above_capacity_fails(sim):
    sim.submit("a", resources={"db": 3})
    assert sim.get_run("a").error == "resources: db=3 exceeds the capacity of 2 in jobdsl.toml."


def test_parent_lends_only_to_the_child_that_it_awaits(sim):
    sim.submit("parent", resources={"file": 1})
    sim.submit("stranger", resources={"file": 1})
    submit_child(sim, "parent", "ignored", file=1)
    submit_child(sim, "parent", "awaited", file=1)
    assert list_running_ids(sim) == ["parent"]
    await_children(sim, parent="awaited")
    assert list_running_ids(sim) == ["awaited", "parent"]


def test_holder_lends_to_an_awaited_run_that_is_not_its_child(sim):
    for name in ("holder", "stranger", "awaited"):
        sim.submit(name, resources={"file": 1})
    await_children(sim, holder="awaited")
    assert list_running_ids(sim) == ["awaited", "holder"]


def test_wait_cycle_fails_one_child(sim):
    sim.submit("left", resources={"x": 1})
    sim.submit("right", resources={"y": 1})
    submit_child(sim, "left", "first", y=1)
    submit_child(sim, "right", "second", x=1)
    await_children(sim, left="first")
    assert sim.get_run("first").state is State.QUEUED
    await_children(sim, left="first", right="second")
    assert sim.get_run("second").error.startswith("Deadlock: the run is waiting for the resource x, held by left")
    sim.fail("right")
    assert list_running_ids(sim) == ["first", "left"]


def test_cluster_gets_only_the_resources_without_capacity(tmp_path):
    sim = Simulation(tmp_path / "home", workers=8, pool_name="cluster")
    sim.home.settings_file.write_text("[resources]\ndb = 2\n")
    sim.submit("item", count=3, resources={"db": 1, "GPU": 1})
    assert [task.options.resources for task in sim.pool.started] == [(("GPU", 1),)] * 2
    sim.close()


@pytest.mark.parametrize("seed", range(4))
def test_random_runs_stay_within_capacity_and_all_end(sim, seed):
    rng = random.Random(seed)
    requirements = {}
    for index in range(60):
        amounts = {name: rng.choice([1, 2]) for name in rng.sample(["db", "x", "y"], rng.randint(1, 3))}
        requirements[sim.submit(f"run{index}", resources=amounts, priority=rng.randint(0, 8))] = amounts
        if index % 20 == 10:
            sim.simulate_crash()
            sim.move_clock(rng.randint(1, 60))
        running_ids = list_running_ids(sim)
        holder_counts = Counter(name for run_id in running_ids for name in requirements[run_id])
        assert max(holder_counts["x"], holder_counts["y"]) <= 1
        assert sum(requirements[run_id].get("db", 0) for run_id in running_ids) <= 2
        if rng.random() < 0.5:
            sim.finish(rng.choice(running_ids))
    sim.finish_all()
    assert {run.state for run in sim.list_runs()} == {State.FINISHED}
