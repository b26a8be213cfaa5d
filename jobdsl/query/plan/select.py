"""Planning of a select: read, group, evaluate, sort and limit, in that order."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace

from jobdsl.errors import Error
from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.column_names import derive_column_name
from jobdsl.query.evaluation import evaluate_constant, fold_constants
from jobdsl.query.expressions import (
    bind_call_arguments,
    compute_structural_key,
    decompose_expression,
    find_column_references,
    get_builtin_name,
    has_column_references,
    is_ordinal,
    make_column_reference,
    needs_grid,
    replace_nodes,
    resolve_callee,
    split_conjuncts,
    strip_alias,
)
from jobdsl.query.inlining import inline_functions
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.aggregation import Aggregation, RequiresRowsError
from jobdsl.query.plan.intervals import preaggregate_bars
from jobdsl.query.plan.pruning import extract_hints
from jobdsl.query.plan.sources import ReferencedNames, SourcePlanner, collect_referenced_names
from jobdsl.query.projection import SelectItem, build_select_items
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values.arguments import as_int
from jobdsl.values.registry import get_builtin


def plan_select(query: n.Select, scope: QueryScope, required_names: ReferencedNames = None) -> p.Plan:
    """Return the plan of `query`. `required_names` holds the column names that an outer query may reference."""
    _check_clauses(query)
    referenced_names = collect_referenced_names(query, scope)
    if stars := [item for item in query.items if isinstance(item, n.Star)]:
        has_ordinals = any(map(is_ordinal, [*query.group_by, *(ordering.key for ordering in query.order_by)]))
        needs_all_columns = query.distinct or query.pivot_by or has_ordinals or any(star.table for star in stars)
        referenced_names = (
            None
            if referenced_names is None or not required_names or needs_all_columns
            else referenced_names | required_names
        )
    sources = SourcePlanner(
        query, scope, lambda inner, referenced_names: _plan_subquery(inner, scope, referenced_names)
    )
    source = sources.plan_source(query.source, referenced_names)
    if stars and referenced_names is not None and not list(source.layout):  # `*` needs at least one column
        source = sources.plan_source(query.source, None)
    return _SelectPlanner(query, sources.apply_where(source), scope).build_plan()


def _plan_subquery(query: n.Select, scope: QueryScope, required_names: ReferencedNames) -> p.Plan | None:
    """Return the plan of the subquery `query`, or None if its column names are unknown until it runs."""
    if query.is_exec or query.pivot_by or query.map or any("EXPLAIN" in hint.upper() for hint in query.hints):
        return None
    is_grouped = query.group_by or query.context_by or query.cgroup_by
    if not (is_grouped or all(_is_one_column(strip_alias(item), scope) for item in query.items)):
        return None
    return plan_select(query, scope, required_names)


def _is_one_column(item: n.Node, scope: QueryScope) -> bool:
    """Return whether `item` always produces one column. Other calls may return a table, which is expanded."""
    if operation := decompose_expression(inline_functions(item, scope), scope):
        return operation.is_elementwise or bool(getattr(operation.function, "grouped_implementation", None))
    return isinstance(item, n.Star | n.Name | n.Attribute | n.Constant | n.Over)


def _check_clauses(query: n.Select) -> None:
    clauses = {
        "group by": query.group_by or query.cgroup_by,
        "context by": query.context_by,
        "pivot by": query.pivot_by,
    }
    used_clauses = [name for name, keys in clauses.items() if keys]
    if len(used_clauses) > 1:
        raise Error(f"A query cannot have both {used_clauses[0]} and {used_clauses[1]}.")
    if query.csort and not query.context_by:
        raise Error("csort requires a context by clause.")
    if query.having and (query.pivot_by or not used_clauses):
        raise Error("having requires group by or context by. To filter rows, use where.")
    if query.cgroup_by and not query.order_by:
        raise Error("cgroup by requires order by, which sets the accumulation order of the groups.")
    if len(query.pivot_by) == 1:
        raise Error("pivot by requires at least 2 keys, not 1: the row keys, followed by the column key.")


def _build_layout(items: Sequence[SelectItem]) -> Batch:
    return Batch.from_names([name for item in items for name in item.names if name])


class _SelectPlanner:
    def __init__(self, query: n.Select, source: p.Plan, scope: QueryScope) -> None:
        self.query, self.source, self.scope = query, source, scope
        self.rows = source.layout
        self.limits = self._evaluate_limits(query.limit) if query.limit else None

    def build_plan(self) -> p.Plan:
        query = self.query
        keys = [self._resolve_key(node) for node in (*map(self._resolve_ordinal, query.group_by), *query.cgroup_by)]
        items = self._build_items(keys)
        orderings = query.order_by
        if query.pivot_by:
            plan = self._plan_pivot(items)
        else:
            orderings = tuple(
                replace(ordering, key=self._resolve_sort_key(ordering.key, items)) for ordering in orderings
            )
            if query.context_by:
                plan = self._plan_context_by(self._inline_items(items))
            else:
                plan = self._plan_group_by(keys, items) if keys else self._plan_ungrouped(self._inline_items(items))
        if query.distinct:
            plan = p.Distinct(plan.layout, plan)
        limits = None if query.context_by else self.limits
        if orderings:
            is_rowwise = not query.pivot_by and all(
                plan.layout.find_slot(ordering.key) is not None for ordering in orderings
            )
            plan = p.Sort(plan.layout, plan, orderings, is_rowwise, limits[1] if limits else None)
        return p.Limit(plan.layout, plan, *limits) if limits else plan

    def _evaluate_limits(self, limit: n.Limit) -> tuple[int, int]:
        """Return the start and stop of `limit`. Under `context by`, a negative stop selects each group's last rows."""
        count = as_int(evaluate_constant(limit.count, self.scope), "limit")
        skip = as_int(evaluate_constant(limit.skip, self.scope), "The number of rows to skip") if limit.skip else 0
        if skip < 0:
            raise Error(f"The offset of a limit cannot be negative, but is {skip}.")
        if count < 0 and (skip or not self.query.context_by):
            raise Error(f"A limit cannot be negative ({count}), except under context by and without an offset.")
        return skip, skip + count

    # Names

    def _resolve_key(self, node: n.Node) -> SelectItem:
        """Return the item for the group key `node`, which may be the alias of a select item."""
        if isinstance(node, n.Name) and self.rows.find_slot(node) is None:
            for item in self.query.items:
                if isinstance(item, n.Alias) and item.names[0].lower() == node.name.lower():
                    return SelectItem(item.value, item.names)
        return SelectItem(strip_alias(node), (derive_column_name(node),))

    def _resolve_ordinal(self, key: n.Node) -> n.Node:
        """Resolve the ordinal in `group by 2` to its select item. If that has an aggregate, `key` stays a constant."""
        items = build_select_items(self.query.items, self.rows) if is_ordinal(key) else []
        if not (isinstance(key, n.Constant) and items and 0 < key.value <= len(items)):
            return key
        item = items[key.value - 1]
        calls = (decompose_expression(part, self.scope) for part in n.walk(item.node))
        return key if any(call and call.is_aggregate for call in calls) else n.Alias(*item)

    def _build_items(self, keys: Sequence[SelectItem]) -> list[SelectItem]:
        """Return the `keys` that are not selected, followed by the select list with key aliases resolved."""
        aliased = {key.names[0].lower(): key.node for key in keys}
        selected = [
            n.Alias(aliased[node.name.lower()], (node.name,))
            if isinstance(node, n.Name) and node.name.lower() in aliased
            else node
            for node in self.query.items
        ]
        selected_keys = (
            {compute_structural_key(item.node, self.rows) for item in build_select_items(selected, self.rows)}
            if keys
            else ()
        )
        missing = [
            n.Alias(key.node, key.names)
            for key in keys
            if compute_structural_key(key.node, self.rows) not in selected_keys
        ]
        return build_select_items([*missing, *selected], self.rows)

    def _resolve_sort_key(self, node: n.Node, items: list[SelectItem]) -> n.Node:
        """Return the sort key `node` in terms of the result columns, whose names shadow those of the source.

        Append a hidden item to `items` if the result cannot provide the key.
        """
        result = _build_layout(items)
        structural_key = compute_structural_key(node, self.rows)
        if is_ordinal(node):
            return n.Name(list(result)[node.value - 1]) if 0 < node.value <= len(list(result)) else node
        equivalent_columns = [
            n.Name(item.names[0])
            for item in items
            if len(item.names) == 1 and compute_structural_key(item.node, self.rows) == structural_key
        ]
        if names := [name for name in (node, *equivalent_columns) if result.find_slot(name) is not None]:
            return names[0]
        has_calls = any(isinstance(part, n.Call) for part in n.walk(node))
        references = list(find_column_references(node, self.rows))
        if not references or (not has_calls and None not in map(result.find_slot, references)):
            return node
        items.append(SelectItem(node, (f"{HIDDEN_PREFIX}sort{len(items)}",)))
        return make_column_reference(node, items[-1].names[0])

    def _inline_items(self, items: Sequence[SelectItem], keys: Sequence[n.Node] = ()) -> list[SelectItem]:
        structural_keys = {compute_structural_key(key, self.rows) for key in keys}

        def is_key(node: n.Node) -> bool:
            return bool(structural_keys) and compute_structural_key(node, self.rows) in structural_keys

        return [item._replace(node=inline_functions(item.node, self.scope, is_key)) for item in items]

    def _fold_keys(self, nodes: Sequence[n.Node]) -> p.Keys:
        parts = [fold_constants(node, self.rows, self.scope) for node in nodes]
        return p.Keys([part.node for part in parts], all(part.is_rowwise for part in parts))

    # Without groups

    def _plan_ungrouped(self, items: list[SelectItem]) -> p.Plan:
        with contextlib.suppress(RequiresRowsError):
            return self._plan_aggregate([], [], items, None)
        return self._plan_projection(self.source, items)

    def _plan_projection(self, source: p.Plan, items: Sequence[SelectItem]) -> p.Project:
        source, items = self._plan_analytics(source, items)
        rows = source.layout
        parts = []
        is_rowwise = True
        for item in items:
            node, is_rowwise = fold_constants(item.node, rows, self.scope) if is_rowwise else (item.node, False)
            parts.append(item._replace(node=node))
            is_rowwise &= len(item.names) == 1
            if is_rowwise and rows.get(item.names[0]) is None:  # later items may reference its alias
                rows = rows.concat_columns(Batch.from_names(item.names))
        is_rowwise &= any(has_column_references(item.node, source.layout) for item in parts if not item.is_hidden)
        return p.Project(_build_layout(parts), source, parts, is_rowwise)

    def _plan_analytics(self, source: p.Plan, items: Sequence[SelectItem]) -> tuple[p.Plan, Sequence[SelectItem]]:
        """Add a column to `source` for each analytic function in `items`. Return the new source and items."""
        over_nodes = [
            part for item in items for part in n.walk(item.node, (n.Query, n.Over)) if isinstance(part, n.Over)
        ]
        names = {node: f"{HIDDEN_PREFIX}over{number}" for number, node in enumerate(dict.fromkeys(over_nodes))}
        for keys in dict.fromkeys(node.partition_by for node in names):
            functions = {name: node for node, name in names.items() if node.partition_by == keys}
            parts = [fold_constants(key, source.layout, self.scope) for key in keys]
            partitions = p.Keys([part.node for part in parts], all(part.is_rowwise for part in parts))
            source = p.Over(
                source.layout.concat_columns(Batch.from_names(list(functions))), source, partitions, functions
            )
        columns = {id(node): make_column_reference(node, names[node]) for node in over_nodes}
        return source, [
            item._replace(node=replace_nodes(item.node, columns)) for item in items
        ] if over_nodes else items

    # Groups

    def _plan_aggregate(
        self,
        unfolded_keys: Sequence[n.Node],
        keys: Sequence[n.Node],
        items: Sequence[SelectItem],
        having: n.Node | None,
    ) -> p.Plan:
        """Plan `items` with an Aggregate node, or raise `RequiresRowsError`.

        `unfolded_keys` are the `keys` as they occur in `items`, before constant folding.
        """
        aggregation = Aggregation(unfolded_keys, self.rows, self.scope, self._find_countable_slots())
        items = aggregation.rewrite_items(items)
        having = having and aggregation.rewrite_expression(having)
        if not aggregation.names:
            raise RequiresRowsError
        source = self.source
        if aggregation.distinct_column:
            names = aggregation.names
            source = p.Aggregate(Batch.from_names(names), source, [*keys, aggregation.distinct_column], [])
            keys = list(map(make_column_reference, keys, names, strict=False))
        plan: p.Plan = p.Aggregate(Batch.from_names(aggregation.names), source, keys, aggregation.calls)
        if having:
            for item in reversed(items):
                uses = [
                    part
                    for part in n.walk(having)
                    if isinstance(part, n.Name) and part.name.lower() == item.names[0].lower()
                ]
                having = replace_nodes(having, {id(use): item.node for use in uses})
            condition, is_rowwise = fold_constants(having, plan.layout, self.scope)
            plan = p.Filter(plan.layout, plan, [condition], is_rowwise)
        project = self._plan_projection(plan, items)
        if not project.is_rowwise:
            raise RequiresRowsError
        return project

    def _find_countable_slots(self) -> list[int]:
        """Return the slots of the source's columns that have a scalar type, if the source is a stored table."""
        if not (isinstance(self.source, p.Scan) and self.source.is_stored):
            return []
        types = dict(zip(self.source.table.names, self.source.table.types, strict=True))
        return [slot for slot, name in enumerate(self.rows) if types[name].is_element_type]

    def _plan_group_by(self, keys: list[SelectItem], items: list[SelectItem]) -> p.Plan:
        query = self.query
        nodes = [inline_functions(key.node, self.scope) for key in keys]
        items = self._inline_items(items, nodes)
        having = query.having and self._inline_items([SelectItem(query.having, ())], nodes)[0].node
        intervals = [
            node for node in nodes if isinstance(node, n.Call) and derive_column_name(node.function) == "interval"
        ]
        if query.cgroup_by:
            key_count = len(query.group_by)
            orderings = [
                replace(ordering, key=nodes[self._get_key_index(ordering.key, keys)]) for ordering in query.order_by
            ]
            series = p.Keys(nodes[:key_count], self._fold_keys(nodes[:key_count]).are_rowwise)
            return p.Cumulate(_build_layout(items), self.source, series, items, having, nodes[key_count:], orderings)
        if len(intervals) > 1:
            raise Error(f"group by takes at most 1 interval, not {len(intervals)}.")
        if intervals:
            other_keys = [node for node in nodes if node is not intervals[0]]
            series = p.Keys(other_keys, self._fold_keys(other_keys).are_rowwise)
            plan = p.Intervals(
                _build_layout(items),
                self.source,
                series,
                items,
                having,
                intervals[0],
                self._extract_time_bounds(intervals[0]),
            )
            return preaggregate_bars(plan, self.scope)
        folded_keys = self._fold_keys(nodes)
        if folded_keys.are_rowwise:
            with contextlib.suppress(RequiresRowsError):
                return self._plan_aggregate(nodes, folded_keys.nodes, items, having)
        if any(isinstance(part, n.Over) for item in items for part in n.walk(item.node, n.Query)):
            raise Error("With group by, over takes only keys and built-in aggregates. Move group by to a subquery.")
        return p.Apply(_build_layout(items), self.source, p.Keys(nodes, folded_keys.are_rowwise), items, having)

    def _get_key_index(self, node: n.Node, keys: Sequence[SelectItem]) -> int:
        for key_index, key in enumerate(keys):
            is_alias = isinstance(node, n.Name) and node.name.lower() == key.names[0].lower()
            if is_alias or compute_structural_key(node, self.rows) == compute_structural_key(key.node, self.rows):
                return key_index
        raise Error(f"With cgroup by, order by takes only the keys of group by and cgroup by, not {unparse(node)}.")

    def _extract_time_bounds(self, interval: n.Call) -> list[p.Condition]:
        slot = self.rows.find_slot(bind_call_arguments(get_builtin("interval"), interval)[0])
        stages = [] if slot is None else self.query.where
        conditions = [
            fold_constants(part, self.rows, self.scope).node for stage in stages for part in split_conjuncts(stage)
        ]
        return [
            hint for hint in extract_hints(conditions, self.rows, self.scope) if self.rows.get_slot(hint[0]) == slot
        ]

    def _plan_context_by(self, items: list[SelectItem]) -> p.Plan:
        query, scope = self.query, self.scope
        keys = self._fold_keys([inline_functions(self._resolve_key(node).node, scope) for node in query.context_by])
        keeps_order = any("KEEPORDER" in hint.upper() for hint in query.hints)
        selects_only_columns = None not in map(
            self.rows.find_slot, [part.node for part in items] + [part.key for part in query.csort]
        )
        if self.limits and selects_only_columns and keys.are_rowwise and not (query.having or keeps_order):
            return self._plan_projection(
                p.GroupLimit(self.rows, self.source, keys.nodes, query.csort, self.limits), items
            )
        source, outputs = self._plan_analytics(self.source, items)
        having = query.having and inline_functions(query.having, scope)
        return p.Window(_build_layout(items), source, keys, outputs, having, query.csort, self.limits, keeps_order)

    def _plan_pivot(self, items: list[SelectItem]) -> p.Plan:
        """Plan a `pivot by` of `items`. If possible, an Aggregate node first reduces the rows to one per cell."""
        query, scope = self.query, self.scope
        if any(get_builtin_name(resolve_callee(item.node, scope)) == "asis" for item in items):
            raise Error("asis is not supported with pivot by, which keeps one value for each cell.")
        if query.is_exec and (len(items) > 1 or len(query.pivot_by) > 2 or query.order_by or query.limit):
            raise Error(
                "exec with pivot by returns a matrix, so it takes one item, two keys, and no order by or limit."
            )
        keys = self._inline_items([SelectItem(strip_alias(key), (derive_column_name(key),)) for key in query.pivot_by])
        items = self._inline_items(items)
        cells = self._fold_keys([key.node for key in keys])
        aggregation = Aggregation([key.node for key in keys], self.rows, scope)

        def rewrite_for_cells(node: n.Node) -> n.Node:
            operation = decompose_expression(node, scope)
            if operation and not operation.is_aggregate and (operation.is_elementwise or needs_grid(node, scope)):
                return replace_nodes(node, {id(part): rewrite_for_cells(part) for part in operation.parts})
            is_column = self.rows.find_slot(node) is not None
            return aggregation.rewrite_expression(n.Call(n.FunctionName("last"), (node,)) if is_column else node)

        with contextlib.suppress(RequiresRowsError):
            if cells.are_rowwise:
                outputs = [item._replace(node=rewrite_for_cells(item.node)) for item in items]
                plan = p.Aggregate(Batch.from_names(aggregation.names), self.source, cells.nodes, aggregation.calls)
                return p.Pivot(Batch.from_names([]), plan, aggregation.rewrite_items(keys), outputs)
        return p.Pivot(Batch.from_names([]), self.source, keys, items)
