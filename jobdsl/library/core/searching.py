"""Predicates and searches on a vector: monotonicity, first match and approximate equality."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import aggregating, elementwise
from jobdsl.library.core.sorting import is_sorted
from jobdsl.library.numeric.operands import require_in_range, require_numeric
from jobdsl.values import (
    BOOL,
    VOID,
    Container,
    Dictionary,
    Function,
    Matrix,
    Pair,
    Value,
    Vector,
    are_equal,
    argsort_rows,
    as_column,
    as_vector,
    get_form,
    get_value_type,
    group_rows,
    is_scalar,
    operators,
)
from jobdsl.values.arguments import as_float, require_at_least
from jobdsl.values.registry import builtin

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


@builtin("isMonotonicIncreasing", "isMonotonic", aggregate=True)
def is_monotonic_increasing(x: Vector) -> Value:
    """Return whether X is non-decreasing. Null is the smallest value."""
    return is_sorted.implementation(x, ascending=True)


@builtin(aggregate=True)
def is_monotonic_decreasing(x: Vector) -> Value:
    """Return whether X is non-increasing. Null is the smallest value."""
    return is_sorted.implementation(x, ascending=False)


@builtin
@elementwise
def is_nan_inf(x: Vector, include_null: bool = False) -> Vector:
    """Return whether each element of X is NaN or infinite. Both are null, so they match only with includeNull."""
    return Vector(BOOL, require_numeric(x).get_null_mask() & include_null)


@builtin
@aggregating
def count_nan_inf(x: Vector, include_null: bool = False) -> int:
    """Return the number of elements of X for which `isNanInf` is true."""
    return int(np.count_nonzero(require_numeric(x).get_null_mask() & include_null))


@builtin(elementwise=True)
def nan_inf_fill(x: Value, y: Value) -> Value:
    """Return X unchanged. NaN and the infinities are stored as null, so use `nullFill` to replace them."""
    as_float(y, "Y")
    return x


@builtin(aggregate=True)
def search_k(x: Vector, k: int) -> Value:
    """Return the k-th smallest non-null value of X, counting from 1."""
    non_null = x.filter(~x.get_null_mask())
    return non_null.take(argsort_rows([non_null])).item(require_at_least(1, k, "k") - 1)


def _find_first_match(x: Vector, func: Function, target: Value) -> int:
    if func.name not in _COMPARISONS:
        raise Error(f"func must be one of <, <=, >, >=, == and !=, not {func.name}.")
    hits = np.flatnonzero(as_vector(func(x, target)).to_bool_mask() & ~x.get_null_mask())
    return int(hits[0]) if len(hits) else -1


@builtin(aggregate=True)
def ifirst_hit(func: Function, x: Value, target: Value) -> Value:
    """Return the index of the first non-null value of X for which `value func target` is true, or -1."""
    return aggregating(_find_first_match)(x, func, target)


@builtin(aggregate=True)
def first_hit(func: Function, x: Value, target: Value) -> Value:
    """Return the first value of X for which `value func target` is true, or null."""
    return aggregating(lambda items: items.item(_find_first_match(items, func, target)))(x)


@builtin
def eq_percent(x: Value, y: Value, tolerance_level: float = 0.0001) -> bool:
    """Return whether every element of X is within toleranceLevel percent of that of Y. Null equals only null."""
    require_in_range(0, 100, tolerance_level, "toleranceLevel")
    if get_form(x) != get_form(y) or not all(
        get_value_type(operand).is_numeric or get_value_type(operand) is VOID for operand in (x, y)
    ):
        return are_equal(x, y)
    left, right = as_vector(x).to_floats(), as_vector(y).to_floats()
    have_same_shape = len(left) == len(right) and not (
        isinstance(x, Matrix) and isinstance(y, Matrix) and x.rows != y.rows
    )
    return have_same_shape and bool(np.allclose(left, right, rtol=tolerance_level / 100, atol=0, equal_nan=True))


@builtin
def conditional_filter(x: Value, condition: Value, filter_map: Dictionary) -> Value:
    """Return whether each element of X is in the vector or pair that filterMap holds for its condition."""
    items = as_vector(as_column(x, len(condition) if isinstance(condition, Container) else None))
    keys = as_vector(as_column(condition, len(items)))
    if len(keys) != len(items):
        raise Error(f"condition must have the length of X, {len(items)}, not {len(keys)}.")
    groups = group_rows([keys])
    is_selected = np.zeros(len(items), bool)
    for key, rows in zip(keys.take(groups.first), np.split(groups.order, groups.offsets[1:-1]), strict=False):
        if filter_map.contains(key):
            allowed = filter_map.get(key)
            predicate = operators.between if isinstance(allowed, Pair) else operators.is_in
            is_selected[rows] = as_vector(predicate(items.take(rows), allowed)).to_bool_mask()
    return bool(is_selected[0]) if is_scalar(x) and is_scalar(condition) else Vector(BOOL, is_selected)
