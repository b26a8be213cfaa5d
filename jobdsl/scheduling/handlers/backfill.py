"""Handlers that run past slots: backfills and re-runs."""

import contextlib
import shlex
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.scheduling.handlers.create import get_runnable_job
from jobdsl.scheduling.handlers.occurrences import list_recurring_jobs
from jobdsl.scheduling.handlers.queries import get_authorized_run
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_requests import RerunStale
from jobdsl.scheduling.records import Backfill, Job, Origin, Run, format_run_id
from jobdsl.scheduling.requests import BackfillPlan, GetBackfill, PlannedRun, StartBackfill
from jobdsl.scheduling.rerun_plans import DateRangePlanner, PlannedOccurrence
from jobdsl.scheduling.stale_plans import plan_stale
from jobdsl.scheduling.states import State
from jobdsl.triggers import read_holidays, to_datetime

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

_MAX_ACTIVE_RUN_WARNINGS = 5


def start_backfill(scheduler: Scheduler, request: StartBackfill, caller: Caller) -> BackfillPlan:
    """Plan a backfill or a re-run, queue it unless `request.dry_run`, and return the plan."""
    live = scheduler.live
    job = get_runnable_job(scheduler, request.job, caller)
    if request.ad_hoc_run:
        return _repeat_ad_hoc_run(scheduler, job, request, caller)
    _validate_request(scheduler, job, request)
    planner = DateRangePlanner(live, scheduler.dispatcher, job, request.first, request.last, request.repeat)
    planned = planner.plan(request.downstream)
    own = [occurrence for occurrence in planned if occurrence.job is job]
    own_active = [run for run in planner.active_runs.values() if run.job == job.key]
    plan = _describe_plan(job.options.timezone, planned, job)
    plan.slots = [occurrence.slot for occurrence in own if occurrence.slot is not None]
    if request.repeat:
        if not (own or own_active):
            raise Error(_describe_nothing_to_repeat(job, request))
        plan.notices += _describe_active_runs(scheduler, own_active)
        plan.released = [run.id for run in planner.active_runs.values() if run.job != job.key and run.held_by]
    has_past_date = bool(own) and _is_past(live, own[0])
    is_probing = not request.force and (has_past_date or (len(own) > 1 and not request.repeat))
    if is_probing and job.ignores_date and request.dry_run:
        plan.notices.append(f"The last run of '{job.name}' never read its date. If the next does not, the rest stop.")
    if request.dry_run or not planned:
        return plan
    origin: Origin = "rerun" if request.repeat else "backfill"
    if is_probing or not request.repeat:
        scheduler.run_factory.check_capacity(len(planned))
        plan.key = f"b{live.allocate_number()}"
        backfill = Backfill(plan.key, job.name, job.owner, len(planned), is_probing, is_rerun=request.repeat)
        live.backfills[plan.key] = backfill
        live.store.put(plan.key, backfill)
    _launch_runs(scheduler, plan, planned, origin, probed_job=job if is_probing else None)
    scheduler.accounts.record_action(caller, origin, job.name)
    return plan


def rerun_stale(scheduler: Scheduler, request: RerunStale, caller: Caller) -> BackfillPlan:
    """Plan a re-run of the stale occurrences, queue it unless `request.dry_run`, and return the plan."""
    if request.job:
        jobs = [get_runnable_job(scheduler, request.job, caller)]
    else:
        visible_jobs = list_recurring_jobs(scheduler.live, caller)
        jobs = [job for job in visible_jobs if job.program and caller.owner_filter in ("", job.owner)]
    planned = plan_stale(scheduler.live, [job for job in jobs if job.kind != "once"])
    plan = _describe_plan(planned[0].job.options.timezone if planned else "UTC", planned)
    if planned and not request.dry_run:
        _launch_runs(scheduler, plan, planned, "rerun")
        scheduler.accounts.record_action(caller, "rerun stale", jobs[0].name if request.job else "")
    return plan


def get_backfill(scheduler: Scheduler, request: GetBackfill, caller: Caller) -> Backfill:
    """Return the progress of the backfill `request.key`."""
    backfill = scheduler.live.backfills.get(request.key)
    if backfill is None or caller.owner_filter not in ("", backfill.owner):
        raise Error(f"There is no backfill '{request.key}'.")
    return backfill


def _validate_request(scheduler: Scheduler, job: Job, request: StartBackfill) -> None:
    label = "re-run" if request.repeat else "backfill"
    if request.last < request.first:
        raise Error(f"The {label} ends on {request.last}, before it starts on {request.first}.")
    if not 1970 < request.first.year <= request.last.year < 9999:
        raise Error(f"A {label}'s dates must lie between 1971 and 9998, not {request.first} to {request.last}.")
    if schedule := scheduler.live.graph.resolve_schedule(job):
        read_holidays(scheduler.live.home.path, schedule.calendar)  # Raises `Error` if the file is invalid.
    elif not request.repeat:
        raise Error(f"'{job.name}' has no schedule, so it has no slots. Trigger it instead.")


