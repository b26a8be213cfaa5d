"""Built-ins that read runs, jobs and notifications."""

import contextlib
from collections.abc import Callable
from typing import Any

from jobdsl.api.builtins.common import build_table, get_session, to_local_datetime
from jobdsl.api.handles import RunHandle
from jobdsl.api.listing_rows import describe_schedule
from jobdsl.errors import NotFound
from jobdsl.home import FIRST_RUN_SUFFIX
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.states import STARTED_STATES
from jobdsl.serialization import unpack_script
from jobdsl.triggers import Times
from jobdsl.values import (
    ANY,
    BOOL,
    DATE,
    INT,
    MINUTE,
    STRING,
    TIMESTAMP,
    Dictionary,
    Table,
    Type,
    Value,
    make_null,
    make_scalar,
    pack_column,
)
from jobdsl.values.arguments import require_at_least
from jobdsl.values.registry import builtin

Columns = dict[str, tuple[Type, Callable[[Any], Any]]]


@builtin
def get_job_message(job_id: str) -> str:
    """Return the log of the run `jobId` so far."""
    return _get_run_handle(job_id).log().removesuffix("\n")


@builtin
def get_job_return(job_id: str, blocking: bool = False, check: bool = True) -> Value:
    """Return the value of the run `jobId`, waiting for it if `blocking`. With check=false, ignore a failed check."""
    timeout = None if blocking else 0
    submitted = get_session().submissions.pop_handle(job_id)
    handle = submitted if submitted and not submitted.wait(timeout).job else _get_run_handle(job_id)
    return unpack_script(handle.get_packed_result(timeout, check=check))


@builtin
def get_job_status(job_id: str) -> Table:
    """Return the row of `getRecentJobs` for the run `jobId`."""
    return _build_runs_table([_get_run_handle(job_id).record()])


@builtin
def get_recent_jobs(n: int | None = None) -> Table:
    """Return the last `n` runs, oldest first."""
    return _build_runs_table(get_session().runs(limit=n if n is None else require_at_least(1, n, "n")))


@builtin(addition=True)
def get_job_runs(name: str = "", stale: bool = False) -> Table:
    """Return the runs of all jobs named `name`, oldest first. With `stale`, only those whose inputs have changed."""
    return _build_runs_table(get_session().runs(name, stale=stale))


@builtin(addition=True)
def latest_run(name: str) -> str:
    """Return the ID of the newest run of the job `name`."""
    return _get_script_id(get_session().get_run(name).record())


@builtin
def get_scheduled_jobs(job_id_pattern: str = "") -> Table:
    """Return the scheduled and triggerable jobs that match `jobIdPattern`, with the wildcards % and ?."""
    jobs = [view.job for view in get_session().jobs(job_id_pattern) if view.job.kind != "once"]
    zone = get_session().zone
    columns: Columns = {
        "userId": (STRING, lambda job: job.owner),
        "jobId": (STRING, lambda job: job.name),
        "jobDesc": (STRING, lambda job: job.description),
        "startDate": (DATE, lambda job: job.schedule and job.schedule.start),
        "endDate": (DATE, lambda job: job.schedule and job.schedule.end),
        "frequency": (STRING, lambda job: times.frequency if (times := _get_times_trigger(job)) else ""),
        "scheduleTime": (
            ANY,
            lambda job: _to_scalar_or_vector(MINUTE, times.minutes if (times := _get_times_trigger(job)) else ()),
        ),
        "days": (ANY, lambda job: _to_scalar_or_vector(INT, times.days if (times := _get_times_trigger(job)) else ())),
        "schedule": (STRING, describe_schedule),
        "timezone": (STRING, lambda job: job.options.timezone),
        "nextTime": (TIMESTAMP, lambda job: to_local_datetime(job.due, zone)),
        "paused": (BOOL, lambda job: job.paused),
        "priority": (INT, lambda job: job.options.priority),
        "parallelism": (INT, lambda job: job.options.parallelism),
        "problem": (STRING, lambda job: job.problem),
    }
    return build_table((job for job in jobs if job_id_pattern or not job.is_dormant), columns)


@builtin
def get_job_stat() -> Dictionary:
    """Return the counts of queued and running runs."""
    status = get_session().status()
    counts = {"queuedJobs": status.queued + status.held, "runningJobs": status.running + status.paused}
    return Dictionary.from_fields({"queuedLocalTasks": 0, "runningLocalTasks": 0, **counts, "queuedRemoteTasks": 0})


