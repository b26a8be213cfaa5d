"""Arithmetic, comparison and logic on vectors. An operand of length 1 is broadcast."""

import operator
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values.casts import cast
from jobdsl.values.factorize import convert_to_common_type, get_comparable_data, make_comparable
from jobdsl.values.scalars import Duration
from jobdsl.values.sequences import reduce_common_type
from jobdsl.values.temporal import add_months, parse_iso
from jobdsl.values.threads import map_chunks
from jobdsl.values.types import (
    BOOL,
    DATEHOUR,
    DATETIME,
    DOUBLE,
    INT,
    LONG,
    MONTH,
    NANOS_PER_DAY,
    STRING,
    TIMESTAMP,
    VOID,
    Type,
    find_common_type,
)
from jobdsl.values.vectors import Vector

if TYPE_CHECKING:
    from pyarrow import compute as pc
else:
    pc = import_lazily("pyarrow.compute")

Operation = Callable[..., np.ndarray]
OutputBuffer = np.ndarray | None  # an array of the result's length that may be overwritten

MIN_CHUNKED_LENGTH = 100_000
_ARROW_TESTS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
}  # fmt: skip
_NEGATED_TESTS: dict[Operation, Operation] = {operator.lt: operator.ge, operator.le: operator.gt}


def combine_null_masks(a: Vector, b: Vector) -> np.ndarray | None:
    """Return a mask that is true where `a` or `b` is null, or None if neither has nulls."""
    left, right = a.find_nulls(), b.find_nulls()
    if left is None or right is None:
        return right if left is None else left
    return left | right


def _set_nulls(type: Type, data: np.ndarray, nulls: np.ndarray | None) -> Vector:
    """Return a vector of `data` that is null where `nulls` is true. Modifies `data`, which must be unshared."""
    result = Vector(type, data)
    if nulls is not None:
        np.copyto(result.data, type.null, where=nulls)
    return result


def get_arithmetic_type(a: Type, b: Type, symbol: str) -> Type:
    """Return the result type of arithmetic on the types `a` and `b`. `symbol` names the operator in errors."""
    common = find_common_type(a, b)
    if common is None or not (common.is_numeric or common is VOID):
        raise Error(f"The operator {symbol} does not apply to {a} and {b}.")
    return INT if common in (BOOL, VOID) else common


def get_difference_type(temporal: Type) -> Type:
    """Return the integer type of the difference between two values of the type `temporal`."""
    return LONG if temporal.dtype == np.int64 else INT


def _apply_ufunc(operation: Operation, type: Type, arrays: list[np.ndarray], buffer: OutputBuffer = None) -> np.ndarray:
    """Apply the ufunc `operation` to `arrays`, on threads if they are long, writing to `buffer` if possible.

    A broadcast operand is cast to `type` once, where NumPy would cast it for every element.
    """
    size = max(map(len, arrays))
    if size < MIN_CHUNKED_LENGTH:
        return operation(*arrays, dtype=type.dtype, casting="unsafe")
    result = buffer if buffer is not None and buffer.dtype == type.dtype else np.empty(size, type.dtype)

    def fill_chunk(part: slice) -> None:
        operands = (data.astype(type.dtype) if len(data) == 1 else data[part] for data in arrays)
        operation(*operands, out=result[part], dtype=type.dtype, casting="unsafe")

    map_chunks(fill_chunk, size)
    return result


def apply_float_ufunc(operation: Operation, type: Type, *operands: Vector, buffer: OutputBuffer = None) -> Vector:
    """Apply the ufunc `operation` to `operands`, returning a vector of the floating-point `type`.

    Infinities become null. The result is scanned for them only if NumPy reports a floating-point error.
    """
    # NumPy promotes integers itself, so only vectors with nulls need converting first.
    arrays = [x.data if x.type.is_floating or not x.has_nulls else x.to_floats() for x in operands]
    errors: list[str] = []
    with np.errstate(over="call", divide="call", invalid="ignore", under="ignore", call=lambda f, _: errors.append(f)):
        result = _apply_ufunc(operation, type, arrays, buffer)
    return _set_nulls(type, result, np.isinf(result) if errors else None)


