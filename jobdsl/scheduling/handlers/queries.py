"""Handlers of read-only requests."""

import fnmatch
import itertools
import os
import re
from collections import Counter
from datetime import date, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import Error, NotFound, Refused
from jobdsl.home import FIRST_RUN_SUFFIX
from jobdsl.scheduling import remediation_hints, requests
from jobdsl.scheduling.handlers.occurrences import find_current_run, list_stale_runs
from jobdsl.scheduling.job_health import JobHealthChecker
from jobdsl.scheduling.records import Action, Job, Notification, Run
from jobdsl.scheduling.requests import JobStatus, JobView, Status
from jobdsl.scheduling.states import ACTIVE_STATES, STARTED_STATES, State
from jobdsl.scheduling.store.history import RunFilter

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

_MAX_PREVIOUS_CANDIDATES = 50
_MAX_LISTED_DATES = 10
_STATUS_BY_LAST_STATE: dict[State | None, JobStatus] = {None: "New", State.FINISHED: "Finished", State.ERROR: "Error"}


def make_job_view(
    scheduler: Scheduler, job: Job, slot_count: int = 0, health_checker: JobHealthChecker | None = None
) -> JobView:
    """Return a view of `job` with its next `slot_count` slots. A listing shares one `health_checker`."""
    problem = (health_checker or JobHealthChecker(scheduler.live)).describe_problem(job)
    if latest := scheduler.live.get_active_run(job.latest_run):
        outcome: State | None = latest.state
    else:
        # Format 1 has no `latest_state`.
        outcome = job.latest_state or (job.recent[-1] if job.recent else None)
    job_copy = replace(job, arguments=(), problem=problem)
    next_slots = scheduler.schedule_queue.list_upcoming(job, slot_count)
    view = JobView(job_copy, compute_job_status(scheduler, job), next_slots, outcome)
    if job.kind != "once":
        failed_dates = scheduler.live.occurrences.list_failed_dates(job.name)
        view.failed_dates = failed_dates[-_MAX_LISTED_DATES:]
        view.failed_date_count = len(failed_dates)
        stale_dates = scheduler.live.occurrences.list_stale_dates(job.name)
        view.stale_dates = stale_dates[-_MAX_LISTED_DATES:]
        view.stale_date_count = len(stale_dates)
    return view


def _make_run_view(scheduler: Scheduler, run: Run) -> Run:
    """Return a copy of `run` with its stale mark, and without its arguments, which may be large."""
    is_suspended = scheduler.live.totals.suspended
    cause = scheduler.live.occurrences.find_stale_cause(run)
    return replace(
        run,
        arguments=(),
        held_by=scheduler.dispatcher.get_wait_reason(run)
        if is_suspended
        else scheduler.dispatcher.get_hold_reason(run),
        stale=cause.describe_change() if cause else "",
    )


def compute_job_status(scheduler: Scheduler, job: Job) -> JobStatus:
    """Return the status of `job` as its handle reports it."""
    states = {run.state for run in scheduler.live.get_active_runs(job)}
    if states & STARTED_STATES:
        return "Running"
    if job.deleted:
        return "Deleted"
    if states:
        return "Queued"
    if job.once_at is not None or job.next_slot is not None or (job.paused and job.schedule):
        return "New" if job.last_state is None else "Rescheduled"
    return _STATUS_BY_LAST_STATE.get(job.last_state, "Deleted")


def list_jobs(scheduler: Scheduler, request: requests.ListJobs, caller: Caller) -> list[JobView]:
    """Return the jobs that match `request.pattern` and that `caller` may see."""
    live = scheduler.live
    wildcards = re.sub("%+", "*", re.sub(r"[*[]", r"[\g<0>]", request.pattern or "%"))
    matches = re.compile(fnmatch.translate(wildcards)).match
    jobs = (job for job in live.jobs.values() if not job.deleted and caller.can_read(job) and matches(job.name))
    page = itertools.islice(itertools.islice(jobs, request.offset, None), request.limit)
    health_checker = JobHealthChecker(live)
    return [make_job_view(scheduler, job, 3 if request.detailed else 0, health_checker) for job in page]


def get_job(scheduler: Scheduler, request: requests.GetJob, caller: Caller) -> JobView:
    """Return `request.job` with its next three slots."""
    job = scheduler.live.get_job(request.job, caller.name)
    caller.require_read(job)
    return make_job_view(scheduler, job, slot_count=3)


