"""Converts exceptions from compiled code into errors with a location in the script."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise

from jobdsl.errors import Error
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.nodes import EMPTY_SPAN, Span

# Compiled code stores its list of spans under this name. Its line numbers are indices into that list.
SPANS_KEY = ".spans"


@contextmanager
def convert_errors() -> Iterator[None]:
    """Re-raise any exception from the block, except `BrokenPipeError`, as a `ScriptError` with its location."""
    try:
        yield
    except BrokenPipeError:
        raise
    except Exception as error:
        script_error = to_script_error(error)
        raise script_error from script_error.__cause__


def to_script_error(error: Exception, *outer_spans: Span) -> ScriptError:
    """Return `error` as a `ScriptError` with its location, and with the original exception as `__cause__`.

    `outer_spans` are enclosing locations that the traceback does not include.
    """
    spans = [*_collect_spans(error), *outer_spans]
    if isinstance(error, ScriptError) and not spans:
        return error
    if isinstance(error, ScriptError):
        spans = [error.span, *error.callers, *spans] if error.span.source.text else spans
    location = spans[0] if spans else EMPTY_SPAN
    callers = tuple(caller for inner, caller in pairwise(spans) if not _contains_span(caller, inner))
    if isinstance(error, ScriptError):
        script_error = type(error)(error.message, location, callers)
        cause = error.__cause__
    else:
        script_error = ScriptError(_format_message(error, location), location, callers)
        cause = error
    script_error.__cause__ = cause
    return script_error


def _collect_spans(error: BaseException | None) -> list[Span]:
    """Return the script locations in the tracebacks of `error` and its causes, innermost first."""
    spans: list[Span] = []
    while error is not None:
        frames = traceback.walk_tb(error.__traceback__)
        spans += [frame.f_builtins[SPANS_KEY][line] for frame, line in frames if SPANS_KEY in frame.f_builtins]
        error = None if isinstance(error, ScriptError) else error.__cause__
    return [span for span in reversed(spans) if span is not EMPTY_SPAN]


def _contains_span(outer: Span, inner: Span) -> bool:
    return outer.source is inner.source and outer.start <= inner.start and inner.end <= outer.end


def _format_message(error: Exception, location: Span) -> str:
    if isinstance(error, Error):
        return str(error)
    if isinstance(error, NameError) and location.text.isidentifier():
        return f"The variable '{location.text}' has no value here."
    if isinstance(error, RecursionError) and location is EMPTY_SPAN:
        return "An expression, a statement or a value is nested too deeply. Break it into smaller ones."
    if isinstance(error, RecursionError):
        return "Calls or values are nested too deeply. Does a function call itself without end?"
    if isinstance(error, MemoryError):
        return "There is not enough memory."
    if isinstance(error, OSError | TypeError):
        return str(error)
    return f"jobdsl failed unexpectedly here ({type(error).__name__}: {error})."
