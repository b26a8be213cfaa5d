"""Detecting a full disk, and reserving space so that `purge` and `cancel` still work on one."""

import contextlib
import os
import shutil
from pathlib import Path

from jobdsl.home import Home

# Enough for DuckDB to write a checkpoint.
_RESERVE_BYTES = 8 * 2**20
_MIN_FREE_BYTES = 2**20


class DiskSpace:
    """Tests for free space by writing, because file system statistics do not reflect quotas."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._reserve_path = home.runtime / "reserve"
        # The error of the failed write while the disk is full, otherwise empty.
        self.disk_error = ""

    def check(self) -> None:
        """Write a probe file and update `disk_error`."""
        probe = self._home.runtime / "probe"
        try:
            _fill_file(probe, _MIN_FREE_BYTES)
            self.disk_error = ""
        except FileNotFoundError:
            self.disk_error = ""
        except OSError as error:
            self.disk_error = error.strerror or str(error)
        with contextlib.suppress(OSError):
            probe.unlink()

    def check_if_low(self) -> None:
        """Call `check` only if the disk is full or nearly so.

        Space released from the reserve does not count as free.
        """
        if self.disk_error or self._get_free_bytes() < _MIN_FREE_BYTES:
            self.restore_reserve()
            self.check()

    def allocate_reserve(self) -> None:
        """Create the reserve file if there is enough free space."""
        with contextlib.suppress(OSError):
            if (
                not self.disk_error
                and self._get_reserved_bytes() < _RESERVE_BYTES
                and self._get_free_bytes() > 2 * _RESERVE_BYTES
            ):
                _fill_file(self._reserve_path, _RESERVE_BYTES)

    def release_reserve(self) -> bool:
        """Truncate the reserve file, and return whether that freed any space."""
        if not self._get_reserved_bytes():
            return False
        with contextlib.suppress(OSError):
            os.truncate(self._reserve_path, 0)
        return not self._get_reserved_bytes()

    def restore_reserve(self) -> None:
        """Refill the reserve file as far as possible, before whatever filled the disk takes the space."""
        with contextlib.suppress(OSError):
            if self._reserve_path.stat().st_size < _RESERVE_BYTES:
                _fill_file(self._reserve_path, _RESERVE_BYTES)

    def _get_reserved_bytes(self) -> int:
        try:
            return self._reserve_path.stat().st_size
        except OSError:
            return 0

    def _get_free_bytes(self) -> int:
        try:
            return shutil.disk_usage(self._home.path).free
        except OSError:
            return 0


def _fill_file(path: Path, size: int) -> None:
    chunk = os.urandom(2**18)  # Random, because some file systems compress.
    with path.open("ab", buffering=0) as file:
        while (remaining_bytes := size - file.tell()) > 0:
            file.write(chunk[:remaining_bytes])
