"""Handlers that read the status of occurrences."""

import shlex
from collections.abc import Iterator
from datetime import date
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import NotFound
from jobdsl.scheduling import remediation_hints
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.occurrence_requests import Incident, ListIncidents, ListOccurrences
from jobdsl.scheduling.records import Cause, Job, Run
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store.history import RunFilter

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

_STALE = "Stale"
_PREFETCH_DAYS = 400


def list_recurring_jobs(live: LiveState, caller: Caller) -> list[Job]:
    """Return the jobs that have occurrences and that `caller` may see."""
    jobs = (job for job in live.jobs.values() if job.kind != "once" and not job.deleted)
    return [job for job in jobs if caller.can_read(job)]


def find_current_run(live: LiveState, name: str, day: date, caller: Caller) -> Run | None:
    """Return the current run of the job `name` for `day`, or None if `name` has no occurrences.

    An ad hoc caller gets the ad hoc upstream run that it was started with.
    """
    if caller.run and caller.run.date == day and name in caller.run.ad_hoc_upstream:
        run_id = caller.run.ad_hoc_upstream[name]
    elif not live.occurrences.is_indexed(name):
        return None
    elif occurrence := live.occurrences.find(name, day):
        run_id = occurrence.run
    elif live.find_recurring_job(name):
        raise NotFound(f"'{name}' has no run for {day}, not counting ad hoc runs.")
    else:
        return None
    if (run := live.find_run(run_id)) is None:
        raise NotFound(f"The run of '{name}' for {day} has been purged.")
    caller.require_read(run)
    return run


def list_stale_runs(live: LiveState, search: RunFilter, limit: int, caller: Caller) -> list[Run]:
    """Return the newest `limit` stale runs that match `search`. A purged one has only its ID, name and date."""
    summaries = [
        _make_summary_run(job, occurrence)
        for job in list_recurring_jobs(live, caller)
        if search.name in ("", job.name)
        for occurrence in live.occurrences.list_stale(job.name)
    ]
    summaries = sorted(filter(search.matches, summaries), key=lambda run: -run.number)[:limit]
    archived = {run.number: run for run in live.store.history.list_runs([run.id for run in summaries])}
    return [archived.get(run.number, run) for run in summaries]


def list_occurrences(scheduler: Scheduler, request: ListOccurrences, caller: Caller) -> list[Occurrence]:
    """Return the requested occurrences of the jobs that `caller` may see."""
    live = scheduler.live
    listed: list[Occurrence] = []
    for name in dict.fromkeys(request.names):
        job = live.find_recurring_job(name)
        bounds = live.occurrences.get_bounds(name)
        if not (job and bounds and caller.can_read(job)):
            continue
        first = max(bounds[0], request.first or date.min)
        newest: list[Occurrence] = []
        for day in _iter_dates_backwards(live, name, first, min(bounds[1], request.last or date.max)):
            newest += reversed(live.occurrences.list_for_date(name, day))
            if len(newest) >= request.limit:
                break
        listed += (replace(occurrence, inputs=(), tables_read=()) for occurrence in newest[: request.limit][::-1])
    return listed


def list_incidents(scheduler: Scheduler, request: ListIncidents, caller: Caller) -> list[Incident]:
    """Return one incident for each cause of the failed, blocked and stale occurrences that `caller` may see."""
    live = scheduler.live
    groups: dict[tuple[object, ...], tuple[Cause, list[Occurrence]]] = {}
    root_causes: dict[tuple[str, date], Cause] = {}
    for job in list_recurring_jobs(live, caller):
        for occurrence in live.occurrences.list_stale(job.name):
            if cause := occurrence.stale:
                groups.setdefault((_STALE, cause.run or cause), (cause, []))[1].append(occurrence)
        for occurrence in _iter_failures(live, job, request.since or date.min):
            cause = Cause(occurrence.name, occurrence.date, occurrence.run)
            if occurrence.blocked_by:
                cause = live.occurrences.find_root_cause(occurrence.name, occurrence.date, root_causes)
            # The failed slots of one date share an incident, as do all dates of one Missed run.
            origin = live.occurrences.find(cause.name, cause.date) if occurrence.blocked_by else occurrence
            key = cause.run if origin and origin.state is State.MISSED else cause.date
            groups.setdefault((cause.name, key), (cause, []))[1].append(occurrence)
    newest = sorted(groups.values(), key=lambda group: max(member.number for member in group[1]), reverse=True)
    return [_make_incident(live, cause, members) for cause, members in newest[: request.limit]]


def _iter_dates_backwards(live: LiveState, name: str, first: date, last: date) -> Iterator[date]:
    for index, ordinal in enumerate(range(last.toordinal(), first.toordinal() - 1, -1)):
        day = date.fromordinal(ordinal)
        if index % _PREFETCH_DAYS == 0:
            live.store.occurrences.prefetch(
                name, date.fromordinal(max(ordinal - _PREFETCH_DAYS, first.toordinal())), day
            )
        yield day


def _iter_failures(live: LiveState, job: Job, since: date) -> Iterator[Occurrence]:
    """Yield the occurrences of `job` from the date `since` that have failed, and the active ones that are stuck."""
    for day in live.occurrences.list_failed_dates(job.name):
        if day >= since:
            yield from (other for other in live.occurrences.list_for_date(job.name, day) if other.is_failed)
    stuck_runs = (run for run in live.get_active_runs(job) if run.blocked_by and not run.is_ad_hoc)
    yield from map(Occurrence.from_run, stuck_runs)


def _make_incident(live: LiveState, cause: Cause, members: list[Occurrence]) -> Incident:
    # A blocked dependent can have a later date than its cause.
    days = [member.date for member in members if member.stale or member.name == cause.name] or [cause.date]
    first, last = min(days), max(days)
    names = list(dict.fromkeys(member.name for member in members))
    count = sum(member.missed_count or 1 for member in members)
    if members[0].stale:
        return Incident(cause, _STALE, first, last, count, names, cause.describe_change(), "jobdsl rerun --stale")
    failed = next((member for member in members if member.run == cause.run), None)
    failed = failed or live.occurrences.find(cause.name, cause.date)
    outcome = failed.state.value if failed else "No run"
    job = live.find_recurring_job(cause.name)
    if job is None:
        command = f"jobdsl schedule {shlex.quote(cause.name)} FILE"
    elif outcome == State.MISSED:
        command = remediation_hints.format_catch_up_command(live, job, first, last)
    else:
        command = remediation_hints.format_run_command(live, job, cause.date)
    period = f"{first} to {last}" if outcome == State.MISSED and first != last else cause.date
    return Incident(cause, outcome, first, last, count, names, f"{cause.name}: {outcome} for {period}", command)


def _make_summary_run(job: Job, occurrence: Occurrence) -> Run:
    run = Run(
        occurrence.number,
        occurrence.run,
        job.name,
        job.owner,
        job.description,
        job.program,
        job.options,
        occurrence.at,
        occurrence.date,
    )
    run.origin = "slot"
    run.job = job.key
    run.slot = occurrence.covered_slot
    run.occurrence_slot = occurrence.slot
    run.state = occurrence.state
    run.ended = occurrence.ended
    return run
