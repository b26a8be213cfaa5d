"""The host's non-blocking socket server: accepts clients, reads calls and writes replies."""

import contextlib
import os
import selectors
import socket
from dataclasses import dataclass, field

import msgspec

from jobdsl.home import Home
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import (
    MIN_CLIENT_PROTOCOL,
    PROTOCOL,
    Call,
    FrameReader,
    Hello,
    Welcome,
    encode_frame,
    resolve_socket_address,
)
from jobdsl.version import VERSION

_decode_call = msgspec.msgpack.Decoder(Call).decode


@dataclass(eq=False, slots=True)
class Peer:
    """One client's connection."""

    socket: socket.socket
    hello: Hello | None = None
    frames: FrameReader = field(default_factory=FrameReader)
    send_buffer: bytearray = field(default_factory=bytearray)
    closed: bool = False


class Listener:
    """The home's socket and its connections. The host reads and clears `new_handshakes`."""

    def __init__(self, home: Home) -> None:
        self._selector = selectors.DefaultSelector()
        self._peers: set[Peer] = set()
        self._home = home
        self._socket_path = home.runtime / "socket"
        self._socket, self._socket_stat = self._bind()
        self._wake_reader, self._wake_writer = map(close_in_child, socket.socketpair())
        for source in (self._socket, self._wake_reader):
            self._selector.register(source, selectors.EVENT_READ)
        self.new_handshakes: list[Hello] = []

    def restore(self) -> None:
        """Bind a new socket if the file of the current one was removed or replaced."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(self._socket_path.stat(), self._socket_stat):
                return
        old_socket = self._socket
        self._socket, self._socket_stat = self._bind()
        self._selector.unregister(old_socket)
        old_socket.close()
        self._selector.register(self._socket, selectors.EVENT_READ)

    def register(self, descriptor: int) -> None:
        """Make `wait` return when `descriptor` becomes readable."""
        self._selector.register(descriptor, selectors.EVENT_READ)

    def unregister(self, descriptor: int) -> None:
        """Stop watching `descriptor`."""
        self._selector.unregister(descriptor)

    def wake(self) -> None:
        """Interrupt `wait`. This is the only method that another thread or a signal handler may call."""
        with contextlib.suppress(OSError):
            self._wake_writer.send(b"!")

    def wait(self, seconds: float) -> list[tuple[Peer, Call]]:
        """Wait up to `seconds` for a call, a watched descriptor or `wake`, and return the calls received."""
        calls = []
        for key, events in self._selector.select(seconds):
            if key.fileobj is self._socket:
                self._accept()
            elif key.fileobj is self._wake_reader:
                self._wake_reader.recv(4096)
            elif key.data and events & selectors.EVENT_WRITE:
                self._flush(key.data)
            elif key.data:
                calls += [(key.data, call) for call in self._read_calls(key.data)]
        return calls

    def send(self, peer: Peer, data: bytes) -> None:
        """Send `data` to `peer`, buffering whatever its socket cannot accept yet."""
        sent_bytes = 0
        if not peer.send_buffer:
            try:  # noqa: SIM105  This runs for every reply.
                sent_bytes = peer.socket.send(data)
            except OSError:
                pass
        if sent_bytes < len(data):
            peer.send_buffer += memoryview(data)[sent_bytes:]
            self._flush(peer)

    def close(self) -> None:
        """Close all connections and the listening socket."""
        for peer in list(self._peers):
            self._disconnect(peer)
        for resource in (self._socket, self._wake_reader, self._wake_writer, self._selector):
            resource.close()

    def _bind(self) -> tuple[socket.socket, os.stat_result]:
        with contextlib.ExitStack() as on_error:
            server = on_error.enter_context(close_in_child(socket.socket(socket.AF_UNIX)))
            self._socket_path.unlink(missing_ok=True)
            with resolve_socket_address(self._home) as address:
                server.bind(address)
            server.listen(1024)
            server.setblocking(False)
            socket_stat = self._socket_path.stat()
            on_error.pop_all()
        return server, socket_stat

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            peer = Peer(close_in_child(self._socket.accept()[0]))
            peer.socket.setblocking(False)
            self._peers.add(peer)
            self._selector.register(peer.socket, selectors.EVENT_READ, peer)

    def _read_calls(self, peer: Peer) -> list[Call]:
        calls = []
        try:
            peer.frames.feed(peer.socket.recv(65_536))
            while (message := peer.frames.pop_message()) is not None:
                if peer.hello:
                    calls.append(_decode_call(message))
                else:
                    self._complete_handshake(peer, msgspec.msgpack.decode(message, type=Hello))
        except BlockingIOError:
            pass
        except OSError, ValueError, RecursionError:
            self._disconnect(peer)
        return calls

    def _complete_handshake(self, peer: Peer, hello: Hello) -> None:
        protocol = hello.protocol if MIN_CLIENT_PROTOCOL <= hello.protocol <= PROTOCOL else PROTOCOL
        self.send(peer, encode_frame(Welcome(protocol, VERSION, os.getpid())))
        if hello.protocol != protocol:
            raise ConnectionAbortedError
        peer.hello = hello
        self.new_handshakes.append(hello)

    def _flush(self, peer: Peer) -> None:
        if peer.closed:
            return
        try:
            with contextlib.suppress(BlockingIOError):
                del peer.send_buffer[: peer.socket.send(peer.send_buffer)]
            self._selector.modify(
                peer.socket, selectors.EVENT_WRITE if peer.send_buffer else selectors.EVENT_READ, peer
            )
        except OSError:
            self._disconnect(peer)

    def _disconnect(self, peer: Peer) -> None:
        if not peer.closed:
            peer.closed = True
            self._peers.remove(peer)
            self._selector.unregister(peer.socket)
            peer.socket.close()
