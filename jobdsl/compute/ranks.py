"""Ranks and order statistics within windows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jobdsl.compute.jit import Kernel, register_jitable
from jobdsl.compute.nulls import get_valid_mask
from jobdsl.compute.threads import map_chunks, map_parallel

TIES = ("oldest", "latest", "all")
SHORT_WINDOW = 128  # Up to this many rows, a linear scan is faster than a Fenwick tree.
_WINDOWS_PER_CHUNK = 4096
_SELECTED_PER_BATCH = 1 << 20
_NULL = np.iinfo(np.int64).min


@Kernel
def _count_smaller_preceding(values: np.ndarray, starts: np.ndarray, runs: np.ndarray) -> None:
    for row in range(len(values)):
        previous = row - 1
        while previous >= starts[row] and values[previous] < values[row]:
            previous -= int(runs[previous]) + 1
        runs[row] = row - 1 - previous


def count_smaller_preceding(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Count, for each row, the consecutive preceding rows, from `starts[row]` on, whose `values` are smaller."""
    runs = np.empty(len(values), np.int32)
    _count_smaller_preceding(values, starts, runs)
    return runs


# A Fenwick tree counts the codes in a window. Codes number the distinct values from 1 in sorted order; null is 0.


@register_jitable
def _update_count(tree: np.ndarray, code: Any, change: int) -> None:
    node = int(code)
    while 0 < node < len(tree):
        tree[node] += change
        node += node & -node


@register_jitable
def _count_at_most(tree: np.ndarray, code: Any) -> int:
    node = int(code)
    count = 0
    while node > 0:
        count += int(tree[node])
        node -= node & -node
    return count


@register_jitable
def _find_code(tree: np.ndarray, rank: Any) -> int:
    node = 0
    step = len(tree) >> 1
    remaining = int(rank)
    while step:
        count = int(tree[node + step])
        is_beyond = int(count <= remaining)
        node, remaining, step = node + step * is_beyond, remaining - count * is_beyond, step >> 1
    return node + 1


