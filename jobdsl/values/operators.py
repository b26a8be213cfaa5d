"""The script's operators. Each has a fast path for native scalars, which dominate the time spent in loops."""

import operator
from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any, TypeGuard

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import arithmetic
from jobdsl.values.base import Column, check_size, copy_value, get_form, typestr
from jobdsl.values.broadcast import Kernel, accept_any_type, apply_elementwise, map_containers
from jobdsl.values.casts import as_vector, cast
from jobdsl.values.factorize import find_items, find_rows
from jobdsl.values.formatting import format_scalar
from jobdsl.values.functions import Function
from jobdsl.values.mappings import KeyedContainer, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import (
    SCALAR_CLASSES,
    Duration,
    Scalar,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    make_scalar,
)
from jobdsl.values.sequences import ArrayVector, Pair, Tuple, as_column, concat, pack_column
from jobdsl.values.tables import Table
from jobdsl.values.types import (
    BOOL,
    DOUBLE,
    FLOAT,
    INT,
    LONG,
    NANOS_PER_DAY,
    Type,
    Value,
    find_common_type,
    resolve_type,
)
from jobdsl.values.vectors import Vector

Binary = Callable[[Value, Value], Value]
RawOperator = Callable[[Any, Any], Any]  # a Python operator on raw values or arrays of them

_NATIVELY_ORDERED = (int, str, bool)
_LONG_LIMIT = 2**63


def _to_python_number(x: Value) -> int | float | None:
    """Return the numeric scalar `x` as a Python number, or None if it is null or not numeric."""
    if type(x) is Scalar:
        return x.raw if x.type.is_numeric and x.raw > (-inf if x.type.is_floating else x.type.null) else None
    return x if isinstance(x, (int, float)) and x == x else None


def _apply_arithmetic(operation: RawOperator, kernel: Kernel, a: Value, b: Value, result: Type | None = None) -> Value:
    """Apply `operation` to numeric scalars without NumPy, or else, as for a zero divisor, broadcast `kernel`."""
    if type(a) is Scalar and a.type is LONG and type(b) is int and b and result is None and a.raw != LONG.null:
        raw = operation(a.raw, b)
        return Scalar(LONG, raw) if -_LONG_LIMIT < raw < _LONG_LIMIT else make_scalar(LONG, raw)
    if (left := _to_python_number(a)) is not None and (right := _to_python_number(b)) is not None:
        result = result or arithmetic.get_arithmetic_type(get_value_type(a), get_value_type(b), "")
        if result is not FLOAT and (right or operation in (operator.add, operator.sub, operator.mul)):
            return make_scalar(result, operation(left, right))
    return apply_elementwise(kernel, a, b)


def _is_temporal_scalar(x: Value) -> TypeGuard[Scalar]:
    return type(x) is Scalar and x.type.is_temporal and x.raw != x.type.null


def _shift_temporal(temporal: Scalar, count: int) -> Value:
    raw = temporal.raw + count
    return make_scalar(temporal.type, raw if temporal.type.has_date else raw % (NANOS_PER_DAY // temporal.type.nanos))


def add(a: Value, b: Value) -> Value:
    """Return `a + b`."""
    if type(a) is int and type(b) is int:
        total = a + b
        return total if -0x80000000 < total < 0x80000000 else make_scalar(INT, total)
    if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int):
        result = a + b
        return result if -inf < result < inf else nan
    if isinstance(a, str) and type(b) in SCALAR_CLASSES:
        return a + (b if type(b) is str else format_scalar(b))
    if type(b) is int and _is_temporal_scalar(a):
        return _shift_temporal(a, b)
    if type(b) is Duration:
        return apply_elementwise(lambda x: arithmetic.add_duration(x, b), a, accepts=lambda type: type.is_temporal)
    if type(a) is Duration:
        return add(b, a)
    if isinstance(b, Function) and get_value_type(a).is_text:
        return add(a, b.to_string())
    if isinstance(a, Function) and get_value_type(b).is_text:
        return add(a.to_string(), b)
    return _apply_arithmetic(operator.add, arithmetic.add, a, b)


def sub(a: Value, b: Value) -> Value:
    """Return `a - b`."""
    if type(a) is int and type(b) is int:
        difference = a - b
        return difference if -0x80000000 < difference < 0x80000000 else make_scalar(INT, difference)
    if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int):
        result = a - b
        return result if -inf < result < inf else nan
    if type(b) is int and _is_temporal_scalar(a):
        return _shift_temporal(a, -b)
    if _is_temporal_scalar(a) and _is_temporal_scalar(b) and a.type is b.type:
        return make_scalar(arithmetic.get_difference_type(a.type), a.raw - b.raw)
    if type(b) is Duration:
        return add(a, neg(b))
    if type(a) is Set and type(b) is Set:
        return _combine_sets(a, b, lambda in_a, in_b: in_a and not in_b)
    return _apply_arithmetic(operator.sub, arithmetic.sub, a, b)


