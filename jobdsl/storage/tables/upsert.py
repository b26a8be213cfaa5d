"""Merge new rows into a partition by key, for upsert! and for tables that keep one row per key."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobdsl.storage.tables.partitions import Key
from jobdsl.storage.tables.transactions import Transaction


def merge_rows(
    transaction: Transaction,
    key: Key,
    rows: pa.Table,
    columns: Sequence[str],
    keep_last: bool,
    ignore_null: bool = False,
    nulls_match: bool = True,
) -> pa.Table:
    """Append those of `rows` whose key in `columns` is new. With `keep_last`, any other replaces its first match.

    Unless `nulls_match` is set, a row with a null in its key is always new. Return `columns` of the replaced rows.
    """
    rows = rows.cast(transaction.snapshot.schema)
    stored = transaction.read(key, columns)
    stored_count = len(stored)
    firsts, lasts = _find_first_and_last(pa.concat_tables([stored, rows.select(columns)]), nulls_match)
    is_in_new_rows = lasts >= stored_count
    firsts, lasts = firsts[is_in_new_rows], lasts[is_in_new_rows]
    is_new = firsts >= stored_count
    new_rows = rows.take((lasts if keep_last else firsts)[is_new] - stored_count)
    if is_new.all() or not keep_last:
        transaction.append(key, new_rows)
        return stored[:0]
    stored_rows = transaction.read(key)
    sources = np.arange(stored_count)
    sources[firsts[~is_new]] = lasts[~is_new]
    updated = pa.concat_tables([stored_rows, rows]).take(sources)
    if ignore_null:
        coalesced = [pc.coalesce(*pair) for pair in zip(updated.columns, stored_rows.columns, strict=True)]
        updated = pa.Table.from_arrays(coalesced, schema=stored_rows.schema)
    transaction.replace(key, pa.concat_tables([updated, new_rows]))
    return stored.take(firsts[~is_new])


def _find_first_and_last(keys: pa.Table, nulls_match: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return the first and the last index of each distinct row of `keys`, in order of appearance."""
    positions = np.arange(len(keys))
    nulls = [column.is_null().to_numpy() for column in keys.columns if column.null_count and not nulls_match]
    # Renamed, because Arrow reads a dot in a name as a path.
    keys = keys.rename_columns([f"key{position}" for position in range(keys.num_columns)])
    if nulls:
        keys = keys.append_column("null_row", pa.array(np.where(np.logical_or.reduce(nulls), positions, -1)))
    numbered = keys.append_column("_row", pa.array(positions))
    bounds = numbered.group_by(keys.schema.names, use_threads=False).aggregate([("_row", "min"), ("_row", "max")])
    firsts, lasts = bounds["_row_min"].to_numpy(), bounds["_row_max"].to_numpy()
    order = np.argsort(firsts)
    return firsts[order], lasts[order]
