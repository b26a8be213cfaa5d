"""Ordinary and weighted least squares."""

from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import build_row_matrix
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_in_range, require_numeric
from jobdsl.values import INT, STRING, Dictionary, Matrix, Table, Value, Vector, to_text
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import special
else:
    special = import_lazily("scipy.special")


@builtin(aggregate=True)
def ols(
    y: Vector, x: Value, intercept: bool = True, mode: int = 0, method: str = "default", use_pinv: bool = True
) -> Value:
    """Regress Y on X, with nulls as 0. mode 0 returns the coefficients, 1 adds significance and 2 a full report."""
    require_in_range(0, 2, mode, "mode")
    require_choice(["default", "svd"], method, "method")
    fit = _LeastSquaresFit(*_extract_observations(y, x), intercept)
    if fit.is_singular and not use_pinv:
        raise Error("The columns of X are linearly dependent. Pass usePinv=true to use the pseudoinverse.")
    return fit.build_result(mode)


@builtin(aggregate=True)
def wls(y: Vector, x: Value, W: Vector, intercept: bool = True, mode: int = 0) -> Value:
    """Regress Y on X like `ols`, with the row weights W."""
    require_in_range(0, 2, mode, "mode")
    if len(W) != len(y) or not (require_numeric(W).to_floats() >= 0).all():
        raise Error(f"W must have {len(y)} weights, like Y, that are neither negative nor null, not {to_text(W):.60}.")
    return _LeastSquaresFit(*_extract_observations(y, x), intercept, np.sqrt(W.to_floats())).build_result(mode)


@builtin
def residual(y: Vector, x: Value, params: Vector, intercept: bool = True) -> Vector:
    """Return Y minus its prediction from X by the coefficients params of `ols` or `wls`."""
    targets, design, _ = _extract_observations(y, x)
    if len(params) != design.shape[1] + intercept:
        raise Error(f"params must have {design.shape[1] + intercept} coefficients, not {len(params)}.")
    betas = require_numeric(params).to_floats()
    return make_double_vector(targets - design @ betas[int(intercept) :] - (betas[0] if intercept else 0))


def _extract_observations(y: Vector, x: Value) -> tuple[np.ndarray, np.ndarray, list[str]]:
    factors = build_row_matrix([x])
    if isinstance(x, Matrix) and x.rows != len(y):
        factors = x.transpose()
    if factors.rows != len(y):
        raise Error(f"Y has {len(y)} values, but X has {factors.rows}.")
    names = list(x.names) if isinstance(x, Table) else [f"x{number + 1}" for number in range(factors.cols)]
    design = np.nan_to_num(require_numeric(factors.values).to_floats()).reshape(factors.cols, factors.rows).T
    return np.nan_to_num(require_numeric(y).to_floats()), design, names


class _LeastSquaresFit:
    """A least-squares fit. Each row is first multiplied by `sqrt_weights`, the square root of its weight."""

    def __init__(
        self,
        y: np.ndarray,
        design: np.ndarray,
        names: list[str],
        intercept: bool,
        sqrt_weights: np.ndarray | None = None,
    ) -> None:
        self.sqrt_weights = np.ones(len(y)) if sqrt_weights is None else sqrt_weights
        self.unweighted_y = y
        self.unweighted_design = np.column_stack([np.ones(len(y)), design]) if intercept else design
        y = self.y = y * self.sqrt_weights
        self.design = self.unweighted_design * self.sqrt_weights[:, None]
        self.intercept = intercept
        self.names = ["intercept", *names] if intercept else names
        # Normalize the factors, so that a large one such as a timestamp cannot dominate. Linearly dependent factors
        # are not normalized, because the result must be the minimum-norm solution at their original scales.
        scales = np.abs(self.design).max(axis=0, initial=np.finfo(float).tiny)
        self.is_singular = not len(y) or np.linalg.matrix_rank(self.design / scales) < len(self.names)
        if self.is_singular:
            scales[:] = 1
        self.inverse = np.linalg.pinv(self.design / scales, rcond=len(y) * np.finfo(float).eps) / scales[:, None]
        self.betas = self.inverse @ y if len(y) else np.full(len(self.names), np.nan)
        self.degrees_of_freedom = len(y) - len(self.names)

    def build_result(self, mode: int) -> Value:
        if mode == 0:
            return make_double_vector(self.betas)
        return self.build_coefficient_table() if mode == 1 else self.build_report()

    @cached_property
    def residuals(self) -> np.ndarray:
        return self.y - self.design @ self.betas

    @cached_property
    def mean_squared_error(self) -> float:
        return self.residuals @ self.residuals / self.degrees_of_freedom if self.degrees_of_freedom > 0 else np.nan

    def build_coefficient_table(self) -> Table:
        errors = np.sqrt(self.mean_squared_error * (self.inverse**2).sum(axis=1))
        t = self.betas / errors
        return Table.from_columns(
            {
                "factor": Vector.from_items(STRING, self.names),
                "beta": make_double_vector(self.betas),
                "stdError": make_double_vector(errors),
                "tstat": make_double_vector(t),
                "pvalue": make_double_vector(2 * special.stdtr(self.degrees_of_freedom, -np.abs(t))),
            }
        )

    def build_report(self) -> Dictionary:
        centred = (
            self.y - self.sqrt_weights * (self.sqrt_weights @ self.y / (self.sqrt_weights @ self.sqrt_weights))
            if self.intercept
            else self.y
        )
        total, unexplained = centred @ centred, self.residuals @ self.residuals
        factor_count = len(self.names) - self.intercept
        mean_explained = (total - unexplained) / factor_count
        f = mean_explained / self.mean_squared_error
        anova = {
            "Breakdown": Vector.from_items(STRING, ["Regression", "Residual", "Total"]),
            "DF": Vector.from_items(
                INT, [factor_count, self.degrees_of_freedom, factor_count + self.degrees_of_freedom]
            ),
            "SS": _pack_doubles(total - unexplained, unexplained, total),
            "MS": _pack_doubles(mean_explained, self.mean_squared_error, np.nan),
            "F": _pack_doubles(f, np.nan, np.nan),
            "Significance": _pack_doubles(special.fdtrc(factor_count, self.degrees_of_freedom, f), np.nan, np.nan),
        }
        adjusted = 1 - self.mean_squared_error / (total / (factor_count + self.degrees_of_freedom))
        quality = {
            "item": Vector.from_items(STRING, ["R2", "AdjustedR2", "StdError", "Observations"]),
            "statistics": _pack_doubles(
                1 - unexplained / total, adjusted, np.sqrt(self.mean_squared_error), len(self.y)
            ),
        }
        return Dictionary.from_fields(
            {
                "ANOVA": Table.from_columns(anova),
                "RegressionStat": Table.from_columns(quality),
                "Coefficient": self.build_coefficient_table(),
                "Residual": make_double_vector(self.unweighted_y - self.unweighted_design @ self.betas),
            }
        )


def _pack_doubles(*numbers: float) -> Vector:
    return make_double_vector(np.array(numbers))
