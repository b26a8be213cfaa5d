"""Metacode: an unevaluated expression as a value, together with its defining scope."""

from collections import ChainMap
from dataclasses import replace
from typing import Any

from jobdsl import values
from jobdsl.errors import Error
from jobdsl.lang.linker import Link
from jobdsl.lang.scope import Columns, Scope
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import Node
from jobdsl.syntax.printer import unparse
from jobdsl.values import Function, Table, Value, as_vector, copy_value, get_value_type, is_scalar, to_text, typestr
from jobdsl.values.context import get_context
from jobdsl.values.formatting import format_item
from jobdsl.values.registry import Builtin


class Code(values.Code):
    """The syntax tree of an expression, and the scope in which its names are resolved."""

    def __init__(self, node: Node, scope: Scope) -> None:
        self.node = node
        self.scope = scope

    def to_string(self) -> str:
        return f"< {unparse(self.node)} >"

    def evaluate(self, columns: Columns = None) -> Value:
        return self.scope.evaluate(self.node, columns)

    def evaluate_on(self, table: Table) -> Value:
        return self.evaluate(_TableColumns(table))


class _TableColumns:
    def __init__(self, table: Table) -> None:
        self.table = table

    def get(self, name: str) -> Value:
        return None if self.table.find_column_index(name) is None else self.table.get_column(name)

    def __iter__(self) -> Any:
        return iter(self.table.names)


class Composer:
    """Combines metacode fragments and ordinary values into one `Code`, merging their scopes."""

    def __init__(self) -> None:
        self.variables: ChainMap[str, Value] = ChainMap()
        self.functions: dict[str, Link] = {}

    def to_node(self, value: Value) -> Node:
        if not isinstance(value, Code):
            return embed_value(value)
        variables = value.scope.variables
        self.functions = self.functions | dict(value.scope.functions)
        if any(variables is mapping for mapping in self.variables.maps):
            return value.node
        # The same name may have different values in the scopes of two fragments.
        used_names = [name for name in n.collect_referenced_names(value.node) if name in variables]
        conflicts = {
            name: embed_value(variables[name])
            for name in used_names
            if self.variables.get(name, variables[name]) is not variables[name]
        }
        if variables is get_session_variables():
            self.variables.maps.append(variables)
        else:
            self.variables.maps.insert(0, {name: variables[name] for name in used_names if name not in conflicts})
        return substitute_names(value.node, conflicts) if conflicts else value.node

    def build_code(self, node: Node) -> Code:
        mappings = [mapping for mapping in self.variables.maps if mapping or mapping is get_session_variables()]
        return Code(node, Scope(mappings[0] if len(mappings) == 1 else ChainMap(*mappings), self.functions))


def get_session_variables() -> Any:
    """Return the variables of the current session, or an empty dictionary if no script is running."""
    interpreter = get_context().interpreter
    return interpreter.variables if interpreter else {}


def embed_value(value: Value) -> Node:
    """Return a node that embeds `value` in metacode."""
    if isinstance(value, Builtin):
        return n.FunctionName(value.name)
    if isinstance(value, Function):
        return n.FunctionName(value.to_string(), False, Link(value))
    if isinstance(value, Table):
        return n.Constant(value.name or "t", value, id(value))
    text = "NULL" if value is None else (format_item(value) or to_text(value) or '""')
    return n.Constant(
        text, copy_value(value), hash(get_value_type(value).name) ^ hash(value) | 1 if is_scalar(value) else id(value)
    )


def substitute_names(node: Node, replacements: dict[str, Node]) -> Node:
    """Return `node` with the names in `replacements` replaced, except inside function definitions."""
    if isinstance(node, n.Name):
        return replacements.get(node.name, node)
    return (
        node
        if isinstance(node, n.Definition)
        else n.map_children(node, lambda child: substitute_names(child, replacements))
    )


def expand_macros(node: Node, scope: Scope) -> Node:
    """Return `node` with each `_$name` and `_$$name` replaced by the columns that the variable in `scope` names."""
    if not any(map(n.has_macro, n.walk(node))):
        return node
    expanded = _expand_node(node, scope)
    return expanded[0] if len(expanded) == 1 else n.TupleOf(tuple(expanded), span=node.span)


def _expand_node(node: Node, scope: Scope) -> list[Node]:
    """Return one node per column that `node` expands to. They are spliced into a list, and form a tuple elsewhere."""
    if isinstance(node, n.Macro):
        return [n.Name(name, span=node.span) for name in _get_macro_columns(node.name, node.many, scope)]
    if isinstance(node, n.Ordering):
        return [replace(node, key=key) for key in _expand_node(node.key, scope)]
    if isinstance(node, n.Definition | n.Metacode):
        return [node]
    new_fields: dict[str, Any] = {}
    for field, value in n.get_fields(node).items():
        if isinstance(value, Node):
            new_fields[field] = expand_macros(value, scope)
        elif type(value) is tuple and all(isinstance(item, Node) for item in value):
            is_spliced = isinstance(node, n.Query | n.VectorOf | n.TupleOf)
            lists = (_expand_node(item, scope) if is_spliced else [expand_macros(item, scope)] for item in value)
            new_fields[field] = tuple(item for items in lists for item in items)
    node = replace(node, **new_fields)
    if not (text := n.get_macro_name(node)):
        return [node]
    names = _get_macro_columns(text[1:].lstrip("$"), text.startswith("_$$"), scope)
    if not isinstance(node, n.Alias):
        return [replace(node, name=name) for name in names]  # type: ignore[call-arg]
    return list(n.expand_select_item(replace(node, names=tuple(names))))


def _get_macro_columns(variable: str, is_multiple: bool, scope: Scope) -> list[str]:
    value = scope.lookup(variable)
    if not get_value_type(value).is_text or not (is_multiple or is_scalar(value)):
        raise Error(
            f"'{variable}' must hold {'the names of columns' if is_multiple else 'the name of one column'}, not "
            f"{typestr(value)}."
        )
    return as_vector(value).to_strings()
