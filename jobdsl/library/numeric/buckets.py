"""Hash buckets, bins, histograms and quantiles."""

import struct
from typing import TYPE_CHECKING, Literal, cast

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import aggregating, elementwise
from jobdsl.library.numeric.operands import make_double_vector, require_choice, require_in_range, require_numeric
from jobdsl.values import (
    INT,
    Dictionary,
    Pair,
    Value,
    Vector,
    argsort_rows,
    as_vector,
    check_size,
    concat,
    get_form,
    group_rows,
    is_null,
    to_text,
)
from jobdsl.values.arguments import as_int, make_argument_error, require_at_least
from jobdsl.values.operators import lt, sub
from jobdsl.values.registry import builtin
from jobdsl.values.scalars import INT_MAX

if TYPE_CHECKING:
    from scipy import stats
else:
    stats = import_lazily("scipy.stats")


@builtin
@elementwise(every=True)
def hash_bucket(x: Vector, buckets: int) -> Vector:
    """Return the zero-based hash bucket of each value of X, or -1 for null."""
    require_in_range(1, INT_MAX, buckets, "buckets")
    if x.type.is_floating:
        raise Error(f"{x.type} values cannot be hashed: X must not be floating-point.")
    if x.type.dtype.kind == "O":
        codes, strings = x.dictionary_encode()
        hashes = np.array([_hash_murmur2(text.encode()) for text in strings], np.uint32).take(codes)
    else:
        hashes = x.data.astype(np.uint64 if x.data.itemsize == 8 else np.uint32)
    return Vector(INT, np.where(x.get_null_mask(), -1, (hashes % buckets).astype(np.int32)))


def _hash_murmur2(key: bytes) -> int:
    """Return Austin Appleby's 32-bit MurmurHash2 of `key`, with a seed of 0."""

    def multiply(number: int) -> int:
        return number * 0x5BD1E995 & 0xFFFFFFFF

    state = len(key)
    aligned_length = len(key) // 4 * 4
    for (word,) in struct.iter_unpack("<I", key[:aligned_length]):
        word = multiply(word)
        state = multiply(state) ^ multiply(word ^ word >> 24)
    if key[aligned_length:]:
        state = multiply(state ^ int.from_bytes(key[aligned_length:], "little"))
    state = multiply(state ^ state >> 13)
    return state ^ state >> 15


@builtin
def cut_points(x: Vector, bin_num: int, freq: Vector | None = None) -> Vector:
    """Return the edges of binNum equal-frequency bins of X. Each bin includes only its lower edge."""
    check_size(require_at_least(1, bin_num, "binNum"))
    if freq is not None and (len(freq) != len(x) or not (freq.to_floats() >= 0).all()):
        raise Error(
            f"freq must have a non-negative frequency for each of the {len(x)} items of X, not {to_text(freq):.60}."
        )
    rows = argsort_rows([x])[np.count_nonzero(x.get_null_mask()) :]
    groups = group_rows([x.take(rows)])
    if groups.count < bin_num:
        raise Error(f"binNum must be at most the number of distinct values in X, {groups.count}, not {bin_num}.")
    weights = groups.sizes if freq is None else np.bincount(groups.codes, freq.to_floats()[rows])
    bins = np.arange(bin_num)
    edges = np.searchsorted(np.cumsum(weights) - weights, bins * weights.sum() / bin_num)
    edges = bins + np.minimum(np.maximum.accumulate(edges - bins), groups.count - bin_num)  # No bin may be empty.
    return concat([x.take(rows[groups.first[edges]]), _get_successor(x.take(rows[-1:]))])


def _get_successor(x: Vector) -> Vector:
    if x.type.is_text:
        return Vector(x.type, np.array([text[:-1] + chr(ord(text[-1]) + 1) for text in x.data], object))
    return Vector(x.type, np.nextafter(x.data, np.inf) if x.type.is_floating else x.data + 1)


@builtin
def bucket(vector: Vector, data_range: Value, bucket_num: int, include_outbound: bool = False) -> Vector:
    """Return each item's bucket, of bucketNum equal ones in dataRange. Outliers are null unless includeOutbound."""
    if not isinstance(data_range, Pair) or not lt(data_range.first, data_range.second) or is_null(data_range.first):
        raise make_argument_error(data_range, "dataRange", "an ascending pair")
    low, high = data_range
    width = as_vector(sub(high, low)).to_floats()
    indices = np.floor(
        as_vector(sub(vector, low)).to_floats() * require_in_range(1, INT_MAX - 2, bucket_num, "bucketNum") / width
    )
    if include_outbound:
        return Vector.from_floats(INT, np.clip(indices, -1, bucket_num) + 1)
    return Vector.from_floats(INT, np.where((indices >= 0) & (indices < bucket_num), indices, np.nan))


@builtin
def bucket_count(vector: Vector, data_range: Value, bucket_num: int, include_outbound: bool = False) -> Vector:
    """Return the number of items of vector that `bucket` assigns to each of the bucketNum buckets of dataRange."""
    indices = as_vector(bucket(vector, data_range, bucket_num, include_outbound)).data
    return Vector(
        INT, np.bincount(indices[indices >= 0], minlength=check_size(bucket_num + (2 if include_outbound else 0)))
    )


