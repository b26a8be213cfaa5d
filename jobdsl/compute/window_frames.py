"""Frames: the sets of rows over which a statistic is computed.

A statistic is written once, against `Frames`. Over `SingleFrame` it is `avg`, over `Buckets` it is `avg` under `group
by` or `rowAvg`, over `RunningFrames` it processes a table in batches, and over the frames of `windows` it is `mavg`,
`tmavg`, `cumavg`, a window join or `over`.
"""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from jobdsl.compute import columnwise, reductions
from jobdsl.compute.nulls import (
    get_null_sentinel,
    get_valid_mask,
    nullify_infinities,
    set_null_where,
    to_float64,
    widen_array,
)
from jobdsl.compute.partitioning import Partition
from jobdsl.compute.reductions import merge_sums
from jobdsl.compute.segments import Segments
from jobdsl.compute.take import find_true_rows, take_or_fill
from jobdsl.compute.threads import map_blocks, map_chunks, map_parallel, map_segments

Merge = Callable[[np.ndarray, np.ndarray], np.ndarray]

SAMPLE_ROWS = 2**14


class Moments(NamedTuple):
    """The count of pairs, and the sums of the products of their deviations from the means."""

    count: np.ndarray  # type: ignore[assignment]
    xx: np.ndarray
    xy: np.ndarray
    yy: np.ndarray


class PowerSums(NamedTuple):
    """The count of values, and the sums of the powers of their deviations from the mean."""

    count: np.ndarray  # type: ignore[assignment]
    squares: np.ndarray
    cubes: np.ndarray
    fourths: np.ndarray


