"""The `cdf`, `inv` and `rand` built-ins of each probability distribution."""

import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.numeric.operands import make_double_vector, require_numeric
from jobdsl.library.numeric.random import draw_samples
from jobdsl.values import Value, Vector
from jobdsl.values.arguments import as_float
from jobdsl.values.context import get_context
from jobdsl.values.functions import to_script_name
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import special, stats
else:
    special = import_lazily("scipy.special")
    stats = import_lazily("scipy.stats")


def _register_distribution(name: str, title: str, make: Callable[..., Any]) -> None:
    """Register the three built-ins of a distribution. `make` builds the SciPy distribution from their parameters."""
    names = make.__code__.co_varnames

    def build_distribution(*parameters: Any) -> Any:
        distribution = make(*parameters)
        if (np.isnan(distribution.support()[0]) & ~np.isnan(sum(parameters))).any():
            parameter_names = " and ".join(map(to_script_name, names))
            raise Error(f"Invalid {parameter_names} for the {title} distribution.")
        return distribution

    def make_signature(last: Parameter, annotation: type) -> inspect.Signature:
        return inspect.Signature([*(Parameter(item, last.kind, annotation=annotation) for item in names), last])

    def register_elementwise(prefix: str, method: str, help: str) -> None:
        def evaluate(first: Vector, *others: Vector) -> Vector:
            *parameters, x = (require_numeric(vector).to_floats() for vector in (first, *others))
            return make_double_vector(getattr(build_distribution(*parameters), method)(x))

        vars(evaluate)["__signature__"] = make_signature(Parameter("x", Parameter.POSITIONAL_OR_KEYWORD), Vector)
        builtin(prefix + name, help=help)(elementwise(len(names) + 1)(evaluate))

    def draw_random(*args: Value) -> Value:
        numbers = [as_float(arg, name) for arg, name in zip(args[:-1], names, strict=True)]
        distribution = build_distribution(*(int(n) if n.is_integer() and abs(n) < 2**53 else n for n in numbers))
        return draw_samples(args[-1], lambda size: make_double_vector(distribution.rvs(size, get_context().random)))

    register_elementwise("cdf", "cdf", f"Return the cumulative distribution function of the {title} distribution at X.")
    register_elementwise("inv", "ppf", f"Return the quantile of the {title} distribution at the probability X.")
    vars(draw_random)["__signature__"] = make_signature(Parameter("count", Parameter.POSITIONAL_OR_KEYWORD), float)
    builtin(f"rand{name}", help=f"Return count random numbers from the {title} distribution.")(draw_random)


_register_distribution("Beta", "beta", lambda alpha, beta: stats.beta(alpha, beta))
_register_distribution("Binomial", "binomial", lambda trials, p: stats.binom(trials, p))
_register_distribution("ChiSquare", "chi-squared", lambda df: stats.chi2(df))
_register_distribution("Exp", "exponential", lambda mean: stats.expon(scale=mean))
_register_distribution("F", "F", lambda numerator_DF, denominator_DF: stats.f(numerator_DF, denominator_DF))
_register_distribution("Gamma", "gamma", lambda shape, scale: stats.gamma(shape, scale=scale))
_register_distribution("Logistic", "logistic", lambda mean, s: stats.logistic(mean, s))
_register_distribution("Poisson", "Poisson", lambda mean: stats.poisson(mean))
_register_distribution("Student", "Student's t", lambda df: stats.t(df))


# The normal distribution is used in loops, where building a SciPy distribution object would dominate the cost.


@builtin
@elementwise(3)
def cdf_normal(mean: Vector, stdev: Vector, x: Vector) -> Vector:
    """Return the cumulative distribution function of the normal distribution at X."""
    return make_double_vector(special.ndtr((x.to_floats() - mean.to_floats()) / _validate_stdev(stdev)))


@builtin
@elementwise(3)
def inv_normal(mean: Vector, stdev: Vector, x: Vector) -> Vector:
    """Return the quantile of the normal distribution at the probability X."""
    return make_double_vector(mean.to_floats() + _validate_stdev(stdev) * special.ndtri(x.to_floats()))


def _validate_stdev(stdev: Vector) -> np.ndarray:
    if (stdev.to_floats() <= 0).any():
        raise Error(f"stdev must be positive, not {np.nanmin(stdev.to_floats()):g}.")
    return stdev.to_floats()
