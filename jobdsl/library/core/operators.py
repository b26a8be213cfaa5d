"""The operators as named functions."""

import numpy as np

from jobdsl.library.broadcasting import elementwise
from jobdsl.values import BOOL, Value, Vector, operators
from jobdsl.values.operators import Binary
from jobdsl.values.registry import builtin

_TOLERANCE_FACTOR = 0.999  # a difference of 1 in the last decimal is unequal, however the subtraction rounds


def _register_operator(names: str, operation: Binary, help: str, elementwise: bool = True) -> None:
    builtin(*names.split(), help=help, elementwise=elementwise)(lambda x, y: operation(x, y))


def _xor(x: Value, y: Value) -> Value:
    return operators.bit_xor(operators.not_(x), operators.not_(y))


_register_operator("add", operators.add, "Return X + Y: add numbers, shift temporal values or concatenate strings.")
_register_operator("sub", operators.sub, "Return X - Y, or the difference of two sets.")
_register_operator("mul", operators.mul, "Return X * Y.")
_register_operator("div", operators.div, "Return X / Y, rounded down when both are integers.")
_register_operator("ratio", operators.ratio, "Return X \\ Y, which is always a float.")
_register_operator("mod", operators.mod, "Return X % Y, with the sign of Y.")
_register_operator("pow power", operators.power, "Return X raised to the power Y.")
_register_operator("lt", operators.lt, "Return X < Y. Null is the smallest value.")
_register_operator("le", operators.le, "Return X <= Y. Null is the smallest value.")
_register_operator("gt", operators.gt, "Return X > Y. Null is the smallest value.")
_register_operator("ge", operators.ge, "Return X >= Y. Null is the smallest value.")
_register_operator("eq", operators.eq, "Return X == Y. Null equals null.")
_register_operator("ne", operators.ne, "Return X != Y. Null equals null.")
_register_operator("and", operators.and_, "Return X && Y, which is null if either operand is null.")
_register_operator("or", operators.or_, "Return X || Y, which ignores a single null operand.")
_register_operator("xor", _xor, "Return whether exactly one of X and Y is true.")
_register_operator("bitAnd intersection", operators.bit_and, "Return X & Y: bitwise AND, or the intersection of sets.")
_register_operator("bitOr union", operators.bit_or, "Return X | Y: bitwise OR, or the union of sets.")
_register_operator(
    "bitXor symmetricDifference", operators.bit_xor, "Return X ^ Y: bitwise XOR, or the symmetric difference."
)
_register_operator("between", operators.between, "Return whether X is within the pair Y, inclusive.")
_register_operator(
    "cast", operators.cast_or_reshape, "Return X $ Y: X cast to the type Y, or reshaped to the shape Y.", False
)
_register_operator("dot", operators.dot, "Return X ** Y: the inner product of vectors, or the matrix product.", False)
_register_operator(
    "join", operators.join, "Return X <- Y: concatenate vectors, or the columns of matrices or tables.", False
)
_register_operator(
    "in", operators.is_in, "Return whether each element of X is in the vector, set, dictionary or table Y.", False
)
_register_operator("notIn", lambda x, y: operators.not_(operators.is_in(x, y)), "Return the negation of `in`.", False)
_register_operator(
    "notBetween", lambda x, y: operators.not_(operators.between(x, y)), "Return the negation of `between`."
)


@builtin(elementwise=True)
def lshift(x: Value, bits: Value) -> Value:
    """Return X << bits, the bitwise left shift."""
    return operators.lshift(x, bits)


@builtin(elementwise=True)
def rshift(x: Value, a: Value) -> Value:
    """Return X >> a, the bitwise right shift."""
    return operators.rshift(x, a)


@builtin(elementwise=True)
def neg(x: Value) -> Value:
    """Return -X."""
    return operators.neg(x)


@builtin(elementwise=True)
def not_(x: Value) -> Value:
    """Return !X, which is null where X is null."""
    return operators.not_(x)


@builtin
def seq(start: Value, end: Value) -> Vector:
    """Return start..end: every integer or temporal value from start to end inclusive."""
    return operators.seq(start, end)


@builtin
def pair(a: Value, b: Value) -> Value:
    """Return the pair a:b."""
    return operators.pair(a, b)


@builtin
@elementwise(2)
def eq_float(x: Vector, y: Vector, precision: int = 9) -> Vector:
    """Return whether X and Y are equal to precision decimal places."""
    difference = np.abs(x.to_floats() - y.to_floats())
    return Vector(BOOL, (difference < _TOLERANCE_FACTOR * 10.0**-precision) | (x.get_null_mask() & y.get_null_mask()))
