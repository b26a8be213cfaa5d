"""Backing up and restoring stored tables."""

import uuid
from datetime import datetime
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.storage.databases import resolve_database
from jobdsl.storage.tables import backups
from jobdsl.storage.tables.database import DatabaseTable
from jobdsl.storage.tables.partitions import Key
from jobdsl.values import LONG, STRING, TIMESTAMP, UUID, Code, Table, Value, Vector, from_python, make_integer
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.query import partitioned
else:
    partitioned = import_lazily("jobdsl.query.partitioned")


@builtin
def backup(
    backup_dir: str,
    db_path: Value = None,
    force: bool = False,
    parallel: bool = False,
    snapshot: bool = True,
    table_name: list[str] | None = None,
    partition: Value = None,
    sql_obj: Value = None,
) -> int:
    """Copy the partitions of the database dbPath, or the rows of the query sqlObj, to backupDir.

    Return the number of partitions.
    """
    source = db_path if sql_obj is None else sql_obj
    if not isinstance(source, Code):
        return backups.copy_to_backup(backup_dir, resolve_database(source), table_name, partition, snapshot)
    query = partitioned.PartitionQuery(source)
    if not isinstance(query.table, DatabaseTable):
        raise Error("The query in sqlObj must select from a stored table.")
    return backups.copy_rows_to_backup(
        backup_dir, query.table, query.list_partitions(), lambda key: _require_table(query.execute_partition(key))
    )


@builtin("backupDB")
def backup_database(backup_dir: str, db_path: str) -> int:
    """Mirror the database dbPath in backupDir, and return the number of partitions."""
    return backups.copy_to_backup(backup_dir, resolve_database(db_path), None, None, mirror=True)


@builtin
def backup_table(backup_dir: str, db_path: str, table_name: str) -> int:
    """Mirror the table tableName in backupDir, and return the number of partitions."""
    return backups.copy_to_backup(backup_dir, resolve_database(db_path), [table_name], None, mirror=True)


@builtin
def restore(
    backup_dir: str,
    db_path: str,
    table_name: str,
    partition: str,
    force: bool = False,
    output_table: Table | None = None,
    parallel: bool = False,
    snapshot: bool = False,
) -> Vector:
    """Restore the partitions of tableName whose paths match the pattern partition, and return their paths."""
    if not isinstance(output_table, DatabaseTable | None):
        raise make_argument_error(output_table, "outputTable", "a stored table")
    backup_table = backups.open_backup(backup_dir, db_path).open_table(table_name)
    target = backups.ensure_restore_target(backup_table, db_path, table_name) if output_table is None else output_table
    return Vector.from_items(STRING, backups.restore_partitions(backup_table, partition, target, snapshot))


@builtin("restoreDB")
def restore_database(backup_dir: str, db_path: str, new_d_b_path: str = "") -> Table:
    """Replace each table of the database dbPath, or of newDBPath, by its backup. Return the restored tables' names."""
    names = backups.open_backup(backup_dir, db_path).list_table_names()
    return _restore_tables(backup_dir, db_path, new_d_b_path or db_path, {name: name for name in names})


@builtin
def restore_table(
    backup_dir: str, db_path: str, table_name: str, new_d_b_path: str = "", new_table_name: str = ""
) -> Table:
    """Replace the table tableName by its backup, or restore it in newDBPath or as newTableName."""
    return _restore_tables(backup_dir, db_path, new_d_b_path or db_path, {table_name: new_table_name or table_name})


def _restore_tables(backup_directory: str, source: str, directory: str, names: dict[str, str]) -> Table:
    database = backups.open_backup(backup_directory, source)
    for name, new_name in names.items():
        backup_table = database.open_table(name)
        backups.restore_partitions(
            backup_table, "%", backups.ensure_restore_target(backup_table, directory, new_name), mirror=True
        )
    return Table.from_columns(
        {"dbName": Vector.full(STRING, len(names), directory), "tableName": Vector.from_items(STRING, names.values())}
    )


@builtin
def get_backup_list(backup_dir: str, db_path: str, table_name: str) -> Table:
    """List the partitions in the backup of tableName, with their row counts and modification times."""
    backup_table = backups.open_backup(backup_dir, db_path).open_table(table_name)
    snapshot = backup_table.store.get_snapshot()
    paths = backups.match_backup_partitions(backup_table, "%")
    files = [snapshot.partitions[key] for key in paths]
    seconds = [
        snapshot.directory.get_file_info(partition_files[-1].name).mtime_ns // 10**6 / 1000 for partition_files in files
    ]
    times = [datetime.fromtimestamp(timestamp, get_context().tzinfo).replace(tzinfo=None) for timestamp in seconds]
    return Table.from_columns(
        {
            "chunkID": Vector.from_items(UUID, [_make_chunk_id(backup_table, key) for key in paths]),
            "chunkPath": Vector.from_items(STRING, paths.values()),
            "cid": Vector.full(LONG, len(paths), snapshot.version),
            "rows": Vector.from_items(
                LONG, [make_integer(sum(file.row_count for file in partition_files)) for partition_files in files]
            ),
            "updateTime": Vector.from_items(TIMESTAMP, map(from_python, times)),
        }
    )


@builtin
def check_backup(backup_dir: str, db_path: str, table_name: str = "", partition: str = "%") -> Table:
    """Read the entire backup of dbPath, and list the partitions that are missing or corrupt."""
    database = backups.open_backup(backup_dir, db_path)
    rows = []
    for backup_table in map(database.open_table, [table_name] if table_name else database.list_table_names()):
        snapshot = backup_table.store.get_snapshot()
        for key, path in backups.match_backup_partitions(backup_table, partition).items():
            if not all(map(snapshot.is_intact, snapshot.partitions[key])):
                rows.append(
                    (db_path, backup_table.name, path, _make_chunk_id(backup_table, key), path.removeprefix(db_path))
                )
    names = ("dbName", "tableName", "chunkPath", "chunkID", "partitionPath")
    return Table(names, (Vector.from_items(STRING, [row[index] for row in rows]) for index in range(len(names))))


def _require_table(result: Value) -> Table:
    if not isinstance(result, Table):
        raise make_argument_error(result, "The result of sqlObj", "a table")
    return result


def _make_chunk_id(backup_table: DatabaseTable, key: Key) -> str:
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"{backup_table.label}/{key}"))
