"""Conversion of NumPy, pandas and Arrow columns to exact Python values, and of those values to strings."""

import datetime as dt
import sys
from typing import Any

import numpy as np

_TIME_UNITS: tuple[Any, ...] = ("D", "s", "ms", "us")


def to_cells(column: Any) -> list[Any]:
    """Return the elements of `column`, a list or a NumPy, pandas or Arrow array. Null, NaN and NaT become None."""
    if hasattr(column, "to_pylist"):
        items = _convert_arrow_column(column)
    elif isinstance(column, np.ndarray) and column.dtype.kind in "mM":
        items = list(map(_from_numpy_time, column))
    elif hasattr(getattr(column, "dtype", None), "pyarrow_dtype"):
        items = _convert_arrow_column(column.__arrow_array__())
    elif hasattr(column, "categories"):  # `tolist` would convert integers to floats if there is a null.
        labels = [*to_cells(column.categories.array), None]
        items = [labels[code] for code in column.codes.tolist()]
    else:
        items = column if isinstance(column, list) else column.tolist()
    return [item if type(item) in (str, int) else to_cell(item) for item in items]


def to_cell(value: Any) -> Any:
    """Convert the NumPy scalar `value` to a native Python value where that is lossless. Any null becomes None."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _from_numpy_time(value)
    # As a Python float, the float32 0.1 would print with 17 digits.
    if isinstance(value, np.generic) and not isinstance(value, np.float32 | np.float16):
        value = value.item()
    if type(value) is float or isinstance(value, np.floating):
        return None if value != value else value
    pandas = sys.modules.get("pandas")
    return None if pandas and (value is pandas.NA or value is pandas.NaT) else value


def format_value(value: Any) -> str:
    """Format `value` with full precision. Null becomes the empty string."""
    if type(value) is str:
        return value
    if isinstance(value, list | tuple | set | frozenset | dict):
        return _format_nested(value)
    if isinstance(value, np.ndarray):
        return _format_nested(value.tolist() if value.ndim != 1 else to_cells(value))
    return "" if value is None else str(value)


def _format_nested(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{{', '.join(f'{_format_nested(key)}: {_format_nested(item)}' for key, item in value.items())}}}"
    if isinstance(value, list | tuple | set | frozenset):
        opening, closing = "{}"
        if isinstance(value, list):
            opening, closing = "[]"
        elif isinstance(value, tuple):
            opening, closing = "()"
        return f"{opening}{', '.join(map(_format_nested, value))}{closing}"
    return repr(value) if value is None or type(value) is str else format_value(value)


def find_coarsest_unit(times: np.ndarray) -> Any:
    """Return the coarsest of the units D, s, ms and us that represents all `times` exactly, or else their own unit."""
    native_unit: Any = np.datetime_data(times.dtype)[0]
    if native_unit in ("Y", "M"):
        return native_unit
    counts = times[~np.isnat(times)].view(np.int64)
    tick = np.timedelta64(1, native_unit)
    for unit in _TIME_UNITS:
        if not (counts % max(int(np.timedelta64(1, unit) // tick), 1)).any():
            return unit
    return native_unit


def _from_numpy_time(value: np.datetime64 | np.timedelta64) -> Any:
    """Convert `value` to a `datetime` type, unless it needs nanoseconds or a year after 9999."""
    if np.isnat(value):
        return None
    unit = np.datetime_data(value.dtype)[0]
    if unit == "ns" and not int(value.view(np.int64)) % 1000:
        value = value.astype(f"{value.dtype.kind}8[us]")
    return item if unit not in ("Y", "M") and isinstance(item := value.item(), dt.date | dt.timedelta) else value


def _convert_arrow_column(column: Any) -> list[Any]:
    import pyarrow as pa
    import pyarrow.compute as pc

    if isinstance(column, pa.ChunkedArray):
        return [item for chunk in column.chunks for item in _convert_arrow_column(chunk)]
    types = pa.types
    arrow_type = column.type
    if getattr(arrow_type, "extension_name", "").startswith("pandas."):  # Its scalars are raw integers.
        return to_cells(arrow_type.to_pandas_dtype().__from_arrow__(column))
    if types.is_dictionary(arrow_type):
        return _convert_arrow_column(column.dictionary_decode())
    if types.is_timestamp(arrow_type) or types.is_date(arrow_type) or types.is_duration(arrow_type):
        return _convert_arrow_times(column)
    if types.is_time(arrow_type) and arrow_type.unit == "ns":
        strings = column.cast(pa.string()).to_pylist()
        return [dt.time.fromisoformat(text[:-3]) if text and text.endswith("000") else text for text in strings]
    if types.is_list(arrow_type) or types.is_large_list(arrow_type) or types.is_fixed_size_list(arrow_type):
        items = iter(_convert_arrow_column(column.flatten()))
        lengths = pc.list_value_length(column).to_pylist()
        return [None if length is None else [next(items) for _ in range(length)] for length in lengths]
    if types.is_struct(arrow_type) and arrow_type.num_fields:
        names = [field.name for field in arrow_type]
        rows = zip(*map(_convert_arrow_column, column.flatten()), strict=True)
        validity = column.is_valid().to_pylist()
        return [
            dict(zip(names, row, strict=True)) if is_valid else None
            for row, is_valid in zip(rows, validity, strict=True)
        ]
    return list(column.to_pylist())


def _convert_arrow_times(column: Any) -> list[Any]:
    import pyarrow as pa

    if pa.types.is_date64(column.type):
        column = column.view(pa.timestamp("ms"))
    if getattr(column.type, "tz", None):
        try:
            return list(column.to_pylist())
        except OverflowError, ValueError:  # The year is outside the range of Python's time zone rules.
            return [None if np.isnat(time) else f"{time}Z" for time in column.to_numpy(zero_copy_only=False)]
    return list(map(_from_numpy_time, column.to_numpy(zero_copy_only=False)))
