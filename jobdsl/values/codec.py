"""Serialization of values, in a format that never executes code and does not depend on the Python version.

docs/values-format.md describes it.
"""

import importlib
import json
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.base import Column, typestr
from jobdsl.values.casts import as_vector
from jobdsl.values.functions import DEFAULT, PINNED, Function, Partial
from jobdsl.values.mappings import Dictionary, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import INT_MAX, Duration, Scalar, get_raw, get_value_type, is_null, make_null, make_scalar
from jobdsl.values.sequences import ArrayVector, Pair, Tuple
from jobdsl.values.tables import Table
from jobdsl.values.types import DOUBLE, LONG, Value, resolve_type
from jobdsl.values.vectors import Vector, make_symbol_vector

MAGIC = b"JDSLV1"
_HEADER = struct.Struct("<6sQ")

_extensions: dict[str, tuple[type, Callable[[Any], Value], Callable[[Any], Value]]] = {}
# The module that registers each tag, since a value may be decoded before that module is imported.
_REGISTERED_BY = {
    **dict.fromkeys(["function", "script", "code", "adverb"], "jobdsl.lang"),
    "builtin": "jobdsl.values.registry",
    "database": "jobdsl.storage.tables.database",
    "stored table": "jobdsl.storage.tables.database",
    "shared table": "jobdsl.storage.tables.shared",
}


def register(tag: str, cls: type, dump: Callable[[Any], Value], load: Callable[[Any], Value]) -> None:
    """Register the class `cls` under `tag`.

    `dump` converts an instance to an encodable value, and `load` reverses it.
    """
    _extensions[tag] = cls, dump, load


def encode(value: Value) -> bytes:
    """Serialize `value`. A stored table is encoded by name, and a function as its source."""
    writer = _Writer()
    try:
        header = json.dumps(writer.encode_node(value), separators=(",", ":"), allow_nan=False).encode()
    except RecursionError:
        raise Error("The value is nested too deeply to be stored.") from None
    return b"".join([_HEADER.pack(MAGIC, len(header)), header, *writer.blocks])


def decode(data: bytes) -> Value:
    """Deserialize `data`, which `encode` returned. Raise `Error` if it is corrupt."""
    return _decode_with(data, lambda header, blocks: _Reader(blocks).read_value(header))


def decode_for_display(data: memoryview) -> Value:
    """Deserialize `data` for display: functions and handles become names, and vectors are read-only views."""
    return _decode_with(data, lambda header, blocks: _DisplayReader(blocks).read_value(header))


def _decode_with(data: bytes | memoryview, read: Callable[[Any, memoryview], Any]) -> Any:
    try:
        magic, length = _HEADER.unpack_from(data)
        if magic != MAGIC:
            raise Error("This is not a stored value, or a newer jobdsl wrote it.")
        end = _HEADER.size + length
        return read(json.loads(bytes(data[_HEADER.size : end])), memoryview(data)[end:])
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError, struct.error) as error:
        raise Error(f"The stored value is damaged ({error}).") from None


class _Writer:
    def __init__(self) -> None:
        self.blocks: list[Any] = []
        self.size = 0

    def write_block(self, array: np.ndarray) -> list[int]:
        extent = [self.size, len(array)]
        self.blocks.append(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).data)
        self.size += array.nbytes
        return extent

    def encode_nodes(self, *values: Value) -> list[Any]:
        return [self.encode_node(value) for value in values]

    def encode_node(self, x: Value) -> Any:
        if x is None or type(x) in (bool, int, str) or (type(x) is float and not is_null(x)):
            return x
        if isinstance(x, Scalar | float | str):
            return ["scalar", get_value_type(x).name, None if is_null(x) else get_raw(x)]
        if isinstance(x, Duration):
            return ["duration", str(x)]
        if isinstance(x, Vector) and x.type.dtype.kind == "O":
            codes, strings = x.dictionary_encode()
            if len(strings) > len(codes) + 1:
                codes, strings = Vector(x.type, x.data).dictionary_encode()
            return ["text", x.type.name, strings.tolist(), self.write_block(codes)]
        if isinstance(x, Vector):
            return ["vector", x.type.name, self.write_block(x.data)]
        if isinstance(x, Tuple):
            return ["tuple", x.columnar, *self.encode_nodes(*x)]
        if isinstance(x, ArrayVector):
            return ["arrays", self.encode_node(x.values), self.write_block(x.offsets)]
        if isinstance(x, Pair):
            return ["pair", *self.encode_nodes(*x)]
        if isinstance(x, Matrix):
            return ["matrix", *self.encode_nodes(x.values, x.rows, x.cols, x.row_labels, x.col_labels, x.indexed)]
        if isinstance(x, Set):
            return ["set", self.encode_node(Vector(x.type, x.keys().data[::-1]))]
        if isinstance(x, Dictionary):
            return ["dictionary", *self.encode_nodes(x.keys(), x.values(), x.ordered)]
        for tag, (cls, dump, _) in _extensions.items():
            if isinstance(x, cls):
                return ["extension", tag, self.encode_node(dump(x))]
        if isinstance(x, Table):
            table = x.load()
            node = ["table", x.name, list(x.keys), table.names, *self.encode_nodes(*table.columns)]
            return ["latest", x.time_column, node] if x.time_column else node
        if isinstance(x, Partial):
            fixed = [
                [position] if value is PINNED else [position, self.encode_node(value)]
                for position, value in x.fixed.items()
            ]
            return ["partial", self.encode_node(x.function), *fixed]
        raise Error(f"A value of type {typestr(x)} cannot be stored.")


