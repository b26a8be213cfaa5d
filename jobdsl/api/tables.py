"""The Python interface to stored tables. Data frame columns are matched by name."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from jobdsl.api.table_filter import TableFilter
from jobdsl.api.type_errors import report_method_type_errors
from jobdsl.errors import Error, suggest_name
from jobdsl.storage.tables.database import Database, DatabaseTable
from jobdsl.storage.tables.partitions import Condition, Level
from jobdsl.storage.tables.table import StoredTable, TableDefinition
from jobdsl.storage.tables.transactions import Transaction
from jobdsl.values import (
    ANY,
    DATE,
    DATETIME,
    MONTH,
    STRING,
    TIMESTAMP,
    VOID,
    Table,
    Type,
    from_python,
    make_null_column,
    resolve_type,
    to_python,
)
from jobdsl.values.context import Context
from jobdsl.values.lossless_conversion import convert_column_losslessly

Names = str | Sequence[str]
_PARTITION_FUNCTION_TYPES = {"date": DATE, "month": MONTH}


@report_method_type_errors
class TableHandle:
    """A stored table, from `session.table` or `session.create_table`.

    A frame is a pandas or Polars DataFrame or an Arrow table. Its columns are matched by name, and a value that the
    stored type cannot represent exactly is an error. Each write is one commit.
    """

    def __init__(self, context: Context, database: str, name: str) -> None:
        self._context = context
        with context.activate():
            self._table = Database.open(database).open_table(name)

    def __repr__(self) -> str:
        return f"<stored table {self._table.label}>"

    @property
    def version(self) -> int:
        """The latest version number. Each commit increments it."""
        return self._table.store.get_snapshot().version

    @property
    def location(self) -> str:
        """The directory or s3:// URL of the Delta Lake table, for use by other tools."""
        return str(self._table.store.directory)

    def read(
        self,
        where: str | None = None,
        columns: Names | None = None,
        *,
        variables: Mapping[str, Any] | None = None,
        version: int | None = None,
    ) -> Any:
        """Return the rows as a pandas DataFrame, in the table's order.

        Args:
            where: A script condition, such as "date = day". Only the partitions that can match are read.
            columns: The columns to read, in this order. By default, all.
            variables: Python values for the names in `where`, such as {"day": run_date}.
            version: An earlier version, as shown by `%job`. A version expires seven days after it is superseded.
        """
        with self._context.activate():
            table = self._table if version is None else self._table.pin_version(version)
            names = table.names if columns is None else table.resolve_column_names(_to_name_list(columns))
            if not names or len(set(names)) < len(names):
                raise Error("columns must name at least one column, and none twice.")
            if where is None:
                return to_python(table.read(names))
            return to_python(TableFilter(self._context, table, where, variables).select(table, names))

    def append(self, frame: Any) -> int:
        """Append the rows of `frame` and return the row count. They replace stored rows with the same key, if any."""
        with self._context.activate():
            return self._table.append(self._convert_frame(frame))

    def upsert(self, frame: Any, key: Names | None = None, *, ignore_null: bool = False) -> int:
        """Update the rows whose key occurs in `frame`, append its other rows, and return the count of new rows.

        Args:
            frame: The new rows.
            key: The columns that, with the partition columns, identify a row. By default, the table's own key.
                A null in a key matches nothing.
            ignore_null: Whether a null in a new row leaves the stored value unchanged.
        """
        with self._context.activate():
            if not (key or self._table.definition.key_columns):
                raise Error(f"{self._table.label} has no key columns, so the parameter key is required.")
            return self._table.upsert(self._convert_frame(frame), ignore_null, _to_name_list(key or ()))

    def replace(self, frame: Any, where: str, *, variables: Mapping[str, Any] | None = None) -> None:
        """Replace the rows that match `where` with `frame` in one commit, so that a job is idempotent.

        Args:
            frame: The new rows, all of which must match `where`.
            where: A script condition, such as "date = day".
            variables: Python values for the names in `where`, such as {"day": run_date}.
        """
        with self._context.activate():
            rows = self._convert_frame(frame)
            condition = TableFilter(self._context, self._table, where, variables)
            if mismatch_count := len(rows) - len(condition.select(rows, rows.names[:1])):
                raise Error(
                    f"{mismatch_count} of the new rows do not match '{where}', so a re-run would duplicate them."
                )
            condition.delete(_ReplacementTable(self._table, rows))

    def _convert_frame(self, frame: Any) -> Table:
        rows = _convert_to_table(frame)
        table = self._table
        for name in rows.names:
            if table.find_column_index(name) is None:
                is_index = name not in map(str, getattr(frame, "column_names", getattr(frame, "columns", ())))
                hint = " It is the frame's index: name it after a column, or drop it with reset_index(drop=True)."
                raise Error(
                    f"{table.label} has no column '{name}'.{hint if is_index else suggest_name(name, table.names)}"
                )
        if missing := [name for name in table.names if rows.find_column_index(name) is None]:
            raise Error(f"The frame lacks these columns of {table.label}: {', '.join(missing)}.")
        return table.with_columns(
            convert_column_losslessly(name, rows.get_column(name), column_type)
            for name, column_type in zip(table.names, table.types, strict=True)
        )


