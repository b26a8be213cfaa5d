"""Planning of `from` and `where`: scans, joins, and the pushdown of projections and predicates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.column_names import has_implicit_columns
from jobdsl.query.evaluation import evaluate_constant, evaluate_table, fold_constants
from jobdsl.query.expressions import (
    JOIN_KINDS,
    bind_call_arguments,
    decompose_expression,
    find_column_references,
    get_builtin_name,
    get_frame_aggregate,
    has_column_references,
    make_constant,
    replace_nodes,
    resolve_callee,
    split_conjuncts,
)
from jobdsl.query.inlining import inline_functions
from jobdsl.query.plan.nodes import Distinct, Filter, Join, Plan, Project, Scan, Sort, Subquery, Union, WindowSpec
from jobdsl.query.plan.predicates import has_subquery, is_commutable
from jobdsl.query.plan.pruning import extract_hints
from jobdsl.query.projection import build_select_items
from jobdsl.query.scope import Metacode, QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values import (
    INT,
    Duration,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    typestr,
)
from jobdsl.values.arguments import as_strings

# The lower-case column names that a statement may reference. None means all columns.
ReferencedNames = set[str] | None


def collect_referenced_names(node: n.Node, scope: QueryScope) -> ReferencedNames:
    referenced_names = set()
    for part in n.walk(node):
        if isinstance(part, n.Name | n.Attribute):
            referenced_names.add(part.name.lower())
        elif isinstance(part, n.Call) and get_builtin_name(resolve_callee(part, scope)) == "eval":
            return None
    return referenced_names


def plan_scan(table: Table, name: str, referenced_names: ReferencedNames = None) -> Scan:
    plan = Scan(Batch.from_names(table.names, name), table, name)
    if referenced_names is not None and plan.is_stored:
        plan.layout = Batch.from_names(
            [column_name for column_name in table.names if column_name.lower() in referenced_names], name
        )
    return plan


class SourcePlanner:
    """Plans the source of one statement. `plan_subquery` returns the plan of a nested select, or None."""

    def __init__(
        self,
        query: n.Select | n.Update | n.Delete,
        scope: QueryScope,
        plan_subquery: Callable[[n.Select, ReferencedNames], Plan | None] = lambda query, referenced_names: None,
    ) -> None:
        self.query, self.scope, self.plan_subquery = query, scope, plan_subquery

    def apply_where(self, plan: Plan) -> Plan:
        """Apply the where clause to `plan`. Stages are pushed down, up to the first that is not rowwise."""
        for stage in self.query.where:
            condition, is_rowwise = fold_constants(inline_functions(stage, self.scope), plan.layout, self.scope)
            if not is_rowwise and isinstance(plan, Scan) and plan.is_stored and self._spans_all_partitions:
                condition, is_rowwise = fold_constants(
                    self._precompute_aggregates(condition, plan), plan.layout, self.scope
                )
            if is_rowwise:
                for part in split_conjuncts(condition):
                    plan = self._push_down(plan, part)
            else:
                plan = self._apply_to_all_rows(plan, condition)
        return plan

    def _apply_to_all_rows(self, plan: Plan, condition: n.Node) -> Plan:
        """Filter all rows of `plan` at once. Conjuncts beside a decorrelated subquery are pushed down, if total."""
        parts = list(split_conjuncts(condition))
        subquery_parts = list(filter(has_subquery, parts))
        if subquery_parts and all(is_commutable(part, plan.layout, self.scope) for part in parts):
            others = [part for part in parts if not has_subquery(part)]
            if all(fold_constants(part, plan.layout, self.scope).is_rowwise for part in others):
                plan = reduce(self._push_down, others, plan)
                condition = n.make_conjunction(subquery_parts)
        return Filter(plan.layout, plan, [condition], is_rowwise=False)

    @property
    def _spans_all_partitions(self) -> bool:
        return isinstance(self.query, n.Select) and not self.query.map

    def _precompute_aggregates(self, condition: n.Node, plan: Scan) -> n.Node:
        """Replace each aggregate in `condition`, as in `px > avg(px)`, by its value.

        Each runs as a subquery, so that the table is scanned again instead of being materialized.
        """
        operation = decompose_expression(condition, self.scope)
        if operation and operation.is_elementwise:
            return replace_nodes(
                condition, {id(operand): self._precompute_aggregates(operand, plan) for operand in operation.parts}
            )
        if not (
            operation and get_frame_aggregate(operation.function) and has_column_references(condition, plan.layout)
        ):
            return condition
        plan.table = plan.table.pin_current_version()
        source = n.Alias(make_constant(plan.table, plan.name), (plan.name,))
        value = self.scope.execute(n.Select((condition,), source, tuple(plan.conditions), is_exec=True))
        return make_constant(value, unparse(condition)) if is_scalar(value) else condition

    def _push_down(self, plan: Plan, condition: n.Node) -> Plan:
        references = list(find_column_references(condition, plan.layout))
        match plan:
            case Scan():
                plan.conditions.append(condition)
                plan.hints.extend(extract_hints([condition], plan.layout, self.scope))
                return plan
            case Filter(is_rowwise=True):
                plan.conditions.append(condition)
                return plan
            case Join(is_rowwise=True):
                in_left = [
                    plan.left.layout.find_slot(reference) == plan.layout.find_slot(reference)
                    for reference in references
                ]
                in_right = not any(in_left) and None not in map(plan.right.layout.find_slot, references)
                if all(in_left) and plan.can_stream_left:
                    return replace(plan, left=self._push_down(plan.left, condition))
                if in_right and plan.kind in ("inner", "cross", "prefix", "right"):
                    return replace(plan, right=self._push_down(plan.right, condition))
            case Subquery(source=Project(is_rowwise=True) as inner):
                replacements = {
                    id(reference): inner.items[plan.layout.find_slot(reference) or 0].node for reference in references
                }
                if None not in map(inner.source.layout.find_slot, replacements.values()):
                    source = self._push_down(inner.source, replace_nodes(condition, replacements))
                    return replace(plan, source=replace(inner, source=source))
        return Filter(plan.layout, plan, [condition])

    def plan_source(self, node: n.Node | None, referenced_names: ReferencedNames, alias: str = "") -> Plan:
        match node:
            case None:
                return plan_scan(Table(["#"], [Vector.full(INT, 1)]), "")
            case n.Alias(value, names):
                return self.plan_source(value, referenced_names, names[0])
            case n.Join():
                return self._plan_join_on(node, _add_suffixes(referenced_names))
            case n.Select() | n.Union() if inner := self._plan_nested(node, referenced_names):
                return Subquery(Batch.from_names(list(inner.layout), alias), inner, alias)
            case n.Call() if (function := resolve_callee(node, self.scope)) and get_builtin_name(
                function
            ) in JOIN_KINDS:
                left, right, *rest = bind_call_arguments(function, node)
                values = [evaluate_constant(part, self.scope) for part in rest]
                for part in (reference for value in values for reference in _iterate_references(value)):
                    argument_names = collect_referenced_names(part, self.scope)
                    referenced_names = (
                        None
                        if referenced_names is None or argument_names is None
                        else referenced_names | argument_names
                    )
                referenced_names = _add_suffixes(referenced_names)
                join = plan_join_call(
                    function.name,
                    self.plan_source(left, referenced_names),
                    self.plan_source(right, referenced_names),
                    *values,
                )
                return Subquery(Batch.from_names(list(join.layout), alias), join, alias) if alias else join
        table = evaluate_table(node, self.scope)
        return plan_scan(table, alias or (node.name if isinstance(node, n.Name) else table.name), referenced_names)

    def _plan_nested(self, node: n.Node, referenced_names: ReferencedNames) -> Plan | None:
        if not isinstance(node, n.Union):
            return self.plan_subquery(node, referenced_names) if isinstance(node, n.Select) else None
        left = self._plan_nested(node.left, None)
        right = left and self._plan_nested(node.right, None)
        if left is None or right is None:
            return None
        if has_implicit_columns(node) and list(left.layout) != list(right.layout):
            return None  # the union is executed on tables, which matches their columns
        combined = Union(Batch.from_names(list(left.layout)), left, right)
        return combined if node.keep_duplicates else Distinct(combined.layout, combined)

    def _plan_join_on(self, node: n.Join, referenced_names: ReferencedNames) -> Join:
        """Plan the join `node`. Equalities between the sides become keys, and other conditions filter the pairs.

        A cross join uses the equalities of the where clause, so `from a, b where a.id = b.id` is an equi-join.
        """
        left, right = self.plan_source(node.left, referenced_names), self.plan_source(node.right, referenced_names)
        combined = left.layout.concat_columns(right.layout)
        right_offset = len(left.layout.schema.names)

        def get_sides(part: n.Node) -> set[bool]:
            return {
                (combined.find_slot(reference) or 0) >= right_offset
                for reference in find_column_references(part, combined)
            }

        stages = self.query.where[:1]
        is_rowwise = True
        if node.condition is not None:
            condition, is_rowwise = fold_constants(inline_functions(node.condition, self.scope), combined, self.scope)
            stages = (condition,)
        keys, residual_conditions = [], []
        for part in (conjunct for stage in stages for conjunct in split_conjuncts(stage)):
            operands = [part.left, part.right] if isinstance(part, n.Binary) and part.operator == "==" else []
            is_usable = node.condition is not None or None not in map(combined.find_slot, operands)
            if is_usable and [get_sides(operand) for operand in operands] in ([{False}, {True}], [{True}, {False}]):
                keys.append(sorted(operands, key=lambda operand: True in get_sides(operand)))
            elif node.condition is not None:
                residual_conditions.append(part)
        column_pairs = [pair for pair in keys if None not in map(combined.find_slot, pair)]
        hidden_keys: tuple[Sequence[n.Node], Sequence[n.Node]] = ((), ())
        if node.kind == "right" and any(isinstance(item, n.Star) for item in getattr(self.query, "items", ())):
            hidden_keys = [key for key, _ in column_pairs], ()
        elif node.kind not in ("full", "cross"):
            hidden_keys = (), [key for _, key in column_pairs]
        left_keys, right_keys = [key for key, _ in keys], [key for _, key in keys]
        layout = concat_join_sides(left.layout, right.layout, hidden_keys)
        return Join(layout, node.kind, left, right, left_keys, right_keys, residual_conditions, is_rowwise, hidden_keys)


def concat_join_sides(left: Batch, right: Batch, hidden_keys: tuple[Sequence[n.Node], Sequence[n.Node]]) -> Batch:
    """Concatenate the columns of the aligned batches `left` and `right`, hiding each side's `hidden_keys`."""
    return left.hide_columns(list(map(left.find_slot, hidden_keys[0]))).concat_columns(
        right.hide_columns(list(map(right.find_slot, hidden_keys[1])))
    )


