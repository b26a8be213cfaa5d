"""Broadcasting of elementwise vector functions over every other form of value."""

from collections.abc import Callable, Sequence
from typing import overload

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.base import Column, Container, get_form, typestr
from jobdsl.values.casts import as_vector
from jobdsl.values.factorize import argsort_rows, find_items, group_rows
from jobdsl.values.mappings import Dictionary
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import SCALAR_CLASSES, ScalarValue, is_scalar
from jobdsl.values.sequences import ArrayVector, Pair, Tuple, as_column, concat, pack_column
from jobdsl.values.tables import Table
from jobdsl.values.types import ANY, VOID, Type, Value
from jobdsl.values.vectors import Vector

Kernel = Callable[..., Value]
TypePredicate = Callable[[Type], bool]


def may_hold_numbers(type: Type) -> bool:
    """Return whether a column of `type` may hold numbers."""
    return (type.element or type).is_numeric or type in (ANY, VOID)


def accept_any_type(type: Type) -> bool:
    """Return True for every `type`."""
    return True


@overload
def apply_elementwise(
    kernel: Kernel, first: Vector, /, *args: Vector | ScalarValue, accepts: TypePredicate = ...
) -> Vector: ...
@overload
def apply_elementwise(kernel: Kernel, /, *args: Value, accepts: TypePredicate = ...) -> Value: ...
def apply_elementwise(kernel: Kernel, /, *args: Value, accepts: TypePredicate = may_hold_numbers) -> Value:
    """Apply the vector function `kernel` elementwise to `args` of any form.

    A scalar is passed as a vector of length 1. A table column is returned unchanged if `accepts` rejects its type.
    """
    size = None
    for arg in args:
        if isinstance(arg, Vector):
            if size is not None and size != len(arg):
                raise Error(f"The vectors must have the same length, but have {size} and {len(arg)} items.")
            size = len(arg)
        elif type(arg) not in SCALAR_CLASSES:
            return map_containers(lambda *parts: apply_elementwise(kernel, *parts, accepts=accepts), args, accepts)
    result = kernel(*map(as_vector, args))
    return as_column(result).item(0) if size is None else result


def map_containers(apply: Kernel, args: Sequence[Value], accepts: TypePredicate) -> Value:
    """Call `apply` on the parts of the outermost container in `args`, and return the results in the same shape."""
    if table := _filter_instances(args, Table):
        return map_table_columns(apply, args, table[0].load(), accepts)
    if dictionary := _filter_instances(args, Dictionary):
        return _map_dictionary(apply, args, dictionary)
    if _filter_instances(args, Matrix):
        return _map_matrix(apply, args)
    if arrays := _filter_instances(args, ArrayVector):
        return ArrayVector(
            as_vector(apply(*(_broadcast_to_array_vector(arg, arrays[0]) for arg in args))), arrays[0].offsets
        )
    if tuples := _filter_instances(args, Tuple):
        results = [apply(*items) for items in zip(*(broadcast_items(arg, len(tuples[0])) for arg in args), strict=True)]
        return Tuple(results, columnar=True) if tuples[0].columnar else pack_column(results)
    if _filter_instances(args, Pair):
        result = apply(*(as_vector(arg) if isinstance(arg, Pair) else arg for arg in args))
        return result if _filter_instances(args, Vector) else Pair(*as_column(result))
    unsupported = next(arg for arg in args if not is_scalar(arg) and not isinstance(arg, Vector))
    raise Error(f"Cannot apply an elementwise operation to {typestr(unsupported)}.")


def _filter_instances[T](args: Sequence[Value], cls: type[T]) -> list[T]:
    return [arg for arg in args if isinstance(arg, cls)]


def broadcast_items(arg: Value, size: int) -> list[Value]:
    """Return the items of `arg`, which must number `size`, or `arg` repeated `size` times if it is no sequence."""
    if not isinstance(arg, Column | Pair):
        return [arg] * size
    if len(arg) != size:
        raise Error(f"The vectors must have the same length, but have {size} and {len(arg)} items.")
    return list(arg)


def broadcast_columns(arg: Value, count: int) -> Sequence[Value]:
    """Return the columns of `arg`, which must number `count`, or `arg` repeated `count` times if it has none."""
    if not isinstance(arg, Table | Matrix | Tuple):
        return [arg] * count
    columns = arg.items if isinstance(arg, Tuple) else arg.columns
    if len(columns) != count:
        raise Error(f"The arguments must have the same number of columns, but have {count} and {len(columns)}.")
    return columns


