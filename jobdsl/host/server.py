"""The host's event loop: wait for a call, a worker or the next slot; tick; reply."""

import contextlib
import functools
import logging
import operator
import os
import socket
import time
from typing import Any, NamedTuple

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.burst_detection import BurstDetector
from jobdsl.host.calls import IncomingCall
from jobdsl.host.failover import SCHEDULING_STATES, TERMINAL_STATES, Failover, HostState, Role
from jobdsl.host.heartbeat import Heartbeat
from jobdsl.host.identity import describe_copy, record_identity
from jobdsl.host.listener import Listener, Peer
from jobdsl.host.lock import HostLock
from jobdsl.host.log import log_to_home
from jobdsl.host.supervisor import PoolFactory, Supervisor
from jobdsl.ipc.protocol import Call, Reply, encode_error_reply, encode_frame
from jobdsl.scheduling.clock import SECOND, Clock, wall_clock
from jobdsl.scheduling.handlers import REQUESTS
from jobdsl.scheduling.handlers.queries import get_status
from jobdsl.scheduling.health import list_problems
from jobdsl.scheduling.quarantine import get_record_failure, is_system_error
from jobdsl.scheduling.requests import (
    AwaitRuns,
    Cancel,
    Command,
    DeleteJob,
    GetStatus,
    Poll,
    Request,
    Status,
    Stop,
    Submit,
    WakingCommand,
)
from jobdsl.scheduling.scheduler import Scheduler
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store.wal import CommitError

# Sleeps are short, because a sleep neither counts time spent suspended nor notices a clock step.
_MAX_SLEEP_SECONDS = 1.0
_HANDOVER_SLEEP_SECONDS = 0.25
# An in-process host hands over to the standby when its loop is delayed by this long.
_MAX_LOOP_DELAY_SECONDS = 1.0
# It also does when runs have been active this long, unless many ended meanwhile: those need their warm workers.
_LONG_RUN_SECONDS = 3.0
_HIGH_TURNOVER_RUN_COUNT = 50
_MAX_COMMIT_DELAY_SECONDS = 0.05
_SOCKET_CHECK_SECONDS = 0.25
_CHECKPOINT_IDLE_SECONDS = 1.5
_REQUEST_DECODER: msgspec.msgpack.Decoder[Request[Any]] = msgspec.msgpack.Decoder(
    functools.reduce(operator.or_, REQUESTS)
)

log = logging.getLogger(__name__)


class _ShutdownRequest(NamedTuple):
    """The arguments of a call to `Host.request_shutdown`."""

    reason: str
    stop: bool


