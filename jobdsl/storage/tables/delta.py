"""A Delta Lake table that preserves row order. jobdsl writes the Parquet files, and deltalake commits them.

A commit succeeds only on the version that its transaction read. Local writers wait on a lock; in a bucket, a
conflicting writer retries. Files are complete before a commit references them, so a killed writer leaves only
unreferenced files.
"""

import contextlib
import random
import re
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from deltalake import CommitProperties, DeltaTable, PostCommitHookProperties, Schema, TableFeatures
from deltalake.exceptions import CommitFailedError, DeltaError, TableNotFoundError
from deltalake.table import TableAlterer
from deltalake.transaction import AddAction, RemoveAction, create_table_with_add_actions

from jobdsl.errors import Error
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.partitions import Key
from jobdsl.storage.tables.protocol import WriteRules, list_implied_features, validate_reader_features
from jobdsl.storage.tables.transactions import FILE_PREFIX, SEQUENCE, DataFile, Snapshot, Transaction
from jobdsl.values.threads import map_parallel

MAX_COMMIT_ATTEMPTS = 40
VACUUM_INTERVAL_SECONDS = 3600
COMMIT_RETRY_TIMEOUT_SECONDS = 60.0

_COMMIT_RETRY_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 20.0
_NO_COMMIT_RETRIES = CommitProperties(max_commit_retries=0)
# deltalake would delete a log entry by its own age, even if its version was replaced a moment ago.
_NO_LOG_CLEANUP = PostCommitHookProperties(cleanup_expired_logs=False)
_COMMIT_FILE = re.compile(r"\d{20}\.json")
_WRITE_ID_KEY = "jobdsl.write"
_ANSI_ARROW = re.compile(r"\s*\x1b\[\d+m↳\x1b\[0m")
_LOG_DIRECTORY = "_delta_log"
_VACUUM_MARKER_FILE = "_last_vacuum"
_PARTITION_PREFIX = "_partition"
_DEFINITION_KEY = b"jobdsl.definition"


def _get_log_path(version: int) -> str:
    return f"{_LOG_DIRECTORY}/{version:020}.json"


def is_hidden(name: str) -> bool:
    """Return whether the column name `name` is reserved for row order or partitioning."""
    return name.lower() == SEQUENCE or name.lower().startswith(_PARTITION_PREFIX)


def _build_full_schema(schema: pa.Schema, levels: Sequence[pa.Field], definition: str) -> Schema:
    sequence = pa.field(SEQUENCE, pa.int64(), metadata={_DEFINITION_KEY: definition})
    return Schema.from_arrow(pa.schema([*schema, sequence, *levels]))


def _has_timestamps(type: pa.DataType) -> bool:
    return pa.types.is_timestamp(getattr(type, "value_type", type))


class _OpenVersion(NamedTuple):
    table: DeltaTable
    snapshot: Snapshot
    fingerprint: object  # of the version's log entry


