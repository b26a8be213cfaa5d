"""The template's side of a child process: starts it, sends it tasks, and copies its output to the log."""

import contextlib
import os
import resource
import select
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable
from typing import NamedTuple, NoReturn, Self

import msgspec

from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import FrameReader, encode_frame
from jobdsl.redaction import Secrets
from jobdsl.scheduling.run_files import write_all
from jobdsl.workers import processes
from jobdsl.workers.descriptors import GuardedDescriptor
from jobdsl.workers.log import Log
from jobdsl.workers.messages import Assignment, Completion, FromChild, PauseChanged, Setup
from jobdsl.workers.runner import Runner

_READ_BYTES = 2**16
# The capacity of the largest pipe. It bounds a drain, so that an orphan of a run cannot keep the template reading.
_MAX_PIPE_BYTES = 2**20
_POLL_TIMEOUT_MILLISECONDS = 250
_EXIT_TIMEOUT_SECONDS = 1.0
_decode = msgspec.msgpack.Decoder(FromChild).decode
# The PIDs of released processes that have not been reaped.
_released_pids: set[int] = set()
_active_children: dict[int, Child] = {}
_open_descriptors: set[int] = set()


class _Descriptors(NamedTuple):
    """Both ends of a child's socket and output pipe, as raw descriptors, which a forked child closes cheaply."""

    socket: int
    output: int
    child_socket: int
    child_output: int

    @classmethod
    def open(cls) -> Self:
        template_socket, child_socket = socket.socketpair()
        read_end, write_end = os.pipe()
        _open_descriptors.update(opened := cls(template_socket.detach(), read_end, child_socket.detach(), write_end))
        return opened


def start_children(count: int, runner: Runner, home_path: str, lock: int) -> list[Child]:
    """Fork `count` children, or spawn one where forking is unsafe.

    Each child inherits the ledger's `lock`, which tells a host that the run's PID has not been reused. After a fork the
    template copies every page that it writes, so it does nothing else between the forks.
    """
    if not processes.can_fork():
        return [Child(_spawn_child(home_path, ends := _Descriptors.open(), lock), ends)]
    all_ends = [_Descriptors.open() for _ in range(count)]
    pids = []
    for ends in all_ends:
        pids.append(os.fork() or _serve_in_child(runner, ends, lock))
    return list(map(Child, pids, all_ends, strict=False))


