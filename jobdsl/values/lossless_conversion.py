"""Conversion of data that enters a script or a stored table: each value is preserved, or an error names it.

A column gets the first script type that represents all its values. A timezone-aware time becomes UTC, since scripts
have no timezones. A float represents a decimal fraction if it prints as the same digits, as 0.1 does.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from decimal import Decimal
from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values.arrow_conversion import TYPE_KEY, from_arrow, get_field_type, to_script_type
from jobdsl.values.base import Column
from jobdsl.values.casts import LossyConversionError, as_vector, cast, reject_invalid_rows
from jobdsl.values.context import get_context
from jobdsl.values.formatting import to_text
from jobdsl.values.scalars import get_value_type, is_null, is_scalar
from jobdsl.values.sequences import ArrayVector, Tuple, compute_offsets, make_null_column, pack_column
from jobdsl.values.tables import Table
from jobdsl.values.temporal import parse_iso
from jobdsl.values.types import (
    ANY,
    CHAR,
    DATE,
    DATEHOUR,
    DATETIME,
    DOUBLE,
    EPOCH_MONTH,
    FLOAT,
    INT,
    LONG,
    MONTH,
    NANOS_PER_DAY,
    NANOTIME,
    NANOTIMESTAMP,
    SECOND,
    SHORT,
    STRING,
    SYMBOL,
    TIME,
    TIMESTAMP,
    UNIT_NANOS,
    UUID,
    Type,
    Value,
)  # fmt: skip
from jobdsl.values.vectors import Vector

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import compute as pc
else:
    pa = import_lazily("pyarrow")
    pc = import_lazily("pyarrow.compute")

_DOUBLE_PRECISION_DIGITS = 15
_UTC_NAMES = {"UTC", "Etc/UTC", "Z", "+00:00", "GMT", "Etc/GMT", "tzutc()"}
# The types to try for each unit of NumPy and Arrow.
_TYPES_BY_UNIT = {
    "D": [DATE], "h": [DATEHOUR], "m": [DATETIME, TIMESTAMP], "s": [DATETIME, TIMESTAMP], "ms": [TIMESTAMP],
    "us": [NANOTIMESTAMP, TIMESTAMP], "ns": [NANOTIMESTAMP],
}  # fmt: skip

_converted_zones: ContextVar[set[str]] = ContextVar("jobdsl_zones")


@contextlib.contextmanager
def track_conversion(name: str | None) -> Iterator[None]:
    """Wrap the conversion of one column or value: add `name` to errors, and log one warning for its timezones."""
    token = _converted_zones.set(zones := set[str]())
    try:
        yield
    except Error as error:
        if name is None:
            raise
        raise Error(
            error.format_message(name) if isinstance(error, LossyConversionError) else f"The column '{name}': {error}"
        ) from None
    finally:
        _converted_zones.reset(token)
    warn_about_timezones(name, zones)


def record_timezone(zone: object) -> None:
    """Record, inside `track_conversion`, that a time in `zone` was converted to UTC."""
    _converted_zones.get(set()).add(str(zone))


def warn_about_timezones(name: str | None, zones: Iterable[str]) -> None:
    """Log that the times of the column `name` were converted from `zones`, unless those are all UTC."""
    if non_utc_zones := sorted(set(zones) - _UTC_NAMES):
        subject = "A time" if name is None else f"The column '{name}'"
        get_context().log(
            f"{subject} was converted from {', '.join(non_utc_zones[:5])} to UTC, because scripts have no zones."
        )


# From NumPy


def from_integers(data: np.ndarray, nulls: np.ndarray | None = None) -> Vector:
    """Convert the integers `data` to a vector. A type's minimum is its null, so data containing it is widened."""
    low, high = int(data.min(initial=0)), int(data.max(initial=0))
    narrowest = min(data.itemsize * (2 if data.dtype.kind == "u" else 1), 8)
    for type in (CHAR, SHORT, INT, LONG):
        if type.dtype.itemsize >= narrowest and type.null < low and high < -type.null:
            return Vector.from_masked(type, data, nulls)
    row = int(data.argmin() if low < 0 else data.argmax())
    raise LossyConversionError(LONG, data[row], row if len(data) > 1 else None)