def mul(a: Value, b: Value) -> Value:
    """Return `a * b`."""
    if type(a) is int and type(b) is int:
        product = a * b
        return product if -0x80000000 < product < 0x80000000 else make_scalar(INT, product)
    if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int):
        result = a * b
        return result if -inf < result < inf else nan
    if type(a) is Duration and type(b) is int:
        return Duration(a.count * b, a.unit)
    if type(a) is int and type(b) is Duration:
        return mul(b, a)
    return _apply_arithmetic(operator.mul, arithmetic.mul, a, b)


def _make_in_place_operator(operation: Binary, ufunc: np.ufunc) -> Binary:
    """Return a variant of `operation` for an unshared left operand, whose array is reused if it is long."""

    def apply(a: Value, b: Value) -> Value:
        if type(a) is Vector and len(a.data) >= arithmetic.MIN_CHUNKED_LENGTH and a.type.is_numeric:
            is_same_shape = is_scalar(b) or (isinstance(b, Vector) and len(b) == len(a))
            if is_same_shape and get_value_type(b).is_numeric:
                return arithmetic.apply_numeric_ufunc(ufunc, a, as_vector(b), "", buffer=a.data)
        return operation(a, b)

    return apply


def _divide(a: float, b: float) -> float:
    return a / b if float in (type(a), type(b)) else a // b


def div(a: Value, b: Value) -> Value:
    """Return `a / b`, rounded down if both are integers."""
    if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int) and b:
        if type(a) is int and type(b) is int:
            return a // b
        quotient = a / b
        return quotient if -inf < quotient < inf else nan
    return _apply_arithmetic(_divide, arithmetic.div, a, b)


def ratio(a: Value, b: Value) -> Value:
    """Return `a` divided by `b` in floating point."""
    if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int) and b:
        quotient = a / b
        return quotient if -inf < quotient < inf else nan
    return _apply_arithmetic(operator.truediv, arithmetic.ratio, a, b, DOUBLE)


def mod(a: Value, b: Value) -> Value:
    """Return `a % b`."""
    if (type(a) is int or type(a) is float) and (type(b) is int or type(b) is float) and b:
        return a % b
    return _apply_arithmetic(operator.mod, arithmetic.mod, a, b)


def power(a: Value, b: Value) -> Value:
    """Return `a pow b`."""
    if isinstance(a, (int, float)) and isinstance(b, (int, float)) and 1e-9 < a < 1e9 and -30 < b < 30:
        return float(a) ** b
    return apply_elementwise(arithmetic.power, a, b)


def neg(a: Value) -> Value:
    """Return `-a`."""
    if type(a) is int or type(a) is float:
        return -a
    return Duration(-a.count, a.unit) if type(a) is Duration else apply_elementwise(arithmetic.neg, a)


