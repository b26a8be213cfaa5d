"""Aggregates: one value for a vector, for each column of a matrix or table, or for each group."""

import functools
from collections.abc import Callable, Iterator
from typing import TypeGuard

import numpy as np

from jobdsl.compute.nulls import set_null_where
from jobdsl.compute.window_frames import Frames
from jobdsl.errors import Error
from jobdsl.library.broadcasting import aggregating
from jobdsl.library.core.nulls import iif, null_fill
from jobdsl.library.numeric import statistics
from jobdsl.library.numeric.window_variants import Statistic, compute_scalar, register_aggregate
from jobdsl.values import (
    INT,
    ArrayVector,
    Column,
    Dictionary,
    Function,
    Groups,
    Matrix,
    Table,
    Tuple,
    Value,
    Vector,
    apply_elementwise,
    as_column,
    as_vector,
    get_form,
    get_size,
    group_rows,
    is_null,
    is_scalar,
    is_truthy,
    iterate_items,
)  # fmt: skip
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.factorize import convert_to_common_type
from jobdsl.values.groups import FrameAggregate, MergeStrategy
from jobdsl.values.operators import Binary, gt, lt
from jobdsl.values.registry import Builtin, builtin

register_aggregate("sum", statistics.compute_sum)
register_aggregate("sum2", statistics.sum_squares)
register_aggregate("sum3", statistics.sum_cubes)
register_aggregate("sum4", statistics.sum_fourth_powers)
register_aggregate("rms", statistics.compute_root_mean_square)
register_aggregate("sem", statistics.compute_standard_error)
register_aggregate("mode", statistics.find_mode, every=True).register_grouped(
    statistics.find_mode
)  # needs `Buckets`; windows are unsupported
register_aggregate("prod", statistics.compute_product)
register_aggregate("avg", statistics.compute_mean, aliases=["mean"])
register_aggregate("med", statistics.compute_median, aliases=["median"])
register_aggregate("var", statistics.compute_variance)
register_aggregate("varp", statistics.compute_population_variance)
register_aggregate("std", statistics.compute_stdev)
register_aggregate("stdp", statistics.compute_population_stdev)
register_aggregate("mad", statistics.compute_absolute_deviation)
register_aggregate("skew", statistics.compute_skewness)
register_aggregate("kurtosis", statistics.compute_kurtosis)
register_aggregate("percentile", statistics.compute_percentile)
register_aggregate("quantile", statistics.compute_quantile)
register_aggregate("imax", statistics.find_max_index)
register_aggregate("imin", statistics.find_min_index)
register_aggregate("imaxLast", statistics.find_last_max_index)
register_aggregate("iminLast", statistics.find_last_min_index)
register_aggregate("atImax", statistics.take_at_maximum, every=True)
register_aggregate("atImin", statistics.take_at_minimum, every=True)
register_aggregate("firstNot", statistics.find_first_valid, every=True)
register_aggregate("lastNot", statistics.find_last_valid, every=True)
register_aggregate("wsum", statistics.sum_products)
register_aggregate("wsum2", statistics.sum_weighted_squares)
register_aggregate("euclidean", statistics.compute_distance)
register_aggregate("wavg", statistics.compute_weighted_mean, names=["value", "weight"])
register_aggregate("covar", statistics.compute_covariance)
register_aggregate("covarp", statistics.compute_population_covariance)
register_aggregate("corr", statistics.compute_correlation)
register_aggregate("beta", statistics.compute_slope)


def _make_aggregate(statistic: Statistic) -> Callable[..., Value]:
    return aggregating(every=True)(lambda x, *options: compute_scalar(statistic, x, *options))


def _register_grouped(function: Builtin, statistic: Statistic, column_class: type = Vector) -> None:
    """Register a grouped form of `function`, used when its only argument is a column of type `column_class`."""

    def compute_grouped(frames: Frames, x: Value, *rest: Value) -> Value:
        is_supported = isinstance(x, column_class) and all(arg is None for arg in rest)
        return statistic(frames, x) if is_supported else NotImplemented

    function.register_grouped(
        FrameAggregate(compute_grouped, statistics.MERGE_STRATEGIES.get(statistic, MergeStrategy.NEVER))
    )


