"""Hypothesis tests against SciPy."""

import numpy as np
import pytest
from scipy import stats

from jobdsl.lang import Interpreter
from jobdsl.values import DOUBLE, Vector

X, Y = np.random.default_rng(1).normal([[1], [0]], [[1], [2]], (2, 12))
Y = Y[:9]
SIDES = ("two-sided", "less", "greater")


def run_script(code):
    interpreter = Interpreter()
    interpreter.variables |= {"x": Vector(DOUBLE, np.append(X, np.nan)), "y": Vector(DOUBLE, Y)}
    return interpreter.run(code)


def get_stat_rows(report):
    return np.array([column.data for column in report.get("stat").columns[1:]]).T


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("tTest(x, , 0.5)", lambda side: stats.ttest_1samp(X, 0.5, alternative=side)),
        ("tTest(x, y)", lambda side: stats.ttest_ind(X, Y, equal_var=False, alternative=side)),
        ("tTest(x, y, equalVar=true)", lambda side: stats.ttest_ind(X, Y, alternative=side)),
    ],
)
def test_t(code, expected):
    results = [expected(side) for side in SIDES]
    expected_rows = np.array([[result.pvalue, *result.confidence_interval()] for result in results])
    np.testing.assert_allclose(
        get_stat_rows(run_script(code)), np.where(np.isinf(expected_rows), np.nan, expected_rows)
    )
    assert run_script(code).get("df") == pytest.approx(results[0].df)


def test_z():
    report = run_script("zTest(3 5 4 8, , 4.0, 2.0)")
    assert report.get("zValue") == 1
    np.testing.assert_allclose(get_stat_rows(report)[0], [0.317311, 5 - 1.959964, 5 + 1.959964], atol=1e-6)


def test_f():
    report = run_script("fTest(x, y, 0.5)")
    ratio = X.var(ddof=1) / Y.var(ddof=1)
    assert report.get("fValue") == pytest.approx(2 * ratio)
    np.testing.assert_allclose(
        get_stat_rows(report)[1], [stats.f.cdf(2 * ratio, 11, 8), 0, ratio * stats.f.ppf(0.95, 8, 11)]
    )


def test_chi_square():
    assert run_script("chiSquareTest(18 22 20, 15 25 20)").get("pValue") == pytest.approx(
        stats.chisquare([18, 22, 20], [15, 25, 20]).pvalue
    )
    assert run_script("chiSquareTest(matrix(10 20, 20 10))").get("chiSquaredValue") == pytest.approx(20 / 3)


def test_kolmogorov_smirnov():
    report, exact = run_script("ksTest(x, y)"), stats.ks_2samp(X, Y)
    assert report.get("D") == pytest.approx(exact.statistic)
    assert report.get("pValue") == pytest.approx(exact.pvalue, abs=0.05)
