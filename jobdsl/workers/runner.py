"""Inside a run's process: runs the body, converts its result or exception to an outcome, and exits."""

import _thread
import contextlib
import errno
import faulthandler
import fcntl
import functools
import gc
import importlib
import io
import os
import pickle
import resource
import sys
import time
from datetime import date
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import msgspec

from jobdsl.api import execution as executions
from jobdsl.api.execution import Execution, HomeChannel, RunFailure
from jobdsl.api.input_recorder import InputRecorder
from jobdsl.environment import RUN_VARIABLE, Environment
from jobdsl.home import Home
from jobdsl.host.pause_lock import get_pause_lock_path
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import encode_frame
from jobdsl.redaction import find_secrets, mask_secrets
from jobdsl.scheduling.pool import Ended, Task
from jobdsl.scheduling.programs import Body, Program
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.states import Failure, State
from jobdsl.serialization import format_packed, pack, pack_result
from jobdsl.workers import shutdown
from jobdsl.workers.descriptors import GuardedDescriptor
from jobdsl.workers.imports import PackageVersions, unload_modules
from jobdsl.workers.ledger import Ledger
from jobdsl.workers.log import encode_log_message, encode_secret_marker
from jobdsl.workers.matplotlib_capture import install_pyplot_hook
from jobdsl.workers.messages import Assignment, Completion, DelegatedTasks, Ready, Setup
from jobdsl.workers.pause import Pauser
from jobdsl.workers.preload import NOTEBOOK_CLIENT_MODULE, needs_kernel
from jobdsl.workers.processes import has_others_in_group
from jobdsl.workers.project_modules import install_import_hook
from jobdsl.workers.provenance import ProvenanceRecorder
from jobdsl.workers.recorder import Recorder
from jobdsl.workers.result_checks import check_run_value
from jobdsl.workers.template_link import TemplateLink, decode_assignment
from jobdsl.workers.tracebacks import format_exception
from jobdsl.workers.usage import UsageMeter

MAX_VALUE_BYTES = 2 * 2**30
INLINE_VALUE_BYTES = 512
_MAX_SUMMARY_LENGTH = 2_000
_MAX_SUMMARIZED_BYTES = 100 * 2**20
_SPECIALIZATION_RUN_COUNT = 10
# Freeing a process's memory competes for a CPU with the delivery of its outcome, so the exit is delayed.
_EXIT_DELAY_SECONDS = 0.001
# How long a value that cannot be written is retried, and at what interval.
STORE_TIMEOUT_SECONDS = 60.0
_STORE_RETRY_SECONDS = 0.5
_TRANSIENT_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.EMFILE, errno.ENFILE)
_putenv = os.putenv
_RUN_VARIABLE = RUN_VARIABLE.encode()
_READY = encode_frame(Ready())


