"""The framing of requests and responses.

A request is a header line, a text command whose length the header gives, and the objects that the command counts. A
response is a header line, a line with OK or an error, and at most one object. Printed text precedes the response.
"""

import enum
import re
from dataclasses import dataclass

from jobdsl.server.byte_reader import ByteReader, ProtocolError
from jobdsl.server.decoder import Builder, Decoder, FunctionResolver
from jobdsl.server.encoder import Chunk
from jobdsl.values import Value

# The options are the flags, cancellability, priority, parallelism, root job and fetch size, and then any others.
_HEADER = re.compile(
    rb"(?P<version>API2?) \S+ (?P<length>\d{1,10})"
    rb"(?: / (?P<flags>\d{1,10})(?:(?:_[^_\s]*){4}_(?P<fetch_size>\d{1,10}))?.*)?\n"
)
_NAME_AND_COUNT = re.compile(rb"(?P<name>.*)\n(?P<count>\d{1,9})\n(?P<is_little_endian>[01])\n?", re.DOTALL)


class RequestFlag(enum.IntFlag):
    """The flags that affect a request. Those for pickle, Arrow and compression are preferences, and are ignored."""

    ASYNCHRONOUS = 4
    CLEAR_VARIABLES = 16
    PYTHON_PARSER = 2048
    KDB_PARSER = 4096


@dataclass(frozen=True)
class Request:
    """One request. `text` is the login of "connect", the source of "script", or the names of the other commands."""

    command: str
    text: bytes
    argument_builders: list[Builder[Value]]
    flags: RequestFlag
    fetch_size: int
    accepts_output: bool

    @property
    def expects_response(self) -> bool:
        """Whether the client waits for a response."""
        return self.command == "connect" or RequestFlag.ASYNCHRONOUS not in self.flags


def read_request(reader: ByteReader, resolve_function: FunctionResolver) -> Request:
    """Read one whole request from `reader`, as `Decoder` does with `resolve_function`.

    Raise `ProtocolError` if it is malformed.
    """
    header = _HEADER.fullmatch(reader.read_line())
    if not header:
        raise ProtocolError("The request does not start with an API header line.")
    command, _, text = reader.read_bytes(int(header["length"])).partition(b"\n")
    argument_builders = []
    if command in (b"function", b"variable"):
        fields = _NAME_AND_COUNT.fullmatch(text)
        if not fields or fields["is_little_endian"] != b"1":
            raise ProtocolError(f"The {command.decode()} command must end with an object count and the byte order 1.")
        text = fields["name"]
        decoder = Decoder(reader, resolve_function)
        argument_builders = [decoder.read_object() for _ in range(int(fields["count"]))]
    elif command not in (b"connect", b"script"):
        raise ProtocolError(f"The command must be connect, script, function or variable, not {command[:20]!r}.")
    return Request(
        command.decode(),
        text,
        argument_builders,
        RequestFlag(int(header["flags"] or 0) & sum(RequestFlag)),
        int(header["fetch_size"] or 0),
        accepts_output=header["version"] == b"API2",
    )


def format_result(session_id: int, encoded_value: list[Chunk]) -> list[Chunk]:
    """Return the response of `session_id` with `encoded_value`, which is empty if there is no result."""
    return [b"%d %d 1\nOK\n" % (session_id, bool(encoded_value)), *encoded_value]


def format_error(session_id: int, message: str) -> list[Chunk]:
    """Return the response of `session_id` with the error `message`, joined into one line without its carets."""
    lines = [line.strip() for line in message.splitlines() if line.strip(" ^")]
    text = " | ".join(lines)
    if text == "OK":  # That line would report success.
        text = repr(text)
    return [b"%d 0 1\n%s\n" % (session_id, _escape_text(text))]


def format_output(text: str) -> list[Chunk]:
    """Return the message that prints `text` in the client."""
    return [b"MSG\n%s\0" % _escape_text(text)]


def _escape_text(text: str) -> bytes:
    return text.replace("\0", "\\0").encode(errors="backslashreplace")
