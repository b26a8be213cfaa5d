"""The interface between the scheduler and a worker pool: tasks, events and the `Pool` protocol."""

import datetime
from typing import Protocol

from msgspec import Struct

from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import Options, Parameter, TableUse
from jobdsl.scheduling.states import Failure, State


class Task(Struct, omit_defaults=True, gc=False):
    """One attempt at a run, with all that a worker needs besides the program."""

    number: int
    attempt: int
    id: str
    name: str
    description: str
    options: Options
    date: datetime.date
    # Authenticates this run's requests to the host.
    token: str
    role: str = "body"
    slot: int | None = None
    # Added to the real time: `clock_shift` in the log and the record, and `now_shift` on top of it for the body.
    clock_shift: int = 0
    now_shift: int = 0
    arguments: tuple[bytes, ...] = ()
    parameters: dict[str, Parameter] = {}
    # The same for all items of one `map` call, which may share a process. Otherwise 0.
    group: int = 0


class Event(Struct, tag=True, omit_defaults=True, gc=False):
    """An event of one `attempt` at the run `number`. Subclass and field names are stored in ledgers."""

    number: int
    attempt: int


class Started(Event):
    """The task started at the instant `at` on `machine`."""

    at: int
    machine: str


class Halted(Event):
    """A run that was requested to pause has reached a safe point."""


class Returned(Event):
    """The task has not started and never will, so it can be dispatched again.

    It may follow Started, which a pool also reports for a task that cannot be revoked and may have started.
    """


class Ended(Event):
    """The task ended. `forced` marks an outcome that the pool decided, which is not yet in the run's log."""

    state: State
    at: int | None = None
    error: str = ""
    failure: Failure | None = None
    forced: bool = False
    has_value: bool = False
    value: bytes | None = None
    summary: str = ""
    read_date: bool = False
    tables: tuple[TableUse, ...] = ()
    results_read: tuple[str, ...] = ()
    packages: dict[str, str] = {}
    git_commit: str = ""
    git_dirty: bool = False
    module_hashes: dict[str, str] = {}
    peak_memory: int | None = None
    cpu_seconds: float | None = None


class Pool(Protocol):
    """A pool starts each task at most once. Its first poll reports the tasks that an earlier host's pool started."""

    @property
    def error_message(self) -> str:
        """Why runs cannot start, for `jobdsl status`, or an empty string."""

    def get_capacity(self) -> int:
        """Return the maximum number of concurrent runs."""

    def list_occupants(self) -> list[int]:
        """Return a run number for each occupied worker."""

    def start(self, program: Program, tasks: list[Task]) -> None:
        """Run `tasks` of `program` in sequence on one worker. Any that would wait long are reported as Returned."""

    def prepare(self, program: Program, runs: int) -> None:
        """Hint that `runs` runs of `program` are about to start."""

    def poll(self) -> list[Event]:
        """Return the events since the last poll, without blocking."""

    def revoke(self, number: int) -> None:
        """Try to take back the task of run `number`. By the next poll it is either Started or Returned."""

    def abort(self, number: int, reason: str) -> None:
        """Kill the started task of run `number` with `reason`. By the next poll it has Ended."""

    def pause(self, number: int) -> None:
        """Request that run `number` pause at its next safe point, where it is reported as Halted."""

    def resume(self, number: int) -> None:
        """Resume run `number` after a request to pause."""

    def acknowledge(self) -> None:
        """Acknowledge that all events polled so far are committed, so that the pool may discard them."""

    def get_poll_timeout(self) -> float | None:
        """Return the seconds until a poll is due even if `fileno` is not readable, or None."""

    def fileno(self) -> int:
        """Return a descriptor that becomes readable when there are events to poll."""

    def close(self) -> None:
        """Release the workers. Runs in progress continue."""
