"""Detecting and filling nulls, and conditional selection."""

import functools

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import build_row_matrix, columnwise, restore_row_form
from jobdsl.values import (
    BOOL,
    CHAR,
    INT,
    VOID,
    ArrayVector,
    Column,
    Function,
    Groups,
    Matrix,
    Table,
    Type,
    Value,
    Vector,
    apply_elementwise,
    as_column,
    as_vector,
    cast,
    concat,
    convert,
    find_common_type,
    get_form,
    get_value_type,
    is_null,
    is_scalar,
    is_truthy,
    make_null,
    make_symbol_vector,
    operators,
)  # fmt: skip
from jobdsl.values.broadcast import accept_any_type
from jobdsl.values.casts import LossyConversionError
from jobdsl.values.registry import builtin


@builtin("isNull", elementwise=True)
def is_null_(x: Value) -> Value:
    """Return whether each element of X is null."""
    if not get_form(x):
        return is_null(x)
    return apply_elementwise(lambda items: Vector(BOOL, items.get_null_mask()), x, accepts=accept_any_type)


@builtin(elementwise=True)
def is_valid(x: Value) -> Value:
    """Return whether each element of X is not null."""
    return operators.not_(is_null_(x))


@builtin(aggregate=True)
def has_null(x: Value) -> bool:
    """Return whether any element of X is null."""
    if isinstance(x, Table):
        return any(map(has_null, x.columns))
    if isinstance(x, Matrix | ArrayVector):
        return x.values.has_nulls
    return bool(as_column(x).get_null_mask().any())


def _resolve_result_type(a: Type, b: Type) -> Type:
    if shared := find_common_type(a, b):
        return shared
    for wide, narrow in ((a, b), (b, a)):
        if (wide.is_temporal and narrow.is_integral) or (wide.is_text and narrow is CHAR):
            return wide
    raise Error(f"The two results must have compatible types, not {a} and {b}.")


def _select_where(condition: np.ndarray, a: Vector, b: Vector, type: Type) -> Vector:
    """Return the elements of `a` where `condition` is true and of `b` elsewhere, converted to `type`."""
    try:
        a, b = convert(a, type), convert(b, type)
    except LossyConversionError:  # only the selected elements must be convertible
        a = convert(Vector(a.type, np.where(condition, a.data, a.type.null)), type)
        b = convert(Vector(b.type, np.where(condition, b.type.null, b.data)), type)
    if type.is_text and all(x.is_encoded or len(x) == 1 for x in (a, b)):
        codes, dictionary = concat(
            [make_symbol_vector(*a.dictionary_encode()), make_symbol_vector(*b.dictionary_encode())]
        ).dictionary_encode()
        return make_symbol_vector(np.where(condition, codes[: len(a)], codes[len(a) :]), dictionary, type)
    return Vector(type, np.where(condition, a.data, b.data))


def _select_by_condition(cond: Vector, a: Vector, b: Vector) -> Vector:
    if not (cond.type.is_numeric or cond.type is VOID):
        raise Error(f"cond must be true or false, not {cond.type}.")
    selected = _select_where(cond.to_bool_mask(), a, b, _resolve_result_type(a.type, b.type))
    return Vector.from_masked(selected.type, selected.data, cond.find_nulls()) if cond.has_nulls else selected


@builtin(elementwise=True)
def iif(cond: Value, true_result: Value, false_result: Value) -> Value:
    """Return trueResult where cond is true, falseResult where it is false, and null where it is null."""
    if is_scalar(cond):
        if is_null(cond):
            return make_null(get_value_type(true_result))
        return true_result if is_truthy(cond) else false_result
    results = true_result, false_result
    if isinstance(cond, Vector) and not all(get_value_type(result).is_element_type for result in results):
        a, b = (as_column(result, len(cond)) for result in results)
        if not len(a) == len(b) == len(cond):
            raise Error(f"trueResult and falseResult must be as long as cond ({len(cond)}), not {len(a)} and {len(b)}.")
        both = (
            concat([a, b])
            if isinstance(a, ArrayVector) or not isinstance(b, ArrayVector)
            else concat([convert(a, b.type), b])
        )
        return both.take(np.where(cond.get_null_mask(), -1, np.arange(len(cond)) + len(cond) * ~cond.to_bool_mask()))
    return apply_elementwise(_select_by_condition, cond, *results)


def _replace_nulls(x: Vector, y: Vector) -> Vector:
    if not x.has_nulls and (len(x) != 1 or len(y) == 1):
        return x
    type = y.type if x.type is VOID else x.type
    return _select_where(x.get_null_mask(), cast(y, type) if type.is_text else y, x, type)


@builtin("nullFill", "ifValid", elementwise=True)
def null_fill(x: Value, y: Value) -> Value:
    """Return X with nulls replaced by Y or its corresponding elements. In a table, Y takes each column's type."""
    if is_scalar(x) and not is_null(x) and is_scalar(y):
        return x
    return apply_elementwise(_replace_nulls, x, y, accepts=accept_any_type)