class Host:
    """Serves one home for as long as it holds the home's `lock`, which it closes last.

    The lock is the only authority: the OS releases it however its holder exits, and only the holder opens the store,
    binds the socket, rotates the log or dismisses the standby. So there is never a second host, and no lease to expire.

    The thread that calls `run` owns all state, so there are no mutexes. Another thread or a signal handler may only
    call `request_shutdown`, which records the request and wakes the loop. Each step ticks, handles all received calls,
    commits once, dispatches, and only then sends the replies. So an acknowledged command is on disk, and a run is on
    disk before it starts. A client that gets no reply resends the call, and the stored receipt makes that idempotent.

    If a step fails, the scheduler is rebuilt from disk, exactly as after a crash, and the step is repeated without the
    record or request that caused the failure. If it fails again, its replies become errors, and the calls of runs wait.
    Runs are separate processes that record their outcomes on disk, so neither event loses anything of theirs.
    """

    def __init__(
        self, home: Home, lock: HostLock, role: Role, make_pools: PoolFactory, clock: Clock = wall_clock
    ) -> None:
        self._home = home
        self._lock = lock
        self._clock = clock
        is_rehearsal = clock.is_virtual
        self._failover = Failover(home, lock, role, keeps_standby=home.settings.background and not is_rehearsal)
        self._supervisor = Supervisor(home, clock, make_pools)
        self._heartbeat = None if is_rehearsal else Heartbeat(home)
        self._listener = Listener(home)
        self._deferred_calls: list[IncomingCall] = []
        self._burst = BurstDetector()
        self._shutdown_request: _ShutdownRequest | None = None
        # The last known value. A standby is started only for pending work, and must stay even if the store cannot be
        # opened.
        self._pending = role == "background" or self._failover.standby.get_pid() is not None
        self._last_tick: int | None = None
        self._last_commit = 0.0
        self._last_check = self._last_socket_check = time.monotonic()
        # The number of the oldest active run at some past time, and that time.
        self._oldest_run: tuple[int | None, float] = (None, 0.0)

    @property
    def state(self) -> HostState:
        """The host's current state."""
        return self._failover.state

    @property
    def was_stopped(self) -> bool:
        """Whether a user or a signal stopped the scheduler."""
        return bool(self._failover.stopped_at)

    def request_shutdown(self, reason: str, stop: bool = False) -> None:
        """Request that the loop exit. Pending work passes to the standby; with `stop`, only the runs in progress do."""
        self._shutdown_request = _ShutdownRequest(reason, stop)
        self._listener.wake()

    def run(self) -> None:
        """Run the event loop, and release the lock when it exits."""
        with contextlib.closing(self._lock), log_to_home(self._home):
            try:
                if not self._failover.original_path:
                    record_identity(self._home)
                self._failover.begin()
                self._supervisor.disk_space.check_if_low()
                self._run_loop()
            except Exception:
                log.exception("The host failed.")
                raise
            finally:
                self._shut_down()

    def _run_loop(self) -> None:
        calls: list[tuple[Peer, Call]] = []
        while True:
            started_at = _get_idle_time()
            self._run_step(calls)
            if self._failover.state in TERMINAL_STATES:
                return
            timeout = self._compute_timeout()
            calls = self._listener.wait(timeout)
            if _get_idle_time() - started_at > timeout + _MAX_LOOP_DELAY_SECONDS:
                self._failover.hand_over("the hosting program blocked the scheduler thread")

    def _run_step(self, calls: list[tuple[Peer, Call]]) -> None:
        failover = self._failover
        shutdown = self._shutdown_request
        if failover.check_adoption():
            self._supervisor.close()
        if self._listener.new_handshakes:
            self._handle_new_clients()
        now = time.monotonic()
        received = [incoming for peer, call in calls if (incoming := self._decode_call(peer, call))]
        if received or shutdown:
            self._burst.record_calls(
                not shutdown and all(type(incoming.request) is Submit for incoming in received), now
            )
        if (
            received
            and self._burst.should_defer(now)
            and self._supervisor.scheduler
            and (replies := self._accept_submissions(received))
        ):
            self._send_replies(replies)
            return
        requests = self._deferred_calls + received
        if shutdown and shutdown.stop:
            if failover.state is HostState.DRAINING:  # After a second stop signal, exit without a successor.
                failover.on_drained()
            else:
                failover.stop(shutdown.reason)
                if not failover.keeps_standby:  # No other process would serve the runs in progress.
                    shutdown = self._shutdown_request = None
        replies = self._serve_calls(requests)
        now = time.monotonic()
        if requests:
            failover.record_activity(now)
        if now > self._last_check + _MAX_SLEEP_SECONDS:
            self._check_periodically(now)
        if self._supervisor.is_store_unusable and (requests or shutdown):
            failover.abandon_store()
        if shutdown:
            failover.shut_down(self._pending, shutdown.reason)
        # Before the replies, so that a program that is killed right after receiving one leaves a standby.
        failover.update_state(self._pending, now)
        if now > self._last_socket_check + _SOCKET_CHECK_SECONDS and failover.state not in TERMINAL_STATES:
            self._last_socket_check = now
            with contextlib.suppress(OSError):  # The next check tries again.
                self._listener.restore()
        self._send_replies(replies)

    def _accept_submissions(self, submissions: list[IncomingCall]) -> list[tuple[Peer, bytes]]:
        """Commit `submissions` without a full step, as during a burst, and return the replies.

        After a failure, return none, so that a full step follows.
        """
        scheduler = self._supervisor.open(self._listener)
        try:
            replies = [(incoming.peer, self._handle_call(scheduler, incoming) or b"") for incoming in submissions]
            scheduler.store.commit()
        except Exception as error:
            self._handle_failure(error, submissions)
            return []
        return replies

    def _send_replies(self, replies: list[tuple[Peer, bytes]]) -> None:
        for peer, reply in replies:
            self._listener.send(peer, reply)

    def _serve_calls(self, requests: list[IncomingCall]) -> list[tuple[Peer, bytes]]:
        supervisor = self._supervisor
        replies = []
        self._deferred_calls = []
        try:
            # These may remove the cause of a failure, so after one they are served at once, and without a tick.
            is_urgent = not supervisor.scheduler and any(
                isinstance(incoming.request, Cancel | DeleteJob) for incoming in requests
            )
            scheduler = supervisor.open(self._listener, bool(self._failover.original_path), is_urgent)
            if not is_urgent:
                scheduler.tick(
                    self._failover.state in SCHEDULING_STATES
                    and not (self._shutdown_request or supervisor.disk_space.disk_error)
                )
            for incoming in requests:
                if (reply := self._handle_call(scheduler, incoming)) is not None:
                    replies.append((incoming.peer, reply))
                elif not incoming.peer.closed:
                    self._deferred_calls.append(incoming)
            if not supervisor.disk_space.disk_error:
                self._commit(scheduler, immediately=bool(replies))
            elif any(isinstance(incoming.request, Command) for incoming in requests):
                scheduler.store.commit(use_reserve=True)
        except Exception as error:
            if self._handle_failure(error, requests):
                replies = self._serve_calls(requests)
                supervisor.disk_space.restore_reserve()
                return replies
            self._deferred_calls = []
            replies = []
            for incoming in requests:
                if incoming.should_await_recovery() and not supervisor.is_store_unusable:
                    self._deferred_calls.append(incoming)
                else:
                    replies.append((incoming.peer, self._reply_without_store(incoming)))
            return replies
        try:
            self._dispatch(scheduler)
        except Exception as error:
            supervisor.handle_failure(error)
        supervisor.on_step_done()
        return replies

    def _handle_failure(self, error: Exception, requests: list[IncomingCall]) -> bool:
        """Discard the scheduler after `error` in a step that served `requests`, and return whether to repeat it."""
        is_request_error = any(incoming.last_error is error for incoming in requests)
        is_rolled_back = is_request_error or isinstance(error, CommitError) or bool(get_record_failure(error))
        for incoming in requests:
            incoming.record_step_failure(may_be_committed=not is_rolled_back)
        return self._supervisor.handle_failure(error, is_request_error)

    def _handle_new_clients(self) -> None:
        """Wake the host for new persistent clients. One that was created before a stop does not undo it."""
        for hello in self._listener.new_handshakes:
            if hello.lasting and self._failover.is_after_stop(hello.since):
                self._failover.wake()
                if hello.pid != os.getpid():
                    self._failover.hand_over("another program joined")
        self._listener.new_handshakes.clear()

    def _decode_call(self, peer: Peer, call: Call) -> IncomingCall | None:
        try:
            request = _REQUEST_DECODER.decode(call.request)
        except (ValueError, RecursionError) as error:
            self._listener.send(peer, encode_error_reply(Error(f"The request is not valid: {error}")))
            return None
        if call.run_token and self._failover.stopped_at:
            self._failover.drain()
        elif isinstance(request, WakingCommand) and not getattr(request, "dry_run", False):
            self._failover.wake()
        if self._supervisor.disk_space.disk_error and isinstance(request, Command):
            self._supervisor.check_disk_space()
        return IncomingCall(
            peer, call, request, time.monotonic() + request.seconds if isinstance(request, Poll) else 0.0
        )

    def _handle_call(self, scheduler: Scheduler, incoming: IncomingCall) -> bytes | None:
        """Handle `incoming` and return its framed reply, or None if it is a long poll that is deferred."""
        call, request = incoming.call, incoming.request
        if incoming.error_message:
            return encode_error_reply(incoming.make_error(incoming.error_message))
        try:
            if isinstance(request, WakingCommand):
                self._reject_copy()
            if isinstance(request, Command):
                if self._supervisor.disk_space.disk_error and isinstance(request, WakingCommand) and not call.run_token:
                    raise Error(self._supervisor.error_message)
                encoded = scheduler.handle_command(call.client, call.sequence, request, call.user_token, call.run_token)
                incoming.response = encoded
                if isinstance(request, Stop):
                    self._stop(request)
                return encode_frame(Reply(msgspec.Raw(encoded)))
            response = scheduler.handle_request(request, call.user_token, call.run_token)
            if not response and time.monotonic() < incoming.deadline:
                if isinstance(request, AwaitRuns) and request.ids and self._failover.state not in SCHEDULING_STATES:
                    self._wake_for_waiter(scheduler, incoming, request.ids[0])
                return None
            return encode_frame(Reply(self._add_host_state(response) if isinstance(response, Status) else response))
        except Error as error:
            return encode_error_reply(incoming.make_error(str(error)) if incoming.uncertain_response else error)
        except Exception as error:
            if not is_system_error(error):
                incoming.record_handler_failure(error)
            raise

    def _reject_copy(self) -> None:
        if original_path := self._failover.original_path:
            raise Error(describe_copy(self._home, original_path))

    def _wake_for_waiter(self, scheduler: Scheduler, incoming: IncomingCall, run_id: str) -> None:
        """Wake the scheduler for a client that awaits the queued run `run_id`, unless it connected before a stop."""
        self._reject_copy()
        failover = self._failover
        run = scheduler.live.find_run(run_id)
        if not failover.stopped_at:
            failover.wake()
        elif run and run.state is State.QUEUED and not incoming.call.run_token:
            if incoming.peer.hello and failover.is_after_stop(incoming.peer.hello.since):
                failover.wake()
            elif failover.state is HostState.READING:
                raise Error(f"The scheduler was stopped, so {run_id} will not start. Start it with `jobdsl start`.")

    def _reply_without_store(self, incoming: IncomingCall) -> bytes:
        request = incoming.request
        if isinstance(request, GetStatus):
            return encode_frame(Reply(self._add_host_state(Status(os.getpid(), pending=self._pending))))
        if isinstance(request, Stop):
            # Permissions cannot be checked without the store, and a repair needs the lock.
            self._stop(request)
            if not request.make_way:
                self._failover.on_drained()
            return encode_frame(Reply(msgspec.Raw(msgspec.msgpack.encode(None))))
        return encode_error_reply(incoming.make_error(self._supervisor.error_message))

    def _stop(self, request: Stop) -> None:
        if request.make_way:
            self._failover.yield_lock()
        else:
            self._failover.stop("a stop was requested")

    def _add_host_state(self, status: Status) -> Any:
        failover = self._failover
        status.role = failover.role
        status.state = failover.state.value
        status.machine = socket.gethostname()
        status.scheduling = failover.state in SCHEDULING_STATES
        status.last_tick = self._last_tick
        status.standby = failover.standby.get_pid()
        status.fault = self._supervisor.error_message or status.fault or failover.standby.error_message
        status.problems = self._list_problems(status)
        return status

    def _list_problems(self, status: Status) -> list[str]:
        """Return every reason why due work is not being done, given `status`.

        This is the only definition of a healthy scheduler.
        """
        problems = [status.fault] if status.fault else []
        if original_path := self._failover.original_path:
            problems.append(describe_copy(self._home, original_path))
        elif status.is_stalled:
            problems.append("Work is pending and nothing will run it. Run `jobdsl start`, or `jobdsl serve`.")
        scheduler = self._supervisor.scheduler
        return problems + (list_problems(scheduler) if scheduler else [])

    def _is_healthy(self, scheduler: Scheduler) -> bool:
        return not self._add_host_state(get_status(scheduler, "", "")).problems

    def _commit(self, scheduler: Scheduler, immediately: bool) -> None:
        store = scheduler.store
        now = time.monotonic()
        idle_seconds = now - self._last_commit
        if store.is_dirty and (immediately or idle_seconds > _MAX_COMMIT_DELAY_SECONDS):
            scheduler.commit()
            self._last_commit = now
        elif (
            idle_seconds > _CHECKPOINT_IDLE_SECONDS
            and not immediately
            and store.needs_checkpoint
            and not scheduler.dispatcher.is_busy
        ):
            scheduler.checkpoint()

    def _dispatch(self, scheduler: Scheduler) -> None:
        self._pending = scheduler.has_pending_work
        state = self._failover.state
        polls = [
            incoming
            for incoming in self._deferred_calls
            if incoming.call.run_token and isinstance(incoming.request, AwaitRuns)
        ]
        waiting = {int(incoming.call.run_token.partition(":")[0]) for incoming in polls}
        if state is HostState.DRAINING:
            if self._supervisor.disk_space.disk_error:
                is_busy = any(run.state in (State.RUNNING, State.PAUSING) for run in scheduler.live.runs.values())
            else:
                awaited = {run_id for incoming in polls for run_id in getattr(incoming.request, "ids", ())}
                is_busy = scheduler.drain(waiting, awaited)
            if not is_busy:
                self._failover.on_drained()
        elif (
            state in SCHEDULING_STATES
            and not self._supervisor.disk_space.disk_error
            and not self._burst.should_defer(time.monotonic())
        ):
            if state is not HostState.OUTDATED or self._failover.standby.error_message:
                scheduler.dispatch(waiting)
            self._last_tick = self._clock()
            earliest = scheduler.schedule_queue.has_future_work and scheduler.schedule_queue.peek_earliest()
            if earliest and earliest[0] > self._last_tick:
                self._failover.hand_over("a slot is pending")

    def _check_periodically(self, now: float) -> None:
        """Check disk space and long runs at the time `now`, and send the heartbeat. Called about once a second."""
        self._last_check = now
        self._supervisor.check_disk_space()
        scheduler = self._supervisor.scheduler
        if scheduler is None or self._failover.state not in SCHEDULING_STATES:
            return
        oldest = next(iter(scheduler.live.runs), None)
        previous_oldest, since = self._oldest_run
        if oldest is None or previous_oldest is None or oldest > previous_oldest + _HIGH_TURNOVER_RUN_COUNT:
            self._oldest_run = oldest, now
        elif now > since + _LONG_RUN_SECONDS:
            self._failover.hand_over("runs are taking long")
        if self._heartbeat and self._failover.state is not HostState.OUTDATED:
            self._heartbeat.send_if_due(functools.partial(self._is_healthy, scheduler))

    def _compute_timeout(self) -> float:
        if self._burst.deferred_until:
            return max(0.0, self._burst.deferred_until - time.monotonic())
        scheduler = self._supervisor.scheduler
        state = self._failover.state
        timeout = (
            _HANDOVER_SLEEP_SECONDS if state in (HostState.HANDING_OVER, HostState.OUTDATED) else _MAX_SLEEP_SECONDS
        )
        if scheduler is None:
            return timeout
        for incoming in self._deferred_calls:
            timeout = min(timeout, incoming.deadline - time.monotonic())
        for pool in scheduler.dispatcher.pools.values():
            if (poll_timeout := pool.get_poll_timeout()) is not None:
                timeout = min(timeout, poll_timeout)
        if not self._supervisor.disk_space.disk_error:
            if scheduler.store.is_dirty or scheduler.dispatcher.has_events:
                timeout = min(timeout, _MAX_COMMIT_DELAY_SECONDS)
            if state in SCHEDULING_STATES and (event := scheduler.get_next_event_time()) is not None:
                timeout = min(timeout, (event - self._clock()) / SECOND)
        return max(0.0, timeout)

    def _shut_down(self) -> None:
        self._failover.shut_down(self._pending, "it failed")
        if self._supervisor.scheduler and not self._supervisor.disk_space.disk_error:
            try:
                self._supervisor.scheduler.checkpoint()
            except Exception:
                log.exception("The last checkpoint failed. The next host will recover from the write-ahead log.")
        self._supervisor.close()
        self._supervisor.disk_space.restore_reserve()
        self._listener.close()


def _get_idle_time() -> float:
    """Return a clock reading that advances only while this thread sleeps or waits for the GIL."""
    return time.monotonic() - time.thread_time()
