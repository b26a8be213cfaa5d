"""Costs with a million runs and 100,000 schedules, compared with a home of a hundredth of that size."""

import contextlib
import datetime
import itertools
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl
from jobdsl.api.definition.bodies import prepare_body
from jobdsl.environment import capture_environment
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import ADMIN, Options, Run
from jobdsl.scheduling.requests import Define, ListJobs, ListRuns
from jobdsl.scheduling.scheduler import Scheduler
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store import Store
from jobdsl.serialization import pack
from jobdsl.triggers import parse_schedule
from jobdsl.workers import make_pools

RUNS, SCHEDULES = 1_000_000, 100_000


def populate_home(home: Home, runs: int, schedules: int) -> list[str]:
    """Write `schedules` jobs and `runs` runs directly to the store, which saves minutes. Return a sample of run IDs."""
    home.create()
    store, pools = Store(home.store), make_pools(home)
    scheduler = Scheduler(home, store, pools, wall_clock)
    live = scheduler.live
    program = Program(prepare_body(time.time).body, capture_environment())
    for number in range(schedules):
        schedule = parse_schedule(at=f"{number % 24}:{number % 60:02d}", zone="UTC", start="2099-01-01")
        scheduler.handle_request(Define(f"job {number}.", "schedule", "", program, Options(), schedule=schedule))
    key = live.add_program(program)
    day = datetime.date.today()
    now = wall_clock()
    ids = []
    for number in range(runs):
        name = f"job {number % schedules}."
        run = Run(
            live.allocate_number(), live.ids.allocate_job_run_id(name, day), name, ADMIN, "", key, Options(), now, day
        )
        run.state = State.FINISHED
        run.started = now
        run.ended = now
        run.has_value = True
        run.value = pack(number)
        store.archive(run)
        if number % (runs // 200) == 0:
            ids.append(run.id)
            scheduler.commit()
    scheduler.checkpoint()
    store.close()
    return random.Random(1).sample(ids, len(ids))


@contextlib.contextmanager
def serve_home(home: Home) -> Iterator[tuple[jobdsl.Session, psutil.Process, float]]:
    start = time.perf_counter()
    command = [sys.executable, "-m", "jobdsl", "serve", "--home", str(home.path)]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as host, jobdsl.Session(home, Client(home)) as session:
        try:
            session.status()
            yield session, psutil.Process(host.pid), time.perf_counter() - start
        finally:
            host.terminate()


def make_probes(session: jobdsl.Session, ids: list[str]) -> dict[str, Callable[[], Any]]:
    old = itertools.cycle(ids)
    return {
        "Submit to result": lambda: session.submit(abs, -1).result(),
        "`getRecentJobs(20)`": lambda: session.run("getRecentJobs(20)"),
        "`getJobReturn` of an old run": lambda: session.interpreter.call("getJobReturn", next(old)),
        "The dashboard's requests": lambda: (
            session.status(),
            session.request(ListJobs(limit=50, detailed=True)),
            session.request(ListRuns()),
        ),
    }


def measure_idle_cpu(host: psutil.Process, seconds: int = 10) -> float:
    before = sum(host.cpu_times()[:2])
    time.sleep(seconds)
    return (sum(host.cpu_times()[:2]) - before) / seconds


def main(directory: Path) -> None:
    homes = {"small": Home(directory / "small"), "large": Home(directory / "large")}
    ids = {
        "small": populate_home(homes["small"], RUNS // 100, SCHEDULES // 100),
        "large": populate_home(homes["large"], RUNS, SCHEDULES),
    }
    with (
        serve_home(homes["small"]) as (small, small_host, small_open),
        serve_home(homes["large"]) as (large, host, opening),
    ):
        rows = []
        for (name, in_small), in_large in zip(
            make_probes(small, ids["small"]).items(), make_probes(large, ids["large"]).values(), strict=True
        ):
            first, second = (
                timing.median for timing in measure_interleaved({"small": in_small, "large": in_large}, 60).values()
            )
            rows.append((name, format_milliseconds(first), format_milliseconds(second), f"{second / first:.1f}×"))
        rows.append(
            ("Start `jobdsl serve` to first answer", format_milliseconds(small_open), format_milliseconds(opening), "")
        )
        rows.append(("The host's memory", *(f"{p.memory_info().rss / 2**20:.0f} MB" for p in (small_host, host)), ""))
        rows.append(("An idle host's share of a core", *(f"{measure_idle_cpu(p):.1%}" for p in (small_host, host)), ""))
    print_table("Growth", ["", "10,000 runs, 1,000 schedules", "1,000,000 runs, 100,000 schedules", "Ratio"], rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
