"""Indexing, slicing, item assignment, iteration, truth testing and equality of values."""

from collections.abc import Iterable, Sequence

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.base import Column, check_size, copy_value, get_form, typestr
from jobdsl.values.broadcast import apply_elementwise, broadcast_items
from jobdsl.values.casts import as_vector
from jobdsl.values.factorize import find_items, make_comparable
from jobdsl.values.formatting import to_text
from jobdsl.values.functions import DEFAULT, Code, Function
from jobdsl.values.mappings import Dictionary, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import Duration, get_raw, get_value_type, is_null, is_scalar, make_scalar
from jobdsl.values.sequences import ArrayVector, Pair, Tuple, as_column, compute_offsets, concat, pack_column
from jobdsl.values.tables import Table
from jobdsl.values.types import ANY, BOOL, INT, VOID, Value, find_common_type, resolve_type
from jobdsl.values.vectors import Vector


def _is_scalar_index(key: Value) -> bool:
    return is_scalar(key) and (get_value_type(key).is_integral or key is None)


def _get_slice_bounds(key: Pair, size: int) -> tuple[int, int]:
    if not (key.type.is_integral or key.type is VOID):
        raise Error(f"A slice needs a pair of integers, not of {key.type}.")
    start = 0 if is_null(key.first) else get_raw(key.first)
    stop = size if is_null(key.second) else get_raw(key.second)
    return start, stop


def resolve_indices(key: Value, size: int) -> np.ndarray:
    """Return the indices that `key`, an index, slice, index vector or mask, selects from `size` items."""
    if key is DEFAULT:
        return np.arange(size)
    if isinstance(key, Pair):
        start, stop = _get_slice_bounds(key, size)
        check_size(abs(stop - start))
        return np.arange(start, stop) if start <= stop else np.arange(start - 1, stop - 1, -1)
    selectors = as_vector(key, INT)
    if selectors.type is BOOL:
        if is_scalar(key):
            return np.arange(size if is_truthy(key) else 0)
        if len(selectors) != size:
            raise Error(f"The mask must have {size} items, not {len(selectors)}.")
        return np.flatnonzero(selectors.to_bool_mask())
    if not (selectors.type.is_integral or selectors.type is VOID):
        raise Error(f"An index must be an integer, not {selectors.type}.")
    return selectors.data


def index_value(x: Value, *keys: Value) -> Value:
    """Return `x[keys]`. Items of tuples and dictionaries are not copied, so that they can be modified in place."""
    if len(keys) == 1:
        key = keys[0]
        if type(key) is int and (isinstance(x, Vector) or (type(x) is Tuple and not x.columnar)):
            return x.item(key)
        if type(x) is Dictionary:
            return x.get(key) if is_scalar(key) else _look_up_keys(x, key)
    elif not keys:
        return resolve_type(x).array.id if type(x) is int else x
    if isinstance(x, Matrix):
        return _index_matrix(x, *_check_index_count(keys))
    if isinstance(x, Table):
        return _index_table(x, *_check_index_count(keys))
    if isinstance(x, Tuple) and x.columnar and len(keys) == 2 and _is_scalar_index(keys[0]):
        return index_value(_index_rows(x, keys[0]), keys[1])  # [column, row]
    if isinstance(x, ArrayVector) or (isinstance(x, Tuple) and x.columnar):
        return _index_rows(x, *_check_index_count(keys))
    if isinstance(x, Function):
        return x(*keys[0]) if len(keys) == 1 and isinstance(keys[0], Tuple) else x(*keys)
    if len(keys) > 1:
        if not isinstance(x, Tuple | Dictionary):
            raise Error(f"{typestr(x)} takes one index, not {len(keys)}.")
        outer = index_value(x, keys[0])
        if is_scalar(keys[0]):
            return index_value(outer, *keys[1:])
        return Tuple([copy_value(_index_nested(item, keys[1:])) for item in as_column(outer)])
    if isinstance(x, Column | Pair) or is_scalar(x):
        return _index_column(as_column(x), keys[0])
    raise Error(f"{typestr(x)} cannot be indexed.")


