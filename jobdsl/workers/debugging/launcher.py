"""Prepares the sandbox of a debugging session, and starts and waits for its process."""

import codecs
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Iterator
from datetime import date
from pathlib import Path

import msgspec

from jobdsl.api.connection import Connection
from jobdsl.environment import resolve_interpreter
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.scheduling.debug_target import DebugTarget, GetDebugTarget
from jobdsl.simulation import build_sandbox_variables, copy_home
from jobdsl.triggers import parse_date
from jobdsl.workers.dask.file_transfer import apply_author_settings
from jobdsl.workers.debugging.plan import PROMPT_DELIMITER, DebugPlan
from jobdsl.workers.debugging.recorded_sources import load_recorded_sources
from jobdsl.workers.debugging.table_versions import restore_table_versions
from jobdsl.workers.processes import build_python_command, get_process_environment

_FOREGROUND_MODULE = "jobdsl.workers.debugging.foreground"
_TERMINAL_VARIABLES = ("TERM", "COLORTERM", "NO_COLOR", "PYTHONBREAKPOINT")
_HOST_CHECK_SECONDS = 1.0


def debug_job(session: Connection, name: str, day: date | str | None, as_run: bool, relays_input: bool) -> bool:
    """Repeat the run of `name` for `day`, by default its latest, in the foreground. Return whether it succeeded.

    With `as_run`, use the recorded source. With `relays_input`, as in a notebook, use `input` and `print` instead of
    this process's terminal.
    """
    target = session.request(GetDebugTarget(name, None if day is None else parse_date(day, "date"), as_run))
    _check_debuggable(target)
    run = target.run
    environment = target.program.environment
    source_home = apply_author_settings(session.home, target.program)
    sources = load_recorded_sources(session.home, target) if as_run else {}
    subject = f"{run.name} for {run.date}, which has not run" if run.started is None else run.public_id
    session.emit_warnings(
        f"Debugging {subject}, with the {'recorded' if as_run else 'present'} source. Stored tables are copies and "
        "nothing is sent or recorded, but `shell`, HTTP, other databases and file writes are real."
    )
    with copy_home(source_home) as sandbox, _keep_host_available(session):
        for problem in restore_table_versions(sandbox, run):
            if as_run:
                raise Error(f"{problem} Without --as-run, its latest version is used.")
            session.emit_warnings(f"{problem} Its latest version is used.")
        plan = DebugPlan(target, str(session.home.path), session.user_token, sources, relays_input)
        plan_path = sandbox.path / "debug-plan"
        plan_path.write_bytes(msgspec.msgpack.encode(plan))
        search_path = [*environment.path, *get_process_environment({}).path]
        command = build_python_command(resolve_interpreter(environment), _FOREGROUND_MODULE, [plan_path], search_path)
        variables = _build_variables(target, source_home, sandbox)
        try:
            return (_run_with_relay if relays_input else _run_in_terminal)(command, variables) == 0
        except (FileNotFoundError, PermissionError) as error:
            raise Error(f"The job's interpreter, {command[0]}, cannot be started: {error.strerror}.") from error


def _check_debuggable(target: DebugTarget) -> None:
    body = target.program.body
    name = target.run.name
    if not (body.kind in ("script", "python", "cell", "service") or body.suffix in (".py", ".dos", ".ipynb")):
        raise Error(f"'{name}' is a shell command, which has no debugger. Run it in a shell, with RUN_DATE set.")
    if kernel := target.run.options.kernel:
        raise Error(f"'{name}' runs in the kernel {kernel}, which cannot be debugged. Open it in that kernel instead.")
    if not Path(directory := target.program.environment.directory).is_dir():
        raise Error(f"The job's working directory, {directory}, is missing.")


def _build_variables(target: DebugTarget, source_home: Home, sandbox: Home) -> dict[str, str]:
    """Return the environment variables of a run of `target`, with those of this terminal and of `sandbox`."""
    return {
        **dict(target.program.environment.variables),
        **{name: os.environ[name] for name in _TERMINAL_VARIABLES if name in os.environ},
        **source_home.read_secrets(),
        **build_sandbox_variables(source_home, sandbox),
    }


@contextlib.contextmanager
def _keep_host_available(session: Connection) -> Iterator[None]:
    """Take over through `session` if the host exits, since a process in a sandbox must not host the real home."""
    is_finished = threading.Event()

    def poll_host() -> None:
        while not is_finished.wait(_HOST_CHECK_SECONDS):
            with contextlib.suppress(Error):
                session.status()

    threading.Thread(target=poll_host, daemon=True).start()
    try:
        yield
    finally:
        is_finished.set()


def _run_in_terminal(command: list[str], variables: dict[str, str]) -> int:
    """Run `command` on this process's streams, and return its exit status. Ctrl-C is left to the debugger."""
    previous_handler = signal.signal(signal.SIGINT, lambda number, frame: None)
    try:
        return subprocess.call(command, env=variables)
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _run_with_relay(command: list[str], variables: dict[str, str]) -> int:
    """Run `command`, print its output and answer its prompts with `input`. Return its exit status."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    with subprocess.Popen(
        command,
        env=variables | {"PYTHONUNBUFFERED": "1", "PYTHONIOENCODING": "utf-8"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        bufsize=0,
        start_new_session=True,
    ) as process:
        assert process.stdin and process.stdout
        try:
            while chunk := process.stdout.read(2**16):
                text = decoder.decode(chunk)
                # The process blocks after a prompt, which it writes atomically, so a prompt ends its chunk.
                if text.endswith(PROMPT_DELIMITER) and PROMPT_DELIMITER in text[:-1]:
                    output, _, prompt = text[:-1].rpartition(PROMPT_DELIMITER)
                    print(output, end="", flush=True)
                    try:
                        process.stdin.write(f"{input(prompt)}\n".encode())
                    except EOFError, NotImplementedError:  # The latter is from a front end without input.
                        process.stdin.close()
                else:
                    print(text, end="", flush=True)
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
