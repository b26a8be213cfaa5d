"""Linear algebra."""

from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_numeric
from jobdsl.values import DOUBLE, INT, Dictionary, Matrix, Tuple, Value, Vector, as_vector, check_size
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import linalg
else:
    linalg = import_lazily("scipy.linalg")


def _to_float_array(x: Matrix) -> np.ndarray:
    """Return the cells of `x` as a 2-D float array, with 0 for null."""
    return np.nan_to_num(x.values.to_floats()).reshape((x.rows, x.cols), order="F")


def _require_square(x: Matrix) -> Matrix:
    if x.rows != x.cols:
        raise Error(f"The matrix must be square, but has {x.rows} rows and {x.cols} columns.")
    return x


def make_double_matrix(cells: np.ndarray, labels: Vector | None = None) -> Matrix:
    """Return the array `cells` as a DOUBLE matrix, with `labels` on both its rows and its columns."""
    rows, cols = cells.shape
    return Matrix(Vector.from_floats(DOUBLE, cells.ravel("F")), rows, cols, labels, labels)


@builtin
def eye(x: int) -> Matrix:
    """Return the identity matrix with X rows."""
    check_size(check_size(x) ** 2)
    return Matrix.from_array(DOUBLE, np.eye(x, order="F"))


@builtin
def diag(x: Value) -> Value:
    """Return the diagonal of a square matrix X, or the diagonal matrix of a vector X. A null counts as 0."""
    if isinstance(x, Matrix):
        diagonal = require_numeric(Vector(x.type, _require_square(x).data.diagonal()))
        return Vector(x.type, np.where(diagonal.get_null_mask(), 0, diagonal.data))
    if not isinstance(x, Vector) or not x.type.is_numeric:
        raise make_argument_error(x, "X", "a square matrix or a vector of numbers")
    check_size(len(x) ** 2)
    return Matrix.from_array(x.type, np.diag(np.where(x.get_null_mask(), 0, x.data)))


def _compute_covariances(x: Matrix) -> np.ndarray:
    check_size(x.cols**2)
    cells = _to_float_array(x)
    cells -= cells.sum(axis=0) / x.rows
    return cells.T @ cells / max(x.rows - 1, 0)


@builtin
def covar_matrix(x: Matrix) -> Matrix:
    """Return the covariance matrix of the columns of X. A null counts as 0."""
    return make_double_matrix(_compute_covariances(x), x.col_labels)


@builtin
def corr_matrix(x: Matrix) -> Matrix:
    """Return the correlation matrix of the columns of X. A null counts as 0."""
    covariances = _compute_covariances(x)
    deviations = np.sqrt(covariances.diagonal())
    return make_double_matrix(np.clip(covariances / np.outer(deviations, deviations), -1, 1), x.col_labels)


@builtin
def det(x: Matrix) -> float:
    """Return the determinant of the square matrix X. A null counts as 0."""
    return np.linalg.det(_to_float_array(_require_square(x)))


def _solve_system(x: Matrix, targets: np.ndarray) -> np.ndarray:
    if len(targets) != _require_square(x).rows:
        raise Error(f"Y must have {x.rows} rows, not {len(targets)}.")
    try:
        return np.linalg.solve(_to_float_array(x), targets)
    except np.linalg.LinAlgError:
        raise Error("The matrix is singular.") from None


@builtin("inverse", "inv")
def inverse(x: Matrix) -> Matrix:
    """Return the inverse of the square matrix X. A null counts as 0."""
    return make_double_matrix(_solve_system(x, np.eye(_require_square(x).rows)))


@builtin
def solve(x: Matrix, y: Vector) -> Vector:
    """Return the vector b for which X ** b equals Y."""
    return Vector.from_floats(DOUBLE, _solve_system(x, y.to_floats()))


def to_non_null_array(x: Matrix, name: str = "The matrix") -> np.ndarray:
    """Return the cells of `x` as a 2-D float array. Raise `Error`, naming the argument `name`, if any is null."""
    if require_numeric(x.values).has_nulls:
        raise Error(f"{name} must have no nulls.")
    return _to_float_array(x)