def map_table_columns(apply: Kernel, args: Sequence[Value], table: Table, accepts: TypePredicate) -> Table:
    """Call `apply` on each column of `table` whose type `accepts` allows, with the matching columns of `args`."""
    parts = zip(*(broadcast_columns(arg, len(table.names)) for arg in args), strict=True)
    return table.with_columns(
        as_column(apply(*part), len(table)) if accepts(column.type) else column
        for column, part in zip(table.columns, parts, strict=True)
    )


def _map_dictionary(apply: Kernel, args: Sequence[Value], dictionaries: list[Dictionary]) -> Dictionary:
    """Call `apply` on the values of `dictionaries`, aligned by key. A missing key has a null value."""
    keys = concat([dictionary.keys() for dictionary in dictionaries])
    keys = keys.take(group_rows([keys]).first)
    results = as_column(apply(*(arg.get_many(keys) if isinstance(arg, Dictionary) else arg for arg in args)))
    if any(dictionary.type is ANY for dictionary in dictionaries):
        results = Tuple(list(results))
    return Dictionary.from_columns(keys, results, dictionaries[0].ordered)


def _map_matrix(apply: Kernel, args: Sequence[Value]) -> Matrix:
    args = align_matrices(args)
    matrices = _filter_instances(args, Matrix)
    shape = max(matrices, key=lambda m: (m.cols, m.row_labels is not None or m.col_labels is not None))
    return shape.with_values(as_vector(apply(*(_broadcast_to_matrix(arg, shape) for arg in args))))


def _broadcast_to_matrix(arg: Value, shape: Matrix) -> Value:
    if not get_form(arg):
        return arg
    if isinstance(arg, Matrix) and (arg.rows != shape.rows or (arg.cols != shape.cols and arg.indexed != "series")):
        raise Error(
            f"The matrices must have the same shape, but are {shape.rows}x{shape.cols} and {arg.rows}x{arg.cols}."
        )
    cells = as_vector(arg)
    if len(cells) == len(shape):
        return cells
    if len(cells) != shape.rows:
        raise Error(f"Cannot broadcast {len(cells)} items to a matrix of {shape.rows} rows.")
    return Vector(cells.type, np.tile(cells.data, shape.cols))


def align_matrices(args: Sequence[Value]) -> Sequence[Value]:
    """Reindex `args` on the union of their labels if they are two indexed matrices. A series aligns only rows."""
    indexed = [matrix for matrix in _filter_instances(args, Matrix) if matrix.indexed]
    if not len(args) == len(indexed) == 2:
        return args
    a, b = indexed
    rows = _merge_labels(a.row_labels, b.row_labels)
    cols = None if "series" in (a.indexed, b.indexed) else _merge_labels(a.col_labels, b.col_labels)
    matrices = []
    for matrix in (a, b):
        reindexed = matrix.select(_find_labels(matrix.row_labels, rows), _find_labels(matrix.col_labels, cols))
        reindexed.row_labels = reindexed.row_labels if rows is None else rows
        reindexed.col_labels = reindexed.col_labels if cols is None else cols
        matrices.append(reindexed)
    return matrices


def _merge_labels(a: Vector | None, b: Vector | None) -> Vector | None:
    if a is None or b is None:
        return None
    labels = concat([a, b])
    labels = labels.take(group_rows([labels]).first)
    return labels.take(argsort_rows([labels]))


def _find_labels(labels: Vector | None, target_labels: Vector | None) -> np.ndarray | None:
    return None if labels is None or target_labels is None else find_items(labels, target_labels)


def _broadcast_to_array_vector(arg: Value, shape: ArrayVector) -> Value:
    if not isinstance(arg, Container):
        return arg
    if isinstance(arg, Tuple) and not all(map(is_scalar, arg)):
        arg = ArrayVector.from_rows(concat([as_vector(row) for row in arg]).type, arg)
    if isinstance(arg, ArrayVector):
        if not np.array_equal(arg.offsets, shape.offsets):
            raise Error("The rows of the array vectors must have the same lengths.")
        return arg.values
    if len(arg) != len(shape):
        raise Error(f"Cannot broadcast {len(arg)} items to an array vector of {len(shape)} rows.")
    return as_vector(arg).take(np.repeat(np.arange(len(shape)), shape.get_lengths()))
