"""Handlers that manage runs, schedules, the queue and the history."""

import contextlib
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import Error, Refused
from jobdsl.home import escape_file_name
from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.handlers.queries import get_authorized_run
from jobdsl.scheduling.live_state import find_blob_keys
from jobdsl.scheduling.module_sources import delete_unused_sources
from jobdsl.scheduling.records import Backfill, Job, Run
from jobdsl.scheduling.states import State

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler


def cancel_run(scheduler: Scheduler, request: requests.Cancel, caller: Caller) -> State:
    """Cancel `request.run` and return its state, which is its own outcome if it ended first."""
    run = _get_non_system_run(scheduler, request.run, caller, "cancel")
    if run.active:
        scheduler.lifecycle.cancel(run, f"The job was cancelled by {caller.name}.")
        scheduler.accounts.record_action(caller, "cancel", run.id)
    return run.state


def pause_run(scheduler: Scheduler, request: requests.Pause, caller: Caller) -> State:
    """Request that the running `request.run` pause, and return its state."""
    run = _get_non_system_run(scheduler, request.run, caller, "pause")
    if run.state not in (State.PAUSING, State.PAUSED):
        pool = scheduler.dispatcher.get_pool(run)
        if run.state is not State.RUNNING or pool is None:
            raise Error(f"Only a running job can be paused, and {run.id} is {run.state}.")
        _change_state(scheduler, run, State.PAUSING, caller, "pause")
        # Commit first: a paused worker whose run is stored as Running could never be resumed.
        scheduler.commit()
        pool.pause(run.number)
    return run.state


def resume_run(scheduler: Scheduler, request: requests.Resume, caller: Caller) -> State:
    """Resume the paused `request.run`, even if that exceeds `workers`, and return its state."""
    run = get_authorized_run(scheduler, request.run, caller, "resume")
    pool = scheduler.dispatcher.get_pool(run)
    if run.state not in (State.PAUSING, State.PAUSED) or pool is None:
        raise Error(f"Only a paused job can be resumed, and {run.id} is {run.state}.")
    pool.resume(run.number)
    _change_state(scheduler, run, State.RUNNING, caller, "resume")
    return run.state


def set_priority(scheduler: Scheduler, request: requests.SetPriority, caller: Caller) -> int:
    """Set the priority of the queued `request.run`, clamped to the caller's limit, and return it."""
    run = _get_non_system_run(scheduler, request.run, caller, "change the priority of")
    scheduler.lifecycle.revoke_dispatch(run)
    if run.state is not State.QUEUED:
        raise Error(f"Only a waiting run's priority can change, and {run.id} is {run.state}.")
    run.options = replace(run.options, priority=min(request.priority, caller.user.max_priority))
    scheduler.live.save_run(run)
    scheduler.dispatcher.requeue(run)
    scheduler.accounts.record_action(caller, f"set priority {run.options.priority}", run.id)
    return run.options.priority


def pause_schedule(scheduler: Scheduler, request: requests.PauseSchedule, caller: Caller) -> None:
    """Stop scheduling slots for `request.job`."""
    job = scheduler.live.get_job(request.job, caller.name)
    caller.require_control(job, "pause")
    _reject_system_job(job, "pause")
    scheduler.slots.record_overdue_as_missed(job)
    job.paused = True
    scheduler.live.graph.clear_cache()
    scheduler.schedule_queue.update_next_slot(job)
    scheduler.accounts.record_action(caller, "pause schedule", job.name)


def resume_schedule(scheduler: Scheduler, request: requests.ResumeSchedule, caller: Caller) -> None:
    """Schedule slots for `request.job` from now on."""
    job = scheduler.live.get_job(request.job, caller.name)
    caller.require_control(job, "resume")
    if not job.program:
        raise Error(f"The job '{job.name}' cannot run. {job.problem}")
    if job.paused:
        job.paused = False
        scheduler.live.graph.clear_cache()
        job.accounted_until = max(job.accounted_until, scheduler.live.clock())
    scheduler.schedule_queue.update_next_slot(job)
    scheduler.accounts.record_action(caller, "resume schedule", job.name)


def suspend_queue(scheduler: Scheduler, request: requests.SuspendQueue, caller: Caller) -> None:
    """Stop starting runs on behalf of `caller`, and recall those that were dispatched but have not started."""
    _set_suspended(scheduler, caller, True, "suspend the queue")
    for run in scheduler.dispatcher.list_dispatched_runs():
        scheduler.lifecycle.revoke_dispatch(run)


def resume_queue(scheduler: Scheduler, request: requests.ResumeQueue, caller: Caller) -> None:
    """Start runs again after a suspension, on behalf of `caller`."""
    _set_suspended(scheduler, caller, False, "resume the queue")


