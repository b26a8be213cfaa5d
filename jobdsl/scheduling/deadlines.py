"""A run's two time limits: `due`, which sends an alert, and `deadline`, which ends a run that has not started."""

from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.preconditions import WaitingRuns
from jobdsl.scheduling.quarantine import attribute_errors
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.states import State
from jobdsl.scheduling.timers import Timers

# A run that is created after its deadline, as when a scheduler catches up, still starts if it can do so immediately.
_START_GRACE_PERIOD = 2 * SECOND


class TimeLimits:
    """Watches the active runs that have a `due_at` or a `start_by`."""

    def __init__(
        self, live: LiveState, dispatcher: Dispatcher, waiting: WaitingRuns, notifications: Notifications
    ) -> None:
        self._live = live
        self._dispatcher = dispatcher
        self._waiting = waiting
        self._notifications = notifications
        self._due_timers = Timers()
        self._deadline_timers = Timers()
        for run in live.runs.values():
            self.set_timers(run)

    def set_timers(self, run: Run) -> None:
        """Set timers for the `due_at` and `start_by` of `run`, where it has them."""
        if run.due_at is not None and not run.reported_late:
            self._due_timers.set(run.number, run.due_at)
        if run.start_by is not None:
            self._deadline_timers.set(run.number, max(run.start_by, self._live.clock() + _START_GRACE_PERIOD))

    def cancel_timers(self, run: Run) -> None:
        """Cancel the timers of `run`, which has ended."""
        self._due_timers.cancel(run.number)
        self._deadline_timers.cancel(run.number)

    def get_next_check_time(self) -> int | None:
        """Return the instant of the earliest timer, or None."""
        return min(
            (at for at in (self._due_timers.peek_earliest(), self._deadline_timers.peek_earliest()) if at is not None),
            default=None,
        )

    def report_late(self, now: int) -> None:
        """Send a notification for each run whose `due_at` is at or before `now`."""
        for number in self._due_timers.pop_due(now):
            self._report_late_run(self._live.runs[number])

    @attribute_errors
    def _report_late_run(self, run: Run) -> None:
        run.reported_late = True
        self._live.save_run(run)
        # The notification that it is blocked already implies that it is late.
        if not run.reported_blocked:
            status_text = self._dispatcher.get_wait_reason(run) or f"still {run.state.lower()}"
            self._notifications.notify_late(
                run, status_text, self._waiting.upstream.list_blockers(run) if run.held_by else []
            )

    def pop_expired_runs(self, now: int) -> list[Run]:
        """Return the queued runs whose deadline has expired at `now`."""
        overdue = []
        for run in [self._live.runs[number] for number in self._deadline_timers.pop_due(now)]:
            if run.state is not State.QUEUED:
                continue
            # A dispatched run may be returned by its pool, and one whose file has just appeared may soon start.
            if self._dispatcher.get_pool(run) or self._waiting.has_found_file(run):
                self._deadline_timers.set(run.number, now + _START_GRACE_PERIOD)
            else:
                overdue.append(run)
        return overdue
