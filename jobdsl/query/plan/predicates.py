"""Analysis of constant-folded conditions and of the columns that they read, for the optimizer rules."""

from collections.abc import Sequence

from jobdsl.query.batches import Batch
from jobdsl.query.decorrelation import decorrelate_subquery
from jobdsl.query.expressions import find_column_references
from jobdsl.query.plan import nodes as p
from jobdsl.query.scope import QueryScope
from jobdsl.query.totality import ARITHMETIC_OPERATORS, is_scalar_constant, is_total_predicate
from jobdsl.syntax import nodes as n
from jobdsl.values import Type


def is_movable(condition: n.Node, layout: Batch, scope: QueryScope) -> bool:
    """Return whether `condition` is a total predicate on constants and the columns of `layout`."""
    return is_total_predicate(
        condition, lambda node: isinstance(node, n.Constant) or layout.find_slot(node) is not None, scope
    )


def is_commutable(condition: n.Node, layout: Batch, scope: QueryScope) -> bool:
    """Return whether other filters may precede `condition`: it is movable, or tests a decorrelated subquery."""

    def is_operand(node: n.Node) -> bool:
        if isinstance(node, n.Binary) and node.operator in ARITHMETIC_OPERATORS:
            return is_operand(node.left) and is_operand(node.right)
        is_simple = is_scalar_constant(node) or layout.find_slot(node) is not None
        return is_simple or decorrelate_subquery(node, layout, scope) is not None

    if not has_subquery(condition):
        return is_movable(condition, layout, scope)
    match condition:
        case n.Unary("!", operand) | n.Call(n.FunctionName("not"), (operand,)):
            return is_commutable(operand, layout, scope)
        case n.Call(n.FunctionName("exists")):
            return is_operand(condition)
    return is_total_predicate(condition, is_operand, scope)


def has_subquery(node: n.Node) -> bool:
    return any(isinstance(part, n.Query) for part in n.walk(node))


def find_slots(node: n.Node, layout: Batch) -> set[int]:
    """Return the slots of `layout` that `node` reads."""
    slots = map(layout.find_slot, find_column_references(node, layout))
    return {slot for slot in slots if slot is not None}


def count_slots(plan: p.Plan) -> int:
    return len(plan.layout.schema.names)


def is_inner_join(plan: p.Plan) -> bool:
    """Return whether `plan` is an inner or cross join whose keys and conditions are rowwise."""
    return isinstance(plan, p.Join) and plan.kind in ("inner", "cross") and plan.is_rowwise


def find_source_column(plan: p.Plan, slot: int) -> tuple[p.Plan, int]:
    """Return the input below the filters and inner joins of `plan` that provides `slot`, and its slot there."""
    if isinstance(plan, p.Filter):
        return find_source_column(plan.source, slot)
    if not is_inner_join(plan):
        return plan, slot
    left, right = plan.inputs
    offset = count_slots(left)
    return find_source_column(left, slot) if slot < offset else find_source_column(right, slot - offset)


def find_column_type(plan: p.Plan, slot: int) -> Type | None:
    """Return the type of the column `slot` of `plan`, or None if it is unknown before execution."""
    source, slot = find_source_column(plan, slot)
    if not isinstance(source, p.Scan):
        return None
    types: Sequence[Type] = source.table.types
    return types[list(source.table.names).index(source.layout.schema.names[slot])]
