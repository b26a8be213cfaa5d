"""Sorting of a batch, and top-k selection within groups."""

from collections.abc import Sequence

import numpy as np

from jobdsl.compute.sorting import find_top_candidates
from jobdsl.compute.window_frames import Buckets, SingleFrame
from jobdsl.syntax import nodes as n
from jobdsl.values import INT, Column, Vector, argsort_rows


def argsort_by_orderings(
    keys: Sequence[Column], orderings: Sequence[n.Ordering], count: int | None = None, within: Buckets | None = None
) -> np.ndarray:
    """Return the indices of the first `count` rows (default: all), sorted by the groups `within` and then by `keys`."""
    rows = None if count is None else find_limit_candidates(SingleFrame(len(keys[0])), keys[0], orderings[0], count)
    if rows is not None:
        return rows.take(argsort_by_orderings([key.take(rows) for key in keys], orderings)[:count])
    groups = [] if within is None else [Vector(INT, within.codes)]
    ascending = [True] * len(groups) + [ordering.ascending for ordering in orderings]
    nulls_first = [None] * len(groups) + [ordering.nulls_first for ordering in orderings]
    return argsort_rows([*groups, *keys], ascending, nulls_first)[:count]


def find_limit_candidates(groups: Buckets, key: Column, ordering: n.Ordering, count: int) -> np.ndarray | None:
    """Return the rows that can be among each group's first `count` by `key`, or its last if `count` is negative.

    Return None if preselection would save little sorting.
    """
    is_number = isinstance(key, Vector) and key.type.dtype.kind != "O" and ordering.nulls_first is None
    if not is_number or not 0 < 4 * abs(count) * groups.count < len(key) or abs(count) > 1000:
        return None
    assert isinstance(key, Vector)
    return find_top_candidates(groups, key.to_floats(), abs(count), largest=ordering.ascending != (count > 0))
