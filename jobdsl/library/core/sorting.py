"""Sorting, ranking, searching and duplicate detection."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import columnwise
from jobdsl.values import (
    BOOL,
    DOUBLE,
    INT,
    ArrayVector,
    Column,
    Dictionary,
    Groups,
    Matrix,
    Table,
    Tuple,
    Value,
    Vector,
    apply_elementwise,  # fmt: skip
    argsort_rows,
    as_vector,
    factorize,
    get_form,
    group_rows,
    index_value,
    is_scalar,
    operators,
)
from jobdsl.values.arguments import as_bool, require_at_least
from jobdsl.values.broadcast import accept_any_type
from jobdsl.values.registry import Builtin, builtin
from jobdsl.values.types import DUPLICATE_POLICIES


def _get_key_columns(x: Value) -> Sequence[Column]:
    """Return the key columns in `x`: one vector, the columns of a table, or a tuple of equal-length vectors."""
    if isinstance(x, Table):
        return x.columns
    if not isinstance(x, Tuple) or all(map(is_scalar, x)):
        return [as_vector(x)]
    keys = [as_vector(item) for item in x]
    if len(set(map(len, keys))) > 1:
        raise Error(f"The vectors must have the same length, not {[len(key) for key in keys]}.")
    return keys


@builtin
def sort(x: Value, ascending: bool = True) -> Value:
    """Return X sorted, with null as the smallest value."""
    if isinstance(x, Matrix):
        return x.with_values(as_vector(sort(x.values, ascending)))
    items = as_vector(x)
    if items.type.dtype.kind == "O":
        return items.take(argsort_rows([items], ascending))
    ordered = np.sort(items.data)
    if items.type.is_floating and items.has_nulls:  # NumPy puts NaN last
        ordered = np.roll(ordered, int(items.get_null_mask().sum()))
    return Vector(items.type, ordered if ascending else ordered[::-1].copy())


@builtin
def isort(x: Value, ascending: Value = True) -> Vector:
    """Return the indices that stably sort X, which is a vector or a tuple of vectors."""
    keys = _get_key_columns(x)
    directions = [as_bool(flag, "ascending") for flag in as_vector(ascending)]
    if len(directions) not in (1, len(keys)):
        raise Error(f"ascending has {len(directions)} directions for {len(keys)} vectors.")
    return Vector(INT, argsort_rows(keys, directions if get_form(ascending) and len(directions) > 1 else directions[0]))


def _argsort_within_groups(groups: Groups, x: Vector, ascending: bool) -> np.ndarray:
    return argsort_rows([Vector(INT, groups.codes), x], [True, ascending])


def _get_group_starts(groups: Groups) -> np.ndarray:
    return np.repeat(groups.offsets[:-1], groups.sizes)


@sort.register_grouped
def _sort_groups(groups: Groups, x: Value, ascending: bool) -> Value:
    return x.take(_argsort_within_groups(groups, x, ascending)) if isinstance(x, Vector) else NotImplemented


@isort.register_grouped
def _compute_group_sort_indices(groups: Groups, x: Value, ascending: Value) -> Value:
    if not isinstance(x, Vector) or get_form(ascending):
        return NotImplemented
    return Vector(INT, _argsort_within_groups(groups, x, as_bool(ascending, "ascending")) - _get_group_starts(groups))


@builtin
def isort_top(x: Value, top: int, ascending: Value = True) -> Vector:
    """Return the first top indices that `isort` returns for X."""
    return as_vector(isort(x, ascending)).slice(0, require_at_least(1, top, "top"))


@builtin
def is_sorted(x: Vector, ascending: bool = True) -> bool:
    """Return whether X is sorted."""
    compare = operators.le if ascending else operators.ge
    return bool(as_vector(compare(x.slice(0, -1), x.slice(1, len(x)))).data.all())


def _find_changes(x: Vector) -> np.ndarray:
    """Return a mask of the elements of `x` that differ from their predecessor. It is true for the first."""
    return np.append(True, as_vector(operators.ne(x.slice(1, len(x)), x.slice(0, -1))).to_bool_mask())[: len(x)]


def _compute_ranks(
    groups: Groups,
    x: Vector,
    ascending: bool = True,
    group_num: int | None = None,
    ignore_n_a: bool = True,
    ties_method: str = "min",
    percent: bool = False,
    precision: int | None = None,
) -> Vector:
    if ties_method not in ("min", "max", "average", "first"):
        raise Error(f"tiesMethod must be min, max, average or first, not '{ties_method}'.")
    if group_num is not None and group_num < 1:
        raise Error(f"groupNum must be positive, not {group_num}.")
    skipped = x.find_nulls() if ignore_n_a else None
    keys = [Vector(INT, groups.codes), x]
    order = argsort_rows(keys, [True, ascending], [None, False if ignore_n_a else None])
    ordered, starts = x.take(order), _get_group_starts(groups)
    sorted_indices = np.arange(len(x)) - starts
    ranks = sorted_indices
    if ties_method != "first":
        is_new = _find_changes(ordered)
        if precision is not None:
            is_new[1:] &= ~(np.abs(np.diff(ordered.to_floats())) <= 10.0**-precision)
        firsts = np.flatnonzero(is_new | (sorted_indices == 0))
        lengths = np.diff(firsts, append=len(x))
        tie_offset = {"min": 0, "max": lengths - 1, "average": (lengths - 1) / 2}[ties_method]
        ranks = np.repeat(sorted_indices[firsts] + tie_offset, lengths)
    if group_num is not None or percent:
        sizes = groups.sizes if skipped is None else np.bincount(groups.codes[~skipped], minlength=groups.count)
        counts = np.maximum(np.repeat(sizes, groups.sizes), 1)
        if group_num is not None:
            bucket_size, remainder = np.divmod(
                counts, group_num
            )  # the first `remainder` buckets have one extra element
            ranks = np.maximum(
                ranks // (bucket_size + 1), np.where(bucket_size, (ranks - remainder) // np.maximum(bucket_size, 1), 0)
            )
            counts = np.minimum(counts, group_num)
        ranks = (ranks + 1) / counts if percent else ranks
    unsorted = np.empty(len(x), ranks.dtype)
    unsorted[order] = ranks
    return Vector.from_masked(DOUBLE if ranks.dtype.kind == "f" else INT, unsorted, skipped)


def _register_ranking(kernel: Callable[..., Vector]) -> Builtin:
    """Register `kernel` as a column-wise built-in that returns a vector for a dictionary."""
    apply_per_column = columnwise(kernel)

    @functools.wraps(apply_per_column)
    def compute_ranks(x: Value, *options: Value) -> Value:
        return apply_per_column(x.values() if isinstance(x, Dictionary) else x, *options)

    return builtin(compute_ranks)


@_register_ranking
def rank(
    x: Vector,
    ascending: bool = True,
    group_num: int | None = None,
    ignore_n_a: bool = True,
    ties_method: str = "min",
    percent: bool = False,
    precision: int | None = None,
) -> Vector:
    """Return the zero-based rank of each element of X, or its bucket among groupNum buckets of equal size."""
    single_group = Groups.from_offsets(np.array([0, len(x)]))
    return _compute_ranks(single_group, x, ascending, group_num, ignore_n_a, ties_method, percent, precision)


rank.register_grouped(_compute_ranks)


def _compute_dense_ranks(groups: Groups, x: Vector, ascending: bool, ignore_n_a: bool, percent: bool) -> Vector:
    values = group_rows([Vector(INT, groups.codes), x])  # numbered by first appearance, so each group stays contiguous
    distinct_groups = Groups.from_offsets(values.first.searchsorted(groups.offsets))
    return _compute_ranks(distinct_groups, x.take(values.first), ascending, None, ignore_n_a, percent=percent).take(
        values.codes
    )


@_register_ranking
def dense_rank(x: Vector, ascending: bool = True, ignore_n_a: bool = True, percent: bool = False) -> Vector:
    """Return the zero-based rank of each element of X among its distinct values."""
    return _compute_dense_ranks(Groups.from_offsets(np.array([0, len(x)])), x, ascending, ignore_n_a, percent)


dense_rank.register_grouped(_compute_dense_ranks)


@builtin
def segment(x: Vector, segment_offset: bool = True) -> Vector:
    """Return the start index of each element's run of equal values in X, or the run number if not segmentOffset."""
    return _label_segments(Groups.from_offsets(np.array([0, len(x)])), x, segment_offset)


