"""Statistical hypothesis tests. Nulls are dropped from samples, and an infinite confidence bound is null."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import build_row_matrix
from jobdsl.library.matrices.linalg import to_non_null_array
from jobdsl.library.numeric.buckets import get_non_null_floats
from jobdsl.library.numeric.operands import make_double_vector, require_in_range
from jobdsl.values import (
    DOUBLE,
    STRING,
    Dictionary,
    Matrix,
    Table,
    Value,
    Vector,
    as_vector,
    format_scalar,
    make_scalar,
)
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import stats
else:
    stats = import_lazily("scipy.stats")


class _Distribution(Protocol):
    def cdf(self, x: float) -> float: ...
    def sf(self, x: float) -> float: ...
    def ppf(self, q: list[float]) -> np.ndarray: ...


def _extract_sample(x: Vector, min_size: int = 2) -> np.ndarray:
    if len(values := get_non_null_floats(x)) < min_size:
        raise Error(f"A sample must have at least {min_size} non-null values, not {len(values)}.")
    return values


def _build_alternatives_table(
    subject: str,
    hypothesized: float,
    distribution: _Distribution,
    statistic: float,
    level: float,
    compute_bound: Callable[[np.ndarray], np.ndarray],
) -> Table:
    """Return the p-value and confidence interval of each alternative hypothesis.

    `compute_bound` maps values of the test statistic to the hypothesized values that would produce them.
    """
    alpha = 1 - require_in_range(0, 1, level, "confLevel")
    less, greater = distribution.cdf(statistic), distribution.sf(statistic)
    hypotheses = [
        f"{subject} is {relation} {format_scalar(hypothesized)}"
        for relation in ("not equal to", "less than", "greater than")
    ]
    return Table.from_columns(
        {
            "alternativeHypothesis": Vector.from_items(STRING, hypotheses),
            "pValue": make_double_vector(np.array([2 * min(less, greater), less, greater])),
            "lowerBound": make_double_vector(compute_bound(distribution.ppf([1 - alpha / 2, 1, level]))),
            "upperBound": make_double_vector(compute_bound(distribution.ppf([alpha / 2, alpha, 0]))),
        }
    )


def _test_means(
    samples: list[np.ndarray], mu: float, standard_error: float, distribution: _Distribution, level: float
) -> tuple[Table, float]:
    estimate = samples[0].mean() - sum(sample.mean() for sample in samples[1:])
    subject = "difference of mean" if samples[1:] else "true mean"
    statistic = (estimate - mu) / standard_error
    return _build_alternatives_table(
        subject, mu, distribution, statistic, level, lambda quantile: estimate - quantile * standard_error
    ), statistic


def _build_report(**fields: Value) -> Dictionary:
    return Dictionary.from_fields(
        {name: make_scalar(DOUBLE, x) if isinstance(x, float) else x for name, x in fields.items()}
    )


@builtin
def t_test(
    x: Vector, y: Vector | None = None, mu: float = 0.0, conf_level: float = 0.95, equal_var: bool = False
) -> Dictionary:
    """Run Student's t-test of whether the mean of X, or the mean of X minus that of Y, equals mu."""
    samples = [_extract_sample(vector) for vector in (x, y) if vector is not None]
    sizes = np.array(list(map(len, samples)))
    variances = np.array([sample.var(ddof=1) for sample in samples])
    if y is None or equal_var:
        method = "One sample t-test" if y is None else "Two sample t-test"
        degrees_of_freedom = (sizes - 1).sum()
        variances[:] = variances @ (sizes - 1) / degrees_of_freedom
    else:
        method = "Welch two sample t-test"
        squared_errors = variances / sizes
        degrees_of_freedom = squared_errors.sum() ** 2 / (squared_errors**2 / (sizes - 1)).sum()
    table, value = _test_means(samples, mu, np.sqrt((variances / sizes).sum()), stats.t(degrees_of_freedom), conf_level)
    return _build_report(stat=table, df=float(degrees_of_freedom), confLevel=conf_level, method=method, tValue=value)