_aggregate_max = _make_aggregate(statistics.find_maximum)
_aggregate_min = _make_aggregate(statistics.find_minimum)


@builtin("max", aggregate=True)
def max_(x: Value, y: Value = None) -> Value:
    """Return the maximum of X, or the elementwise maximum of X and Y."""
    if y is None:
        return _aggregate_max(x)
    if (type(x) is int and type(y) is int) or (type(x) is float and type(y) is float and x == x and y == y):
        return x if x > y else y
    return apply_elementwise(functools.partial(_apply_in_common_type, np.fmax), x, y)


@builtin("min", aggregate=True)
def min_(x: Value, y: Value = None) -> Value:
    """Return the non-null minimum of X, or the elementwise minimum of X and Y, in which null is smallest."""
    if y is None:
        return _aggregate_min(x)
    if (type(x) is int and type(y) is int) or (type(x) is float and type(y) is float and x == x and y == y):
        return x if x < y else y
    return apply_elementwise(functools.partial(_apply_in_common_type, np.minimum), x, y)


@builtin(elementwise=True)
def max_ignore_null(x: Value, y: Value) -> Value:
    """Return the elementwise maximum of X and Y, ignoring nulls."""
    return apply_elementwise(functools.partial(_apply_in_common_type, np.fmax), x, y)


@builtin(elementwise=True)
def min_ignore_null(x: Value, y: Value) -> Value:
    """Return the elementwise minimum of X and Y, ignoring nulls."""
    return apply_elementwise(functools.partial(_apply_in_common_type, np.minimum), null_fill(x, y), null_fill(y, x))


@builtin(elementwise=True)
def clip(x: Value, y: Value, z: Value) -> Value:
    """Clip X to the lower bound Y and then to the upper bound z. A null scalar sets no bound."""
    for bound, exceeds_bound in ((y, lt), (z, gt)):
        if not is_null(bound):
            x = apply_elementwise(functools.partial(_clip_to_bound, exceeds_bound), x, bound)
    return x


def _clip_to_bound(exceeds_bound: Binary, x: Vector, bound: Vector) -> Vector:
    limit = bound.item(0) if len(bound) == 1 else bound
    values = x.item(0) if len(x) == 1 != len(bound) else x
    clipped = as_vector(iif(exceeds_bound(values, limit), limit, values))
    return Vector.from_masked(clipped.type, clipped.data, x.get_null_mask() | bound.get_null_mask())


@builtin(aggregate=True)
def to_array(x: Vector) -> Value:
    """Return the values of X in each group of a group by query as a row of an array vector."""
    return ArrayVector(x, np.array([0, len(x)]))


@to_array.register_grouped
def _(groups: Groups, x: Vector) -> Value:
    return ArrayVector(x.take(groups.order), groups.offsets)


def _apply_in_common_type(ufunc: np.ufunc, x: Vector, y: Vector) -> Vector:
    x, y = convert_to_common_type(x, y)
    return Vector(x.type, ufunc(x.data, y.data))


@builtin(aggregate=True)
def count(x: Value) -> Value:
    """Return the number of non-null values in X, or the row count of a table."""
    if isinstance(x, Matrix | ArrayVector):
        x = x.values
    if isinstance(x, Column):
        return len(x) - int(np.count_nonzero(x.get_null_mask()))
    if isinstance(x, Table | Dictionary):
        return len(x)
    return count(as_vector(x)) if get_form(x) else int(not is_null(x))


@builtin(aggregate=True)
def first(x: Value) -> Value:
    """Return the first item of X, even if it is null, or the first row of a matrix or table."""
    return _get_boundary_item(x, lambda size: 0)


@builtin(aggregate=True)
def last(x: Value) -> Value:
    """Return the last item of X, even if it is null, or the last row of a matrix or table."""
    return _get_boundary_item(x, lambda size: size - 1)


