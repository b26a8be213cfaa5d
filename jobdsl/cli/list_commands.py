"""Read-only commands. None of them starts a job."""

from pathlib import Path

import click

from jobdsl.api.click_options import date_option
from jobdsl.api.listing_rows import (
    build_job_row,
    build_notification_row,
    build_run_row,
    describe_run_marks,
    format_usage,
)
from jobdsl.api.session import Session
from jobdsl.cli import results
from jobdsl.cli.app import complete_job_names, json_flag, register_command
from jobdsl.cli.output import write_fields, write_json, write_rows
from jobdsl.cli.run_details import write_run_details
from jobdsl.errors import Error, NotFound, Refused
from jobdsl.host.persistence_checks import claim_persistence_notice, format_persistence_warning
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.job_diff import describe_body
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import GetDefinition
from jobdsl.scheduling.states import Failure, State
from jobdsl.triggers import format_instant, to_datetime

_run_flag = click.option(
    "--run", "is_run", is_flag=True, help="Treat NAME as a run ID. A first run's ID can be its job's name."
)
_RECENT_RUN_COUNT = 5
_OUTPUT_FILE = click.Path(dir_okay=False, path_type=Path)


@register_command("jobs", "", "'eod%' --json")
@click.argument("pattern", default="")
@click.option("--all", "include_all", is_flag=True, help="Include the paused maintenance jobs.")
@json_flag
def list_jobs(session: Session, pattern: str, include_all: bool, as_json: bool) -> None:
    """List jobs. PATTERN takes the wildcards % and ?."""
    views = [view for view in session.jobs(pattern) if include_all or pattern or not view.job.is_dormant]
    columns = ("name", "status", "schedule", "timezone", "next_slot", "latest_run", "last_outcome")
    write_rows([build_job_row(view) for view in views], columns, as_json, "No jobs.", ["problem", "attention"])
    if any(view.job.due for view in views):
        status = session.status()
        if not status.scheduling:
            session.emit_warnings("No scheduler is running, so these will not run. Start one with `jobdsl start`.")
        elif (
            status.role != "serve"
            and (warning := format_persistence_warning(session.home))
            and claim_persistence_notice(session.home)
        ):
            session.emit_warnings(warning)


@register_command("show", "eod", "eod --json", "eod --date 2027-01-04")
@click.argument("name", shell_complete=complete_job_names)
@date_option
@json_flag
def show_job(session: Session, name: str, day: str | None, as_json: bool) -> None:
    """Show a job's settings and its last runs. With --date or a run's ID, show what produced that run's value."""
    try:
        job = None if day else session.job(name)
    except NotFound:
        job = None
    if job is None:
        write_run_details(session.get_run(name, day), as_json)
        return
    row = build_job_row(job.view)
    try:
        program = session.request(GetDefinition(job.get_id())).program
    except Refused:  # The job's `users` may not read its stored code and arguments.
        program = None
    settings = {
        "body": program and describe_body(program.body),
        **job.settings(),
        "parameters": {name: parameter.text for name, parameter in job.view.job.parameters.items()},
        "directory": job.view.job.directory,
        "python": job.view.job.interpreter,
    }
    if as_json:
        write_json(row | {"settings": settings})
        return
    write_fields({field: row[field] for field in ("name", "status", "schedule", "next_slot", "problem")} | settings)
    if records := session.runs(job.get_id(), _RECENT_RUN_COUNT):
        click.echo()
        write_runs(records, as_json=False, with_usage=True)


@register_command("runs", "", "eod -n 5", "--status Error --json", "--stale", "--date 2027-01-04")
@click.argument("name", default="", shell_complete=complete_job_names)
@click.option("-n", "--limit", type=click.IntRange(1), default=50, show_default=True, help="Maximum number of runs.")
@click.option("--status", "states", type=click.Choice([s.value for s in State], case_sensitive=False), multiple=True)
@click.option("--date", "day", metavar="DATE", help="List only the runs for this run date.")
@click.option("--stale", is_flag=True, help="List only the results whose inputs have changed, with the cause.")
@json_flag
def list_runs(
    session: Session, name: str, limit: int, states: tuple[str, ...], day: str | None, stale: bool, as_json: bool
) -> None:
    """List runs, oldest first."""
    write_runs(session.runs(name, limit, states, date=day, stale=stale), as_json)
    _warn_about_missed_slots(session)