def purge_runs(scheduler: Scheduler, request: requests.Purge, caller: Caller) -> int:
    """Delete the runs that ended before `request.before`, or only their files, and return their count."""
    caller.require("PURGE_JOBS", "purge archived runs")
    live = scheduler.live
    excluded_ids = [run.subject for run in live.runs.values() if run.role == "callback"]
    run_ids = live.store.history.list_ended_before(request.before, excluded_ids)
    if request.dry_run:
        return len(run_ids)
    # Files first: that frees space on a full disk, and if the host dies now, the next purge still finds the records.
    file_stems = {escape_file_name(run_id) for run_id in run_ids}
    with contextlib.suppress(FileNotFoundError), os.scandir(live.home.run_files) as entries:
        for entry in entries:
            if entry.name.rpartition(".")[0] in file_stems:
                Path(entry).unlink(missing_ok=True)
    scheduler.checkpoint()
    live.store.history.purge(request.before, excluded_ids, values_only=request.files_only)
    live.clear_run_cache()
    if not request.files_only:
        _collect_garbage(scheduler, request.before, set(run_ids))
    scheduler.accounts.record_action(caller, "purge files" if request.files_only else "purge", f"{len(run_ids)} runs")
    return len(run_ids)


def mark_read(scheduler: Scheduler, request: requests.MarkRead, caller: Caller) -> None:
    """Mark the requested notifications as read by `caller`."""
    selected = set(request.numbers)
    for notification in scheduler.notifications.list_unread(caller.name):
        if notification.number <= request.until or notification.number in selected:
            notification.read_by += (caller.name,)
            scheduler.notifications.save(notification)


def redeliver(scheduler: Scheduler, request: requests.Redeliver, caller: Caller) -> int:
    """Start a delivery for each undelivered target, even if it awaits a retry, and return their count.

    `caller` needs MANAGE_JOBS.
    """
    caller.require("MANAGE_JOBS", "send notifications again")
    delayed_runs = [run for run in scheduler.live.runs.values() if run.role == "delivery" and run.held_by]
    for run in delayed_runs:
        run.not_before = scheduler.live.clock()
        scheduler.live.save_run(run)
        scheduler.waiting.admit(run)
    return len(delayed_runs) + sum(map(scheduler.run_factory.enqueue_deliveries, scheduler.notifications.all.values()))


def authorize_stop(scheduler: Scheduler, request: requests.Stop, caller: Caller) -> None:
    """Authorize and audit a stop by `caller`. The host performs it."""
    caller.require("MANAGE_JOBS", "stop the scheduler")
    scheduler.accounts.record_action(caller, "stop")


def _collect_garbage(scheduler: Scheduler, before: int, purged: set[str]) -> None:
    """Delete the obsolete jobs, notifications, backfills, programs and URLs that only `purged` runs referenced."""
    live, notifications = scheduler.live, scheduler.notifications
    for job in list(live.jobs.values()):
        is_obsolete = job.deleted or (job.kind == "once" and job.once_at is None)
        has_no_history = job.latest_run in purged or (not job.latest_run and job.accounted_until < before)
        if is_obsolete and has_no_history and not live.get_active_runs(job):
            live.remove_job_from_indexes(job)
            live.store.remove(job.key, Job)
    for notification in [
        notification
        for notification in notifications.all.values()
        if notification.run in purged and not notification.undelivered
    ]:
        notifications.remove(notification)
    for key in [key for key, backfill in live.backfills.items() if backfill.ended and backfill.ended < before]:
        del live.backfills[key]
        live.store.remove(key, Backfill)
    # A run reports its modules only when it ends.
    oldest_start = min((run.started for run in live.runs.values() if run.started), default=math.inf)
    delete_unused_sources(live.home, live.store.history.list_module_hashes(), oldest_start / SECOND - 1)
    # A job that cannot be loaded references an unknown program, which must be retained.
    if all(job.program for job in live.jobs.values()):
        records: list[Job | Run] = [*live.jobs.values(), *live.runs.values()]
        programs = {record.program for record in records} | live.store.history.list_program_keys()
        values = [argument for record in records for argument in record.arguments]
        values += [parameter.packed for record in records for parameter in record.parameters.values()]
        undelivered = (target for notification in notifications.all.values() for target in notification.undelivered)
        notifications.urls.delete_all_except(
            [*undelivered, *(entry for record in records for entry in record.options.alert)]
        )
        live.store.blobs.delete_all_except(
            {*programs, *find_blob_keys(values), *(job.payload for job in live.jobs.values())}
        )


def _get_non_system_run(scheduler: Scheduler, run_id: str, caller: Caller, action: str) -> Run:
    run = get_authorized_run(scheduler, run_id, caller, action)
    _reject_system_job(run, action)
    return run


def _reject_system_job(target: Job | Run, action: str) -> None:
    if target.options.system:
        raise Refused(f"Cannot {action} '{target.name}': it is a system job.")


def _change_state(scheduler: Scheduler, run: Run, state: State, caller: Caller, action: str) -> None:
    scheduler.live.set_state(run, state)
    scheduler.live.save_run(run)
    scheduler.accounts.record_action(caller, action, run.id)


def _set_suspended(scheduler: Scheduler, caller: Caller, suspended: bool, action: str) -> None:
    caller.require("MANAGE_JOBS", action)
    scheduler.live.totals.suspended = suspended
    scheduler.live.save_totals()
    scheduler.accounts.record_action(caller, action)
