"""Moving, time-based and cumulative windows."""

import itertools

import numpy as np

from jobdsl.compute.nulls import to_sort_keys
from jobdsl.compute.ranks import count_smaller_preceding
from jobdsl.compute.segments import concat_ranges
from jobdsl.compute.windows import Cumulative, Ranges
from jobdsl.errors import Error
from jobdsl.library.numeric import smoothing, statistics
from jobdsl.library.numeric.operands import (
    make_double_vector,
    require_choice,
    require_numeric,
    to_ordinals,
    widen_vector,
)
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.library.numeric.sliding import compute_moving_statistic, get_window_length, overwrite_rows
from jobdsl.library.numeric.window_variants import (
    Statistic,
    iterate_top_rows,
    register_cumulative,
    register_moving,
    register_time_window,
    register_top_n,
)
from jobdsl.values import INT, ArrayVector, Tuple, Value, Vector, as_column, check_size, concat, group_rows, to_text
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import compute_offsets

_CUMULATIVE_STATISTICS: dict[str, Statistic] = {
    "count": statistics.count_valid,
    "sum": statistics.compute_sum,
    "sum2": statistics.sum_squares,
    "prod": statistics.compute_product,
    "avg": statistics.compute_mean,
    "max": statistics.find_maximum,
    "min": statistics.find_minimum,
    "var": statistics.compute_variance,
    "varp": statistics.compute_population_variance,
    "std": statistics.compute_stdev,
    "stdp": statistics.compute_population_stdev,
    "wsum": statistics.sum_products,
    "wavg": statistics.compute_weighted_mean,
    "covar": statistics.compute_covariance,
    "covarp": statistics.compute_population_covariance,
    "corr": statistics.compute_correlation,
    "beta": statistics.compute_slope,
    "med": statistics.compute_median,
    "percentile": statistics.compute_percentile,
}
_WINDOW_STATISTICS: dict[str, Statistic] = _CUMULATIVE_STATISTICS | {
    "first": statistics.take_first,
    "last": statistics.take_last,
    "skew": statistics.compute_skewness,
    "kurtosis": statistics.compute_kurtosis,
    "rank": statistics.rank_last_value,
}

CUMULATIVE_BUILTINS = {
    stem: register_cumulative(f"cum{stem}", statistic) for stem, statistic in _CUMULATIVE_STATISTICS.items()
}
for stem, statistic in _WINDOW_STATISTICS.items():
    register_time_window(f"tm{stem}", statistic)
    if stem not in ("avg", "count", "rank"):  # These are defined below, with other parameters.
        register_moving(f"m{stem}", statistic, ["y", "x"] if stem in ("wsum", "wavg") else [])
for stem in ("sum", "avg", "var", "varp", "std", "stdp", "wsum", "covar", "covarp", "corr", "beta", "skew", "kurtosis"):
    names = ["x", "y"] if stem == "beta" else []
    register_top_n("m", stem, _WINDOW_STATISTICS[stem], "latest" if stem in ("skew", "kurtosis") else "oldest", names)
    register_top_n("tm", stem, _WINDOW_STATISTICS[stem], "latest", names)
    register_top_n("cum", stem, _WINDOW_STATISTICS[stem], "latest")
register_top_n("m", "percentile", statistics.compute_percentile, "oldest")

register_cumulative("cumsum3", statistics.sum_cubes)
register_cumulative("cumsum4", statistics.sum_fourth_powers)
register_cumulative("cumfirstNot", statistics.find_first_valid)
register_cumulative("cumlastNot", statistics.find_last_valid)
register_moving("mimax", statistics.find_max_index)
register_moving("mimin", statistics.find_min_index)
register_moving("mimaxLast", statistics.find_last_max_index)
register_moving("miminLast", statistics.find_last_min_index)
register_moving("mmad", statistics.compute_absolute_deviation)


@register_series_function(1)
def mavg(series: Series, x: Vector, window: Value, min_periods: int | None = None) -> Vector:
    """Return the mean of X in each moving window. If window is a vector, it has the weights, oldest first."""
    if not isinstance(window, Vector):
        return compute_moving_statistic(series, statistics.compute_mean, [x], [], window, min_periods)
    if not len(window) or window.has_nulls:
        raise Error(f"window must have at least one weight, and no nulls, not {to_text(window):.60}.")
    means = make_double_vector(smoothing.compute_weighted_mean(x.to_floats(), require_numeric(window).to_floats()))
    return overwrite_rows(means, series.get_head_rows(len(window) - 1), None)


@register_series_function(1)
def mcount(series: Series, x: Vector, window: Value, min_periods: int = 1) -> Vector:
    """Return the number of non-null values of X in each moving window."""
    counts = compute_moving_statistic(series, statistics.count_valid, [x], [], window, min_periods)
    return counts if min_periods > 1 else Vector(INT, np.maximum(counts.data, 0))


@register_series_function(1)
def mrank(
    series: Series,
    x: Vector,
    ascending: bool = True,
    window: Value = None,
    ignore_NA: bool = True,
    ties_method: str = "min",
    percent: bool = False,
    min_periods: int | None = None,
) -> Vector:
    """Return the zero-based rank of each value of X in the moving window that ends at it."""
    options: list[Value] = [ascending, ignore_NA, ties_method, percent]
    return compute_moving_statistic(series, statistics.rank_last_value, [x], options, window, min_periods)


