"""Commands that manage runs, jobs, the queue and the history."""

import click

from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.api.session import Session
from jobdsl.cli.app import complete_job_names, register_command
from jobdsl.errors import Error, NotFound
from jobdsl.scheduling.requests import DeleteJob
from jobdsl.scheduling.states import ACTIVE_STATES

_run_flag = click.option("--run", "is_run", is_flag=True, help="The job's active run, not its schedule.")


@register_command("cancel", "eod-20270104-1")
@click.argument("names", nargs=-1, required=True, shell_complete=complete_job_names)
def cancel_runs(session: Session, names: tuple[str, ...]) -> None:
    """Cancel runs by run ID or job name. A running run is killed."""
    for run in [_get_active_run(session, name) for name in names]:
        click.echo(f"{run.id}: {run.cancel()}")


@register_command("pause", "eod", "eod-20270104-1", "--run eod")
@click.argument("name", shell_complete=complete_job_names)
@_run_flag
def pause_job_or_run(session: Session, name: str, is_run: bool) -> None:
    """Pause a job's schedule, or a run by its ID."""
    target = _get_job_or_run(session, name, is_run)
    click.echo(f"{name}: {target.pause() or 'no slots until it is resumed'}")


@register_command("resume", "eod", "eod-20270104-1")
@click.argument("name", shell_complete=complete_job_names)
@_run_flag
def resume_job_or_run(session: Session, name: str, is_run: bool) -> None:
    """Resume a job's schedule, or a run by its ID."""
    target = _get_job_or_run(session, name, is_run)
    click.echo(f"{name}: {target.resume() or 'resumed'}")


@register_command("priority", "eod-20270104-1 8")
@click.argument("name", shell_complete=complete_job_names)
@click.argument("priority", type=click.IntRange(0, 9))
def set_priority(session: Session, name: str, priority: int) -> None:
    """Change the priority of a queued run."""
    run = _get_active_run(session, name)
    click.echo(f"{run.id}: priority {run.set_priority(priority)}")


@register_command("suspend")
def suspend_queue(session: Session) -> None:
    """Stop starting runs, except those of system jobs."""
    session.suspend_queue()
    click.echo("The queue is suspended. Runs queue up until `jobdsl unsuspend`.")


@register_command("unsuspend")
def resume_queue(session: Session) -> None:
    """Resume starting runs."""
    session.resume_queue()
    click.echo("The queue is running.")


@register_command("delete", "eod")
@click.argument("names", nargs=-1, required=True, shell_complete=complete_job_names)
def delete_jobs(session: Session, names: tuple[str, ...]) -> None:
    """Delete jobs, but not their history."""
    for name in names:
        session.request(DeleteJob(name))
        click.echo(f"{name}: deleted")


@register_command("purge", "2026-12-01", "2026-12-01 --yes")
@click.argument("before", required=False)
@click.option("--before", "before_flag", metavar="DATE", help="The same as BEFORE.")
@click.option("-y", "--yes", is_flag=True, help="Skip the confirmation.")
def purge_runs(session: Session, before: str | None, before_flag: str | None, yes: bool) -> None:
    """Remove the archived runs that ended before a date, with their files."""
    if not (before := before or before_flag):
        raise click.UsageError("Missing argument BEFORE: the date before which to purge.")
    count = session.purge(before, dry_run=True)
    if count and not yes:
        click.confirm(f"Remove {count:,} runs with their logs and values?", abort=True, err=True)
    click.echo(f"Removed {session.purge(before) if count else 0:,} runs.")


def _get_active_run(session: Session, name: str) -> RunHandle:
    """Return the active run for the job name or run ID `name`. An ID takes precedence."""
    active = session.runs(name, states=ACTIVE_STATES)
    if len(active) > 1 and all(run.id != name for run in active):
        raise Error(f"'{name}' has {len(active)} active runs. Specify one: {', '.join(run.id for run in active[:20])}.")
    run = RunHandle(session, active[0].id) if len(active) == 1 else session.get_run(name)
    if not active and not (record := run.record()).active:
        is_job_name = record.id != name
        raise Error(f"'{name}' has no active run." if is_job_name else f"{name} has ended: it is {record.state}.")
    return run


def _get_job_or_run(session: Session, name: str, is_run: bool) -> JobHandle | RunHandle:
    try:
        job = None if is_run else session.job(name)
    except NotFound:
        job = None
    is_running = job is None or (job.view.job.kind == "once" and job.view.status == "Running")
    return _get_active_run(session, name) if job is None or is_running else job
