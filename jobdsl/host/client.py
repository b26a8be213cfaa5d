"""The client connection to a home's host. If there is no host, this process becomes it."""

import atexit
import contextlib
import functools
import os
import secrets
import socket
import struct
import threading
import time
import typing
from typing import TYPE_CHECKING, Any, Protocol

import msgspec

from jobdsl import errors
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.health_check import HealthCheck
from jobdsl.host.lock import open_host_lock
from jobdsl.host.upgrades import replace_older_host
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import PROTOCOL, Call, FrameReader, Hello, Reply, Welcome, encode_frame, resolve_socket_address
from jobdsl.scheduling.clock import Clock, wall_clock
from jobdsl.scheduling.requests import Poll, Request
from jobdsl.version import VERSION

if TYPE_CHECKING:
    from jobdsl.host.server import Host
    from jobdsl.host.supervisor import PoolFactory

_SUCCESSOR_TIMEOUT_SECONDS = 1.0
_SOCKET_TIMEVAL = struct.pack("ll", 0, 750_000)
_decode_reply = msgspec.msgpack.Decoder(Reply).decode


class Transport(Protocol):
    """A transport for requests to the host."""

    def send[Response](self, request: Request[Response], user_token: str = "") -> Response:
        """Return the response to `request`, or raise the host's error."""

    def close(self) -> None:
        """Close the connection."""


class _Channel:
    """A sequence of calls over any number of connections. The host detects a resend by `name` and `sequence`."""

    def __init__(self) -> None:
        self.name = secrets.token_hex(8)
        self.sequence = 0
        self.socket: socket.socket | None = None
        self.frames = FrameReader()

    def disconnect(self) -> None:
        """Close the socket. The next call reconnects."""
        if self.socket:
            self.socket.close()
        self.socket = None
        self.frames = FrameReader()


