"""Type conversion: `cast` is explicit in a script, and `convert` is implicit when a container stores a value."""

import math
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values.base import Column, typestr
from jobdsl.values.scalars import (
    NATIVE_TYPES,
    Duration,
    Scalar,
    ScalarValue,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    make_null,
    make_scalar,
)
from jobdsl.values.temporal import parse_temporal, rescale
from jobdsl.values.types import (
    ANY,
    BOOL,
    CHAR,
    DATE,
    DATETIME,
    DOUBLE,
    DURATION,
    LONG,
    MONTH,
    NANOS_PER_DAY,
    SYMBOL,
    UUID,
    VOID,
    Type,
    Value,
)  # fmt: skip

if TYPE_CHECKING:
    from jobdsl.values import factorize, formatting, mappings, matrices, sequences, tables, vectors
else:  # These modules import this one to convert what they store, so they are loaded on first use.
    factorize = import_lazily("jobdsl.values.factorize")
    formatting = import_lazily("jobdsl.values.formatting")
    mappings = import_lazily("jobdsl.values.mappings")
    matrices = import_lazily("jobdsl.values.matrices")
    sequences = import_lazily("jobdsl.values.sequences")
    tables = import_lazily("jobdsl.values.tables")
    vectors = import_lazily("jobdsl.values.vectors")

_NEARLY_HALF = math.nextafter(0.5, 0)  # adding this and truncating rounds half away from zero, exactly
_INTEGER = re.compile(r"\s*[-+]?\d{1,30}")
_FLOAT = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class LossyConversionError(Error):
    """A `value` that the `target` type cannot represent. A string `target` is a phrase such as "no type holds"."""

    def __init__(self, target: Type | str, value: object, row: int | None = None, hint: str = "") -> None:
        self.target = target
        self.value = str(value)[:80]
        self.row = row
        self.hint = hint
        super().__init__(self.format_message(None))

    def __reduce__(self) -> tuple[Any, ...]:
        return Error, self.args

    def format_message(self, name: str | None) -> str:
        """Return the error message for the column `name`, or for an unnamed value if `name` is None."""
        location = "" if self.row is None else f" (row {self.row})"
        reason = f"{self.target} cannot hold" if isinstance(self.target, Type) else self.target
        if name is None:
            return f"Cannot convert {self.value}{location}, which {reason}. {self.hint}".strip()
        return f"The column '{name}' has {self.value}{location}, which {reason}. {self.hint}".strip()


def reject_invalid_rows(
    invalid: np.ndarray, target: Type | str, get_value: Callable[[int], object], hint: str = ""
) -> None:
    """Raise `LossyConversionError` for the first row where `invalid` is true, with the value `get_value(row)`."""
    if invalid.any():
        row = int(invalid.argmax())
        raise LossyConversionError(target, get_value(row), row if len(invalid) > 1 else None, hint)


def as_vector(x: Value, empty: Type = VOID) -> vectors.Vector:
    """Return the items of `x` as a typed vector. A scalar becomes one item; an empty tuple gets the type `empty`."""
    if isinstance(x, vectors.Vector):
        return x
    if is_scalar(x) and (type := get_value_type(x)).is_element_type:
        return vectors.Vector(type, np.array([get_raw(x)], type.dtype))
    if isinstance(x, matrices.Matrix):
        return x.values
    if isinstance(x, mappings.Set):
        return x.keys()
    if isinstance(x, sequences.Tuple | sequences.Pair):
        packed = sequences.pack_column(x) if len(x) else vectors.Vector.full(empty, 0)
        if isinstance(packed, vectors.Vector):
            return packed
        raise Error("Expected a vector, but the items of the tuple are not scalars of one kind.")
    raise Error(f"Expected a vector, not {typestr(x)}.")


@overload
def convert(x: ScalarValue, type: Type) -> ScalarValue: ...
@overload
def convert(x: vectors.Vector, type: Type) -> vectors.Vector: ...
@overload
def convert(x: Column, type: Type) -> Column: ...
@overload
def convert(x: Value, type: Type) -> Value: ...
def convert(x: Value, type: Type) -> Value:
    """Convert `x` to `type` implicitly.

    Unlike `cast`, this raises `Error` for a conversion between strings and numbers, and `LossyConversionError` for a
    value that is out of range.
    """
    source = get_value_type(x)
    if source is type:
        return x
    if isinstance(x, sequences.Tuple) and type.is_element_type:
        return vectors.Vector.from_items(type, x)
    inner, target = source.element or source, type.element or type
    if not (
        inner in (VOID, ANY)
        or target is ANY
        or inner.category == target.category
        or (inner.is_numeric and target.is_numeric)
        or (inner.is_integral and target.is_temporal)
        or (inner.is_temporal and target.is_integral)
        or (inner is CHAR and target.is_text)
        or (inner.is_text and target is UUID)
        or is_null(x)
    ):
        raise Error(f"Cannot convert {source} to {type}.")
    converted = cast(x, type)
    is_widening = inner.is_numeric and target.is_numeric and inner.id < target.id
    if not (is_widening or inner.is_text or target.is_text):
        _check_range(x, converted)
    return converted


