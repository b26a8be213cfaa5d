"""Converts parameters to and from the NAME=VALUE lines of a form, preserving their content and type."""

import contextlib
import json
import os
from collections.abc import Mapping
from datetime import date, time
from decimal import Decimal
from pathlib import PurePath
from typing import Annotated, Any

from msgspec import Meta

from jobdsl.api.click_options import infer_value
from jobdsl.api.parameters import pack_parameters
from jobdsl.api.parameters.binding import RUN_DATE, bind_python_values, bind_script_values
from jobdsl.api.parameters.statements import Signature
from jobdsl.dashboard.messages import Row
from jobdsl.errors import Error
from jobdsl.redaction import find_secrets, mask_secrets
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import TextParameter, is_pickled, is_script, pack_script, unpack, unpack_script

FieldText = Annotated[str, Meta(max_length=30_000)]

_MAX_EDITABLE_BYTES = 10_000
_MAX_SUGGESTIONS = 20


def format_parameter_lines(parameters: Mapping[str, Parameter]) -> str:
    """Return one line for each of `parameters`. A value that has no exact text is described in angle brackets."""
    return "\n".join(
        f"{name}={_format_exactly(name, parameter) or _describe_value(parameter)}"
        for name, parameter in parameters.items()
    )


def parse_parameter_lines(text: str) -> dict[str, Parameter]:
    """Return the parameters in `text`, which take the types of the body's defaults."""
    return {name: _parse_value(name, value) for name, value in _split_lines(text).items()}


def diff_parameter_lines(
    original_text: str, text: str, stored: Mapping[str, Parameter], signature: Signature | None
) -> dict[str, Any]:
    """Return the keywords of `JobHandle.update` for the lines of `text` that differ from `original_text`.

    A new value has the type of the `stored` one or, if it does not fit that, of its default in `signature`.
    """
    original_lines = _split_lines(original_text)
    lines = _split_lines(text)
    parameters = {}
    for name, value in lines.items():
        if value == original_lines.get(name):
            continue
        parameters[name] = _parse_value(name, value)
        old = stored.get(name)
        if old is None or old.is_text:
            continue
        if not _format_exactly(name, old):
            raise Error(
                f"The parameter {name} has a value that cannot be edited as text. Restore or remove its line, "
                "or change it from Python."
            )
        try:
            parameters[name] = _convert_like(name, parameters[name], old)
        except Error:
            if not signature or signature.get_examples([name])[name] is None:
                raise
    dropped_names = [name for name in original_lines if name not in lines and name in stored]
    return {"parameters": parameters, "drop_parameters": dropped_names}


def list_suggestions(signature: Signature | None, argument_count: int = 0) -> list[Row]:
    """Return the name and the default's text of each parameter in `signature` that a form should offer."""
    if signature is None:
        return []
    supplied_names = {RUN_DATE, *signature.positional_names[:argument_count]}
    suggestions = []
    for name, default in signature.defaults.items():
        # Most variables of a file that are not constants are its intermediate results.
        if (
            name not in supplied_names
            and not name.startswith("_")
            and (default is not None or name in signature.examples)
        ):
            value = unpack(pack_script(default)) if signature.is_script else default
            text = "" if value is None else _format_value(value) or ""
            is_secret = mask_secrets(text, find_secrets({**os.environ, name: text})) != text
            suggestions.append({"name": name, "default": "" if is_secret else text})
    return suggestions[:_MAX_SUGGESTIONS]


def _split_lines(text: str) -> dict[str, str]:
    lines = {}
    for line in filter(None, map(str.strip, text.split("\n"))):
        name, separator, value = map(str.strip, line.partition("="))
        if not separator:
            raise Error(f"parameters: '{line[:200]}' is not NAME=VALUE.")
        if name in lines:
            raise Error(f"parameters: {name} is set twice.")
        lines[name] = value
    return lines


def _parse_value(name: str, text: str) -> Parameter:
    """Return the text parameter for `text`. In double quotes, it is a JSON string, which may contain line breaks."""
    value = infer_value(text)
    if text.startswith('"'):
        try:
            text = value = json.loads(text)
        except ValueError as error:
            raise Error(
                f"The parameter {name} starts with a double quote, but is not a JSON string: {error}."
            ) from None
    return pack_parameters({name: TextParameter(text, value)})[name]


def _convert_like(name: str, parameter: Parameter, old: Parameter) -> Parameter:
    """Convert the text `parameter` to the type of `old`."""
    if is_script(old.packed):
        value = bind_script_values({name: parameter}, {name: unpack_script(old.packed)})[name]
        return Parameter(pack_script(value), parameter.text[:100])
    return pack_parameters(bind_python_values({name: parameter}, {name: unpack(old.packed)}))[name]


def _format_exactly(name: str, parameter: Parameter) -> str | None:
    """Return text that parses back to `parameter`, or None if there is none."""
    if parameter.is_text:
        return _format_value(parameter.text)
    # Unpickling would run the job's code in the dashboard.
    if len(parameter.packed) > _MAX_EDITABLE_BYTES or is_pickled(parameter.packed):
        return None
    with contextlib.suppress(Error):
        if text := _format_value(value := unpack(parameter.packed)):
            round_tripped = _convert_like(name, _parse_value(name, text), parameter).packed
            if round_tripped == parameter.packed or repr(unpack(round_tripped)) == repr(value):
                return text
    return None


def _format_value(value: Any) -> str | None:
    if isinstance(value, str):
        needs_quotes = not value or value != value.strip() or value.startswith('"') or not value.isprintable()
        return json.dumps(value, ensure_ascii=False) if needs_quotes else value
    if value is None or isinstance(value, int | float | Decimal | PurePath | date | time):
        return str(value)
    items = value.tolist() if type(value).__name__ == "ndarray" else value
    if isinstance(items, list | tuple | set | frozenset):
        return repr([str(item) if isinstance(item, Decimal | PurePath | date | time) else item for item in items])
    return repr(value) if isinstance(value, dict) else None


def _describe_value(parameter: Parameter) -> str:
    return f"<not editable: {' '.join(parameter.text.split())}>"
