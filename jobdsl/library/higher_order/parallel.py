"""Executing a list of calls sequentially or on a thread pool."""

import contextvars
import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jobdsl.lazy import import_lazily
from jobdsl.values import Value
from jobdsl.values.context import get_context

if TYPE_CHECKING:
    import ctypes
    from concurrent import futures
else:
    ctypes = import_lazily("ctypes")
    futures = import_lazily("concurrent.futures")

Calls = Sequence[Sequence[Value]]
Runner = Callable[[Callable[..., Value], Calls], list[Value]]

_BATCHES_PER_THREAD = 64  # enough to balance the load, with negligible dispatch overhead
# A waiting thread receives its own interrupt only between waits.
_POLL_INTERVAL_SECONDS = 0.1


def call_sequentially(function: Callable[..., Value], calls: Calls) -> list[Value]:
    """Call `function` with each argument list in `calls`, and return the results."""
    return [function(*args) for args in calls]


def call_in_parallel(function: Callable[..., Value], calls: Calls) -> list[Value]:
    """Execute `calls` on threads that divide the run's parallelism, so that nested calls stay within it.

    A `KeyboardInterrupt` is propagated to the threads, and re-raised once they have stopped.
    """
    context = get_context()
    thread_count = min(context.parallelism, len(calls))
    if thread_count < 2:
        return call_sequentially(function, calls)
    thread_context = dataclasses.replace(context, parallelism=context.parallelism // thread_count)
    batch_size = len(calls) // (thread_count * _BATCHES_PER_THREAD) + 1
    active_threads = _ActiveThreads()

    def run_batch(start: int) -> list[Value]:
        with active_threads, thread_context.activate():
            return call_sequentially(function, calls[start : start + batch_size])

    pool = futures.ThreadPoolExecutor(thread_count)
    batches: list[futures.Future[list[Value]]] = []
    try:
        batches += (
            pool.submit(contextvars.copy_context().run, run_batch, start) for start in range(0, len(calls), batch_size)
        )
        _wait_for_batches(batches)
    except KeyboardInterrupt:
        active_threads.interrupt()
        raise
    finally:
        pool.shutdown(cancel_futures=True)
    return [result for batch in batches for result in batch.result()]


def _wait_for_batches(batches: list[futures.Future[list[Value]]]) -> None:
    """Wait for `batches` to finish. After a failure, cancel those that have not started."""
    for position, batch in enumerate(batches):
        while not batch.done():
            futures.wait([batch], _POLL_INTERVAL_SECONDS)
        if not batch.cancelled() and batch.exception():
            for later in batches[position:]:
                later.cancel()


class _ActiveThreads:
    """A context manager that tracks the threads inside it, so that they can be interrupted."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: set[int] = set()
        self._is_interrupted = False

    def __enter__(self) -> None:
        with self._lock:
            if self._is_interrupted:
                raise KeyboardInterrupt
            self._threads.add(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._threads.discard(threading.get_ident())

    def interrupt(self) -> None:
        """Raise `KeyboardInterrupt` in each active thread.

        Python delivers signals only to the main thread, and compiled loops do not poll for cancellation.
        """
        with self._lock:
            self._is_interrupted = True
            for thread in self._threads:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt))
