"""The interface of a stored table for scripts and queries."""

import contextlib
import copy
import functools
import itertools
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Self

import numpy as np

from jobdsl.errors import Error
from jobdsl.home import check_sandbox
from jobdsl.lazy import import_lazily
from jobdsl.storage.tables.date_ranges import ALL_DATES, DateColumn, DateRanges, intersect_ranges, merge_ranges
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.partitions import OUTSIDE, Condition, Key, Level
from jobdsl.values import INT, SYMBOL, LazyTable, Table, Type, Vector, are_equal, check_size, make_null_column, to_text
from jobdsl.values.arrow_conversion import get_field_type
from jobdsl.values.context import get_context
from jobdsl.values.factorize import argsort_rows, group_rows
from jobdsl.values.threads import map_parallel

if TYPE_CHECKING:
    import pyarrow as pa

    from jobdsl.storage.tables import columns as conversion
    from jobdsl.storage.tables import delta, upsert
    from jobdsl.storage.tables.delta import OrderedTable
    from jobdsl.storage.tables.transactions import DataFile, Snapshot, Transaction
else:
    conversion = import_lazily("jobdsl.storage.tables.columns")
    delta = import_lazily("jobdsl.storage.tables.delta")
    upsert = import_lazily("jobdsl.storage.tables.upsert")

BATCH_ROWS = 1_000_000
MAX_CONCURRENT_BATCHES = 8
_ADDED_KEY = b"jobdsl.added"


@dataclass(frozen=True)
class TableDefinition:
    """The settings fixed at a table's creation. `key_columns` identify duplicates, unless all rows are kept."""

    levels: list[Level] = field(default_factory=list)
    partition_columns: list[str] = field(default_factory=list)
    sort_columns: list[str] = field(default_factory=list)
    key_columns: list[str] = field(default_factory=list)
    keep_duplicates: str = "ALL"
    readonly: bool = False

    @property
    def fixed_columns(self) -> list[str]:
        """The columns that determine the partition, order or identity of a row."""
        return [*self.partition_columns, *self.sort_columns, *self.key_columns]

    def to_json(self) -> str:
        """Return the JSON that is stored in the table's metadata."""
        return json.dumps(asdict(self))

    @staticmethod
    @functools.lru_cache(256)
    def from_json(text: str) -> TableDefinition:
        """Parse the `text` that `to_json` returned."""
        parts = json.loads(text)
        return TableDefinition(**parts | {"levels": [Level(**level) for level in parts["levels"]]})


@functools.lru_cache(64)
def get_ordered_table(parent: StorageDirectory, name: str, label: str, retention_days: int) -> OrderedTable:
    """Return the one `OrderedTable` for `name` in `parent`. It is shared because it caches the latest file list."""
    return delta.OrderedTable(parent, name, label, retention_days)


