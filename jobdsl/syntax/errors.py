"""Errors that carry a location in a script."""

import unicodedata

from jobdsl.errors import Error
from jobdsl.redaction import mask_passwords
from jobdsl.syntax.nodes import Span

MAX_EXCERPT_WIDTH = 160
MAX_DISPLAYED_CALLERS = 8


class ScriptError(Error):
    """An error with its location, `span`, and the locations of the enclosing calls, `callers`, innermost first."""

    def __init__(self, message: str, span: Span, callers: tuple[Span, ...] = ()) -> None:
        super().__init__(message, span, callers)
        self.message = message
        self.span = span
        self.callers = callers

    def __str__(self) -> str:
        if not self.span.source.text:
            return self.message
        message = self.message
        if self.span.text.startswith(('"', "'", "`")) and _get_redacted_line(self.span):
            message = message.replace(self.span.text, "...")
        lines = [f"{format_location(self.span)}: {message}", *_format_excerpt(self.span)]
        callers = list(dict.fromkeys(self.callers))[:MAX_DISPLAYED_CALLERS]
        lines += [f"  called from {format_location(span)}: {_format_excerpt(span)[0].strip()}" for span in callers]
        return "\n".join(lines)


class ParseError(ScriptError):
    """The source text is not syntactically valid."""


class IncompleteError(ParseError):
    """The source text ends in the middle of a statement."""


class Thrown(Error):
    """The exception that a script's `throw` statement raises."""


def get_line_number(span: Span) -> int:
    """Return the number of the line, within its file, on which `span` starts."""
    return span.source.first_line + span.source.text.count("\n", 0, span.start)


def format_location(span: Span) -> str:
    """Return the file name and line number of `span`, formatted for a message."""
    return f"{span.source.filename}, line {get_line_number(span)}"


def _get_redacted_line(span: Span) -> str | None:
    """Return the redacted first line of `span` if it is part of a call that takes a password, otherwise None."""
    text = span.source.text
    line_index = text.count("\n", 0, span.start)
    line, redacted = (variant.split("\n", line_index + 1)[line_index] for variant in (text, mask_passwords(text)))
    return None if redacted == line else redacted.strip()[:MAX_EXCERPT_WIDTH] or "..."


def _format_excerpt(span: Span) -> tuple[str, ...]:
    """Return the first line of `span`, truncated if it is long, and a line of carets that marks the span."""
    if redacted := _get_redacted_line(span):
        return (f"    {_replace_unprintable(redacted)}",)
    text = span.source.text
    start = max(text.rfind("\n", 0, span.start) + 1, span.start - MAX_EXCERPT_WIDTH // 2)
    line = text[start : start + MAX_EXCERPT_WIDTH].partition("\n")[0]
    line = _replace_unprintable(line)
    before, marked = line[: span.start - start].lstrip(), line[span.start - start : span.end - start]
    return (
        f"    {line.strip()}",
        f"    {' ' * _compute_display_width(before)}{'^' * max(_compute_display_width(marked.rstrip()), 1)}",
    )


def _replace_unprintable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _compute_display_width(text: str) -> int:
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in text)