@segment.register_grouped
def _label_segments(groups: Groups, x: Vector, segment_offset: bool) -> Vector:
    starts, changes = _get_group_starts(groups), _find_changes(x)
    changes[starts] = True
    numbers = changes.cumsum() - 1
    return Vector(INT, np.flatnonzero(changes)[numbers] - starts if segment_offset else numbers - numbers[starts])


@builtin
def distinct(x: Value) -> Vector:
    """Return the distinct values of X in order of first appearance."""
    items = x.values if isinstance(x, ArrayVector) else as_vector(x)
    if len(items) <= 500 and not (items.type.is_floating or items.is_encoded):  # typical of one group of a query
        return Vector(items.type, np.array(list(dict.fromkeys(items.data.tolist())), items.type.dtype))
    return items.take(group_rows([items]).first)


@builtin
def is_duplicated(x: Value, keep: int = DUPLICATE_POLICIES["FIRST"]) -> Vector:
    """Return whether each element or row of X is a duplicate, except the one named by keep (FIRST, LAST, NONE)."""
    groups = group_rows(_get_key_columns(x))
    rows = np.arange(len(groups.codes))
    if keep == DUPLICATE_POLICIES["NONE"]:
        return Vector(BOOL, groups.sizes[groups.codes] > 1)
    if keep not in (DUPLICATE_POLICIES["FIRST"], DUPLICATE_POLICIES["LAST"]):
        raise Error(f"keep must be FIRST, LAST or NONE, not {keep}.")
    retained_rows = groups.first if keep == DUPLICATE_POLICIES["FIRST"] else groups.order[groups.offsets[1:] - 1]
    return Vector(BOOL, retained_rows[groups.codes] != rows)


