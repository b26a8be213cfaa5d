"""Adding, dropping, renaming and rearranging the columns of a table in place."""

from jobdsl.errors import Error
from jobdsl.library.matrices.labels import check_index
from jobdsl.library.tables.constructors import parse_column_types
from jobdsl.library.tables.stored import is_in_database, is_stored
from jobdsl.values import Column, Matrix, Table, Tuple, Value, Vector, as_vector, get_size, make_null_column
from jobdsl.values.arguments import as_int, as_str, as_strings, make_argument_error
from jobdsl.values.registry import builtin


@builtin("rename!")
def rename(x: Value, y: Value = None, Z: Value = None) -> Value:
    """Rename the first columns to Y, or the columns Y to Z. On a matrix, Y and Z label the rows and columns."""
    if isinstance(x, Table):
        _rename_columns(x, as_strings(y, "Y"), None if Z is None else as_strings(Z, "Z"))
    elif isinstance(x, Matrix):
        # A single label vector applies to the columns, unless its length matches only the rows.
        are_columns = Z is None and (y is None or get_size(y) == x.cols or get_size(y) != x.rows)
        rows, cols = (x.row_labels, y) if are_columns else (y, Z)
        rows, cols = (None if labels is None else as_vector(labels) for labels in (rows, cols))
        labelled = Matrix(x.values, x.rows, x.cols, rows, cols, x.indexed)
        if x.indexed:
            check_index(labelled)
        x.replace_contents(labelled)
    elif isinstance(x, Vector):
        x.replace_contents(Vector(x.type, x.data))  # copies share a cache, but the name must not be shared
        x.cache["name"] = as_str(y, "Y")
    else:
        raise make_argument_error(x, "X", "a table, a matrix or a vector")
    return x


def _rename_columns(table: Table, first: list[str], second: list[str] | None) -> None:
    names = list(table.names)
    old, new = (names[: len(first)], first) if second is None else (first, second)
    if len(old) != len(new):
        raise Error(f"Expected one new name per column ({len(old)}), not {len(new)}.")
    if not all(new):
        raise Error("A column's name cannot be empty.")
    for old_name, new_name in zip(old, new, strict=True):
        names[table.get_column_index(old_name)] = new_name
    _retain_columns(table, table.names, names)


def _retain_columns(table: Table, retained_names: list[str], new_names: list[str] | None = None) -> None:
    """Reduce `table` to `retained_names`, in that order. A database table is altered without being read."""
    retained_names = [table.names[table.get_column_index(name)] for name in retained_names]
    if is_in_database(table):
        table.project_columns(retained_names, new_names or retained_names)
    else:
        table.replace_contents(Table(new_names or retained_names, table.select(retained_names).columns))


@builtin("reorderColumns!")
def reorder_columns(table: Table, reordered_col_names: list[str]) -> Table:
    """Move the columns reorderedColNames to the front of table, in that order."""
    _retain_columns(table, [*reordered_col_names, *_list_other_columns(table, reordered_col_names)])
    return table


def _list_other_columns(table: Table, names: list[str]) -> list[str]:
    excluded_indices = set(map(table.get_column_index, names))
    return [name for index, name in enumerate(table.names) if index not in excluded_indices]


@builtin("dropColumns!")
def drop_columns(table: Table, col_names: list[str]) -> Table:
    """Remove the columns colNames from table."""
    retained_names = _list_other_columns(table, col_names)
    if not retained_names:
        raise Error("A table must keep at least one column.")
    _retain_columns(table, retained_names)
    return table


@builtin("drop!")
def drop(x: Value, y: Value) -> Value:
    """Remove the columns Y from the table X, or the first Y elements of a vector, or the last if Y is negative."""
    if isinstance(x, Table):
        return drop_columns.implementation(x, as_strings(y, "Y"))
    if not isinstance(x, Column):
        raise make_argument_error(x, "X", "a table or a vector")
    count = as_int(y, "Y")
    x.replace_contents(x.slice(max(count, 0), max(len(x) + min(count, 0), 0)))
    return x


@builtin("replaceColumn!")
def replace_column(table: Table, col_name: list[str], new_col: Value) -> Table:
    """Replace the columns colName by newCol, a vector or tuple. In a database, only the column's type changes."""
    if is_in_database(table):
        if len(col_name) != 1 or not isinstance(new_col, Column):
            raise Error("For a stored table, colName must be one name, and newCol a vector of the new type.")
        table.set_column_type(col_name[0], new_col.type)
        return table
    has_multiple_columns = len(col_name) > 1 or (isinstance(new_col, Tuple) and len(new_col) == 1 and len(table) != 1)
    replacements = list(new_col) if has_multiple_columns and isinstance(new_col, Tuple) else [new_col]
    if len(replacements) != len(col_name):
        raise Error(f"newCol must have one column per name in colName ({len(col_name)}), not {len(replacements)}.")
    columns = list(table.columns)
    for name, column in zip(col_name, replacements, strict=True):
        if not isinstance(column, Column) or len(column) != len(table):
            raise Error(f"The new column '{name}' must be a vector of {len(table)} items.")
        columns[table.get_column_index(name)] = column
    table.replace_contents(table.with_columns(columns))
    return table


@builtin(mutating=True)
def add_column(table: Table, col_names: list[str], col_types: Value) -> None:
    """Add null-filled columns to table, with the names colNames and the types colTypes."""
    types = parse_column_types(col_names, col_types)
    if is_stored(table):
        table.add_columns(col_names, types)
    else:
        added = [make_null_column(type, len(table)) for type in types]
        table.replace_contents(Table([*table.names, *col_names], [*table.columns, *added]))
