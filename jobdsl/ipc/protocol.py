"""The wire format of the host's socket: length-prefixed MessagePack messages."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home

# Increment on any change to the messages or the workers' ledger. `Hello` and `Welcome` only gain optional fields.
PROTOCOL = 3
# The oldest client protocol that a host accepts, so that active runs and open notebooks survive an upgrade.
MIN_CLIENT_PROTOCOL = 2
MAX_MESSAGE_BYTES = 512 * 2**20
HEADER_BYTES = 4
_MAX_SOCKET_PATH_BYTES = 100
_encode = msgspec.msgpack.Encoder().encode


class Hello(msgspec.Struct):
    """A client's first message."""

    protocol: int
    # True for a notebook or program, False for a command that is about to exit.
    lasting: bool = False
    pid: int = 0
    # When the client was created, in nanoseconds since the epoch.
    since: int = 0


class Welcome(msgspec.Struct):
    """The response to a `Hello`. The host then closes the connection unless both have the same `protocol`."""

    protocol: int
    version: str
    pid: int


class Call(msgspec.Struct, array_like=True, gc=False):
    """A request envelope. The host detects a retransmission by `client` and `sequence`."""

    client: str
    sequence: int
    user_token: str
    run_token: str
    request: msgspec.Raw


class Reply(msgspec.Struct, array_like=True, gc=False):
    """A response envelope: the encoded response, or an error message and the name of its class."""

    response: msgspec.Raw
    error: str = ""
    error_type: str = ""


def encode_frame(message: object) -> bytes:
    """Return `message` encoded and prefixed with its length. Raise `Error` if it exceeds `MAX_MESSAGE_BYTES`."""
    encoded = _encode(message)
    if len(encoded) > MAX_MESSAGE_BYTES:
        raise Error(
            f"The request takes {len(encoded) // 2**20} MB, over the limit of {MAX_MESSAGE_BYTES // 2**20} MB. "
            "Let the job load large data from a file or a stored table."
        )
    return len(encoded).to_bytes(HEADER_BYTES) + encoded


def encode_error_reply(error: Error) -> bytes:
    """Return the framed reply that makes a client raise `error`."""
    return encode_frame(Reply(msgspec.Raw(_encode(None)), str(error), type(error).__name__))


class FrameReader:
    """Splits a byte stream into length-prefixed messages."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        """Buffer `data`, the result of `recv`. Raise `ConnectionResetError` if it is empty."""
        if not data:
            raise ConnectionResetError("the peer closed the connection")
        self._buffer += data

    def pop_message(self) -> bytes | None:
        """Remove and return the next complete message, or return None if there is none yet."""
        if len(self._buffer) < HEADER_BYTES:
            return None
        end = HEADER_BYTES + int.from_bytes(self._buffer[:HEADER_BYTES])
        if end > HEADER_BYTES + MAX_MESSAGE_BYTES:
            raise ConnectionResetError(f"a message of {end - HEADER_BYTES} bytes exceeds {MAX_MESSAGE_BYTES}")
        if len(self._buffer) < end:
            return None
        message = bytes(memoryview(self._buffer)[HEADER_BYTES:end])
        del self._buffer[:end]
        return message

    def receive(self, source: socket.socket) -> bytes:
        """Read from `source` until a complete message has arrived, and return it."""
        while (message := self.pop_message()) is None:
            self.feed(source.recv(65_536))
        return message


@contextlib.contextmanager
def resolve_socket_address(home: Home) -> Iterator[str]:
    """Yield an address for the socket of `home` that fits the system's length limit, using a symlink if needed."""
    path = home.runtime / "socket"
    if len(bytes(path)) <= _MAX_SOCKET_PATH_BYTES:
        yield str(path)
        return
    # Templates import this module, and tempfile brings `random`, whose hook slows every fork.
    import tempfile

    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        (link := Path(directory, "home")).symlink_to(home.runtime)
        yield str(link / path.name)
