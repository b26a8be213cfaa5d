"""Model fits and optimizers, checked against their optimality conditions."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

RNG = np.random.default_rng(3)
FACTORS = RNG.normal(size=(200, 5)) @ RNG.normal(size=(5, 5)) * [1, 1e3, 1e-3, 1, 10]
TARGET = FACTORS @ [1, 2e-3, 0, -3, 0] + RNG.normal(size=200) + 5
TABLE = pd.DataFrame(FACTORS, columns=list("abcde")).assign(y=TARGET)


@pytest.mark.parametrize("alpha", [0.001, 0.5, 20.0])
def test_lasso_gradient_is_bounded_by_the_penalty(evaluate, alpha):
    model = evaluate("m = lasso(t, `y, `a`b`c`d`e, alpha); m.coefficients <- m.intercept", t=TABLE, alpha=alpha)
    coefficients, errors = model[:-1], TARGET - FACTORS @ model[:-1] - model[-1]
    slopes, used = FACTORS.T @ errors / len(errors), coefficients != 0
    assert errors.mean() == pytest.approx(0, abs=1e-9)
    assert (np.abs(slopes[~used]) <= alpha).all()
    assert_allclose((slopes - alpha * np.sign(coefficients))[used] / FACTORS.std(axis=0)[used], 0, atol=1e-7)


def test_lasso_with_a_repeated_factor_and_no_negative_coefficients(evaluate):
    code = "t[`duplicate] = t.a; lasso(t, `y, names, 0.1, positive=true).coefficients"
    single, repeated = (evaluate(code, t=TABLE, names=names) for names in (["a", "d"], ["a", "d", "duplicate"]))
    assert single.min() == 0
    assert_allclose([repeated[0] + repeated[2], repeated[1]], single, atol=1e-9)


def test_ridge_solves_its_normal_equations(evaluate):
    centred = FACTORS - FACTORS.mean(axis=0)
    expected = np.linalg.solve(centred.T @ centred + 2 * np.eye(5), centred.T @ TARGET)
    assert_allclose(evaluate("ridge(t, `y, `a`b`c`d`e, 2.0).coefficients", t=TABLE), expected, rtol=1e-6)


def test_principal_components_are_the_eigenvectors_of_the_correlations(evaluate):
    variances, vectors = np.linalg.eigh(np.corrcoef(FACTORS.T))
    variance_ratios = evaluate("p = pca(t, `a`b`c`d`e, 2, true); p.explainedVarianceRatio", t=TABLE)
    assert_allclose(variance_ratios, variances[::-1][:2] / 5)
    assert abs(evaluate("p.components[1]") @ vectors[:, -2]) == pytest.approx(1)


def test_the_report_of_a_regression(evaluate):
    expected = stats.linregress(TABLE.a, TABLE.y)
    slope = evaluate("ols(t.y, t.a, true, 1)", t=TABLE).iloc[1]
    assert [slope.beta, slope.stdError, slope.pvalue] == pytest.approx(
        [expected.slope, expected.stderr, expected.pvalue]
    )


@pytest.mark.parametrize("assets", [3, 40])
def test_minimum_variance_portfolio_without_short_sales(evaluate, assets):
    rng = np.random.default_rng(assets)
    returns = rng.normal(size=(120, assets)) + rng.normal(size=(120, 1)) * rng.uniform(0, 2, assets)
    covariances = np.cov(returns.T / 100)
    code = "quadprog(h $ n:n, take(0, n), -eye(n), take(0, n), take(1, n) $ 1:n, [1])[1]"
    weights = evaluate(code, h=covariances.ravel(), n=assets)
    marginal_risks = covariances @ weights / (weights @ covariances @ weights)
    assert weights.sum() == pytest.approx(1)
    assert weights.min() > -1e-9
    assert marginal_risks.min() > 1 - 1e-4
    assert_allclose(marginal_risks[weights > 1e-6], 1, rtol=1e-4)


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e6])
def test_a_quadratic_minimum_of_any_size(evaluate, size):
    assert_allclose(evaluate("quadprog(diag(2 2), [-2, -4] * size)[1]", size=size), [size, 2 * size], rtol=1e-6)