def _make_comparison(test: RawOperator, mirrored: RawOperator) -> Binary:
    def kernel(a: Vector, b: Vector) -> Vector:
        return arithmetic.compare(mirrored, b, a) if len(a) == 1 != len(b) else arithmetic.compare(test, a, b)

    def compare(a: Value, b: Value) -> Value:
        if type(a) is type(b) and type(a) in _NATIVELY_ORDERED:
            return test(a, b)
        if (type(a) is float or type(a) is int) and (type(b) is float or type(b) is int):
            return test(a if a == a else -inf, b if b == b else -inf)
        if type(a) is Scalar and type(b) is Scalar and a.type is b.type and not a.type.is_floating:
            return test(a.raw, b.raw)
        if type(a) in SCALAR_CLASSES and type(b) in SCALAR_CLASSES:
            if a is None or b is None:
                return test(not is_null(a), not is_null(b))
            if (x := _to_python_number(a)) is not None and (y := _to_python_number(b)) is not None:
                return test(x, y)
        if type(a) is Set and type(b) is Set:
            return test(a.entries.keys(), dict.fromkeys(a.to_lookup_keys(b)).keys())
        if type(a) is Tuple and type(b) is Tuple and Set in map(type, a):
            return map_containers(compare, [a, b], accept_any_type)
        if type(a) is Duration and type(b) is Duration and (a.unit == b.unit or None not in (a.nanos, b.nanos)):
            return test(a.count, b.count) if a.unit == b.unit else test(a.nanos, b.nanos)
        if test in (operator.eq, operator.ne) and not all(
            get_form(x) or get_value_type(x).is_element_type for x in (a, b)
        ):
            return test(a, b)  # functions, code and handles
        bounds = [get_value_type(x) for x in (a, b) if is_scalar(x)]
        return apply_elementwise(
            kernel, a, b, accepts=lambda type: all(find_common_type(type, bound) for bound in bounds)
        )

    return compare


lt = _make_comparison(operator.lt, operator.gt)
le = _make_comparison(operator.le, operator.ge)
gt = _make_comparison(operator.gt, operator.lt)
ge = _make_comparison(operator.ge, operator.le)
eq = _make_comparison(operator.eq, operator.eq)
ne = _make_comparison(operator.ne, operator.ne)


def and_(a: Value, b: Value) -> Value:
    """Return `a && b`."""
    return (a and b) if type(a) is bool and type(b) is bool else apply_elementwise(arithmetic.and_, a, b)


def or_(a: Value, b: Value) -> Value:
    """Return `a || b`."""
    return (a or b) if type(a) is bool and type(b) is bool else apply_elementwise(arithmetic.or_, a, b)


def not_(a: Value) -> Value:
    """Return `!a`."""
    return not a if type(a) is bool else apply_elementwise(arithmetic.not_, a)


def _combine_sets(a: Set, b: Set, predicate: Callable[[bool, bool], bool]) -> Set:
    other = dict.fromkeys(a.to_raw_keys(b) if predicate(False, True) else a.to_lookup_keys(b))
    return a.with_entries({key: None for key in a.entries | other if predicate(key in a.entries, key in other)})


def _make_bitwise_operator(operation: RawOperator, ufunc: np.ufunc, symbol: str) -> Binary:
    kernel = arithmetic.make_bitwise_kernel(ufunc, symbol)
    is_shift = symbol in ("<<", ">>")

    def apply(a: Value, b: Value) -> Value:
        if type(a) is int and type(b) is int and (not is_shift or 0 <= b < 32):
            return make_scalar(INT, operation(a, b))
        if type(a) is Set and type(b) is Set and not is_shift:
            return _combine_sets(a, b, operation)
        return apply_elementwise(kernel, a, b)

    return apply


bit_and = _make_bitwise_operator(operator.and_, np.bitwise_and, "&")
bit_or = _make_bitwise_operator(operator.or_, np.bitwise_or, "|")
bit_xor = _make_bitwise_operator(operator.xor, np.bitwise_xor, "^")
lshift = _make_bitwise_operator(operator.lshift, np.left_shift, "<<")
rshift = _make_bitwise_operator(operator.rshift, np.right_shift, ">>")


