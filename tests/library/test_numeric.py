"""The numeric built-ins against pandas and exact arithmetic, and each grouped form against one call per group."""

import itertools
import math
import statistics

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jobdsl.values import DOUBLE, INT, LONG, Groups, Matrix, Vector, concat, group_rows, pack_column
from jobdsl.values.context import Context
from jobdsl.values.registry import load_builtins

SIZES = [1, 40, 3, 2, 17, 5, 90, 4]
OFFSETS = np.cumsum([0, *SIZES])
ROW_COUNT = OFFSETS[-1]


@pytest.fixture(autouse=True)
def context():
    with Context().activate():
        yield


def call_builtin(name, *args, **options):
    return load_builtins()[name](*(Vector(DOUBLE, a) if isinstance(a, np.ndarray) else a for a in args), **options)


def make_sample(seed, size=ROW_COUNT, null_fraction=0.2):
    """Return random values with few distinct ones, so that there are ties and constant windows."""
    rng = np.random.default_rng(seed)
    return np.where(rng.random(size) < null_fraction, np.nan, rng.integers(-3, 4, size) / 2)


def assert_close(result, expected):
    assert_allclose(result.to_floats(), np.asarray(expected, float), rtol=1e-7, atol=1e-7)


def compute_correlation(x, y):
    both = pd.DataFrame({"x": x, "y": y}).dropna()
    return both.x.corr(both.y) if both.nunique().min() > 1 else np.nan


MODELS = {
    "sum": lambda s: s.sum(min_count=1),
    "prod": lambda s: s.prod(min_count=1),
    "avg": pd.Series.mean,
    "max": pd.Series.max,
    "min": pd.Series.min,
    "std": pd.Series.std,
    "varp": lambda s: s.var(ddof=0),
    "corr": compute_correlation,
    "covar": lambda x, y: x.cov(y, min_periods=2),
    "wavg": lambda x, y: (x * y).sum() / (y[x.notna()].sum() or np.nan),
}


@pytest.mark.parametrize("stem", MODELS)
def test_each_variant_computes_the_statistic_over_its_window(stem):
    size = 24
    columns = [make_sample(seed, size) for seed in range(2 if stem in ("corr", "covar", "wavg") else 1)]
    times = np.cumsum(np.random.default_rng(1).integers(0, 3, size))

    def model(start, end):
        return MODELS[stem](*(pd.Series(column[start:end]) for column in columns))

    assert call_builtin(stem, *columns) == pytest.approx(model(0, size))
    assert_close(call_builtin(f"cum{stem}", *columns), [model(0, row + 1) for row in range(size)])
    moving = [model(max(row - 4, 0), row + 1) for row in range(size)]
    assert_close(call_builtin(f"m{stem}", *columns, 5, 1), moving)
    assert_close(call_builtin(f"m{stem}", *columns, 5), [np.nan] * 4 + moving[4:])
    timed = [model(np.argmax(times > times[row] - 6), row + 1) for row in range(size)]
    assert_close(call_builtin(f"tm{stem}", Vector(LONG, times), *columns, 6), timed)


def test_order_statistics_agree_with_pandas():
    x = make_sample(3)
    rolling = pd.Series(x).rolling(7, min_periods=3)
    assert_close(call_builtin("mmed", x, 7, 3), rolling.median())
    assert_close(call_builtin("mpercentile", x, 30, 7, minPeriods=3), rolling.quantile(0.3))
    assert_close(call_builtin("mimax", x, 7, 3), rolling.apply(np.nanargmax, raw=True))
    assert_close(call_builtin("mimin", x, 7, 3), rolling.apply(np.nanargmin, raw=True))
    for ties in ("min", "max", "average"):
        assert_close(
            call_builtin("mrank", x, False, 7, tiesMethod=ties, minPeriods=3), rolling.rank(ties, ascending=False) - 1
        )
    assert call_builtin("skew", x, False) == pytest.approx(pd.Series(x).skew())
    assert call_builtin("kurtosis", x, False) - 3 == pytest.approx(pd.Series(x).kurt())


@pytest.mark.parametrize(("adjust", "ignore"), [(True, True), (True, False), (False, True), (False, False)])
def test_exponential_weights_agree_with_pandas(adjust, ignore):
    x = np.append(np.nan, make_sample(4))
    model = pd.Series(x).ewm(alpha=0.3, adjust=adjust, ignore_na=ignore, min_periods=2)
    options = {"alpha": 0.3, "adjust": adjust, "ignoreNA": ignore, "minPeriods": 2}
    assert_close(call_builtin("ewmMean", x, **options), model.mean())
    assert_close(call_builtin("ewmStd", x, **options), model.std())
    assert_close(call_builtin("ewmVar", x, bias=True, **options), model.var(bias=True))


