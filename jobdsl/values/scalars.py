"""Scalars. The most common are native Python int, float, bool, str and None, so that script loops are fast."""

import math
import re
from dataclasses import dataclass
from typing import Any, ClassVar, TypeIs

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.types import (
    BLOB,
    BOOL,
    DOUBLE,
    DURATION,
    FLOAT,
    INT,
    LONG,
    NANOS_PER_DAY,
    STRING,
    UNIT_NANOS,
    VOID,
    Type,
    Value,
)  # fmt: skip

INT_MAX = 2**31 - 1
_FLOAT_OVERFLOW = 2.0**128 - 2.0**103  # the smallest magnitude that rounds to a 32-bit infinity


class Scalar:
    """A scalar with no native Python type, such as a LONG, a date or a typed null. Create it with `make_scalar`."""

    __slots__ = ("raw", "type")

    def __init__(self, type: Type, raw: Any) -> None:
        self.type = type
        self.raw = raw

    def __eq__(self, other: object) -> bool:
        return type(other) is Scalar and self.type is other.type and (self.raw is other.raw or self.raw == other.raw)

    def __hash__(self) -> int:
        return hash(self.raw)

    def __repr__(self) -> str:
        return f"Scalar({self.type}, {self.raw!r})"


class Blob(str):
    """A BLOB scalar. It is a `str`, so that every string function accepts it."""

    __slots__ = ()


_DURATION_NANOS = {"w": 7 * NANOS_PER_DAY, "d": NANOS_PER_DAY, "H": UNIT_NANOS["h"]} | {
    unit: UNIT_NANOS[unit] for unit in ("m", "s", "ms", "us", "ns")
}


@dataclass(frozen=True, slots=True)
class Duration:
    """A count of y, M, w, d, B, H, m, s, ms, us or ns, or of the trading days of a calendar such as XNYS."""

    count: int
    unit: str
    type: ClassVar[Type] = DURATION

    @classmethod
    def parse(cls, text: str) -> Duration:
        match = re.fullmatch(r"([-+]?\d{1,18})(ms|us|ns|[yMwdBHms]|[A-Z]{3,})", text.strip())
        if not match:
            raise Error(f"'{text}' is not a duration: expected an integer and one of y M w d B H m s ms us ns.")
        return cls(int(match[1]), match[2])

    @property
    def nanos(self) -> int | None:
        """The length in nanoseconds, or None if it depends on the calendar."""
        return self.count * _DURATION_NANOS[self.unit] if self.unit in _DURATION_NANOS else None

    def __str__(self) -> str:
        return f"{self.count}{self.unit}"


ScalarValue = bool | int | float | str | Scalar | Duration | None

NATIVE_TYPES: dict[type, Type] = {int: INT, float: DOUBLE, str: STRING, Blob: BLOB, bool: BOOL, type(None): VOID}
SCALAR_CLASSES = frozenset({*NATIVE_TYPES, Scalar, Duration})


def make_scalar(type: Type, raw: Any) -> ScalarValue:
    """Return the scalar of `type` for the `raw` value. Integers wrap around, and infinities become null."""
    if type.dtype.kind == "i":
        raw = int(raw)
        low = type.null
        if not low < raw < -low:
            raw = (raw - low) % (-2 * low) + low
        if raw != low:
            if type is INT:
                return raw
            if type is BOOL:
                return raw != 0
        return None if type is VOID else Scalar(type, raw)
    if type is DOUBLE:
        return float(raw) if math.isfinite(raw) else math.nan
    if type is FLOAT:
        return Scalar(FLOAT, float(np.float32(raw)) if abs(raw) < _FLOAT_OVERFLOW else math.nan)
    if type is BLOB:
        return Blob(raw)
    return str(raw) if type.is_text else Scalar(type, raw)


def make_integer(number: Any) -> ScalarValue:
    """Return `number` as an INT, or as a LONG if it is out of INT's range."""
    return int(number) if -INT_MAX <= number <= INT_MAX else make_scalar(LONG, number)


def round_float(x: float, precision: int) -> float:
    """Round `x` half away from zero to `precision` decimals, which must be at least 1."""
    scale = 10**precision
    scaled = x * scale
    return math.trunc(scaled + math.copysign(0.5, scaled)) / scale if abs(scaled) < 2**52 else float(x)


def make_null(type: Type) -> ScalarValue:
    """Return the null of `type`, or the untyped NULL if it has none."""
    return make_scalar(type, type.null) if type.is_element_type else None


def get_raw(x: Value) -> Any:
    """Return the raw value that a vector stores for the scalar `x`."""
    if type(x) is Scalar:
        return x.raw
    if type(x) is Blob:
        return str(x)
    return VOID.null if x is None else x


def is_scalar(x: Value) -> TypeIs[ScalarValue]:
    """Return whether `x` is a single number, string, time, duration or null."""
    return type(x) in SCALAR_CLASSES


def is_null(x: Value) -> bool:
    """Return whether `x` is a null scalar."""
    if type(x) is Scalar:
        return x.raw == x.type.null or x.raw != x.raw
    if type(x) is float:
        return x != x
    return not x if isinstance(x, str) else x is None


def get_value_type(x: Value) -> Type:
    """Return the type of the scalar `x`, or the item type of the container `x`."""
    return NATIVE_TYPES.get(type(x)) or x.type  # type: ignore[union-attr]  # non-native values have a type
