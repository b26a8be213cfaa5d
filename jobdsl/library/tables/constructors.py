"""Constructing tables from columns and from other tables."""

from collections.abc import Iterator, Sequence

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import as_array_vector, has_rows
from jobdsl.values import (
    STRING,
    SYMBOL,
    ArrayVector,
    Column,
    Dictionary,
    Function,
    Matrix,
    Pair,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    as_column,
    as_vector,
    cast,
    check_size,
    concat,
    format_vector,
    get_value_type,
    group_rows,
    is_scalar,
    make_null_column,
    pack_column,
)
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.arguments import as_bool, as_int, as_strings, as_table, as_type
from jobdsl.values.column_matching import match_columns
from jobdsl.values.lossless_conversion import track_conversion
from jobdsl.values.registry import builtin
from jobdsl.values.tables import is_untyped


def parse_column_types(names: Sequence[str], col_types: Value) -> list[Type]:
    """Convert `col_types` to a list of types. Raise `Error` unless there is one for each of `names`."""
    types = [as_type(type, "Each of colTypes") for type in as_column(col_types)]
    if len(names) != len(types):
        raise Error(f"colNames and colTypes must have the same length, not {len(names)} and {len(types)}.")
    return types


def _create_default_table(sizes: Pair, col_names: Value, col_types: Value) -> Table:
    """Return a table of `sizes.second` rows, with zeros in numeric and temporal columns and nulls in the others."""
    names = as_strings(col_names, "colNames")
    size = as_int(sizes.second, "The size")
    check_size(check_size(size) * len(names))
    columns = [
        make_null_column(type, size) if type.dtype.kind == "O" else Vector(type, np.zeros(size, type.dtype))
        for type in parse_column_types(names, col_types)
    ]
    return Table(names, columns)


def get_vector_name(x: Value) -> str:
    """Return the name that `rename!` assigned to the vector `x`, or an empty string."""
    return x.cache.get("name", "") if isinstance(x, Vector) else ""


def _iterate_named_columns(value: Value, label: str, rows: int | None) -> Iterator[tuple[str, Value]]:
    """Yield the name and data of each column in `value`.

    A tuple of vectors of length `rows` yields several columns. Any other tuple is one column, which may be columnar.
    """
    if isinstance(value, Table):
        yield from zip(value.names, value.columns, strict=True)
    elif isinstance(value, Matrix):
        labels = [""] * value.cols if value.col_labels is None else format_vector(value.col_labels)
        yield from zip(labels, value.columns, strict=True)
    elif isinstance(value, Tuple) and not value.columnar and _are_columns(value, rows):
        yield from ((get_vector_name(item), item) for item in value)
    elif isinstance(value, Tuple) and _are_rows(value):
        yield label, Tuple(value.items, columnar=True)
    elif isinstance(value, Dictionary):
        raise Error("A dictionary is not a column. To make a table of its entries, use transpose.")
    else:
        yield label or get_vector_name(value), value


def _are_columns(items: Tuple, rows: int | None) -> bool:
    sizes = {len(item) if isinstance(item, Column) else -1 for item in items}
    return len(sizes) == 1 and -1 not in sizes and rows in (None, *sizes)


def _are_rows(items: Tuple) -> bool:
    """Return whether `items` are vectors of one type, optionally mixed with scalars of that type."""
    others = [item for item in items if not isinstance(item, Vector)]
    return len(others) < len(items) and all(map(is_scalar, others)) and len(set(map(get_value_type, items))) == 1


def _build_table(values: Sequence[Value], first_position: int) -> Table:
    if not values:
        raise Error("A table requires at least one column.")
    if isinstance(values[0], Pair):
        if len(values) != 3:
            raise Error(f"Expected colNames and colTypes after capacity:size, not {len(values) - 1} arguments.")
        return _create_default_table(values[0], values[1], values[2])
    rows = next((len(value) for value in values if isinstance(value, Vector)), None)
    named_columns = [
        column
        for position, value in enumerate(values, first_position)
        for column in _iterate_named_columns(value, get_argument_label(position), rows)
    ]
    size = next((len(value) for _, value in named_columns if isinstance(value, Column)), 1)
    names = [name or f"col{position}" for position, (name, _) in enumerate(named_columns)]
    return Table(names, [as_column(value, size) for _, value in named_columns])


@builtin
def table(*args: Value) -> Table:
    """Create a table from the columns args, or with size default rows as table(capacity:size, colNames, colTypes)."""
    return _build_table(args, 0)


@builtin
def stream_table(*args: Value) -> Table:
    """Create an ordinary table from args, as `table` does. It cannot be subscribed to."""
    return _build_table(args, 0)


@builtin("keyedTable", "indexedTable")
def keyed_table(key_columns: list[str], *args: Value) -> Table:
    """Create a table in which an appended row replaces the row that has the same values in keyColumns."""
    return _build_keyed_table(_build_table(args, 1), key_columns)


