"""Labelled matrices: pivoting long-format data, selecting by label, and alignment."""

from typing import NamedTuple

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.higher_order.segments import aggregate_segments
from jobdsl.library.numeric.operands import require_choice
from jobdsl.values import (
    BOOL,
    STRING,
    Function,
    Groups,
    Matrix,
    Pair,
    Tuple,
    Value,
    Vector,
    argsort_rows,
    as_vector,
    check_size,
    concat,
    copy_value,
    group_rows,
    operators,
    to_text,
)
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.factorize import compute_order_codes, find_items
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import compute_offsets
from jobdsl.values.threads import map_parallel

_JOIN_ALIASES = {"outer": "outer", "fj": "outer", "inner": "inner", "ej": "inner", "left": "left", "lj": "left"}
_JOIN_ALIASES |= {"asof": "asof", "aj": "asof", "right": "right"}


class Axis(NamedTuple):
    """The row or column axis of a matrix that is built from long-format data."""

    labels: Vector
    indices: np.ndarray  # each data item's index in `labels`, or -1


def make_sorted_axis(keys: Vector) -> Axis:
    """Return an axis whose labels are the distinct `keys` in ascending order."""
    groups = group_rows([keys])
    distinct = keys.take(groups.first)
    order = argsort_rows([distinct])
    return Axis(distinct.take(order), np.argsort(order).take(groups.codes))


def scatter_into_matrix(values: Vector, rows: Axis, cols: Axis) -> Matrix:
    """Return a matrix with each of `values` in its cell of `rows` and `cols`. The last value for a cell is used."""
    if not len(values) == len(rows.indices) == len(cols.indices):
        raise Error(
            f"The row keys, the column keys and the values must have the same length, not {len(rows.indices)}, "
            f"{len(cols.indices)} and {len(values)}."
        )
    height, width = len(rows.labels), len(cols.labels)
    cells = np.where((rows.indices < 0) | (cols.indices < 0), -1, cols.indices * height + rows.indices)
    sources = np.full(check_size(height * width + 1), -1)  # the extra cell receives unmatched values
    sources[cells] = np.arange(len(values))
    return Matrix(values.take(sources[:-1]), height, width, rows.labels, cols.labels)


@builtin
def panel(
    row: Vector,
    col: Vector,
    metrics: Value,
    row_label: Vector | None = None,
    col_label: Vector | None = None,
    parallel: bool = False,
) -> Value:
    """Pivot metrics into a matrix by the keys row and col. A tuple of vectors becomes a tuple of matrices."""
    rows, cols = (
        make_sorted_axis(keys) if labels is None else Axis(labels, find_items(labels, keys))
        for keys, labels in ((row, row_label), (col, col_label))
    )
    if not isinstance(metrics, Tuple):
        return scatter_into_matrix(as_vector(metrics), rows, cols)
    return Tuple(
        map_parallel(lambda metric: scatter_into_matrix(as_vector(metric), rows, cols), metrics.items, parallel)
    )


@builtin
def row_names(x: Matrix) -> Value:
    """Return the row labels of the matrix X, if it has any."""
    return copy_value(x.row_labels)


def check_index(matrix: Matrix) -> None:
    """Raise `Error` unless the labels of `matrix` are strictly ascending, as alignment requires."""
    for labels in (matrix.row_labels, matrix.col_labels):
        if labels is not None and len(labels) > 1 and (np.diff(compute_order_codes(labels)[0]) <= 0).any():
            raise Error(
                f"The labels of an indexed matrix or series must be strictly ascending, not {to_text(labels):.60}."
            )


@builtin("setIndexedMatrix!")
def set_indexed_matrix(x: Matrix, on: bool = True) -> Matrix:
    """Make operations on the matrix X align by its labels, or disable that if on is false."""
    if on:
        if x.row_labels is None and x.col_labels is None:
            raise Error("X has no labels. Set them with rename!.")
        check_index(x)
    x.indexed = "matrix" if on else ""
    return x


@builtin
def indexed_series(index: Vector, value: Vector) -> Matrix:
    """Return a single-column matrix of value whose operations align by the ascending index."""
    series = Matrix(value, len(value), 1, index, indexed="series")
    check_index(series)
    return series


@builtin("setIndexedSeries!")
def set_indexed_series(x: Matrix, on: bool = True) -> Matrix:
    """Make operations on the single-column matrix X align by its row labels, or disable that if on is false."""
    if on:
        if x.cols != 1 or x.row_labels is None:
            raise Error("X must have one column, and row labels. Set the labels with rename!.")
        check_index(x)
    x.indexed = "series" if on else ""
    return x


@builtin
def is_indexed_matrix(x: Value) -> bool:
    """Return whether X is a matrix whose operations align by its labels."""
    return isinstance(x, Matrix) and x.indexed == "matrix"


@builtin
def is_indexed_series(x: Value) -> bool:
    """Return whether X is a series whose operations align by its index."""
    return isinstance(x, Matrix) and x.indexed == "series"


@builtin
def regroup(x: Matrix, label: Vector, func: Function, by_row: bool = True) -> Matrix:
    """Aggregate the rows of X that have the same label with func, or the columns if byRow is false."""
    return _aggregate_rows(x, label, func) if by_row else _aggregate_rows(x.transpose(), label, func).transpose()


