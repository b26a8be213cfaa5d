"""Runs a shell command or a `.sh` file. Its inputs are environment variables and arguments, never part of its text."""

import contextlib
import os
import signal
import subprocess
import tempfile

from jobdsl.api.execution import Execution, RunFailure
from jobdsl.api.parameters.text import format_arguments, format_variables
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import format_run_id
from jobdsl.scheduling.states import Failure

DEFAULT_SHELL = "/bin/sh"


def run(body: Body, execution: Execution) -> None:
    """Run the command in `body` for `execution`. It has no value."""
    shell = body.shell or DEFAULT_SHELL
    # The word after the command is the shell's $0.
    script_name = [shell] if execution.task.arguments else []
    _run_process([shell, "-c", os.fsdecode(body.code), *script_name], body.stdin, execution)


def run_shell_file(path: str, source: str, execution: Execution) -> None:
    """Run the file `path` with the interpreter on the `#!` line of its `source`. It need not be executable."""
    first_line = source.partition("\n")[0].strip()
    interpreter = first_line[2:].split(maxsplit=1) if first_line.startswith("#!") else []
    _run_process([*(interpreter or [DEFAULT_SHELL]), path], b"", execution)


def _run_process(argv: list[str], stdin: bytes, execution: Execution) -> None:
    """Run `argv` with the run's arguments. It writes to the log's pipe, so the template has its last output."""
    task = execution.task
    run_variables = {"RUN_DATE": execution.get_run_date().isoformat(), "RUN_ID": format_run_id(task.id, [task.name])}
    variables = {**os.environ, **run_variables, **format_variables(task.parameters)}
    with contextlib.ExitStack() as stack:
        # A file, because a write to a pipe would block while a background process held it without reading.
        input_file = stack.enter_context(tempfile.TemporaryFile()) if stdin else None
        if input_file:
            input_file.write(stdin)
            input_file.seek(0)
        try:
            status = subprocess.call(
                [*argv, *format_arguments(task.arguments)], env=variables, stdin=input_file or subprocess.DEVNULL
            )
        except OSError as error:
            raise RunFailure(Failure.ENVIRONMENT, f"The shell {argv[0]} cannot start: {error.strerror}.") from error
    if status > 0:
        raise RunFailure(Failure.BODY, f"The command exited with status {status}.")
    if status < 0:
        raise RunFailure(Failure.BODY, f"The command was killed by signal {-status} ({signal.strsignal(-status)}).")