class OrderedTable:
    """The table `name` in `parent`. Messages call it `label`, and a replaced version is kept for `retention_days`."""

    def __init__(self, parent: StorageDirectory, name: str, label: str, retention_days: int) -> None:
        self.directory = parent / name
        self.label = label
        self._retention_days = retention_days
        self._parent = parent
        self._name = name
        self._opened: _OpenVersion | None = None

    def exists(self) -> bool:
        """Return whether the table has been created."""
        with self._translate_errors():
            if self._get_cached_if_current():
                return True
            return self.directory.has(_LOG_DIRECTORY) and DeltaTable.is_deltatable(self.directory.uri)

    def create(self, schema: pa.Schema, level_types: Sequence[pa.DataType], definition: str) -> bool:
        """Create the empty table with `schema` and `definition`. Return False if it already exists."""
        with self._lock_for_write():
            if self.exists():
                return False
            try:
                self._initialize(schema, level_types, definition, None)
            except DeltaError:
                if not self.exists():
                    raise
                return False
        return True

    def overwrite(self, rows: pa.Table, definition: str) -> None:
        """Replace the table by an unpartitioned one that contains only `rows`."""
        if self.exists() and not self.get_snapshot().levels:  # This keeps the table's properties and constraints.
            self.rebuild(rows.schema, lambda latest, transaction: transaction.replace((), rows), definition)
            return

        def try_commit() -> None:
            if self.exists():
                rules = self._open_for_write().snapshot.rules
                rules.validate_removal()
                rules.validate_rows(rows)
            self._initialize(rows.schema, [], definition, rows)

        self._retry_on_conflict(try_commit)

    def rebuild[Result](
        self, schema: pa.Schema, fill: Callable[[Snapshot, Transaction], Result], definition: str = ""
    ) -> tuple[Result, int]:
        """Commit like `run_transaction`, with a new `schema` and, unless it is empty, a new `definition`.

        `fill` receives the latest snapshot and an empty transaction.
        """

        def try_commit() -> tuple[Result, int]:
            rules = self._open_for_write().snapshot.rules
            rules.validate_removal()
            if any(map(_has_timestamps, schema.types)):
                self._allow_timestamps()
            table, snapshot, _ = self._open_for_write()
            levels = [pa.schema(table.schema().to_arrow()).field(name) for name in snapshot.levels]
            # A constraint may name a column that `schema` lacks, even if no row is written.
            rules.validate_rows(pa.schema([*schema, *levels]).empty_table())
            transaction = Transaction(replace(snapshot, schema=schema, partitions={}))
            with transaction.clean_up_files():
                result = fill(snapshot, transaction)
            full_schema = _build_full_schema(schema, levels, definition or snapshot.definition)
            return result, self._commit(table, [*transaction.list_additions()], full_schema)

        return self._retry_on_conflict(try_commit)

    def _allow_timestamps(self) -> None:
        """Enable the timestampNtz feature, which deltalake enables automatically only for a new table."""
        table = DeltaTable(self.directory.uri)
        protocol = table.protocol()
        if "timestampNtz" not in (protocol.reader_features or ()):
            table.alter.add_feature(
                [TableFeatures.TimestampWithoutTimezone, *list_implied_features(protocol.min_writer_version)],
                allow_protocol_versions_increase=True,
                post_commithook_properties=_NO_LOG_CLEANUP,
            )

    def _initialize(
        self, schema: pa.Schema, level_types: Sequence[pa.DataType], definition: str, rows: pa.Table | None
    ) -> None:
        self.directory.create()
        levels = [pa.field(f"{_PARTITION_PREFIX}{level}", level_type) for level, level_type in enumerate(level_types)]
        names = [level.name for level in levels]
        transaction = Transaction(Snapshot(self.directory, "", -1, definition, schema, names, {}))
        transaction.replace((), rows)
        create_table_with_add_actions(
            self.directory.uri,
            _build_full_schema(schema, levels, definition),
            transaction.list_additions(),
            "error" if rows is None else "overwrite",
            names,
            configuration={
                "delta.checkpointInterval": "20",
                "delta.deletedFileRetentionDuration": f"interval {self._retention_days} days",
                "delta.logRetentionDuration": f"interval {self._retention_days + 7} days",
            },
            commit_properties=_NO_COMMIT_RETRIES,
            post_commithook_properties=_NO_LOG_CLEANUP,
        )
        self._finalize_commit(self._open().snapshot.version)

    def drop(self) -> None:
        """Delete the table with all its versions."""
        with self._lock_for_write():
            self._open()
            self._opened = None
            self.directory.delete()

    def add_columns(self, fields: Sequence[pa.Field]) -> None:
        """Add `fields` as columns, which are null in the existing files."""
        added = Schema.from_arrow(pa.schema(fields)).fields
        self._alter(TableAlterer.add_columns, added)

    def set_definition(self, definition: str) -> None:
        """Replace the stored definition by `definition`, which must map every row to the same partition."""
        self.set_column_metadata(SEQUENCE, {_DEFINITION_KEY.decode(): definition})

    def set_column_metadata(self, column: str, metadata: dict[str, str]) -> None:
        """Set the entries of `metadata` on `column`."""
        self._alter(TableAlterer.set_column_metadata, column, metadata)

    def set_comment(self, comment: str) -> None:
        """Set the table's description to `comment`."""
        self._alter(TableAlterer.set_table_description, comment)

    def _alter(self, operation: Callable[..., None], *arguments: object) -> None:
        """Commit `operation`, a method of `TableAlterer`, with `arguments`."""

        def try_commit() -> None:
            self._open_for_write()
            operation(DeltaTable(self.directory.uri).alter, *arguments, post_commithook_properties=_NO_LOG_CLEANUP)

        self._retry_on_conflict(try_commit)

    def get_snapshot(self) -> Snapshot:
        """Return the latest version."""
        with self._translate_errors():
            return self._open().snapshot

    def load_snapshot_at(self, version: int) -> Snapshot:
        """Return the snapshot of `version`. Raise `Error` if it does not exist or its files were vacuumed."""
        latest = self.get_snapshot()
        if not 0 <= version <= latest.version:
            raise Error(f"{self.label} has no version {version}. Its versions go from 0 to {latest.version}.")
        with self._translate_errors(), contextlib.suppress(DeltaError):
            snapshot = self._build_snapshot(DeltaTable(self.directory.uri, version=version))
            replaced = set().union(*snapshot.partitions.values()).difference(*latest.partitions.values())
            if all(self.directory.has(file.name) for file in replaced):
                return snapshot
        raise Error(f"Version {version} of {self.label} has been vacuumed. The latest is {latest.version}.")

    def delete_versions_after(self, version: int) -> None:
        """Make `version` the latest. This rewrites history, so it is only for a copy that nothing else uses."""
        self.load_snapshot_at(version)
        log = self.directory / _LOG_DIRECTORY
        for name in log.list_entries():
            if name == "_last_checkpoint" or (name[:20].isdecimal() and int(name[:20]) > version):
                log.delete_file(name)
        self._opened = None

    def read(
        self,
        snapshot: Snapshot,
        groups: Sequence[list[DataFile]],
        columns: Sequence[str],
        dictionary_columns: Sequence[str],
    ) -> pa.Table:
        """Read `columns` from `groups` of files, each group from one partition, into one table."""
        with self._translate_errors():
            file_groups = list(snapshot.split_file_groups(groups)) or [[]]
            is_large = sum(file.row_count for files in groups for file in files) > 100_000
            return pa.concat_tables(
                map_parallel(lambda files: snapshot.read(files, columns, dictionary_columns), file_groups, is_large)
            )

    def run_transaction[Result](self, edit: Callable[[Transaction], Result]) -> tuple[Result, int]:
        """Commit the changes of `edit` atomically. Return its result and the table's new version."""

        def try_commit() -> tuple[Result, int]:
            table, snapshot, _ = self._open_for_write()
            transaction = Transaction(snapshot)
            with transaction.clean_up_files():
                result = edit(transaction)
            return result, self._commit(table, [*transaction.list_additions(), *transaction.list_removals()])

        return self._retry_on_conflict(try_commit)

    def _retry_on_conflict[Result](self, try_commit: Callable[[], Result]) -> Result:
        with self._lock_for_write():
            failed_edition = None
            for conflict_count in range(MAX_COMMIT_ATTEMPTS):
                start_time = time.monotonic()
                try:
                    return try_commit()
                except CommitFailedError:
                    edition = self._open().snapshot.version_key
                    if edition == failed_edition:  # No other writer has committed, so this is not a conflict.
                        raise
                    failed_edition = edition
                # Back off in proportion to the duration of a write, which may be milliseconds or seconds.
                time.sleep(
                    random.uniform(0, min(conflict_count * (time.monotonic() - start_time), _MAX_BACKOFF_SECONDS))
                )
        raise Error(
            f"{self.label} was not written: it conflicted with other writers {MAX_COMMIT_ATTEMPTS} times in a row."
        )

    def _commit(self, table: DeltaTable, actions: list[AddAction | RemoveAction], schema: Schema | None = None) -> int:
        """Commit `actions` and return the new version. With a new `schema`, their files replace all others."""
        version = table.version()
        if not actions and schema is None:
            return version
        self.directory.sync()
        levels = table.metadata().partition_columns
        write_id = uuid.uuid4().hex
        properties = CommitProperties(custom_metadata={_WRITE_ID_KEY: write_id}, max_commit_retries=0)
        mode, schema = ("append", table.schema()) if schema is None else ("overwrite", schema)
        try:
            table.create_write_transaction(
                actions, mode, schema, levels, commit_properties=properties, post_commithook_properties=_NO_LOG_CLEANUP
            )
        except DeltaError, OSError:
            # If a bucket's response is lost, the request is retried, and the commit conflicts with itself. The
            # checkpoint that follows a commit may also fail.
            entry = _get_log_path(version + 1)
            if not (self.directory.has(entry) and write_id.encode() in self._read_with_retry(entry)):
                raise
        self._finalize_commit(version + 1)
        return version + 1

    def _read_with_retry(self, entry: str) -> bytes:
        return self._retry_after_commit(lambda _: self.directory.read(entry))

    def _retry_after_commit[Result](self, operation: Callable[[bool], Result]) -> Result:
        """Return `operation(is_retry)`, retrying after an `OSError`: a caller would repeat a write that raised."""
        deadline = time.monotonic() + COMMIT_RETRY_TIMEOUT_SECONDS
        is_retry = False
        while True:
            try:
                return operation(is_retry)
            except OSError as error:
                if time.monotonic() > deadline:
                    raise Error(
                        f"The write to {self.label} may have taken effect, but the disk did not confirm it ({error}). "
                        "Check the table before repeating it."
                    ) from error
            is_retry = True
            time.sleep(_COMMIT_RETRY_SECONDS)

    def _finalize_commit(self, version: int) -> None:
        entry = _get_log_path(version)

        def sync_entry(is_retry: bool) -> None:
            if is_retry:  # After a failed sync, Linux marks the pages as clean, so they must be written again.
                self.directory.write(entry, self.directory.read(entry))
            self.directory.sync(entry)
            self.directory.sync(_LOG_DIRECTORY)

        self._retry_after_commit(sync_entry)
        # the commit succeeded: an error here would cause a duplicate append
        with contextlib.suppress(DeltaError, OSError):
            self._vacuum()

    def _vacuum(self) -> None:
        """Delete the files that no recent version uses, at most once in `VACUUM_INTERVAL_SECONDS`."""
        last_vacuum_ns = self.directory.get_file_info(_VACUUM_MARKER_FILE).mtime_ns
        if last_vacuum_ns is None or time.time() - last_vacuum_ns / 1e9 > VACUUM_INTERVAL_SECONDS:
            self.directory.write(_VACUUM_MARKER_FILE, b"")
            if last_vacuum_ns is not None:
                table = DeltaTable(self.directory.uri)
                table.vacuum(dry_run=False, full=True, post_commithook_properties=_NO_LOG_CLEANUP)
                if table.metadata().configuration.get("delta.enableExpiredLogCleanup", "").lower() != "false":
                    self._clean_log()

    def _clean_log(self) -> None:
        """Delete the expired log entries that no version needs that was the latest within the retention period."""
        cutoff_ns = time.time_ns() - self._retention_days * 86400 * 10**9
        commit_times = (self.directory / _LOG_DIRECTORY).list_modification_times()
        old_versions = [
            int(name.removesuffix(".json"))
            for name, mtime_ns in commit_times.items()
            if _COMMIT_FILE.fullmatch(name) and mtime_ns < cutoff_ns
        ]
        if old_versions:
            DeltaTable(self.directory.uri, version=max(old_versions)).cleanup_metadata()

    def _open_for_write(self) -> _OpenVersion:
        opened = self._open()
        opened.snapshot.rules.validate_features()
        return opened

    def _open(self) -> _OpenVersion:
        """Return the latest version.

        A `DeltaTable` is never updated in place, as that would miss a drop and re-creation.
        """
        if opened := self._get_cached_if_current():
            return opened
        if not self.directory.has(_LOG_DIRECTORY):
            raise TableNotFoundError
        table = DeltaTable(self.directory.uri)
        self._opened = opened = _OpenVersion(table, self._build_snapshot(table), self._get_fingerprint(table.version()))
        return opened

    def _get_cached_if_current(self) -> _OpenVersion | None:
        if (opened := self._opened) is None or self.directory.has(_get_log_path(opened.snapshot.version + 1)):
            return None
        return opened if opened.fingerprint == self._get_fingerprint(opened.snapshot.version) is not None else None

    def _get_fingerprint(self, version: int) -> object:
        return self.directory.get_fingerprint(_get_log_path(version))

    def _build_snapshot(self, table: DeltaTable) -> Snapshot:
        validate_reader_features(table, self.label)
        metadata = table.metadata()
        fields = pa.schema(table.schema().to_arrow())
        if SEQUENCE not in fields.names:
            raise Error(f"{self.label} is a Delta table that jobdsl did not create.")
        definition = (fields.field(SEQUENCE).metadata or {})[_DEFINITION_KEY].decode()
        levels = metadata.partition_columns
        schema = pa.schema(field for field in fields if field.name not in (SEQUENCE, *levels))
        partitions = _list_partition_files(table, self.directory, levels)
        return Snapshot(
            self.directory,
            str(metadata.id),
            table.version(),
            definition,
            schema,
            levels,
            partitions,
            metadata.description or "",
            WriteRules.from_table(table, schema, self.label),
            _read_selection_vectors(table, [file for files in partitions.values() for file in files]),
            metadata.created_time or 0,
        )

    @contextlib.contextmanager
    def _lock_for_write(self) -> Iterator[None]:
        with self._translate_errors(), self._parent.lock(self._name):
            yield

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except TableNotFoundError:
            raise Error(f"{self.label} does not exist.") from None
        except (DeltaError, OSError, pa.ArrowException) as error:
            raise Error(f"{self.label} in {self.directory}: {_ANSI_ARROW.sub(':', str(error)).strip()}") from None


