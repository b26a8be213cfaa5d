"""The host's side of one worker process."""

import contextlib
import errno
import os
import secrets
import signal
import socket
import time
from pathlib import Path

from jobdsl.api.input_recorder import get_spool_path
from jobdsl.environment import Environment, get_path_additions, resolve_interpreter
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.pause_lock import get_pause_flag_path, get_pause_lock_path
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.daemonize import spawn_detached
from jobdsl.ipc.protocol import encode_frame
from jobdsl.redaction import find_secrets, mask_secrets
from jobdsl.scheduling.pool import Ended, Event, Returned, Task
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.states import Failure, State
from jobdsl.system_resources import get_pid_namespace
from jobdsl.version import VERSION
from jobdsl.workers import processes
from jobdsl.workers.claimed_processes import find_claimed_process, list_run_processes
from jobdsl.workers.ledger import Batch, Claim, Ledger, PausedAt, ResumedAt, get_boot_id
from jobdsl.workers.ledger_links import link_ledger, unlink_ledger
from jobdsl.workers.process_tree import (
    ProcessInfo,
    kill_processes,
    list_processes,
    read_process,
    select_subtrees,
    signal_process,
)
from jobdsl.workers.usage import measure_memory, read_peak_bytes

_LAST_OUTPUT_BYTES = 2_000


