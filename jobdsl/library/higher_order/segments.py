"""Calling a function on segments of rows, which implements groups, windows and matrix rows."""

import itertools
from collections.abc import Sequence

import numpy as np

from jobdsl.compute.windows import Ranges
from jobdsl.errors import Error
from jobdsl.library.broadcasting import are_all
from jobdsl.values import (
    ArrayVector,
    Column,
    Function,
    Groups,
    Tuple,
    Value,
    Vector,
    as_column,
    as_vector,
    concat,
    pack_column,
)
from jobdsl.values.groups import FrameAggregate
from jobdsl.values.sequences import compute_offsets, reduce_common_type

_ROWS_PER_BATCH = 1 << 20  # overlapping windows are concatenated in batches of about this many rows


def unpack_arguments(func_args: Value) -> list[Value]:
    """Return `func_args` as an argument list. A non-empty tuple that is not columnar represents several arguments."""
    if isinstance(func_args, Tuple) and len(func_args) and not func_args.columnar:
        return list(func_args)
    return [func_args]


def _call_vectorized(func: Function, columns: Sequence[Column], offsets: np.ndarray) -> Column | None:
    """Return the results for all segments from a single call of `func`, or None if it does not support that."""
    if len(offsets) < 2 or not np.diff(offsets).all():
        return None
    result = func(*columns) if func.is_elementwise else func.call_grouped(Groups.from_offsets(offsets), *columns)
    if func.is_aggregate:
        return result if isinstance(result, Column) else None
    return ArrayVector(result, offsets) if isinstance(result, Vector) else None


def _call_per_segment(func: Function, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray) -> Column:
    bounds = zip(starts.tolist(), stops.tolist(), strict=True)
    results = [func(*[column.slice(start, stop) for column in columns]) for start, stop in bounds]
    if results and are_all(results, Vector) and reduce_common_type({result.type for result in results}):
        return ArrayVector(concat(results), compute_offsets([len(result) for result in results]))
    return pack_column(results)


def apply_to_segments(func: Function, columns: Sequence[Column], offsets: np.ndarray) -> Column:
    """Return one result of `func` per segment between `offsets`. Vector results form an array vector."""
    results = _call_vectorized(func, columns, offsets)
    return _call_per_segment(func, columns, offsets[:-1], offsets[1:]) if results is None else results


def aggregate_segments(func: Function, column: Vector, offsets: np.ndarray) -> Vector:
    """Apply `func` like `apply_to_segments`, but raise `Error` unless each result is a scalar."""
    results = apply_to_segments(func, [column], offsets)
    if isinstance(results, ArrayVector):
        raise Error(f"func must return one value for each group, which {func.name} does not.")
    return as_vector(results)


def apply_to_windows(func: Function, columns: Sequence[Column], starts: np.ndarray, stops: np.ndarray) -> Column:
    """Return one result of `func` per window from `starts` to `stops`. The windows may overlap."""
    if len(starts) and isinstance(getattr(func, "grouped_implementation", None), FrameAggregate):
        results = func.call_grouped(Ranges(starts, stops), *columns)
        if results is not NotImplemented:
            return results
    sizes = stops - starts
    step = max(_ROWS_PER_BATCH // int(sizes.max(initial=1)), 1)
    batches = []
    for first in range(0, len(starts), step):
        batch = slice(first, first + step)
        offsets = compute_offsets(sizes[batch])
        rows = np.repeat(starts[batch] - offsets[:-1], sizes[batch]) + np.arange(offsets[-1])
        results = _call_vectorized(func, [column.take(rows) for column in columns], offsets)
        if results is None:
            return _call_per_segment(func, columns, starts, stops)
        batches.append(results)
    return concat(batches)


def broadcast_segment_results(results: Column, offsets: np.ndarray) -> Column:
    """Expand the per-segment `results` to one element per row. A scalar result is repeated over its segment."""
    sizes = np.diff(offsets)
    if isinstance(results, Vector):
        return results.take(np.repeat(np.arange(len(sizes)), sizes))
    if isinstance(results, ArrayVector) and np.array_equal(results.offsets, offsets):
        return results.values
    parts = [_broadcast_to_rows(result, size) for result, size in zip(results, sizes.tolist(), strict=True)]
    return pack_column(itertools.chain.from_iterable(parts))


def _broadcast_to_rows(result: Value, size: int) -> Column:
    rows = as_column(result, size)
    if len(rows) != size:
        raise Error(f"func must return one value, or one for each row, but returned {len(rows)} for {size} rows.")
    return rows
