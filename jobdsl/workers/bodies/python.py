"""Runs a Python callable."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from jobdsl.api.definition.parameter_checks import get_function_signature
from jobdsl.api.execution import Execution
from jobdsl.api.parameters.binding import RUN_DATE, bind_python_values, get_run_parameters
from jobdsl.errors import Error
from jobdsl.pickling import Unpickler
from jobdsl.pickling.legacy import declare_python
from jobdsl.pickling.restoring import bind_restored_names
from jobdsl.scheduling.programs import Body
from jobdsl.serialization import is_pickled, unpack
from jobdsl.workers.bodies import get_packed_arguments, pack_run_value
from jobdsl.workers.bodies.legacy_bytecode import RecompilingUnpickler, is_same_python
from jobdsl.workers.bodies.main_module import Namespace, create_main_namespace, share_with_children

# The items of one `map` call share their function, as they would in a loop.
_loaded: tuple[Body, Callable[..., Any]] | None = None


def run(body: Body, execution: Execution) -> bytes | None:
    """Load the function `body` into a new `__main__`, call it, and return its packed value."""
    global _loaded
    if _loaded is None or _loaded[0] is not body:
        main = create_main_namespace()
        share_with_children(main, lambda: functools.partial(_load_in_child, body.code, execution.task.arguments))
        _loaded = body, load_for_run(body.code, body, main, execution)
    return call_function(_loaded[1], execution)


def load_function(pickled: bytes, main: Namespace) -> Any:
    """Bind the captured globals of the `pickled` function or cell in `main`, and return the function."""
    return Unpickler(pickled, main).load()


def load_for_run(pickled: bytes, body: Body, main: Namespace, execution: Execution) -> Any:
    """Load `pickled` as `load_function` does, recompiling the bytecode of 0.1.0. An `Error` names `body`."""
    try:
        with declare_python(is_same_python(execution.environment)):
            return RecompilingUnpickler(pickled, main, body.source).load()
    except Exception as error:
        cause = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        raise Error(
            f"The {'cell' if body.is_python_cell else 'function'} {body.title} cannot be loaded: {cause}"
        ) from error


def call_function(function: Callable[..., Any], execution: Execution) -> bytes | None:
    """Call `function` with the run's arguments and parameters, and return its packed value."""
    with bind_restored_names(vars(sys.modules["__main__"])):
        with declare_python(is_same_python(execution.environment)):
            arguments = [unpack(packed) for packed in get_packed_arguments(execution)]
        parameters = _bind_parameters(function, len(arguments), execution)
    value = function(*arguments, **parameters)
    if isinstance(value, types.CoroutineType):
        import asyncio

        value = asyncio.run(value)
    return pack_run_value(value)


def _load_in_child(pickled: bytes, arguments: tuple[bytes, ...], main: Namespace) -> None:
    """Load the function, and also the `arguments`, which may contain functions and classes."""
    load_function(pickled, main)
    with bind_restored_names(main):
        for packed in filter(is_pickled, arguments):
            unpack(packed)


def _bind_parameters(function: Callable[..., Any], argument_count: int, execution: Execution) -> dict[str, Any]:
    """Return the keyword arguments for `function`, which also gets `argument_count` positional arguments."""
    # Most runs have no parameters, and `inspect.signature` is slow.
    is_undecorated = isinstance(function, types.FunctionType) and not hasattr(function, "__wrapped__")
    if is_undecorated and not execution.task.parameters and RUN_DATE not in function.__code__.co_varnames:
        return {}
    signature = get_function_signature(function)
    supplied_names = {*signature.positional_names[:argument_count], *getattr(function, "keywords", ())}
    parameters = get_run_parameters(execution, signature.defaults.keys() - supplied_names)
    return bind_python_values(parameters, signature.get_examples(parameters))