@builtin
def z_test(
    x: Vector,
    y: Vector | None = None,
    mu: float = 0.0,
    sigma_x: float = 1.0,
    sigma_y: float = 1.0,
    conf_level: float = 0.95,
) -> Dictionary:
    """Run a z-test: like `tTest`, for samples with the known standard deviations sigmaX and sigmaY."""
    if min(sigma_x, sigma_y) <= 0:
        raise Error(f"sigmaX and sigmaY must be positive, not {sigma_x:g} and {sigma_y:g}.")
    samples = [_extract_sample(vector, 1) for vector in (x, y) if vector is not None]
    standard_error = np.sqrt(
        sum(sigma**2 / len(sample) for sigma, sample in zip((sigma_x, sigma_y), samples, strict=False))
    )
    table, value = _test_means(samples, mu, standard_error, stats.norm(), conf_level)
    return _build_report(
        stat=table, confLevel=conf_level, method=f"{'One' if y is None else 'Two'} sample z-test", zValue=value
    )


@builtin
def f_test(x: Vector, y: Vector, ratio: float = 1.0, conf_level: float = 0.95) -> Dictionary:
    """Run an F-test of whether the variance of X is ratio times that of Y."""
    if ratio <= 0:
        raise Error(f"ratio must be positive, not {ratio:g}.")
    first, second = _extract_sample(x), _extract_sample(y)
    sample_ratio = first.var(ddof=1) / second.var(ddof=1)
    distribution = stats.f(len(first) - 1, len(second) - 1)
    return _build_report(
        stat=_build_alternatives_table(
            "ratio of variances",
            ratio,
            distribution,
            sample_ratio / ratio,
            conf_level,
            lambda quantile: sample_ratio / quantile,
        ),
        numeratorDf=len(first) - 1,
        denominatorDf=len(second) - 1,
        confLevel=conf_level,
        method="F test to compare two variances",
        fValue=sample_ratio / ratio,
    )


@builtin
def chi_square_test(x: Value, y: Vector | None = None) -> Dictionary:
    """Test whether the counts X fit the expected counts Y, or whether a matrix's rows and columns are independent."""
    if isinstance(x, Matrix | Table):
        counts = to_non_null_array(build_row_matrix([x]), "X")
        if not counts.size or (counts < 0).any() or not (counts.any(axis=0).all() and counts.any(axis=1).all()):
            raise Error("X must contain non-negative counts, with a positive count in every row and column.")
        value, _, degrees_of_freedom, _ = stats.chi2_contingency(counts, correction=False)
        method = "Pearson's Chi-squared test"
    else:
        counts = as_vector(x).to_floats()
        if len(counts) < 2:
            raise Error(f"X must have at least two counts, not {len(counts)}.")
        expected = np.full(len(counts), counts.mean()) if y is None else y.to_floats()
        if len(expected) != len(counts) or not ((expected > 0) & (counts >= 0)).all():
            raise Error("X and Y must be counts of the same length, without nulls, and Y must be positive.")
        value = ((counts - expected) ** 2 / expected).sum()
        degrees_of_freedom = len(counts) - 1
        method = "Chi-squared test for given expected values"
    return _build_report(
        pValue=stats.chi2.sf(value, degrees_of_freedom),
        df=int(degrees_of_freedom),
        chiSquaredValue=value,
        method=method,
    )


@builtin
def ks_test(x: Vector, y: Vector) -> Dictionary:
    """Run the Kolmogorov-Smirnov test of whether the samples X and Y come from the same distribution."""
    first, second = _extract_sample(x, 1), _extract_sample(y, 1)
    distance = stats.ks_2samp(first, second, method="asymp").statistic
    size = np.sqrt(len(first) * len(second) / (len(first) + len(second)))
    value = (size + 0.12 + 0.11 / size) * distance  # Stephens's correction for small samples
    return _build_report(
        ksValue=value, pValue=stats.kstwobign.sf(value), D=distance, method="Two-sample Kolmogorov-Smirnov test"
    )
