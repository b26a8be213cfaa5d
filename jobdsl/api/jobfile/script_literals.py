"""Formats script values as source code. Console formatting rounds, drops types and truncates vectors."""

from jobdsl.values import (
    ANY,
    CHAR,
    DEFAULT,
    FLOAT,
    LONG,
    PINNED,
    SHORT,
    SYMBOL,
    UUID,
    Dictionary,
    Function,
    Pair,
    Partial,
    Scalar,
    Set,
    Tuple,
    Value,
    Vector,
    is_null,
    to_text,
)
from jobdsl.values.scalars import Blob

_SUFFIXES = {CHAR: "c", SHORT: "h", LONG: "l", FLOAT: "f"}
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r", "\t": r"\t"})


def format_script_literal(value: Value) -> str:
    """Return an expression for `value`. Some values, such as tables, have none, so callers must verify the result."""
    match value:
        case None:
            return "NULL"
        case Blob():
            return f"blob({format_script_literal(str(value))})"
        case str():
            return f'"{value.translate(_ESCAPES)}"'
        case float() if not is_null(value):
            return repr(value)
        case Scalar() if value.type is UUID:
            return f'uuid("{to_text(value)}")'
        case Scalar() if value.type in _SUFFIXES and not is_null(value):
            return f"{value.raw!r}{_SUFFIXES[value.type]}"
        case Vector() | Tuple() if not len(value):
            return f"array({value.type}, 0)"
        case Vector():
            items = f"[{', '.join(map(format_script_literal, value))}]"
            return f"symbol({items})" if value.type is SYMBOL else items
        case Tuple():
            items = ", ".join(map(format_script_literal, value))
            return f"({items})" if len(value) > 1 else f"array({ANY}, 0).append!({items})"
        case Pair():
            return f"pair({format_script_literal(value.first)}, {format_script_literal(value.second)})"
        case Set():
            return f"set({format_script_literal(Vector(value.type, value.keys().data[::-1]))})"
        case Dictionary():
            ordered_argument = ", true" if value.ordered else ""
            keys, values = format_script_literal(value.keys()), format_script_literal(value.values())
            return f"dict({keys}, {values}{ordered_argument})"
        case Partial():
            fixed = [value.fixed.get(index, DEFAULT) for index in range(max(value.fixed, default=-1) + 1)]
            return f"{format_script_literal(value.function)}{{{', '.join(map(_format_fixed_argument, fixed))}}}"
        case Function():
            return value.to_string()
    return to_text(value)


def _format_fixed_argument(argument: Value) -> str:
    if argument is DEFAULT:
        return ""
    return "DFLT" if argument is PINNED else format_script_literal(argument)
