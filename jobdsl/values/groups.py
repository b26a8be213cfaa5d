"""Row groupings, and aggregates that are evaluated over many frames at once."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from typing import Any

import numpy as np

from jobdsl.compute.partitioning import UpdateResult
from jobdsl.compute.take import Gather, scatter_items, take_or_fill
from jobdsl.compute.window_frames import Buckets, Frames
from jobdsl.values.base import Column
from jobdsl.values.types import Value
from jobdsl.values.vectors import Vector, make_symbol_vector


class Groups(Buckets):
    """A grouping in which row i belongs to group `codes[i]`."""

    @staticmethod
    def from_offsets(offsets: np.ndarray) -> Groups:
        """Return contiguous groups, where group g is the rows from `offsets[g]` up to `offsets[g + 1]`."""
        return ContiguousGroups(offsets)

    def to_contiguous(self) -> Groups:
        """Return these groups as they are after the rows are permuted by `order`."""
        return ContiguousGroups(self.offsets)

    def arrange(self, column: Column) -> Column:
        """Return the items of `column` permuted by `order`."""
        result = _permute_vector(column, lambda data, null: self.permute(data))
        return column.take(self.order) if result is None else result

    def restore(self, arranged: Column) -> Column:
        """Return the items of `arranged` in their original order, undoing `arrange`."""
        result = _permute_vector(arranged, lambda data, null: self.unpermute(data))
        return arranged.take(self.inverse_order) if result is None else result


def gather_column(column: Column, gather: Gather) -> Column:
    """Return `column.take(gather.positions)`, reusing the work that `gather` caches across columns."""
    result = _permute_vector(column, gather)
    return column.take(gather.positions) if result is None else result


def _permute_vector(column: Column, move: Callable[[np.ndarray, Any], np.ndarray]) -> Vector | None:
    """Apply `move` to the numeric data of `column` and its null value. Return None if it has no numeric data."""
    if not isinstance(column, Vector):
        return None
    if column.is_encoded:
        codes, texts = column.dictionary_encode()
        return make_symbol_vector(move(codes, 0), texts, column.type)
    return None if column.type.dtype.kind == "O" else Vector(column.type, move(column.data, column.type.null))


class ContiguousGroups(Groups):
    """Groups whose rows are contiguous and in order."""

    def __init__(self, offsets: np.ndarray) -> None:
        self.offsets = offsets.astype(np.int64, copy=False)
        self.count = len(offsets) - 1
        self.sizes = np.diff(self.offsets)

    @cached_property
    def codes(self) -> np.ndarray:  # type: ignore[override]
        if len(self.offsets) < self.offsets[-1] // 8 or not self.sizes.all():
            return np.repeat(np.arange(self.count, dtype=np.int32), self.sizes)
        steps = np.zeros(self.offsets[-1], np.int32)  # a cumulative sum is faster for short runs
        steps[self.offsets[1:-1]] = 1
        return steps.cumsum(out=steps)

    def _find_boundary_rows(self, backwards: bool) -> np.ndarray:
        rows = self.offsets[1:] - 1 if backwards else self.offsets[:-1]
        return np.where(self.sizes > 0, rows, -1)

    def update_states(self, update: Callable[..., Any], start: Callable[[], np.ndarray], *args: Any) -> UpdateResult:
        return self.update_shared_state(update, start(), self.codes, *args)

    def _apply_permutation(self, source: np.ndarray, undo: bool) -> np.ndarray:
        return source.copy()

    def to_contiguous(self) -> Groups:
        return self

    def arrange(self, column: Column) -> Column:
        return column

    def restore(self, arranged: Column) -> Column:
        return arranged


class SortedGroups(Groups):
    """Groups computed by sorting: the rows, permuted by `order`, form `runs`."""

    def __init__(self, order: np.ndarray, runs: ContiguousGroups) -> None:
        self.order = order
        self.offsets, self.sizes, self.count = runs.offsets, runs.sizes, runs.count
        self._runs = runs
        self._gather = Gather(order, len(order))

    @cached_property
    def codes(self) -> np.ndarray:  # type: ignore[override]
        return scatter_items(self._runs.codes, self.order)

    def _find_boundary_rows(self, backwards: bool) -> np.ndarray:
        return take_or_fill(self.order, self._runs.last if backwards else self._runs.first, -1)

    def update_states(self, update: Callable[..., Any], start: Callable[[], np.ndarray], *args: Any) -> UpdateResult:
        return self._runs.update_states(update, start, *(self.permute(x) if np.ndim(x) == 1 else x for x in args))

    def _apply_permutation(self, source: np.ndarray, undo: bool) -> np.ndarray:
        return scatter_items(source, self.order) if undo else self._gather(source)


class MergeStrategy(Enum):
    """How an aggregate of one batch of rows is merged with that of the previous batches."""

    STATES = auto()  # it needs only sums, which `RunningFrames` carries between batches
    RESULTS = auto()  # it selects one of the values, so it can be reapplied to its results
    NEVER = auto()  # it needs all of a group's rows at once


@dataclass(frozen=True)
class FrameAggregate:
    """The grouped form of an aggregate that accepts any `Frames`, including empty, overlapping and batched ones."""

    statistic: Callable[..., Value]
    merge_strategy: MergeStrategy

    def __call__(self, frames: Frames, *args: Value) -> Value:
        return self.statistic(frames, *args)
