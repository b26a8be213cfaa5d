"""Resumes schedules after the clock steps back, as when a clock that was ahead is corrected."""

import contextlib
from collections.abc import Iterator
from datetime import date, timedelta
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.quarantine import attribute_errors, is_quarantined
from jobdsl.scheduling.records import Job, Run
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store.history import RunFilter
from jobdsl.triggers import format_instant, to_datetime

if TYPE_CHECKING:
    from jobdsl.scheduling.scheduler import Scheduler

# After a smaller step, schedules wait for the clock to catch up.
_MIN_CORRECTION = 60 * SECOND
_HISTORY_PAGE_SIZE = 1_000


class ClockCorrection:
    """Detects that the clock has stepped back, also between two hosts, and rewinds the jobs that are ahead of it."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._live = live = scheduler.live
        instants = [job.accounted_until for job in live.jobs.values()]
        instants += [run.received for run in live.runs.values()]
        self._latest_instant = max(instants, default=0)

    def check_clock(self, now: int, may_rewind: bool) -> None:
        """Record the clock reading `now`. If `may_rewind` and it is well before an earlier one, resume from `now`."""
        if now >= self._latest_instant:
            self._latest_instant = now
        elif may_rewind and now < self._latest_instant - _MIN_CORRECTION:
            self._rewind(now)
            self._latest_instant = now

    def _rewind(self, now: int) -> None:
        live = self._live
        jobs = [job for job in live.jobs.values() if job.accounted_until > now and not is_quarantined(job)]
        for job in jobs:
            self._rewind_job(job, now)
        for run in list(live.runs.values()):
            if run.state is State.QUEUED and run.held_by:
                run.not_before = run.not_before and max(run.not_before - (self._latest_instant - now), now)
                live.save_run(run)
                self._scheduler.waiting.admit(run)
        # One alert for each set of recipients, however many jobs they have.
        jobs_by_recipients = {(job.owner, job.options.alert_recipients): job for job in jobs if job.next_slot}
        for job in jobs_by_recipients.values():
            before, after = (format_instant(instant, job.options.timezone) for instant in (self._latest_instant, now))
            message = (
                f"The clock stepped back from {before} to {after}. Schedules resume from the corrected time. "
                "Slots that have already run do not run again: see `jobdsl runs`."
            )
            self._scheduler.notifications.notify_problem(job, message)

    @attribute_errors
    def _rewind_job(self, job: Job, now: int) -> None:
        ranges = {*job.early_slots, *self._find_early_slots(job, now)}
        job.early_slots = tuple(sorted((first, last) for first, last in ranges if last > now))
        job.accounted_until = now
        job.latest_due = min(job.latest_due, now)
        if job.trouble and job.trouble.at > now:
            job.trouble = None
        self._scheduler.schedule_queue.update_next_slot(job)

    def _find_early_slots(self, job: Job, now: int) -> list[tuple[int, int]]:
        """Return the first and last slot of each range of consecutive slots of `job` after `now` that have run."""
        if job.schedule is None:
            return []
        runs = self._iter_runs_since(job, now)
        slots = {run.slot for run in runs if run.origin == "slot" and run.state is not State.MISSED}
        # A purge leaves only these.
        today = to_datetime(now, job.options.timezone).date()
        occurrences = self._live.occurrences.iter_for_dates(job.name, today - timedelta(days=2), date.max)
        slots |= {occurrence.covered_slot for occurrence in occurrences if occurrence.state is not State.MISSED}
        ranges: list[tuple[int, int]] = []
        next_slot = None
        for slot in sorted(slot for slot in slots if slot and slot > now):
            first_slot = ranges.pop()[0] if slot == next_slot else slot
            ranges.append((first_slot, slot))
            with contextlib.suppress(Error):
                next_slot = job.schedule.find_next_slot(
                    slot, self._scheduler.schedule_queue.load_holidays(job.schedule)
                )
        return ranges

    def _iter_runs_since(self, job: Job, instant: int) -> Iterator[Run]:
        """Yield the active runs of `job`, and at least its archived runs that were created after `instant`."""
        yield from self._live.get_active_runs(job)
        before = self._live.totals.last_number + 1
        while runs := self._live.store.history.search_runs(
            RunFilter(before, job.name, owner=job.owner), _HISTORY_PAGE_SIZE
        ):
            yield from (run for run in runs if run.job == job.key)
            if runs[-1].received <= instant:
                return
            before = runs[-1].number
