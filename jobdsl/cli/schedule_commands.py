"""Commands that create jobs and runs."""

from pathlib import Path
from typing import Any

import click

from jobdsl.api.click_options import (
    body_arguments,
    build_job_changes,
    downstream_flag,
    edit_flags,
    environment_flags,
    job_flags,
    parameter_flag,
    require_body,
    schedule_flags,
    submit_flags,
    timezone_flag,
    trigger_flags,
)
from jobdsl.api.handles import JobHandle, RunHandle
from jobdsl.api.listing_rows import describe_schedule
from jobdsl.api.session import Session
from jobdsl.cli.app import complete_job_names, json_flag, register_command
from jobdsl.cli.output import write_json
from jobdsl.cli.rerun_commands import report_runs, wait_flag
from jobdsl.errors import Error
from jobdsl.scheduling.clock import wall_clock
from jobdsl.triggers import Schedule, format_instant, parse_schedule, read_holidays, to_datetime


@register_command(
    "schedule",
    "eod eod.dos --at 17:23 --on mon-fri",
    "report report.ipynb --after eod --email desk@example.com",
    "risk --command 'Rscript risk.R' --every 15m",
    "fit fit.py --at 02:00 -- --epochs 5",
)
@click.argument("name", shell_complete=complete_job_names)
@body_arguments
@schedule_flags
@job_flags
@environment_flags
def schedule_file(session: Session, name: str, file: Path | None, **options: Any) -> None:
    """Schedule a .dos, .py, .ipynb or .sh file, which is read again for each run, or a shell command.

    The words after -- are its command-line arguments.
    """
    _print_job(session.schedule(name, require_body(file, options), **options))


@register_command("edit", "eod --at 17:30", "eod --alert oncall@example.com --unset retries", "eod --directory ~/desk")
@click.argument("name", shell_complete=complete_job_names)
@edit_flags
def edit_job(session: Session, name: str, **flag_values: Any) -> None:
    """Change the specified settings of a job."""
    changes = build_job_changes(flag_values)
    _print_job(session.job(name).update(**changes))


def _print_job(handle: JobHandle) -> None:
    job = handle.view.job
    state = f"{handle.change}, paused" if job.paused else handle.change
    click.echo(f"{job.name} ({state}): {describe_schedule(job)}, {job.options.timezone}")
    for line in (*handle.changes, *(format_instant(slot, job.options.timezone) for slot in handle.view.next_slots)):
        click.echo(f"  {line}")


@register_command("submit", "eod.dos --wait", "report.ipynb -p book=fx")
@body_arguments
@click.option("--name", default="", help="The requested run ID. Default: the file's name.")
@wait_flag
@submit_flags
def submit_file(session: Session, file: Path | None, wait: bool, **options: Any) -> None:
    """Run a .dos, .py, .ipynb or .sh file, or a shell command, now, in the background. Prints the run's ID."""
    report_runs([session.submit(require_body(file, options), **options)], wait)


@register_command("trigger", "eod", "pnl -p book=fx -p days=5 --wait")
@click.argument("name", shell_complete=complete_job_names)
@parameter_flag
@click.option("--date", "day", metavar="DATE", help="The run's date. Default: today.")
@downstream_flag
@wait_flag
def trigger_job(
    session: Session, name: str, parameters: dict[str, Any] | None, day: str | None, downstream: bool, wait: bool
) -> None:
    """Run a job now. Prints the run's ID.

    With other parameters the run is ad hoc: it is not the date's result, and starts no dependent unless --downstream.
    """
    run_id = session.job(name).parameters(parameters or {}).run(day, downstream=downstream)
    report_runs([RunHandle(session, run_id)], wait)


@register_command("next", "eod", "'0 0 17 ? * MON-FRI' -n 10", "--at close+15m --calendar XNYS")
@click.argument("job_or_cron", required=False)
@trigger_flags
@timezone_flag
@click.option("-n", "--count", type=click.IntRange(1, 10_000), default=5, show_default=True, help="Number of slots.")
@click.option("--after", metavar="TIME", help="Start from this time instead of now.")
@json_flag
def list_next_slots(
    session: Session,
    job_or_cron: str | None,
    timezone: str | None,
    count: int,
    after: str | None,
    as_json: bool,
    **trigger_options: Any,
) -> None:
    """Describe a job's schedule, or a new one, and list its next slots."""
    resolved_schedule = _resolve_schedule(session, job_or_cron, timezone, trigger_options)
    holidays = read_holidays(session.home.path, resolved_schedule.calendar)
    slot: int | None = session.parse_instant(after, "--after") if after else wall_clock()
    session.emit_warnings(*resolved_schedule.validate(slot or 0, holidays))
    slots: list[int] = []
    while (
        slot is not None
        and len(slots) < count
        and (slot := resolved_schedule.find_next_slot(slot, holidays)) is not None
    ):
        slots.append(slot)
    if as_json:
        times = [to_datetime(instant, resolved_schedule.zone) for instant in slots]
        write_json({"schedule": resolved_schedule.describe(), "timezone": resolved_schedule.zone, "slots": times})
    else:
        lines = [format_instant(instant, resolved_schedule.zone) for instant in slots]
        click.echo("\n  ".join([f"{resolved_schedule.describe()}, {resolved_schedule.zone}", *lines]))


def _resolve_schedule(
    session: Session, text: str | None, zone: str | None, trigger_options: dict[str, Any]
) -> Schedule:
    if text is None or len(text.split()) > 3 or text.startswith("@"):
        return parse_schedule(
            zone=zone or session.get_default_zone(), **trigger_options | ({"cron": text} if text else {})
        )
    if any(trigger_options.values()):
        raise click.UsageError("Specify either a job or schedule options.")
    job = session.job(text).view.job
    if job.schedule is None:
        raise Error(f"'{job.name}' has no slots of its own: it runs {describe_schedule(job)}.")
    if job.paused:
        session.emit_warnings(f"'{job.name}' is paused.")
    return job.schedule