@builtin
@elementwise
def digitize(x: Vector, bins: Vector, right: bool = False) -> Vector:
    """Return the bin of each value of X for monotonic edges bins. A bin includes its lower edge (upper if right)."""
    steps = np.diff(require_numeric(bins).to_floats())
    if bins.has_nulls or not ((steps >= 0).all() or (steps <= 0).all()):
        raise Error(f"bins must be in ascending or descending order, and have no nulls, not {to_text(bins):.60}.")
    return Vector.from_masked(INT, np.digitize(require_numeric(x).data, bins.data, right), x.find_nulls())


@builtin
def quantile_series(x: Vector, q: Vector, interpolation: str = "linear") -> Vector:
    """Return the quantiles q of X, each from 0 to 1."""
    require_choice(("linear", "lower", "higher", "nearest", "midpoint"), interpolation, "interpolation")
    quantiles = [require_in_range(0, 1, share, "q") for share in require_numeric(q).to_floats()]
    values = get_non_null_floats(x)
    if not len(values):
        return make_double_vector(np.full(len(q), np.nan))
    return make_double_vector(np.quantile(values, quantiles, method=interpolation))  # type: ignore[call-overload]


@builtin
def qcut(x: Vector, q: Value, labels: Vector | None = None, drop_duplicates: bool = False) -> Vector:
    """Return the bin of each value of X, among q equal-frequency bins or the bins between the quantiles q."""
    quantiles = (
        q
        if get_form(q)
        else make_double_vector(np.linspace(0, 1, check_size(require_at_least(1, as_int(q, "q"), "q")) + 1))
    )
    edges = as_vector(quantile_series(x, quantiles)).data
    if len(edges) < 2 or (np.diff(edges) < 0).any():
        raise Error(f"q must have at least two quantiles, in ascending order, not {to_text(q):.60}.")
    if (np.diff(edges) == 0).any():
        if not drop_duplicates:
            raise Error("Some bins have the same edges. Pass dropDuplicates=true to merge them.")
        edges = np.unique(edges)
    if labels is not None and len(labels) != max(len(edges) - 1, 1):
        raise Error(f"labels must have one item for each of the {len(edges) - 1} bins, not {len(labels)}.")
    values = x.to_floats()
    bins = Vector.from_masked(
        INT, np.maximum(edges.searchsorted(values), 1) - 1, ~((values >= edges[0]) & (values <= edges[-1]))
    )
    return bins if labels is None else labels.take(bins.data)


def _is_strictly_ascending(edges: Vector) -> bool:
    return len(edges) > 1 and bool((np.diff(require_numeric(edges).to_floats()) > 0).all())


@builtin
def histogram(
    x: Vector, bins: Value = 10, range: Vector | None = None, density: bool = False, weights: Vector | None = None
) -> Dictionary:
    """Return the histogram of X as the counts `H` and the `edges`. bins is a bin count or a vector of edges."""
    values = require_numeric(x).to_floats()
    if range is not None and (len(range) != 2 or not _is_strictly_ascending(range)):
        raise Error(f"range must have a lower and an upper bound, in ascending order, not {to_text(range):.60}.")
    if get_form(bins) and not _is_strictly_ascending(as_vector(bins)):
        raise Error(f"bins must be a count, or at least two edges in ascending order, not {to_text(bins):.60}.")
    if weights is not None and len(weights) != len(x):
        raise Error(f"weights must have the length of X, {len(x)}, not {len(weights)}.")
    bounds = None if range is None else (float(range.to_floats()[0]), float(range.to_floats()[1]))
    is_in_range = ~np.isnan(values) if bounds is None else (values >= bounds[0]) & (values <= bounds[1])
    bin_spec = (
        as_vector(bins).to_floats() if get_form(bins) else check_size(require_at_least(1, as_int(bins, "bins"), "bins"))
    )
    selected_weights = None if weights is None else np.nan_to_num(require_numeric(weights).to_floats())[is_in_range]
    counts, edges = np.histogram(values[is_in_range], bin_spec, bounds, density, selected_weights)  # type: ignore[call-overload]
    return Dictionary.from_fields(
        {
            "H": make_double_vector(counts) if counts.dtype.kind == "f" else Vector(INT, counts),
            "edges": make_double_vector(edges),
        }
    )


@builtin
@aggregating
def percentile_rank(x: Vector, score: float, method: str = "excel") -> Value:
    """Return the percentile rank (0 to 100) of score in X. method is "excel", "rank", "strict", "weak" or "mean"."""
    require_choice(("excel", "rank", "strict", "weak", "mean"), method, "method")
    values = np.sort(get_non_null_floats(x))
    if not len(values):
        return np.nan
    if method != "excel":
        kind = cast(Literal["rank", "strict", "weak", "mean"], method)
        return float(stats.percentileofscore(values, score, kind))
    distinct, below, counts = np.unique(values, return_index=True, return_counts=True)
    percents = 100 * below / np.maximum(len(values) - counts, 1)
    return float(np.interp(score, distinct, percents, left=np.nan, right=np.nan))


def get_non_null_floats(x: Vector) -> np.ndarray:
    """Return the non-null numbers in `x` as a float array."""
    return require_numeric(x).to_floats()[~x.get_null_mask()]
