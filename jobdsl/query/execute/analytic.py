"""The Over operator: SQL analytic functions, which return one value per row and preserve row order."""

from functools import cached_property

import numpy as np

from jobdsl.compute.nulls import to_sort_keys
from jobdsl.compute.segments import Segments
from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator, evaluate_constant
from jobdsl.query.execute.asof import evaluate_windows, shift_times
from jobdsl.query.execute.streams import Stream, execute_plan, map_groups_in_order
from jobdsl.query.execute.windows import ContextGroups
from jobdsl.query.expressions import get_builtin_name, resolve_callee
from jobdsl.query.inlining import inline_functions
from jobdsl.query.plan import nodes as p
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import BOOL, DOUBLE, INT, Column, Vector, as_column, as_vector
from jobdsl.values.arguments import as_int, require_at_least
from jobdsl.values.operators import ne, neg

_ARGUMENT_COUNTS = {
    "ntile": (1,),
    "lead": (1, 2, 3),
    "lag": (1, 2, 3),
    "first_value": (1,),
    "last_value": (1,),
    "nth_value": (2,),
}


@execute_plan.register
def execute_over(plan: p.Over, scope: QueryScope) -> Stream:
    def append_analytic_columns(batch: Batch) -> Batch:
        contexts_by_order: dict[tuple[n.Ordering, ...], ContextGroups] = {}
        for name, node in plan.functions.items():
            if node.order_by not in contexts_by_order:
                contexts_by_order[node.order_by] = ContextGroups(batch, plan.keys.nodes, node.order_by, scope)
            contexts = contexts_by_order[node.order_by]
            batch = batch.with_column(
                name, contexts.restore_order(_AnalyticEvaluator(node, contexts, scope).compute_column())
            )
        return batch

    return map_groups_in_order(execute_plan(plan.source, scope), plan.keys, append_analytic_columns, scope)