class Runner:
    """Runs assignments. The template creates one, and each forked child calls `serve` on its copy."""

    # The setup of the latest assignment that had one.
    _setup: Setup

    def __init__(self, home: Home) -> None:
        self._versions = PackageVersions()
        self._provenance = ProvenanceRecorder()
        self._channel = HomeChannel(home)
        self._link = TemplateLink(home)
        self._pauser = Pauser(self._is_pause_requested, self._await_writers, self._link.send_pause_state)
        self._meter = UsageMeter()
        # Whether a run since the last report may have started a process.
        self._has_subprocesses = False
        self._pid = os.getpid()
        self._has_run_python = False
        del sys.argv[1:]
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace", line_buffering=True)
        faulthandler.enable(2)
        install_import_hook()
        install_pyplot_hook()

    def freeze(self) -> None:
        """Warm up and freeze the heap. Call this in the template after any import."""
        for _ in range(_SPECIALIZATION_RUN_COUNT):
            self._link.warm_up(encode_frame(msgspec.Raw(_encode_empty_assignment())), self._run_empty_body())
            self._channel.home.get_run_file("run-1", ".object")
        self._versions.update()
        self._versions.has_new_library = False
        self._meter = UsageMeter()
        self._has_subprocesses = False
        # A garbage collection in the child would otherwise copy every page.
        gc.freeze()

    def serve(self, template: int, output: int) -> NoReturn:
        """Run the assignments from the socket `template`, with stdout and stderr redirected to `output`."""
        self._pid = os.getpid()
        os.setpgid(0, 0)
        self._link.connect(template, output)
        if generator := sys.modules.get("numpy.random"):
            generator.seed()  # Python does the same for `random`.
        gc.freeze()
        assignment = self._link.receive_assignment(_READY)
        if assignment is None:
            os._exit(0)
        while assignment:
            if assignment.setup:
                self._setup = assignment.setup
            if assignment.followers:
                reply = encode_frame(self._run_followers(assignment.followers))
            elif assignment.task:
                execution, outcome = self._run(assignment.task, self._setup)
                is_reusable = assignment.is_shared and self._is_reusable(outcome, assignment.has_next)
                reply = encode_frame(self._report_outcome(execution, outcome, is_reusable))
            else:
                self._warm_up(assignment.setup)
                self._meter.measure(Ended(0, 0, State.FINISHED))
                reply = b""
            assignment = self._link.receive_assignment(reply)
        shutdown.finish_program()
        self._exit_process(None)

    def _run_followers(self, followers: DelegatedTasks) -> Completion:
        """Run and record `followers` while they succeed without output. Report the first that does not, or the last."""
        secrets = find_secrets(os.environ)
        last_task = followers.tasks[-1]
        unrecorded = None
        # If the disk is full, the template gets the same error next.
        with contextlib.suppress(OSError):
            ledger = Ledger.open(followers.ledger, create=False)
            with contextlib.closing(GuardedDescriptor(ledger.descriptor)) as ledger_guard:
                recorder = Recorder(self._channel.home, ledger, followers.offset)
                for task in followers.tasks:
                    if not recorder.claim(task, self._pid, self._meter.cpu_seconds):
                        break
                    with contextlib.closing(recorder.start_log(task, secrets)) as log:
                        execution, outcome = self._run(task, self._setup)
                        has_next = task is not last_task
                        is_reusable = ledger_guard.is_intact() and self._is_reusable(outcome, has_next)
                        unrecorded = execution, outcome, is_reusable, recorder.offset
                        is_success = is_reusable and outcome.state is State.FINISHED and not execution.charts
                        if not (is_success and has_next and log.flush()):
                            break
                        # The order matters: the template appends a fence to the ledger before it reads any output.
                        if self._link.has_unread_output() or ledger.size != recorder.offset:
                            break
                        recorder.finish(task, self._finalize_outcome(execution, outcome), log)
                        unrecorded = None
                        self._meter.reset_peak()
        return self._report_outcome(*unrecorded) if unrecorded else self._build_report(None, is_reusable=True)

    def _report_outcome(self, execution: Execution, outcome: Ended, is_reusable: bool, offset: int = 0) -> Completion:
        """Return the report for `outcome`. Unless `is_reusable`, send it and exit instead of returning."""
        if not is_reusable:
            shutdown.finish_program()
            self._exit_process(self._finalize_outcome(execution, outcome))
        report = self._build_report(self._finalize_outcome(execution, outcome), is_reusable=True)
        report.offset = offset
        self._meter.reset_peak()
        return report

    def _build_report(self, outcome: Ended | None, is_reusable: bool, shuts_down: bool = False) -> Completion:
        has_subprocesses = self._meter.poll_subprocesses() or self._has_subprocesses
        self._has_subprocesses = False
        return Completion(outcome, is_reusable, shuts_down, 0, has_subprocesses, self._meter.cpu_seconds)

    def _warm_up(self, setup: Setup | None) -> None:
        if setup is None:
            self._run_empty_body()
            return
        # The run itself reports any error.
        with contextlib.suppress(Exception):
            importlib.import_module("jobdsl.api.session")
            import_body_module(setup.program.body, "").warm_up(setup.program.body)

    def _run_empty_body(self) -> Completion:
        """Run an empty body, which leaves no state for the next run, and return its report.

        Most of a small run's time is spent copying the pages that it writes. In a template, this fills Python's caches
        once for all children. In an idle child, it copies the pages before a run needs them.
        """
        empty = decode_assignment(_encode_empty_assignment())
        assert empty.task and empty.setup
        empty.setup.path = sys.path
        execution, outcome = self._run(empty.task, empty.setup)
        shutdown.flush_files()
        encode_frame(report := self._build_report(self._finalize_outcome(execution, outcome), is_reusable=False))
        executions.current = None
        self._has_run_python = False
        return report

    def _run(self, task: Task, setup: Setup) -> tuple[Execution, Ended]:
        program = setup.program
        outcome = Ended(task.number, task.attempt, State.FINISHED)
        inputs = InputRecorder(self._channel.home, task.token, self._pid)
        execution = Execution(
            task, self._channel, self._write_message, self._pauser.defer_pause, inputs, program.environment
        )
        executions.current = execution
        self._pauser.handle_pending_request()
        try:
            self._apply_environment(setup, task)
            self._provenance.start(execution, program)
            packed = self._evaluate(program, execution)
            self._store_value(packed, task, outcome)
            if task.role == "body" and (task.options.check or program.check):
                check_run_value(program, packed, execution)
        except BaseException as error:
            if os.getpid() != self._pid:
                # A process that the body forked has returned here. It exits as in plain Python, with no report.
                sys.exit(error.code if isinstance(error, SystemExit) else format_exception(error))
            failed = error if isinstance(error, RunFailure) else RunFailure(Failure.BODY, format_exception(error))
            outcome.error = str(failed).encode(errors="replace").decode()
            outcome.state = State.ERROR
            outcome.failure = failed.failure
        return execution, outcome

    def _apply_environment(self, setup: Setup, task: Task) -> None:
        """Apply the working directory and `sys.path` of `setup`. Later items of a map inherit the previous item's."""
        os.environb[_RUN_VARIABLE] = task.token.encode()
        if self._has_run_python:
            return
        program = setup.program
        directory = program.environment.directory
        try:
            os.chdir(directory)
        except OSError as error:
            error_message = f"The job's working directory, {directory}, is missing or inaccessible ({error.strerror})."
            raise RunFailure(Failure.ENVIRONMENT, error_message) from error
        sys.path[:] = setup.path
        if setup.shadowed_modules:
            unload_modules(setup.shadowed_modules)
        if setup.runs_python:
            self._has_run_python = True
            vars(os).update(putenv=self._put_variable)

    def _evaluate(self, program: Program, execution: Execution) -> bytes | None:
        module = import_body_module(program.body, execution.task.options.kernel)
        try:
            packed: bytes | None = module.run(program.body, execution)
        except SystemExit as error:
            if os.getpid() != self._pid or error.code not in (0, None):
                raise
            return None
        if os.getpid() != self._pid:
            sys.exit()
        return packed

    def _store_value(self, packed: bytes | None, task: Task, outcome: Ended) -> None:
        if packed is None or task.role != "body":
            return
        if len(packed) > MAX_VALUE_BYTES:
            message = f"The job's value has {len(packed):,} bytes, which is over the limit of 2 GB."
            raise RunFailure(Failure.VALUE, f"{message} Write it to a file or a stored table.")
        is_small = len(packed) <= INLINE_VALUE_BYTES
        self._write_value_file(packed, task, is_small)
        outcome.has_value = True
        outcome.value = packed if is_small else None
        if task.options.topic or task.options.email:
            outcome.summary = mask_secrets(_summarize_value(packed), find_secrets(os.environ))[:_MAX_SUMMARY_LENGTH]

    def _write_value_file(self, packed: bytes, task: Task, is_small: bool) -> None:
        """Write `packed`, retrying after transient errors. A small value needs no file, since the outcome has it."""
        deadline = time.monotonic() + STORE_TIMEOUT_SECONDS
        while True:
            try:
                self._channel.save_file(task, ".object", packed, sync=not is_small)
                return
            except OSError as error:
                with contextlib.suppress(OSError):
                    Path(self._channel.home.get_run_file(task.id, ".object")).unlink()
                if is_small:
                    return
                if error.errno not in _TRANSIENT_ERRORS or time.monotonic() > deadline:
                    raise RunFailure(Failure.VALUE, f"The job's value cannot be stored: {error.strerror}.") from error
                if error.errno == errno.EMFILE:  # The body has used every descriptor that the soft limit allows.
                    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
                    with contextlib.suppress(ValueError):
                        resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit + 1, hard_limit))
            time.sleep(_STORE_RETRY_SECONDS)

    def _is_reusable(self, outcome: Ended, has_next: bool) -> bool:
        """Return whether the process can take another run after `outcome`. Nothing this run started may overlap it."""
        shutdown.flush_output()
        if not self._link.is_intact():
            return False
        # The template kills the processes of a failed run only if this one exits.
        has_failed = outcome.state is not State.FINISHED
        if (has_failed or not self._setup.runs_python) and self._meter.poll_subprocesses():
            self._has_subprocesses = True
            if has_failed or has_others_in_group():
                return False
        if has_next or not self._setup.runs_python:
            return True
        shutdown.flush_files()
        return not shutdown.has_threads_to_join()

    def _exit_process(self, outcome: Ended | None) -> NoReturn:
        self._channel.close()
        has_finalizers = shutdown.flush_files()
        self._versions.update()
        # Interpreter shutdown takes ten times as long as a small run, so it is skipped if it has no work.
        if self._setup.runs_python and (has_finalizers or self._versions.has_new_library):
            if outcome:
                self._link.send_final_report(self._build_report(outcome, is_reusable=False, shuts_down=True))
            sys.exit()
        if is_single_threaded := not _thread._count():
            vars(sys.modules["__main__"]).clear()  # Objects of native libraries close their files.
        self._link.close_output()
        if outcome:
            self._link.send_final_report(self._build_report(outcome, is_reusable=False))
            if is_single_threaded:
                time.sleep(_EXIT_DELAY_SECONDS)
        os._exit(0)

    def _finalize_outcome(self, execution: Execution, outcome: Ended) -> Ended:
        """Return `outcome` with the data that the run's threads and exit handlers may have changed."""
        if execution.charts and execution.task.role == "body":
            try:
                self._channel.save_file(execution.task, ".charts", msgspec.msgpack.encode(execution.charts), False)
            except OSError as error:
                self._write_message(f"Note: the charts cannot be stored: {error.strerror}.")
        versions = self._versions.update()
        outcome.read_date = execution.has_read_date
        self._provenance.finish(execution, outcome)
        outcome.packages = execution.packages or versions
        self._meter.measure(outcome)
        return outcome

    def _write_message(self, message: str) -> None:
        shutdown.flush_output()
        self._link.write_to_log(encode_log_message(message).encode(errors="backslashreplace"))

    def _put_variable(self, name: str | bytes, value: str | bytes) -> None:
        """Call `os.putenv`, and mask `value` in the log if it is a secret, such as one from `load_dotenv`."""
        _putenv(name, value)
        if name != _RUN_VARIABLE and (marker := encode_secret_marker(os.fsdecode(name), os.fsdecode(value))):
            self._link.write_without_lock(marker)  # A forked process may have inherited the lock held.

    def _is_pause_requested(self) -> bool:
        execution = executions.current
        return execution is not None and os.getpid() == self._pid and self._channel.is_pause_requested(execution.task)

    def _await_writers(self) -> None:
        """Wait for the run's table writes to finish. None starts while a pause is requested."""
        assert executions.current
        path = get_pause_lock_path(self._channel.home, executions.current.task.number)
        with contextlib.suppress(OSError), path.open("rb") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)


