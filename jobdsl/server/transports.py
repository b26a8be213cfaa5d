"""The two transports of requests and responses, TCP and WebSocket. The first byte of a connection selects one."""

import io
import itertools
import socket
from typing import Any, Protocol

from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request as HandshakeRequest
from websockets.server import ServerProtocol
from websockets.sync.connection import Connection
from websockets.typing import Origin

from jobdsl.server.byte_reader import ByteReader, ProtocolError
from jobdsl.server.encoder import Chunk
from jobdsl.server.settings import ServerSettings

MAX_REQUEST_BYTES_BEFORE_LOGIN = 2**16
_BUFFER_BYTES = 2**16


class Transport(Protocol):
    """One client's connection. Its requests are limited to `MAX_REQUEST_BYTES_BEFORE_LOGIN` at first."""

    def receive(self) -> ByteReader | None:
        """Wait for the next request and return its reader, or None if the client has disconnected."""

    def send(self, chunks: list[Chunk]) -> None:
        """Send the concatenation of `chunks` as one message."""

    def set_request_limit(self, max_bytes: int) -> None:
        """Limit later requests to `max_bytes`."""


def open_transport(client_socket: socket.socket, settings: ServerSettings) -> Transport:
    """Complete the TLS and WebSocket handshakes that apply to `client_socket`, and return its transport."""
    if tls_context := settings.create_tls_context():
        client_socket = tls_context.wrap_socket(client_socket, server_side=True)
    stream = io.BufferedReader(client_socket.makefile("rb", buffering=0), _BUFFER_BYTES)
    if stream.peek().startswith(b"G"):  # An HTTP GET, whereas a request starts with "API".
        return _WebSocketTransport(client_socket, _accept_websocket(client_socket, stream, settings.origins))
    return _TcpTransport(client_socket, stream)


class _TcpTransport:
    def __init__(self, client_socket: socket.socket, stream: io.BufferedReader[Any]) -> None:
        self._socket = client_socket
        self._stream = stream
        self._max_bytes = MAX_REQUEST_BYTES_BEFORE_LOGIN

    def receive(self) -> ByteReader | None:
        return ByteReader(self._stream, self._max_bytes) if self._stream.peek() else None

    def send(self, chunks: list[Chunk]) -> None:
        # Small chunks share a system call, and large ones are sent without a copy.
        for is_large, group in itertools.groupby(chunks, lambda chunk: len(chunk) > _BUFFER_BYTES):
            for data in group if is_large else [b"".join(group)]:
                self._socket.sendall(data)

    def set_request_limit(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes


class _WebSocketTransport:
    def __init__(self, client_socket: socket.socket, protocol: ServerProtocol) -> None:
        # The connection's own thread responds to pings and to a close frame while a script runs.
        self._connection = Connection(client_socket, protocol, ping_interval=None, max_queue=1)

    def receive(self) -> ByteReader | None:
        try:
            message = self._connection.recv(decode=False)
        except ConnectionClosed:
            return None
        return ByteReader(io.BufferedReader(io.BytesIO(message), _BUFFER_BYTES), len(message))

    def send(self, chunks: list[Chunk]) -> None:
        try:
            self._connection.send(b"".join(chunks))
        except ConnectionClosed as error:
            raise BrokenPipeError(str(error)) from error

    def set_request_limit(self, max_bytes: int) -> None:
        self._connection.protocol.max_message_size = max_bytes
        # The parser has already fixed the limit of the next frame. The client's pong is that frame.
        self._connection.ping()


def _accept_websocket(
    client_socket: socket.socket, stream: io.BufferedReader[Any], origins: tuple[str, ...]
) -> ServerProtocol:
    """Respond to the HTTP request in `stream`. A browser always sends an Origin, which must be one of `origins`."""
    protocol = ServerProtocol(origins=[None, *map(Origin, origins)], max_size=MAX_REQUEST_BYTES_BEFORE_LOGIN)
    while not protocol.handshake_exc and (data := stream.read1()):
        protocol.receive_data(data)
        match protocol.events_received():
            case [HandshakeRequest() as request, *_]:
                protocol.send_response(protocol.accept(request))
                client_socket.sendall(b"".join(protocol.data_to_send()))
                if not protocol.handshake_exc:
                    return protocol
    raise ProtocolError(f"The WebSocket handshake failed: {protocol.handshake_exc or 'the request is truncated'}.")
