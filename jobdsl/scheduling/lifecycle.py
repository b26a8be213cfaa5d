"""The state transitions of a run, and their effects on its job."""

import functools
from collections import deque
from collections.abc import Callable, Collection

import msgspec

from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.deadlines import TimeLimits
from jobdsl.scheduling.dependencies import list_upstream_names
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.lineage import Lineage
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.pool import Ended, Event, Halted, Pool, Returned, Started
from jobdsl.scheduling.preconditions import WaitingRuns
from jobdsl.scheduling.quarantine import attribute_errors
from jobdsl.scheduling.records import DEFAULT_PRIORITY, Backfill, Job, Run
from jobdsl.scheduling.run_factory import RunFactory
from jobdsl.scheduling.schedule_queue import ScheduleQueue
from jobdsl.scheduling.states import STARTED_STATES, Failure, State

MAX_BACKOFF_SECONDS = 3600.0
_MAX_RECENT_OUTCOMES = 20


class Lifecycle:
    """Applies the pools' events, and ends runs."""

    def __init__(
        self,
        live: LiveState,
        dispatcher: Dispatcher,
        waiting: WaitingRuns,
        limits: TimeLimits,
        run_factory: RunFactory,
        schedule_queue: ScheduleQueue,
        notifications: Notifications,
        lineage: Lineage,
    ) -> None:
        self._live = live
        self._dispatcher = dispatcher
        self._waiting = waiting
        self._limits = limits
        self._run_factory = run_factory
        self._schedule_queue = schedule_queue
        self._notifications = notifications
        self._lineage = lineage
        self.awaited_children = dispatcher.awaited_children
        # An outcome's effects on other runs are deferred until all events are applied: a later event may report that
        # they started.
        self._deferred_actions: deque[Callable[[], None]] = deque()

    def recover(self) -> None:
        """Recover the active runs that the previous host left."""
        runs = list(self._live.runs.values())
        events = self._dispatcher.poll()
        reported = {(event.number, event.attempt) for _, event in events}
        in_progress = [run for run in runs if run.state in STARTED_STATES or (run.number, run.attempt) in reported]
        for run in in_progress + [run for run in runs if run.attempt > 1]:
            self._waiting.restore_lane_position(run)
        for run in runs:
            if run.state is State.QUEUED and (run.number, run.attempt) not in reported:
                self._waiting.admit(run)
        for pool, event in events:
            self._apply_event(pool, event)
        for run in in_progress:
            if run.state in STARTED_STATES and self._dispatcher.get_pool(run) is None:
                message = "The worker was lost, and no outcome was recorded for the run."
                self._on_ended(
                    run, Ended(run.number, run.attempt, State.ERROR, None, message, Failure.DIED, forced=True)
                )

    def process_events(self) -> None:
        """Poll the pools and apply their events."""
        for pool, event in self._dispatcher.poll():
            self._apply_event(pool, event)

    def process_deferred(self) -> None:
        """Run the deferred actions, recheck and expire runs, and queue the deliveries of new notifications."""
        waiting = self._waiting
        while True:
            if self._deferred_actions:
                self._deferred_actions.popleft()()
            elif waiting.upstream.rechecks:
                _, run = waiting.upstream.rechecks.popitem(last=False)
                if self._dispatcher.is_awaiting_dispatch(run):
                    self._readmit(run)
            elif waiting.report_stuck_run():
                continue
            elif not waiting.expired:
                break
            elif (run := waiting.expired.popleft()).held_by:
                self.expire_run(run)
        for notification in self._notifications.outbox:
            self._run_factory.enqueue_deliveries(notification)
        self._notifications.outbox.clear()

    @attribute_errors
    def expire_run(self, run: Run) -> None:
        """End the queued `run` with an error because its deadline has expired."""
        if self._dispatcher.is_awaiting_dispatch(run):
            reason = f"The run gave up {self._dispatcher.get_wait_reason(run)}."
            if run.attempt > 1:
                self.end(run, State.ERROR, f"{run.error}\n{reason}")
            else:
                run.failure = Failure.BLOCKED
                self.end(run, State.ERROR, reason, causes=self._waiting.upstream.list_blockers(run))

    def revoke_dispatch(self, run: Run) -> None:
        """Take `run` back from its pool if it was dispatched, so that it is known whether it has started."""
        if run.state is State.QUEUED and (pool := self._dispatcher.get_pool(run)):
            pool.revoke(run.number)
            self.process_events()

    @attribute_errors
    def cancel(self, run: Run, reason: str) -> None:
        """Cancel `run` with `reason`, killing it if it has started."""
        self.revoke_dispatch(run)
        if run.state in STARTED_STATES and (pool := self._dispatcher.get_pool(run)):
            pool.abort(run.number, reason)
            self.process_events()
        if run.state is State.QUEUED:
            self.end(run, State.CANCELLED if run.attempt == 1 else State.ABORTED, reason)

    @attribute_errors
    def end(
        self,
        run: Run,
        state: State,
        error: str = "",
        at: int | None = None,
        read_date: bool = False,
        causes: Collection[str] = (),
    ) -> None:
        """End `run` in `state` and archive it. `causes` names the upstream jobs that kept it from running."""
        live = self._live
        live.set_state(run, state)
        run.error = error
        run.ended = at or max(live.clock(), run.started or 0)
        self._dispatcher.on_attempt_over(run)
        self._limits.cancel_timers(run)
        lane = run.line
        live.archive(run)
        if run.role == "body":
            self._on_body_ended(run, read_date, causes)
        else:
            self._on_callback_or_delivery_ended(run)
        self._waiting.on_ended(run, lane)

    def reschedule(self, job: Job, at: int, is_self_scheduled: bool) -> None:
        """Run `job` once more at the instant `at`. If `is_self_scheduled`, it loses a raised priority."""
        job.once_at = at
        if is_self_scheduled and not job.options.system:
            job.options = msgspec.structs.replace(job.options, priority=min(job.options.priority, DEFAULT_PRIORITY))
        self._schedule_queue.update_next_slot(job)

    @attribute_errors
    def delete(self, job: Job, reason: str) -> None:
        """Delete `job` and cancel its queued runs with `reason`. Started runs continue.

        The record stays until a purge, so that a handle can report Deleted.
        """
        self._live.remove_job_from_indexes(job)
        job.deleted = True
        self._live.add_job_to_indexes(job)
        self._schedule_queue.update_next_slot(job)
        for run in reversed(list(self._live.get_active_runs(job))):
            self.revoke_dispatch(run)
            if run.state is State.QUEUED:
                self.cancel(run, reason)

    def _apply_event(self, pool: Pool, event: Event) -> None:
        run = self._live.runs.get(event.number)
        if run is None or run.attempt != event.attempt:
            return
        match event:
            case Started():
                self._on_started(run, pool, event)
            case Ended():
                self._on_ended(run, event)
            case Halted() if run.state is State.PAUSING:
                self._live.set_state(run, State.PAUSED)
                self._live.save_run(run)
            case Returned():
                if run.state in STARTED_STATES:
                    self._live.set_state(run, State.QUEUED)
                    self._live.save_run(run)
                self._readmit(run)

    def _readmit(self, run: Run) -> None:
        """Check the preconditions of the queued `run` again, even if it had been released."""
        self._dispatcher.on_attempt_over(run)
        self._waiting.admit(run)

    @attribute_errors
    def _on_started(self, run: Run, pool: Pool, event: Started) -> None:
        self._dispatcher.on_started(run, pool)
        if run.state is not State.QUEUED:
            return
        self._live.set_state(run, State.RUNNING)
        if run.started is None and (job := self._live.jobs.get(run.job)):
            job.run_count += 1
            job.last_started = event.at
            job.last_due = run.slot or run.received
            self._live.save_job(job)
        run.started = run.started or event.at
        run.machine = event.machine
        run.held_by = ""
        self._live.save_run(run)

    @attribute_errors
    def _on_ended(self, run: Run, event: Ended) -> None:
        run.failure = event.failure
        run.has_value = event.has_value
        run.value = event.value
        run.tables = (*(use for use in run.tables if use.access != "read"), *event.tables)
        run.results_read = event.results_read
        self._lineage.record_rewrites(run, event.tables)
        run.packages = event.packages
        run.git_commit = event.git_commit
        run.git_dirty = event.git_dirty
        run.module_hashes = event.module_hashes
        run.summary = event.summary
        run.peak_memory = event.peak_memory
        run.cpu_seconds = event.cpu_seconds
        if event.state is State.ABORTED or event.failure is Failure.TIMEOUT:
            self._cancel_awaited_children(run, "was cancelled" if event.state is State.ABORTED else "timed out")
        self.awaited_children.discard(run)
        if event.forced:
            self._live.log(run, event.error)
        error = event.error
        if event.state is State.ERROR and event.failure is not Failure.REFUSED and run.attempt <= run.options.retries:
            first_delay = run.options.retry_delay
            delay = min(first_delay * 2.0 ** min(run.attempt - 1, 32), max(MAX_BACKOFF_SECONDS, first_delay))
            if run.start_by is None or self._live.clock() + delay * SECOND < run.start_by:
                self._retry(run, error, delay)
                return
            reason = f"Attempt {run.attempt + 1} would start after the deadline, so there is none."
            self._live.log(run, reason)
            error += f"\n{reason}"
        self.end(run, event.state, error, event.at, event.read_date)

    def _cancel_awaited_children(self, parent: Run, cause: str) -> None:
        reason = f"The run {parent.public_id}, which submitted it and waited for it, {cause}."
        # Newest first, so that no queued child starts on the worker of a killed one.
        for child in self.awaited_children.list_awaited(parent, reversed(self._live.runs.values())):
            if not child.options.system:
                self._deferred_actions.append(functools.partial(self.cancel, child, reason))

    def _retry(self, run: Run, error: str, delay: float) -> None:
        self._dispatcher.on_attempt_over(run)
        if run.role == "delivery":
            self._record_delivery(run, error)
        if run.state is not State.QUEUED:
            self._live.set_state(run, State.QUEUED)
        run.attempt += 1
        run.error = error
        run.reschedule_at = None
        run.not_before = self._live.clock() + round(delay * SECOND)
        self._live.log(run, f"Attempt {run.attempt} of {run.options.retries + 1} follows in {delay:g} s.")
        self._live.save_run(run)
        self._waiting.admit(run)

    def _on_body_ended(self, run: Run, read_date: bool, causes: Collection[str]) -> None:
        is_attempted = run.state not in (State.SKIPPED, State.MISSED)
        self._lineage.record_outcome(run)
        if job := self._live.jobs.get(run.job):
            if run.state is State.FINISHED:
                job.ignores_date = not read_date
            job.recent = (*job.recent, run.state)[-_MAX_RECENT_OUTCOMES:]
            if run.id == job.latest_run:
                job.latest_state = run.state
            self._live.save_job(job)
        if job and is_attempted:
            if not run.is_backfill_or_rerun or run.id == job.latest_run:
                job.last_state = run.state
            if run.removes_job and not job.deleted:
                self._deferred_actions.append(lambda: self.delete(job, "The job was removed."))
            elif run.reschedule_at is not None and run.state is State.FINISHED:
                self.reschedule(job, run.reschedule_at, is_self_scheduled=True)
        if is_attempted and self._live.has_callback(run.program):
            self._run_factory.enqueue_callback(run)
        self._notifications.notify_outcome(
            run, causes or list_upstream_names(run.options.after if run.blocked_by else ())
        )
        if run.backfill:
            self._update_backfill(self._live.backfills[run.backfill], run, read_date)

    def _on_callback_or_delivery_ended(self, run: Run) -> None:
        if run.role == "callback" and run.state is State.ERROR:
            self._notifications.notify_callback_failure(run)
        elif run.role == "delivery":
            self._record_delivery(run, run.error)

    def _record_delivery(self, run: Run, error: str) -> None:
        if notification := self._notifications.all.get(int(run.subject)):
            if not error or run.failure is Failure.REFUSED:
                notification.undelivered = tuple(
                    target for target in notification.undelivered if target != run.description
                )
            if run.failure is Failure.REFUSED:
                notification.refusals += (error,)
            notification.delivery_error = error or (
                notification.delivery_error if notification.undelivered else " ".join(notification.refusals)
            )
            self._notifications.save(notification)

    def _update_backfill(self, backfill: Backfill, run: Run, read_date: bool) -> None:
        backfill.finished += run.state is State.FINISHED
        backfill.failed += run.state is not State.FINISHED
        self._live.store.put(backfill.key, backfill)
        if backfill.probing and run.name == backfill.name and (read_date or run.state is State.FINISHED):
            backfill.probing = False
            if not read_date:
                backfill.stopped = (
                    f"The {'re-run' if backfill.is_rerun else 'backfill'} stopped: {run.public_id} never read its date "
                    f"(today(), now() or run_date), so its result is not that of {run.date}, and every slot would do "
                    "the same work. Force it if that is intended."
                )
                self._deferred_actions.append(lambda: self._cancel_backfill(backfill))
            elif run.options.overlap == "allow":
                self._waiting.remove_lane(f"{run.job} past")
        if backfill.finished + backfill.failed == backfill.total:
            backfill.ended = self._live.clock()
            if backfill.stopped or not backfill.is_rerun:
                jobs = (job for job in self._live.get_jobs_by_name(backfill.name) if job.owner == backfill.owner)
                self._notifications.notify_backfill_ended(backfill, next(jobs, run))

    def _cancel_backfill(self, backfill: Backfill) -> None:
        for run in [run for run in reversed(self._live.runs.values()) if run.backfill == backfill.key]:
            if run.active:
                self.cancel(run, backfill.stopped)
