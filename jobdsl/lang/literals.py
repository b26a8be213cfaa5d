"""Parses literals into values."""

import re

from jobdsl.errors import Error
from jobdsl.syntax.nodes import Constant, Span
from jobdsl.values import (
    CHAR,
    CONSTANTS,
    DOUBLE,
    FLOAT,
    LONG,
    PINNED,
    STRING,
    Duration,
    Value,
    Vector,
    make_integer,
    make_null,
    make_scalar,
    pack_column,
    parse_temporal,
    resolve_type,
)  # fmt: skip
from jobdsl.values.formatting import NULL_SUFFIXES, format_item

KEYWORD_LITERALS = {"true": True, "false": False, "NULL": None, "null": None, "DFLT": PINNED}
NULL_LITERALS = {f"00{suffix}": make_null(resolve_type(name)) for name, suffix in NULL_SUFFIXES.items()}
INTEGER_SUFFIXES = {suffix: resolve_type(name) for name, suffix in NULL_SUFFIXES.items() if suffix in "bchil"}
TEMPORAL_SUFFIXES = {suffix: name for name, suffix in NULL_SUFFIXES.items() if suffix in "dtsDTnN"}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\", '"': '"', "'": "'"}
NUMBER_PATTERN = re.compile(r"(-?\d*)(\.\d*)?([eE][-+]?\d+)?([A-Za-z]*)")
HEXADECIMAL = re.compile(r"-?0[xX][0-9A-Fa-f]{1,16}")
MAX_NUMBER_LENGTH = 400


def parse_constant(lexemes: list[str], span: Span) -> Constant:
    """Return the constant for `lexemes`: a single literal, or the vector that adjacent literals form."""
    if all(lexeme[0] == "`" for lexeme in lexemes):
        lexemes = ["".join(lexemes)]
    values = list(map(_parse_literal, lexemes))
    value = values[0] if len(values) == 1 else pack_column(values)
    return Constant(_format_literal(lexemes, value), value, span=span)


def _format_literal(lexemes: list[str], value: Value) -> str:
    """Return the text with which metacode displays the literal `value`."""
    if isinstance(value, str) and not {'"', "\\"} & set(value):
        return f'"{value}"'
    if isinstance(value, Vector):
        return f"[{','.join(lexemes if len(lexemes) > 1 else map(format_item, value))}]"
    return " ".join(lexemes)


def make_string_literal(text: str, span: Span) -> Constant:
    """Return a string literal node whose value is `text`."""
    return Constant(f'"{text}"', text, span=span)


def can_be_negative(text: str) -> bool:
    """Return whether the literal `text` can be negated: a number, a duration or NULL, but not a date."""
    match = NUMBER_PATTERN.fullmatch(text)
    return text in ("NULL", "null") or bool(match and (match[1] or match[2]) and not (match[2] and match[4] == "M"))


def _parse_literal(text: str) -> Value:
    if text[0] == "`":
        symbols = text[1:].split("`")
        return symbols[0] if len(symbols) == 1 else Vector.from_items(STRING, symbols)
    if text[0] in "\"'":
        return _parse_quoted(text)
    for table in (KEYWORD_LITERALS, NULL_LITERALS, CONSTANTS):
        if text in table:
            return table[text]
    return _parse_number(text)


def _parse_quoted(text: str) -> Value:
    if text[:3] in ('"""', "'''"):
        return text[3:-3]
    content = re.sub(r"\\(.)", lambda match: ESCAPES.get(match[1], match[0]), text[1:-1])
    is_char = text[0] == "'" and len(content) == 1 and content.isascii()
    return make_scalar(CHAR, ord(content)) if is_char else content


def _parse_temporal_literal(text: str) -> Value:
    """Parse the date or time `text`, which may end in the suffix of its type."""
    type_name = TEMPORAL_SUFFIXES.get(text[-1])
    temporal = parse_temporal(text[:-1] if type_name else text)
    if not temporal:
        raise Error(f"{text} is not a valid number, date or time.")
    if type_name not in (None, temporal.type.name):
        raise Error(f"{text} is written as a {temporal.type}, but its suffix means {type_name}.")
    return temporal


def _parse_number(text: str) -> Value:
    if HEXADECIMAL.fullmatch(text):
        return make_integer(int(text, 16))
    match = NUMBER_PATTERN.fullmatch(text)
    if not match or not can_be_negative(text):
        return _parse_temporal_literal(text)
    integer_part, fraction, exponent, suffix = match.groups()
    if len(text) > MAX_NUMBER_LENGTH:
        raise Error(f"This number has too many digits: {len(text)} characters, and the limit is {MAX_NUMBER_LENGTH}.")
    if suffix == "P":
        raise Error("DECIMAL numbers are not supported.")
    if suffix in ("f", "F") or (not suffix and (fraction or exponent)):
        return make_scalar(FLOAT if suffix == "f" else DOUBLE, float(text.removesuffix(suffix)))
    if fraction or exponent or (suffix and suffix not in INTEGER_SUFFIXES):
        return Duration.parse(text)
    data_type = INTEGER_SUFFIXES.get(suffix, LONG)
    number = int(integer_part)
    if not data_type.null <= number < -data_type.null:
        raise Error(f"{text} is too large for a {data_type}.")
    return make_scalar(data_type, number) if suffix else make_integer(number)
