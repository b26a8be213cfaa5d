"""A file descriptor in a run's process, which the body may close and reuse for a file of its own."""

import errno
import os

from jobdsl.scheduling.run_files import write_all

_INODE_AND_DEVICE = slice(1, 3)


class GuardedDescriptor:
    """Uses the descriptor `number` only while it refers to the file that it referred to at construction."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = os.fstat(number)[_INODE_AND_DEVICE]

    def is_intact(self) -> bool:
        """Return whether the descriptor still refers to the original file."""
        return self.is_same_file(self.number)

    def is_same_file(self, number: int) -> bool:
        """Return whether the descriptor `number` refers to the original file."""
        try:
            return os.fstat(number)[_INODE_AND_DEVICE] == self._identity
        except OSError:
            return False

    def write(self, data: bytes) -> None:
        """Write all of `data`. Raise OSError if the descriptor has been closed or reused."""
        if not self.is_intact():
            raise OSError(errno.EBADF, f"descriptor {self.number} has been closed or reused")
        write_all(self.number, data)

    def close(self) -> None:
        """Close the descriptor, unless it has been closed or reused."""
        if self.is_intact():
            os.close(self.number)
        self.number = -1