class StoredTable(LazyTable):
    """A table on disk. Each operation sees the latest version, and each write is one atomic commit."""

    retention_days = 7

    def __init__(self, parent: StorageDirectory, name: str, label: str) -> None:
        super().__init__(name)
        self.label = label
        self._home = get_context().home
        check_sandbox(self._home)
        self.store = get_ordered_table(parent, name, label, self.retention_days)
        self._pinned: Snapshot | None = None
        # No later commit changes the result of reading a version that was requested by number.
        self._is_requested_version = False
        self._loaded: tuple[Snapshot, Table] | None = None

    def pin_version(self, version: int) -> Self:
        """Return a view of the table at `version`, for reading."""
        table = self._pin_snapshot(self.store.load_snapshot_at(version))
        table._is_requested_version = True
        return table

    def pin_current_version(self) -> Self:
        """Return a view of the current version, so that repeated reads return the same rows."""
        return self._pin_snapshot(self._get_snapshot())

    def _pin_snapshot(self, snapshot: Snapshot) -> Self:
        table = copy.copy(self)
        table._pinned = snapshot
        return table

    def _get_snapshot(self) -> Snapshot:
        check_sandbox(self._home)
        return self._pinned or self.store.get_snapshot()

    @property
    def comment(self) -> str:
        """The table-level comment."""
        return self._get_snapshot().comment

    @property
    def comments(self) -> dict[str, str]:
        """The comment of each column that has one."""
        encoded_comments = {
            column.name: (column.metadata or {}).get(b"comment") for column in self._get_snapshot().schema
        }
        return {name: text.decode() for name, text in encoded_comments.items() if text}

    def set_comments(self, columns: Mapping[str, str], table: str | None = None) -> None:
        """Set the comments of `columns`, and the table-level comment to `table` unless that is None."""
        with get_context().uninterruptible():
            for name, text in zip(self.resolve_column_names(columns), columns.values(), strict=True):
                if self.comments.get(name, "") != text:
                    self.store.set_column_metadata(name, {"comment": text})
            if table not in (None, self.comment):
                self.store.set_comment(table)

    @property
    def definition(self) -> TableDefinition:
        """The table's partitioning, keys and duplicate policy."""
        return TableDefinition.from_json(self._get_snapshot().definition)

    @property
    def names(self) -> list[str]:
        return self._get_snapshot().schema.names

    @property
    def types(self) -> list[Type]:
        return [get_field_type(column) for column in self._get_snapshot().schema]

    def __len__(self) -> int:
        return self.count_rows()

    def resolve_column_names(self, names: Iterable[str]) -> list[str]:
        """Return `names` in the letter case of the table's columns. Raise `Error` for an unknown name."""
        return [self.names[self.get_column_index(name)] for name in names]

    # Reading

    def load(self) -> Table:
        """Return all rows in memory. They are cached until the table changes."""
        return self._load_snapshot(self._begin_read())

    def _load_snapshot(self, snapshot: Snapshot) -> Table:
        if self._loaded is None or self._loaded[0].version_key != snapshot.version_key:
            self._loaded = snapshot, self._read(snapshot, list(snapshot.partitions.values()), None)
        return self._loaded[1].copy()

    def count_rows(self, conditions: Sequence[Condition] = ()) -> int:
        """Count the rows of the partitions that may satisfy `conditions`, from metadata alone."""
        snapshot = self._begin_read(conditions)
        return sum(
            file.row_count for key in self._prune_partitions(snapshot, conditions) for file in snapshot.partitions[key]
        )

    def list_partitions(self, conditions: Sequence[Condition] = ()) -> list[Key]:
        """Return the sorted keys of the partitions that may satisfy `conditions`."""
        return self._prune_partitions(self._get_snapshot(), conditions)

    def read_partitions(
        self, keys: Iterable[Key], snapshot: Snapshot | None = None, conditions: Sequence[Condition] = ()
    ) -> Table:
        """Return the rows of the partitions `keys` in `snapshot`, by default the latest version.

        `conditions` are those by which the caller filters the rows.
        """
        keys = list(keys)
        snapshot = snapshot or self._begin_read(conditions, keys)
        return self._read(snapshot, [snapshot.partitions.get(key, []) for key in keys], None)

    def read(self, columns: Sequence[str] | None = None, conditions: Sequence[Condition] = ()) -> Table:
        """Return `columns` of the partitions that may satisfy `conditions`. The caller must still filter the rows."""
        snapshot = self._begin_read(conditions)
        return self._read(
            snapshot, [snapshot.partitions[key] for key in self._prune_partitions(snapshot, conditions)], columns
        )

    def scan(
        self,
        columns: Sequence[str] | None = None,
        conditions: Sequence[Condition] = (),
        reduce: Callable[[Table], Table] = lambda batch: batch,
        max_concurrency: int = MAX_CONCURRENT_BATCHES,
    ) -> Iterator[Table]:
        """Yield `columns` for `conditions` like `read`, in one or more batches of bounded size.

        Up to `max_concurrency` threads each read a batch and apply `reduce` to it.
        """
        snapshot = self._begin_read(conditions)
        batches: list[list[list[DataFile]]] = [[]]
        batch_row_count = 0
        for files in snapshot.split_file_groups(
            snapshot.partitions[key] for key in self._prune_partitions(snapshot, conditions)
        ):
            row_count = sum(file.row_count for file in files)
            if batch_row_count and batch_row_count + row_count > BATCH_ROWS:
                batches.append([])
                batch_row_count = 0
            batches[-1].append(files)
            batch_row_count += row_count
        max_concurrency = max(min(get_context().parallelism, max_concurrency), 1)
        for start in range(0, len(batches), max_concurrency):
            yield from map_parallel(
                lambda batch: reduce(self._read(snapshot, batch, columns)), batches[start:][:max_concurrency]
            )

    def iter_partitions(self, columns: Sequence[str], conditions: Sequence[Condition]) -> Iterator[Table]:
        """Yield `columns` of each partition that `conditions` may match, or one empty table if there is none."""
        snapshot = self._begin_read(conditions)
        for files in [snapshot.partitions[key] for key in self._prune_partitions(snapshot, conditions)] or [[]]:
            yield self._read(snapshot, [files], columns)

    def _begin_read(self, conditions: Sequence[Condition] = (), keys: Sequence[Key] | None = None) -> Snapshot:
        """Return the snapshot to read, and record the dates that `conditions` cover, within the partitions `keys`."""
        snapshot = self._get_snapshot()
        context = get_context()
        if context.records_reads:
            date_column = _get_date_column(snapshot)
            dates = () if self._is_requested_version else date_column.find_filtered_dates(conditions)
            if keys is not None:
                partition_dates = itertools.chain.from_iterable(map(date_column.find_partition_dates, keys))
                dates = intersect_ranges(dates, merge_ranges(partition_dates))
            self._record_access(snapshot, snapshot.version, "read", dates)
        return snapshot

    def _record_access(self, snapshot: Snapshot, version: int, access: str, dates: DateRanges = ALL_DATES) -> None:
        date_ranges = None if dates == ALL_DATES else dates
        get_context().record_table_access(self.label, version, access, date_ranges, snapshot.created)

    def _read(self, snapshot: Snapshot, groups: list[list[DataFile]], columns: Sequence[str] | None) -> Table:
        names = (
            snapshot.schema.names
            if columns is None
            else self.resolve_column_names(columns) or snapshot.schema.names[:1]
        )
        check_size(sum(file.row_count for files in groups for file in files) * len(names))
        dictionary_columns = [name for name in names if get_field_type(snapshot.schema.field(name)) is SYMBOL]
        return conversion.from_delta(self.store.read(snapshot, groups, names, dictionary_columns), self.name)

    def _prune_partitions(self, snapshot: Snapshot, conditions: Sequence[Condition]) -> list[Key]:
        keys, definition = list(snapshot.partitions), TableDefinition.from_json(snapshot.definition)
        for index, (level, name) in enumerate(zip(definition.levels, definition.partition_columns, strict=True)):
            for condition in conditions:
                if keys and condition[0].lower() == name.lower():
                    column = get_field_type(snapshot.schema.field(name))
                    matching_keys = level.prune_keys(list({key[index] for key in keys}), column, condition)
                    keys = [key for key in keys if key[index] in matching_keys]
        return keys

    # Writing

    def run_transaction[Result](self, edit: Callable[[Transaction], Result]) -> Result:
        """Commit the changes that `edit` makes to a transaction, and return its result. It runs again on a conflict."""
        transactions: list[Transaction] = []

        def track_edit(transaction: Transaction) -> Result:
            transactions[:] = [transaction]
            return edit(transaction)

        with self._begin_write():
            result, version = self.store.run_transaction(track_edit)
            (committed,) = transactions
            if dates := merge_ranges(committed.rewritten_dates):
                self._record_access(committed.snapshot, version, "rewrite", dates)
            else:
                self._record_access(committed.snapshot, version, "write" if committed.is_idempotent else "append")
        return result

    def rebuild[Result](self, schema: pa.Schema, fill: Callable[[Snapshot, Transaction], Result]) -> Result:
        """Commit the new `schema` with the rows that `fill` writes.

        `fill` also receives the snapshot being replaced.
        """
        with self._begin_write():
            result, version = self.store.rebuild(schema, fill)
            self._record_access(self.store.get_snapshot(), version, "rewrite")
        return result

    def _begin_write(self) -> contextlib.AbstractContextManager[None]:
        """Return the context in which a write defers a pause. Raise `Error` if the table is read-only."""
        check_sandbox(self._home)
        if self.definition.readonly:
            raise Error(f"{self.label} is read-only.")
        return get_context().uninterruptible()

    def align(self, rows: Table) -> Table:
        """Align `rows` like `Table.align`. They may omit columns added by addColumn, so existing jobs keep working."""
        schema = self._get_snapshot().schema
        optional_fields = [
            stored_field
            for stored_field in schema
            if _ADDED_KEY in (stored_field.metadata or {}) and rows.find_column_index(stored_field.name) is None
        ]
        if 0 < (omitted_count := len(schema) - len(rows.names)) <= len(optional_fields):
            nulls = {
                omitted.name: make_null_column(get_field_type(omitted), len(rows))
                for omitted in optional_fields[-omitted_count:]
            }
            rows = Table([*rows.names, *nulls], [*rows.columns, *nulls.values()])
        return super().align(rows)

    def append(self, rows: Table) -> int:
        """Append `rows`, matching columns as `align` does, and return their count."""
        rows = rows.load()
        return self.run_transaction(lambda transaction: self.append_in_transaction(transaction, rows))

    def append_in_transaction(self, transaction: Transaction, rows: Table) -> int:
        """Append `rows` within `transaction`, applying the table's duplicate policy."""
        definition = self.definition

        def write(key: Key, part: pa.Table) -> None:
            if definition.keep_duplicates == "ALL":
                transaction.append(key, part)
                transaction.is_idempotent = False
            else:
                keep_last = definition.keep_duplicates == "LAST"
                updated_keys = upsert.merge_rows(transaction, key, part, definition.key_columns, keep_last)
                _record_updated_rows(transaction, key, updated_keys)

        return self._route_rows(transaction, rows, write)

    def upsert(
        self,
        rows: Table,
        ignore_null: bool = False,
        key_columns: Sequence[str] | None = None,
        sort_columns: Sequence[str] | None = None,
    ) -> int:
        """Update the first row with the same `key_columns` and partition columns as each of `rows`, or append it.

        A row with a null in one of those columns matches no row.
        """
        definition = self.definition
        rows = rows.load()
        if not (key_columns or definition.key_columns):
            raise Error(f"{self.label} has no key columns, so keyColNames is required.")
        requested_keys = self.resolve_column_names(key_columns or definition.key_columns)
        keys = list(dict.fromkeys([*requested_keys, *definition.partition_columns]))
        order = self.resolve_column_names(sort_columns or ())

        def edit(transaction: Transaction) -> int:
            def write(key: Key, part: pa.Table) -> None:
                updated_keys = upsert.merge_rows(
                    transaction, key, part, keys, keep_last=True, ignore_null=ignore_null, nulls_match=False
                )
                _record_updated_rows(transaction, key, updated_keys)
                if order:
                    merged = transaction.read(key)
                    transaction.replace(
                        key, merged.take(argsort_rows(conversion.from_delta(merged.select(order)).columns))
                    )

            return self._route_rows(transaction, rows, write)

        return self.run_transaction(edit)

    def _route_rows(self, transaction: Transaction, rows: Table, write: Callable[[Key, pa.Table], None]) -> int:
        """Call `write` with each partition's key and its part of `rows` as Arrow. Return the number of rows written."""
        definition = self.definition
        table = Table(self.names, self.convert_columns(self.align(rows).columns))
        if not len(table):
            return 0
        if definition.sort_columns:
            table = table.take(argsort_rows([table.get_column(name) for name in definition.sort_columns]))
        keys, order, offsets = _group_by_partition(table, definition)
        arrow_rows = conversion.to_delta(
            (table if order is None else table.take(order)).columns, transaction.snapshot.schema
        )
        parts = {
            key: arrow_rows[start:stop] for key, (start, stop) in zip(keys, itertools.pairwise(offsets), strict=True)
        }
        if rejected_parts := [part for key, part in parts.items() if _is_outside_scheme(key, definition.levels)]:
            first_row = conversion.from_delta(rejected_parts[0][:1].select(definition.partition_columns)).get_row(0)
            raise Error(
                f"Nothing was written to {self.label}, because {sum(map(len, rejected_parts)):,} rows are outside the "
                f"partition scheme. The first has {', '.join(to_text(first_row).splitlines())}."
            )
        map_parallel(lambda item: write(*item), list(parts.items()))
        return sum(map(len, parts.values()))

    def rewrite(self, change: Callable[[Table], Table | None], conditions: Sequence[Condition] = ()) -> None:
        """Replace each partition that may satisfy `conditions` by the result of `change`, unless that is None."""
        self.run_transaction(lambda transaction: self.rewrite_in_transaction(transaction, change, conditions))

    def rewrite_in_transaction(
        self, transaction: Transaction, change: Callable[[Table], Table | None], conditions: Sequence[Condition]
    ) -> None:
        """Apply `change` like `rewrite`, within `transaction`."""
        snapshot = transaction.snapshot
        definition = self.definition
        date_column = _get_date_column(snapshot)
        filtered_dates = date_column.find_filtered_dates(conditions)
        for key in self._prune_partitions(snapshot, conditions):
            old_rows = self._read(snapshot, [snapshot.partitions[key]], None)
            new_rows = change(old_rows.copy())
            if new_rows is None:
                continue
            if new_rows.names != old_rows.names:
                raise Error(f"update cannot add a column to {self.label}. Use addColumn first.")
            for name in (
                [*definition.partition_columns, *definition.key_columns] if len(new_rows) == len(old_rows) else []
            ):
                if not are_equal(new_rows.get_column(name), old_rows.get_column(name)):
                    raise Error(f"'{name}' is a partition or key column of {self.label} and cannot be updated.")
            # An update can move rows to any date, unless the date column is a partition column.
            moves_rows = (
                date_column.name
                and len(new_rows) == len(old_rows)
                and not are_equal(new_rows.get_column(date_column.name), old_rows.get_column(date_column.name))
            )
            self.replace_partition(transaction, key, new_rows, ALL_DATES if moves_rows else filtered_dates)

    def replace_partition(
        self, transaction: Transaction, key: Key, rows: Table | None, dates: DateRanges = ALL_DATES
    ) -> None:
        """Replace the rows of the partition `key` by `rows`, which differ only on `dates`. None empties it."""
        if key in transaction.snapshot.partitions:
            partition_dates = _get_date_column(transaction.snapshot).find_partition_dates(key)
            transaction.rewritten_dates += intersect_ranges(partition_dates, dates)
        if rows is None:
            transaction.replace(key, None)
            return
        transaction.replace(key, conversion.to_delta(self.convert_columns(rows.columns), transaction.snapshot.schema))

    def overwrite(self, rows: Table, definition: TableDefinition) -> None:
        """Replace the table's rows and columns by those of `rows`, and its definition by `definition`."""
        context = get_context()
        arrow_rows = conversion.convert_table_to_delta(rows)
        with context.uninterruptible():
            self.store.overwrite(arrow_rows, definition.to_json())
            snapshot = self.store.get_snapshot()
            self._record_access(snapshot, snapshot.version, "rewrite" if snapshot.version else "write")

    def drop(self) -> None:
        """Delete the table with all its versions."""
        with self.record_removal():
            self.store.drop()

    @contextlib.contextmanager
    def record_removal(self) -> Iterator[None]:
        """Record that the block deletes the table or removes its name, which is a rewrite of every row."""
        with get_context().uninterruptible():
            snapshot = self.store.get_snapshot()
            yield
            self._record_access(snapshot, snapshot.version + 1, "rewrite")

    def clear(self, is_selected: Callable[[Key], bool] = lambda key: True) -> None:
        """Empty the partitions whose keys satisfy `is_selected`, by default all."""

        def edit(transaction: Transaction) -> None:
            for key in filter(is_selected, transaction.snapshot.partitions):
                self.replace_partition(transaction, key, None)

        self.run_transaction(edit)

    def add_columns(self, names: Sequence[str], types: Sequence[Type]) -> None:
        """Add null columns with `names` and `types`, without rewriting any row."""
        if existing_names := [name for name in names if self.find_column_index(name) is not None]:
            raise Error(f"{self.label} already has a column '{existing_names[0]}'.")
        with get_context().uninterruptible():
            fields = conversion.build_delta_schema(names, types)
            self.store.add_columns(
                [new_field.with_metadata((new_field.metadata or {}) | {_ADDED_KEY: b"true"}) for new_field in fields]
            )


