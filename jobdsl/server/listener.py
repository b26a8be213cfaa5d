"""The listening process: it accepts connections, starts a process for each, and enforces the limits."""

import contextlib
import ipaddress
import multiprocessing
import multiprocessing.forkserver
import select
import socket
import sys
import threading
import time
from multiprocessing.connection import Connection as Pipe
from multiprocessing.process import BaseProcess
from typing import Self

from jobdsl.api.session import create_pools
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.server.handler import serve_connection
from jobdsl.server.login import LoginThrottle, require_admin_password
from jobdsl.server.messages import format_error
from jobdsl.server.settings import ServerSettings
from jobdsl.workers.process_tree import kill_processes, list_processes, select_subtrees

_HOST_CHECK_INTERVAL_SECONDS = 1.0
# After a disconnect, the time that a process has to finish asynchronous requests and exit before it is killed.
_EXIT_TIMEOUT_SECONDS = 1.0


class Listener:
    """A server for `home`. The constructor raises `Error` unless `settings` and the home are safe to serve."""

    def __init__(self, home: Home, settings: ServerSettings) -> None:
        self._home = home
        self._settings = settings
        self._free_connections = threading.Semaphore(settings.max_connections)
        self._login_throttle = LoginThrottle()
        # This process has threads and may hold the store, so a fork server creates the connections' processes.
        self._process_context = multiprocessing.get_context("forkserver")
        self._process_context.set_forkserver_preload(["jobdsl.server.preload"])
        settings.create_tls_context()
        family, socket_address = _resolve_address(settings)
        with contextlib.ExitStack() as resources:
            self._host_client = resources.enter_context(contextlib.closing(Client(home, create_pools)))
            require_admin_password(self._host_client)
            self._socket = resources.enter_context(socket.create_server(socket_address, family=family))
            multiprocessing.forkserver.ensure_running()
            self._resources = resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in multiprocessing.active_children():
            _kill_process_tree(process)
        self._resources.close()

    @property
    def address(self) -> tuple[str, int]:
        """The IP address and port on which the server listens."""
        return self._socket.getsockname()[:2]

    def serve_forever(self) -> None:
        """Accept connections until an exception, such as KeyboardInterrupt."""
        self._socket.settimeout(_HOST_CHECK_INTERVAL_SECONDS)
        while True:
            # The request also makes this process the host if there is none, which the connections rely on.
            require_admin_password(self._host_client)
            with contextlib.suppress(TimeoutError, ConnectionError):
                client_socket, client_address = self._socket.accept()
                self._admit_connection(client_socket, client_address[:2])

    def _admit_connection(self, client_socket: socket.socket, client_address: tuple[str, int]) -> None:
        if self._free_connections.acquire(blocking=False):
            threading.Thread(target=self._run_connection, args=[client_socket, client_address], daemon=True).start()
            return
        message = f"The server is at its limit of {self._settings.max_connections} connections (--max-connections)."
        print(message, file=sys.stderr)
        with client_socket:
            client_socket.sendall(b"".join(format_error(0, message)))

    def _run_connection(self, client_socket: socket.socket, client_address: tuple[str, int]) -> None:
        with client_socket, contextlib.ExitStack() as resources:
            resources.callback(self._free_connections.release)
            client_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            client_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, True)
            connection_pipe, listener_pipe = map(resources.enter_context, self._process_context.Pipe())
            process = self._process_context.Process(
                target=serve_connection,
                args=[client_socket, client_address, listener_pipe, self._home.path, self._settings],
            )
            process.start()
            resources.callback(_kill_process_tree, process)
            listener_pipe.close()
            with contextlib.suppress(EOFError, ConnectionError):  # The pipe closes when the process exits.
                self._wait_for_disconnect(client_socket, connection_pipe)
            process.join(_EXIT_TIMEOUT_SECONDS)

    def _wait_for_disconnect(self, client_socket: socket.socket, connection_pipe: Pipe) -> None:
        """Serve the logins on `connection_pipe` until `client_socket` closes or the login timeout expires."""
        poller = select.poll()
        poller.register(client_socket, select.POLLRDHUP)
        poller.register(connection_pipe, select.POLLIN)
        login_deadline = time.monotonic() + self._settings.login_timeout_seconds
        has_logged_in = False
        while has_logged_in or time.monotonic() < login_deadline:
            timeout_milliseconds = None if has_logged_in else max(login_deadline - time.monotonic(), 0) * 1000
            events = dict(poller.poll(timeout_milliseconds))
            if connection_pipe.fileno() not in events:
                return
            has_logged_in |= self._login_throttle.grant_permit(connection_pipe)


def _resolve_address(settings: ServerSettings) -> tuple[socket.AddressFamily, tuple[str, int]]:
    """Return the family and socket address for `settings`. Raise `Error` if that would expose clear-text logins."""
    try:
        address = ipaddress.ip_address(settings.address)
    except ValueError:
        raise Error(f"--address must be an IP address, not '{settings.address}'.") from None
    if not address.is_loopback and settings.certificate is None:
        raise Error(f"--address {address} is not a loopback address, so it requires --certificate.")
    return socket.AF_INET6 if address.version == 6 else socket.AF_INET, (str(address), settings.port)


def _kill_process_tree(process: BaseProcess) -> None:
    """Kill `process`, its descendants, and the members of its session that a crash has orphaned."""

    def find_pids() -> list[int]:
        processes = list_processes()
        root_pids = {member.pid for member in processes if process.pid in (member.pid, member.session)}
        return [member.pid for member in select_subtrees(processes, root_pids)]

    kill_processes(find_pids)
    process.join()