def plan_join_call(function: str, left: Plan, right: Plan, *arguments: Value) -> Plan:
    """Return the plan of the join built-in `function`, such as `ej(left, right, *arguments)`."""
    kind = JOIN_KINDS[function]
    window_spec = None
    if kind == "cross":
        return Join(left.layout.concat_columns(right.layout), kind, left, right)
    if kind.endswith("window"):
        window_spec = _build_window_spec(arguments[0], arguments[1], right.layout)
        arguments = arguments[2:]
    names = as_strings(arguments[0], "matchingCols")
    right_names = names if arguments[1] is None else as_strings(arguments[1], "rightMatchingCols")
    if not names or len(names) != len(right_names):
        raise Error(
            "matchingCols and rightMatchingCols must have the same nonzero length, "
            f"not {len(names)} and {len(right_names)}."
        )
    for side, side_names in ((right, right_names), (left, names)):
        for name in side_names:
            side.layout.get_slot(name)
    left_keys, right_keys = list(map(n.Name, names)), list(map(n.Name, right_names))
    hidden_keys: tuple[Sequence[n.Node], Sequence[n.Node]] = ((), ())
    if not window_spec and kind not in ("full", "prefix"):
        hidden_keys = (), right_keys[:-1] if kind == "asof" else right_keys
    results = [name for item in window_spec.items for name in item.names if name] if window_spec else []
    layout = concat_join_sides(
        left.layout, Batch.from_names(results, right.layout.schema.table) if window_spec else right.layout, hidden_keys
    )
    filters = (arguments[2], arguments[3]) if arguments[2:] else (None, None)
    is_rowwise = all(row_filter is None for row_filter in filters)
    join = Join(layout, kind, left, right, left_keys, right_keys, (), is_rowwise, hidden_keys, filters, window_spec)
    return Sort(layout, join, list(map(n.Ordering, left_keys)), True) if function == "sej" else join


