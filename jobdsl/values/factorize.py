"""Grouping, sorting and matching of rows. Each first encodes the keys as integers."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from jobdsl.compute.hashing import HashTable
from jobdsl.compute.nulls import to_sort_keys, widen_array
from jobdsl.compute.sorting import argsort_within_buckets, sort_with_indices
from jobdsl.compute.take import find_true_rows, scatter_items, take_or_fill
from jobdsl.compute.threads import map_blocks, map_chunks
from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values.base import Column
from jobdsl.values.casts import as_vector, cast, convert
from jobdsl.values.groups import ContiguousGroups, Groups, SortedGroups
from jobdsl.values.types import DOUBLE, FLOAT, LONG, STRING, Type, find_common_type
from jobdsl.values.vectors import MIN_ARROW_LENGTH, Vector

if TYPE_CHECKING:
    import pyarrow as pa
    from pyarrow import compute as pc
else:
    pa = import_lazily("pyarrow")
    pc = import_lazily("pyarrow.compute")

MAX_HASHED_KEYS = 2**16  # With more distinct keys the hash table outgrows the CPU cache, and sorting is faster.
_MAX_SPAN = 2**62


class _Digit(NamedTuple):
    """One key encoded as integers below `span`: `table[data]` if there is a `table`, or else `data - low`.

    If `has_outliers` is set, values out of range, such as nulls, are clipped to the nearer end.
    """

    data: np.ndarray
    span: int
    table: np.ndarray | None = None
    low: int = 0
    has_outliers: bool = False

    def get_codes(self, block: slice) -> np.ndarray:
        part = self.data[block]
        if self.has_outliers:
            part = part.clip(self.low, self.low + self.span - 1)
        if self.low:
            return np.subtract(part, self.low, dtype=np.int64 if self.span >= 2**31 else part.dtype)
        return part if self.table is None else self.table.take(part)


def _combine_digits(digits: Sequence[_Digit]) -> _Digit:
    """Combine `digits` into one mixed-radix integer, with the first as the most significant."""
    head = digits[0]
    span = math.prod(digit.span for digit in digits)
    dtype = np.int32 if span < 2**31 else np.int64
    if len(digits) == 1 and not (head.low or head.has_outliers) and head.data.dtype == dtype:
        return _Digit(head.data if head.table is None else take_or_fill(head.table, head.data), span)
    codes: np.ndarray = np.empty(len(head.data), dtype)

    def combine_block(block: slice) -> None:
        codes[block] = head.get_codes(block)
        for digit in digits[1:]:
            codes[block] *= digit.span
            codes[block] += digit.get_codes(block)

    map_blocks(combine_block, len(codes))
    return _Digit(codes, span)


def _is_dense(span: int, rows: int) -> bool:
    return span <= min(2 * rows + 1024, 2**31 - 1)


def _encode_offsets(x: Vector) -> _Digit | None:
    """Encode the integers of `x` as offsets from their minimum plus 1, with 0 for null.

    Return None if `x` does not hold integers or their range is too wide.
    """
    if x.type.dtype.kind != "i":
        return None
    data = widen_array(x.data)
    null, maximum = np.iinfo(data.dtype).min, np.iinfo(data.dtype).max

    def get_block_range(block: slice) -> tuple[int, int, bool]:
        part = data[block]
        has_nulls = (low := part.min()) == null
        return int(part.min(where=part != null, initial=maximum) if has_nulls else low), int(part.max()), has_nulls

    lows, highs, nulls = zip(*map_blocks(get_block_range, len(data)) or [(0, 0, False)], strict=True)
    low, high = min(lows), max(*highs, min(lows))
    low = 1 if 0 < low <= (high - low) // 8 else low  # Small positive integers are used as codes directly.
    return _Digit(data, high - low + 2, None, low - 1, any(nulls)) if high - low < _MAX_SPAN - 2 else None


def _rank_strings(strings: np.ndarray) -> np.ndarray | None:
    """Return the sort rank of each of the distinct `strings`, or None if they are already sorted."""
    if (strings[1:] > strings[:-1]).all():
        return None
    if len(strings) < MIN_ARROW_LENGTH:
        order = np.argsort(strings, kind="stable")
    else:
        order = pc.sort_indices(pa.array(strings, pa.large_string())).to_numpy().view(np.int64)
    return scatter_items(np.arange(len(strings), dtype=np.int32), order)


def _find_run_offsets(data: np.ndarray) -> np.ndarray:
    """Return the start of each run of equal values in `data`, followed by `len(data)`."""
    flags = np.ones(len(data) + 1, bool)
    map_blocks(lambda chunk: np.not_equal(data[1:][chunk], data[:-1][chunk], out=flags[1:-1][chunk]), len(data) - 1)
    return find_true_rows(flags)


def _group_by_rank(keys: np.ndarray, reserved: int = 0) -> Groups:
    """Group rows by the int64 `keys`, in ascending order. The first `reserved` groups stay empty."""
    table = HashTable(keys, MAX_HASHED_KEYS)
    if table.is_complete:
        _, order = sort_with_indices(take_or_fill(keys, Groups(table.codes, table.count).first))
        ranks = scatter_items(np.arange(reserved, reserved + table.count, dtype=np.int32), order)
        return Groups(take_or_fill(ranks, table.codes), reserved + table.count)
    ordered, order = sort_with_indices(keys)
    starts = _find_run_offsets(ordered)
    runs = ContiguousGroups(np.concatenate([np.zeros(reserved, np.int64), starts]) if reserved else starts)
    return SortedGroups(order, runs)


def _encode_key(x: Vector, in_order: bool = True) -> _Digit:
    """Encode `x` as a digit that is 0 only for null. The codes preserve sort order only if `in_order` is set."""
    if x.type.dtype.kind == "O":
        codes, strings = x.dictionary_encode()
        if len(strings) > 2 * len(codes) + 1:  # e.g. a few rows taken from a long column
            used, codes = np.unique(np.append(codes, 0), return_inverse=True)
            codes, strings = codes[:-1].astype(np.int32), strings.take(used)
        return _Digit(codes, len(strings), _rank_strings(strings) if in_order else None)
    if offset_digit := _encode_offsets(x):
        return offset_digit
    groups = _group_by_rank(to_sort_keys(x.data), reserved=int(not x.has_nulls))
    return _Digit(groups.codes, groups.count)


def _compact_digit(digit: _Digit) -> _Digit:
    groups = _group_by_rank(to_sort_keys(_combine_digits([digit]).data))
    return _Digit(groups.codes, groups.count)


def _combine_wide_digits(digits: Sequence[_Digit]) -> _Digit:
    """Combine `digits` as `_combine_digits` does, compacting them if together they would overflow 64 bits."""
    pending: list[_Digit] = []
    span = 1
    for digit in digits:
        if span * digit.span >= _MAX_SPAN:
            pending = [_compact_digit(_combine_digits(pending))]
            span = pending[0].span
            if digit.span >= 2**31:
                digit = _compact_digit(digit)
        pending.append(digit)
        span *= digit.span
    return _combine_digits(pending)


def _is_sorted(data: np.ndarray) -> bool:
    """Return whether `data` is sorted. A prefix is checked first, which rejects most unsorted data early."""
    return all((part[1:] >= part[:-1]).all() for part in (data[:1000], data))


def group_into_slots(columns: Sequence[Column], in_order: bool = True) -> Groups:
    """Group rows by equal keys in `columns`, treating null as a key. Any number of groups may be empty.

    The groups are in ascending key order if `in_order` is set.
    """
    keys = list(map(as_vector, columns))
    if not len(keys[0]):
        return Groups(np.empty(0, np.int32), 0)
    if len(keys) == 1 and keys[0].type.dtype.kind == "i" and _is_sorted(data := keys[0].data):  # common for times
        return ContiguousGroups(_find_run_offsets(data))
    if len(keys) == 1 and keys[0].type.is_floating:
        return _group_by_rank(to_sort_keys(keys[0].data))
    digits = [_encode_key(key, in_order) for key in keys]
    codes, span, *_ = _combine_wide_digits([_renumber_runs(digit) for digit in digits] if len(keys) > 1 else digits)
    return Groups(codes, span) if _is_dense(span, len(codes)) else _group_by_rank(to_sort_keys(codes))


def _renumber_runs(digit: _Digit) -> _Digit:
    """Renumber the runs of a sorted, sparse `digit`, such as bucketed times, to keep the combined key dense."""
    if digit.span < 1024 or digit.table is not None or not _is_sorted(digit.data):
        return digit
    runs = ContiguousGroups(_find_run_offsets(digit.data))
    return _Digit(runs.codes, runs.count)


def _renumber_groups(groups: Groups, selected: np.ndarray) -> Groups:
    """Return the groups listed in `selected`, in that order. They must include every non-empty group."""
    if len(selected) == groups.count and _is_sorted(selected):
        return groups
    numbers = np.empty(groups.count, np.int32)
    numbers[selected] = np.arange(len(selected))
    if isinstance(groups, ContiguousGroups):
        return ContiguousGroups(np.append(groups.offsets[selected], groups.offsets[-1]))
    result = Groups(take_or_fill(numbers, groups.codes), len(selected))
    result.sizes = take_or_fill(groups.sizes, selected)
    if "first" in vars(groups):
        result.first = take_or_fill(groups.first, selected)
    return result


def group_rows_sorted(columns: Sequence[Column]) -> Groups:
    """Group rows by equal keys in `columns`, in ascending key order and with no empty groups."""
    groups = group_into_slots(columns)
    return _renumber_groups(groups, np.flatnonzero(groups.sizes))


def group_rows(columns: Sequence[Column]) -> Groups:
    """Group rows by equal keys in `columns`, in order of first appearance, treating null as a key."""
    groups = group_into_slots(columns, in_order=False)
    occupied = np.flatnonzero(groups.sizes)
    return _renumber_groups(groups, take_or_fill(groups.codes, np.sort(take_or_fill(groups.first, occupied))))


def get_comparable_data(x: Vector) -> np.ndarray:
    """Return the data of `x` as an array that NumPy compares as a script does, with null smallest."""
    return np.fmax(x.data, -np.inf) if x.type.is_floating and x.has_nulls else x.data


def compute_order_codes(x: Vector) -> tuple[np.ndarray, int]:
    """Return integer codes that sort as `x` does, with 0 only for null, and their exclusive upper bound."""
    codes, span, *_ = _combine_digits([_encode_key(x)])
    return codes, span


def argsort_rows(
    columns: Sequence[Column],
    ascending: bool | Sequence[bool] = True,
    nulls_first: bool | Sequence[bool | None] | None = None,
) -> np.ndarray:
    """Return the row indices that stably sort `columns`. Null is smallest unless `nulls_first` overrides it."""
    rows = len(columns[0])
    if rows < 2:
        return np.arange(rows)
    directions = ascending if isinstance(ascending, Sequence) else [ascending] * len(columns)
    placements = nulls_first if isinstance(nulls_first, Sequence) else [nulls_first] * len(columns)
    *leading_keys, (last, is_ascending, first) = keys = list(
        zip(map(as_vector, columns), directions, placements, strict=True)
    )
    is_number = last.type.dtype.kind != "O" and (first in (None, is_ascending) or not last.has_nulls)
    if (
        is_number and is_ascending and _is_sorted(get_comparable_data(last))
    ):  # common for times; a stable sort preserves it
        return argsort_rows(columns[:-1], directions[:-1], placements[:-1]) if leading_keys else np.arange(rows)
    if not (is_number and last.type.is_floating):
        return sort_with_indices(to_sort_keys(_combine_wide_digits([_encode_sort_key(*key) for key in keys]).data))[1]
    float_keys = to_sort_keys(last.data) if is_ascending else ~to_sort_keys(last.data)
    if not leading_keys:
        return sort_with_indices(float_keys)[1]
    codes, span, *_ = _combine_wide_digits([_encode_sort_key(*key) for key in leading_keys])
    return argsort_within_buckets(
        Groups(codes, span) if _is_dense(span, rows) else _group_by_rank(to_sort_keys(codes)), float_keys
    )


def _encode_sort_key(x: Vector, is_ascending: bool, nulls_first: bool | None) -> _Digit:
    digit = _encode_key(x)
    if is_ascending and nulls_first is not False:
        return digit
    codes, span, *_ = _combine_digits([digit])
    if nulls_first not in (None, is_ascending):
        codes, span = np.where(codes == 0, span, codes), span + 1
    return _Digit(codes if is_ascending else span - 1 - codes, span)


def make_comparable(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Return `a` and `b` in one type, preserving their order. Dates of two different types become counts."""
    if a.type is not b.type and a.type.has_date and b.type.has_date and (finer := find_common_type(a.type, b.type)):
        return _rescale_saturating(finer, a), _rescale_saturating(finer, b)
    return convert_to_common_type(a, b)


