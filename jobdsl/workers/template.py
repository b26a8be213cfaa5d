"""A worker: the template process, from which the process of each run is forked.

    host -- batches --> template -- one task at a time --> child
                        (ledger, log)                      (the body, its value)

The template imports installed libraries and never runs user code. It claims each task in its ledger, sends it to a
preforked child, copies the child's output to the log, and records the outcome. Two kinds of child take more than one
task: the child for script bodies, which cannot reach Python's state, and the child of one `map` call. While such a
child's runs succeed without output, it records them itself, since waking the template for each would cost more than
the run. The template takes over at the first run that prints, fails or is slow.
A template declines a body if it has imported more than the body would, and exits if its packages have changed or a
Finished run has left a process running.
"""

import contextlib
import gc
import importlib
import io
import os
import signal
import socket
import sys
import time
from pathlib import Path

import msgspec

from jobdsl.environment import HOME_VARIABLE
from jobdsl.errors import Error
from jobdsl.home import Home, sync_directory
from jobdsl.host.pause_lock import get_pause_lock_path
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import FrameReader
from jobdsl.redaction import find_secrets
from jobdsl.scheduling.pool import Ended, Task
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.states import Failure, State
from jobdsl.serialization import is_pickled
from jobdsl.workers import ledger as ledgers
from jobdsl.workers import processes
from jobdsl.workers.child import Child, is_readable, reap_released_children, release_all_children, start_children
from jobdsl.workers.imports import FileWatcher, find_shadowed_modules, list_modules
from jobdsl.workers.ledger import Batch, Ledger, PausedAt, ResumedAt, lock_ledger
from jobdsl.workers.log import Log, flush_closed_logs
from jobdsl.workers.messages import Assignment, Completion, DelegatedTasks, Setup, pop_report_file
from jobdsl.workers.preload import KERNEL_MODULE, get_packed_values, select_preload_modules, uses_jobdsl
from jobdsl.workers.recorder import Recorder
from jobdsl.workers.runner import Runner, import_body_module
from jobdsl.workers.supervisor import LeftoverTracker, RunSupervisor
from jobdsl.workers.tracebacks import format_command_failure, format_process_death

_DELEGATION_TIMEOUT_MILLISECONDS = 50
# The child of a map is released when no further item has arrived for this long.
_IDLE_MILLISECONDS = 200
# A template that is idle for this long is not in a stream of runs.
_STREAM_GAP_MILLISECONDS = 1
_MAX_START_ATTEMPTS = 3
# How long an exiting template retries the logs that it could not write.
_LOG_FLUSH_TIMEOUT_SECONDS = 300.0
_MAX_IDLE_CHILDREN = 8
_IDLE_CHILDREN_FOR_FAST_RUNS = 3
_FAST_RUN_SECONDS = 0.008
# Keys of `Template._children`. The key of a map's child is the map's group number, which is positive.
_UNSHARED_KEY = 0
_SCRIPT_KEY = -1
_decode_batch = msgspec.msgpack.Decoder(Batch).decode


class _LeftoverProcessError(Exception):
    """An earlier run has left a process running, so the template must exit."""


def main(home_path: str, ledger_path: str, host_descriptor: str, ledger_descriptor: str) -> None:
    """Run batches from the host that started this process, until it disconnects from the socket `host_descriptor`."""
    host = close_in_child(socket.socket(fileno=int(host_descriptor)))
    home = Home(Path(home_path))
    try:
        Template(home, host, Ledger(int(ledger_descriptor)), Path(ledger_path)).serve()
    except ConnectionError, _LeftoverProcessError:
        pass
    except OSError:
        with contextlib.suppress(OSError):
            host.send(ledgers.SYSTEM_ERROR)
    host.close()
    release_all_children()
    flush_closed_logs(_LOG_FLUSH_TIMEOUT_SECONDS)
    os._exit(0)