def from_floats(data: np.ndarray) -> Vector:
    """Convert the floats `data` to a vector. NaN becomes null; an infinity raises `LossyConversionError`."""
    type = FLOAT if data.itemsize < 8 else DOUBLE
    reject_invalid_rows(np.isinf(data), type, data.__getitem__, "Replace it, with NaN if it is to be null.")
    floats = data.astype(type.dtype, copy=False)
    if data.itemsize > 8:
        reject_invalid_rows((floats != data) & ~np.isnan(data), type, data.__getitem__)
    return Vector(type, floats)


def from_times(data: np.ndarray) -> Vector:
    """Convert datetime64 `data` to dates or timestamps, or timedelta64 `data` to times of day."""
    kind = data.dtype.kind
    unit, step = np.datetime_data(data.dtype)
    nulls = np.isnat(data)
    if kind == "M" and unit in ("Y", "M"):
        months = np.where(nulls, 0, data.astype("M8[M]").view(np.int64)) + EPOCH_MONTH
        reject_invalid_rows(np.abs(months) >= -MONTH.null, MONTH, data.__getitem__)
        return Vector.from_masked(MONTH, months, nulls)
    if unit not in UNIT_NANOS or step != 1:
        if unit not in UNIT_NANOS:
            unit = "D" if unit == "W" else "ns"
        rescaled = data.astype(f"{kind}8[{unit}]")
        reject_invalid_rows((rescaled.astype(data.dtype) != data) & ~nulls, "no type holds", data.__getitem__)
        data = rescaled
    counts = data.astype(np.int64)
    unit_nanos = UNIT_NANOS[unit]
    counts[nulls] = 0
    if kind == "m":
        is_outside = (counts < 0) | (counts >= NANOS_PER_DAY // unit_nanos)
        hint = "Time spans become times of day, so they must be under 24 hours. Pass numbers instead."
        reject_invalid_rows(
            is_outside, "no type holds", lambda row: data[row].item() if unit_nanos > 1 else data[row], hint
        )
    for type in _TYPES_BY_UNIT[unit] if kind == "M" else [{"s": SECOND, "ms": TIME}.get(unit, NANOTIME)]:
        multiplier, divisor = max(unit_nanos // type.nanos, 1), max(type.nanos // unit_nanos, 1)
        raws = counts if divisor == 1 else counts // divisor
        limit = (-type.null - 1) // multiplier
        invalid = (raws > limit) | (raws < -limit) | (divisor > 1 and raws * divisor != counts)
        if not invalid.any():
            return Vector.from_masked(type, raws if multiplier == 1 else raws * multiplier, nulls)
    hint = "TIMESTAMP has millisecond precision, and NANOTIMESTAMP covers 1678 to 2261." if unit == "us" else ""
    reject_invalid_rows(invalid, type, data.__getitem__, hint)
    raise AssertionError


# From Python's scalars


def to_exact_float(number: Decimal) -> float | None:
    """Return the float that represents `number`, or None if there is none. An integer must keep every digit."""
    nearest = float(number)
    is_integer = number == number.to_integral_value()
    return nearest if number.is_finite() and Decimal(nearest if is_integer else repr(nearest)) == number else None


def pack_losslessly(items: Sequence[Value]) -> Column:
    """Return `items` as a typed vector, or as a tuple if their common type would change a value."""
    try:
        column = pack_column(items)
    except LossyConversionError:
        return Tuple(list(items))
    if not isinstance(column, Vector) or len({get_value_type(item) for item in items if item is not None}) < 2:
        return column
    for type in [column.type, LONG] if column.type.is_floating else [column.type]:
        with contextlib.suppress(LossyConversionError):
            return _convert_items(Tuple(list(items)), type)
    return Tuple(list(items))


# From Arrow


def table_from_arrow(table: pa.Table, types: Sequence[Type | None] | None = None) -> Table:
    """Convert the Arrow `table`. A non-None entry of `types` sets a column's type, parsing or formatting strings."""
    columns = []
    for array, field, type in zip(table.columns, table.schema, types or [None] * table.num_columns, strict=True):
        with track_conversion(field.name):
            columns.append(column_from_arrow(array, type) if type else _convert_to_field_type(array, field))
    return Table(table.column_names, columns)


def _convert_to_field_type(array: pa.ChunkedArray[Any], field: pa.Field) -> Column:
    """Convert `array` to the type recorded in `field`, or to an inferred type if another tool changed the values."""
    column = column_from_arrow(array)
    if TYPE_KEY in (field.metadata or {}):
        with contextlib.suppress(Error):
            return _convert(column, get_field_type(field), declared=True)
    return column


def column_from_arrow(array: pa.Array[Any] | pa.ChunkedArray[Any], type: Type | None = None) -> Column:
    """Convert the Arrow `array` to `type`, or if that is None to the first type that represents all its values."""
    try:
        array = _normalize_layout(array)
        if type and type.is_text and not to_script_type(array.type).is_text:
            array = _strip_timezone(array).cast(pa.large_string())
        column = _convert_to_inferred_type(array)
    except (pa.ArrowException, UnicodeError) as error:
        raise Error(f"Its {array.type} values cannot be read: {error}") from None
    return column if type is None else _convert(column, type, declared=True)


def _normalize_layout(array: Any) -> pa.Array:
    """Return `array` as one chunk, in a layout that Arrow's compute kernels support."""
    arrow_types, type = pa.types, array.type
    if isinstance(array, pa.ChunkedArray):
        if arrow_types.is_string(type) and array.num_chunks > 1:  # whose offsets might overflow
            array = array.cast(pa.large_string())
        chunks = array.chunks or [pa.nulls(0, type)]
        return _normalize_layout(chunks[0] if len(chunks) == 1 else pa.concat_arrays(chunks))
    if arrow_types.is_run_end_encoded(type):
        return _normalize_layout(pc.run_end_decode(array))
    if arrow_types.is_dictionary(type):
        labels = _normalize_layout(array.dictionary)
        is_text = arrow_types.is_string(labels.type) or arrow_types.is_large_string(labels.type)
        return pa.DictionaryArray.from_arrays(array.indices, labels) if is_text else labels.take(array.indices)
    if arrow_types.is_string_view(type) or arrow_types.is_binary_view(type):
        return array.cast(pa.large_string() if arrow_types.is_string_view(type) else pa.large_binary())
    return array.cast(pa.large_binary()) if arrow_types.is_fixed_size_binary(type) else array


def _strip_timezone(array: Any) -> pa.Array:
    if zone := getattr(array.type, "tz", None):
        record_timezone(zone)
        return array.view(pa.timestamp(array.type.unit))
    return array


def _convert_to_inferred_type(array: Any) -> Column:
    arrow_types, type = pa.types, array.type
    if isinstance(array, pa.ExtensionArray):
        return _from_extension(array)
    if arrow_types.is_integer(type):
        nulls = array.is_null().to_numpy(zero_copy_only=False) if array.null_count else None
        return from_integers((array if nulls is None else array.fill_null(0)).to_numpy(), nulls)
    if arrow_types.is_floating(type):
        return from_floats(array.to_numpy(zero_copy_only=False))
    if arrow_types.is_decimal(type):
        return _from_decimals(array)
    if arrow_types.is_timestamp(type) or arrow_types.is_duration(type) or arrow_types.is_date(type):
        times = from_times(_strip_timezone(array).to_numpy(zero_copy_only=False))
        return _convert(times, DATE) if arrow_types.is_date(type) else times
    if hasattr(type, "value_field") and not arrow_types.is_map(type):
        lengths = pc.list_value_length(array).fill_null(0).to_numpy()
        return build_array_vector(lambda: _convert_to_inferred_type(_normalize_layout(array.flatten())), lengths)
    if arrow_types.is_binary(type) or arrow_types.is_large_binary(type):
        _check_is_text(array)
    return from_arrow(array)


def build_array_vector(items: Callable[[], Column], lengths: np.ndarray) -> ArrayVector:
    """Split the column that `items()` returns into rows of `lengths`. A null list is an empty row.

    A `LossyConversionError` from `items` is re-raised with the row's index in place of the item's.
    """
    offsets = compute_offsets(lengths)
    try:
        values = items()
    except LossyConversionError as error:
        row = int(np.searchsorted(offsets, error.row or 0, side="right")) - 1
        raise LossyConversionError(error.target, error.value, row, error.hint) from None
    if not isinstance(values, Vector):
        raise Error("The items of a list must be scalars of one type.")
    return ArrayVector(values, offsets)


def _check_is_text(array: pa.Array) -> None:
    try:
        array.cast(pa.large_string())
    except pa.ArrowInvalid:
        for row, data in enumerate(array.to_pylist()):
            if data and data.decode(errors="replace").encode() != data:
                raise LossyConversionError(STRING, data, row, "Bytes must be UTF-8 text.") from None


def _from_extension(array: Any) -> Column:
    name = array.type.extension_name
    if name == "pandas.period" and array.type.freq in ("M", "D"):
        return from_times(array.storage.fill_null(LONG.null).to_numpy().view(f"M8[{array.type.freq}]"))
    if name == "arrow.uuid":
        return cast(Vector(STRING, np.array([str(item or "") for item in array.to_pylist()], object)), UUID)
    if name == "arrow.json":
        return _convert_to_inferred_type(_normalize_layout(array.storage))
    raise Error(f"No script type holds values of type {name}. Convert them first, for instance to text.")


def _from_decimals(array: Any) -> Vector:
    def cast_to_longs() -> Vector | None:
        try:
            return as_vector(_convert_to_inferred_type(array.cast(pa.int64())))
        except pa.ArrowException, LossyConversionError:
            return None

    if (
        array.type.scale <= 0
        and array.type.precision > _DOUBLE_PRECISION_DIGITS
        and (integers := cast_to_longs()) is not None
    ):
        return integers
    strings = array.cast(pa.string())  # Arrow's direct cast does not always return the nearest double.
    digits = pc.utf8_length(pc.utf8_rtrim(strings, "0") if array.type.scale > 0 else strings)
    long_rows = np.flatnonzero(
        digits.fill_null(0).to_numpy() > (_DOUBLE_PRECISION_DIGITS if array.type.scale >= 0 else 0)
    )
    for row, number in zip(long_rows.tolist(), array.take(long_rows).to_pylist(), strict=True):
        if to_exact_float(number) is None:
            if (integers := cast_to_longs()) is not None:
                return integers
            raise LossyConversionError(
                "neither DOUBLE nor LONG holds", number, row, "Round it, or convert it to STRING."
            )
    return from_floats(strings.cast(pa.float64()).to_numpy(zero_copy_only=False))


# Between script types


def convert_column_losslessly(name: str, column: Column, type: Type) -> Column:
    """Convert `column` to a `type` of the same category. Raise `Error` with its `name` if a value would change."""
    with track_conversion(name):
        return _convert(column, type)


def _convert(column: Column, type: Type, declared: bool = False) -> Column:
    """Convert `column` to `type` losslessly. If the user `declared` it, also parse strings and convert unit counts."""
    source = column.type
    if source is type:
        return column
    if type is ANY:
        return cast(column, ANY)
    if column.get_null_mask().all() and not (source.element and type.element):
        return make_null_column(type, len(column))
    if isinstance(column, Tuple):
        return _convert_items(column, type)
    if isinstance(column, ArrayVector) and (element := type.element):
        return build_array_vector(lambda: _convert(column.values, element, declared), column.get_lengths())
    if source.is_text and (type.is_text or type is UUID):
        return cast(column, type)
    if declared and source.is_text and (type.is_numeric or type.is_temporal):
        return _parse_column(as_vector(column), type)
    is_count = declared and {source.category, type.category} == {"INTEGRAL", "TEMPORAL"}
    is_same_kind = source.is_temporal and type.is_temporal and source.has_date == type.has_date
    if not (is_count or is_same_kind or (source.is_numeric and type.is_numeric)):
        hint = f"It is of type {source}."
        reject_invalid_rows(~column.get_null_mask(), type, lambda row: _format_exactly(column.item(row)), hint)
    return _cast_checked(as_vector(column), type)


def _cast_checked(vector: Vector, type: Type) -> Vector:
    with np.errstate(all="ignore"):
        converted = cast(vector, type)
        invalid = (cast(converted, vector.type).data != vector.data) & ~vector.get_null_mask()
    if vector.type is DOUBLE and type is FLOAT and invalid.any():
        invalid[invalid] = converted.data[invalid].astype(str).astype(np.float64) != vector.data[invalid]
    hint = "Round it to float32 first." if vector.type is DOUBLE and type is FLOAT else ""
    reject_invalid_rows(invalid, type, lambda row: _format_exactly(vector.item(row)), hint)
    return converted


def _convert_items(items: Tuple, type: Type) -> Column:
    """Convert `items` to `type` losslessly. They are scalars of mixed types, or rows if `type` is an array type."""
    if element := type.element:
        lists = [list(item) if isinstance(item, Column) else [item] for item in items]
        flat = Tuple([cell for cells in lists for cell in cells])
        lengths = np.array(list(map(len, lists)), np.int64)
        return build_array_vector(lambda: _convert_items(flat, element), lengths)
    rows_by_type: dict[Type, list[int]] = {}
    for row, item in enumerate(items):
        if not (is_scalar(item) and get_value_type(item).is_element_type):
            raise LossyConversionError(type, _format_exactly(item), row)
        if not is_null(item):
            rows_by_type.setdefault(get_value_type(item), []).append(row)
    data = np.full(len(items), type.null, type.dtype)
    for source, rows in rows_by_type.items():
        try:
            data[rows] = as_vector(_convert(Vector.from_items(source, map(items.item, rows)), type)).data
        except LossyConversionError as error:
            raise LossyConversionError(error.target, error.value, rows[error.row or 0], error.hint) from None
    return cast(Vector(STRING, data), type) if type is SYMBOL else Vector(type, data)


def _parse_column(column: Vector, type: Type) -> Vector:
    codes, strings = column.dictionary_encode()
    values: list[Value] = [None] * len(strings)
    for code in np.unique(codes[codes > 0]).tolist():
        try:
            values[code] = _parse_value(strings[code].strip(), type)
        except Error, ArithmeticError:
            raise LossyConversionError(type, repr(strings[code]), int((codes == code).argmax())) from None
    return Vector.from_items(type, values).take(codes)


def _parse_value(text: str, type: Type) -> Value:
    value: Value
    if type.is_temporal:
        value = parse_iso(text)
    elif text.lower() in ("true", "false"):
        value = text.lower() == "true"
    elif text.isdigit() and text.startswith("0") and len(text) > 1:
        raise Error(f"{text} is an identifier, whose leading zeros a number would lose.")
    else:
        value = from_decimal(Decimal(text))
    return _convert(as_vector(value), type).item(0)


def from_decimal(number: Decimal) -> Value:
    """Convert `number` to a DOUBLE, or else a LONG. Raise `LossyConversionError` if neither represents it."""
    if number.is_nan():
        return None
    if (nearest := to_exact_float(number)) is not None:
        return nearest
    if number != number.to_integral_value() or abs(number) >= -LONG.null:
        raise LossyConversionError("neither DOUBLE nor LONG holds", number)
    return Vector(LONG, np.array([int(number)])).item(0)


def _format_exactly(x: Value) -> str:
    return repr(x) if isinstance(x, float | str) else to_text(x)
