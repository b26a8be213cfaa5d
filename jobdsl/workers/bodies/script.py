"""Runs a serialized script function."""

import contextlib
import re
from pathlib import Path
from typing import Any

from jobdsl.api.execution import Execution
from jobdsl.api.parameters.binding import bind_script_values
from jobdsl.api.parameters.script_statements import get_script_function_signature, list_script_statements
from jobdsl.api.parameters.statements import build_signature, find_defaults
from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.function_serialization import FrozenScript, deserialize_function
from jobdsl.scheduling.programs import Body
from jobdsl.serialization import pack_script, unpack_script
from jobdsl.syntax.parser import make_source
from jobdsl.values import Function
from jobdsl.values.registry import load_builtins
from jobdsl.workers.bodies import get_packed_arguments, pack_run_value


def run(body: Body, execution: Execution) -> bytes | None:
    """Deserialize the function in `body`, call it, and return its packed value."""
    interpreter = execution.session.interpreter
    with interpreter.context.activate():
        return call(deserialize_function(interpreter, body.code), execution)


def warm_up(body: Body) -> None:
    """Load the built-ins and the parser ahead of a run of `body`."""
    load_builtins()
    Interpreter().check("1")


def apply_script_parameters(source: str, filename: str, execution: Execution) -> tuple[str, dict[str, Any]]:
    """Return `source` without the defaults that the run's parameters override, and those parameters."""
    if not (parameters := execution.task.parameters):
        return source, {}
    source = make_source(source, filename).text
    statements = list_script_statements(source, filename)
    build_signature(statements, is_script=True).check_names(parameters, Path(filename).name)
    defaults = {}
    for name, statement in find_defaults(statements).items():
        if name in parameters:
            assignment = source[statement.start : statement.end]
            # Spaces preserve the locations of the remaining source.
            source = source[: statement.start] + re.sub(".", " ", assignment) + source[statement.end :]
            if parameters[name].is_text:
                # A default that depends on the script's other variables has no known type.
                with contextlib.suppress(Error):
                    defaults[name] = execution.session.interpreter.run(assignment.partition("=")[2])
    return source, bind_script_values(parameters, defaults)


def call(function: Function, execution: Execution) -> bytes | None:
    """Call `function` with the run's arguments and parameters, and return its packed value."""
    arguments = [unpack_script(packed) for packed in get_packed_arguments(execution)]
    if isinstance(function, FrozenScript):
        source, parameters = apply_script_parameters(function.source, function.filename, execution)
        function = FrozenScript(source, function.filename, function.functions)
    else:
        examples = get_script_function_signature(function).get_examples(execution.task.parameters)
        parameters = bind_script_values(execution.task.parameters, examples)
    return pack_run_value(execution.session.interpreter.call(function, *arguments, **parameters), pack_script)
