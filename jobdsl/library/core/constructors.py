"""Constructing, slicing and splitting vectors."""

import functools
import itertools
from collections.abc import Callable

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import as_array_vector, build_row_matrix
from jobdsl.values import (
    ANY,
    BLOB,
    BOOL,
    DEFAULT,
    INT,
    LONG,
    STRING,
    ArrayVector,
    Column,
    Dictionary,
    Function,
    Groups,
    Matrix,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    apply_elementwise,
    as_column,
    as_vector,
    cast,
    check_size,
    concat,
    copy_value,
    get_form,
    get_member,
    get_value_type,
    index_value,
    is_scalar,
    pack_column,
    to_text,
)  # fmt: skip
from jobdsl.values.arguments import as_int, as_str, as_type, make_argument_error
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import reduce_common_type


def _select_rows(x: Value, get_indices: Callable[[int], np.ndarray]) -> Value:
    """Return the rows of `x` at the indices that `get_indices` computes from the row count."""
    if isinstance(x, Matrix):
        return x.select(get_indices(x.rows), None)
    rows = x.load() if isinstance(x, Table) else as_column(x)
    return rows.take(get_indices(len(rows)))


def _repeat_indices(counts: np.ndarray, size: int) -> np.ndarray:
    if len(counts) != size:
        raise Error(f"Expected one count per item, but got {len(counts)} counts for {size} items.")
    counts = np.maximum(counts, 0)
    check_size(int(counts.sum(dtype=np.float64)))
    return np.repeat(np.arange(size), counts)


def _to_integer_array(x: Value, name: str) -> np.ndarray:
    vector = as_vector(x, INT)
    if not vector.type.is_integral:
        raise make_argument_error(x, name, "integers")
    return vector.data


