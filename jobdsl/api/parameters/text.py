"""Converts parameters and arguments to the strings that a process receives."""

import os
from collections.abc import Iterable, Mapping
from datetime import date, time
from numbers import Number
from typing import Any

import msgspec

from jobdsl.errors import Error
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import unpack


def format_variables(parameters: Mapping[str, Parameter]) -> dict[str, str]:
    """Return `parameters` as environment variables. Text from a flag or a form is unchanged."""
    return {
        name: _format_value(parameter.text if parameter.is_text else unpack(parameter.packed), f"The parameter {name}")
        for name, parameter in parameters.items()
    }


def format_arguments(arguments: Iterable[bytes]) -> list[str]:
    """Return the packed `arguments` as command-line arguments."""
    return [_format_value(unpack(packed), f"Argument {number}") for number, packed in enumerate(arguments, 1)]


def _format_value(value: Any, label: str) -> str:
    match value:
        case None:
            return ""
        case str() if "\0" in value:
            raise Error(f"{label} contains a NUL character, which a process cannot receive.")
        case str() | os.PathLike():
            return os.fsdecode(value)
        case date() | time():
            return value.isoformat()
        case Number() if not isinstance(value, bool):
            return str(value)
    try:
        return msgspec.json.encode(value).decode()
    except TypeError:
        raise Error(f"{label} must be text, a number, a date or JSON data, not {type(value).__name__}.") from None
