"""The child runs that a run waits for, which are cancelled with it."""

from collections.abc import Iterable

from jobdsl.scheduling.records import Run


class AwaitedChildren:
    """Tracks which of its children each attempt in progress has waited for or polled.

    A body waits for one child at a time, so a wait also covers the child's `map` call, and the later children with the
    same program. It is not stored: a waiting run repeats its request to a new host.
    """

    def __init__(self) -> None:
        # By the parent's ID and the child's program: the number of the first child that is awaited.
        self._first_numbers: dict[str, dict[str, int]] = {}
        # By the waiter's ID: the run that it asked for last, if that is not its child. It is not cancelled with it.
        self.other_targets: dict[str, str] = {}

    def record_wait(self, waiter: Run | None, run: Run) -> None:
        """Record that `waiter` waits for `run`."""
        if waiter is None or waiter.id == run.id:
            return
        if run.parent != waiter.id:
            self.other_targets[waiter.id] = run.id
        else:
            self.other_targets.pop(waiter.id, None)
            first_numbers = self._first_numbers.setdefault(waiter.id, {})
            first_numbers[run.program] = min(run.group or run.number, first_numbers.get(run.program, run.number))

    def list_awaited(self, parent: Run, runs: Iterable[Run]) -> list[Run]:
        """Return those of `runs` that `parent` waits for."""
        if not (first_numbers := self._first_numbers.get(parent.id)):
            return []
        children = (run for run in runs if run.parent == parent.id and run.program in first_numbers)
        return [child for child in children if child.number >= first_numbers[child.program]]

    def discard(self, parent: Run) -> None:
        """Discard the waits of `parent`, whose attempt has ended."""
        self._first_numbers.pop(parent.id, None)
        self.other_targets.pop(parent.id, None)