class Frames(ABC):
    """Sets of rows. Every method skips nulls and returns one result per frame. A row index of -1 means no row."""

    @cached_property
    @abstractmethod
    def sizes(self) -> np.ndarray:
        """The number of rows in each frame."""

    @cached_property
    @abstractmethod
    def first(self) -> np.ndarray:
        """The first row of each frame."""

    @cached_property
    @abstractmethod
    def last(self) -> np.ndarray:
        """The last row of each frame."""

    @abstractmethod
    def count_true(self, flags: np.ndarray) -> np.ndarray:
        """Return the number of true `flags`."""

    @abstractmethod
    def compute_sum(self, values: np.ndarray) -> np.ndarray:
        """Return the sum of `values` as int64 or float64, or null for a frame with no values."""

    @abstractmethod
    def mean(self, values: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def product(self, values: np.ndarray) -> np.ndarray:
        """Return the product of the int64 or float64 `values`."""

    @abstractmethod
    def find_extreme_rows(self, values: np.ndarray, sign: int, last: bool = False) -> np.ndarray:
        """Return the first row, or the `last`, with the maximum of `values`, or with the minimum if `sign` is -1."""

    @abstractmethod
    def get_frame_offsets(self, rows: np.ndarray) -> np.ndarray:
        """Return the offset of `rows[i]` within frame i."""

    @abstractmethod
    def compute_moments(self, x: np.ndarray, y: np.ndarray) -> Moments:
        """Return the moments of the rows where neither `x` nor `y` is null. This is faster if `y` is `x`."""

    @abstractmethod
    def compute_power_sums(self, values: np.ndarray) -> PowerSums: ...

    @abstractmethod
    def select_order_statistics(self, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        """Return two columns: frame i's floats at the sorted indices `ranks[i]` and, if it exists, `ranks[i] + 1`."""

    @abstractmethod
    def apply(self, kernel: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Call the `columnwise` function `kernel` on `arrays`, passing each frame as a column."""

    def count_rows(self) -> np.ndarray:
        """Return the number of rows."""
        return self.sizes

    def count_valid(self, values: np.ndarray) -> np.ndarray:
        """Return the number of non-null `values`."""
        return self.count_true(get_valid_mask(values))

    def find_extreme(self, values: np.ndarray, sign: int) -> np.ndarray:
        """Return the maximum of `values`, or the minimum if `sign` is -1."""
        return take_or_fill(values, self.find_extreme_rows(values, sign), get_null_sentinel(values))

    def maximum(self, values: np.ndarray) -> np.ndarray:
        return self.find_extreme(values, 1)

    def minimum(self, values: np.ndarray) -> np.ndarray:
        return self.find_extreme(values, -1)

    def weighted_mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = set_null_where(to_float64(weights), ~get_valid_mask(values))
        return self.compute_sum(values * weights) / self.compute_sum(weights)

    def variance(self, values: np.ndarray, ddof: int) -> np.ndarray:
        count, squares, _, _ = self.compute_moments(values, values)
        return set_null_where(nullify_infinities(squares / (count - ddof)), count <= ddof)

    def standard_deviation(self, values: np.ndarray, ddof: int) -> np.ndarray:
        return np.sqrt(self.variance(values, ddof))

    def quantile(self, values: np.ndarray, percent: float, interpolation: str = "linear") -> np.ndarray:
        return columnwise.interpolate_percentile(
            functools.partial(self.select_order_statistics, values), self.count_valid(values), percent, interpolation
        )


class Buckets(Partition, Frames):
    """Disjoint frames: row i is in frame `codes[i]`. Some may be empty.

    An aggregate has a state per frame, which a kernel of `reductions` updates from a chunk of rows. The states of the
    chunks and batches are merged, and the method computes the result from them.
    """

    # Row indices

    @cached_property
    def first(self) -> np.ndarray:
        return self._find_boundary_rows(backwards=False)

    @cached_property
    def last(self) -> np.ndarray:
        return self._find_boundary_rows(backwards=True)

    def _find_boundary_rows(self, backwards: bool) -> np.ndarray:
        rows = np.full(self.count, -1, np.int32)
        if not self._has_scattered_states(rows):
            missing = np.count_nonzero(self.sizes) if "sizes" in vars(self) else self.count

            def find_in_chunk(part: slice) -> np.ndarray:
                reductions.find_boundary_rows(
                    self.codes[part], backwards, int(missing), part.start, result := rows.copy()
                )
                return result if backwards else result.view(np.uint32)  # as unsigned, -1 is the maximum

            ends = map_parallel(find_in_chunk, self._chunks)
            return functools.reduce(np.maximum if backwards else np.minimum, ends).view(np.int32)
        local_codes = self._local_codes
        self._coarse.map_part_ranges(
            lambda run: reductions.find_boundary_rows(local_codes[run], backwards, self.count, int(run.start), rows)
        )
        return take_or_fill(self._coarse.order, rows, -1)

    def broadcast_to_rows(self, results: np.ndarray) -> np.ndarray:
        """Return for each row its frame's entry of `results`."""
        return take_or_fill(results, self.codes)

    def get_frame_offsets(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows < 0, -1, take_or_fill(self.inverse_order, rows) - self.offsets[:-1])

    # Update and merge

    def _merge_states(self, states: list[np.ndarray], merge: Merge) -> np.ndarray:
        return functools.reduce(merge, states)

    def _compute_sums(self, update: Callable[..., Any], terms: int, *args: Any) -> tuple[list[np.ndarray], bool]:
        """Run the kernel `update`, and return its `terms` sums and whether it skipped a row."""
        states, has_skipped = self.update_states(update, lambda: np.zeros((self.count, terms, 2)), *args)
        sums = self._merge_states(states, merge_sums)
        return [sums[:, term, 0] + sums[:, term, 1] for term in range(terms)], has_skipped

    def _count_and_sum(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if values.dtype.kind == "f":
            (total,), has_nulls = self._compute_sums(reductions.add_floats, 1, values)
        else:
            make_state = functools.partial(np.zeros, self.count, np.int64)
            states, has_nulls = self.update_states(
                reductions.add_integers, make_state, values, get_null_sentinel(values)
            )
            total = self._merge_states(states, np.add)
        return self.count_valid(values) if has_nulls else self.count_rows(), total

    def _sum_moments(self, x: np.ndarray, y: np.ndarray, terms: int) -> list[np.ndarray]:
        """Return the count followed by the `terms` sums of the moments of `x` and `y`."""

        def take_pairs(rows: np.ndarray) -> np.ndarray:
            return np.stack([take_or_fill(x, rows, np.nan), take_or_fill(y, rows, np.nan)], axis=1)

        occupied = self.sizes > 0
        origins = take_pairs(self.first)
        if np.isnan(origins[occupied]).any():
            origins = take_pairs(self._find_first_true(get_valid_mask(x) & get_valid_mask(y)))
        origins = self._merge_states([origins], lambda old, new: np.where(np.isnan(old), new, old))
        sums, has_nulls = self._compute_sums(reductions.add_moments[terms], terms, x, y, origins)
        count = self.count_true(get_valid_mask(x) & get_valid_mask(y)) if has_nulls else self.count_rows()
        return [count.astype(np.float64), *sums]

    def _find_first_true(self, flags: np.ndarray, last: bool = False) -> np.ndarray:
        rows = find_true_rows(flags)
        selected = Buckets(take_or_fill(self.codes, rows), self.count)
        return take_or_fill(rows, selected.last if last else selected.first, -1)

    # Aggregates

    def count_true(self, flags: np.ndarray) -> np.ndarray:
        if flags.all():
            return self.count_rows()
        states, _ = self.update_states(reductions.add_flags, lambda: np.zeros(self.count, np.int64), flags)
        return self._merge_states(states, np.add)

    def compute_sum(self, values: np.ndarray) -> np.ndarray:
        count, total = self._count_and_sum(widen_array(values))
        return set_null_where(nullify_infinities(total), count == 0)

    def mean(self, values: np.ndarray) -> np.ndarray:
        count, total = self._count_and_sum(to_float64(values) if values.itemsize == 8 else widen_array(values))
        return nullify_infinities(total / count)

    def weighted_mean(self, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
        weights = widen_array(weights)
        (products, total), _ = self._compute_sums(
            reductions.add_weighted, 2, values, weights, get_null_sentinel(weights)
        )
        return products / total

    def product(self, values: np.ndarray) -> np.ndarray:
        is_valid = get_valid_mask(values)
        products = np.ones(self.count, values.dtype)
        np.multiply.at(products, self.codes[is_valid], values[is_valid])
        return set_null_where(nullify_infinities(products), self.count_true(is_valid) == 0)

    def find_extreme(self, values: np.ndarray, sign: int) -> np.ndarray:
        wide = widen_array(values)
        lowest = -np.inf if wide.dtype.kind == "f" else get_null_sentinel(wide)
        make_state = functools.partial(np.full, self.count, lowest, wide.dtype)
        states, _ = self.update_states(reductions.update_maxima, make_state, wide, wide.dtype.type(sign))
        maxima = self._merge_states(states, np.maximum)
        return set_null_where((maxima * sign).astype(values.dtype), maxima == lowest)

    def find_extreme_rows(self, values: np.ndarray, sign: int, last: bool = False) -> np.ndarray:
        return self._find_first_true(
            (values == self.broadcast_to_rows(self.find_extreme(values, sign))) & get_valid_mask(values), last
        )

    def compute_moments(self, x: np.ndarray, y: np.ndarray) -> Moments:
        count, sx, sxx, *rest = self._sum_moments(x, y, reductions.SQUARES if y is x else reductions.PRODUCTS)
        sy, syy, sxy = rest or (sx, sxx, sxx)
        xx, yy = (np.maximum(squares - total * (total / count), 0) for total, squares in ((sx, sxx), (sy, syy)))
        return Moments(count, xx, sxy - sx * (sy / count), yy)

    def compute_power_sums(self, values: np.ndarray) -> PowerSums:
        count, s1, s2, s3, s4 = self._sum_moments(values, values, reductions.POWERS)
        mean = s1 / count
        cubes = s3 - mean * (3 * s2 - 2 * mean * s1)
        return PowerSums(count, s2 - mean * s1, cubes, s4 - mean * (4 * s3 - mean * (6 * s2 - 3 * mean * s1)))

    def compute_deviations(self, values: np.ndarray) -> np.ndarray:
        """Return each of the float `values` minus the mean of its frame."""
        shifted = values - self.broadcast_to_rows(self.maximum(values))  # exactly zero throughout a constant frame
        shifted -= self.broadcast_to_rows(self.mean(shifted))
        return shifted

    def select_order_statistics(self, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        arranged = self.permute(values)
        offsets = self.offsets
        result = np.full((self.count, 2), np.nan)

        def select_in_range(part: slice) -> None:
            boundaries = offsets[part.start : part.stop + 1]
            reductions.quickselect(
                arranged[boundaries[0] : boundaries[-1]], boundaries - boundaries[0], ranks[part], result[part]
            )

        map_segments(select_in_range, offsets)
        return result

    def apply(self, kernel: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        return Segments(self.offsets).reduce(kernel, *map(self.permute, arrays))


class RunningFrames(Buckets):
    """One batch of the rows of some frames. Sums and extremes cover this batch and all previous ones.

    `carried` starts empty and is passed from batch to batch. It holds one state per call, so every batch must receive
    the same calls in the same order. Later batches may have more frames.
    """

    def __init__(self, batch: Buckets, carried: list[np.ndarray]) -> None:
        vars(self).update(vars(batch))
        self._carried = carried
        self._calls = 0

    def count_rows(self) -> np.ndarray:
        return self._merge_states([self.sizes.copy()], np.add)

    def _merge_states(self, states: list[np.ndarray], merge: Merge) -> np.ndarray:
        state = super()._merge_states(states, merge)
        if self._calls < len(self._carried):
            earlier = self._carried[self._calls]
            state[: len(earlier)] = merge(earlier, state[: len(earlier)])
        self._carried[self._calls : self._calls + 1] = [state]
        self._calls += 1
        return state


class SingleFrame(Buckets):
    """A single frame of all rows. Operations that are exact in NumPy are delegated to it."""

    def __init__(self, size: int) -> None:
        self.count = 1
        self.sizes = np.array([size])
        self.first = np.array([0 if size else -1])
        self.last = self.sizes - 1

    @cached_property
    def codes(self) -> np.ndarray:  # type: ignore[override]
        return np.zeros(self.sizes[0], np.int32)

    def permute(self, values: np.ndarray) -> np.ndarray:
        return values.copy()

    def broadcast_to_rows(self, results: np.ndarray) -> np.ndarray:
        return np.broadcast_to(results, self.sizes[0])

    def get_frame_offsets(self, rows: np.ndarray) -> np.ndarray:
        return rows

    def count_true(self, flags: np.ndarray) -> np.ndarray:
        return np.array([np.count_nonzero(flags)])

    def _find_first_true(self, flags: np.ndarray, last: bool = False) -> np.ndarray:
        if not flags.any():
            return np.array([-1])
        return np.array([len(flags) - 1 - flags[::-1].argmax() if last else flags.argmax()])

    def _count_and_sum(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if values.dtype.kind != "f":
            valid_values = (
                values if values.min(initial=0) > get_null_sentinel(values) else values[get_valid_mask(values)]
            )
            return np.array([len(valid_values)]), valid_values.sum(dtype=np.int64, keepdims=True)
        if len(values) < 500 or not reductions.add_all.should_compile(len(values) // 25):
            floats = values[get_valid_mask(values)].tolist()
            with contextlib.suppress(OverflowError, ValueError):
                return np.array([len(floats)]), np.array([math.fsum(floats)])
            return np.array([len(floats)]), np.array([np.nan])

        def sum_chunk(part: slice) -> tuple[int, np.ndarray]:
            return reductions.add_all.run_compiled(values[part], state := np.zeros(2)), state

        counts, states = zip(*map_chunks(sum_chunk, len(values)), strict=True)
        return np.array([sum(counts)]), functools.reduce(merge_sums, states).sum(keepdims=True)

    def find_extreme(self, values: np.ndarray, sign: int) -> np.ndarray:
        null = get_null_sentinel(values)
        if sign > 0 or values.dtype.kind == "f":
            return (np.fmax if sign > 0 else np.fmin).reduce(values, initial=null, keepdims=True)
        smallest = values.min(keepdims=True) if len(values) else np.array([null])
        return -self.maximum(-values) if smallest[0] == null else smallest

    def select_order_statistics(self, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        if not len(values):
            return np.full((1, 2), np.nan)
        values, rank = _narrow_to_rank(values, int(ranks[0]))
        ordered = np.partition(values, rank)
        return np.array([[ordered[rank], np.fmin.reduce(ordered[rank + 1 :], initial=np.nan)]])


def _narrow_to_rank(values: np.ndarray, rank: int) -> tuple[np.ndarray, int]:
    """Return a subset of `values` that includes those at the sorted indices `rank` and `rank + 1`, and the new rank.

    A sample estimates the bounds of the subset, so that the other values need not be copied.
    """
    if len(values) < 16 * SAMPLE_ROWS:
        return values, rank
    sample = np.sort(values[:: len(values) // SAMPLE_ROWS])
    middle, margin = rank * len(sample) // len(values), 3 * math.isqrt(SAMPLE_ROWS)
    low = sample[middle - margin] if middle >= margin else -np.inf
    high = np.fmin(sample[middle + margin], np.inf) if middle + margin < len(sample) else np.inf

    def split_block(block: slice) -> tuple[int, np.ndarray]:
        part = values[block]
        return int(np.count_nonzero(part < low)), part[(part >= low) & (part <= high)]

    counts, parts = zip(*map_blocks(split_block, len(values)), strict=True)
    below, between = sum(counts), np.concatenate(parts)
    return (between, rank - below) if below <= rank < below + len(between) - 1 else (values, rank)
