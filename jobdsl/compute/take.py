"""Gathering and scattering of array items by index."""

from functools import cached_property
from typing import Any

import numpy as np

from jobdsl.compute.jit import Kernel
from jobdsl.compute.partitioning import MAX_LOCAL_ROWS, Partition, is_scattered, partition_by_range
from jobdsl.compute.threads import BLOCK_ROWS, map_blocks, map_chunks, map_parallel

_ITEMS_PER_PAGE = 512


@Kernel
def _take_kernel(positions: np.ndarray, data: np.ndarray, fill: np.ndarray, result: np.ndarray) -> None:
    size = np.uint64(len(data))
    fill_value = fill[0]
    for row in range(len(positions)):
        position = np.uint64(np.int64(positions[row]))
        result[row] = data[position] if position < size else fill_value


class Gather:
    """Gathers the same `positions` from any number of arrays of length `size`."""

    def __init__(self, positions: np.ndarray, size: int) -> None:
        self.positions, self._size = positions, size

    @cached_property
    def _localized(self) -> tuple[Partition, np.ndarray] | None:
        """The positions partitioned for memory locality, with their partition, or None if they are already local."""
        if self._size <= MAX_LOCAL_ROWS or not is_scattered(self.positions, _ITEMS_PER_PAGE):
            return None
        parts = partition_by_range(self.positions, self._size)
        return parts, parts.permute(self.positions)

    def __call__(self, data: np.ndarray, fill: Any = 0) -> np.ndarray:
        """Return the items of `data` at the positions, with `fill` for each position that is out of range."""
        positions = self.positions
        is_supported = data.dtype.kind in "if" and data.itemsize >= 4 and positions.dtype.kind == "i"
        if (
            is_supported
            and positions.ndim == 1
            and len(positions) > 2000
            and _take_kernel.should_compile(len(positions) // 100)
        ):
            if self._localized is None:
                return _take_compiled(data, positions, fill)
            parts, local_positions = self._localized
            return parts.unpermute(_take_compiled(data, local_positions, fill))
        if not len(data):
            return np.full(positions.shape, fill, data.dtype)
        result = data.take(positions, mode="clip")
        unsigned = positions.view(f"u{positions.itemsize}")  # a negative position becomes too large
        if positions.size and unsigned.max() >= len(data):
            result[unsigned >= len(data)] = fill
        return result


def _take_compiled(data: np.ndarray, positions: np.ndarray, fill: Any) -> np.ndarray:
    result = np.empty(len(positions), data.dtype)
    bits = f"i{data.itemsize}"
    source, target, fill_bits = data.view(bits), result.view(bits), np.array([fill], data.dtype).view(bits)
    map_chunks(lambda part: _take_kernel.run_compiled(positions[part], source, fill_bits, target[part]), len(positions))
    return result


def take_or_fill(data: np.ndarray, positions: np.ndarray, fill: Any = 0) -> np.ndarray:
    """Return the items of `data` at `positions`, with `fill` for each position that is out of range."""
    return Gather(positions, len(data))(data, fill)


def scatter_items(data: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return an array with `data[i]` at `indices[i]`. `indices` must be a permutation."""
    if is_scattered(indices, _ITEMS_PER_PAGE):
        parts = partition_by_range(indices, len(indices))
        data, indices = parts.permute(data), parts.permute(indices)
    result = np.empty_like(data)
    map_blocks(lambda block: result.__setitem__(indices[block], data[block]), len(data))
    return result


@Kernel
def _list_rows(flags: np.ndarray, start: int, rows: np.ndarray) -> None:
    """Fill `rows` with `start` plus the indices of the true `flags`. Every index is written, to avoid a branch."""
    row, count = 0, 0
    while count < len(rows):
        rows[np.uint64(count)] = start + row
        count += int(flags[np.uint64(row)])
        row += 1


def find_true_rows(flags: np.ndarray) -> np.ndarray:
    """Return the indices of the true `flags`, as int32."""
    if len(flags) <= BLOCK_ROWS or not _list_rows.should_compile(len(flags) // 100):
        return np.flatnonzero(flags).astype(np.int32)
    blocks, counts = zip(*map_blocks(lambda block: (block, np.count_nonzero(flags[block])), len(flags)), strict=True)
    rows = np.empty(sum(counts), np.int32)
    parts = np.split(rows, np.cumsum(counts[:-1]))

    def fill_block(block_index: int) -> None:
        block, part = blocks[block_index], parts[block_index]
        if 16 * len(part) < block.stop - block.start:  # NumPy skips over long runs of false.
            part[:] = flags[block].nonzero()[0] + block.start
        else:
            _list_rows.run_compiled(flags[block], block.start, part)

    map_parallel(fill_block, range(len(blocks)))
    return rows
