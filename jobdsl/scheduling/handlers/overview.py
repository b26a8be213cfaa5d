"""Handlers of the requests in `scheduling/overview.py`."""

import itertools
from collections import Counter
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.scheduling.dependencies import list_upstream_names
from jobdsl.scheduling.handlers.queries import make_job_view
from jobdsl.scheduling.job_health import JobHealthChecker
from jobdsl.scheduling.overview import FindJobs, GetOverview, JobPage, ListActiveRuns, Overview
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.states import STARTED_STATES, State

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

_MAX_LISTED = 200


def get_overview(scheduler: Scheduler, request: GetOverview, caller: Caller) -> Overview:
    """Return the counts of active runs, and the delayed runs and stalled jobs, that `caller` may see."""
    live = scheduler.live
    runs = [run for run in live.runs.values() if run.role == "body" and caller.can_read(run)]
    states = Counter(run.state for run in runs)
    delayed = (run for run in runs if run.reported_late or (run.reported_blocked and run.held_by))
    jobs = _list_visible_jobs(scheduler, caller) if request.with_stalled else []
    health_checker = JobHealthChecker(live)
    stalled = (
        make_job_view(scheduler, job, health_checker=health_checker)
        for job in jobs
        if health_checker.describe_problem(job)
    )
    return Overview(
        caller.name,
        may_manage=not caller.owner_filter,
        running=states[State.RUNNING] + states[State.PAUSING],
        queued=states[State.QUEUED],
        paused=states[State.PAUSED],
        version=(live.totals.last_number, len(live.runs)),
        delayed=[replace(run, arguments=()) for run in itertools.islice(delayed, _MAX_LISTED)],
        stalled=list(itertools.islice(stalled, _MAX_LISTED)),
    )


def find_jobs(scheduler: Scheduler, request: FindJobs, caller: Caller) -> JobPage:
    """Return one page of the jobs whose names contain `request.search`."""
    text = request.search.casefold()
    jobs = _list_visible_jobs(scheduler, caller)
    if request.in_pipelines:
        upstream_names = {name for job in jobs for name in list_upstream_names(job.options.after)}
        jobs = [job for job in jobs if job.options.after or job.name in upstream_names]
    matches = [job for job in jobs if text in job.name.casefold() and (text or not job.is_dormant)]
    matches.sort(key=lambda job: (job.name.casefold(), job.key))
    return JobPage([make_job_view(scheduler, job) for job in matches[request.offset :][: request.limit]], len(matches))


def list_active_runs(scheduler: Scheduler, request: ListActiveRuns, caller: Caller) -> list[Run]:
    """Return the active runs of `request.job`, oldest first."""
    job = scheduler.live.get_job(request.job, caller.name)
    caller.require_read(job)
    runs = list(scheduler.live.get_active_runs(job))
    first_listed = len(runs) - request.limit
    return [
        replace(run, arguments=())
        for index, run in enumerate(runs)
        if index >= first_listed or run.state in STARTED_STATES
    ]


def _list_visible_jobs(scheduler: Scheduler, caller: Caller) -> list[Job]:
    return [job for job in scheduler.live.jobs.values() if not job.deleted and caller.can_read(job)]
