"""Handlers for a job's handle: its payload, rescheduling and deletion."""

import secrets
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.handlers.queries import compute_job_status, make_job_view
from jobdsl.scheduling.records import MAX_PAYLOAD_BYTES, Job, Run
from jobdsl.scheduling.states import STARTED_STATES
from jobdsl.triggers import format_instant

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler


def get_current_job(scheduler: Scheduler, request: requests.GetCurrentJob, caller: Caller) -> requests.JobView:
    """Return the job of the run of `caller`, creating one if the run was submitted without a job."""
    live = scheduler.live
    run = caller.run
    if run and run.role == "callback":
        run = live.find_run(run.subject)
    if run is None or not (run.job or run.active):
        raise Error("There is no current job: this code is not running in one.")
    if not run.job:
        job = Job(
            live.allocate_job_key(), run.name, run.owner, "once", run.description, run.program, options=run.options
        )
        job.arguments = run.arguments
        job.parameters = run.parameters
        job.run_count = 1
        job.last_started = run.started
        job.last_due = run.received
        job.latest_run = run.id
        live.add_job_to_indexes(job)
        live.save_job(job)
        live.attach(run, job)
    return make_job_view(scheduler, live.get_job(run.job, caller.name))


def get_payload(scheduler: Scheduler, request: requests.GetPayload, caller: Caller) -> bytes | None:
    """Return the last committed payload of `request.job`, or None."""
    job = _get_authorized_job(scheduler, request.job, caller, "read")
    return scheduler.store.blobs.get(job.payload) if job.payload else None


def commit_job(scheduler: Scheduler, request: requests.CommitJob, caller: Caller) -> None:
    """Store `request.payload` and `request.reschedule_at` atomically."""
    job = _get_authorized_job(scheduler, request.job, caller, "change")
    calling_run = _get_calling_run(job, caller)
    reschedule_at = request.reschedule_at
    if request.payload is not None:
        caller.require_ownership(job, "change its payload")
        check_payload(request.payload)
    if reschedule_at is not None and request.only_if_unique and not calling_run and not _is_unique(scheduler, job):
        raise Error(f"Another job named '{job.name}' has become pending, so nothing was committed.")
    if request.payload is not None:
        store_payload(scheduler, job, request.payload)
    if reschedule_at is not None:
        scheduler.lifecycle.reschedule(job, reschedule_at, is_self_scheduled=calling_run is not None)
        if calling_run:
            calling_run.reschedule_at = None
            scheduler.live.save_run(calling_run)
        else:
            scheduler.accounts.record_action(caller, "reschedule", job.name)


def reschedule_job(scheduler: Scheduler, request: requests.Reschedule, caller: Caller) -> bool:
    """Return whether `request.at` can be committed, and reserve it if the caller is the job's own run."""
    job = _get_authorized_job(scheduler, request.job, caller, "reschedule")
    if job.deleted:
        raise Error(f"The job '{job.name}' was deleted.")
    if request.at <= scheduler.live.clock():
        raise Error(f"reschedule needs a time in the future, not {format_instant(request.at, job.options.timezone)}.")
    if request.only_if_unique and not _is_unique(scheduler, job):
        return False
    if calling_run := _get_calling_run(job, caller):
        calling_run.reschedule_at = request.at
        scheduler.live.save_run(calling_run)
    return True


def delete_job(scheduler: Scheduler, request: requests.DeleteJob, caller: Caller) -> None:
    """Delete `request.job` now or, with `request.after_run`, when its run ends."""
    job = _get_authorized_job(scheduler, request.job, caller, "delete")
    if job.options.system:
        caller.require_admin("delete a system job")
    running = _get_calling_run(job, caller) or next(
        (run for run in scheduler.live.get_active_runs(job) if run.state in STARTED_STATES), None
    )
    if request.after_run and running:
        running.removes_job = True
        scheduler.live.save_run(running)
    elif not job.deleted:
        scheduler.lifecycle.delete(job, f"The job was deleted by {caller.name}.")
    scheduler.accounts.record_action(caller, "delete", job.name)


def check_payload(payload: bytes | None) -> None:
    """Raise `Error` if `payload` exceeds `MAX_PAYLOAD_BYTES`."""
    if payload is not None and len(payload) > MAX_PAYLOAD_BYTES:
        raise Error(f"The payload takes {len(payload) / 2**20:.1f} MB, over the limit of 16 MB. It was not stored.")


def store_payload(scheduler: Scheduler, job: Job, payload: bytes) -> None:
    """Replace the payload of `job` with `payload`."""
    live = scheduler.live
    live.store.blobs.drop([job.payload] if job.payload else [])
    job.payload = secrets.token_hex(16)
    live.store.blobs.put(job.payload, payload)
    live.save_job(job)


def _get_authorized_job(scheduler: Scheduler, name: str, caller: Caller, action: str) -> Job:
    job = scheduler.live.get_job(name, caller.name)
    caller.require_control(job, action)
    return job


def _get_calling_run(job: Job, caller: Caller) -> Run | None:
    return caller.run if caller.run and caller.run.job == job.key else None


def _is_unique(scheduler: Scheduler, job: Job) -> bool:
    """Return whether no other job with the owner and name of `job` is pending or has reserved a time."""
    for other in scheduler.live.get_jobs_by_name(job.name):
        is_competitor = other is not job and other.owner == job.owner
        if is_competitor and (
            other.once_at is not None or compute_job_status(scheduler, other) in ("New", "Rescheduled", "Queued")
        ):
            return False
    return not any(
        run.reschedule_at is not None or run.state not in STARTED_STATES
        for run in scheduler.live.runs.values()
        if run.name == job.name and run.owner == job.owner and run.job != job.key and run.role == "body"
    )