class _ReplacementTable(DatabaseTable):
    """A table that appends `rows` in the commit that deletes the old rows."""

    def __init__(self, table: DatabaseTable, rows: Table) -> None:
        super().__init__(table.database, table.name)
        self._rows = rows

    def rewrite(self, change: Callable[[Table], Table | None], conditions: Sequence[Condition] = ()) -> None:
        def replace_rows(transaction: Transaction) -> None:
            self.rewrite_in_transaction(transaction, change, conditions)
            self.append_in_transaction(transaction, self._rows)
            transaction.is_idempotent = True

        self.run_transaction(replace_rows)


def create_table(
    context: Context, database: str, name: str, like: Any, partition_by: Names = (), key: Names = ()
) -> TableHandle:
    """Create the table `name` in `database`, or open an identical one. See `Session.create_table`."""
    with context.activate():
        schema = _infer_schema(like)
        partitions = [_parse_partition_column(schema, text) for text in _to_name_list(partition_by)]
        columns = [column for column, _ in partitions]
        levels = [level for _, level in partitions]
        keys = [schema.names[schema.get_column_index(column)] for column in _to_name_list(key)]
        # Keys are matched only within a partition, so the key includes the partition columns.
        implicit_keys = [column for column in columns if column not in keys] if keys else []
        parent_database = Database(database)
        parent_database = (
            Database.open(database) if parent_database.exists() else Database(database, levels).create(any_scheme=True)
        )
        if _matches_partition_scheme(parent_database, schema, _to_name_list(partition_by)):
            levels = parent_database.partition_levels
        definition = TableDefinition(levels, columns, [], keys + implicit_keys, "LAST" if keys else "ALL")
        is_new = not parent_database.has_table(name)
        _validate_existing_table(
            parent_database.create_table(schema, name, definition, may_exist=True), schema, definition
        )
        if is_new and implicit_keys:
            context.log(
                f"The key of {name} is {', '.join(keys + implicit_keys)}, because it includes the partition columns."
            )
    return TableHandle(context, database, name)


def _to_name_list(names: Names) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _convert_to_table(frame: Any) -> Table:
    rows = from_python(frame)
    if not isinstance(rows, Table):
        raise Error(f"Expected a DataFrame or an Arrow table, not {type(frame).__name__}.")
    return rows


def _infer_schema(like: Any) -> Table:
    """Return an empty table with the columns of `like`, with types widened to accept later rows."""
    if isinstance(like, Mapping):
        if not all(isinstance(column_type, str) for column_type in like.values()):
            raise Error('like must be a frame, or a dictionary of types such as {"date": "DATE", "px": "DOUBLE"}.')
        return Table(like, (make_null_column(resolve_type(column_type)) for column_type in like.values()))
    rows = _convert_to_table(like.empty_table() if isinstance(like, pa.Schema) else like)
    types = []
    for name, column_type in zip(rows.names, rows.types, strict=True):
        if column_type is ANY or (column_type is VOID and len(rows)):
            content = "values of several types" if column_type is ANY else "no non-null values"
            raise Error(f"The column '{name}' of like has {content}, so it needs a type. Set one with astype.")
        # The range of DATETIME ends in 2038, and an empty column of dtype object is assumed to be for strings.
        types.append({DATETIME: TIMESTAMP, VOID: STRING}.get(column_type, column_type))
    return Table(rows.names, map(make_null_column, types))


def _parse_partition_column(schema: Table, text: str) -> tuple[str, Level]:
    """Parse `text`, such as "sym" or "month(at)", into a column name and a level. Timestamps partition by date."""
    call = None if schema.find_column_index(text) is not None else re.fullmatch(r"(date|month)\((.+)\)", text.strip())
    index = schema.get_column_index(call[2].strip() if call else text)
    name = schema.names[index]
    column_type = schema.types[index]
    unit: Type = column_type
    if call:
        unit = _PARTITION_FUNCTION_TYPES[call[1]]
    elif column_type.has_date and column_type is not MONTH:
        unit = DATE
    level = Level("VALUE", unit.name, []).normalize()
    if not (
        (column_type.is_integral or column_type.is_text or column_type.has_date) and level.supports_type(column_type)
    ):
        raise Error(f"partition_by takes dates, times, text or integers, and '{text}' is of a {column_type} column.")
    return name, level


def _matches_partition_scheme(database: Database, schema: Table, partition_by: list[str]) -> bool:
    """Return whether `partition_by` is compatible with the scheme of `database`, which a script may have created."""
    try:
        database.resolve_partition_columns(schema, partition_by)
    except Error:
        return False
    return bool(partition_by)


def _validate_existing_table(table: StoredTable, schema: Table, requested: TableDefinition) -> None:
    existing = table.definition
    for description, actual, expected in [
        ("the columns", table.names, schema.names),
        ("the partition columns", existing.partition_columns, requested.partition_columns),
        ("the key", existing.key_columns, requested.key_columns),
    ]:
        if {name.lower() for name in actual} != {name.lower() for name in expected}:
            raise Error(
                f"{table.label} already exists with {description} {actual}, not {expected}. Open it with session.table."
            )
