"""Statistics over `Frames`. Each docstring begins the help of every built-in that is generated from it."""

import numpy as np

from jobdsl.compute import columnwise
from jobdsl.compute.nulls import align_nulls, get_valid_mask, nullify_infinities, set_null_where, to_sort_keys
from jobdsl.compute.ranks import rank_last_values
from jobdsl.compute.take import find_true_rows, take_or_fill
from jobdsl.compute.window_frames import Buckets, Frames
from jobdsl.compute.windows import Ranges
from jobdsl.library.numeric.operands import (
    make_double_vector,
    require_choice,
    require_in_range,
    require_numeric,
    to_numeric_array,
    to_ordinals,
    widen_vector,
)
from jobdsl.values import BOOL, DOUBLE, INT, LONG, Value, Vector, as_vector, get_form, get_value_type
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.factorize import group_into_slots
from jobdsl.values.groups import MergeStrategy
from jobdsl.values.operators import eq

TIE_WEIGHTS = {"min": 0.0, "average": 0.5, "max": 1.0}
NEGLIGIBLE_VARIANCE = 1e-12  # DolphinDB's limit, under which a correlation is null.


def count_valid(frames: Frames, x: Vector) -> Vector:
    """Return the number of non-null values."""
    return Vector(INT, frames.count_true(~x.get_null_mask()))


def compute_sum(frames: Frames, x: Vector) -> Vector:
    """Return the sum."""
    return Vector(DOUBLE if x.type.is_floating else LONG, frames.compute_sum(require_numeric(x).data))


def sum_squares(frames: Frames, x: Vector) -> Vector:
    """Return the sum of squares."""
    return make_double_vector(frames.compute_sum(x.to_floats() ** 2))


def sum_cubes(frames: Frames, x: Vector) -> Vector:
    """Return the sum of cubes of X."""
    return make_double_vector(frames.compute_sum(x.to_floats() ** 2 * x.to_floats()))


def sum_fourth_powers(frames: Frames, x: Vector) -> Vector:
    """Return the sum of fourth powers of X."""
    return make_double_vector(frames.compute_sum((x.to_floats() ** 2) ** 2))


def compute_root_mean_square(frames: Frames, x: Vector) -> Vector:
    """Return the root mean square of X."""
    return make_double_vector(np.sqrt(frames.mean(x.to_floats() ** 2)))


def compute_product(frames: Frames, x: Vector) -> Vector:
    """Return the product."""
    x = widen_vector(x)
    return Vector(x.type, frames.product(x.data))


def compute_mean(frames: Frames, x: Vector) -> Vector:
    """Return the mean."""
    return Vector(DOUBLE, frames.mean(to_numeric_array(x)))


def find_maximum(frames: Frames, x: Vector) -> Vector:
    """Return the maximum."""
    keys = to_ordinals(x)
    return _decode_keys(x, keys, frames.maximum(keys))


def find_minimum(frames: Frames, x: Vector) -> Vector:
    """Return the minimum."""
    keys = to_ordinals(x)
    return _decode_keys(x, keys, frames.minimum(keys))


def _decode_keys(x: Vector, keys: np.ndarray, selected_keys: np.ndarray) -> Vector:
    if keys is x.data:
        return Vector(x.type, selected_keys)
    rows = np.full(keys.max(initial=0) + 1, -1)
    rows[np.maximum(keys, 0)] = np.arange(len(x))
    return x.take(rows[np.maximum(selected_keys, 0)])


def find_max_index(frames: Frames, x: Vector) -> Vector:
    """Return the index of the first maximum."""
    return Vector(INT, frames.get_frame_offsets(frames.find_extreme_rows(to_ordinals(x), 1)))


def find_min_index(frames: Frames, x: Vector) -> Vector:
    """Return the index of the first minimum."""
    return Vector(INT, frames.get_frame_offsets(frames.find_extreme_rows(to_ordinals(x), -1)))


def find_last_max_index(frames: Frames, x: Vector) -> Vector:
    """Return the index of the last maximum."""
    return Vector(INT, frames.get_frame_offsets(frames.find_extreme_rows(to_ordinals(x), 1, last=True)))


def find_last_min_index(frames: Frames, x: Vector) -> Vector:
    """Return the index of the last minimum."""
    return Vector(INT, frames.get_frame_offsets(frames.find_extreme_rows(to_ordinals(x), -1, last=True)))


def take_at_maximum(frames: Frames, location: Vector, value: Vector) -> Vector:
    """Return the item of value at the first maximum of location."""
    return value.take(frames.find_extreme_rows(to_ordinals(location), 1))


def take_at_minimum(frames: Frames, location: Vector, value: Vector) -> Vector:
    """Return the item of value at the first minimum of location."""
    return value.take(frames.find_extreme_rows(to_ordinals(location), -1))


def find_mode(frames: Buckets, x: Vector) -> Vector:
    """Return the most frequent value of X (the smallest, on a tie)."""
    value_frames, rows, counts = _find_distinct(frames, x)
    return x.take(
        take_or_fill(rows, value_frames.find_extreme_rows(set_null_where(counts, x.take(rows).get_null_mask()), 1), -1)
    )


