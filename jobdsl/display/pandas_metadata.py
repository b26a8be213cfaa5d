"""The `pandas` metadata of an exported Parquet file, from which pandas restores the index, labels and dtypes."""

import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

_RESTORABLE_LABEL_TYPES = ("string", "integer", "floating", "datetime64")
_INDEX_FIELD = "__index_level_0__"


def add_pandas_metadata(table: Any, dtypes: Sequence[Any], label_count: int, frame: pd.DataFrame | None) -> Any:
    """Return the Arrow `table` with the metadata that `pandas.read_parquet` needs to read it exactly.

    `dtypes` has the original dtype of each column, or None. If the table came from `frame`, its first `label_count`
    columns are the index.
    """
    columns = [_describe_column(*entry) for entry in zip(table.column_names, table.columns, dtypes, strict=True)]
    metadata: dict[str, Any] = {"index_columns": [], "column_indexes": [], "pandas_version": pd.__version__}
    # In an index, pandas converts integers with nulls to float64 whatever the metadata, so they stay a column.
    if frame is not None and not any(map(_has_null_integers, table.columns[:label_count])):
        metadata["index_columns"] = table.column_names[:label_count]
        for column, name in zip(columns[:label_count], frame.index.names, strict=False):
            column["name"] = name if isinstance(name, str | int | None) else column["name"]
        if _has_restorable_labels(frame.columns):
            label_metadata: Any = pa.Schema.from_pandas(pd.DataFrame(columns=frame.columns)).pandas_metadata
            metadata["column_indexes"] = label_metadata["column_indexes"]
            for column, description in zip(columns[label_count:], label_metadata["columns"], strict=False):
                column["name"] = description["name"]
        # Reordered row positions are not displayed, but they are part of the frame.
        if not label_count and not frame.index.equals(pd.RangeIndex(len(frame))):
            table = table.append_column(_INDEX_FIELD, pa.array(frame.index))
            columns.append(_describe_column(_INDEX_FIELD, table[_INDEX_FIELD], frame.index.dtype) | {"name": None})
            metadata["index_columns"] = [_INDEX_FIELD]
    return table.replace_schema_metadata({"pandas": json.dumps(metadata | {"columns": columns})})


def _describe_column(name: str, array: Any, dtype: Any) -> dict[str, Any]:
    numpy_type = "object"
    if hasattr(dtype, "__from_arrow__") and _is_parsable(dtype):
        numpy_type = str(dtype)
    elif _has_null_integers(array):
        # By default, pandas converts integers with nulls to float64.
        numpy_type = str(_get_value_type(array)).replace("uint", "UInt").replace("int", "Int")
    return {"name": name, "field_name": name, "pandas_type": "object", "numpy_type": numpy_type, "metadata": None}


def _get_value_type(array: Any) -> Any:
    return array.type.value_type if pa.types.is_dictionary(array.type) else array.type


def _has_null_integers(array: Any) -> bool:
    return bool(array.null_count and pa.types.is_integer(_get_value_type(array)))


def _is_parsable(dtype: Any) -> bool:
    """Return whether pandas can rebuild `dtype` from its name. Otherwise the name would make the file unreadable."""
    try:
        pd.api.types.pandas_dtype(str(dtype))
    except TypeError, ValueError, NotImplementedError:
        return False
    return True


def _has_restorable_labels(labels: pd.Index) -> bool:
    levels = [labels.get_level_values(level) for level in range(labels.nlevels)]
    return labels.is_unique and all(
        level.inferred_type in _RESTORABLE_LABEL_TYPES and not level.hasnans and isinstance(level.name, str | None)
        for level in levels
    )
