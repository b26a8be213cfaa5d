"""The process of a debugging session: runs the body, and opens a debugger where it fails."""

import bdb
import builtins
import os
import pdb
import sys
import traceback
from pathlib import Path
from types import TracebackType

import msgspec

from jobdsl.api import execution as executions
from jobdsl.home import Home
from jobdsl.pickling.sources import is_user_file
from jobdsl.scheduling.programs import Program
from jobdsl.serialization import format_packed
from jobdsl.workers.debugging.execution import DebugExecution
from jobdsl.workers.debugging.plan import PROMPT_DELIMITER, DebugPlan
from jobdsl.workers.debugging.recorded_sources import substitute_sources
from jobdsl.workers.processes import get_search_paths
from jobdsl.workers.result_checks import check_run_value
from jobdsl.workers.runner import import_body_module
from jobdsl.workers.tracebacks import format_exception


def main(plan_path: str) -> None:
    """Carry out the `DebugPlan` at `plan_path`, print the body's value, and exit with 1 if it fails."""
    plan = msgspec.msgpack.decode(Path(plan_path).read_bytes(), type=DebugPlan)
    program = plan.target.program
    del sys.argv[1:]
    os.chdir(program.environment.directory)
    sys.path[:] = get_search_paths(program.environment)[1]
    if plan.sources:
        substitute_sources(plan.sources)
    if plan.relays_input:
        builtins.input = _request_input
    executions.current = execution = DebugExecution(plan, Home.find())
    try:
        packed = _run_body(program, execution)
        if packed is not None:
            print(format_packed(packed))
        if execution.task.options.check or program.check:
            check_run_value(program, packed, execution)
    except BaseException as error:
        if not _is_debugger_exit(error):
            sys.stdout.flush()
            print(format_exception(error), file=sys.stderr)
            _open_debugger(error, execution)
        sys.exit(1)
    finally:
        execution.close_sandbox()


def _run_body(program: Program, execution: DebugExecution) -> bytes | None:
    try:
        if program.body.is_notebook:
            from jobdsl.workers.debugging.notebook import run_notebook

            return run_notebook(program.body, execution)
        packed: bytes | None = import_body_module(program.body, "").run(program.body, execution)
    except SystemExit as error:
        if error.code not in (0, None):
            raise
        return None
    return packed


def _is_debugger_exit(error: BaseException) -> bool:
    """Return whether `error` was raised by pdb's command `quit`, at a breakpoint."""
    *_, (innermost_frame, _) = traceback.walk_tb(error.__traceback__)
    return isinstance(error, bdb.BdbQuit) or (isinstance(error, SystemExit) and innermost_frame.f_globals is vars(pdb))


def _open_debugger(error: BaseException, execution: DebugExecution) -> None:
    """Open the debugger for the language in which `error` was raised, unless no code of the user was running."""
    if "jobdsl.lang" in sys.modules:
        from jobdsl.workers.debugging.script_debugger import ScriptDebugger, list_script_frames

        if frames := list_script_frames(error):
            ScriptDebugger(frames, execution.session.interpreter).run()
            return
    # A failed check has the exception of its function as its cause.
    for exception in filter(None, (error, error.__cause__)):
        if user_traceback := _trim_traceback(exception):
            pdb.post_mortem(user_traceback)
            return


def _trim_traceback(error: BaseException) -> TracebackType | None:
    """Return the traceback of `error` from the first to the last frame of the user's code, or None if it has none."""
    entries = list(traceback.walk_tb(error.__traceback__))
    indices = [index for index, (frame, _) in enumerate(entries) if is_user_file(frame.f_code.co_filename)]
    trimmed = None
    for frame, line_number in reversed(entries[indices[0] : indices[-1] + 1] if indices else []):
        trimmed = TracebackType(trimmed, frame, -1, line_number)
    return trimmed


def _request_input(prompt: object = "", /) -> str:
    """Replace `input`: send `prompt` to the launcher, and return its reply."""
    os.write(1, f"{PROMPT_DELIMITER}{prompt}{PROMPT_DELIMITER}".encode())
    if not (line := sys.stdin.readline()):
        raise EOFError
    return line.removesuffix("\n")
