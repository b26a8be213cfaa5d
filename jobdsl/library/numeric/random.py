"""Random numbers. Each execution has its own generator, so a seed affects no other."""

import math
from collections.abc import Callable

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.core.mutation import register_in_place
from jobdsl.library.matrices.linalg import make_double_matrix, to_non_null_array
from jobdsl.library.numeric.operands import make_double_vector, require_in_range, require_numeric
from jobdsl.values import (
    Column,
    Matrix,
    Pair,
    Table,
    Value,
    Vector,
    as_column,
    as_vector,
    check_size,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    to_text,
)
from jobdsl.values.arguments import as_int, make_argument_error, require_at_least
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin


def draw_samples(count: Value, draw: Callable[[int], Column]) -> Value:
    """Sample with `draw`: return a scalar if `count` is None, a matrix if it is a pair, and otherwise a vector."""
    if count is None:
        return draw(1).item(0)
    shape = [
        require_at_least(0, as_int(size, "count"), "count") for size in (count if isinstance(count, Pair) else [count])
    ]
    values = draw(check_size(math.prod(shape)))
    return Matrix(as_vector(values), shape[0], shape[1]) if isinstance(count, Pair) else values


@builtin
def set_random_seed(seed: int) -> None:
    """Set the seed of this execution's random number generator."""
    get_context().random = np.random.default_rng(seed % 2**64)


@builtin
def rand(x: Value, count: Value = None) -> Value:
    """Return count random numbers from 0 up to but excluding X, or random items of a vector X."""
    rng = get_context().random
    if not is_scalar(x):
        items = as_column(x)
        if not len(items):
            raise Error("X must not be empty: there are no items to draw from.")
        return draw_samples(count, lambda size: items.take(rng.integers(len(items), size=size)))
    type, limit = get_value_type(x), get_raw(x)
    if not (type.is_numeric or type.is_temporal) or is_null(x) or limit <= 0:
        raise make_argument_error(x, "X", "a positive number or a vector")
    if type.is_floating:
        return draw_samples(count, lambda size: Vector(type, rng.random(size, type.dtype) * limit))
    return draw_samples(count, lambda size: Vector(type, rng.integers(int(limit), size=size, dtype=type.dtype)))


@builtin
def shuffle(x: Value) -> Value:
    """Return the items of a vector or matrix X, or the rows of a table, in random order."""
    if isinstance(x, Matrix):
        return x.with_values(x.values.take(get_context().random.permutation(len(x))))
    items = x if isinstance(x, Table) else as_column(x)
    return items.take(get_context().random.permutation(len(items)))


register_in_place(shuffle)


@builtin("norm", "normal")
def norm(mean: float, std: float, count: Value) -> Value:
    """Return normally distributed random numbers: a vector of count items, or a matrix if count is a pair."""
    require_in_range(0, math.inf, std, "std")
    return draw_samples(count, lambda size: make_double_vector(get_context().random.normal(mean, std, size)))


@builtin
def rand_discrete(v: Value, p: Vector, count: int) -> Value:
    """Return count random items of v, drawn with probabilities proportional to p."""
    items, weights = as_column(v), require_numeric(p).to_floats()
    if len(weights) != len(items) or not (weights >= 0).all() or not weights.sum():
        raise Error(
            f"p must have {len(items)} weights, like v, that are neither negative nor null and not all zero, not "
            f"{to_text(p):.60}."
        )
    return draw_samples(
        count, lambda size: items.take(get_context().random.choice(len(items), size, p=weights / weights.sum()))
    )


@builtin
def rand_normal(mean: float, stdev: float, count: int) -> Value:
    """Return count normally distributed random numbers."""
    return norm.implementation(mean, require_in_range(0, math.inf, stdev, "stdev"), count)


@builtin
def rand_uniform(lower: float, upper: float, count: int) -> Value:
    """Return count random numbers distributed uniformly from lower to upper."""
    if lower > upper:
        raise Error(f"lower must be at most upper, {upper:g}, not {lower:g}.")
    return draw_samples(count, lambda size: make_double_vector(get_context().random.uniform(lower, upper, size)))


@builtin("randMultivariateNormal", "multivariateNormal")
def rand_multivariate_normal(mean: Vector, covar: Matrix, count: int, sample_as_row: bool = True) -> Matrix:
    """Return count multivariate normal samples as the rows of a matrix, or as its columns unless sampleAsRow."""
    check_size(require_at_least(1, count, "count") * len(mean))
    if (covar.rows, covar.cols) != (len(mean), len(mean)):
        raise Error(
            f"covar must have {len(mean)} rows and columns, one for each item of mean, not {covar.rows}x{covar.cols}."
        )
    samples = get_context().random.multivariate_normal(
        require_numeric(mean).to_floats(), to_non_null_array(covar), count, check_valid="raise"
    )
    return make_double_matrix(samples if sample_as_row else samples.T)