def _get_boundary_item(x: Value, get_index: Callable[[int], int]) -> Value:
    if isinstance(x, Matrix | Table):
        return x.get_row(get_index(x.rows if isinstance(x, Matrix) else len(x)))
    return as_column(x).item(get_index(get_size(x))) if get_form(x) else x


@builtin(aggregate=True)
def nunique(x: Value, ignore_null: bool = False) -> Value:
    """Return the number of distinct values in X, or of distinct rows in a tuple of vectors."""
    return compute_scalar(statistics.count_distinct, _to_keys(x, ignore_null), ignore_null)


@nunique.register_grouped
def _(groups: Groups, x: Value, ignore_null: bool) -> Value:
    return statistics.count_distinct(groups, x, ignore_null) if isinstance(x, Vector) else NotImplemented


def _to_keys(x: Value, ignore_null: bool) -> Vector:
    if not _is_tuple_of_vectors(x):
        return x.values if isinstance(x, ArrayVector) else as_vector(x)
    if ignore_null:
        raise Error("ignoreNull must be false for a tuple of vectors.")
    return Vector(INT, group_rows(_encode_columns(x)).codes)


def _is_tuple_of_vectors(x: Value) -> TypeGuard[Tuple]:
    return isinstance(x, Tuple) and not all(map(is_scalar, x))


def _encode_columns(x: Tuple) -> list[Vector]:
    return Matrix.from_columns([Vector(INT, group_rows([as_vector(item)]).codes) for item in x]).columns


def _register_non_null_index(name: str, boundary: str, sign: int) -> None:
    def find_index(frames: Frames, x: Vector) -> Vector:
        return Vector(
            INT,
            frames.get_frame_offsets(
                frames.find_extreme_rows(set_null_where(np.arange(len(x)), x.get_null_mask()), sign)
            ),
        )

    aggregate_columns = _make_aggregate(find_index)

    help = f"Return the index of the {boundary} non-null item of X, or -1. In a tuple, it is non-null in all vectors."

    @builtin(name, aggregate=True, help=help)
    def function(x: Value) -> Value:
        if _is_tuple_of_vectors(x):
            x = Vector.from_masked(
                INT, np.zeros(get_size(x.items[0])), np.any([as_vector(v).get_null_mask() for v in x], axis=0)
            )
        return aggregate_columns(x)

    _register_grouped(function, find_index)


_register_non_null_index("ifirstNot", "first", -1)
_register_non_null_index("ilastNot", "last", 1)

_aggregate_all = _make_aggregate(statistics.are_all_true)
_aggregate_any = _make_aggregate(statistics.is_any_true)


@builtin("all", aggregate=True)
def all_(func: Value, *args: Value) -> Value:
    """Return whether func is true for every item of args, or whether every item of a single vector is true."""
    return all(_evaluate_predicate(func, args)) if args else _aggregate_all(func)


@builtin("any", aggregate=True)
def any_(func: Value, *args: Value) -> Value:
    """Return whether func is true for any item of args, or whether any item of a single vector is true."""
    return any(_evaluate_predicate(func, args)) if args else _aggregate_any(func)


def _evaluate_predicate(func: Value, args: tuple[Value, ...]) -> Iterator[bool]:
    if not isinstance(func, Function):
        raise make_argument_error(func, "func", "a function")
    columns = [list(iterate_items(arg)) if get_form(arg) else None for arg in args]
    sizes = {len(column) for column in columns if column is not None}
    if len(sizes) > 1:
        raise Error(f"The arguments must have the same size, but have {min(sizes)} and {max(sizes)} items.")
    for row in range(max(sizes, default=1)):
        yield is_truthy(
            func(*(arg if column is None else column[row] for arg, column in zip(args, columns, strict=True)))
        )


_register_grouped(max_, statistics.find_maximum)
_register_grouped(min_, statistics.find_minimum)
_register_grouped(first, statistics.take_first, Column)
_register_grouped(last, statistics.take_last, Column)
_register_grouped(count, statistics.count_valid)
_register_grouped(all_, statistics.are_all_true)
_register_grouped(any_, statistics.is_any_true)
