"""Row lookup by key and time, and aggregation over row ranges, for `aj`, `wj` and `interval`."""

import contextlib
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence

import numpy as np

from jobdsl.compute.searching import find_first_after
from jobdsl.compute.sorting import argsort_within_buckets, sort_with_indices
from jobdsl.compute.take import take_or_fill
from jobdsl.compute.threads import map_blocks
from jobdsl.compute.windows import Ranges
from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator, to_condition_mask
from jobdsl.query.execute.aggregates import AggregateCall
from jobdsl.query.execute.streams import concat_batches
from jobdsl.query.expressions import compute_structural_key
from jobdsl.query.group_evaluation import GroupEvaluator
from jobdsl.query.plan.aggregation import Aggregation, RequiresRowsError
from jobdsl.query.projection import SelectItem, project_batch, project_cells
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import LONG, MONTH, ArrayVector, Column, Duration, Groups, Tuple, Type, Value, Vector, as_vector
from jobdsl.values.arguments import as_int
from jobdsl.values.operators import add
from jobdsl.values.sequences import compute_offsets, expand_ranges

_MAX_COPIED_ROWS = 2_000_000  # windows may overlap, so their rows are copied in bounded chunks


class TimeIndex:
    """An index of rows sorted by group and then by int64 time. A position is an index into `order`.

    An empty sentinel group follows the last one, for searches that must not match.
    """

    def __init__(self, groups: Groups, times: np.ndarray) -> None:
        self.times = groups.permute(times)
        self.order = groups.order
        self.offsets = np.append(groups.offsets, len(times))
        descents = np.flatnonzero(self.times[1:] < self.times[:-1]) + 1
        if len(descents) >= groups.count or not np.isin(descents, self.offsets).all():
            self.order = argsort_within_buckets(groups, times)
            self.times = take_or_fill(times, self.order)

    def find_after(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the position of the first row of group `codes[i]` later than `times[i]`, or else the group's end."""
        return find_first_after(self.times, self.offsets, codes, times)

    def find_latest(self, codes: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the last row of group `codes[i]` at or before `times[i]`, or -1."""
        positions = self.find_after(codes, times)

        def move_to_previous_row(block: slice) -> None:
            positions[block] = np.where(positions[block] > self.offsets.take(codes[block]), positions[block], 0) - 1

        map_blocks(move_to_previous_row, len(positions))
        return take_or_fill(self.order, positions, -1)


def evaluate_windows(
    items: Sequence[SelectItem],
    rows: Batch,
    starts: np.ndarray,
    stops: np.ndarray,
    scope: QueryScope,
    count_columns: Collection[int] = (),
) -> Batch:
    """Evaluate `items` on each window `rows[starts[i]:stops[i]]` and return one row per window.

    An empty window produces null, or 0 in the columns whose indices are in `count_columns`.
    """
    occupied = np.flatnonzero(stops > starts)
    if (starts[1:] < starts[:-1]).any():
        occupied = take_or_fill(occupied, sort_with_indices(take_or_fill(starts, occupied).astype(np.int64))[1])
    result_indices = np.full(len(starts), -1, np.int32)
    result_indices[occupied] = np.arange(len(occupied), dtype=np.int32)
    windows = Ranges(take_or_fill(starts, occupied), take_or_fill(stops, occupied))
    result = None
    with contextlib.suppress(RequiresRowsError):
        result = _aggregate_windows(items, rows, windows, scope)
    result = result or concat_batches(_evaluate_window_copies(items, rows, windows, scope))
    columns = [_pack_cells(column).take(result_indices) for column in result.columns]
    for column_index in count_columns:
        columns[column_index].put(np.flatnonzero(result_indices < 0), 0)
    return Batch(result.schema, len(starts), columns.__getitem__)


def _aggregate_windows(items: Sequence[SelectItem], rows: Batch, windows: Ranges, scope: QueryScope) -> Batch:
    aggregation = Aggregation([], rows, scope)
    items = aggregation.rewrite_items(items)
    evaluator = Evaluator(rows, scope)
    results = [AggregateCall(node, evaluator).aggregate_frames(windows) for node in aggregation.calls]
    columns = [result for result in results if result is not None]
    if not columns or len(columns) < len(results):
        raise RequiresRowsError
    return project_batch(items, Batch.from_columns(aggregation.names, columns), scope)


def _evaluate_window_copies(
    items: Sequence[SelectItem], rows: Batch, windows: Ranges, scope: QueryScope
) -> Iterator[Batch]:
    split_indices = np.flatnonzero(np.diff(np.cumsum(windows.sizes) // _MAX_COPIED_ROWS)) + 1
    for starts, sizes in zip(
        np.split(windows.starts, split_indices), np.split(windows.sizes, split_indices), strict=True
    ):
        groups = Groups.from_offsets(compute_offsets(sizes))
        yield project_cells(items, GroupEvaluator(rows.take(expand_ranges(starts, sizes)), groups, scope))


def _pack_cells(column: Column) -> Column:
    """Convert `column` to an array vector if it is a tuple of non-text vectors."""
    if isinstance(column, Tuple) and len(column) and all(isinstance(cell, Vector) for cell in column):
        element = as_vector(column.item(0)).type
        return column if element.is_text else ArrayVector.from_rows(element, column)
    return column


def shift_times(times: Vector, shift: Value) -> Vector:
    """Add the number or duration `shift` to `times`, without wrapping at midnight or overflowing their type."""
    uses_integer_units = times.type.is_time_of_day or (times.type.is_integral and type(shift) is int)
    if uses_integer_units:
        times, shift = Vector.from_masked(LONG, times.data, times.find_nulls()), to_unit_count(shift, times.type)
    return as_vector(add(times, shift))


def to_unit_count(length: Value, type: Type) -> int:
    """Return `length` as a count of the unit of `type`. Raise `Error` if it is not an exact multiple."""
    if not isinstance(length, Duration):
        return as_int(length, "A time span")
    if type is MONTH and length.unit in ("y", "M"):
        return length.count * (12 if length.unit == "y" else 1)
    if length.nanos is None or not type.nanos or length.nanos % type.nanos:
        raise Error(f"The duration {length} is not a multiple of the unit of type {type}.")
    return length.nanos // type.nanos


def project_windows(
    items: Sequence[SelectItem],
    having: n.Node | None,
    rows: Batch,
    keys: dict[Hashable, Column],
    evaluate: Callable[[n.Node], Column],
) -> Batch:
    """Evaluate `items` and `having` per window.

    `keys` maps structural keys to the windows' key columns, and `evaluate` computes any other expression.
    """

    def evaluate_column(node: n.Node) -> Column:
        key = compute_structural_key(node, rows)
        return keys[key] if key in keys else evaluate(node)

    if multiple_names := [item.names for item in items if len(item.names) > 1]:
        raise Error(f"With interval or cgroup by, an item takes one name, not {', '.join(multiple_names[0])}.")
    result = Batch.from_columns([item.names[0] for item in items], [evaluate_column(item.node) for item in items])
    return (
        result
        if having is None
        else result.select_rows(np.flatnonzero(to_condition_mask(evaluate_column(having), having)))
    )
