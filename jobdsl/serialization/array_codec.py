"""Tree nodes for NumPy arrays, and for Arrow and Polars columns and tables."""

import importlib.util
import io
from collections.abc import Callable
from datetime import date
from typing import Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.serialization import pandas_types
from jobdsl.serialization.tree_codec import Reader, Writer, wrap_buffer


def write_node(writer: Writer, value: Any) -> list[Any] | None:
    """Return the tree node for `value`, or None if it must be pickled."""
    library = type(value).__module__.partition(".")[0]
    return {"numpy": _write_numpy, "pyarrow": _write_arrow, "polars": _write_polars}[library](writer, value)


def _write_numpy(writer: Writer, value: Any) -> list[Any] | None:
    if type(value) is np.ndarray and value.dtype == object:
        return _write_objects(writer, value)
    if (
        not (type(value) is np.ndarray or isinstance(value, np.generic))
        or value.dtype.hasobject
        or not value.dtype.itemsize
    ):
        return None
    descriptor = writer.encode(np.lib.format.dtype_to_descr(value.dtype))
    data = wrap_buffer(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return (
        ["numpy.array", descriptor, list(value.shape), data]
        if type(value) is np.ndarray
        else ["numpy.scalar", descriptor, data]
    )


def _write_objects(writer: Writer, value: np.ndarray) -> list[Any]:
    items = value.ravel()
    if not value.ndim or date not in set(map(type, items)):
        return ["numpy.objects", list(value.shape), writer.encode_all(items)]
    # Date columns are common and long, so they are stored as an array of ordinals.
    days = np.array([item.toordinal() if type(item) is date else 0 for item in items], np.int32)
    return ["numpy.dates", writer.encode(days.reshape(value.shape)), writer.encode_all(items[days == 0])]


def _read_dates(reader: Reader, ordinals: Any, others: list[Any]) -> np.ndarray:
    days = reader.decode(ordinals)
    items = (np.datetime64("0000-12-31") + days).astype(object)
    items[days == 0] = _read_objects(reader, [len(others)], others)
    return items


def _read_array(reader: Reader, descriptor: Any, shape: list[int], data: memoryview) -> np.ndarray:
    array = np.frombuffer(data, np.lib.format.descr_to_dtype(reader.decode(descriptor))).reshape(shape)
    return array if reader.as_view else array.copy()


def _read_objects(reader: Reader, shape: list[int], items: list[Any]) -> np.ndarray:
    return np.fromiter(reader.decode_all(items), object, len(items)).reshape(shape)


def _write_stream(kind: str, table: Any) -> list[Any] | None:
    import pyarrow as pa

    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
        stream.write(table)
    data = sink.getvalue()
    return [kind, wrap_buffer(memoryview(data))] if _is_readable(data) else None


def _is_readable(stream: Any) -> bool:
    """Return whether Arrow can read `stream`. It cannot read dictionaries of pandas intervals, or Polars-only types."""
    import pyarrow as pa

    try:
        pa.ipc.open_stream(pa.py_buffer(stream)).read_all()
    except pa.ArrowException, TypeError:
        return False
    return True


def _open_block(reader: Reader, data: memoryview) -> Any:
    # Arrow kernels need aligned memory, and a value should not keep the entire packed buffer alive.
    return open_stream(data if reader.as_view else bytes(data))


def open_stream(data: bytes | memoryview) -> Any:
    """Return a reader for the Arrow IPC stream `data`."""
    import pyarrow as pa

    stream = pa.ipc.open_stream(pa.py_buffer(data))
    return pa.ipc.open_stream(pa.py_buffer(data)) if pandas_types.register_extension_types(stream.schema) else stream


def _write_arrow(writer: Writer, value: Any) -> list[Any] | None:
    import pyarrow as pa

    if isinstance(value, pa.Table | pa.RecordBatch):
        return _write_stream("pyarrow.table" if isinstance(value, pa.Table) else "pyarrow.batch", value)
    if isinstance(value, pa.ChunkedArray):
        return _write_stream("pyarrow.chunks", pa.table([value], [""]))
    if isinstance(value, pa.Array):
        return _write_stream("pyarrow.array", pa.record_batch([value], [""]))
    return None


def _write_polars(writer: Writer, value: Any) -> list[Any] | None:
    import polars as pl

    if type(value) not in (pl.DataFrame, pl.Series):
        return None
    frame = value.to_frame() if isinstance(value, pl.Series) else value
    if object_columns := [name for name, dtype in frame.schema.items() if dtype == pl.Object]:
        raise Error(f"Polars cannot save the column '{object_columns[0]}', because it holds Python objects.")
    frame.write_ipc_stream(sink := io.BytesIO(), compat_level=pl.CompatLevel.oldest())
    data = sink.getbuffer()
    # Data that Arrow cannot read is also stored as Python values, so that displaying it never needs Polars.
    columns = None if _is_readable(data) else writer.encode(frame.to_dict(as_series=False))
    return ["polars.series" if isinstance(value, pl.Series) else "polars.frame", wrap_buffer(data), columns]


def _read_polars(reader: Reader, data: memoryview, columns: Any) -> Any:
    if reader.as_view and columns is not None:
        import pandas as pd

        return pd.DataFrame({name: pd.Series(items, dtype=object) for name, items in reader.decode(columns).items()})
    if reader.as_view:
        return _open_block(reader, data).read_all()
    if not importlib.util.find_spec("polars"):
        raise Error("The value holds a Polars frame. Install polars here, or save it with `jobdsl result --output`.")
    import polars as pl

    return pl.read_ipc_stream(io.BytesIO(data))


def _read_polars_series(reader: Reader, data: memoryview, columns: Any) -> Any:
    frame = _read_polars(reader, data, columns)
    if not reader.as_view:
        return frame.to_series()
    return frame.column(0) if columns is None else frame.iloc[:, 0]


READERS: dict[str, Callable[..., Any]] = {
    "numpy.array": _read_array,
    "numpy.scalar": lambda reader, descriptor, data: _read_array(reader, descriptor, [], data)[()],
    "numpy.objects": _read_objects,
    "numpy.dates": _read_dates,
    "pyarrow.table": lambda reader, data: _open_block(reader, data).read_all(),
    "pyarrow.batch": lambda reader, data: _open_block(reader, data).read_next_batch(),
    "pyarrow.chunks": lambda reader, data: _open_block(reader, data).read_all().column(0),
    "pyarrow.array": lambda reader, data: _open_block(reader, data).read_next_batch().column(0),
    "polars.frame": _read_polars,
    "polars.series": _read_polars_series,
}
