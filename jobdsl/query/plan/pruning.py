"""Extraction of single-column predicates from a where clause, to prune partitions and to bound `interval`."""

from collections.abc import Iterable, Iterator

from jobdsl.query.batches import Batch
from jobdsl.query.expressions import MIRRORED_COMPARISONS, get_builtin_name, resolve_callee
from jobdsl.query.scope import QueryScope
from jobdsl.storage.tables.partitions import Condition
from jobdsl.syntax import nodes as n
from jobdsl.values import Pair, Value, Vector, is_null, is_scalar

_CAST_FUNCTIONS = ("date", "month", "datehour", "datetime", "timestamp", "nanotimestamp")


def extract_hints(conditions: Iterable[n.Node], batch: Batch, scope: QueryScope) -> Iterator[Condition]:
    """Yield (column name, operator, value[, cast]) for each comparison in the constant-folded `conditions`."""
    for condition in conditions:
        for subject, operator, value in _extract_comparisons(condition, scope):
            cast = get_builtin_name(resolve_callee(subject, scope))
            is_cast = cast in _CAST_FUNCTIONS and isinstance(subject, n.Call) and len(subject.arguments) == 1
            slot = batch.find_slot(subject.arguments[0] if is_cast and isinstance(subject, n.Call) else subject)
            if slot is not None:
                yield batch.schema.names[slot], operator, value, *([cast] if is_cast else [])


def _extract_comparisons(condition: n.Node, scope: QueryScope) -> Iterator[tuple[n.Node, str, Value]]:
    match condition, get_builtin_name(resolve_callee(condition, scope)):
        case n.Binary(operator, subject, n.Constant(_, value)), _ if operator in MIRRORED_COMPARISONS and is_scalar(
            value
        ):
            yield subject, operator, value
        case n.Binary(operator, n.Constant(_, value), subject), _ if operator in MIRRORED_COMPARISONS and is_scalar(
            value
        ):
            yield subject, MIRRORED_COMPARISONS[operator], value
        case n.Call(_, (subject, n.Constant(_, value))), "in" if isinstance(value, Vector) or is_scalar(value):
            yield subject, "in", value
        case n.Call(_, (subject, n.Constant(_, Pair() as bounds))), "between":
            yield subject, ">=", bounds.first
            if not is_null(bounds.second):
                yield subject, "<=", bounds.second
