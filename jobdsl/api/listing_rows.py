"""Converts jobs, runs and notifications to dictionaries for listings."""

from datetime import date, datetime
from typing import Any

from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.records import Job, Notification, Run, format_run_id
from jobdsl.scheduling.requests import JobView
from jobdsl.scheduling.states import State
from jobdsl.sizes import format_size
from jobdsl.triggers import to_datetime

_MAX_LISTED_DATES = 3


def describe_schedule(job: Job) -> str:
    """Describe when `job` runs, as in "at 17:30 every day, after load"."""
    parts = []
    if job.schedule:
        parts.append(job.schedule.describe())
    elif job.kind == "once":
        parts.append("once")
    if job.options.after:
        parts.append(f"after {', '.join(job.options.after)}")
    return ", ".join(parts) or "when triggered"


def build_job_row(view: JobView) -> dict[str, Any]:
    """Return the row for `view` in the format of `jobdsl jobs --json`."""
    job = view.job
    return {
        "name": job.name,
        "key": job.key,
        "owner": job.owner,
        "description": job.description,
        "status": "Paused" if job.paused else view.status,
        "schedule": describe_schedule(job),
        "timezone": job.options.timezone,
        "next_slot": _to_optional_datetime(job.due, job.options.timezone),
        "latest_run": format_run_id(job.latest_run, [job.name]),
        "last_outcome": view.outcome,
        "ad_hoc": job.is_latest_ad_hoc,
        "failed_dates": view.failed_dates,
        "failed_date_count": view.failed_date_count,
        "stale_dates": view.stale_dates,
        "stale_date_count": view.stale_date_count,
        "attention": describe_job_dates(view),
        "runs": job.run_count,
        "priority": job.options.priority,
        "problem": job.problem,
    }


def describe_job_dates(view: JobView) -> str:
    """Describe the failed and stale dates of the job in `view`, and whether its latest run is ad hoc."""
    sentences = ["The latest run is ad hoc."] if view.job.is_latest_ad_hoc else []
    if view.failed_dates:
        sentences.append(f"Failed: {_format_dates(view.failed_dates, view.failed_date_count)}.")
    if view.stale_dates:
        sentences.append(f"Stale: {_format_dates(view.stale_dates, view.stale_date_count)}.")
    return " ".join(sentences)


def describe_run_marks(run: Run) -> str:
    """Describe why the result of `run` is not its date's current one, or return an empty string."""
    if run.is_ad_hoc:
        return f"Ad hoc. {run.describe_parameters()}".strip()
    return f"Stale: {run.stale}." if run.stale else ""


def build_run_row(run: Run) -> dict[str, Any]:
    """Return the row for `run` in the format of `jobdsl runs --json`."""
    zone = run.options.timezone
    return {
        "id": run.id,
        "name": run.name,
        "owner": run.owner,
        "description": run.description,
        "status": run.state.value,
        "origin": run.origin,
        "date": run.date,
        "slot": _to_optional_datetime(run.slot, zone),
        "received": _to_optional_datetime(run.received, zone),
        "started": _to_optional_datetime(run.started, zone),
        "ended": _to_optional_datetime(run.ended, zone),
        "seconds": round((run.ended - run.started) / SECOND, 3) if run.started and run.ended else None,
        "peak_memory": run.peak_memory,
        "cpu_seconds": None if run.cpu_seconds is None else round(run.cpu_seconds, 3),
        "priority": run.options.priority,
        "attempt": run.attempt,
        "host": run.machine,
        "parameters": {name: parameter.text for name, parameter in run.parameters.items()},
        "failure": run.failure,
        "detail": run.held_by or run.error or ("waiting for a worker" if run.state is State.QUEUED else ""),
        "due": _to_optional_datetime(run.due_at, zone),
        "late": run.reported_late,
        "files": run.files,
        "ad_hoc": run.is_ad_hoc,
        "stale": run.stale,
        "note": describe_run_marks(run),
    }


def format_usage(run: Run) -> dict[str, str]:
    """Return the peak memory and the CPU time of `run` as text. Each is empty if it is unknown."""
    return {
        "memory": format_size(run.peak_memory) if run.peak_memory else "",
        "cpu": "" if run.cpu_seconds is None else f"{run.cpu_seconds:,.2f} s",
    }


def build_notification_row(notification: Notification, zone: str) -> dict[str, Any]:
    """Return the row for `notification` in the format of `jobdsl notifications --json`, with its time in `zone`."""
    return {
        "time": _to_optional_datetime(notification.at, zone),
        "name": notification.name,
        "run": notification.run,
        "date": notification.date,
        "status": notification.event,
        "count": notification.count,
        "topic": notification.topic,
        "message": notification.message,
        "next_step": notification.next_step,
        "delivery_error": notification.delivery_error,
    }


def _to_optional_datetime(instant: int | None, zone: str) -> datetime | None:
    return None if instant is None else to_datetime(instant, zone)


def _format_dates(newest_dates: list[date], date_count: int) -> str:
    listed = ", ".join(map(str, newest_dates[-_MAX_LISTED_DATES:]))
    return listed if date_count <= _MAX_LISTED_DATES else f"{listed} and {date_count - _MAX_LISTED_DATES:,} earlier"
