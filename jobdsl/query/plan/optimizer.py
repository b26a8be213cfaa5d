"""The optimizer: rules that rewrite the joins of a plan and preserve its rows and their order."""

from collections.abc import Callable
from dataclasses import replace

from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.disjunctions import factor_disjunctions
from jobdsl.query.plan.join_order import order_joins
from jobdsl.query.plan.pushdown import push_down_predicates
from jobdsl.query.scope import QueryScope

Rule = Callable[[p.Plan, QueryScope], p.Plan]


def optimize_plan(plan: p.Plan, scope: QueryScope) -> p.Plan:
    """Apply each rule to all nodes of `plan`."""
    if not any(isinstance(node, p.Join) for node in plan.walk()):
        return plan
    plan = _rewrite_bottom_up(plan, factor_disjunctions, scope)
    plan = _rewrite_bottom_up(plan, push_down_predicates, scope)
    return _rewrite_top_down(plan, order_joins, scope)


def _map_inputs(plan: p.Plan, transform: Callable[[p.Plan], p.Plan]) -> p.Plan:
    if isinstance(plan, p.Join | p.Union):
        return replace(plan, left=transform(plan.left), right=transform(plan.right))
    return replace(plan, source=transform(plan.source)) if isinstance(plan, p.UnaryPlan) else plan


def _rewrite_bottom_up(plan: p.Plan, rule: Rule, scope: QueryScope) -> p.Plan:
    return rule(_map_inputs(plan, lambda child: _rewrite_bottom_up(child, rule, scope)), scope)


def _rewrite_top_down(plan: p.Plan, rule: Rule, scope: QueryScope) -> p.Plan:
    """Apply `rule` to the topmost nodes of `plan` that it changes."""
    result = rule(plan, scope)
    return _map_inputs(plan, lambda child: _rewrite_top_down(child, rule, scope)) if result is plan else result
