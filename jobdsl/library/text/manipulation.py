"""Slicing, padding, joining and splitting strings. Lengths and indices count characters."""

import codecs
import re
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.text.vectorize import Text, check_text, map_text, map_text_pairs
from jobdsl.values import (
    CHAR,
    INT,
    STRING,
    Tuple,
    Value,
    Vector,
    apply_elementwise,
    as_vector,
    cast,
    check_size,
    format_scalar,
    get_form,
    get_size,
    get_value_type,
    is_null,
    is_scalar,
)
from jobdsl.values.arguments import as_int, make_argument_error, require_at_least
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import compute as pc
else:
    pc = import_lazily("pyarrow.compute")

_MAX_PADDED_LENGTH = 65_536
_WORD = re.compile(r"[0-9A-Za-z\u00c0-\u00d6\u00d8-\u00f6\u00f8-\u052f]+")  # alphabets that have letter case
_WHITESPACE = " \t\r\n"


@builtin("strlen", "strlenu", elementwise=True)
def strlen(x: Value) -> Value:
    """Return the number of characters in the string X."""
    return map_text(x, len, lambda strings: pc.utf8_length(strings), INT)


def _convert_case(x: Value, case: str) -> Value:
    if get_value_type(x) is CHAR:
        return apply_elementwise(lambda chars: _to_char_vector(getattr(chars.data.tobytes(), case)()), x)
    return map_text(x, getattr(str, case), lambda strings: pc.call_function(f"utf8_{case}", [strings]))


def _to_char_vector(encoded: bytes) -> Vector:
    return Vector(CHAR, np.frombuffer(encoded, np.int8))


@builtin(elementwise=True)
def lower(x: Value) -> Value:
    """Return the string X in lowercase."""
    return _convert_case(x, "lower")


@builtin(elementwise=True)
def upper(x: Value) -> Value:
    """Return the string X in uppercase."""
    return _convert_case(x, "upper")


@builtin(elementwise=True)
def initcap(x: Value) -> Value:
    """Return X with the first character of each alphanumeric word in uppercase and the rest in lowercase."""
    return map_text(x, lambda text: _WORD.sub(lambda word: word[0].capitalize(), text))


@builtin(elementwise=True)
def wc(x: Value) -> Value:
    """Return the number of words in X, where a word is a sequence of letters and digits."""
    return map_text(x, lambda text: len(_WORD.findall(text)), type=INT)


@builtin(elementwise=True)
def char_at(x: Value, y: Value) -> Value:
    """Return the UTF-8 byte of X at index Y as a CHAR, or null if Y is out of range."""

    def get_byte(text: str, position: Value) -> int:
        index = -1 if is_null(position) else as_int(position, "Y")
        encoded = text.encode()
        return (encoded[index] + 128) % 256 - 128 if 0 <= index < len(encoded) else CHAR.null

    return map_text_pairs(x, y, get_byte, CHAR)


@builtin(elementwise=True)
def trim(x: Value) -> Value:
    """Return X without leading and trailing spaces."""
    return map_text(x, lambda text: text.strip(" "), lambda strings: pc.ascii_trim(strings, " "))


@builtin(elementwise=True)
def ltrim(x: Value) -> Value:
    """Return X without leading spaces."""
    return map_text(x, lambda text: text.lstrip(" "), lambda strings: pc.ascii_ltrim(strings, " "))


@builtin(elementwise=True)
def rtrim(x: Value) -> Value:
    """Return X without trailing spaces."""
    return map_text(x, lambda text: text.rstrip(" "), lambda strings: pc.ascii_rtrim(strings, " "))


@builtin(elementwise=True)
def strip(x: Value) -> Value:
    """Return X without leading and trailing spaces, tabs and line breaks."""
    return map_text(x, lambda text: text.strip(_WHITESPACE), lambda strings: pc.ascii_trim(strings, _WHITESPACE))


def _slice_string(x: Value, start: int, stop: int | None) -> Value:
    if type(x) is str:
        return x[start:stop]
    return map_text(x, lambda text: text[start:stop], lambda strings: pc.utf8_slice_codeunits(strings, start, stop))


def _to_non_negative_int(x: Value, name: str) -> int:
    return x if type(x) is int and x >= 0 else require_at_least(0, as_int(x, name), name)


