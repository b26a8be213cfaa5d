"""Inlining of simple user-defined functions, so that they are vectorized over all groups like any expression."""

from collections.abc import Callable
from itertools import islice

from jobdsl.errors import Error
from jobdsl.query.expressions import TRUE, bind_call_arguments, decompose_expression, mark_shared, resolve_callee
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n

_MAX_NODE_COUNT = 400
_MAX_CALL_DEPTH = 8


class _NotInlinable(Exception):
    pass


def inline_functions(node: n.Node, scope: QueryScope, is_key: Callable[[n.Node], bool] = lambda node: False) -> n.Node:
    """Return `node` with each call of a function that consists of assignments and a return replaced by its body.

    A call is not inlined if it may have a side effect, or if an argument contains a group key (`is_key`), which the
    function must receive as a column. `count(distinct x)` is rewritten to the equivalent `nunique`.
    """
    if isinstance(node, n.Name | n.Constant | n.Query | n.Definition | n.Metacode):
        return node
    match node:
        case n.Over(call):  # the Over operator needs the original callee
            return n.map_children(
                node, lambda child: child if child is call else inline_functions(child, scope, is_key)
            )
        case n.Call(n.FunctionName("count", True), (n.Call(n.FunctionName("distinct", True), (operand,), ()),), ()):
            return n.Call(n.FunctionName("nunique"), (inline_functions(operand, scope, is_key), TRUE), span=node.span)
    if (
        isinstance(node, n.Call)
        and _find_definition(node, scope)
        and not any(map(is_key, islice(n.walk(node), 1, None)))
    ):
        try:
            return _expand_node(node, None, scope, 0)
        except _NotInlinable, Error:
            pass
    replacements = {id(child): inline_functions(child, scope, is_key) for child in n.iter_children(node)}
    is_unchanged = all(replacements[id(child)] is child for child in n.iter_children(node))
    return node if is_unchanged else n.map_children(node, lambda child: replacements[id(child)])


def _find_definition(call: n.Call, scope: QueryScope) -> n.Definition | None:
    return getattr(resolve_callee(call, scope), "definition", None)


def _expand_node(node: n.Node, variables: dict[str, n.Node] | None, scope: QueryScope, depth: int) -> n.Node:
    """Inline the calls in `node`, or raise `_NotInlinable`.

    `variables` holds the locals of the enclosing function, and is None in the query itself.
    """
    match node:
        case n.Constant() | n.Omitted():
            return node
        case n.Name() | n.Attribute(n.Name()) if variables is None:
            return node
        case n.Name(name) if variables and name in variables:
            return variables[name]
        case n.Call(callee) if variables is not None and not isinstance(callee, n.FunctionName):
            raise _NotInlinable
        case n.Call() | n.Unary() | n.Binary() | n.Pair() | n.Index() | n.VectorOf() | n.Keyword():
            callees = [id(node.function)] if isinstance(node, n.Call) else []
            node = n.map_children(
                node,
                lambda operand: operand if id(operand) in callees else _expand_node(operand, variables, scope, depth),
            )
        case _:
            raise _NotInlinable
    if not isinstance(node, n.Call):
        return node
    if definition := _find_definition(node, scope):
        return _expand_body(definition, node, scope, depth + 1)
    operation = decompose_expression(node, scope)
    if not (operation and (operation.is_elementwise or getattr(operation.function, "grouped_implementation", None))):
        raise _NotInlinable
    if getattr(operation.function, "is_mutating", False):
        raise _NotInlinable
    return node


def _expand_body(definition: n.Definition, call: n.Call, scope: QueryScope, depth: int) -> n.Node:
    function = resolve_callee(call, scope)
    assert function
    if depth > _MAX_CALL_DEPTH or definition.captures or getattr(function, "gaps", None):
        raise _NotInlinable
    names = [parameter.name for parameter in function.parameters]
    variables = dict(zip(names, bind_call_arguments(function, call), strict=True))
    for statement in definition.body:
        match statement:
            case n.Assign((n.Name(name),), value, False) if name not in names:
                variables[name] = mark_shared(_check_node_count(_expand_node(value, variables, scope, depth)))
            case n.Return(value) if value is not None:
                return _check_node_count(_expand_node(value, variables, scope, depth))
            case _:
                break
    raise _NotInlinable


def _check_node_count(node: n.Node) -> n.Node:
    """Return `node`, or raise `_NotInlinable` if it is too large. Each variable used twice doubles the size."""
    if next(islice(n.walk(node), _MAX_NODE_COUNT, None), None):
        raise _NotInlinable
    return node
