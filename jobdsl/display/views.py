"""Displayable views of packed values, loaded without running code, for `jobdsl result`, mail and the dashboard."""

import base64
import datetime as dt
import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from jobdsl.display.cells import format_value, to_cell, to_cells
from jobdsl.display.tables import TableView
from jobdsl.serialization import is_script, peek
from jobdsl.serialization.tree_codec import Opaque

__all__ = ["Opaque", "TableView", "find_tables", "format_value", "iter_parts", "load_view", "to_json_value"]

KeyPath = tuple[str, ...]


def load_view(packed: bytes | memoryview) -> Any:
    """Decode `packed` to Python values, with a `TableView` for each table or vector and an `Opaque` for each pickle.

    Columns stay in `packed`, which may be a memory-mapped file, until their rows are read.
    """
    if is_script(packed):
        from jobdsl.display.scripts import load_script_view

        return load_script_view(memoryview(packed)[1:])
    return _to_view(peek(packed))


def iter_parts(value: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, TableView | Opaque]]:
    """Yield each table and pickled object in `value` with its key path, prefixed by `path`."""
    if isinstance(value, TableView | Opaque):
        yield path, value
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if isinstance(item, TableView | Opaque | dict | list | tuple):
                yield from iter_parts(item, (*path, format_value(key)))


def find_tables(value: Any) -> list[tuple[KeyPath, TableView]]:
    """Return each table in `value` with its key path."""
    return [(path, part) for path, part in iter_parts(value) if isinstance(part, TableView)]


def to_json_value(value: Any) -> Any:
    """Convert `value`, from `load_view`, to JSON types. Any other scalar becomes a string with full precision."""
    if value is None or type(value) in (bool, int):
        return value
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="backslashreplace").decode()
    if isinstance(value, np.float32 | np.float16):
        value = value.item()
    if type(value) is float:
        if math.isinf(value):
            return "Infinity" if value > 0 else "-Infinity"
        return None if math.isnan(value) else value
    if isinstance(value, TableView):
        rows = [list(map(to_json_value, row)) for row in value.get_rows()]
        if value.form == "table":
            names = list(map(to_json_value, value.names))
            return [dict(zip(names, row, strict=True)) for row in rows]
        return rows if value.form == "matrix" else [cell for (cell,) in rows]
    if isinstance(value, dict):
        json_object = {_to_json_key(key): to_json_value(item) for key, item in value.items()}
        # Keys such as 1 and "1" would collide, so such a dictionary becomes a list of pairs.
        return (
            json_object
            if len(json_object) == len(value)
            else [list(map(to_json_value, pair)) for pair in value.items()]
        )
    if isinstance(value, np.ndarray):
        return list(map(to_json_value, to_cells(value) if value.ndim == 1 else value))
    if isinstance(value, list | tuple | set | frozenset):
        return list(map(to_json_value, value))
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, dt.date | dt.time) else format_value(value)


def _to_json_key(key: Any) -> str:
    if isinstance(key, dt.date | dt.time):
        return key.isoformat()
    return "None" if key is None else str(to_json_value(format_value(key)))


def _to_view(value: Any) -> Any:
    if type(value) in (str, int, float):
        return value
    if isinstance(value, np.floating) and np.isnan(value):
        return math.nan
    if isinstance(value, dict):
        return {key: _to_view(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_to_view, value))
    if isinstance(value, set | frozenset):
        return type(value)(map(to_cell, value))
    if isinstance(value, Opaque) and value.contents is not None:
        contents = _to_view(value.contents)
        if isinstance(contents, TableView):
            contents.html = value.media.get("text/html", "")
        return contents
    if isinstance(value, np.ndarray):
        return _to_array_view(value)
    if (pd := sys.modules.get("pandas")) and isinstance(value, pd.DataFrame | pd.Series | pd.Index):
        return _to_pandas_view(value)
    if pd and isinstance(value, pd.api.extensions.ExtensionArray):
        return _to_vector_view(value)
    if (pa := sys.modules.get("pyarrow")) and isinstance(value, pa.Table | pa.RecordBatch):
        return TableView(value.schema.names, value.columns, value.num_rows)
    return _to_vector_view(value) if pa and isinstance(value, pa.Array | pa.ChunkedArray) else to_cell(value)


def _to_vector_view(column: Any, name: str = "value") -> TableView:
    return TableView([name], [column], len(column), form="vector", to_view=_to_view)


def _to_array_view(array: np.ndarray) -> Any:
    if array.ndim == 1 and array.dtype.names:
        return TableView(array.dtype.names, [array[name] for name in array.dtype.names], len(array))
    if array.ndim == 2:
        return TableView(
            list(map(str, range(array.shape[1]))), list(array.T), len(array), form="matrix", to_view=_to_view
        )
    if array.ndim == 0:
        return _to_view(array[()])
    return _to_vector_view(array) if array.ndim == 1 else array


def _to_pandas_view(value: Any) -> TableView:
    import pandas as pd

    from jobdsl.serialization.pandas_codec import get_backing_array

    if isinstance(value, pd.Index):
        if isinstance(value, pd.MultiIndex) and value.nlevels > 1:
            value = value.to_frame(index=False, allow_duplicates=True)
        else:
            value = pd.Series(value, dtype=value.dtype)
    index = value.index
    levels = [index.get_level_values(level) for level in range(index.nlevels)] if _has_labels(value) else []
    default_names = ["index"] if len(levels) == 1 else [f"level_{level}" for level in range(len(levels))]
    labels = [
        default_names[position] if level.name is None else _format_column_name(level.name)
        for position, level in enumerate(levels)
    ]
    if isinstance(value, pd.Series):
        names = ["value" if value.name is None else _format_column_name(value.name)]
        columns = [value]
    else:
        names = list(map(_format_column_name, value.columns))
        columns = [column for _, column in value.items()]
    if isinstance(value, pd.Series) and not levels:
        return _to_vector_view(get_backing_array(value), names[0])
    arrays = list(map(get_backing_array, [*levels, *columns]))
    table = TableView([*labels, *names], arrays, len(value), len(levels), to_view=_to_view)
    table.frame = value.to_frame(names[0]) if isinstance(value, pd.Series) else value
    return table


def _has_labels(value: Any) -> bool:
    """Return whether to display the index of `value`, a Series or DataFrame.

    In a DataFrame, unnamed integers below the row count are only row positions. Larger ones may be years or IDs. In a
    Series, every index but the default one identifies the values.
    """
    import pandas as pd

    index = value.index
    if any(name is not None for name in index.names) or index.nlevels > 1:
        return True
    if index.inferred_type not in ("integer", "empty") or index.hasnans:
        return True
    if isinstance(value, pd.Series) and len(index):
        return not (isinstance(index, pd.RangeIndex) and index.equals(pd.RangeIndex(len(index))))
    return bool(len(index) and not (index.min() >= 0 and index.max() < len(index)))


def _format_column_name(name: Any) -> str:
    """Format the column `name`, joining the levels of a tuple: ("px", "mean") becomes px.mean."""
    if isinstance(name, tuple):
        return ".".join(filter(None, map(_format_column_name, name)))
    return format_value(name).removesuffix(" 00:00:00") if isinstance(name, dt.datetime) else format_value(name)
