"""Recent runs as marks on a time axis, one lane for each name."""

import itertools
from collections.abc import Iterable
from typing import Annotated, Any

from msgspec import Meta

from jobdsl.api.session import Session
from jobdsl.dashboard.messages import Row, Text, UiContext, UiMessage
from jobdsl.dashboard.serializers import get_outcome
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import ListJobs, ListRuns
from jobdsl.scheduling.states import STARTED_STATES, State
from jobdsl.triggers import to_instant

INITIAL_RUN_LIMIT = 200
MAX_RUNS = 2_000
_MAX_LANES = 10
_MAX_JOBS = 500
_COLUMN_COUNT = 200
_FAILURE_STATES = (State.ERROR, State.MISSED, State.ABORTED)


class RunTimeline(UiMessage):
    """Get the runs of the last `hours` hours, for the job `name` or for all jobs."""

    hours: Annotated[int, Meta(ge=1, le=24 * 31)]
    name: Text = ""

    def handle(self, context: UiContext) -> Row:
        return _build_timeline(context.session, self.hours, self.name)


def _build_timeline(session: Session, hours: int, name: str) -> Row:
    """Return the lanes of the last `hours` for the job `name`, or for all jobs, with times in milliseconds.

    A lane may omit runs before its `complete_since`.
    """
    now = to_instant(session.now())
    window = _TimeWindow(session, now - hours * 3600 * SECOND, now)
    newest, complete_since = window.fetch_newest_runs(name)
    runs = [*session.request(ListRuns(name, tuple(STARTED_STATES), limit=MAX_RUNS)), *newest]
    complete_since_by_job = {}
    if complete_since > window.since and not name:
        # One large map must not displace the jobs' runs, and many successes must not displace a failure.
        runs += session.request(ListRuns(states=_FAILURE_STATES, limit=INITIAL_RUN_LIMIT))
        for job in itertools.islice(window.list_started_jobs(), _MAX_LANES):
            job_runs, complete_since_by_job[job] = window.fetch_newest_runs(job)
            runs += job_runs
    lanes = window.build_lanes({run.id: run for run in runs}.values())
    statuses = {lane: {mark["status"] for mark in marks.values()} for lane, marks in lanes.items()}
    visible_lanes = sorted(
        lanes, key=lambda lane: (statuses[lane].isdisjoint(_FAILURE_STATES), "Blocked" not in statuses[lane])
    )[:_MAX_LANES]
    return {
        "since": window.since // 1000,
        "until": now // 1000,
        "is_dense": len(newest) > INITIAL_RUN_LIMIT,
        "lanes": [
            {
                "name": lane,
                "marks": [*lanes[lane].values()][::-1],
                "complete_since": complete_since_by_job.get(lane, complete_since) // 1000,
            }
            for lane in sorted(visible_lanes, key=str.casefold)
        ],
        "omitted_lane_count": max(0, len(lanes) - _MAX_LANES),
    }


class _TimeWindow:
    def __init__(self, session: Session, since: int, now: int) -> None:
        self._session = session
        self.since = since
        self._now = now

    def fetch_newest_runs(self, name: str) -> tuple[list[Run], int]:
        """Return the newest runs named `name`, and the time since which that list is complete."""
        for limit in (INITIAL_RUN_LIMIT, MAX_RUNS):
            runs = self._session.request(ListRuns(name, limit=limit))
            if len(runs) < limit or self._get_interval(runs[-1])[1] < self.since:
                return runs, self.since
        return runs, max(self.since, self._get_interval(runs[-1])[0])

    def list_started_jobs(self) -> Iterable[str]:
        jobs = (view.job for view in self._session.request(ListJobs(limit=_MAX_JOBS)))
        return dict.fromkeys(job.name for job in jobs if (job.last_started or 0) >= self.since)

    def build_lanes(self, runs: Iterable[Run]) -> dict[str, dict[object, dict[str, Any]]]:
        """Group `runs` into marks by name. Overlapping runs are merged into one mark that links to the newest."""
        column_duration = (self._now - self.since) // _COLUMN_COUNT
        lanes: dict[str, dict[object, dict[str, Any]]] = {}
        for run in runs:
            start, end = self._get_interval(run)
            if end >= self.since:
                mark = {
                    "id": run.id,
                    "status": get_outcome(run),
                    "start": start // 1000,
                    "end": end // 1000,
                    "count": 0,
                }
                mark_key = (mark["status"], start // column_duration, end // column_duration)
                lanes.setdefault(run.name, {}).setdefault(mark_key, mark)["count"] += 1
        return lanes

    def _get_interval(self, run: Run) -> tuple[int, int]:
        if run.started is not None:
            return run.started, run.ended or max(self._now, run.started)
        due = self._now if run.active else min(self._now, run.slot or run.received)
        return due, due
