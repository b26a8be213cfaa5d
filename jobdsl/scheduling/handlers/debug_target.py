"""The handler of the request in `scheduling/debug_target.py`. It changes no state."""

from datetime import date
from typing import TYPE_CHECKING

from msgspec.structs import replace

from jobdsl.errors import Error, NotFound
from jobdsl.scheduling.debug_target import DebugTarget, GetDebugTarget
from jobdsl.scheduling.handlers import queries
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.requests import GetRun
from jobdsl.triggers import to_datetime

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler


def get_debug_target(scheduler: Scheduler, request: GetDebugTarget, caller: Caller) -> DebugTarget:
    """Return the run that `request` selects or, if none has started, the run that its job would have now."""
    live = scheduler.live
    try:
        view = queries.get_run(scheduler, GetRun(request.name, True, request.date), caller)
    except NotFound:
        if request.as_run or not (request.name in live.jobs or live.get_jobs_by_name(request.name)):
            raise
        run = _make_unstored_run(scheduler, live.get_job(request.name, caller.name), request.date)
    else:
        run = replace(live.find_run(view.id) or view)
    caller.require_control(run, "debug")
    job = live.jobs.get(run.job)
    if run.started is None:
        if request.as_run:
            raise Error(f"The run {run.public_id} is {run.state} and has not started, so it has no recorded source.")
        scheduler.waiting.resolve_inputs(run)
    if job and job.program and not (job.deleted or request.as_run):
        run.program = job.program
        run.options = job.options
    run.arguments = tuple(map(live.load_value, run.arguments))
    run.parameters = {
        name: replace(parameter, packed=live.load_value(parameter.packed)) for name, parameter in run.parameters.items()
    }
    run_ids = [*(used.run for inputs in run.inputs.values() for used in inputs), *run.results_read]
    runs_read = [other for other in map(live.find_run, run_ids) if other and caller.can_read(other)]
    job_view = queries.make_job_view(scheduler, job) if job else None
    return DebugTarget(run, live.load_program(run.program), job_view, runs_read)


def _make_unstored_run(scheduler: Scheduler, job: Job, day: date | None) -> Run:
    """Return a run of `job` for `day`, by default today, that is not part of the live state."""
    if not job.program:
        raise Error(f"The job '{job.name}' cannot run. {job.problem or 'It was deleted.'}")
    now = scheduler.live.clock()
    day = day or to_datetime(now, job.options.timezone).date()
    run = Run(0, f"{job.name}-debug", job.name, job.owner, job.description, job.program, job.options, now, day)
    run.origin = "trigger"
    run.job = job.key
    run.arguments = job.arguments
    run.parameters = job.parameters
    return run
