"""The optimizer rule that moves total predicates through filters and joins, to a scan or into a join's keys."""

from dataclasses import replace

from jobdsl.query.batches import Batch
from jobdsl.query.expressions import find_column_references, make_constant
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.predicates import (
    count_slots,
    find_column_type,
    has_subquery,
    is_commutable,
    is_inner_join,
    is_movable,
)
from jobdsl.query.plan.pruning import extract_hints
from jobdsl.query.scope import QueryScope
from jobdsl.query.totality import are_exact_key_types
from jobdsl.syntax import nodes as n


def push_down_predicates(plan: p.Plan, scope: QueryScope) -> p.Plan:
    """Push down the conditions of `plan`, if it is a join or a filter above a join."""
    if isinstance(plan, p.Join):
        return _push_join_conditions(plan, scope)
    if not (isinstance(plan, p.Filter) and plan.is_rowwise and isinstance(plan.source, p.Join)):
        return plan
    result: p.Plan = plan.source
    for condition in plan.conditions:
        is_total = is_movable(condition, plan.layout, scope)
        result = _push_condition(result, condition, scope) if is_total else _append_condition(result, condition)
    return result


def _append_condition(plan: p.Plan, condition: n.Node) -> p.Filter:
    if isinstance(plan, p.Filter) and plan.is_rowwise:
        return replace(plan, conditions=[*plan.conditions, condition])
    return p.Filter(plan.layout, plan, [condition])


def _push_condition(plan: p.Plan, condition: n.Node, scope: QueryScope) -> p.Plan:
    """Return `plan` filtered by the movable `condition`, as near to the scans as possible."""
    match plan:
        case p.Scan():
            hints = [*plan.hints]
            if all(is_commutable(earlier, plan.layout, scope) for earlier in plan.conditions):
                hints.extend(extract_hints([condition], plan.layout, scope))
            return replace(plan, conditions=[*plan.conditions, condition], hints=hints)
        case p.Filter(is_rowwise=True) if all(is_commutable(other, plan.layout, scope) for other in plan.conditions):
            source = _push_condition(plan.source, condition, scope)
            if isinstance(source, p.Filter) and source.is_rowwise:
                return replace(source, conditions=sorted([*plan.conditions, *source.conditions], key=has_subquery))
            return replace(plan, source=source)
        case p.Join(kind="inner" | "cross" | "left" | "left semi") if _has_total_conditions(plan, scope):
            if _is_local_to(condition, plan.layout, plan.left, 0):
                return replace(plan, left=_push_condition(plan.left, condition, scope))
            if is_inner_join(plan) and _is_local_to(condition, plan.layout, plan.right, count_slots(plan.left)):
                return replace(plan, right=_push_condition(plan.right, condition, scope))
            if is_inner_join(plan):
                return _apply_as_key(plan, condition)
    return _append_condition(plan, condition)


def _has_total_conditions(join: p.Join, scope: QueryScope) -> bool:
    """Return whether the keys and conditions of `join` may be evaluated on fewer rows."""
    pairs = join.left.layout.concat_columns(join.right.layout)
    keys = [*join.left_keys, *join.right_keys]
    return (
        join.is_rowwise
        and all(pairs.find_slot(key) is not None or _is_null_safe_key(key) for key in keys)
        and all(is_movable(condition, pairs, scope) for condition in join.conditions)
    )


def _is_null_safe_key(key: n.Node) -> bool:
    return "is_null_safe_key" in vars(key)


def _is_local_to(condition: n.Node, layout: Batch, side: p.Plan, offset: int) -> bool:
    """Return whether each column of `layout` in `condition` has the same name in `side`, which starts at `offset`."""
    return all(
        (slot := side.layout.find_slot(reference)) is not None and slot + offset == layout.find_slot(reference)
        for reference in find_column_references(condition, layout)
    )


def _push_join_conditions(join: p.Join, scope: QueryScope) -> p.Join:
    """Move the `on` conditions of `join` that read only its right input to that input."""
    if not (join.conditions and join.kind in ("inner", "left", "left semi") and _has_total_conditions(join, scope)):
        return join
    pairs = join.left.layout.concat_columns(join.right.layout)
    right = join.right
    residual_conditions = []
    for condition in join.conditions:
        if _is_local_to(condition, pairs, right, count_slots(join.left)):
            right = _push_condition(right, condition, scope)
        else:
            residual_conditions.append(condition)
    return replace(join, right=right, conditions=residual_conditions)


def _apply_as_key(join: p.Join, condition: n.Node) -> p.Plan:
    """Return `join` filtered by `condition`. An equality of a left and a right column becomes a key."""
    filtered = _append_condition(join, condition)
    if not (isinstance(condition, n.Binary) and condition.operator == "=="):
        return filtered
    offset = count_slots(join.left)
    left, right = sorted([condition.left, condition.right], key=lambda node: join.layout.find_slot(node) or 0)
    left_slot, right_slot = join.left.layout.find_slot(left), join.right.layout.find_slot(right)
    if left_slot is None or right_slot is None:
        return filtered
    if (join.layout.find_slot(left), join.layout.find_slot(right)) != (left_slot, right_slot + offset):
        return filtered
    left_type, right_type = find_column_type(join.left, left_slot), find_column_type(join.right, right_slot)
    if left_type is None or right_type is None or not are_exact_key_types(left_type, right_type):
        return filtered
    key_slots = zip(
        map(join.left.layout.find_slot, join.left_keys), map(join.right.layout.find_slot, join.right_keys), strict=True
    )
    if (left_slot, right_slot) in key_slots:
        return join
    if left_type.category == "TEMPORAL":
        return filtered
    # Null equals null in a filter but not in a key. So the key replaces nulls, and the filter removes false matches.
    placeholder = "?" if left_type.is_text else 0
    keyed_join = replace(
        join,
        left_keys=[*join.left_keys, _make_null_safe_key(left, placeholder)],
        right_keys=[*join.right_keys, _make_null_safe_key(right, placeholder)],
    )
    return _append_condition(keyed_join, condition)


def _make_null_safe_key(column: n.Node, placeholder: str | int) -> n.Node:
    key = n.Call(n.FunctionName("nullFill"), (column, make_constant(placeholder)))
    vars(key)["is_null_safe_key"] = True
    return key
