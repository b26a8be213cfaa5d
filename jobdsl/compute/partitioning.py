"""Rows split into numbered parts: counting them, permuting them by part, and updating a state per part.

A CPU's TLB holds about a thousand pages, and random access to more is up to ten times slower. Scattered rows are
therefore first partitioned by destination range, which keeps each of the two passes within a few hundred pages.
"""

import functools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jobdsl.compute.jit import Kernel
from jobdsl.compute.segments import compute_offsets
from jobdsl.compute.threads import map_blocks, map_parallel, map_segments, split_into_chunks

MAX_LOCAL_ROWS = 2**19  # this many rows fit in the pages that the TLB holds
TLB_PAGES = 750  # leaves a margin for the loop's other reads
PAGE_BYTES = 4096
COARSE_PARTS = 256
_SAMPLE_ROWS = 8192


@Kernel
def _count_codes(codes: np.ndarray, sizes: np.ndarray) -> None:
    for row in range(len(codes)):
        sizes[np.uint32(codes[row])] += 1


@Kernel
def _move_values(codes: np.ndarray, cursors: np.ndarray, undo: bool, values: np.ndarray, arranged: np.ndarray) -> None:
    """Copy each of `values` to the next free index of its part in `arranged`, or back from there if `undo` is set."""
    for row in range(len(codes)):
        part = np.uint32(codes[row])
        index = np.uint64(cursors[part])
        cursors[part] += 1
        if undo:
            values[row] = arranged[index]
        else:
            arranged[index] = values[row]


