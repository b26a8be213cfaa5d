"""Serializes the items of a `map`, within the limits of the queue and of one request."""

from collections.abc import Iterable
from operator import length_hint
from typing import Any

from jobdsl.errors import Error
from jobdsl.ipc.protocol import MAX_MESSAGE_BYTES
from jobdsl.scheduling.records import MAX_ACTIVE_RUNS
from jobdsl.serialization import pack


def pack_map_items(items: Iterable[Any]) -> list[tuple[bytes, ...]]:
    """Return the packed arguments of one call for each of `items`.

    Raise `Error` as soon as a limit is exceeded, so that a huge or endless iterable is never held in memory.
    """
    try:
        _check_item_count(length_hint(items))
    except OverflowError:
        _check_item_count(MAX_ACTIVE_RUNS + 1)
    calls: list[tuple[bytes, ...]] = []
    total_bytes = 0
    for item in items:
        calls.append((packed := pack(item),))
        _check_item_count(len(calls))
        total_bytes += len(packed)
        if total_bytes > MAX_MESSAGE_BYTES:
            raise Error(
                f"The first {len(calls):,} items of the map exceed the limit of {MAX_MESSAGE_BYTES // 2**20} MB. "
                "Let the job load large data from a file or a stored table."
            )
    return calls


def _check_item_count(item_count: int) -> None:
    if item_count > MAX_ACTIVE_RUNS:
        raise Error(f"The queue holds at most {MAX_ACTIVE_RUNS:,} runs, and the map has more items than that.")
