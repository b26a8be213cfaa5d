"""Functions that mutate their first argument and return it, so that calls can be chained."""

import functools
import inspect

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.core.nulls import bfill, ffill, null_fill, replace
from jobdsl.library.core.sorting import isort, sort
from jobdsl.values import (
    DEFAULT,
    INT,
    Column,
    Matrix,
    Set,
    Table,
    Tuple,
    Value,
    Vector,
    as_vector,
    assign_item,
    cast,
    convert,
    copy_value,
    get_form,
    operators,
    to_text,
    typestr,
)  # fmt: skip
from jobdsl.values.arguments import as_matrix, as_table, make_argument_error, make_instance_converter
from jobdsl.values.mappings import KeyedContainer
from jobdsl.values.registry import Builtin, builtin, get_builtin


def register_in_place(function: Builtin, **renamed: str) -> None:
    """Register `name!`, which stores the result of `function` in its first argument. `renamed` maps parameter names."""

    @functools.wraps(function.implementation)
    def mutate(target: Value, *args: Value) -> Value:
        if not isinstance(target, Column | Matrix | Table):
            raise make_argument_error(target, function.parameters[0].name, "a vector, a matrix or a table")
        result = function.implementation(target, *args)
        if get_form(result) != target.form or isinstance(result, Vector) != isinstance(target, Vector):
            raise Error(f"The result is {typestr(result)}, which cannot replace {typestr(target)}.")
        target.replace_contents(result)  # type: ignore[arg-type]  # both have the same class, as checked above
        return target

    if renamed:
        declared = [
            parameter.replace(name=renamed.get(parameter.name, parameter.name)) for parameter in function.declared
        ]
        vars(mutate)["__signature__"] = inspect.Signature(declared)
    builtin(f"{function.name}!", help=f"Apply `{function.name}` to the first argument in place.")(mutate)


for _function in (sort, ffill, bfill, replace, get_builtin("clip")):
    register_in_place(_function)
register_in_place(null_fill, y="new_value")


@builtin("isort!")
def isort_in_place(x: Value, ascending: Value = True, indices: Value = None) -> Value:
    """Reorder the vector indices in place by the permutation that sorts X."""
    order = as_vector(isort(x, ascending))
    if not isinstance(indices, Column) or len(indices) != len(order):
        raise make_argument_error(indices, "indices", f"a vector of {len(order)} items")
    indices.replace_contents(indices.take(order.data))
    return indices


isort_in_place.is_mutating = False  # it mutates its last argument, not its first


@builtin("append!", "push!")
def append(obj: Value, new_data: Value) -> Value:
    """Append newData to obj: elements to a vector, tuple or set, columns to a matrix, or rows to a table."""
    if isinstance(obj, (Column, Set)):
        obj.append(cast(new_data, obj.type) if obj.type.is_text else new_data)
    elif isinstance(obj, Matrix):
        obj.replace_contents(as_matrix(operators.join(obj, convert(new_data, obj.type)), "The result"))
    elif not isinstance(obj, Table):
        raise make_argument_error(obj, "obj", "a vector, a matrix, a set or a table")
    elif isinstance(new_data, Table):
        obj.append(new_data)
    else:
        raise make_argument_error(new_data, "newData", "a table")
    return obj


@builtin("join!")
def join(x: Value, y: Value) -> Value:
    """Append Y to X in place: elements to a vector or tuple, or columns to a matrix or table."""
    if not isinstance(x, Table):
        return append.implementation(x, y)
    x.replace_contents(as_table(operators.join(x, y), "The result"))
    return x


_as_tuple = make_instance_converter(Tuple, "a tuple")


@builtin("appendTuple!")
def append_tuple(x: Value, y: Value, wholistic: bool = False) -> Value:
    """Append the elements of the tuple Y to the tuple X or, if wholistic is true, Y as a single element."""
    _as_tuple(x, "X").items.extend([copy_value(y)] if wholistic else _as_tuple(y, "Y").copy())
    return x


@builtin("setColumnarTuple!")
def set_columnar_tuple(x: Value, on: bool = True) -> Value:
    """Set whether each element of the tuple X is treated as a row, as in an array vector."""
    _as_tuple(x, "X").columnar = on
    return x


@builtin
def is_columnar_tuple(x: Value) -> bool:
    """Return whether X is a columnar tuple, whose elements are rows."""
    return isinstance(x, Tuple) and x.columnar


@builtin("fill!")
def fill(obj: Value, index: Value, value: Value) -> Value:
    """Assign value to obj[index]."""
    if isinstance(obj, Matrix) and isinstance(index, Tuple):
        assign_item(obj, tuple(DEFAULT if key is None else key for key in index), value)
    else:
        assign_item(obj, (index,), value)
    return obj


@builtin("clear!")
def clear(x: Value) -> Value:
    """Remove all elements from X, preserving its type."""
    if isinstance(x, KeyedContainer):
        x.entries.clear()
    elif isinstance(x, Matrix):
        x.replace_contents(x.select(None, np.arange(0)))
    elif isinstance(x, Table):
        x.replace_contents(x.slice(0, 0))
    elif isinstance(x, Column):
        x.truncate(0)
    else:
        raise make_argument_error(x, "X", "a container")
    return x


def _require_min_length(count: int, x: Value) -> Column:
    if not isinstance(x, Column):
        raise make_argument_error(x, "The first argument", "a vector")
    if not 0 <= count <= len(x):
        raise Error(f"Cannot remove {count} of {len(x)} items.")
    return x


@builtin("pop!")
def pop(x: Value) -> Value:
    """Remove and return the last element of the vector X."""
    items = _require_min_length(1, x)
    last = items.item(len(items) - 1)
    items.truncate(len(items) - 1)
    return last


@builtin("remove!")
def remove(obj: Value, index: Value) -> Value:
    """Remove the elements of the vector or tuple obj at index, which is an integer or a vector of ascending ones."""
    items = _require_min_length(0, obj)
    indices = as_vector(index, INT)
    if not indices.type.is_integral:
        raise make_argument_error(index, "index", "an integer or a vector of integers")
    if (is_out_of_range := (indices.data < 0) | (indices.data >= len(items))).any():
        value = to_text(indices.item(int(is_out_of_range.argmax())))
        raise Error(f"index {value} is out of range for {len(items)} items.")
    if (np.diff(indices.data) <= 0).any():
        raise Error(f"index must be strictly ascending, not {to_text(indices)}.")
    items.replace_contents(items.take(np.delete(np.arange(len(items)), indices.data)))
    return obj


@builtin("removeHead!")
def remove_head(obj: Value, n: int) -> Value:
    """Remove the first n elements of the vector obj."""
    items = _require_min_length(n, obj)
    items.replace_contents(items.slice(n, len(items)))
    return obj


@builtin("removeTail!")
def remove_tail(obj: Value, n: int) -> Value:
    """Remove the last n elements of the vector obj."""
    items = _require_min_length(n, obj)
    items.truncate(len(items) - n)
    return obj