class Template:
    """Receives batches from one host, and runs each task in a child process."""

    def __init__(self, home: Home, host: socket.socket, ledger: Ledger, ledger_path: Path) -> None:
        self._home = home
        self._host = host
        self._ledger = ledger
        self._file_watcher = FileWatcher()
        self._env_file_error = ""
        self._env_file_warnings = ""
        processes.reset_signals()
        processes.prefer_for_oom_kill()
        self._load_env_file()
        for descriptor in (host.fileno(), ledger.descriptor):
            os.set_inheritable(descriptor, False)
        self._lock = lock_ledger(ledger_path)
        close_in_child(ledger)
        # Otherwise a power failure could unlink the ledger and lose its claims.
        sync_directory(home.runtime)
        self._secrets = find_secrets(os.environ)
        self._runner = Runner(home)
        self._ledger_path = str(ledger_path)
        self._preloaded: frozenset[str] = frozenset()
        self._children: dict[int, Child] = {}
        self._idle_children: list[Child] = []
        self._library_directories = [entry for entry in sys.path if entry.endswith("-packages")]
        self._module_count = 0
        self._leftovers = LeftoverTracker()
        _clear_stderr()

    def serve(self) -> None:
        """Run batches until the installed packages change. Raise ConnectionError when the host disconnects."""
        frames = FrameReader()
        while True:
            batch = _decode_batch(frames.receive(self._host))
            if self._file_watcher.has_changes():
                return
            program, tasks = batch.program, batch.tasks
            start_time = time.monotonic()
            setup = self._prepare_setup(program, tasks)
            if setup:
                self._run_batch(setup, tasks, batch.offset)
            self._host.send(ledgers.DONE if setup else ledgers.DECLINED + ledgers.DONE)
            if setup and setup.runs_python and not (tasks and tasks[-1].group) and not self._idle_children:
                self._fork_ahead(
                    _IDLE_CHILDREN_FOR_FAST_RUNS if time.monotonic() - start_time < _FAST_RUN_SECONDS else 1
                )
            self._wait_for_host()

    def _load_env_file(self) -> None:
        """Load and watch the home's `env` file.

        Libraries read variables on import, so a change retires the template.
        """
        self._file_watcher.watch([self._home.env_file])
        variables = {HOME_VARIABLE: str(self._home.path)}
        try:
            with contextlib.redirect_stderr(io.StringIO()) as warnings:
                variables |= self._home.read_secrets()
            self._env_file_warnings = warnings.getvalue().strip()
        except Error as error:
            self._env_file_error = str(error)
        changed_names = [name for name, value in variables.items() if os.environ.get(name) != value]
        os.environ.update(variables)
        if any(name.startswith(("PYTHON", "LD_", "DYLD_", "LC_", "LANG")) for name in changed_names):
            os.execv(sys.executable, sys.orig_argv)  # These variables take effect only at interpreter startup.
        time.tzset()

    def _wait_for_host(self) -> None:
        while (
            flush_closed_logs()
            or reap_released_children()
            or max(self._children, default=0) > 0
            or self._leftovers.needs_scan
        ):
            if is_readable(self._host.fileno(), _IDLE_MILLISECONDS):
                return
            self._release_map_children()
            if self._leftovers.has_leftovers(()):
                raise _LeftoverProcessError

    def _notify_host(self, status: bytes) -> None:
        """Send `status` without blocking. If the host has exited, the next one reads the ledger."""
        with contextlib.suppress(OSError):
            self._host.send(status, socket.MSG_DONTWAIT)

    def _prepare_setup(self, program: Program, tasks: list[Task]) -> Setup | None:
        """Preload what `tasks` would import, and return their setup, or None if more than that is already imported."""
        body = program.body
        kernel = tasks[0].options.kernel if tasks else ""
        leading_directories, path = processes.get_search_paths(program.environment)
        if not _may_run_python(program, tasks):
            return Setup(program, path, runs_python=False, shadowed_modules=[])
        # The directories that precede the interpreter's default `sys.path` in the run.
        directories = [str(body.path.parent)] if body.path else []
        directories += leading_directories
        local_modules = list_modules(directories)
        modules = select_preload_modules(body, tasks, local_modules) if processes.can_fork() else frozenset()
        # A user module may shadow a dependency of these libraries.
        if modules and (local_modules - {"jobdsl"}) & list_modules(self._library_directories):
            modules = frozenset(name for name in modules if name.startswith("jobdsl."))
        # Matplotlib uses a different backend in a kernel.
        if not self._preloaded <= modules or (self._preloaded and KERNEL_MODULE in modules - self._preloaded):
            return None
        if modules != self._preloaded:
            self._preload(modules, program.environment.directory)
        if body.path or not body.is_script:
            import_body_module(body, kernel)
        if uses_jobdsl(body):
            importlib.import_module("jobdsl.api.session")
        if len(sys.modules) != self._module_count:
            while self._idle_children:
                self._idle_children.pop().release()
        return Setup(
            program,
            path,
            runs_python=True,
            shadowed_modules=find_shadowed_modules(local_modules & sys.modules.keys(), directories),
        )

    def _preload(self, modules: frozenset[str], directory: str) -> None:
        gc.disable()  # Imports make little garbage, and collecting it takes a tenth of their time.
        # The run's own import reports any error.
        with contextlib.suppress(OSError), contextlib.chdir(directory):
            for name in sorted(modules - self._preloaded, key=lambda name: not name.startswith("jobdsl")):
                with contextlib.suppress(Exception):
                    importlib.import_module(name)
            if matplotlib := sys.modules.get("matplotlib"):
                config_directory = Path(matplotlib.get_configdir())
                rc_files = [Path(directory, "matplotlibrc"), config_directory / "matplotlibrc"]
                self._file_watcher.watch([*rc_files, config_directory / "stylelib"])
        gc.enable()
        self._preloaded = modules
        _clear_stderr()

    def _run_batch(self, setup: Setup, tasks: list[Task], offset: int) -> None:
        if not tasks and not setup.runs_python:
            self._warm_up_scripts(setup)
        recorder = Recorder(self._home, self._ledger, offset, lambda: self._notify_host(ledgers.SYSTEM_ERROR))
        index = 0
        keys = [_get_child_key(setup, task) for task in tasks]
        while index < len(tasks):
            task, key = tasks[index], keys[index]
            child = self._acquire_child(key, len(tasks) - index)
            if self._leftovers.has_leftovers([child]):
                raise _LeftoverProcessError
            end = next((later for later in range(index + 1, len(tasks)) if keys[later] != key), len(tasks))
            if index and child.is_quiet and child.setup is setup and end > index + 1:
                index += self._delegate_tasks(child, tasks[index:end], recorder) - 1
                log = recorder.open_log(task := tasks[index], child.secrets)
            elif recorder.claim(task, child.pid, child.cpu_seconds, None if index else tasks[1:]):
                log = recorder.start_log(task, child.secrets or self._secrets)
                self._assign(
                    child, Assignment(task, setup, is_shared=key != _UNSHARED_KEY, has_next=end > index + 1), log
                )
            elif child.setup:
                self._children[key] = child
                return
            else:
                self._idle_children.append(child)
                return
            with contextlib.closing(log):
                if self._await_outcome(child, task, log, recorder):
                    self._children[key] = child
                else:
                    child.release()
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(get_pause_lock_path(self._home, task.number))  # noqa: PTH108
            index += 1

    def _delegate_tasks(self, child: Child, tasks: list[Task], recorder: Recorder) -> int:
        """Let a quiet `child` run `tasks` until it needs the template, and return how many it has claimed."""
        followers = DelegatedTasks(tasks, self._ledger_path, recorder.offset)
        child.send(Assignment(None, None, is_shared=True, has_next=False, followers=followers))
        child.await_output(_DELEGATION_TIMEOUT_MILLISECONDS)
        return recorder.revoke_unclaimed(tasks)

    def _assign(self, child: Child, assignment: Assignment, log: Log) -> None:
        if self._env_file_warnings:
            log.write(self._env_file_warnings)
        is_same_setup = child.setup is assignment.setup or child.setup == assignment.setup
        child.setup = assignment.setup
        if is_same_setup:
            assignment.setup = None
        if not self._env_file_error:
            child.send(assignment)

    def _warm_up_scripts(self, setup: Setup) -> None:
        if _SCRIPT_KEY not in self._children:
            child = self._children[_SCRIPT_KEY] = self._acquire_child(_SCRIPT_KEY)
            child.warm_up(setup)

    def _acquire_child(self, key: int, task_count: int = 1) -> Child:
        """Return the shared child for `key` if there is one, and otherwise an idle child. Fork if there is none."""
        if key not in self._children:
            self._release_map_children()
        for _ in range(_MAX_START_ATTEMPTS):
            if key not in self._children and not self._idle_children:
                self._fork(min(task_count, _MAX_IDLE_CHILDREN) if key == _UNSHARED_KEY else 1)
            child = self._children.pop(key, None) or self._idle_children.pop(0)
            if child.is_usable():
                return child
            child.release()
        raise OSError(f"no child process started in {_MAX_START_ATTEMPTS} attempts")

    def _fork_ahead(self, count: int) -> None:
        """Fork `count` idle children, after a pause that lets the host's response to the last run use the CPU."""
        if is_readable(self._host.fileno(), _STREAM_GAP_MILLISECONDS):
            return
        self._fork(count)
        if not is_readable(self._host.fileno(), _STREAM_GAP_MILLISECONDS):
            for idle_child in self._idle_children:
                idle_child.warm_up()

    def _fork(self, count: int) -> None:
        if len(sys.modules) != self._module_count:
            self._runner.freeze()
            self._module_count = len(sys.modules)
        reap_released_children()
        self._idle_children += start_children(count, self._runner, str(self._home.path), self._lock)

    def _release_map_children(self) -> None:
        for key in [key for key in self._children if key > 0]:
            self._children.pop(key).release()

    def _await_outcome(self, child: Child, task: Task, log: Log, recorder: Recorder) -> bool:
        """Log a started `task` and record its outcome. Return whether `child` can take another task."""

        def record_pause(is_paused: bool) -> None:
            recorder.append((PausedAt if is_paused else ResumedAt)(task.number, task.attempt, time.monotonic()))
            self._notify_host(ledgers.CHANGED)

        if self._env_file_error:
            failed = Ended(task.number, task.attempt, State.ERROR, None, self._env_file_error, Failure.ENVIRONMENT)
            recorder.finish(task, failed, log)
            return False
        supervisor = RunSupervisor(task, child, log, recorder)
        report = child.await_report(log, record_pause, supervisor.poll) or pop_report_file(self._home, child.pid, task)
        if report is None or report.has_subprocesses:
            self._leftovers.needs_scan = True
        if report and report.offset:
            recorder.offset = report.offset + len(ledgers.FENCE)
        if outcome := self._resolve_outcome(child, task, report, log):
            is_reported = report is not None and outcome is report.outcome
            supervisor.finalize_outcome(outcome, report if is_reported else None)
            # If the host killed the process, the outcome that the host recorded is final.
            if is_reported or not recorder.has_ended(task):
                recorder.finish(task, outcome, log)
        if report:
            child.cpu_seconds = report.cpu_seconds
        has_finished = outcome is not None and outcome.state is State.FINISHED
        child.is_quiet = has_finished and not (log.last_output or self._env_file_warnings) and processes.can_fork()
        return bool(report and report.is_reusable)

    def _resolve_outcome(self, child: Child, task: Task, report: Completion | None, log: Log) -> Ended | None:
        if report and (report.outcome is None or child.status != -signal.SIGKILL):
            if child.status:
                cause = processes.describe_exit_status(child.status, "process")
                log.write(f"Note: the body had ended and its files were flushed, but Python did not exit well. {cause}")
            outcome = report.outcome
            if outcome and outcome.failure is Failure.BODY and child.setup and child.setup.program.body.runs_in_shell:
                outcome.error = format_command_failure(outcome.error, log.last_output)
            return outcome
        if child.status == 0 and child.setup and _needs_only_exit_status(child.setup.program, task):
            log.write("Note: the program ended with os._exit or exec, so it has no value.")
            return Ended(task.number, task.attempt, State.FINISHED, read_date=True)
        error = format_process_death(processes.describe_exit_status(child.status), log.last_output)
        return Ended(task.number, task.attempt, State.ERROR, None, error, Failure.DIED)


def _clear_stderr() -> None:
    """Truncate stderr. If a worker exits before its first claim, the host reports its output as the startup error."""
    sys.stderr.flush()
    with contextlib.suppress(OSError):
        os.ftruncate(2, 0)


def _may_run_python(program: Program, tasks: list[Task]) -> bool:
    """Return whether `tasks` may run any user Python code, which includes loading a pickle."""
    if program.body.may_run_python or (program.check and program.check.may_run_python):
        return True
    return any(is_pickled(value) for task in tasks for value in get_packed_values(task))


def _needs_only_exit_status(program: Program, task: Task) -> bool:
    """Return whether `program` is a Python program and `task` has no check, so that any exit with status 0 succeeds."""
    return program.body.is_python_program and not (program.check or task.options.check or task.options.kernel)


def _get_child_key(setup: Setup, task: Task) -> int:
    if task.options.memory:
        return _UNSHARED_KEY  # The limit must not count the memory of earlier runs.
    if not setup.runs_python:
        return _SCRIPT_KEY
    return task.group if task.attempt == 1 and setup.program.body.is_python_function else _UNSHARED_KEY
