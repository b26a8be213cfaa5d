"""Tuples, array vectors and pairs, and the functions that pack values into a column."""

from collections.abc import Iterable, Iterator, Sequence
from typing import overload

import numpy as np

from jobdsl.compute.segments import compute_offsets, concat_ranges
from jobdsl.errors import Error
from jobdsl.values import casts
from jobdsl.values.base import Column, Container, Object, check_size, copy_value, get_size, typestr
from jobdsl.values.scalars import NATIVE_TYPES, SCALAR_CLASSES, ScalarValue, get_value_type, is_null, is_scalar
from jobdsl.values.types import ANY, DURATION, FORMS, LONG, VOID, Type, Value, find_common_type
from jobdsl.values.vectors import Vector, concat_vectors


class Tuple(Column):
    """An ANY vector. In a columnar tuple each item is a row, as in an array vector."""

    __slots__ = ("columnar", "items")
    type = ANY

    def __init__(self, items: Iterable[Value], columnar: bool = False) -> None:
        self.items = items if isinstance(items, list) else list(items)
        self.columnar = columnar

    @property
    def type_name(self) -> str:
        return "ANY VECTOR"

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Iterator[Value]:
        return iter(self.items)

    def __repr__(self) -> str:
        return f"Tuple({self.items!r})"

    def item(self, position: int) -> Value:
        return self.items[position] if 0 <= position < len(self.items) else None

    def take(self, positions: np.ndarray) -> Tuple:
        return Tuple([copy_value(self.item(position)) for position in positions.tolist()], self.columnar)

    def get_null_mask(self) -> np.ndarray:
        return np.array([is_null(item) for item in self.items], bool)

    def copy(self) -> Tuple:
        return Tuple([copy_value(item) for item in self.items], self.columnar)

    def replace_contents(self, other: Column) -> None:
        self.items = list(other)

    def truncate(self, size: int) -> None:
        del self.items[size:]

    def append(self, value: Value) -> None:
        self.items.append(copy_value(value))

    def put(self, indices: int | np.ndarray, value: Value) -> None:
        self.check_indices(indices)
        if isinstance(indices, int):
            self.items[indices] = copy_value(value)
            return
        items = list(value) if isinstance(value, Column) and len(value) == len(indices) else [value] * len(indices)
        for position, item in zip(indices.tolist(), items, strict=True):
            self.items[position] = copy_value(item)


class ArrayVector(Column):
    """Rows of varying length: row i is `values[offsets[i]:offsets[i + 1]]`."""

    __slots__ = ("_offsets", "type", "values")

    def __init__(self, values: Vector, offsets: np.ndarray) -> None:
        self.type = values.type.array
        self.values = values.copy()
        self._offsets = Vector(LONG, offsets)

    @staticmethod
    def from_rows(element: Type, rows: Iterable[Value]) -> ArrayVector:
        """Return an array vector of `rows` with items of type `element`. An empty row is stored as one null."""
        vectors = [casts.as_vector(row if get_size(row) else None) for row in rows]
        values = concat_vectors(vectors, element) if vectors else Vector.full(element, 0)
        return ArrayVector(values, compute_offsets([len(vector) for vector in vectors]))

    @property
    def type_name(self) -> str:
        return f"FAST {self.type} VECTOR"

    @property
    def offsets(self) -> np.ndarray:
        return self._offsets.data

    def get_lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def item(self, position: int) -> Vector:
        if not 0 <= position < len(self):
            return Vector.full(self.values.type, 1)
        return self.values.slice(*self.offsets[position : position + 2])

    def take(self, positions: np.ndarray) -> ArrayVector:
        # An out-of-range row is one null, read from just past the end of the values.
        rows = np.where((positions < 0) | (positions >= len(self)), len(self), positions)
        return self.gather(self.offsets[rows], np.append(self.get_lengths(), 1)[rows])

    def __iter__(self) -> Iterator[Vector]:
        return map(self.item, range(len(self)))

    def gather(self, starts: np.ndarray, lengths: np.ndarray) -> ArrayVector:
        """Return an array vector whose row i is the `lengths[i]` values from `starts[i]`."""
        return ArrayVector(self.values.take(expand_ranges(starts, lengths)), compute_offsets(lengths))

    def get_null_mask(self) -> np.ndarray:
        lengths = self.get_lengths()
        return (lengths == 0) | ((lengths == 1) & self.values.take(self.offsets[:-1]).get_null_mask())

    def copy(self) -> ArrayVector:
        return ArrayVector(self.values, self.offsets)

    def replace_contents(self, other: ArrayVector) -> None:
        self.type, self.values, self._offsets = other.type, other.values.copy(), other._offsets.copy()

    def _convert_rows(self, rows: Column) -> ArrayVector:
        converted = casts.convert(rows, self.type)
        assert isinstance(converted, ArrayVector)
        return converted

    def append(self, value: Value) -> None:
        rows = self._convert_rows(as_column(value))
        ends = Vector(LONG, rows.offsets[1:] + len(self.values))
        self.values.append(rows.values)
        self._offsets.append(ends)

    def put(self, indices: int | np.ndarray, value: Value) -> None:
        self.check_indices(indices)
        rows = self._convert_rows(value if isinstance(value, Tuple | ArrayVector) else Tuple([value]))
        if len(rows) not in (1, np.size(indices)):
            raise Error(f"Cannot assign {len(rows)} rows to {np.size(indices)} positions.")
        sources = np.arange(len(self))
        sources[np.atleast_1d(indices)] = len(self) + np.arange(len(rows))
        self.replace_contents(concat([self, rows]).take(sources))


