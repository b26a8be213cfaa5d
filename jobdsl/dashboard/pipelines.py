"""The dependency graph of jobs, and the outcome of each job on a date."""

from collections.abc import Callable, Iterable
from datetime import date
from graphlib import CycleError, TopologicalSorter

from jobdsl.api.session import Session
from jobdsl.dashboard.messages import Row, Text, UiContext, UiMessage
from jobdsl.dashboard.serializers import get_outcome
from jobdsl.scheduling.dependencies import list_preceding_names, list_upstream_names, parse_dependency
from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.occurrence_requests import ListOccurrences
from jobdsl.scheduling.overview import FindJobs
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import ListRuns
from jobdsl.scheduling.states import ACTIVE_STATES, State
from jobdsl.triggers import to_datetime

_MAX_JOBS = 2000
_MAX_NODES = 100
_SUCCESS_OUTCOMES = (State.FINISHED, "Stale")
_MAX_DAILY_OCCURRENCES = 2000


class Dependencies:
    """The dependency graph, by job name."""

    def __init__(self, session: Session) -> None:
        views = session.request(FindJobs(limit=_MAX_JOBS, in_pipelines=True)).views
        self.jobs = {view.job.name: view.job for view in views}
        self._dependents: dict[str, list[str]] = {}
        for name in self.jobs:
            for upstream in self.get_upstreams(name):
                self._dependents.setdefault(upstream, []).append(name)

    def get_entries(self, name: str) -> tuple[str, ...]:
        """Return the `after` of the job `name`."""
        return self.jobs[name].options.after if name in self.jobs else ()

    def get_upstreams(self, name: str) -> list[str]:
        """Return the other jobs that the job `name` waits for, on any date."""
        return [upstream for upstream in list_upstream_names(self.get_entries(name)) if upstream != name]

    def find_followers(self, name: str) -> list[str]:
        """Return the jobs whose runs are created with a run of the job `name`, nearest first."""

        def list_direct_followers(leader: str) -> list[str]:
            dependents = (self.jobs[dependent] for dependent in self._dependents.get(leader, ()))
            return [
                job.name
                for job in dependents
                if leader in list_preceding_names(job) and not (job.schedule or job.paused)
            ]

        return _find_reachable(name, list_direct_followers)[1:]

    def find_downstream(self, name: str) -> list[str]:
        """Return the transitive dependents of the job `name`, nearest first."""
        return _find_reachable(name, lambda job_name: self._dependents.get(job_name, ()))[1:]

    def find_pipelines(self) -> list[list[str]]:
        """Return the connected components of the graph, each in topological order."""
        components = []
        seen: set[str] = set()
        for name in self.jobs:
            if name not in seen:
                members = _find_reachable(
                    name, lambda member: [*self.get_upstreams(member), *self._dependents.get(member, ())]
                )
                seen.update(members)
                components.append(self._sort_topologically(members))
        return components

    def _sort_topologically(self, names: list[str]) -> list[str]:
        try:
            return list(TopologicalSorter({name: self.get_upstreams(name) for name in names}).static_order())
        except CycleError:  # Only entries that select earlier dates can form a cycle.
            preceding = {name: list_preceding_names(self.jobs[name]) if name in self.jobs else [] for name in names}
            return list(TopologicalSorter(preceding).static_order())


class Pipeline(UiMessage):
    """Get the pipeline that contains the job `name` or, unless `only` is set, the first pipeline.

    `day` defaults to the date of the pipeline's latest run.
    """

    name: Text = ""
    day: date | None = None
    only: bool = False

    def handle(self, context: UiContext) -> Row:
        session = context.session
        dependencies = Dependencies(session)
        pipelines = dependencies.find_pipelines()
        candidates = [pipeline for pipeline in pipelines if self.name in pipeline] + ([] if self.only else pipelines)
        if not candidates:
            return {"nodes": []}
        names = candidates[0][:_MAX_NODES]
        jobs = [dependencies.jobs[name] for name in names if name in dependencies.jobs]
        days = (to_datetime(job.latest_due, job.options.timezone).date() for job in jobs if job.latest_run)
        day = self.day or max(days, default=session.now().date())
        stages: dict[str, int] = {}
        for name in names:
            stages[name] = 1 + max((stages.get(other, -1) for other in dependencies.get_upstreams(name)), default=-1)
        nodes = [
            summarize_day(session, name, day)
            | {
                "stage": stages[name],
                "after": [parse_dependency(entry)._asdict() for entry in dependencies.get_entries(name)],
                "exists": name in dependencies.jobs,
            }
            for name in names
        ]
        pipeline_names = [pipeline[0] for pipeline in pipelines]
        return {
            "nodes": nodes,
            "day": day,
            "pipelines": pipeline_names,
            "omitted_count": len(candidates[0]) - len(names),
        }


def summarize_day(session: Session, name: str, day: date) -> Row:
    """Return the run ID and outcome of the job `name` for `day`. Of several slots, select the most urgent."""
    if occurrences := session.request(ListOccurrences([name], day, day, _MAX_DAILY_OCCURRENCES)):
        occurrence = max(occurrences, key=_rank_urgency)
        return {"name": name, "id": occurrence.run, "outcome": _get_occurrence_outcome(occurrence)}
    # A one-off job or a submission has no occurrences.
    runs = session.request(ListRuns(name, date=day, limit=1))
    run = next((run for run in runs if not run.is_ad_hoc), None)
    return {"name": name, "id": run and run.id, "outcome": get_outcome(run) if run else "No run"}


def find_blocking_jobs(session: Session, run: Run) -> Row:
    """Return the jobs that block `run` (`blocked_by`) and those that its job blocks (`blocks`) on its date."""
    blocked_by = []
    blocks = []
    if run.held_by or get_outcome(run) == "Blocked":
        dependencies = map(parse_dependency, run.options.after)
        dates = [(dependency.name, run.date) for dependency in dependencies if dependency.includes_run_date]
        dates += [(run.blocked_by.name, run.blocked_by.date)] if run.blocked_by else []
        upstreams = (summarize_day(session, name, day) for name, day in dict.fromkeys(dates))
        blocked_by = [upstream for upstream in upstreams if upstream["outcome"] not in _SUCCESS_OUTCOMES]
    if run.job and not run.is_ad_hoc and summarize_day(session, run.name, run.date)["outcome"] not in _SUCCESS_OUTCOMES:
        names = Dependencies(session).find_downstream(run.name)[:_MAX_NODES]
        dependents = (summarize_day(session, name, run.date) for name in names)
        blocks = [dependent for dependent in dependents if dependent["outcome"] in ("Blocked", State.QUEUED)]
    return {"blocked_by": blocked_by, "blocks": blocks}


def _rank_urgency(occurrence: Occurrence) -> tuple[int, ...]:
    is_active = occurrence.state in ACTIVE_STATES
    has_run = occurrence.state is not State.SKIPPED
    return occurrence.is_failed, is_active, occurrence.stale is not None, has_run, occurrence.at


def _get_occurrence_outcome(occurrence: Occurrence) -> str:
    if occurrence.blocked_by and occurrence.state in (State.QUEUED, State.ERROR):
        return "Blocked"
    return "Stale" if occurrence.stale else occurrence.state.value


def _find_reachable(start: str, get_neighbours: Callable[[str], Iterable[str]]) -> list[str]:
    visited = [start]
    seen = {start}
    for name in visited:
        unvisited = [other for other in dict.fromkeys(get_neighbours(name)) if other not in seen]
        seen.update(unvisited)
        visited += unvisited
    return visited
