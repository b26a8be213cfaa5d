"""The preconditions of a queued run: upstream jobs, a file, a retry delay, and earlier runs of its job."""

from collections import OrderedDict, deque
from collections.abc import Callable
from datetime import date

from jobdsl.errors import Error
from jobdsl.scheduling.clock import DAY, SECOND
from jobdsl.scheduling.file_sensor import (
    encode_path,
    fill_dates,
    find_previous_trading_day,
    select_complete_files,
    stat_matching_files,
)
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.quarantine import attribute_errors
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.states import State
from jobdsl.scheduling.timers import Timers
from jobdsl.scheduling.upstream_waits import UpstreamWaits
from jobdsl.triggers import TradingCalendar, read_holidays

FILE_SETTLE_TIME = 2 * SECOND
# A file that is awaited for hours does not need to be polled every two seconds.
_MAX_POLL_INTERVAL = 15 * SECOND
_MAX_LOGGED_FILES = 20


class WaitingRuns:
    """Holds each queued run until its preconditions are met, and then calls `release` with it."""

    def __init__(self, live: LiveState, notifications: Notifications, release: Callable[[Run], None]) -> None:
        self._live = live
        self._notifications = notifications
        self._release = release
        self._timers = Timers()
        self.upstream = UpstreamWaits(live)
        # The runs that were stuck when last checked. A recheck that is still queued may find that they are not.
        self._unreported: OrderedDict[int, Run] = OrderedDict()
        self._file_snapshots: dict[int, dict[str, tuple[int, int]]] = {}
        # Runs that may not overlap share a lane, named by `Run.line`. Only the first run of a lane may start.
        self._lanes: dict[str, OrderedDict[int, Run]] = {}
        # Runs whose deadline has expired, for the lifecycle to end.
        self.expired: deque[Run] = deque()

    @attribute_errors
    def admit(self, run: Run) -> None:
        """Release `run`, or record what blocks it and when to check again."""
        if reason := self._check_dependencies(run):
            # It may be waiting for a run that is behind it in its lane.
            self._remove_from_lane(run, run.line)
        run.held_by = reason or self._join_lane(run) or self._check_retry_delay(run)
        if not run.held_by:
            self._release(run)

    def restore_lane_position(self, run: Run) -> None:
        """Restore the position in its lane of `run`, which a previous host started."""
        self._join_lane(run)

    def get_lane_head(self, lane: str) -> Run | None:
        """Return the first run of `lane`, or None."""
        return next(iter(self._lanes.get(lane, {}).values()), None)

    def remove_lane(self, lane: str) -> None:
        """Remove `lane`, so that all the runs that wait in it can start concurrently."""
        for run in self._lanes.pop(lane, {}).values():
            if run.held_by:
                run.line = ""
                self._live.save_run(run)
                self.admit(run)

    def on_ended(self, run: Run, lane: str) -> None:
        """Recheck the next run in `lane` and the dependents of `run`, which has ended."""
        self._timers.cancel(run.number)
        self._file_snapshots.pop(run.number, None)
        if lane:
            self._remove_from_lane(run, lane)
        self.upstream.on_ended(run)

    def has_found_file(self, run: Run) -> bool:
        """Return whether the file of `run` exists and only has to stop changing."""
        return run.number in self._file_snapshots

    def get_next_check_time(self) -> int | None:
        """Return the instant at which `recheck_due_runs` next has work, or None."""
        return self._timers.peek_earliest()

    def recheck_due_runs(self, now: int) -> None:
        """Recheck the runs whose timers have expired at `now`."""
        for number in self._timers.pop_due(now):
            self.admit(self._live.runs[number])

    def report_stuck_run(self) -> bool:
        """Expire or report one stuck run, and return False if none is left. Call it when no recheck is queued."""
        if not self._unreported:
            return False
        _, run = self._unreported.popitem(last=False)
        if not (run.active and run.blocked_by):
            return True
        if run.is_backfill_or_rerun or run.ad_hoc_upstream:
            self.expired.append(run)
        elif not run.reported_blocked:
            run.reported_blocked = True
            self._live.save_run(run)
            self._notifications.notify_blocked(run, run.held_by, self.upstream.list_blockers(run))
        return True

    def _check_dependencies(self, run: Run) -> str:
        self._timers.cancel(run.number)
        if not (run.options.after or run.options.wait_for or run.waits_for or run.blocked_by):
            return ""
        now = self._live.clock()
        if reason := self.upstream.check(run):
            if run.blocked_by:
                self._unreported[run.number] = run
            # A backfill or re-run waits for as long as its upstream runs make progress.
            if run.is_backfill_or_rerun:
                run.deadline = None
                return reason
            run.deadline = run.deadline or run.start_by or now + DAY
            self._timers.set(run.number, run.deadline)
        elif reason := self._check_file(run):
            run.reported_blocked = False
            run.deadline = run.deadline or now
            interval = FILE_SETTLE_TIME if run.number in self._file_snapshots else (now - run.received) // 10
            self._timers.set(run.number, now + min(max(interval, SECOND // 2), _MAX_POLL_INTERVAL))
        else:
            run.deadline = None
            run.reported_blocked = False
            self._live.save_run(run)
            return ""
        # A file that has just appeared gets time to settle, even past the deadline.
        if now >= run.deadline + (2 * FILE_SETTLE_TIME if run.number in self._file_snapshots else 0):
            self.expired.append(run)
            self._timers.cancel(run.number)
        return reason

    def resolve_inputs(self, run: Run) -> None:
        """Set the `inputs` and `files` of `run`, a copy that is not stored. Raise `Error` if one is unavailable."""
        run.inputs = self.upstream.select_inputs(run)
        if run.options.wait_for and not run.files:
            path = fill_dates(run.options.wait_for, run.date, lambda: self._find_previous_trading_day(run))
            run.files = tuple(map(encode_path, select_complete_files(path, stat_matching_files(path))))
            if not run.files:
                raise Error(f"{run.name} has no inputs for {run.date}: a run would be waiting for the file {path}.")

    def _check_file(self, run: Run) -> str:
        if run.files or not run.options.wait_for:
            return ""
        previous_files = self._file_snapshots.pop(run.number, None)
        try:
            path = fill_dates(run.options.wait_for, run.date, lambda: self._find_previous_trading_day(run))
        except Error as error:
            return f"waiting for the file {run.options.wait_for}, whose date is unknown ({error})"
        files = stat_matching_files(path)
        if not (complete_files := select_complete_files(path, files)):
            return f"waiting for the file {path}" + (", whose matches are empty or partial" if files else "")
        # A partial file that is still growing also blocks the run.
        if files != previous_files:
            self._file_snapshots[run.number] = files
            return f"waiting for the file {path} to stop growing"
        run.files = tuple(map(encode_path, complete_files))
        if run.files != (path,):
            suffix = f", and {len(run.files) - _MAX_LOGGED_FILES:,} more" if len(run.files) > _MAX_LOGGED_FILES else ""
            self._live.log(run, f"{path} matched {', '.join(run.files[:_MAX_LOGGED_FILES])}{suffix}")
        return ""

    def _find_previous_trading_day(self, run: Run) -> date:
        job = self._live.jobs.get(run.job)
        schedule = self._live.graph.resolve_schedule(job) if job else None
        name = schedule.calendar if schedule else None
        calendar = TradingCalendar(name, read_holidays(self._live.home.path, name)) if name else None
        return find_previous_trading_day(run.date, calendar)

    def _join_lane(self, run: Run) -> str:
        if not run.line:
            return ""
        self._lanes.setdefault(run.line, OrderedDict())[run.number] = run
        return "" if self.get_lane_head(run.line) is run else "waiting for an earlier run of the job"

    def _remove_from_lane(self, run: Run, lane: str) -> None:
        was_head = self.get_lane_head(lane) is run
        self._lanes.get(lane, OrderedDict()).pop(run.number, None)
        successor = self.get_lane_head(lane)
        if successor is None:
            self._lanes.pop(lane, None)
        elif was_head and successor.state is State.QUEUED:
            self.upstream.rechecks[successor.number] = successor

    def _check_retry_delay(self, run: Run) -> str:
        if run.not_before is None or run.not_before <= self._live.clock():
            return ""
        self._timers.set(run.number, run.not_before)
        return f"waiting to make attempt {run.attempt}"
