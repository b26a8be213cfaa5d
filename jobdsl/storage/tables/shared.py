"""Shared tables, which are stored under a bare name so that every session and job of the home sees the same rows."""

import dataclasses
import json
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.home import UNSHARED_DATA_PREFIX
from jobdsl.storage.files.paths import translate_os_errors
from jobdsl.storage.tables.database import DFS, Database, DatabaseTable, is_table_name, validate_table_name
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.partitions import Condition
from jobdsl.storage.tables.table import StoredTable, TableDefinition, conversion
from jobdsl.values import LazyTable, Table, Value, codec
from jobdsl.values.context import get_context

if TYPE_CHECKING:
    from jobdsl.storage.tables.transactions import Snapshot, Transaction

_LINK_SUFFIX = ".link"


def _get_shared_directory() -> StorageDirectory:
    return StorageDirectory.from_location(get_context().data) / ".shared"


class SharedTable(StoredTable):
    """A shared table. Unlike a database table, it supports every change that a table in memory does."""

    retention_days = 1  # It is often rewritten entirely, and its old versions cannot be read.

    def __init__(self, name: str) -> None:
        super().__init__(_get_shared_directory(), validate_table_name(name), name)

    @property
    def keys(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(self.definition.key_columns)

    def _load_snapshot(self, snapshot: Snapshot) -> Table:
        table = super()._load_snapshot(snapshot)
        table.keys = self.keys
        return table

    def describe(self) -> dict[str, Value]:
        """Return no entries: `schema` shows only the columns of a shared table."""
        return {}

    def replace_contents(self, other: Table) -> None:
        """Replace the rows and columns by `other`, which was derived from the rows that were last loaded."""
        self._reshape(other.load(), self._loaded[0] if self._loaded else self.store.get_snapshot())

    def _reshape(self, rows: Table, base_snapshot: Snapshot) -> None:
        if missing_keys := [key for key in self.keys if rows.find_column_index(key) is None]:
            raise Error(f"The key column '{missing_keys[0]}' cannot be removed or renamed.")
        arrow_rows = conversion.convert_table_to_delta(rows)

        def fill(latest: Snapshot, transaction: Transaction) -> None:
            if dataclasses.replace(latest, version=base_snapshot.version) != base_snapshot:
                raise Error(
                    f"{self.label} was changed by another job during this operation, so this change was not made."
                )
            transaction.replace((), arrow_rows)

        self.rebuild(arrow_rows.schema, fill)

    def rewrite(self, change: Callable[[Table], Table | None], conditions: Sequence[Condition] = ()) -> None:
        """Replace the rows by the result of `change`, which may have different columns."""

        def edit(transaction: Transaction) -> tuple[Table, Snapshot] | None:
            changed_rows = change(self._load_snapshot(transaction.snapshot))
            if changed_rows is not None and changed_rows.names != self.names:
                return changed_rows, transaction.snapshot
            if changed_rows is not None:
                self.replace_partition(transaction, (), changed_rows)
            return None

        if with_new_columns := self.run_transaction(edit):
            self._reshape(*with_new_columns)


def share_table(table: Table, name: str, readonly: bool = False) -> SharedTable:
    """Store `table` under `name`, replacing any table that has that name."""
    if getattr(table, "time_column", ""):
        raise Error("A latestKeyedTable cannot be shared: an older row would replace a newer one. Share a keyedTable.")
    if isinstance(table, LazyTable) and not isinstance(table, StoredTable):
        raise Error("A cachedTable cannot be shared, because its rows would no longer be updated.")
    rows = table.load()
    shared = SharedTable(name)
    keys = [rows.names[rows.get_column_index(key)] for key in rows.keys]
    _unlink(name)
    shared.overwrite(
        rows, TableDefinition(key_columns=keys, keep_duplicates="LAST" if keys else "ALL", readonly=readonly)
    )
    return shared


def link_table(table: DatabaseTable, name: str) -> None:
    """Make `name` refer to the database table `table`, replacing any table that has that name."""
    directory = table.database.directory
    shared_table = SharedTable(name)
    database_location = directory if directory.startswith(DFS) else str(table.database.storage_directory)
    with get_context().uninterruptible(), translate_os_errors(_get_shared_directory()):
        _get_shared_directory().write(name + _LINK_SUFFIX, json.dumps([database_location, table.name]).encode())
        if shared_table.store.exists():
            shared_table.drop()


def _unlink(name: str) -> bool:
    with translate_os_errors(_get_shared_directory()):
        if is_linked := is_table_name(name) and _get_shared_directory().has(name + _LINK_SUFFIX):
            _get_shared_directory().delete_file(name + _LINK_SUFFIX)
    return is_linked


def find_table(name: str) -> StoredTable | None:
    """Return the table that is shared as `name`, or None."""
    # This is called for any name, even by scripts that use no stored table.
    if get_context().data.startswith(UNSHARED_DATA_PREFIX) or not is_table_name(name):
        return None
    table: StoredTable
    with translate_os_errors(_get_shared_directory()):
        if _get_shared_directory().has(name + _LINK_SUFFIX):
            directory, table_name = json.loads(_get_shared_directory().read(name + _LINK_SUFFIX))
            table = DatabaseTable(Database(directory), table_name)
        elif _get_shared_directory().has(name):
            table = SharedTable(name)
        else:
            return None
    return table if table.store.exists() else None


def list_names() -> list[str]:
    """Return the sorted names of the shared tables."""
    with translate_os_errors(_get_shared_directory()):
        candidates = {name.removesuffix(_LINK_SUFFIX) for name in _get_shared_directory().list_entries()}
    return sorted(name for name in candidates if find_table(name) is not None)


def drop_table(name: str) -> None:
    """Drop the shared table `name`. For a linked database table, only the link is removed."""
    if _unlink(name):
        return
    table = find_table(name)
    if table is None:
        raise Error(f"There is no shared table '{name}'.")
    table.drop()


codec.register("shared table", SharedTable, lambda table: table.name, SharedTable)
