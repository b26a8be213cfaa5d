"""Detecting why a job's next run would fail or would not start."""

import contextlib
import functools
import os
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.dependencies import list_upstream_names
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import Job
from jobdsl.triggers import format_instant

# A running scheduler fires a slot well within this time.
_OVERDUE_AFTER = 5 * SECOND


def record_required_paths(job: Job, program: Program) -> None:
    """Copy the paths that `program` requires to `job`, so that a listing does not have to load programs."""
    job.directory = program.environment.directory
    job.interpreter = program.environment.python
    job.file = program.body.code.decode(errors="ignore") if program.body.path else ""


def migrate_required_paths(live: LiveState) -> None:
    """Record the required paths of the jobs in `live` that were stored in format 1, which have only their directory."""
    legacy_jobs = [
        job
        for job in live.jobs.values()
        if job.program and job.kind != "once" and not (job.interpreter or job.built_in)
    ]
    live.store.blobs.prefetch({job.program for job in legacy_jobs})
    for job in legacy_jobs:
        with contextlib.suppress(Error):
            record_required_paths(job, live.load_program(job.program))
            live.save_job(job)


class JobHealthChecker:
    """Checks the jobs of one listing, caching the existence of each path."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._exists = functools.cache(os.path.exists)

    def describe_problem(self, job: Job) -> str:
        """Return a description of what is wrong with `job`, or an empty string."""
        will_run = not job.deleted and (job.kind != "once" or job.once_at is not None)
        if job.problem or not will_run:
            return job.problem
        return " ".join(filter(None, [self._describe_missing(job), self._describe_overdue(job)]))

    def _describe_missing(self, job: Job) -> str:
        required_paths = [("directory", job.directory), ("interpreter", job.interpreter), ("file", job.file)]
        for label, path in required_paths:
            if path and not self._exists(path):
                return f"Its {label} {path} is missing."
        for path in job.module_files:
            if not self._exists(path) and (not job.file or _may_import(job.file, path)):
                return f"Its module {path} is missing."
        unknown = [name for name in list_upstream_names(job.options.after) if not self._live.get_jobs_by_name(name)]
        return f"It runs after '{unknown[0]}', and there is no such job." if unknown else ""

    def _describe_overdue(self, job: Job) -> str:
        if job.due is None or job.due > self._live.clock() - _OVERDUE_AFTER:
            return ""
        return f"It has missed its slot of {format_instant(job.due, job.options.timezone)}: no scheduler is running."


def _may_import(file: str, module: str) -> bool:
    """Return whether `file` may still import `module`. A job's file is reread for each run, so it may not."""
    with contextlib.suppress(OSError):
        return os.fsencode(Path(module.removesuffix("/__init__.py")).stem) in Path(file).read_bytes()
    return True
