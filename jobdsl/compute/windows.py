"""Frames that may overlap: each is the rows from a start index up to a stop index.

An aggregate is a state that one row can be lifted to, with an operation that merges two states. Windows use the
two-stack algorithm, so nothing is subtracted from a running total: a huge value causes no rounding error after it
leaves the window, and a constant window has a variance of exactly zero.
"""

import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from jobdsl.compute.jit import Kernel, register_jitable
from jobdsl.compute.nulls import (
    get_null_sentinel,
    get_valid_mask,
    nullify_infinities,
    set_null_where,
    to_float64,
    widen_array,
)
from jobdsl.compute.ranks import select_order_statistics
from jobdsl.compute.reductions import two_sum
from jobdsl.compute.segments import Segments, compute_offsets
from jobdsl.compute.take import take_or_fill
from jobdsl.compute.threads import map_parallel, split_into_chunks
from jobdsl.compute.window_frames import Frames, Moments, PowerSums

MAX_GATHERED_CELLS = 1 << 18

State = Any  # a tuple of numbers
Step = Callable[..., Any]


def _make_sliding_kernel(name: str, lift: Step, merge: Step, finish: Step) -> Kernel:
    """Return the kernel of the aggregate `name`, built from `lift`, `merge` and `finish`.

    It takes amortized constant time per window if the bounds never decrease.
    """

    def slide(
        starts: np.ndarray, stops: np.ndarray, x: np.ndarray, y: np.ndarray, option: int, out: np.ndarray
    ) -> None:
        # `front[k]` is the state of the k + 1 rows before `middle`, and `back` that of the rows from there to `end`.
        back = lift(x, y, np.uint64(0), option)
        front = [back]
        begin = middle = end = 0
        for window in range(len(starts)):
            start, stop = int(starts[window]), int(stops[window])
            if stop <= start:
                continue
            if not begin <= start < middle or stop < end:
                begin, middle, end = start, stop, stop
                for depth in range(stop - start):
                    row = lift(x, y, np.uint64(stop - 1 - depth), option)
                    back = merge(row, back, option) if depth else row
                    if depth == len(front):
                        front.append(back)
                    front[depth] = back
            while end < stop:
                row = lift(x, y, np.uint64(end), option)
                back = merge(back, row, option) if end > middle else row
                end += 1
            state = front[middle - 1 - start]
            finish(merge(state, back, option) if end > middle else state, option, out, window)

    slide.__name__ = f"slide_{name}"
    return Kernel(slide)


# Sums: the state is a count, a total and its rounding error. A nonzero `option` selects the mean.


@register_jitable
def _lift_sum(x: np.ndarray, y: np.ndarray, row: Any, option: int) -> State:
    return (1.0, x[row], 0.0) if x[row] == x[row] else (0.0, 0.0, 0.0)


@register_jitable
def _merge_sums(a: State, b: State, option: int) -> State:
    total, error = two_sum(a[1], b[1])
    return a[0] + b[0], total, a[2] + b[2] + error


@register_jitable
def _finish_sum(state: State, option: int, out: np.ndarray, window: int) -> None:
    total = state[1] + state[2]
    if state[0] and abs(total) < np.inf:
        out[window, 0] = total / state[0] if option else total
    else:
        out[window, 0] = np.nan


# Products: y holds 1 in place of each null.


@register_jitable
def _lift_product(x: np.ndarray, y: np.ndarray, row: Any, option: int) -> State:
    return (y[row],)


@register_jitable
def _merge_products(a: State, b: State, option: int) -> State:
    return (a[0] * b[0],)


@register_jitable
def _finish_all(state: State, option: int, out: np.ndarray, window: int) -> None:
    for part in range(out.shape[1]):
        out[window, part] = state[part]


# Extremes: the state is the maximum and its row. A nonzero `option` selects the later of two equal values.


@register_jitable
def _lift_maximum(x: np.ndarray, y: np.ndarray, row: Any, option: int) -> State:
    return x[row], np.int64(row)


@register_jitable
def _merge_maxima(a: State, b: State, option: int) -> State:
    return b if b[0] > a[0] or a[0] != a[0] or (option != 0 and b[0] == a[0]) else a


@register_jitable
def _finish_maximum(state: State, option: int, out: np.ndarray, window: int) -> None:
    out[window, 0] = state[1]


# Moments, merged by the formulas of Chan and of Pebay. A mean is stored as one of the values plus an offset, which
# keeps small changes of a large value exact.


