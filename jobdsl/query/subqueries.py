"""Rewrites that let a subquery run once, or as part of the outer query's plan."""

from collections.abc import Iterator
from dataclasses import replace

from jobdsl.query.batches import Batch
from jobdsl.query.expressions import (
    JOIN_KINDS,
    find_outer_references,
    iterate_table_names,
    replace_nodes,
    split_conjuncts,
)
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n


def rewrite_for_exists(query: n.Query) -> n.Query:
    """Replace the constant select list of `query` by `*`: `select 1` returns one row even if no row matches."""
    is_constant = isinstance(query, n.Select) and all(isinstance(item, n.Constant) for item in query.items)
    if isinstance(query, n.Select) and is_constant and query.source and not query.group_by:
        return replace(query, items=(n.Star(),))
    return query


def decorrelate_exists(query: n.Query, outer: Batch, scope: QueryScope) -> tuple[list[n.Node], n.Select] | None:
    """Rewrite `exists(query)` as a semi-join. Return the key columns of `outer` and a query for the inner keys.

    Return None unless every outer reference is in an equality in the last stage of the where clause.
    """
    references = {id(part) for part in find_outer_references(query, outer)}
    if not (references and isinstance(query, n.Select) and query.source and query.where):
        return None
    is_simple = all(isinstance(item, n.Star | n.Name | n.Attribute) for item in query.items)
    if not is_simple or query != n.Select(query.items, query.source, query.where):
        return None
    tables = set(iterate_table_names(query.source))

    def is_inner_column(side: n.Node) -> bool:
        if isinstance(side, n.Attribute):
            return side.target in tables
        return isinstance(side, n.Name) and side.name not in scope.variables

    outer_keys: list[n.Node] = []
    inner_keys: list[n.Node] = []
    residual_conditions = []
    for part in split_conjuncts(query.where[-1]):
        sides = sorted(n.iter_children(part), key=lambda side: id(side) in references)
        if (
            isinstance(part, n.Binary)
            and part.operator == "=="
            and id(sides[1]) in references
            and is_inner_column(sides[0])
        ):
            inner_keys.append(n.Alias(sides[0], (f"#{len(inner_keys)}",)))
            outer_keys.append(sides[1])
        else:
            residual_conditions.append(part)
    if len(outer_keys) < len(references):
        return None
    last_stage = (n.make_conjunction(residual_conditions),) if residual_conditions else ()
    return outer_keys, replace(query, items=tuple(inner_keys), where=(*query.where[:-1], *last_stage))


def inline_common_table(node: n.Node) -> n.Node:
    """Rewrite `node`, a `with` whose table is read once in a from clause, as a nested query, which can be streamed."""
    if not isinstance(node, n.With):
        return node
    body = inline_common_table(node.body)
    name = n.Name(node.name)
    table = node.table
    if isinstance(body, n.Select) and isinstance(table, n.Select) and not (table.is_exec or node.columns):
        use_count = sum(part == name for part in n.walk(body))
        for reader, source in _iterate_sources(body.source, body):
            reader_nodes = (part for child in n.iter_children(reader) for part in n.walk(child, n.Query))
            qualifier_count = sum(isinstance(part, n.Attribute) and part.target == name for part in reader_nodes)
            alias = source.names if isinstance(source, n.Alias) and source.value == name else None
            if (alias or source == name) and use_count == qualifier_count + 1 and not (reader.map or body.map):
                return replace_nodes(body, {id(source): n.Alias(table, alias or (node.name,), span=source.span)})
    return replace(node, body=body)


def _iterate_sources(source: n.Node | None, reader: n.Select) -> Iterator[tuple[n.Select, n.Node]]:
    """Yield each table in the from clause `source`, recursively, with the select that reads it."""
    match source:
        case (n.Select() as inner) | n.Alias(n.Select() as inner):
            yield from _iterate_sources(inner.source, inner)
        case n.Join(_, left, right):
            yield from (*_iterate_sources(left, reader), *_iterate_sources(right, reader))
        case n.Call(n.FunctionName(function, True), (left, right, *_)) if function in JOIN_KINDS:
            yield from (*_iterate_sources(left, reader), *_iterate_sources(right, reader))
        case n.Name() | n.Alias():
            yield reader, source