def main(home_path: str, template: str, output: str, lock: str) -> None:
    """Serve as a run's process on platforms where forking is unsafe.

    `template`, `output` and `lock` are inherited file descriptors.
    """
    for descriptor in (template, lock):
        os.set_inheritable(int(descriptor), False)
    _ledger_lock = close_in_child(GuardedDescriptor(int(lock)))
    runner = Runner(Home(Path(home_path)))
    runner.freeze()
    runner.serve(int(template), int(output))


def import_body_module(body: Body, kernel: str) -> ModuleType:
    """Return the module that runs `body`, given the job's `kernel` option."""
    name = NOTEBOOK_CLIENT_MODULE if needs_kernel(body, kernel) else f"jobdsl.workers.bodies.{body.kind}"
    return sys.modules.get(name) or importlib.import_module(name)


@functools.cache
def _encode_empty_assignment() -> bytes:
    body = Body("python", pickle.dumps(_do_nothing), "")
    task = Task(0, 0, "", "", "", Options("UTC"), date.min, "", arguments=(pack(0),))
    setup = Setup(Program(body, Environment("", "/", (), ())), [], runs_python=True, shadowed_modules=[])
    return msgspec.msgpack.encode(Assignment(task, setup, is_shared=False, has_next=False))


def _do_nothing(argument: int) -> None:
    pack_result(argument)


def _summarize_value(packed: bytes) -> str:
    if len(packed) <= _MAX_SUMMARIZED_BYTES:
        with contextlib.suppress(Exception):
            return format_packed(packed)[: 2 * _MAX_SUMMARY_LENGTH].encode(errors="replace").decode()
    return f"A value of {len(packed):,} bytes."
