"""Conversion of script values to and from Python, NumPy and pandas."""

import contextlib
import datetime as dt
import decimal
import itertools
import math
import re
import sys
import uuid
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values import lossless_conversion
from jobdsl.values.arrow_conversion import to_arrow
from jobdsl.values.base import Column, Object
from jobdsl.values.casts import LossyConversionError, as_vector, cast
from jobdsl.values.context import get_context
from jobdsl.values.formatting import to_text
from jobdsl.values.mappings import Dictionary, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import Duration, Scalar, is_null, is_scalar, make_integer, make_scalar
from jobdsl.values.sequences import Pair, Tuple
from jobdsl.values.tables import Table
from jobdsl.values.temporal import EPOCH_ORDINAL, as_datetime64
from jobdsl.values.threads import copy_array, map_chunks
from jobdsl.values.types import (
    BOOL,
    DATE,
    DOUBLE,
    FLOAT,
    LONG,
    NANOS_PER_DAY,
    NANOTIME,
    NANOTIMESTAMP,
    STRING,
    TIME,
    TIMESTAMP,
    UUID,
    VOID,
    Value,
)  # fmt: skip
from jobdsl.values.vectors import Vector

if TYPE_CHECKING:
    import pandas as pd
    import pyarrow as pa
else:
    pa = import_lazily("pyarrow")
    pd = import_lazily("pandas")

_ARROW_CONVERTIBLE_CLASSES = {
    str,
    bytes,
    bool,
    int,
    float,
    decimal.Decimal,
    dt.date,
    dt.datetime,
    dt.time,
    dt.timedelta,
}
_MAX_EXACT_INTEGER = 2**53
_FIRST_YEAR, _LAST_YEAR = 1900, 2100


def to_python(x: Value) -> Any:
    """Convert `x` to Python: null becomes None, a vector or matrix a NumPy array, and a table a DataFrame."""
    if is_scalar(x):
        return _scalar_to_python(x)
    if isinstance(x, Vector):
        return _to_numpy(x)
    if isinstance(x, Column | Pair):
        return [to_python(item) for item in x]
    if isinstance(x, Matrix):
        cells = _to_numpy(x.values).reshape((x.rows, x.cols), order="F")
        if x.row_labels is None and x.col_labels is None:
            return cells
        return pd.DataFrame(cells, index=to_python(x.row_labels), columns=to_python(x.col_labels))
    if isinstance(x, Set):
        return {to_python(member) for member in x.keys()}  # noqa: SIM118
    if isinstance(x, Dictionary):
        return {to_python(key): to_python(value) for key, value in x.items()}
    if isinstance(x, Table):
        x = x.load()
        return pd.DataFrame(dict(zip(x.names, map(_to_pandas, x.columns), strict=True)), copy=False)
    return x