def _apply_integer_ufunc(operation: Operation, a: Vector, b: Vector, type: Type, buffer: OutputBuffer = None) -> Vector:
    nulls = combine_null_masks(a, b)
    return _set_nulls(type, _apply_ufunc(operation, type, [a.data, b.data], buffer), nulls)


def apply_numeric_ufunc(operation: Operation, a: Vector, b: Vector, symbol: str, buffer: OutputBuffer = None) -> Vector:
    """Add, subtract or multiply `a` and `b` with the ufunc `operation`. `symbol` names the operator in errors."""
    type = get_arithmetic_type(a.type, b.type, symbol)
    if type.is_floating:
        return apply_float_ufunc(operation, type, a, b, buffer=buffer)
    if max(len(a), len(b)) < MIN_CHUNKED_LENGTH:
        return _apply_integer_ufunc(operation, a, b, type)
    # A result that cannot have overflowed has no nulls. Caching that saves the next operation a scan.
    bound = (
        _get_magnitude_bound(a) * _get_magnitude_bound(b)
        if operation is np.multiply
        else _get_magnitude_bound(a) + _get_magnitude_bound(b)
    )
    result = _apply_integer_ufunc(operation, a, b, type, buffer)
    if bound < -type.null:
        result.cache.update(magnitude=bound, has_nulls=False)
    return result


