"""Database maintenance: partition schemes, table names, comments and retention."""

import dataclasses
from typing import Any

from jobdsl.errors import Error
from jobdsl.library.storage.databases import resolve_database
from jobdsl.storage.tables.database import DFS, Database, Retention
from jobdsl.storage.tables.partitions import Level
from jobdsl.storage.tables.table import StoredTable
from jobdsl.values import DATE, DATEHOUR, STRING, Dictionary, Table, Value, Vector, as_vector, convert, to_text
from jobdsl.values.arguments import as_str, make_argument_error, require_at_least
from jobdsl.values.registry import builtin


def _get_level(database: Database, index: int, kinds: tuple[str, ...], name: str = "level") -> Level:
    if not database.directory:
        raise Error("dbHandle must be a stored database, not one in memory.")
    if not 0 <= index < len(database.levels) or database.levels[index].kind not in kinds:
        actual_kinds = ", ".join(level.kind for level in database.levels) or "none"
        raise Error(
            f"{name} must be the zero-based index of a {' or '.join(kinds)} level, not {index}. "
            f"The levels are: {actual_kinds}."
        )
    return database.levels[index]


def _to_raw_values(values: Value, level: Level) -> list[Any]:
    vector = as_vector(values)
    if not level.supports_type(vector.type) or vector.has_nulls:
        raise Error(
            f"The partition scheme takes {level.type_name} values without nulls, not the {vector.type} values "
            f"{to_text(vector):.60}."
        )
    return convert(vector, level.type).data.tolist()


@builtin
def add_value_partitions(db_handle: Value, new_values: Value, level: int = 0) -> int:
    """Add newValues to a VALUE scheme, and return how many are new. Rows with other values are stored regardless."""
    database = resolve_database(db_handle)
    current_level = _get_level(database, level, ("VALUE",))
    scheme = list(dict.fromkeys([*current_level.scheme, *_to_raw_values(new_values, current_level)]))
    database.set_level(level, dataclasses.replace(current_level, scheme=scheme))
    return len(scheme) - len(set(current_level.scheme))


@builtin
def add_range_partitions(db_handle: Value, new_ranges: Value, level: int = 0) -> int:
    """Append the ranges newRanges to a RANGE scheme, and return their number."""
    database = resolve_database(db_handle)
    current_level = _get_level(database, level, ("RANGE",))
    bounds = _to_raw_values(new_ranges, current_level)
    if len(bounds) < 2 or bounds[0] != current_level.scheme[-1] or bounds != sorted(set(bounds)):
        raise Error(
            "newRanges must begin with the last bound of the scheme, and be strictly ascending, not "
            f"{to_text(new_ranges):.60}."
        )
    database.set_level(level, dataclasses.replace(current_level, scheme=current_level.scheme + bounds[1:]))
    return len(bounds) - 1


@builtin
def set_retention_policy(
    db_handle: Value, retention_hours: int, retention_dimension: int = 0, hours_to_cold_volume: int | None = None
) -> None:
    """Delete partitions older than retentionHours, now and on each later write to a table.

    Those that expired over ten days ago are kept.
    """
    database = resolve_database(db_handle)
    if not database.directory.startswith(DFS):
        raise Error(f"dbHandle must be a dfs:// database to have a retention policy, not {database.directory}.")
    if hours_to_cold_volume is not None:
        raise Error("hoursToColdVolume is not supported: there is one volume.")
    if _get_level(database, retention_dimension, ("VALUE", "RANGE"), "retentionDimension").type not in (DATE, DATEHOUR):
        raise Error(
            f"retentionDimension ({retention_dimension}) must be a level that is partitioned by DATE or DATEHOUR."
        )
    database.set_retention(Retention(require_at_least(1, retention_hours, "retentionHours"), retention_dimension))


@builtin
def list_tables(db_url: str) -> Table:
    """List the tables of the database dbUrl. A table's physicalIndex is the name of its directory."""
    names = Vector.from_items(STRING, Database.open(db_url).list_table_names())
    return Table.from_columns({"tableName": names, "physicalIndex": names})


@builtin("getDFSTablesByDatabase")
def get_tables_by_database(directory: str) -> Vector:
    """Return the full names of the tables in the database at directory, such as dfs://market/bars."""
    database = Database.open(directory)
    return Vector.from_items(STRING, [database.open_table(name).label for name in database.list_table_names()])


@builtin
def rename_table(db_handle: Value, table_name: str, new_table_name: str) -> None:
    """Rename the stored table tableName to newTableName."""
    resolve_database(db_handle).rename_table(table_name, new_table_name)


def _require_stored_table(table: Table) -> StoredTable:
    if not isinstance(table, StoredTable):
        raise make_argument_error(table, "table", "a stored or shared table")
    return table


@builtin
def set_column_comment(table: Table, column_comments: Dictionary) -> None:
    """Set the column comments of a stored table to columnComments. `schema` shows them."""
    comments = {as_str(name, "A column's name"): as_str(text, "A comment") for name, text in column_comments.items()}
    _require_stored_table(table).set_comments(comments)


@builtin
def set_table_comment(table: Table, comment: str) -> None:
    """Set the comment of a stored table, which `schema` shows as tableComment."""
    _require_stored_table(table).set_comments({}, comment)
