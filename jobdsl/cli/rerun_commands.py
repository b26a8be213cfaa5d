"""Commands that run past dates."""

import itertools
import sys
import time
from typing import Any

import click

from jobdsl.api.click_options import downstream_flag, dry_run_flag
from jobdsl.api.handles import RunHandle
from jobdsl.api.reruns import add_rerun_flags, force_flag, format_planned_runs, request_rerun
from jobdsl.api.session import Session
from jobdsl.cli.app import complete_job_names, register_command
from jobdsl.errors import Error
from jobdsl.scheduling.requests import BackfillPlan, GetBackfill

_MAX_LISTED_FAILURES = 10
wait_flag = click.option("--wait", is_flag=True, help="Print the log until the run ends, and exit with its outcome.")


@register_command(
    "rerun", "load", "load --date 2027-01-04 --downstream", "load --from 2027-01-04 --until 2027-01-08", "--stale"
)
@click.argument("name", default="", shell_complete=complete_job_names)
@add_rerun_flags
@wait_flag
def rerun_job(session: Session, name: str, wait: bool, **flags: Any) -> None:
    """Run a job's slots again, even those that succeeded. NAME can also be a run's ID."""
    plan = request_rerun(session, name, **flags)
    if flags["stale"] and not plan.planned:
        click.echo("Nothing to do: no result is stale.")
    elif flags["dry_run"]:
        _list_planned_runs(plan)
    else:
        report_runs([RunHandle(session, run_id) for run_id in plan.runs + plan.released], wait, plan.key)
        if flags["stale"] and wait:
            _rerun_newly_stale(session, name, plan)


@register_command("backfill", "load --from 2026-12-01 --until 2026-12-31 --dry-run")
@click.argument("name", shell_complete=complete_job_names)
@click.option("--from", "first", metavar="DATE", required=True, help="The first date.")
@click.option("--until", "last", metavar="DATE", required=True, help="The last date.")
@downstream_flag
@force_flag
@dry_run_flag
@click.option("--wait/--no-wait", default=True, help="Wait for the runs, and exit with their outcome. Default: wait.")
def backfill_job(session: Session, name: str, first: str, last: str, wait: bool, **flags: bool) -> None:
    """Run the past slots that have not succeeded, oldest first."""
    plan = session.job(name).backfill(first, last, **flags)
    if not plan.planned:
        click.echo("Nothing to do: no past slot of those days is left to run.")
    elif flags["dry_run"]:
        _list_planned_runs(plan)
    elif not wait:
        click.echo(f"Queued {len(plan.runs)} runs.")
    else:
        _wait_for_backfill(session, plan)


def report_runs(runs: list[RunHandle], wait: bool, backfill_key: str = "") -> None:
    """Print the IDs of `runs`. With `wait`, follow their logs, and fail if one does or `backfill_key` is stopped."""
    for run in runs:
        click.echo(run.id)
    for run in runs if wait else ():
        for chunk in run.follow(until_blocked=True):
            click.echo(chunk, nl=False, err=True)
        if backfill_key and (reason := run.session.request(GetBackfill(backfill_key)).stopped):
            raise Error(reason)
        if run.status() != "Finished":
            sys.exit(1)


def _rerun_newly_stale(session: Session, name: str, plan: BackfillPlan) -> None:
    """Re-run the results of `name`, or of all jobs, that the ended runs of `plan` made stale unexpectedly."""
    repeated = {(planned.name, planned.date) for planned in plan.planned}
    while stale := {(run.name, run.date) for run in session.runs(name, stale=True)}:
        if stale <= repeated:
            session.emit_warnings("Some results are still stale. See `jobdsl runs --stale`.")
            return
        repeated |= stale
        report_runs([RunHandle(session, run_id) for run_id in session.rerun_stale(name).runs], wait=True)


def _list_planned_runs(plan: BackfillPlan) -> None:
    for line in format_planned_runs(plan):
        click.echo(line)


def _wait_for_backfill(session: Session, plan: BackfillPlan) -> None:
    with click.progressbar(length=len(plan.runs), label="Backfilling", show_pos=True, file=sys.stderr) as bar:
        while True:
            progress = session.request(GetBackfill(plan.key))
            bar.update(progress.finished + progress.failed - bar.pos)
            if progress.ended:
                break
            time.sleep(0.1)
    summary = f"{progress.finished} of {progress.total} runs succeeded."
    if progress.failed or progress.stopped:
        raise Error(f"{summary} {progress.stopped or _describe_failures(session, plan)}")
    click.echo(summary)


def _describe_failures(session: Session, plan: BackfillPlan) -> str:
    ids = set(plan.runs)
    lines = ["Among those that did not:"]
    failed = (run for run in session.runs(states=("Error", "Cancelled", "Aborted")) if run.id in ids)
    for run in itertools.islice(failed, _MAX_LISTED_FAILURES):
        cause = run.error.partition("\n")[0]
        lines.append(f"  {run.id} for {run.date}: {cause}")
    return "\n".join(lines)