@pytest.mark.parametrize("window", [9, 150, 5000])
def test_order_statistics_and_shapes_of_long_windows(window):
    """Long windows use a different algorithm, which processes a few thousand rows at a time."""
    x = np.where(np.isnan(make_sample(7, 11_000)), np.nan, np.random.default_rng(7).integers(0, 300, 11_000))
    times, series = Vector(LONG, np.arange(len(x))), pd.Series(x)
    rolling = series.rolling(window, min_periods=1)
    assert_close(call_builtin("tmmed", times, x, window), rolling.median())
    assert_close(call_builtin("mpercentile", x, 30, window, minPeriods=1), rolling.quantile(0.3))
    assert_close(call_builtin("tmrank", times, x, True, window, tiesMethod="average"), rolling.rank() - 1)
    assert_close(call_builtin("mskew", x, window, False, 1), rolling.skew())
    assert_close(call_builtin("tmkurtosis", times, x, window, False), rolling.kurt() + 3)
    assert_close(call_builtin("cumpercentile", x, 80, "lower"), series.expanding().quantile(0.8, interpolation="lower"))
    assert_close(call_builtin("cumrank", x, False), series.expanding().rank("min", ascending=False) - 1)


def test_bivariate_statistics_and_interpolation_agree_with_pandas():
    x, y = (
        np.where(np.isnan(make_sample(seed)), np.nan, np.random.default_rng(seed).random(ROW_COUNT)) for seed in (8, 9)
    )
    a, b = pd.Series(x), pd.Series(y)
    assert_close(call_builtin("ewmCov", x, span=5, other=Vector(DOUBLE, y)), a.ewm(span=5).cov(b))
    assert_close(call_builtin("ewmCorr", x, span=5, other=Vector(DOUBLE, y)), a.ewm(span=5).corr(b))
    assert call_builtin("spearmanr", x, y) == pytest.approx(a.corr(b, "spearman"))
    for direction in ("forward", "backward", "both"):
        assert_close(
            call_builtin("interpolate", x, limit=1, limitDirection=direction),
            a.interpolate(limit=1, limit_direction=direction),
        )
    assert_close(
        call_builtin("denseRank", make_sample(1), False),
        pd.Series(make_sample(1)).rank(method="dense", ascending=False) - 1,
    )


def test_top_range_counts_the_smaller_values_just_before():
    x = make_sample(5, 300, null_fraction=0).cumsum()
    expected = [len(list(itertools.takewhile(x[row].__gt__, x[:row][::-1]))) for row in range(len(x))]
    assert_close(call_builtin("topRange", x), expected)


MULTI_VALUE_FUNCTIONS = ("toArray", "linearTimeTrend", "mslr", "mmse")  # several values for each group or row
GROUPED = {
    name: function
    for name, function in load_builtins().items()
    if ".numeric." in function.topic and function.grouped_implementation and name not in MULTI_VALUE_FUNCTIONS
}
OPTIONS = {"window": 3, "percent": 40, "q": 0.4, "steps": -2, "top": 2, "alpha": 0.3, "maType": 1, "ascending": True}
OPTIONS |= {"limit": 0.2, "lag": 2}


