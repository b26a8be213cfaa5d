"""Row-wise statistics of a matrix, a table, an array vector, or several vectors."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import as_array_vector, rowwise
from jobdsl.library.core.sorting import rank
from jobdsl.library.numeric import shifts, statistics
from jobdsl.library.numeric.window_variants import register_rowwise
from jobdsl.library.numeric.windows import CUMULATIVE_BUILTINS
from jobdsl.values import BOOL, INT, ArrayVector, Groups, Matrix, Value, Vector
from jobdsl.values.registry import Builtin, builtin
from jobdsl.values.sequences import compute_offsets

register_rowwise("rowCount", statistics.count_valid)
register_rowwise("rowSum", statistics.compute_sum)
register_rowwise("rowSum2", statistics.sum_squares)
register_rowwise("rowProd", statistics.compute_product)
register_rowwise("rowAvg", statistics.compute_mean)
register_rowwise("rowMax", statistics.find_maximum)
register_rowwise("rowMin", statistics.find_minimum)
register_rowwise("rowImax", statistics.find_max_index)
register_rowwise("rowImin", statistics.find_min_index)
register_rowwise("rowImaxLast", statistics.find_last_max_index)
register_rowwise("rowIminLast", statistics.find_last_min_index)
register_rowwise("rowAnd", statistics.are_all_true)
register_rowwise("rowOr", statistics.is_any_true)
register_rowwise("rowVar", statistics.compute_variance)
register_rowwise("rowVarp", statistics.compute_population_variance)
register_rowwise("rowStd", statistics.compute_stdev)
register_rowwise("rowStdp", statistics.compute_population_stdev)
register_rowwise("rowSkew", statistics.compute_skewness)
register_rowwise("rowKurtosis", statistics.compute_kurtosis)
register_rowwise("rowWsum", statistics.sum_products)
register_rowwise("rowDot", statistics.sum_products)
register_rowwise("rowEuclidean", statistics.compute_distance)
register_rowwise("rowWavg", statistics.compute_weighted_mean)
register_rowwise("rowCovar", statistics.compute_covariance)
register_rowwise("rowCovarp", statistics.compute_population_covariance)
register_rowwise("rowCorr", statistics.compute_correlation)
register_rowwise("rowBeta", statistics.compute_slope)


@builtin
@rowwise
def row_rank(
    x: Matrix,
    ascending: bool = True,
    group_num: int | None = None,
    ignore_NA: bool = True,
    ties_method: str = "min",
    percent: bool = False,
    precision: int | None = None,
) -> Matrix:
    """Return the zero-based rank of each value of X within its row, or its group among groupNum equal groups."""
    return _apply_to_rows(rank, x, ascending, group_num, ignore_NA, ties_method, percent, precision)


def _apply_to_rows(function: Builtin, x: Matrix, *options: Value) -> Matrix:
    rows = Groups.from_offsets(np.arange(x.rows + 1) * x.cols)
    return Matrix(function.call_grouped(rows, x.transpose().values, *options), x.cols, x.rows).transpose()


def _register_row_variant(function: Builtin) -> None:
    @builtin(f"row{function.name.capitalize()}", help=f"Apply `{function.name}` to each row of X.")
    @rowwise
    def _(x: Matrix) -> Matrix:
        return _apply_to_rows(function, x)


for _function in (shifts.prev, shifts.next_, *(CUMULATIVE_BUILTINS[stem] for stem in ("sum", "prod", "max", "min"))):
    _register_row_variant(_function)


@builtin
@rowwise
def row_move(x: Matrix, steps: int) -> Matrix:
    """Apply `move` by steps to each row of X."""
    return _apply_to_rows(shifts.move, x, steps)


@builtin
def row_at(x: Value, y: Value = None) -> Value:
    """Return each row's items of X at the indices or mask Y. Without Y, return the indices where X is true."""
    rows = as_array_vector(x)
    if isinstance(y, Vector) and y.type.is_integral:
        return _take_from_rows(rows, ArrayVector(y, np.arange(len(y) + 1))).values
    selector = rows if y is None else as_array_vector(y)
    if selector.values.type is not BOOL:
        if y is None or not selector.values.type.is_integral:
            expected = "X must contain booleans" if y is None else "Y must contain indices or booleans"
            raise Error(f"{expected}, not {selector.values.type} values.")
        return _take_from_rows(rows, selector)
    indices = _find_true_indices(selector)
    return indices if y is None else _take_from_rows(rows, indices)


def _find_true_indices(flags: ArrayVector) -> ArrayVector:
    """Return the indices of the true items in each row of `flags`, or a single null for a row that has none."""
    true_indices = np.flatnonzero(flags.values.to_bool_mask())
    offsets = true_indices.searchsorted(flags.offsets)
    counts = np.diff(offsets)
    indices = np.insert(true_indices - np.repeat(flags.offsets[:-1], counts), offsets[:-1][counts == 0], INT.null)
    return ArrayVector(Vector(INT, indices), compute_offsets(np.maximum(counts, 1)))


def _take_from_rows(rows: ArrayVector, indices: ArrayVector) -> ArrayVector:
    if len(indices) != len(rows):
        raise Error(f"X has {len(rows)} rows, but Y has {len(indices)}.")
    starts, lengths = (np.repeat(array, indices.get_lengths()) for array in (rows.offsets[:-1], rows.get_lengths()))
    offsets_in_row = indices.values.data
    return ArrayVector(
        rows.values.take(np.where((offsets_in_row >= 0) & (offsets_in_row < lengths), starts + offsets_in_row, -1)),
        indices.offsets,
    )
