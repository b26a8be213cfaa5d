"""External sorting of rows that exceed memory. DuckDB sorts by precomputed keys and evaluates no expressions."""

import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from jobdsl.compute.nulls import to_sort_keys
from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import STRING, VOID, Column, Type, Vector, as_vector, cast, convert, find_common_type
from jobdsl.values.arrow_conversion import from_arrow, to_arrow
from jobdsl.values.context import get_context

BATCH_ROWS = 500_000
_MIN_BYTES_PER_THREAD = 100 * 2**20  # with less, DuckDB runs out of memory


def sort_on_disk(
    stream: Iterator[Batch], orderings: Sequence[n.Ordering], scope: QueryScope, memory_limit: int
) -> Iterator[Batch]:
    """Yield the rows of `stream` stably sorted by `orderings`. All input is consumed before the first batch."""
    memory = max(memory_limit // 3, _MIN_BYTES_PER_THREAD)
    settings: dict[str, Any] = {
        "autoinstall_known_extensions": False,
        "autoload_known_extensions": False,
        "python_enable_replacements": False,
        "memory_limit": f"{memory}B",
        "threads": max(min(get_context().parallelism, memory // _MIN_BYTES_PER_THREAD), 1),
    }
    try:
        with (
            tempfile.TemporaryDirectory(prefix="jobdsl-spill-") as directory,
            duckdb.connect(config=settings | {"temp_directory": directory}) as database,
        ):
            database.execute("SET enable_progress_bar = false")
            yield from _Sorter(database, orderings, scope).sort_stream(stream)
    except duckdb.Error as error:
        raise Error(f"Sorting rows on disk, in {tempfile.gettempdir()}, failed: {error}") from error
    except RuntimeError as error:
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise


class _Sorter:
    def __init__(self, database: Any, orderings: Sequence[n.Ordering], scope: QueryScope) -> None:
        self.database, self.orderings, self.scope = database, orderings, scope
        self.types: list[Type] = []
        self.order_terms: list[str] = []
        self.row_count = 0

    def sort_stream(self, stream: Iterator[Batch]) -> Iterator[Batch]:
        for batch in stream:
            if batch.size:
                self._add_batch(batch)
        schema = batch.schema
        empty = batch.take(np.empty(0, np.int32)).materialize()
        del batch
        if not self.row_count:
            yield empty
            return
        columns = ", ".join(f"c{slot}" for slot in range(len(self.types))) or "row_index"
        result = self.database.sql(f"SELECT {columns} FROM spilled ORDER BY {', '.join(self.order_terms)}, row_index")
        for rows in result.to_arrow_reader(BATCH_ROWS):
            yield Batch(
                schema, len(rows), list(map(_decode_column, rows.columns, self.types, strict=False)).__getitem__
            )

    def _add_batch(self, batch: Batch) -> None:
        self.types = self.types or [column.type for column in batch.columns]
        arrays = {
            f"c{slot_index}": _encode_column(*pair)
            for slot_index, pair in enumerate(zip(batch.columns, self.types, strict=True))
        }
        self.order_terms = []
        for key_index, ordering in enumerate(self.orderings):
            key = as_vector(Evaluator(batch, self.scope).evaluate_column(ordering.key))
            slot = batch.find_slot(ordering.key)
            if ordering.nulls_first not in (None, ordering.ascending):
                arrays[f"n{key_index}"] = pa.array(key.get_null_mask() != ordering.nulls_first)
                self.order_terms.append(f"n{key_index}")
            name = f"k{key_index}" if slot is None or key.type.is_floating else f"c{slot}"
            if name not in arrays:
                arrays[name] = (
                    _encode_column(key, key.type) if key.type.dtype.kind == "O" else pa.array(to_sort_keys(key.data))
                )
            self.order_terms.append(f"{name} {'ASC' if ordering.ascending else 'DESC'}")
        self.database.register(
            "batch", pa.table(arrays | {"row_index": np.arange(self.row_count, self.row_count + batch.size)})
        )
        self.database.execute(
            f"{'INSERT INTO spilled' if self.row_count else 'CREATE TEMP TABLE spilled AS'} FROM batch"
        )
        self.database.unregister("batch")
        self.row_count += batch.size


def _encode_column(column: Column, type: Type) -> Any:
    """Convert `column` to an Arrow array of `type`. Nulls keep their sentinel values, which DuckDB also sorts first."""
    if column.type is not type:
        if type is VOID or find_common_type(column.type, type) is not type:
            raise Error(f"A column has {type} values in some rows and {column.type} in others. Cast it to one type.")
        column = convert(column, type)
    if not isinstance(column, Vector):
        return to_arrow(column)
    if type.dtype.kind == "O":
        return to_arrow(cast(column, STRING)).cast(pa.large_string()).fill_null("")
    return pa.array(column.data)


def _decode_column(array: Any, type: Type) -> Column:
    if type.element or type.dtype.kind == "O":
        return from_arrow(array, type) if type.element or type.is_text else cast(from_arrow(array, STRING), type)
    return Vector(type, array.to_numpy(zero_copy_only=False))
