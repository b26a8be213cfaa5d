"""Reads script files and parses source text into a Lark parse tree."""

import os
import sys
import unicodedata
from functools import cache
from pathlib import Path

import platformdirs
from lark import Lark, Token, Tree, UnexpectedCharacters, UnexpectedToken

from jobdsl.errors import Error
from jobdsl.syntax.errors import IncompleteError, ParseError
from jobdsl.syntax.nodes import Source, Span
from jobdsl.syntax.tokens import PostLexer, TokenError

MAX_SCRIPT_SIZE = 4_000_000
_TOO_LARGE_MESSAGE = f"is larger than a script may be ({MAX_SCRIPT_SIZE:,} characters). Load data from a file instead."
_STRAIGHT_QUOTES = str.maketrans("\u201c\u201d\u2018\u2019", "\"\"''")


def read_script(path: str | Path) -> str:
    """Return the text of the script file at `path`.

    Raise `Error` if it is unreadable, is not UTF-8, or exceeds `MAX_SCRIPT_SIZE`.
    """
    try:
        with Path(path).open(encoding="utf-8-sig") as file:
            text = file.read(MAX_SCRIPT_SIZE + 1)
    except UnicodeDecodeError:
        raise Error(f"{path} is not UTF-8 text. Save the script as UTF-8.") from None
    except (OSError, ValueError) as error:
        raise Error(f"Cannot read the script {path}: {getattr(error, 'strerror', error)}.") from None
    if len(text) > MAX_SCRIPT_SIZE:
        raise Error(f"{path} {_TOO_LARGE_MESSAGE}")
    return text


def make_source(text: str, filename: str) -> Source:
    """Return a `Source` for `text`, without a byte order mark and with normalized line endings."""
    if len(text) > MAX_SCRIPT_SIZE:
        raise Error(f"{filename} {_TOO_LARGE_MESSAGE}")
    return Source(filename, text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n"))


def parse(source: Source) -> Tree:
    """Parse `source` into a Lark tree in which each expression is still a flat chain. Raise `ParseError` if invalid."""
    try:
        return _get_parser().parse(source.text)
    except TokenError as error:
        message, token, is_incomplete = error.args
        raise (IncompleteError if is_incomplete else ParseError)(message, get_span(token, source)) from None
    except UnexpectedCharacters as error:
        span = Span(source, error.pos_in_stream or 0, (error.pos_in_stream or 0) + 1)
        if error.char in "\"'":
            raise IncompleteError("This string is never closed.", span) from None
        normalized = unicodedata.normalize("NFKC", error.char).translate(_STRAIGHT_QUOTES)
        hint = f" Write {normalized} instead." if normalized != error.char and normalized.isascii() else ""
        raise ParseError(f"Unexpected character {error.char!r}.{hint}", span) from None
    except UnexpectedToken as error:
        span = get_span(error.token, source)
        if error.token.type == "$END":
            raise IncompleteError("The script ends in the middle of a statement.", span) from None
        description = "end of line" if error.token == "\n" else f"'{span.text}'"
        hint = " To compare, write ==." if error.token.type == "_ASSIGN" else ""
        raise ParseError(f"Unexpected {description}.{hint}", span) from None


def is_complete(text: str) -> bool:
    """Return False if `text` needs more lines. Text with any other error is complete, so that running it reports it."""
    try:
        last = parse(make_source(text, "<input>"))
    except IncompleteError:
        return False
    except Error:
        return True
    while isinstance(last, Tree) and last.data not in ("chain", "block") and last.children:
        last = next((child for child in reversed(last.children) if child is not None), last.children[0])
    final = last.children[-1] if isinstance(last, Tree) and last.data == "chain" else None
    return not (isinstance(final, Token) and final.type in ("OPERATOR", "COLON"))


def get_span(item: Tree | Token, source: Source) -> Span:
    """Return the span of `item`, a tree or a token, within `source`."""
    location = item if isinstance(item, Token) else item.meta
    return Span(source, getattr(location, "start_pos", 0), getattr(location, "end_pos", 0))


@cache
def _get_parser() -> Lark:
    grammar = Path(__file__).with_name("grammar.lark").read_text(encoding="utf-8")
    return Lark(
        grammar,
        parser="lalr",
        lexer="basic",
        postlex=PostLexer(),
        propagate_positions=True,
        cache=_get_grammar_cache_path(),
    )


def _get_grammar_cache_path() -> str | bool:
    directory = get_private_cache_directory()
    return bool(directory) and f"{directory}/grammar-{sys.implementation.cache_tag}.lalr"


def get_private_cache_directory() -> Path | None:
    """Return the user's cache directory, or None if it cannot be created or another user can write to it.

    Lark and Numba unpickle their cache files, so a directory that others can write to is unsafe.
    """
    directory = platformdirs.user_cache_path("jobdsl")
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = directory.stat()
    except OSError:
        return None
    return directory if status.st_uid == os.getuid() and not status.st_mode & 0o022 else None
