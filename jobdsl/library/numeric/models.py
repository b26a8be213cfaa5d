"""Polynomials, principal components and penalised regression."""

from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import build_row_matrix, elementwise
from jobdsl.library.matrices.linalg import make_double_matrix, to_non_null_array
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_in_range, require_numeric
from jobdsl.library.storage.cluster import mr
from jobdsl.library.tables.constructors import union_all
from jobdsl.values import STRING, Dictionary, Table, Value, Vector, as_vector
from jobdsl.values.arguments import as_float, as_strings, as_table, require_at_least
from jobdsl.values.registry import builtin, get_builtin

if TYPE_CHECKING:
    from scipy import optimize
else:
    optimize = import_lazily("scipy.optimize")


@builtin
def poly_fit(x: Vector, y: Vector, n: int, mode: bool = False) -> Value:
    """Return the coefficients of the best-fit polynomial of degree n, lowest power first; with mode, a dictionary."""
    x_values, y_values = to_non_null_array(build_row_matrix([x, y]), "X and Y").T
    if len(np.unique(x_values)) <= require_at_least(0, n, "n"):
        raise Error(f"A polynomial of degree {n} needs {n + 1} distinct values of X.")
    coefficients, (_, rank, *_) = np.polynomial.polynomial.polyfit(x_values, y_values, n, full=True)
    if rank <= n:
        raise Error("The powers of X are numerically collinear. Subtract the mean from X, or lower n.")
    result = make_double_vector(coefficients)
    return Dictionary.from_fields({"modelName": "polyFit", "z": result, "predict": poly_predict}) if mode else result


@builtin("polyPredict", "poly1d")
def poly_predict(model: Value, x: Value) -> Value:
    """Evaluate a polynomial at X. model is its coefficients, or the dictionary that `polyFit` returns."""
    coefficients = require_numeric(as_vector(model.get("z") if isinstance(model, Dictionary) else model)).to_floats()
    if not len(coefficients):
        raise Error("model must have at least one coefficient.")
    return elementwise(
        lambda points: make_double_vector(
            np.polynomial.polynomial.polyval(require_numeric(points).to_floats(), coefficients)
        )
    )(x)


def _load_table(ds: Value) -> Table:
    return as_table(ds if isinstance(ds, Table) else union_all(mr(ds, get_builtin("asis"))), "ds").load()


def _extract_columns(table: Table, names: list[str]) -> np.ndarray:
    if not len(table):
        raise Error("The table has no rows.")
    return to_non_null_array(build_row_matrix([table.select(names)]), f"The columns {', '.join(names)}")


@builtin
def pca(
    ds: Value,
    col_names: list[str] | None = None,
    k: int | None = None,
    normalize: bool = False,
    max_iter: int | None = None,
    svd_solver: str = "auto",
    random_state: int | None = None,
) -> Dictionary:
    """Return the first k principal components of the table or data source ds. Every svdSolver is exact."""
    require_choice(("auto", "full", "randomized"), svd_solver, "svdSolver")
    table = _load_table(ds)
    cells = _extract_columns(table, col_names or table.names)
    cells -= cells.mean(axis=0)
    if normalize:
        cells /= np.where(cells.any(axis=0), cells.std(axis=0, ddof=1), 1)
    count = cells.shape[1] if k is None else int(require_in_range(1, cells.shape[1], k, "k"))
    _, values, components = np.linalg.svd(cells, full_matrices=False)
    return Dictionary.from_fields(
        {
            "components": make_double_matrix(components[:count].T),
            "explainedVarianceRatio": make_double_vector(values[:count] ** 2 / (values @ values)),
            "singularValues": make_double_vector(values[:count]),
        }
    )