def _rescale_saturating(finer: Type, timestamps: Vector) -> Vector:
    """Return `timestamps` as counts of the unit of `finer`. Values out of its range, such as 9999.12.31, saturate."""
    if timestamps.type is finer:
        return Vector(LONG, timestamps.data) if finer.dtype == LONG.dtype else cast(timestamps, LONG)
    factor, maximum = timestamps.type.nanos // finer.nanos, -LONG.null - 1
    counts = timestamps.data.astype(np.int64)
    counts = np.where(abs(counts) > maximum // factor, np.sign(counts) * maximum, counts * factor)
    return Vector.from_masked(LONG, counts, timestamps.find_nulls())


def convert_to_common_type(a: Vector, b: Vector) -> tuple[Vector, Vector]:
    """Convert `a` and `b` to their common type. Raise `Error` if there is none or an item is out of its range."""
    if a.type is b.type or (a.type.is_text and b.type.is_text):
        return a, b
    common = find_common_type(a.type, b.type)
    categories = {a.type.category, b.type.category}
    if common is FLOAT and categories == {"FLOATING", "INTEGRAL"}:
        common = DOUBLE  # unlike FLOAT, it distinguishes large integers
    elif categories == {"TEMPORAL", "INTEGRAL"}:
        common = LONG
    elif common is None and "LITERAL" in categories and {a.type.name, b.type.name} & {"CHAR", "UUID"}:
        return cast(a, STRING), cast(b, STRING)
    if common is None:
        raise Error(f"Cannot compare {a.type} with {b.type}.")
    return convert(a, common), convert(b, common)


def _hash_key_pair(build: np.ndarray, probe: np.ndarray) -> tuple[_Digit, _Digit]:
    table = HashTable(to_sort_keys(build), len(build))
    return _Digit(table.codes, table.count + 1), _Digit(table.look_up_codes(to_sort_keys(probe)), table.count + 1)


def _encode_string_pair(build: Vector, probe: Vector) -> tuple[_Digit, _Digit]:
    codes, strings = build.dictionary_encode()
    is_coded = probe.is_encoded and len(probe.dictionary_encode()[1]) <= len(probe)
    if is_coded and probe.dictionary_encode()[1] is strings:
        return _Digit(codes, len(strings)), _Digit(probe.dictionary_encode()[0], len(strings))
    search_keys = Vector(probe.type, probe.dictionary_encode()[1]) if is_coded else probe
    if len(strings) + len(search_keys) < MIN_ARROW_LENGTH:
        numbers = {text: number for number, text in enumerate(strings.tolist())}
        indices = np.array([numbers.get(text, len(strings)) for text in search_keys.data.tolist()], np.int32)
    else:
        value_set = pa.array(strings, pa.large_string())
        array = (
            search_keys.cache["arrow"] if "arrow" in search_keys.cache else pa.array(search_keys.data, value_set.type)
        )
        array = array.cast(value_set.type).fill_null("")
        indices = np.concatenate(
            map_chunks(
                lambda chunk: pc.index_in(array[chunk], value_set).fill_null(len(strings)).to_numpy(), len(array)
            )
        )
    probe_digit = (
        _Digit(probe.dictionary_encode()[0], len(strings) + 1, indices)
        if is_coded
        else _Digit(indices, len(strings) + 1)
    )
    return _Digit(codes, len(strings) + 1), probe_digit


def _encode_key_pair(build: Vector, probe: Vector) -> tuple[_Digit, _Digit]:
    """Encode `build` and `probe` as digits whose codes are equal exactly where the items are."""
    if build.type.dtype.kind == "O":
        return _encode_string_pair(build, probe)
    digit = _encode_offsets(build)
    if digit is None or digit.has_outliers or not _is_dense(digit.span, len(build) + len(probe)):
        return _hash_key_pair(build.data, probe.data)
    if digit.low + digit.span > np.iinfo(digit.data.dtype).max:
        return _hash_key_pair(build.data, probe.data)
    digit = digit._replace(span=digit.span + 1)  # Probe values out of range are clipped to an unused code.
    return digit, digit._replace(data=widen_array(probe.data), has_outliers=True)


def match_rows(build: Sequence[Column], probe: Sequence[Column]) -> tuple[Groups, np.ndarray]:
    """Group the `build` rows by key. Return the groups, and for each `probe` row its group, which may be empty."""
    pairs = [make_comparable(as_vector(a), as_vector(b, a.type)) for a, b in zip(build, probe, strict=True)]
    build_digit, probe_digit = (_combine_digits([digit]) for digit in _encode_key_pair(*pairs[0]))
    for pair in pairs[1:]:
        next_digits = _encode_key_pair(*pair)
        build_digit, probe_digit = (
            _combine_digits([build_digit, next_digits[0]]),
            _combine_digits([probe_digit, next_digits[1]]),
        )
        if not _is_dense(build_digit.span, len(build_digit.data) + len(probe_digit.data)):
            build_digit, probe_digit = _hash_key_pair(build_digit.data, probe_digit.data)
    return Groups(build_digit.data, build_digit.span), probe_digit.data


def find_rows(haystack: Sequence[Column], needles: Sequence[Column]) -> np.ndarray:
    """Return for each row of `needles` the index of the first equal row of `haystack`, or -1. Null equals null."""
    groups, codes = match_rows(haystack, needles)
    return take_or_fill(groups.first, codes)


def find_items(haystack: Column, needles: Column) -> np.ndarray:
    """Return for each item of `needles` the index of its first occurrence in `haystack`, or -1."""
    return find_rows([haystack], [needles])
