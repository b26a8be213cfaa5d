"""One-shot timers, keyed by run number."""

import heapq
from collections.abc import Iterator


class Timers:
    """At most one timer for each run number."""

    def __init__(self) -> None:
        self._due_at: dict[int, int] = {}
        # An entry is valid only while it matches `_due_at`.
        self._heap: list[tuple[int, int]] = []

    def set(self, number: int, at: int) -> None:
        """Set the timer of run `number` to the instant `at`, replacing any existing one."""
        self._due_at[number] = at
        heapq.heappush(self._heap, (at, number))

    def cancel(self, number: int) -> None:
        """Cancel the timer of run `number`, if it has one."""
        self._due_at.pop(number, None)

    def peek_earliest(self) -> int | None:
        """Return the instant of the earliest timer, or None."""
        while self._heap and self._due_at.get(self._heap[0][1]) != self._heap[0][0]:
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else None

    def pop_due(self, now: int) -> Iterator[int]:
        """Remove and yield the run numbers whose timers have expired at `now`, earliest first."""
        while (at := self.peek_earliest()) is not None and at <= now:
            _, number = heapq.heappop(self._heap)
            del self._due_at[number]
            yield number
