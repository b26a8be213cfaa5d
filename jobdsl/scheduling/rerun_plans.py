"""Selects the runs of a backfill or a re-run, and their order. Planning changes no state."""

import bisect
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta

from jobdsl.errors import Error
from jobdsl.scheduling.dependencies import parse_dependency
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.run_dates import iter_dates
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime

MAX_SLOTS = 100_000
# A run date can be this far ahead of the date in UTC, through a time zone and a session that opens the day before.
_MAX_DATE_LEAD = timedelta(days=2)


@dataclass
class PlannedOccurrence:
    """An occurrence to run. `previous` is its present status, and `waits_for` must end before it starts."""

    job: Job
    date: date
    slot: int | None
    occurrence_slot: int
    previous: Occurrence | None
    waits_for: list[PlannedOccurrence] = field(default_factory=list)
    run_id: str = ""


class DateRangePlanner:
    """Plans the dates `first` to `last` of `job`: all their slots with `repeat`, or those that have not succeeded."""

    def __init__(
        self, live: LiveState, dispatcher: Dispatcher, job: Job, first: date, last: date, repeat: bool
    ) -> None:
        self._live = live
        self._dispatcher = dispatcher
        self._job = job
        self._now = live.clock()
        self._latest_date = to_datetime(self._now, "UTC").date() + _MAX_DATE_LEAD
        self._first = first
        self._last = last
        self._repeat = repeat
        self._slot_counts: dict[tuple[str, date], int] = {}
        self._requested_slot_count = 0
        self._planned: dict[tuple[str, date, int], PlannedOccurrence] = {}
        self._prefetched: set[str] = set()
        # The active runs that make a new run unnecessary, by ID.
        self.active_runs: dict[str, Run] = {}

    def plan(self, downstream: bool) -> list[PlannedOccurrence]:
        """Return the occurrences to run, oldest first, with those of the transitive dependents if `downstream`."""
        pending: deque[tuple[Job, date, list[int | None]]] = deque()
        bounds = self._live.occurrences.get_bounds(self._job.name)
        self._latest_date = max(self._latest_date, bounds[1]) if bounds else self._latest_date
        for day in iter_dates(self._first, min(self._last, self._latest_date)):
            pending.append((self._job, day, self._plan_date(self._job, day)))
            self._requested_slot_count += self._slot_counts[self._job.key, day]
            if self._requested_slot_count > MAX_SLOTS:
                raise Error(
                    f"The dates {self._first} to {self._last} hold more than {MAX_SLOTS:,} slots. Use a shorter range."
                )
        while downstream and pending:
            job, day, changed_slots = pending.popleft()
            for dependent, dependent_day in self._iter_dependent_dates(job, day, bool(changed_slots)):
                is_visited = (dependent.key, dependent_day) in self._slot_counts
                if is_visited and not changed_slots:
                    continue
                follows = dependent_day == day and not dependent.schedule
                new_slots = self._plan_date(dependent, dependent_day, changed_slots, follows)
                if new_slots or not is_visited:
                    pending.append((dependent, dependent_day, new_slots))
        return sorted(self._planned.values(), key=lambda planned: planned.date)

    def _plan_date(
        self, job: Job, day: date, upstream_slots: Collection[int | None] = (), follows: bool = False
    ) -> list[int | None]:
        """Plan `job` on `day`, and return the slots that are newly known to get a new outcome.

        `upstream_slots` are such slots of an upstream job. If `job` `follows` that job, it has the same slots.
        """
        if job.key not in self._prefetched:
            self._prefetched.add(job.key)
            self._live.store.occurrences.prefetch(job.name, self._first, self._last)
        run_dates = self._live.find_run_dates(job)
        slots = list(run_dates.iter_slots(day)) if run_dates else []
        self._slot_counts[job.key, day] = len(slots)
        candidates: list[tuple[int | None, int]] = []
        if len(slots) > 1:
            keys = _match_slots(slots, self._live.occurrences.list_for_date(job.name, day))
            candidates += [(slot, keys.get(slot, slot)) for slot in slots if slot <= self._now]
        elif slots and slots[0] <= self._now:
            candidates.append((slots[0], 0))
        if not candidates and follows and upstream_slots:
            candidates.append((next(iter(upstream_slots)), 0))
        elif not candidates and (self._repeat or upstream_slots) and self._live.occurrences.find(job.name, day):
            candidates.append((None, 0))  # The date has only a triggered run.
        is_intraday = len(slots) > 1
        # A follower repeats only the slots that changed, unless the upstream job's slots are not its own.
        shared_slots = set(upstream_slots).intersection(slots) if follows and is_intraday else set()
        return [
            slot
            for slot, key in candidates
            if self._plan_occurrence(
                PlannedOccurrence(
                    job, day, slot, key, self._live.occurrences.find(job.name, day, key if is_intraday else None)
                ),
                has_new_input=slot in shared_slots if shared_slots else bool(upstream_slots),
            )
        ]

    def _plan_occurrence(self, planned: PlannedOccurrence, has_new_input: bool) -> bool:
        """Add `planned` if it needs a run. Return whether it is newly known to get a new outcome."""
        key = (planned.job.key, planned.date, planned.occurrence_slot)
        previous = planned.previous
        if key in self._planned:
            return False
        active = previous and self._live.get_active_run(previous.run)
        if active and (not has_new_input or self._dispatcher.is_awaiting_dispatch(active)):
            is_new = active.id not in self.active_runs
            self.active_runs[active.id] = active
            return is_new
        # A run that was triggered before the slot, as a trial, does not cover it.
        is_done = previous and previous.state is State.FINISHED and previous.covered_slot is not None
        if is_done and not (self._repeat or has_new_input):
            return False
        self._planned[key] = planned
        return True

    def _iter_dependent_dates(self, job: Job, day: date, has_changed: bool) -> Iterator[tuple[Job, date]]:
        """Yield each unpaused dependent of `job` with each of its dates that reads the date `day` of `job`."""
        if not (has_changed or self._slot_counts[job.key, day]):
            return
        for dependent in self._live.list_dependents(job.name):
            dependencies = () if dependent.paused else map(parse_dependency, dependent.options.after)
            for dependency in (dependency for dependency in dependencies if dependency.name == job.name):
                # The next date of another job is the direct continuation of the requested dates.
                is_next = dependency.selector == "previous" and dependent is not job and day <= self._last
                for reader_day in self._live.occurrences.iter_reader_dates(dependency, day, self._latest_date):
                    if reader_day <= self._last or (
                        has_changed
                        and (is_next or reader_day == day or self._live.occurrences.find(dependent.name, reader_day))
                    ):
                        yield dependent, reader_day


def _match_slots(slots: list[int], occurrences: Iterable[Occurrence]) -> dict[int, int]:
    """Return the key of the occurrence that covers each of one date's `slots`, for those that have one.

    An occurrence whose time the schedule no longer has covers the nearest slot that is left.
    """
    by_covered_slot = {occurrence.covered_slot: occurrence for occurrence in occurrences if occurrence.covered_slot}
    keys = {slot: by_covered_slot.pop(slot).slot for slot in slots if slot in by_covered_slot}
    remaining = [slot for slot in slots if slot not in keys]
    for moved_slot in sorted(by_covered_slot)[: len(remaining)]:
        index = bisect.bisect(remaining, moved_slot)
        nearest = min((abs(slot - moved_slot), slot) for slot in remaining[max(index - 1, 0) : index + 1])[1]
        del remaining[bisect.bisect_left(remaining, nearest)]
        keys[nearest] = by_covered_slot[moved_slot].slot
    return keys
