"""Kernels that update a state per group, given each row's group code.

A float sum is compensated: it is a pair of the running total and the accumulated rounding error. Rounded once at the
end, it does not depend on the order or batching of its terms, unless they cancel to less than 1e-16 of their magnitude.

A kernel that returns whether it skipped a null does not count rows, since most columns have no nulls and the group
sizes are already computed. Reshaping `sums` to its existing shape gives the compiler constant strides.
"""

from typing import Any

import numpy as np

from jobdsl.compute.jit import Kernel, register_jitable

# The terms that `add_moments` sums, where x and y are offsets from a group's first values.
SQUARES = 2  # x, xx
POWERS = 4  # x, xx, xxx, xxxx
PRODUCTS = 5  # x, xx, y, yy, xy


@register_jitable
def two_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """Return the rounded sum of `a` and `b` and its exact error (Knuth's TwoSum)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def merge_sums(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Add the arrays of compensated sums `a` and `b`. The last axis holds each sum's total and error."""
    totals, errors = two_sum(a[..., 0], b[..., 0])
    return np.stack([totals, a[..., 1] + b[..., 1] + errors], axis=-1)


@register_jitable
def _add_term(sums: np.ndarray, group: Any, term: int, value: Any) -> None:
    total, error = two_sum(sums[group, term, 0], value)
    sums[group, term, 0] = total
    sums[group, term, 1] += error


@Kernel
def add_flags(codes: np.ndarray, flags: np.ndarray, counts: np.ndarray) -> None:
    for row in range(len(codes)):
        counts[np.uint32(codes[row])] += flags[row]


@Kernel
def add_integers(codes: np.ndarray, values: np.ndarray, null: Any, totals: np.ndarray) -> bool:
    has_skipped = False
    for row in range(len(codes)):
        if values[row] == null:
            has_skipped = True
        else:
            totals[np.uint32(codes[row])] += values[row]
    return has_skipped


@Kernel
def add_floats(codes: np.ndarray, values: np.ndarray, sums: np.ndarray) -> bool:
    has_skipped = False
    pairs = sums.reshape((len(sums), 1, 2))
    for row in range(len(codes)):
        if values[row] == values[row]:
            _add_term(pairs, np.uint32(codes[row]), 0, values[row])
        else:
            has_skipped = True
    return has_skipped


@Kernel
def add_all(values: np.ndarray, sums: np.ndarray) -> int:
    """Sum `values` into `sums` as one group, whose state stays in registers. Return the non-null count."""
    count, total, errors = 0, 0.0, 0.0
    for row in range(len(values)):
        if values[row] == values[row]:
            total, error = two_sum(total, values[row])
            count, errors = count + 1, errors + error
    sums[0], sums[1] = total, errors
    return count


@Kernel
def add_weighted(codes: np.ndarray, values: np.ndarray, weights: np.ndarray, null: Any, sums: np.ndarray) -> None:
    """Add each group's `values * weights` and `weights` to its two `sums`, skipping nulls."""
    pairs = sums.reshape((len(sums), 2, 2))
    for row in range(len(codes)):
        value = values[row]
        weight = np.float64(weights[row])
        if value == value and weight == weight and weights[row] != null:
            group = np.uint32(codes[row])
            _add_term(pairs, group, 0, value * weight)
            _add_term(pairs, group, 1, weight)


def _make_moments_kernel(terms: int) -> Kernel:
    """Return a kernel that sums `terms` moments.

    Offsets from one of the group's values preserve precision, and give a constant group a variance of exactly zero.
    """

    def add_moments(codes: np.ndarray, xs: np.ndarray, ys: np.ndarray, origins: np.ndarray, sums: np.ndarray) -> bool:
        has_skipped = False
        pairs = sums.reshape((len(sums), terms, 2))
        for row in range(len(codes)):
            if xs[row] != xs[row] or ys[row] != ys[row]:
                has_skipped = True
                continue
            group = np.uint32(codes[row])
            x, y = xs[row] - origins[group, 0], ys[row] - origins[group, 1]
            _add_term(pairs, group, 0, x)
            _add_term(pairs, group, 1, x * x)
            if terms == POWERS:
                _add_term(pairs, group, 2, x * x * x)
                _add_term(pairs, group, 3, x * x * x * x)
            elif terms == PRODUCTS:
                _add_term(pairs, group, 2, y)
                _add_term(pairs, group, 3, y * y)
                _add_term(pairs, group, 4, x * y)
        return has_skipped

    add_moments.__name__ += f"_{terms}"
    return Kernel(add_moments)


add_moments = {terms: _make_moments_kernel(terms) for terms in (SQUARES, POWERS, PRODUCTS)}


@Kernel
def update_maxima(codes: np.ndarray, values: np.ndarray, sign: Any, maxima: np.ndarray) -> None:
    """Update each group's entry of `maxima` with `values * sign`.

    A null is never selected: NaN compares false, and the minimum integer negates to itself.
    """
    for row in range(len(codes)):
        group, value = np.uint32(codes[row]), maxima.dtype.type(values[row] * sign)
        maxima[group] = value if value > maxima[group] else maxima[group]


@Kernel
def find_boundary_rows(codes: np.ndarray, backwards: bool, missing: int, start: int, rows: np.ndarray) -> None:
    """Replace -1 in `rows` with each group's first row plus `start`, or its last row if `backwards` is set.

    Stop after `missing` groups have been filled.
    """
    for step in range(len(codes)):
        row = len(codes) - 1 - step if backwards else step
        group = np.uint32(codes[row])
        if rows[group] < 0:
            rows[group] = start + row
            missing -= 1
            if not missing:
                return


@register_jitable
def _partition(values: np.ndarray, low: int, high: int, pivot: Any, or_equal: bool) -> int:
    """Move the values below `pivot` to the front of `values[low:high]`, branch-free, and return their end index."""
    for row in range(low, high):
        value = values[np.uint64(row)]
        values[np.uint64(row)] = values[np.uint64(low)]
        values[np.uint64(low)] = value
        low += int((value <= pivot) if or_equal else (value < pivot))
    return low


@Kernel
def quickselect(values: np.ndarray, offsets: np.ndarray, ranks: np.ndarray, result: np.ndarray) -> None:
    """Write to `result` each segment's values at the sorted indices `ranks[i]` and `ranks[i] + 1`.

    Reorders `values`.
    """
    seed = 1
    for group in range(len(ranks)):
        low = int(offsets[group])
        end = high = _partition(values, low, int(offsets[group + 1]), np.inf, True)
        target = low + int(ranks[group])
        if target >= end:
            continue
        following = np.inf
        while True:
            seed = seed * 48271 % 2147483647
            pivot = values[low + seed % (high - low)]
            split = _partition(values, low, high, pivot, False)
            if target < split:
                high, following = split, pivot
            elif split > low:
                low = split
            else:
                low = _partition(values, low, high, pivot, True)
                if target < low:
                    break
        for row in range(low, high):
            following = min(following, values[row])
        result[group, 0] = pivot
        result[group, 1] = pivot if target + 1 < low or target + 1 == end else following