def _is_past(live: LiveState, planned: PlannedOccurrence) -> bool:
    """Return whether `planned` is for an earlier date. Until the next slot, a failed run is only being retried late."""
    job = planned.job
    now = live.clock()
    if planned.date >= to_datetime(now, job.options.timezone).date():
        return False
    run_dates = live.find_run_dates(job)
    if not (run_dates and planned.slot and planned.previous and planned.previous.state is State.ERROR):
        return True
    with contextlib.suppress(Error):
        return (run_dates.find_next_slot(planned.slot) or 0) <= now
    return True


def _repeat_ad_hoc_run(scheduler: Scheduler, job: Job, request: StartBackfill, caller: Caller) -> BackfillPlan:
    original = get_authorized_run(scheduler, request.ad_hoc_run, caller, "repeat")
    if original.job != job.key or not original.is_ad_hoc:
        raise Error(f"The run {original.public_id} is not an ad hoc run of '{job.name}'.")
    factory = scheduler.run_factory
    dependents = factory.list_downstream_jobs(job, with_scheduled=True) if request.downstream else []
    warning = f"{original.public_id} is ad hoc, and so is its re-run. {original.describe_parameters()}"
    plan = BackfillPlan("", job.options.timezone, [], [], [warning.strip()], [other.name for other in dependents])
    plan.planned = [PlannedRun(other.name, original.date) for other in (job, *dependents)]
    if not request.dry_run:
        factory.check_capacity(len(plan.planned))
        run = factory.create_run(job, "trigger", None, original.date, is_ad_hoc=True)
        run.caller = caller.name
        run.parameters = original.parameters
        run.ad_hoc_upstream = original.ad_hoc_upstream
        plan.runs = [launched.id for launched in factory.launch(run, job, request.downstream)]
        scheduler.accounts.record_action(caller, "rerun", job.name)
    return plan


def _launch_runs(
    scheduler: Scheduler,
    plan: BackfillPlan,
    planned: list[PlannedOccurrence],
    origin: Origin,
    probed_job: Job | None = None,
) -> None:
    """Create and admit a run for each of `planned`. The runs of `probed_job` start one at a time."""
    factory = scheduler.run_factory
    factory.check_capacity(len(planned))
    created = []
    for occurrence in planned:
        job = occurrence.job
        run = factory.create_run(job, origin, occurrence.slot, occurrence.date, occurrence.occurrence_slot)
        run.backfill = plan.key
        run.waits_for = tuple(predecessor.run_id for predecessor in occurrence.waits_for)
        if job is probed_job:
            run.line = run.line or f"{job.key} past"
        occurrence.run_id = run.id
        created.append((job, run))
    plan.runs = [run.id for run in factory.admit_runs(created)]


def _describe_plan(timezone: str, planned: list[PlannedOccurrence], job: Job | None = None) -> BackfillPlan:
    """Return the plan that lists `planned`, with a warning for each table that would get rows twice."""
    warnings = {
        (previous.name, table): (
            f"The run {format_run_id(previous.run, [previous.name])} appended to {table}. "
            "Unless the job replaces that date's rows, they will be there twice."
        )
        for previous in (occurrence.previous for occurrence in planned)
        if previous
        for table in previous.tables_appended
    }
    names = dict.fromkeys(occurrence.job.name for occurrence in planned if occurrence.job is not job)
    plan = BackfillPlan("", timezone, [], [], list(warnings.values()), list(names) if job else [])
    plan.planned = [PlannedRun(occurrence.job.name, occurrence.date, occurrence.slot) for occurrence in planned]
    return plan


def _describe_nothing_to_repeat(job: Job, request: StartBackfill) -> str:
    period = f"on {request.first}" if request.first == request.last else f"from {request.first} to {request.last}"
    return (
        f"'{job.name}' has no past slot {period}, and no run. "
        f"To run it for that date anyway: jobdsl trigger {shlex.quote(job.name)} --date {request.first}"
    )


def _describe_active_runs(scheduler: Scheduler, runs: Iterable[Run]) -> list[str]:
    return [
        f"The run {run.public_id} for {run.date} is still "
        f"{scheduler.dispatcher.get_wait_reason(run) or run.state.lower()}, so it is not repeated."
        for run in runs
    ][:_MAX_ACTIVE_RUN_WARNINGS]
