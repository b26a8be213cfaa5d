"""The call form of `%scheduleJob`: the script function's arguments, where a function may also be a Python function."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from jobdsl.api.builtins.common import JobOptionsBuiltin
from jobdsl.api.builtins.create import PythonFunction, define_schedule
from jobdsl.api.handles import JobHandle
from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.linker import Link, Namespace
from jobdsl.values.registry import load_builtins

_FUNCTION_NAME = "scheduleJob"


def schedule_from_line(interpreter: Interpreter, line: str, namespace: Mapping[str, Any]) -> JobHandle:
    """Evaluate `line` as the arguments of `scheduleJob`. Unlike that function, replace any job of the same name."""
    handles: list[JobHandle] = []

    @functools.wraps(define_schedule)
    def define_job(*arguments: Any, **options: Any) -> None:
        handles.append(define_schedule(*arguments, if_taken="replace", **options))

    functions = _find_python_functions(interpreter, line, namespace)
    call_interpreter = Interpreter(interpreter.context)
    call_interpreter.variables = interpreter.variables | {
        _FUNCTION_NAME: JobOptionsBuiltin([_FUNCTION_NAME], define_job)
    }
    call_interpreter.global_scope = interpreter.global_scope
    links = interpreter.namespace.links | {name: Link(function) for name, function in functions.items()}
    call_interpreter.namespace = Namespace(links=links, used=dict(interpreter.namespace.used))
    arguments = line.strip().removesuffix(";")
    is_enclosed = arguments.startswith("(") and arguments.endswith(")")
    call_interpreter.run(
        f"{_FUNCTION_NAME}{arguments}" if is_enclosed else f"{_FUNCTION_NAME}({arguments}\n)", "%scheduleJob"
    )
    if not handles:
        raise Error(f"%scheduleJob takes the arguments of {_FUNCTION_NAME}. See %scheduleJob? for help.")
    return handles[0]


def _find_python_functions(
    interpreter: Interpreter, line: str, namespace: Mapping[str, Any]
) -> dict[str, PythonFunction]:
    """Return the Python functions of `namespace` that `line` references.

    Script names take precedence. Only a function defined in the notebook itself shadows a built-in.
    """
    referenced_names = (
        set(re.findall(r"\w++(?!\s*[(=])", line)) - interpreter.variables.keys() - interpreter.functions.keys()
    )
    return {
        name: PythonFunction(name, namespace[name])
        for name in referenced_names
        if callable(namespace.get(name))
        and (name not in load_builtins() or getattr(namespace[name], "__module__", None) == namespace.get("__name__"))
    }
