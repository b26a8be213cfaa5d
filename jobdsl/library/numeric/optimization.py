"""Root finding, and linear and quadratic programming."""

from typing import TYPE_CHECKING, Literal

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.matrices.linalg import to_non_null_array
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_numeric
from jobdsl.values import Function, Matrix, Tuple, Value, Vector, iterate_items
from jobdsl.values.arguments import as_float, require_at_least
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import optimize
else:
    optimize = import_lazily("scipy.optimize")

_LINPROG_SOLVERS: dict[str, Literal["highs-ds", "highs-ipm"]] = {"simplex": "highs-ds", "interior-point": "highs-ipm"}


@builtin
def brentq(
    f: Function,
    a: float,
    b: float,
    xtol: float = 2e-12,
    rtol: float = 4 * float(np.finfo(float).eps),
    max_iter: int = 100,
    func_data_param: Value = None,
) -> Tuple:
    """Return ("CONVERGED", "SIGNERR" or "CONVERR", a root of f from a to b). funcDataParam has f's other arguments."""
    extra_args = [] if func_data_param is None else list(iterate_items(func_data_param))

    def evaluate(x: float) -> float:
        return as_float(f(float(x), *extra_args), "The result of f")

    if evaluate(a) * evaluate(b) > 0:
        return Tuple(["SIGNERR", np.nan])
    root, report = optimize.brentq(
        evaluate,
        a,
        b,
        xtol=xtol,
        rtol=np.float64(rtol),
        maxiter=require_at_least(1, max_iter, "maxIter"),
        full_output=True,
        disp=False,
    )
    return Tuple(["CONVERGED" if report.converged else "CONVERR", float(root)])


def _to_float_array(x: Vector, name: str) -> np.ndarray:
    return to_non_null_array(Matrix(x, len(x), 1), name).ravel()


def _count_variables(f: Vector) -> int:
    if not len(f):
        raise Error("f must have one coefficient per variable, but is empty.")
    return len(f)


def _convert_constraints(
    rows: Matrix | None, limits: Vector | None, size: int, names: str
) -> tuple[np.ndarray, np.ndarray]:
    if rows is None and limits is None:
        return np.empty((0, size)), np.empty(0)
    if rows is None or limits is None or (rows.rows, rows.cols) != (len(limits), size):
        raise Error(f"{names} must be a matrix of {size} columns and a vector with an item for each of its rows.")
    return to_non_null_array(rows, names), _to_float_array(limits, names)


def _convert_bounds(bounds: Vector | None, size: int, unbounded: float) -> np.ndarray:
    if bounds is not None and len(bounds) not in (1, size):
        raise Error(f"lb and ub must be scalars, or vectors of {size} items, not {len(bounds)}.")
    values = np.array([np.nan]) if bounds is None else require_numeric(bounds).to_floats()
    return np.broadcast_to(np.where(np.isnan(values), unbounded, values), size)


@builtin
def linprog(
    f: Vector,
    A: Matrix | None = None,
    b: Vector | None = None,
    Aeq: Matrix | None = None,
    beq: Vector | None = None,
    lb: Vector | None = None,
    ub: Vector | None = None,
    method: str = "simplex",
) -> Tuple:
    """Return (minimum of f ** x, x) subject to A ** x <= b, Aeq ** x == beq and lb <= x <= ub."""
    size = _count_variables(f)
    costs = _to_float_array(f, "f")
    rows, limits = _convert_constraints(A, b, size, "A and b")
    equality_rows, targets = _convert_constraints(Aeq, beq, size, "Aeq and beq")
    bounds = list(zip(_convert_bounds(lb, size, -np.inf), _convert_bounds(ub, size, np.inf), strict=True))
    solver = _LINPROG_SOLVERS[require_choice(_LINPROG_SOLVERS, method, "method")]
    result = optimize.linprog(costs, rows, limits, equality_rows, targets, bounds, solver)
    if not result.success or result.fun is None or result.x is None:
        raise Error(f"There is no solution. {result.message}")
    return Tuple([float(result.fun), make_double_vector(result.x)])


@builtin
def quadprog(
    H: Matrix,
    f: Vector,
    A: Matrix | None = None,
    b: Vector | None = None,
    Aeq: Matrix | None = None,
    beq: Vector | None = None,
) -> Tuple:
    """Return (minimum of x ** H ** x / 2 + f ** x, x) subject to A ** x <= b and Aeq ** x == beq."""
    hessian, linear_terms = _convert_constraints(H, f, _count_variables(f), "H and f")
    hessian = (hessian + hessian.T) / 2
    scale = np.abs(hessian).max(initial=0) or 1.0  # the tolerance is absolute, and daily variances are tiny
    if np.linalg.eigvalsh(hessian).min() < -1e-10 * scale:
        raise Error("H must be positive semidefinite.")
    rows, limits = _convert_constraints(A, b, len(f), "A and b")
    equality_rows, targets = _convert_constraints(Aeq, beq, len(f), "Aeq and beq")
    # For the same reason, a very small solution is rescaled to about unit size.
    unit = min(np.abs(np.concatenate([linear_terms / scale, limits, targets])).max(), 1.0) or 1.0
    linear_terms = linear_terms / unit
    constraints = [(rows, -np.inf, limits / unit), (equality_rows, targets / unit, targets / unit)]

    def compute_objective(x: np.ndarray) -> float:
        return float((x @ hessian @ x / 2 + linear_terms @ x) / scale)

    def compute_gradient(x: np.ndarray) -> np.ndarray:
        return (hessian @ x + linear_terms) / scale

    result = optimize.minimize(
        compute_objective,
        np.zeros(len(f)),
        jac=compute_gradient,
        method="SLSQP",
        constraints=[optimize.LinearConstraint(*constraint) for constraint in constraints if len(constraint[0])],
        options={"ftol": 1e-13, "maxiter": 1000},
    )
    if not result.success:
        raise Error(
            f"No solution was found. The constraints may conflict, or leave the objective unbounded ({result.message})."
        )
    return Tuple([float(result.fun * scale * unit**2), make_double_vector(result.x * unit)])
