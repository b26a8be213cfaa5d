"""Planning of `interval` as an ordinary aggregate by `bar`, followed by gap filling."""

from dataclasses import replace

from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import evaluate_constant, fold_constants
from jobdsl.query.expressions import bind_call_arguments, make_column_reference
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.aggregation import Aggregation, RequiresRowsError
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import Duration
from jobdsl.values.registry import get_builtin
from jobdsl.values.types import NANOS_PER_DAY


def preaggregate_bars(plan: p.Intervals, scope: QueryScope) -> p.Intervals:
    """Return `plan` with its source pre-aggregated to one row per non-empty window.

    Return `plan` unchanged unless its windows are equivalent to `bar` and its items are built-in aggregates.
    """
    x, duration, fill, step, offset, closed, label, origin = bind_call_arguments(get_builtin("interval"), plan.interval)
    length = evaluate_constant(duration, scope)
    rows = plan.source.layout
    are_bars = isinstance(length, Duration) and (length.nanos or 0) > 0 and not NANOS_PER_DAY % (length.nanos or 1)
    are_bars &= evaluate_constant(step, scope) is None and evaluate_constant(offset, scope) is False
    times, is_rowwise = fold_constants(x, rows, scope)
    if not (
        are_bars and evaluate_constant(origin, scope) in ("start_day", "epoch") and is_rowwise and plan.keys.are_rowwise
    ):
        return plan
    aggregation = Aggregation([*plan.keys.nodes, plan.interval], rows, scope)
    try:
        items = aggregation.rewrite_items(plan.items)
        having = plan.having and aggregation.rewrite_expression(plan.having)
        earliest = aggregation.rewrite_expression(n.Call(n.FunctionName("min"), (x,)))
    except RequiresRowsError:
        return plan
    names = aggregation.names
    key_count = len(plan.keys.nodes)
    interval = n.Call(plan.interval.function, (earliest, duration, fill, step, offset, closed, label, origin))

    def rewrite_for_single_row(node: n.Node) -> n.Node:
        if isinstance(node, n.Name) and node.name in names[key_count:]:
            return interval if node.name == names[key_count] else n.Call(n.FunctionName("first"), (node,))
        return n.map_children(node, rewrite_for_single_row)

    bars = n.Call(
        n.FunctionName("bar"),
        (times, fold_constants(duration, rows, scope).node, fold_constants(closed, rows, scope).node),
    )
    keys = [*(fold_constants(key, rows, scope).node for key in plan.keys.nodes), bars]
    return replace(
        plan,
        source=p.Aggregate(Batch.from_names(names), plan.source, keys, aggregation.calls),
        keys=p.Keys(list(map(make_column_reference, plan.keys.nodes, names, strict=False))),
        items=[item._replace(node=rewrite_for_single_row(item.node)) for item in items],
        having=having and rewrite_for_single_row(having),
        interval=interval,
    )
