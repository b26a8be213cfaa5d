"""A home's agent inside a Dask worker. Everything but `reserve` runs on the worker's event loop."""

import asyncio
import queue
import secrets
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home, Settings
from jobdsl.ipc.protocol import Call
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import RerunStale
from jobdsl.scheduling.pool import Ended, Event, Returned, Started
from jobdsl.workers.dask import messages as m
from jobdsl.workers.dask import watchdog
from jobdsl.workers.dask.relay import Relay
from jobdsl.workers.dask.remote_run import CHUNK_BYTES, RemoteRun
from jobdsl.workers.dask.workspace import Workspaces
from jobdsl.workers.local import LocalPool
from jobdsl.workers.worker_proxy import make_start_failure

_HEARTBEAT_SECONDS = 5.0
_GRANT_TIMEOUT_SECONDS = 10.0
# The longest time that a stream of short runs can hold a thread while other Dask tasks wait.
_MAX_REUSE_SECONDS = 1.0
# An agent with no host and no retained runs closes after this long, to free the memory of its warm processes.
_IDLE_TIMEOUT_SECONDS = 20.0
_JOB_CREATING_REQUESTS = {kind.__name__: kind for kind in (requests.Submit, requests.Define)}
_BLOCKING_REQUESTS = {
    *_JOB_CREATING_REQUESTS,
    *(
        request_type.__name__
        for request_type in (requests.Trigger, requests.StartBackfill, RerunStale, requests.AwaitRuns)
    ),
}
_decode_commands = msgspec.msgpack.Decoder(list[m.ToAgent]).decode


class _RequestHeader(msgspec.Struct):
    type: str


@dataclass
class _Reservation:
    """The state of a Dask task. `signals` tells it to release its thread (True) or to end (False)."""

    signals: queue.SimpleQueue[bool] = field(default_factory=queue.SimpleQueue)
    created_at: float = field(default_factory=time.monotonic)
    expires_at: float = field(default_factory=lambda: time.monotonic() + _GRANT_TIMEOUT_SECONDS)
    is_reported: bool = False
    is_idle: bool = False
    has_thread: bool = True
    active_runs: set[int] = field(default_factory=set)

    def get_poll_interval(self, now: float) -> float:
        """Return the polling interval at `now`, which grows with age: new runs log promptly, and old ones cheaply."""
        return min(max(0.1, (now - self.created_at) / 10), 1.0)


def reserve(name: str, ticket: str) -> None:
    """Hold a Dask thread and the job's resources until the runs of `ticket` end. This is the Dask task."""
    from distributed import get_worker, secede

    worker: Any = get_worker()
    reservation = _Reservation()

    async def register_reservation() -> None:
        _get_agent(worker, name).add_reservation(ticket, reservation)

    asyncio.run_coroutine_threadsafe(register_reservation(), worker.loop.asyncio_loop).result()
    if reservation.signals.get():
        secede()
        while reservation.signals.get():
            pass


def install(name: str, dask_worker: Any) -> str:
    """Create the agent for the home `name` on `dask_worker`. Return why that failed, or an empty string."""
    try:
        _get_agent(dask_worker, name)
    except (Error, OSError) as error:
        return f"cannot create a directory or a process for its runs: {error}"
    return ""


def open_conversation(name: str, dask_worker: Any) -> tuple[str, str]:
    """Begin a conversation with the agent for the home `name`, and return the agent's ID and the conversation's."""
    agent = _get_agent(dask_worker, name)
    return agent.identity, agent.begin_conversation()


def _get_agent(worker: Any, name: str) -> Agent:
    # Dask closes a worker's extensions with it.
    if name not in worker.extensions or worker.extensions[name].is_closed:
        agent = worker.extensions[name] = Agent(name, worker.state.nthreads)
        worker.handlers.update({f"{name}-apply": agent.apply, f"{name}-listen": agent.listen})
    return worker.extensions[name]


