"""How the scheduler's CPU time grows with the size of a pipeline or a backfill.

It drives the real scheduler and store with the tests' virtual clock and fake pool, so no body runs. It fails if the
time for each item more than doubles at ten times the size.
"""

import contextlib
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

from timing import print_table

from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import ListIncidents, RerunStale
from jobdsl.scheduling.records import Options

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulation import PROGRAM, Simulation

TODAY = date(2027, 1, 4)
STAGE_WIDTH = 10
# Quadratic work would give 10.
MAX_GROWTH = 2.0


def fail_and_repair(sim: Simulation, stage_count: int, width: int) -> None:
    """Define stages that each depend on all of the stage before, fail their head, let them expire, and re-run them."""
    sim.schedule("head", at="01:00", alert="ops@example.com")
    definitions = []
    after: tuple[str, ...] = ("head",)
    for stage in range(stage_count):
        names = tuple(f"stage{stage}-{index}" for index in range(width))
        options = Options(after=after, alert=("ops@example.com",), deadline=3600.0)
        definitions += [requests.Define(name, "schedule", "", PROGRAM, options) for name in names]
        after = names
    sim.send_request(requests.DefineAll(definitions))
    sim.move_clock("2027-01-04T01:00")
    sim.fail("head")
    sim.move_clock("2027-01-04T03:00")
    (incident,) = sim.send_request(ListIncidents())
    assert incident.count == len(definitions) + 1
    sim.send_request(requests.StartBackfill("head", TODAY, TODAY, repeat=True, downstream=True))
    sim.finish_all()
    assert all(view.outcome == "Finished" for view in sim.send_request(requests.ListJobs("stage%")))


def backfill_and_restate(sim: Simulation, slot_count: int) -> None:
    """Backfill a job with a follower, repeat the job, and then repeat the follower's stale results."""
    sim.schedule("load", at="01:00")
    sim.schedule("report", after="load")
    first, last = TODAY - timedelta(days=slot_count), TODAY - timedelta(days=1)
    sim.send_request(requests.StartBackfill("load", first, last, downstream=True))
    sim.finish_all()
    sim.send_request(requests.StartBackfill("load", first, last, repeat=True))
    sim.finish_all()
    assert len(sim.send_request(RerunStale()).runs) == slot_count
    sim.finish_all()


def measure_cpu_seconds(scenario: Callable[[Simulation, int], None], size: int) -> float:
    with tempfile.TemporaryDirectory() as directory, contextlib.closing(Simulation(Path(directory))) as sim:
        start = time.process_time()
        scenario(sim, size)
        return time.process_time() - start


SCENARIOS: dict[str, tuple[Callable[[Simulation, int], None], int]] = {
    "Failing chain of 1,000 jobs": (lambda sim, size: fail_and_repair(sim, size, 1), 1_000),
    "Failing pipeline of 30 stages of 10": (lambda sim, size: fail_and_repair(sim, size, STAGE_WIDTH), 30),
    "Backfill of 10,000 slots, and its restatement": (backfill_and_restate, 10_000),
}


def main() -> None:
    rows = []
    growths = []
    for title, (scenario, size) in SCENARIOS.items():
        small_seconds = measure_cpu_seconds(scenario, size // 10)
        full_seconds = measure_cpu_seconds(scenario, size)
        growths.append(full_seconds / small_seconds / 10)
        rows.append((title, f"{small_seconds:.2f} s", f"{full_seconds:.2f} s", f"{growths[-1]:.2f}×"))
    print_table("The scheduler's CPU time", ["", "A tenth of the size", "Full size", "Time for each item"], rows)
    if max(growths) > MAX_GROWTH:
        sys.exit(f"The time for each item grew {max(growths):.1f} times, over the limit of {MAX_GROWTH:g}.")


if __name__ == "__main__":
    main()
