"""The priority queues of ready runs."""

import heapq

from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.records import HIGHEST_PRIORITY, SYSTEM_PRIORITY, Run

AGING_INTERVAL = 10 * SECOND


class RunQueue:
    """A priority queue that is FIFO within a priority. A bypassed priority gains one rank per `AGING_INTERVAL`."""

    def __init__(self) -> None:
        self._runs: dict[int, Run] = {}
        # A heap of run numbers for each priority. An entry is stale once its run has left or changed priority.
        self._levels: dict[int, list[int]] = {}
        self._bypassed_since: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self._runs)

    def __contains__(self, run: Run) -> bool:
        return run.number in self._runs

    def add(self, run: Run) -> None:
        """Queue `run`, or queue it again after a change of priority."""
        self._runs[run.number] = run
        heapq.heappush(self._levels.setdefault(run.options.priority, []), run.number)

    def discard(self, run: Run) -> None:
        """Remove `run` if it is present."""
        if self._runs.pop(run.number, None) and not self._runs:
            self._levels.clear()
            self._bypassed_since.clear()

    def has_system_run(self) -> bool:
        """Return whether there is a system run, which can start while the queue is suspended."""
        return self._peek(SYSTEM_PRIORITY) is not None

    def pop_next(self, now: int) -> Run:
        """Remove and return the run with the highest rank at `now`."""
        waiting = [priority for priority in list(self._levels) if self._peek(priority)]
        selected = max(waiting, key=lambda priority: self._compute_rank(priority, now))
        for priority in waiting:
            if priority < selected:
                self._bypassed_since.setdefault(priority, now)
        self._bypassed_since.pop(selected, None)
        return self._runs.pop(heapq.heappop(self._levels[selected]))

    def pop_same_program(self, first: Run, max_count: int) -> list[Run]:
        """Remove and return up to `max_count` runs that directly follow `first` and have the same program."""
        priority = first.options.priority
        if any(other > priority for other in self._levels):
            return []
        batch: list[Run] = []
        while len(batch) < max_count and (head := self._peek(priority)) and head.program == first.program:
            batch.append(self._runs.pop(heapq.heappop(self._levels[priority])))
        return batch

    def _compute_rank(self, priority: int, now: int) -> tuple[bool, float]:
        waited = max(0, now - self._bypassed_since.get(priority, now))
        return priority > HIGHEST_PRIORITY, priority + waited / AGING_INTERVAL

    def _peek(self, priority: int) -> Run | None:
        level = self._levels.get(priority, [])
        while level:
            run = self._runs.get(level[0])
            if run and run.options.priority == priority:
                return run
            heapq.heappop(level)
        self._levels.pop(priority, None)
        self._bypassed_since.pop(priority, None)
        return None


class Backlog:
    """The ready runs of one pool, with separate queues for scheduled runs and for the children of each run."""

    def __init__(self) -> None:
        self.all = RunQueue()
        self.slots = RunQueue()
        self.children: dict[str, RunQueue] = {}

    def add(self, run: Run) -> None:
        """Add `run` to each queue that it belongs to."""
        self.all.add(run)
        if run.is_scheduled:
            self.slots.add(run)
        elif run.parent:
            self.children.setdefault(run.parent, RunQueue()).add(run)

    def discard(self, run: Run) -> None:
        """Remove `run` from all the queues."""
        self.all.discard(run)
        if run.is_scheduled:
            self.slots.discard(run)
        elif (siblings := self.children.get(run.parent)) is not None:
            siblings.discard(run)
            if not siblings:
                del self.children[run.parent]
