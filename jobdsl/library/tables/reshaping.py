"""Tables derived by selecting or repeating rows, or by one-hot encoding a column."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.values import (
    BOOL,
    INT,
    Column,
    Table,
    Tuple,
    Value,
    Vector,
    as_column,
    as_vector,
    cast,
    check_size,
    format_vector,
    group_rows,
    is_scalar,
)
from jobdsl.values.arguments import as_strings, require_at_least
from jobdsl.values.factorize import find_rows
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import expand_ranges


@builtin
def one_hot(obj: Table, encoding_columns: list[str]) -> Table:
    """Return a boolean column for each distinct value in encodingColumns, followed by the other columns of obj."""
    table = obj.load()
    encoded = table.select(encoding_columns)
    names, columns = [], []
    for name, column in zip(encoded.names, encoded.columns, strict=True):
        groups = group_rows([column])
        check_size(groups.count * len(table), 1)
        values = as_vector(column.take(groups.first))
        names += [f"{name}_{text}" for text in format_vector(cast(values, INT) if values.type is BOOL else values)]
        columns += [Vector(BOOL, groups.codes == code) for code in range(groups.count)]
    others = table.select(name for name in table.names if name not in encoded.names)
    return Table([*names, *others.names], [*columns, *others.columns])


@builtin
def slice_by_key(table: Table, row_keys: Value, col_names: Value = None, preserve_order: bool = False) -> Value:
    """Return the rows of a keyed table whose leading keys equal rowKeys. A scalar colNames returns a vector."""
    if not table.keys:
        raise Error("table must be a keyed or indexed table, but has no key columns.")
    lookup_keys = list(row_keys) if isinstance(row_keys, Tuple) and len(table.keys) > 1 else [row_keys]
    if len(lookup_keys) > len(table.keys):
        raise Error(f"The table has {len(table.keys)} key columns, but there are values for {len(lookup_keys)}.")
    size = max((len(keys) for keys in lookup_keys if isinstance(keys, Column)), default=1)
    table = table.load()
    key_indices = find_rows(
        [as_column(keys, size) for keys in lookup_keys], table.select(table.keys[: len(lookup_keys)]).columns
    )
    rows = np.flatnonzero(key_indices >= 0)
    if col_names is not None:
        table = table.select(as_strings(col_names, "colNames"))
    selected = table.take(rows[np.argsort(key_indices[rows], kind="stable")] if preserve_order else rows)
    return selected.columns[0] if col_names is not None and is_scalar(col_names) else selected


@builtin
def rolling_panel(x: Table, window: int, grouping_col: list[str] | None = None) -> Table:
    """Concatenate every window of consecutive rows of X within each group, numbered in the column panelNumber."""
    table = x.load()
    groups = group_rows(table.select(grouping_col).columns if grouping_col else [Vector.full(INT, len(table), 0)])
    starts = expand_ranges(groups.offsets[:-1], np.maximum(groups.sizes - require_at_least(1, window, "window") + 1, 0))
    panels = table.take(groups.order[expand_ranges(starts, np.full(len(starts), window))])
    return Table([*panels.names, "panelNumber"], [*panels.columns, Vector(INT, np.arange(len(panels)) // window)])
