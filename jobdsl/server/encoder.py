"""Encodes script values as the binary objects of a response."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.server import wire_format as wire
from jobdsl.storage.tables.database import DatabaseTable
from jobdsl.values import (
    ANY,
    BLOB,
    DURATION,
    FUNCTIONDEF,
    SYMBOL,
    UUID,
    VOID,
    ArrayVector,
    Column,
    Dictionary,
    Duration,
    Function,
    Matrix,
    Pair,
    Set,
    Table,
    Tuple,
    Value,
    Vector,
    get_raw,
    get_value_type,
    is_scalar,
    make_null_column,
    to_text,
    typestr,
)
from jobdsl.values.scalars import INT_MAX

type Chunk = bytes | memoryview

_MAX_BLOCK_ROWS = 2**16 - 1
_EXPLICIT_NULL = b"\x01"
_SYSTEM_FUNCTION_CATEGORY = b"\x00"


def encode_value(value: Value, fetch_size: int = 0) -> list[Chunk]:
    """Return the encoding of `value`, in which numeric columns are views. Raise `Error` if it cannot be exact.

    If `fetch_size` is positive, `value` must be a table, and is encoded as a tuple of tables with that many rows.
    """
    if fetch_size:
        if not isinstance(value, Table):
            raise Error(f"With fetchSize={fetch_size} the result must be a table, not {typestr(value)}.")
        table = value.load()
        value = Tuple([table.slice(start, start + fetch_size) for start in range(0, len(table) or 1, fetch_size)])
    encoder = _Encoder()
    encoder.write_object(value, 0)
    return encoder.chunks


class _Encoder:
    def __init__(self) -> None:
        self.chunks: list[Chunk] = []
        self._symbol_dictionary_count = 0

    def write_object(self, value: Value, depth: int) -> None:
        if depth > wire.MAX_NESTING_DEPTH:
            raise Error(f"The result is nested more than {wire.MAX_NESTING_DEPTH} deep.")
        if value is None:
            self._write_header(VOID.id, wire.SCALAR_FORM)
            self.chunks.append(_EXPLICIT_NULL)
        elif isinstance(value, Duration):
            self._write_header(DURATION.id, wire.SCALAR_FORM)
            self.chunks.append(_encode_duration(value))
        elif is_scalar(value):
            data_type = get_value_type(value)
            self._write_header(data_type.id, wire.SCALAR_FORM)
            self._write_items(Vector(data_type, np.array([get_raw(value)], data_type.dtype)))
        elif isinstance(value, Column):
            self._write_column(value, depth)
        elif isinstance(value, DatabaseTable):
            # Clients expect a handle to have no rows, since calls such as `append!` return one.
            self._write_table(Table(value.names, map(make_null_column, value.types), value.name), depth)
        elif isinstance(value, Table):
            self._write_table(value.load(), depth)
        elif isinstance(value, Pair):
            self._write_pair(value)
        elif isinstance(value, Matrix):
            self._write_matrix(value)
        elif isinstance(value, Set):
            self._write_header(value.type.id, wire.SET_FORM)
            self._write_vector(value.keys())
        elif isinstance(value, Dictionary):
            self._write_header(value.type.id, wire.DICTIONARY_FORM)
            self._write_vector(value.keys())
            self._write_column(value.values(), depth)
        elif isinstance(value, Function):
            self._write_header(FUNCTIONDEF.id, wire.SCALAR_FORM)
            self.chunks += [_SYSTEM_FUNCTION_CATEGORY, _encode_strings([to_text(value)])]
        else:  # Clients represent code and handles by their text.
            self.write_object(to_text(value), depth)

    def _write_header(self, type_id: int, form: int, shape: tuple[int, int] | None = None) -> None:
        self.chunks.append(wire.TYPE_AND_FORM.pack(type_id, form))
        if shape:
            self.chunks.append(wire.INT32_PAIR.pack(*shape))

    def _write_column(self, column: Column, depth: int) -> None:
        if isinstance(column, Vector) and column.type is SYMBOL and len(column):
            self._write_symbols(column)
        elif isinstance(column, Vector) and column.type is not VOID:
            self._write_vector(column)
        elif isinstance(column, ArrayVector) and not column.values.type.is_text:
            self._write_array_vector(column)
        else:  # Clients have no array vectors of text, and disagree on the size of a VOID item, so both become tuples.
            self._write_header(ANY.id, wire.VECTOR_FORM, (len(column), 1))
            for item in column:
                self.write_object(item, depth + 1)

    def _write_vector(self, vector: Vector, form: int = wire.VECTOR_FORM) -> None:
        self._write_header(vector.type.id, form, (len(vector), 1))
        self._write_items(vector)

    def _write_items(self, vector: Vector) -> None:
        if vector.type is BLOB:
            for blob in map(_encode_text, vector.data.tolist()):
                self.chunks += [wire.INT32.pack(len(blob)), blob]
        elif vector.type.is_text:
            self.chunks.append(_encode_strings(vector.data.tolist()))
        elif vector.type is UUID:
            digits = "".join(np.where(vector.get_null_mask(), wire.NULL_UUID, vector.data)).replace("-", "")
            self._write_array(np.frombuffer(bytes.fromhex(digits), np.uint8).reshape(-1, wire.UUID_BYTES)[:, ::-1])
        elif vector.type.is_floating:
            self._write_array(_replace_float_nulls(vector))
        else:
            self._write_array(vector.data)

    def _write_array(self, array: np.ndarray) -> None:
        self.chunks.append(array.ravel().view(np.uint8).data)

    def _write_symbols(self, vector: Vector) -> None:
        codes, strings = vector.dictionary_encode()
        if len(strings) > len(codes) + 1:  # A slice retains the dictionary of the whole vector.
            codes, strings = Vector(SYMBOL, vector.data).dictionary_encode()
        self._write_header(wire.ENCODED_SYMBOL_ID, wire.VECTOR_FORM, (len(codes), 1))
        self.chunks.append(wire.INT32_PAIR.pack(self._symbol_dictionary_count, len(strings)))
        self._symbol_dictionary_count += 1
        self.chunks.append(_encode_strings(strings.tolist()))
        self._write_array(codes.astype(np.int32, copy=False))

    def _write_array_vector(self, rows: ArrayVector) -> None:
        self._write_header(rows.type.id, wire.VECTOR_FORM, (len(rows), len(rows.values)))
        for start in range(0, len(rows), _MAX_BLOCK_ROWS):
            offsets = rows.offsets[start : start + _MAX_BLOCK_ROWS + 1]
            lengths = np.diff(offsets).astype(np.uint32)
            self.chunks.append(wire.ARRAY_BLOCK_HEADER.pack(len(lengths), lengths.itemsize))
            self._write_array(lengths)
            self._write_items(rows.values.slice(offsets[0], offsets[-1]))

    def _write_pair(self, pair: Pair) -> None:
        if pair.type is DURATION:
            self._write_header(DURATION.id, wire.PAIR_FORM, (2, 1))
            self.chunks += map(_encode_duration, pair)
        else:
            self._write_vector(Vector.from_items(pair.type, pair), wire.PAIR_FORM)

    def _write_matrix(self, matrix: Matrix) -> None:
        labels_by_flag = {wire.HAS_ROW_LABELS: matrix.row_labels, wire.HAS_COLUMN_LABELS: matrix.col_labels}
        present_labels = {flag: labels for flag, labels in labels_by_flag.items() if labels is not None}
        self._write_header(matrix.type.id, wire.MATRIX_FORM)
        self.chunks.append(bytes([sum(present_labels)]))
        for labels in present_labels.values():
            self._write_vector(labels)
        self._write_header(matrix.type.id, wire.MATRIX_FORM, (matrix.rows, matrix.cols))
        self._write_items(matrix.values)

    def _write_table(self, table: Table, depth: int) -> None:
        if not table.names:
            raise Error("The result has a table without columns, which clients cannot represent.")
        self._write_header(0, wire.TABLE_FORM, (len(table), len(table.names)))
        self.chunks.append(_encode_strings([table.name, *table.names]))
        for name, column in zip(table.names, table.columns, strict=True):
            try:
                self._write_column(column, depth)
            except Error as error:
                raise Error(f"Column '{name}': {error}") from None


def _encode_text(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"The result has the character {text[error.start]!r}, which UTF-8 cannot encode.") from None


def _encode_strings(strings: list[str]) -> bytes:
    data = _encode_text("\0".join([*strings, ""]))
    if data.count(0) > len(strings):
        raise Error("The result has a string with a zero byte, which only a BLOB can carry. Convert it with blob().")
    return data


def _encode_duration(duration: Value) -> bytes:
    if not isinstance(duration, Duration) or duration.unit not in wire.DURATION_UNITS or abs(duration.count) > INT_MAX:
        raise Error(f"The duration {to_text(duration)} cannot be sent. Convert it with string().")
    return wire.INT32_PAIR.pack(duration.count, wire.DURATION_UNITS.index(duration.unit))


def _replace_float_nulls(vector: Vector) -> np.ndarray:
    null = wire.get_float_null(vector.type)
    if vector.data.min(initial=0) > null:  # The minimum is NaN if any item is null.
        return vector.data
    if (vector.data == null).any():
        raise Error(f"The result has the {vector.type} value {null}, which clients would read as null.")
    return np.where(vector.get_null_mask(), null, vector.data)