def convert_column(name: str, column: Column, type: Type) -> Column:
    """Convert `column` to `type` as `convert` does, adding the column's `name` to any error."""
    try:
        return convert(column, type)
    except Error as error:
        raise Error(
            error.format_message(name) if isinstance(error, LossyConversionError) else f"Column '{name}': {error}"
        ) from None


def _check_range(x: Value, converted: Value) -> None:
    """Raise `LossyConversionError` if a value of `x` overflowed or became null in `converted`. Rounding is allowed."""
    if isinstance(x, sequences.ArrayVector | matrices.Matrix):
        x = x.values
    if isinstance(converted, sequences.ArrayVector | matrices.Matrix):
        converted = converted.values
    source, type = get_value_type(x), get_value_type(converted)
    must_be_equal = "INTEGRAL" in (source.category, type.category) and not (
        source.is_floating or type.is_floating or type is BOOL
    )
    if isinstance(x, vectors.Vector) and isinstance(converted, vectors.Vector):
        is_lost = converted.data != x.data if must_be_equal else converted.get_null_mask()
        if is_lost.any():
            reject_invalid_rows(is_lost & ~x.get_null_mask(), type, lambda row: formatting.to_text(x.item(row)))
    elif is_scalar(x) and not is_null(x) and is_scalar(converted):
        has_wrapped = must_be_equal and get_raw(converted) != get_raw(x)
        if has_wrapped or is_null(converted):
            raise LossyConversionError(type, formatting.to_text(x))


def convert_to_raw(x: Value, type: Type) -> Any:
    """Convert the scalar `x` to the raw value that a vector of `type` stores."""
    if x is None:
        return type.null
    if isinstance(x, str) and type.is_text:
        return str(x)
    if NATIVE_TYPES.get(x.__class__) is type:
        return x
    if isinstance(x, Scalar) and x.type is type:
        return x.raw
    if isinstance(x, int) and (type is DOUBLE or type is LONG):
        return int(x) if type is LONG else float(x)
    if not is_scalar(x):
        raise Error(f"Expected a scalar of type {type}, not {typestr(x)}.")
    return get_raw(convert(x, type))


@overload
def cast(x: ScalarValue, type: Type) -> ScalarValue: ...
@overload
def cast(x: vectors.Vector, type: Type) -> vectors.Vector: ...
@overload
def cast(x: Column, type: Type) -> Column: ...
@overload
def cast(x: matrices.Matrix, type: Type) -> matrices.Matrix: ...
@overload
def cast(x: Value, type: Type) -> Value: ...
def cast(x: Value, type: Type) -> Value:
    """Cast `x` to `type`, preserving its form.

    A vector stays a `Vector` if `type` is an element type. If `type` may be ANY or an array type, treat the result as a
    `Column`.
    """
    if is_scalar(x):
        return _cast_scalar(x, type)
    if isinstance(x, Column) and type is ANY:
        return sequences.Tuple(list(x.copy()))
    if isinstance(x, sequences.ArrayVector):
        return sequences.ArrayVector(cast(x.values, type.element or type), x.offsets)
    if isinstance(x, Column) and type.element:
        if isinstance(x, vectors.Vector):
            return sequences.ArrayVector(cast(x, type.element), np.arange(len(x) + 1))
        return sequences.ArrayVector.from_rows(type.element, x)
    if isinstance(x, vectors.Vector):
        return _cast_vector(x, type)
    if isinstance(x, sequences.Tuple):
        items = [cast(item, type) for item in x]
        return (
            vectors.Vector.from_items(type, items)
            if type.is_element_type and all(map(is_scalar, items))
            else sequences.Tuple(items)
        )
    if isinstance(x, sequences.Pair):
        return sequences.Pair(cast(x.first, type), cast(x.second, type))
    if isinstance(x, mappings.Set):
        return mappings.Set(type, cast(x.keys(), type))
    if isinstance(x, matrices.Matrix):
        return x.with_values(cast(x.values, type))
    if isinstance(x, mappings.Dictionary):
        return x.with_values(cast(x.values(), type))
    if isinstance(x, tables.Table):
        return x.with_columns(cast(column, type) for column in x.columns)
    if type.is_text:
        return x.to_string()
    raise Error(f"Cannot convert {typestr(x)} to {type}.")


