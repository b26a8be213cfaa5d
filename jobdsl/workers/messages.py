"""The messages between a template and its child processes, which are sent as frames on a socket."""

import contextlib
from pathlib import Path

from msgspec import Struct, msgpack

from jobdsl.home import Home
from jobdsl.scheduling.pool import Ended, Task
from jobdsl.scheduling.programs import Program
from jobdsl.system_resources import get_pid_namespace


class Setup(Struct, array_like=True, gc=False):
    """How to run a program. `path` is its `sys.path`. `shadowed_modules` are the template's that user files shadow."""

    program: Program
    path: list[str]
    runs_python: bool
    shadowed_modules: list[str]


class DelegatedTasks(Struct, array_like=True, gc=False):
    """Tasks that a shared child claims and records itself, from `offset` in the ledger, while it has no output."""

    tasks: list[Task]
    ledger: str
    offset: int


class Assignment(Struct, array_like=True, gc=False):
    """Runs `task` or `followers`, or with neither, warms up. `setup` is None if it is unchanged or unknown."""

    task: Task | None
    setup: Setup | None
    # Whether the process waits for another assignment, and whether one follows immediately.
    is_shared: bool
    has_next: bool
    followers: DelegatedTasks | None = None


class Ready(Struct, tag=True, array_like=True, gc=False):
    """The child leads its own process group, and can be signalled."""


class PauseChanged(Struct, tag=True, array_like=True, gc=False):
    """The run has paused or resumed."""

    is_paused: bool


class Completion(Struct, tag=True, array_like=True, gc=False):
    """The body has ended. So has the run, unless `shuts_down`, in which case interpreter shutdown follows.

    After `DelegatedTasks`, `offset` is the end of the child's ledger entries, and `outcome` is None if it recorded all.
    """

    outcome: Ended | None
    is_reusable: bool
    shuts_down: bool
    offset: int = 0
    # Whether its runs since the last report may have started a process.
    has_subprocesses: bool = False
    # The total of its runs so far.
    cpu_seconds: float = 0.0


FromChild = Ready | PauseChanged | Completion


def get_report_path(home: Home, pid: int) -> Path:
    """Return the file to which the child `pid` writes its `Completion` if the body has closed the socket."""
    return home.runtime / f"{get_pid_namespace()}-{pid}.report"


def pop_report_file(home: Home, pid: int, task: Task) -> Completion | None:
    """Delete the report file of the exited child `pid`, and return its report if that is about `task`."""
    path = get_report_path(home, pid)
    with contextlib.suppress(OSError, ValueError):
        encoded = path.read_bytes()
        path.unlink()
        report = msgpack.decode(encoded, type=Completion)
        if report.outcome and (report.outcome.number, report.outcome.attempt) == (task.number, task.attempt):
            return report
    return None
