"""Serialization of arguments, results and payloads. The first byte is a format tag; see docs/formats.md.

`tree_codec`, `array_codec` and `pandas_codec` encode Python values. `values` is imported only for a script value, so
that primitive values do not need NumPy.
"""

import io
from collections.abc import Callable
from datetime import date
from typing import Any, NamedTuple

import msgspec

from jobdsl import pickling
from jobdsl.errors import Error
from jobdsl.serialization import tree_codec

_MSGPACK_TAG, _DATE_TAG, _TREE_TAG, _SCRIPT_TAG, _PICKLE_TAG = (bytes([tag]) for tag in b"JDVSP")
# Only release 0.1.0 wrote these.
_MAPPING_TAG, _FRAME_TAG, _ARRAY_TAG = (bytes([tag]) for tag in b"MFN")


class TextParameter(NamedTuple):
    """A parameter entered as `text`.

    Its value is `inferred_value`, unless the function's default implies another type.
    """

    text: str
    inferred_value: Any


def pack(value: Any) -> bytes:
    """Serialize the Python `value`. Only parts that no open format can round-trip are pickled."""
    return _pack_value(value, describe=False)


def pack_result(value: Any) -> bytes:
    """Pack `value` like `pack`, with a preview of each pickled part, so that it can be displayed without unpickling."""
    return _pack_value(value, describe=True)


def pack_script(value: Any) -> bytes:
    """Serialize the script `value`."""
    from jobdsl.values.codec import encode

    return _SCRIPT_TAG + encode(value)


def is_script(packed: bytes | memoryview) -> bool:
    """Return whether `packed` is a script value."""
    return packed[:1] == _SCRIPT_TAG


def is_pickled(packed: bytes) -> bool:
    """Return whether `packed` contains a pickle, so that unpacking it would run code."""
    tag = packed[:1]
    data = memoryview(packed)[1:]
    if tag == _MAPPING_TAG:
        return any(map(is_pickled, msgspec.msgpack.decode(data).values()))
    return tree_codec.has_pickles(data) if tag == _TREE_TAG else tag == _PICKLE_TAG


def format_packed(packed: bytes) -> str:
    """Format `packed` as the console of its language does. A result's pickled parts use their stored previews."""
    if is_script(packed):
        from jobdsl.values import to_text

        return to_text(unpack_script(packed))
    value = _decode_value(memoryview(packed), unpack, None) if packed[:1] == _TREE_TAG else unpack(packed)
    return "" if value is None else str(value)


def unpack(packed: bytes) -> Any:
    """Deserialize `packed` to a Python value."""
    if is_script(packed):
        from jobdsl.values import to_python

        return to_python(unpack_script(packed))
    return _decode_value(memoryview(packed), unpack, _unpickle)


def peek(packed: bytes | memoryview) -> Any:
    """Deserialize `packed` with an `Opaque` for each pickled part. Arrays are read-only views of `packed`."""
    return _decode_value(memoryview(packed), peek, unpickle=None, as_view=True)


def unpack_script(packed: bytes) -> Any:
    """Deserialize `packed` to a script value."""
    from jobdsl.values import codec, from_python

    return codec.decode(packed[1:]) if is_script(packed) else from_python(unpack(packed))


def _pack_value(value: Any, describe: bool) -> bytes:
    try:
        if _is_msgpack_native(value, depth=0):
            return _MSGPACK_TAG + msgspec.msgpack.encode(value)
        if type(value) is date:
            return _DATE_TAG + msgspec.msgpack.encode(value)
        return tree_codec.encode_tree(value, _TREE_TAG, describe)
    except Exception as error:
        raise Error(f"A value of type {type(value).__name__} cannot be stored: {error}") from error


def _is_msgpack_native(value: Any, depth: int) -> bool:
    if type(value) is list:
        return depth < tree_codec.MAX_DEPTH and all(_is_msgpack_native(item, depth + 1) for item in value)
    if type(value) is dict:
        return all(type(key) is str for key in value) and _is_msgpack_native([*value, *value.values()], depth)
    return tree_codec.is_atom(value)


def _decode_value(
    packed: memoryview, read_item: Callable[[bytes], Any], unpickle: Callable[[Any], Any] | None, as_view: bool = False
) -> Any:
    tag = bytes(packed[:1])
    data = packed[1:]
    try:
        if tag == _MSGPACK_TAG:
            return msgspec.msgpack.decode(data)
        if tag == _DATE_TAG:
            return msgspec.msgpack.decode(data, type=date)
        if tag == _TREE_TAG:
            return tree_codec.decode_tree(data, unpickle, as_view)
        if tag == _PICKLE_TAG:
            return unpickle(data) if unpickle else tree_codec.Opaque("object")
        if tag == _MAPPING_TAG:
            return {key: read_item(item) for key, item in msgspec.msgpack.decode(data).items()}
        if tag == _FRAME_TAG:
            from jobdsl.serialization.array_codec import open_stream

            return open_stream(data).read_pandas()
        if tag == _ARRAY_TAG:
            import numpy as np

            array = np.load(io.BytesIO(data))
            return array if array.ndim else array[()]
    except Error:
        raise
    except Exception as error:
        raise Error(f"The stored value cannot be read: {type(error).__name__}: {error}") from error
    raise Error(f"This is not a stored value, or a newer jobdsl wrote it: unknown format tag {tag!r}.")


def _unpickle(data: Any) -> Any:
    try:
        return pickling.loads(bytes(data))
    except Exception as error:
        raise Error(f"The stored Python value cannot be loaded here: {type(error).__name__}: {error}") from error
