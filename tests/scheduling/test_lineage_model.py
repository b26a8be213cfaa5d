"""Random pipelines under failures, retries, what-ifs, restatements, purges and restarts, against an independent model.

A run's value is a hash of what it read. The model computes each value from scratch, with its own date arithmetic.
"""

import contextlib
import functools
import random
from datetime import date, timedelta

import pytest
from simulation import Simulation

from jobdsl.errors import Error, NotFound
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import ListIncidents, ListOccurrences, RerunStale
from jobdsl.scheduling.records import Parameter, TableUse
from jobdsl.scheduling.states import Failure, State

START = date(2027, 1, 25)
DAYS = [START + timedelta(days=offset) for offset in range(12)]
TABLE = "dfs://desk/prices"
TRIGGERS = [
    {"at": "20:00", "timezone": "America/New_York"},
    {"at": "06:00", "timezone": "Asia/Tokyo", "on": "mon-fri"},
    {"at": "23:00", "timezone": "UTC"},
    {"at": "close+3h30m", "timezone": "UTC", "calendar": "XNYS"},
]
SELECTORS = ["date", "date", "date", "previous", "week", "month", "previous-week"]


class World:
    """The jobs, the data outside the scheduler, and the bodies that read it."""

    def __init__(self, sim, rng):
        self.sim = sim
        self.rng = rng
        self.after = {}
        self.weekdays_only = {}
        self.vendor = {}
        self.table = dict.fromkeys(DAYS, 0)
        self.table_version = 0
        self.values = {}
        self.attempts = {}
        self.history = {}
        for index in range(7):
            self.add_job(f"job{index}", index)

    def add_job(self, name, index):
        rng = self.rng
        upstream = rng.sample(sorted(self.after), min(index, rng.randint(1, 2))) if index > 1 else []
        self.after[name] = [(other, rng.choice(SELECTORS)) for other in upstream]
        trigger = {"timezone": rng.choice(["UTC", "Australia/Sydney"])}
        if not upstream or rng.random() < 0.4:
            trigger = rng.choice(TRIGGERS) | {"start": str(START)}
            self.weekdays_only[name] = "on" in trigger or "calendar" in trigger
        else:
            self.after[name][0] = (upstream[0], "date")
            self.weekdays_only[name] = self.weekdays_only[upstream[0]]
        if upstream and rng.random() < 0.25:
            self.after[name].append((name, "previous"))
        entries = [f"{other}@{selector}" for other, selector in self.after[name]]
        self.sim.schedule(name, after=entries, retries=rng.choice([0, 1]), **trigger)

    def select_dates(self, name, selector, day):
        if selector == "date":
            return [day]
        days = [other for other in self.list_dates() if other.weekday() < 5 or not self.weekdays_only[name]]
        if selector == "previous":
            return [other for other in days if other < day][-1:]
        if selector == "month":
            return [other for other in days if other <= day and other.month == day.month]
        week = day.isocalendar().week - (selector == "previous-week")
        return [other for other in days if other <= day and other.isocalendar().week == week]

    def list_dates(self):
        return [START + timedelta(days=offset) for offset in range(40)]

    def read_window(self, name, day):
        return tuple(self.table.get(day - timedelta(days=lag)) for lag in range(3)) if name == "job6" else ()

    def start_bodies(self):
        """Compute the value of each new attempt from what exists when it starts."""
        for task in self.sim.pool.running.values():
            if (task.number, task.attempt) not in self.attempts:
                run = self.sim.get_run(task.id)
                inputs = tuple(tuple(self.values[used.run] for used in runs) for runs in run.inputs.values())
                source = "what-if" if task.parameters else self.vendor.get((task.name, task.date))
                value = hash((task.name, task.date, source, inputs, self.read_window(task.name, task.date)))
                self.attempts[task.number, task.attempt] = value, self.table_version

    def end_body(self, failure_rate):
        self.start_bodies()
        task = self.rng.choice(list(self.sim.pool.running.values()))
        value, version = self.attempts[task.number, task.attempt]
        if self.rng.random() < failure_rate:
            self.sim.pool.end(task.number, State.ERROR, error="boom", failure=Failure.BODY)
        else:
            tables = []
            if task.name == "job6":
                tables.append(TableUse(TABLE, version, "read", ((task.date - timedelta(days=2), task.date),)))
            if task.name == "job0" and not task.parameters:
                self.table_version += 1
                self.table[task.date] = value
                tables.append(TableUse(TABLE, self.table_version, "rewrite", ((task.date, task.date),)))
            self.values[task.id] = value
            self.sim.pool.end(task.number, State.FINISHED, read_date=True, tables=tuple(tables))
        self.sim.run_step()

    def drain(self, failure_rate):
        for _ in range(2):
            while self.sim.pool.running:
                self.end_body(failure_rate)
            self.sim.move_clock(11)
        while self.sim.pool.running:
            self.end_body(0)

    def restate(self, day):
        name = self.rng.choice(["job0", "job1"])
        if any(run.active and run.date == day for run in self.sim.list_runs(name)):
            return
        with contextlib.suppress(Error):  # The date has no past slot.
            self.sim.send_request(requests.StartBackfill(name, day, day, True, downstream=self.rng.random() < 0.4))
            self.vendor[name, day] = self.rng.random()

    def apply_random_action(self, day):
        rng, sim = self.rng, self.sim
        name = rng.choice(sorted(self.after))
        match rng.randrange(12):
            case 0 | 1:
                self.restate(day)
            case 2:
                sim.send_request(requests.Trigger(name, {"book": Parameter(b"x", "x")}, day, rng.random() < 0.5))
            case 3:
                sim.send_request(requests.StartBackfill(name, START, day, downstream=rng.random() < 0.5))
            case 4:
                sim.send_request(RerunStale())
            case 5:
                self.history |= {run.number: run for run in sim.list_runs()}
                sim.send_request(requests.Purge(sim.clock.now - 86_400 * 10**6))
            case 6:
                rng.choice([sim.scheduler.commit, sim.scheduler.checkpoint])()
                sim.simulate_crash()
                sim.run_step()
            case _:
                for _ in range(rng.randint(1, 6)):
                    if sim.pool.running:
                        self.end_body(0.1)
        self.start_bodies()

    def assert_fresh_results_equal_scratch(self, occurrences):
        @functools.cache
        def compute(name, day):
            inputs = []
            for other, selector in self.after[name]:
                days = self.select_dates(other, selector, day)
                if other == name:
                    days = [earlier for earlier in days if any(key <= (name, earlier) for key in ran if key[0] == name)]
                inputs.append(tuple(compute(other, other_day) for other_day in days))
            return hash((name, day, self.vendor.get((name, day)), tuple(inputs), self.read_window(name, day)))

        ran = {(occurrence.name, occurrence.date) for occurrence in occurrences}
        for occurrence in occurrences:
            if occurrence.is_valid:
                assert self.values[occurrence.run] == compute(occurrence.name, occurrence.date), occurrence

    def assert_listings_agree(self, occurrences):
        answer = self.sim.scheduler.handle_request
        self.history |= {run.number: run for run in self.sim.list_runs()}
        newest = {(run.name, run.date): run for _, run in sorted(self.history.items()) if not run.is_ad_hoc}
        for occurrence in occurrences:
            if occurrence.state is not State.MISSED and newest[occurrence.name, occurrence.date].started:
                expected = newest[occurrence.name, occurrence.date]
                assert (occurrence.run, occurrence.state) == (expected.id, expected.state)
            with contextlib.suppress(NotFound):  # It was purged.
                run = answer(requests.GetRun(occurrence.name, True, occurrence.date))
                assert (run.id, run.state, bool(run.stale)) == (
                    occurrence.run,
                    occurrence.state,
                    bool(occurrence.stale),
                )
        stale_ids = {occurrence.run for occurrence in occurrences if occurrence.stale}
        assert {run.id for run in answer(requests.ListRuns(limit=1000, stale=True))} == stale_ids
        for name in self.after:
            own = [occurrence for occurrence in occurrences if occurrence.name == name]
            view = answer(requests.GetJob(name))
            assert view.failed_dates == [occurrence.date for occurrence in own if occurrence.is_failed][-10:]
            assert view.stale_dates == [occurrence.date for occurrence in own if occurrence.stale][-10:]
            pending = {run.date for run in answer(requests.StartBackfill(name, START, DAYS[-1], dry_run=True)).planned}
            assert pending.isdisjoint(occurrence.date for occurrence in own if not occurrence.is_failed)
        unresolved = [other for other in occurrences if other.is_failed or other.stale or other.blocked_by]
        assert sum(incident.count for incident in answer(ListIncidents())) >= len(unresolved)

    def check(self):
        occurrences = self.sim.send_request(ListOccurrences(sorted(self.after)))
        self.assert_fresh_results_equal_scratch(occurrences)
        self.assert_listings_agree(occurrences)
        return occurrences


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 30))])
def test_every_result_that_is_not_stale_equals_the_value_from_scratch(tmp_path, seed):
    rng = random.Random(seed)
    with contextlib.closing(Simulation(tmp_path, start="2027-01-24T12:00", workers=3)) as sim:
        world = World(sim, rng)
        for day_count in range(1, len(DAYS)):
            is_outage = rng.random() < 0.1
            for hours in [24] if is_outage else [1] * 24:
                sim.move_clock(hours * 3600)
                world.start_bodies()
                if rng.random() < 0.4:
                    world.apply_random_action(rng.choice(DAYS[:day_count]))
                if rng.random() < 0.6:
                    world.drain(0.1)
            world.drain(0.1)
            world.check()
        for name in world.after:
            sim.send_request(requests.StartBackfill(name, START, DAYS[-1], downstream=True))
            world.drain(0)
        sim.send_request(RerunStale())
        world.drain(0)
        occurrences = world.check()
        assert [occurrence for occurrence in occurrences if occurrence.stale] == []
        assert sum(occurrence.is_valid for occurrence in occurrences) > len(DAYS)
