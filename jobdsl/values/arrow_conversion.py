"""Conversion of columns and tables to and from Arrow, without copying where the memory layouts match."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values.base import Column
from jobdsl.values.casts import as_vector, cast
from jobdsl.values.scalars import is_scalar
from jobdsl.values.sequences import ArrayVector, compute_offsets, concat
from jobdsl.values.tables import Table
from jobdsl.values.types import (
    ANY,
    BOOL,
    CHAR,
    DATE,
    DATEHOUR,
    DATETIME,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    MINUTE,
    MONTH,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    SHORT,
    STRING,
    SYMBOL,
    TIME,
    TIMESTAMP,
    VOID,
    Type,
    resolve_type,
)  # fmt: skip
from jobdsl.values.vectors import EncodedStringVector, Vector, symbols_from_arrow

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import compute as pc
else:
    pa = import_lazily("pyarrow")
    pc = import_lazily("pyarrow.compute")

TYPE_KEY = b"jobdsl.type"

# Arrow has no such units, so these types are converted to the next finer one.
_FINER_TYPES = {MONTH: DATE, MINUTE: SECOND, DATEHOUR: DATETIME}
_NUMERIC_TYPES = {
    "bool": BOOL, "int8": CHAR, "int16": SHORT, "int32": INT, "int64": LONG, "uint8": SHORT, "uint16": INT,
    "uint32": LONG, "uint64": LONG, "halffloat": FLOAT, "float": FLOAT, "double": DOUBLE, "null": VOID,
}  # fmt: skip


def to_arrow_type(type: Type) -> pa.DataType:
    """Return the Arrow type that represents the script type `type`."""
    type = _FINER_TYPES.get(type, type)
    if type.element:
        return pa.large_list(to_arrow_type(STRING if type.element is SYMBOL else type.element))
    if not type.is_element_type:
        raise Error(f"Cannot convert a column of type {type} to Arrow: all items must be of one type.")
    if type is SYMBOL:
        return pa.dictionary(pa.int32(), pa.string())
    if type.dtype.kind == "O":
        return pa.large_string()
    if type.is_time_of_day:
        return pa.time64("ns") if type is NANOTIME else pa.time32("ms" if type is TIME else "s")
    if type.has_date:
        unit: Any = type.unit
        return pa.date32() if type is DATE else pa.timestamp(unit)
    if type is VOID:
        return pa.null()
    return pa.bool_() if type is BOOL else pa.from_numpy_dtype(type.dtype)


def to_script_type(arrow: pa.DataType) -> Type:
    """Return the script type that best represents the Arrow type `arrow`, or raise `Error` if there is none."""
    arrow_types = pa.types
    if numeric_type := _NUMERIC_TYPES.get(str(arrow)):
        return numeric_type
    if arrow_types.is_dictionary(arrow):
        return SYMBOL if to_script_type(arrow.value_type) is STRING else to_script_type(arrow.value_type)
    if arrow_types.is_timestamp(arrow):
        return {"s": DATETIME, "ms": TIMESTAMP}.get(arrow.unit, NANOTIMESTAMP)
    if arrow_types.is_time(arrow) or arrow_types.is_duration(arrow):
        return {"s": SECOND, "ms": TIME}.get(arrow.unit, NANOTIME)
    if arrow_types.is_date(arrow):
        return DATE
    if arrow_types.is_decimal(arrow):
        return DOUBLE
    if arrow_types.is_list(arrow) or arrow_types.is_large_list(arrow) or arrow_types.is_fixed_size_list(arrow):
        return to_script_type(arrow.value_type).array
    if "string" in str(arrow).partition("<")[0] or str(arrow) in ("binary", "large_binary"):
        return STRING
    raise Error(f"No script type holds values of type {arrow}.")


def get_field_type(field: pa.Field) -> Type:
    """Return the script type in the metadata of `field`, or else the one inferred from its Arrow type."""
    declared = (field.metadata or {}).get(TYPE_KEY)
    return resolve_type(declared.decode()) if declared else to_script_type(field.type)


def _wrap_buffer(arrow: pa.DataType, data: np.ndarray, nulls: np.ndarray | None) -> pa.Array[Any]:
    validity = None if nulls is None else pa.py_buffer(np.packbits(~nulls, bitorder="little"))
    return pa.Array.from_buffers(arrow, len(data), [validity, pa.py_buffer(np.ascontiguousarray(data))])


def _to_typed_column(column: Column) -> Column:
    """Convert a tuple to a vector or array vector of the same items. Return any other `column` unchanged."""
    if column.type is not ANY:
        return column
    if all(map(is_scalar, column)):
        return as_vector(column)
    return ArrayVector.from_rows(concat([as_vector(row) for row in column]).type, column)


def to_arrow(column: Column) -> pa.Array[Any]:
    """Convert `column` to an Arrow array with a validity bitmap for its nulls."""
    column = _to_typed_column(column)
    if isinstance(column, ArrayVector):
        items = cast(column.values, STRING) if column.values.type is SYMBOL else column.values
        return pa.LargeListArray.from_arrays(pa.array(column.offsets, pa.int64()), to_arrow(items))
    vector = as_vector(column)
    key = "arrow_symbols" if vector.type is SYMBOL else "arrow"
    if key not in vector.cache:
        vector.cache[key] = _vector_to_arrow(vector)
    return vector.cache[key]


def _vector_to_arrow(x: Vector) -> pa.Array[Any]:
    type = x.type
    if type is SYMBOL or x.is_encoded:
        codes, strings = x.dictionary_encode()
        indices = _wrap_buffer(pa.int32(), codes, x.find_nulls())
        if type is SYMBOL:
            return pa.DictionaryArray.from_arrays(indices, pa.array(strings, pa.string()), safe=False)
        return pc.take(pa.array(strings, pa.large_string()), indices, boundscheck=False)
    if type.dtype.kind == "O":
        return pa.array(x.data, pa.large_string(), mask=x.find_nulls())
    if type is VOID:
        return pa.nulls(len(x))
    if type is BOOL:
        return pa.array(x.to_bool_mask(), mask=x.find_nulls())
    data = cast(x, _FINER_TYPES.get(type, type)).data
    return _wrap_buffer(
        to_arrow_type(type), data.astype(np.int64) if type in (DATETIME, DATEHOUR) else data, x.find_nulls()
    )


def from_arrow(array: Any, type: Type | None = None) -> Column:
    """Convert `array` to a column of `type`, which is inferred if None.

    Values are not range-checked: use `lossless_conversion` for external data.
    """
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    inferred = to_script_type(array.type)
    type = type or inferred
    if inferred.element:
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return ArrayVector(as_vector(from_arrow(array.flatten(), type.element)), compute_offsets(lengths))
    if inferred is SYMBOL:
        return cast(symbols_from_arrow(array), type)
    if pa.types.is_dictionary(array.type):
        return from_arrow(array.dictionary_decode(), type)
    if inferred is STRING:
        return cast(
            symbols_from_arrow(pc.dictionary_encode(_to_string_array(array)))
            if type is SYMBOL
            else _strings_from_arrow(array),
            type,
        )
    if inferred is VOID:
        return cast(Vector.full(VOID, len(array)), type)
    if inferred.is_temporal:
        return _temporal_from_arrow(array, inferred, type)
    return cast(_numbers_from_arrow(array, inferred), type)


def _to_string_array(array: Any) -> pa.Array[Any]:
    return array if pa.types.is_string(array.type) else array.cast(pa.large_string())


def _strings_from_arrow(array: Any) -> Vector:
    array = array.cast(pa.large_string())
    empty = pc.equal(pc.binary_length(array), pa.scalar(0))
    return EncodedStringVector(STRING, arrow=pc.if_else(empty, None, array) if empty.true_count else array)


def _numbers_from_arrow(array: Any, type: Type) -> Vector:
    array = array.cast(pa.from_numpy_dtype(type.dtype), safe=not type.is_floating)
    data = (array.fill_null(type.null) if array.null_count else array).to_numpy()
    return Vector.from_floats(type, data) if type.is_floating else Vector(type, data)


def _temporal_from_arrow(array: Any, inferred: Type, type: Type) -> Vector:
    if inferred is DATE:
        array = array.cast(pa.date32())
    width = INT if array.type.bit_width == 32 else LONG
    counts = _numbers_from_arrow(array.view(to_arrow_type(width)), width)
    unit = getattr(array.type, "unit", "D")
    if inferred.has_date and (unit == "s" or (unit == "us" and type is not NANOTIMESTAMP)):
        # Milliseconds reach years that neither 32-bit seconds nor nanoseconds do.
        millis = counts.data * 1000 if unit == "s" else counts.data // 1000
        return cast(Vector.from_masked(TIMESTAMP, millis, counts.find_nulls()), type)
    data = counts.data * 1000 if unit == "us" else counts.data
    return cast(Vector.from_masked(inferred, data, counts.find_nulls()), type)


def table_to_arrow(table: Table) -> pa.Table:
    """Convert `table` to an Arrow table, recording each script type in its field's metadata."""
    table = table.load()
    columns = [_to_typed_column(column) for column in table.columns]
    fields = [
        pa.field(name, to_arrow_type(column.type), metadata={TYPE_KEY: column.type.name})
        for name, column in zip(table.names, columns, strict=True)
    ]
    return pa.Table.from_arrays([to_arrow(column) for column in columns], schema=pa.schema(fields))
