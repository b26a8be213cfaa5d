"""Finds the parameters that a body accepts, and rejects others when a job is created, edited or triggered."""

import ast
import contextlib
import importlib.util
import inspect
import keyword
import re
import sys
from annotationlib import Format
from collections.abc import Callable, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any

import msgspec
from msgspec.structs import replace

from jobdsl.api.connection import Connection
from jobdsl.api.definition.notebook_files import read_notebook
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.parameters.binding import bind_python_values, bind_script_values
from jobdsl.api.parameters.cells import CellProgram
from jobdsl.api.parameters.python_statements import list_python_statements
from jobdsl.api.parameters.statements import Signature, build_signature
from jobdsl.api.services import find_service
from jobdsl.errors import Error, Refused
from jobdsl.scheduling.programs import Body, Cell
from jobdsl.scheduling.records import Parameter
from jobdsl.scheduling.requests import GetDefinition
from jobdsl.serialization import is_pickled, pack, unpack

_MAX_STORED_DEFAULT_BYTES = 10_000
_STORABLE_TYPES = (str, int, float, Decimal, PurePath, date, time, list, tuple, set, frozenset, dict)
# For each annotation that has a text form, a value of that type.
_EXAMPLE_VALUES: dict[str, object] = {
    "Path": Path(),
    **{type(value).__name__: value for value in ("", False, 0, 0.0, Decimal(), date.min, datetime.min, time.min)},
}
_COLLECTION_TYPES: dict[str, Any] = {"list": list, "List": list, "Sequence": list, "tuple": tuple, "set": set}


def check_parameters(signature: Signature | None, parameters: Mapping[str, Parameter], title: str) -> None:
    """Raise `Error` for a name in `parameters` that the body `title` does not use, or text of the wrong type.

    If `signature` is None, only the syntax of the names is checked.
    """
    for name in parameters:
        if not name.isidentifier() or (signature and not signature.is_script and keyword.iskeyword(name)):
            raise Error(f"The parameter name '{name}' is not a valid identifier.")
    if signature:
        signature.check_names(parameters, title)
        text_parameters = {name: parameter for name, parameter in parameters.items() if parameter.is_text}
        bind_values = bind_script_values if signature.is_script else bind_python_values
        bind_values(text_parameters, signature.get_examples(text_parameters))


def check_body_parameters(
    connection: Connection, prepared_body: PreparedBody, parameters: Mapping[str, Parameter]
) -> None:
    """Apply `check_parameters` to the `parameters` of a job that is being created or edited."""
    if not parameters:
        return
    body = prepared_body.body
    function = prepared_body.function
    if body.is_service:
        # A missing service is only a warning, since it may be written later.
        with contextlib.suppress(Error):
            function = find_service(body.title, connection)
    signature = get_function_signature(function) if function else find_signature(connection, body)
    check_parameters(signature, parameters, body.title)


def check_trigger_parameters(connection: Connection, job: str, parameters: Mapping[str, Parameter]) -> None:
    """Apply `check_parameters` to the `parameters` of one run of `job`."""
    # The trigger request reports a missing permission.
    with contextlib.suppress(Refused):
        if parameters and (program := connection.request(GetDefinition(job)).program):
            check_parameters(find_signature(connection, program.body), parameters, program.body.title)


def find_signature(connection: Connection, body: Body) -> Signature | None:
    """Return the signature of the stored `body` without running its code, or None if only a run can determine it."""
    # A run reports a file that is missing or invalid.
    with contextlib.suppress(Error, OSError, SyntaxError, ValueError, RecursionError):
        if body.signature:
            return Signature(**unpack(body.signature))
        if body.path and body.is_notebook:
            notebook = read_notebook(body.path)
            return CellProgram(notebook.code, notebook.is_script, notebook.tagged_index).signature
        if body.is_python_program:
            if body.path:
                source = importlib.util.decode_source(body.path.read_bytes())
            else:
                source = msgspec.msgpack.decode(body.code, type=Cell).source
            return build_signature(list_python_statements(source, ast.parse(source)), is_script=False)
        if body.is_script:
            from jobdsl.api.parameters.script_statements import get_script_signature

            return get_script_signature(connection.interpreter, body)
    return None


def get_function_signature(function: Callable[..., Any]) -> Signature:
    """Return the signature of the Python or script `function`."""
    if (values := sys.modules.get("jobdsl.values")) and isinstance(function, values.Function):
        from jobdsl.api.parameters.script_statements import get_script_function_signature

        return get_script_function_signature(function)
    try:
        # A decorator decides which keywords are accepted, and the function that it wraps has the defaults.
        outer = inspect.signature(function, follow_wrapped=False, annotation_format=Format.FORWARDREF).parameters
        inner = inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except TypeError, ValueError:
        return Signature(accepts_any=True)
    signature = Signature(accepts_any=any(declared.kind is declared.VAR_KEYWORD for declared in outer.values()))
    signature.positional_names = [name for name, declared in inner.items() if declared.kind < declared.VAR_POSITIONAL]
    for name, declared in {**inner, **outer}.items():
        if declared.kind in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
            default = signature.defaults[name] = None if declared.default is declared.empty else declared.default
            if default is None:
                signature.examples[name] = _get_example_value(declared.annotation)
    return signature


def attach_signature(prepared_body: PreparedBody) -> Body:
    """Return the body of `prepared_body` with its function's signature, so that a trigger need not unpickle it."""
    if not prepared_body.function:
        return prepared_body.body
    signature = get_function_signature(prepared_body.function)
    fields = {
        "defaults": {name: value if _is_storable(value) else None for name, value in signature.defaults.items()},
        "examples": {name: value if _is_storable(value) else None for name, value in signature.examples.items()},
        "positional_names": signature.positional_names,
        "accepts_any": signature.accepts_any,
    }
    return replace(prepared_body.body, signature=pack(fields))


def _is_storable(value: Any) -> bool:
    with contextlib.suppress(Error):
        if isinstance(value, _STORABLE_TYPES):
            packed = pack(value)
            return len(packed) <= _MAX_STORED_DEFAULT_BYTES and not is_pickled(packed)
    return False


def _get_example_value(annotation: Any) -> Any:
    """Return a value of the type that `annotation` names, or None if it names several or one without a text form."""
    annotation = getattr(annotation, "__forward_arg__", annotation)
    if not isinstance(annotation, str):
        annotation = inspect.formatannotation(annotation, quote_annotation_strings=False)
    type_names = [name for name in re.findall(r"\w+\b(?!\.)", annotation) if name not in ("Optional", "None")]
    match type_names:
        case [name] if name in _EXAMPLE_VALUES:
            return _EXAMPLE_VALUES[name]
        case [name, *item_names] if name in _COLLECTION_TYPES and len(item_names) <= 1:
            return _COLLECTION_TYPES[name](_EXAMPLE_VALUES[item] for item in item_names if item in _EXAMPLE_VALUES)
    return None