@builtin
def get_console_jobs() -> Table:
    """Return the runs in progress. Interactive statements run in their own process and are not listed."""
    zone = get_session().zone
    columns: Columns = {
        "node": (STRING, lambda run: run.machine),
        "userID": (STRING, lambda run: run.owner),
        "rootJobId": (STRING, _get_script_id),
        "jobType": (STRING, lambda run: "batch"),
        "desc": (STRING, lambda run: run.description),
        "priority": (INT, lambda run: run.options.priority),
        "parallelism": (INT, lambda run: run.options.parallelism),
        "receiveTime": (TIMESTAMP, lambda run: to_local_datetime(run.received, zone)),
    }
    return build_table(get_session().runs(states=STARTED_STATES), columns)


@builtin(addition=True)
def get_notifications(unread: bool = False) -> Table:
    """Return the current user's notifications, or only the `unread` ones, oldest first, and mark them as read."""
    zone = get_session().zone
    columns: Columns = {
        "time": (TIMESTAMP, lambda notification: to_local_datetime(notification.at, zone)),
        "topic": (STRING, lambda notification: notification.topic),
        "jobName": (STRING, lambda notification: notification.name),
        "jobId": (STRING, lambda notification: notification.run),
        "status": (STRING, lambda notification: notification.event),
        "message": (STRING, lambda notification: notification.message),
        "count": (INT, lambda notification: notification.count),
        "runDate": (DATE, lambda notification: notification.date),
        "nextStep": (STRING, lambda notification: notification.next_step),
    }
    return build_table(get_session().notifications(unread=unread), columns)


def _get_run_handle(run_id: str) -> RunHandle:
    """Return the handle for `run_id`, or else for the latest run of that name. Warn if a first run has newer ones."""
    try:
        handle = get_session().get_run(run_id, latest=False)
    except NotFound:
        return get_session().get_run(run_id)
    run = handle.record()
    if run.name == run_id != _get_script_id(run):
        return get_session().get_run(run_id)
    if run.job and run.name == run_id:
        with contextlib.suppress(NotFound):
            if (newest := get_session().get_run(run.job).id) != run.id:
                get_session().emit_warnings(
                    f"'{run_id}' is the job's first run. Its newest is '{newest}': see latestRun(\"{run_id}\")."
                )
    return handle


def _get_script_id(run: Run) -> str:
    """Return the ID of `run` as DolphinDB defines it."""
    return run.id.removesuffix(FIRST_RUN_SUFFIX)


def _build_runs_table(runs: list[Run]) -> Table:
    zone = get_session().zone
    columns: Columns = {
        "node": (STRING, lambda run: run.machine),
        "userID": (STRING, lambda run: run.owner),
        "jobId": (STRING, _get_script_id),
        "rootJobId": (STRING, lambda run: run.root or _get_script_id(run)),
        "jobDesc": (STRING, lambda run: run.description),
        "priority": (INT, lambda run: run.options.priority),
        "parallelism": (INT, lambda run: run.options.parallelism),
        "clientIp": (STRING, lambda run: ""),
        "clientPort": (INT, lambda run: INT.null),
        "receivedTime": (TIMESTAMP, lambda run: to_local_datetime(run.received, zone)),
        "startTime": (TIMESTAMP, lambda run: to_local_datetime(run.started, zone)),
        "endTime": (TIMESTAMP, lambda run: to_local_datetime(run.ended, zone)),
        "errorMsg": (STRING, lambda run: run.error),
        "status": (STRING, lambda run: run.state.value),
        "jobName": (STRING, lambda run: run.name),
        "runDate": (DATE, lambda run: run.date),
        "slot": (TIMESTAMP, lambda run: to_local_datetime(run.slot, zone)),
        "attempt": (INT, lambda run: run.attempt),
        "failure": (STRING, lambda run: str(run.failure or "")),
        "heldBy": (STRING, lambda run: run.held_by),
        "parameters": (
            STRING,
            lambda run: ", ".join(f"{name}={parameter.text}" for name, parameter in run.parameters.items()),
        ),
        "adHoc": (BOOL, lambda run: run.is_ad_hoc),
        "stale": (STRING, lambda run: run.stale),
    }
    return build_table(runs, columns)


def _get_times_trigger(job: Job) -> Times | None:
    return job.schedule.trigger if job.schedule and isinstance(job.schedule.trigger, Times) else None


def _to_scalar_or_vector(type_: Type, numbers: tuple[int, ...]) -> Value:
    items = [make_scalar(type_, number) for number in numbers] or [make_null(type_)]
    return items[0] if len(items) == 1 else pack_column(items)