def list_runs(scheduler: Scheduler, request: requests.ListRuns, caller: Caller) -> list[Run]:
    """Return the active and archived runs that match `request` and that `caller` may read, newest first."""
    live = scheduler.live
    name = live.jobs[request.name].name if request.name in live.jobs else request.name
    before = min(filter(None, [request.before, live.totals.last_number + 1]))
    owner = caller.owner_filter
    others_jobs = (job for job in live.jobs.values() if job.owner != owner and not job.deleted) if owner else ()
    shared_jobs = tuple(f"{job.owner}/{job.name}" for job in others_jobs if caller.can_read(job))
    search = RunFilter(
        before, name, request.date, owner, request.states, request.search.lower(), shared_jobs, tuple(caller.principals)
    )
    _record_watcher(scheduler, caller)
    if request.stale:
        return [_make_run_view(scheduler, run) for run in list_stale_runs(live, search, request.limit, caller)]
    active = (run for run in reversed(live.runs.values()) if run.role == "body" and search.matches(run))
    runs = list(itertools.islice(active, request.limit))
    if not (request.states and ACTIVE_STATES.issuperset(request.states)):
        runs += live.store.history.search_runs(search, request.limit)
    return [_make_run_view(scheduler, run) for run in sorted(runs, key=lambda run: -run.number)[: request.limit]]


def get_run(scheduler: Scheduler, request: requests.GetRun, caller: Caller) -> Run:
    """Return the run whose ID is `request.name` or, with `request.latest`, the latest run of that job."""
    _record_watcher(scheduler, caller)
    run = _find_latest_run(scheduler, request, caller) if request.latest else None
    run = run or get_authorized_run(scheduler, request.name, caller)
    scheduler.lifecycle.awaited_children.record_wait(caller.run, run)
    return _make_run_view(scheduler, run)


def get_authorized_run(scheduler: Scheduler, run_id: str, caller: Caller, action: str = "read") -> Run:
    """Return the run `run_id`, or the first run of that name.

    Raise `NotFound`, or `Refused` if `caller` may not perform `action` on it.
    """
    live = scheduler.live
    run = live.find_run(run_id)
    if run is None and (first_id := live.ids.get_first_dated_id(run_id.removesuffix(FIRST_RUN_SUFFIX))):
        run = live.find_run(first_id)
    if run is None or run.role != "body":
        if any(not job.latest_run for job in live.get_jobs_by_name(run_id)):
            raise NotFound(f"The job '{run_id}' has not run yet.")
        raise NotFound(f"There is no run '{run_id}'.{live.suggest_job_name(run_id, caller.name)}")
    if action == "read":
        caller.require_read(run)
    else:
        caller.require_control(run, action)
    return run


def _find_latest_run(scheduler: Scheduler, request: requests.GetRun, caller: Caller) -> Run | None:
    live = scheduler.live
    name = request.name
    if request.date is None and _is_submission_id(scheduler, name):
        return None
    if request.date is None and (name in live.jobs or len(live.get_jobs_by_name(name)) == 1):
        job = live.get_job(name, caller.name)
        if not job.latest_run:
            raise NotFound(f"The job '{job.name}' has not run yet.")
        if live.find_run(job.latest_run) is None:
            raise NotFound(f"The latest run of '{job.name}', {job.latest_run}, has been purged.")
        return get_authorized_run(scheduler, job.latest_run, caller)
    job_name = live.jobs[name].name if name in live.jobs else name
    if request.date and (current := find_current_run(live, job_name, request.date, caller)):
        return current
    states = tuple(state for state in State if state is not State.SKIPPED)
    runs = list_runs(scheduler, requests.ListRuns(name, states, date=request.date, limit=1), caller)
    if request.date and not runs:
        raise NotFound(f"'{name}' has no run for {request.date}.")
    return runs[0] if runs else None


def _is_submission_id(scheduler: Scheduler, name: str) -> bool:
    """Return whether `name` is the ID of a submitted run, and not the name of a recurring job."""
    if name in scheduler.live.jobs or any(job.kind != "once" for job in scheduler.live.get_jobs_by_name(name)):
        return False
    run = scheduler.live.find_run(name)
    return run is not None and run.origin == "submit"


def get_previous_run(scheduler: Scheduler, request: requests.GetPreviousRun, caller: Caller) -> Run | None:
    """Return the run whose value is the `previous` of `request.run`, or None."""
    run = get_authorized_run(scheduler, request.run, caller)
    history = scheduler.store.history

    def find_newest(day: date, before: int) -> Run | None:
        candidates = history.search_runs(
            RunFilter(before, run.name, day, run.owner, (State.FINISHED,)), _MAX_PREVIOUS_CANDIDATES
        )
        # An ad hoc run is a baseline only for another with the same parameters.
        comparable = (
            candidate
            for candidate in candidates
            if not candidate.is_ad_hoc or (run.is_ad_hoc and candidate.parameters == run.parameters)
        )
        return next(comparable, None)

    if same_day := find_newest(run.date, run.number):
        return same_day
    # Search by date, because a backfill assigns new numbers to old dates. Most jobs succeeded within a week, so try
    # that first.
    last = run.date - timedelta(days=1)
    for first in (last - timedelta(days=7), date.min):
        for day in history.list_finished_dates(run.name, first, last):
            if previous := find_newest(day, scheduler.live.totals.last_number + 1):
                return previous
    return None