def _scalar_to_python(x: Value) -> Any:
    if isinstance(x, Duration):
        if x.nanos is None:
            return str(x)
        return np.timedelta64(x.nanos, "ns") if x.nanos % 1000 else dt.timedelta(microseconds=x.nanos // 1000)
    if isinstance(x, str):
        return str(x)
    if is_null(x):
        return None
    if not isinstance(x, Scalar):
        return x
    if x.type is UUID:
        return uuid.UUID(x.raw)
    if not x.type.is_temporal:
        return x.raw
    timestamp = as_datetime64(np.array([x.raw], x.type.dtype), x.type)[0]
    if x.type.unit == "ns" and x.raw % 1000:  # Python's datetime types have microsecond precision
        return timestamp if x.type.has_date else np.timedelta64(x.raw, "ns")
    converted = (timestamp.astype("datetime64[us]") if x.type.unit == "ns" else timestamp).item()
    if isinstance(converted, int):  # NumPy returns an int for a date outside Python's range
        return timestamp
    return converted.time() if x.type.is_time_of_day else converted


def _to_numpy(x: Vector) -> np.ndarray:
    """Return `x` as a new array. Integers with nulls become floats with NaN, or objects if floats would lose digits."""
    if x.type.is_temporal:
        timestamps = copy_array(as_datetime64(x.data, x.type))
        return timestamps.view(f"timedelta64[{x.type.unit}]") if x.type.is_time_of_day else timestamps
    if x.type in (BOOL, VOID):
        return np.where(x.get_null_mask(), np.array(None), x.to_bool_mask()) if x.has_nulls else x.to_bool_mask()
    if _needs_nullable_integers(x):
        return np.where(x.get_null_mask(), np.array(None), x.data)
    return x.to_floats() if x.type.is_integral and x.has_nulls else copy_array(x.data)


def _needs_nullable_integers(x: Vector) -> bool:
    return x.type is LONG and x.has_nulls and bool(np.abs(x.data).max() > _MAX_EXACT_INTEGER)


def _strings_to_pandas(strings: Any) -> Any:
    return pd.array(strings, dtype=pd.StringDtype(na_value=np.nan))


def _to_pandas(column: Column) -> Any:
    if not isinstance(column, Vector):
        return pd.Series(to_python(column), dtype=object)
    if column.type.dtype.kind == "O":
        if not column.is_encoded:
            return _strings_to_pandas(to_arrow(cast(column, STRING)))
        chunks = map_chunks(lambda part: to_arrow(cast(column.slice(part.start, part.stop), STRING)), len(column))
        return _strings_to_pandas(pa.chunked_array(chunks))
    if column.type is BOOL and column.has_nulls:
        return pd.arrays.BooleanArray(column.to_bool_mask(), column.get_null_mask())
    if _needs_nullable_integers(column):
        return pd.arrays.IntegerArray(column.data.copy(), column.get_null_mask())
    return _to_numpy(column)


def from_python(x: Any) -> Value:
    """Convert the Python value `x` to a script value losslessly. The two share no mutable state."""
    with lossless_conversion.track_conversion(None):
        return _convert_value(x)


def from_numpy_scalar(x: np.generic) -> Value:
    """Convert `x`, a NumPy scalar that a built-in returned, to a script value. An infinity becomes null."""
    if x.dtype.kind == "f":
        return make_scalar(FLOAT if x.itemsize < 8 else DOUBLE, float(x))
    return _convert_value(x)


def _convert_value(x: Any) -> Value:
    if x is None or isinstance(x, Object | Scalar | Duration | bool):
        return x
    if isinstance(x, np.generic | np.ndarray) and not x.ndim:
        return _from_numpy(np.asanyarray(x).reshape(1)).item(0)
    if isinstance(x, int):
        if abs(x) >= -LONG.null:
            raise LossyConversionError(LONG, x if x.bit_length() < 256 else f"of {x.bit_length()} bits")
        return make_integer(x)
    if isinstance(x, float):
        return lossless_conversion.from_floats(np.array([x])).item(0) if math.isinf(x) else float(x)
    if isinstance(x, decimal.Decimal):
        return lossless_conversion.from_decimal(x)
    if isinstance(x, str | PurePath):
        text = str.__str__(x) if isinstance(x, str) else str(x)
        if not text.isascii() and text.encode(errors="replace").decode() != text:
            raise LossyConversionError(STRING, ascii(text), hint="It is not valid Unicode.")
        return text
    if isinstance(x, uuid.UUID):
        return cast(str(x), UUID)
    if "pandas" in sys.modules and (x is pd.NaT or x is pd.NA):
        return None
    if "pandas" in sys.modules and isinstance(x, pd.Period):
        return _from_series(pd.Series([x])).item(0)
    if isinstance(x, dt.date | dt.time | dt.timedelta):
        return _from_datetime(x)
    if isinstance(x, np.ndarray):
        return _from_array(x)
    if isinstance(x, Mapping):
        return _from_mapping(x)
    if isinstance(x, tuple):
        return Tuple(_convert_values(x))
    if isinstance(x, list | range):
        return lossless_conversion.pack_losslessly(_convert_values(x))
    if isinstance(x, set | frozenset):
        members = _convert_distinct(x, "members of a set")
        return Set(members.type, members)
    return _from_frame(x)


def _convert_values(items: Iterable[Any]) -> list[Value]:
    values: list[Value] = []
    try:
        values.extend(map(_convert_value, items))
    except LossyConversionError as error:
        raise LossyConversionError(error.target, error.value, len(values), error.hint) from None
    return values


def _convert_distinct(items: Iterable[Any], description: str) -> Vector:
    column = lossless_conversion.pack_losslessly(_convert_values(items))
    if len(column) and not isinstance(column, Vector):
        raise Error(
            f"The {description} must be scalars of one type to be passed to a script, not {to_text(column):.200}."
        )
    vector = as_vector(column, STRING)
    if len(set(vector.data.tolist())) < len(vector):
        raise Error(f"Two {description} would be the same in a script: {to_text(vector)}.")
    return vector


def _from_mapping(x: Mapping[Any, Any]) -> Dictionary:
    if not x:
        return Dictionary.from_fields({})
    return Dictionary.from_columns(
        _convert_distinct(x, "keys of a dictionary"), Tuple(list(map(_convert_value, x.values()))), ordered=True
    )


def _from_datetime(x: dt.date | dt.time | dt.timedelta) -> Value:
    if isinstance(x, dt.timedelta):
        nanos = ((x.days * 86_400 + x.seconds) * 10**6 + x.microseconds) * 1000 + getattr(x, "nanoseconds", 0)
        units = (Duration(1, unit) for unit in ("d", "H", "m", "s", "ms", "us", "ns"))
        return next(Duration(nanos // n, u.unit) for u in units if (n := u.nanos) and nanos % n == 0)
    if not isinstance(x, dt.datetime | dt.time):
        return make_scalar(DATE, x.toordinal() - EPOCH_ORDINAL)
    nanos = ((x.hour * 60 + x.minute) * 60 + x.second) * 10**9 + x.microsecond * 1000 + getattr(x, "nanosecond", 0)
    if isinstance(x, dt.time):
        if x.tzinfo and x.utcoffset() != dt.timedelta():
            raise LossyConversionError(TIME, x, hint="A time of day with a zone needs a date to become UTC.")
        type = NANOTIME if nanos % TIME.nanos else TIME
    else:
        nanos += (x.toordinal() - EPOCH_ORDINAL) * NANOS_PER_DAY
        if (offset := x.utcoffset()) is not None:
            lossless_conversion.record_timezone(x.tzinfo)
            nanos -= offset // dt.timedelta(microseconds=1) * 1000
        type = NANOTIMESTAMP if nanos % TIMESTAMP.nanos else TIMESTAMP
    if abs(nanos // type.nanos) >= -type.null:
        raise LossyConversionError(type, x, hint="Round it to milliseconds.")
    return make_scalar(type, nanos // type.nanos)


def _from_array(x: np.ndarray) -> Value:
    if x.ndim > 2:
        raise Error(f"An array of {x.ndim} dimensions cannot be passed to a script.")
    cells = _from_numpy(np.asanyarray(x).flatten("F").reshape(-1))
    return Matrix(as_vector(cells), *x.shape) if x.ndim == 2 else cells


def _from_numpy(x: np.ndarray) -> Column:
    kind = x.dtype.kind
    if isinstance(x, np.ma.MaskedArray):
        is_valid = ~np.ma.getmaskarray(x)
        return _from_numpy(x.data[is_valid]).take(np.where(is_valid, np.cumsum(is_valid) - 1, -1))
    if kind == "b":
        return Vector(BOOL, x)
    if kind in "iu":
        return lossless_conversion.from_integers(x)
    if kind == "f":
        return lossless_conversion.from_floats(x)
    if kind in "UT":
        return Vector(STRING, x.astype(object))
    if kind in "Mm":
        return lossless_conversion.from_times(x)
    if kind != "O":
        raise Error(f"An array of {x.dtype} cannot be passed to a script.")
    return lossless_conversion.pack_losslessly(
        _convert_values(None if isinstance(item, float) and item != item else item for item in x)
    )


def _from_frame(x: Any) -> Value:
    if "pandas" in sys.modules:
        if isinstance(x, pd.DataFrame):
            return _from_pandas(x)
        if isinstance(x, pd.MultiIndex):
            return _from_pandas(x.to_frame(index=False))
        if isinstance(x, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
            return _from_series(pd.Series(x))
    if type(x).__module__.startswith("polars") and hasattr(x, "to_arrow"):
        x = _polars_to_arrow(x)
    if "pyarrow" in sys.modules and isinstance(x, pa.Array | pa.ChunkedArray):
        return lossless_conversion.column_from_arrow(x)
    if hasattr(x, "__arrow_c_stream__"):
        return lossless_conversion.table_from_arrow(pa.table(x))
    raise Error(f"A Python {type(x).__name__} cannot be passed to a script.")


def _polars_to_arrow(x: Any) -> Any:
    for column in x.get_columns() if hasattr(x, "get_columns") else [x]:
        if re.search("Int128|Object", str(column.dtype)):  # Arrow has no such types, and would receive raw bytes
            raise Error(f"The column '{column.name}': No script type holds values of type {column.dtype}.")
    return x.to_arrow()


def _from_pandas(frame: pd.DataFrame) -> Table:
    """Convert `frame` to a table. Its index becomes the leading columns, unless it is unnamed integers."""
    index = frame.index
    parts = list(frame.items())
    if any(name is not None for name in index.names) or index.inferred_type not in ("integer", "empty"):
        parts[:0] = pd.DataFrame(index=index).reset_index(allow_duplicates=True).items()
    elif len(index) and not index.hasnans and _FIRST_YEAR <= index.min() <= index.max() <= _LAST_YEAR:
        get_context().log("The frame's index has no name, so it was left out. If it holds years, use reset_index().")
    names = [_format_column_name(label) for label, _ in parts]
    columns = []
    for name, (_, series) in zip(names, parts, strict=True):
        with lossless_conversion.track_conversion(name):
            columns.append(_from_series(series))
    return Table(names, columns)


def _format_column_name(label: object) -> str:
    """Return `label` as a column name. Levels such as ("px", "max") are joined into the identifier px_max."""
    return "_".join(filter(None, map(str, label))) if isinstance(label, tuple) else str(label)


def _from_series(series: pd.Series) -> Column:
    if isinstance(series.array, pd.arrays.SparseArray):
        series = pd.Series(series.array.to_dense())
    if series.dtype == object:
        return _from_objects(np.where(series.isna().to_numpy(), np.array(None), series.to_numpy()))
    if isinstance(series.dtype, np.dtype):
        return _from_numpy(series.to_numpy(copy=True))
    if isinstance(series.dtype, pd.DatetimeTZDtype):
        lossless_conversion.record_timezone(series.dtype.tz)
        return lossless_conversion.from_times(series.dt.tz_convert(None).to_numpy())
    if isinstance(series.dtype, pd.CategoricalDtype) and series.cat.categories.inferred_type not in ("string", "empty"):
        return _from_series(pd.Series(series.cat.categories)).take(series.cat.codes.to_numpy(np.intp))
    try:
        return lossless_conversion.column_from_arrow(pa.array(series.copy()))
    except pa.ArrowException, UnicodeError:
        return _from_numpy(series.to_numpy(object))


def _from_objects(items: np.ndarray) -> Column:
    """Convert the object array `items`.

    Arrow is fast, but is used only if they have one class, since it would coerce them all to the type of the first.
    """
    classes = set(map(type, items)) - {type(None)}
    if classes and classes <= {list, np.ndarray}:
        with contextlib.suppress(Error, TypeError):
            return _from_lists(items)
    has_zones = classes & {dt.datetime, dt.time} and any(getattr(item, "tzinfo", None) for item in items)
    if len(classes) <= 1 and classes <= _ARROW_CONVERTIBLE_CLASSES and not has_zones:
        with contextlib.suppress(pa.ArrowException, ValueError, TypeError, OverflowError):
            return lossless_conversion.column_from_arrow(pa.array(items))
    return _from_numpy(items)


def _from_lists(items: np.ndarray) -> Column:
    rows = [row for row in items if row is not None]
    lengths = np.array([0 if row is None else len(row) for row in items])
    if len(dtypes := {getattr(row, "dtype", None) for row in rows}) == 1 and None not in dtypes and rows[0].ndim == 1:
        return lossless_conversion.build_array_vector(lambda: _from_series(pd.Series(np.concatenate(rows))), lengths)
    cells = np.fromiter(itertools.chain.from_iterable(rows), object)
    return lossless_conversion.build_array_vector(lambda: _from_series(pd.Series(cells, dtype=object)), lengths)