class _AnalyticEvaluator:
    """Evaluates one analytic function on rows sorted by partition and then by its `order by` clause."""

    def __init__(self, node: n.Over, contexts: ContextGroups, scope: QueryScope) -> None:
        self.node, self.scope, self.contexts = node, scope, contexts
        self.evaluate = Evaluator(contexts.batch, scope).evaluate_column
        self.partitions = partitions = Segments(contexts.groups.offsets)
        self.rows = np.arange(partitions.size, dtype=np.int32)
        self.partition_starts = partitions.row_starts

    @cached_property
    def partition_ends(self) -> np.ndarray:
        return self.partitions.repeat(self.partitions.ends)

    @cached_property
    def peers(self) -> Segments:
        """The runs of rows with equal `order by` keys."""
        is_new = self.rows == self.partition_starts
        for key in (as_vector(self.evaluate(ordering.key)) for ordering in self.node.order_by):
            is_new[1:] |= as_vector(ne(key.slice(1, len(key)), key.slice(0, -1))).to_bool_mask()
        return Segments(np.append(np.flatnonzero(is_new), len(is_new)))

    def compute_column(self) -> Column:
        call = self.node.call
        name = call.function.name if isinstance(call.function, n.FunctionName) else ""
        if name not in n.ANALYTIC_FUNCTIONS:
            return self._aggregate()
        if len(call.arguments) not in (counts := _ARGUMENT_COUNTS.get(name, (0,))):
            raise Error(f"{name} over takes {' or '.join(map(str, counts))} arguments, not {len(call.arguments)}.")
        if name.endswith("_value"):
            starts, stops = self._compute_frames()
            ordinal = require_at_least(1, self._evaluate_integer(1, "n"), "n") if name == "nth_value" else 1
            rows = stops - 1 if name == "last_value" else starts.astype(np.int64) + ordinal - 1
            return self.evaluate(call.arguments[0]).take(np.where((starts <= rows) & (rows < stops), rows, -1))
        return self._shift_rows(1 if name == "lead" else -1) if name in ("lead", "lag") else self._compute_rank(name)

    def _evaluate_integer(self, position: int, name: str) -> int:
        return as_int(evaluate_constant(self.node.call.arguments[position], self.scope), name)

    def _compute_rank(self, name: str) -> Vector:
        if name == "row_number":
            return Vector(INT, self.rows - self.partition_starts + 1)
        sizes = self.partition_ends - self.partition_starts
        if name == "ntile":
            # `remainder` tiles have one extra row
            tile_size, remainder = np.divmod(sizes, require_at_least(1, self._evaluate_integer(0, "n"), "n"))
            row_offsets = self.rows - self.partition_starts
            short_tile_index = np.where(tile_size, (row_offsets - remainder) // np.maximum(tile_size, 1), 0)
            return Vector(INT, np.maximum(row_offsets // (tile_size + 1), short_tile_index) + 1)
        if name == "dense_rank":
            peer_codes = self.peers.repeat(np.arange(len(self.peers)))
            return Vector(INT, peer_codes - peer_codes.take(self.partition_starts) + 1)
        if name == "cume_dist":
            return Vector(DOUBLE, (self.peers.repeat(self.peers.ends) - self.partition_starts) / sizes)
        preceding_count = self.peers.row_starts - self.partition_starts
        return (
            Vector(INT, preceding_count + 1)
            if name == "rank"
            else Vector(DOUBLE, preceding_count / np.maximum(sizes - 1, 1))
        )

    def _shift_rows(self, direction: int) -> Column:
        x, *rest = self.node.call.arguments
        offset = require_at_least(0, self._evaluate_integer(1, "offset"), "offset") if rest else 1
        rows = self.rows.astype(np.int64) + direction * offset
        is_inside = (self.partition_starts <= rows) & (rows < self.partition_ends)
        values = self.evaluate(x).take(np.where(is_inside, rows, -1))
        if not rest[1:]:
            return values
        return as_column(self.scope.choose(Vector(BOOL, is_inside), values, self.evaluate(rest[1])))

    def _aggregate(self) -> Column:
        call, evaluator = self.node.call, self.contexts.evaluator
        function = resolve_callee(call, self.scope)
        if function is None or not function.is_aggregate:
            raise Error(f"over needs an aggregate or one of {', '.join(n.ANALYTIC_FUNCTIONS)}.")
        item = SelectItem(inline_functions(call, self.scope), ("value",))
        if not (self.node.unit or self.node.order_by):
            return evaluator.to_row_column(evaluator.evaluate(item.node), call)
        count_columns = [0] if get_builtin_name(function) == "count" else []
        return evaluate_windows(
            [item], self.contexts.batch, *self._compute_frames(), self.scope, count_columns
        ).get_column(0)

    def _compute_frames(self) -> tuple[np.ndarray, np.ndarray]:
        node = self.node
        if not node.unit:
            return self.partition_starts, self.peers.repeat(self.peers.ends)
        starts = self.partition_starts if node.low is None else self._compute_frame_bound(node.low, is_stop=False)
        return starts, self.partition_ends if node.high is None else self._compute_frame_bound(node.high, is_stop=True)

    def _compute_frame_bound(self, bound: n.Node, is_stop: bool) -> np.ndarray:
        offset = evaluate_constant(bound, self.scope)
        if self.node.unit == "rows":
            return np.clip(
                self.rows.astype(np.int64) + as_int(offset, "A rows frame bound") + is_stop,
                self.partition_starts,
                self.partition_ends,
            )
        peers = self.peers.repeat(self.peers.ends if is_stop else self.peers.starts)
        if isinstance(offset, int) and not offset:
            return peers
        orderings = self.node.order_by
        key = as_vector(self.evaluate(orderings[0].key)) if len(orderings) == 1 else None
        if key is None or not (key.type.is_integral or key.type.is_temporal):
            raise Error("A range frame with an offset requires exactly one integral or temporal order by key.")
        is_ascending = orderings[0].ascending
        is_null = key.get_null_mask()
        times, limits = (
            to_sort_keys(key.data),
            to_sort_keys(shift_times(key, offset if is_ascending else neg(offset)).data),
        )
        times, limits = (times, limits) if is_ascending else (-times, -limits)
        nulls_first = is_ascending if orderings[0].nulls_first is None else orderings[0].nulls_first
        times = times if nulls_first else np.where(is_null, np.iinfo(np.int64).max, times)
        return np.where(is_null, peers, self.partitions.search(times, limits - (not is_stop)))
