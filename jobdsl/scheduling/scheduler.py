"""The scheduler of one home, with no thread or socket of its own.

One thread owns it, its store and its pools, so there are no mutexes. That thread repeats `tick`, `handle_request` for
each received call, `commit` and `dispatch`, and only then sends the responses. So an acknowledged command is on disk,
and a run is on disk before it starts. The pools keep their own record of starts and outcomes, which is why an outcome
may wait for a later commit. After a crash, the next scheduler recovers from the last commit plus that record. The same
is true after a failed commit: the host discards this object and creates another.
"""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.scheduling.accounts import Accounts
from jobdsl.scheduling.builtin_jobs import add_builtin_jobs
from jobdsl.scheduling.clock import SECOND, Clock
from jobdsl.scheduling.clock_correction import ClockCorrection
from jobdsl.scheduling.deadlines import TimeLimits
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.handlers import handle
from jobdsl.scheduling.job_health import migrate_required_paths
from jobdsl.scheduling.lifecycle import Lifecycle
from jobdsl.scheduling.lineage import Lineage
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.migration import migrate_to_occurrences
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.pool import Pool
from jobdsl.scheduling.preconditions import WaitingRuns
from jobdsl.scheduling.quarantine import RecordFailure, attribute_errors, quarantine_records
from jobdsl.scheduling.records import Job, Receipt, Run
from jobdsl.scheduling.requests import Request
from jobdsl.scheduling.rewrite_inbox import list_posted_paths, read_posted_rewrite
from jobdsl.scheduling.run_factory import RunFactory
from jobdsl.scheduling.schedule_queue import ScheduleQueue
from jobdsl.scheduling.slots import Slots
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store import Store

WARM_UP_LEAD_TIME = 5 * SECOND
# Far longer than a client keeps resending.
_RECEIPT_TTL = 3600 * SECOND
_MIN_RETAINED_RECEIPTS = 1_000


