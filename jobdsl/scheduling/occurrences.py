"""The current run and status of each occurrence. Everything that asks whether a date is done asks here.

An occurrence is a job's name and a run date, and also a slot if the job has several on that date. The index holds the
outcomes, and the active runs are laid over it. Submissions, one-off jobs and ad hoc runs have no occurrence.
"""

from collections.abc import Iterator
from datetime import date, timedelta
from typing import TYPE_CHECKING, NamedTuple

from jobdsl.scheduling.dependencies import Dependency, parse_dependency
from jobdsl.scheduling.occurrence_records import NO_OP_STATES, Occurrence
from jobdsl.scheduling.records import Cause, Run
from jobdsl.scheduling.run_dates import iter_dates
from jobdsl.scheduling.states import ACTIVE_STATES, State
from jobdsl.scheduling.store.history import RunFilter

if TYPE_CHECKING:
    from jobdsl.scheduling.live_state import LiveState

# The longest gap between two slots of a trigger: 29 February, across a century that is not a leap year.
_MAX_SLOT_GAP = timedelta(days=8 * 366)
_ATTEMPT_OUTCOMES = (State.FINISHED, State.ERROR, State.ABORTED)
_ONE_DAY = timedelta(days=1)


class Requirement(NamedTuple):
    """An upstream date that a run waits for. Without a `slot`, the date's latest occurrence counts."""

    name: str
    date: date
    slot: int | None = None


