"""Tree nodes for pandas frames, series, indexes, arrays and scalars.

Each is decomposed into its underlying arrays. Arrow's conversion would turn lists into arrays, mixed numbers into
floats and column names into strings, and would drop an index's frequency.
"""

import contextlib
import datetime as dt
import importlib
import importlib.util
from collections.abc import Callable
from typing import Any, Literal, cast
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from jobdsl.serialization.tree_codec import Opaque, Reader, Writer

_MASKED_ARRAY_CLASSES = {"b": pd.arrays.BooleanArray, "f": pd.arrays.FloatingArray} | dict.fromkeys(
    "iu", pd.arrays.IntegerArray
)
_INDEX_CLASSES = (pd.Index, pd.DatetimeIndex, pd.TimedeltaIndex, pd.PeriodIndex, pd.CategoricalIndex, pd.IntervalIndex)


def write_node(writer: Writer, value: Any) -> list[Any] | None:
    """Return the tree node for `value`, or None if it must be pickled."""
    if isinstance(value, pd.arrays.ArrowExtensionArray | pd.arrays.StringArray):
        return _write_arrow_backed(writer, value)
    kind, *parts = _split_value(value) or [None]
    return None if kind is None else [f"pandas.{kind}", *writer.encode_all(parts)]


def get_backing_array(value: pd.Series | pd.Index) -> Any:
    """Return the NumPy or pandas array that backs `value`, a series or an index."""
    return value.to_numpy() if isinstance(value.dtype, np.dtype) else value.array


def _split_value(value: Any) -> list[Any] | None:
    cls = type(value)
    if cls is pd.DataFrame:
        columns = [get_backing_array(column) for _, column in value.items()]
        return ["frame", columns, value.index, value.columns, value.attrs, value.flags.allows_duplicate_labels]
    if cls is pd.Series:
        return [
            "series",
            get_backing_array(value),
            value.index,
            value.name,
            value.attrs,
            value.flags.allows_duplicate_labels,
        ]
    if cls is pd.RangeIndex:
        return ["range", value.start, value.stop, value.step, value.name]
    if cls is pd.MultiIndex:
        return ["levels", list(value.levels), [np.asarray(codes) for codes in value.codes], list(value.names)]
    if cls in _INDEX_CLASSES:
        return [
            "index",
            get_backing_array(value),
            value.name,
            value.freq if cls in (pd.DatetimeIndex, pd.TimedeltaIndex) else None,
        ]
    return _split_array(value) if isinstance(value, pd.api.extensions.ExtensionArray) else _split_scalar(value)


def _split_array(value: Any) -> list[Any] | None:
    cls = type(value)
    if cls in _MASKED_ARRAY_CLASSES.values():
        return [
            "masked",
            value.to_numpy(value.dtype.numpy_dtype, na_value=value.dtype.numpy_dtype.type(0)),
            value.isna(),
        ]
    if cls is pd.Categorical:
        return ["categorical", value.codes, value.categories, value.ordered]
    if cls is pd.arrays.DatetimeArray and value.tz is not None:
        return ["instants", value.tz_convert(None).to_numpy(), *_split_timezone(value.tz)]
    if cls in (pd.arrays.DatetimeArray, pd.arrays.TimedeltaArray):
        return ["times", value.to_numpy()]
    if cls is pd.arrays.PeriodArray:
        return ["periods", value.asi8, value.dtype.name]
    if cls is pd.arrays.IntervalArray:
        return ["intervals", value.left, value.right, value.closed]
    if cls is pd.arrays.SparseArray and (pd.notna(value.fill_value) or value.sp_values.dtype.kind == "f"):
        return [
            "sparse",
            value.sp_values,
            value.sp_index.to_int_index().indices,
            len(value),
            value.fill_value,
            value.kind,
        ]
    return None


def _split_scalar(value: Any) -> list[Any] | None:
    if value is pd.NA or value is pd.NaT:
        return ["NA" if value is pd.NA else "NaT"]
    if type(value) is pd.Timestamp:
        return ["timestamp", value.asm8, *_split_timezone(value.tz)]
    if type(value) is pd.Timedelta:
        return ["timedelta", value.asm8]
    if type(value) is pd.Period:
        return ["period", value.ordinal, pd.PeriodDtype(value.freqstr).name]
    if type(value) is pd.Interval:
        return ["interval", value.left, value.right, value.closed]
    if isinstance(value, pd.offsets.BaseOffset):
        with contextlib.suppress(ValueError):
            if to_offset(value.freqstr) == value:
                return ["frequency", value.freqstr]
    return None


def _split_timezone(zone: Any) -> list[Any]:
    """Return `[zone, None]`, or `[None, name]` for a pytz zone, so that reading it needs neither pytz nor pickle."""
    name = getattr(zone, "zone", None) if type(zone).__module__.startswith("pytz") else None
    return [None, name] if name else [zone, None]


def _build_timezone(zone: Any, pytz_name: str | None) -> Any:
    if pytz_name:
        has_pytz = importlib.util.find_spec("pytz")
        return importlib.import_module("pytz").timezone(pytz_name) if has_pytz else ZoneInfo(pytz_name)
    return dt.UTC if isinstance(zone, Opaque) else zone


