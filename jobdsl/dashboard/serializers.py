"""Serialization of runs and jobs to the dashboard's JSON rows."""

import re
import time

from msgspec.structs import replace

from jobdsl.api.listing_rows import build_job_row, build_run_row, format_usage
from jobdsl.dashboard.messages import Row, UiContext
from jobdsl.dashboard.parameter_fields import format_parameter_lines
from jobdsl.scheduling.option_table import export_options
from jobdsl.scheduling.option_types import format_option_value
from jobdsl.scheduling.overview import ListActiveRuns
from jobdsl.scheduling.records import Job, Options, Run
from jobdsl.scheduling.requests import JobView, ListRuns
from jobdsl.scheduling.states import ACTIVE_STATES, Failure, State

RECENT_RUNS = 20
_TERMINAL_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[()][A-Z0-9])")
# Matches the text between a line's timestamp and its last carriage return that is followed by more text.
_OVERWRITTEN = re.compile(r"^((?:\d{4}-\d\d-\d\d [\d:.]+ )?).*\r(?=[^\r\n])", re.MULTILINE)
_ENDED_STATES = tuple(set(State) - ACTIVE_STATES)
_STATUS_ORDER = (State.RUNNING, State.PAUSING, State.PAUSED, "Blocked", State.QUEUED)


def strip_ansi_codes(text: str) -> str:
    """Remove ANSI colour and cursor escape codes from `text`."""
    return _TERMINAL_CODE.sub("", text)


def clean_log(log: str) -> str:
    """Return `log` without escape codes, and with only the last state of each progress bar."""
    return _OVERWRITTEN.sub(r"\1", strip_ansi_codes(log))


def get_outcome(run: Run) -> str:
    """Return the state of `run`, or "Blocked" if it is waiting or has failed for that reason."""
    is_blocked = (run.reported_blocked and run.held_by) or run.failure is Failure.BLOCKED
    return "Blocked" if is_blocked else run.state.value


def is_editable(job: Job, user: str) -> bool:
    """Return whether `user` can edit `job` in the form."""
    return job.owner == user and job.kind != "once" and not job.deleted


def format_job_options(job: Job) -> dict[str, str]:
    """Format the options of `job`, except those in its schedule description, with `wait_for` relative to its
    directory.
    """
    options = replace(job.options, wait_for=job.options.wait_for.removeprefix(f"{job.directory}/"))
    return {name: text for name, text in format_options(options).items() if name not in ("timezone", "after")}


def format_options(options: Options) -> dict[str, str]:
    """Format the `options` that differ from their defaults, by name."""
    texts = {name: format_option_value(value) for name, value in export_options(options).items()}
    return {name: text for name, text in texts.items() if getattr(options, name) != getattr(Options(), name)}


def serialize_run(run: Run) -> Row:
    """Return the list row for `run`."""
    row = build_run_row(run)
    return row | {
        "job": run.job,
        "outcome": get_outcome(run),
        "usage": format_usage(run),
        "detail": strip_ansi_codes(row["detail"]),
        # Whether a re-run of its date repeats it. A triggered run of a job with several slots a day covers none.
        "has_occurrence": run.occurrence_slot is not None and not (run.is_intraday and run.covered_slot is None),
        "text_parameters": format_parameter_lines(
            {name: parameter for name, parameter in run.parameters.items() if parameter.is_text}
        ),
    }


def serialize_job(context: UiContext, view: JobView) -> Row:
    """Return the list row for the job in `view`, with its recent runs, oldest first, and its current activity."""
    job = view.job
    active = context.session.request(ListActiveRuns(job.key, RECENT_RUNS))
    ended = _get_ended_runs(context, view, [run.number for run in active])
    runs = {run.number: run for run in (*active, *ended)}
    states = set(map(get_outcome, active))
    recent = [runs[number] for number in sorted(runs)[-RECENT_RUNS:]]
    return build_job_row(view) | {
        "activity": next((state for state in _STATUS_ORDER if state in states), None),
        "recent": [
            {"id": run.id, "outcome": get_outcome(run), "date": run.date, "ad_hoc": run.is_ad_hoc, "stale": run.stale}
            for run in recent
        ],
        "paused": job.paused,
        "system": job.options.system,
        "runnable": bool(job.program) and not job.deleted,
    }


def _get_ended_runs(context: UiContext, view: JobView, active: list[int]) -> list[Run]:
    """Return the last ended runs of `view.job`. They are cached, because a history query occupies the scheduler."""
    job = view.job
    # The cache also expires each minute, because a purge does not change the job's record.
    job_state = (job.recent, job.run_count, job.latest_run, job.accounted_until, view.stale_date_count)
    version = (job_state, active, time.monotonic() // 60)
    cached_version, runs = context.ended_runs.get(job.key, (None, []))
    if job.recent and cached_version != version:
        matches = context.session.request(ListRuns(job.name, _ENDED_STATES, limit=RECENT_RUNS))
        runs = [replace(run, value=None) for run in matches if run.job == job.key]
        context.ended_runs[job.key] = version, runs
    return runs
