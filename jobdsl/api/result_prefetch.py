"""Groups a session's recent runs. Results are mostly read in order, so one request can prefetch many outcomes."""

import threading

from jobdsl.api.connection import Connection
from jobdsl.api.handles import RunHandle

_MAX_SIBLINGS = 256
_MAX_CACHED_HANDLES = 10_000


class Submissions:
    """A factory for the handles of new runs, which groups consecutive ones as siblings."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._siblings: list[RunHandle] = []
        self._unread: dict[str, RunHandle] = {}

    def create_handles(self, connection: Connection, run_ids: list[str]) -> list[RunHandle]:
        """Return a handle for each of `run_ids`."""
        with self._lock:
            if len(self._siblings) >= _MAX_SIBLINGS:
                self._siblings = []
            return [RunHandle(connection, run_id, self._siblings) for run_id in run_ids]

    def cache_handle(self, handle: RunHandle) -> str:
        """Cache `handle` for a script, which holds only the run ID, and return that ID."""
        if len(self._unread) >= _MAX_CACHED_HANDLES:
            self._unread.clear()
        self._unread[handle.id] = handle
        return handle.id

    def pop_handle(self, run_id: str) -> RunHandle | None:
        """Remove and return the cached handle for `run_id`, or None."""
        return self._unread.pop(run_id, None)
