"""Registration of pandas' Arrow extension types, without which Arrow reads periods and intervals as raw numbers."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import pyarrow as pa


def register_extension_types(schema: pa.Schema) -> bool:
    """Register the types if `schema` was read without them. Return True if the data must be read again."""
    if is_needed := "ARROW:extension:name: 'pandas." in schema.to_string(show_schema_metadata=False):
        importlib.import_module("pandas.core.arrays.arrow.extension_types")
    return is_needed
