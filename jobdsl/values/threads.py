"""The thread helpers of `compute`, limited to the parallelism of the current execution."""

import contextlib
import copy
from typing import Any

import numpy as np

from jobdsl.compute import threads
from jobdsl.compute.take import take_or_fill
from jobdsl.compute.threads import map_blocks, map_chunks, map_parallel
from jobdsl.values.context import get_context

__all__ = ["copy_array", "map_blocks", "map_chunks", "map_parallel", "take_or_fill"]


class _ContextThreadBudget(threads.ThreadBudget):
    def get_thread_count(self) -> int:
        return max(get_context().parallelism, 1)

    def divide_among(self, count: int) -> contextlib.AbstractContextManager[Any]:
        context = copy.copy(get_context())
        context.parallelism //= count
        return context.activate()


threads.thread_budget = _ContextThreadBudget()


def copy_array(data: np.ndarray, dtype: np.dtype | type | None = None) -> np.ndarray:
    """Return a copy of `data`, cast to `dtype` if it is set. A long array is copied on several threads."""
    if len(data) < 2 * threads.MIN_ROWS_PER_THREAD or data.dtype.hasobject:
        return data.astype(data.dtype if dtype is None else dtype)
    result = np.empty_like(data, dtype)
    map_chunks(lambda part: np.copyto(result[part], data[part], casting="unsafe"), len(data))
    return result
