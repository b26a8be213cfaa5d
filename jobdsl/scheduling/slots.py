"""Accounts for every slot that comes due: it runs, or it is recorded as Skipped or Missed."""

import contextlib

from jobdsl.errors import Error
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.lifecycle import Lifecycle
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.preconditions import WaitingRuns
from jobdsl.scheduling.quarantine import attribute_errors
from jobdsl.scheduling.records import Cause, Job, Run
from jobdsl.scheduling.run_factory import RunFactory
from jobdsl.scheduling.schedule_queue import ScheduleQueue
from jobdsl.scheduling.states import State
from jobdsl.triggers import Schedule, format_instant

# A slot this late still counts as on time, so that a failover misses none.
ON_TIME_TOLERANCE = 5 * SECOND
MAX_CATCH_UP_SLOTS = 10_000


class Slots:
    """Applies a job's `missed` and `overlap` options to its due slots."""

    def __init__(
        self,
        live: LiveState,
        schedule_queue: ScheduleQueue,
        run_factory: RunFactory,
        lifecycle: Lifecycle,
        waiting: WaitingRuns,
    ) -> None:
        self._live = live
        self._schedule_queue = schedule_queue
        self._run_factory = run_factory
        self._lifecycle = lifecycle
        self._waiting = waiting

    def fire_due(self, now: int) -> None:
        """Account for every slot and one-off time up to `now`."""
        jobs = self._schedule_queue.pop_due(now)
        self._live.store.blobs.prefetch({job.program for job in jobs})
        for job in jobs:
            self._fire_job(job, now)

    @attribute_errors
    def _fire_job(self, job: Job, now: int) -> None:
        if job.once_at is not None and job.once_at <= now:
            due = job.once_at
            job.once_at = None
            run = self._run_factory.create_run(job, "once", due)
            # For a job that was to run immediately, `due` is its creation time.
            run.is_timed = due > job.accounted_until
            self._run_factory.launch(run, job)
        try:
            self._fire_slots(job, now)
        except Error as error:
            self._schedule_queue.report_error(job, error)

    def record_overdue_as_missed(self, job: Job) -> None:
        """Record as Missed the slots of `job` that no scheduler has fired, before a pause would hide them."""
        until = self._live.clock() - ON_TIME_TOLERANCE
        since = job.accounted_until
        schedule = job.schedule
        if schedule is None or job.next_slot is None or job.next_slot > until:
            return
        with contextlib.suppress(Error):
            holidays = self._schedule_queue.load_holidays(schedule)
            if (last := schedule.find_last_slot(until, since, holidays)) is not None:
                self._record_missed(job, job.next_slot, last, schedule.count_slots(since, until, holidays))
                job.accounted_until = until

    def _fire_slots(self, job: Job, now: int) -> None:
        slots = self._select_unrun_slots(job, job.schedule, now) if job.schedule and job.next_slot is not None else []
        if job.repeat_count is not None:
            slots = slots[: max(0, job.repeat_count - job.slots_run)]
        job.accounted_until = max(job.accounted_until, now)
        job.slots_run += len(slots)
        self._schedule_queue.update_next_slot(job)
        active_run = self._waiting.get_lane_head(job.key)
        for slot in slots:
            run = self._run_factory.create_run(job, "slot", slot)
            if active_run and self._should_skip(run, active_run):
                self._drop_run(run, job, State.SKIPPED, f"The run {active_run.id} was still active.")
            else:
                self._run_factory.launch(run, job)

    def _select_unrun_slots(self, job: Job, schedule: Schedule, now: int) -> list[int]:
        """Return the result of `_select_slots` for the intervals up to `now` that lie between `job.early_slots`."""
        slots = []
        for first, last in job.early_slots:
            if first <= now:
                slots += self._select_slots(job, schedule, first - 1)
                job.accounted_until = max(job.accounted_until, min(last, now))
        return slots + self._select_slots(job, schedule, now)

    def _select_slots(self, job: Job, schedule: Schedule, now: int) -> list[int]:
        """Return the slots of `job` up to `now` that should run, and record the others as Missed."""
        holidays = self._schedule_queue.load_holidays(schedule)
        options = job.options
        since = job.accounted_until
        grace = round(options.grace * SECOND)
        late_until = max(since, now - max(SECOND, min(ON_TIME_TOLERANCE, grace)))
        on_time = list(schedule.iter_slots(late_until, now, holidays))
        if job.next_slot is not None and job.next_slot > late_until:
            return on_time
        newest = schedule.find_last_slot(late_until, since, holidays)
        if newest is None:
            return on_time
        count = schedule.count_slots(since, late_until, holidays)
        if options.missed == "all" and count <= MAX_CATCH_UP_SLOTS:
            return [*schedule.iter_slots(since, late_until, holidays), *on_time]
        if options.missed != "skip" and not on_time and now - newest <= grace:
            on_time = [newest]
            count -= 1
            newest = schedule.find_last_slot(newest - 1, since, holidays)
        if newest is not None:
            self._record_missed(job, schedule.find_next_slot(since, holidays) or newest, newest, count)
        return on_time

    def _record_missed(self, job: Job, first: int, last: int, count: int) -> None:
        start, end = (format_instant(slot, job.options.timezone) for slot in (first, last))
        description = f"the slot of {start}" if count == 1 else f"{count:,} slots, from {start} to {end}"
        run = self._run_factory.create_run(job, "slot", last)
        if count > 1 and (run_dates := self._live.find_run_dates(job)):
            run.slots = count
            run.first_slot = first
            run.first_date = run_dates.get_run_date(first)
        self._drop_run(run, job, State.MISSED, f"No scheduler was running for {description}.")

    def _drop_run(self, run: Run, job: Job, state: State, reason: str) -> None:
        """End `run` in `state` before it starts. The followers of `job` lose the slot too."""
        followers = self._run_factory.create_follower_runs(run, job)
        for dropped_job, dropped_run in [(job, run), *followers]:
            dropped_run.slots = run.slots
            dropped_run.first_date = run.first_date
            dropped_run.first_slot = run.first_slot
            if state is State.MISSED:
                self._run_factory.mark_latest(dropped_run, dropped_job)
        self._lifecycle.end(run, state, reason)
        for _, dropped_run in followers:
            dropped_run.blocked_by = Cause(run.name, run.date, run.id)
            self._lifecycle.end(dropped_run, state, f"It follows {job.name}. {reason}")

    def _should_skip(self, run: Run, active_run: Run) -> bool:
        """Return whether `run` is skipped because of `active_run`.

        Runs that are otherwise blocked are never skipped, and an ad hoc run only delays a slot.
        """
        is_suspended = self._live.totals.suspended and not run.options.system
        is_blocked = is_suspended or bool(run.options.wait_for) or bool(self._waiting.upstream.list_blockers(run))
        return run.options.overlap == "skip" and not is_blocked and active_run.active and not active_run.is_ad_hoc