def is_scattered(indices: np.ndarray, items_per_page: int) -> bool:
    """Return whether `indices` is long and a sample of it touches more pages than the TLB holds."""
    if len(indices) <= MAX_LOCAL_ROWS:
        return False
    return len(np.unique(indices[len(indices) // 2 :][:_SAMPLE_ROWS] // items_per_page)) > TLB_PAGES


class UpdateResult(NamedTuple):
    """The state of each chunk of rows, and whether the kernel skipped any row."""

    states: list[np.ndarray]
    has_skipped: bool


class Partition:
    """Row i is in part `codes[i]`. Some parts may be empty."""

    def __init__(self, codes: np.ndarray, count: int) -> None:
        self.codes = codes.astype(np.int32, copy=False)
        self.count = count

    @cached_property
    def _chunks(self) -> list[slice]:
        return split_into_chunks(len(self.codes), min_rows=8 * self.count)  # otherwise merging costs more than updating

    def _has_scattered_states(self, states: np.ndarray) -> bool:
        pages = states.nbytes // PAGE_BYTES
        return pages > TLB_PAGES and is_scattered(self.codes, max(self.count // pages, 1))

    @cached_property
    def _has_scattered_rows(self) -> bool:
        return self.count > TLB_PAGES and is_scattered(self.codes, 1)

    @cached_property
    def _coarse(self) -> Partition:
        return partition_by_range(self.codes, self.count)

    @cached_property
    def _local_codes(self) -> np.ndarray:
        """The codes in the order of `_coarse`, where each part's rows are close in memory."""
        return self._coarse.permute(self.codes)

    @cached_property
    def _chunk_sizes(self) -> list[np.ndarray]:
        return self.update_states(_count_codes, lambda: np.zeros(self.count, np.int32)).states

    @cached_property
    def sizes(self) -> np.ndarray:
        """The number of rows in each part."""
        return functools.reduce(np.add, self._chunk_sizes).astype(np.int64)

    @cached_property
    def offsets(self) -> np.ndarray:
        """The start of each part in `order`, followed by the row count."""
        return compute_offsets(self.sizes)

    @cached_property
    def order(self) -> np.ndarray:
        """The row indices, stably sorted by part."""
        return self.permute(np.arange(len(self.codes), dtype=np.int32))

    @cached_property
    def inverse_order(self) -> np.ndarray:
        """The index of each row in `order`."""
        return self.unpermute(np.arange(len(self.codes), dtype=np.int32))

    def permute(self, values: np.ndarray) -> np.ndarray:
        """Return a new array of `values` permuted by `order`."""
        return self._apply_permutation(values, undo=False)

    def unpermute(self, arranged: np.ndarray) -> np.ndarray:
        """Return `arranged` in the original row order, undoing `permute`."""
        return self._apply_permutation(arranged, undo=True)

    def _apply_permutation(self, source: np.ndarray, undo: bool) -> np.ndarray:
        if source.dtype.hasobject or source.itemsize < 4:
            return source.take(self.inverse_order if undo else self.order)
        needs_two_passes = self._has_scattered_rows
        source = self._coarse.permute(source) if needs_two_passes and not undo else source
        result = np.empty(len(source), source.dtype)
        bits = f"i{source.itemsize}"
        values, arranged = (array.view(bits) for array in ((result, source) if undo else (source, result)))
        if needs_two_passes:
            shared = self.offsets.astype(np.int32)
            self._coarse.map_part_ranges(
                lambda rows: _move_values(self._local_codes[rows], shared, undo, values[rows], arranged)
            )
            return self._coarse.unpermute(result) if undo else result
        cursors = np.cumsum([self.offsets[:-1], *self._chunk_sizes[:-1]], axis=0, dtype=np.int32)

        def move_chunk(chunk_index: int) -> None:
            rows = self._chunks[chunk_index]
            _move_values(self.codes[rows], cursors[chunk_index], undo, values[rows], arranged)

        map_parallel(move_chunk, range(len(cursors)))
        return result

    def map_part_ranges(self, function: Callable[[slice], Any]) -> list[Any]:
        """Call `function` on a few slices of `order` in parallel, and return the results. No part spans two slices."""
        offsets = self.offsets
        return map_segments(lambda parts: function(slice(offsets[parts.start], offsets[parts.stop])), offsets)

    def update_states(
        self, update: Callable[..., Any], make_state: Callable[[], np.ndarray], *args: Any
    ) -> UpdateResult:
        """Call `update(codes, *args, state)` on chunks of rows, with states from `make_state`.

        A one-dimensional array in `args` has one item per row. Each part receives its rows in order. `update` may
        return whether it skipped a row.
        """
        if self._has_scattered_states(state := make_state()):
            local_args = [self._coarse.permute(x) if np.ndim(x) == 1 else x for x in args]
            return self._coarse.update_shared_state(update, state, self._local_codes, *local_args)
        states = [state, *(make_state() for _ in self._chunks[1:])]

        def update_chunk(chunk_index: int) -> Any:
            return update(*_slice_arguments(self._chunks[chunk_index], self.codes, *args), states[chunk_index])

        return UpdateResult(states, any(map_parallel(update_chunk, range(len(states)))))

    def update_shared_state(self, update: Callable[..., Any], state: np.ndarray, *args: Any) -> UpdateResult:
        """Apply `update` like `update_states`, to `args` already permuted by `order`. The threads share one `state`."""
        return UpdateResult(
            [state], any(self.map_part_ranges(lambda rows: update(*_slice_arguments(rows, *args), state)))
        )


def _slice_arguments(rows: slice, *args: Any) -> list[Any]:
    return [x[rows] if np.ndim(x) == 1 else x for x in args]


def partition_by_range(indices: np.ndarray, size: int) -> Partition:
    """Partition rows by the range of `0..size` that their `indices` fall in. Out-of-range indices are clipped."""
    width = size // COARSE_PARTS + 1
    codes = np.empty(len(indices), np.int32)
    width |= 0x511 if width > 4096 else 0  # Power-of-two widths would cause cache set conflicts.
    last = size // width
    map_blocks(lambda block: (indices[block] // width).clip(0, last, out=codes[block], casting="unsafe"), len(indices))
    return Partition(codes, last + 1)
