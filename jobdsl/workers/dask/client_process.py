"""The host's side of its Dask client, a separate process so that neither Dask nor the network can block the host."""

import contextlib
import os
import selectors
import socket
import time

import msgspec

from jobdsl.home import Home
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import FrameReader, encode_frame
from jobdsl.workers import processes
from jobdsl.workers.dask.messages import ToClient, ToPool, Unreachable

_RESTART_DELAY_SECONDS = 1.0
_READ_BYTES = 2**18
_decode = msgspec.msgpack.Decoder(ToPool).decode


class ClientProcess:
    """Starts the Dask client, and restarts it if it dies. No method blocks."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._log_path = home.runtime / "cluster.log"
        self._selector = selectors.DefaultSelector()
        self._restart_at: float | None = None
        self._start()

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when `receive` has work."""
        return self._selector.fileno()

    def send(self, message: ToClient) -> None:
        """Queue `message`, or drop it if no client is running."""
        if self._restart_at is None:
            self._send_buffer += encode_frame(message)
            self._flush()

    def receive(self) -> list[ToPool]:
        """Return the messages that have arrived."""
        if self._restart_at is not None:
            if time.monotonic() > self._restart_at:
                self._start()
            return []
        if self._send_buffer:
            self._flush()
        try:
            self._frames.feed(self._socket.recv(_READ_BYTES))
        except BlockingIOError:
            return []
        except ConnectionError:
            self._disconnect(kill=True)
            self._restart_at = time.monotonic() + _RESTART_DELAY_SECONDS
            return [Unreachable(f"the Dask client process has exited (see {self._log_path})")]
        return [_decode(message) for message in iter(self._frames.pop_message, None)]

    def close(self, kill: bool) -> None:
        """Disconnect the Dask client. Unless `kill` is set, it finishes its tasks and then exits."""
        if self._restart_at is None:
            self._disconnect(kill)
        self._selector.close()

    def _start(self) -> None:
        self._socket, client_socket = socket.socketpair()
        close_in_child(self._socket).setblocking(False)
        with client_socket, self._log_path.open("wb") as log:
            arguments = self._home.path, self._home.settings.dask, client_socket.fileno()
            environment = processes.get_process_environment(os.environ)
            self._process = processes.spawn(environment, "jobdsl.workers.dask.client", arguments, arguments[2:], log)
        self._selector.register(self._socket, selectors.EVENT_READ)
        self._frames = FrameReader()
        self._send_buffer = bytearray()
        self._restart_at = None

    def _flush(self) -> None:
        # If the client has died, its socket becomes readable next.
        with contextlib.suppress(OSError):
            del self._send_buffer[: self._socket.send(self._send_buffer)]
        self._selector.modify(self._socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if self._send_buffer else 0))

    def _disconnect(self, kill: bool) -> None:
        self._selector.unregister(self._socket)
        self._socket.close()
        if kill:
            self._process.kill()
            self._process.wait()