def _convert_factor(array: np.ndarray) -> Value:
    if array.ndim == 2:
        return make_double_matrix(array)
    return Vector(INT, array) if array.dtype.kind == "i" else make_double_vector(array)


def _pack_factors(*arrays: np.ndarray) -> Value:
    parts = [_convert_factor(array) for array in arrays]
    return Tuple(parts) if len(parts) > 1 else parts[0]


@builtin("pinverse", "pinv")
def pinverse(x: Matrix) -> Matrix:
    """Return the pseudo-inverse of the matrix X."""
    return make_double_matrix(np.linalg.pinv(to_non_null_array(x)))


@builtin
def matrix_rank(A: Value, tol: float | None = None) -> int:
    """Return the number of singular values of A above tol, which by default allows for rounding error."""
    matrix = A if isinstance(A, Matrix) else Matrix(as_vector(A), len(as_vector(A)), 1)
    return int(np.linalg.matrix_rank(to_non_null_array(matrix), tol))


@builtin
def svd(obj: Matrix, full_matrices: bool = True, compute_UV: bool = True) -> Value:
    """Return the singular value decomposition (U, s, V) of obj, or only s if computeUV is false."""
    check_size(max(obj.rows, obj.cols) ** 2 if full_matrices and compute_UV else 0)
    if not compute_UV:
        return make_double_vector(np.linalg.svd(to_non_null_array(obj), compute_uv=False))
    right, values, left = np.linalg.svd(
        to_non_null_array(obj).T, full_matrices
    )  # transposed, to match DolphinDB's signs
    for unit_vectors in (left, right):
        unit_vectors[np.abs(unit_vectors) < np.finfo(float).eps] = 0  # less than the rounding error of their length
    return _pack_factors(left.T, values, right.T)


@builtin
def qr(obj: Matrix, mode: str = "full", pivoting: bool = False) -> Value:
    """Return the decomposition (Q, R) of obj, plus the column order if pivoting. mode: full, economic, r or raw."""
    check_size(obj.rows**2 if require_choice(("full", "economic", "r", "raw"), mode, "mode") == "full" else 0)
    # The stubs have overloads for literal modes only.
    first, *rest = linalg.qr(to_non_null_array(obj), mode=mode, pivoting=pivoting)  # type: ignore[call-overload]
    return _pack_factors(*(first if mode == "raw" else [first]), *rest)


@builtin
def lu(obj: Matrix, permute: bool = False) -> Value:
    """Return the decomposition (P, L, U) of obj, or (P ** L, U) if permute."""
    cells = to_non_null_array(obj)
    return _pack_factors(*(linalg.lu(cells, permute_l=True) if permute else linalg.lu(cells)))


@builtin
def cholesky(obj: Matrix, lower: bool = True) -> Matrix:
    """Return the triangular Cholesky factor of the symmetric positive definite matrix obj."""
    try:
        return make_double_matrix(linalg.cholesky(_require_symmetric(obj), lower))
    except np.linalg.LinAlgError:
        raise Error("obj must be positive definite, but has an eigenvalue that is not positive.") from None


@builtin
def eig(A: Matrix) -> Dictionary:
    """Return the ascending eigenvalues of a symmetric A as `values`, and eigenvectors as the columns of `vectors`."""
    values, vectors = np.linalg.eigh(_require_symmetric(A))
    return Dictionary.from_fields({"vectors": make_double_matrix(vectors), "values": make_double_vector(values)})


def _require_symmetric(x: Matrix) -> np.ndarray:
    cells = to_non_null_array(_require_square(x))
    if not np.allclose(cells, cells.T, rtol=0, atol=1e-9 * np.abs(cells).max(initial=0)):
        raise Error(
            f"The matrix must be symmetric, but differs from its transpose by up to {np.abs(cells - cells.T).max():g}."
        )
    return cells