class Occurrences:
    """Looks up the occurrences of the jobs in `live`."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._index = live.store.occurrences
        # The active runs by job name, run date, occurrence slot and run number.
        self._active: dict[str, dict[date, dict[int, dict[int, Run]]]] = {}

    def add_active_run(self, run: Run) -> None:
        """Index the active `run`, if it belongs to an occurrence."""
        if run.occurrence_slot is not None:
            by_slot = self._active.setdefault(run.name, {}).setdefault(run.date, {})
            by_slot.setdefault(run.occurrence_slot, {})[run.number] = run

    def remove_active_run(self, run: Run) -> None:
        """Remove `run`, which has ended, from the active runs."""
        if run.occurrence_slot is None:
            return
        by_date = self._active[run.name]
        by_slot = by_date[run.date]
        del by_slot[run.occurrence_slot][run.number]
        if not by_slot[run.occurrence_slot]:
            del by_slot[run.occurrence_slot]
        if not by_slot:
            del by_date[run.date]

    def list_active_runs(self, name: str, day: date, slot: int | None = None) -> list[Run]:
        """Return the active runs of the job `name` for `day`, or only those of the occurrence with `slot`."""
        by_slot = self._get_active_by_slot(name, day)
        if slot is not None:
            return list(by_slot.get(slot, {}).values())
        return [run for runs in by_slot.values() for run in runs.values()]

    def find_active_run(self, name: str, day: date, slot: int | None = None) -> Run | None:
        """Return the last of the runs that `list_active_runs` lists, or an active run of a one-off job `name`."""
        if not self.is_indexed(name):
            runs = (run for job in self._live.get_jobs_by_name(name) for run in self._live.get_active_runs(job))
            return next((run for run in runs if run.date == day and not run.is_ad_hoc), None)
        by_slot = self._get_active_by_slot(name, day)
        by_number = next(reversed(by_slot.values()), {}) if slot is None else by_slot.get(slot, {})
        return next(reversed(by_number.values()), None)

    def is_indexed(self, name: str) -> bool:
        """Return whether `name` has occurrences, as opposed to naming only submissions or one-off jobs."""
        if self._live.find_recurring_job(name):
            return True
        return self._index.get_bounds(name) is not None and not self._live.get_jobs_by_name(name)

    def find(self, name: str, day: date, slot: int | None = None) -> Occurrence | None:
        """Return the occurrence of the job `name` on `day` with `slot`, or else the date's latest one, or None.

        For a name that has no occurrences, return the equivalent of its last run.
        """
        run = self.find_active_run(name, day, slot)
        active = Occurrence.from_run(run) if run else None
        if not self.is_indexed(name):
            return active or self._find_in_history(name, day)
        page = self._index.get_page(name, day)
        stored = page.latest if slot is None else page.by_slot.get(slot)
        return active if active and (stored is None or active.supersedes(stored)) else stored

    def list_for_date(self, name: str, day: date) -> list[Occurrence]:
        """Return the occurrences of the job `name` on `day`, in order of time."""
        slots = self._index.get_page(name, day).by_slot.keys() | self._get_active_by_slot(name, day).keys()
        occurrences = filter(None, (self.find(name, day, slot) for slot in slots))
        return sorted(occurrences, key=lambda occurrence: (occurrence.at, occurrence.number))

    def iter_for_dates(self, name: str, first: date, last: date) -> Iterator[Occurrence]:
        """Yield the occurrences of the job `name` from `first` to `last`, oldest first."""
        if bounds := self.get_bounds(name):
            self._index.prefetch(name, first, last)
            for day in iter_dates(max(first, bounds[0]), min(last, bounds[1])):
                yield from self.list_for_date(name, day)

    def get_bounds(self, name: str) -> tuple[date, date] | None:
        """Return the first and last date on which the job `name` has an occurrence, or None."""
        days = [*(self._index.get_bounds(name) or ()), *self._active.get(name, ())]
        return (min(days), max(days)) if days else None

    def list_failed_dates(self, name: str) -> list[date]:
        """Return the dates on which the job `name` has a failed occurrence, oldest first."""
        return [
            day
            for day, counts in sorted(self._index.get_unresolved_counts(name).items())
            if counts.failed > sum(stored.is_failed for stored in self._iter_being_repeated(name, day))
        ]

    def list_stale_dates(self, name: str) -> list[date]:
        """Return the dates on which the job `name` has a stale occurrence, oldest first."""
        return [
            day
            for day, counts in sorted(self._index.get_unresolved_counts(name).items())
            if counts.stale > sum(stored.stale is not None for stored in self._iter_being_repeated(name, day))
        ]

    def list_stale(self, name: str) -> list[Occurrence]:
        """Return the stale occurrences of the job `name`, oldest first."""
        days = self.list_stale_dates(name)
        return [occurrence for day in days for occurrence in self.list_for_date(name, day) if occurrence.stale]

    def find_stale_cause(self, run: Run) -> Cause | None:
        """Return why `run` is stale, or None if it is not."""
        if run.state is not State.FINISHED or run.date not in self._index.get_unresolved_counts(run.name):
            return None
        stored = self._index.get_page(run.name, run.date).by_slot.get(run.occurrence_slot or 0)
        return stored.stale if stored and stored.number == run.number else None

    def list_requirements(self, run: Run, dependency: Dependency) -> list[Requirement]:
        """Return the upstream dates that `dependency`, an entry of the `after` of `run`, selects."""
        name = dependency.name
        if dependency.is_range:
            first, last = dependency.get_upstream_period(run.date)
            self._index.prefetch(name, first, last)
            days = [day for day in iter_dates(first, last) if self.has_date(name, day)]
        elif dependency.includes_run_date:
            return [Requirement(name, run.date, self._select_upstream_slot(run, name))]
        else:
            days = self._list_previous_date(name, run.date)
        if not (days or self.is_indexed(name)):
            days = [run.date - _ONE_DAY]  # The job does not exist yet, so the run must not start without it.
        if name == run.name:
            # A job's first run has no earlier run of its own to wait for.
            days = [day for day in days if self._has_occurrence_until(name, day)]
        return [Requirement(name, day) for day in days]

    def iter_reader_dates(self, dependency: Dependency, day: date, last: date) -> Iterator[date]:
        """Yield the run dates for which `dependency` selects the upstream date `day`. Later ones stop at `last`."""
        if dependency.selector in ("", "date"):
            yield day
        elif not self.has_date(dependency.name, day):
            return
        elif dependency.is_range:
            period_start, period_end = dependency.get_dependent_period(day)
            yield from iter_dates(period_start, min(period_end, last))
        else:
            for reader_day in iter_dates(day + _ONE_DAY, last):
                yield reader_day
                if self.has_date(dependency.name, reader_day):
                    return

    def has_date(self, name: str, day: date) -> bool:
        """Return whether `day` is a date of the job `name`: it has a slot, or without a schedule an occurrence."""
        job = self._live.find_recurring_job(name)
        run_dates = job and self._live.find_run_dates(job)
        if run_dates and not run_dates.get_first_slots(day):
            return False
        if run_dates and day >= run_dates.start:
            return True
        return bool(self._index.get_page(name, day).by_slot or self._get_active_by_slot(name, day))

    def find_root_cause(self, name: str, day: date, cache: dict[tuple[str, date], Cause] | None = None) -> Cause:
        """Return the occurrence, at or upstream of the job `name` on `day`, that must be run for it to succeed.

        `cache` keeps a series of calls linear while no occurrence changes.
        """
        cache = {} if cache is None else cache
        visited = set()
        while (name, day) not in cache:
            visited.add((name, day))
            occurrence = self.find(name, day)
            if occurrence is None or occurrence.blocked_by:
                cause = occurrence and occurrence.blocked_by
                candidates = [(cause.name, cause.date)] if cause else []
                candidates += self._list_same_date_upstream(name, day)
                if unmet := next((key for key in candidates if key not in visited and self._is_unmet(*key)), None):
                    name, day = unmet
                    continue
            cache[name, day] = Cause(name, day, occurrence.run if occurrence else "")
        cache |= dict.fromkeys(visited, cache[name, day])
        return cache[name, day]

    def _select_upstream_slot(self, run: Run, name: str) -> int | None:
        """Return the slot of the upstream job `name` that `run` reads, or None for the latest of its date.

        A follower, a backfill and a re-run may start after later upstream slots, and must not read those.
        """
        if run.slot is None or run.parent or not self.is_indexed(name):
            return None
        if run.is_intraday:
            job = self._live.jobs.get(run.job)
            goes_by_slot = run.is_backfill_or_rerun or (job is not None and job.schedule is None)
        else:
            # The occurrence with slot 0 is the date's only one, or a triggered run that replaces the date's result.
            goes_by_slot = run.is_backfill_or_rerun and self.find(name, run.date, 0) is None
        if not goes_by_slot:
            return None
        slot: int | None = run.slot
        if run.is_intraday and self.find(name, run.date, slot) is None:
            slot = self._find_preceding_slot(name, run.date, run.slot)
        if slot is None or (run.is_intraday and run.is_backfill_or_rerun):
            return slot
        occurrence = self.find(name, run.date, slot)
        return slot if occurrence and occurrence.state not in NO_OP_STATES else None

    def _find_preceding_slot(self, name: str, day: date, until: int) -> int | None:
        """Return the last slot of the intraday job `name` on `day` up to the instant `until`, or None.

        A slot without an occurrence does not count if the date's latest run was triggered or had another schedule.
        """
        job = self._live.find_recurring_job(name)
        run_dates = job and self._live.find_run_dates(job)
        if not run_dates or len(run_dates.get_first_slots(day)) < 2:
            return None
        slot = run_dates.find_last_slot(day, until)
        if slot is None or self.find(name, day, slot):
            return slot
        latest = self.find(name, day)
        is_on_schedule = latest is None or latest.missed_count or run_dates.count_slots(day, latest.slot, latest.slot)
        return slot if is_on_schedule else None

    def _list_same_date_upstream(self, name: str, day: date) -> list[tuple[str, date]]:
        job = self._live.find_recurring_job(name)
        dependencies = map(parse_dependency, job.options.after if job else ())
        return [(dependency.name, day) for dependency in dependencies if dependency.selector in ("", "date")]

    def _is_unmet(self, name: str, day: date) -> bool:
        occurrence = self.find(name, day)
        if occurrence and occurrence.state in ACTIVE_STATES:
            return occurrence.blocked_by is not None
        return occurrence is None or occurrence.state is not State.FINISHED

    def _list_previous_date(self, name: str, day: date) -> list[date]:
        job = self._live.find_recurring_job(name)
        run_dates = job and self._live.find_run_dates(job)
        if self._has_occurrence_until(name, day - _ONE_DAY):
            earliest = day - _MAX_SLOT_GAP if run_dates else date.min
        elif run_dates:
            earliest = max(day - _MAX_SLOT_GAP, run_dates.start)
        else:
            return []
        while day > earliest:
            day -= _ONE_DAY
            if self.has_date(name, day):
                return [day]
        return []

    def _has_occurrence_until(self, name: str, day: date) -> bool:
        bounds = self._index.get_bounds(name)
        return bool(bounds and bounds[0] <= day) or any(active_day <= day for active_day in self._active.get(name, ()))

    def _iter_being_repeated(self, name: str, day: date) -> Iterator[Occurrence]:
        """Yield the stored occurrences of `name` on `day` that an active run supersedes."""
        for slot, runs in self._get_active_by_slot(name, day).items():
            stored = self._index.get_page(name, day).by_slot.get(slot)
            if stored and Occurrence.from_run(next(reversed(runs.values()))).supersedes(stored):
                yield stored

    def _get_active_by_slot(self, name: str, day: date) -> dict[int, dict[int, Run]]:
        return self._active.get(name, {}).get(day, {})

    def _find_in_history(self, name: str, day: date) -> Occurrence | None:
        search = RunFilter(self._live.totals.last_number + 1, name, day, states=_ATTEMPT_OUTCOMES)
        return next(map(Occurrence.from_run, self._live.store.history.search_runs(search, 1)), None)
