"""The flags that `jobdsl rerun` and `%rerunJob` share, and the request that they select."""

from typing import Any

import click

from jobdsl.api.admin import BaseSession
from jobdsl.api.click_options import downstream_flag, dry_run_flag
from jobdsl.api.handles import RunHandle
from jobdsl.errors import NotFound
from jobdsl.scheduling.requests import BackfillPlan
from jobdsl.triggers import format_instant

force_flag = click.option("--force", is_flag=True, help="Continue even if the job never reads its run date.")
_RERUN_FLAGS = (
    click.option("--date", "day", metavar="DATE", help="The date to run again. Default: that of the latest run."),
    click.option("--from", "first", metavar="DATE", help="The first date of a range to run again."),
    click.option("--until", "last", metavar="DATE", help="The last date of that range."),
    click.option("--stale", is_flag=True, help="Run the stale results of NAME, or of all jobs, in dependency order."),
    downstream_flag,
    force_flag,
    dry_run_flag,
)


def add_rerun_flags(function: Any) -> Any:
    """Add the keyword arguments of `request_rerun` to the command `function` as flags."""
    for flag in reversed(_RERUN_FLAGS):
        function = flag(function)
    return function


def request_rerun(
    session: BaseSession, name: str, *, day: str | None, first: str | None, last: str | None, stale: bool, **flags: bool
) -> BackfillPlan:
    """Re-run the job or run `name`, and return the plan. Raise `click.UsageError` if the arguments conflict."""
    if stale and (day or first or last or flags["downstream"]):
        raise click.UsageError("--stale cannot be combined with --date, --from, --until or --downstream.")
    if bool(first) != bool(last) or (day and first):
        raise click.UsageError("Specify either --date, or both --from and --until.")
    if not (name or stale):
        raise click.UsageError("Specify NAME or --stale.")
    if stale:
        return session.rerun_stale(name, dry_run=flags["dry_run"])
    if not (day or first) and (run := _find_run_by_id(session, name)):
        return run.rerun(**flags)
    return session.job(name).rerun(day or first, last, **flags)


def format_planned_runs(plan: BackfillPlan, limit: int | None = None) -> list[str]:
    """Return a line with the job, date and slot for each of the first `limit` runs of `plan`."""
    listed = plan.planned[:limit]
    width = max((len(planned.name) for planned in listed), default=0)
    slots = (format_instant(planned.slot, plan.timezone) if planned.slot else "" for planned in listed)
    return [
        f"{planned.name:{width}}  {planned.date}  {slot}".rstrip() for planned, slot in zip(listed, slots, strict=True)
    ]


def _find_run_by_id(session: BaseSession, name: str) -> RunHandle | None:
    """Return the run whose ID is `name`, or None if `name` is a job's. Raise `NotFound` if it is neither."""
    try:
        session.job(name)
    except NotFound as error:
        try:
            return session.get_run(name, latest=False)
        except NotFound:
            raise error from None
    return None
