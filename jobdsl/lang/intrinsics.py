"""Native equivalents of built-ins for common argument types, which avoid the call overhead in loops."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from jobdsl.values import LONG, Dictionary, Scalar, Tuple, Vector
from jobdsl.values.mappings import KeyedContainer, Set
from jobdsl.values.scalars import round_float


class Intrinsic(NamedTuple):
    """`function` replaces the built-in if the arguments match `argument_types` and pass `guard`."""

    argument_types: tuple[set[type], ...]
    function: Callable[..., Any]
    guard: Callable[..., bool] | None = None


NUMBER: set[type] = {int, float}
INT: set[type] = {int}
STRING: set[type] = {str}


def _select_max(a: float, b: float) -> float:
    return a if a > b or b != b else b


def _select_min(a: float, b: float) -> float:
    return a if a < b or a != a else b


def _have_same_type(a: float, b: float) -> bool:
    return type(a) is type(b)


def _contains_key(key: int | str, collection: KeyedContainer) -> bool:
    return key in collection.entries


# Keyed by built-in name and argument count. A null DOUBLE is NaN, which fails every comparison.
INTRINSICS: dict[tuple[str, int], Intrinsic] = {
    ("abs", 1): Intrinsic((NUMBER,), abs),
    ("sqrt", 1): Intrinsic((NUMBER,), math.sqrt, (0.0).__le__),
    ("log", 1): Intrinsic((NUMBER,), math.log, (0.0).__lt__),
    ("exp", 1): Intrinsic((NUMBER,), math.exp, (700.0).__gt__),
    ("sin", 1): Intrinsic((NUMBER,), math.sin),
    ("cos", 1): Intrinsic((NUMBER,), math.cos),
    ("round", 2): Intrinsic((NUMBER, INT), round_float, lambda _, precision: 0 < precision <= 10),
    ("max", 2): Intrinsic((NUMBER, NUMBER), _select_max, _have_same_type),
    ("min", 2): Intrinsic((NUMBER, NUMBER), _select_min, _have_same_type),
    ("isNull", 1): Intrinsic((NUMBER,), math.isnan),
    ("double", 1): Intrinsic((NUMBER,), float),
    ("long", 1): Intrinsic((INT,), lambda number: Scalar(LONG, number)),
    ("string", 1): Intrinsic(({int, str},), str),
    ("strlen", 1): Intrinsic((STRING,), len),
    ("upper", 1): Intrinsic((STRING,), str.upper),
    ("lower", 1): Intrinsic((STRING,), str.lower),
    ("startsWith", 2): Intrinsic((STRING, STRING), str.startswith),
    ("endsWith", 2): Intrinsic((STRING, STRING), str.endswith),
    ("strpos", 2): Intrinsic((STRING, STRING), str.find),
    ("left", 2): Intrinsic((STRING, INT), lambda text, count: text[:count], lambda _, count: count >= 0),
    ("substr", 3): Intrinsic(
        (STRING, INT, INT),
        lambda text, start, count: text[start : start + count],
        lambda _, start, count: start >= 0 <= count,
    ),
    ("size", 1): Intrinsic(({Vector, Tuple, Dictionary},), len),
    ("in", 2): Intrinsic(
        ({int, str}, {Dictionary, Set}), _contains_key, lambda key, collection: type(key) is collection.key_class
    ),
}