@register_jitable
def _lift_moments(x: np.ndarray, y: np.ndarray, row: Any, option: int) -> State:
    """Return the state of one row: the count, xx, xy, yy, and the means of `x` and `y`."""
    return 1.0 if x[row] == x[row] and y[row] == y[row] else 0.0, 0.0, 0.0, 0.0, x[row], 0.0, y[row], 0.0


@register_jitable
def _merge_moments(a: State, b: State, option: int) -> State:
    if not (a[0] and b[0]):
        return a if a[0] else b
    count = a[0] + b[0]
    b_fraction = b[0] / count
    dx = (b[4] - a[4]) + (b[5] - a[5])
    dy = (b[6] - a[6]) + (b[7] - a[7])
    weight = b_fraction * a[0]
    xx, xy, yy = a[1] + b[1] + dx * dx * weight, a[2] + b[2] + dx * dy * weight, a[3] + b[3] + dy * dy * weight
    return count, xx, xy, yy, a[4], a[5] + dx * b_fraction, a[6], a[7] + dy * b_fraction


@register_jitable
def _finish_variance(state: State, option: int, out: np.ndarray, window: int) -> None:
    out[window, 0] = state[1] / (state[0] - option) if state[0] > option and state[1] < np.inf else np.nan


@register_jitable
def _lift_powers(x: np.ndarray, y: np.ndarray, row: Any, option: int) -> State:
    """Return the state of `x[row]`: the count, the sums of the second to fourth powers, and the mean."""
    return 1.0 if x[row] == x[row] else 0.0, 0.0, 0.0, 0.0, x[row], 0.0


@register_jitable
def _merge_powers(a: State, b: State, option: int) -> State:
    if not (a[0] and b[0]):
        return a if a[0] else b
    count = a[0] + b[0]
    delta = (b[4] - a[4]) + (b[5] - a[5])
    a_distance, b_distance = (
        delta / count * b[0],
        delta / count * a[0],
    )  # the distances from the merged mean to each side's
    cross_term, asymmetry = delta * a_distance * a[0], b_distance - a_distance
    cubes = a[2] + b[2] + cross_term * asymmetry + 3 * (b_distance * b[1] - a_distance * a[1])
    fourths = (
        a[3]
        + b[3]
        + cross_term * (asymmetry * asymmetry + b_distance * a_distance)
        + 6 * (b_distance * b_distance * b[1] + a_distance * a_distance * a[1])
    )
    return (
        count,
        a[1] + b[1] + cross_term,
        cubes,
        fourths + 4 * (b_distance * b[2] - a_distance * a[2]),
        a[4],
        a[5] + a_distance,
    )


_slide_sums = _make_sliding_kernel("sums", _lift_sum, _merge_sums, _finish_sum)
_slide_products = _make_sliding_kernel("products", _lift_product, _merge_products, _finish_all)
_slide_maxima = _make_sliding_kernel("largest", _lift_maximum, _merge_maxima, _finish_maximum)
_slide_moments = _make_sliding_kernel("moments", _lift_moments, _merge_moments, _finish_all)
_slide_variances = _make_sliding_kernel("variances", _lift_moments, _merge_moments, _finish_variance)
_slide_powers = _make_sliding_kernel("powers", _lift_powers, _merge_powers, _finish_all)


