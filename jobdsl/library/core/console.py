"""Output, sleeping, timing and the version."""

import platform
import time

from jobdsl.errors import Error
from jobdsl.values import Value, call_function, is_null, to_text
from jobdsl.values.arguments import require_at_least
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.version import VERSION


def _format_output(x: Value) -> str:
    return "" if is_null(x) else to_text(x)


@builtin
def print_(*x: Value) -> None:
    """Print each argument in X on a separate line. In a job, the lines go to the run's log."""
    for value in x:
        get_context().write(_format_output(value))


@builtin
def write_log(*x: Value) -> None:
    """Write each argument in X to the log on a separate line."""
    for value in x:
        get_context().log(_format_output(value))


@builtin
def sleep(x: float) -> None:
    """Wait for X milliseconds."""
    if x < 0:
        raise Error(f"X cannot be negative, but is {x:g} milliseconds.")
    deadline = time.monotonic() + x / 1000
    # Sleep in short intervals, since a `peach` thread receives an interrupt only between them.
    while (remaining_seconds := deadline - time.monotonic()) > 0:
        time.sleep(min(remaining_seconds, 0.1))


@builtin
def eval_timer(funcs: Value, count: int = 1) -> float:
    """Return the milliseconds taken to call funcs, a function without arguments or a tuple of them, count times."""
    start = time.perf_counter()
    for _ in range(require_at_least(1, count, "count")):
        call_function(funcs)
    return (time.perf_counter() - start) * 1000


@builtin
def version() -> str:
    """Return the version of the language, followed by that of jobdsl, the operating system and the processor."""
    return f"3.00.0 jobdsl {VERSION} {platform.system().upper()} {platform.machine()}"
