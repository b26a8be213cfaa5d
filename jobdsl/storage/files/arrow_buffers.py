"""Direct access to the buffers of Arrow string arrays."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.lazy import import_lazily

if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = import_lazily("pyarrow")

# An Arrow array whose element type is known only at run time.
type AnyArray = pa.Array[Any]


def get_string_buffers(strings: AnyArray) -> tuple[np.ndarray, np.ndarray]:
    """Return the `len(strings) + 1` offsets of `strings` and the UTF-8 bytes that they index, without copying."""
    _, offset_buffer, data = strings.buffers()
    offset_type = np.int64 if pa.types.is_large_string(strings.type) else np.int32
    offsets = np.frombuffer(offset_buffer or b"", offset_type)[strings.offset :][: len(strings) + 1]
    return offsets, np.frombuffer(data or b"", np.uint8)[: offsets[-1]]


def replace_string_data(strings: AnyArray, data: np.ndarray | bytes) -> AnyArray:
    """Return an array with the offsets and nulls of `strings` and the bytes of `data`."""
    buffers = [*strings.buffers()[:2], pa.py_buffer(data)]
    return pa.Array.from_buffers(strings.type, len(strings), buffers, offset=strings.offset)
