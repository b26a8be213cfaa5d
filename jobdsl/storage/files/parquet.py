"""Tables in Parquet files. Script types are stored in the field metadata."""

import contextlib
import dataclasses
import itertools
import threading
from collections import Counter
from collections.abc import Generator, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from jobdsl.errors import Error, suggest_name
from jobdsl.serialization import pandas_types
from jobdsl.storage.files.paths import parse_local_path, replace_atomically, require_file, translate_os_errors
from jobdsl.storage.files.schemas import build_schema_table
from jobdsl.values import ANY, LONG, STRING, Column, Table, Type, is_scalar
from jobdsl.values.arrow_conversion import get_field_type, table_to_arrow
from jobdsl.values.column_matching import match_columns
from jobdsl.values.context import get_context
from jobdsl.values.lossless_conversion import pack_losslessly, table_from_arrow, track_conversion

_BATCH_ROWS = 1_000_000


class ParquetFile:
    """A Parquet file that loads as one table or in batches. The file stays open, so replacing it has no effect.

    `declared` has new names and types, either for all columns of the file or for only those that are loaded.
    """

    def __init__(
        self,
        filename: str,
        declared: Sequence[tuple[str, Type]] | None = None,
        columns: Sequence[int | str] | None = None,
        first_group: int = 0,
        group_count: int | None = None,
    ) -> None:
        self._path = path = require_file(filename)
        with self._translate_errors():
            pandas_types.register_extension_types(pq.read_schema(path))
            # Spark's INT96 times are read as nanoseconds by default, in which the year 9999 wraps around.
            self._source = pq.ParquetFile(
                path, coerce_int96_timestamp_unit="us" if _has_out_of_range_int96(path) else None
            )
        self._ranges = _read_range_indexes(self._source)
        names = [*self._source.schema_arrow.names, *self._ranges]
        groups = range(self._source.num_row_groups)
        if duplicates := [name for name, count in Counter(names).items() if count > 1]:
            raise Error(f"{filename} has two columns named '{duplicates[0]}'.")
        if first_group < 0 or first_group >= max(len(groups), 1) or (group_count or 0) < 0:
            raise Error(
                f"{filename} has {len(groups)} row groups, which are numbered from 0, so "
                f"{'all' if group_count is None else group_count} groups cannot be read from index {first_group}."
            )
        positions = (
            list(range(len(names))) if columns is None else [_find_column_index(names, column) for column in columns]
        )
        if declared is not None and len(declared) not in (len(names), len(positions)):
            raise Error(f"The schema has {len(declared)} columns, but {len(positions)} are loaded.")
        if declared is not None:
            described = range(len(names)) if len(declared) == len(names) else positions
            indices = match_columns([name for name, _ in declared], [names[position] for position in described])
            declared_by_position = {described[index]: column for index, column in zip(indices, declared, strict=True)}
            if columns is None:
                positions = list(declared_by_position)
            declared = [declared_by_position[position] for position in positions]
        self.groups = groups[first_group:][:group_count]
        self._names = [names[index] for index in positions]
        self._declared = declared
        self._lock = threading.Lock()

    def load(self, groups: Sequence[int] | None = None) -> Table:
        """Return the rows of the row groups `groups`, by default all that are selected."""
        rows = self._read(self.groups if groups is None else groups, self._names)
        if self._declared is None:
            return table_from_arrow(rows)
        names, types = zip(*self._declared, strict=True)
        return table_from_arrow(rows.rename_columns(list(names)), types)

    def infer_schema(self) -> Table:
        """Return the schema of the result of `load`, with STRING for a column that no other type represents exactly."""
        return build_schema_table(self._names, (self._infer_type(name, fallback=STRING) for name in self._names))

    def resolve_types(self, table: Table | None = None) -> None:
        """Fix the types of all batches, unless they are declared: use those of `table`, or infer them from the file."""
        if self._declared is None and table is None:
            self._declared = [(name, self._infer_type(name)) for name in self._names]
        elif self._declared is None and table is not None:
            self._names = [self._names[index] for index in match_columns(table.names, self._names)]
            self._declared = list(zip(table.names, table.types, strict=True))

    def iter_batches(self) -> Generator[Table]:
        """Yield at least one batch, each of a bounded number of row groups. `resolve_types` must have been called."""
        metadata = self._source.metadata
        step = max(_BATCH_ROWS * metadata.num_row_groups // max(metadata.num_rows, 1), 1)
        for start in range(0, max(len(self.groups), 1), step):
            yield self.load(self.groups[start : start + step])

    def _infer_type(self, name: str, fallback: Type | None = None) -> Type:
        """Return the type of the column `name`, or `fallback` if none is exact. The column is read to determine it."""
        with track_conversion(name):
            stored_type = LONG if name in self._ranges else get_field_type(self._source.schema_arrow.field(name))
        if stored_type.is_text:
            return stored_type
        rows = self._read(self.groups, [name])
        with dataclasses.replace(get_context(), log=lambda warning: None).activate():
            try:
                return table_from_arrow(rows).types[0]
            except Error:
                if fallback is None:
                    raise
                return fallback

    def _read(self, groups: Sequence[int], names: Sequence[str]) -> pa.Table:
        """Read the columns `names` from the row groups `groups`, which must be consecutive."""
        with self._lock, self._translate_errors():
            rows = self._source.read_row_groups(list(groups), [name for name in names if name not in self._ranges])
        for name in self._ranges.keys() & set(names):
            start = sum(self._source.metadata.row_group(index).num_rows for index in range(min(groups, default=0)))
            labels = self._ranges[name][start : start + len(rows)]
            rows = rows.append_column(name, pa.array(np.arange(labels.start, labels.stop, labels.step)))
        return rows.select(names)

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            with translate_os_errors(self._path):
                yield
        except pa.ArrowException as error:
            raise Error(f"{self._path} is not a Parquet file, or it is truncated or corrupt: {error}") from None


def _has_out_of_range_int96(path: Path) -> bool:
    with pq.ParquetFile(path, coerce_int96_timestamp_unit="ms") as source:
        descriptors = map(source.schema.column, range(len(source.schema)))
        names = [column.path for column in descriptors if column.physical_type == "INT96"]
        columns = source.read(names).columns if names else []
    times = (pc.list_flatten(column) if pa.types.is_list(column.type) else column for column in columns)
    max_magnitudes = (
        pc.max(pc.abs(timestamps.cast(pa.int64()))).as_py()
        for timestamps in times
        if pa.types.is_timestamp(timestamps.type)
    )
    return any((millis or 0) >= 2**63 // 10**6 for millis in max_magnitudes)


def _read_range_indexes(source: pq.ParquetFile) -> dict[str, range]:
    """Return each named pandas RangeIndex of `source`. pandas stores such an index as metadata, not as a column."""
    schema = source.schema_arrow
    ranges = {}
    for index in (schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index.get("name") not in (None, *schema.names):
            ranges[str(index["name"])] = range(index["start"], index["stop"], index["step"])
    # Another tool may have changed the rows and kept the metadata.
    return {name: labels for name, labels in ranges.items() if len(labels) == source.metadata.num_rows}


def _find_column_index(names: list[str], column: int | str) -> int:
    if column in names:
        return names.index(str(column))
    if isinstance(column, int) and 0 <= column < len(names):
        return column
    raise Error(f"The file has no column {column!r}.{suggest_name(str(column), names)}")


def save_parquet(batches: Iterable[Table], filename: str, compression: str) -> None:
    """Write `batches` to `filename`, which is replaced atomically."""
    if compression.lower() not in (valid_methods := ("snappy", "gzip", "zstd", "lz4", "none")):
        raise Error(f"compressMethod must be one of {', '.join(valid_methods)}, not {compression[:20]!r}.")
    tables = (
        table_to_arrow(rows.with_columns(map(_convert_any_column, rows.names, rows.columns, strict=False)))
        for rows in batches
    )
    first = next(tables)
    with (
        replace_atomically(parse_local_path(filename)) as temp_path,
        pq.ParquetWriter(temp_path, first.schema, compression=cast(Any, compression)) as writer,
    ):
        for rows in itertools.chain([first], tables):
            writer.write_table(rows)


def _convert_any_column(name: str, column: Column) -> Column:
    if column.type is not ANY or not all(map(is_scalar, column)):
        return column
    if (typed := pack_losslessly(list(column))).type is ANY:
        raise Error(f"Parquet cannot hold the column '{name}', because its values have no common type.")
    return typed