def _find_distinct(frames: Buckets, x: Vector) -> tuple[Buckets, np.ndarray, np.ndarray]:
    """Return the frame, first row and count of each distinct value of `x` in each frame, in ascending order."""
    pair_groups = group_into_slots([x] if frames.count == 1 else [Vector(INT, frames.codes), x])
    occupied = find_true_rows(pair_groups.sizes > 0)
    rows = take_or_fill(pair_groups.first, occupied)
    return Buckets(take_or_fill(frames.codes, rows), frames.count), rows, take_or_fill(pair_groups.sizes, occupied)


def take_first(frames: Frames, x: Vector) -> Vector:
    """Return the first value of X."""
    return x.take(frames.first)


def take_last(frames: Frames, x: Vector) -> Vector:
    """Return the last value of X."""
    return x.take(frames.last)


def find_first_valid(frames: Frames, x: Vector, k: Value = None) -> Vector:
    """Return the first value of X that is neither null nor k."""
    return x.take(frames.minimum(_find_rows_excluding(x, k)))


def find_last_valid(frames: Frames, x: Vector, k: Value = None) -> Vector:
    """Return the last value of X that is neither null nor k."""
    return x.take(frames.maximum(_find_rows_excluding(x, k)))


def _find_rows_excluding(x: Vector, k: Value) -> np.ndarray:
    if get_form(k) or not (k is None or get_value_type(k).is_element_type):
        raise make_argument_error(k, "k", "a scalar")
    skipped = x.get_null_mask() if k is None else x.get_null_mask() | as_vector(eq(x, k)).to_bool_mask()
    return set_null_where(np.arange(len(x), dtype=np.int32), skipped)


def are_all_true(frames: Frames, x: Vector) -> Vector:
    """Return whether every non-null value is true."""
    return Vector(BOOL, frames.count_true(~x.to_bool_mask() & ~x.get_null_mask()) == 0)


def is_any_true(frames: Frames, x: Vector) -> Vector:
    """Return whether any value is true."""
    return Vector(BOOL, frames.count_true(x.to_bool_mask()) > 0)


def count_distinct(frames: Buckets, x: Vector, ignore_null: bool = False) -> Vector:
    """Return the number of distinct values of X."""
    value_frames, rows, _ = _find_distinct(frames, x)
    return Vector(INT, value_frames.count_true(~x.take(rows).get_null_mask()) if ignore_null else value_frames.sizes)


def compute_variance(frames: Frames, x: Vector) -> Vector:
    """Return the sample variance."""
    return Vector(DOUBLE, frames.variance(x.to_floats(), 1))


def compute_population_variance(frames: Frames, x: Vector) -> Vector:
    """Return the population variance."""
    return Vector(DOUBLE, frames.variance(x.to_floats(), 0))


def compute_stdev(frames: Frames, x: Vector) -> Vector:
    """Return the sample standard deviation."""
    return Vector(DOUBLE, frames.standard_deviation(x.to_floats(), 1))


def compute_population_stdev(frames: Frames, x: Vector) -> Vector:
    """Return the population standard deviation."""
    return Vector(DOUBLE, frames.standard_deviation(x.to_floats(), 0))


def compute_standard_error(frames: Frames, x: Vector) -> Vector:
    """Return the standard error of the mean of X."""
    return make_double_vector(np.sqrt(frames.variance(x.to_floats(), 1) / frames.count_valid(x.data)))


def compute_absolute_deviation(frames: Frames, x: Vector, use_median: bool = False) -> Vector:
    """Return the mean absolute deviation (the median one, if useMedian)."""
    return make_double_vector(
        frames.apply(lambda values: columnwise.compute_absolute_deviation(values, use_median), x.to_floats())
    )


def compute_skewness(frames: Frames, x: Vector, biased: bool = True) -> Vector:
    """Return the skewness of X."""
    count, squares, cubes, _ = frames.compute_power_sums(x.to_floats())
    n = count.astype(float)
    biased_estimate = cubes / squares * np.sqrt(n / squares)
    return make_double_vector(
        set_null_where(biased_estimate if biased else biased_estimate * np.sqrt(n * (n - 1)) / (n - 2), n < 3)
    )


def compute_kurtosis(frames: Frames, x: Vector, biased: bool = True) -> Vector:
    """Return the kurtosis of X (3 for a normal distribution)."""
    n, squares, _, fourths = frames.compute_power_sums(x.to_floats())
    biased_estimate = set_null_where(n * fourths / squares**2, n < 3)
    return make_double_vector(
        biased_estimate
        if biased
        else set_null_where(3 + ((n + 1) * biased_estimate - 3 * (n - 1)) * (n - 1) / (n - 2) / (n - 3), n < 4)
    )


def compute_median(frames: Frames, x: Vector) -> Vector:
    """Return the median of X."""
    return make_double_vector(frames.quantile(x.to_floats(), 50))