@register_series_function(1)
def cumrank(
    series: Series,
    x: Vector,
    ascending: bool = True,
    ignore_NA: bool = True,
    ties_method: str = "min",
    percent: bool = False,
) -> Vector:
    """Return the zero-based rank of each value of X among the values up to it."""
    return statistics.rank_last_value(Cumulative(series), x, ascending, ignore_NA, ties_method, percent)


@register_series_function(1, every=True)
def cumnunique(series: Series, x: Vector, ignore_null: bool = False) -> Vector:
    """Return the number of distinct values of X up to each item."""
    is_new = np.zeros(len(x), bool)
    is_new[group_rows([Vector(INT, series.row_starts), x]).first] = True
    return Vector(INT, Cumulative(series).count_true(is_new & ~x.get_null_mask() if ignore_null else is_new))


def _register_moving_non_null(name: str, statistic: Statistic) -> None:
    def compute_windowed(series: Series, x: Vector, window: Value, k: Value = None, min_periods: int = 1) -> Vector:
        return compute_moving_statistic(series, statistic, [x], [k], window, min_periods)

    compute_windowed.__doc__ = f"{(statistic.__doc__ or '').removesuffix('.')} in each moving window."
    register_series_function(1, name, every=True)(compute_windowed)


def _register_moving_regression(name: str, components: list[Statistic], description: str) -> None:
    def compute_windowed(series: Series, y: Vector, x: Vector, window: Value, min_periods: int | None = None) -> Tuple:
        return Tuple(
            [compute_moving_statistic(series, component, [y, x], [], window, min_periods) for component in components]
        )

    compute_windowed.__doc__ = (
        f"Return the {description} of the least-squares lines of Y on X through the moving windows."
    )
    register_series_function(2, name)(compute_windowed)


_register_moving_non_null("mfirstNot", statistics.find_first_valid)
_register_moving_non_null("mlastNot", statistics.find_last_valid)
_register_moving_regression(
    "mslr", [statistics.compute_intercept, statistics.compute_slope], "intercepts and the slopes"
)
_register_moving_regression(
    "mmse", [statistics.compute_slope, statistics.compute_mean_squared_error], "slopes and the mean square errors"
)


@builtin
def moving_window_data(x: Value, window: int, fixed: bool = False) -> Value:
    """Return the values of X in each moving window as the rows of an array vector."""
    x = as_column(x)
    ends = np.arange(1, len(x) + 1)
    check_size(len(x) * (get_window_length(window) if fixed else min(get_window_length(window), len(x))))
    lengths = np.full(len(x), window) if fixed else np.minimum(ends, window)
    values, offsets = x.take(concat_ranges(ends - lengths, lengths)), compute_offsets(lengths)
    if isinstance(values, Vector):
        return ArrayVector(values, offsets)
    return Tuple([values.slice(start, end) for start, end in itertools.pairwise(offsets)])


@builtin("movingTopNIndex")
def moving_top_n_index(
    x: Vector, window: int, top: int, ascending: bool = True, fixed: bool = False, ties_method: str = "oldest"
) -> Value:
    """Return the indices of the top values of X in each moving window as the rows of an array vector."""
    if not 1 <= top <= window:
        raise Error(f"top must be from 1 to the window, {window}, not {top}.")
    starts = Series.from_column(x).get_window_starts(window)
    parts = []
    for rows, offsets in iterate_top_rows(
        x, starts, top, ascending, require_choice(["oldest", "latest"], ties_method, "tiesMethod")
    ):
        match_counts = np.diff(offsets)
        lengths = np.full(len(match_counts), top) if fixed else np.maximum(match_counts, 1)
        indices = np.full(check_size(lengths.sum()), INT.null, np.int32)
        indices[concat_ranges(compute_offsets(lengths)[1:] - match_counts, match_counts)] = rows
        parts.append(ArrayVector(Vector(INT, indices), compute_offsets(lengths)))
    return concat(parts)


@register_series_function(1)
def cum_positive_streak(series: Series, x: Vector) -> Vector:
    """Return the cumulative sum of the positive values of X, which resets to 0 at any other value."""
    x = widen_vector(x)
    is_positive = x.data > 0
    starts = np.union1d(np.flatnonzero(~is_positive), series.starts)
    streaks = Ranges(np.repeat(starts, np.diff(starts, append=len(x))))
    return Vector(x.type, streaks.compute_sum(np.where(is_positive, x.data, 0)))


@register_series_function(1)
def top_range(series: Series, x: Vector) -> Vector:
    """Return, for each value of X, the number of consecutive preceding values that are smaller."""
    return Vector(INT, count_smaller_preceding(to_sort_keys(to_ordinals(x)), series.row_starts))


@register_series_function(1)
def low_range(series: Series, x: Vector) -> Vector:
    """Return, for each value of X, the number of consecutive preceding values that are larger."""
    return Vector(INT, count_smaller_preceding(~to_sort_keys(to_ordinals(x)), series.row_starts))
