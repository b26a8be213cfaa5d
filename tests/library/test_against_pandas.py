"""Periods, ranks, bins and interpolation against pandas, on data with nulls and ties."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pandas import offsets

RNG = np.random.default_rng(7)
X = np.where(RNG.random(60) < 0.2, np.nan, RNG.integers(-9, 20, 60))
Y = np.where(RNG.random(60) < 0.2, np.nan, RNG.normal(size=60))
DAYS = pd.date_range("2023-12-20", "2025-01-10")
TIMES = pd.Timestamp("2023-11-18") + pd.to_timedelta(np.sort(RNG.choice(450 * 24, 60, replace=False)), "h")


def as_days(values):
    return np.asarray(values, "datetime64[D]")


@pytest.mark.parametrize(
    ("call", "roll"),
    [
        ("semiMonthBegin(d)", offsets.SemiMonthBegin().rollback),
        ("semiMonthBegin(d, 20)", offsets.SemiMonthBegin(day_of_month=20).rollback),
        ("weekOfMonth(d, 2, 4)", offsets.WeekOfMonth(week=2, weekday=4).rollback),
        ("lastWeekOfMonth(d, 3)", offsets.LastWeekOfMonth(weekday=3).rollback),
        ("businessDay(d)", offsets.BDay().rollback),
        ("weekEnd(d, 4)", offsets.Week(weekday=4).rollforward),
        ("quarterEnd(d, 2)", offsets.QuarterEnd(startingMonth=2).rollforward),
        ("yearBegin(d, 4)", offsets.YearBegin(month=4).rollback),
        ("temporalAdd(d, 3, 'B')", lambda day: day + offsets.BDay(3)),
        ("temporalAdd(d, -3, 'B')", lambda day: day - offsets.BDay(3)),
        ("temporalAdd(d, -13M)", lambda day: day - offsets.DateOffset(months=13)),
    ],
)
def test_a_day_of_each_period(evaluate, call, roll):
    actual = evaluate("d = 2023.12.20..2025.01.10; " + call.replace("'", '"'))
    assert_array_equal(as_days(actual), as_days(DAYS.map(roll)))


RULES = {"M": "ME", "2M": "2ME", "MS": "MS", "BM": "BME", "BMS": "BMS", "Q": "QE", "QS": "QS", "A": "YE", "AS": "YS"}
RULES |= {"W": "W", "3W": "3W", "B": "B", "D": "24h", "5D": "120h", "7H": "7h", "SMS": "SMS"}


@pytest.mark.parametrize("rule", RULES)
def test_resample(evaluate, rule):
    expected = pd.Series(X, TIMES).resample(RULES[rule]).mean()
    code = f'r = resample(indexedSeries(t, x), "{rule}", avg); table(nanotimestamp(rowNames(r)) as t, r[0] as x)'
    actual = evaluate(code, t=TIMES.to_numpy(), x=X)
    assert list(actual.t) == list(expected.index)
    assert_allclose(actual.x, expected)


@pytest.mark.parametrize("days", [1, 10, 45])
def test_moving_over_a_duration(evaluate, days):
    code = f"flatten(moving(def(v): max(v) - min(v), indexedSeries(t, x), {days}d))"
    windows = pd.Series(X, TIMES).rolling(f"{days}D")
    assert_allclose(evaluate(code, t=TIMES.to_numpy(), x=X), windows.max() - windows.min())


@pytest.mark.parametrize("ties", ["min", "max", "average", "first"])
@pytest.mark.parametrize("ascending", [True, False])
def test_rank(evaluate, ties, ascending):
    actual = evaluate("double(rank(x, up, tiesMethod=ties))", x=X, up=ascending, ties=ties)
    assert_allclose(actual, pd.Series(X).rank(method=ties, ascending=ascending) - 1)


@pytest.mark.parametrize("method", ["linear", "lower", "higher", "nearest", "midpoint"])
def test_quantiles(evaluate, method):
    quantiles = np.array([0, 0.1, 0.37, 0.5, 1])
    actual = evaluate("quantileSeries(x, q, method)", x=Y, q=quantiles, method=method)
    assert_allclose(actual, pd.Series(Y).quantile(quantiles, method))


@pytest.mark.parametrize("bins", [1, 4, 10, np.array([0.1, 0.5, 0.8])])
def test_equal_frequency_bins(evaluate, bins):
    assert_allclose(evaluate("double(qcut(x, q))", x=Y, q=bins), pd.qcut(Y, bins, labels=False))


@pytest.mark.parametrize("direction", ["forward", "backward", "both"])
@pytest.mark.parametrize("limit", [1, 60])
def test_interpolate(evaluate, direction, limit):
    x = np.concatenate([[np.nan] * 2, X, [np.nan] * 2])
    actual = evaluate("interpolate(x, limit=n, limitDirection=direction)", x=x, n=limit, direction=direction)
    assert_allclose(actual, pd.Series(x).interpolate(limit=limit, limit_direction=direction))


@pytest.mark.parametrize(("name", "method"), [("kendall", "kendall"), ("spearmanr", "spearman")])
def test_rank_correlations(evaluate, name, method):
    assert evaluate(f"{name}(x, y)", x=X, y=Y) == pytest.approx(pd.Series(X).corr(pd.Series(Y), method))


def compute_max_streak(values):
    best = total = 0
    for value in values:
        total = total + value if value > 0 else 0
        best = max(best, total)
    return best


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mmaxPositiveStreak", compute_max_streak),
        ("mifirstNot", lambda window: min(np.flatnonzero(~np.isnan(window)), default=-1)),
        ("milastNot", lambda window: max(np.flatnonzero(~np.isnan(window)), default=-1)),
    ],
)
@pytest.mark.parametrize("size", [2, 7])
def test_streaks_and_positions_within_groups(evaluate, name, model, size):
    actual = evaluate(f"double(exec {name}(x, {size}) from table(til(60) / 20 as k, x) context by k)", x=X)
    expected = [model(X[row + 1 - size : row + 1]) if row % 20 >= size - 1 else np.nan for row in range(60)]
    assert_allclose(actual, expected)