def _read_selection_vectors(table: DeltaTable, files: list[DataFile]) -> dict[str, pa.Array]:
    """Return, for each of `files` that has a deletion vector, whether each of its rows is still in `table`."""
    row_counts = {file.name: file.row_count + file.deleted_count for file in files if file.deleted_count}
    if not row_counts:
        return {}
    vectors = pa.table(table.deletion_vectors().read_all())
    masks = {}
    for uri, vector in zip(vectors["filepath"].to_pylist(), vectors["selection_vector"], strict=True):
        for name in (name for name in row_counts if unquote(uri).endswith(f"/{name}")):
            # A vector may end at the last deleted row.
            masks[name] = pa.concat_arrays([vector.values, pa.repeat(True, row_counts[name] - len(vector))])
    return masks


def _list_partition_files(
    table: DeltaTable, directory: StorageDirectory, levels: list[str]
) -> dict[Key, list[DataFile]]:
    added = pa.RecordBatchReader.from_stream(table.get_add_actions()).read_all()
    if not len(added):
        return {}
    values: list[Mapping[str, int | str]] = added["partition"].to_pylist() if levels else [{}] * len(added)
    partitions: dict[Key, list[DataFile]] = {}
    vectors = added["deletion_vector"].to_pylist() if "deletion_vector" in added.column_names else [None] * len(added)
    columns = (added[name].to_pylist() for name in ("path", "num_records", "size_bytes"))
    for path, row_count, size_bytes, vector, partition in zip(*columns, vectors, values, strict=True):
        name = unquote(path)
        key = tuple(partition[level] for level in levels)
        if None in key:
            raise DeltaError(f"another tool wrote {name} without values for the columns {', '.join(levels)}.")
        if row_count is None:  # Statistics are optional.
            row_count = pq.read_metadata(f"{directory.path}/{name}", filesystem=directory.filesystem).num_rows
        first_sequence = int(path.split("-")[1]) if path.startswith(FILE_PREFIX) else None
        deleted_count = vector["cardinality"] if vector else 0
        file = DataFile(first_sequence, name, row_count - deleted_count, size_bytes, deleted_count)
        partitions.setdefault(key, []).append(file)
    return {key: sorted(partitions[key], key=lambda file: file.first_sequence or 0) for key in sorted(partitions)}
