"""Jobs on a Dask cluster on loopback, beside plain `Client.submit`. Run: python benchmarks/dask_pool.py"""

import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import date
from functools import partial
from typing import Any

import psutil
from distributed import Client, SubprocessCluster
from timing import format_milliseconds, measure_interleaved, print_table

import jobdsl

REPEATS = 5
SEQUENTIAL_COUNT = 30
CONCURRENT_COUNT = 300
UNBATCHED_COUNT = 200
BACKFILL_DAYS = 20


@contextlib.contextmanager
def start_cluster(workers: int) -> Iterator[tuple[jobdsl.Session, Client]]:
    """Start a cluster with `workers` workers, and yield a session hosted by this process and a Dask client."""
    options: dict[str, Any] = {
        "dashboard_address": "127.0.0.1:0",
        "silence_logs": logging.CRITICAL,
        "worker_kwargs": {"resources": {"slot": 1}},
    }
    with (
        SubprocessCluster("127.0.0.1", n_workers=workers, threads_per_worker=1, **options) as cluster,
        Client(cluster.scheduler_address) as client,
        tempfile.TemporaryDirectory() as home,
    ):
        client.wait_for_workers(workers)
        os.environ.update(JOBDSL_DASK=cluster.scheduler_address, JOBDSL_BACKGROUND="false")
        with jobdsl.connect(home) as session:
            yield session, client


def measure_overhead(session: jobdsl.Session, client: Client) -> None:
    def compare(title: str, count: int, run_jobs: Callable[[], Any], run_tasks: Callable[[], Any]) -> list[str]:
        jobs, tasks = measure_interleaved({"jobdsl": run_jobs, "dask": run_tasks}, REPEATS).values()
        assert jobs.result == tasks.result == list(range(count))
        costs = format_milliseconds(jobs.median / count), format_milliseconds(tasks.median / count)
        return [title, *costs, f"{jobs.median / tasks.median:.2f}"]

    rows = [
        compare(
            "one at a time, submit to result",
            SEQUENTIAL_COUNT,
            lambda: [session.submit(abs, n).result() for n in range(SEQUENTIAL_COUNT)],
            lambda: [client.submit(abs, n, pure=False).result() for n in range(SEQUENTIAL_COUNT)],
        ),
        compare(
            f"{CONCURRENT_COUNT:,} submitted one by one, then awaited",
            CONCURRENT_COUNT,
            lambda: [run.result() for run in [session.submit(abs, n) for n in range(CONCURRENT_COUNT)]],
            lambda: client.gather([client.submit(abs, n, pure=False) for n in range(CONCURRENT_COUNT)]),
        ),
        compare(
            f"{CONCURRENT_COUNT:,} by `map`",
            CONCURRENT_COUNT,
            lambda: [run.result() for run in session.map(abs, range(CONCURRENT_COUNT))],
            lambda: client.gather(client.map(abs, range(CONCURRENT_COUNT), pure=False)),
        ),
    ]
    print_table("Time per empty job, two workers", ["", "jobdsl", "Dask alone", "ratio"], rows)


def measure_host_cost(session: jobdsl.Session, client: Client) -> None:
    """Print the CPU time per job. The host's figure includes submitting and reading results in this process."""
    dask_client = next(child for child in psutil.Process().children() if "dask.client" in " ".join(child.cmdline()))
    processes = psutil.Process(), dask_client, psutil.Process(client.run_on_scheduler(os.getpid))

    def measure_cost(title: str, count: int, work: Callable[[], Any]) -> list[str]:
        before = [sum(process.cpu_times()[:2]) for process in processes]
        work()
        spent = [
            sum(process.cpu_times()[:2]) - start_seconds
            for process, start_seconds in zip(processes, before, strict=True)
        ]
        return [title, *(format_milliseconds(seconds / count) for seconds in spent)]

    def print_lines(seconds: float) -> None:
        for _ in range(round(seconds * 20)):
            print("A line of the log.")
            time.sleep(0.05)

    def run_all(function: Callable[[Any], Any], items: list[Any], **options: Any) -> Callable[[], Any]:
        return lambda: [run.result() for run in session.map(function, items, **options)]

    rows = [
        # Requesting a resource gives each job its own Dask task, as a long job has.
        measure_cost("a job", UNBATCHED_COUNT, run_all(time.sleep, [0.06] * UNBATCHED_COUNT, resources={"slot": 1})),
        measure_cost("a job of 10 ms, in a stream", UNBATCHED_COUNT, run_all(time.sleep, [0.01] * UNBATCHED_COUNT)),
        measure_cost("a quick job, in batches", 10 * CONCURRENT_COUNT, run_all(abs, [0] * 10 * CONCURRENT_COUNT)),
        measure_cost("a second of one run that prints all the time", 30, run_all(print_lines, [15, 15])),
        measure_cost("a second of an idle cluster of two", 10, lambda: time.sleep(10)),
    ]
    print_table("CPU time", ["for", "host", "its Dask client", "Dask's scheduler"], rows)


def measure_backfill(one_worker: jobdsl.Session, two_workers: jobdsl.Session) -> None:
    def compute(run_date: date) -> int:
        return sum(n * n % run_date.day for n in range(2_000_000))

    def wait(run_date: date) -> None:
        time.sleep(0.2)

    def run_backfill(session: jobdsl.Session, body: Callable[[date], Any]) -> None:
        job = session.schedule(f"job{time.monotonic_ns()}", body, at="08:00", overlap="allow", paused=True)
        plan = job.backfill(date(2024, 1, 1), date(2024, 1, BACKFILL_DAYS))
        assert len([session.get_run(run, latest=False).result() for run in plan.runs]) == BACKFILL_DAYS

    rows = []
    for title, body in {"computes": compute, "waits 0.2 s": wait}.items():
        alone, paired = measure_interleaved(
            {"one": partial(run_backfill, one_worker, body), "two": partial(run_backfill, two_workers, body)}, 3
        ).values()
        speed_up = f"{alone.median / paired.median:.2f}"
        rows.append([title, format_milliseconds(alone.median), format_milliseconds(paired.median), speed_up])
    print_table(f"A backfill of {BACKFILL_DAYS} days", ["each run", "one worker", "two workers", "speed-up"], rows)


def main() -> None:
    with start_cluster(2) as (two, client):
        measure_overhead(two, client)
        measure_host_cost(two, client)
        with start_cluster(1) as (one, _):
            measure_backfill(one, two)


if __name__ == "__main__":
    main()
