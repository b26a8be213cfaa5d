"""The socket of a proxy home. Runs connect to it as to their host, and it forwards their calls to the real host."""

import asyncio
import contextlib
import itertools
import os
import socket
from collections.abc import Callable

import msgspec

from jobdsl.home import Home
from jobdsl.ipc.protocol import PROTOCOL, Call, Welcome, encode_frame, resolve_socket_address
from jobdsl.version import VERSION
from jobdsl.workers.dask.streams import DISCONNECT_ERRORS, read_message

_decode_call = msgspec.msgpack.Decoder(Call).decode


class Relay:
    """Queues each call until the agent forwards it, and holds its connection open until the response arrives."""

    def __init__(self, home: Home, on_call: Callable[[Call], None]) -> None:
        """Listen on the socket of `home`. `on_call` may modify each call."""
        self._on_call = on_call
        self._connections: dict[int, asyncio.StreamWriter] = {}
        self._numbers = itertools.count()
        self._calls: dict[int, bytes] = {}
        listener = socket.socket(socket.AF_UNIX)
        with resolve_socket_address(home) as address:
            listener.bind(address)
        listener.listen()
        self._server_task = asyncio.create_task(self._serve(listener))

    def take_calls(self) -> dict[int, bytes]:
        """Remove and return the queued calls, by connection number."""
        calls, self._calls = self._calls, {}
        return calls

    def send_response(self, connection: int, reply: bytes) -> None:
        """Send the host's `reply` on `connection`, if that is still open."""
        if writer := self._connections.get(connection):
            writer.write(reply)

    def disconnect_all(self) -> None:
        """Close all connections. Each caller then resends its call, which the host applies only once."""
        self._calls = {}
        for writer in self._connections.values():
            writer.close()

    def close(self) -> None:
        """Close all connections, and stop listening."""
        self.disconnect_all()
        self._server_task.cancel()

    async def _serve(self, listener: socket.socket) -> None:
        server = await asyncio.start_unix_server(self._serve_connection, sock=listener)
        await server.serve_forever()

    async def _serve_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        number = next(self._numbers)
        self._connections[number] = writer
        with contextlib.closing(writer), contextlib.suppress(*DISCONNECT_ERRORS, ValueError):
            await read_message(reader)
            writer.write(encode_frame(Welcome(PROTOCOL, VERSION, os.getpid())))
            while True:
                call = _decode_call(await read_message(reader))
                self._on_call(call)
                self._calls[number] = msgspec.msgpack.encode(call)
        del self._connections[number]
        self._calls.pop(number, None)