def write_runs(records: list[Run], as_json: bool, with_usage: bool = False) -> None:
    """Print runs as `jobdsl runs` does, and if `with_usage`, their peak memory and CPU time."""
    columns: tuple[str, ...] = ("id", "name", "date", "status", "slot", "started", "seconds")
    rows = [build_run_row(run) for run in records]
    if with_usage:
        columns += ("memory", "cpu")
        rows = [row | format_usage(run) for row, run in zip(rows, records, strict=True)]
    write_rows(rows, columns, as_json, "No runs.", ["detail", "note"])


@register_command("log", "eod", "eod --date 2027-01-04", "-f eod-20270104-1")
@click.argument("name", shell_complete=complete_job_names)
@date_option
@_run_flag
@click.option("-f", "--follow", is_flag=True, help="Keep printing until the run ends.")
def print_log(session: Session, name: str, day: str | None, is_run: bool, follow: bool) -> None:
    """Print the log of a job's latest run, or of a run by its ID."""
    _warn_about_missed_slots(session)
    run = session.get_run(name, day, latest=not is_run)
    for chunk in run.follow(progress=True) if follow else [run.log()]:
        click.echo(chunk, nl=False)


@register_command(
    "result", "eod", "eod --date 2027-01-04 --json", "eod --output eod.csv", "report --notebook executed.ipynb"
)
@click.argument("name", shell_complete=complete_job_names)
@date_option
@_run_flag
@click.option("--wait", is_flag=True, help="Wait for the run to end.")
@click.option("-o", "--output", type=_OUTPUT_FILE, help="Save the full table here, as .csv or .parquet.")
@click.option("--notebook", type=_OUTPUT_FILE, help="Save the executed notebook here.")
@click.option("--attachments", type=click.Path(file_okay=False, path_type=Path), help="Save the attached files here.")
@json_flag
def print_result(
    session: Session,
    name: str,
    day: str | None,
    is_run: bool,
    wait: bool,
    output: Path | None,
    notebook: Path | None,
    attachments: Path | None,
    as_json: bool,
) -> None:
    """Print the value of a job's latest run, or of a run by its ID."""
    _warn_about_missed_slots(session)
    run = session.get_run(name, day, latest=not is_run)
    if marks := describe_run_marks(run.record()):
        session.emit_warnings(f"{run.id}: {marks}")
    record = run.wait(None if wait else 0)
    if attachments:
        results.save_attachments(run, attachments)
    if output or notebook or as_json or not attachments:
        results.write_result(run, output=output, notebook=notebook, as_json=as_json)
    if record.failure is Failure.CHECK:
        raise Error(f"This is the value of {run.id}, which is an Error. {record.error}")


@register_command("notifications", "", "--all")
@click.option("--all", "include_all", is_flag=True, help="Include notifications that are already read.")
@json_flag
def list_notifications(session: Session, include_all: bool, as_json: bool) -> None:
    """List your unread notifications, and mark them read."""
    rows = [
        build_notification_row(notification, session.zone)
        for notification in session.notifications(unread=not include_all)
    ]
    columns = ("time", "name", "run", "date", "status", "count", "topic")
    write_rows(rows, columns, as_json, "No notifications.", ["message", "next_step", "delivery_error"])
    _warn_about_missed_slots(session)


@register_command("actions", "-n 20")
@click.option(
    "-n", "--limit", type=click.IntRange(1), default=100, show_default=True, help="Maximum number of entries."
)
@json_flag
def list_actions(session: Session, limit: int, as_json: bool) -> None:
    """List the audit log of management actions."""
    rows = [
        {
            "time": to_datetime(action.at, session.zone),
            "user": action.user,
            "action": action.action,
            "target": action.target,
        }
        for action in session.actions(limit)
    ]
    write_rows(rows, ("time", "user", "action", "target"), as_json, "No actions.")


def _warn_about_missed_slots(session: Session) -> None:
    """Warn `session` if slots have passed with no scheduler running. They are not in the history until one starts."""
    status = session.status()
    if not status.scheduling and status.next_slot is not None and status.next_slot < wall_clock():
        session.emit_warnings(
            f"No scheduler is running, and the slots since {format_instant(status.next_slot, session.zone)} "
            "have been missed. See `jobdsl jobs`, and start one with `jobdsl start`."
        )