@Kernel
def _compute_order_statistics(
    codes: np.ndarray, starts: np.ndarray, stops: np.ndarray, ranks: np.ndarray, tree: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` the codes at each window's sorted indices `ranks[i]` and `ranks[i] + 1`.

    If `ranks` is empty, write how many codes are less than the window's last code, and how many are at most that.
    """
    begin = end = 0
    for window in range(len(starts)):
        start, stop = int(starts[window]), max(int(stops[window]), int(starts[window]))
        for row in range(min(end, stop), max(end, stop)):
            _update_count(tree, codes[row], 1 if stop > end else -1)
        for row in range(min(begin, start), max(begin, start)):
            _update_count(tree, codes[row], -1 if start > begin else 1)
        begin, end = start, stop
        for part in range(2):
            if len(ranks):
                out[window, part] = _find_code(tree, ranks[window] + part)
            else:
                out[window, part] = _count_at_most(tree, codes[stop - 1] - 1 + part)


def _compute_in_chunks(
    values: np.ndarray, starts: np.ndarray, stops: np.ndarray, ranks: np.ndarray, finish: Callable[..., np.ndarray]
) -> np.ndarray:
    """Compute order statistics of `values` for a few thousand windows at a time, which keeps the tree small."""
    step = max(_WINDOWS_PER_CHUNK, 2 * int((stops - starts).max(initial=0)))

    def process_chunk(begin: int) -> np.ndarray:
        part = slice(begin, begin + step)
        low = int(starts[part].min(initial=len(values)))
        covered = values[low : max(stops[part].max(initial=0), starts[part].max(initial=0))]
        is_valid = get_valid_mask(covered)
        codes = np.zeros(len(covered), np.int32)
        distinct, inverse = np.unique(covered[is_valid], return_inverse=True)
        codes[is_valid] = inverse + 1
        tree = np.zeros(2 << len(distinct).bit_length(), np.int32)
        out = np.empty((len(starts[part]), 2), np.int32)
        _compute_order_statistics.run(
            8 * len(codes), codes, starts[part] - low, stops[part] - low, ranks[part], tree, out
        )
        return finish(distinct, out)

    return np.concatenate(map_parallel(process_chunk, range(0, len(starts) or 1, step)))


@Kernel
def _select_in_short_windows(
    starts: np.ndarray, stops: np.ndarray, values: np.ndarray, ranks: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` the order statistics at `ranks` of the short windows `starts[i]:stops[i]` of `values`.

    `buffer` holds the window's floats sorted, and is updated branch-free.
    """
    buffer = np.empty(SHORT_WINDOW + 1)
    begin = end = count = 0
    for window in range(len(starts)):
        start, stop = int(starts[window]), max(int(stops[window]), int(starts[window]))
        if not begin <= start <= end <= stop:
            begin = start
            end = start
            count = 0
        for row in range(begin, start):
            removed = values[row]
            if removed == removed:
                count -= 1
                for index in range(count):
                    current, following = buffer[index], buffer[index + 1]
                    buffer[index] = current if current < removed else following
        for row in range(end, stop):
            added = values[row]
            if added == added:
                buffer[count], previous = np.inf, -np.inf
                count += 1
                for index in range(count):
                    current = buffer[index]
                    buffer[index], previous = min(max(previous, added), current), current
        begin, end = start, stop
        for part in range(2):
            out[window, part] = buffer[ranks[window] + part] if ranks[window] + part < count else np.nan


@Kernel
def _rank_in_short_windows(starts: np.ndarray, stops: np.ndarray, keys: np.ndarray, out: np.ndarray) -> None:
    for window in range(len(starts)):
        below = not_above = 0
        for row in range(starts[window], stops[window]):
            key, last = keys[np.uint64(row)], keys[np.uint64(stops[window] - 1)]
            below += int((key < last) & (key != _NULL))
            not_above += int((key <= last) & (key != _NULL))
        out[window, 0], out[window, 1] = below, not_above


def select_order_statistics(values: np.ndarray, starts: np.ndarray, stops: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return, for each window `i` of `values`, the floats at the sorted indices `ranks[i]` and `ranks[i] + 1`."""
    if (max_length := int((stops - starts).max(initial=0))) <= SHORT_WINDOW:
        out = np.empty((len(starts), 2))
        cost = max_length * len(starts)
        map_chunks(
            lambda chunk: _select_in_short_windows.run(
                cost, starts[chunk], stops[chunk], values, ranks[chunk], out[chunk]
            ),
            len(out),
        )
        return out
    return _compute_in_chunks(
        values, starts, stops, ranks, lambda distinct, codes: np.append(distinct, np.nan).take(codes - 1, mode="clip")
    )


def rank_last_values(values: np.ndarray, starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Count, in each window of the int64 `values`, those less than its last value, and the others equal to it."""
    if (max_length := int((stops - starts).max(initial=0))) <= SHORT_WINDOW:
        out = np.empty((len(starts), 2), np.int32)
        cost = max_length * len(starts)
        map_chunks(
            lambda chunk: _rank_in_short_windows.run(cost, starts[chunk], stops[chunk], values, out[chunk]), len(out)
        )
    else:
        out = _compute_in_chunks(values, starts, stops, np.empty(0, np.int64), lambda _, counts: counts)
    below, not_above = out.T
    return below, not_above - below - 1


@Kernel
def _select_top_rows(
    starts: np.ndarray, first: int, keys: np.ndarray, top: int, ties: int, buffer: np.ndarray, selected: np.ndarray
) -> np.ndarray:
    """Fill `selected` for the windows from `first` on until it is full, and return each window's offset in it."""
    offsets = np.zeros(len(starts) - first + 1, np.int64)
    count = 0
    for window in range(first, len(starts)):
        begin = window if window > first else int(starts[window])
        for index in range(count):
            if buffer[index] < starts[window]:
                begin = int(starts[window])
        if begin < window or starts[window] == window:
            count = 0
        for row in range(begin, window + 1):
            if keys[row] == _NULL:
                continue
            index = count
            while index and (
                keys[buffer[index - 1]] > keys[row] or (ties == 1 and keys[buffer[index - 1]] == keys[row])
            ):
                buffer[index] = buffer[index - 1]
                index -= 1
            buffer[index] = row
            count += 1
            while count > top and (ties < 2 or keys[buffer[count - 1]] > keys[buffer[top - 1]]):
                count -= 1
        filled = offsets[window - first]
        if filled + count > len(selected):
            return offsets[: window - first + 1]
        for index in range(count):
            selected[filled + index] = buffer[index]
        offsets[window - first + 1] = filled + count
    return offsets


def find_smallest_rows(
    keys: np.ndarray, starts: np.ndarray, top: int, ties: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the rows with the `top` smallest int64 `keys` in the window ending at each row, with per-window offsets.

    The windows are yielded in one or more batches. `ties` selects the "oldest", the "latest" or "all" tied rows.
    """
    first = 0
    buffer = np.empty(len(keys) + 1, np.int32)
    while True:
        selected = np.empty(max(_SELECTED_PER_BATCH, len(keys)), np.int32)
        offsets = _select_top_rows.run(5 * len(keys), starts, first, keys, top, TIES.index(ties), buffer, selected)
        yield selected[: offsets[-1]], offsets
        if (first := first + len(offsets) - 1) == len(starts):
            return
