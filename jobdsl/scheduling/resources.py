"""Enforces the option `resources` with the capacities in `jobdsl.toml`.

A run holds its resources exactly while a pool has it, and takes them all at once. So nothing is stored: a new host
learns the holders from the pools.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.scheduling.awaited_children import AwaitedChildren
from jobdsl.scheduling.queue import AGING_INTERVAL
from jobdsl.scheduling.records import Options, Run

# Clients import this module, and must not load the store.
if TYPE_CHECKING:
    from jobdsl.scheduling.live_state import LiveState

Amounts = dict[str, float]

# Bounds the work of one allocation. The start of those runs causes the next one.
_MAX_GRANTS_PER_QUEUE = 64
_MAX_LISTED_HOLDERS = 3
_ROUNDING_TOLERANCE = 1e-9


def check_capacities(options: Options, capacities: Amounts) -> None:
    """Raise `Error` if `options` requires more of a resource than its entry in `capacities`."""
    for name, amount in options.resources:
        if amount > capacities.get(name, amount):
            raise Error(f"resources: {name}={amount:g} exceeds the capacity of {capacities[name]:g} in jobdsl.toml.")


@dataclass
class _Queue:
    """Waiting runs with equal requirements and priority, oldest first."""

    runs: OrderedDict[int, Run] = field(default_factory=OrderedDict)
    # When a run of another queue first took one of its resources, since one of its own runs last started.
    bypassed_since: int | None = None

    @property
    def head(self) -> Run:
        return next(iter(self.runs.values()))

    def compute_sort_key(self, now: int) -> tuple[bool, float, bool, int]:
        options = self.head.options
        waited = 0 if self.bypassed_since is None else max(0, now - self.bypassed_since)
        rank = options.priority + waited / AGING_INTERVAL
        return not options.system, -rank, self.bypassed_since is None, self.head.number


@dataclass
class Allocation:
    """The runs that may start now, and those that never can, each with its error."""

    granted: list[Run] = field(default_factory=list)
    failed: list[tuple[Run, Error]] = field(default_factory=list)


class ResourceAllocator:
    """Decides which ready runs have their resources.

    `is_remote` tells whether a run goes to Dask, which enforces the resources that have no capacity here.
    """

    def __init__(self, live: LiveState, awaited_children: AwaitedChildren, is_remote: Callable[[Run], bool]) -> None:
        self._live = live
        self._awaited_children = awaited_children
        self._is_remote = is_remote
        self._capacities: Amounts = {}
        self._holders: dict[int, Run] = {}
        self._queues: dict[object, _Queue] = {}
        self._queue_keys: dict[int, object] = {}
        # For each queue that the last allocation could not empty, the resources that it lacks.
        self._shortages: dict[object, list[str]] = {}
        # Whether a run or a resource has become available since the last allocation.
        self.has_changed = False

    def __contains__(self, run: Run) -> bool:
        return run.number in self._queue_keys

    @property
    def has_waiting_runs(self) -> bool:
        """Whether any run is queued here."""
        return bool(self._queues)

    def add(self, run: Run, is_awaited_by_holder: bool = False) -> None:
        """Queue the ready `run`, or queue it again after a change of priority."""
        self.remove(run)
        # A run that may borrow resources must not wait behind one that cannot.
        batch_number = 0
        if is_awaited_by_holder:
            batch_number = -run.number
        elif any(ancestor.options.resources for ancestor in self._list_ancestors(run)):
            batch_number = run.group or run.number
        key = (
            run.options.resources,
            run.options.priority,
            run.is_scheduled,
            self._is_remote(run),
            batch_number,
        )
        self._queues.setdefault(key, _Queue()).runs[run.number] = run
        self._queue_keys[run.number] = key

    def acquire(self, run: Run) -> None:
        """Record that a pool has `run`."""
        if run.number in self._holders:
            return
        names = dict(run.options.resources).keys()
        own_queue = self._queues.get(self._queue_keys.get(run.number))
        for queue in self._queues.values():
            if queue is own_queue:
                queue.bypassed_since = None
            elif queue.bypassed_since is None and names & dict(queue.head.options.resources).keys():
                queue.bypassed_since = self._live.clock()
        self.remove(run)
        self._holders[run.number] = run

    def remove(self, run: Run) -> None:
        """Remove `run` from its queue, or release its resources."""
        self.has_changed = True
        self._holders.pop(run.number, None)
        if (key := self._queue_keys.pop(run.number, None)) is not None:
            del self._queues[key].runs[run.number]
            if not self._queues[key].runs:
                del self._queues[key]

    def describe_wait(self, run: Run) -> str:
        """Return a description of the resources that `run` waits for, or an empty string."""
        if not (names := self._shortages.get(self._queue_keys.get(run.number))):
            return ""
        holders = (holder for holder in self._holders.values() if self._get_requirements(holder).keys() & names)
        holder_ids = ", ".join(holder.public_id for holder in islice(holders, _MAX_LISTED_HOLDERS))
        cause = f"held by {holder_ids}" if holder_ids else "reserved for another run"
        return f"waiting for the resource{'s' if len(names) > 1 else ''} {', '.join(names)}, {cause}"

    def list_worker_resources(self, run: Run) -> tuple[tuple[str, float], ...]:
        """Return the resources of `run` that a Dask worker must have."""
        capacities = self._live.home.settings.resources
        return tuple((name, amount) for name, amount in run.options.resources if name not in capacities)

    def allocate(self, is_waiting: Callable[[Run], bool], only: Collection[Run] | None) -> Allocation:
        """Allocate the free resources to the queued runs, or to those among `only`. Earlier grants expire.

        `is_waiting` tells whether a started run waits for other runs.
        """
        for run in filter(None, map(self._live.get_active_run, self._awaited_children.other_targets.values())):
            if run in self and self._list_lenders(run, is_waiting):
                self.add(run, is_awaited_by_holder=True)
        self.has_changed = False
        self._capacities = self._live.home.reload_settings().resources
        self._shortages = {}
        allocation = Allocation()
        used = self._sum_requirements(self._holders.values())
        waiter_amounts = self._sum_requirements(filter(is_waiting, self._holders.values()))
        blocked: list[tuple[Run, list[Run]]] = []
        eligible_numbers = None if only is None else {run.number for run in only}
        now = self._live.clock()
        for key, queue in sorted(self._queues.items(), key=lambda item: item[1].compute_sort_key(now)):
            runs = (run for run in queue.runs.values() if eligible_numbers is None or run.number in eligible_numbers)
            for run in islice(runs, _MAX_GRANTS_PER_QUEUE):
                try:
                    check_capacities(run.options, self._capacities)
                except Error as error:
                    allocation.failed.append((run, error))
                    continue
                lenders = self._list_lenders(run, is_waiting)
                if missing_names := self._list_missing(run, used - self._sum_requirements(lenders)):
                    self._shortages[key] = missing_names
                    blocked.append((run, lenders))
                    # Reserving prevents starvation. If a waiter blocks the run, it could block what the waiter needs.
                    if not self._list_missing(run, waiter_amounts - self._sum_requirements(lenders)):
                        used.update(self._get_requirements(run))
                    break
                used.update(self._get_requirements(run))
                allocation.granted.append(run)
        if victim := self._find_deadlocked_run(blocked):
            message = f"Deadlock: the run is {self.describe_wait(victim)}, and runs that hold resources wait for it."
            allocation.failed.append(
                (victim, Error(f"{message} Give a run all that the runs that it waits for require."))
            )
        return allocation

    def _find_deadlocked_run(self, blocked: list[tuple[Run, list[Run]]]) -> Run | None:
        """Return the newest run of a wait cycle, or None. `blocked` pairs each blocked run with its lenders."""
        blocked = [(run, lenders) for run, lenders in blocked if lenders]
        while True:
            stuck_holders = {lender.number: lender for _, lenders in blocked for lender in lenders}
            stuck_amounts = self._sum_requirements(stuck_holders.values())
            remaining = [
                (run, lenders)
                for run, lenders in blocked
                if self._list_missing(run, stuck_amounts - self._sum_requirements(lenders))
            ]
            if len(remaining) == len(blocked):
                return max((run for run, _ in blocked), key=lambda run: run.number, default=None)
            blocked = remaining

    def _list_ancestors(self, run: Run) -> list[Run]:
        ancestors = [run]
        while parent := self._live.get_active_run(ancestors[-1].parent):
            ancestors.append(parent)
        return ancestors[1:]

    def _list_lenders(self, run: Run, is_waiting: Callable[[Run], bool]) -> list[Run]:
        """Return the holders that wait for `run`, directly or through other runs. It may use their resources."""
        waiters: dict[int, Run] = {}
        pending = [run]
        while pending:
            for waiter in filter(is_waiting, self._list_waiters(pending.pop())):
                if waiter.number not in waiters:
                    waiters[waiter.number] = waiter
                    pending.append(waiter)
        return [waiter for waiter in waiters.values() if waiter.number in self._holders]

    def _list_waiters(self, run: Run) -> list[Run]:
        other_targets = self._awaited_children.other_targets
        waiter_ids = [waiter_id for waiter_id, target_id in other_targets.items() if target_id == run.id]
        waiters = list(filter(None, map(self._live.get_active_run, waiter_ids)))
        parent = self._live.get_active_run(run.parent)
        return [*waiters, parent] if parent and self._awaited_children.list_awaited(parent, [run]) else waiters

    def _get_requirements(self, run: Run) -> Amounts:
        """Return the amounts that `run` takes. A resource without a capacity is one unit, which a run takes whole."""
        return {
            name: amount if name in self._capacities else 1
            for name, amount in run.options.resources
            if amount and (name in self._capacities or not self._is_remote(run))
        }

    def _sum_requirements(self, runs: Iterable[Run]) -> Counter[str]:
        total: Counter[str] = Counter()
        for run in runs:
            total.update(self._get_requirements(run))
        return total

    def _list_missing(self, run: Run, used: Counter[str]) -> list[str]:
        return [
            name
            for name, amount in self._get_requirements(run).items()
            if used[name] + amount > self._capacities.get(name, 1) * (1 + _ROUNDING_TOLERANCE)
        ]
