"""A worker's ledger: a file of JSON lines in which it claims each task and records each outcome.

The worker locks the file for its lifetime, and both it and the host only append. A claim states the offset at which the
worker expects to write it, and is valid only at that offset. So by appending anything, a host invalidates all remaining
claims of the batch, and then reads the complete list of tasks that have started. That is how tasks are revoked from a
busy worker, and how a new host learns what the old host's workers did. The first outcome of a task wins, which resolves
a race between a cancel and a finish.

Only a batch's first claim is synced, and it lists the other tasks. A power failure may lose their claims, so after one
they count as started.
"""

import errno
import fcntl
import functools
import os
import sys
from pathlib import Path

import msgspec

from jobdsl.home import sync_data
from jobdsl.scheduling.pool import Ended, Event, Halted, Returned, Started, Task
from jobdsl.scheduling.programs import Program

# The status bytes that a worker sends to its host.
DONE = b"."  # The batch has ended.
CHANGED = b"!"  # The ledger has a new entry.
DECLINED = b"-"  # The batch needs another worker.
SYSTEM_ERROR = b"#"  # The worker cannot write to the disk or start a process.
FENCE = b"\n"


class Batch(msgspec.Struct):
    """The tasks that a host sends to a worker. `offset` is the ledger's size at that time."""

    program: Program
    tasks: list[Task]
    offset: int


class Claim(Started):
    """A worker's claim of a task. `pid` leads the run's process group. `steady` is a time on the monotonic clock."""

    offset: int
    pid: int
    token: str
    steady: float
    timeout: float | None = None
    # On the first claim of a batch: the number and attempt of each other task, and the machine's boot ID.
    followers: tuple[tuple[int, int], ...] = ()
    boot: str = ""
    # The PID namespace, or 0 if unknown. Containers that share a host name and a home may not share PIDs.
    namespace: int = 0
    # The template's PID, and the time on the process clock. A process that started later has reused its PID.
    template: int = 0
    process_clock: float = 0.0
    # The CPU time that a shared child has used for earlier runs.
    previous_cpu_seconds: float = 0.0


class PausedAt(Halted, tag="Rested"):
    """The run has paused. This tag and the next are those of format 1."""

    steady: float


class ResumedAt(Event, tag="Woke"):
    """The run has resumed after a pause."""

    steady: float


Entry = Claim | PausedAt | ResumedAt | Returned | Ended
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Entry).decode


class Ledger:
    """An open ledger, with this process's read offset."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._read_offset = 0

    @classmethod
    def open(cls, path: str | Path, create: bool = True) -> Ledger:
        """Open `path` for reading and appending."""
        flags = os.O_RDWR | os.O_APPEND | (os.O_CREAT if create else 0)
        return cls(os.open(path, flags, 0o600))

    @property
    def size(self) -> int:
        """The offset of the next entry."""
        return os.fstat(self.descriptor).st_size

    def append(self, entry: Entry) -> int:
        """Append `entry`, and return the number of bytes written."""
        line = _encode_line(entry)
        if (length := self._write(line)) < len(line):
            length += os.write(self.descriptor, FENCE)
        return length

    def append_fence(self) -> None:
        """Invalidate all remaining claims of the worker's batch."""
        os.write(self.descriptor, FENCE)

    def claim(self, claim: Claim) -> int:
        """Append `claim`, and return the number of bytes written, or 0 if a fence has invalidated it."""
        length = self._write(line := _encode_line(claim))
        try:
            if os.pread(self.descriptor, length, claim.offset) != line[:length]:
                return 0
            if claim.boot:
                sync_data(self.descriptor)
        except OSError:
            self.append(Returned(claim.number, claim.attempt))
            raise
        return length

    def read(self) -> list[Entry]:
        """Return the entries since the last read, without invalid claims."""
        data = os.pread(self.descriptor, self.size - self._read_offset, self._read_offset)
        entries = []
        for line in data.split(b"\n")[:-1]:
            offset = self._read_offset - 1
            self._read_offset += len(line) + 1
            try:
                entry = _decode(line) if line else None
            except ValueError:
                continue
            if entry and (not isinstance(entry, Claim) or entry.offset == offset):
                entries.append(entry)
        return entries

    def read_from(self, offset: int) -> list[Entry]:
        """Return the entries from `offset` on. The worker uses this, since it keeps no read offset."""
        self._read_offset = offset
        return self.read()

    def clear(self) -> None:
        """Truncate the file. All its entries must be committed, and the worker must be idle."""
        os.ftruncate(self.descriptor, 0)
        self._read_offset = 0

    def is_locked(self) -> bool:
        """Return whether the worker, or any of its children, is still running."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def close(self) -> None:
        """Close the file. This is idempotent."""
        if self.descriptor >= 0:
            os.close(self.descriptor)
        self.descriptor = -1

    def _write(self, line: bytes) -> int:
        # A line that lacks only its newline counts as written, because the next append completes it.
        if (length := os.write(self.descriptor, line)) < len(line) - 1:
            raise OSError(errno.ENOSPC, "the disk is full")
        return length


def lock_ledger(path: Path) -> int:
    """Lock the ledger at `path`, and return the descriptor that holds the lock until it is closed.

    A `lockf` lock would be lost when a body, such as a backup of the home, opens and closes the ledger.
    """
    descriptor = os.open(path, os.O_RDWR)
    fcntl.flock(descriptor, fcntl.LOCK_EX)
    return descriptor


@functools.cache
def get_boot_id() -> str:
    """Return an ID that changes when the machine reboots."""
    if sys.platform == "linux":
        return Path("/proc/sys/kernel/random/boot_id").read_text()[:8]
    import psutil

    return str(psutil.boot_time())


def _encode_line(entry: Entry) -> bytes:
    # The leading newline terminates any line that a full disk has truncated.
    return b"\n%b\n" % _encode(entry)
