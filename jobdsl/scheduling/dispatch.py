"""Dispatches ready runs to the pools.

Runs start by priority while workers are free, with these exceptions:

- A slot never waits for submitted, mapped or backfill runs alone. If they fill the pool, one slot runs beside them,
  and a waiting slot gets the last free worker before another of them does.
- A run that waits for others releases its worker, and its own children have the first claim to it.
- A run with the option `resources` is ready only while `resources.py` grants them.
- Notifications do not count against the pool's capacity.
"""

import errno
from collections.abc import Collection

import msgspec
from msgspec.structs import replace

from jobdsl.environment import capture_environment
from jobdsl.errors import Error
from jobdsl.ipc.protocol import MAX_MESSAGE_BYTES
from jobdsl.scheduling.accounts import Accounts
from jobdsl.scheduling.alert_urls import AlertUrls
from jobdsl.scheduling.awaited_children import AwaitedChildren
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.pool import Ended, Event, Pool, Task
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.quarantine import attribute_error, describe_exception, is_system_error
from jobdsl.scheduling.queue import Backlog, RunQueue
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.resources import ResourceAllocator
from jobdsl.scheduling.states import Failure, State

# Runs this short cost less than the round trip to a worker, so they are dispatched in batches.
_SHORT_RUN_MICROSECONDS = 8_000
_BATCH_MICROSECONDS = 40_000
_MAX_BATCH_SIZE = 255
_MAX_BATCH_LIMIT_ENTRIES = 1_000
# A batch is one message to a worker. The remainder is for the other fields of its tasks.
_MAX_BATCH_BYTES = MAX_MESSAGE_BYTES - 8 * 2**20
# Alerts have the higher limit, so that reports that are stalled by a slow server cannot delay an alert.
_MAX_CONCURRENT_REPORTS = 2
_MAX_CONCURRENT_DELIVERIES = 6
# Each run that waits for others keeps a process.
_MAX_WAITERS_PER_WORKER = 4


