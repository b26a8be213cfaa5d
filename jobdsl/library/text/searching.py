"""Searching strings for substrings, wildcard patterns and regular expressions."""

import fnmatch
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.text.vectorize import Text, check_text, map_text, map_text_pairs
from jobdsl.values import BOOL, INT, STRING, Tuple, Type, Value, Vector, as_vector, get_form
from jobdsl.values.arguments import as_str, require_at_least
from jobdsl.values.operators import not_
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from pyarrow import compute as pc
else:
    pc = import_lazily("pyarrow.compute")

_TO_GLOB = str.maketrans({"%": "*", "*": "[*]", "[": "[[]"})
_TO_SQL_LIKE = str.maketrans({"?": "_", "_": r"\_"})
_POSIX_CLASSES = {
    "alpha": "a-zA-Z", "digit": "0-9", "alnum": "a-zA-Z0-9", "upper": "A-Z", "lower": "a-z", "space": r"\s",
    "blank": r" \t", "xdigit": "0-9a-fA-F", "punct": r"!-/:-@\[-`{-~",
}  # fmt: skip


def _search_strings(
    x: Value, search_key: Value, scalar_function: Callable[[str, str], Any], arrow_name: str | None, type: Type
) -> Value:
    if isinstance(x, str) and isinstance(search_key, str):
        return scalar_function(x, search_key)
    if get_form(search_key):
        return map_text_pairs(
            x, search_key, lambda text, substring: scalar_function(text, as_str(substring, "str")), type
        )
    substring = as_str(search_key, "str")
    arrow_function = (lambda strings: getattr(pc, arrow_name)(strings, substring)) if arrow_name else None
    return map_text(x, lambda text: scalar_function(text, substring), arrow_function, type)


@builtin(elementwise=True)
def starts_with(x: Value, str: Value) -> Value:
    """Return whether X starts with str."""
    return _search_strings(x, str, lambda text, substring: text.startswith(substring), "starts_with", BOOL)


@builtin(elementwise=True)
def ends_with(x: Value, str: Value) -> Value:
    """Return whether X ends with str."""
    return _search_strings(x, str, lambda text, substring: text.endswith(substring), "ends_with", BOOL)


@builtin("strpos", "strFind", elementwise=True)
def strpos(x: Value, str: Value) -> Value:
    """Return the zero-based index of the first occurrence of str in X, or -1."""
    return _search_strings(x, str, lambda text, substring: text.find(substring), None, INT)  # Arrow would count bytes


@lru_cache(maxsize=256)
def _compile_wildcards(pattern: str, ignore_case: bool) -> re.Pattern[str]:
    return re.compile(fnmatch.translate(pattern.translate(_TO_GLOB)), re.IGNORECASE if ignore_case else 0)


def _match_wildcards(x: Value, pattern: str, ignore_case: bool) -> Value:
    match = _compile_wildcards(pattern, ignore_case).match

    def match_array(strings: Any) -> Any:
        return pc.match_like(strings, pattern.translate(_TO_SQL_LIKE), ignore_case=ignore_case)

    # Arrow mishandles some patterns that contain a backslash.
    return map_text(x, lambda text: match(text) is not None, None if "\\" in pattern else match_array, BOOL)


@builtin(elementwise=True)
def like(x: Value, pattern: str) -> Value:
    """Return whether X matches pattern, in which % matches any string and ? any character."""
    return _match_wildcards(x, pattern, ignore_case=False)


@builtin(elementwise=True)
def not_like(x: Value, pattern: str) -> Value:
    """Return whether X does not match pattern: the negation of `like`."""
    return not_(_match_wildcards(x, pattern, ignore_case=False))


@builtin(elementwise=True)
def ilike(x: Value, pattern: str) -> Value:
    """Return whether X matches pattern, as in `like`, ignoring case."""
    return _match_wildcards(x, pattern, ignore_case=True)


@lru_cache(maxsize=256)
def _compile_regex(pattern: str) -> re.Pattern[str]:
    translated = re.sub(r"\[:(\w+):]", lambda match: _POSIX_CLASSES.get(match[1], match[0]), pattern)
    try:
        return re.compile(translated, re.ASCII)
    except re.error as error:
        raise Error(f"'{pattern}' is not a regular expression: {error}.") from None


@builtin(elementwise=True)
def regex_find(str: Value, pattern: str, offset: int = 0) -> Value:
    """Return the index of the first match of the regular expression pattern in str, at or after offset, or -1."""
    search = _compile_regex(pattern).search
    start = require_at_least(0, offset, "offset")
    return map_text(str, lambda text: start + match.start() if (match := search(text[start:])) else -1, type=INT)


@builtin
def regex_find_str(str: Value, pattern: str, only_first: bool = True, offset: int = 0) -> Value:
    """Return the first match of pattern in str at or after offset, or all matches if onlyFirst is false."""
    regex, start = _compile_regex(pattern), require_at_least(0, offset, "offset")

    def iterate_matches(text: Text) -> Iterator[Text]:
        return filter(None, (match[0] for match in regex.finditer(text[start:])))

    if only_first:
        return map_text(str, lambda text: next(iterate_matches(text), ""))
    rows = [Vector.from_items(STRING, iterate_matches(text)) for text in check_text(as_vector(str)).to_strings()]
    return Tuple(rows, columnar=True) if get_form(str) else rows[0]


@builtin(elementwise=True)
def regex_count(str: Value, pattern: str, offset: int = 0) -> Value:
    """Return the number of matches of the regular expression pattern in str, at or after offset."""
    find_all = _compile_regex(pattern).findall
    start = require_at_least(0, offset, "offset")
    return map_text(str, lambda text: len(find_all(text[start:])), type=INT)


@builtin(elementwise=True)
def regex_replace(str: Value, pattern: str, replacement: str, offset: int = 0) -> Value:
    """Replace every match of pattern in str, at or after offset. $1 in replacement refers to the first group."""
    regex, start = _compile_regex(pattern), require_at_least(0, offset, "offset")

    def translate_escape(match: re.Match[Any]) -> Any:
        if match[1] and int(match[1]) <= regex.groups:
            return rf"\g<{match[1]}>"
        return "" if match[1] else match[0].replace("\\", "\\\\")

    template = re.sub(r"[$\\](\d)|\\", translate_escape, replacement)
    return map_text(str, lambda text: text[:start] + regex.sub(template, text[start:]), type=STRING)


def _register_string_predicate(name: str, predicate: Callable[[str], bool], help: str) -> None:
    builtin(name, help=help, elementwise=True)(lambda x: map_text(x, predicate, type=BOOL))


_register_string_predicate("isAlpha", str.isalpha, "Return whether X contains only letters.")
_register_string_predicate("isAlNum", str.isalnum, "Return whether X contains only letters and digits.")
_register_string_predicate("isDigit", str.isdecimal, "Return whether X contains only digits.")
_register_string_predicate("isNumeric", str.isdecimal, "Return whether X contains only digits.")
_register_string_predicate("isSpace", str.isspace, "Return whether X contains only whitespace.")
_register_string_predicate("isLower", str.islower, "Return whether X has letters, and all are lowercase.")
_register_string_predicate("isUpper", str.isupper, "Return whether X has letters, and all are uppercase.")
_register_string_predicate(
    "isTitle", str.istitle, "Return whether X has words, and only the first letter of each is uppercase."
)
