"""The files of one version of a table, and the changes that produce the next version.

A hidden sequence column numbers the rows of each partition. Each file that jobdsl writes has one ascending range of
those numbers, so reading in order needs no sort. A partition that another tool has rewritten is sorted by that column.
"""

import contextlib
import json
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import date
from typing import Any, NamedTuple, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from deltalake.transaction import AddAction, RemoveAction

from jobdsl.errors import Error
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.partitions import Key
from jobdsl.storage.tables.protocol import WriteRules

SEQUENCE = "_sequence"
FILE_PREFIX = "rows-"
FILE_ROWS = 1_000_000
MAX_SMALL_FILES = 8


class DataFile(NamedTuple):
    """One Parquet file of a partition."""

    first_sequence: int | None  # the sequence number of the first row; None if another tool wrote the file
    name: str
    row_count: int  # without the deleted rows
    size_bytes: int
    deleted_count: int = 0  # the rows that another tool has marked in a deletion vector


@dataclass(frozen=True)
class Snapshot:
    """One version of a table."""

    directory: StorageDirectory
    identity: str
    version: int
    definition: str
    schema: pa.Schema  # without the hidden columns
    levels: list[str]
    partitions: dict[Key, list[DataFile]]  # in order
    comment: str = ""
    rules: WriteRules = field(default_factory=WriteRules, compare=False)
    # For each file that has a deletion vector, whether each of its rows is still in the table.
    selection_vectors: Mapping[str, Any] = field(default_factory=dict, compare=False)
    created: int = 0  # when the table was created, in milliseconds since 1970

    @property
    def version_key(self) -> tuple[str, int]:
        """A key that is unique to this version, even among earlier tables of the same name."""
        return self.identity, self.version

    def read(
        self, files: Sequence[DataFile], columns: Sequence[str], dictionary_columns: Sequence[str] = ()
    ) -> pa.Table:
        """Read `columns` from `files` of one partition, in row order. `dictionary_columns` are dictionary-encoded."""
        is_ordered = all(file.first_sequence is not None for file in files)
        read_columns = [*columns] if is_ordered or SEQUENCE in columns else [*columns, SEQUENCE]
        fields = [
            pa.field(SEQUENCE, pa.int64()) if name == SEQUENCE else self.schema.field(name) for name in read_columns
        ]
        schema = pa.schema(
            field.with_type(pa.dictionary(pa.int32(), field.type)) if field.name in dictionary_columns else field
            for field in fields
        )
        rows = pa.concat_tables(
            [self._read_file(file, schema, dictionary_columns) for file in files] or [schema.empty_table()]
        )
        return rows if is_ordered else rows.sort_by(SEQUENCE).select(columns)

    def _read_file(self, file: DataFile, schema: pa.Schema, dictionary_columns: Sequence[str]) -> pa.Table:
        path = f"{self.directory.path}/{file.name}"
        filesystem = self.directory.filesystem
        with filesystem.open_input_file(path) as stream:
            footer = pq.read_metadata(stream)
            # A column that was added later is missing from older files.
            present = [name for name in dictionary_columns if name in footer.schema.names]
            source = pq.ParquetFile(stream, metadata=footer, read_dictionary=present)
            rows = source.read(schema.names, use_threads=False)
        if file.deleted_count:
            rows = rows.filter(self.selection_vectors[file.name])
        columns = [
            rows[field.name] if field.name in rows.schema.names else pa.nulls(file.row_count, cast(Any, field.type))
            for field in schema
        ]
        return pa.Table.from_arrays(columns, schema=schema)

    def is_intact(self, file: DataFile) -> bool:
        """Return whether `file` exists, has its recorded row count, and passes its page checksums."""
        try:
            with self.directory.filesystem.open_input_file(f"{self.directory.path}/{file.name}") as stream:
                row_count = len(pq.ParquetFile(stream, page_checksum_verification=True).read())
                return row_count == file.row_count + file.deleted_count
        except OSError, pa.ArrowException:
            return False

    @staticmethod
    def split_file_groups(partitions: Iterable[list[DataFile]]) -> Iterator[list[DataFile]]:
        """Yield the files of `partitions` in the smallest groups that can be read in sequence without a sort."""
        for files in partitions:
            yield from ([file] for file in files) if all(file.first_sequence is not None for file in files) else [files]


