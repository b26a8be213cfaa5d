"""A text file as UTF-8 bytes that can be read from any offset."""

import codecs
import lzma
import re
import tempfile
from pathlib import Path

import pyarrow as pa

from jobdsl.errors import Error
from jobdsl.storage.files.compression import CODECS, get_codec, open_stream

MAX_LINE_BYTES = 2_000_000
_READ_BYTES = 2**20
_OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"PK\x03\x04": "a workbook or a ZIP archive, not a text file. Save the sheet as CSV, or unpack the archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook, not a text file. Save the sheet as CSV",
    b"PAR1\x15": "a Parquet file, not a text file. Load it with parquet::loadParquet",
    (b"<?xml", b"<html", b"<HTML", b"<!DOCTYP", b"<!doctyp"): "a web page or an XML workbook. Save its table as CSV",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): 'not UTF-8 text. Pass encoding="utf-16"',
    (b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18", b"BZh91AY"): (
        f"compressed. Decompress it, or end its name with the matching suffix: {', '.join(CODECS)}"
    ),
    (b"7z\xbc\xaf", b"Rar!\x1a"): "a compressed archive, not a text file. Unpack it",
}
_LINE_END = re.compile(rb"\r\n?|\n")


class TextSource:
    """The text between the offsets `start` and `stop`. The file stays open, so replacing it has no effect."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path = path
        self._file = _open_decoded_copy(path, encoding) if encoding or get_codec(path) else pa.OSFile(str(path))
        self.stop: int = self._file.size()
        head = self.read(0, 8)
        for signature, description in _OTHER_FORMATS.items():
            if head.startswith(signature):
                raise Error(f"{path} is {description}.")
        if b"\0" in head[:4]:
            raise Error(
                f'{path} starts with NUL bytes. Pass its encoding, such as encoding="utf-16-le" or "utf-16-be".'
            )
        self.start = len(head) - len(head.removeprefix(codecs.BOM_UTF8))

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes between the offsets `start` and `stop`."""
        return self._file.read_at(max(min(stop, self.stop) - start, 0), min(start, self.stop))

    def read_lines(self, start: int, size: int) -> bytes:
        """Return about `size` bytes of complete lines from `start`. Raise `Error` if they are not UTF-8."""
        data = self.read(start, self.find_next_line(start + size))
        try:
            if not data.isascii():
                data.decode()
        except UnicodeDecodeError as error:
            raise Error(
                f"{self.format_location(start + error.start)}: not UTF-8 text. "
                'Pass the file\'s encoding, such as encoding="cp1252" or encoding="gbk".'
            ) from None
        return data

    def find_next_line(self, offset: int) -> int:
        """Return the start of the line after `offset`. Raise `Error` if the line exceeds `MAX_LINE_BYTES`."""
        for size in (2**10, MAX_LINE_BYTES):
            data = self.read(offset, offset + size + 1)
            if (match := _LINE_END.search(data)) and match.start() < size:
                return offset + match.end()
            if offset + size >= self.stop:
                return self.stop
        raise Error(f"{self.format_location(offset)}: longer than {MAX_LINE_BYTES:,} characters.")

    def skip_lines(self, count: int) -> None:
        """Exclude the first `count` lines."""
        while count and self.start < self.stop:
            self.start = self.find_next_line(self.start)
            count -= 1

    def skip_last_lines(self, count: int) -> None:
        """Exclude the last `count` lines, not counting trailing empty lines."""
        size = 2**12
        while count:
            start = max(self.start, self.stop - size)
            lines = self.read(start, self.stop).rstrip().splitlines(keepends=True)
            if len(lines) > count or start == self.start:
                self.stop = start + sum(map(len, lines[:-count]))
                return
            size *= 4

    def format_location(self, offset: int) -> str:
        """Return the file's path and the line number of `offset`, for an error message."""
        line = 1
        for start in range(0, offset, _READ_BYTES):
            data = self.read(start, min(start + _READ_BYTES, offset))
            is_crlf_split = data.endswith(b"\r") and self.read(start + len(data), start + len(data) + 1) == b"\n"
            line += data.count(b"\n") + data.count(b"\r") - data.count(b"\r\n") - is_crlf_split
        return f"{self.path}, line {line}"


def _open_decoded_copy(path: Path, encoding: str | None) -> pa.NativeFile:
    """Open a decompressed copy of `path`, converted from `encoding` to UTF-8. Closing the copy deletes it."""
    with open_stream(path, "rb") as stream, tempfile.NamedTemporaryFile(prefix="jobdsl-") as copy:
        chunks = iter(lambda: stream.read(_READ_BYTES), b"")
        line_number = 1
        try:
            "".encode(encoding or "utf-8")  # rejects a codec that is not a text encoding, such as hex
            for chunk in map(str.encode, codecs.iterdecode(chunks, encoding)) if encoding else chunks:
                copy.write(chunk)
                line_number += chunk.count(b"\n")
        except (lzma.LZMAError, EOFError) as error:
            raise Error(f"Cannot decompress {path}: {error}.") from None
        except LookupError:
            raise Error(f"There is no encoding '{encoding}'. Examples: cp1252, gbk, shift_jis, utf-16.") from None
        except UnicodeError as error:
            line_number += getattr(error, "object", b"").count(b"\n", 0, getattr(error, "start", 0))
            raise Error(f"{path}, line {line_number}: not {encoding} text. Pass the file's actual encoding.") from None
        copy.flush()
        return pa.OSFile(copy.name)
