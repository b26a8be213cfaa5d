"""A stable radix sort of 64-bit integers."""

import functools
import math

import numpy as np

from jobdsl.compute.jit import Kernel
from jobdsl.compute.partitioning import MAX_LOCAL_ROWS, Partition
from jobdsl.compute.threads import map_blocks, map_segments
from jobdsl.compute.window_frames import Buckets

_MAX_DIGITS = 4096  # the bucket limit for a segment that fits in the TLB
_FIRST_BITS = 9
_MAX_LOCAL_PAIRS = MAX_LOCAL_ROWS // 4  # (key, row) pairs, each with a scratch copy
_INSERTION_SORT_ROWS = 24  # a segment up to this length is sorted by insertion
_SAMPLE_COST = 256  # the cost of sorting one unnecessary row, in sampled rows, with a margin


@Kernel
def _sort_segments(keys: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> None:
    """Sort each segment of `keys` and `rows` in place, splitting by the leading bits that differ until it is short."""
    max_length = 0
    for segment in range(len(offsets) - 1):
        max_length = max(max_length, offsets[segment + 1] - offsets[segment])
    scratch_keys, scratch_rows = np.empty(max_length, np.int64), np.empty(max_length, np.int32)
    cursors = np.empty(_MAX_DIGITS + 1, np.int32)
    for segment in range(len(offsets) - 1):
        stack = [(offsets[segment], offsets[segment + 1])]
        while stack:
            start, stop = stack.pop()
            part = keys[start:stop]
            part_rows = rows[start:stop]
            size = stop - start
            if size > _INSERTION_SORT_ROWS:
                low = high = part[0]
                for index in range(size):
                    low, high = min(low, part[index]), max(high, part[index])
                if low == high:
                    continue
                shift = 0
                max_digits = min(2 * size, _MAX_DIGITS) if size < _MAX_LOCAL_PAIRS else 1 << (_FIRST_BITS - 1)
                while not 0 <= (high >> shift) - (low >> shift) < max_digits:  # the difference may overflow
                    shift += 1
                base = low >> shift
                digits = (high >> shift) - base + 1
                for digit in range(digits + 1):
                    cursors[digit] = 0
                for index in range(size):
                    scratch_keys[index], scratch_rows[index] = part[index], part_rows[index]
                    cursors[np.uint64((part[index] >> shift) - base + 1)] += 1
                for digit in range(digits):
                    if cursors[digit + 1] > _INSERTION_SORT_ROWS and shift:
                        stack.append((start + cursors[digit], start + cursors[digit] + cursors[digit + 1]))
                    cursors[digit + 1] += cursors[digit]
                for index in range(size):
                    bucket = np.uint64((scratch_keys[index] >> shift) - base)
                    target = np.uint64(cursors[bucket])
                    part[target], part_rows[target] = scratch_keys[index], scratch_rows[index]
                    cursors[bucket] += 1
        # Every key is now close to its final index, so finish with an insertion sort.
        part, part_rows = keys[offsets[segment] : offsets[segment + 1]], rows[offsets[segment] : offsets[segment + 1]]
        for index in range(1, len(part)):
            key = part[index]
            row = part_rows[index]
            destination = index
            while destination > 0 and part[np.uint64(destination - 1)] > key:
                part[np.uint64(destination)], part_rows[np.uint64(destination)] = (
                    part[np.uint64(destination - 1)],
                    part_rows[np.uint64(destination - 1)],
                )
                destination -= 1
            part[np.uint64(destination)], part_rows[np.uint64(destination)] = key, row


def sort_with_indices(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Sort the int64 `keys` stably. Return the sorted keys and the original row of each."""
    if len(keys) < 2000 or not _sort_segments.should_compile(len(keys) // 8):
        order = np.argsort(keys, kind="stable").astype(np.int32)
        return keys.take(order), order
    ranges = map_blocks(lambda block: (int(keys[block].min()), int(keys[block].max())), len(keys))
    low, high = min(low for low, _ in ranges), max(high for _, high in ranges)
    shift = max((high - low).bit_length() - _FIRST_BITS, 0)
    digits = np.empty(len(keys), np.int32)
    map_blocks(
        lambda block: np.subtract(keys[block] >> shift, low >> shift, out=digits[block], casting="unsafe"), len(keys)
    )
    buckets = Partition(digits, (high >> shift) - (low >> shift) + 1)
    ordered = buckets.permute(keys)
    order = buckets.order
    offsets = buckets.offsets
    if shift:
        map_segments(
            lambda part: _sort_segments.run_compiled(ordered, order, offsets[part.start : part.stop + 1]), offsets
        )
    return ordered, order


def argsort_within_buckets(buckets: Buckets, keys: np.ndarray) -> np.ndarray:
    """Return the row indices, stably sorted by their bucket in `buckets` and then by the int64 `keys`."""
    if len(keys) < 2000 or not _sort_segments.should_compile(len(keys) // 8):
        return np.lexsort((keys, buckets.codes))
    ordered = buckets.permute(keys)
    order = buckets.order.copy()
    offsets = buckets.offsets
    map_segments(lambda part: _sort_segments.run_compiled(ordered, order, offsets[part.start : part.stop + 1]), offsets)
    return order


@Kernel
def _update_top_values(codes: np.ndarray, values: np.ndarray, sign: float, top: np.ndarray) -> None:
    """Keep in each row of `top` a group's largest `values * sign`, in descending order. Null is the smallest."""
    for row in range(len(codes)):
        group = np.uint32(codes[row])
        value = sign * (values[row] if values[row] == values[row] else -np.inf)
        target = top.shape[1] - 1
        if value > top[group, target]:
            while target and value > top[group, target - 1]:
                top[group, target] = top[group, target - 1]
                target -= 1
            top[group, target] = value


def find_top_candidates(buckets: Buckets, values: np.ndarray, count: int, largest: bool) -> np.ndarray:
    """Return a superset of the rows whose float is among the `count` largest or smallest of its bucket, with ties."""
    sign = 1.0 if largest else -1.0
    # A sample's top values never exceed the overall top values, so they are safe, though loose, bounds.
    step = max(math.isqrt(len(values) // (_SAMPLE_COST * count * buckets.count)), 1)
    sample = Buckets(buckets.codes[::step].copy(), buckets.count) if step > 1 else buckets
    start = functools.partial(np.full, (buckets.count, count), -np.inf)
    states = sample.update_states(_update_top_values, start, np.ascontiguousarray(values[::step]), sign).states
    bounds = sign * np.sort(np.concatenate(states, axis=1), axis=1)[:, -count]

    def filter_block(block: slice) -> np.ndarray:
        limits = bounds if buckets.count == 1 else bounds.take(buckets.codes[block])
        if largest:  # Null passes only if there is no bound.
            return np.flatnonzero((values[block] >= limits) | (limits == -np.inf)) + block.start
        return np.flatnonzero(~(values[block] > limits)) + block.start

    return np.concatenate(map_blocks(filter_block, len(values)))