class Scheduler:
    """Wires the scheduling components together. It is the host's only entry point to them.

    `failures` are those of the previous schedulers of this host, whose records are quarantined first. Without
    `pools`, as for a copy of a home, the active runs are left as they are stored, and `dispatch` must not be called.
    """

    def __init__(
        self, home: Home, store: Store, pools: dict[str, Pool], clock: Clock, failures: Sequence[RecordFailure] = ()
    ) -> None:
        self.store = store
        self.live = live = LiveState(home, store, clock)
        if not live.totals.last_number:
            add_builtin_jobs(live)
        migrate_required_paths(live)
        self._lineage = lineage = Lineage(live)
        migrate_to_occurrences(live, lineage)
        self.accounts = Accounts(live)
        self.notifications = Notifications(live)
        self.schedule_queue = ScheduleQueue(live, self.notifications)
        self.dispatcher = Dispatcher(live, self.accounts, pools)
        self.waiting = WaitingRuns(live, self.notifications, self._release)
        self.limits = TimeLimits(live, self.dispatcher, self.waiting, self.notifications)
        self.run_factory = RunFactory(live, self.accounts, self.waiting, self.limits, self.dispatcher)
        self.lifecycle = Lifecycle(
            live,
            self.dispatcher,
            self.waiting,
            self.limits,
            self.run_factory,
            self.schedule_queue,
            self.notifications,
            lineage,
        )
        self.slots = Slots(live, self.schedule_queue, self.run_factory, self.lifecycle, self.waiting)
        receipts = live.repair.load(Receipt, lambda client: Receipt(client, sequence=0, at=clock(), answer=b""))
        receipts.sort(key=lambda receipt: receipt.at)
        self._receipts = {receipt.client: receipt for receipt in receipts}
        self._has_uncommitted_runs = False
        self._warmed_for: int | None = None
        self._clock_correction = ClockCorrection(self)
        for damaged in live.repair.repaired:
            self.notifications.notify_repair(damaged)
        quarantine_records(self, failures)
        if pools:
            self.lifecycle.recover()

    def tick(self, scheduling: bool = True) -> None:
        """Apply the pools' events and, if `scheduling`, fire the timers and slots that are due."""
        self.lifecycle.process_events()
        self._apply_posted_rewrites()
        now = self.live.clock()
        self._clock_correction.check_clock(now, may_rewind=scheduling)
        self.schedule_queue.refresh_holidays()
        if scheduling:
            self.waiting.recheck_due_runs(now)
            self.lifecycle.process_deferred()
            for run in self.limits.pop_expired_runs(now):
                self.lifecycle.expire_run(run)
            self.slots.fire_due(now)
            self.limits.report_late(now)
            self._warm_up(now)
        self.lifecycle.process_deferred()

    def handle_request(self, request: Request[Any], user_token: str = "", run_token: str = "") -> Any:
        """Handle `request` and return its response. Its changes are on disk only after the next `commit`."""
        response = handle(self, request, user_token, run_token)
        self.lifecycle.process_deferred()
        return response

    def handle_command(
        self, client: str, sequence: int, request: Request[Any], user_token: str, run_token: str
    ) -> bytes:
        """Handle `request` and return its encoded response, or the stored one if `client` already sent `sequence`."""
        receipt = self._receipts.get(client)
        if receipt is None or receipt.sequence < sequence:
            response = msgspec.msgpack.encode(self.handle_request(request, user_token, run_token))
            self._receipts.pop(client, None)
            receipt = self._receipts[client] = Receipt(client, sequence, self.live.clock(), response)
            self.store.put(client, receipt)
            self._expire_receipts()
        if not receipt.answer:
            raise Error("The request has taken effect, but its stored response is damaged. See `jobdsl runs`.")
        return receipt.answer

    def commit(self) -> None:
        """Write all changes to disk, and let the pools discard the events that they have reported."""
        self.store.commit()
        self._has_uncommitted_runs = False
        for pool in self.dispatcher.pools.values():
            pool.acknowledge()

    def checkpoint(self) -> None:
        """Commit, and move the contents of the write-ahead log into DuckDB."""
        self.commit()
        self.store.checkpoint()

    def dispatch(self, waiting: Collection[int] = ()) -> None:
        """Start the ready runs. `waiting` has the numbers of runs that wait for other runs."""
        if self._has_uncommitted_runs:
            self.commit()
        expects_slots = "cluster" in self.dispatcher.pools and self.schedule_queue.has_future_work
        self.dispatcher.dispatch(waiting, expects_slots=expects_slots)

    def drain(self, waiting: Collection[int], awaited: Collection[str]) -> bool:
        """Start only what the runs in progress need: their children, the `awaited` runs, and notifications.

        Return False once nothing is running.
        """
        self.waiting.recheck_due_runs(self.live.clock())
        self.lifecycle.process_deferred()
        if self._has_uncommitted_runs:
            self.commit()
        needed = [run for run in self.live.runs.values() if run.id in awaited or self.live.is_active(run.parent)]
        self.dispatcher.dispatch(waiting, only=needed)
        return any(run.state is not State.PAUSED for run in self.dispatcher.list_dispatched_runs())

    @property
    def has_pending_work(self) -> bool:
        """Whether there is an active run or a future slot."""
        return bool(self.live.runs) or self.schedule_queue.has_future_work

    def get_next_event_time(self) -> int | None:
        """Return the next instant at which `tick` has work, or None."""
        earliest = self.schedule_queue.peek_earliest()
        events = (earliest and earliest[0], self.waiting.get_next_check_time(), self.limits.get_next_check_time())
        return min((at for at in events if at is not None), default=None)

    def _release(self, run: Run) -> None:
        self._has_uncommitted_runs = True
        self.dispatcher.enqueue(run)

    def _apply_posted_rewrites(self) -> None:
        if paths := list_posted_paths(self.live.home):
            for posted in filter(None, map(read_posted_rewrite, paths)):
                self._lineage.record_posted_rewrite(posted)
            self.commit()
            for path in paths:
                path.unlink(missing_ok=True)

    def _warm_up(self, now: int) -> None:
        earliest = self.schedule_queue.peek_earliest()
        if earliest and earliest[0] != self._warmed_for and earliest[0] - now < WARM_UP_LEAD_TIME:
            self._warmed_for = earliest[0]
            self._prepare_workers(earliest[1], earliest[0])

    @attribute_errors
    def _prepare_workers(self, job: Job, due: int) -> None:
        pool = self.dispatcher.pools["local"]
        try:
            pool.prepare(
                self.live.load_program(job.program), len(self.schedule_queue.list_due_jobs(due, pool.get_capacity()))
            )
        except Error:
            return  # The run will report the error in its program.

    def _expire_receipts(self) -> None:
        oldest = next(iter(self._receipts.values()))
        if len(self._receipts) > _MIN_RETAINED_RECEIPTS and oldest.at < self.live.clock() - _RECEIPT_TTL:
            del self._receipts[oldest.client]
            self.store.remove(oldest.client, Receipt)