def _build_window_spec(window: Value, aggs: Value, right: Batch) -> WindowSpec:
    """Validate `window` and `aggs` of a window join. The window 0:0 (since the previous left row) becomes None."""
    aggregates: list[object] = list(aggs) if isinstance(aggs, Tuple) else [aggs]
    codes = [code for code in aggregates if isinstance(code, Metacode)]
    if not codes or len(codes) < len(aggregates):
        raise Error(f"aggs must be metacode such as <avg(bid)>, not {typestr(aggs)}.")
    if not isinstance(window, Pair) or any(map(is_null, window)):
        raise Error(f"window must be a pair such as -5s:0s, not {typestr(window)}.")
    lists = (code.node.items if isinstance(code.node, n.VectorOf | n.TupleOf) else [code.node] for code in codes)
    scope = codes[0].scope
    items = build_select_items([node for nodes in lists for node in nodes], right)
    items = [item._replace(node=_rewrite_tie_breaking(inline_functions(item.node, scope), scope)) for item in items]
    has_width = any(end.count if isinstance(end, Duration) else get_raw(end) for end in window)
    return WindowSpec(window if has_width else None, items, scope)


def _rewrite_tie_breaking(node: n.Node, scope: QueryScope) -> n.Node:
    """Rewrite `atImax` and `atImin` in `node` to select the last of equal values, as they do in a window join only."""
    if isinstance(node, n.Call) and get_builtin_name(resolve_callee(node, scope)) in ("atImax", "atImin"):
        return replace(
            node, arguments=tuple(n.Call(n.FunctionName("reverse"), (operand,)) for operand in node.arguments)
        )
    is_operation = isinstance(node, n.Call | n.Binary | n.Unary)
    return n.map_children(node, lambda child: _rewrite_tie_breaking(child, scope)) if is_operation else node


def _add_suffixes(referenced_names: ReferencedNames) -> ReferencedNames:
    """Add the suffixes of `referenced_names`: a join may rename the right table's `px` to `quotes_px`."""
    return referenced_names and referenced_names | {
        name[offset + 1 :] for name in referenced_names for offset, character in enumerate(name) if character == "_"
    }


def _iterate_references(value: Value) -> Iterator[n.Node]:
    """Yield the nodes that may reference columns in the join argument `value`, which is text or metacode."""
    if isinstance(value, Metacode):
        yield value.node
    elif isinstance(value, Tuple):
        yield from (part for item in value for part in _iterate_references(item))
    elif get_value_type(value).is_text:
        yield from map(n.Name, as_strings(value, "matchingCols"))
