"""Splitting of expressions into built-in aggregates of rowwise arguments, and arithmetic on their results."""

from collections.abc import Hashable, Sequence

from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.evaluation import fold_constants
from jobdsl.query.expressions import (
    TRUE,
    compute_structural_key,
    decompose_expression,
    get_builtin_name,
    get_frame_aggregate,
    has_column_references,
    is_count_star,
    make_column_reference,
    replace_nodes,
)
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n

COUNT_STAR = n.Call(n.FunctionName("count"), (n.Star(),))


class RequiresRowsError(Exception):
    """Raised when an expression cannot be computed from a group's keys and built-in aggregates alone."""


class Aggregation:
    """Collects the aggregate `calls` of expressions. The keys, followed by the calls, become hidden columns.

    If the only call is a distinct count of a column in `countable_slots`, that column is `distinct_column`. The call
    then applies to rows that are already grouped by the keys and that column, under the same `names`.
    """

    def __init__(
        self, keys: Sequence[n.Node], rows: Batch, scope: QueryScope, countable_slots: Sequence[int] = ()
    ) -> None:
        self.rows, self.scope = rows, scope
        self._countable_slots = countable_slots
        self.distinct_column: n.Node | None = None
        self.calls: list[n.Node] = []
        self._key_count = len(keys)
        self._slots_by_key: dict[Hashable, int] = {
            compute_structural_key(key, rows): slot for slot, key in enumerate(keys)
        }

    @property
    def names(self) -> list[str]:
        return [f"{HIDDEN_PREFIX}{slot}" for slot in range(self._key_count + len(self.calls))]

    def rewrite_items(self, items: Sequence[SelectItem]) -> list[SelectItem]:
        if any(len(item.names) > 1 for item in items):
            raise RequiresRowsError
        return [item._replace(node=self.rewrite_expression(item.node)) for item in items]

    def rewrite_expression(self, node: n.Node) -> n.Node:
        """Return `node` in terms of the hidden columns, and collect its aggregates. May raise `RequiresRowsError`."""
        if (key := compute_structural_key(node, self.rows)) in self._slots_by_key:
            return make_column_reference(node, f"{HIDDEN_PREFIX}{self._slots_by_key[key]}")
        if isinstance(node, n.Over):
            call = n.map_children(
                node.call,
                lambda argument: argument if isinstance(argument, n.Star) else self.rewrite_expression(argument),
            )
            return n.map_children(node, lambda child: call if child is node.call else self.rewrite_expression(child))
        if not has_column_references(node, self.rows):
            return node
        if isinstance(node, n.Ordering | n.Keyword):
            return n.map_children(node, self.rewrite_expression)
        operation = decompose_expression(node, self.scope)
        if operation and operation.is_elementwise:
            return replace_nodes(node, {id(part): self.rewrite_expression(part) for part in operation.parts})
        self.calls.append(self._normalize_call(node))
        self._slots_by_key[key] = len(self.names) - 1
        return self.rewrite_expression(node)

    def _normalize_call(self, node: n.Node) -> n.Node:
        if self.distinct_column:
            raise RequiresRowsError
        if is_count_star(node):
            return node
        operation = decompose_expression(node, self.scope)
        match (
            operation.parts
            if operation and get_builtin_name(operation.function) == "nunique" and not self.calls
            else ()
        ):
            case (argument, *rest) if self.rows.find_slot(argument) in self._countable_slots and rest in ([], [TRUE]):
                self.distinct_column = argument
                values = make_column_reference(argument, f"{HIDDEN_PREFIX}{self._key_count}")
                return n.Call(n.FunctionName("count"), (values,)) if rest else COUNT_STAR
        if (
            operation
            and get_builtin_name(operation.function) == "size"
            and self.rows.find_slot(operation.parts[0]) is not None
        ):
            return COUNT_STAR
        if not operation or not get_frame_aggregate(operation.function):
            raise RequiresRowsError
        parts = {id(part): fold_constants(part, self.rows, self.scope) for part in operation.parts}
        if not all(part.is_rowwise for part in parts.values()) or not has_column_references(
            operation.parts[0], self.rows
        ):
            raise RequiresRowsError
        return replace_nodes(node, {key: part.node for key, part in parts.items()})
