"""The operator of `cgroup by`: cumulative aggregates over groups, restarted for each `group by` key."""

import numpy as np

from jobdsl.compute.take import scatter_items
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator
from jobdsl.query.execute.aggregates import group_by_keys
from jobdsl.query.execute.asof import evaluate_windows, project_windows
from jobdsl.query.execute.sort import argsort_by_orderings
from jobdsl.query.execute.streams import Stream, execute_plan, partition_by_groups
from jobdsl.query.expressions import compute_structural_key
from jobdsl.query.plan.nodes import Cumulate
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import Column, Groups
from jobdsl.values.factorize import group_rows_sorted


@execute_plan.register
def execute_cumulate(plan: Cumulate, scope: QueryScope) -> Stream:
    return (
        _cumulate_batch(plan, batch, scope)
        for batch in partition_by_groups(execute_plan(plan.source, scope), plan.keys, scope)
    )


def _cumulate_batch(plan: Cumulate, batch: Batch, scope: QueryScope) -> Batch:
    nodes = [*plan.keys.nodes, *plan.steps]
    columns = list(map(Evaluator(batch, scope).evaluate_column, nodes))
    groups = group_rows_sorted(columns)
    values = [column.take(groups.first) for column in columns]
    series = group_by_keys(values[: len(plan.keys.nodes)], groups.count)
    group_order = argsort_by_orderings(
        [values[nodes.index(ordering.key)] for ordering in plan.orderings], plan.orderings, within=series
    )
    ordered_groups = Groups(
        groups.broadcast_to_rows(scatter_items(np.arange(groups.count, dtype=np.int32), group_order)), groups.count
    )
    ordered_batch = batch.map_columns(ordered_groups.arrange, batch.size)
    starts = np.repeat(ordered_groups.offsets[series.offsets[:-1]], series.sizes)
    stops = ordered_groups.offsets[1:]

    def evaluate(node: n.Node) -> Column:
        return evaluate_windows([SelectItem(node, ("value",))], ordered_batch, starts, stops, scope).get_column(0)

    key_columns = {
        compute_structural_key(node, batch): value.take(group_order) for node, value in zip(nodes, values, strict=True)
    }
    return project_windows(plan.items, plan.having, batch, key_columns, evaluate)