def dot(a: Value, b: Value) -> Value:
    """Return the inner product of the vectors `a` and `b`, or their matrix product."""
    if is_scalar(a) or is_scalar(b):
        return mul(a, b)
    left, right = (x if isinstance(x, Matrix) else as_vector(x) for x in (a, b))
    type = arithmetic.get_arithmetic_type(left.type, right.type, "**")
    if isinstance(left, Vector) and isinstance(right, Vector):
        products = as_vector(mul(cast(left, DOUBLE if type.is_floating else LONG), right))
        return make_scalar(products.type, products.data[~products.get_null_mask()].sum())
    if isinstance(left, Vector):
        is_column = isinstance(right, Matrix) and right.rows == 1
        left = Matrix(left, *((len(left), 1) if is_column else (1, len(left))))
    if isinstance(right, Vector):
        right = Matrix(right, *((1, len(right)) if left.cols == 1 else (len(right), 1)))
    if left.cols != right.rows:
        raise Error(f"Cannot multiply a {left.rows}x{left.cols} matrix by a {right.rows}x{right.cols} one.")
    check_size(left.rows * right.cols)
    is_exact = type is LONG and not (left.values.has_nulls or right.values.has_nulls)
    cells = (cast(left, LONG if is_exact else DOUBLE).data @ cast(right, LONG if is_exact else DOUBLE).data).ravel("F")
    product = Vector(LONG, cells) if is_exact else cast(Vector.from_floats(DOUBLE, cells), type)
    return Matrix(product, left.rows, right.cols, left.row_labels, right.col_labels)


