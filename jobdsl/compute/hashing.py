"""A hash table that assigns codes to distinct int64 keys, for grouping and joins."""

from typing import Any

import numpy as np

from jobdsl.compute.jit import Kernel, register_jitable
from jobdsl.compute.partitioning import MAX_LOCAL_ROWS, Partition, partition_by_range
from jobdsl.compute.threads import map_blocks, map_chunks

_GOLDEN_RATIO_MULTIPLIER = np.int64(0x9E3779B97F4A7C15 - 2**64)


@register_jitable
def _hash_keys(keys: Any) -> Any:
    return ((keys ^ (keys >> 32)) * _GOLDEN_RATIO_MULTIPLIER) >> 32


@register_jitable
def _find_slot(table: np.ndarray, key: Any) -> Any:
    """Return the slot that holds `key`, or else the free slot for it. A slot stores a key and its code plus 1."""
    mask = len(table) - 1
    slot = _hash_keys(key) & mask
    while table[np.uint64(slot), 1] and table[np.uint64(slot), 0] != key:
        slot = (slot + 1) & mask
    return np.uint64(slot)


@Kernel
def _insert(keys: np.ndarray, table: np.ndarray, max_keys: int, codes: np.ndarray) -> int:
    count = 0
    for row in range(len(keys)):
        slot = _find_slot(table, keys[row])
        if not table[slot, 1]:
            count += 1
            if count > max_keys:
                break
            table[slot, 0], table[slot, 1] = keys[row], count
        codes[row] = table[slot, 1] - 1
    return count


@Kernel
def _probe(keys: np.ndarray, table: np.ndarray, missing_code: int, codes: np.ndarray) -> None:
    for row in range(len(keys)):
        number = table[_find_slot(table, keys[row]), 1]
        codes[row] = number - 1 if number else missing_code


class HashTable:
    """`codes` numbers the distinct `keys` from 0. It is valid only if `is_complete`: there are at most `max_keys`."""

    def __init__(self, keys: np.ndarray, max_keys: int) -> None:
        max_keys = min(max_keys, len(keys))
        self._table = np.zeros((1 << (max_keys + max_keys // 2 + 1).bit_length(), 2), np.int64)
        partition = self._partition_by_slot(keys)
        codes = np.empty(len(keys), np.int32)
        self.count = _insert(partition.permute(keys) if partition else keys, self._table, max_keys, codes)
        self.codes = partition.unpermute(codes) if partition else codes
        self.is_complete = self.count <= max_keys

    def look_up_codes(self, keys: np.ndarray) -> np.ndarray:
        """Return the code of each of `keys`, or `count` for a key that is not in the table."""
        partition = self._partition_by_slot(keys)
        codes = np.empty(len(keys), np.int32)
        keys = partition.permute(keys) if partition else keys
        map_chunks(lambda part: _probe(keys[part], self._table, self.count, codes[part]), len(keys))
        return partition.unpermute(codes) if partition else codes

    def _partition_by_slot(self, keys: np.ndarray) -> Partition | None:
        """Partition `keys` by slot range for memory locality. Return None if they or the table are small."""
        if min(len(keys), self._table.size) <= MAX_LOCAL_ROWS:
            return None
        slots = np.empty(len(keys), np.int32)
        mask = len(self._table) - 1
        map_blocks(lambda at: np.bitwise_and(_hash_keys(keys[at]), mask, out=slots[at], casting="unsafe"), len(keys))
        return partition_by_range(slots, len(self._table))
