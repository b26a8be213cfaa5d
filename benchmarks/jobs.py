"""Throughput, latency and punctuality of jobs, beside Huey, APScheduler and DBOS.

Arguments name the parts to run, as in `python benchmarks/jobs.py map latency`.
"""

import functools
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Collection
from datetime import datetime, timedelta
from pathlib import Path

import duckdb
from schedulers import WORKERS, Adapter, double, make_jobdsl_adapter, start_apscheduler, start_dbos, start_huey
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

MAP_COUNT = 10_000
SCRIPT_COUNT = 2_000
FUNCTION_COUNT = 500
SIMULTANEOUS_COUNT = 1_000
PARTS = ("map", "scripts", "functions", "latency", "punctuality")
SCRIPT = """
def twice(x): 2 * x
def one(x): submitJob("twice", "", twice, x)
def singly(n): each(getJobReturn{, true}, each(one, 0..(n - 1)))
"""


def submit_individually(adapter: Adapter, count: int) -> list[int]:
    return [wait() for wait in [adapter.submit(number) for number in range(count)]]


def print_rates(title: str, count: int, candidates: dict[str, Callable[[], list[int]]], against: str) -> None:
    timings = measure_interleaved(candidates, repeats=3)
    assert all(timing.result == list(map(double, range(count))) for timing in timings.values())
    peer = timings[against].median
    rows = [(name, f"{count / t.median:,.0f}", f"{peer / t.median:.2f}×") for name, t in timings.items()]
    print_table(f"{count:,} {title}, from submit to results read", ["", "Jobs a second", f"Against {against}"], rows)


def measure_map(session: jobdsl.Session, huey: Adapter) -> None:
    candidates = {
        "jobdsl `map`": lambda: [run.result() for run in session.map(typed_double, range(MAP_COUNT))],
        "Huey": lambda: submit_individually(huey, MAP_COUNT),
    }
    print_rates("jobs at once", MAP_COUNT, candidates, "Huey")


def measure_scripts(session: jobdsl.Session, huey: Adapter) -> None:
    session.run(SCRIPT)
    candidates = {
        "jobdsl `submitJob`": lambda: session.run(f"singly({SCRIPT_COUNT})").tolist(),
        "Huey": lambda: submit_individually(huey, SCRIPT_COUNT),
    }
    print_rates("script jobs, one call each", SCRIPT_COUNT, candidates, "Huey")


def measure_functions(candidates: dict[str, Adapter]) -> None:
    calls = {
        name: functools.partial(submit_individually, adapter, FUNCTION_COUNT) for name, adapter in candidates.items()
    }
    print_rates("Python jobs, one call each", FUNCTION_COUNT, dict(calls), "APScheduler")


def typed_double(number: int) -> int:
    """Stored as source, as a notebook's function is. `double` would have each run import all of `schedulers`."""
    return 2 * number


def measure_commit_time(directory: Path) -> None:
    with duckdb.connect(directory / "floor.duckdb") as connection:
        appender = connection.execute("CREATE TABLE jobs (record VARCHAR)").appender("jobs")
        timing = measure_interleaved({"": lambda: (appender.append_rows([("job",)]), appender.flush())}, repeats=500)[
            ""
        ]
    print(
        f"\nOne DuckDB commit takes {format_milliseconds(timing.median)}, so {1 / timing.median:,.0f} a second at most."
    )


def measure_round_trip(candidates: dict[str, Adapter]) -> None:
    seconds: dict[str, list[float]] = {name: [] for name in candidates}
    for number in range(60):
        for name, adapter in candidates.items():
            time.sleep(0.02)
            start = time.perf_counter()
            assert adapter.submit(number)() == double(number)
            seconds[name].append(time.perf_counter() - start)
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rows = [(name, format_milliseconds(median), f"{medians['DBOS'] / median:.2f}×") for name, median in medians.items()]
    print_table("Idle round trip", ["", "Median", "Against DBOS"], rows)


def measure_lateness(adapter: Adapter, is_busy: bool) -> float:
    assert adapter.at
    due = (datetime.now() + timedelta(seconds=8)).replace(microsecond=0)
    waits = adapter.at(due, SIMULTANEOUS_COUNT)
    assert time.time() < due.timestamp(), "scheduling took too long for this measurement"
    while (remaining_seconds := due.timestamp() + 2 - time.time()) > 0:
        if not is_busy:
            time.sleep(remaining_seconds)
    return statistics.quantiles([wait() - due.timestamp() for wait in waits], n=100)[-1]


def measure_punctuality(candidates: dict[str, Adapter]) -> None:
    rows = []
    for is_busy in (False, True):
        jobdsl_lateness, peer_lateness = (measure_lateness(adapter, is_busy) for adapter in candidates.values())
        host = "busy in a Python loop" if is_busy else "idle"
        rows.append(
            (
                host,
                format_milliseconds(jobdsl_lateness),
                format_milliseconds(peer_lateness),
                f"{peer_lateness / jobdsl_lateness:.2f}×",
            )
        )
    print_table(
        f"{SIMULTANEOUS_COUNT:,} Python jobs due at one instant, p99 lateness", ["Host", *candidates, "Ratio"], rows
    )


def main(directory: Path, parts: Collection[str]) -> None:
    (directory / "jobdsl.toml").write_text(f"workers = {WORKERS}")
    with jobdsl.connect(directory) as session, start_apscheduler(directory) as apscheduler:
        jobdsl_adapter = make_jobdsl_adapter(session, typed_double)
        with start_huey(directory) as huey, start_dbos(directory) as dbos:
            if "map" in parts:
                measure_map(session, huey)
            if "scripts" in parts:
                measure_scripts(session, huey)
                measure_commit_time(directory)
            if "functions" in parts:
                measure_functions({"jobdsl `submit`": jobdsl_adapter, "APScheduler": apscheduler, "DBOS": dbos})
            if "latency" in parts:
                measure_round_trip({"jobdsl": jobdsl_adapter, "Huey": huey, "APScheduler": apscheduler, "DBOS": dbos})
        # This runs last, because a pending slot makes this process hand the home over to its standby.
        if "punctuality" in parts:
            measure_punctuality({"jobdsl": jobdsl_adapter, "APScheduler": apscheduler})


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no part {unknown.pop()}. The parts are {', '.join(PARTS)}.")
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary), sys.argv[1:] or PARTS)
