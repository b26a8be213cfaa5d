"""The entries of the option `after`, and the graph of jobs that they form."""

from collections.abc import Callable, Iterable, Sequence
from datetime import date, timedelta
from functools import lru_cache
from typing import NamedTuple

from jobdsl.scheduling.records import Job
from jobdsl.triggers import Schedule

SELECTORS = ("date", "previous", "week", "month", "previous-week", "previous-month")
_ONE_DAY = timedelta(days=1)


class Dependency(NamedTuple):
    """An entry of `after`: the upstream job's `name`, and the `selector` after "@", which may be empty."""

    entry: str
    name: str
    selector: str

    @property
    def is_range(self) -> bool:
        """Whether it selects the dates of a week or month."""
        return self.selector.endswith(("week", "month"))

    @property
    def includes_run_date(self) -> bool:
        """Whether it selects the dependent's own run date, as opposed to earlier dates only."""
        return not self.selector.startswith("previous")

    def get_upstream_period(self, day: date) -> tuple[date, date]:
        """Return the first and last date that this range selects for the run date `day`."""
        first, _ = self._get_period(day)
        return (first, day) if self.includes_run_date else self._get_period(first - _ONE_DAY)

    def get_dependent_period(self, day: date) -> tuple[date, date]:
        """Return the first and last run date for which this range selects the upstream date `day`."""
        _, last = self._get_period(day)
        return (day, last) if self.includes_run_date else self._get_period(last + _ONE_DAY)

    def _get_period(self, day: date) -> tuple[date, date]:
        if self.selector.endswith("week"):
            monday = day - timedelta(days=day.weekday())
            return monday, monday + timedelta(days=6)
        first = day.replace(day=1)
        return first, (first + timedelta(days=31)).replace(day=1) - _ONE_DAY


@lru_cache(maxsize=65_536)
def parse_dependency(entry: str) -> Dependency:
    """Parse one `entry` of `after`. An "@" that no selector follows is part of the job's name."""
    name, _, selector = entry.rpartition("@")
    return Dependency(entry, name, selector) if name and selector in SELECTORS else Dependency(entry, entry, "")


def list_upstream_names(after: Iterable[str]) -> list[str]:
    """Return the distinct job names in the entries `after`."""
    return list(dict.fromkeys(parse_dependency(entry).name for entry in after))


def list_preceding_names(job: Job) -> list[str]:
    """Return the names of the jobs that precede `job` within one run date. These edges never form a cycle.

    If `job` has no schedule, their runs create its own. It then follows the jobs whose earlier dates it selects only if
    it selects the run date of none.
    """
    dependencies = [parse_dependency(entry) for entry in job.options.after]
    names = [dependency.name for dependency in dependencies if dependency.includes_run_date]
    if not (names or job.schedule):
        names = [dependency.name for dependency in dependencies if dependency.name != job.name]
    return list(dict.fromkeys(names))


class JobGraph:
    """Finds the roots of jobs: the jobs whose slots or triggers create their runs. A scheduled job is its own root."""

    def __init__(self, get_jobs_by_name: Callable[[str], Sequence[Job]]) -> None:
        self._get_jobs_by_name = get_jobs_by_name
        self._roots: dict[bool, dict[str, list[Job]]] = {False: {}, True: {}}

    def clear_cache(self) -> None:
        """Discard the cached roots. Call it when a job is added, changed, paused, resumed or deleted."""
        for roots in self._roots.values():
            roots.clear()

    def list_roots(self, job: Job, skips_paused: bool = False) -> list[Job]:
        """Return the roots of `job`. With `skips_paused`, omit those whose path to `job` has a paused job."""
        roots = self._roots[skips_paused]
        expanded = set()
        stack = [job]
        while stack:
            current = stack[-1]
            if current.key in roots:
                stack.pop()
            elif skips_paused and current.paused:
                roots[current.key] = []
            elif not (leaders := self._list_leaders(current)):
                roots[current.key] = [current]
            elif current.key in expanded:
                inherited = {root.key: root for leader in leaders for root in roots.get(leader.key, ())}
                roots[current.key] = list(inherited.values())
            else:
                expanded.add(current.key)
                stack += leaders
        return roots[job.key]

    def resolve_schedule(self, job: Job) -> Schedule | None:
        """Return the schedule of `job`, or else the first one among its roots."""
        return job.schedule or next((root.schedule for root in self.list_roots(job) if root.schedule), None)

    def _list_leaders(self, job: Job) -> list[Job]:
        if job.schedule or job.kind == "once":
            return []
        return [leader for name in list_preceding_names(job) for leader in self._get_jobs_by_name(name)]
