"""Retries of the file chunks that the host cannot write, as on a full disk."""

import time
from collections import deque
from collections.abc import Callable

from jobdsl.scheduling.quarantine import is_system_error
from jobdsl.workers.dask.messages import Chunk, RunEvent

RETRY_SECONDS = 0.2
TIMEOUT_SECONDS = 300.0


class WriteRetries:
    """Applies each run's updates in order. Those after a chunk that cannot be written wait, the outcome too.

    The worker retains a run's files until its outcome is committed, so a new host receives the waiting chunks again.

    Args:
        apply_update: Applies an update, and raises `OSError` if its chunk cannot be written.
        on_failure: Called with a chunk and its error if that is permanent, or has lasted for `TIMEOUT_SECONDS`.
    """

    def __init__(
        self, apply_update: Callable[[Chunk | RunEvent], None], on_failure: Callable[[Chunk, OSError], None]
    ) -> None:
        self._apply_update = apply_update
        self._on_failure = on_failure
        # The waiting updates of each run number, with the deadline of each.
        self._queues: dict[int, deque[tuple[Chunk | RunEvent, float]]] = {}

    @property
    def has_waiting_updates(self) -> bool:
        """Whether `retry` has anything to apply."""
        return bool(self._queues)

    def submit(self, number: int, update: Chunk | RunEvent) -> None:
        """Apply `update` of the run `number`, or queue it if it or an earlier one cannot be applied yet."""
        queue = self._queues.setdefault(number, deque())
        queue.append((update, time.monotonic() + TIMEOUT_SECONDS))
        if len(queue) == 1:
            self._flush(number)

    def retry(self) -> None:
        """Apply the waiting updates as far as the disk allows."""
        for number in list(self._queues):
            self._flush(number)

    def _flush(self, number: int) -> None:
        queue = self._queues[number]
        while queue:
            update, deadline = queue[0]
            try:
                self._apply_update(update)
            except OSError as error:
                if not isinstance(update, Chunk):
                    raise
                if is_system_error(error) and time.monotonic() < deadline:
                    return
                self._on_failure(update, error)
            queue.popleft()
        del self._queues[number]
