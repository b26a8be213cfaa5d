"""Measures of risk and of dependence."""

from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import aggregating
from jobdsl.library.numeric.buckets import get_non_null_floats
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_numeric
from jobdsl.values import DOUBLE, Value, Vector, check_size, make_scalar, to_text
from jobdsl.values.arguments import require_at_least
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import stats
else:
    stats = import_lazily("scipy.stats")

_SIMULATION_COUNT = 100_000


def _compute_tail_risk(returns: Vector, method: str, level: float) -> tuple[float, float]:
    """Return the quantile of `returns` at `1 - level`, and the mean of the returns below it."""
    require_choice(("normal", "logNormal", "historical", "monteCarlo"), method, "method")
    values = get_non_null_floats(returns)
    tail_probability = 1 - level
    if not 0 < level < 1:
        raise Error(f"confidenceLevel must be between 0 and 1, not {level:g}.")
    if not len(values) or len(values) < len(returns) or (values <= -1).any():
        raise Error(f"returns must be numbers above -1, without nulls, not {to_text(returns):.60}.")
    if len(values) == 1 and method != "historical":
        return np.nan, np.nan
    if method == "monteCarlo":
        values = get_context().random.normal(values.mean(), values.std(ddof=1), _SIMULATION_COUNT)
    if method in ("historical", "monteCarlo"):
        threshold = float(np.quantile(values, tail_probability))
        return threshold, values[values < threshold].mean() if (values < threshold).any() else threshold
    values = values if method == "normal" else np.log1p(values)
    mean, stdev = values.mean(), values.std(ddof=1)
    z = stats.norm.ppf(tail_probability)
    if method == "normal":
        return mean + z * stdev, mean - stdev * stats.norm.pdf(z) / tail_probability
    return np.expm1(mean + z * stdev), np.exp(mean + stdev**2 / 2) * stats.norm.cdf(z - stdev) / tail_probability - 1


@builtin("valueAtRisk", "VaR", aggregate=True)
def value_at_risk(returns: Vector, method: str, confidence_level: float = 0.95) -> Value:
    """Return the value at risk of returns. method is "historical", "normal", "logNormal" or "monteCarlo"."""
    return make_scalar(DOUBLE, abs(_compute_tail_risk(returns, method, confidence_level)[0]))


@builtin("condValueAtRisk", "CVaR", aggregate=True)
def cond_value_at_risk(returns: Vector, method: str, confidence_level: float = 0.95) -> Value:
    """Return the absolute mean of the returns that are worse than `valueAtRisk`."""
    return make_scalar(DOUBLE, abs(_compute_tail_risk(returns, method, confidence_level)[1]))


def _drop_incomplete_rows(*columns: Vector) -> np.ndarray:
    """Return `columns` as the rows of an array, without the indices at which any of them is null."""
    cells = np.array([require_numeric(column).to_floats() for column in columns])
    return cells[:, ~np.isnan(cells).any(axis=0)]


@builtin
@aggregating(2)
def kendall(x: Vector, y: Vector) -> Value:
    """Return Kendall's tau-b rank correlation of X and Y."""
    cells = _drop_incomplete_rows(x, y)
    return make_scalar(DOUBLE, stats.kendalltau(*cells).statistic) if cells.shape[1] > 1 else np.nan


@builtin
@aggregating(3)
def wcovar(x: Vector, y: Vector, weights: Vector) -> Value:
    """Return the weighted sample covariance of X and Y."""
    first, second, probabilities = _drop_incomplete_rows(x, y, weights)
    probabilities = probabilities / probabilities.sum()
    moment = probabilities @ ((first - probabilities @ first) * (second - probabilities @ second))
    return (
        make_scalar(DOUBLE, moment * len(probabilities) / (len(probabilities) - 1))
        if len(probabilities) > 1
        else np.nan
    )


@builtin
def acf(x: Vector, max_lag: int) -> Vector:
    """Return the autocorrelations of X at lags 1 to maxLag, all centred on the mean of X."""
    if require_numeric(x).has_nulls or check_size(require_at_least(1, max_lag, "maxLag")) >= len(x):
        raise Error(f"X must have more values than maxLag ({max_lag}) and no nulls, not {to_text(x):.60}.")
    deviations = x.to_floats() - x.to_floats().mean()
    return make_double_vector(
        np.array([deviations[lag:] @ deviations[:-lag] for lag in range(1, max_lag + 1)]) / (deviations @ deviations)
    )