def _index_nested(x: Value, keys: tuple[Value, ...]) -> Value:
    return index_value(x, *(keys[:1] if isinstance(x, Vector) else keys)) if get_form(x) else x


def _look_up_keys(x: Dictionary, keys: Value) -> Value:
    if isinstance(keys, Matrix | ArrayVector):
        return apply_elementwise(x.get_many, keys)
    return x.get_many(x.keys() if keys is DEFAULT else keys)


def _check_index_count(keys: tuple[Value, ...]) -> tuple[Value, ...]:
    if len(keys) > 2:
        raise Error(f"Expected one or two indices, not {len(keys)}.")
    return keys


def _index_column(x: Column, key: Value) -> Value:
    if _is_scalar_index(key):
        return x.item(get_raw(key))
    if isinstance(key, Pair):
        start, stop = _get_slice_bounds(key, len(x))
        if 0 <= start <= stop <= len(x):
            return x.slice(start, stop)
    elif isinstance(key, Function):
        return _index_column(x, key(x))
    elif isinstance(key, Tuple):
        return Tuple([_index_column(x, part) for part in key])
    elif isinstance(key, Matrix | ArrayVector) and key.values.type is not BOOL:
        return apply_elementwise(lambda selectors: x.take(resolve_indices(selectors, len(x))), key)
    return x.take(resolve_indices(key, len(x)))


def _index_rows(x: ArrayVector | Tuple, first: Value, second: Value = None) -> Value:
    """Index `x`, an array vector or columnar tuple. An integer or slice selects within rows; a vector selects rows."""
    if second is not None:
        rows = x.take(resolve_indices(first, len(x)))
        return rows if second is DEFAULT else _index_rows(rows, second)
    if isinstance(first, Vector):
        return x.take(resolve_indices(first, len(x)))
    if isinstance(x, Tuple):
        selectors = broadcast_items(first if isinstance(first, Column) else Tuple([first] * len(x)), len(x))
        parts = [
            index_value(row, selector) if get_form(row) else row for row, selector in zip(x, selectors, strict=True)
        ]
        if isinstance(first, Pair) and not is_null(first.second) and parts and not get_value_type(parts[0]).is_text:
            slices = [as_column(part, len(resolve_indices(first, 0))) for part in parts]
            if isinstance(cells := concat(slices), Vector):
                return ArrayVector(cells, compute_offsets([len(row_slice) for row_slice in slices]))
        return pack_column(parts) if is_scalar(first) else Tuple(parts, columnar=True)
    starts, lengths = x.offsets[:-1], x.get_lengths()
    if isinstance(first, ArrayVector):
        return _select_within_rows(x, first)
    if isinstance(first, Pair) and is_null(first.second):
        skipped = np.minimum(max(_get_slice_bounds(first, 0)[0], 0), lengths)
        return x.gather(np.where(skipped < lengths, starts + skipped, len(x.values)), np.maximum(lengths - skipped, 1))
    item_indices = resolve_indices(first, 0)
    check_size(len(item_indices) * len(x))
    selected = x.values.take(
        np.where((item_indices >= 0) & (item_indices < lengths[:, None]), starts[:, None] + item_indices, -1).ravel()
    )
    return selected if is_scalar(first) else ArrayVector(selected, np.arange(len(x) + 1) * len(item_indices))