@builtin("latestKeyedTable", "latestIndexedTable")
def latest_keyed_table(key_columns: list[str], time_column: str, *args: Value) -> Table:
    """Create a table like `keyedTable`, except that a row never replaces one with a later timeColumn."""
    keyed = _build_keyed_table(_build_table(args, 2), key_columns)
    type = keyed.get_column(time_column).type
    if not (type.is_temporal or type.is_integral):
        raise Error(f"timeColumn must hold times or integers, not {type} values.")
    keyed.time_column = time_column
    return keyed


def _build_keyed_table(source: Table, key_columns: list[str]) -> Table:
    keys = source.select(key_columns)
    if not keys.names or not all(isinstance(column, Vector) for column in keys.columns):
        raise Error(
            f"keyColumns must name at least one column, and only columns of scalars, not ({', '.join(keys.names)})."
        )
    if group_rows(keys.columns).count < len(source):
        raise Error(f"Two rows have the same key in keyColumns ({', '.join(keys.names)}).")
    return Table(source.names, source.columns, keys=keys.names)


def _concat_tables(tables: list[Table], by_name: bool) -> Table:
    """Concatenate the rows of `tables`, promoting each column to a common type. `by_name` matches columns by name."""
    if by_name:
        first_seen: dict[str, tuple[str, Type]] = {}
        for part in tables:
            for name, type in zip(part.names, part.types, strict=True):
                first_seen.setdefault(name.lower(), (name, type))
        tables = [_align_columns(part, dict(first_seen.values())) for part in tables]
    first = tables[0]
    hint = "Pass byColName=true to match by name."
    aligned = [[part.columns[index] for index in match_columns(first.names, part.names, hint)] for part in tables]
    return first.with_columns(map(_concat_column, first.names, zip(*aligned, strict=True), strict=True))


def _concat_column(name: str, chunks: Sequence[Column]) -> Column:
    """Concatenate the `chunks` of the column `name`. A text chunk without values takes the type of the others."""
    type = next((chunk.type for chunk in chunks if not chunk.type.is_text), STRING)
    with track_conversion(name):
        return concat([make_null_column(type, len(chunk)) if is_untyped(chunk, type) else chunk for chunk in chunks])


def _align_columns(part: Table, types: dict[str, Type]) -> Table:
    return Table.from_columns(
        {
            name: make_null_column(type, len(part)) if part.find_column_index(name) is None else part.get_column(name)
            for name, type in types.items()
        }
    )


@builtin
def union_all(table_a: Value, table_b: Value = None, by_col_name: bool = False, partition: bool = True) -> Table:
    """Concatenate the rows of tableA and tableB, or of a tuple of tables. A tuple is appended to a table tableB."""
    if isinstance(table_a, Tuple):
        parts: list[Value] = [part for part in table_a if part is not None]
        if table_b is not None and not isinstance(table_b, Table):
            as_bool(table_b, "partition")  # validation only: an in-memory table has a single partition
    else:
        parts = [table_a] if table_b is None or isinstance(table_b, bool) else [table_a, table_b]
    if not parts:
        raise Error("tableA must contain at least one table.")
    combined = _concat_tables([as_table(part, "Each table to concatenate").load() for part in parts], by_col_name)
    if isinstance(table_a, Tuple) and isinstance(table_b, Table):
        table_b.append(combined)
        return table_b
    return combined


@builtin
def unpivot(
    obj: Table,
    key_col_names: list[str] | None = None,
    value_col_names: list[str] | None = None,
    func: Function | None = None,
) -> Table:
    """Stack valueColNames into one column named value, next to keyColNames and the name of the source column."""
    if not value_col_names:
        raise Error("valueColNames must name at least one column.")
    obj = obj.load()
    keys, values = obj.select(key_col_names or []), obj.select(value_col_names)
    value_types = as_vector(pack_column(map(func, values.names) if func else values.names))
    value_indices, rows = np.divmod(np.arange(len(obj) * len(value_types)), len(obj) or 1)
    value_types = cast(value_types, SYMBOL) if value_types.type is STRING else value_types
    columns = [*keys.take(rows).columns, value_types.take(value_indices), concat(values.columns)]
    return Table([*keys.names, "valueType", "value"], columns)


@builtin
def ungroup(x: Table) -> Table:
    """Return a row for each element of the array vector columns of X, repeating the other columns."""
    table = x.load()
    columns = [as_array_vector(column) if has_rows(column) else column for column in table.columns]
    arrays = [column for column in columns if isinstance(column, ArrayVector)]
    if not arrays:
        return table.copy()
    if not all(np.array_equal(column.offsets, arrays[0].offsets) for column in arrays):
        raise Error("The array vector columns of X must have the same length in each row.")
    rows = np.repeat(np.arange(len(table)), arrays[0].get_lengths())
    return Table(
        table.names, [column.values if isinstance(column, ArrayVector) else column.take(rows) for column in columns]
    )
