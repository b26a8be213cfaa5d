"""Statistics that need all values at once. Each takes a null-padded matrix and returns one result per column."""

from collections.abc import Callable

import numpy as np

from jobdsl.compute.nulls import get_valid_mask

INTERPOLATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda position: position,
    "lower": np.floor,
    "higher": np.ceil,
    "nearest": np.rint,
    "midpoint": lambda position: (np.floor(position) + np.ceil(position)) / 2,
}


def count_valid(x: np.ndarray) -> np.ndarray:
    return get_valid_mask(x).sum(axis=0, dtype=np.int32).astype(np.intp)


def mean(x: np.ndarray) -> np.ndarray:
    return np.nansum(x, axis=0) / count_valid(x)


def compute_deviations(x: np.ndarray) -> np.ndarray:
    """Return `x` minus its column means. Subtracting the maximum first makes a constant column exactly zero."""
    shifted = x - np.fmax.reduce(x, axis=0, initial=np.nan)
    return shifted - mean(shifted)


def interpolate_percentile(
    select: Callable[[np.ndarray], np.ndarray], counts: np.ndarray, percent: float, interpolation: str
) -> np.ndarray:
    """Return the `percent` percentile of each of several sets, whose sizes are `counts`.

    `select(ranks)` must return each set's values at the sorted indices `ranks` and `ranks + 1`.
    """
    position = INTERPOLATIONS[interpolation](np.maximum(counts.astype(np.int64) - 1, 0) * percent / 100)
    below = position.astype(np.int64)
    low, high = select(below).T
    return np.where(position > below, low + (high - low) * (position - below), low)


def median(x: np.ndarray) -> np.ndarray:
    ordered = _sort_columns(x)
    return interpolate_percentile(
        lambda ranks: take_per_column(ordered, np.minimum([ranks, ranks + 1], len(x) - 1)).T,
        count_valid(x),
        50,
        "linear",
    )


def _sort_columns(x: np.ndarray) -> np.ndarray:
    """Return `x` with each column sorted. NumPy sorts contiguous columns much faster."""
    ordered = np.array(x, order="F")
    ordered.sort(axis=0)
    return ordered


def compute_absolute_deviation(x: np.ndarray, use_median: bool) -> np.ndarray:
    return median(np.abs(x - median(x))) if use_median else mean(np.abs(compute_deviations(x)))


def take_per_column(matrix: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `matrix[rows[j], j]` for each column j."""
    return matrix[rows, np.arange(matrix.shape[1])]