def _select_within_rows(x: ArrayVector, selectors: ArrayVector) -> ArrayVector:
    if len(selectors) != len(x):
        raise Error(f"The index must have {len(x)} rows, not {len(selectors)}.")
    rows = np.repeat(np.arange(len(x)), selectors.get_lengths())
    if selectors.values.type is BOOL:
        selected = resolve_indices(selectors.values, len(x.values))
        counts = np.bincount(rows[selected], minlength=len(x))
        # A row with no selected item holds one null.
        sources = np.insert(selected, compute_offsets(counts)[:-1][counts == 0], -1)
        return ArrayVector(x.values.take(sources), compute_offsets(np.maximum(counts, 1)))
    item_indices = resolve_indices(selectors.values, 0)
    in_range = (item_indices >= 0) & (item_indices < x.get_lengths()[rows])
    return ArrayVector(x.values.take(np.where(in_range, x.offsets[rows] + item_indices, -1)), selectors.offsets)


def _apply_mask(x: Vector, mask: Vector) -> Vector:
    return Vector.from_masked(x.type, x.data, ~mask.to_bool_mask())


def _resolve_labels(key: Value, labels: Vector | None) -> Value:
    """Convert a string `key` to its indices in `labels`, or raise `Error`. Return any other `key` unchanged."""
    if labels is None or _get_string_keys(key) is None:
        return key
    keys = as_vector(key)
    indices = find_items(labels, keys)
    if (indices < 0).any():
        raise Error(f"The matrix has no label '{keys.item(int(indices.argmin()))}'.")
    return int(indices[0]) if is_scalar(key) else Vector(INT, indices)


def _index_matrix(x: Matrix, first: Value, second: Value = None) -> Value:
    first = _resolve_labels(first, x.col_labels if second is None else x.row_labels)
    second = _resolve_labels(second, x.col_labels)
    if second is None:
        if isinstance(first, Function):
            first = Vector.from_items(BOOL, map(first, x.columns))
        if isinstance(first, Matrix):
            return apply_elementwise(_apply_mask, x, first) if first.type is BOOL else _index_column(x.values, first)
        return (
            x.get_column(get_raw(first)) if _is_scalar_index(first) else x.select(None, resolve_indices(first, x.cols))
        )
    if _is_scalar_index(first) and _is_scalar_index(second):
        row, col = get_raw(first), get_raw(second)
        return x.values.item(col * x.rows + row if 0 <= row < x.rows and col >= 0 else -1)
    return x.select(resolve_indices(first, x.rows), resolve_indices(second, x.cols))


def _get_string_keys(key: Value) -> list[str] | None:
    return as_vector(key).to_strings() if get_value_type(key).is_text else None


def _resolve_column_names(x: Table, key: Value) -> list[str]:
    """Return the names of the columns of `x` that `key` selects by name or by index."""
    if (names := _get_string_keys(key)) is not None:
        return names
    selected = resolve_indices(key, len(x.names))
    if out_of_range := [position for position in selected.tolist() if not 0 <= position < len(x.names)]:
        raise Error(f"A table of {len(x.names)} columns has no column {out_of_range[0]}.")
    return [x.names[position] for position in selected]


def _index_table(x: Table, first: Value, second: Value = None) -> Value:
    if isinstance(first, str) and second is None:
        return x.get_column(first).copy()
    if isinstance(first, str):
        return index_value(x.get_column(first), second)
    x = x.load()
    if second is not None and second is not DEFAULT:
        x = x.select(_resolve_column_names(x, second))
        if _is_scalar_index(first) and is_scalar(second):
            return x.columns[0].item(get_raw(first))
    elif second is None:
        if _is_scalar_index(first):
            return x.get_row(get_raw(first))
        if (names := _get_string_keys(first)) is not None:
            return Tuple([x.get_column(name).copy() for name in names])
        if isinstance(first, Table):
            return apply_elementwise(_apply_mask, x, first)
    return x.take(resolve_indices(first, len(x)))


def get_member(x: Value, name: str) -> Value:
    """Return `x.name`: a column of a table or an entry of a dictionary."""
    if not isinstance(x, Table | Dictionary):
        raise Error(f"{typestr(x)} has no member '{name}'. To call a function, write .{name}().")
    return index_value(x, name)