def make_arguments(function, type, size=ROW_COUNT):
    def make_argument(position, name):
        if function.name in ("sumbars", "sessionWindow"):
            return 2 if position else Vector.from_floats(INT, np.abs(4 * make_sample(0, size)))
        if name == "T":
            return Vector(LONG, np.arange(size) * 2 // 3)
        return OPTIONS[name] if name in OPTIONS else Vector.from_floats(type, 2 * make_sample(position, size))

    required = [
        make_argument(index, parameter.name) for index, parameter in enumerate(function.parameters[: function.arity])
    ]
    names = [parameter.name for parameter in function.parameters[function.arity :]]
    options = {name: OPTIONS[name] for name in ("window", "alpha") if name in names}
    return required, options | ({"minPeriods": 2} if "minPeriods" in names and type is INT else {})


@pytest.mark.parametrize("name", GROUPED)
def test_all_groups_at_once_equal_one_at_a_time(name):
    function = GROUPED[name]
    for type in (DOUBLE, INT):
        args, options = make_arguments(function, type)
        if function.is_aggregate:
            groups = group_rows(
                [Vector(INT, np.random.default_rng(0).permutation(np.repeat(range(len(SIZES)), SIZES)))]
            )
        else:
            groups = Groups.from_offsets(OFFSETS)
        per_group = [
            function(*(arg.take(rows) if isinstance(arg, Vector) else arg for arg in args), **options)
            for rows in np.split(groups.order, groups.offsets[1:-1])
        ]
        actual = function.call_grouped(groups, *args, **options)
        expected = pack_column(per_group) if function.is_aggregate else concat(per_group)
        assert actual.type is expected.type
        assert_close(actual, expected.to_floats())


@pytest.mark.parametrize("name", GROUPED)
def test_no_rows(name):
    function = GROUPED[name]
    args, options = make_arguments(function, DOUBLE, size=0)
    results = [function.call_grouped(Groups.from_offsets(np.array([0])), *args, **options)]
    ungrouped = function(*args, **options)
    results += [] if function.is_aggregate else [ungrouped]
    for result in results:
        assert len(result) == 0


def test_a_matrix_is_taken_column_by_column_or_row_by_row():
    cells = make_sample(6, 60).reshape(20, 3)
    matrix, frame = Matrix.from_array(DOUBLE, cells), pd.DataFrame(cells)
    assert_allclose(call_builtin("mavg", matrix, 4, 2).data, frame.rolling(4, min_periods=2).mean())
    assert_allclose(call_builtin("rowRank", matrix, percent=True).data, frame.rank(axis=1, method="min", pct=True))
    assert_close(call_builtin("rowStd", matrix), frame.std(axis=1))


def test_times_whose_group_offsets_would_overflow():
    times = Vector(LONG, np.tile([0, 2**61, 2**61 + 1], 4))
    counts = load_builtins()["tmcount"].call_grouped(Groups.from_offsets(np.arange(5) * 3), times, times, 2)
    assert_array_equal(counts.data, [1, 1, 2] * 4)


# The larger size uses Bottleneck.
@pytest.mark.parametrize("size", [3000, 70_001])
class TestRounding:
    def test_small_moves_of_a_large_price(self, size):
        rng = np.random.default_rng(7)
        x, y = 1e9 + rng.normal(size=(2, size)).cumsum(axis=1)
        deviations, correlations = call_builtin("mstd", x, 20).data, call_builtin("mcorr", x, y, 20).data
        for end in range(20, size, size // 30):
            a, b = x[end - 20 : end] - 1e9, y[end - 20 : end] - 1e9
            assert deviations[end - 1] == pytest.approx(statistics.stdev(a), rel=1e-6)
            assert correlations[end - 1] == pytest.approx(statistics.correlation(a, b), abs=1e-6)
        assert call_builtin("cumstd", x).data[-1] == pytest.approx(np.std(x - 1e9, ddof=1), rel=1e-9)

    def test_a_constant_window_has_no_variance_and_no_correlation(self, size):
        x = 1234.56 + np.random.default_rng(8).normal(size=size)
        x[1500:1520] = 1234.57
        assert call_builtin("mstd", x, 20).data[1519] == 0
        assert call_builtin("tmvar", Vector(LONG, np.arange(size)), x, 20).data[1519] == 0
        assert math.isnan(call_builtin("mcorr", x, x[::-1], 20).data[1519])
        assert call_builtin("std", np.full(size, 0.1)) == 0

    def test_an_outlier_does_not_affect_later_windows(self, size):
        x = np.random.default_rng(9).random(size)
        x[[5, 1279, 2565, size - 30]] = 1e18
        expected = np.lib.stride_tricks.sliding_window_view(x, 20).sum(axis=1)
        assert_allclose(call_builtin("msum", x, 20).data[19:], expected, rtol=1e-9)
        assert_allclose(call_builtin("tmsum", Vector(LONG, np.arange(size)), x, 20).data[19:], expected, rtol=1e-9)

    def test_nulls_and_block_boundaries(self, size):
        x = make_sample(10, size) + np.random.default_rng(10).random(size)
        x[1200:1400] = np.nan
        for window in (2, 33):
            rolling = pd.Series(x).rolling(window, min_periods=1)
            assert_close(call_builtin("mavg", x, window, 1), rolling.mean())
            assert_close(call_builtin("mvar", x, window, 1), rolling.var())
            assert_close(call_builtin("mmin", x, window, 1), rolling.min())
