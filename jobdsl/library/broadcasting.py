"""Decorators that broadcast a vector function over the other data forms.

Each takes the number of leading arguments to broadcast (one by default). On a table they apply to the numeric columns
and pass the others through, unless `text=True` or `every=True` selects the string columns or all columns.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import (
    ArrayVector,
    Column,
    Container,
    Dictionary,
    Matrix,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    apply_elementwise,
    as_column,
    as_vector,
    concat,
    get_form,
    is_scalar,
    pack_column,
)  # fmt: skip
from jobdsl.values.arguments import as_matrix
from jobdsl.values.broadcast import (
    Kernel,
    TypePredicate,
    accept_any_type,
    align_matrices,
    broadcast_columns,
    map_table_columns,
    may_hold_numbers,
)

BroadcastRule = Callable[[Kernel, Sequence[Value], TypePredicate], Value]


def _is_string_type(type: Type) -> bool:
    return type.is_text


def _make_decorator(rule: BroadcastRule, **traits: bool) -> Callable[..., Any]:
    def configure(count: Any = 1, *, text: bool = False, every: bool = False) -> Any:
        if callable(count):
            return configure()(count)
        accepts: TypePredicate = may_hold_numbers
        if every:
            accepts = accept_any_type
        elif text:
            accepts = _is_string_type

        def decorate(kernel: Kernel) -> Kernel:
            is_variadic = bool(kernel.__code__.co_flags & inspect.CO_VARARGS) and not kernel.__code__.co_argcount

            @functools.wraps(kernel)
            def wrapper(*args: Value, **kwargs: Value) -> Value:
                broadcast_count = len(args) if is_variadic else count
                columns, options = args[:broadcast_count], args[broadcast_count:]
                if not options and not kwargs:
                    return rule(kernel, columns, accepts)
                return rule(lambda *parts: kernel(*parts, *options, **kwargs), columns, accepts)

            vars(wrapper).update(traits, spread_count=count)
            return wrapper

        return decorate

    return configure


def _find_primary_argument(args: Sequence[Value]) -> Value:
    """Return the element of `args` that determines the form of the result."""
    return next((arg for arg in args if get_form(arg) and not isinstance(arg, Vector)), args[0])


def are_all[T](items: Sequence[object], cls: type[T]) -> TypeGuard[Sequence[T]]:
    """Return whether every element of `items` is an instance of `cls`."""
    return all(isinstance(item, cls) for item in items)


def to_equal_length_columns(args: Sequence[Value]) -> list[Column]:
    """Convert `args` to columns, broadcasting scalars. Raise `Error` if the lengths differ."""
    sizes = {len(arg) for arg in args if isinstance(arg, Container)} or {1}
    if len(sizes) > 1:
        raise Error(f"The vectors must have the same length, but have {min(sizes)} and {max(sizes)} items.")
    return [as_column(arg, max(sizes)) for arg in args]


def _to_vectors(args: Sequence[Value]) -> list[Vector]:
    return [as_vector(column) for column in to_equal_length_columns(args)]


def _is_nested(x: Value) -> TypeGuard[Tuple]:
    return isinstance(x, Tuple) and not all(map(is_scalar, x))


def split_arguments_by_column(args: Sequence[Value], count: int) -> list[tuple[Value, ...]]:
    """Return an argument tuple for each of `count` columns. A vector or scalar in `args` is passed to all of them."""
    return list(zip(*(broadcast_columns(arg, count) for arg in args), strict=True))


def has_rows(x: Value) -> TypeGuard[ArrayVector | Tuple]:
    """Return whether `x` is an array vector or a columnar tuple."""
    return isinstance(x, ArrayVector) or (isinstance(x, Tuple) and x.columnar)


def as_array_vector(x: Value) -> ArrayVector:
    """Convert `x`, which is an array vector, a columnar tuple or a matrix, to an array vector of its rows."""
    if has_rows(x):
        return x if isinstance(x, ArrayVector) else ArrayVector.from_rows(_flatten_rows(x).type, x.items)
    cells = build_row_matrix([x])
    return ArrayVector(cells.transpose().values, np.arange(cells.rows + 1) * cells.cols)


def _to_row_form(x: Value) -> Value:
    """Convert `x`, a tuple of vectors, to a matrix with those rows, so that a function applies across the elements."""
    if has_rows(x):
        return build_row_matrix([x])
    return Matrix.from_columns(_to_vectors(x.items)).transpose() if _is_nested(x) else x


def _align_dictionary_values(args: Sequence[Value], primary: Dictionary) -> list[Value]:
    return [arg.get_many(primary.keys()) if isinstance(arg, Dictionary) else arg for arg in args]


def _apply_per_column(kernel: Kernel, args: Sequence[Value], accepts: TypePredicate) -> Value:
    if len(args) == 1 and isinstance(args[0], Vector):
        return kernel(args[0])

    def apply(*parts: Value) -> Value:
        return _apply_per_column(kernel, parts, accepts)

    primary = _find_primary_argument(args)
    if isinstance(primary, Table):
        return map_table_columns(apply, args, primary.load(), accepts)
    if isinstance(primary, Dictionary):
        return primary.with_values(as_column(apply(*_align_dictionary_values(args, primary))))
    if isinstance(primary, Matrix):
        columns = [as_vector(apply(*part)) for part in split_arguments_by_column(args, primary.cols)]
        return primary.with_values(concat(columns)) if columns else primary
    if has_rows(primary):
        return restore_row_form(apply(*map(_to_row_form, args)), primary)
    if _is_nested(primary):
        return Tuple(as_matrix(apply(*map(_to_row_form, args)), "The result").transpose().columns)
    result = kernel(*_to_vectors(args))
    return result if any(map(get_form, args)) else as_column(result).item(0)


def _apply_aggregate(kernel: Kernel, args: Sequence[Value], accepts: TypePredicate) -> Value:
    if len(args) == 1 and isinstance(args[0], Vector):
        return kernel(args[0])

    def apply(*parts: Value) -> Value:
        return _apply_aggregate(kernel, parts, accepts)

    args = align_matrices(args)
    primary = _find_primary_argument(args)
    if isinstance(primary, Dictionary):
        return apply(*_align_dictionary_values(args, primary))
    if isinstance(primary, Table):
        primary = primary.load()
        return primary.with_columns(
            as_column(apply(*part)) if accepts(column.type) else column.take(np.array([-1]))
            for column, part in zip(primary.columns, split_arguments_by_column(args, len(primary.names)), strict=True)
        )
    if has_rows(primary):
        return apply(*(_flatten_rows(arg) if isinstance(arg, ArrayVector | Tuple) else arg for arg in args))
    if isinstance(primary, Matrix):
        return pack_column(apply(*part) for part in split_arguments_by_column(args, primary.cols))
    if _is_nested(primary):
        result = apply(*map(_to_row_form, args))
        shape = next((item for item in primary if isinstance(item, Matrix)), None)
        return result if shape is None else shape.with_values(as_vector(result))
    return kernel(*_to_vectors(args))


def _flatten_rows(x: ArrayVector | Tuple) -> Vector:
    return x.values if isinstance(x, ArrayVector) else concat([as_vector(row) for row in x])


def build_row_matrix(args: Sequence[Value]) -> Matrix:
    """Concatenate `args` horizontally into a matrix. Short rows of an array vector are padded with nulls."""
    if len(args) == 1 and isinstance(args[0], Matrix):
        return args[0]
    columns = [column for arg in args for column in _split_into_columns(arg)]
    if not columns:
        raise Error("The arguments must contain at least one column.")
    return Matrix.from_columns(_to_vectors(columns))


def _split_into_columns(x: Value) -> Sequence[Value]:
    if has_rows(x):
        x = as_array_vector(x)
        starts, lengths = x.offsets[:-1], x.get_lengths()
        return [
            x.values.take(np.where(offset < lengths, starts + offset, -1)) for offset in range(lengths.max(initial=1))
        ]
    if isinstance(x, Table | Matrix | Tuple):
        return [
            column for part in (x.items if isinstance(x, Tuple) else x.columns) for column in _split_into_columns(part)
        ]
    return [x]


def restore_row_form(result: Value, source: Value) -> Value:
    """Convert `result`, a matrix with one value per cell, back to the data form of `source`."""
    if not isinstance(result, Matrix):
        return result
    if has_rows(source):
        rows = as_array_vector(source)
        is_within_row = np.arange(result.cols) < rows.get_lengths()[:, None]
        arrays = ArrayVector(Vector(result.type, result.data[is_within_row]), rows.offsets)
        return arrays if isinstance(source, ArrayVector) else Tuple(list(arrays), columnar=True)
    return source.with_values(result.values) if isinstance(source, Matrix) and source.cols == result.cols else result


def rowwise(count: Any = 1) -> Any:
    """Return a decorator that passes the first `count` arguments as matrices, or as one to a variadic kernel."""
    if callable(count):
        return rowwise()(count)

    def decorate(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def wrapper(*args: Value) -> Value:
            if not kernel.__code__.co_argcount:
                result = kernel(build_row_matrix(args))
                return result if any(map(get_form, args)) else as_column(result).item(0)
            return restore_row_form(
                kernel(*_broadcast_to_matrices(align_matrices(args[:count])), *args[count:]), args[0]
            )

        vars(wrapper).update(spread_count=count)
        return wrapper

    return decorate


def _broadcast_to_matrices(args: Sequence[Value]) -> list[Matrix]:
    """Broadcast `args` to matrices of one shape. A vector with the length of a row is repeated for every row."""
    shape = build_row_matrix([_find_primary_argument(args)])
    matrices = []
    for arg in args:
        if is_scalar(arg):
            matrix = shape.with_values(as_vector(as_column(arg, len(shape))))
        elif isinstance(arg, Vector) and len(args) > 1 and shape.cols > 1 and len(arg) in (shape.cols, shape.rows):
            cells = np.repeat(arg.data, shape.rows) if len(arg) == shape.cols else np.tile(arg.data, shape.cols)
            matrix = shape.with_values(Vector(arg.type, cells))
        else:
            matrix = shape if arg is _find_primary_argument(args) else build_row_matrix([arg])
        if (matrix.rows, matrix.cols) != (shape.rows, shape.cols):
            raise Error(
                f"The arguments must have one shape, not {shape.rows}x{shape.cols} and {matrix.rows}x{matrix.cols}."
            )
        matrices.append(matrix)
    return matrices


elementwise = _make_decorator(
    lambda kernel, args, accepts: apply_elementwise(kernel, *args, accepts=accepts), is_elementwise=True
)
columnwise = _make_decorator(_apply_per_column)
aggregating = _make_decorator(_apply_aggregate, is_aggregate=True)
