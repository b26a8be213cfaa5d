"""The scheduler against a simple model of its invariants, under random requests, crashes and clock steps."""

import tempfile
from collections import Counter
from pathlib import Path

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from simulation import Simulation

from jobdsl.scheduling import requests

HOUR = 3_600_000_000
NAMES = st.sampled_from(["a", "b"])


class SchedulerModel(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.sim = Simulation(Path(self.directory.name))
        self.submitted = []
        self.outcomes = {}
        self.seen_until = {}
        self.paused = set()
        self.serial = set()
        self.slots_due = Counter()
        self.suspended = False

    def teardown(self):
        self.sim.close()
        self.directory.cleanup()

    @rule(priority=st.integers(0, 8))
    def submit(self, priority):
        self.submitted.append(self.sim.submit("job", priority=priority))

    @rule(
        name=NAMES,
        missed=st.sampled_from(["latest", "skip", "all"]),
        overlap=st.sampled_from(["skip", "queue", "allow"]),
    )
    def schedule(self, name, missed, overlap):
        if name not in self.seen_until:
            self.sim.schedule(name, cron="0 * * * *", missed=missed, overlap=overlap)
            self.seen_until[name] = self.sim.clock.now
            self.serial |= {name} if overlap != "allow" else set()

    @rule(minutes=st.sampled_from([-90, 1, 30, 59, 60, 200]))
    def advance_clock(self, minutes):
        covered = {(run.name, run.slot) for run in self.sim.list_runs() if run.state != "Missed"}
        self.sim.move_clock(60 * minutes)
        for name, until in self.seen_until.items():
            if name not in self.paused:
                hours = range(until // HOUR + 1, self.sim.clock.now // HOUR + 1)
                self.slots_due[name] += sum((name, hour * HOUR) not in covered for hour in hours)
            self.seen_until[name] = self.sim.clock.now

    @rule(name=NAMES)
    def pause_or_resume(self, name):
        if name in self.paused:
            self.sim.send_request(requests.ResumeSchedule(name))
            self.seen_until[name] = max(self.seen_until[name], self.sim.clock.now)
            self.paused.remove(name)
        elif name in self.seen_until:
            self.sim.send_request(requests.PauseSchedule(name))
            self.paused.add(name)

    @rule()
    def suspend_or_resume(self):
        self.suspended = not self.suspended
        self.sim.send_request(requests.SuspendQueue() if self.suspended else requests.ResumeQueue())

    @precondition(lambda self: self.sim.pool.running)
    @rule(outcome=st.sampled_from(["Finished", "Error"]), then_crash=st.booleans())
    def end_run(self, outcome, then_crash):
        run = next(iter(self.sim.pool.running.values())).id
        (self.sim.finish if outcome == "Finished" else self.sim.fail)(run)
        self.outcomes[run] = outcome
        if then_crash:
            self.simulate_crash()

    @rule(position=st.integers(0, 5))
    def cancel(self, position):
        for run in [run for run in self.sim.list_runs() if run.active][position : position + 1]:
            self.outcomes[run.id] = "Aborted" if run.id in self.sim.list_started_ids() else "Cancelled"
            self.sim.send_request(requests.Cancel(run.id))

    @rule()
    def simulate_crash(self):
        self.sim.simulate_crash()
        self.sim.run_step()

    @invariant()
    def assert_matches_model(self):
        runs = self.sim.list_runs()
        started = self.sim.list_started_ids()
        states = {run.id: run.state for run in runs}
        assert len(states) == len(runs) and set(self.submitted) <= states.keys()
        assert len(set(started)) == len(started)
        assert self.outcomes.items() <= states.items()
        running = [run for run in runs if run.state == "Running"]
        assert {run.number for run in running} == self.sim.pool.running.keys()
        slots = [run for run in runs if run.slot and run.active and not run.held_by]
        assert len(running) <= 3 and sum(bool(run.slot) for run in running) <= 2 >= sum(not run.slot for run in running)
        assert self.suspended or not slots or any(run.state == "Running" for run in slots)
        if len(running) < 2 and not self.suspended:
            assert all(any(other.name == run.name for other in running) for run in runs if run.state == "Queued")
        for name in self.seen_until:
            job_runs = [run for run in runs if run.name == name]
            assert sum(run.slots for run in job_runs) == self.slots_due[name]
            assert len({run.slot for run in job_runs}) == len(job_runs)
            assert name not in self.serial or sum(run.name == name for run in running) <= 1


TestSchedulerModel = SchedulerModel.TestCase
TestSchedulerModel.settings = settings(derandomize=True, max_examples=10, stateful_step_count=30, deadline=None)
