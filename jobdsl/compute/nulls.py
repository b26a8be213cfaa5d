"""Null handling for NumPy arrays."""

from typing import Any

import numpy as np

from jobdsl.compute.threads import map_blocks

_NULLS = {np.dtype(type): type(np.iinfo(type).min) for type in (np.int8, np.int16, np.int32, np.int64)} | {
    np.dtype(type): type(np.nan) for type in (np.float32, np.float64)
}


def get_null_sentinel(values: np.ndarray) -> Any:
    return _NULLS[values.dtype]


def get_valid_mask(values: np.ndarray) -> np.ndarray:
    return ~np.isnan(values) if values.dtype.kind == "f" else values != get_null_sentinel(values)


def set_null_where(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
    return np.where(mask, get_null_sentinel(values), values) if mask.any() else values


def nullify_infinities(values: np.ndarray) -> np.ndarray:
    """Return `values` with infinities, the result of overflow, replaced by null."""
    return set_null_where(values, np.isinf(values)) if values.dtype.kind == "f" else values


def align_nulls(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the float arrays `x` and `y`, each set to null wherever either is null."""
    missing = np.isnan(x) | np.isnan(y)
    return set_null_where(x, missing), set_null_where(y, missing)


def widen_array(values: np.ndarray) -> np.ndarray:
    """Return `values` as int32, int64 or float64, the types that kernels are compiled for."""
    if values.dtype.kind == "f":
        return values.astype(np.float64, copy=False)
    return values if values.itemsize >= 4 else set_null_where(values.astype(np.int32), ~get_valid_mask(values))


def to_float64(values: np.ndarray) -> np.ndarray:
    if values.dtype.kind == "f":
        return widen_array(values)
    return set_null_where(values.astype(np.float64), ~get_valid_mask(values))


def to_sort_keys(values: np.ndarray) -> np.ndarray:
    """Return int64 keys that have the same order and the same nulls as `values`."""
    if values.dtype == np.int64:
        return values
    keys = np.empty(len(values), np.int64)

    def convert_block(block: slice) -> None:
        if values.dtype.kind == "f":  # Adding zero turns -0.0 into 0.0. The bits of negative floats sort in reverse.
            bits = np.add(values[block], 0.0, dtype=np.float64).view(np.int64)
            np.bitwise_xor(bits, (bits >> 63) & (2**63 - 1), out=keys[block])
        else:
            keys[block] = values[block]
        np.copyto(keys[block], get_null_sentinel(keys), where=~get_valid_mask(values[block]))

    map_blocks(convert_block, len(values))
    return keys