@builtin(elementwise=True)
def left(x: Value, n: Value) -> Value:
    """Return the first n characters of X."""
    return (
        map_text_pairs(x, n, left.implementation, STRING)
        if get_form(n)
        else _slice_string(x, 0, _to_non_negative_int(n, "n"))
    )


@builtin(elementwise=True)
def right(x: Value, n: Value) -> Value:
    """Return the last n characters of X."""
    if get_form(n):
        return map_text_pairs(x, n, right.implementation, STRING)
    count = _to_non_negative_int(n, "n")
    return _slice_string(x, -count, None if count else 0)


@builtin("substr", "substru", elementwise=True)
def substr(x: Value, offset: Value, length: Value = None) -> Value:
    """Return the substring of X from the zero-based offset, for length characters or to the end."""
    if get_form(offset) or get_form(length):
        rest = map_text_pairs(x, offset, substr.implementation, STRING)
        return rest if length is None else left.implementation(rest, length)
    start = _to_non_negative_int(offset, "offset")
    return _slice_string(x, start, None if length is None else start + _to_non_negative_int(length, "length"))


def _pad_string(x: Value, length: int, pattern: str, on_left: bool) -> Value:
    length = min(require_at_least(0, length, "length"), _MAX_PADDED_LENGTH)
    if not pattern:
        raise Error("pattern cannot be empty.")
    padding = pattern * (length // len(pattern) + 1)

    def pad_string(text: str) -> str:
        return (padding[: max(length - len(text), 0)] + text if on_left else text + padding)[:length]

    def pad_array(strings: pa.LargeStringArray) -> pa.LargeStringArray:
        return pc.utf8_slice_codeunits((pc.utf8_lpad if on_left else pc.utf8_rpad)(strings, length, pattern), 0, length)

    check_size(get_size(x), length)
    return map_text(x, pad_string, pad_array if len(pattern) == 1 else None)


@builtin(elementwise=True)
def lpad(str: Value, length: int, pattern: str = " ") -> Value:
    """Return str with exactly length characters: padded on the left with pattern, or truncated on the right."""
    return _pad_string(str, length, pattern, on_left=True)


@builtin(elementwise=True)
def rpad(str: Value, length: int, pattern: str = " ") -> Value:
    """Return str with exactly length characters: padded with pattern or truncated, on the right."""
    return _pad_string(str, length, pattern, on_left=False)


@builtin(elementwise=True)
def repeat(x: Value, n: int) -> Value:
    """Return the string X repeated n times."""
    check_size(require_at_least(0, n, "n") * int(as_vector(strlen(x)).data.sum()), 1)
    return map_text(x, lambda text: text * n)


@builtin(elementwise=True)
def str_replace(str: Value, pattern: str, replacement: str) -> Value:
    """Return str with every occurrence of pattern replaced by replacement."""
    if not pattern:
        return map_text(str, lambda text: text)
    return map_text(
        str,
        lambda text: text.replace(pattern, replacement),
        lambda strings: pc.replace_substring(strings, pattern, replacement),
    )


@builtin
def concat(x: Value = None, y: Value = None) -> str:
    """Concatenate the strings X and Y, or join the elements of the vector X with the separator Y."""
    if get_form(y):
        raise make_argument_error(y, "Y", "a scalar")
    separator = y if isinstance(y, str) else format_scalar(y)
    if is_scalar(x):
        return (x if isinstance(x, str) else format_scalar(x)) + separator
    if isinstance(x, Vector) and x.type is CHAR and not separator:
        return x.filter(~x.get_null_mask()).data.tobytes().decode(errors="replace")
    return separator.join(as_vector(cast(x, STRING), STRING).to_strings())


@builtin
def split(str: Value, delimiter: str = "") -> Value:
    """Split str at each delimiter, or into characters. A vector returns one row of substrings per string."""

    def split_string(text: Text) -> Vector:
        return Vector(STRING, np.array(text.split(delimiter), object)) if delimiter else _to_char_vector(text.encode())

    strings = check_text(as_vector(str)).to_strings()
    return Tuple([split_string(text) for text in strings], columnar=True) if get_form(str) else split_string(strings[0])


@builtin
def convert_encode(str: Value, src_encode: str, dest_encode: str) -> Value:
    """Return str unchanged. Strings are always Unicode, so srcEncode and destEncode are only validated."""
    for name in (src_encode, dest_encode):
        try:
            codecs.lookup(name)
        except LookupError:
            raise Error(f"There is no encoding named '{name}'.") from None
    return map_text(str, lambda text: text)
