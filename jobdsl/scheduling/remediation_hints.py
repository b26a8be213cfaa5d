"""Remediation hints for failed and blocked runs: a sentence with the command to run."""

import shlex
from datetime import date

from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.records import Cause, Job, Run
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime

# A backfill covers the entire day, even slots from before the job was created. Above this count, one run is suggested.
_MAX_BACKFILL_SLOTS = 24
_MAX_LISTED_DEPENDENTS = 20


def format_failure_hint(live: LiveState, run: Run) -> str:
    """Return the hint for `run`, which ended without success."""
    cause = run.blocked_by
    if cause and run.slots == 1 and not run.is_ad_hoc and (upstream_job := _find_job(live, cause.name)):
        return f"To run it after {cause.name}: `{format_run_command(live, upstream_job, cause.date)}`."
    steps = []
    if run.started is not None:
        steps.append(f"See `jobdsl log {shlex.quote(run.public_id)}`.")
    job = live.jobs.get(run.job)
    if job is None or job.deleted:
        return " ".join(steps)
    if run.is_ad_hoc:
        return " ".join([*steps, f"To run it again: `{_format_ad_hoc_command(job, run)}`."])
    first = run.first_date or run.date
    if run.state is State.MISSED and _ignores_past_date(live, job, first):
        steps.append(f"It never reads its run date. To run it once now: `{_format_trigger_command(job)}`.")
    elif run.slots > 1:
        steps.append(f"To make up for them: `{_format_backfill_command(live, job, first, run.date)}`.")
    else:
        steps.append(f"To run it again: `{format_run_command(live, job, run.date)}`.")
    if dependents := [other.name for other in live.list_dependents(job.name) if not other.paused and other is not job]:
        steps.append(f"It holds back {', '.join(dependents[:_MAX_LISTED_DEPENDENTS])}.")
    return " ".join(steps)


def format_unblock_hint(live: LiveState, cause: Cause | None) -> str:
    """Return the hint for a run that waits for `cause`, which will not succeed without intervention."""
    if cause is None:
        return ""
    if job := _find_job(live, cause.name):
        return f"To release it: `{format_run_command(live, job, cause.date)}`."
    return f"There is no job '{cause.name}'."


def format_run_command(live: LiveState, job: Job, day: date) -> str:
    """Return the command that runs `job` for `day` without repeating any other slot."""
    run_dates = live.find_run_dates(job)
    slot_count = run_dates.count_slots(day, 0, live.clock()) if run_dates else 0
    if not 0 < slot_count <= _MAX_BACKFILL_SLOTS:
        return f"{_format_trigger_command(job)} --date {day}"
    # A job that never reads its date has no other way to release the runs that wait for that date.
    flag = " --force" if _ignores_past_date(live, job, day) else ""
    if slot_count > 1:
        return _format_backfill_command(live, job, day, day) + flag
    return f"jobdsl rerun {_quote_name(job)} --date {day}{_get_downstream_flag(live, job)}{flag}"


def format_catch_up_command(live: LiveState, job: Job, first: date, last: date) -> str:
    """Return the command that makes up for the slots that `job` missed from `first` to `last`."""
    if _ignores_past_date(live, job, first):
        return _format_trigger_command(job)
    return format_run_command(live, job, first) if first == last else _format_backfill_command(live, job, first, last)


def _find_job(live: LiveState, name: str) -> Job | None:
    return live.find_recurring_job(name) or next(iter(live.get_jobs_by_name(name)), None)


def _ignores_past_date(live: LiveState, job: Job, day: date) -> bool:
    return job.ignores_date and day < to_datetime(live.clock(), job.options.timezone).date()


def _format_ad_hoc_command(job: Job, run: Run) -> str:
    overrides = {name: value for name, value in run.parameters.items() if job.is_overridden_by({name: value})}
    if run.ad_hoc_upstream or not all(value.is_text for value in overrides.values()):
        return f"jobdsl rerun {shlex.quote(run.public_id)}"
    flags = "".join(f" -p {shlex.quote(f'{name}={value.text}')}" for name, value in overrides.items())
    return f"{_format_trigger_command(job)} --date {run.date}{flags}"


def _format_trigger_command(job: Job) -> str:
    return f"jobdsl trigger {_quote_name(job)}"


def _format_backfill_command(live: LiveState, job: Job, first: date, last: date) -> str:
    return f"jobdsl backfill {_quote_name(job)} --from {first} --until {last}{_get_downstream_flag(live, job)}"


def _quote_name(job: Job) -> str:
    return shlex.quote(job.key if job.kind == "once" else job.name)


def _get_downstream_flag(live: LiveState, job: Job) -> str:
    return " --downstream" if live.list_dependents(job.name) else ""
