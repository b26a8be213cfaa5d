"""Typed vectors: a script type and a NumPy array in which the minimum integer, NaN or "" is null."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from sys import getrefcount
from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values import casts
from jobdsl.values.base import Column, check_size
from jobdsl.values.scalars import SCALAR_CLASSES, ScalarValue, is_null, make_null, make_scalar
from jobdsl.values.threads import copy_array, map_chunks, take_or_fill
from jobdsl.values.types import BLOB, BOOL, DOUBLE, INT, STRING, SYMBOL, VOID, Type, Value

if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = import_lazily("pyarrow")

MIN_ARROW_LENGTH = 20_000  # below this length, Python is faster than importing Arrow and converting


class Vector(Column):
    """A typed vector with a copy-on-write array: it writes in place only to an unshared buffer that it allocated."""

    __slots__ = ("_buffer", "_cache", "data", "type")

    def __init__(self, type: Type, data: np.ndarray) -> None:
        if data.dtype != type.dtype:
            data = data.view(np.int8) if type is BOOL and data.dtype == bool else data.astype(type.dtype)
        self.type = type
        self.data = data
        self._buffer: np.ndarray | None = None
        self._cache: dict[str, Any] | None = None

    @staticmethod
    def from_items(type: Type, items: Iterable[Value]) -> Vector:
        return Vector(type, np.array([casts.convert_to_raw(item, type) for item in items], type.dtype))

    @staticmethod
    def full(type: Type, size: int, value: Value = None) -> Vector:
        raw = type.null if value is None else casts.convert_to_raw(value, type)
        if type is SYMBOL and size:
            return make_symbol_vector(np.full(check_size(size), bool(raw), np.int32), ["", raw] if raw else [""])
        data = np.empty(check_size(size, type.dtype.itemsize), type.dtype)
        data.fill(raw)  # np.full would copy a string for every item
        return Vector(type, data)

    @staticmethod
    def from_masked(type: Type, data: np.ndarray, nulls: np.ndarray | None) -> Vector:
        """Return a vector of `data` that is null wherever `nulls` is true."""
        if nulls is None or not nulls.any():
            return Vector(type, data)
        data = data.astype(type.dtype)
        np.copyto(data, type.null, where=nulls)
        return Vector(type, data)

    @staticmethod
    def from_floats(type: Type, floats: np.ndarray) -> Vector:
        """Convert `floats` to a vector of `type`. NaN and infinities become null."""
        if type.is_floating:
            floats = floats.astype(type.dtype, copy=False)
            return Vector.from_masked(type, floats, np.isinf(floats))
        nulls = ~np.isfinite(floats)
        return Vector.from_masked(type, np.where(nulls, 0, floats), nulls)

    @property
    def type_name(self) -> str:
        return f"{self.type} VECTOR" if self.type in (STRING, BLOB) else f"FAST {self.type} VECTOR"

    @property
    def cache(self) -> dict[str, Any]:
        """Data derived from the items. Copies share it, and a modification clears it."""
        if self._cache is None:
            self._cache = {}
        return self._cache

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"Vector({self.type}, {self.data!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return Vector, (self.type, self.data)

    def __iter__(self) -> Iterator[ScalarValue]:
        type = self.type
        raws = self.data.tolist()
        if type in (DOUBLE, STRING, SYMBOL) or (type is INT and not self.has_nulls):
            return iter(raws)
        return (make_scalar(type, raw) for raw in raws)

    def item(self, position: int) -> ScalarValue:
        type = self.type
        if not 0 <= position < len(self.data):
            return make_null(type)
        raw = self.data.item(position)
        return raw if type is DOUBLE or (type is INT and raw != -0x80000000) else make_scalar(type, raw)

    def get_null_mask(self) -> np.ndarray:
        return np.isnan(self.data) if self.type.is_floating else self.data == self.type.null

    @property
    def has_nulls(self) -> bool:
        cache = self.cache
        if "has_nulls" not in cache:
            if len(self) == 1:
                cache["has_nulls"] = is_null(self.item(0))
            elif self.type.dtype.kind == "O" or not len(self):
                cache["has_nulls"] = bool(self.get_null_mask().any())
            else:
                cache["has_nulls"] = not self.data.min() > (-np.inf if self.type.is_floating else self.type.null)
        return cache["has_nulls"]

    def find_nulls(self) -> np.ndarray | None:
        """Return the null mask, or None if there are no nulls."""
        return self.get_null_mask() if self.has_nulls else None

    def to_floats(self) -> np.ndarray:
        """Return the items as float64, with NaN for null. Raise `Error` if they are strings."""
        if self.type.is_floating:
            return self.data.astype(np.float64, copy=False)
        if self.type.dtype.kind == "O":
            raise Error(f"Expected numbers, not {self.type} values.")
        return (
            Vector.from_masked(DOUBLE, self.data, self.find_nulls()).data
            if self.has_nulls
            else copy_array(self.data, np.float64)
        )

    def to_strings(self) -> list[str]:
        """Return the items as a list of strings. Raise `Error` if they have another type."""
        if not self.type.is_text and len(self):
            raise Error(f"Expected strings, not {self.type} values.")
        return self.data.tolist()

    def to_bool_mask(self) -> np.ndarray:
        """Return a mask that is true where an item is neither zero nor null."""
        if self.type is BOOL:
            return self.data > 0
        if self.type.dtype.kind == "O":
            return ~self.get_null_mask()
        return (self.data != 0) & ~self.get_null_mask()

    @property
    def is_encoded(self) -> bool:
        return self._cache is not None and "encoded" in self._cache

    def dictionary_encode(self) -> tuple[np.ndarray, np.ndarray]:
        """Return int32 codes and the distinct strings that they index. Code 0 is null; some strings may be unused."""
        if not self.is_encoded:
            if len(self) < MIN_ARROW_LENGTH:
                code_by_string = {"": 0}
                codes = np.array(
                    [code_by_string.setdefault(text, len(code_by_string)) for text in self.data.tolist()], np.int32
                )
                self.cache["encoded"] = codes, np.array(list(code_by_string), object)
            else:
                array = self.cache["arrow"] if "arrow" in self.cache else pa.array(self.data, pa.large_string())
                parts = map_chunks(lambda part: array[part].dictionary_encode(), len(array))
                self.cache["encoded"] = symbols_from_arrow(pa.chunked_array(parts).combine_chunks()).dictionary_encode()
        return self.cache["encoded"]

    def take(self, positions: np.ndarray) -> Vector:
        if self.is_encoded:
            codes, strings = self.dictionary_encode()
            return EncodedStringVector(self.type, encoded=(take_or_fill(codes, positions, 0), strings))
        return Vector(self.type, take_or_fill(self.data, positions, self.type.null))

    def slice(self, start: int, stop: int) -> Vector:
        if self.is_encoded:
            codes, strings = self.dictionary_encode()
            return EncodedStringVector(self.type, encoded=(codes[start:stop], strings))
        return Vector(self.type, self.data[start:stop])

    def copy(self) -> Vector:
        result = EncodedStringVector(self.type) if self.is_encoded else Vector(self.type, self.data)
        result._cache = self.cache
        return result

    def replace_contents(self, other: Vector) -> None:
        self.type = other.type
        self.data = other.data
        self._buffer = None
        self._cache = other.cache

    def append(self, value: Value) -> None:
        """Append `value`. This is safe for a shared buffer, since other views end at or before the old length."""
        size = len(self.data)
        buffer = self._buffer
        indices: int | slice
        new: object
        if type(value) is self.type.native:
            new, end, indices = value, size + 1, size
        elif type(value) in SCALAR_CLASSES:
            new, end, indices = casts.convert_to_raw(value, self.type), size + 1, size
        else:
            new = items = casts.convert(casts.as_vector(value, self.type), self.type).data
            end = size + len(items)
            indices = slice(size, end)
        if buffer is None or end > len(buffer):
            buffer = self._reserve(check_size(end, self.type.dtype.itemsize) + size // 2 + 8)
        buffer[indices] = new
        self.data, self._cache = buffer[:end], None

    def put(self, indices: int | np.ndarray, value: Value) -> None:
        size = len(self.data)
        if type(indices) is not int or not 0 <= indices < size:
            self.check_indices(indices)
        new: object
        if type(value) is self.type.native:
            new = value
        elif type(value) in SCALAR_CLASSES:
            new = casts.convert_to_raw(value, self.type)
        else:
            new = casts.convert(casts.as_vector(value, self.type), self.type).data
            if len(new) != np.size(indices):
                raise Error(f"Cannot assign {len(new)} values to {np.size(indices)} positions.")
            indices = np.atleast_1d(indices)
        if not self._is_sole_owner():
            self._reserve(size)
        self._cache = None
        self.data[indices] = new

    def truncate(self, size: int) -> None:
        self.data, self._cache = self.data[:size], None
        if not self._is_sole_owner():
            self._buffer = None

    def borrow_buffer(self) -> np.ndarray | None:
        """Return the buffer, which starts with the items, or None if it is shared.

        Call `commit_buffer` after writing.
        """
        return self._buffer if self._is_sole_owner() else None

    def commit_buffer(self, size: int) -> None:
        """Set the items to the first `size` elements of the buffer."""
        assert self._buffer is not None
        self.data, self._cache = self._buffer[:size], None

    def _is_sole_owner(self) -> bool:
        # Unshared, `data` is held by this vector and the buffer also by `data`; getrefcount adds one to each.
        return self._buffer is not None and getrefcount(self.data) == 2 and getrefcount(self._buffer) == 3

    def _reserve(self, capacity: int) -> np.ndarray:
        size = len(self.data)
        buffer = self._buffer = np.empty(capacity, self.type.dtype)
        buffer[:size] = self.data
        self.data = buffer[:size]
        return buffer


class EncodedStringVector(Vector):
    """Strings stored as dictionary codes or an Arrow array. Python strings are created when `data` is first read."""

    __slots__ = ()

    def __init__(self, type: Type, **cache: Any) -> None:
        self.type = type
        self._buffer = None
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        if name != "data":
            raise AttributeError(name)
        if self.is_encoded:
            codes, strings = self.dictionary_encode()
            self.data = strings.take(codes)
        else:
            self.data = self.cache["arrow"].fill_null("").to_numpy(zero_copy_only=False)
        return self.data

    @property
    def _arrow(self) -> Any:
        return None if self.is_encoded else self.cache.get("arrow")

    def __len__(self) -> int:
        if self.is_encoded:
            return len(self.dictionary_encode()[0])
        return len(self.cache["arrow"] if self._arrow else self.data)

    def item(self, position: int) -> ScalarValue:
        if not 0 <= position < len(self):
            return ""
        if self.is_encoded:
            codes, strings = self.dictionary_encode()
            return strings[codes[position]]
        return (self._arrow[position].as_py() or "") if self._arrow else self.data[position]

    def get_null_mask(self) -> np.ndarray:
        if self.is_encoded:
            return self.dictionary_encode()[0] == 0
        return self._arrow.is_null().to_numpy(zero_copy_only=False) if self._arrow else super().get_null_mask()

    def take(self, positions: np.ndarray) -> Vector:
        if not self._arrow:
            return super().take(positions)
        out_of_range = (positions < 0) | (positions >= len(self))
        return EncodedStringVector(self.type, arrow=self._arrow.take(pa.array(positions, mask=out_of_range)))

    def slice(self, start: int, stop: int) -> Vector:
        return (
            EncodedStringVector(self.type, arrow=self._arrow[start:stop]) if self._arrow else super().slice(start, stop)
        )

    def append(self, value: Value) -> None:
        if self.type is SYMBOL and self.is_encoded and isinstance(value, Vector) and len(value) > len(self) // 16 + 99:
            self._cache, self._buffer = concat_vectors([self, value], SYMBOL).cache, None  # keep large batches encoded
            with contextlib.suppress(AttributeError):
                del self.data
        else:
            super().append(value)

    def copy(self) -> Vector:
        if not self._arrow:
            return super().copy()
        result = EncodedStringVector(self.type)
        result._cache = self.cache
        return result


def make_symbol_vector(codes: np.ndarray, strings: Any, type: Type = SYMBOL) -> Vector:
    """Return a dictionary-encoded vector of `strings[codes]`. `strings` must be distinct and start with ""."""
    return EncodedStringVector(type, encoded=(codes.astype(np.int32, copy=False), np.asarray(strings, object)))


def symbols_from_arrow(array: Any, type: Type = SYMBOL) -> Vector:
    """Convert the Arrow dictionary `array` to a vector. Its dictionary may have nulls and duplicates, in any order."""
    strings = array.dictionary.cast(pa.large_string()).fill_null("")
    encoded = pa.concat_arrays([pa.array([""], strings.type), strings]).dictionary_encode()
    indices = array.indices.cast(pa.int32())
    codes = (indices.fill_null(-1) if indices.null_count else indices).to_numpy() + 1
    if len(encoded.dictionary) < len(encoded):  # a string was empty or duplicated
        codes = take_or_fill(encoded.indices.to_numpy(), codes)
    return make_symbol_vector(codes, encoded.dictionary.to_numpy(zero_copy_only=False), type)


def concat_vectors(vectors: Sequence[Vector], type: Type) -> Vector:
    """Concatenate `vectors`, converted to `type`. Strings stay encoded where possible."""
    parts = [casts.convert(vector, type) for vector in vectors]
    if (
        type is STRING
        and parts
        and all(isinstance(part, EncodedStringVector) and "arrow" in part.cache for part in parts)
    ):
        return EncodedStringVector(type, arrow=pa.concat_arrays([part.cache["arrow"] for part in parts]))
    if type is SYMBOL and any(part.is_encoded for part in parts):
        code_by_string = {"": 0}
        chunks = []
        first_strings = parts[0].dictionary_encode()[1]
        if all(part.dictionary_encode()[1] is first_strings for part in parts):
            return make_symbol_vector(np.concatenate([part.dictionary_encode()[0] for part in parts]), first_strings)
        for codes, strings in (part.dictionary_encode() for part in parts):
            if len(strings) > len(codes):
                codes, strings = np.arange(len(codes)), strings.take(codes)
            chunks.append(
                np.array([code_by_string.setdefault(text, len(code_by_string)) for text in strings], np.int32).take(
                    codes
                )
            )
        return make_symbol_vector(np.concatenate(chunks), list(code_by_string))
    return Vector(type, np.concatenate([part.data for part in parts])) if parts else Vector.full(VOID, 0)
