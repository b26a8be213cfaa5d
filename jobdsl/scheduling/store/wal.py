"""The write-ahead log, which holds commits until DuckDB has them: one line each, a checksum and JSON.

A synced line costs a tenth of a commit in DuckDB. The file is preallocated with zeros, and always ends in them.
Overwriting zeros syncs faster than appending and needs no free space, and a file that lacks them has been truncated.
"""

import itertools
import os
import zlib
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.home import is_open_file, sync_data, write_durably

_GROWTH_BYTES = 2**18
# The file grows while this much is left, so that on a full disk there is still space to cancel and to stop.
_RESERVE_BYTES = 2**16
_CHECKSUM_BYTES = 9


class UnusableStore(Error):
    """The store is damaged or from a newer release. It has not been modified."""


class LostCommits(UnusableStore):
    """The write-ahead log is missing commits that were written to it."""

    REMEDY = "Restore the home from a backup, or accept the loss with `jobdsl repair`."

    def __init__(self, path: Path, problem: str) -> None:
        super().__init__(
            f"The write-ahead log {path} {problem}, so the newest jobs and outcomes may be lost. Nothing was changed. "
            + self.REMEDY
        )


class CommitError(OSError):
    """A commit failed, and none of it is in the write-ahead log."""


def get_wal_path(store_path: Path) -> Path:
    """Return the write-ahead log's path for `store_path`. The suffix is from format 1; `.wal` is DuckDB's own."""
    return Path(f"{store_path}.intake")


class WriteAheadLog:
    """An open log. `recovered` has the commits that it held, and `size` is the number of bytes in use."""

    size: int
    _allocated: int

    def __init__(self, path: Path) -> None:
        self._path = path
        lines, problem = _read_lines(path)
        if problem:
            raise LostCommits(path, problem)
        self.recovered = [line[_CHECKSUM_BYTES:-1] for line in lines]
        self._open(sum(map(len, lines)))
        # Erase a torn write. That commit was never acknowledged.
        if torn_bytes := len(os.pread(self._file.fileno(), self._allocated, self.size).rstrip(b"\0")):
            self._write(bytes(torn_bytes), self.size)

    def append(self, commit: bytes, use_reserve: bool = False) -> None:
        """Append `commit` and sync it to disk. With `use_reserve`, the file grows only if it must.

        Raise `CommitError` if it fails. After any other exception, the next host may or may not recover `commit`.
        """
        line = _encode_line(commit)
        end = self.size + len(line)
        if end + (0 if use_reserve else _RESERVE_BYTES) >= self._allocated:
            # Grow first, so that a full disk rejects the commit before any of it is written.
            try:
                self._write(bytes(end + _GROWTH_BYTES - self._allocated), self._allocated)
            except OSError as error:
                raise CommitError(*error.args) from error
            self._allocated = end + _GROWTH_BYTES
        try:
            self._write(line, self.size)
        except OSError as error:
            # After a failed sync the line is still in the page cache, from which it would be recovered.
            self._write(bytes(len(line)), self.size)
            raise CommitError(*error.args) from error
        self.size = end

    def check_still_linked(self) -> None:
        """Raise `Error` if the home was deleted or replaced, since its paths may now belong to another store."""
        if not is_open_file(self._path, self._file.fileno()):
            raise Error(f"{self._path} was deleted or replaced while it was in use.")

    def clear(self) -> None:
        """Discard all commits, now that DuckDB has them."""
        rewrite_log(self._path, [])
        self._file.close()
        self._open(0)

    def close(self) -> None:
        self._file.close()

    def _open(self, size: int) -> None:
        self._file = self._path.open("r+b", buffering=0)
        self.size = size
        self._allocated = os.fstat(self._file.fileno()).st_size

    def _write(self, data: bytes, offset: int) -> None:
        written = 0
        while written < len(data):  # After a short write, the next one raises the cause.
            written += os.pwrite(self._file.fileno(), data[written:], offset + written)
        sync_data(self._file.fileno())


def pad_log(path: Path) -> None:
    """Create the log at `path` for a new store, or add the trailing zeros to a log of format 1."""
    write_durably(path, (path.read_bytes() if path.exists() else b"") + bytes(_GROWTH_BYTES))


def rewrite_log(path: Path, commits: list[bytes]) -> None:
    """Replace the log at `path` atomically with one that holds `commits`."""
    write_durably(path, b"".join(map(_encode_line, commits)) + bytes(_GROWTH_BYTES))


def read_intact_commits(path: Path) -> list[bytes]:
    """Return the commits in the log at `path` that precede any damage."""
    return [line[_CHECKSUM_BYTES:-1] for line in _read_lines(path)[0]]


def _read_lines(path: Path) -> tuple[list[bytes], str]:
    """Return the leading intact lines of the log at `path`, and a description of any damage."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return [], "is missing"
    lines = data.rstrip(b"\0").splitlines(keepends=True)
    intact = list(itertools.takewhile(_is_intact, lines))
    rest = lines[len(intact) :]
    if not data.endswith(b"\0"):
        return intact, "has been truncated"
    # A torn write is the last line, and some of the zeros under it remain.
    is_torn = len(rest) == 1 and (b"\0" in rest[0] or not rest[0].endswith(b"\n"))
    return intact, "is damaged" if rest and not is_torn else ""


def _encode_line(commit: bytes) -> bytes:
    return b"%08x %b\n" % (zlib.crc32(commit), commit)


def _is_intact(line: bytes) -> bool:
    return line == _encode_line(line[_CHECKSUM_BYTES:-1])
