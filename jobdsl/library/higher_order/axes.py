"""Applying a function along the rows or the columns of a matrix, table, tuple or array vector."""

from collections.abc import Sequence

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import (
    as_array_vector,
    build_row_matrix,
    has_rows,
    restore_row_form,
    split_arguments_by_column,
)
from jobdsl.library.higher_order.collect import assemble_results
from jobdsl.library.higher_order.segments import apply_to_segments
from jobdsl.values import (
    ArrayVector,
    Function,
    Matrix,
    Table,
    Tuple,
    Value,
    as_column,
    typestr,
)
from jobdsl.values.registry import builtin

_TwoDimensional = Matrix | Table | Tuple | ArrayVector


def _require_two_dimensional(x: Value) -> _TwoDimensional:
    if not isinstance(x, _TwoDimensional):
        raise Error(f"Expected a matrix, a table, a tuple or an array vector, not {typestr(x)}.")
    return x


def _convert_from_rows(rows: ArrayVector, template: _TwoDimensional) -> Value:
    if isinstance(template, ArrayVector):
        return rows
    if has_rows(template):
        return Tuple(list(rows), columnar=True)
    widths = np.unique(rows.get_lengths())
    if len(widths) != 1:
        return Tuple(list(rows))
    matrix = Matrix(rows.values, widths[0], len(rows)).transpose()
    if isinstance(template, Tuple):
        return Tuple(matrix.columns)
    if isinstance(template, Table):
        return template.with_columns(matrix.columns)
    if matrix.cols == template.cols:
        return template.with_values(matrix.values)
    return Matrix(matrix.values, matrix.rows, matrix.cols, template.row_labels)


@builtin
def by_row(func: Function, x: Value, y: Value = None) -> Value:
    """Apply func to each row of X. An aggregate returns a vector, and any other function a value shaped like X."""
    rows = [as_array_vector(_require_two_dimensional(arg)) for arg in ([x] if y is None else [x, y])]
    if not np.array_equal(rows[0].offsets, rows[-1].offsets):
        raise Error(
            f"X and Y must have the same shape, but their row lengths are {rows[0].get_lengths()[:10].tolist()} and "
            f"{rows[-1].get_lengths()[:10].tolist()}."
        )
    results = apply_to_segments(func, [arg.values for arg in rows], rows[0].offsets)
    return _convert_from_rows(results, _require_two_dimensional(x)) if isinstance(results, ArrayVector) else results


def _call_per_column(func: Function, args: Sequence[Value], count: int) -> list[Value]:
    return [func(*parts) for parts in split_arguments_by_column(args, count)]


@builtin
def by_column(func: Function, x: Value, y: Value = None) -> Value:
    """Apply func to each column of X, and of Y if it is passed."""
    grid = build_row_matrix([x]) if has_rows(x) else _require_two_dimensional(x)
    args = [grid] if y is None else [grid, build_row_matrix([y]) if has_rows(y) else y]
    if isinstance(grid, Table):
        return grid.with_columns(map(as_column, _call_per_column(func, args, len(grid.names))))
    if not isinstance(grid, Matrix):
        return Tuple(_call_per_column(func, args, len(grid)))
    results = assemble_results(_call_per_column(func, args, grid.cols), grid)
    return (
        restore_row_form(results, x)
        if has_rows(x) and isinstance(results, Matrix) and results.rows == len(x)
        else results
    )
