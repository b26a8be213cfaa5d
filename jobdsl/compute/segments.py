"""An array divided into contiguous segments: one vector, the columns of a matrix, or the groups of `context by`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property

import numpy as np

from jobdsl.compute.nulls import get_null_sentinel
from jobdsl.compute.searching import find_first_after


class Segments:
    """Segment i is the rows from `offsets[i]` up to `offsets[i + 1]`."""

    def __init__(self, offsets: np.ndarray) -> None:
        self.offsets = offsets.astype(np.int64, copy=False)
        self.starts, self.ends = self.offsets[:-1], self.offsets[1:]
        self.lengths = self.ends - self.starts
        self.size = int(offsets[-1])

    def __len__(self) -> int:
        return len(self.lengths)

    def repeat(self, per_segment: np.ndarray) -> np.ndarray:
        return np.repeat(per_segment, self.lengths)

    @cached_property
    def row_starts(self) -> np.ndarray:
        """For each row, the row at which its segment starts."""
        return self.repeat(self.starts.astype(np.int32))

    @cached_property
    def max_length(self) -> int:
        return int(self.lengths.max(initial=0))

    def get_window_starts(self, length: int) -> np.ndarray:
        """Return for each row the start of the window of at most `length` rows of its segment that ends with it."""
        length = min(length, self.max_length + 1)
        starts = np.arange(1 - length, self.size + 1 - length, dtype=np.int32)
        starts[self.get_head_rows(length - 1)] = np.repeat(self.starts, np.minimum(self.lengths, length - 1))
        return starts

    def get_head_rows(self, count: int) -> np.ndarray:
        """Return the indices of the first `count` rows of every segment."""
        lengths = np.minimum(self.lengths, min(count, self.size))
        return concat_ranges(self.starts, lengths)

    def get_tail_rows(self, count: int) -> np.ndarray:
        lengths = np.minimum(self.lengths, min(count, self.size))
        return concat_ranges(self.ends - lengths, lengths)

    def shift(self, values: np.ndarray, steps: int, fill: object) -> np.ndarray:
        """Return `values` shifted `steps` rows later within each segment, or earlier if negative, padded with
        `fill`.
        """
        shifted = np.roll(values, steps)
        shifted[self.get_head_rows(steps) if steps >= 0 else self.get_tail_rows(-steps)] = fill
        return shifted

    def search(self, sorted_values: np.ndarray, limits: np.ndarray) -> np.ndarray:
        """Return for each row the first row of its segment where `sorted_values` exceeds that row's entry of
        `limits`.
        """
        return find_first_after(sorted_values, self.offsets, self.repeat(np.arange(len(self), dtype=np.int32)), limits)

    def reduce(self, kernel: Callable[..., np.ndarray], *arrays: np.ndarray) -> np.ndarray:
        """Return one float per segment from `kernel`, which receives the segments as columns of a null-padded
        matrix.
        """
        if self._has_equal_lengths and self.size:
            return kernel(*(self._as_rows(values).T for values in arrays))
        result = np.full(len(self), np.nan)
        for members, rows, cell_mask in self._iterate_batches():
            result[members] = kernel(*(_pad_with_nulls(values[rows], cell_mask).T for values in arrays))
        return result

    @cached_property
    def _has_equal_lengths(self) -> bool:
        return len(self) > 0 and bool((self.lengths == self.lengths[0]).all())

    def _as_rows(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(self), self.lengths[0])

    def _iterate_batches(self) -> Iterator[tuple[np.ndarray, np.ndarray | slice, np.ndarray]]:
        """Yield batches of segments of similar length: their indices, their rows, and the mask of the unpadded
        cells.
        """
        _, magnitudes = np.frexp(self.lengths)
        if self.size and self.max_length * len(self) <= 2 * self.size:
            yield np.arange(len(self)), slice(None), _make_cell_mask(self.lengths)
            return
        for magnitude in np.unique(magnitudes[self.lengths > 0]):
            members = np.flatnonzero(magnitudes == magnitude)
            yield (
                members,
                concat_ranges(self.starts[members], self.lengths[members]),
                _make_cell_mask(self.lengths[members]),
            )


def compute_offsets(lengths: Sequence[int] | np.ndarray) -> np.ndarray:
    """Return the start of each segment of the given `lengths`, followed by the total length."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the ranges of `lengths[i]` integers from `starts[i]`."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def _make_cell_mask(lengths: np.ndarray) -> np.ndarray:
    return np.arange(lengths.max()) < lengths[:, None]


def _pad_with_nulls(values: np.ndarray, cell_mask: np.ndarray) -> np.ndarray:
    matrix = np.full(cell_mask.shape, get_null_sentinel(values))
    matrix[cell_mask] = values
    return matrix