class Client:
    """Sends requests to a home's host. It is thread-safe.

    Without `make_pools` it never becomes the host; it then waits for one to appear, unless `awaits_host` is false.
    `is_persistent` marks a notebook or program, which starts the scheduler by connecting. `timeout_seconds` limits each
    call.
    """

    def __init__(
        self,
        home: Home,
        make_pools: PoolFactory | None = None,
        *,
        is_persistent: bool = False,
        run_token: str = "",
        clock: Clock = wall_clock,
        timeout_seconds: float = 120.0,
        awaits_host: bool = True,
    ) -> None:
        self.run_token = run_token
        self._home = home
        self._make_pools = make_pools
        self._is_persistent = is_persistent
        self._clock = clock
        self._timeout_seconds = timeout_seconds
        self._awaits_host = awaits_host
        self._created_at = time.time_ns()
        self._pid = os.getpid()
        self._close_count = 0
        self._idle_channels: list[_Channel] = []
        self._host: tuple[Host, threading.Thread] | None = None

    def send[Response](self, request: Request[Response], user_token: str = "") -> Response:
        """Return the response to `request`, or raise the host's error. A failover is transparent to the caller."""
        if self._pid != os.getpid():  # A forked child shares neither the connections nor the host.
            self._pid = os.getpid()
            self._idle_channels = []
            self._host = None
            self._is_persistent = False
        try:
            channel = self._idle_channels.pop()
        except IndexError:
            channel = _Channel()
        channel.sequence += 1
        try:
            message = encode_frame(
                Call(channel.name, channel.sequence, user_token, self.run_token, typing.cast(Any, request))
            )
            reply = self._send_with_retry(channel, message, request.seconds if isinstance(request, Poll) else 0.0)
        except BaseException as error:
            channel.disconnect()
            if isinstance(error, UnicodeError | OverflowError | TypeError):
                raise Error(f"The request cannot be sent: {error}") from error
            if isinstance(error, OSError) and not isinstance(error, Error) and error.errno:
                raise Error(f"Cannot reach the scheduler of {self._home.path}: {error}") from error
            raise
        finally:
            self._idle_channels.append(channel)
        return typing.cast(Response, decode_response(reply, type(request)))

    def close(self) -> None:
        """Disconnect and stop hosting. Pending work passes to the standby."""
        if self._pid != os.getpid():
            return
        self._close_count += 1
        for channel in self._idle_channels:
            channel.disconnect()
        if self._host:
            host, thread = self._host
            self._host = None
            host.request_shutdown("its session closed")
            thread.join()
            atexit.unregister(self.close)

    def _send_with_retry(self, channel: _Channel, message: bytes, poll_seconds: float) -> Reply:
        deadline = time.monotonic() + poll_seconds + self._timeout_seconds
        backoff_seconds = 0.002
        close_count = self._close_count
        health_check = HealthCheck(self._home)
        while True:
            try:
                if channel.socket is None:
                    self._connect(channel, deadline, health_check)
                return _decode_reply(self._send_and_receive(channel, message, deadline, health_check))
            except ConnectionError, FileNotFoundError, BlockingIOError:
                had_host = channel.socket is not None
                channel.disconnect()
            if close_count != self._close_count:
                raise Error("The session was closed.")
            if had_host or not self._take_over():
                if self._make_pools is None and self._awaits_host and not self._home.path.is_dir():
                    raise Error(f"The home {self._home.path} was deleted or moved.")
                is_hosted = had_host or health_check.on_connection_refused()
                if time.monotonic() > deadline or not (is_hosted or self._awaits_host):
                    raise health_check.make_timeout_error(self._timeout_seconds)
                time.sleep(backoff_seconds)
                backoff_seconds = min(2 * backoff_seconds, 0.1)

    def _send_and_receive(self, channel: _Channel, message: bytes, deadline: float, health_check: HealthCheck) -> bytes:
        """Send `message` and return the reply. After each socket timeout, check `deadline` and the host's health."""
        assert channel.socket
        unsent = memoryview(message)
        while True:
            try:
                while unsent:
                    unsent = unsent[channel.socket.send(unsent) :]
                return channel.frames.receive(channel.socket)
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise health_check.make_timeout_error(self._timeout_seconds) from None
            if not self.run_token:  # A run has no user to report to, so it keeps waiting.
                health_check.on_no_response()

    def _connect(self, channel: _Channel, deadline: float, health_check: HealthCheck) -> None:
        connection = close_in_child(socket.socket(socket.AF_UNIX))
        try:
            # Kernel-level timeouts, because Python's cost an extra system call for each send and receive.
            connection.setblocking(True)
            for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
                connection.setsockopt(socket.SOL_SOCKET, option, _SOCKET_TIMEVAL)
            with resolve_socket_address(self._home) as address:
                connection.connect(address)
        except BaseException as error:
            connection.close()
            if isinstance(error, PermissionError | NotADirectoryError):
                raise Error(f"Cannot use {self._home.path} as a home: {error.strerror}.") from error
            raise
        channel.socket = connection
        hello = encode_frame(Hello(PROTOCOL, self._is_persistent, self._pid, self._created_at))
        welcome = msgspec.msgpack.decode(self._send_and_receive(channel, hello, deadline, health_check), type=Welcome)
        if welcome.protocol != PROTOCOL:
            self._replace_host(welcome)
            raise ConnectionAbortedError

    def _replace_host(self, welcome: Welcome) -> None:
        if welcome.protocol > PROTOCOL or self.run_token or not self._home.settings.background:
            raise Error(
                f"Process {welcome.pid} hosts this home with jobdsl {welcome.version}, which is incompatible with this "
                f"one, {VERSION}. End that process, or use the same version in both."
            )
        from jobdsl.host.standby import Standby  # It loads psutil.

        if replace_older_host(self._home, welcome):
            Standby(self._home).ensure()

    def _take_over(self) -> bool:
        """Return whether this process became the host, or has just yielded the lock to another."""
        if self._make_pools is None:
            return False
        # These import DuckDB. Do so before taking the lock, so that the socket is bound right after it.
        from jobdsl.host.failover import HostState
        from jobdsl.host.server import Host

        if (local_host := self._host) and local_host[0].state is HostState.YIELDING:
            local_host[1].join()
            self._host = None
            self._await_successor()
            return True
        self._home.create()
        lock = open_host_lock(self._home)
        try:
            if not lock.acquire():
                lock.close()
                return False
            host = Host(self._home, lock, "in-process", self._make_pools, self._clock)
        except BaseException:
            lock.close()
            raise
        thread = threading.Thread(target=host.run, name="jobdsl scheduler", daemon=True)
        # The debuggers of VS Code, JupyterLab and PyCharm then keep this thread running at a breakpoint.
        vars(thread).update(pydev_do_not_trace=True, is_pydev_daemon_thread=True)
        thread.start()
        self._host = host, thread
        atexit.unregister(self.close)
        atexit.register(self.close)
        return True

    def _await_successor(self) -> None:
        """Wait briefly for the process to which this one yielded to acquire the lock."""
        deadline = time.monotonic() + _SUCCESSOR_TIMEOUT_SECONDS
        with contextlib.closing(open_host_lock(self._home)) as lock:
            while (holder := lock.read_holder()) and holder.pid == self._pid and time.monotonic() < deadline:
                time.sleep(0.005)


def decode_response(reply: Reply, request_type: type) -> Any:
    """Return the response in `reply` to a request of `request_type`, or raise the error that it carries."""
    if reply.error:
        error_class = getattr(errors, reply.error_type, Error)
        raise error_class(reply.error)
    return _get_response_decoder(request_type).decode(reply.response)


@functools.cache
def _get_response_decoder(request_type: type) -> msgspec.msgpack.Decoder[Any]:
    (base,) = request_type.__orig_bases__  # type: ignore[attr-defined]
    return msgspec.msgpack.Decoder(*typing.get_args(base))
