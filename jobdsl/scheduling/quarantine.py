"""Quarantine of a run or job whose handling raised an unexpected exception.

An exception can leave the in-memory state half updated, so it is never handled where it is raised. It collects the
records that were being handled, and the host rebuilds the scheduler from the last commit. The new scheduler quarantines
the innermost of those records that still exists, before it handles any other.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Concatenate, NamedTuple

from jobdsl.home import SYSTEM_ERRNOS
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.states import Failure, State

if TYPE_CHECKING:
    from jobdsl.scheduling.scheduler import Scheduler

_PROBLEM_PREFIX = "Quarantined"
_RECORDS_ATTRIBUTE = "jobdsl_records"


class RecordFailure(NamedTuple):
    """An exception's description, and the records that were being handled when it was raised, innermost first."""

    reason: str
    records: list[Run | Job]


def attribute_errors[Instance, Record: Run | Job, **Parameters, Result](
    method: Callable[Concatenate[Instance, Record, Parameters], Result],
) -> Callable[Concatenate[Instance, Record, Parameters], Result]:
    """Decorate `method` so that its exceptions are attributed to its first argument, a run or a job."""

    @functools.wraps(method)
    def wrapper(instance: Instance, record: Record, /, *args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        try:
            return method(instance, record, *args, **kwargs)
        except Exception as error:
            attribute_error(error, record)
            raise

    return wrapper


def attribute_error(error: Exception, record: Run | Job) -> None:
    """Record on `error` that it was raised while `record` was being handled."""
    vars(error).setdefault(_RECORDS_ATTRIBUTE, []).append(record)


def is_system_error(error: Exception) -> bool:
    """Return whether `error` is a failure of the disk, the database or a system limit, and so of no single record."""
    import duckdb

    if isinstance(error, OSError):
        return error.errno in SYSTEM_ERRNOS
    return isinstance(error, MemoryError | duckdb.Error)


def describe_exception(error: Exception) -> str:
    """Return the class name and message of `error`, as text that can be stored."""
    return f"{type(error).__name__}: {str(error)[:1000]}".encode(errors="replace").decode()


def get_record_failure(error: Exception) -> RecordFailure | None:
    """Return the records to which `error` is attributed, or None if there are none or it is a system error."""
    records = vars(error).get(_RECORDS_ATTRIBUTE)
    return RecordFailure(describe_exception(error), records) if records and not is_system_error(error) else None


def is_quarantined(job: Job) -> bool:
    """Return whether `job` is quarantined."""
    return job.paused and job.problem.startswith(_PROBLEM_PREFIX)


def quarantine_records(scheduler: Scheduler, failures: Sequence[RecordFailure]) -> None:
    """Quarantine one record for each of `failures`: a run ends as an Error, and a job is paused with the reason."""
    live = scheduler.live
    failures_by_run: dict[int, list[RecordFailure]] = {}
    for failure in failures:
        for record in failure.records:
            if isinstance(record, Run) and record.number in live.runs:
                failures_by_run.setdefault(record.number, []).append(failure)
                break
            if isinstance(record, Job) and record.key in live.jobs:
                _quarantine_job(scheduler, live.jobs[record.key], failure.reason)
                break
    for number, run_failures in failures_by_run.items():
        _quarantine_run(scheduler, live.runs[number], run_failures[0].reason, can_end_normally=len(run_failures) == 1)


def _quarantine_job(scheduler: Scheduler, job: Job, reason: str) -> None:
    job.paused = True
    scheduler.schedule_queue.update_next_slot(job)
    job.problem = (
        f"{_PROBLEM_PREFIX}, because the scheduler could not handle it ({reason}). "
        "Correct and resume the job, or delete it."
    )
    scheduler.notifications.notify_problem(job, job.problem)


def _quarantine_run(scheduler: Scheduler, run: Run, reason: str, can_end_normally: bool) -> None:
    """End `run`. Unless `can_end_normally`, skip its callback and its effects on other records, which have raised."""
    live = scheduler.live
    message = f"The scheduler could not handle this run, and ended it ({reason})."
    for pool in scheduler.dispatcher.pools.values():
        if run.number in pool.list_occupants():
            pool.abort(run.number, message)
    run.failure = Failure.ENVIRONMENT
    if can_end_normally:
        scheduler.lifecycle.end(run, State.ERROR, message)
        return
    live.set_state(run, State.ERROR)
    run.error = message
    run.ended = live.clock()
    scheduler.limits.cancel_timers(run)
    live.archive(run)
    if job := live.jobs.get(run.job):
        scheduler.notifications.notify_problem(job, f"{run.id}: {message}")
    else:
        scheduler.notifications.notify_owner(run, State.ERROR, message)