def _get_date_column(snapshot: Snapshot) -> DateColumn:
    types = {column.name: get_field_type(column) for column in snapshot.schema}
    return DateColumn(TableDefinition.from_json(snapshot.definition), types)


def _record_updated_rows(transaction: Transaction, key: Key, updated_keys: pa.Table) -> None:
    """Record the dates of the stored rows of the partition `key` whose key columns are `updated_keys`."""
    if not len(updated_keys) or key not in transaction.snapshot.partitions:
        return
    date_column = _get_date_column(transaction.snapshot)
    if date_column.name in updated_keys.column_names:
        values = conversion.from_delta(updated_keys.select([date_column.name])).get_vector(date_column.name)
        transaction.rewritten_dates.extend(date_column.find_row_dates(values))
    else:
        transaction.rewritten_dates.extend(date_column.find_partition_dates(key))


def _is_outside_scheme(key: Key, levels: Sequence[Level]) -> bool:
    return any(part == OUTSIDE and level.kind != "VALUE" for part, level in zip(key, levels, strict=True))


def _group_by_partition(table: Table, definition: TableDefinition) -> tuple[list[Key], np.ndarray | None, list[int]]:
    """Return the partition keys of `table`, the row order that groups them, and the offset of each group."""
    if not definition.levels:
        return [()], None, [0, len(table)]
    codes: list[Vector] = []
    keys_by_code = []
    for level, name in zip(definition.levels, definition.partition_columns, strict=True):
        values = level.to_scheme_unit(table.get_vector(name))
        distinct = group_rows([values])
        keys, inverse = np.unique(
            np.array(level.compute_keys(values.take(distinct.first)), object), return_inverse=True
        )
        keys_by_code.append(keys)
        codes.append(Vector(INT, inverse.astype(np.int32)[distinct.codes]))
    groups = group_rows(codes)
    parts = (keys[column.data[groups.first]].tolist() for keys, column in zip(keys_by_code, codes, strict=True))
    return list(zip(*parts, strict=True)), groups.order if groups.count > 1 else None, groups.offsets.tolist()
