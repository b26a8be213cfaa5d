"""Runs a script, Python or shell file, which is read again for each run."""

import functools
import importlib.util
import os
import sys
from pathlib import Path

from jobdsl.api.execution import Execution
from jobdsl.api.parameters.text import format_arguments
from jobdsl.errors import Error
from jobdsl.redaction import find_secrets, mask_passwords, mask_secrets
from jobdsl.scheduling.programs import Body
from jobdsl.serialization import pack_script
from jobdsl.workers.bodies import pack_run_value
from jobdsl.workers.bodies.main_module import Namespace, create_main_namespace, share_with_children
from jobdsl.workers.bodies.python_source import PythonProgram


def run(body: Body, execution: Execution) -> bytes | None:
    """Run the file of `body` and return its packed value. Notebooks, and files with `kernel`, use `notebook.py`."""
    path = get_runnable_path(body, execution)
    if body.runs_in_shell:
        _run_shell_file(path, execution)
        return None
    return (_run_script if body.is_script else _run_python)(path, execution)


def get_runnable_path(body: Body, execution: Execution) -> Path:
    """Return the path of `body`. Raise `Error` if the file is missing or cannot take the run's arguments."""
    path = Path(os.fsdecode(body.code))
    if not path.is_file():
        raise Error(f"The job's file, {path}, does not exist.")
    if execution.task.arguments and not body.takes_argv:
        raise Error(f"{path.name} takes parameters by name and no arguments.")
    return path


def warm_up(body: Body) -> None:
    """Load the language before a run, if `body` is a script file."""
    if body.is_script:
        from jobdsl.workers.bodies import script

        script.warm_up(body)


def _run_shell_file(path: Path, execution: Execution) -> None:
    from jobdsl.workers.bodies.command import run_shell_file

    source = path.read_text(encoding="utf-8", errors="replace")
    save_run_source(source, execution)
    run_shell_file(str(path), source, execution)


def _run_script(path: Path, execution: Execution) -> bytes | None:
    from jobdsl.lang import read_script
    from jobdsl.workers.bodies.script import apply_script_parameters

    interpreter = execution.session.interpreter
    source = read_script(path)
    save_run_source(source, execution)
    with interpreter.context.activate():
        source, parameters = apply_script_parameters(source, str(path), execution)
        interpreter.variables.update(parameters)
        return pack_run_value(interpreter.run(source, str(path)), pack_script)


def _run_python(path: Path, execution: Execution) -> bytes | None:
    """Run `path` as `python FILE` does, and return its packed value."""
    sys.path.insert(0, str(path.resolve().parent))
    sys.argv[:] = [str(path), *format_arguments(execution.task.arguments)]
    source = importlib.util.decode_source(path.read_bytes())
    main = create_main_namespace()
    save_run_source(source, execution)
    main["__file__"] = str(path)
    program = PythonProgram.from_source(source, str(path), execution)
    # A spawned child would otherwise run the file with its defaults.
    if program.parameters:
        share_with_children(main, lambda: functools.partial(_run_in_child, program))
    return program.run(main, execution)


def _run_in_child(program: PythonProgram, main: Namespace) -> None:
    main["__file__"] = program.filename
    program.evaluate(main)


def save_run_source(source: str, execution: Execution) -> None:
    """Store the redacted `source` with the run, since the file may change later."""
    if execution.task.role == "body":
        masked = mask_secrets(mask_passwords(source), find_secrets(os.environ))
        execution.channel.save_file(execution.task, ".source", masked.encode(errors="replace"), False)
