"""Sets a run's parameters in its kernel, where the defaults are available, and formats them for the executed copy."""

import ast
import contextlib
import datetime
import json
from typing import Any

from jobdsl.api.parameters.binding import bind_python_values, bind_script_values
from jobdsl.scheduling.records import Parameter

_MAX_LITERAL_BYTES = 100_000


def set_python_parameter(variables: dict[str, Any], name: str, parameter: Parameter) -> str:
    """Set `variables[name]`, coercing a text `parameter` to its default's type. Return the assignment as source."""
    value = variables[name] = bind_python_values({name: parameter}, variables)[name]
    return format_python_assignment(name, value, parameter)


def format_python_assignment(name: str, value: Any, parameter: Parameter) -> str:
    """Return the assignment of `value` to `name` as Python source, or a comment if `value` has no literal."""
    if type(value) is datetime.date:
        return f"import datetime\n{name} = {value!r}"
    with contextlib.suppress(ValueError, SyntaxError, RecursionError, MemoryError):
        if len(parameter.packed) < _MAX_LITERAL_BYTES:
            return f"{name} = {ast.literal_eval(repr(value))!r}"
    return f"# {name} was given a {type(value).__name__}."


def set_script_parameter(variables: dict[str, Any], name: str, parameter: Parameter) -> str:
    """Set `variables[name]` in a script notebook, and return the assignment as script source."""
    from jobdsl.values import is_scalar, to_text, typestr

    value = variables[name] = bind_script_values({name: parameter}, variables)[name]
    if not is_scalar(value):
        return f"// {name} was given a {typestr(value)}."
    return f"{name} = {json.dumps(value, ensure_ascii=False) if type(value) in (str, float) else to_text(value)}"