class Worker:
    """A proxy for a worker. Without `spawn`, it represents an earlier host's worker, known only through its ledger."""

    def __init__(self, home: Home, path: Path) -> None:
        self._home = home
        self.path = path
        self.ledger = Ledger.open(path)
        self.environment: Environment | None = None
        self.pid: int | None = None
        # The program of its last batch, and the bodies that it declined because it has imported too much.
        self.program: Program | None = None
        self.declined_bodies: set[Body] = set()
        self.socket: socket.socket | None = None
        self.send_buffer = bytearray()
        self.is_busy = False
        self.changed_at = time.monotonic()
        self.unclaimed_tasks: dict[int, Task] = {}
        self.current_claim: Claim | None = None
        self.deadline: float | None = None
        self.is_killed = False
        self.next_stop_check_at = 0.0
        self._paused_at: float | None = None
        self._has_claimed = self._may_have_pause_flag = False
        self._boot_id = ""
        # The attempts, by run number, whose claims a power failure may have lost.
        self._uncertain_attempts: dict[int, int] = {}

    @classmethod
    def spawn(cls, home: Home, environment: Environment) -> Worker:
        """Start a template in `environment`, and return its proxy."""
        worker = cls(home, home.runtime / f"{secrets.token_hex(6)}.ledger")
        link_ledger(home, worker.path)
        worker.environment = environment
        try:
            worker.socket, worker_socket = socket.socketpair()
            close_in_child(worker.socket).setblocking(False)
            descriptors = worker_socket.fileno(), worker.ledger.descriptor
            with worker_socket, worker.path.with_suffix(".out").open("a+b") as output:
                python = resolve_interpreter(environment)
                before, after = get_path_additions(environment)
                arguments = home.path, worker.path, *descriptors
                command = processes.build_python_command(python, processes.TEMPLATE_MODULE, arguments, before + after)
                variables = dict(environment.variables)
                worker.pid = spawn_detached(
                    command, output=output, env=variables, pass_fds=descriptors, is_subreaper=True
                )
        except OSError:
            worker.remove()
            raise
        return worker

    def queue_batch(self, program: Program, tasks: list[Task]) -> None:
        """Queue a batch for the pool to send. A batch with no `tasks` only warms the worker up."""
        self.is_busy = True
        self.changed_at = time.monotonic()
        self.program = program
        self.unclaimed_tasks = {task.number: task for task in tasks}
        self.send_buffer += encode_frame(Batch(program, tasks, self.ledger.size))

    def read_events(self) -> list[Event]:
        """Return the ledger's new entries, and update this proxy from them."""
        events: list[Event] = []
        for entry in self.ledger.read():
            if isinstance(entry, Claim):
                self.unclaimed_tasks.pop(entry.number, None)
                if entry.boot:
                    self._boot_id = entry.boot
                    self._uncertain_attempts = {} if entry.boot == get_boot_id() else dict(entry.followers)
                self._uncertain_attempts.pop(entry.number, None)
                self.current_claim = entry
                self._has_claimed = True
                self._paused_at = None
                self.deadline = entry.timeout and entry.steady + entry.timeout
            elif self.current_claim is None or self.current_claim.number != entry.number:
                continue
            elif isinstance(entry, PausedAt):
                self._paused_at = entry.steady
                self._stop_group()
            elif isinstance(entry, ResumedAt):
                self.deadline = self.deadline and self.deadline + entry.steady - (self._paused_at or entry.steady)
                self._paused_at = None
            elif isinstance(entry, Returned):
                self.current_claim = None
            else:
                self._on_ended(self.current_claim, entry)
            events.append(entry)
        return events

    def revoke_unclaimed(self) -> list[Event]:
        """Revoke the tasks that have not started, and return the resulting events."""
        self.ledger.append_fence()
        return self.read_events() + self.release_unclaimed()

    def release_unclaimed(self) -> list[Event]:
        """Return a `Returned` event for each unclaimed task. Call this only when the worker can claim no more."""
        tasks, self.unclaimed_tasks = self.unclaimed_tasks.values(), {}
        return [Returned(task.number, task.attempt) for task in tasks]

    def end_current_task(self, state: State, error: str, failure: Failure | None = None) -> list[Event]:
        """Force the outcome of the current task to `state`, unless the worker records one first. Return the events."""
        if claim := self.current_claim:
            outcome = Ended(claim.number, claim.attempt, state, None, error, failure, forced=True)
            self._add_usage(claim, outcome)
            try:
                self.ledger.append(outcome)
            except OSError:
                return self._end_unrecorded(claim, outcome)
        return self.read_events() + self.release_unclaimed()

    @property
    def is_overdue(self) -> bool:
        """Whether the current task has run past its timeout. Paused time does not count."""
        claim = self.current_claim
        if not (claim and self.deadline and self._paused_at is None and time.monotonic() > self.deadline):
            return False
        # If the run's process has exited, its template is about to record the outcome, or is waiting for the disk.
        return not self._find_process(claim, claim.template) or bool(self._find_process(claim, claim.pid))

    @property
    def is_stopped(self) -> bool:
        """Whether a signal or a debugger has stopped the template that this host started."""
        process = read_process(self.pid) if self.pid else None
        return process is not None and process.is_stopped

    def continue_template(self) -> None:
        """Continue the template of the current task if it is stopped, since the task cannot end without it."""
        assert self.current_claim
        template = self._find_process(self.current_claim, self.current_claim.template)
        if template and template.is_stopped:
            signal_process(template.pid, signal.SIGCONT)

    def pause(self) -> None:
        """Request a pause of the current task."""
        assert self.current_claim
        self._may_have_pause_flag = True
        get_pause_flag_path(self._home, self.current_claim.number).touch()
        if self._can_signal(self.current_claim):
            signal_process(self.current_claim.pid, signal.SIGUSR1)

    def resume(self) -> None:
        """Resume the current task."""
        assert self.current_claim
        self._remove_pause_flag(self.current_claim.number)
        if self._can_signal(self.current_claim):
            processes.signal_group(self.current_claim.pid, signal.SIGCONT)

    def on_exit(self) -> list[Event]:
        """Return the events for the tasks of a worker that has exited."""
        if self.unclaimed_tasks:
            self.ledger.append_fence()  # Its child may still be running, and claim more.
        events = self.read_events()
        if self.current_claim:
            events += self.end_current_task(
                State.ERROR, f"{processes.describe_exit_status(None)}{self._read_last_output()}", Failure.DIED
            )
        # A worker that was killed, or that exited because its packages changed, has no output.
        elif self.environment and not self._has_claimed and (last_output := self._read_last_output()):
            python = self.environment.python
            error = f"A worker could not start with {python}.{last_output}"
            if "No module named 'jobdsl" in last_output:
                error = f"The job's environment, {python}, needs jobdsl {VERSION}. Install or upgrade it there."
            events += [make_start_failure(task, error) for task in self.unclaimed_tasks.values()]
            self.unclaimed_tasks = {}
        error = "The machine went down when the run was about to start, so it may have run."
        events += [
            Ended(*task, State.ERROR, None, error, Failure.DIED, forced=True)
            for task in self._uncertain_attempts.items()
        ]
        return events + self.release_unclaimed()

    def close(self) -> None:
        """Close the socket and the ledger. An idle worker then exits, and a busy one exits after its run."""
        if self.socket:
            self.socket.close()
        self.ledger.close()

    def remove(self) -> None:
        """Close the worker, and delete its ledger and output file."""
        self.close()
        unlink_ledger(self._home, self.path)
        for path in self.path.parent.glob(f"{self.path.stem}.*"):
            path.unlink(missing_ok=True)

    def _on_ended(self, claim: Claim, outcome: Ended) -> None:
        if outcome.forced:
            kill_processes(lambda: (process.pid for process in self._list_run_processes(claim)))
            self.is_killed = True
            get_pause_lock_path(self._home, claim.number).unlink(missing_ok=True)
            Path(get_spool_path(self._home, claim.number)).unlink(missing_ok=True)
        if self._may_have_pause_flag or (
            self.socket is None and get_pause_flag_path(self._home, claim.number).exists()
        ):
            self._remove_pause_flag(claim.number)
        self.current_claim = None

    def _end_unrecorded(self, claim: Claim, outcome: Ended) -> list[Event]:
        """End `claim` when the disk is full. The ledger cannot fence the worker's next claim, so kill it first."""
        if self.pid and self.ledger.is_locked():
            template_pid = self.pid
            kill_processes(lambda: [template_pid, *(process.pid for process in self._list_run_processes(claim))])
        elif self._can_signal(claim):
            raise OSError(errno.ENOSPC, "the end of a run that an earlier host started cannot be recorded")
        events = self.read_events()
        if self.current_claim is claim:
            self._on_ended(claim, outcome)
            events.append(outcome)
        return events + self.release_unclaimed()

    def _is_local(self, claim: Claim) -> bool:
        """Return whether the PIDs in `claim` are those of this machine and container. A home may be on a network disk.

        The host name is no evidence, because it can change.
        """
        return bool(self.pid) or (self._boot_id == get_boot_id() and claim.namespace in (0, get_pid_namespace()))

    def _can_signal(self, claim: Claim) -> bool:
        """Return whether the PID in `claim` still belongs to its run."""
        return self._is_local(claim) and self.ledger.is_locked()

    def _find_process(self, claim: Claim, pid: int) -> ProcessInfo | None:
        return find_claimed_process(claim, pid) if self._can_signal(claim) else None

    def _list_run_processes(self, claim: Claim) -> list[ProcessInfo]:
        if not self._is_local(claim):
            return []
        is_recent = bool(self.pid) or self.ledger.is_locked()
        # A live template holds the lock of its ledger, so this ledger is a copy, and the run belongs to another home.
        if not is_recent and find_claimed_process(claim, claim.template):
            return []
        return list_run_processes(claim, self.path, is_recent)

    def _add_usage(self, claim: Claim, outcome: Ended) -> None:
        """Set the usage in `outcome` from the processes of a run that is about to be killed."""
        if self._find_process(claim, claim.pid):
            run_processes = select_subtrees(list_processes(), [claim.pid])
            outcome.peak_memory = max([measure_memory(run_processes), *map(read_peak_bytes, run_processes)])
            cpu_seconds = sum(process.cpu_seconds for process in run_processes)
            outcome.cpu_seconds = max(cpu_seconds - claim.previous_cpu_seconds, 0.0)

    def _stop_group(self) -> None:
        """Stop the other threads and the children of a run that has paused at a safe point."""
        assert self.current_claim
        if get_pause_flag_path(self._home, self.current_claim.number).exists() and self._can_signal(self.current_claim):
            processes.signal_group(self.current_claim.pid, signal.SIGSTOP)

    def _remove_pause_flag(self, number: int) -> None:
        self._may_have_pause_flag = False
        get_pause_flag_path(self._home, number).unlink(missing_ok=True)

    def _read_last_output(self) -> str:
        with contextlib.suppress(FileNotFoundError, Error), self.path.with_suffix(".out").open("rb") as output:
            output.seek(max(0, output.seek(0, os.SEEK_END) - 2 * _LAST_OUTPUT_BYTES))
            if text := output.read().decode(errors="replace").strip():
                masked = mask_secrets(text, find_secrets(self._home.read_secrets()))
                return f" Its last output:\n{masked[-_LAST_OUTPUT_BYTES:]}"
        return ""


def make_start_failure(task: Task, error: str) -> Ended:
    """Return the outcome of a `task` that cannot start because of `error` in its environment."""
    return Ended(task.number, task.attempt, State.ERROR, None, error, Failure.ENVIRONMENT, forced=True)
