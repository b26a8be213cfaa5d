"""The base classes of non-scalar values, and the functions that describe any value."""

import functools
import os
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, Self

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.scalars import get_value_type
from jobdsl.values.types import FORMS, Type, Value


class Object:
    """A value that is not a scalar."""

    __slots__ = ()
    type: Type
    form = FORMS["SCALAR"]

    @property
    def type_name(self) -> str:
        return self.type.name

    def copy(self) -> Object:
        """Return the value that an assignment stores. An immutable value returns itself."""
        return self

    def to_string(self) -> str:
        """Return the display string of a function, code or handle. `to_text` formats containers."""
        return self.type_name


class Container(Object):
    """A value of any form but scalar. Its length is its number of items, matrix cells or table rows."""

    __slots__ = ()

    @abstractmethod
    def __len__(self) -> int: ...


class Column(Container):
    """A sequence that can be a column of a table: a vector, a tuple or an array vector."""

    __slots__ = ()
    form = FORMS["VECTOR"]

    @abstractmethod
    def copy(self) -> Column: ...

    def __iter__(self) -> Iterator[Value]:
        return map(self.item, range(len(self)))

    @abstractmethod
    def item(self, position: int) -> Value:
        """Return the item at `position`, or null if that is out of range."""

    @abstractmethod
    def take(self, positions: np.ndarray) -> Column:
        """Return the items at `positions`, with null for each position that is out of range."""

    def filter(self, mask: np.ndarray) -> Self:
        """Return the items where `mask` is true."""
        return self.take(np.flatnonzero(mask))  # type: ignore[return-value]  # take() returns the same class

    def slice(self, start: int, stop: int) -> Column:
        """Return the items from `start` up to `stop`, clipped to the column's length."""
        return self.take(np.arange(*slice(start, stop).indices(len(self))))

    @abstractmethod
    def get_null_mask(self) -> np.ndarray: ...

    @abstractmethod
    def append(self, value: Value) -> None: ...

    @abstractmethod
    def put(self, indices: int | np.ndarray, value: Value) -> None: ...

    @abstractmethod
    def replace_contents(self, other: Any) -> None:
        """Replace this column's items with those of `other`, a column of the same class."""

    def truncate(self, size: int) -> None:
        """Drop the items after the first `size`."""
        self.replace_contents(self.slice(0, size))

    def check_indices(self, indices: int | np.ndarray) -> None:
        """Raise `Error` if the index or array of indices `indices` is out of range."""
        if not isinstance(indices, int) and not len(indices):
            return
        size = len(self)
        for position in (indices,) if isinstance(indices, int) else (indices.min(), indices.max()):
            if not 0 <= position < size:
                raise Error(f"The index {position} is out of range for a vector of {size} items.")


def copy_value[V: Value](x: V) -> V:
    """Return a copy of `x` that later changes to `x` do not affect, as an assignment stores it."""
    return x.copy() if isinstance(x, Object) else x  # type: ignore[return-value]


def get_form(x: Value) -> int:
    """Return the form of `x` as a value of `FORMS`. It is 0 unless `x` is a `Container`."""
    return x.form if isinstance(x, Object) else FORMS["SCALAR"]


def typestr(x: Value) -> str:
    """Return the type and form of `x` as the script's `typestr` does, such as "FAST INT VECTOR"."""
    return x.type_name if isinstance(x, Object) else get_value_type(x).name


def get_size(x: Value) -> int:
    """Return the number of items, matrix cells or table rows in `x`, or 1 if it is not a container."""
    return len(x) if isinstance(x, Container) else 1


@functools.cache
def _get_memory_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def check_size(count: int, item_bytes: int = 8) -> int:
    """Return `count`, or raise `Error` if it is negative or that many items of `item_bytes` exceed memory."""
    if count < 0:
        raise Error(f"A size cannot be negative, but is {count}.")
    if count >= 2**31 or count * item_bytes > _get_memory_bytes():
        raise Error(f"The size {count:,} is too large: that many items do not fit in memory.")
    return count
