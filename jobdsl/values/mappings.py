"""Sets and dictionaries. Both wrap a Python dict whose keys are raw values of the key type."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import casts
from jobdsl.values.base import Column, Container, copy_value, typestr
from jobdsl.values.scalars import NATIVE_TYPES, ScalarValue, is_scalar, make_null, make_scalar
from jobdsl.values.sequences import Tuple, as_column
from jobdsl.values.types import ANY, DOUBLE, FORMS, STRING, VOID, Type, Value
from jobdsl.values.vectors import Vector


class KeyedContainer(Container):
    """The base class of sets and dictionaries."""

    __slots__ = ("entries", "key_class", "key_type")

    def __init__(self, key_type: Type) -> None:
        if not key_type.is_element_type or key_type is VOID:
            raise Error(f"Keys cannot be of type {key_type}.")
        self.key_type = key_type
        self.entries: dict[Any, Value] = {}
        # Scalars of this Python class are valid raw keys without conversion.
        self.key_class: type | None = None
        if key_type.is_text:
            self.key_class = str
        elif key_type.is_integral and key_type.dtype.itemsize > 2:
            self.key_class = int

    def __len__(self) -> int:
        return len(self.entries)

    def to_raw_key(self, key: Value) -> Any:
        if type(key) is self.key_class:
            return key
        if not is_scalar(key):
            raise Error(f"A key must be a scalar, not {typestr(key)}.")
        raw = casts.convert_to_raw(key, self.key_type)
        return raw if raw == raw else math.nan  # a dict matches NaN only by identity

    def to_raw_keys(self, keys: Value) -> list[Any]:
        raws = casts.convert(casts.as_vector(keys, self.key_type), self.key_type).data.tolist()
        return [raw if raw == raw else math.nan for raw in raws] if self.key_type.is_floating else raws

    def to_lookup_key(self, key: Value) -> Any:
        """Return the raw value of `key`, or None, which is never a key, if it is out of the key type's range."""
        try:
            return self.to_raw_key(key)
        except casts.LossyConversionError:
            return None

    def to_lookup_keys(self, keys: Value) -> list[Any]:
        try:
            return self.to_raw_keys(keys)
        except casts.LossyConversionError:
            return [self.to_lookup_key(key) for key in casts.as_vector(keys)]

    def keys(self) -> Vector:
        return Vector(self.key_type, np.array(list(self.entries), self.key_type.dtype))

    def contains(self, key: Value) -> bool:
        return self.to_lookup_key(key) in self.entries

    def erase(self, keys: Value) -> None:
        for raw in self.to_lookup_keys(keys):
            self.entries.pop(raw, None)

    @abstractmethod
    def with_entries(self, entries: dict[Any, Value]) -> Self: ...


class Set(KeyedContainer):
    """Distinct scalars of one type."""

    __slots__ = ()
    form = FORMS["SET"]

    def __init__(self, type: Type, members: Vector | None = None) -> None:
        super().__init__(type)
        if members is not None:
            self.append(members)

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.key_type

    @property
    def type_name(self) -> str:
        return f"{self.type} SET"

    def keys(self) -> Vector:
        """Return the members, newest first, which is how DolphinDB lists a small set."""
        return Vector(self.type, super().keys().data[::-1])

    def append(self, members: Value) -> None:
        self.entries.update(
            dict.fromkeys([self.to_raw_key(members)] if is_scalar(members) else self.to_raw_keys(members))
        )

    def with_entries(self, entries: dict[Any, Value]) -> Set:
        result = Set(self.type)
        result.entries = entries
        return result

    def copy(self) -> Set:
        return self.with_entries(self.entries.copy())


class Dictionary(KeyedContainer):
    """A mapping whose entries keep insertion order, even if `ordered` is false."""

    __slots__ = ("ordered", "type")
    form = FORMS["DICT"]

    def __init__(self, key_type: Type, value_type: Type, ordered: bool = False) -> None:
        super().__init__(key_type)
        self.type = value_type if value_type.is_element_type and value_type is not VOID else ANY
        self.ordered = ordered

    @staticmethod
    def from_columns(keys: Column, values: Column, ordered: bool = False) -> Dictionary:
        keys = casts.as_vector(keys)
        result = Dictionary(keys.type, values.type, ordered)
        result.update(keys, values)
        return result

    @staticmethod
    def from_fields(fields: Mapping[str, Value]) -> Dictionary:
        result = Dictionary(STRING, ANY, ordered=True)
        result.entries = dict(fields)
        return result

    @property
    def value_type(self) -> Type:
        return self.type

    @property
    def type_name(self) -> str:
        return f"{self.key_type}->{self.type} DICTIONARY"

    def get(self, key: Value) -> Value:
        value = self.entries.get(key if type(key) is self.key_class else self.to_lookup_key(key))
        return make_null(self.type) if value is None else value

    def get_many(self, keys: Value) -> Column:
        return self._pack_values([self.entries.get(raw) for raw in self.to_lookup_keys(keys)])

    def put(self, key: Value, value: Value) -> None:
        if self.type is ANY:
            value = copy_value(value)
        elif NATIVE_TYPES.get(type(value)) is not self.type:
            value = make_scalar(self.type, casts.convert_to_raw(value, self.type))
        self.entries[key if type(key) is self.key_class else self.to_raw_key(key)] = value

    def update(self, keys: Value, values: Value) -> None:
        raws = self.to_raw_keys(keys)
        column = as_column(values, len(raws))
        if len(column) != len(raws):
            raise Error(f"keys and values must have the same length, not {len(raws)} and {len(column)}.")
        if self.type is not ANY:
            column = casts.convert(casts.as_vector(column, self.type), self.type)
        self.entries.update(zip(raws, column.copy(), strict=True))

    def values(self) -> Column:
        return self._pack_values(list(self.entries.values()))

    def items(self) -> Iterator[tuple[ScalarValue, Value]]:
        return zip(self.keys(), list(self.entries.values()), strict=True)

    def with_values(self, values: Column) -> Dictionary:
        """Return a dictionary with the same keys and the new `values`."""
        return Dictionary.from_columns(self.keys(), values, self.ordered)

    def with_entries(self, entries: dict[Any, Value]) -> Dictionary:
        result = Dictionary(self.key_type, self.type, self.ordered)
        result.entries = entries
        return result

    def copy(self) -> Dictionary:
        if self.type is ANY:
            return self.with_entries({key: copy_value(value) for key, value in self.entries.items()})
        return self.with_entries(self.entries.copy())

    def _pack_values(self, values: list[Value]) -> Column:
        if self.type is ANY:
            return Tuple([copy_value(value) for value in values])
        return Vector(DOUBLE, np.array(values, float)) if self.type is DOUBLE else Vector.from_items(self.type, values)