def _aggregate_rows(x: Matrix, label: Vector, func: Function) -> Matrix:
    if len(label) != x.rows:
        raise Error(f"label must have an item for each of the {x.rows} rows or columns, not {len(label)}.")
    labels, indices = make_sorted_axis(label)
    groups = Groups(indices, len(labels))
    columns = [aggregate_segments(func, column.take(groups.order), groups.offsets) for column in x.columns]
    return Matrix.from_columns(columns, labels, x.col_labels)


def _reject_view(view: bool) -> None:
    if view:
        raise Error("view=true is not supported: the result is always a copy.")


def _resolve_filter(key: Value, labels: Vector | None, size: int, name: str) -> np.ndarray | None:
    if key is None:
        return None
    if isinstance(key, Vector) and key.type is BOOL:
        if len(key) != size:
            raise Error(f"{name} must have {size} items to match the matrix, not {len(key)}.")
        return np.flatnonzero(key.to_bool_mask())
    if labels is None:
        raise make_argument_error(key, f"Without labels, {name}", "a boolean vector")
    if isinstance(key, Pair):
        return np.flatnonzero(as_vector(operators.between(labels, key)).to_bool_mask())
    return join_labels(as_vector(key), labels, "inner")[2]


@builtin
def loc(obj: Matrix, row_filter: Value = None, col_filter: Value = None, view: bool = False) -> Matrix:
    """Select rows and columns of obj. rowFilter and colFilter are labels, a range of labels, or a boolean mask."""
    _reject_view(view)
    rows = _resolve_filter(row_filter, obj.row_labels, obj.rows, "rowFilter")
    return obj.select(rows, _resolve_filter(col_filter, obj.col_labels, obj.cols, "colFilter"))


def join_labels(left: Vector | None, right: Vector | None, how: str) -> tuple[Vector, np.ndarray, np.ndarray]:
    """Return the join of the labels `left` and `right`, and each result's index on either side, or -1."""
    if left is None or right is None:
        raise Error(f"Both matrices must have labels to align by, but {'left' if left is None else 'right'} has none.")
    how = _JOIN_ALIASES[require_choice(_JOIN_ALIASES, how, "how")]
    if how == "right":
        labels, from_right, from_left = join_labels(right, left, "left")
        return labels, from_left, from_right
    all_labels = concat([left, right])
    codes = compute_order_codes(all_labels)[0] if len(all_labels) else np.empty(0, int)
    left_codes, right_codes = codes[: len(left)], codes[len(left) :]
    order = np.argsort(right_codes, kind="stable")
    starts, stops = (np.searchsorted(right_codes[order], left_codes, side) for side in ("left", "right"))
    order = np.append(order, -1)
    if how == "asof":
        return left, np.arange(len(left)), order[stops - 1]
    counts = stops - starts if how == "inner" else np.maximum(stops - starts, 1)
    offsets = compute_offsets(counts)
    matches = np.arange(check_size(offsets[-1])) + np.repeat(starts - offsets[:-1], counts)
    from_left = np.repeat(np.arange(len(left)), counts)
    from_right = order[np.where(matches < stops[from_left], matches, -1)]
    if how != "outer":
        return left.take(from_left), from_left, from_right
    unmatched = np.flatnonzero(~np.isin(right_codes, left_codes))
    sources = np.append(from_left, len(left) + unmatched)
    sorted_order = np.argsort(codes[sources], kind="stable")
    from_left, from_right = np.append(from_left, np.full(len(unmatched), -1)), np.append(from_right, unmatched)
    return all_labels.take(sources[sorted_order]), from_left[sorted_order], from_right[sorted_order]


def _align_rows(left: Matrix, right: Matrix, how: str) -> list[Matrix]:
    labels, *sources = join_labels(left.row_labels, right.row_labels, how)
    aligned = [matrix.select(rows, None) for matrix, rows in zip((left, right), sources, strict=True)]
    return [Matrix(matrix.values, matrix.rows, matrix.cols, labels, matrix.col_labels) for matrix in aligned]


@builtin
def align(left: Matrix, right: Matrix, how: str = "outer", by_row: bool | None = None, view: bool = False) -> Tuple:
    """Align left and right by their row labels, column labels or both. how is outer, inner, left or asof."""
    _reject_view(view)
    row_join, _, column_join = how.partition(",")
    if by_row is not False:
        left, right = _align_rows(left, right, row_join)
    if by_row is not True:
        transposed = _align_rows(left.transpose(), right.transpose(), column_join or row_join)
        left, right = (matrix.transpose() for matrix in transposed)
    return Tuple([left, right])


@builtin
def merge(left: Matrix, right: Matrix, how: str = "inner") -> Matrix:
    """Join the indexed series or matrices left and right by row label. how is inner, outer, left, right or asof."""
    left, right = _align_rows(left, right, how)
    if left.col_labels is not None and right.col_labels is not None:
        names = concat([left.col_labels, right.col_labels])
    else:
        names = Vector.from_items(STRING, [f"series{number + 1}" for number in range(left.cols + right.cols)])
    return Matrix(concat([left.values, right.values]), left.rows, len(names), left.row_labels, names, "matrix")
