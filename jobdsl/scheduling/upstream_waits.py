"""Checks a run's `after` before each attempt, and finds the runs that must be checked again after a change.

A run is stuck if it waits for an occurrence that will not succeed without intervention. `Run.blocked_by` then names
that occurrence, and passes to its dependents through the queue of rechecks, one edge at a time.
"""

from collections import OrderedDict
from collections.abc import Iterator
from datetime import date
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.dependencies import parse_dependency
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.occurrences import Requirement
from jobdsl.scheduling.records import Cause, Job, Run, RunInput
from jobdsl.scheduling.run_dates import iter_dates
from jobdsl.scheduling.states import ACTIVE_STATES, State
from jobdsl.triggers import to_datetime

_IMMINENT_WINDOW = 60 * SECOND
_MAX_DESCRIBED_DATES = 3

# An upstream date, or the ID of one run.
type _WatchKey = Requirement | str


class _Upstream(NamedTuple):
    """What one `entry` of `after` requires, and the status of that."""

    entry: str
    requirement: Requirement
    occurrence: Occurrence | None
    # It is an ad hoc run that was started together with the dependent.
    is_pinned: bool = False

    @property
    def is_met(self) -> bool:
        return self.occurrence is not None and self.occurrence.state is State.FINISHED


class UpstreamWaits:
    """Indexes the active runs by what they depend on."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._watchers: dict[_WatchKey, dict[int, Run]] = {}
        self._keys_by_run: dict[int, set[_WatchKey]] = {}
        # The runs to check again, in order.
        self.rechecks: OrderedDict[int, Run] = OrderedDict()

    def check(self, run: Run) -> str:
        """Return what `run` waits for, and set its `blocked_by`. If that is nothing, record its `inputs`."""
        upstreams = list(self._iter_upstreams(run))
        keys: set[_WatchKey] = {upstream.requirement for upstream in upstreams}
        self._watch(run, keys.union(run.waits_for, run.ad_hoc_upstream.values()))
        unmet = [upstream for upstream in upstreams if not upstream.is_met]
        cause = next(filter(None, map(self._find_cause, unmet)), None)
        if cause != run.blocked_by:
            run.blocked_by = cause
            self._live.save_run(run)
            self.on_changed(run)
        if unmet:
            return _describe_wait([upstream.requirement for upstream in unmet])
        if predecessor := next(filter(None, map(self._live.get_active_run, run.waits_for)), None):
            return f"waiting for the run of {predecessor.name} for {predecessor.date}"
        run.inputs = _collect_inputs(run, upstreams)
        self._live.save_run(run)
        return ""

    def select_inputs(self, run: Run) -> dict[str, list[RunInput]]:
        """Return the inputs that `run` would have now, and change nothing. Raise `Error` if it would wait."""
        upstreams = list(self._iter_upstreams(run))
        if unmet := [upstream.requirement for upstream in upstreams if not upstream.is_met]:
            raise Error(f"{run.name} has no inputs for {run.date}: a run would be {_describe_wait(unmet)}.")
        return _collect_inputs(run, upstreams)

    def on_changed(self, run: Run) -> None:
        """Queue a recheck of the runs that depend on `run`, which was created, has ended, or is stuck or unstuck."""
        if not self._watchers:
            return
        keys: list[_WatchKey] = [run.id, Requirement(run.name, run.date, run.occurrence_slot)]
        keys += (Requirement(run.name, day) for day in iter_dates(run.first_date or run.date, run.date))
        for key in keys:
            self.rechecks.update(self._watchers.get(key, ()))

    def on_ended(self, run: Run) -> None:
        """Remove the ended `run` from the index, and queue a recheck of its dependents."""
        if run.number in self._keys_by_run:
            self._watch(run, set())
        self.on_changed(run)

    def list_blockers(self, run: Run) -> list[str]:
        """Return the names of the upstream jobs that have not succeeded for the dates that `run` requires."""
        unmet = (upstream for upstream in self._iter_upstreams(run) if not upstream.is_met)
        return list(dict.fromkeys(upstream.requirement.name for upstream in unmet))

    def find_idle_cause(self, run: Run) -> Cause | None:
        """Return an occurrence that `run` transitively waits for and that is neither active nor about to start."""
        live = self._live
        horizon = live.clock() + _IMMINENT_WINDOW
        waiting = [run]
        seen = {run.id}
        for waiter in waiting:
            for upstream in self._iter_upstreams(waiter) if waiter.held_by else ():
                name, day, _ = upstream.requirement
                if active := upstream.occurrence and live.get_active_run(upstream.occurrence.run):
                    waiting += [] if active.id in seen else [active]
                    seen.add(active.id)
                elif not (upstream.is_met or any(root.due and root.due <= horizon for root in self._list_roots(name))):
                    return live.occurrences.find_root_cause(name, day)
        return None

    def _iter_upstreams(self, run: Run) -> Iterator[_Upstream]:
        occurrences = self._live.occurrences
        for dependency in map(parse_dependency, dict.fromkeys(run.options.after)):
            for requirement in occurrences.list_requirements(run, dependency):
                pinned_id = requirement.date == run.date and run.ad_hoc_upstream.get(requirement.name)
                if pinned_id:
                    pinned = self._live.find_run(pinned_id)
                    occurrence = Occurrence.from_run(pinned) if pinned else None
                    yield _Upstream(dependency.entry, requirement, occurrence, is_pinned=True)
                elif active := occurrences.find_active_run(*requirement):
                    yield _Upstream(dependency.entry, requirement, Occurrence.from_run(active))
                else:
                    yield _Upstream(dependency.entry, requirement, occurrences.find(*requirement))

    def _find_cause(self, upstream: _Upstream) -> Cause | None:
        """Return why the unmet `upstream` will not succeed without intervention, or None if it still can."""
        name, day, slot = upstream.requirement
        occurrence = upstream.occurrence
        is_active = occurrence is not None and occurrence.state in ACTIVE_STATES
        if occurrence and is_active and not occurrence.blocked_by:
            return None
        is_exact = upstream.is_pinned or slot is not None
        if not is_exact and any(self._is_due_on(root, day) for root in self._list_roots(name)):
            return None
        if occurrence and (is_active or is_exact):
            return occurrence.blocked_by or Cause(name, day, occurrence.run)
        return self._live.occurrences.find_root_cause(name, day)

    def _list_roots(self, name: str) -> list[Job]:
        """Return the unpaused jobs whose next slot or one-off time creates a run of the job `name`."""
        jobs = [job for job in self._live.get_jobs_by_name(name) if not job.paused]
        return jobs + [root for job in jobs for root in self._live.graph.list_roots(job, skips_paused=True)]

    def _is_due_on(self, job: Job, day: date) -> bool:
        if job.once_at is not None and to_datetime(job.once_at, job.options.timezone).date() == day:
            return True
        if job.next_slot is None or not (run_dates := self._live.find_run_dates(job)):
            return False
        return bool(run_dates.get_first_slots(day)) and any(run_dates.iter_slots(day, after=job.next_slot - 1))

    def _watch(self, run: Run, keys: set[_WatchKey]) -> None:
        previous_keys = self._keys_by_run.pop(run.number, set())
        for key in previous_keys - keys:
            del self._watchers[key][run.number]
            if not self._watchers[key]:
                del self._watchers[key]
        for key in keys - previous_keys:
            self._watchers.setdefault(key, {})[run.number] = run
        if keys:
            self._keys_by_run[run.number] = keys


def _collect_inputs(run: Run, upstreams: list[_Upstream]) -> dict[str, list[RunInput]]:
    inputs: dict[str, list[RunInput]] = {entry: [] for entry in run.options.after}
    for upstream in upstreams:
        if upstream.occurrence:
            inputs[upstream.entry].append(upstream.occurrence.to_input())
    return inputs


def _describe_wait(requirements: list[Requirement]) -> str:
    names_by_date: dict[date, dict[str, None]] = {}
    for name, day, _ in requirements:
        names_by_date.setdefault(day, {})[name] = None
    parts = [f"{', '.join(names)} to succeed for {day}" for day, names in sorted(names_by_date.items())]
    if len(parts) > _MAX_DESCRIBED_DATES:
        parts[_MAX_DESCRIBED_DATES - 1 :] = [f"{len(parts) - _MAX_DESCRIBED_DATES + 1} more dates"]
    return f"waiting for {' and '.join(parts)}"
