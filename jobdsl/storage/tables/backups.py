"""Backups. A backup directory has the layout of the data directory, so it can be opened as one."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.storage.tables.database import DFS, Database, DatabaseTable
from jobdsl.storage.tables.partitions import Key, format_partition_path, make_partition_filter
from jobdsl.storage.tables.table import conversion
from jobdsl.values import Table, Value

if TYPE_CHECKING:
    from jobdsl.storage.tables.transactions import Transaction


def copy_to_backup(
    backup_directory: str, database: Database, names: Sequence[str] | None, partitions: Value, mirror: bool
) -> int:
    """Back up the tables `names` of `database`, or all of them, and return the number of partitions copied.

    With `mirror`, partitions that no longer exist are deleted from the backup.
    """
    count = 0
    for name in names or database.list_table_names():
        table = database.open_table(name)
        keys = table.list_partitions()
        if partitions is not None:
            keys = list(filter(make_partition_filter(table.definition.levels, partitions), keys))
        count += copy_rows_to_backup(
            backup_directory, table, keys, _make_partition_reader(table), mirror and partitions is None
        )
    return count


def copy_rows_to_backup(
    backup_directory: str, table: DatabaseTable, keys: Sequence[Key], read: Callable[[Key], Table], mirror: bool = False
) -> int:
    """Back up the rows that `read` returns for the partitions `keys`. Return the number of non-empty partitions."""
    source = table.database
    if not source.directory.startswith(DFS):
        raise Error(f"Only dfs:// databases can be backed up, not {source.directory}. Copy its directory instead.")
    database = Database(source.directory, Database.open(source.directory).levels, source.engine, root=backup_directory)
    if database.storage_directory == source.storage_directory:
        raise Error(f"The backup directory {backup_directory} cannot be the data directory.")
    return _copy_partitions(table, _ensure_table_like(database, table, table.name), keys, read, mirror)


def open_backup(backup_directory: str, directory: str) -> Database:
    """Open the backup of the database `directory`. Raise `Error` if `backup_directory` has none."""
    if not Database(directory, root=backup_directory).exists():
        raise Error(f"{backup_directory} contains no backup of {directory}.")
    return Database.open(directory, backup_directory)


def match_backup_partitions(backup_table: DatabaseTable, pattern: str) -> dict[Key, str]:
    """Return the full path of each partition whose path after dfs:/ matches `pattern`, with wildcards % and ?."""
    directory = backup_table.database.directory.rstrip("/")
    levels = backup_table.definition.levels
    paths = {key: directory + format_partition_path(levels, key) for key in backup_table.list_partitions()}
    glob_pattern = pattern.replace("%", "*")
    return {key: path for key, path in paths.items() if fnmatch.fnmatchcase(path.removeprefix(DFS[:-1]), glob_pattern)}


def restore_partitions(backup_table: DatabaseTable, pattern: str, target: DatabaseTable, mirror: bool) -> list[str]:
    """Restore the partitions that match `pattern` into `target`, and return their paths."""
    paths = match_backup_partitions(backup_table, pattern)
    _copy_partitions(backup_table, target, list(paths), _make_partition_reader(backup_table), mirror and pattern == "%")
    return list(paths.values())


def ensure_restore_target(backup_table: DatabaseTable, directory: str, name: str) -> DatabaseTable:
    """Return the table `name` in the database `directory`, creating it like `backup_table` if it is missing."""
    return _ensure_table_like(
        Database(directory, backup_table.database.levels, backup_table.database.engine), backup_table, name
    )


def _ensure_table_like(database: Database, table: DatabaseTable, name: str) -> DatabaseTable:
    existing = database.create(any_scheme=True)
    for index, (source_level, existing_level) in enumerate(zip(database.levels, existing.levels, strict=False)):
        if source_level.extends(existing_level):
            existing.set_level(index, source_level)
    return existing.create_table(table, name, table.definition, may_exist=True)


def _make_partition_reader(table: DatabaseTable) -> Callable[[Key], Table]:
    snapshot = table.store.get_snapshot()  # all partitions are read from one version
    return lambda key: table.read_partitions([key], snapshot)


def _copy_partitions(
    source: DatabaseTable, target: DatabaseTable, keys: Sequence[Key], read: Callable[[Key], Table], mirror: bool
) -> int:
    """Replace the partitions `keys` of `target` in one commit, and return the number of non-empty ones.

    With `mirror`, all other partitions are deleted, and `target` gets the columns of `source`.
    """
    source_definition, target_definition = source.definition, target.definition
    if source_definition.partition_columns != target_definition.partition_columns or not all(
        level == other or other.extends(level)
        for level, other in zip(source_definition.levels, target_definition.levels, strict=True)
    ):
        raise Error(f"The backup of {source.label} has a different partition scheme from {target.label}.")
    has_same_columns = (source.names, source.types) == (target.names, target.types)
    if not (has_same_columns or (mirror and source_definition.fixed_columns == target_definition.fixed_columns)):
        raise Error(
            f"The backup of {source.label} has different columns from {target.label}. "
            "Copy the whole table, with backupTable or restoreTable."
        )

    def edit(transaction: Transaction) -> int:
        for key in transaction.snapshot.partitions if mirror else ():
            target.replace_partition(transaction, key, None)
        count = 0
        for key in keys:
            if len(rows := read(key)):
                target.replace_partition(transaction, key, None)
                transaction.replace(
                    key, conversion.to_delta(source.convert_columns(rows.columns), transaction.snapshot.schema)
                )
                count += 1
        return count

    if has_same_columns:
        count = target.run_transaction(edit)
    else:
        count = target.rebuild(source.store.get_snapshot().schema, lambda latest, transaction: edit(transaction))
    target.set_comments(source.comments, source.comment or None)
    return count