class Pair(Container):
    """Two scalars, usually the bounds of a range. A null bound is open."""

    __slots__ = ("first", "second", "type")
    form = FORMS["PAIR"]

    def __init__(self, first: Value, second: Value) -> None:
        if not (is_scalar(first) and is_scalar(second)):
            raise Error(f"A pair is made of two scalars, not of {typestr(first)} and {typestr(second)}.")
        types = get_value_type(first), get_value_type(second)
        common = DURATION if DURATION in types else find_common_type(*types)
        if common is None:
            raise Error(f"The ends of a pair must be of one kind, not {types[0]} and {types[1]}.")
        if types[0] is not types[1] and common.is_element_type:
            first, second = casts.convert(first, common), casts.convert(second, common)
        self.type = common
        self.first: ScalarValue = first
        self.second: ScalarValue = second

    @property
    def type_name(self) -> str:
        return f"{self.type} PAIR"

    def __len__(self) -> int:
        return 2

    def __iter__(self) -> Iterator[ScalarValue]:
        return iter((self.first, self.second))


def expand_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Concatenate the ranges of `lengths[i]` integers from `starts[i]`. Raise `Error` if they exceed memory."""
    check_size(int(lengths.sum()))
    return concat_ranges(starts, lengths)


def reduce_common_type(types: Iterable[Type]) -> Type | None:
    """Return the narrowest type that represents values of all `types`, or None if there is none."""
    common: Type | None = VOID
    for type in types:
        common = common and find_common_type(common, type)
    return common


def pack_column(items: Iterable[Value]) -> Column:
    """Return `items` as a typed vector if they are scalars with a common type, and otherwise as a tuple."""
    items = list(items)
    classes = set(map(type, items))
    if len(classes) == 1 and items[0] is not None and (native := NATIVE_TYPES.get(type(items[0]))):
        return Vector(native, np.array(items, native.dtype))
    if items and classes <= SCALAR_CLASSES:
        common = reduce_common_type(set(map(get_value_type, items)))
        if common and common.is_element_type:
            return Vector.from_items(common, items)
    return Tuple([copy_value(item) for item in items])


def make_null_column(type: Type, size: int = 0) -> Column:
    """Return a column of `size` nulls of `type`."""
    if type.element:
        return ArrayVector(Vector.full(type.element, size), np.arange(size + 1))
    return Vector.full(type, size) if type.is_element_type else Tuple([None] * check_size(size))


def as_column(x: Value, size: int | None = None) -> Column:
    """Return `x` as a column. A pair, matrix or set is flattened, and any other non-column is repeated `size` times."""
    if isinstance(x, Column):
        return x
    if isinstance(x, Object) and x.form in (FORMS["PAIR"], FORMS["MATRIX"], FORMS["SET"]):
        return pack_column(x) if isinstance(x, Pair) else casts.as_vector(x)
    count = 1 if size is None else size
    if is_scalar(x) and get_value_type(x).is_element_type:
        return Vector.full(get_value_type(x), count, x)
    return Tuple([copy_value(x) for _ in range(check_size(count, 100))])


@overload
def concat(columns: Sequence[Vector]) -> Vector: ...
@overload
def concat(columns: Sequence[ArrayVector]) -> ArrayVector: ...
@overload
def concat(columns: Sequence[Column]) -> Column: ...
def concat(columns: Sequence[Column]) -> Column:
    """Concatenate `columns`, converting them to their common type."""
    vectors = [column for column in columns if isinstance(column, Vector)]
    if len(vectors) == len(columns):
        common = reduce_common_type({column.type for column in columns})
        if common is None:
            raise Error(f"Cannot join vectors of {' and '.join(dict.fromkeys(c.type.name for c in columns))}.")
        return concat_vectors(vectors, common)
    first = columns[0]
    if isinstance(first, ArrayVector):
        parts = [first._convert_rows(column) for column in columns]
        lengths = np.concatenate([part.get_lengths() for part in parts])
        return ArrayVector(concat([part.values for part in parts]), compute_offsets(lengths))
    return Tuple(
        [copy_value(item) for column in columns for item in column], isinstance(first, Tuple) and first.columnar
    )
