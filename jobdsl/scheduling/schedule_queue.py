"""The queue of jobs by their next due time."""

import contextlib
import heapq
from datetime import date

from jobdsl.errors import Error
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.records import Job
from jobdsl.triggers import Schedule, read_holidays, stat_holiday_files


class ScheduleQueue:
    """The jobs that have a next slot, earliest first."""

    def __init__(self, live: LiveState, notifications: Notifications) -> None:
        self._live = live
        self._notifications = notifications
        # A heap entry is valid only while it matches `_due`.
        self._due = {job.key: due for job in live.jobs.values() if (due := job.due) is not None}
        self._heap = sorted((due, key) for key, due in self._due.items())
        self._holiday_files: object = None
        for job in live.jobs.values():
            if job.problem and job.schedule and not job.paused:
                self.update_next_slot(job)

    def refresh_holidays(self) -> None:
        """Recompute the next slot of each job with a calendar, if a holiday file has changed since the last call."""
        if (holiday_files := stat_holiday_files(self._live.home.path)) == self._holiday_files:
            return
        self._holiday_files = holiday_files
        for job in self._live.jobs.values():
            if job.schedule and job.schedule.calendar and not job.paused:
                self.update_next_slot(job)

    def load_holidays(self, schedule: Schedule) -> frozenset[date]:
        """Return the holidays that the home adds to the calendar of `schedule`."""
        return read_holidays(self._live.home.path, schedule.calendar) if schedule.calendar else frozenset()

    def update_next_slot(self, job: Job) -> None:
        """Recompute and store the next slot of `job`. Call it after any change to the job."""
        job.next_slot = None
        has_repeats_left = job.repeat_count is None or job.slots_run < job.repeat_count
        if job.schedule and has_repeats_left and not job.paused and not job.deleted:
            try:
                job.next_slot = self._find_next_slot(job, job.schedule, job.accounted_until)
                job.problem = ""
            except Error as error:
                self.report_error(job, error)
        self._save(job)

    def report_error(self, job: Job, error: Error) -> None:
        """Record `error` as the problem of `job`, which gets no more slots until a host finds it resolved."""
        if job.problem != str(error):
            self._notifications.notify_problem(job, str(error))
        job.problem = str(error)
        job.next_slot = None
        self._save(job)

    def list_upcoming(self, job: Job, count: int) -> list[int]:
        """Return the next `count` instants at which `job` is due."""
        slots = [] if job.due is None or job.once_at is None else [job.once_at]
        if job.repeat_count is not None:
            count = min(count, len(slots) + job.repeat_count - job.slots_run)
        if job.schedule and job.next_slot is not None:
            slot = job.accounted_until
            # The calendar ends here, which `update_next_slot` reports when it gets there.
            with contextlib.suppress(Error):
                for _ in range(count):
                    if (following := self._find_next_slot(job, job.schedule, slot)) is None:
                        break
                    slots.append(slot := following)
        return sorted(slots)[:count]

    def peek_earliest(self) -> tuple[int, Job] | None:
        """Return the earliest due time and its job, or None."""
        while self._heap and self._due.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return (self._heap[0][0], self._live.jobs[self._heap[0][1]]) if self._heap else None

    def list_due_jobs(self, until: int, max_count: int) -> list[Job]:
        """Return up to `max_count` of the jobs that are due by `until`, unordered."""
        return [
            self._live.jobs[key] for due, key in self._heap[:max_count] if due <= until and self._due.get(key) == due
        ]

    def pop_due(self, now: int) -> list[Job]:
        """Remove and return the jobs that are due at `now`. Each needs `update_next_slot` to be queued again."""
        jobs = []
        while (earliest := self.peek_earliest()) and earliest[0] <= now:
            del self._due[earliest[1].key]
            jobs.append(earliest[1])
        return jobs

    @property
    def has_future_work(self) -> bool:
        """Whether any job other than the built-in maintenance jobs has a due time."""
        return any(not self._live.jobs[key].built_in for key in self._due)

    def _find_next_slot(self, job: Job, schedule: Schedule, after: int) -> int | None:
        """Return the first slot of `schedule` after the instant `after` that `job` has not run early, or None."""
        holidays = self.load_holidays(schedule)
        slot = schedule.find_next_slot(after, holidays)
        for first, last in job.early_slots:
            if slot is not None and first <= slot <= last:
                slot = schedule.find_next_slot(last, holidays)
        return slot

    def _save(self, job: Job) -> None:
        self._live.save_job(job)
        due = job.due
        if due is None:
            self._due.pop(job.key, None)
        elif self._due.get(job.key) != due:
            self._due[job.key] = due
            heapq.heappush(self._heap, (due, job.key))
