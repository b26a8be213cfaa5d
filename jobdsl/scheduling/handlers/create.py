"""Handlers that create jobs and runs."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import Error, suggest_name
from jobdsl.scheduling.alert_urls import redact_urls
from jobdsl.scheduling.builtin_jobs import BUILT_IN_SERVICES
from jobdsl.scheduling.clock import get_day_bounds
from jobdsl.scheduling.dependency_checks import DependencyChecker
from jobdsl.scheduling.handlers.job_handle import check_payload, store_payload
from jobdsl.scheduling.handlers.queries import compute_job_status, make_job_view
from jobdsl.scheduling.ids import check_name
from jobdsl.scheduling.job_diff import Change, iter_changes, to_definition
from jobdsl.scheduling.job_health import record_required_paths
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.requests import Applied, Define, DefineAll, Defined, GetDefinition, JobView, Submit, Trigger
from jobdsl.triggers import format_instant, get_timezone, to_datetime

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler

MAX_DESCRIPTION_LENGTH = 10_000

_MAX_LISTED_RUNS = 5


def submit_runs(scheduler: Scheduler, request: Submit, caller: Caller) -> list[str]:
    """Queue a run for each of `request.calls`, and return their IDs."""
    _validate_request(request, caller)
    scheduler.run_factory.check_capacity(len(request.calls))
    options = scheduler.accounts.clamp_options(scheduler.notifications.urls.store_urls(request.options), caller.name)
    return [run.id for run in scheduler.run_factory.submit(request, options, caller)]


def trigger_job(scheduler: Scheduler, request: Trigger, caller: Caller) -> str:
    """Queue a run of `request.job` and of its followers, and return its ID."""
    job = get_runnable_job(scheduler, request.job, caller)
    if request.parameters:
        caller.require_ownership(job, "give it other parameters")
    scheduler.run_factory.check_capacity(1)
    parameters = scheduler.live.store_parameters(request.parameters)
    is_ad_hoc = job.is_overridden_by(parameters)
    run = scheduler.run_factory.create_run(job, "trigger", None, request.date, is_ad_hoc=is_ad_hoc)
    run.caller = caller.name
    run.parameters = job.parameters | parameters
    scheduler.run_factory.launch(run, job, request.downstream)
    scheduler.accounts.record_action(caller, "trigger", run.id)
    return run.id


def get_runnable_job(scheduler: Scheduler, name: str, caller: Caller) -> Job:
    """Return the job `name`. Raise `Error` unless `caller` may run it and it has a program."""
    job = scheduler.live.get_job(name, caller.name)
    caller.require_control(job, "run")
    if job.deleted or not job.program:
        raise Error(f"The job '{job.name}' cannot run. {job.problem or 'It was deleted.'}")
    return job


def get_definition(scheduler: Scheduler, request: GetDefinition, caller: Caller) -> Define:
    """Return the request that would recreate `request.job`."""
    job = scheduler.live.get_job(request.job, caller.name)
    caller.require_control(job, "read")
    return to_definition(scheduler.live, job)


def define_job(scheduler: Scheduler, request: Define, caller: Caller) -> Defined:
    """Create, replace or edit the job that `request` defines."""
    plan = _plan_definition(scheduler, request, caller)
    candidate = _make_candidate_job(plan, caller)
    checker = DependencyChecker(scheduler.live, {} if request.kind == "once" else {plan.name: candidate})
    plan.warnings += [
        f"There is no job '{name}' yet, so runs of '{plan.name}' will wait for it."
        for name in checker.list_unknown_names(candidate)
    ]
    checker.check_graph()
    plan.request.options = scheduler.notifications.urls.store_urls(plan.request.options)
    dropped = [change.name for change in plan.changes if change.before and not change.after]
    if dropped and not request.edits:
        plan.warnings.append(
            f"Scheduling '{plan.name}' again dropped {', '.join(dropped)}. "
            "To change only some settings, use `jobdsl edit` or job.update()."
        )
    return _apply_plan(scheduler, plan, caller)


def define_all(scheduler: Scheduler, request: DefineAll, caller: Caller) -> Applied:
    """Apply all of `request.definitions` atomically."""
    live = scheduler.live
    plans = []
    names = {definition.name for definition in request.definitions}
    if len(names) < len(request.definitions):
        duplicate = Counter(definition.name for definition in request.definitions).most_common(1)[0][0]
        raise Error(f"The job '{duplicate}' is defined twice.")
    owned_jobs = (job for job in live.jobs.values() if job.owner == caller.name and not job.deleted)
    pruned = [
        job
        for job in owned_jobs
        if request.prune and request.source and job.source == request.source and job.name not in names
    ]
    for definition in request.definitions:
        try:
            plans.append(_plan_definition(scheduler, definition, caller))
        except Error as error:
            raise type(error)(f"{definition.name}: {error}") from error
    _check_batch_dependencies(scheduler, [_make_candidate_job(plan, caller) for plan in plans], pruned)
    if request.dry_run:
        return Applied([_preview_plan(scheduler, plan, caller) for plan in plans], [job.name for job in pruned])
    for plan in plans:
        plan.request.options = scheduler.notifications.urls.store_urls(plan.request.options)
    for job in pruned:
        scheduler.lifecycle.delete(job, f"The job was pruned by {caller.name}.")
        scheduler.accounts.record_action(caller, "delete", job.name)
    return Applied(
        [_apply_plan(scheduler, plan, caller, request.source) for plan in plans], [job.name for job in pruned]
    )


@dataclass
class _Plan:
    """A validated definition. `job` is the job that it replaces."""

    request: Define
    name: str
    job: Job | None
    changes: list[Change]
    warnings: list[str]

    def to_response(self, view: JobView) -> Defined:
        if self.job is None:
            return Defined(view, "new", self.warnings)
        return Defined(view, "updated" if self.changes else "unchanged", self.warnings, list(map(str, self.changes)))


def _plan_definition(scheduler: Scheduler, request: Define, caller: Caller) -> _Plan:
    live = scheduler.live
    now = live.clock()
    _validate_request(request, caller)
    check_payload(request.payload)
    if request.kind == "once" and request.schedule:
        raise Error(f"'{request.name}' runs once, so it cannot have a schedule.")
    warnings = (
        request.schedule.validate(now, scheduler.schedule_queue.load_holidays(request.schedule))
        if request.schedule
        else []
    )
    name, job = _resolve_name(scheduler, request, caller)
    if job is None and request.program is None:
        raise Error(f"No body was provided, and there is no job '{request.name}' to take it from.")
    warnings += [
        f"There is no user '{user}' to notify." for user in request.options.users if user not in scheduler.accounts.all
    ]
    warnings += scheduler.notifications.urls.find_errors(request.options)
    if name != request.name:
        warnings.append(
            f"A job named '{request.name}' exists, so this one is '{name}', and both will run. "
            "Pass replace=true to replace it instead."
        )
    request = replace(request, options=scheduler.accounts.clamp_options(request.options, caller.name))
    stored = replace(request, options=redact_urls(request.options))
    changes = list(iter_changes(to_definition(live, job), stored)) if job else []
    return _Plan(request, name, job, changes, warnings)


def _make_candidate_job(plan: _Plan, caller: Caller) -> Job:
    """Return the job as it will be once `plan` is applied, without its body."""
    request = plan.request
    job = plan.job or Job(f"new {plan.name}", plan.name, caller.name, request.kind)
    paused = job.paused if request.paused is None else request.paused
    return replace(job, options=redact_urls(request.options), schedule=request.schedule, paused=paused, arguments=())


def _preview_plan(scheduler: Scheduler, plan: _Plan, caller: Caller) -> Defined:
    job = replace(_make_candidate_job(plan, caller), key=plan.job.key if plan.job else "")
    return plan.to_response(JobView(job, compute_job_status(scheduler, job)))


def _apply_plan(scheduler: Scheduler, plan: _Plan, caller: Caller, source: str = "") -> Defined:
    live = scheduler.live
    request = plan.request
    now = live.clock()
    job = plan.job or Job(live.allocate_job_key(), plan.name, caller.name, request.kind, accounted_until=now)
    previous_next_slot = job.next_slot
    if plan.job:
        if job.schedule != request.schedule or job.paused:
            job.accounted_until = max(job.accounted_until, now)
        live.remove_job_from_indexes(job)
    _update_job(scheduler, job, request)
    job.source = source or job.source
    live.add_job_to_indexes(job)
    scheduler.schedule_queue.update_next_slot(job)
    if plan.changes:
        scheduler.accounts.record_action(caller, "edit" if request.edits else "replace", plan.name)
        plan.warnings += _describe_second_run_today(job, previous_next_slot, now)
        plan.warnings += [
            f"The run {run.public_id} has started, and keeps the settings that it started with."
            for run in scheduler.run_factory.update_waiting_runs(job)[:_MAX_LISTED_RUNS]
        ]
    return plan.to_response(make_job_view(scheduler, job, slot_count=3))


def _describe_second_run_today(job: Job, previous_next_slot: int | None, now: int) -> list[str]:
    today = to_datetime(now, job.options.timezone).date()
    after, until = get_day_bounds(today, today, job.options.timezone)
    has_run_today = after < (job.last_due or 0) and (previous_next_slot or 0) > until
    if has_run_today and job.next_slot is not None and job.next_slot <= until:
        return [
            f"'{job.name}' has run today, and will run again on {format_instant(job.next_slot, job.options.timezone)}."
        ]
    return []


def _update_job(scheduler: Scheduler, job: Job, request: Define) -> None:
    if program := request.program:
        body = program.body
        job.program = scheduler.live.add_program(program)
        job.module_files = request.module_files
        record_required_paths(job, program)
        job.fingerprint = request.fingerprint
        job.arguments = scheduler.live.store_values(request.arguments)
        job.built_in = body.is_service and body.code in BUILT_IN_SERVICES
    job.kind = request.kind
    job.description = request.description
    job.options = request.options
    job.parameters = scheduler.live.store_parameters(request.parameters)
    job.schedule = request.schedule
    job.repeat_count = request.repeat_count
    job.problem = request.problem
    if request.paused is not None:
        job.paused = request.paused
    if request.kind == "once" and (request.at is not None or not request.edits):
        job.once_at = job.accounted_until if request.at is None else request.at
    # Only an initial payload: scheduling again must not overwrite what runs have stored since.
    if request.payload is not None and not job.payload:
        store_payload(scheduler, job, request.payload)


def _validate_request(request: Submit | Define, caller: Caller) -> None:
    check_name(request.name)
    if len(request.description) > MAX_DESCRIPTION_LENGTH:
        raise Error(
            f"A job's description has at most {MAX_DESCRIPTION_LENGTH:,} characters, not {len(request.description):,}."
        )
    if request.options.system:
        caller.require_admin("make a system job")
    get_timezone(request.options.timezone)


def _resolve_name(scheduler: Scheduler, request: Define, caller: Caller) -> tuple[str, Job | None]:
    """Return the name that the job of `request` gets, and the job that it replaces, if any."""
    if request.edits:
        edited = scheduler.live.get_job(request.edits, caller.name)
        caller.require_ownership(edited, "edit it")
        if edited.deleted:
            raise Error(f"The job '{edited.name}' was deleted.")
        return edited.name, edited
    existing = scheduler.live.find_recurring_job(request.name)
    if existing is None or request.kind == "once":
        return request.name, None
    if request.if_taken == "suffix":
        dated_name = f"{request.name}{to_datetime(scheduler.live.clock(), request.options.timezone):%Y%m%d}"
        candidates = itertools.chain([dated_name], (f"{dated_name}{count:03d}" for count in itertools.count()))
        return next(name for name in candidates if scheduler.live.find_recurring_job(name) is None), None
    caller.require_ownership(existing, "replace it")
    directory = request.program.environment.directory if request.program else existing.directory
    if request.if_taken != "force" and existing.directory not in ("", directory):
        raise Error(
            f"A job named '{existing.name}' was created in another directory, {existing.directory}. "
            "Choose another name, or replace it with --replace (in Python, replace=True)."
        )
    return request.name, existing


def _check_batch_dependencies(scheduler: Scheduler, jobs: list[Job], pruned: list[Job]) -> None:
    """Raise `Error` unless every `after` of `jobs` is valid once they are applied and `pruned` are deleted."""
    changes = dict.fromkeys(job.name for job in pruned) | {job.name: job for job in jobs}
    checker = DependencyChecker(scheduler.live, changes)
    for job in jobs:
        for name in checker.list_unknown_names(job):
            raise Error(f"{job.name}: after: there is no job '{name}'.{suggest_name(name, changes.keys() - {name})}")
    checker.check_graph()