class Transaction:
    """Changes to the partitions of a snapshot. Different partitions may be changed from different threads."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        # The date ranges in which existing rows are replaced, updated or deleted.
        self.rewritten_dates: list[tuple[date, date]] = []
        # False if repeating the transaction would add its rows twice.
        self.is_idempotent = True
        self._changed: dict[Key, list[DataFile]] = {}
        self._written: dict[str, AddAction] = {}
        # The committed files whose rows were only moved to new files.
        self._compacted: dict[Key, set[DataFile]] = {}

    def get_files(self, key: Key) -> list[DataFile]:
        """Return the files of the partition `key`, including uncommitted changes."""
        return self._changed.get(key, self.snapshot.partitions.get(key, []))

    def read(self, key: Key, columns: Sequence[str] | None = None) -> pa.Table:
        """Return the rows of the partition `key`, including uncommitted changes."""
        return self.snapshot.read(self.get_files(key), self.snapshot.schema.names if columns is None else columns)

    def append(self, key: Key, rows: pa.Table) -> None:
        """Append `rows` to the partition `key`, and merge its last files if there are too many small ones."""
        files = self.get_files(key)
        self._validate_rows(key, rows)
        uncommitted_files = [file for file in files if self._has_new_rows(file)]
        retained_count = len(files) - _count_to_merge(uncommitted_files or files, len(rows))
        if retained_count < len(files):
            merged_rows = self.snapshot.read(files[retained_count:], self.snapshot.schema.names)
            if uncommitted_files:
                rows = pa.concat_tables([merged_rows, rows.cast(merged_rows.schema)])
                self._changed[key] = files[:retained_count]
            else:
                # Committed rows get a separate file, so that the log marks only the new rows as a data change.
                self._compacted.setdefault(key, set()).update(files[retained_count:])
                self._write(key, files[:retained_count], merged_rows, is_data_change=False)
        self._write(key, self.get_files(key), rows)

    def _has_new_rows(self, file: DataFile) -> bool:
        return file.name in self._written and self._written[file.name].data_change

    def replace(self, key: Key, rows: pa.Table | None) -> None:
        """Replace the rows of the partition `key` by `rows`. None empties it."""
        rules = self.snapshot.rules
        if committed_files := self.snapshot.partitions.get(key):
            rules.validate_removal()
            # deltalake cannot log the removal of a single file together with its deletion vector.
            if any(file.deleted_count for file in committed_files):
                raise Error(
                    f"The rows of {rules.label} cannot be changed or deleted, because jobdsl only reads the Delta "
                    "table feature deletionVectors. Purge the deletion vectors with the tool that wrote them."
                )
        rows = self.snapshot.schema.empty_table() if rows is None else rows
        self._validate_rows(key, rows)
        self._compacted.pop(key, None)
        self._write(key, [], rows)

    def _validate_rows(self, key: Key, rows: pa.Table) -> None:
        if self.snapshot.rules.constraints and len(rows):
            for level, part in zip(self.snapshot.levels, key, strict=True):
                rows = rows.append_column(level, pa.repeat(part, len(rows)))
            self.snapshot.rules.validate_rows(rows)

    def _compute_next_sequence(self, files: list[DataFile]) -> int:
        """Return a sequence number that is greater than all those in `files`."""
        if any(file.first_sequence is None for file in files):
            return (pc.max(self.snapshot.read(files, [SEQUENCE])[SEQUENCE]).as_py() or 0) + 1
        return max(((file.first_sequence or 0) + file.row_count + file.deleted_count for file in files), default=0)

    def _write(self, key: Key, retained_files: list[DataFile], rows: pa.Table, is_data_change: bool = True) -> None:
        start = self._compute_next_sequence(retained_files)
        offsets = range(0, len(rows), FILE_ROWS)
        self._changed[key] = retained_files + [
            self._write_file(key, start + offset, rows.slice(offset, FILE_ROWS), is_data_change) for offset in offsets
        ]

    def _write_file(self, key: Key, first_sequence: int, rows: pa.Table, is_data_change: bool) -> DataFile:
        directory = self.snapshot.directory
        name = f"{FILE_PREFIX}{first_sequence}-{uuid.uuid4().hex}.parquet"
        pq.write_table(
            rows.append_column(SEQUENCE, pa.array(np.arange(first_sequence, first_sequence + len(rows)))),
            f"{directory.path}/{name}",
            filesystem=directory.filesystem,
            # Prices and sizes repeat, like symbols. Parquet abandons a dictionary that exceeds its page.
            use_dictionary=[field.name for field in self.snapshot.schema if not pa.types.is_timestamp(field.type)],
            column_encoding={SEQUENCE: "DELTA_BINARY_PACKED"},
            store_schema=False,
            write_page_checksum=True,
        )
        directory.sync(name)
        statistics = json.dumps({"numRecords": len(rows)})
        size = directory.get_file_info(name).size
        self._written[name] = AddAction(
            name, size, self._format_partition_values(key), _get_time_millis(), is_data_change, statistics
        )
        return DataFile(first_sequence, name, len(rows), size)

    def _format_partition_values(self, key: Key) -> dict[str, str | None]:
        return {level: str(part) for level, part in zip(self.snapshot.levels, key, strict=True)}

    def list_additions(self) -> list[AddAction]:
        """Return the actions for the new files that the commit references."""
        names = (file.name for files in self._changed.values() for file in files)
        return [self._written[name] for name in names if name in self._written]

    def list_removals(self) -> list[RemoveAction]:
        """Return the actions for the files that the commit removes."""
        return [
            RemoveAction(
                file.name,
                file not in self._compacted.get(key, ()),
                _get_time_millis(),
                file.size_bytes,
                self._format_partition_values(key),
            )
            for key, files in self._changed.items()
            for file in set(self.snapshot.partitions.get(key, [])) - set(files)
        ]

    @contextlib.contextmanager
    def clean_up_files(self) -> Iterator[None]:
        """Delete, on exit, the new files that later writes replaced, or all new files after an exception."""
        referenced_names: set[str] = set()
        try:
            yield
            referenced_names = {action.path for action in self.list_additions()}
        finally:
            for name in self._written.keys() - referenced_names:
                self.snapshot.directory.delete_file(name)


def _count_to_merge(files: list[DataFile], new_row_count: int) -> int:
    """Return how many of the last `files` to merge into an append. A large file merges only if it grows by half."""
    if any(file.first_sequence is None for file in files):
        return 0 if any(file.deleted_count for file in files) else len(files)
    count = 0
    total = new_row_count
    for file in reversed(files):
        if file.deleted_count or file.row_count > max(2 * total, 2000) or total + file.row_count > FILE_ROWS:
            break
        count, total = count + 1, total + file.row_count
    return count if count + 1 >= MAX_SMALL_FILES else 0


def _get_time_millis() -> int:
    return time.time_ns() // 1_000_000
