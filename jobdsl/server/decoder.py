"""Decodes the binary objects of a request into script values.

Objects have no length prefix, so even an unsupported one must be read to its end to find the next request. Decoding
therefore has two phases. Reading consumes the bytes, raises only `ProtocolError`, and returns a `Builder`. Calling the
builder creates the value, or raises an `Error` that leaves the connection usable.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import numpy as np

from jobdsl.errors import Error
from jobdsl.server import wire_format as wire
from jobdsl.server.byte_reader import ByteReader, ProtocolError
from jobdsl.values import (
    ANY,
    BLOB,
    BOOL,
    CODE,
    CONSTANTS,
    DATEHOUR,
    DOUBLE,
    DURATION,
    FUNCTIONDEF,
    HANDLE,
    STRING,
    SYMBOL,
    UUID,
    VOID,
    ArrayVector,
    Column,
    Dictionary,
    Duration,
    Matrix,
    Pair,
    Set,
    Table,
    Tuple,
    Value,
    Vector,
    make_symbol_vector,
    resolve_type,
    typestr,
)
from jobdsl.values.types import ARRAY_OFFSET

type Builder[Result] = Callable[[], Result]
type FunctionResolver = Callable[[str], Value]

# Each object costs far more memory than its three bytes, so the size limit alone does not bound a tuple.
MAX_OBJECT_COUNT = 2_000_000

_COMPRESSED_ID = 26
# The header of a compressed vector. Its first field counts the data and the last 20 bytes of the header.
_COMPRESSION_HEADER = struct.Struct("<i24x")
_COUNTED_HEADER_BYTES = 20

_DECIMAL_ITEM_BYTES = {CONSTANTS["DECIMAL32"]: 4, CONSTANTS["DECIMAL64"]: 8, CONSTANTS["DECIMAL128"]: 16}
_ITEM_BYTES: dict[Value, int] = {
    **{type_id: resolve_type(type_id).dtype.itemsize for type_id in (*range(DOUBLE.id + 1), DATEHOUR.id)},
    **{CONSTANTS[name]: 16 for name in ("UUID", "IPADDR", "INT128", "COMPLEX", "POINT")},
    **_DECIMAL_ITEM_BYTES,
}
_TEXT_IDS = (SYMBOL.id, STRING.id, CODE.id, HANDLE.id)
_UUID_DASH_INDICES = [8, 12, 16, 20]


class Decoder:
    """Reads the objects of one request from `reader`. A function is sent as a name, which `resolve_function` takes."""

    def __init__(self, reader: ByteReader, resolve_function: FunctionResolver) -> None:
        self._reader = reader
        self._resolve_function = resolve_function
        self._object_count = 0
        self._symbol_dictionaries: dict[int, bytes] = {}

    def read_object(self, depth: int = 0) -> Builder[Value]:
        """Read the next object, which is nested in `depth` others."""
        type_id, form = self._read_type_and_form(depth)
        match form:
            case wire.SCALAR_FORM:
                return self._read_scalar(type_id)
            case wire.VECTOR_FORM:
                return self._read_vector_body(type_id, depth)
            case wire.PAIR_FORM:
                return partial(_build_pair, self._read_vector_body(type_id, depth))
            case wire.MATRIX_FORM:
                return self._read_matrix(depth)
            case wire.SET_FORM:
                return partial(_build_set, self._read_vector(depth))
            case wire.DICTIONARY_FORM:
                return partial(_build_dictionary, self._read_vector(depth), self._read_vector(depth))
            case wire.TABLE_FORM:
                return self._read_table(depth)
        raise ProtocolError(f"The request has an object of the unknown form {form}.")

    def _read_type_and_form(self, depth: int) -> tuple[int, int]:
        self._object_count += 1
        if self._object_count > MAX_OBJECT_COUNT:
            raise ProtocolError(f"The request has more than {MAX_OBJECT_COUNT:,} objects. Send vectors, not scalars.")
        if depth > wire.MAX_NESTING_DEPTH:
            raise ProtocolError(f"The request has a value that is nested more than {wire.MAX_NESTING_DEPTH} deep.")
        return self._reader.read_fields(wire.TYPE_AND_FORM)

    def _read_counts(self) -> tuple[int, int]:
        counts = self._reader.read_fields(wire.INT32_PAIR)
        if min(counts) < 0:
            raise ProtocolError(f"The request has the negative count {min(counts)}.")
        return counts

    def _read_scalar(self, type_id: int) -> Builder[Value]:
        if type_id == FUNCTIONDEF.id:
            self._reader.read_bytes(1)  # The function's category, which its name determines.
            name = self._reader.read_strings(1)
            return lambda: self._resolve_function(decode_text(name[:-1]))
        build_items = self._read_items(type_id, 1)
        return lambda: build_items().item(0)

    def _read_vector(self, depth: int) -> Builder[Column]:
        type_id, form = self._read_type_and_form(depth)
        if form != wire.VECTOR_FORM:
            raise ProtocolError(f"The request has an object of form {form} where a vector is required.")
        return self._read_vector_body(type_id, depth)

    def _read_vector_body(self, type_id: int, depth: int) -> Builder[Column]:
        if type_id == _COMPRESSED_ID:
            (byte_count,) = self._reader.read_fields(_COMPRESSION_HEADER)
            self._reader.read_buffer(byte_count - _COUNTED_HEADER_BYTES)
            return partial(
                _raise_error, "Compressed columns are not supported. Set no compression method in the client."
            )
        row_count, _ = self._read_counts()
        if type_id == ANY.id:
            item_builders = [self.read_object(depth + 1) for _ in range(row_count)]
            return lambda: Tuple([build_item() for build_item in item_builders])
        if type_id - ARRAY_OFFSET in _ITEM_BYTES:
            return self._read_array_vector(type_id - ARRAY_OFFSET, row_count)
        return self._read_items(type_id, row_count)

    def _read_items(self, type_id: int, item_count: int) -> Builder[Column]:
        if type_id in _ITEM_BYTES:
            self._skip_decimal_scale(type_id)
            return partial(_build_fixed_width, type_id, self._reader.read_buffer(item_count * _ITEM_BYTES[type_id]))
        if type_id in _TEXT_IDS:
            return partial(_build_strings, type_id, self._reader.read_strings(item_count))
        if type_id == wire.ENCODED_SYMBOL_ID:
            dictionary_id, string_count = self._read_counts()
            if string_count:  # Otherwise the vector shares the dictionary of an earlier one.
                self._symbol_dictionaries[dictionary_id] = self._reader.read_strings(string_count)
            strings = self._symbol_dictionaries.get(dictionary_id, b"\0")
            return partial(_build_symbols, strings, self._reader.read_buffer(item_count * 4).view(np.int32))
        if type_id == BLOB.id:
            blobs = [self._reader.read_bytes(*self._reader.read_fields(wire.INT32)) for _ in range(item_count)]
            return lambda: Vector(BLOB, np.array(list(map(decode_text, blobs)), object))
        if type_id == DURATION.id:
            durations = self._reader.read_bytes(item_count * wire.INT32_PAIR.size)
            return lambda: Tuple([_build_duration(*fields) for fields in wire.INT32_PAIR.iter_unpack(durations)])
        raise ProtocolError(f"The request has an object of the unknown type {type_id}.")

    def _skip_decimal_scale(self, type_id: int) -> None:
        if type_id in _DECIMAL_ITEM_BYTES:
            self._reader.read_fields(wire.INT32)

    def _read_array_vector(self, type_id: int, row_count: int) -> Builder[Column]:
        self._skip_decimal_scale(type_id)
        lengths = bytearray(8)  # 64-bit row lengths, after a zero for the first offset
        items = bytearray()
        while row_count:
            block_row_count, length_bytes = self._reader.read_fields(wire.ARRAY_BLOCK_HEADER)
            if not 0 < block_row_count <= row_count or length_bytes not in (1, 2, 4):
                raise ProtocolError(
                    f"An array vector has an invalid block of {block_row_count} rows with {length_bytes}-byte lengths."
                )
            block_lengths = self._reader.read_buffer(block_row_count * length_bytes).view(f"<u{length_bytes}")
            lengths += block_lengths.astype(np.int64).tobytes()
            items += self._reader.read_bytes(int(block_lengths.sum()) * _ITEM_BYTES[type_id])
            row_count -= block_row_count
        return lambda: ArrayVector(
            _build_fixed_width(type_id, np.frombuffer(items, np.uint8)), np.frombuffer(lengths, np.int64).cumsum()
        )

    def _read_matrix(self, depth: int) -> Builder[Matrix]:
        (label_flags,) = self._reader.read_bytes(1)
        label_builders = [
            self._read_vector(depth) if label_flags & flag else None
            for flag in (wire.HAS_ROW_LABELS, wire.HAS_COLUMN_LABELS)
        ]
        type_id, _ = self._read_type_and_form(depth)
        row_count, column_count = self._read_counts()
        build_cells = self._read_items(type_id, row_count * column_count)

        def build_matrix() -> Matrix:
            row_labels, column_labels = (_require_vector(build()) if build else None for build in label_builders)
            return Matrix(_require_vector(build_cells()), row_count, column_count, row_labels, column_labels)

        return build_matrix

    def _read_table(self, depth: int) -> Builder[Table]:
        _, column_count = self._read_counts()
        encoded_names = self._reader.read_strings(1 + column_count)
        column_builders = [self._read_vector(depth) for _ in range(column_count)]

        def build_table() -> Table:
            _, *names = _split_strings(encoded_names)
            return Table(names, map(_build_named_column, names, column_builders, strict=True))

        return build_table


def decode_text(data: bytes) -> str:
    """Decode `data` as UTF-8. Raise `Error` if it is invalid."""
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        invalid_bytes = data[error.start : error.end]
        raise Error(f"Text and BLOB values must be UTF-8, but one has the bytes {invalid_bytes!r}.") from None


def _raise_error(message: str) -> NoReturn:
    raise Error(message)


def _split_strings(data: bytes) -> list[str]:
    return decode_text(data).split("\0")[:-1]


def _require_vector(column: Column) -> Vector:
    if not isinstance(column, Vector):
        raise Error(f"Keys, labels and matrix cells must be scalars of one type, not {typestr(column)}.")
    return column


def _build_named_column(name: str, build_column: Builder[Column]) -> Column:
    try:
        return build_column()
    except Error as error:
        raise Error(f"Column '{name}': {error}") from None


def _build_fixed_width(type_id: int, buffer: np.ndarray) -> Vector:
    data_type = resolve_type(type_id)
    if data_type is UUID:
        return _build_uuids(buffer)
    data = buffer.view(data_type.dtype)
    if data_type is VOID:
        return Vector.full(VOID, len(data))
    if data_type is BOOL:
        return Vector.from_masked(BOOL, data != 0, data == BOOL.null)
    if data_type.is_floating:
        if (is_infinite := np.isinf(data)).any():
            index = is_infinite.argmax()
            raise Error(f"Scripts have no infinities, but the {data_type} value at index {index} is {data[index]}.")
        return Vector.from_masked(data_type, data, data == wire.get_float_null(data_type))
    return Vector(data_type, data)


def _build_uuids(buffer: np.ndarray) -> Vector:
    big_endian = buffer.reshape(-1, wire.UUID_BYTES)[:, ::-1]
    digits = np.frombuffer(big_endian.tobytes().hex().encode(), np.uint8).reshape(-1, 2 * wire.UUID_BYTES)
    strings = np.insert(digits, _UUID_DASH_INDICES, ord("-"), axis=1).ravel().view(f"S{len(wire.NULL_UUID)}")
    return Vector.from_masked(UUID, strings.astype(str), ~big_endian.any(axis=1))


def _build_strings(type_id: int, data: bytes) -> Vector:
    data_type = resolve_type(type_id)
    if not data_type.is_text:
        raise Error(f"A value of type {data_type} cannot be uploaded.")
    return Vector(data_type, np.array(_split_strings(data), object))


def _build_symbols(encoded_strings: bytes, indices: np.ndarray) -> Vector:
    # A client's dictionary may have duplicates and need not start with null, so it is encoded again.
    codes, strings = _build_strings(SYMBOL.id, encoded_strings).dictionary_encode()
    if indices.min(initial=0) < 0 or indices.max(initial=0) >= len(codes):
        raise Error(f"A SYMBOL vector has an index outside its dictionary of {len(codes)} strings.")
    return make_symbol_vector(codes.take(indices), strings)


def _build_duration(count: int, unit_index: int) -> Duration:
    if not 0 <= unit_index < len(wire.DURATION_UNITS):
        raise Error(f"The duration unit {unit_index} is not supported.")
    return Duration(count, wire.DURATION_UNITS[unit_index])


def _build_pair(build_items: Builder[Column]) -> Pair:
    items = build_items()
    if len(items) != 2:
        raise Error(f"A pair must have 2 items, not {len(items)}.")
    return Pair(*items)


def _build_set(build_members: Builder[Column]) -> Set:
    members = _require_vector(build_members())
    return Set(members.type, members)


def _build_dictionary(build_keys: Builder[Column], build_values: Builder[Column]) -> Dictionary:
    return Dictionary.from_columns(_require_vector(build_keys()), build_values())
