"""The pool of workers on this machine."""

import contextlib
import selectors
import signal
import time
from collections import Counter

from jobdsl.environment import Environment, resolve_interpreter
from jobdsl.home import Home
from jobdsl.scheduling.pool import Event, Returned, Started, Task
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.states import Failure, State
from jobdsl.workers import processes
from jobdsl.workers.ledger import DECLINED, DONE, SYSTEM_ERROR
from jobdsl.workers.ledger_links import list_ledgers
from jobdsl.workers.worker_proxy import Worker, make_start_failure

RETIRE_AFTER_SECONDS = 120.0
# The longest time that a task waits behind another of its batch, or that a start goes undetected.
_BATCH_SECONDS = 0.05
_MAX_LEDGER_BYTES = 2**20
_STOP_CHECK_DELAY_SECONDS = 0.25
_STOP_CHECK_INTERVAL_SECONDS = 1.0
_BACKOFF_SECONDS = 2.0
_MAX_DECLINED_BODIES = 64


class LocalPool:
    """A `Pool` of workers, each of which runs one task at a time. `template.py` describes a worker."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._capacity = home.settings.workers
        # The host retries a failed start every second, so that must not leak descriptors.
        with contextlib.ExitStack() as cleanup:
            self._selector = cleanup.enter_context(selectors.DefaultSelector())
            self._workers = [
                cleanup.enter_context(contextlib.closing(Worker(home, path))) for path in list_ledgers(home)
            ]
            events = [event for worker in self._workers for event in worker.revoke_unclaimed()]
            cleanup.pop_all()
        self._events = _drop_superseded_returns(events)
        # Dismissed workers, whose ledgers are retained until their entries are committed.
        self._dismissed: list[Worker] = []
        self._backoff_until = 0.0

    @property
    def error_message(self) -> str:
        error_message = "A worker cannot write to the disk or start a process, so runs wait."
        return error_message if time.monotonic() < self._backoff_until else ""

    def get_capacity(self) -> int:
        return 0 if self.error_message else self._capacity

    def list_occupants(self) -> list[int]:
        return [
            worker.current_claim.number if worker.current_claim else 0
            for worker in self._workers
            if worker.is_busy or worker.current_claim
        ]

    def start(self, program: Program, tasks: list[Task]) -> None:
        environment = program.environment
        try:
            worker = next(iter(self._list_idle_workers(program)), None) or self._spawn_worker(environment)
        except OSError as error:
            if error.errno is None:  # It was killed as it started.
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
                self._events += [Returned(task.number, task.attempt) for task in tasks]
                return
            if error.filename != resolve_interpreter(environment):
                raise  # A system error, not an error in the job: the run waits until it clears.
            error_message = (
                f"The job's interpreter, {environment.python}, is missing or cannot be executed ({error.strerror})."
            )
            self._events += [make_start_failure(task, error_message) for task in tasks]
            return
        worker.queue_batch(program, tasks)
        self._flush(worker)

    def prepare(self, program: Program, runs: int) -> None:
        with contextlib.suppress(OSError):
            for _ in range(min(runs, self._capacity)):
                worker = next(iter(self._list_idle_workers(program)), None) or self._spawn_worker(program.environment)
                worker.queue_batch(program, [])
                self._flush(worker)

    def poll(self) -> list[Event]:
        for key, ready in self._selector.select(0):
            if ready & selectors.EVENT_READ:
                self._receive(key.data)
            else:
                self._flush(key.data)
        for worker in list(self._workers):
            self._check_worker(worker)
        events, self._events = self._events, []
        return events

    def revoke(self, number: int) -> None:
        for worker in self._workers:
            if number in worker.unclaimed_tasks:
                self._events += worker.revoke_unclaimed()

    def abort(self, number: int, reason: str) -> None:
        if worker := self._find_worker(number):
            self._events += worker.end_current_task(State.ABORTED, reason)

    def pause(self, number: int) -> None:
        if worker := self._find_worker(number):
            worker.pause()

    def resume(self, number: int) -> None:
        if worker := self._find_worker(number):
            worker.resume()

    def acknowledge(self) -> None:
        if self._events:
            return
        for worker in self._dismissed:
            worker.remove()
        self._dismissed = []
        for worker in self._workers:
            if worker.socket and not worker.is_busy and worker.ledger.size > _MAX_LEDGER_BYTES:
                worker.ledger.clear()

    def get_poll_timeout(self) -> float | None:
        if self._events:
            return 0.0
        now = time.monotonic()
        timeouts = []
        for worker in self._workers:
            if worker.unclaimed_tasks or worker.socket is None:
                timeouts.append(_BATCH_SECONDS)
            if worker.is_busy:
                timeouts.append(_STOP_CHECK_INTERVAL_SECONDS)
            if worker.current_claim and worker.deadline:
                timeouts.append(max(worker.deadline - now, _BATCH_SECONDS))
        return min(timeouts, default=None)

    def fileno(self) -> int:
        return self._selector.fileno()

    def close(self) -> None:
        for worker in self._workers + self._dismissed:
            worker.close()
        self._selector.close()

    def _list_idle_workers(self, program: Program) -> list[Worker]:
        """Return the idle workers that can run `program`, best first.

        A worker that has the body's imports is preferred, and then the most recently used, so that the others retire.
        """
        body, environment = program.body, program.environment
        idle = [worker for worker in self._workers if not worker.is_busy and worker.environment == environment]
        idle = [worker for worker in idle if not worker.declined_bodies or body not in worker.declined_bodies]
        return sorted(idle, key=lambda worker: (not worker.program or worker.program.body != body, -worker.changed_at))

    def _find_worker(self, number: int) -> Worker | None:
        return next(
            (worker for worker in self._workers if worker.current_claim and worker.current_claim.number == number), None
        )

    def _spawn_worker(self, environment: Environment) -> Worker:
        idle = [worker for worker in self._workers if worker.socket and not worker.is_busy]
        if len(idle) >= 2 * self._capacity:
            self._remove_worker(min(idle, key=lambda worker: worker.changed_at))
        worker = Worker.spawn(self._home, environment)
        assert worker.socket
        self._selector.register(worker.socket, selectors.EVENT_READ, worker)
        self._workers.append(worker)
        return worker

    def _flush(self, worker: Worker) -> None:
        assert worker.socket
        # If the worker has died, its socket becomes readable next.
        with contextlib.suppress(OSError):
            del worker.send_buffer[: worker.socket.send(worker.send_buffer)]
        self._selector.modify(
            worker.socket, selectors.EVENT_READ | (selectors.EVENT_WRITE if worker.send_buffer else 0), worker
        )

    def _receive(self, worker: Worker) -> None:
        assert worker.socket
        try:
            received = worker.socket.recv(4096)
        except ConnectionError:
            received = b""
        if SYSTEM_ERROR in received:
            self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
        if DECLINED in received and worker.program:
            worker.declined_bodies = {worker.program.body, *list(worker.declined_bodies)[:_MAX_DECLINED_BODIES]}
            if not worker.unclaimed_tasks:
                self.prepare(worker.program, 1)
        if not received:
            self._events += worker.on_exit()
            self._remove_worker(worker)
        elif DONE in received:
            self._events += worker.read_events() + worker.release_unclaimed()
            worker.is_busy = False
            worker.changed_at = time.monotonic()

    def _check_worker(self, worker: Worker) -> None:
        age = time.monotonic() - worker.changed_at
        if worker.socket is None and not worker.ledger.is_locked():
            self._events += worker.on_exit()
        elif worker.is_busy or worker.current_claim:
            self._events += worker.read_events()
            if worker.is_overdue:
                assert worker.current_claim
                error = f"The job ran longer than its timeout of {worker.current_claim.timeout:g} s."
                self._events += worker.end_current_task(State.ERROR, error, Failure.TIMEOUT)
            elif worker.current_claim and worker.unclaimed_tasks and age > _BATCH_SECONDS:
                self._events += worker.revoke_unclaimed()
            elif worker.current_claim:
                if age > _STOP_CHECK_DELAY_SECONDS and time.monotonic() > worker.next_stop_check_at:
                    worker.next_stop_check_at = time.monotonic() + _STOP_CHECK_DELAY_SECONDS
                    worker.continue_template()
            elif age > _STOP_CHECK_DELAY_SECONDS and worker.is_stopped:
                self._events += worker.revoke_unclaimed()
                worker.is_killed = not worker.current_claim
        is_done = not worker.current_claim and (
            worker.socket is None or (not worker.is_busy and age > RETIRE_AFTER_SECONDS)
        )
        if is_done or worker.is_killed:
            self._remove_worker(worker)

    def _remove_worker(self, worker: Worker) -> None:
        self._workers.remove(worker)
        self._dismissed.append(worker)
        if worker.socket:
            self._selector.unregister(worker.socket)
            # A worker exits when its socket closes, after it has finished the log of a killed run.
            worker.socket.close()
            if worker.pid and worker.is_stopped:
                processes.signal_group(worker.pid, signal.SIGKILL)


def _drop_superseded_returns(events: list[Event]) -> list[Event]:
    """Return the recovered `events` without the `Returned` of each attempt that was then claimed again.

    The ledgers are read in no particular order, so that event could otherwise requeue an attempt that is running.
    """
    claim_counts = Counter((event.number, event.attempt) for event in events if isinstance(event, Started))
    return_counts = Counter((event.number, event.attempt) for event in events if isinstance(event, Returned))
    claimed = claim_counts - return_counts
    return [event for event in events if not (isinstance(event, Returned) and claimed[event.number, event.attempt])]
