"""Converts arguments and parameters to and from TOML. Other types are tables with one key that starts with `$`."""

import ast
import contextlib
import datetime
import decimal
import pathlib
import tomllib
from typing import Any

from jobdsl.api.click_options import infer_value
from jobdsl.api.connection import Connection
from jobdsl.api.parameters import pack_parameters
from jobdsl.errors import Error
from jobdsl.scheduling.records import Parameter
from jobdsl.serialization import TextParameter, is_pickled, is_script, pack, pack_script, unpack, unpack_script

_MAX_VALUE_BYTES = 100_000
_PARSERS: dict[str, Any] = {"$python": ast.literal_eval, "$decimal": decimal.Decimal, "$path": pathlib.Path}
_SCRIPT_KEY = "$script"
_TEXT_KEY = "$text"
_FALLBACK_KEY = "otherwise"


def to_toml(connection: Connection, packed: bytes, label: str) -> Any:
    """Return a TOML value that round-trips to `packed`. If there is none, raise `Error`, prefixed with `label`."""
    import tomli_w

    reason = "too large"
    if len(packed) < _MAX_VALUE_BYTES:
        value = unpack(packed) if not is_pickled(packed) else NotImplemented
        reason = "a Python object" if value is NotImplemented else f"of the type {type(value).__name__}"
        for toml_value in _list_script_encodings(packed, value) if is_script(packed) else _list_python_encodings(value):
            with contextlib.suppress(Error, TypeError, ValueError):
                round_tripped = from_toml(connection, tomllib.loads(tomli_w.dumps({"x": toml_value}))["x"])
                if _is_same_value(round_tripped, packed):
                    return toml_value
    raise Error(f"{label} is {reason}, and cannot be written as TOML")


def from_toml(connection: Connection, toml_value: Any) -> bytes:
    """Decode `toml_value` and return it serialized."""
    if not (isinstance(toml_value, dict) and len(toml_value) == 1 and (key := next(iter(toml_value))).startswith("$")):
        return pack(toml_value)
    if key not in (*_PARSERS, _SCRIPT_KEY) or not isinstance(text := toml_value[key], str):
        raise Error(f"{key} is not one of {', '.join([*_PARSERS, _SCRIPT_KEY])} with a string value.")
    if key == _SCRIPT_KEY:
        from jobdsl.lang import Interpreter

        interpreter = Interpreter(connection.interpreter.context)
        with interpreter.activate():
            return pack_script(interpreter.run(text, key))
    try:
        return pack(_PARSERS[key](text))
    except ValueError, TypeError, SyntaxError, ArithmeticError, RecursionError, MemoryError:
        raise Error(f"{text!r} is not a valid value for the key {key}.") from None


def encode_parameter(connection: Connection, name: str, parameter: Parameter) -> Any:
    """Return the TOML value for `parameter`. Input from `-p` stays text, because the body's default sets its type."""
    if not parameter.is_text:
        return to_toml(connection, parameter.packed, f"the parameter {name}")
    if pack(infer_value(parameter.text)) == parameter.packed:
        return {_TEXT_KEY: parameter.text}
    return {_TEXT_KEY: parameter.text, _FALLBACK_KEY: to_toml(connection, parameter.packed, f"the parameter {name}")}


def decode_parameter(connection: Connection, name: str, toml_value: Any) -> Parameter:
    """Return the parameter `name` for `toml_value`. This is the inverse of `encode_parameter`."""
    if (
        isinstance(toml_value, dict)
        and isinstance(text := toml_value.get(_TEXT_KEY), str)
        and toml_value.keys() <= {_TEXT_KEY, _FALLBACK_KEY}
    ):
        inferred_value = (
            unpack(from_toml(connection, toml_value[_FALLBACK_KEY]))
            if _FALLBACK_KEY in toml_value
            else infer_value(text)
        )
        return pack_parameters({name: TextParameter(text, inferred_value)})[name]
    packed = from_toml(connection, toml_value)
    return Parameter(
        packed, toml_value[_SCRIPT_KEY] if is_script(packed) else pack_parameters({name: unpack(packed)})[name].text
    )


def _list_python_encodings(value: Any) -> list[Any]:
    if value is NotImplemented:
        return []
    if isinstance(value, decimal.Decimal | pathlib.PurePath):
        return [{"$decimal" if isinstance(value, decimal.Decimal) else "$path": str(value)}]
    return [value, {"$python": repr(value)}]


def _list_script_encodings(packed: bytes, value: Any) -> list[Any]:
    from jobdsl.api.jobfile.script_literals import format_script_literal

    native_encodings = [value] if isinstance(value, str | int | float | datetime.date) else []
    return [*native_encodings, {_SCRIPT_KEY: format_script_literal(unpack_script(packed))}]


def _is_same_value(round_tripped: bytes, packed: bytes) -> bool:
    """Compare `round_tripped` and `packed` after decoding, because 0.1.0 may have encoded a value differently."""
    if is_script(packed):
        return pack_script(unpack_script(round_tripped)) == pack_script(unpack_script(packed))
    return repr(unpack(round_tripped)) == repr(unpack(packed))
