"""Parallel execution, on threads, of functions that release the GIL.

Starting a thread takes five times as long as waking one, and a query does it dozens of times, so idle threads wait
briefly for another task before they exit. A ThreadPoolExecutor would keep them forever, and rejects tasks at
interpreter shutdown.
"""

import contextlib
import contextvars
import itertools
import os
import threading
from collections.abc import Callable, Sequence
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

MIN_ROWS_PER_THREAD = 150_000
BLOCK_ROWS = 2**17  # a block's intermediate results fit in the CPU cache
_MAX_CHUNK_ROWS = 2**23  # bounds the latency of an interrupt
_IDLE_SECONDS = 0.2


class ThreadBudget:
    """The number of threads that the caller may use. `values` installs a subclass that reads the current context."""

    def get_thread_count(self) -> int:
        return 1

    def divide_among(self, count: int) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager in which the budget is that of one of `count` threads."""
        return contextlib.nullcontext()


thread_budget = ThreadBudget()

_Inbox = SimpleQueue[tuple[Callable[[], None], SimpleQueue[None]]]
_idle_inboxes: list[_Inbox] = []
os.register_at_fork(after_in_child=_idle_inboxes.clear)


def _run_tasks(inbox: _Inbox) -> None:
    while True:
        try:
            task, finished = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with contextlib.suppress(ValueError):  # `_submit_task` has just claimed this thread.
                return _idle_inboxes.remove(inbox)
        else:
            task()
            del task  # release the caller's arrays
            _idle_inboxes.append(inbox)
            finished.put(None)


def _submit_task(task: Callable[[], None], finished: SimpleQueue[None]) -> None:
    try:
        inbox = _idle_inboxes.pop()
    except IndexError:
        threading.Thread(target=_run_tasks, args=[inbox := _Inbox()], daemon=True).start()
    inbox.put((task, finished))


def map_parallel[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], use_threads: bool = True
) -> list[Result]:
    """Return `function(item)` for each of `items`, computed on several threads if `use_threads` is set.

    The calling thread takes part. No new item is started after an exception or an interrupt.
    """
    count = min(thread_budget.get_thread_count(), len(items)) if use_threads and len(items) > 1 else 1
    if count == 1:
        return [function(item) for item in items]
    results: list[Any] = [None] * len(items)
    pending = iter(range(len(items)))
    failures: dict[int, BaseException] = {}

    def process_items() -> None:
        index = -1
        try:
            with thread_budget.divide_among(count):
                while not failures and (index := next(pending, -1)) >= 0:
                    results[index] = function(items[index])
        except BaseException as failure:
            failures[index if isinstance(failure, Exception) else -1] = failure

    finished = SimpleQueue[None]()
    for _ in range(count - 1):
        _submit_task(partial(contextvars.copy_context().run, process_items), finished)
    contextvars.copy_context().run(process_items)
    for _ in range(count - 1):
        finished.get()
    if failures:
        raise failures[min(failures)]
    return results


def split_into_chunks(size: int, min_rows: int = 0) -> list[slice]:
    """Split `size` rows into slices for the available threads. If there are several, each has at least `min_rows`."""
    max_chunks = size // max(MIN_ROWS_PER_THREAD, min_rows)
    if max_chunks < 2:
        return [slice(0, size)]
    threads = thread_budget.get_thread_count()
    count = min(threads * (size // (threads * _MAX_CHUNK_ROWS) + 1), max_chunks)
    return list(itertools.starmap(slice, itertools.pairwise(size * part // count for part in range(count + 1))))


def map_chunks[Result](function: Callable[[slice], Result], size: int) -> list[Result]:
    """Call `function` in parallel on each slice of `split_into_chunks(size)`, and return the results."""
    return map_parallel(function, split_into_chunks(size))


def map_blocks[Result](function: Callable[[slice], Result], size: int) -> list[Result]:
    """Call `function` on each slice of `BLOCK_ROWS` out of `size` rows, and return the results."""
    blocks = [slice(start, min(start + BLOCK_ROWS, size)) for start in range(0, size, BLOCK_ROWS)]
    return map_parallel(function, blocks, size >= 2 * MIN_ROWS_PER_THREAD)


def map_segments[Result](function: Callable[[slice], Result], offsets: np.ndarray) -> list[Result]:
    """Call `function` in parallel on ranges of the segments between `offsets`, balanced by row count."""
    boundaries = [
        0,
        *(int(offsets.searchsorted(part.start)) for part in split_into_chunks(int(offsets[-1]))[1:]),
        len(offsets) - 1,
    ]
    return map_parallel(function, list(itertools.starmap(slice, itertools.pairwise(boundaries))))
