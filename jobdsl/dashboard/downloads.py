"""Pending downloads, which the browser fetches in chunks so that their size is unlimited."""

import secrets
import threading
from typing import IO

from jobdsl.errors import NotFound

PART_BYTES = 4 * 2**20
# A browser may disconnect before it has fetched the last chunk.
_MAX_PENDING_DOWNLOADS = 8


class Downloads:
    """Open temporary files by key. It is thread-safe."""

    def __init__(self) -> None:
        self._files: dict[str, IO[bytes]] = {}
        self._lock = threading.Lock()

    def add(self, file: IO[bytes]) -> str:
        """Keep `file` open until it has been read to its end, and return its key."""
        key = secrets.token_urlsafe()
        file.seek(0)
        with self._lock:
            self._files[key] = file
            if len(self._files) > _MAX_PENDING_DOWNLOADS:
                self._files.pop(next(iter(self._files))).close()
        return key

    def read_next_part(self, key: str) -> tuple[bytes, bool]:
        """Return the next chunk of the file under `key`, and whether it is the last.

        Raise `NotFound` if it was evicted.
        """
        with self._lock:
            if key not in self._files:
                raise NotFound("The download was evicted by newer downloads. Start it again.")
            part = self._files[key].read(PART_BYTES)
            if is_last := len(part) < PART_BYTES:
                self._files.pop(key).close()
        return part, is_last
