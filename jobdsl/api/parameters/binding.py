"""The binder: converts a stored parameter to the value that a body receives, for every kind of body.

Text, from a flag or a form, takes the type of the body's default. Any other value is passed unchanged.
"""

import ast
import sys
from collections.abc import Collection, Mapping
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from typing import Any, Protocol

from jobdsl.api.parameters import pack_parameters
from jobdsl.errors import Error
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import unpack, unpack_script

RUN_DATE = "run_date"

_BOOLEAN_LITERALS = dict.fromkeys(("true", "y", "yes", "1"), True) | dict.fromkeys(("false", "n", "no", "0"), False)
_SCALAR_TYPES = (Enum, str, int, float, Decimal, PurePath, date, time)
_CONVERSION_ERRORS = (ValueError, TypeError, SyntaxError, LookupError, ArithmeticError, RecursionError, MemoryError)


class DatedExecution(Protocol):
    """The part of `Execution` that the binder uses."""

    task: Task

    def get_run_date(self) -> date: ...


def get_run_parameters(execution: DatedExecution, declared_names: Collection[str]) -> dict[str, Parameter]:
    """Return the parameters of `execution`, with `run_date` added if it is in the body's `declared_names`.

    The date is read only then, because a backfill checks whether its job depends on it.
    """
    parameters = execution.task.parameters
    if RUN_DATE in declared_names and RUN_DATE not in parameters:
        return parameters | pack_parameters({RUN_DATE: execution.get_run_date()})
    return parameters


def bind_python_values(parameters: Mapping[str, Parameter], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters` as Python values. Raise `Error` for text that does not fit its entry in `defaults`."""
    values = {name: unpack(parameter.packed) for name, parameter in parameters.items()}
    for name, parameter in parameters.items():
        if parameter.is_text:
            values[name] = coerce_to_default(name, parameter.text, defaults.get(name), values[name])
    return values


def bind_script_values(parameters: Mapping[str, Parameter], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Return `parameters` as script values. Raise `Error` for text that does not fit its entry in `defaults`."""
    return {
        name: _coerce_to_script_default(name, parameter, defaults.get(name))
        if parameter.is_text
        else unpack_script(parameter.packed)
        for name, parameter in parameters.items()
    }


def coerce_to_default(name: str, text: str, default: Any, fallback: Any) -> Any:
    """Convert `text` to the type of `default`, or return `fallback` if that type has no text form.

    "None" is None unless `default` is a string. Raise `Error`, naming the parameter `name`, if `text` is invalid.
    """
    if name == RUN_DATE and not isinstance(default, date):
        default = date.min
    try:
        return _parse_text(text, default, fallback)
    except _CONVERSION_ERRORS:
        raise Error(
            f"The parameter {name} must have the type of its default, {_describe_type(default)}, not '{text[:200]}'."
        ) from None


def _parse_text(text: str, default: Any, fallback: Any) -> Any:
    match default:
        case Enum():
            members = {str(member.value): member for member in type(default)} | dict(type(default).__members__)
            return members[text]
        case str():
            return text
        case _ if text == "None":
            return None
        case list() | tuple() | set() | frozenset() | dict():
            return _parse_collection(text, default, fallback)
        case bool():
            return _BOOLEAN_LITERALS[text.strip().lower()]
        case int() | float() | Decimal() | PurePath():
            return type(default)(text)
        case datetime() | time():
            return type(default).fromisoformat(text.strip())
        case date():
            return date.fromisoformat(text.strip().replace(".", "-"))
        case _ if (numpy := sys.modules.get("numpy")) and isinstance(default, numpy.ndarray):
            return numpy.array(_parse_collection(text, default.tolist(), fallback))
    return fallback


def _parse_collection(text: str, default: Any, from_json: Any) -> Any:
    """Parse `text` as JSON or a Python literal of the type of `default`, so that it is not iterated as a string."""
    parsed = ast.literal_eval(text.strip()) if isinstance(from_json, str | None) else from_json
    if not isinstance(parsed, dict if isinstance(default, dict) else list | tuple | set):
        raise ValueError(text)
    if isinstance(parsed, dict):
        return parsed
    example = _get_example_item(default)
    items = [_convert_item(item, example) for item in parsed]
    return type(default)(items) if type(default) in (list, tuple, set, frozenset) else items


def _get_example_item(collection: Collection[Any]) -> Any:
    """Return an item of `collection` if all its items are scalars of one type, or else None."""
    item = next(iter(collection), None)
    return item if isinstance(item, _SCALAR_TYPES) and len(set(map(type, collection))) == 1 else None


def _convert_item(item: Any, example: Any) -> Any:
    if item is None or example is None or type(item) is type(example):
        return item
    # The digits of a number that was meant as a string or a decimal, such as 1.10, are already lost.
    if isinstance(example, str | Decimal) and not (isinstance(item, str) or type(item) is int):
        raise ValueError(item)
    return _parse_text(str(item), example, item)


def _describe_type(default: Any) -> str:
    if isinstance(default, Enum):
        return f"one of {', '.join(type(default).__members__)}"
    if isinstance(default, list | tuple | set | frozenset):
        example = _get_example_item(default)
        return "a list in brackets" if example is None else f"a list of {type(example).__name__} in brackets"
    return type(default).__name__


def _coerce_to_script_default(name: str, parameter: Parameter, default: Any) -> Any:
    from jobdsl import values

    is_vector = isinstance(default, values.Vector)
    if isinstance(default, values.Dictionary | values.Tuple):
        example: Any = {} if isinstance(default, values.Dictionary) else []
    elif is_vector:
        example = [values.to_python(default.item(0))] if len(default) else []
    else:
        example = values.to_python(default) if values.is_scalar(default) else None
    has_element_type = is_vector or (default is not None and values.is_scalar(default))
    script_type = values.get_value_type(default) if has_element_type else values.ANY
    # Months, minutes and nanoseconds have no Python type.
    has_own_literal = script_type.is_temporal and script_type is not values.DATE and not is_vector
    if has_own_literal and not values.is_null(literal := values.cast(parameter.text, script_type)):
        return literal
    python_value = coerce_to_default(name, parameter.text, example, unpack(parameter.packed))
    value = values.from_python(python_value)
    if python_value is None or example is None or script_type is values.ANY:
        return value
    converted = values.cast(value, script_type)
    # An integer that overflows the default's type keeps its wider type.
    is_changed = script_type.is_integral and values.to_text(converted) != values.to_text(value)
    return value if is_changed else converted
