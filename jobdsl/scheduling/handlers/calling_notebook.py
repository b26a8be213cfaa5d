"""The handler of the request in `scheduling/calling_notebook.py`."""

from typing import TYPE_CHECKING

from jobdsl.scheduling.calling_notebook import CallingNotebook, GetCallingNotebook
from jobdsl.scheduling.handlers.queries import make_job_view

if TYPE_CHECKING:
    from jobdsl.scheduling.accounts import Caller
    from jobdsl.scheduling.scheduler import Scheduler


def get_calling_notebook(scheduler: Scheduler, request: GetCallingNotebook, caller: Caller) -> CallingNotebook | None:
    """Describe the run of `caller` if its body is a notebook."""
    live = scheduler.live
    run = caller.run
    if run is None or run.role != "body" or not (body := live.load_program(run.program).body).is_notebook:
        return None
    path = str(body.path)
    jobs = [job for job in live.jobs.values() if job.file == path and job.owner == run.owner and not job.deleted]
    jobs = [*filter(None, [live.jobs.get(run.job)]), *(job for job in jobs if job.key != run.job)]
    started = []
    if request.started_job:
        job = live.get_job(request.started_job, caller.name)
        started = [job]
        if request.with_followers:
            started += scheduler.run_factory.list_downstream_jobs(job, request.with_scheduled)
    starts_notebook = not {job.key for job in jobs}.isdisjoint(job.key for job in started)
    return CallingNotebook(run, path, [make_job_view(scheduler, job, slot_count=3) for job in jobs], starts_notebook)