def assign_item(x: Value, keys: tuple[Value, ...], value: Value) -> None:
    """Perform `x[keys] = value`."""
    key = keys[0] if keys else DEFAULT
    if type(key) is int and isinstance(x, Vector) and len(keys) == 1:
        x.put(key, value)
    elif len(keys) <= 1 and isinstance(x, Column):
        x.put(get_raw(key) if _is_scalar_index(key) else resolve_indices(key, len(x)), value)
    elif len(keys) == 1 and isinstance(x, Dictionary):
        (x.put if is_scalar(key) else x.update)(key, value)
    elif isinstance(x, Dictionary) and x.type is not ANY:  # values cannot be nested, so each index is a key
        x.update(Tuple(keys), value)
    elif isinstance(x, Matrix):
        _assign_matrix(x, value, *_check_index_count(keys or (DEFAULT,)))
    elif isinstance(x, Table):
        _assign_table(x, value, *_check_index_count(keys or (DEFAULT,)))
    elif len(keys) == 2 and (isinstance(x, ArrayVector) or (isinstance(x, Tuple) and x.columnar)):
        _assign_rows(x, value, *keys)
    elif isinstance(x, Tuple | Dictionary) and is_scalar(key):
        assign_item(index_value(x, key), keys[1:], value)
    else:
        raise Error(
            f"Cannot assign to part of {typestr(x)} with {len(keys)} {'index' if len(keys) == 1 else 'indices'}."
        )


def _assign_rows(x: ArrayVector | Tuple, value: Value, first: Value, second: Value) -> None:
    """Assign `value` to the cells `second` of the rows `first`. It is one value, or a column with one per row."""
    rows = resolve_indices(first, len(x))
    x.check_indices(rows)
    parts = [value] * len(rows)
    if isinstance(value, Column) and len(value) == len(rows) and (isinstance(value, Tuple) or is_scalar(second)):
        parts = list(value)
    changed = [as_column(row) for row in x.take(rows)]
    for items, part in zip(changed, parts, strict=True):
        assign_item(items, (second,), part)
    x.put(rows, Tuple(changed))


def _assign_matrix(x: Matrix, value: Value, first: Value, second: Value = None) -> None:
    if isinstance(first, Matrix):
        x.values.put(resolve_indices(first.values, len(x)), value)
        return
    rows, cols = (DEFAULT, first) if second is None else (first, second)
    if type(rows) is int and type(cols) is int and 0 <= rows < x.rows and 0 <= cols < x.cols:
        x.values.put(cols * x.rows + rows, value)
        return
    cells = x.get_cell_indices(resolve_indices(rows, x.rows)[None, :], resolve_indices(cols, x.cols)[:, None])
    if (cells < 0).any():
        raise Error(f"The index is out of range for a matrix of {x.rows} rows and {x.cols} columns.")
    x.values.put(cells, value)


def _assign_table(x: Table, value: Value, first: Value, second: Value = None) -> None:
    """Assign `value` to whole columns (`t[names]`), cells (`t[names, rows]`, `t[rows, names]`) or a row (`t[i]`)."""
    table = x.load().copy()
    names, rows = _get_string_keys(first), second
    if names is None and second is not None:
        names, rows = _resolve_column_names(table, second), first
    elif names is None:
        if not isinstance(value, Dictionary):
            raise Error(f"A value assigned to a table row must be a dictionary, not {typestr(value)}.")
        names = _get_string_keys(value.keys()) or []
        rows = first
        value = Tuple(list(value.values()))
    parts: Sequence[Value] = [value] * len(names)
    if isinstance(value, Table | Matrix):
        parts = value.columns
    elif isinstance(value, Tuple) and len(value) == len(names) > 1:
        parts = value.items
    if len(parts) != len(names):
        raise Error(f"Cannot assign {len(parts)} columns to {len(names)} names.")
    selected = None if rows is None else resolve_indices(_evaluate_if_code(rows, table), len(table))
    for name, part in zip(names, [_evaluate_if_code(part, table) for part in parts], strict=True):
        if selected is None:
            column = as_column(part, len(table))
        else:
            exists = table.find_column_index(name) is not None
            column = table.get_column(name).copy() if exists else as_column(part).take(np.full(len(table), -1))
            if isinstance(part, Column) and len(part) == len(table) != len(selected):
                part = part.take(selected)
            column.put(selected, part)
        table.set_column(name, column)
    x.replace_contents(table)


