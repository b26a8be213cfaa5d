"""Built-ins that manage runs, schedules and the queue."""

from jobdsl.api.builtins.common import get_session, to_epoch_microseconds
from jobdsl.errors import NotFound
from jobdsl.scheduling import requests
from jobdsl.values import Value
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin


@builtin
def cancel_job(job_id: list[str]) -> None:
    """Cancel the runs in `jobId`, killing any that is running. An unknown ID is only logged."""
    for run_id in job_id:
        try:
            get_session().request(requests.Cancel(run_id))
        except NotFound as error:
            get_context().log(f"cancelJob: {error}")


@builtin
def cancel_console_job(root_job_id: list[str]) -> None:
    """Cancel the runs in `rootJobId`, as `cancelJob` does."""
    cancel_job.implementation(root_job_id)


@builtin
def delete_scheduled_job(job_id: str) -> None:
    """Delete the job `jobId`, but not its history."""
    get_session().request(requests.DeleteJob(job_id))


@builtin(addition=True)
def pause_job(job_id: str) -> None:
    """Pause the run `jobId` at its next safe point."""
    get_session().request(requests.Pause(job_id))


@builtin(addition=True)
def resume_job(job_id: str) -> None:
    """Resume the paused run `jobId`."""
    get_session().request(requests.Resume(job_id))


@builtin(addition=True)
def set_job_priority(job_id: str, priority: int) -> None:
    """Set the `priority` of the queued run `jobId`."""
    get_session().request(requests.SetPriority(job_id, priority))


@builtin(addition=True)
def pause_schedule(name: str) -> None:
    """Pause the schedule of the job `name`."""
    get_session().request(requests.PauseSchedule(name))


@builtin(addition=True)
def resume_schedule(name: str) -> None:
    """Resume the schedule of the job `name` from the current time."""
    get_session().request(requests.ResumeSchedule(name))


@builtin(addition=True)
def suspend_queue() -> None:
    """Stop starting runs, except those of system jobs."""
    get_session().suspend_queue()


@builtin(addition=True)
def resume_queue() -> None:
    """Resume starting runs after `suspendQueue`."""
    get_session().resume_queue()


@builtin(addition=True)
def purge_jobs(before: Value) -> int:
    """Delete the archived runs that ended before `before`, with their files. Return the run count."""
    return get_session().request(requests.Purge(to_epoch_microseconds(before, "before")))
