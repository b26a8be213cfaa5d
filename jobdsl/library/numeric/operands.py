"""Argument validation and array conversion for numeric built-ins."""

from collections.abc import Collection

import numpy as np

from jobdsl.compute.nulls import set_null_where
from jobdsl.errors import Error
from jobdsl.values import DOUBLE, LONG, VOID, Vector
from jobdsl.values.factorize import compute_order_codes


def require_numeric(x: Vector) -> Vector:
    """Return `x`, or raise `Error` if its type is neither numeric nor VOID."""
    if not x.type.is_numeric and x.type is not VOID:
        raise Error(f"Expected numbers, not {x.type} values.")
    return x


def widen_vector(x: Vector) -> Vector:
    """Convert `x` to the type of its sum, LONG or DOUBLE."""
    if require_numeric(x).type.is_floating:
        return Vector(DOUBLE, x.data)
    return x if x.type is LONG else Vector.from_masked(LONG, x.data, x.find_nulls())


def to_numeric_array(x: Vector) -> np.ndarray:
    """Return the numbers in `x` as an array. Temporal values are counts of their unit."""
    return x.to_floats() if x.type.dtype.kind == "O" else x.data


def to_ordinals(x: Vector) -> np.ndarray:
    """Return numeric keys that have the same order and the same nulls as `x`."""
    if x.type.dtype.kind != "O":
        return x.data
    codes, _ = compute_order_codes(x)
    return set_null_where(codes, codes == 0)


def make_double_vector(values: np.ndarray) -> Vector:
    return Vector.from_floats(DOUBLE, values)


def require_choice(choices: Collection[str], choice: str, name: str) -> str:
    """Return `choice`, or raise `Error` for the parameter `name` if it is not in `choices`."""
    if choice not in choices:
        raise Error(f"{name} must be one of {', '.join(choices)}, not '{choice}'.")
    return choice


def require_in_range(low: float, high: float, number: float, name: str) -> float:
    """Return `number`, or raise `Error` for the parameter `name` unless `low <= number <= high`."""
    if not low <= number <= high:
        raise Error(f"{name} must be from {low} to {high}, not {number:g}.")
    return number