class Ranges(Frames):
    """Frame i is the rows from `starts[i]` up to `stops[i]`. If `stops` is None, it ends with row i."""

    def __init__(self, starts: np.ndarray, stops: np.ndarray | None = None) -> None:
        self.starts = starts.astype(np.int32, copy=False)
        self.stops = np.arange(1, len(starts) + 1, dtype=np.int32) if stops is None else stops.astype(np.int32)

    @cached_property
    def sizes(self) -> np.ndarray:
        return np.maximum(self.stops - self.starts, 0)

    @cached_property
    def first(self) -> np.ndarray:
        return np.where(self.sizes > 0, self.starts, -1)

    @cached_property
    def last(self) -> np.ndarray:
        return np.where(self.sizes > 0, self.stops - 1, -1)

    @cached_property
    def _chunks(self) -> list[slice]:
        """The chunks of windows, split only between disjoint windows so that threading does not change rounding."""
        boundaries = {0, len(self.starts)}
        for part in split_into_chunks(len(self.starts))[1:]:
            is_disjoint = self.starts[part] >= self.stops[part.start - 1 : part.stop - 1]
            boundaries.add(part.start + int(is_disjoint.argmax()) if is_disjoint.any() else 0)
        return list(itertools.starmap(slice, itertools.pairwise(sorted(boundaries))))

    def _run_kernel(self, kernel: Kernel, x: np.ndarray, y: np.ndarray, option: int, dtype: Any, width: int = 1) -> Any:
        """Run `kernel` and return `width` result arrays. An empty window yields null, or a state with a count of 0."""
        out = np.empty((len(self.starts), width), dtype)

        def slide_chunk(part: slice) -> None:
            starts, stops = self.starts[part], self.stops[part]
            if len(x):
                kernel.run(max(len(starts), len(x)) * 3, starts, stops, x, y, option, out[part])
            out[part][np.flatnonzero(stops <= starts)] = 0 if width > 1 else get_null_sentinel(out)

        map_parallel(slide_chunk, self._chunks)
        return out.T

    def _sum_integers(self, values: np.ndarray) -> np.ndarray:
        """Return window sums of the integer `values`, from prefix sums. They are exact even if those wrap around."""
        totals = compute_offsets(values)
        return take_or_fill(totals, np.maximum(self.stops, self.starts)) - take_or_fill(totals, self.starts)

    def count_true(self, flags: np.ndarray) -> np.ndarray:
        return self.sizes if flags.all() else self._sum_integers(flags)

    def compute_sum(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":
            return self._run_kernel(_slide_sums, floats := widen_array(values), floats, 0, np.float64)[0]
        is_valid = get_valid_mask(values)
        return set_null_where(
            self._sum_integers(values if is_valid.all() else values * is_valid), self.count_true(is_valid) == 0
        )

    def mean(self, values: np.ndarray) -> np.ndarray:
        return self._run_kernel(_slide_sums, floats := to_float64(values), floats, 1, np.float64)[0]

    def product(self, values: np.ndarray) -> np.ndarray:
        is_valid = get_valid_mask(values)
        products = self._run_kernel(_slide_products, values, np.where(is_valid, values, 1), 0, values.dtype)[0]
        return set_null_where(nullify_infinities(products), self.count_true(is_valid) == 0)

    def _find_extreme_rows(self, values: np.ndarray, sign: int, last: bool) -> np.ndarray:
        """Return the row of the extreme of `values` in each window. It holds a null if the window has only nulls."""
        keys = widen_array(values) if sign > 0 else -widen_array(values)
        return self._run_kernel(_slide_maxima, keys, keys, int(last), np.int32)[0]

    def find_extreme(self, values: np.ndarray, sign: int) -> np.ndarray:
        return take_or_fill(values, self._find_extreme_rows(values, sign, False), get_null_sentinel(values))

    def find_extreme_rows(self, values: np.ndarray, sign: int, last: bool = False) -> np.ndarray:
        rows = self._find_extreme_rows(values, sign, last)
        return np.where(get_valid_mask(take_or_fill(values, rows, get_null_sentinel(values))), rows, -1)

    def get_frame_offsets(self, rows: np.ndarray) -> np.ndarray:
        return np.where(rows < 0, -1, rows - self.starts)

    def compute_moments(self, x: np.ndarray, y: np.ndarray) -> Moments:
        return Moments(*self._run_kernel(_slide_moments, x, y, 0, np.float64, 4))

    def variance(self, values: np.ndarray, ddof: int) -> np.ndarray:
        return self._run_kernel(_slide_variances, values, values, ddof, np.float64)[0]

    def compute_power_sums(self, values: np.ndarray) -> PowerSums:
        return PowerSums(*self._run_kernel(_slide_powers, values, values, 0, np.float64, 4))

    def select_order_statistics(self, values: np.ndarray, ranks: np.ndarray) -> np.ndarray:
        return select_order_statistics(values, self.starts, self.stops, ranks)

    def apply(self, kernel: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        result = np.empty(len(self.starts))
        step = max(MAX_GATHERED_CELLS // int(self.sizes.max(initial=1)), 1)
        for begin in range(0, len(result), step):
            part = slice(begin, begin + step)
            rows = self.starts[part] + np.arange(self.sizes[part].max(initial=1))[:, None]
            rows[rows >= self.stops[part]] = -1
            result[part] = kernel(*(take_or_fill(values, rows, get_null_sentinel(values)) for values in arrays))
        return result


class Cumulative(Ranges):
    """For each row, the rows of its segment up to and including it."""

    def __init__(self, segments: Segments) -> None:
        super().__init__(segments.row_starts)
