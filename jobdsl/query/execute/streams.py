"""Streams of batches: opening one from a plan, and buffering it within a memory budget."""

import functools
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.plan.nodes import Keys, Plan
from jobdsl.query.scope import QueryScope
from jobdsl.sizes import parse_size
from jobdsl.syntax import nodes as n
from jobdsl.system_resources import get_usable_memory
from jobdsl.values import LONG, ArrayVector, Column, Tuple, Vector, as_vector, concat
from jobdsl.values.operators import ne

if TYPE_CHECKING:
    from jobdsl.query.execute import spill
else:
    spill = import_lazily("jobdsl.query.execute.spill")

Stream = Iterator[Batch]

ORIGINAL_INDEX = f"{HIDDEN_PREFIX}place"


@functools.singledispatch
def execute_plan(plan: Plan, scope: QueryScope) -> Stream:
    """Return the rows of `plan` in order, as at least one batch. Each operator module registers its node types."""
    raise TypeError(f"No operator is registered for {type(plan).__name__}.")


def materialize_plan(plan: Plan, scope: QueryScope) -> Batch:
    """Execute `plan` and return all its rows as one batch."""
    return concat_batches(execute_plan(plan, scope))


def get_memory_limit() -> int:
    """Return JOBDSL_MEMORY_LIMIT in bytes. The default is a quarter of the usable memory."""
    if not (text := os.environ.get("JOBDSL_MEMORY_LIMIT")):
        return get_usable_memory() // 4
    try:
        return parse_size(text)
    except ValueError:
        raise Error(f"JOBDSL_MEMORY_LIMIT must be a size such as 400MB or 2GiB, not '{text}'.") from None


def get_buffer_budget() -> int:
    """Return the bytes of input that one operator may buffer. Processing them takes several times as much."""
    return get_memory_limit() // 8


def estimate_bytes(columns: Iterable[Column]) -> int:
    def estimate_column_bytes(column: Column) -> int:
        if isinstance(column, ArrayVector):
            return estimate_column_bytes(column.values) + column.offsets.nbytes
        if isinstance(column, Vector) and column.is_encoded:
            return 4 * len(column)
        if isinstance(column, Vector) and column.type.dtype.kind == "O" and "arrow" in column.cache:
            return column.cache["arrow"].nbytes
        return len(column) * (64 if column.type.dtype.kind == "O" else column.type.dtype.itemsize)

    return sum(map(estimate_column_bytes, columns))


def peek_single_batch(stream: Stream) -> tuple[Batch | None, Stream]:
    """Return the batch of `stream` if it has exactly one (else None), and a stream equivalent to the original."""
    head = list(itertools.islice(stream, 2))
    return head[0] if len(head) == 1 else None, itertools.chain(_drain_buffer(head), stream)


def _drain_buffer(buffer: list[Batch]) -> Stream:
    while buffer:
        yield buffer.pop(0)


def concat_batches(stream: Iterable[Batch]) -> Batch:
    """Concatenate the batches of `stream` into one."""
    single_batch, stream = peek_single_batch(iter(stream))
    if single_batch is not None:
        return single_batch
    columns: list[_ColumnBuilder] = []
    size = 0
    for batch in stream:
        if not size:  # an empty batch may have unknown column types
            schema = batch.schema
            columns = list(map(_ColumnBuilder, batch.columns))
        elif batch.size:
            for column, chunk in zip(columns, batch.columns, strict=True):
                column.add(chunk)
        size += batch.size
    del batch
    return Batch(schema, size, [columns.pop(0).build() for _ in schema.names].__getitem__)


class _ColumnBuilder:
    """Builds a column from chunks.

    Numeric chunks are appended to one array resized in place, to avoid a second copy.
    """

    def __init__(self, first: Column) -> None:
        self._chunks = [first]
        self._numbers: np.ndarray | None = None

    def add(self, chunk: Column) -> None:
        first, *others = self._chunks
        is_same_numeric_type = isinstance(first, Vector) and first.type is chunk.type and first.type.dtype.kind != "O"
        if others or not is_same_numeric_type:
            self._chunks.append(chunk)
            return
        if self._numbers is None:
            self._numbers = as_vector(first).data.copy()
        size = len(self._numbers)
        self._numbers.resize(size + len(chunk), refcheck=False)  # No view of it exists until `build`.
        self._numbers[size:] = as_vector(chunk).data
        self._chunks = [Vector(first.type, self._numbers)]

    def build(self) -> Column:
        return concat(self._chunks) if self._chunks[1:] else self._chunks[0]


