"""The size, names and types of a table or matrix."""

from typing import Protocol, runtime_checkable

from jobdsl.library.tables.stored import is_stored
from jobdsl.values import INT, STRING, Dictionary, Matrix, Table, Value, Vector, copy_value, get_size, make_integer
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin


@runtime_checkable
class _Describable(Protocol):
    """A database or a stored table."""

    def describe(self) -> dict[str, Value]: ...


@builtin
def rows(x: Value) -> Value:
    """Return the row count of a table or matrix X, or the element count of any other value."""
    return x.rows if isinstance(x, Matrix) else make_integer(get_size(x))


@builtin("cols", "columns")
def cols(x: Value) -> int:
    """Return the column count of a table or matrix X, or 1 for any other value."""
    if isinstance(x, Matrix):
        return x.cols
    return len(x.names) if isinstance(x, Table) else 1


@builtin("columnNames", "colNames")
def column_names(x: Value) -> Value:
    """Return the column names of the table X, or the column labels of a matrix if it has them."""
    if isinstance(x, Matrix):
        return copy_value(x.col_labels)
    if not isinstance(x, Table):
        raise make_argument_error(x, "X", "a table or a matrix")
    return Vector.from_items(STRING, x.names)


@builtin
def schema(table: Value) -> Dictionary:
    """Return a dictionary that describes a table or a database. A table's entry colDefs lists its columns."""
    stored = table.describe() if isinstance(table, _Describable) else None
    if not isinstance(table, Table):
        if stored is None:
            raise make_argument_error(table, "table", "a table or a database")
        return Dictionary.from_fields(stored)
    types = table.types
    comments = table.comments if is_stored(table) else {}
    col_defs = {
        "name": Vector.from_items(STRING, table.names),
        "typeString": Vector.from_items(STRING, [type.name for type in types]),
        "typeInt": Vector.from_items(INT, [type.id for type in types]),
        "extra": Vector.full(INT, len(types)),
        "comment": Vector.from_items(STRING, [comments.get(name, "") for name in table.names]),
    }
    entries: dict[str, Value] = {"colDefs": Table.from_columns(col_defs), "partitionColumnIndex": -1}
    if table.keys:
        entries["keyColumn"] = Vector.from_items(STRING, table.keys) if len(table.keys) > 1 else table.keys[0]
    return Dictionary.from_fields(entries | (stored or {}))
