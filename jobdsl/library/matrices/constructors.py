"""Matrix construction, reshaping, and row and column access."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import are_all, build_row_matrix, to_equal_length_columns
from jobdsl.library.higher_order.collect import are_compatible_vectors, build_table_from_records
from jobdsl.library.numeric.operands import require_numeric
from jobdsl.values import (
    DEFAULT,
    STRING,
    SYMBOL,
    VOID,
    ArrayVector,
    Column,
    Dictionary,
    Function,
    Matrix,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    as_vector,
    cast,
    check_size,
    concat,
    copy_value,
    get_form,
    index_value,
    is_scalar,
    operators,
    pack_column,
    typestr,
)
from jobdsl.values.arguments import as_int, as_table, as_type, make_argument_error, require_at_least
from jobdsl.values.indexing import resolve_indices
from jobdsl.values.registry import builtin


def _extract_columns(x: Value) -> list[Vector]:
    if isinstance(x, ArrayVector):
        if len(np.unique(x.get_lengths())) > 1:
            raise Error(
                f"The rows must all have the same length, not from {x.get_lengths().min()} to {x.get_lengths().max()} "
                "items."
            )
        return build_row_matrix([x]).columns
    if isinstance(x, Table) or (isinstance(x, Tuple) and any(map(get_form, x))):
        return [column for part in (x.columns if isinstance(x, Table) else x) for column in _extract_columns(part)]
    return x.columns if isinstance(x, Matrix) else [as_vector(x)]


def _make_filled_matrix(
    data_type: Value, rows: Value, cols: Value, capacity: Value = None, default: Value = None
) -> Matrix:
    type = as_type(data_type, "dataType")
    height, width = as_int(rows, "rows"), as_int(cols, "cols")
    if not type.is_element_type:
        raise Error(f"A matrix cannot hold {type} values.")
    size = check_size(check_size(height) * check_size(width))
    if default is None and type.dtype.kind != "O":
        return Matrix(Vector(type, np.zeros(size, type.dtype)), height, width)
    return Matrix(Vector.full(type, size, default), height, width)


@builtin
def matrix(*args: Value) -> Matrix:
    """Build a matrix from the columns of args, or as matrix(dataType, rows, cols, , defaultValue)."""
    if 3 <= len(args) <= 5 and (is_scalar(args[0]) or isinstance(args[0], Function)) and all(map(is_scalar, args[1:])):
        return _make_filled_matrix(*args)
    if len(args) == 1 and isinstance(args[0], Matrix):
        return args[0].copy()
    columns = [column for arg in args for column in _extract_columns(arg)]
    if not columns:
        raise Error("The arguments must contain at least one column.")
    if any(column.type.is_text for column in columns):
        types = {column.type for column in columns}
        if SYMBOL in types and types - {SYMBOL, STRING, VOID}:
            raise Error("A matrix cannot hold both symbols and other values. Select the columns first.")
        columns = [cast(column, SYMBOL) for column in columns]
    return Matrix.from_columns(columns)


@builtin
def reshape(obj: Value, dim: Value = None) -> Value:
    """Reshape obj to a matrix of dim (rows:cols) in column-major order, or to a vector without dim."""
    if dim is None:
        return as_vector(obj).copy()
    if not isinstance(dim, Pair):
        raise make_argument_error(dim, "dim", "a pair such as 3:2")
    return operators.cast_or_reshape(obj, dim)


@builtin
def concat_matrix(x: Value, horizontal: bool = True) -> Matrix:
    """Concatenate the tuple of matrices X horizontally, or vertically if horizontal is false."""
    matrices = x.items if isinstance(x, Tuple) else []
    if not matrices or not are_all(matrices, Matrix):
        raise make_argument_error(x, "X", "a tuple of matrices")
    parts = [matrix if horizontal else matrix.transpose() for matrix in matrices]
    if len({part.rows for part in parts}) > 1:
        raise Error(
            f"The matrices in X must have the same number of {'rows' if horizontal else 'columns'}, not "
            f"{[part.rows for part in parts]}."
        )
    joined = Matrix(concat([part.values for part in parts]), parts[0].rows, sum(part.cols for part in parts))
    return joined if horizontal else joined.transpose()


@builtin("transpose", "flip")
def transpose(x: Value) -> Value:
    """Swap the rows and columns of X. A table becomes a dictionary of its columns, and a dictionary a table."""
    if isinstance(x, Matrix):
        return x.transpose()
    if isinstance(x, Table):
        return Dictionary.from_fields(dict(zip(x.names, Tuple(x.columns).copy(), strict=True)))
    if isinstance(x, Dictionary):
        return _convert_dictionary_to_table(x)
    if isinstance(x, ArrayVector):
        columns = _extract_columns(x)
        return ArrayVector(concat(columns), np.arange(len(columns) + 1) * len(x))
    if isinstance(x, Vector):
        return Matrix(x, 1, len(x))
    if not isinstance(x, Tuple):
        raise make_argument_error(x, "X", "a matrix, a tuple, a table or a dictionary")
    items = x.items
    if are_compatible_vectors(items) and len({item.type for item in items}) == 1:
        return Tuple(Matrix.from_columns(items).transpose().columns, x.columnar)
    return Tuple([pack_column(row) for row in zip(*to_equal_length_columns(x.items), strict=True)], x.columnar)


def _convert_dictionary_to_table(x: Dictionary) -> Table:
    if not x.key_type.is_text:
        raise Error(f"The keys must be strings to become column names, not {x.key_type}.")
    values = list(x.entries.values())
    if values and are_all(values, Dictionary):
        records = build_table_from_records(values)
        return Table(["key", *records.names], [x.keys(), *records.columns])
    return Table(x.keys().to_strings(), to_equal_length_columns(values))


def _to_index(key: Value) -> Pair | int:
    return key if isinstance(key, Pair) else as_int(key, "index")


@builtin("col", "column")
def col(obj: Value, index_: Value) -> Value:
    """Return the column of a matrix or table at index as a vector, or a range of columns."""
    key = _to_index(index_)
    if isinstance(obj, Table):
        selected = index_value(obj, DEFAULT, key)
        return selected if isinstance(key, Pair) else as_table(selected, "obj").columns[0]
    if isinstance(obj, Vector):
        return as_vector(index_value(Matrix(obj, len(obj), 1), key))
    if not isinstance(obj, Matrix | Column):
        raise Error(f"{typestr(obj)} has no columns.")
    return copy_value(index_value(obj, key))


@builtin
def row(obj: Value, index_: Value) -> Value:
    """Return the row at index, as a vector for a matrix or a dictionary for a table, or a range of rows."""
    key = _to_index(index_)
    if isinstance(obj, Matrix):
        return index_value(obj, key, DEFAULT) if isinstance(key, Pair) else obj.get_row(key)
    if isinstance(obj, Column):
        return obj.take(resolve_indices(key, len(obj))) if isinstance(key, Pair) else copy_value(obj.item(key))
    if not isinstance(obj, Table):
        raise Error(f"{typestr(obj)} has no rows.")
    return index_value(obj, key)


@builtin
def cell(obj: Value, row: int, col: int) -> Value:
    """Return obj[row, col] of a matrix or table."""
    if not isinstance(obj, Matrix | Table):
        raise make_argument_error(obj, "obj", "a matrix or a table")
    return index_value(obj, row, col)


@builtin
def cells(obj: Matrix, row: Vector, col: Vector) -> Vector:
    """Return the cells of the matrix obj at each pair of indices from row and col."""
    if len(row) != len(col) or not (row.type.is_integral and col.type.is_integral):
        raise Error(
            f"row and col must be vectors of integers of the same length, not {len(row)} {row.type} and {len(col)} "
            f"{col.type} values."
        )
    return obj.values.take(obj.get_cell_indices(row.data, col.data))


@builtin
def tril(x: Matrix, k: int = 0) -> Matrix:
    """Return X with zeros above its k-th diagonal."""
    return x.with_values(Vector(require_numeric(x.values).type, np.tril(x.data, k).ravel("F")))


@builtin
def triu(x: Matrix, k: int = 0) -> Matrix:
    """Return X with zeros below its k-th diagonal."""
    return x.with_values(Vector(require_numeric(x.values).type, np.triu(x.data, k).ravel("F")))


@builtin
def repmat(x: Matrix, row_rep: int, col_rep: int) -> Matrix:
    """Tile X rowRep times vertically and colRep times horizontally."""
    check_size(require_at_least(1, row_rep, "rowRep") * require_at_least(1, col_rep, "colRep") * max(len(x), 1))
    return Matrix.from_array(x.type, np.tile(x.data, (row_rep, col_rep)))