class _Reader:
    def __init__(self, blocks: memoryview) -> None:
        self.blocks = blocks

    def read_block(self, extent: list[int], dtype: Any) -> np.ndarray:
        return self.view_block(extent, dtype).astype(dtype)

    def view_block(self, extent: list[int], dtype: Any) -> np.ndarray:
        return np.frombuffer(self.blocks, np.dtype(dtype).newbyteorder("<"), offset=extent[0], count=extent[1])

    def read_column(self, node: Any) -> Column:
        if not isinstance(column := self.read_value(node), Column):
            raise ValueError("expected a column node")
        return column

    def read_vector(self, node: Any) -> Vector:
        return as_vector(self.read_column(node))

    def read_value(self, node: Any) -> Value:
        match node:
            case None | bool() | str():
                return node
            case int() if abs(node) <= INT_MAX:
                return node
            case float():
                return make_scalar(DOUBLE, node)
            case ["scalar", str(name), None | int() | float() | str() as raw]:
                return make_null(resolve_type(name)) if raw is None else make_scalar(resolve_type(name), raw)
            case ["duration", str(text)]:
                return Duration.parse(text)
            case ["vector", str(name), extent]:
                return Vector(resolve_type(name), self.read_block(extent, resolve_type(name).dtype))
            case ["text", str(name), ["", *_] as strings, extent] if set(map(type, strings)) == {str}:
                codes = self.read_block(extent, np.int32)
                if codes.min(initial=0) >= 0 and codes.max(initial=0) < len(strings) and resolve_type(name).null == "":
                    return make_symbol_vector(codes, strings, resolve_type(name))
            case ["tuple", bool(columnar), *items]:
                return Tuple([self.read_value(item) for item in items], columnar)
            case ["arrays", items, extent]:
                rows = ArrayVector(self.read_vector(items), self.read_block(extent, LONG.dtype))
                if (
                    rows.offsets[0] == 0
                    and rows.offsets[-1] == len(rows.values)
                    and rows.get_lengths().min(initial=0) >= 0
                ):
                    return rows
            case ["pair", first, second]:
                return Pair(self.read_value(first), self.read_value(second))
            case ["matrix", cells, int(height), int(width), row_labels, col_labels, str(indexed)]:
                labels = [None if axis is None else self.read_vector(axis) for axis in (row_labels, col_labels)]
                return Matrix(self.read_vector(cells), height, width, labels[0], labels[1], indexed)
            case ["set", members]:
                return Set((vector := self.read_vector(members)).type, vector)
            case ["dictionary", keys, items, bool(ordered)]:
                return Dictionary.from_columns(self.read_column(keys), self.read_column(items), ordered)
            case ["table", str(name), keys, names, *columns]:
                return Table(names, map(self.read_column, columns), name, keys)
            case ["latest", str(time_column), inner] if isinstance(table := self.read_value(inner), Table):
                table.time_column = time_column
                return table
            case ["partial", inner, *fixed] if isinstance(function := self.read_value(inner), Function):
                fixed_arguments = {
                    position: self.read_value(value[0]) if value else PINNED for position, *value in fixed
                }
                if max(fixed_arguments, default=0) < 10_000:
                    args = [
                        fixed_arguments.get(position, DEFAULT)
                        for position in range(max(fixed_arguments, default=-1) + 1)
                    ]
                    return Partial(function, args)
            case ["extension", str(tag), inner]:
                if tag in _REGISTERED_BY:
                    importlib.import_module(_REGISTERED_BY[tag])
                if tag not in _extensions:
                    raise Error(f"The stored value has the unregistered extension tag '{tag}'.")
                return _extensions[tag][2](self.read_value(inner))
        raise ValueError("invalid node in the header")


class _DisplayReader(_Reader):
    read_block = _Reader.view_block

    def read_value(self, node: Any) -> Value:
        match node:
            case ["extension", "builtin" | "database" | "shared table", str(name)]:
                return name
            case ["extension", str(tag), _]:
                return f"<{tag}>"
            case ["partial", *_]:
                return "<function>"
        return super().read_value(node)
