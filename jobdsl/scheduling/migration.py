"""Completes the migration of a store to format 3, which needs the jobs' schedules and so cannot be done in SQL."""

from msgspec.structs import replace

from jobdsl.scheduling.dependencies import parse_dependency
from jobdsl.scheduling.dependency_checks import DependencyChecker
from jobdsl.scheduling.lineage import Lineage
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.records import Job, Run


def migrate_to_occurrences(live: LiveState, lineage: Lineage) -> None:
    """Disambiguate each `after` stored in `live`, and index the runs by occurrence. It is idempotent, and done once."""
    if live.totals.has_occurrences:
        return
    _migrate_dependencies(live)
    live.store.checkpoint()
    for runs in live.store.history.iter_job_runs():
        for run in runs:
            if _assign_occurrence(live, run):
                # Earlier formats record neither the partitions of a read nor the kind of a write.
                run.tables = tuple(replace(use, access="append") for use in run.tables if use.access != "read")
                lineage.record_outcome(run)
        live.store.checkpoint()
    for run in live.runs.values():
        if run.job and run.occurrence_slot is None and _assign_occurrence(live, run):
            live.occurrences.add_active_run(run)
        live.save_run(run)
    live.totals.has_occurrences = True
    live.save_totals()


def _migrate_dependencies(live: LiveState) -> None:
    """Append "@date" to each `after` entry in `live` that would be refused as ambiguous or ends like a selector."""
    jobs = [job for job in live.jobs.values() if job.options.after]
    for job in jobs:
        suffixed_names = {entry for entry in job.options.after if parse_dependency(entry).selector}
        _add_date_selector(live, job, {name for name in suffixed_names if live.get_jobs_by_name(name)})
    checker = DependencyChecker(live, {})
    for job in jobs:
        _add_date_selector(live, job, {entry for entry, _ in checker.iter_ambiguous_entries(job)})


def _add_date_selector(live: LiveState, job: Job, entries: set[str]) -> None:
    if not entries:
        return
    live.remove_job_from_indexes(job)
    records: list[Job | Run] = [job, *live.get_active_runs(job)]
    for record in records:
        after = tuple(f"{entry}@date" if entry in entries else entry for entry in record.options.after)
        record.options = replace(record.options, after=after)
    live.add_job_to_indexes(job)
    live.save_job(job)


def _assign_occurrence(live: LiveState, run: Run) -> bool:
    """Set the occurrence of `run`, from an earlier format, and return whether it has one."""
    job = live.jobs.get(run.job)
    if run.origin == "submit" or (job.kind if job else run.origin) == "once":
        return False
    if job and run.origin == "trigger" and run.makes_up_for is None:
        run.is_ad_hoc = job.is_overridden_by(run.parameters)
    if not run.is_ad_hoc:
        run.assign_occurrence(job is not None and live.has_several_slots(job, run.date))
    return not run.is_ad_hoc