def _write_arrow_backed(writer: Writer, value: Any) -> list[Any]:
    if not isinstance(value.dtype, pd.StringDtype):
        return ["pandas.arrow", writer.encode(value.__arrow_array__())]
    # Python strings may contain lone surrogates, which Arrow rejects.
    strings = value.to_numpy(object, na_value=None) if value.dtype.storage == "python" else value.__arrow_array__()
    return ["pandas.text", *writer.encode_all([strings, value.dtype.storage, value.dtype.na_value is pd.NA])]


def _build_string_array(strings: Any, storage: Literal["python", "pyarrow", "pyarrow_numpy"], has_na: bool) -> Any:
    # Values stored by pandas 2 use the storage name "pyarrow_numpy" for Arrow strings whose null is NaN.
    dtype = pd.StringDtype("python" if storage == "python" else "pyarrow", pd.NA if has_na else np.nan)
    return pd.array(strings, dtype)


def _unwrap_opaque(values: Any) -> Any:
    """Return `values`, or the stored elements of a pickled third-party array if `values` is an `Opaque`."""
    return np.fromiter(values.contents, object) if isinstance(values, Opaque) else values


def _build_series(values: Any, index: pd.Index | None = None) -> pd.Series:
    values = _unwrap_opaque(values)
    return pd.Series(values, index, values.dtype, copy=False)  # Without a dtype, pandas would infer one for objects.


def _set_metadata(value: Any, attrs: dict[Any, Any], allows_duplicates: bool) -> Any:
    value.attrs = attrs
    value.flags.allows_duplicate_labels = allows_duplicates
    return value


def _read_frame(reader: Reader, *parts: Any) -> pd.DataFrame:
    columns, index, names, *metadata = reader.decode_all(parts)
    # Copying consolidates the columns of each dtype into one block, as in a frame built by pandas.
    frame = pd.DataFrame(
        dict(enumerate(map(_build_series, columns))), pd.RangeIndex(len(index)), copy=not reader.as_view
    )
    frame.index = index
    frame.columns = names
    return _set_metadata(frame, *metadata)


def _build_named_series(values: Any, index: pd.Index, name: Any, *metadata: Any) -> pd.Series:
    series = _build_series(values, index)
    series.name = name
    return _set_metadata(series, *metadata)


def _build_index(values: Any, name: Any, frequency: Any) -> pd.Index:
    values = _unwrap_opaque(values)
    index = pd.Index(values, values.dtype, copy=False, name=name, tupleize_cols=False)
    if frequency is not None and not isinstance(frequency, Opaque):
        with contextlib.suppress(ValueError):  # An index can keep a frequency that its values no longer match.
            cast(Any, index).freq = frequency
    return index


def _build_datetime_array(times: np.ndarray, *zone: Any) -> Any:
    return pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(_build_timezone(*zone)).array


def _build_timestamp(time: np.datetime64, *zone_parts: Any) -> pd.Timestamp:
    zone = _build_timezone(*zone_parts)
    return pd.Timestamp(time) if zone is None else pd.Timestamp(time).tz_localize("UTC").tz_convert(zone)


def _build_sparse_array(
    values: np.ndarray, indices: np.ndarray, size: int, fill_value: Any, kind: Literal["integer", "block"]
) -> Any:
    dense = np.full(size, fill_value, values.dtype)
    dense[indices] = values
    return pd.arrays.SparseArray(dense, dtype=pd.SparseDtype(values.dtype, fill_value), kind=kind)


_BUILDERS: dict[str, Callable[..., Any]] = {
    "series": _build_named_series,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": lambda levels, codes, names: pd.MultiIndex(levels, codes, names=names),
    "index": _build_index,
    "masked": lambda values, nulls: _MASKED_ARRAY_CLASSES[values.dtype.kind](values, nulls),
    "categorical": lambda codes, labels, ordered: pd.Categorical.from_codes(codes, labels, ordered),
    "instants": _build_datetime_array,
    "times": lambda times: pd.Index(times).array,
    "periods": lambda ordinals, name: pd.arrays.PeriodArray(ordinals, pd.PeriodDtype(name)),
    "intervals": pd.arrays.IntervalArray.from_arrays,
    "sparse": _build_sparse_array,
    "text": _build_string_array,
    "arrow": lambda chunks: (
        _unwrap_opaque(chunks) if isinstance(chunks, Opaque) else pd.arrays.ArrowExtensionArray(chunks)
    ),
    "NA": lambda: pd.NA,
    "NaT": lambda: pd.NaT,
    "timestamp": _build_timestamp,
    "timedelta": pd.Timedelta,
    "period": lambda ordinal, name: pd.Period(ordinal=ordinal, freq=name.removeprefix("period[").removesuffix("]")),
    "interval": pd.Interval,
    "frequency": to_offset,
}


def _make_reader(build: Callable[..., Any]) -> Callable[..., Any]:
    return lambda reader, *parts: build(*reader.decode_all(parts))


READERS = {f"pandas.{kind}": _make_reader(build) for kind, build in _BUILDERS.items()} | {"pandas.frame": _read_frame}
