"""Validates the `after` of new and changed jobs: selectors, cycles and ambiguous dates."""

import graphlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from datetime import timedelta

from jobdsl.errors import Error, suggest_name
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.dependencies import (
    SELECTORS,
    JobGraph,
    list_preceding_names,
    list_upstream_names,
    parse_dependency,
)
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.run_dates import iter_dates
from jobdsl.triggers import format_instant, to_datetime

_MAX_UPSTREAM_DELAY = 6 * 3600 * SECOND
_SAMPLED_PERIOD = timedelta(days=370)
_SAMPLED_DATE_COUNT = 7
_MAX_LISTED_CYCLE_LENGTH = 20


class DependencyChecker:
    """Checks the jobs as they will be once `changes` are applied. There, None marks a job that is to be deleted."""

    def __init__(self, live: LiveState, changes: Mapping[str, Job | None]) -> None:
        self._live = live
        self._changes = changes
        self._graph = JobGraph(self._get_jobs_by_name)

    def check_graph(self) -> None:
        """Raise `Error` if the changes create a cycle, or make an entry of any job's `after` ambiguous."""
        changed = [job for job in self._changes.values() if job]
        if len(changed) > 1 or any(self._has_dependents(job) for job in changed):
            self._check_cycles(changed)
        for job in self._list_affected_jobs(changed):
            for entry, explanation in self.iter_ambiguous_entries(job):
                raise Error(
                    f"after: '{entry}' is ambiguous for '{job.name}', because {explanation}. Use '{entry}@previous' "
                    f"for the date before, or '{entry}@date' to wait for the same date."
                )

    def list_unknown_names(self, job: Job) -> list[str]:
        """Return the names in the `after` of `job` that no job has. Raise `Error` for a misspelled selector."""
        unknown = [name for name in list_upstream_names(job.options.after) if not self._get_jobs_by_name(name)]
        for name in unknown:
            if "@" in name:
                selector = name.rpartition("@")[2]
                raise Error(
                    f"after: in '{name}', the selector must be one of {', '.join(SELECTORS)}, not '{selector}'."
                    f"{suggest_name(selector, SELECTORS)}"
                )
        return unknown

    def iter_ambiguous_entries(self, job: Job) -> Iterator[tuple[str, str]]:
        """Yield each plain entry of the `after` of `job` whose slot is over six hours after its own, and the slots."""
        if job.schedule is None:
            return
        for entry in job.options.after:
            upstream_jobs = () if parse_dependency(entry).selector else self._get_jobs_by_name(entry)
            roots = [root for upstream_job in upstream_jobs for root in self._graph.list_roots(upstream_job)]
            if explanation := next(filter(None, (self._describe_late_slot(job, root) for root in roots)), None):
                yield entry, explanation

    def _describe_late_slot(self, job: Job, root: Job) -> str:
        own_dates = self._live.find_run_dates(job)
        root_dates = root.schedule and self._live.find_run_dates(root)
        if not (own_dates and root_dates):
            return ""
        zone = job.options.timezone
        first = max(to_datetime(self._live.clock(), zone).date(), own_dates.start)
        last = first + min(_SAMPLED_PERIOD, first.max - first - timedelta(days=7))
        days = (day for day in iter_dates(first, last) if own_dates.get_first_slots(day))
        for day in itertools.islice(days, _SAMPLED_DATE_COUNT):
            own_slot = own_dates.get_first_slots(day)[0]
            for root_slot in root_dates.get_first_slots(day)[:1]:
                if root_slot - own_slot > _MAX_UPSTREAM_DELAY:
                    return (
                        f"its slot of {format_instant(own_slot, zone)} would wait for the slot of '{root.name}' on "
                        f"{format_instant(root_slot, zone)}"
                    )
        return ""

    def _get_jobs_by_name(self, name: str) -> Sequence[Job]:
        if name not in self._changes:
            return self._live.get_jobs_by_name(name)
        return [job] if (job := self._changes[name]) else []

    def _has_dependents(self, job: Job) -> bool:
        return bool(self._live.list_dependents(job.name)) or job.name in list_upstream_names(job.options.after)

    def _list_affected_jobs(self, changed: list[Job]) -> list[Job]:
        """Return `changed`, and the dependents whose upstream slots come from one of them."""
        jobs = list(changed)
        seen = set(self._changes)
        for job in jobs:
            if job.name in self._changes or not job.schedule:
                dependents = [other for other in self._live.list_dependents(job.name) if other.name not in seen]
                seen.update(dependent.name for dependent in dependents)
                jobs += dependents
        return jobs

    def _check_cycles(self, changed: list[Job]) -> None:
        upstream_names: dict[str, list[str]] = {}
        pending = [job.name for job in reversed(changed)]
        while pending:
            if (name := pending.pop()) not in upstream_names:
                jobs = self._get_jobs_by_name(name)
                upstream_names[name] = [other for job in jobs for other in list_preceding_names(job)]
                pending += upstream_names[name]
        try:
            graphlib.TopologicalSorter(upstream_names).prepare()
        except graphlib.CycleError as error:
            cycle = error.args[1][::-1]
            if len(cycle) > _MAX_LISTED_CYCLE_LENGTH:
                cycle[_MAX_LISTED_CYCLE_LENGTH - 2 : -1] = ["..."]
            raise Error(f"after: that makes a cycle: {' after '.join(cycle)}.") from None
