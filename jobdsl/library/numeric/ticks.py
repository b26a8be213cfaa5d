"""Functions of tick data: bars by volume, turning points, running totals by category, and order books."""

from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.broadcasting import as_array_vector, columnwise, has_rows
from jobdsl.library.numeric.operands import require_choice, require_in_range, require_numeric, widen_vector
from jobdsl.values import (
    BOOL,
    INT,
    LONG,
    ArrayVector,
    Function,
    Partial,
    Table,
    Tuple,
    Value,
    Vector,
    as_column,
    as_vector,
    concat,
    to_text,
)
from jobdsl.values.registry import builtin
from jobdsl.values.sequences import compute_offsets

if TYPE_CHECKING:
    from scipy import signal
else:
    signal = import_lazily("scipy.signal")


@builtin
def volume_bar(x: Vector, interval: float, label: str = "seq") -> Vector:
    """Return the bar of each item of X. A bar ends when its sum reaches interval (if under 1, a fraction of sum(X))."""
    require_choice(("seq", "left", "right"), label, "label")
    if not interval:
        raise Error("interval must not be 0.")
    x = widen_vector(x)
    amounts = np.where(x.get_null_mask(), 0, x.data)
    size = amounts.dtype.type(amounts.sum() * interval).item() if 0 < interval < 1 else interval
    bars = []
    bar = total = 0
    for amount in amounts.tolist():
        bars.append(bar)
        total += amount
        is_complete = total >= size if interval > 0 else total <= size
        if is_complete:
            bar = bar + 1
            total = 0
    numbers = np.array(bars, np.int32)
    if label == "seq":
        return Vector(INT, numbers)
    return Vector(
        x.type, np.append(0, amounts.cumsum())[numbers.searchsorted(numbers, "left" if label == "left" else "right")]
    )


def _find_local_extrema(x: Value, sign: int, strict: bool) -> Value:
    def mark_extrema(column: Vector) -> Vector:
        if isinstance(x, Table) and column.type.dtype.kind == "O":
            return column
        flags = np.zeros(len(column), bool)
        flags[signal.find_peaks(sign * column.to_floats(), plateau_size=(1, 1 if strict else None))[0]] = True
        return Vector(BOOL, flags)

    return columnwise(every=True)(mark_extrema)(x)


@builtin
def is_peak(x: Value, strict: bool = True) -> Value:
    """Return whether each item of X is above both neighbours. Unless strict, a plateau's middle is also a peak."""
    return _find_local_extrema(x, 1, strict)


@builtin
def is_valley(x: Value, strict: bool = True) -> Value:
    """Return whether each item of X is below both neighbours. Unless strict, a plateau's middle is also a valley."""
    return _find_local_extrema(x, -1, strict)


@builtin
def dynamic_group_cumsum(
    cum_value: Vector, prev_cum_value: Vector, membership: Vector, prev_membership: Vector, group_count: int
) -> Tuple:
    """Return each category's running total as each row moves an order's amount from prevMembership to membership."""
    require_in_range(2, 8, group_count, "groupCount")
    if len({len(cum_value), len(prev_cum_value), len(membership), len(prev_membership)}) > 1:
        raise Error(
            f"cumValue, prevCumValue, membership and prevMembership must have the same length, not {len(cum_value)}, "
            f"{len(prev_cum_value)}, {len(membership)} and {len(prev_membership)}."
        )
    if not ((membership.to_floats() >= 0) & (membership.to_floats() < group_count)).all():
        raise Error(f"membership must be from 0 to {group_count - 1}, not {to_text(membership):.60}.")
    amounts = concat([widen_vector(cum_value), widen_vector(prev_cum_value)])
    new, old = np.where(amounts.get_null_mask(), 0, amounts.data).reshape(2, -1)
    changes = (
        new * (membership.data == category) - old * (prev_membership.data == category)
        for category in range(group_count)
    )
    return Tuple([Vector(amounts.type, change.cumsum()) for change in changes])


@builtin
def dynamic_group_cumcount(membership: Vector, prev_membership: Vector, group_count: int) -> Value:
    """Return the running count of orders in each of the groupCount categories, like `dynamicGroupCumsum`."""
    ones = Vector.full(LONG, len(membership), 1)
    return dynamic_group_cumsum.implementation(ones, ones, membership, prev_membership, group_count)


@builtin
def conditional_iterate(cond: Vector, true_value: Value, false_iter_func: Function) -> Vector:
    """Return trueValue where cond is true, and elsewhere the last item of falseIterFunc of the previous results."""
    results = as_vector(as_column(true_value, len(cond))).copy()
    if len(results) != len(cond):
        raise Error(f"trueValue must have the length of cond, {len(cond)}, not {len(results)}.")
    lookback = len(cond)
    start = 0
    if isinstance(false_iter_func, Partial) and isinstance(window := false_iter_func.fixed.get(1), int):
        lookback = window + 1  # earlier results are outside the window or the shift
    for row in np.flatnonzero(~cond.to_bool_mask()).tolist():
        history = results.take(np.arange(max(row - lookback, start), row))
        results.put(row, as_column(false_iter_func(history)).item(len(history) - 1) if row else None)
        if false_iter_func.name in ("ffill", "cumlastNot", "cumfirstNot"):
            start = row  # this result summarizes all the previous ones
    return results


@builtin
def row_align(left: Value, right: Value, how: str) -> Tuple:
    """Return each row's indices into the order books left and right for every price level, or -1 if absent.

    `how` is "bid" or "ask" to stop where either book ends, or "allBid" or "allAsk" to include all levels.
    """
    how = require_choice(("bid", "ask", "allbid", "allask"), how.lower(), "how")
    if not (has_rows(left) and has_rows(right) and len(left) == len(right)):
        raise Error("left and right must be array vectors or columnar tuples with the same number of rows.")
    books = [as_array_vector(left), as_array_vector(right)]
    lengths = np.concatenate([book.get_lengths() for book in books])
    row_ids = np.repeat(np.arange(len(lengths)), lengths)  # the left rows, then the right ones
    indices = np.arange(len(row_ids)) - compute_offsets(lengths)[row_ids]
    prices = require_numeric(concat([book.values for book in books])).to_floats() * (-1 if how.endswith("bid") else 1)
    if ((np.diff(prices) <= 0) & (indices[1:] > 0)).any():
        raise Error(
            "The prices in each row of left and right must be strictly "
            f"{'descending' if how.endswith('bid') else 'ascending'}, because how is '{how}'."
        )
    sides, rows = np.divmod(row_ids, len(left) or 1)
    last_prices = np.full(len(lengths), np.nan)
    np.fmax.at(last_prices, row_ids, prices)
    selected = np.flatnonzero(
        prices <= (np.inf if how.startswith("all") else np.fmin(*last_prices.reshape(2, -1))[rows])
    )
    selected = selected[np.lexsort((prices[selected], rows[selected]))]
    is_new = (np.diff(rows[selected], prepend=-1) != 0) | (np.diff(prices[selected], prepend=np.nan) != 0)
    aligned_indices = np.full((2, np.count_nonzero(is_new)), -1)
    aligned_indices[sides[selected], is_new.cumsum() - 1] = indices[selected]
    offsets = compute_offsets(np.bincount(rows[selected][is_new], minlength=len(left)))
    results = [ArrayVector(Vector(INT, positions), offsets) for positions in aligned_indices]
    return Tuple([Tuple(list(result), columnar=True) if isinstance(left, Tuple) else result for result in results])