@builtin
def take(x: Value, n: Value) -> Value:
    """Return n elements of X, cycling as needed, from the end if n is negative; or n[i] copies of each X[i]."""
    if x is None:
        raise Error("X needs a type: write a typed null such as 00i or double().")
    if get_form(n):
        return _select_rows(x, lambda size: _repeat_indices(_to_integer_array(n, "n"), size))
    count = as_int(n, "n")
    if not get_form(x):
        return as_column(x, abs(count))
    check_size(abs(count))

    def make_cyclic_indices(size: int) -> np.ndarray:
        start = count % size if count < 0 and size else 0
        first_cycle = (start + np.arange(min(size, abs(count)))) % max(size, 1)
        return first_cycle if size >= abs(count) else np.resize(first_cycle, abs(count))

    if isinstance(x, Vector) and 0 < len(x) < count and not x.is_encoded:
        return Vector(x.type, np.tile(x.data, count // len(x) + 1)[:count])
    return _select_rows(x, make_cyclic_indices)


@builtin
def stretch(x: Value, n: int) -> Value:
    """Return X extended to n elements by repeating each element consecutively."""
    check_size(n)
    return _select_rows(x, lambda size: _repeat_indices(n // max(size, 1) + (np.arange(size) < n % max(size, 1)), size))


@builtin
def til(n: Value) -> Vector:
    """Return the integers from 0 up to, but not including, n."""
    return Vector(LONG if get_value_type(n) is LONG else INT, np.arange(check_size(as_int(n, "n")), dtype=np.int32))


@builtin
def row_no(x: Value) -> Vector:
    """Return the zero-based index of each row of X."""
    return Vector(INT, np.arange(len(as_column(x)), dtype=np.int32))


@row_no.register_grouped
def _number_rows_in_groups(groups: Groups, x: Value) -> Vector:
    return Vector(INT, np.arange(groups.offsets[-1]) - np.repeat(groups.offsets[:-1], groups.sizes))


@builtin("array", "bigarray")
def array(
    data_type: Value, initial_size: int | None = None, capacity: int | None = None, default_value: Value = DEFAULT
) -> Column:
    """Create a vector of initialSize elements, set to defaultValue or zero. dataType is a type or a sample vector."""
    if isinstance(data_type, Column):
        type = data_type.type
        if initial_size is None and capacity is None:
            initial_size = len(data_type)
    else:
        type = as_type(data_type, "dataType")
    size = check_size(initial_size or 0)
    check_size(capacity or 0, 0)  # only a hint, since vectors grow in constant time
    element = type.element or type
    if default_value is DEFAULT:
        default_value = None if element.dtype.kind == "O" else 0
    if not element.is_element_type:
        if is_scalar(default_value):
            return Tuple([default_value] * size)
        return Tuple([copy_value(default_value) for _ in range(check_size(size, 100))])
    filled = Vector.full(element, size, default_value)
    return ArrayVector(filled, np.arange(size + 1)) if type.element else filled


@builtin
def array_vector(index: Vector, value: Vector) -> ArrayVector:
    """Split the vector value into an array vector whose rows end at the offsets in index."""
    offsets = np.append(np.intp(0), _to_integer_array(index, "index"))
    if (np.diff(offsets) < 0).any() or offsets[-1] != len(value):
        raise Error(f"index must be ascending and end at the length of value ({len(value)}), not {to_text(index):.60}.")
    return ArrayVector(value, offsets)


@builtin
def fixed_length_array_vector(*args: Value) -> ArrayVector:
    """Return an array vector whose rows are the horizontally concatenated rows of args."""
    return as_array_vector(build_row_matrix(args))


@builtin("at")
def at(x: Value, index_: Value = None) -> Value:
    """Return X[index]. Without index, return the indices at which X is true."""
    if index_ is not None:
        return (
            index_value(x, *index_)
            if isinstance(index_, Tuple) and not isinstance(x, Function)
            else index_value(x, index_)
        )
    flags = as_vector(x)
    return Vector(
        INT,
        np.flatnonzero(flags.to_bool_mask())
        if flags.type is BOOL
        else _repeat_indices(_to_integer_array(x, "X"), len(flags)),
    )


@builtin
def each_at(x: Value, index_: Value) -> Value:
    """Return X @ index, which is X[index] except that each element of a tuple is a separate index."""
    if isinstance(x, Function):
        return x(index_)
    return (
        Tuple([copy_value(index_value(x, key)) for key in index_])
        if isinstance(index_, Tuple)
        else index_value(x, index_)
    )


@builtin(keeps_gaps=True)
def slice_(obj: Value, row_index: Value = DEFAULT, *col_index: Value) -> Value:
    """Return obj[rowIndex] or obj[rowIndex, colIndex]. An omitted index selects everything."""
    return index_value(obj, row_index, *(key for key in col_index if key is not None))


@builtin
def subarray(x: Value, range_: Value) -> Value:
    """Return the elements of X in the index pair range, without copying them."""
    if not isinstance(range_, Pair):
        raise make_argument_error(range_, "range", "a pair of integers")
    return index_value(x, range_)


_Sliceable = Column | Table | Matrix | Dictionary


def _to_sliceable(x: Value) -> Column | Table | Matrix:
    if isinstance(x, Table):
        return x.load()
    return x if isinstance(x, Matrix) else as_column(x)


def _get_axis_length(x: _Sliceable) -> int:
    """Return the length of the indexed axis of `x`: a matrix's columns, a table's rows or a vector's elements."""
    return x.cols if isinstance(x, Matrix) else len(x)


def _slice_axis(x: _Sliceable, start: int, stop: int) -> Value:
    if isinstance(x, Dictionary):
        return x.with_entries(dict(itertools.islice(x.entries.items(), start, stop))).copy()
    return x.select(None, np.arange(start, stop)) if isinstance(x, Matrix) else x.slice(start, stop)


def _take_head_or_tail(x: Value, n: int, last: bool) -> Value:
    if n < 0:
        raise Error(f"n cannot be negative, but is {n}.")
    if isinstance(x, Table):
        x = x.load()
    elif not isinstance(x, Matrix | Dictionary):
        x = as_column(x)
    size = _get_axis_length(x)
    if n == 1 and not isinstance(x, Dictionary):
        position = size - 1 if last else 0
        return x.item(position) if isinstance(x, Column) else index_value(x, position)
    return _slice_axis(x, max(size - n, 0), size) if last else _slice_axis(x, 0, min(n, size))


@builtin
def head(x: Value, n: int = 1) -> Value:
    """Return the first element, table row or matrix column of X, or the first n of them."""
    return _take_head_or_tail(x, n, last=False)


@builtin
def tail(obj: Value, n: int = 1) -> Value:
    """Return the last element, table row or matrix column of obj, or the last n of them."""
    return _take_head_or_tail(obj, n, last=True)


@builtin
def drop(obj: Value, count: int) -> Value:
    """Return obj without its first count elements, table rows or matrix columns, or its last if count is negative."""
    x = _to_sliceable(obj)
    size = _get_axis_length(x)
    return _slice_axis(x, min(count, size), size) if count >= 0 else _slice_axis(x, 0, max(size + count, 0))


@builtin
def cut(x: Value, size: Value) -> Tuple:
    """Split X into chunks of length size or, if size is a vector, into chunks that start at those indices."""
    x = _to_sliceable(x)
    length = _get_axis_length(x)
    if get_form(size):
        starts = _to_integer_array(size, "size").tolist()
        if starts != sorted(starts) or not all(0 <= start <= length for start in starts):
            raise Error(f"The indices in size must be ascending and from 0 to {length}, not {to_text(size):.60}.")
    elif as_int(size, "size") < 1:
        raise Error(f"size must be positive, not {as_int(size, 'size')}.")
    elif as_int(size, "size") == 1 and isinstance(x, Column):
        return Tuple(list(x.copy()))
    else:
        starts = list(range(0, length, as_int(size, "size")))
    return Tuple([_slice_axis(x, start, stop) for start, stop in itertools.pairwise([*starts, length])])


@builtin
def flatten(x: Value) -> Value:
    """Flatten a matrix, array vector or tuple X into one vector. Nested tuples lose the innermost level."""
    if isinstance(x, ArrayVector | Matrix):
        return x.values.copy()
    if not isinstance(x, Tuple) or not len(x):
        return x
    if any(isinstance(item, Tuple) for item in x):
        return Tuple([flatten(item) if isinstance(item, Tuple) else copy_value(item) for item in x])
    parts = [item.values if isinstance(item, ArrayVector) else as_column(item) for item in x]
    if reduce_common_type({part.type for part in parts}) in (None, ANY):
        return Tuple([item for part in parts for item in part])
    return concat(parts)


@builtin
def reverse(x: Value) -> Value:
    """Return X with its elements, rows or entries in reverse order."""
    if isinstance(x, Matrix):
        return x.select(np.arange(x.rows)[::-1], np.arange(x.cols)[::-1])
    if isinstance(x, Dictionary):
        return x.with_entries(dict(reversed(x.entries.items()))).copy()
    if isinstance(x, Vector) and not x.type.is_text:
        return Vector(x.type, x.data[::-1].copy())
    if isinstance(x, Pair):
        return Pair(x.second, x.first)
    return _select_rows(x, lambda size: np.arange(size - 1, -1, -1)) if get_form(x) else x


@reverse.register_grouped
def _reverse_groups(groups: Groups, x: Value) -> Value:
    mirrors = np.repeat(groups.offsets[:-1] + groups.offsets[1:] - 1, groups.sizes)
    return x.take(mirrors - np.arange(len(mirrors))) if isinstance(x, Vector) else NotImplemented


@builtin
def enlist(x: Value) -> Value:
    """Wrap X in a vector or tuple of one element. A dictionary with string keys becomes a table of one row."""
    if isinstance(x, Dictionary) and x.key_type.is_text:
        return Table(x.keys().to_strings(), [pack_column([value]) for value in x.entries.values()])
    return pack_column([x])


@builtin("member")
def member_(x: Value, y: Value) -> Value:
    """Return X.Y: a column of a table, or an entry of a dictionary."""
    return index_value(x, y) if isinstance(x, Dictionary) else get_member(x, as_str(y, "Y"))


@builtin
def subtuple(x: Value, range_: Value) -> Tuple:
    """Return the `subarray` of each vector in the tuple X for range."""
    if not isinstance(x, Tuple) or not all(isinstance(item, Column) for item in x):
        raise make_argument_error(x, "X", "a tuple of vectors")
    return Tuple([subarray(item, range_) for item in x])


def _register_tuple_aggregate(name: str, help: str, columnar: bool) -> None:
    function = builtin(name, help=help, aggregate=True)(lambda x: Tuple([as_column(x).copy()], columnar))

    @function.register_grouped
    def collect_groups(groups: Groups, x: Value) -> Value:
        if not isinstance(x, Vector):
            return NotImplemented
        return Tuple(list(ArrayVector(x.take(groups.order), groups.offsets)), columnar)


_register_tuple_aggregate(
    "toTuple", "Collect each group's values of X into one tuple element, in a query with group by.", columnar=False
)
_register_tuple_aggregate("toColumnarTuple", "Collect X like `toTuple`, but into a columnar tuple.", columnar=True)


@builtin
def make_key(*args: Value) -> Value:
    """Return a composite key for each row of args, with a non-printing character between the fields."""
    if not args:
        raise Error("Expected at least one argument.")

    def join_fields(*columns: Vector) -> Vector:
        # Floats keep full precision, since distinct values with the same display would otherwise collide.
        fields = [
            column.data.astype(str).astype(object) if column.type.is_floating else cast(column, STRING).data
            for column in columns
        ]
        return Vector(BLOB, functools.reduce(lambda left, right: left + "\x1f" + right, fields))

    return apply_elementwise(join_fields, *args)
