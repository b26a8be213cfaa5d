"""The optimizer rule that derives, from an `or` above a join, the conditions that can be pushed down."""

from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from jobdsl.query.expressions import compute_structural_key, split_conjuncts
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.predicates import find_slots, find_source_column, is_inner_join, is_movable
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n


def factor_disjunctions(plan: p.Plan, scope: QueryScope) -> p.Plan:
    """Insert before each disjunction in the filter `plan` the conditions that it implies."""
    if not (isinstance(plan, p.Filter) and plan.is_rowwise and is_inner_join(plan.source)):
        return plan
    conditions: list[n.Node] = []
    for condition in plan.conditions:
        if _is_disjunction(condition) and is_movable(condition, plan.layout, scope):
            conditions.extend(_derive_conditions(condition, plan))
        conditions.append(condition)
    return replace(plan, conditions=conditions)


def _is_disjunction(node: n.Node) -> bool:
    return isinstance(node, n.Binary) and node.operator == "||"


def _split_disjuncts(node: n.Node) -> list[n.Node]:
    if not _is_disjunction(node):
        return [node]
    return [part for child in n.iter_children(node) for part in _split_disjuncts(child)]


def _derive_conditions(disjunction: n.Node, plan: p.Filter) -> Iterator[n.Node]:
    """Yield the conjuncts common to all branches of `disjunction`, then its restriction to each input of the join."""

    def find_inputs(node: n.Node) -> list[p.Plan]:
        slots = sorted(find_slots(node, plan.layout))
        return list(dict.fromkeys(find_source_column(plan, slot)[0] for slot in slots))

    inputs = find_inputs(disjunction)
    if len(inputs) < 2:
        return
    branches = [
        {compute_structural_key(part, plan.layout): part for part in split_conjuncts(branch)}
        for branch in _split_disjuncts(disjunction)
    ]
    common = {key: part for key, part in branches[0].items() if all(key in branch for branch in branches)}
    yield from common.values()
    for source in inputs:
        restrictions = [
            [part for key, part in branch.items() if key not in common and find_inputs(part) == [source]]
            for branch in branches
        ]
        if all(restrictions):
            yield reduce(lambda left, right: n.Binary("||", left, right), map(n.make_conjunction, restrictions))