class Dispatcher:
    """Tracks the runs that are ready, and those that have been dispatched to a pool."""

    def __init__(self, live: LiveState, accounts: Accounts, pools: dict[str, Pool]) -> None:
        self._live = live
        self._accounts = accounts
        self.pools = pools
        self._backlogs = {pool_name: Backlog() for pool_name in ("local", *pools)}
        self._deliveries = Backlog()
        self._dispatched: dict[int, Pool] = {}
        self._dispatched_slots: set[int] = set()
        self._dispatched_deliveries: set[int] = set()
        # For each program whose last run was short, how many runs may follow the first of a batch.
        self._batch_limits: dict[str, int] = {}
        self._start_failures: list[Event] = []
        # Runs that poll other runs. While they have active children, they are assumed to be waiting for them.
        self.watchers: set[int] = set()
        self.awaited_children = AwaitedChildren()
        self._resources = ResourceAllocator(live, self.awaited_children, lambda run: self.get_pool_name(run) != "local")
        # The runs that the last allocation of resources added to the backlogs.
        self._granted_runs: list[Run] = []

    def get_pool_name(self, run: Run) -> str:
        """Return the name of the pool that `run` is dispatched to."""
        is_remote = "cluster" in self.pools and run.role != "delivery" and not run.options.local
        return "cluster" if is_remote else "local"

    def enqueue(self, run: Run) -> None:
        """Queue `run`, which is ready or was returned by a pool."""
        self._mark_undispatched(run)
        if _needs_resources(run):
            self._resources.add(run)
        else:
            self._get_backlog(run).add(run)

    def requeue(self, run: Run) -> None:
        """Reorder `run` in its queue after a change of priority."""
        if run in self._get_backlog(run).all or run in self._resources:
            self.enqueue(run)

    def on_started(self, run: Run, pool: Pool) -> None:
        """Record that `pool` has `run`."""
        self._dispatched[run.number] = pool
        if _needs_resources(run):
            self._resources.acquire(run)
        if run.is_scheduled:
            self._dispatched_slots.add(run.number)
        elif run.role == "delivery":
            self._dispatched_deliveries.add(run.number)

    def on_attempt_over(self, run: Run) -> None:
        """Record that no pool has `run`, and size its program's batches by its duration."""
        self._mark_undispatched(run)
        self._get_backlog(run).discard(run)
        self.watchers.discard(run.number)
        if len(self._batch_limits) > _MAX_BATCH_LIMIT_ENTRIES:
            self._batch_limits.clear()
        if run.started and run.ended and (duration := max(run.ended - run.started, 1)) < _SHORT_RUN_MICROSECONDS:
            self._batch_limits[run.program] = min(_BATCH_MICROSECONDS // duration, _MAX_BATCH_SIZE)

    def get_wait_reason(self, run: Run) -> str:
        """Return a description of what `run` waits for, or an empty string if it is not queued."""
        if run.state is not State.QUEUED:
            return ""
        if self._live.totals.suspended and not run.options.system:
            return run.held_by or "waiting for the queue, which is suspended"
        return self.get_hold_reason(run) or "waiting for a worker"

    def get_hold_reason(self, run: Run) -> str:
        """Return a description of the precondition or resource that `run` waits for, or an empty string."""
        return run.held_by or self._resources.describe_wait(run)

    def is_awaiting_dispatch(self, run: Run) -> bool:
        """Return whether `run` is queued and in no pool, so that its next attempt will see any change made now."""
        return run.state is State.QUEUED and run.number not in self._dispatched

    def get_pool(self, run: Run) -> Pool | None:
        """Return the pool that `run` was dispatched to, or None."""
        return self._dispatched.get(run.number)

    def list_dispatched_runs(self) -> list[Run]:
        """Return the runs that have been dispatched and have not ended."""
        return [self._live.runs[number] for number in self._dispatched]

    def poll(self) -> list[tuple[Pool, Event]]:
        """Return the pools' events, and a failure for each run whose program could not be read."""
        events = [(pool, event) for pool in self.pools.values() for event in pool.poll()]
        events += [(self.pools["local"], event) for event in self._start_failures]
        self._start_failures = []
        return events

    @property
    def has_events(self) -> bool:
        """Whether `poll` would return an event even if the pools have none."""
        return bool(self._start_failures)

    @property
    def is_busy(self) -> bool:
        """Whether any run is running or can start."""
        return (
            self.has_events
            or bool(self._deliveries.all)
            or (self._resources.has_waiting_runs and self._resources.has_changed)
            or any(self._can_take_from(backlog.all) for backlog in self._backlogs.values())
            or any(run.state is not State.PAUSED for run in self.list_dispatched_runs())
        )

    def dispatch(
        self, waiting: Collection[int], only: Collection[Run] | None = None, expects_slots: bool = False
    ) -> None:
        """Start the ready runs, or those among `only`. `waiting` has the numbers of runs that wait for other runs."""
        deliveries = self._deliveries.all
        while deliveries and len(self._dispatched_deliveries) < (
            _MAX_CONCURRENT_DELIVERIES if deliveries.has_system_run() else _MAX_CONCURRENT_REPORTS
        ):
            self._start(self.pools["local"], [deliveries.pop_next(self._live.clock())])
        if self._resources.has_waiting_runs:
            self._allocate_resources(waiting, only)
        for pool_name, backlog in self._backlogs.items():
            if only is not None:
                ready = backlog.all
                backlog = Backlog()
                for run in only:
                    if run in ready:
                        backlog.add(run)
            if backlog.all:
                # A cluster cannot exceed its size, so one of its workers is reserved for slots.
                self._fill_pool(
                    self.pools[pool_name], backlog, waiting, reserves_worker=expects_slots and pool_name == "cluster"
                )

    def _allocate_resources(self, waiting: Collection[int], only: Collection[Run] | None) -> None:
        for run in self._granted_runs:
            self._get_backlog(run).discard(run)
        allocation = self._resources.allocate(lambda run: self._is_waiting(run, waiting), only)
        self._granted_runs = allocation.granted
        for run in allocation.granted:
            self._get_backlog(run).add(run)
        for run, error in allocation.failed:
            self._fail_start([run], error)

    def _fill_pool(self, pool: Pool, backlog: Backlog, waiting: Collection[int], reserves_worker: bool) -> None:
        runs = self._live.runs
        capacity = pool.get_capacity()
        occupants = [number for number in pool.list_occupants() if number not in self._dispatched_deliveries]
        working = [number for number in occupants if self._uses_worker(number, waiting)]
        # Children are newer than their parents, so the deepest come first.
        waiters = [runs[number] for number in sorted(set(occupants).difference(working), reverse=True)]
        slot_count = sum(
            self._dispatched[number] is pool and self._uses_worker(number, waiting) for number in self._dispatched_slots
        )
        other_count = len(working) - slot_count
        free_count = capacity - len(working)

        def start_batch(queue: RunQueue) -> None:
            nonlocal slot_count, other_count, free_count
            batch = [queue.pop_next(self._live.clock())]
            if (max_count := self._batch_limits.get(batch[0].program)) and batch[0].role == "body":
                batch += queue.pop_same_program(batch[0], min(max_count, len(queue) // max(capacity, 1)))
            for run in batch:
                backlog.discard(run)
            self._start(pool, batch)
            if batch[0].is_scheduled:
                slot_count += 1
            else:
                other_count += 1
            free_count -= 1

        while self._can_take_from(backlog.all):
            children = (backlog.children.get(waiter.id) for waiter in waiters)
            has_slot = self._can_take_from(backlog.slots)
            reserved_count = int(reserves_worker and capacity > 1 and not slot_count)
            gets_last_worker = free_count == 1 and not backlog.all.has_system_run()
            if has_slot and (gets_last_worker or (free_count < 1 and other_count > 0 and not slot_count)):
                start_batch(backlog.slots)
            elif free_count <= reserved_count:
                break
            elif queue := next(
                (child_queue for child_queue in children if child_queue and self._can_take_from(child_queue)), None
            ):
                start_batch(queue)
            elif (
                len(waiters) < _MAX_WAITERS_PER_WORKER * capacity
                or free_count == capacity
                or backlog.all.has_system_run()
            ):
                start_batch(backlog.all)
            elif has_slot:
                start_batch(backlog.slots)
            else:
                break
        for waiter in waiters:
            queue = backlog.children.get(waiter.id)
            if queue and capacity and self._can_take_from(queue) and self._is_starved_slot(waiter, waiting):
                start_batch(queue)

    def _is_starved_slot(self, waiter: Run, waiting: Collection[int]) -> bool:
        """Return whether `waiter` belongs to a slot whose runs all wait. A child then starts, however full the pool."""
        root = self._live.get_active_run(waiter.root or waiter.id)
        if root is None or not root.is_scheduled or waiter.state is State.PAUSED:
            return False
        return not any(
            run.root == root.id and self._uses_worker(run.number, waiting) for run in self.list_dispatched_runs()
        )

    def _get_backlog(self, run: Run) -> Backlog:
        return self._deliveries if run.role == "delivery" else self._backlogs[self.get_pool_name(run)]

    def _mark_undispatched(self, run: Run) -> None:
        if _needs_resources(run):
            self._resources.remove(run)
        if self._dispatched.pop(run.number, None) is not None:
            self._dispatched_slots.discard(run.number)
            self._dispatched_deliveries.discard(run.number)

    def _can_take_from(self, queue: RunQueue) -> bool:
        return queue.has_system_run() if self._live.totals.suspended else bool(queue)

    def _uses_worker(self, number: int, waiting: Collection[int]) -> bool:
        run = self._live.runs.get(number)
        if run is None:
            return True
        return not (self._is_waiting(run, waiting) or run.state is State.PAUSED)

    def _is_waiting(self, run: Run, waiting: Collection[int]) -> bool:
        return run.number in waiting or (run.number in self.watchers and run.id in self._live.active_children)

    def _start(self, pool: Pool, batch: list[Run]) -> None:
        for run in batch:
            self._get_backlog(run).discard(run)
        try:
            program = self._load_program(batch[0])
        except Exception as error:
            self._fail_start(batch, error)
            return
        if not (tasks := self._build_tasks(program, batch)):
            return
        try:
            for task in tasks:
                self.on_started(self._live.runs[task.number], pool)
            pool.start(program, tasks)
        except Exception as error:
            # If the system cannot start a worker, the runs wait until it can. E2BIG is for the job's own variables.
            if not isinstance(error, OSError) or error.errno == errno.E2BIG:
                attribute_error(error, self._live.runs[tasks[0].number])
            raise

    def _build_tasks(self, program: Program, batch: list[Run]) -> list[Task]:
        """Return the tasks of `batch` that fit in one message with `program`, and queue the other runs again."""
        now = self._live.clock()
        clock_shift = now - wall_clock() if self._live.clock.is_virtual else 0
        bodies = (program.body, program.on_complete, program.check)
        batch_bytes = sum(len(body.code) + len(body.source) for body in bodies if body)
        tasks: list[Task] = []
        for index, run in enumerate(batch):
            try:
                task = self._make_task(run, now, clock_shift)
            except Exception as error:
                self._fail_start([run], error)
                continue
            task_bytes = sum(map(len, task.arguments)) + sum(len(value.packed) for value in task.parameters.values())
            if batch_bytes + task_bytes <= _MAX_BATCH_BYTES:
                batch_bytes += task_bytes
                tasks.append(task)
            elif tasks:
                for remaining_run in batch[index:]:
                    self.enqueue(remaining_run)
                break
            else:
                message = (
                    f"The run's body, arguments and parameters take {(batch_bytes + task_bytes) // 2**20} MB, over the "
                    f"limit of {_MAX_BATCH_BYTES // 2**20} MB. Load large data from a file or a stored table."
                )
                self._fail_start([run], Error(message))
        return tasks

    def _fail_start(self, runs: list[Run], error: Exception) -> None:
        """Report `error` as the outcome of `runs`. Raise it if it is a system error, so that they wait instead."""
        if is_system_error(error):
            raise error
        message = str(error) if isinstance(error, Error) else f"The run cannot start ({describe_exception(error)})."
        for run in runs:
            self._mark_undispatched(run)
        self._start_failures += [
            Ended(run.number, run.attempt, State.ERROR, error=message, failure=Failure.ENVIRONMENT, forced=True)
            for run in runs
        ]

    def _load_program(self, run: Run) -> Program:
        if run.role == "delivery":
            # Uses the host's environment, because it may have to report that the job's own is missing.
            home = self._live.home
            settings = home.reload_settings()
            url = AlertUrls(home).get_url(run.description)
            code = msgspec.json.encode(replace(settings, notify=[url]) if url else settings)
            return Program(Body("delivery", code, "delivery"), capture_environment(str(home.path)))
        program = self._live.load_program(run.program)
        if run.role == "body":
            return program
        return replace(program, body=program.on_complete, on_complete=None)

    def _make_task(self, run: Run, now: int, clock_shift: int) -> Task:
        fetch = self._live.load_value
        options = run.options
        if options.resources:
            options = replace(options, resources=self._resources.list_worker_resources(run))
        return Task(
            run.number,
            run.attempt,
            run.subject if run.role == "callback" else run.id,
            run.name,
            run.description,
            options,
            run.date,
            self._accounts.make_run_token(run),
            role=run.role,
            slot=run.slot,
            group=run.group,
            clock_shift=clock_shift,
            now_shift=run.slot - now if run.slot and run.is_backfill_or_rerun else 0,
            arguments=tuple(map(fetch, run.arguments)),
            parameters={
                name: replace(parameter, packed=fetch(parameter.packed)) for name, parameter in run.parameters.items()
            },
        )


def _needs_resources(run: Run) -> bool:
    """Return whether `run` requires resources. A callback has its job's options, but requires none."""
    return bool(run.options.resources) and run.role == "body"
