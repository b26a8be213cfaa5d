"""Databases, their tables, and shared tables."""

from collections.abc import Sequence
from typing import Any

from jobdsl.errors import Error
from jobdsl.storage.tables import shared
from jobdsl.storage.tables.database import DFS, Database, DatabaseTable, list_database_names
from jobdsl.storage.tables.partitions import Level, make_partition_filter
from jobdsl.storage.tables.table import TableDefinition
from jobdsl.values import STRING, Dictionary, Table, Tuple, Value, Vector, typestr
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin
from jobdsl.values.types import DUPLICATE_POLICIES, PARTITION_KINDS

_ENGINES = ("OLAP", "TSDB", "PKEY")
_KINDS = {number: name for name, number in PARTITION_KINDS.items()}
_POLICIES = {DUPLICATE_POLICIES[name]: name for name in ("ALL", "FIRST", "LAST")}


def resolve_database(handle: Value) -> Database:
    """Return the database that `handle`, a handle or a path, refers to, with its current scheme."""
    if isinstance(handle, str):
        return Database.open(handle)
    if not isinstance(handle, Database):
        raise make_argument_error(handle, "The database", "a handle from database(), or a path")
    return handle.refresh() if handle.directory and handle.exists() else handle


@builtin
def database(
    directory: str = "",
    partition_type: int | None = None,
    partition_scheme: Value = None,
    locations: Value = None,
    engine: str = "OLAP",
    atomic: str = "TRANS",
    chunk_granularity: str = "TABLE",
) -> Database:
    """Open the database at directory, or create it with partitionType and partitionScheme."""
    if engine.upper() not in _ENGINES:
        raise Error(f"The engine '{engine}' is not supported. Use one of {', '.join(_ENGINES)}.")
    if locations is not None:
        raise Error("locations is not supported: there are no nodes to place partitions on.")
    if partition_type is None:
        unpartitioned = Database(directory)
        return (
            Database.open(directory) if directory.startswith(DFS) or unpartitioned.exists() else unpartitioned.create()
        )
    created = Database(directory, _parse_levels(partition_type, partition_scheme), engine.upper())
    return created.create() if directory else created


def _parse_levels(kind: int, scheme: Value) -> list[Level]:
    if kind not in _KINDS:
        raise make_argument_error(kind, "partitionType", f"one of {', '.join(PARTITION_KINDS)}, with a partitionScheme")
    if scheme is None:
        raise Error(f"partitionType {_KINDS[kind]} requires a partitionScheme.")
    if _KINDS[kind] != "COMPO":
        return [Level.from_scheme(_KINDS[kind], scheme)]
    parts = list(scheme) if isinstance(scheme, Tuple) else []
    levels = [part.levels[0] for part in parts if isinstance(part, Database) and len(part.levels) == 1]
    if not parts or len(levels) < len(parts):
        raise Error(
            "With COMPO, partitionScheme must be a list of databases with one level each, such as [byDate, "
            f"bySymbol], not {typestr(scheme)}."
        )
    return levels


@builtin
def create_partitioned_table(
    db_handle: Value,
    table: Table,
    table_name: str = "",
    partition_columns: list[str] | None = None,
    compress_methods: Dictionary | None = None,
    sort_columns: list[str] | None = None,
    keep_duplicates: int = 0,
    sort_key_mapping_function: Value = None,
    soft_delete: bool = False,
    indexes: Dictionary | None = None,
    primary_key: list[str] | None = None,
) -> Table:
    """Create the empty table tableName, partitioned by partitionColumns, with the columns of table."""
    parent = resolve_database(db_handle)
    definition = build_table_definition(
        parent, table, partition_columns or [], sort_columns, keep_duplicates, primary_key
    )
    if not parent.directory:
        return Table(table.names, table.slice(0, 0).columns, table_name, table.keys)
    return parent.create_table(table, table_name, definition)


@builtin("createDimensionTable", "createTable")
def create_dimension_table(
    db_handle: Value,
    table: Table,
    table_name: str,
    compress_methods: Dictionary | None = None,
    sort_columns: list[str] | None = None,
    keep_duplicates: int = 0,
    soft_delete: bool = False,
    indexes: Dictionary | None = None,
    primary_key: list[str] | None = None,
) -> Table:
    """Create the empty, unpartitioned stored table tableName, with the columns of table."""
    parent = resolve_database(db_handle)
    definition = build_table_definition(parent, table, None, sort_columns, keep_duplicates, primary_key)
    return parent.create_table(table, table_name, definition)


def build_table_definition(
    parent: Database,
    model: Table,
    partition_columns: Sequence[str] | None,
    sort_columns: Sequence[str] | None,
    keep_duplicates: int = 0,
    primary_key: Sequence[str] | None = None,
) -> TableDefinition:
    """Return the definition for a new table of `parent`. It is unpartitioned if `partition_columns` is None."""
    levels = [] if partition_columns is None else parent.partition_levels
    partitioning = [] if partition_columns is None else parent.resolve_partition_columns(model, partition_columns)
    ordering_columns = [model.names[model.get_column_index(name)] for name in primary_key or sort_columns or () if name]
    if primary_key or parent.engine == "PKEY":  # as a positional argument, the primary key is passed as sortColumns
        if not ordering_columns or not set(partitioning) <= set(ordering_columns):
            raise Error(f"primaryKey is required, and must include the partition columns ({', '.join(partitioning)}).")
        return TableDefinition(levels, partitioning, [], ordering_columns, "LAST")
    policy = _POLICIES.get(keep_duplicates)
    if policy is None:
        raise Error(f"keepDuplicates must be ALL, FIRST or LAST, not {keep_duplicates}.")
    if policy != "ALL" and not ordering_columns:
        raise Error(f"keepDuplicates={policy} needs sortColumns, which identify duplicates.")
    return TableDefinition(levels, partitioning, ordering_columns, [] if policy == "ALL" else ordering_columns, policy)