@builtin(elementwise=True)
def coalesce(x1: Value, x2: Value, *args: Value) -> Value:
    """Return the first non-null value among x1, x2 and args at each index."""
    return functools.reduce(null_fill, (x2, *args), x1)


@builtin(elementwise=True)
def if_null(x: Value, y: Value) -> Value:
    """Return null where X is null, and Y elsewhere."""
    if isinstance(x, Vector) and isinstance(y, Matrix) and len(x) == len(y):
        y = y.values
    return apply_elementwise(
        lambda a, b: _select_where(a.get_null_mask(), a, b, _resolve_result_type(a.type, b.type)), x, y
    )


@builtin(elementwise=True)
def null_if(x: Value, y: Value) -> Value:
    """Return X with nulls where it equals Y."""
    return replace(x, y, None)


@builtin(elementwise=True)
def mask(x: Value, y: Value) -> Value:
    """Return X with nulls where Y is true."""
    return apply_elementwise(
        lambda items, is_masked: _select_where(is_masked.to_bool_mask(), Vector.full(items.type, 1), items, items.type),
        x,
        y,
    )


@builtin
def with_null_fill(func: Function, x: Value, y: Value, fill_value: Value) -> Value:
    """Return func(X, Y), substituting fillValue where exactly one operand is null."""
    return mask(func(null_fill(x, fill_value), null_fill(y, fill_value)), operators.and_(is_null_(x), is_null_(y)))


@builtin(elementwise=True)
def replace(x: Value, old_value: Value, new_value: Value) -> Value:
    """Return X with each occurrence of oldValue replaced by newValue."""

    def replace_matches(items: Vector, old: Vector, new: Vector) -> Vector:
        matches = as_vector(operators.eq(items, old if len(old) != 1 else old.item(0)))
        return _select_where(matches.to_bool_mask(), new, items, items.type)

    return apply_elementwise(
        replace_matches,
        x,
        old_value,
        new_value,
        accepts=lambda type: bool(find_common_type(type, get_value_type(old_value))),
    )


def _propagate_values(x: Vector, limit: int | None, backward: bool, groups: Groups | None = None) -> Vector:
    """Replace each null in `x` by the nearest preceding value in its group, or the following one if `backward`."""
    if limit is not None and limit < 1:
        raise Error(f"limit must be positive, not {limit}.")
    if not x.has_nulls:
        return x
    rows = np.arange(len(x))
    missing = x.get_null_mask()
    if groups is not None:  # a null at a group boundary is its own source, so no value crosses groups
        missing[groups.offsets[1:] - 1 if backward else groups.offsets[:-1]] = False
    if backward:
        sources = np.minimum.accumulate(np.where(missing, len(x), rows)[::-1])[::-1]
    else:
        sources = np.maximum.accumulate(np.where(missing, -1, rows))
    return x.take(sources if limit is None else np.where(np.abs(rows - sources) <= limit, sources, -1))


def _fill_in_direction(obj: Value, limit: int | None, backward: bool) -> Value:
    if isinstance(obj, Table):
        return obj.with_columns(as_column(_fill_in_direction(column, limit, backward)) for column in obj.columns)
    if not isinstance(obj, ArrayVector):
        return columnwise(lambda x: _propagate_values(x, limit, backward))(obj)
    valid_rows = Vector.from_masked(INT, np.arange(len(obj)), obj.get_null_mask())
    rows = obj.take(_propagate_values(valid_rows, limit, backward).data)
    return restore_row_form(_fill_in_direction(build_row_matrix([rows]), limit, backward), rows)


@builtin
def ffill(obj: Value, limit: int | None = None) -> Value:
    """Return obj with nulls replaced by the previous non-null value, for at most limit consecutive nulls."""
    return _fill_in_direction(obj, limit, backward=False)


@builtin
def bfill(obj: Value, limit: int | None = None) -> Value:
    """Return obj with nulls replaced by the next non-null value, for at most limit consecutive nulls."""
    return _fill_in_direction(obj, limit, backward=True)


@ffill.register_grouped
def _fill_groups_forward(groups: Groups, obj: Value, limit: int | None = None) -> Value:
    return _propagate_values(obj, limit, False, groups) if isinstance(obj, Vector) else NotImplemented


@bfill.register_grouped
def _fill_groups_backward(groups: Groups, obj: Value, limit: int | None = None) -> Value:
    return _propagate_values(obj, limit, True, groups) if isinstance(obj, Vector) else NotImplemented


@builtin
def dropna(x: Value, by_row: bool = True, thresh: int | None = None) -> Value:
    """Return the vector X without nulls, or a matrix without the rows or columns that have under thresh values."""
    if not isinstance(x, Matrix):
        column = x if isinstance(x, Column) else as_vector(x)
        return column.filter(~column.get_null_mask())
    is_valid_cell = ~x.values.get_null_mask().reshape((x.rows, x.cols), order="F")
    counts = is_valid_cell.sum(axis=int(by_row))
    retained = np.flatnonzero(counts >= (is_valid_cell.shape[int(by_row)] if thresh is None else thresh))
    return x.select(retained, None) if by_row else x.select(None, retained)