class Child:
    """A preforked process that waits for assignments."""

    def __init__(self, pid: int, ends: _Descriptors) -> None:
        self.pid = pid
        # The last setup that was sent to the child.
        self.setup: Setup | None = None
        self.status: int | None = None
        self.rusage: resource.struct_rusage | None = None
        # The CPU time of the runs that it has reported.
        self.cpu_seconds = 0.0
        # The template's secrets, and those that the child's runs have put in environment variables.
        self.secrets: Secrets = ()
        # Whether its last run finished and printed nothing.
        self.is_quiet = False
        self._is_ready = False
        self._frames = FrameReader()
        self._socket, self._output = ends.socket, ends.output
        _active_children[pid] = self
        _close_descriptor(ends.child_socket)
        _close_descriptor(ends.child_output)
        os.set_blocking(self._output, False)
        self._poller = select.poll()
        self._poller.register(self._output, select.POLLIN)
        self._poller.register(self._socket, select.POLLIN)

    def is_usable(self) -> bool:
        """Wait until the child is ready for an assignment. Return False if it has died or been stopped."""
        while self.status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG | os.WUNTRACED)
            if pid:
                if os.WIFSTOPPED(status):
                    os.kill(pid, signal.SIGKILL)
                else:
                    self.status = os.waitstatus_to_exitcode(status)
                return False
            if self._is_ready:
                return True
            if is_readable(self._socket, _POLL_TIMEOUT_MILLISECONDS):
                self._is_ready = self._receive() and self._frames.pop_message() is not None
        return False

    def warm_up(self, setup: Setup | None = None) -> None:
        """Tell the idle child to prepare for the scripts of `setup`, or without one, for any single run."""
        self.setup = setup
        self.send(Assignment(None, setup, is_shared=True, has_next=False))

    def send(self, assignment: Assignment) -> None:
        """Send `assignment`. If the child has died, the next wait detects that."""
        with contextlib.suppress(ConnectionError):
            write_all(self._socket, encode_frame(assignment))

    def await_output(self, milliseconds: int) -> None:
        """Wait up to `milliseconds` until the child prints, reports or dies, without reading anything."""
        self._poller.poll(milliseconds)

    def await_report(
        self, log: Log, on_pause: Callable[[bool], None], supervise: Callable[[], float]
    ) -> Completion | None:
        """Copy the child's output to `log` until the run ends. Return its report, or None if it sent none.

        `supervise` is called before each wait, and returns the maximum seconds until its next call.
        """
        report = None
        timeout_ms = _POLL_TIMEOUT_MILLISECONDS
        is_disconnected = False
        while True:
            # Poll once more after the process has exited, to read what it sent last.
            has_ended = self.status is not None
            ready = self._poller.poll(0 if has_ended else min(timeout_ms, 1000 * supervise()))
            for descriptor, _ in ready:
                if descriptor != self._socket:
                    self._copy_output(log)
                elif not self._receive():
                    self._poller.unregister(descriptor)
                    timeout_ms = 0
                    is_disconnected = True
            while (encoded := self._frames.pop_message()) is not None:
                if isinstance(message := _decode(encoded), PauseChanged):
                    self.drain(log)
                    on_pause(message.is_paused)
                elif isinstance(message, Completion):
                    report = message
            if has_ended or (report and not report.shuts_down):
                break
            if not ready or is_disconnected:
                reap_processes()
                timeout_ms = min(2 * timeout_ms + 1, _POLL_TIMEOUT_MILLISECONDS)
        self.drain(log)
        log.finish_line()
        self.secrets = log.secrets
        return report

    def drain(self, log: Log) -> None:
        """Copy the child's pending output to `log`."""
        byte_count = 0
        while byte_count <= _MAX_PIPE_BYTES and (count := self._copy_output(log)):
            byte_count += count

    def release(self) -> None:
        """Close the socket, so that an idle child exits normally. Later output goes to a reader that discards it."""
        _active_children.pop(self.pid, None)
        _close_descriptor(self._socket)
        if self.status is None:
            _released_pids.add(self.pid)
        if self._output >= 0 and self.setup:
            actions = [(os.POSIX_SPAWN_DUP2, self._output, 0)]
            null_actions = [(os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)]
            os.set_blocking(self._output, True)
            with contextlib.suppress(OSError):
                _released_pids.add(
                    os.posix_spawn("/bin/cat", ["cat"], {}, file_actions=actions + null_actions, setpgroup=0)
                )
        _close_descriptor(self._output)

    def _receive(self) -> bool:
        try:
            self._frames.feed(os.read(self._socket, _READ_BYTES))
        except ConnectionError:
            return False
        return True

    def _copy_output(self, log: Log) -> int:
        if self._output < 0:
            return 0
        try:
            output = os.read(self._output, _READ_BYTES)
        except BlockingIOError:
            return 0
        if output:
            log.write_output(output)
        else:
            self._poller.unregister(self._output)
            _close_descriptor(self._output)
            self._output = -1
        return len(output)


def is_readable(descriptor: int, timeout_ms: int) -> bool:
    """Return whether `descriptor` is readable within `timeout_ms`. Unlike `select`, this accepts any descriptor."""
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout_ms))


def reap_released_children() -> bool:
    """Reap the released processes that have exited, and return whether any is still running."""
    if _released_pids:
        reap_processes()
    return bool(_released_pids)


def reap_processes() -> None:
    """Reap every child that has exited, including the orphans that this process has adopted."""
    with contextlib.suppress(ChildProcessError):
        while (wait_result := os.wait4(-1, os.WNOHANG))[0]:
            pid, status, rusage = wait_result
            _released_pids.discard(pid)
            if child := _active_children.get(pid):
                child.status = os.waitstatus_to_exitcode(status)
                child.rusage = rusage


def list_worker_pids() -> set[int]:
    """Return the PIDs of the processes that the template itself has started."""
    return _released_pids | _active_children.keys()


def release_all_children() -> None:
    """Release and reap all children before the template exits. A container may have no other reaper."""
    for child in list(_active_children.values()):
        child.release()
    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
    while reap_released_children() and time.monotonic() < deadline:
        time.sleep(0.005)


def _close_descriptor(descriptor: int) -> None:
    if descriptor in _open_descriptors:
        _open_descriptors.remove(descriptor)
        os.close(descriptor)


def _serve_in_child(runner: Runner, ends: _Descriptors, lock: int) -> NoReturn:
    """Serve assignments with `runner` in a forked child, which must never return to the template's code."""
    for descriptor in _open_descriptors:
        if descriptor != ends.child_socket and descriptor != ends.child_output:
            os.close(descriptor)
    _guarded_lock = close_in_child(GuardedDescriptor(lock))
    try:
        runner.serve(ends.child_socket, ends.child_output)
    except Exception:
        try:
            traceback.print_exc()
        finally:  # stderr is a pipe that the template may have closed.
            os._exit(1)


def _spawn_child(home_path: str, ends: _Descriptors, lock: int) -> int:
    descriptors = ends.child_socket, ends.child_output, lock
    command = processes.build_python_command(sys.executable, Runner.__module__, [home_path, *descriptors], sys.path)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, True)
    try:
        return os.posix_spawn(command[0], command, os.environ)
    finally:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
