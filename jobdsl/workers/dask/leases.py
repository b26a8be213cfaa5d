"""The host's durable record of the runs that it has granted to Dask workers, from which the next host recovers."""

import contextlib
import os
from collections.abc import Iterable

import msgspec

from jobdsl.home import Home, write_durably

_COMPACTION_THRESHOLD_BYTES = 2**20


class GrantedRun(msgspec.Struct, array_like=True, gc=False):
    """One granted attempt. `log_start` is the offset of its first line in the run's log."""

    attempt: int
    id: str
    log_start: int
    paused: bool = False


class GrantRecord(msgspec.Struct, gc=False):
    """The runs of one ticket, by number, whose outcomes are not yet committed."""

    ticket: str
    address: str
    agent: str
    at: int
    runs: dict[int, GrantedRun]


class GrantLog:
    """A file of JSON lines, in which the last line for a ticket wins."""

    def __init__(self, home: Home) -> None:
        self._path = home.runtime / "cluster.claims"
        self._size = self._compacted_size = 0
        self.by_ticket: dict[str, GrantRecord] = {}
        with contextlib.suppress(FileNotFoundError):
            for line in self._path.read_bytes().splitlines():
                # A crash can truncate only a line that nothing has acted on.
                with contextlib.suppress(ValueError):
                    self._update_index(msgspec.json.decode(line, type=GrantRecord))

    def save(self, grants: Iterable[GrantRecord], sync: bool) -> None:
        """Record the current state of `grants`. With `sync`, it survives a power failure."""
        lines = b""
        for grant in grants:
            self._update_index(grant)
            lines += _encode_line(grant)
        if not self._size or self._size > 2 * self._compacted_size + _COMPACTION_THRESHOLD_BYTES:
            self._compact()
        elif lines:
            with self._path.open("ab") as file:
                self._size += file.write(lines)
                if sync:
                    file.flush()
                    os.fsync(file.fileno())

    def _update_index(self, grant: GrantRecord) -> None:
        self.by_ticket[grant.ticket] = grant
        if not grant.runs:
            del self.by_ticket[grant.ticket]

    def _compact(self) -> None:
        lines = b"\n" + b"".join(map(_encode_line, self.by_ticket.values()))
        write_durably(self._path, lines)
        self._size = self._compacted_size = len(lines)


def _encode_line(grant: GrantRecord) -> bytes:
    return msgspec.json.encode(grant) + b"\n"
