"""Applying any function to groups of rows."""

from collections.abc import Sequence

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import split_arguments_by_column, to_equal_length_columns
from jobdsl.library.higher_order.segments import apply_to_segments, broadcast_segment_results, unpack_arguments
from jobdsl.library.matrices.labels import make_sorted_axis, scatter_into_matrix
from jobdsl.values import (
    INT,
    Column,
    Function,
    Groups,
    Matrix,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    argsort_rows,
    as_vector,
    group_rows,
    typestr,
)
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.factorize import compute_order_codes, group_rows_sorted
from jobdsl.values.registry import builtin

# The type categories of the table columns that `contextby` processes, by semanticFilter.
_CATEGORIES_BY_FILTER = {
    1: ("INTEGRAL", "FLOATING"),
    2: ("TEMPORAL",),
    3: ("LITERAL",),
    4: ("INTEGRAL", "FLOATING", "TEMPORAL"),
}


def _apply_per_group(func: Function, args: Sequence[Value], groups: Groups, order: np.ndarray) -> Column:
    columns = to_equal_length_columns(args)
    if len(columns[0]) != len(order):
        raise Error(f"The grouping column must have the length of funcArgs, {len(columns[0])}, not {len(order)}.")
    return apply_to_segments(func, [column.take(order) for column in columns], groups.offsets)


@builtin
def groupby(func: Function, func_args: Value, grouping_col: Value) -> Table:
    """Return a table of the keys in groupingCol, sorted, and the result of func on funcArgs for each group."""
    keys = to_equal_length_columns(unpack_arguments(grouping_col))
    groups = group_rows_sorted(keys)
    results = _apply_per_group(func, unpack_arguments(func_args), groups, groups.order)
    label = get_argument_label(2) or "groupingKey"
    names = [f"{label}{position or ''}" for position in range(len(keys))]
    result_name = "_".join(filter(None, (func.name, get_argument_label(1)))) or "result"
    keys = [key.take(groups.first) for key in keys]
    return Table([*names, result_name], [*keys, results])


@builtin
def contextby(
    func: Function,
    func_args: Value,
    grouping_col: Value,
    sorting_col: Value = None,
    semantic_filter: int = 1,
    contain_args_of_high_order_func: bool = False,
) -> Value:
    """Apply func to funcArgs within each group of groupingCol, ordered by sortingCol, and return a result per row."""
    if contain_args_of_high_order_func:
        raise Error("containArgsOfHighOrderFunc is not supported.")
    if not 0 <= semantic_filter <= 4:
        raise Error(f"semanticFilter must be from 0 to 4, not {semantic_filter}.")
    args = unpack_arguments(func_args)
    groups = group_rows(to_equal_length_columns(unpack_arguments(grouping_col)))
    order = groups.order
    if sorting_col is not None:
        order = argsort_rows(to_equal_length_columns([Vector(INT, groups.codes), *unpack_arguments(sorting_col)]))
    inverse_order = np.empty_like(order)
    inverse_order[order] = np.arange(len(order))

    def apply(parts: Sequence[Value]) -> Column:
        if not len(order):
            return to_equal_length_columns(parts)[0]
        return broadcast_segment_results(_apply_per_group(func, parts, groups, order), groups.offsets).take(
            inverse_order
        )

    def is_selected(type: Type) -> bool:
        return not semantic_filter or type.category in _CATEGORIES_BY_FILTER[semantic_filter]

    tabular = next((arg for arg in args if isinstance(arg, Matrix | Table)), None)
    if tabular is None:
        return apply(args)
    columns = tabular.columns
    parts = split_arguments_by_column(args, len(columns))
    if isinstance(tabular, Matrix):
        return Matrix.from_columns([as_vector(apply(part)) for part in parts], tabular.row_labels, tabular.col_labels)
    return tabular.with_columns(
        apply(part) if is_selected(column.type) else column for column, part in zip(columns, parts, strict=True)
    )


@contextby.register_grouped
def _apply_contextby_to_groups(
    groups: Groups, func: Function, func_args: Value, grouping_col: Value, *options: Value
) -> Value:
    if not (isinstance(func_args, Vector) and isinstance(grouping_col, Vector)):
        return NotImplemented
    return contextby.implementation(func, func_args, Tuple([Vector(INT, groups.codes), grouping_col]), *options)


@builtin
def segmentby(func: Function, func_args: Value, segment: Vector) -> Value:
    """Apply func to funcArgs over each run of equal values in segment, and return a result per row."""
    return _apply_per_segment(func, unpack_arguments(func_args), segment, np.array([0]))


@segmentby.register_grouped
def _apply_segmentby_to_groups(groups: Groups, func: Function, func_args: Value, segment: Vector) -> Value:
    if not isinstance(func_args, Vector) or len(segment) != len(func_args):
        return NotImplemented
    return _apply_per_segment(func, [func_args], segment, groups.offsets)


def _apply_per_segment(func: Function, args: Sequence[Value], segment: Vector, boundaries: np.ndarray) -> Value:
    *columns, _ = to_equal_length_columns([*args, segment])
    if not len(segment):
        return columns[0]
    changes = np.diff(compute_order_codes(segment)[0], prepend=-1, append=-1)
    changes[boundaries] = 1
    offsets = np.flatnonzero(changes)
    return broadcast_segment_results(apply_to_segments(func, columns, offsets), offsets)


@builtin
def pivot(func: Function, func_args: Value, row_align_col: Vector, col_align_col: Vector) -> Matrix:
    """Return a matrix of func applied to funcArgs for each combination of rowAlignCol and colAlignCol."""
    groups = group_rows(to_equal_length_columns([row_align_col, col_align_col]))
    results = _apply_per_group(func, unpack_arguments(func_args), groups, groups.order)
    if not isinstance(results, Vector | Tuple):
        raise Error(f"func must return one value for each group, but {func.name} returned {typestr(results)}.")
    rows, cols = (make_sorted_axis(key.take(groups.first)) for key in (row_align_col, col_align_col))
    return scatter_into_matrix(as_vector(results), rows, cols)