def join(a: Value, b: Value) -> Value:
    """Return `a <- b`: concatenate vectors, or the columns of matrices or tables."""
    if isinstance(a, Table):
        if isinstance(b, Table):
            return Table([*a.names, *b.names], [*a.columns, *b.columns])
        added = list(b) if isinstance(b, Tuple) else [b]
        names = [f"col{len(a.names) + position}" for position in range(len(added))]
        return Table([*a.names, *names], [*a.columns, *(as_column(column, len(a)) for column in added)])
    if isinstance(a, Matrix):
        cells = as_vector(b)
        if (isinstance(b, Matrix) and b.rows != a.rows) or len(cells) % max(a.rows, 1):
            raise Error(f"Cannot join {typestr(b)} to a matrix of {a.rows} rows: each column needs {a.rows} items.")
        added_labels = b.col_labels if isinstance(b, Matrix) else None
        labels = None if a.col_labels is None or added_labels is None else concat([a.col_labels, added_labels])
        return Matrix(concat([a.values, cells]), a.rows, a.cols + len(cells) // max(a.rows, 1), a.row_labels, labels)
    if isinstance(a, Tuple) and not isinstance(b, Tuple):
        return Tuple([*a.copy(), copy_value(b)], a.columnar)
    left, right = as_column(a), as_column(b)
    if isinstance(left, Vector) and isinstance(right, Vector) and not find_common_type(left.type, right.type):
        if {left.type.category, right.type.category} != {"INTEGRAL", "TEMPORAL"}:
            return Tuple([*left, *right])
        right = cast(right, left.type)
    return concat([left, right])


def seq(a: Value, b: Value) -> Vector:
    """Return `a..b`: the inclusive range from `a` to `b`, ascending or descending."""
    type = find_common_type(get_value_type(a), get_value_type(b)) if is_scalar(a) and is_scalar(b) else None
    if type and (type.is_integral or type.is_temporal) and is_null(a) and is_null(b):
        return Vector.full(type, 0)
    if type is None or not (type.is_integral or type.is_temporal) or is_null(a) or is_null(b):
        raise Error(f"A range needs two integers or two times that are not null, not {typestr(a)} and {typestr(b)}.")
    first, last = get_raw(cast(a, type)), get_raw(cast(b, type))
    step = 1 if last >= first else -1
    check_size(abs(last - first) + 1, type.dtype.itemsize)
    result = Vector(type, np.arange(first, last + step, step, dtype=type.dtype))
    result.cache["has_nulls"] = False
    return result


def pair(a: Value, b: Value) -> Pair:
    """Return `a : b`."""
    return Pair(a, b)


def cast_or_reshape(x: Value, target: Value) -> Value:
    """Return `x $ target`: cast `x` if `target` is a type, or reshape it if `target` is a pair of sizes."""
    if isinstance(target, Pair) and target.type.is_integral:
        return Matrix(as_vector(x), get_raw(target.first), get_raw(target.second))
    if not isinstance(target, int | str | Function):
        raise Error(f"The right side of $ must be a data type or a pair of sizes, not {typestr(target)}.")
    return cast(x, resolve_type(target.name if isinstance(target, Function) else target))


def find_in_table(table: Table, x: Value) -> Value:
    """Return the index of the first row of `table` that matches each item of `x`, or -1.

    Items are matched against the table's only column, or as tuples against its key columns.
    """
    if not table.keys and len(table.names) != 1:
        raise Error(f"The table to search must be keyed or have one column, not {len(table.names)}.")
    columns = table.select(table.keys or table.names).columns
    search_keys: Sequence[Value] = [x]
    if isinstance(x, Table):
        search_keys = x.columns
    elif len(columns) > 1 and isinstance(x, Column):
        search_keys = list(x)
    if len(search_keys) != len(columns):
        raise Error(f"Expected {len(columns)} values, one per key column, not {len(search_keys)}.")
    return apply_elementwise(lambda *keys: Vector(INT, find_rows(columns, keys)), *search_keys)


def is_in(x: Value, collection: Value) -> Value:
    """Return `x in collection` for each item of `x`."""
    if isinstance(collection, KeyedContainer):
        if is_scalar(x) and get_value_type(x) is collection.key_type:
            return collection.contains(x)
        collection = collection.keys()
    elif isinstance(collection, Table):
        return ge(find_in_table(collection, x), 0)
    if isinstance(collection, ArrayVector):
        needles = x if is_scalar(x) else as_vector(x)
        if isinstance(needles, Vector):
            if len(needles) != len(collection):
                raise Error(f"Cannot broadcast {len(needles)} items to an array vector of {len(collection)} rows.")
            needles = needles.take(np.repeat(np.arange(len(needles)), collection.get_lengths()))
        hits = np.append(0, as_vector(eq(collection.values, needles)).data.cumsum())
        return Vector(BOOL, np.diff(hits[collection.offsets]) > 0)
    is_text_vector = isinstance(x, Vector) and x.type.is_text
    if is_text_vector and isinstance(collection, Tuple) and all(isinstance(item, str) for item in collection):
        collection = pack_column(collection)  # one pass over `x`, instead of one per item
    if isinstance(collection, Tuple):
        matches = apply_elementwise(lambda items: Vector.full(BOOL, len(items), False), x, accepts=accept_any_type)
        for item in collection:
            categories = {get_value_type(item).category, get_value_type(x).category}
            if (
                find_common_type(get_value_type(item), get_value_type(x))
                or categories == {"TEMPORAL", "LITERAL"}
                or isinstance(x, Tuple)
            ):
                matches = or_(matches, is_in(x, item))
        return matches
    members = as_vector(collection)
    if members.type.is_integral and get_value_type(x).is_floating:
        x = cast(x, members.type)
    if is_scalar(x):
        return bool(arithmetic.compare(operator.eq, members, as_vector(x)).data.any())
    if isinstance(x, Set):
        x = x.keys()
    return apply_elementwise(lambda items: Vector(BOOL, _test_membership(items, members)), x, accepts=accept_any_type)


def _test_membership(items: Vector, members: Vector) -> np.ndarray:
    items, members = (
        arithmetic.parse_if_temporal(items, members.type),
        arithmetic.parse_if_temporal(members, items.type),
    )
    if items.type is members.type and items.type.dtype.kind == "i":
        return np.isin(items.data, members.data)
    return find_items(members, items) >= 0


def between(x: Value, bounds: Value) -> Value:
    """Return `x between bounds`, with both bounds inclusive."""
    if not isinstance(bounds, Pair | Column) or len(bounds) != 2:
        raise Error(f"The bounds of between must be a pair, not {typestr(bounds)}.")
    low, high = bounds
    return and_(ge(x, low), le(x, high))


BINARY: dict[str, Binary] = {
    "+": add, "-": sub, "*": mul, "/": div, "\\": ratio, "%": mod, "**": dot, "$": cast_or_reshape, "<-": join,
    "<": lt, "<=": le, ">": gt, ">=": ge, "==": eq, "!=": ne, "<>": ne, "&&": and_, "||": or_,
    "&": bit_and, "|": bit_or, "^": bit_xor, "<<": lshift, ">>": rshift, ":": pair, "..": seq,
}  # fmt: skip
IN_PLACE_BINARY = {
    "+": _make_in_place_operator(add, np.add),
    "-": _make_in_place_operator(sub, np.subtract),
    "*": _make_in_place_operator(mul, np.multiply),
}
UNARY: dict[str, Callable[[Value], Value]] = {"-": neg, "!": not_}