@is_duplicated.register_grouped
def _find_group_duplicates(groups: Groups, x: Value, keep: int) -> Value:
    return is_duplicated(Tuple([Vector(INT, groups.codes), x]), keep) if isinstance(x, Vector) else NotImplemented


@builtin
def groups(x: Vector, mode: str = "dict") -> Value:
    """Return the indices of each distinct value of X. mode is "dict", "table", "vector" or "tuple"."""
    grouping = group_rows([x])
    keys, rows = x.take(grouping.first), ArrayVector(Vector(INT, grouping.order), grouping.offsets)
    if mode == "dict":
        return Dictionary.from_columns(keys, Tuple(list(rows)))
    if mode not in ("table", "vector", "tuple"):
        raise Error(f"mode must be dict, table, vector or tuple, not '{mode}'.")
    order = argsort_rows([keys])
    rows = rows.take(order)
    if mode == "table":
        return Table.from_columns({"key": keys.take(order), "index": rows})
    return rows if mode == "vector" else Tuple(list(rows))


@builtin
def find(x: Value, y: Value) -> Value:
    """Return the first index in X of each element of Y, or -1. If X is a dictionary, return each key's value."""
    if isinstance(x, Dictionary):
        return index_value(x, y)
    if isinstance(x, Table):
        return operators.find_in_table(x, y)
    return apply_elementwise(
        lambda items: Vector(INT, factorize.find_items(as_vector(x), items)), y, accepts=accept_any_type
    )


def _search_sorted(x: Value, needles: Vector, side: Literal["left", "right"]) -> np.ndarray:
    haystack = x.row_labels if isinstance(x, Matrix) and x.indexed else as_vector(x)
    sorted_data, search_keys = (
        factorize.get_comparable_data(v) for v in factorize.make_comparable(as_vector(haystack), needles)
    )
    return np.searchsorted(sorted_data, search_keys, side)


@builtin
def asof(x: Value, y: Value) -> Value:
    """Return, for each element of Y, the index of the last element of the sorted X that is not greater, or -1."""
    return apply_elementwise(
        lambda items: Vector(INT, _search_sorted(x, items, "right") - 1), y, accepts=accept_any_type
    )


@builtin
def lower_bound(x: Value, y: Value) -> Value:
    """Return, for each element of Y, the index of the first element of the sorted X that is not smaller."""
    return apply_elementwise(lambda items: Vector(INT, _search_sorted(x, items, "left")), y, accepts=accept_any_type)


@builtin
def binsrch(x: Value, y: Value) -> Value:
    """Return the first index of each element of Y in the sorted X, or -1."""

    def find_first_indices(items: Vector) -> Vector:
        first = _search_sorted(x, items, "left")
        return Vector(INT, np.where(first < _search_sorted(x, items, "right"), first, -1))

    return apply_elementwise(find_first_indices, y, accepts=accept_any_type)
