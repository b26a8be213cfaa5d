"""Inserting, updating and sorting the rows of a table in place."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.tables.stored import is_stored
from jobdsl.values import (
    ANY,
    BOOL,
    LONG,
    ArrayVector,
    Code,
    Column,
    Dictionary,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    argsort_rows,
    as_column,
    as_vector,
    assign_item,
    concat,
    group_rows,
    make_integer,
    make_scalar,
    typestr,
)
from jobdsl.values.arguments import as_bool, as_str, as_strings, make_argument_error
from jobdsl.values.factorize import find_rows
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.storage.tables import shared
else:
    shared = import_lazily("jobdsl.storage.tables.shared")


def _build_new_rows(table: Table, args: Sequence[Value]) -> Table:
    """Return the rows to insert into `table`. `args` is a table, a dictionary by column name, or a value per column."""
    names, types = table.names, table.types
    if len(args) == 1:
        if isinstance(args[0], Table):
            return args[0]
        if isinstance(args[0], Dictionary):
            values_by_index = {table.get_column_index(as_str(key, "Each key")): value for key, value in args[0].items()}
            args = [values_by_index.get(position) for position in range(len(names))]
        elif isinstance(args[0], Column) and len(args[0]) == len(names) and (len(names) > 1 or args[0].type is ANY):
            args = list(args[0])
    if len(args) != len(names):
        raise Error(f"The table has {len(names)} columns, but there are values for {len(args)}.")
    # A vector for a column of vectors is a single cell, unless the scalar columns have several rows.
    sizes = [
        len(arg) if isinstance(arg, Column) else 1
        for arg, type in zip(args, types, strict=True)
        if arg is not None and (type.is_element_type or isinstance(arg, ArrayVector) or len(types) == 1)
    ]
    size = next((size for size in sizes if size != 1), 1)
    return Table(
        names, [_to_column_cells(arg, size, type.is_element_type) for arg, type in zip(args, types, strict=True)]
    )


def _to_column_cells(arg: Value, size: int, is_scalar_column: bool) -> Column:
    if not is_scalar_column and size == 1 and (isinstance(arg, Vector) or (isinstance(arg, Tuple) and len(arg) != 1)):
        return Tuple([arg])
    return as_column(arg, size)


@builtin(mutating=True)
def table_insert(table: Value, *args: Value) -> Value:
    """Append a table, a dictionary, or a value or vector per column to table, and return the number of rows added."""
    if isinstance(table, str):
        name = table
        table = shared.find_table(table)
        if table is None:
            raise Error(f"There is no shared table '{name}'.")
    if not isinstance(table, Table):
        raise make_argument_error(table, "table", "a table")
    return make_integer(table.append(_build_new_rows(table, args)))


@builtin("upsert!")
def upsert(
    obj: Table,
    new_data: Table,
    ignore_null: bool = False,
    key_col_names: list[str] | None = None,
    sort_columns: list[str] | None = None,
) -> Table:
    """Update the rows of obj whose keys are in newData, and append the rest. ignoreNull skips null values."""
    if is_stored(obj):
        obj.upsert(new_data, ignore_null, key_col_names, sort_columns)
        return obj
    if not obj.keys:
        raise Error("obj must be a keyed table or a stored one, but is in memory and has no key columns.")
    if sort_columns or (key_col_names and set(obj.select(key_col_names).names) != set(obj.keys)):
        raise Error(
            "keyColNames and sortColumns apply only to stored tables, but obj is a keyed table with the key columns "
            f"{', '.join(obj.keys)}."
        )
    new = obj.with_columns(obj.convert_columns(obj.align(new_data).columns))
    has_null_key = np.logical_or.reduce(
        [key.get_null_mask() for key in new.select(obj.keys).columns]
    )  # null never matches
    keyed = new.filter(~has_null_key)
    obj.append(_fill_nulls_by_key(keyed, obj) if ignore_null else keyed)
    if has_null_key.any():
        obj.replace_contents(
            obj.with_columns(map(concat, zip(obj.columns, new.filter(has_null_key).columns, strict=True)))
        )
    return obj


@builtin(mutating=True)
def table_upsert(
    obj: Table,
    new_data: Table,
    ignore_null: bool = False,
    key_col_names: list[str] | None = None,
    sort_columns: list[str] | None = None,
) -> Pair:
    """Upsert newData into obj like `upsert!`, and return the inserted and updated row counts as a pair."""
    initial_row_count = len(obj)
    upsert.implementation(obj, new_data, ignore_null, key_col_names, sort_columns)
    inserted = len(obj) - initial_row_count
    return Pair(make_scalar(LONG, inserted), make_scalar(LONG, len(new_data) - inserted))


def _fill_nulls_by_key(new: Table, old: Table) -> Table:
    """Replace each null in `new` by the latest value for its key, from `old` or the preceding rows of `new`."""
    keys = new.select(old.keys).columns
    groups = group_rows(keys)
    old_row_indices = find_rows(old.select(old.keys).columns, keys)
    order = groups.order
    columns = []
    group_start = groups.offsets[groups.codes[order]]
    for old_column, new_column in zip(old.columns, new.columns, strict=True):
        latest = np.maximum.accumulate(np.where(new_column.get_null_mask()[order], -1, np.arange(len(new))))
        sources = np.empty_like(order)
        sources[order] = np.where(latest >= group_start, order[latest], len(new) + order)
        columns.append(concat([new_column, old_column.take(old_row_indices)]).take(sources))
    return new.with_columns(columns)


def _evaluate_on_table(expressions: Value, table: Table) -> Value:
    if isinstance(expressions, Tuple):
        return Tuple([_evaluate_on_table(item, table) for item in expressions])
    return expressions.evaluate_on(table) if isinstance(expressions, Code) else expressions


def _unpack_tuple(value: Value) -> list[Value]:
    return list(value) if isinstance(value, Tuple) else [value]


def _find_matching_rows(conditions: Value, table: Table) -> np.ndarray:
    is_selected = np.ones(len(table), bool)
    for condition in [] if conditions is None else _unpack_tuple(_evaluate_on_table(conditions, table)):
        matches = as_vector(as_column(condition, len(table)))
        if matches.type is not BOOL or len(matches) != len(table):
            raise Error(
                f"filter must evaluate to true or false for each row ({len(table)}), as <qty > 0> does, not to "
                f"{len(matches)} {matches.type} values."
            )
        is_selected &= matches.to_bool_mask()
    return np.flatnonzero(is_selected)


@builtin("update!")
def update(table: Table, col_names: list[str], new_values: Value, filter: Value = None) -> Table:
    """Set the columns colNames to newValues, such as <qty * 2>, in all rows or those that match filter."""
    if keys := [name for name in col_names if name.lower() in map(str.lower, table.keys)]:
        raise Error(f"The key column '{keys[0]}' cannot be updated.")

    def apply_update(rows: Table) -> Table:
        selected_rows = _find_matching_rows(filter, rows)
        values = _evaluate_on_table(new_values, rows if filter is None else rows.take(selected_rows))
        if isinstance(values, Column) and len(values) == len(col_names) and (len(values) > 1 or values.type is ANY):
            column_values = list(values)
        elif len(col_names) == 1:
            column_values = [values]
        else:
            raise Error(
                f"newValues must contain {len(col_names)} values, as in <[a + 1, b * 2]>, not {typestr(values)}."
            )
        for name, value in zip(col_names, column_values, strict=True):
            assign_item(rows, (name, Vector(LONG, selected_rows)), value)
        return rows

    if is_stored(table):
        table.rewrite(apply_update)
    else:
        table.replace_contents(apply_update(table.load().copy()))
    return table


@builtin("sortBy!")
def sort_by(table: Table, sort_columns: Value, sort_directions: Value = True) -> Table:
    """Sort table in place by sortColumns, which are names or metacode. A false in sortDirections means descending."""
    rows = table.load()
    if isinstance(sort_columns, Code | Tuple) and all(isinstance(item, Code) for item in _unpack_tuple(sort_columns)):
        keys = [as_column(key, len(rows)) for key in _unpack_tuple(_evaluate_on_table(sort_columns, rows))]
    else:
        keys = [rows.get_column(name) for name in as_strings(sort_columns, "sortColumns")]
    ascending = [as_bool(direction, "sortDirections") for direction in as_column(sort_directions, len(keys))]
    if not keys or len(ascending) != len(keys) or any(len(key) != len(rows) for key in keys):
        raise Error(
            "sortDirections must have one direction for each sort column, and sortColumns a value for every row."
        )
    table.replace_contents(rows.take(argsort_rows(keys, ascending)))
    return table