def _evaluate_if_code(x: Value, table: Table) -> Value:
    return x.evaluate_on(table) if isinstance(x, Code) else x


def iterate_items(x: Value) -> Iterable[Value]:
    """Return the items that a `for` loop over `x` visits."""
    if isinstance(x, Pair):
        if is_null(x.first) or is_null(x.second) or not (x.type.is_integral or x.type.is_temporal):
            raise Error(f"A loop over a pair needs two non-null integers or times, not {to_text(x)}.")
        start, stop = get_raw(x.first), get_raw(x.second)
        counts = range(start, stop) if start <= stop else range(start - 1, stop - 1, -1)
        return counts if x.type is INT else (make_scalar(x.type, count) for count in counts)
    if isinstance(x, Column):
        return x.copy()
    if isinstance(x, Matrix):
        return x.columns
    if isinstance(x, Table):
        table = x.load().copy()
        return map(table.get_row, range(len(table)))
    if isinstance(x, Set | Dictionary):
        return x.keys()
    return (x,)


def is_truthy(x: Value) -> bool:
    """Return the truth value of the condition `x`. Null is false. Raise `Error` unless `x` is a single value."""
    if type(x) is bool:
        return x
    if is_scalar(x) and not isinstance(x, str | Duration):
        return not is_null(x) and get_raw(x) != 0
    if isinstance(x, Vector) and len(x) == 1:
        return is_truthy(x.item(0))
    raise Error(f"A condition must be one true or false value, not {typestr(x)}.")


def are_equal(a: Value, b: Value, decimals: int | None = None) -> bool:
    """Return whether `a` and `b` have the same form and equal items of the same category.

    Floats are compared to `decimals` decimal places if it is set.
    """
    if get_form(a) != get_form(b):
        return False
    if isinstance(a, Table) and isinstance(b, Table):
        return are_equal(Tuple(a.columns), Tuple(b.columns), decimals)
    if isinstance(a, Dictionary) and isinstance(b, Dictionary):
        return a.entries.keys() == b.entries.keys() and are_equal(a.values(), b.get_many(a.keys()), decimals)
    if isinstance(a, Set) and isinstance(b, Set):
        return a.entries.keys() == b.entries.keys()
    if isinstance(a, Matrix) and isinstance(b, Matrix):
        return a.rows == b.rows and are_equal(a.values, b.values, decimals)
    if isinstance(a, ArrayVector) and isinstance(b, ArrayVector):
        return np.array_equal(a.offsets, b.offsets) and are_equal(a.values, b.values, decimals)
    if get_value_type(a).is_element_type and get_value_type(b).is_element_type:
        return _are_vectors_equal(as_vector(a), as_vector(b), decimals)
    if isinstance(a, Column | Pair) and isinstance(b, Column | Pair):
        return len(a) == len(b) and all(are_equal(x, y, decimals) for x, y in zip(a, b, strict=True))
    if isinstance(a, Code) and isinstance(b, Code):
        return a.to_string() == b.to_string()
    return type(a) is type(b) and a == b


def _are_vectors_equal(a: Vector, b: Vector, decimals: int | None) -> bool:
    common = find_common_type(a.type, b.type)
    if len(a) != len(b) or common is None or (a.type.category != b.type.category and VOID not in (a.type, b.type)):
        return False
    left, right = (vector.data for vector in make_comparable(a, b))
    if common.is_floating:
        return bool(np.allclose(left, right, rtol=0, atol=0 if decimals is None else 10.0**-decimals, equal_nan=True))
    return np.array_equal(left, right)