class Agent:
    """Runs the tasks that one home grants to this Dask worker, and reports their events."""

    def __init__(self, name: str, threads: int) -> None:
        self.identity = secrets.token_hex(8)
        self.is_closed = False
        self._home = Home(Path(tempfile.mkdtemp(prefix="jobdsl-")).resolve())
        self._home.settings = Settings(workers=threads)
        self._home.create()
        self._watchdog = watchdog.start(self._home)
        self._pool = LocalPool(self._home)
        self._workspaces = Workspaces(self._home, name)
        self._relay = Relay(self._home, self._on_call)
        self._reservations: dict[str, _Reservation] = {}
        self._runs: dict[tuple[str, int], RemoteRun] = {}
        self._active_runs: dict[int, RemoteRun] = {}
        self._returned: list[m.FromAgent] = []
        self._conversation = ""
        self._is_reconciled = False
        self._last_contact_at = time.monotonic()
        self._has_updates = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._pool.fileno(), self._poll)
        self._timer = self._loop.call_later(_HEARTBEAT_SECONDS, self._poll)

    def add_reservation(self, ticket: str, reservation: _Reservation) -> None:
        """Register `reservation`, and notify the host that Dask has scheduled `ticket` on this worker."""
        if self._reservations.setdefault(ticket, reservation) is not reservation:
            reservation.signals.put(False)
        self._has_updates.set()

    def begin_conversation(self) -> str:
        """End any earlier conversation, and return the ID of a new one, in which all state is reported again."""
        self._conversation = secrets.token_hex(8)
        self._is_reconciled = False
        self._returned = []
        self._relay.disconnect_all()
        for reservation in self._reservations.values():
            reservation.is_reported = bool(reservation.active_runs)
        for remote_run in self._runs.values():
            remote_run.reset_sent_state()
        self._has_updates.set()
        return self._conversation

    def apply(self, conversation: str, commands: bytes) -> bytes | None:
        """Apply the encoded `commands`.

        Return None if `conversation` has ended, in which case only a `Drop` applies.
        """
        is_current = bool(conversation) and conversation == self._conversation
        if not self.is_closed:
            for command in _decode_commands(commands):
                if is_current or isinstance(command, m.Drop):
                    self._apply_command(command)
            self._poll()
        return b"" if is_current or not conversation else None

    async def listen(self, conversation: str) -> bytes | None:
        """Wait for updates and return them encoded, or return None when `conversation` ends."""
        self._last_contact_at = time.monotonic()
        while conversation == self._conversation:
            self._has_updates.clear()
            updates, calls = (self._take_updates(), self._relay.take_calls()) if self._is_reconciled else ([], {})
            if updates or calls or time.monotonic() > self._last_contact_at + _HEARTBEAT_SECONDS:
                return msgspec.msgpack.encode(m.Updates(msgspec.Raw(msgspec.msgpack.encode(updates)), calls))
            await self._has_updates.wait()
        return None

    def close(self) -> None:
        """Release every reservation. The watchdog then kills the runs."""
        if self.is_closed:
            return
        self.is_closed = True
        self._conversation = ""
        self._timer.cancel()
        self._loop.remove_reader(self._pool.fileno())
        for resource in (self._pool, self._relay, self._watchdog):
            resource.close()
        for ticket in list(self._reservations):
            self._release_reservation(ticket)
        self._has_updates.set()

    def _apply_command(self, command: m.ToAgent) -> None:
        match command:
            case m.Grant():
                self._start_grant(command)
            case m.Drop():
                for number in command.numbers:
                    self._drop_run(command.ticket, number)
            case m.Answer():
                self._relay.send_response(command.connection, command.reply)
            case m.SetPaused():
                self._set_paused(command.ticket, command.number, command.paused)
            case m.Refuse() if (
                command.reservation in self._reservations and not self._reservations[command.reservation].active_runs
            ):
                self._release_reservation(command.reservation)
            case m.SetHomeFiles():
                self._workspaces.set_home_files(command.files)
            case m.Reconcile():
                self._reconcile(command.awaited)

    def _reconcile(self, awaited: dict[str, dict[int, bool]]) -> None:
        for ticket, number in [key for key in self._runs if key[1] not in awaited.get(key[0], ())]:
            self._drop_run(ticket, number)
        for ticket, runs in awaited.items():
            for number, paused in runs.items():
                if (ticket, number) in self._runs:
                    self._set_paused(ticket, number, paused)
                else:
                    self._return_run(ticket, number)
        self._is_reconciled = True

    def _start_grant(self, grant: m.Grant) -> None:
        if (reservation := self._reservations.get(grant.reservation)) is None or reservation.active_runs:
            for task in grant.tasks:
                self._return_run(grant.ticket, task.number)
            return
        reservation.is_reported = True
        reservation.active_runs = {task.number for task in grant.tasks}
        workspace = None
        error_message = grant.problem
        try:
            in_use = {remote_run.workspace.mirror for remote_run in self._active_runs.values() if remote_run.workspace}
            workspace = None if error_message else self._workspaces.prepare(grant, in_use)
        except OSError as error:
            error_message = f"The job's files cannot be written on the Dask worker: {error}"
        for task in grant.tasks:
            remote_run = RemoteRun(self._home, grant.ticket, grant.reservation, task, workspace)
            self._runs[grant.ticket, task.number] = self._active_runs[task.number] = remote_run
        if workspace:
            try:
                self._pool.start(workspace.program, grant.tasks)
            except OSError as error:
                error_message = f"The Dask worker cannot start a process for the run: {error}"
        if error_message:
            for task in grant.tasks:
                self._handle_event(make_start_failure(task, error_message))

    def _return_run(self, ticket: str, number: int) -> None:
        """Report run `number` as not started. The attempt is 0, since the host knows which one it granted."""
        self._returned.append(m.RunEvent(ticket, Returned(number, 0)))

    def _set_paused(self, ticket: str, number: int, paused: bool) -> None:
        remote_run = self._runs.get((ticket, number))
        if remote_run and not remote_run.outcome and remote_run.should_pause != paused:
            remote_run.should_pause = paused
            (self._pool.pause if paused else self._pool.resume)(number)
            self._release_thread(remote_run)

    def _drop_run(self, ticket: str, number: int) -> None:
        remote_run = self._runs.get((ticket, number))
        if remote_run and not remote_run.outcome:
            self._pool.revoke(number)
            self._pool.abort(number, "The host has ended the run.")
            self._process_pool_events()
        if remote_run := self._runs.pop((ticket, number), None):
            remote_run.remove_files()

    def _on_call(self, call: Call) -> None:
        request_type = msgspec.msgpack.decode(call.request, type=_RequestHeader).type
        remote_run = next((run for run in self._active_runs.values() if run.task.token == call.run_token), None)
        if remote_run and request_type in _BLOCKING_REQUESTS:
            self._release_thread(remote_run)
        if remote_run and remote_run.workspace and request_type in _JOB_CREATING_REQUESTS:
            request: Any = msgspec.msgpack.decode(call.request, type=_JOB_CREATING_REQUESTS[request_type])
            request.program = request.program and remote_run.workspace.restore_author_paths(request.program)
            call.request = msgspec.Raw(msgspec.msgpack.encode(request))
        self._poll()

    def _release_thread(self, remote_run: RemoteRun) -> None:
        """Release the Dask thread of `remote_run`, which pauses or waits, since the host will start another run."""
        if reservation := self._reservations.get(remote_run.reservation):
            reservation.has_thread = False
            reservation.signals.put(True)

    def _poll(self) -> None:
        if self.is_closed:
            return
        now = time.monotonic()
        try:
            self._process_pool_events()
        except OSError:
            self.close()  # The host counts the runs as lost, and gets a new agent.
            raise
        for ticket, reservation in list(self._reservations.items()):
            if not reservation.active_runs and now > reservation.expires_at:
                self._release_reservation(ticket)
        if not (self._runs or self._reservations) and now > self._last_contact_at + _IDLE_TIMEOUT_SECONDS:
            self.close()
            return
        timeouts = [
            _HEARTBEAT_SECONDS,
            self._pool.get_poll_timeout(),
            *(reservation.get_poll_interval(now) for reservation in self._reservations.values()),
        ]
        self._timer.cancel()
        self._timer = self._loop.call_later(min(timeout for timeout in timeouts if timeout is not None), self._poll)
        self._has_updates.set()

    def _process_pool_events(self) -> None:
        for event in self._pool.poll():
            self._handle_event(event)
        self._pool.acknowledge()

    def _handle_event(self, event: Event) -> None:
        remote_run = self._active_runs[event.number]
        if isinstance(event, Returned):
            del self._runs[remote_run.ticket, event.number]
            self._return_run(remote_run.ticket, event.number)
        else:
            remote_run.record_event(event)
        if isinstance(event, Started) and remote_run.should_pause:
            self._pool.pause(event.number)
        elif isinstance(event, Returned | Ended):
            del self._active_runs[event.number]
            self._remove_from_reservation(remote_run)

    def _remove_from_reservation(self, remote_run: RemoteRun) -> None:
        reservation = self._reservations[remote_run.reservation]
        now = time.monotonic()
        reservation.active_runs.discard(remote_run.task.number)
        if reservation.active_runs:
            return
        if (
            reservation.has_thread
            and not remote_run.task.options.resources
            and now < reservation.created_at + _MAX_REUSE_SECONDS
        ):
            reservation.is_idle = True
            reservation.is_reported = False
            reservation.expires_at = now + _MAX_REUSE_SECONDS
        else:
            self._release_reservation(remote_run.reservation)

    def _release_reservation(self, ticket: str) -> None:
        self._reservations.pop(ticket).signals.put(False)

    def _take_updates(self) -> list[m.FromAgent]:
        updates = []
        remaining_bytes = CHUNK_BYTES
        for item in self._iter_updates():
            updates.append(item)
            remaining_bytes -= len(item.data) if isinstance(item, m.Chunk) else 0
            if remaining_bytes <= 0:
                break
        return updates

    def _iter_updates(self) -> Iterator[m.FromAgent]:
        while self._returned:
            yield self._returned.pop()
        for remote_run in self._runs.values():
            yield from remote_run.iter_updates()
        for ticket, reservation in self._reservations.items():
            if not reservation.is_reported:
                reservation.is_reported = True
                yield m.Reserved(ticket, reservation.is_idle)