def coalesce_batches(stream: Stream, get_min_rows: Callable[[], int]) -> Stream:
    """Merge the batches of `stream` so that all but the last have at least `get_min_rows()` rows.

    No batch is empty unless the whole stream is.
    """
    buffer: list[Batch] = []
    size = 0
    has_yielded = False
    for batch in stream:
        buffer = [*buffer, batch] if size else [batch]
        size += batch.size
        if size >= max(get_min_rows(), 1):
            size = 0
            has_yielded = True
            yield concat_batches(_drain_buffer(buffer))
    if size or not has_yielded:
        yield concat_batches(_drain_buffer(buffer))


def try_materialize(stream: Stream) -> tuple[Batch | None, Stream]:
    """Return all rows of `stream` as one batch (None if they exceed the memory budget), and a stream of them."""
    single_batch, stream = peek_single_batch(stream)
    if single_batch is None:
        buffer = []
        size = 0
        for batch in stream:
            buffer.append(batch.materialize())
            size += estimate_bytes(buffer[-1].columns)
            if size > get_buffer_budget() and not any(isinstance(column, Tuple) for column in buffer[-1].columns):
                return None, itertools.chain(_drain_buffer(buffer), stream)
        single_batch = concat_batches(_drain_buffer(buffer))
    return single_batch, iter([single_batch])


def reduce_stream(stream: Stream, reduce: Callable[[Batch], Batch]) -> Stream:
    """Shrink `stream` by applying `reduce` incrementally.

    The consumer's result must not depend on whether `reduce` was first applied to part of its input.
    """
    single_batch, stream = peek_single_batch(stream)
    if single_batch is not None:
        yield single_batch
        return
    accumulated = next(stream).slice(0, None)
    for batch in coalesce_batches(stream, lambda: accumulated.size):  # noqa: B023
        accumulated = reduce(concat_batches([accumulated, reduce(batch)])).materialize()
        if estimate_bytes(accumulated.columns) > get_buffer_budget() // 2:
            break
    yield accumulated
    yield from map(reduce, stream)


def sort_stream(stream: Stream, orderings: Sequence[n.Ordering], scope: QueryScope) -> Stream:
    """Sort `stream` stably by `orderings`, spilling to disk if necessary. The keys must be rowwise."""
    return spill.sort_on_disk(stream, orderings, scope, get_memory_limit())


def partition_by_groups(stream: Stream, keys: Keys, scope: QueryScope) -> Stream:
    """Rebatch `stream` so that no group of `keys` spans two batches. The batches are in key order."""
    if not (keys.nodes and keys.are_rowwise):
        return iter([concat_batches(stream)])
    single_batch, stream = try_materialize(stream)
    return stream if single_batch is not None else _partition_on_disk(stream, keys.nodes, scope)


def _partition_on_disk(stream: Stream, keys: Sequence[n.Node], scope: QueryScope) -> Stream:
    buffer: list[Batch] = []
    for batch in sort_stream(stream, list(map(n.Ordering, keys)), scope):
        differs = np.zeros(batch.size, bool)
        for column in map(as_vector, map(Evaluator(batch, scope).evaluate_column, keys)):
            differs |= as_vector(ne(column, column.take(np.full(batch.size, batch.size - 1, np.int32)))).to_bool_mask()
        if split_index := int(np.count_nonzero(differs)):  # the last group may continue in the next batch
            buffer.append(batch.slice(0, split_index))
            yield concat_batches(_drain_buffer(buffer))
        buffer.append(batch.slice(split_index, None))
    yield concat_batches(_drain_buffer(buffer))


def add_row_numbers(stream: Stream, name: str) -> Stream:
    """Append a hidden column `name` of consecutive row numbers to `stream`."""
    start = 0
    for batch in stream:
        yield batch.with_column(name, Vector(LONG, np.arange(start, start + batch.size)))
        start += batch.size


def map_groups_in_order(stream: Stream, keys: Keys, transform: Callable[[Batch], Batch], scope: QueryScope) -> Stream:
    """Apply `transform` to batches of complete groups, and return the rows in the order of `stream`.

    `transform` must preserve the row order and the column `ORIGINAL_INDEX`.
    """
    single_batch, stream = (
        try_materialize(stream) if keys.nodes and keys.are_rowwise else (concat_batches(stream), stream)
    )
    if single_batch is not None:
        return iter([transform(single_batch)])

    def restore_order(batch: Batch) -> Batch:
        return batch.take(np.argsort(as_vector(batch.get(ORIGINAL_INDEX)).data))

    results = map(
        transform, map(restore_order, _partition_on_disk(add_row_numbers(stream, ORIGINAL_INDEX), keys.nodes, scope))
    )
    return (
        batch.drop_columns(ORIGINAL_INDEX)
        for batch in sort_stream(results, [n.Ordering(n.Name(ORIGINAL_INDEX))], scope)
    )
