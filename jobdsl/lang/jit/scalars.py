"""Operations on numeric and temporal scalars, compiled by Numba."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jobdsl.compute.jit import register_jitable
from jobdsl.lang.jit.layout import (
    BOOL,
    CHAR,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    MINUTE,
    NANOTIME,
    NANOTIMESTAMP,
    NULL,
    SECOND,
    SHORT,
    TIME,
    TIMESTAMP,
    VOID,
)
from jobdsl.lang.jit.native_bridge import Call, Integer, Tagged, call_interpreter, is_float, is_unlikely, set_tag

MAX_EXACT_INTEGER = 2**53  # a DOUBLE represents every integer up to this exactly


@register_jitable
def is_number(tag: int) -> bool:
    return (tag <= LONG) | is_float(tag)


@register_jitable
def is_integer(tag: int) -> bool:
    return (tag >= CHAR) & (tag <= LONG)


@register_jitable
def is_temporal(tag: int) -> bool:
    return (tag > LONG) & (tag < FLOAT)


@register_jitable
def is_missing(x: Tagged) -> bool:
    return x[2] != x[2] if is_float(x[0]) else x[1] == NULL


@register_jitable
def get_bit_width(tag: int) -> int:
    if tag == LONG or TIMESTAMP <= tag <= NANOTIMESTAMP:
        return 64
    if tag <= CHAR:
        return 8
    return 16 if tag == SHORT else 32


@register_jitable
def make_integer(tag: int, number: Integer) -> Tagged:
    """Return `number` wrapped to the width of the integer type `tag`, whose minimum value is null."""
    unused_bits = 64 - get_bit_width(tag)
    shifted = number << unused_bits
    if is_unlikely(shifted == NULL):
        return tag, NULL, 0.0
    return tag, shifted >> unused_bits, 0.0


@register_jitable
def make_float(tag: int, number: float) -> Tagged:
    if tag == FLOAT:
        number = np.float64(np.float32(number))
    if is_unlikely(abs(number) == math.inf):
        return tag, 0, math.nan
    return tag, 0, number


@register_jitable
def make_bool(condition: bool) -> Tagged:
    return BOOL, np.int64(condition), 0.0


@register_jitable
def to_float(x: Tagged) -> float:
    if is_float(x[0]):
        return x[2]
    return math.nan if is_unlikely(x[1] == NULL) else np.float64(x[1])


@register_jitable
def convert_number(x: Tagged, tag: int) -> Tagged:
    """Return the number `x` converted to the numeric type `tag`."""
    if x[0] == tag:
        return x
    if is_float(tag):
        return make_float(tag, to_float(x))
    if is_missing(x):
        return tag, NULL, 0.0
    if tag == BOOL:
        return make_bool(to_float(x) != 0)
    if not is_float(x[0]):
        return make_integer(tag, x[1])
    rounded = np.trunc(x[2] + math.copysign(0.49999999999999994, x[2]))
    return tag, np.int64(rounded) if abs(rounded) < 2.0 ** (get_bit_width(tag) - 1) else NULL, 0.0


@register_jitable
def is_in_range(x: Tagged, tag: int) -> bool:
    """Return whether converting `x` to the type `tag` neither overflows nor produces null."""
    if (x[0] <= tag) | (tag == BOOL) | is_missing(x):
        return True
    y = convert_number(x, tag)
    return not is_missing(y) if is_float(x[0]) else y[1] == x[1]


@register_jitable
def is_true(call: Call, site: int, x: Tagged) -> bool:
    if x[0] > DOUBLE:
        return call_interpreter(call, site, x, x, x)[1] == 1
    return abs(x[2]) > 0 if is_float(x[0]) else (x[1] != 0) & (x[1] != NULL)


Operation = Callable[[Call, int, Tagged, Tagged], Tagged]


def _make_arithmetic(
    integer_operation: Callable[[int, int], Any], float_operation: Callable[[float, float], float]
) -> Operation:
    integer_operation, float_operation = register_jitable(integer_operation), register_jitable(float_operation)

    @register_jitable
    def apply_arithmetic(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
        tag = max(a[0], b[0])
        if tag <= LONG:
            tag = INT if tag <= BOOL else tag
            if is_unlikely((a[1] == NULL) | (b[1] == NULL)):
                return tag, NULL, 0.0
            number = integer_operation(a[1], b[1])
            return (tag, NULL, 0.0) if is_unlikely(number == NULL) else make_integer(tag, number)
        if is_number(a[0]) & is_number(b[0]):
            return make_float(tag, float_operation(convert_number(a, tag)[2], convert_number(b, tag)[2]))
        return call_interpreter(call, site, a, b, b)

    return apply_arithmetic


# Unsigned, because the compiler assumes that signed numbers never overflow.
_add = _make_arithmetic(lambda a, b: np.int64(np.uint64(a) + np.uint64(b)), lambda a, b: a + b)
_sub = _make_arithmetic(lambda a, b: np.int64(np.uint64(a) - np.uint64(b)), lambda a, b: a - b)
mul = _make_arithmetic(lambda a, b: np.int64(np.uint64(a) * np.uint64(b)), lambda a, b: a * b)
div = _make_arithmetic(lambda a, b: _divide_with_remainder(a, b)[0], lambda a, b: a / b)
mod = _make_arithmetic(lambda a, b: _divide_with_remainder(a, b)[1], lambda a, b: a % b if b else math.nan)


@register_jitable
def _divide_with_remainder(a: int, b: int) -> tuple[Integer, Integer]:
    if is_unlikely((a < 0) | (b <= 0)):
        return (a // b, a % b) if b else (NULL, NULL)
    return np.int64(np.uint64(a) // np.uint64(b)), np.int64(np.uint64(a) % np.uint64(b))


@register_jitable
def shift_temporal(temporal: Tagged, count: int) -> Tagged:
    tag = temporal[0]
    if temporal[1] == NULL or count == NULL:
        return tag, NULL, 0.0
    if tag == MINUTE:
        units_per_day = 1440
    elif tag == SECOND:
        units_per_day = 86400
    elif tag == TIME:
        units_per_day = 86400_000
    else:
        units_per_day = 86400 * 10**9
    total = np.int64(np.uint64(temporal[1]) + np.uint64(count))
    return (tag, total % units_per_day, 0.0) if TIME <= tag <= SECOND or tag == NANOTIME else make_integer(tag, total)


@register_jitable
def add(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    return shift_temporal(a, b[1]) if is_temporal(a[0]) & is_integer(b[0]) else _add(call, site, a, b)


@register_jitable
def sub(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_temporal(a[0]) & is_integer(b[0]):
        return shift_temporal(a, NULL if b[1] == NULL else -b[1])
    if is_temporal(a[0]) & (a[0] == b[0]):
        tag = LONG if get_bit_width(a[0]) == 64 else INT
        a, b = set_tag(tag, a), set_tag(tag, b)
    return _sub(call, site, a, b)


@register_jitable
def is_exact(x: Tagged) -> bool:
    """Return whether `x` is a number that a DOUBLE represents exactly."""
    return (
        (x[0] < LONG)
        | is_float(x[0])
        | ((x[0] == LONG) & ((x[1] == NULL) | ((x[1] >= -MAX_EXACT_INTEGER) & (x[1] <= MAX_EXACT_INTEGER))))
    )


@register_jitable
def ratio(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_exact(a) & is_exact(b):
        return make_float(DOUBLE, to_float(a) / to_float(b))
    return _set_tag_if_numeric(DOUBLE, a, b, call_interpreter(call, site, a, b, b))


@register_jitable
def _set_tag_if_numeric(tag: int, a: Tagged, b: Tagged, result: Tagged) -> Tagged:
    """Return `result` with the static `tag` if `a` and `b` are both numbers, otherwise unchanged."""
    return set_tag(tag, result) if is_number(a[0]) & is_number(b[0]) else result


@register_jitable
def pow(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_number(a[0]) & is_number(b[0]):
        return make_float(DOUBLE, math.nan if is_missing(a) | is_missing(b) else math.pow(to_float(a), to_float(b)))
    return call_interpreter(call, site, a, b, b)


def _make_comparison(
    integer_operation: Callable[[int, int], bool], float_operation: Callable[[float, float], bool]
) -> Operation:
    integer_operation, float_operation = register_jitable(integer_operation), register_jitable(float_operation)

    @register_jitable
    def apply_comparison(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
        if (max(a[0], b[0]) <= LONG) | (is_temporal(a[0]) & ((a[0] == b[0]) | (b[0] == VOID))):
            return make_bool(integer_operation(a[1], b[1]))
        if is_exact(a) & is_exact(b):
            return make_bool(float_operation(to_float(a), to_float(b)))
        return _set_tag_if_numeric(BOOL, a, b, call_interpreter(call, site, a, b, b))

    return apply_comparison


# Null is the smallest value, and equals itself.
lt = _make_comparison(lambda a, b: a < b, lambda a, b: (b == b) & (not a >= b))
le = _make_comparison(lambda a, b: a <= b, lambda a, b: (a != a) | (a <= b))
gt = _make_comparison(lambda a, b: a > b, lambda a, b: (a == a) & (not a <= b))
ge = _make_comparison(lambda a, b: a >= b, lambda a, b: (b != b) | (a >= b))
eq = _make_comparison(lambda a, b: a == b, lambda a, b: (a == b) | ((a != a) & (b != b)))
ne = _make_comparison(lambda a, b: a != b, lambda a, b: (a != b) & ((a == a) | (b == b)))


def _make_bitwise(operation: Callable[[int, int], int], is_shift: bool = False) -> Operation:
    operation = register_jitable(operation)

    @register_jitable
    def apply_bitwise(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
        tag = max(a[0], b[0])
        if not (is_integer(a[0]) & is_integer(b[0])):
            return call_interpreter(call, site, a, b, b)
        if (a[1] == NULL) | (b[1] == NULL) | (is_shift & (not 0 <= b[1] < get_bit_width(tag))):
            return set_tag(tag, call_interpreter(call, site, a, b, b))
        return make_integer(tag, operation(a[1], b[1]))

    return apply_bitwise


bit_and, bit_or, bit_xor = (
    _make_bitwise(lambda a, b: a & b),
    _make_bitwise(lambda a, b: a | b),
    _make_bitwise(lambda a, b: a ^ b),
)
lshift, rshift = _make_bitwise(lambda a, b: a << b, is_shift=True), _make_bitwise(lambda a, b: a >> b, is_shift=True)


@register_jitable
def and_(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_number(a[0]) & is_number(b[0]):
        return BOOL, min(convert_number(a, BOOL)[1], convert_number(b, BOOL)[1]), 0.0  # null < false < true
    return call_interpreter(call, site, a, b, b)


@register_jitable
def or_(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_number(a[0]) & is_number(b[0]):
        return BOOL, max(convert_number(a, BOOL)[1], convert_number(b, BOOL)[1]), 0.0
    return call_interpreter(call, site, a, b, b)


def _make_extremum(compare: Operation) -> Operation:
    @register_jitable
    def select_extremum(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
        tag = max(a[0], b[0])
        are_comparable = (a[0] == b[0]) | (is_number(a[0]) & is_number(b[0]) & (tag != FLOAT))
        if are_comparable & (tag <= DOUBLE) & (b[0] != VOID):  # a NULL there counts as no second argument
            a, b = convert_number(a, tag), convert_number(b, tag)
            return a if compare(call, site, a, b)[1] else b
        return call_interpreter(call, site, a, b, b)

    return select_extremum


maximum, minimum = _make_extremum(gt), _make_extremum(lt)


@register_jitable
def fill_null(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if (a[0] != VOID) & is_number(a[0]) & is_number(b[0]):
        if is_unlikely(is_missing(a) & (not is_in_range(b, a[0]))):
            call_interpreter(call, site, a, b, b)  # raises the error
        return convert_number(b, a[0]) if is_missing(a) else a
    return call_interpreter(call, site, a, b, b)


@register_jitable
def round_to(call: Call, site: int, a: Tagged, b: Tagged) -> Tagged:
    if is_number(a[0]) & is_integer(b[0]) & (b[1] > 0) & (b[1] <= 10):
        scale = np.float64(10 ** b[1])
        scaled = to_float(a) * scale
        return DOUBLE, 0, np.trunc(scaled + math.copysign(0.5, scaled)) / scale if abs(scaled) < 2**52 else to_float(a)
    return call_interpreter(call, site, a, b, b)


@register_jitable
def iif(call: Call, site: int, a: Tagged, b: Tagged, c: Tagged) -> Tagged:
    if max(a[0], b[0], c[0]) > DOUBLE:
        return call_interpreter(call, site, a, b, c)
    if is_missing(a):
        return (b[0], 0, math.nan) if is_float(b[0]) else (b[0], NULL, 0.0)
    return b if is_true(call, site, a) else c


@register_jitable
def cdf_normal(call: Call, site: int, a: Tagged, b: Tagged, c: Tagged) -> Tagged:
    if not (is_number(a[0]) & is_number(b[0]) & is_number(c[0])):
        return call_interpreter(call, site, a, b, c)
    if to_float(b) <= 0:
        call_interpreter(call, site, a, b, c)  # raises the error
    return DOUBLE, 0, 0.5 * math.erfc((to_float(a) - to_float(c)) / to_float(b) * math.sqrt(0.5))


def _make_unary(operation: Callable[[Tagged], Tagged]) -> Callable[[Call, int, Tagged], Tagged]:
    operation = register_jitable(operation)

    @register_jitable
    def apply_unary(call: Call, site: int, x: Tagged) -> Tagged:
        return operation(x) if is_number(x[0]) & (x[0] != VOID) else call_interpreter(call, site, x, x, x)

    return apply_unary


def _make_cast(tag: int) -> Callable[[Call, int, Tagged], Tagged]:
    return _make_unary(lambda x: convert_number(x, tag))


def _make_float_function(function: np.ufunc) -> Callable[[Call, int, Tagged], Tagged]:
    return _make_unary(lambda x: make_float(DOUBLE, function(to_float(x))))


def _make_rounding(function: np.ufunc) -> Callable[[Call, int, Tagged], Tagged]:
    return _make_unary(lambda x: convert_number((x[0], x[1], function(x[2])), LONG))


@register_jitable
def _negate(x: Tagged) -> Tagged:
    return INT if x[0] == BOOL else x[0], NULL if x[1] == NULL else -x[1], -x[2]


@register_jitable
def is_null(call: Call, site: int, x: Tagged) -> Tagged:
    return make_bool(is_missing(x)) if x[0] <= DOUBLE else call_interpreter(call, site, x, x, x)


@register_jitable
def is_valid(call: Call, site: int, x: Tagged) -> Tagged:
    return make_bool(not is_missing(x)) if x[0] <= DOUBLE else call_interpreter(call, site, x, x, x)


_FLOAT_FUNCTIONS = {
    **{name: getattr(np, name) for name in "sqrt cbrt square exp exp2 expm1 log log2 log10 log1p".split()},  # noqa: SIM905
    **{name: getattr(np, name) for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "deg2rad", "rad2deg")},
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
}

# The native implementations of built-ins, keyed by name and argument count.
BUILTINS: dict[str, Callable[..., Tagged]] = {
    **{f"{name}_1": _make_float_function(function) for name, function in _FLOAT_FUNCTIONS.items()},
    "bool_1": _make_cast(BOOL),
    "char_1": _make_cast(CHAR),
    "short_1": _make_cast(SHORT),
    "int_1": _make_cast(INT),
    "long_1": _make_cast(LONG),
    "float_1": _make_cast(FLOAT),
    "double_1": _make_cast(DOUBLE),
    "round_1": _make_cast(LONG),
    "floor_1": _make_rounding(np.floor),
    "ceil_1": _make_rounding(np.ceil),
    "round_2": round_to,
    "neg_1": _make_unary(lambda x: _negate(x)),
    "abs_1": _make_unary(lambda x: (x[0], NULL if x[1] == NULL else abs(x[1]), abs(x[2]))),
    "not_1": _make_unary(lambda x: (BOOL, NULL, 0.0) if is_missing(x) else make_bool(to_float(x) == 0)),
    "signum_1": _make_unary(lambda x: convert_number((DOUBLE, 0, np.sign(to_float(x))), INT)),
    "isNull_1": is_null,
    "isValid_1": is_valid,
    "nullFill_2": fill_null,
    "iif_3": iif,
    "add_2": add,
    "sub_2": sub,
    "mul_2": mul,
    "div_2": div,
    "mod_2": mod,
    "ratio_2": ratio,
    "pow_2": pow,
    "lt_2": lt,
    "le_2": le,
    "gt_2": gt,
    "ge_2": ge,
    "eq_2": eq,
    "ne_2": ne,
    "and_2": and_,
    "or_2": or_,
    "bitAnd_2": bit_and,
    "bitOr_2": bit_or,
    "bitXor_2": bit_xor,
    "lshift_2": lshift,
    "rshift_2": rshift,
    "max_2": maximum,
    "min_2": minimum,
    "cdfNormal_3": cdf_normal,
}
