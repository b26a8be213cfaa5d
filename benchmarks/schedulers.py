"""jobdsl and its peers behind one interface. Each has two workers, and syncs a job to disk before it acknowledges."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import jobdsl

WORKERS = 2


def double(number: int) -> int:
    return 2 * number


@dataclass
class Adapter:
    """`submit` returns a function that waits for the result. `at` schedules jobs that return their start times."""

    submit: Callable[[int], Callable[[], Any]]
    at: Callable[[datetime, int], list[Callable[[], Any]]] | None = None


def make_jobdsl_adapter(session: jobdsl.Session, function: Callable[[int], int]) -> Adapter:
    def schedule_jobs(due_time: datetime, count: int) -> list[Callable[[], Any]]:
        cron = f"{due_time:%S %M %H %d %m} ? {due_time.year}"
        names = [f"due {due_time:%H%M%S} {number}" for number in range(count)]
        jobs = [session.schedule(name, time.time, cron=cron) for name in names]
        return [lambda job=job: wait_for_result(job) for job in jobs]

    def wait_for_result(job: jobdsl.JobHandle) -> Any:
        while not job.get_run_count():
            time.sleep(0.01)
        return session.get_run(job.get_id()).result()

    return Adapter(lambda number: session.submit(function, number).result, schedule_jobs)


def make_huey_task(directory: str) -> Any:
    from huey import SqliteHuey

    return SqliteHuey(filename=f"{directory}/huey.db", fsync=True, timeout=60).task()(double)


@contextlib.contextmanager
def start_huey(directory: Path) -> Iterator[Adapter]:
    task = make_huey_task(str(directory))
    consumer = (
        "import schedulers, sys; schedulers.make_huey_task(sys.argv[1]).huey"
        f".create_consumer(workers={WORKERS}, worker_type='process', initial_delay=0.01, max_delay=0.1).run()"
    )
    command = [sys.executable, "-c", consumer, str(directory)]
    with subprocess.Popen(command, cwd=Path(__file__).parent, start_new_session=True) as process:

        def submit(number: int) -> Callable[[], Any]:
            result = task(number)
            # Without `preserve`, each read would also be a synced delete.
            return lambda: result.get(blocking=True, preserve=True, max_delay=0.01)

        try:
            yield Adapter(submit)
        finally:
            os.killpg(process.pid, signal.SIGKILL)


@contextlib.contextmanager
def start_apscheduler(directory: Path) -> Iterator[Adapter]:
    from apscheduler.events import EVENT_JOB_EXECUTED
    from apscheduler.executors.pool import ThreadPoolExecutor
    from apscheduler.jobstores.sqlalchemy import SQLAlchemyJobStore
    from apscheduler.schedulers.background import BackgroundScheduler

    store = SQLAlchemyJobStore(
        f"sqlite:///{directory}/apscheduler.db", engine_options={"connect_args": {"timeout": 60}}
    )
    scheduler = BackgroundScheduler(
        jobstores={"default": store},
        executors={"default": ThreadPoolExecutor(WORKERS)},
        job_defaults={"misfire_grace_time": None},
    )
    # APScheduler stores no results, so they are collected in memory.
    results: dict[str, queue.SimpleQueue[Any]] = {}
    scheduler.add_listener(lambda event: results[event.job_id].put(event.retval), EVENT_JOB_EXECUTED)

    def add(function: Callable[..., Any], *args: Any, **options: Any) -> Callable[[], Any]:
        results[key := str(len(results))] = queue.SimpleQueue()
        scheduler.add_job(function, args=args, id=key, **options)
        return results[key].get

    scheduler.start()
    yield Adapter(
        lambda number: add(double, number),
        lambda due_time, count: [add(time.time, trigger="date", run_date=due_time) for _ in range(count)],
    )
    scheduler.shutdown()


@contextlib.contextmanager
def start_dbos(directory: Path) -> Iterator[Adapter]:
    from dbos import DBOS

    settings = {"system_database_url": f"sqlite:///{directory}/dbos.db", "max_executor_threads": WORKERS}
    DBOS(config={"name": "bench", "log_level": "ERROR", **settings})
    workflow = DBOS.workflow()(double)
    DBOS.launch()
    yield Adapter(lambda number: DBOS.start_workflow(workflow, number).get_result)
    DBOS.destroy()