@builtin
def load_table(database: Value, table_name: str, partitions: Value = None, memory_mode: bool = False) -> Table:
    """Open the stored table tableName. Its rows are read only as queries need them."""
    parent = resolve_database(database)
    table = parent.open_table(table_name)
    if parent.directory.startswith(DFS):
        if partitions is not None:
            raise Error("partitions is not supported for a dfs:// table. Select its rows with a where clause.")
        return table
    if partitions is not None:
        return table.read_partitions(
            filter(make_partition_filter(table.definition.levels, partitions), table.list_partitions())
        )
    return table.load() if memory_mode or not table.definition.levels else table


@builtin
def save_table(
    db_handle: Value, table: Table, table_name: str = "", append: bool = False, compression: bool = False
) -> None:
    """Save table, unpartitioned, as tableName in a database that is a directory."""
    parent = resolve_database(db_handle)
    rows = table.load()
    if parent.directory.startswith(DFS):
        raise Error("For a dfs:// database, use createPartitionedTable or createDimensionTable, and then append!.")
    name = table_name or table.name
    if not name:
        raise Error("tableName is required, because the table has no name.")
    if append and parent.has_table(name):
        parent.open_table(name).append(rows)
    else:
        DatabaseTable(parent, name).overwrite(rows, TableDefinition())


@builtin
def exists_database(db_url: str) -> bool:
    """Return whether the database dbUrl exists."""
    return Database(db_url).exists()


@builtin
def exists_table(db_url: str, table_name: str) -> bool:
    """Return whether the database dbUrl has the table tableName."""
    return Database(db_url).has_table(table_name)


@builtin
def exists_partition(path: str, table_name: str = "") -> bool:
    """Return whether tableName has rows in the partition path, such as dfs://market/20240102.

    The table's name may end path instead.
    """
    if not table_name:
        path, _, table_name = path.rpartition("/")
    directory = next((name for name in list_database_names()[::-1] if path.startswith(name + "/")), None)
    if directory is None or not Database(directory).has_table(table_name):
        return False
    table = Database.open(directory).open_table(table_name)
    return any(
        map(make_partition_filter(table.definition.levels, path.removeprefix(directory)), table.list_partitions())
    )


@builtin("getDFSDatabases")
def get_databases() -> Vector:
    """Return the names of the dfs:// databases."""
    return Vector.from_items(STRING, list_database_names())


@builtin("getClusterDFSDatabases")
def get_cluster_databases(include_sys_db: bool = True) -> Vector:
    """Return the same as `getDFSDatabases`. There are no system databases, so includeSysDb is ignored."""
    return Vector.from_items(STRING, list_database_names())


@builtin
def get_tables(db_handle: Value) -> Vector:
    """Return the names of the tables in the database dbHandle."""
    return Vector.from_items(STRING, resolve_database(db_handle).list_table_names())


@builtin("dropDatabase", "dropDB")
def drop_database(db_dir: str) -> None:
    """Delete the database dbDir and all its tables."""
    Database.open(db_dir).drop()


@builtin
def drop_table(db_handle: Value, table_name: str) -> None:
    """Delete the stored table tableName."""
    resolve_database(db_handle).open_table(table_name).drop()


@builtin
def drop_partition(
    db_handle: Value,
    partition_paths: Value,
    table_name: str = "",
    force_delete: bool = False,
    delete_schema: bool = False,
) -> None:
    """Delete the rows of the partitions partitionPaths from tableName, or by default from every table of the
    database.
    """
    parent = resolve_database(db_handle)
    tables = [parent.open_table(name) for name in ([table_name] if table_name else parent.list_table_names())]
    tables = [table for table in tables if table_name or table.follows_scheme]
    if not parent.partition_levels and not any(table.definition.levels for table in tables):
        raise Error(f"{parent.directory} has no partitions.")
    for table in tables:
        table.clear(make_partition_filter(table.definition.levels, partition_paths))


@builtin
def truncate(db_url: str, table_name: str) -> None:
    """Delete all rows of the stored table tableName."""
    Database.open(db_url).open_table(table_name).clear()


@builtin
def share(
    table: Table,
    shared_name: str,
    database: Value = None,
    db_name: str = "",
    partition_column: str = "",
    readonly: bool = False,
) -> None:
    """Store table as sharedName, by which every session and job of the home can read and modify it."""
    if database is not None or db_name or partition_column:
        raise Error("Sharing a part of a distributed table is not supported.")
    if isinstance(table, DatabaseTable):
        if readonly:
            raise Error("readonly applies to tables in memory, not to a database table.")
        shared.link_table(table, shared_name)
        return
    stored = shared.share_table(table, shared_name, readonly)
    interpreter: Any = get_context().interpreter
    # Both names now refer to one table, so a change through the old name must be visible through the new one.
    for name, value in list(interpreter.variables.items()) if interpreter else ():
        if value is table:
            interpreter.variables[name] = stored