def _record_watcher(scheduler: Scheduler, caller: Caller) -> None:
    if caller.run:
        scheduler.dispatcher.watchers.add(caller.run.number)


def await_runs(scheduler: Scheduler, request: requests.AwaitRuns, caller: Caller) -> list[Run]:
    """Return the first run of `request.ids` if it has ended, and the consecutive ones after it that ended recently."""
    if caller.run and caller.run.id in request.ids[:1]:
        raise Error(f"A run cannot wait for itself, and {caller.run.id} is the calling run.")
    ended: list[Run] = []
    for run_id in request.ids:
        run = scheduler.live.get_cached_run(run_id) if ended else get_authorized_run(scheduler, run_id, caller)
        if run and not ended:
            scheduler.lifecycle.awaited_children.record_wait(caller.run, run)
        if run is None or run.active or (ended and run.owner != ended[0].owner):
            break
        ended.append(run)
    return ended


def explain_wait(scheduler: Scheduler, request: requests.ExplainWait, caller: Caller) -> requests.Wait:
    """Return what the queued `request.run` waits for, and the command that would unblock it."""
    run = get_authorized_run(scheduler, request.run, caller)
    reason = scheduler.dispatcher.get_wait_reason(run)
    cause = scheduler.waiting.upstream.find_idle_cause(run)
    return requests.Wait(reason, cause is not None, remediation_hints.format_unblock_hint(scheduler.live, cause))


def read_file(scheduler: Scheduler, request: requests.ReadFile, caller: Caller) -> bytes | None:
    """Return one chunk of a run's file from `request.offset`, or None if the file does not exist."""
    run = get_authorized_run(scheduler, request.run, caller)
    try:
        with Path(scheduler.live.home.get_run_file(run.id, request.suffix)).open("rb") as file:
            return os.pread(file.fileno(), requests.CHUNK_BYTES, request.offset)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise Error(f"Cannot read the {request.suffix} file of {run.id}: {error.strerror}.") from error


def get_source(scheduler: Scheduler, request: requests.GetSource, caller: Caller) -> str:
    """Return the stored source of the body of `request.run`, or its file's contents when it ran."""
    run = get_authorized_run(scheduler, request.run, caller)
    body = scheduler.live.load_program(run.program).body
    if body.path and (snapshot := Path(scheduler.live.home.get_run_file(run.id, ".source"))).is_file():
        return f"{body.source}\n\n{snapshot.read_text(encoding='utf-8', errors='replace')}"
    return body.source or body.title


def list_notifications(scheduler: Scheduler, request: requests.ListNotifications, caller: Caller) -> list[Notification]:
    """Return the notifications addressed to `caller`, oldest first."""
    newer = itertools.takewhile(
        lambda notification: notification.number > request.after, reversed(scheduler.notifications.all.values())
    )
    addressed = (
        notification
        for notification in newer
        if caller.name in notification.users and not (request.unread and caller.name in notification.read_by)
    )
    return list(itertools.islice(addressed, request.limit))[::-1]


def list_actions(scheduler: Scheduler, request: requests.ListActions, caller: Caller) -> list[Action]:
    """Return up to `request.limit` entries of the audit log, newest first. `caller` needs MANAGE_JOBS."""
    caller.require("MANAGE_JOBS", "read the record of management actions")
    return scheduler.store.history.list_actions(request.limit)


def get_status(scheduler: Scheduler, user_token: str, run_token: str) -> Status:
    """Return the status of `scheduler`.

    It needs no login (`user_token` or `run_token`), so that a monitor can call it, but names no job without one.
    """
    live = scheduler.live
    pools = scheduler.dispatcher.pools.values()
    earliest = scheduler.schedule_queue.peek_earliest()
    states = Counter("held" if run.held_by else run.state for run in live.runs.values())
    response = Status(
        os.getpid(),
        fault=" ".join(pool.error_message for pool in pools if pool.error_message),
        suspended=live.totals.suspended,
        pending=scheduler.has_pending_work,
        busy=scheduler.dispatcher.is_busy,
        queued=states[State.QUEUED],
        held=states["held"],
        running=states[State.RUNNING] + states[State.PAUSING],
        paused=states[State.PAUSED],
        workers=sum(pool.get_capacity() for pool in pools),
        next_slot=earliest[0] if earliest else None,
        next_event=scheduler.get_next_event_time(),
    )
    try:
        caller = scheduler.accounts.identify(user_token, run_token)
    except Refused:
        return response
    response.unread = len(scheduler.notifications.list_unread(caller.name))
    if earliest and caller.can_read(earliest[1]):
        response.next_job = earliest[1].name
    return response