def _get_magnitude_bound(x: Vector) -> float:
    """Return an upper bound on the absolute values of the integers in `x`, or infinity if one is null."""
    if "magnitude" not in x.cache:
        chunks = np.array_split(x.data, len(x) // MIN_CHUNKED_LENGTH + 1)  # each stays in the CPU cache for max()
        bound = max(max(-int(chunk.min(initial=0)), int(chunk.max(initial=0))) for chunk in chunks)
        x.cache.update(magnitude=bound if bound < -x.type.null else np.inf, has_nulls=bound == -x.type.null)
    return x.cache["magnitude"]


def _shift_temporal(operation: Operation, timestamps: Vector, count: Vector) -> Vector:
    type = timestamps.type
    if not type.is_time_of_day:
        return _apply_integer_ufunc(operation, timestamps, count, type)
    shifted = operation(timestamps.data, count.data, dtype=np.int64) % (NANOS_PER_DAY // type.nanos)
    return _set_nulls(type, shifted, combine_null_masks(timestamps, count))


def _is_count_type(type: Type) -> bool:
    return type.is_integral or type in (BOOL, VOID)


def _is_offset_type(time: Type, timestamp: Type) -> bool:
    """Return whether `time` has the unit of `timestamp`, and so can be added to it as an offset such as 09:30:00."""
    return time.is_temporal and timestamp.has_date and time.nanos == timestamp.nanos


def add(a: Vector, b: Vector) -> Vector:
    """Return `a + b`: add numbers, shift temporal values or concatenate strings."""
    if a.type.is_text or b.type.is_text:
        return Vector(STRING, cast(a, STRING).data + cast(b, STRING).data)
    if a.type.is_temporal and _is_count_type(b.type):
        return _shift_temporal(np.add, a, b)
    if b.type.is_temporal and _is_count_type(a.type):
        return _shift_temporal(np.add, b, a)
    for timestamps, time in ((a, b), (b, a)):
        if _is_offset_type(time.type, timestamps.type):
            return _shift_temporal(np.add, timestamps, _as_count(time))
    return apply_numeric_ufunc(np.add, a, b, "+")


def sub(a: Vector, b: Vector) -> Vector:
    """Return `a - b`: subtract numbers, shift temporal values back or count the units between them."""
    if a.type.is_temporal and _is_count_type(b.type):
        return _shift_temporal(np.subtract, a, b)
    if b.type.is_time_of_day and _is_offset_type(b.type, a.type):
        return _shift_temporal(np.subtract, a, _as_count(b))
    if a.type.is_temporal and b.type.is_temporal and find_common_type(a.type, b.type):
        a, b = convert_to_common_type(a, b)
        return _apply_integer_ufunc(np.subtract, a, b, get_difference_type(a.type))
    return apply_numeric_ufunc(np.subtract, a, b, "-")


def _as_count(x: Vector) -> Vector:
    """Return a temporal `x` as integer counts of its unit, so that scripts can round it with `/`, `*` and `%`."""
    return Vector(get_difference_type(x.type), x.data) if x.type.is_temporal else x


def mul(a: Vector, b: Vector) -> Vector:
    """Return `a * b`."""
    return apply_numeric_ufunc(np.multiply, _as_count(a), _as_count(b), "*")


def _divide(integer_operation: Operation, float_operation: Operation, a: Vector, b: Vector, symbol: str) -> Vector:
    a, b = _as_count(a), _as_count(b)
    type = get_arithmetic_type(a.type, b.type, symbol)
    if type.is_floating:
        return apply_float_ufunc(float_operation, type, a, b)
    with np.errstate(all="ignore"):
        result = _apply_integer_ufunc(integer_operation, a, b, type)
    return result if b.data.all() else _set_nulls(type, result.data, b.data == 0)


def div(a: Vector, b: Vector) -> Vector:
    """Return `a / b`, rounded down if both are integers. Division by zero returns null."""
    return _divide(np.floor_divide, np.true_divide, a, b, "/")


def mod(a: Vector, b: Vector) -> Vector:
    """Return `a % b`, which has the sign of `b`."""
    return _divide(np.remainder, np.remainder, a, b, "%")


def ratio(a: Vector, b: Vector) -> Vector:
    """Return `a` divided by `b` in floating point."""
    get_arithmetic_type(_as_count(a).type, _as_count(b).type, "\\")
    return apply_float_ufunc(np.true_divide, DOUBLE, a, b)


def power(a: Vector, b: Vector) -> Vector:
    """Return `a` to the power `b` as DOUBLE."""
    get_arithmetic_type(a.type, b.type, "pow")
    if len(b) == 1 and b.data[0] == 2:
        return apply_float_ufunc(np.multiply, DOUBLE, a, a)
    return _set_nulls(DOUBLE, apply_float_ufunc(np.power, DOUBLE, a, b).data, combine_null_masks(a, b))


def neg(a: Vector) -> Vector:
    """Return `-a`."""
    type = get_arithmetic_type(a.type, a.type, "-")
    return Vector(type, -cast(a, type).data)  # the minimum integer negates to itself, so null stays null


def add_duration(timestamps: Vector, duration: Duration) -> Vector:
    """Return `timestamps` shifted by `duration`. Months, years and business days follow the calendar."""
    type, nanos = timestamps.type, duration.nanos
    if type.has_date and duration.unit in ("y", "M"):
        months = duration.count * (12 if duration.unit == "y" else 1)
        return Vector.from_masked(type, add_months(timestamps.data, type, months), timestamps.find_nulls())
    if type.has_date and type is not MONTH and nanos is None:
        return _add_trading_days(timestamps, duration)
    if nanos is None or not type.nanos or nanos % type.nanos:
        raise Error(f"Cannot add the duration {duration} to {type}.")
    return _shift_temporal(np.add, timestamps, Vector(LONG, np.array([nanos // type.nanos])))


def _add_trading_days(timestamps: Vector, duration: Duration) -> Vector:
    if duration.unit != "B":
        raise Error(f"Use temporalAdd to move by the trading days of {duration.unit}.")
    per_day = NANOS_PER_DAY // timestamps.type.nanos
    days, within_day = np.divmod(np.where(timestamps.get_null_mask(), 0, timestamps.data).astype(np.int64), per_day)
    shifted = np.busday_offset(days.view("M8[D]"), duration.count, "backward" if duration.count > 0 else "forward")
    return Vector.from_masked(timestamps.type, shifted.view(np.int64) * per_day + within_day, timestamps.find_nulls())


def make_bitwise_kernel(operation: Operation, symbol: str) -> Callable[[Vector, Vector], Vector]:
    """Return a vector kernel for the bitwise ufunc `operation`. `symbol` names the operator in errors."""

    def kernel(a: Vector, b: Vector) -> Vector:
        type = BOOL if a.type is b.type is BOOL else get_arithmetic_type(a.type, b.type, symbol)
        if type.is_floating:
            raise Error(f"The operator {symbol} needs integers, not {a.type} and {b.type}.")
        return _apply_integer_ufunc(operation, a, b, type)

    return kernel


def parse_if_temporal(x: Vector, other: Type) -> Vector:
    """Parse `x` as dates or times if it holds strings and `other` is a temporal type. Otherwise return `x`."""
    if not (x.type.is_text and other.is_temporal):
        return x
    codes, strings = x.dictionary_encode()
    used, inverse = np.unique(codes, return_inverse=True)
    times = [parse_iso(text) if text else None for text in strings[used]]
    types = {time.type for time in times if time is not None}
    type = reduce_common_type(types) if types else other
    if type is None:
        raise Error(f"Cannot compare the strings with {other}: they mix months, dates and times of day.")
    result = Vector.from_items(TIMESTAMP if type in (DATETIME, DATEHOUR) else type, times)
    if np.count_nonzero(result.get_null_mask()) > times.count(None):
        raise Error(f"The strings contain a date that is out of range for {type}.")
    return result.take(inverse)


def compare(test: Operation, a: Vector, b: Vector) -> Vector:
    """Compare `a` and `b` elementwise with the operator `test`. Null is the smallest value and equals itself."""
    a, b = parse_if_temporal(a, b.type), parse_if_temporal(b, a.type)
    if len(b) == 1 and a.is_encoded and len(a.dictionary_encode()[1]) < len(a):
        codes, strings = a.dictionary_encode()
        matches = compare(test, Vector(a.type, strings), b).data
        if test is operator.eq and matches.any():
            return Vector(BOOL, codes == int(matches.argmax()))
        return Vector(BOOL, matches.take(codes))
    if len(b) == 1 and a.type.is_text and b.type.is_text and "arrow" in a.cache:
        arrow_test = getattr(pc, _ARROW_TESTS[test.__name__])
        array = a.cache["arrow"]

        def compare_chunk(part: slice) -> np.ndarray:
            return arrow_test(array[part].fill_null(""), b.item(0)).to_numpy(zero_copy_only=False)

        return Vector(BOOL, np.concatenate(map_chunks(compare_chunk, len(a))))
    if len(b) == 1 and a.type.is_integral and b.type.is_integral and abs(int(b.data[0])) < -a.type.null:
        b = cast(b, a.type)
    if not (a.type.is_integral and b.type is DOUBLE) or a.has_nulls:  # NumPy promotes integers itself
        a, b = make_comparable(a, b)
    if len(b) != 1 or b.has_nulls:
        matches = test(get_comparable_data(a), get_comparable_data(b))
    elif a.type.is_floating and test in _NEGATED_TESTS:  # NaN compares false, which is correct for the negated test
        matches = ~_NEGATED_TESTS[test](a.data, b.data)
    else:
        matches = test(a.data, b.data)
    result = Vector(BOOL, matches)
    result.cache["has_nulls"] = False
    return result


def _to_bool_mask(x: Vector, symbol: str) -> np.ndarray:
    if x.type.dtype.kind == "O":
        raise Error(f"The operator {symbol} does not apply to {x.type}.")
    return x.to_bool_mask()


def and_(a: Vector, b: Vector) -> Vector:
    """Return `a && b`, which is null where either operand is null."""
    if a.type is b.type is BOOL:
        return Vector(BOOL, np.minimum(a.data, b.data))  # null < false < true
    return _set_nulls(BOOL, _to_bool_mask(a, "&&") & _to_bool_mask(b, "&&"), combine_null_masks(a, b))


def or_(a: Vector, b: Vector) -> Vector:
    """Return `a || b`, which is null only where both operands are null."""
    if a.type is b.type is BOOL:
        return Vector(BOOL, np.maximum(a.data, b.data))
    return _set_nulls(BOOL, _to_bool_mask(a, "||") | _to_bool_mask(b, "||"), a.get_null_mask() & b.get_null_mask())


def not_(a: Vector) -> Vector:
    """Return `!a`, which is null where `a` is null."""
    return _set_nulls(BOOL, ~_to_bool_mask(a, "!"), a.find_nulls())
