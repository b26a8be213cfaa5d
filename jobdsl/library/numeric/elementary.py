"""Elementwise mathematical functions. An undefined result, such as log(0), is null."""

import math
from typing import TypeGuard

import numpy as np

from jobdsl.library.broadcasting import elementwise
from jobdsl.library.numeric.operands import make_double_vector, require_in_range, require_numeric
from jobdsl.values import DOUBLE, INT, LONG, Value, Vector, apply_elementwise, cast, make_scalar
from jobdsl.values.arithmetic import apply_float_ufunc
from jobdsl.values.registry import builtin


def _register_float_function(name: str, operation: np.ufunc, help: str) -> None:
    def apply_to_vector(x: Vector) -> Vector:
        return apply_float_ufunc(operation, DOUBLE, require_numeric(x))

    @builtin(name, help=help, elementwise=True)
    def function(x: Value) -> Value:
        return (
            make_scalar(DOUBLE, operation(float(x)))
            if type(x) is float or type(x) is int
            else apply_elementwise(apply_to_vector, x)
        )


_register_float_function("sqrt", np.sqrt, "Return the square root of X.")
_register_float_function("cbrt", np.cbrt, "Return the cube root of X.")
_register_float_function("square", np.square, "Return the square of X as a DOUBLE.")
_register_float_function("reciprocal", np.reciprocal, "Return 1 divided by X.")
_register_float_function("exp", np.exp, "Return e to the power of X.")
_register_float_function("exp2", np.exp2, "Return 2 to the power of X.")
_register_float_function("expm1", np.expm1, "Return exp(X) - 1, accurate for small X.")
_register_float_function("log2", np.log2, "Return the logarithm of X to base 2.")
_register_float_function("log10", np.log10, "Return the logarithm of X to base 10.")
_register_float_function("log1p", np.log1p, "Return log(1 + X), accurate for small X.")
_register_float_function("sin", np.sin, "Return the sine of the angle X in radians.")
_register_float_function("cos", np.cos, "Return the cosine of the angle X in radians.")
_register_float_function("tan", np.tan, "Return the tangent of the angle X in radians.")
_register_float_function("asin", np.arcsin, "Return the angle in radians whose sine is X.")
_register_float_function("acos", np.arccos, "Return the angle in radians whose cosine is X.")
_register_float_function("atan", np.arctan, "Return the angle in radians whose tangent is X.")
_register_float_function("sinh", np.sinh, "Return the hyperbolic sine of X.")
_register_float_function("cosh", np.cosh, "Return the hyperbolic cosine of X.")
_register_float_function("tanh", np.tanh, "Return the hyperbolic tangent of X.")
_register_float_function("asinh", np.arcsinh, "Return the inverse hyperbolic sine of X.")
_register_float_function("acosh", np.arccosh, "Return the inverse hyperbolic cosine of X.")
_register_float_function("atanh", np.arctanh, "Return the inverse hyperbolic tangent of X.")
_register_float_function("deg2rad", np.deg2rad, "Convert X from degrees to radians.")
_register_float_function("rad2deg", np.rad2deg, "Convert X from radians to degrees.")


@builtin(elementwise=True)
def log(x: Value, y: Value = None) -> Value:
    """Return the natural logarithm of X, or its logarithm to base Y."""
    if y is not None:
        return apply_elementwise(
            lambda x, base: make_double_vector(np.log(require_numeric(x).to_floats()) / _compute_base_log(base)), x, y
        )
    if type(x) is float or type(x) is int:
        return math.log(x) if x > 0 else math.nan
    return apply_elementwise(lambda x: apply_float_ufunc(np.log, DOUBLE, require_numeric(x)), x)


def _compute_base_log(base: Vector) -> np.ndarray:
    return make_double_vector(np.log(require_numeric(base).to_floats())).data


@builtin("abs", elementwise=True)
def abs_(x: Value) -> Value:
    """Return the absolute value of X."""
    if type(x) is float or type(x) is int:
        return abs(x)
    return apply_elementwise(lambda x: Vector(x.type, np.abs(require_numeric(x).data)), x)


@builtin("signum", "sign")
@elementwise
def signum(x: Vector) -> Vector:
    """Return 1 where X is positive, -1 where it is negative and 0 where it is zero."""
    return Vector.from_masked(INT, np.sign(require_numeric(x).data), x.find_nulls())


def _round_to_long(operation: np.ufunc, x: Vector) -> Vector:
    return cast(Vector(x.type, operation(x.data)) if require_numeric(x).type.is_floating else x, LONG)


@builtin(elementwise=True)
def floor(x: Value) -> Value:
    """Return the largest integer that is at most X, as a LONG."""
    return (
        make_scalar(LONG, math.floor(x))
        if _is_in_long_range(x)
        else apply_elementwise(lambda x: _round_to_long(np.floor, x), x)
    )


@builtin(elementwise=True)
def ceil(x: Value) -> Value:
    """Return the smallest integer that is at least X, as a LONG."""
    return (
        make_scalar(LONG, math.ceil(x))
        if _is_in_long_range(x)
        else apply_elementwise(lambda x: _round_to_long(np.ceil, x), x)
    )


def _is_in_long_range(x: Value) -> TypeGuard[float]:
    return (type(x) is float or type(x) is int) and abs(x) < 2**62


@builtin("round")
@elementwise
def round_(x: Vector, precision: int = 0) -> Vector:
    """Round X to precision decimals, with halves away from zero. The result is a LONG if precision is 0."""
    if not require_in_range(0, 10, precision, "precision"):
        return cast(require_numeric(x), LONG)
    values = require_numeric(x).to_floats()
    scaled = values * 10**precision
    return make_double_vector(
        np.where(np.abs(scaled) < 2**52, np.trunc(scaled + np.copysign(0.5, scaled)) / 10**precision, values)
    )