class _Regression:
    """A regression's centred, weighted and optionally normalized data, with the transform to undo on coefficients."""

    def __init__(
        self, ds: Value, target: str, factors: list[str], intercept: bool, normalize: bool, weight: str
    ) -> None:
        table = _load_table(ds)
        self.factors = factors
        cells = _extract_columns(table, [target, *factors])
        self.weights = _extract_columns(table, [weight])[:, 0] if weight else np.ones(len(table))
        if (self.weights < 0).any() or not self.weights.any():
            raise Error(f"The weights in the column '{weight}' must be non-negative and not all zero.")
        self.means = np.average(cells, axis=0, weights=self.weights) * intercept
        cells = (cells - self.means) * np.sqrt(self.weights)[:, None]
        norms = np.linalg.norm(cells[:, 1:], axis=0)
        self.scales = np.where((norms > 0) & normalize & intercept, norms, 1)
        self.y, self.x = cells[:, 0], cells[:, 1:] / self.scales

    def build_model(self, name: str, coefficients: np.ndarray) -> Dictionary:
        coefficients = coefficients / self.scales
        return Dictionary.from_fields(
            {
                "modelName": name,
                "coefficients": make_double_vector(coefficients),
                "intercept": float(self.means[0] - self.means[1:] @ coefficients),
                "xColNames": Vector.from_items(STRING, self.factors),
            }
        )


@builtin
def ridge(
    ds: Value,
    y_col_name: str,
    x_col_names: list[str],
    alpha: float = 1.0,
    intercept: bool = True,
    normalize: bool = False,
    max_iter: int = 1000,
    tolerance: float = 0.0001,
    solver: str = "svd",
    sw_col_name: str = "",
) -> Dictionary:
    """Fit a ridge regression, penalized by alpha times the squared coefficients. It is solved exactly."""
    require_choice(("svd", "cholesky"), solver, "solver")
    fit = _Regression(ds, y_col_name, x_col_names, intercept, normalize, sw_col_name)
    penalty = np.sqrt(require_in_range(0, np.inf, alpha, "alpha")) * np.eye(len(x_col_names))
    return fit.build_model(
        "ridge", np.linalg.lstsq(np.vstack([fit.x, penalty]), np.pad(fit.y, (0, len(penalty))), rcond=None)[0]
    )


@builtin
def lasso(
    ds: Value,
    y_col_name: str,
    x_col_names: list[str],
    alpha: float = 1.0,
    intercept: bool = True,
    normalize: bool = False,
    max_iter: int = 1000,
    tolerance: float = 0.0001,
    positive: bool = False,
    sw_col_name: str = "",
    check_input: bool = True,
) -> Dictionary:
    """Fit a lasso model exactly: minimize half the mean squared error plus alpha times the absolute coefficients."""
    fit = _Regression(ds, y_col_name, x_col_names, intercept, normalize, sw_col_name)
    # Normalize to unit scale, so that the solver's tolerance suits any data.
    norms = np.where(fit.x.any(axis=0), np.linalg.norm(fit.x, axis=0), 1)
    target_norm = np.linalg.norm(fit.y) or 1.0
    factors = fit.x / norms
    penalties = require_in_range(0, np.inf, alpha, "alpha") * fit.weights.sum() / norms / target_norm
    # The dual is a least-distance problem, which Lawson and Hanson reduce to non-negative least squares. Each
    # coefficient has one unknown for each sign that it may take.
    signs = np.array([1] if positive else [1, -1])
    r_factor = np.linalg.qr(factors, "r")
    gains = (np.outer(signs, factors.T @ fit.y / target_norm) - penalties).ravel()
    system = np.vstack([np.kron(signs, r_factor), gains])
    try:
        solution, _ = optimize.nnls(system, np.eye(len(system))[-1], maxiter=max(max_iter, 3 * len(gains)))
    except RuntimeError:
        raise Error(f"The solver did not converge in {max_iter} iterations. Increase maxIter.") from None
    return fit.build_model(
        "lasso", signs @ solution.reshape(len(signs), -1) / (1 - gains @ solution) * target_norm / norms
    )


@builtin
def predict(model: Dictionary, x: Table) -> Vector:
    """Return the prediction of a `ridge` or `lasso` model for each row of the table X."""
    if model.get("modelName") not in ("ridge", "lasso"):
        raise Error("model must be a result of ridge or lasso, whose modelName is 'ridge' or 'lasso'.")
    factors = build_row_matrix([x.select(as_strings(model.get("xColNames"), "xColNames"))])
    cells = require_numeric(factors.values).to_floats().reshape(factors.cols, factors.rows)
    return make_double_vector(
        as_vector(model.get("coefficients")).to_floats() @ cells + as_float(model.get("intercept"), "intercept")
    )