def compute_percentile(frames: Frames, x: Vector, percent: float, interpolation: str = "linear") -> Vector:
    """Return the percentile given by percent (0 to 100)."""
    require_in_range(0, 100, percent, "percent")
    require_choice(columnwise.INTERPOLATIONS, interpolation, "interpolation")
    return make_double_vector(frames.quantile(x.to_floats(), percent, interpolation))


def compute_quantile(frames: Frames, x: Vector, q: float, interpolation: str = "linear") -> Vector:
    """Return the quantile q (0 to 1) of X."""
    return compute_percentile(frames, x, 100 * require_in_range(0, 1, q, "q"), interpolation)


def rank_last_value(
    frames: Ranges, x: Vector, ascending: bool, ignore_NA: bool = True, ties_method: str = "min", percent: bool = False
) -> Vector:
    """Return the zero-based rank of the last value of X."""
    tie_weight = TIE_WEIGHTS[require_choice(TIE_WEIGHTS, ties_method, "tiesMethod")]
    keys = to_sort_keys(to_ordinals(x))
    keys = keys if ignore_NA else np.maximum(keys, LONG.null + 1)
    below, equal = rank_last_values(keys if ascending else -keys, frames.starts, frames.stops)
    ranks = (below + tie_weight * equal + 1) / frames.count_valid(keys) if percent else below + tie_weight * equal
    return Vector.from_masked(DOUBLE if percent or ties_method == "average" else INT, ranks, ~get_valid_mask(keys))


def sum_products(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the sum of the products of X and Y."""
    return make_double_vector(frames.compute_sum(x.to_floats() * y.to_floats()))


def sum_weighted_squares(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the sum of the squares of X weighted by Y."""
    return make_double_vector(frames.compute_sum(x.to_floats() ** 2 * y.to_floats()))


def compute_distance(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the Euclidean distance between X and Y."""
    return make_double_vector(np.sqrt(frames.compute_sum((x.to_floats() - y.to_floats()) ** 2)))


def compute_weighted_mean(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the mean of the first argument weighted by the second."""
    return make_double_vector(frames.weighted_mean(x.to_floats(), to_numeric_array(y)))


def compute_covariance(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the sample covariance of X and Y."""
    pair_count, _, xy, _ = frames.compute_moments(x.to_floats(), y.to_floats())
    return make_double_vector(set_null_where(xy / (pair_count - 1), pair_count < 2))


def compute_population_covariance(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the population covariance of X and Y."""
    pair_count, _, xy, _ = frames.compute_moments(x.to_floats(), y.to_floats())
    return make_double_vector(xy / pair_count)


def compute_correlation(frames: Frames, x: Vector, y: Vector) -> Vector:
    """Return the correlation of X and Y."""
    pair_count, xx, xy, yy = frames.compute_moments(x.to_floats(), y.to_floats())
    is_constant = np.minimum(xx, yy) < NEGLIGIBLE_VARIANCE * (pair_count - 1)
    scale = np.sqrt(xx * yy)
    scale = np.where(np.isinf(scale), nullify_infinities(np.sqrt(xx) * np.sqrt(yy)), scale)
    return make_double_vector(set_null_where(np.clip(xy / scale, -1, 1), is_constant))


def compute_slope(frames: Frames, y: Vector, x: Vector) -> Vector:
    """Return the least-squares slope of the first argument on the second."""
    _, xx, xy, _ = frames.compute_moments(x.to_floats(), y.to_floats())
    return make_double_vector(xy / nullify_infinities(xx))


def compute_intercept(frames: Frames, y: Vector, x: Vector) -> Vector:
    """Return the least-squares intercept of Y on X."""
    ys, xs = align_nulls(y.to_floats(), x.to_floats())
    return make_double_vector(frames.mean(ys) - compute_slope(frames, y, x).data * frames.mean(xs))


def compute_mean_squared_error(frames: Frames, y: Vector, x: Vector) -> Vector:
    """Return the mean squared residual of the least-squares line of Y on X."""
    pair_count, xx, xy, yy = frames.compute_moments(x.to_floats(), y.to_floats())
    return make_double_vector(np.maximum(yy - xy * xy / xx, 0) / pair_count)


# How each statistic's results are merged across batches. Unlisted statistics need all of a group's rows at once.
MERGE_STRATEGIES: dict[object, MergeStrategy] = {}
MERGE_STRATEGIES |= dict.fromkeys(
    [find_maximum, find_minimum, take_first, take_last, find_first_valid, find_last_valid], MergeStrategy.RESULTS
)
MERGE_STRATEGIES |= dict.fromkeys(
    [
        count_valid, compute_sum, sum_squares, sum_cubes, sum_fourth_powers, compute_root_mean_square, compute_mean,
        are_all_true, is_any_true, compute_variance, compute_population_variance, compute_stdev,
        compute_population_stdev, compute_standard_error, compute_skewness, compute_kurtosis, sum_products,
        sum_weighted_squares, compute_distance, compute_weighted_mean, compute_covariance,
        compute_population_covariance, compute_correlation, compute_slope,
    ],
    MergeStrategy.STATES,
)  # fmt: skip
