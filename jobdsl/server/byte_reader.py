"""Reads the bytes of one request from a stream, up to a size limit."""

import io
import struct
from typing import Any

import numpy as np

from jobdsl.errors import Error

_MAX_LINE_BYTES = 1024


class ProtocolError(Error):
    """A request is malformed or exceeds a limit. The start of the next one is unknown, so the connection must close."""


class ByteReader:
    """Reads at most `max_bytes` from `stream`. Each size is checked against that limit before memory is allocated."""

    def __init__(self, stream: io.BufferedReader[Any], max_bytes: int) -> None:
        self._stream = stream
        self._max_bytes = max_bytes
        self._position = 0

    def read_bytes(self, byte_count: int) -> bytes:
        """Return the next `byte_count` bytes."""
        self._advance(byte_count)
        data = self._stream.read(byte_count)
        if len(data) < byte_count:
            raise self._make_truncation_error()
        return data

    def read_fields(self, layout: struct.Struct) -> tuple[Any, ...]:
        """Return the fields of the next record, which has the format `layout`."""
        return layout.unpack(self.read_bytes(layout.size))

    def read_buffer(self, byte_count: int) -> np.ndarray:
        """Return the next `byte_count` bytes as a writable array."""
        self._advance(byte_count)
        buffer = np.empty(byte_count, np.uint8)
        if self._stream.readinto(buffer.data) < byte_count:
            raise self._make_truncation_error()
        return buffer

    def read_line(self) -> bytes:
        """Return the next line, with its line feed unless it is truncated."""
        line = self._stream.readline(_MAX_LINE_BYTES)
        self._advance(len(line))
        return line

    def read_strings(self, string_count: int) -> bytes:
        """Return the next `string_count` zero-terminated strings, with their terminators."""
        chunks = []
        while string_count:
            buffered = self._stream.peek()
            if not buffered:
                raise self._make_truncation_error()
            if string_count == 1:
                byte_count = buffered.find(0) + 1 or len(buffered)
            else:
                ends = np.flatnonzero(np.frombuffer(buffered, np.uint8) == 0)
                byte_count = int(ends[string_count - 1]) + 1 if len(ends) >= string_count else len(buffered)
            chunks.append(self.read_bytes(byte_count))
            string_count -= chunks[-1].count(0)
        return b"".join(chunks)

    def _advance(self, byte_count: int) -> None:
        if byte_count < 0:
            raise ProtocolError(f"The request has the negative size {byte_count} before byte {self._position}.")
        self._position += byte_count
        if self._position > self._max_bytes:
            raise ProtocolError(f"The request exceeds the size limit of {self._max_bytes:,} bytes.")

    def _make_truncation_error(self) -> ProtocolError:
        return ProtocolError(f"The request is truncated near byte {self._position}.")
