"""A client that submits every kind of work until it is killed. Usage: python client.py HOME NAME

The client and the bodies append their own records to files in the working directory.
"""

import datetime
import itertools
import os
import random
import sys
import time
from pathlib import Path

import jobdsl

APPEND_ROW_SCRIPT = """
def appendRow(token) {
    records = file("executed", "a")
    records.writeLine(token + " 0 0")
    records.close()
    loadTable("dfs://chaos", "tokens").append!(table([token] as token))
    return token
}
"""
RETRY_OPTIONS = {"retries": 30, "retry_delay": 0.01}
MAX_QUEUED_RUNS = 40


def append_record(file_name, *fields):
    with Path(file_name).open("a") as file:
        file.write(" ".join(map(str, fields)) + "\n")


def record_execution(token):
    append_record("executed", token, os.getpid(), os.getsid(0))


def run_task(token, seconds=0):
    record_execution(token)
    print("output of", token)
    time.sleep(seconds)
    return token * 100


def run_silently(token):
    record_execution(token)
    return token


def raise_error(token):
    record_execution(token)
    raise ValueError(token)


def fail_first_attempt(token):
    record_execution(token)
    if not (marker := Path("attempted", token)).exists():
        marker.touch()
        raise ValueError(token)
    return token


def load(run_date):
    token = fail_first_attempt(f"load-{run_date}")
    append_record("completed", token)
    return token


def report(run_date):
    record_execution(token := f"report-{run_date}")
    append_record("completed", token)
    return token


def tick():
    record_execution(f"tick-{jobdsl.current_job().slot.timestamp():.0f}")


def allocate_date():
    """Return a date that no client has used, and whose next day none will use."""
    with Path("dates").open("ab", buffering=0) as file:
        file.write(b"..")
        return datetime.date(2001, 1, 1) + datetime.timedelta(file.tell())


def submit_work(session, kind, token, rng):
    """Submit work of `kind`, and return the run ID for each token."""
    match kind:
        case "task":
            return {token: session.submit(run_task, token, rng.choice([0, 0, 0.02, 0.2]), name=token).id}
        case "map" | "silent":
            tokens = [f"{token}.{index}" for index in range(12)]
            runs = session.map(run_task if kind == "map" else run_silently, tokens, name=token)
            return {item: run.id for item, run in zip(tokens, runs, strict=True)}
        case "retry":
            return {token: session.submit(fail_first_attempt, token, name=token, **RETRY_OPTIONS).id}
        case "alert":
            return {token: session.submit(raise_error, token, name=token, alert="desk@example.com").id}
        case "table":
            return {token: session.run(f'submitJob("{token}", "", appendRow, "{token}")')}
    first_date = allocate_date()
    plan = session.job("load").backfill(first_date, first_date + datetime.timedelta(1), downstream=True)
    return {f"{run.name}-{run.date}": run_id for run, run_id in zip(plan.planned, plan.runs, strict=True)}


def define_jobs(session):
    session.schedule("tick", tick, cron="* * * * * ?", overlap="allow")
    session.schedule("load", load, at="17:00", **RETRY_OPTIONS)
    session.schedule("report", report, after="load", **RETRY_OPTIONS)


def main(home, client_name):
    rng = random.Random(client_name)
    session = jobdsl.connect(home)
    session.run(APPEND_ROW_SCRIPT)
    if not Path("acknowledged").exists():
        define_jobs(session)
    kinds = ["task", "map", "silent", "retry", "alert", "table", "backfill"]
    for number, kind in enumerate(itertools.cycle([*kinds, "table", "task", "table"])):
        token = f"{kind}-{client_name}-{number}x"
        try:
            while session.status().queued > MAX_QUEUED_RUNS:
                time.sleep(0.1)
            for item, run_id in submit_work(session, kind, token, rng).items():
                append_record("acknowledged", item, run_id)
        except jobdsl.Error as error:
            append_record("refused", token, repr(str(error)))
            time.sleep(0.2)
        time.sleep(0.05)


if __name__ == "__main__":
    main(*sys.argv[1:])
