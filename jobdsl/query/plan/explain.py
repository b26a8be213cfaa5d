"""Formatting of a plan as text: one operator per line, above its indented inputs."""

from collections.abc import Iterable

from jobdsl.query.plan import nodes as p
from jobdsl.query.projection import SelectItem
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse


def explain_plan(plan: p.Plan, depth: int = 0) -> str:
    lines = ["  " * depth + " ".join(filter(None, [type(plan).__name__, *_format_details(plan)]))]
    return "\n".join([*lines, *(explain_plan(child, depth + 1) for child in plan.inputs)])


def _format_clause(label: str, parts: Iterable[n.Node | SelectItem | None]) -> str:
    strings = [_format_item(part) if isinstance(part, SelectItem) else unparse(part) for part in parts if part]
    return f"{label} {', '.join(strings)}".lstrip() if strings else ""


def _format_item(item: SelectItem) -> str:
    text = unparse(item.node)
    return text if item.is_hidden or item.names == (text,) else unparse(n.Alias(*item))


def _format_limits(limits: tuple[int, int] | None) -> str:
    if limits is None:
        return ""
    start, stop = limits
    return f"rows {start}:{stop}" if stop >= 0 else f"last {-stop}"


def _format_details(plan: p.Plan) -> list[str]:
    buffering_label = "" if getattr(plan, "is_rowwise", True) else "(on all rows at once)"
    match plan:
        case p.Scan(layout, table, name, conditions, hints) if plan.is_stored:
            partitions = f"in {len(table.list_partitions(hints))} of {len(table.list_partitions())} partitions"
            return [name, f"[{', '.join(layout)}]", partitions, _format_clause("where", conditions)]
        case p.Scan():
            return [plan.name, _format_clause("where", plan.conditions)]
        case p.Join():
            keys = [n.Binary("==", *pair) for pair in zip(plan.left_keys, plan.right_keys, strict=True)]
            times = [keys.pop().left] if plan.has_time_key else []
            aggregates = _format_clause("taking", plan.window_spec.items if plan.window_spec else ())
            return [
                plan.kind,
                _format_clause("on", [*keys, *plan.conditions]),
                _format_clause("by", times),
                aggregates,
                buffering_label,
            ]
        case p.Subquery():
            return [plan.name]
        case p.Filter():
            return [_format_clause("", plan.conditions), buffering_label]
        case p.Project():
            return [_format_clause("", plan.items), buffering_label]
        case p.Aggregate():
            return [_format_clause("", plan.calls), _format_clause("by", plan.keys)]
        case p.Apply():
            keys_and_steps = [*plan.keys.nodes, getattr(plan, "interval", None), *getattr(plan, "steps", ())]
            clauses = _format_clause("csort", getattr(plan, "csort", ())), _format_clause("having", [plan.having])
            return [
                _format_clause("", plan.items),
                _format_clause("by", keys_and_steps),
                *clauses,
                _format_limits(getattr(plan, "limits", None)),
            ]
        case p.Over():
            return [_format_clause("", plan.functions.values())]
        case p.Pivot():
            return [_format_clause("", plan.items), _format_clause("by", plan.keys)]
        case p.Sort():
            return [
                _format_clause("by", plan.orderings),
                "" if plan.count is None else f"keeping {plan.count}",
                buffering_label,
            ]
        case p.Limit():
            return [_format_limits((plan.start, plan.stop))]
        case p.GroupLimit():
            return [_format_limits(plan.limits), _format_clause("by", plan.keys), _format_clause("csort", plan.csort)]
    return []
