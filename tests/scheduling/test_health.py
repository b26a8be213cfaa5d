"""The problems that a scheduler reports, and the retries of an alert."""

import pytest
from simulation import Simulation

from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import DAY
from jobdsl.scheduling.health import list_problems
from jobdsl.scheduling.states import Failure, State

UNDELIVERED = ["1 notification could not be delivered. `jobdsl notifications --all` shows why."]


@pytest.fixture
def alerting_sim(tmp_path):
    """A simulation in which the first attempt to deliver an alert is in progress."""
    simulation = Simulation(tmp_path / "home", delivers=True)
    simulation.fail(simulation.submit("bad", alert="ops@example.com"))
    yield simulation
    simulation.close()


def fail_delivery(sim, failure=Failure.BODY):
    sim.pool.end(*sim.pool.running, State.ERROR, error="no connection", failure=failure)
    sim.run_step()


def test_an_alert_is_retried_for_three_days_across_restarts(alerting_sim):
    sim = alerting_sim
    started_at = sim.clock.now
    while sim.pool.running:
        fail_delivery(sim)
        assert list_problems(sim.scheduler) == UNDELIVERED
        if len(sim.pool.started) == 10:
            sim.scheduler.commit()
            sim.simulate_crash()
        sim.clock.now = sim.scheduler.get_next_event_time() or sim.clock.now
        sim.run_step()
    assert 3 * DAY <= sim.clock.now - started_at < 3.1 * DAY


def test_an_alert_is_a_problem_until_it_is_delivered(alerting_sim):
    assert list_problems(alerting_sim.scheduler) == []
    fail_delivery(alerting_sim)
    alerting_sim.send_request(requests.MarkRead(2**40))
    assert list_problems(alerting_sim.scheduler) == UNDELIVERED
    assert alerting_sim.send_request(requests.Redeliver()) == 1
    alerting_sim.finish_all()
    assert list_problems(alerting_sim.scheduler) == []


def test_a_refused_alert_is_a_problem_until_it_is_read(alerting_sim):
    fail_delivery(alerting_sim, Failure.REFUSED)
    assert list_problems(alerting_sim.scheduler) == UNDELIVERED
    alerting_sim.send_request(requests.MarkRead(2**40))
    assert list_problems(alerting_sim.scheduler) == []


def test_a_suspended_queue_is_a_problem_once_a_run_is_due(sim):
    sim.schedule("daily", at="01:00")
    sim.send_request(requests.SuspendQueue())
    assert list_problems(sim.scheduler) == []
    sim.move_clock("2027-01-04T01:00")
    assert list_problems(sim.scheduler) == ["1 run cannot start during the suspension. Run `jobdsl unsuspend`."]
