"""The conditions under which a running scheduler leaves due work undone. The host adds its own to them."""

from typing import TYPE_CHECKING

from jobdsl.scheduling.quarantine import is_quarantined
from jobdsl.scheduling.records import Job, Notification
from jobdsl.scheduling.states import State

if TYPE_CHECKING:
    from jobdsl.scheduling.scheduler import Scheduler


def list_problems(scheduler: Scheduler) -> list[str]:
    """Return a message for each kind of work that `scheduler` is not doing. None names a job, as no login is needed."""
    live = scheduler.live
    problems = []
    if job_count := sum(map(_is_disabled, live.jobs.values())):
        problems.append(f"{_format_count(job_count, 'job')} cannot be scheduled. `jobdsl jobs` shows why.")
    if live.totals.suspended:
        ready_runs = (run for run in live.runs.values() if run.state is State.QUEUED and not run.held_by)
        if run_count := sum(not run.options.system for run in ready_runs):
            problems.append(
                f"{_format_count(run_count, 'run')} cannot start during the suspension. Run `jobdsl unsuspend`."
            )
    retried_numbers = {int(run.subject) for run in live.runs.values() if run.role == "delivery"}
    notifications = scheduler.notifications.all.values()
    if undelivered_count := sum(_is_undelivered(notification, retried_numbers) for notification in notifications):
        problems.append(
            f"{_format_count(undelivered_count, 'notification')} could not be delivered. "
            "`jobdsl notifications --all` shows why."
        )
    return problems


def _is_disabled(job: Job) -> bool:
    """Return whether `job` gets no slots for a reason other than a user's pause."""
    return bool(job.problem) and not job.deleted and (not job.paused or not job.program or is_quarantined(job))


def _is_undelivered(notification: Notification, retried_numbers: set[int]) -> bool:
    """Return whether a delivery of `notification` has failed, and either is being retried or has not been read."""
    return bool(notification.delivery_error) and (notification.number in retried_numbers or not notification.read_by)


def _format_count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