def _cast_scalar(x: ScalarValue, type: Type) -> ScalarValue:
    source = get_value_type(x)
    if source is type or type is ANY:
        return x
    if is_null(x):
        return make_null(type)
    if type.is_text:
        return make_scalar(type, formatting.format_scalar(x))
    if isinstance(x, str):
        return Duration.parse(x) if type is DURATION else _parse_scalar(x, type)
    if isinstance(x, Duration) and type.is_numeric:
        return _cast_scalar(Scalar(LONG, x.count), type)
    if source.is_numeric and type.is_numeric:
        raw = get_raw(x)
        if type is BOOL:
            return raw != 0
        if source.is_floating and type.is_integral:
            raw = math.trunc(raw + math.copysign(_NEARLY_HALF, raw))
            return make_scalar(type, raw if abs(raw) < -type.null else type.null)
        return make_scalar(type, raw)
    if not source.is_element_type:
        raise Error(f"Cannot convert {source} to {type}.")
    return _cast_vector(as_vector(x), type).item(0)


def _parse_scalar(text: str, type: Type) -> ScalarValue:
    """Parse the start of `text` as a value of `type`, returning null if it does not match."""
    if type.is_temporal:
        parsed = parse_temporal(text.strip())
        return _cast_scalar(parsed, type) if parsed else make_null(type)
    if type is UUID:
        if text and not _UUID.fullmatch(text.lower()):
            raise Error(f"'{text}' is not a UUID.")
        return Scalar(UUID, text.lower() if text.strip("0-") else "")
    if not type.is_numeric:
        raise Error(f"Cannot convert STRING to {type}.")
    if type is BOOL and text.strip().lower() in ("true", "false"):
        return text.strip().lower() == "true"
    if type is CHAR and len(text) == 1 and text.isascii() and not text.isdigit():
        return Scalar(CHAR, ord(text))
    if not (match := (_FLOAT if type.is_floating else _INTEGER).match(text)):
        return make_null(type)
    if type.is_floating:
        return make_scalar(type, float(match[0]))
    number = int(match[0])
    if type is CHAR and abs(number) >= -type.null:
        raise Error(f"'{text}' is too large for a CHAR.")
    return number != 0 if type is BOOL else make_scalar(type, number if abs(number) < -type.null else type.null)


def _cast_vector(x: vectors.Vector, type: Type) -> vectors.Vector:
    source = x.type
    if source is type:
        return x
    if not type.is_element_type or (type is VOID and not x.get_null_mask().all()):
        raise Error(f"Cannot convert a vector of {source} to {type}.")
    if VOID in (source, type):
        return vectors.Vector.full(type, len(x))
    if source.is_text and type.is_text:
        return (
            vectors.make_symbol_vector(*x.dictionary_encode(), type)
            if x.is_encoded or (type is SYMBOL and len(x) > 1)
            else vectors.Vector(type, x.data)
        )
    if type.is_text:
        return _cast_to_strings(x, type)
    if source.is_text:
        codes, strings = x.dictionary_encode()
        return vectors.Vector(
            type, np.array([get_raw(_parse_scalar(text, type)) for text in strings], type.dtype).take(codes)
        )
    if UUID in (source, type):
        raise Error(f"Cannot convert {source} to {type}.")
    data = x.data
    if type is BOOL:
        return vectors.Vector.from_masked(BOOL, data != 0, x.find_nulls())
    if source.is_floating:
        if type.is_floating:
            return vectors.Vector(DOUBLE, data) if type is DOUBLE else vectors.Vector.from_floats(type, data)
        rounded = np.copysign(_NEARLY_HALF, data, dtype=np.float64)
        rounded += data
        out_of_range = ~((rounded < -float(type.null)) & (rounded > float(type.null)))
        np.copyto(rounded, float(type.null), where=out_of_range)
        return vectors.Vector(type, rounded)
    if source is MONTH and type.has_date and type is not DATE:  # the limit below needs a unit of fixed length
        return _cast_vector(_cast_vector(x, DATE), type)
    if source.is_temporal and type.is_temporal:
        data = rescale(data, source, type)
        if type.has_date and 0 < type.nanos < source.nanos:  # a value outside the finer type's range becomes null
            limit = -type.null // (source.nanos // type.nanos)
            return vectors.Vector.from_masked(type, data, (x.data > limit) | (x.data < -limit) | x.get_null_mask())
        if type is DATETIME:  # it has 32 bits, so it ends in 2038
            return vectors.Vector.from_masked(
                type, data, (data >= -type.null) | (data <= type.null) | x.get_null_mask()
            )
    elif type.is_time_of_day:
        return vectors.Vector.from_masked(type, data, (data < 0) | (data >= NANOS_PER_DAY // type.nanos))
    return vectors.Vector.from_masked(type, data, x.find_nulls())


def _cast_to_strings(x: vectors.Vector, type: Type) -> vectors.Vector:
    if len(x) > 1000 and (groups := factorize.group_rows([x])).count < len(x) // 2:  # format each distinct value once
        distinct = _cast_to_strings(x.take(groups.first), type)
        return vectors.make_symbol_vector(*distinct.dictionary_encode(), type).take(groups.codes)
    return vectors.Vector(type, np.array(formatting.format_vector(x), object))
