"""Conversion between script columns and Delta Lake types. The script type is stored in the field metadata."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from jobdsl.errors import Error
from jobdsl.storage.tables.delta import is_hidden
from jobdsl.values import DATE, INT, LONG, MONTH, NANOTIMESTAMP, VOID, Column, Table, Type, cast
from jobdsl.values.arrow_conversion import TYPE_KEY, from_arrow, get_field_type, to_arrow, to_arrow_type
from jobdsl.values.lossless_conversion import convert_column_losslessly
from jobdsl.values.threads import map_parallel


def _get_storage_type(type: Type) -> Type:
    """Return the script type that stores `type`.

    Delta Lake has no times of day or nanoseconds, so those are integers.
    """
    if type.element:
        return _get_storage_type(type.element).array
    if type.is_time_of_day or type is NANOTIMESTAMP:
        return INT if type.dtype == INT.dtype else LONG
    return type


def _get_delta_type(type: Type) -> pa.DataType:
    type = _get_storage_type(type)
    if type.element:
        return pa.list_(pa.field("element", _get_delta_type(type.element)))
    if type.dtype.kind == "O":
        return pa.string()
    return pa.timestamp("us") if type.has_date and type not in (DATE, MONTH) else to_arrow_type(type)


def build_delta_schema(names: Sequence[str], types: Sequence[Type]) -> pa.Schema:
    """Return the stored schema for `names` and `types`. Raise `Error` for a name or type that cannot be stored."""
    if not names:
        raise Error("A table without columns cannot be stored.")
    for name, type in zip(names, types, strict=True):
        if is_hidden(name):
            raise Error(f"The column name '{name}' is reserved in stored tables.")
        if type is VOID or not (type.element or type).is_element_type:
            raise Error(f"The column '{name}' cannot be stored, because its type is {type}.")
    return pa.schema(
        pa.field(name, _get_delta_type(type), metadata={TYPE_KEY: type.name})
        for name, type in zip(names, types, strict=True)
    )


def to_delta(columns: Sequence[Column], schema: pa.Schema) -> pa.Table:
    """Return `columns` as an Arrow table with the stored `schema`."""
    arrays = [to_arrow(cast(column, _get_storage_type(column.type))) for column in columns]
    return pa.Table.from_arrays(
        [pa.chunked_array([array]).cast(field.type) for array, field in zip(arrays, schema, strict=True)], schema=schema
    )


def convert_table_to_delta(rows: Table) -> pa.Table:
    """Return `rows` as an Arrow table with the stored types of its columns."""
    return to_delta(rows.columns, build_delta_schema(rows.names, rows.types))


def rename_columns(rows: pa.Table, new_names: Mapping[str, str]) -> pa.Table:
    """Select and rename the columns of `rows` that are keys of `new_names`, keeping their metadata."""
    schema = pa.schema(rows.field(old).with_name(new) for old, new in new_names.items())
    return pa.Table.from_arrays(rows.select(new_names).columns, schema=schema)


def convert_column_type(rows: pa.Table, name: str, type: Type) -> pa.Table:
    """Return `rows` with the column `name` converted to `type`, which must be lossless or a string type."""
    old_column = from_delta(rows.select([name])).columns[0]
    schema = build_delta_schema([name], [type])
    if type.is_text and old_column.type.is_floating:  # a cast would round to six decimals
        old_column = from_arrow(rows[name].cast(pa.large_string()))
    new_column = (
        cast(old_column, type)
        if type.is_text and not old_column.type.element
        else convert_column_losslessly(name, old_column, type)
    )
    field = schema.field(0).with_metadata((rows.field(name).metadata or {}) | (schema.field(0).metadata or {}))
    return rows.set_column(rows.schema.get_field_index(name), field, to_delta([new_column], schema)[0])


def from_delta(rows: pa.Table, name: str = "") -> Table:
    """Return the stored `rows` as a script table called `name`."""

    def convert(position: int) -> Column:
        return from_arrow(rows.column(position), get_field_type(rows.field(position)))

    positions = range(rows.num_columns)
    return Table(rows.column_names, map_parallel(convert, positions, use_threads=len(rows) > 100_000), name)
