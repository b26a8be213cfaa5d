"""Pipelines with several slots a day under random failures, restatements, purges and restarts, against a model.

A run's value is the upstream value that it read, so each result identifies the slot and version that produced it.
"""

import contextlib
import random
from datetime import date, timedelta

import pytest
from simulation import Simulation, parse_instant

from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.occurrence_requests import ListOccurrences, RerunStale
from jobdsl.scheduling.states import State

DAYS = [date(2027, 1, 4) + timedelta(days=offset) for offset in range(4)]
ZONE = "America/New_York"
HOUR = 3600 * SECOND
# The last slot is on the next date in UTC.
TRIGGERS = [{"at": "12:00,16:00,20:00"}, {"every": "4h", "between": "12:00..20:00"}]
NAMES = ["load", "follower", "second_follower", "close"]


class World:
    """The jobs, the vendor's version of each date, and the bodies that read them."""

    def __init__(self, sim, rng):
        self.sim = sim
        self.rng = rng
        self.values = {}
        self.attempts = {}
        sim.schedule("load", timezone=ZONE, retries=rng.choice([0, 1]), **rng.choice(TRIGGERS))
        sim.schedule("follower", after="load", retries=1, retry_delay=rng.choice([10, 5 * 3600]))
        sim.schedule("second_follower", after="follower", timezone="Asia/Tokyo")
        sim.schedule("close", at="22:00", timezone=ZONE, after="load")

    def start_bodies(self):
        for task in self.sim.pool.running.values():
            if (task.number, task.attempt) not in self.attempts:
                inputs = [self.values[used.run] for runs in self.sim.get_run(task.id).inputs.values() for used in runs]
                self.attempts[task.number, task.attempt] = inputs[0] if inputs else (task.slot, task.id)

    def end_bodies(self, count, failure_rate):
        for _ in range(count):
            self.start_bodies()
            if not self.sim.pool.running:
                return
            task = self.rng.choice(list(self.sim.pool.running.values()))
            self.values[task.id] = self.attempts[task.number, task.attempt]
            (self.sim.fail if self.rng.random() < failure_rate else self.sim.finish)(task.id)

    def apply_random_action(self):
        rng, sim = self.rng, self.sim
        day = rng.choice(DAYS)
        match rng.randrange(10):
            case 0 | 1:
                with contextlib.suppress(Error):  # The date has no past slot.
                    repeat = rng.random() < 0.6
                    sim.send_request(requests.StartBackfill(rng.choice(NAMES), day, day, repeat, rng.random() < 0.5))
            case 2:
                sim.send_request(RerunStale())
            case 3:
                sim.send_request(requests.Purge(sim.clock.now - 24 * HOUR))
            case 4:
                rng.choice([sim.scheduler.commit, sim.scheduler.checkpoint])()
                sim.simulate_crash()
                sim.run_step()
        self.start_bodies()

    def check(self):
        occurrences = self.sim.send_request(ListOccurrences(NAMES))
        loads = {occurrence.slot: occurrence for occurrence in occurrences if occurrence.name == "load"}
        is_repeating = any(run.active for run in self.sim.list_runs())
        for occurrence in occurrences:
            slot = occurrence.slot or parse_instant(f"{occurrence.date}T20:00", ZONE)
            if occurrence.is_valid and not (is_repeating and loads[slot].state is not State.FINISHED):
                assert self.values[occurrence.run] == (slot, loads[slot].run), occurrence
        return occurrences


@pytest.mark.parametrize("seed", [*range(3), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 15))])
def test_every_slot_that_is_not_stale_has_read_the_current_run_of_its_own_slot(tmp_path, seed):
    rng = random.Random(seed)
    with contextlib.closing(Simulation(tmp_path, start="2027-01-04T05:00", workers=2)) as sim:
        world = World(sim, rng)
        while sim.clock.now < parse_instant(f"{DAYS[-1]}T23:00", ZONE):
            sim.move_clock(3600)
            world.start_bodies()
            world.apply_random_action()
            world.end_bodies(rng.choice([0, 1, 2, 50]), 0.15)
            world.check()
        for request in [*(requests.StartBackfill(name, DAYS[0], DAYS[-1]) for name in NAMES * 2), RerunStale()]:
            sim.send_request(request)
            world.end_bodies(200, 0)
            sim.move_clock(3600)
            world.end_bodies(200, 0)
        assert sum(occurrence.is_valid for occurrence in world.check()) == len(DAYS) * (3 * 3 + 1)
