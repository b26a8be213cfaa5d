"""Selection of a column's parser from examples of its values.

The reader adds each value that the parser rejects to the examples and selects again, so a type inferred from the first
rows is verified on all rows.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from jobdsl.storage.files import date_inference
from jobdsl.storage.files.column_parsers import (
    NULL_TOKENS,
    THOUSANDS_SEPARATORS,
    Ambiguity,
    BooleanParser,
    CharParser,
    ColumnParser,
    NumberParser,
    StringParser,
    TemporalParser,
)
from jobdsl.storage.files.datetime_parser import translate_schema_format
from jobdsl.values import BOOL, CHAR, DATE, DOUBLE, INT, LONG, STRING, SYMBOL, Type, resolve_type

# A column with at least this fraction of numbers or dates has that type, and its other values are invalid.
MAJORITY_FRACTION = 0.8
MAX_SYMBOL_LENGTH = 32
EMPTY_PARSER = ColumnParser(SYMBOL)
SHORT_YEAR_PARSER = TemporalParser(DATE, Ambiguity(r"\d.*", "has a two-digit year", "yy.MM.dd or dd/MM/yy"))

_INTEGER = {
    mark: rf"[-+]?(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{separators}][0-9]{{3}})+)"
    for mark, separators in THOUSANDS_SEPARATORS.items()
}
_NUMBER = {
    mark: rf"(?:{integer}(?:[{mark}][0-9]*)?|[-+]?[{mark}][0-9]+)(?:[eE][-+]?[0-9]+)?"
    for mark, integer in _INTEGER.items()
}
_DIGIT_MASK = str.maketrans("23456789", "1" * 8)
_UNSUPPORTED_NUMBER = re.compile(r"\([0-9][0-9.,]*\)|[0-9][0-9.,]*-|−[0-9][0-9.,]*|[-+]?inf(?:inity)?", re.IGNORECASE)
_LEADING_ZERO = "0[0-9]+"
# No program formats a number like this, but security and part identifiers have this form.
_CODE_WITH_E = "[0-9]+E[0-9]+|[0-9]{2,}e[0-9]+|[0-9]e[0-9]{4,}"
_INEXACT_INTEGER = "[-+]?(?:[0-9]{17,}|9[0-9]{15})"  # a DOUBLE could round it
_ONE_COMMA = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"
_ONE_POINT = r"[-+]?[1-9][0-9]{0,2}[.][0-9]{3}"
_DAY_OR_MONTH = r"0?([1-9]\d?)[-./](?!0?\1\D)\d\d?[-./]\d{4}.*"
_PADDED = re.compile(r"\d\d:|\d{4}.\d\d.\d\d")
_QUOTED_CHARACTER = "'[ -~]'"


@dataclass(frozen=True)
class Hints:
    """Information about a column from the schema and from the rest of the file."""

    type: Type | None = None
    format: str | None = None
    decimal_mark: str | None = None
    delimiter: str = ","
    is_exact: bool = False  # whether a value that `type` would change, such as 007 in an INT, is invalid


def is_value(text: str) -> bool:
    """Return whether `text` is a number, a date or a time, and so is unlikely to be a column name."""
    return bool(
        re.fullmatch(_NUMBER["."], text) or re.fullmatch(_NUMBER[","], text) or date_inference.detect_date_format(text)
    )


def is_unsupported_number(text: str) -> bool:
    """Return whether `text` is like `(3.5)`, `3.5-`, `−3.5` or `inf`.

    These are not parsed, but must not silently turn a numeric column into strings.
    """
    return _UNSUPPORTED_NUMBER.fullmatch(text) is not None


def is_code(text: str, examples: Sequence[str]) -> bool:
    """Return whether `text` is an identifier such as 130A, among `examples` that happen to be all digits."""
    has_uniform_shape = all(len(example) == len(text) and example.isalnum() for example in examples if example)
    return has_uniform_shape and re.fullmatch("[0-9A-Z]*[0-9][0-9A-Z]*", text) is not None


def detect_decimal_mark(strings: Sequence[str], delimiter: str) -> str | None:
    """Return the decimal mark that `strings` use, or None if it is ambiguous."""
    joined = "\0".join(strings)
    shapes = set(joined.translate(_DIGIT_MASK).split("\0")) if "." in joined or "," in joined else set()
    matching = {mark: set(filter(re.compile(number).fullmatch, shapes)) for mark, number in _NUMBER.items()}
    decisive_shapes = matching["."] ^ matching[","]
    marks = {mark for mark in matching if matching[mark] & decisive_shapes}
    if delimiter == ",":
        marks.discard(",")  # in a comma-delimited file, "1,2" is more often a list than a number
    return marks.pop() if len(marks) == 1 else None


def select_parser(examples: Sequence[str], hints: Hints) -> ColumnParser:
    """Return the parser for a column from its trimmed `examples` and its `hints`."""
    values = [text for text in examples if text.lower() not in NULL_TOKENS]
    if not (values or hints.type):
        return StringParser(SYMBOL) if "NA" in examples else EMPTY_PARSER
    parser = _make_declared_parser(hints.type, values, hints) if hints.type else _infer_parser(values, hints)
    # Semicolon delimiters are conventional in locales where 1.200 is an integer.
    may_be_thousands = (
        hints.delimiter == ";" and parser.type.is_floating and _resolve_decimal_mark(values, hints) is None
    )
    if may_be_thousands and _matches_any(_ONE_POINT, values):
        return replace(parser, ambiguity=_make_mark_ambiguity(_ONE_POINT, "point"))
    return parser


def make_string_parser(examples: Sequence[str]) -> ColumnParser:
    """Return a parser that keeps values as strings: SYMBOL if all `examples` are short, and otherwise STRING."""
    return StringParser(SYMBOL if max(map(len, examples), default=0) <= MAX_SYMBOL_LENGTH else STRING)


def _matches_any(pattern: str, strings: Sequence[str]) -> bool:
    return any(map(re.compile(pattern).fullmatch, strings))


def _infer_parser(values: list[str], hints: Hints) -> ColumnParser:
    def is_majority(matching: list[str]) -> bool:
        follows_units = len(values) > 2 and matching == values[1:]
        return follows_units or len(matching) >= MAJORITY_FRACTION * len(values)

    mark = _resolve_decimal_mark(values, hints)
    numbers = list(filter(re.compile(_NUMBER[mark or "."]).fullmatch, values))
    may_be_temporal = len(numbers) < len(values) or len(values[0]) == len("yyyyMMdd")
    temporal_values = list(filter(date_inference.detect_date_format, values)) if may_be_temporal else []
    if is_majority(temporal_values) and len(temporal_values) >= len(numbers):
        return _make_temporal_parser(None, temporal_values)
    if numbers and is_majority(numbers + list(filter(is_unsupported_number, values))):
        return _infer_number_parser(numbers, mark)
    if is_majority([text for text in values if text.lower() in ("true", "false")]):
        return BooleanParser(BOOL, tokens=("false", "true"))
    if all(re.fullmatch(_QUOTED_CHARACTER, text) for text in values):
        return CharParser(CHAR)
    if is_majority([text for text in values if date_inference.has_short_year(text)]):
        return SHORT_YEAR_PARSER
    return make_string_parser(values)


def _make_declared_parser(type: Type, values: list[str], hints: Hints) -> ColumnParser:
    if type.is_temporal:
        if hints.format:
            return TemporalParser(type, formats=(translate_schema_format(hints.format),))
        return replace(_make_temporal_parser(type.name, values, hints.is_exact), is_exact=hints.is_exact)
    if not type.is_numeric:
        return StringParser(type)
    if type is BOOL:
        return BooleanParser(BOOL)
    if type is CHAR and not any(map(is_value, values)):
        return CharParser(CHAR)
    has_thousands_comma = type.is_integral and hints.delimiter == ","  # so "2,131" has a thousands comma
    mark = _resolve_decimal_mark(values, hints) or ("." if has_thousands_comma else None)
    if hints.is_exact and type.is_floating:
        return _make_exact_float_parser(type, values, mark)
    return _make_number_parser(type, values, mark, _LEADING_ZERO if hints.is_exact else "")


def _resolve_decimal_mark(values: list[str], hints: Hints) -> str | None:
    if hints.format in _NUMBER:
        return hints.format
    return detect_decimal_mark(values, hints.delimiter) or hints.decimal_mark


def _infer_number_parser(numbers: list[str], mark: str | None) -> ColumnParser:
    point = mark or "."
    codes = _get_code_pattern(numbers, point)
    if _matches_any(codes, numbers):
        return StringParser(SYMBOL)
    if not all(map(re.compile(_INTEGER[point]).fullmatch, numbers)):
        return _make_exact_float_parser(DOUBLE, numbers, mark)
    digits = max(re.sub(r"[^\d\n]", "", "\n".join(numbers)).split(), key=lambda text: (len(text), text))
    for type in (INT, LONG):
        if len(digits) < 20 and int(digits) < -type.null:
            return replace(_make_number_parser(type, numbers, mark, codes), pattern=_INTEGER[point])
    return StringParser(STRING)  # an identifier: no number type would keep all its digits


def _get_code_pattern(numbers: list[str], point: str) -> str:
    """Return the pattern of the identifiers that look like numbers, in a column with the examples `numbers`."""
    has_fractions = any(point in text for text in numbers)
    return _LEADING_ZERO if has_fractions else f"{_LEADING_ZERO}|{_CODE_WITH_E}"


def _make_exact_float_parser(type: Type, numbers: list[str], mark: str | None) -> NumberParser:
    """Return a parser of the floating `type` that rejects identifiers, and integers that it could round."""
    codes = _get_code_pattern(numbers, mark or ".")
    parser = _make_number_parser(type, numbers, mark, f"{codes}|{_INEXACT_INTEGER}")
    return replace(parser, allows_cast=parser.allows_cast and codes == _LEADING_ZERO)


def _make_number_parser(type: Type, examples: list[str], mark: str | None, rejected_pattern: str = "") -> NumberParser:
    point = mark or "."
    pattern = _NUMBER[point] if type.is_floating else f"{_INTEGER[point]}(?:[{point}]0*)?"
    ambiguity = None
    if mark is None:  # reject values that bear on the decimal mark, so that they are added to the examples
        ambiguity = _make_mark_ambiguity(_ONE_COMMA, "comma") if _matches_any(_ONE_COMMA, examples) else None
        rejected_pattern = "|".join(filter(None, [rejected_pattern, ".*,.*[,.].*" if ambiguity else ".*,.*"]))
    return NumberParser(
        type, ambiguity, pattern, point, rejected_pattern, allows_cast=point == "." or not type.is_floating
    )


def _make_mark_ambiguity(pattern: str, mark: str) -> Ambiguity:
    return Ambiguity(pattern, f"may have a decimal or a thousands {mark}", "its decimal mark, '.' or ','")


def _make_temporal_parser(declared: str | None, values: list[str], is_exact: bool = False) -> TemporalParser:
    date_formats = [
        date_format
        for date_format, _ in Counter(filter(None, map(date_inference.detect_date_format, values))).most_common()
    ]
    family = (
        date_inference.DATED_TYPES
        if (declared or date_formats[0].type) in date_inference.DATED_TYPES
        else date_inference.TIME_OF_DAY_TYPES
    )
    if (
        is_exact or declared not in date_inference.TIME_OF_DAY_TYPES
    ):  # a declared time of day may be extracted from a timestamp
        date_formats = [date_format for date_format in date_formats if date_format.type in family]
    # Either all values of a column have a time zone, or none has.
    date_formats = [
        date_format for date_format in date_formats if ("%z" in date_format.format) == ("%z" in date_formats[0].format)
    ]
    type_name = declared or max((date_format.type for date_format in date_formats), key=family.index)
    if not declared and type_name == "DATETIME" and not all(map(date_inference.is_in_datetime_range, values)):
        type_name = "TIMESTAMP"
    day_first = date_inference.is_day_first(values)
    formats = (
        *(date_format.resolve_order(bool(day_first)) for date_format in date_formats),
        *date_inference.get_digit_only_formats(declared or ""),
    )
    if day_first is None and any("{first}" in date_format.format for date_format in date_formats):
        ambiguity = Ambiguity(_DAY_OR_MONTH, "may have the day or the month first", "dd/MM/yyyy or MM/dd/yyyy")
        return TemporalParser(
            resolve_type(type_name),
            ambiguity,
            formats,
            tuple(date_format.resolve_order(True) for date_format in date_formats),
        )
    return TemporalParser(resolve_type(type_name), formats=formats, is_padded=all(map(_PADDED.match, values)))
