"""Keeps LONG variables unboxed in loops, because allocating a `Scalar` costs more than the arithmetic.

Each such variable has a shadow variable. If the shadow is a Python integer, that is the variable's value. If it is
None, the variable itself is up to date.
"""

import ast
from collections.abc import Mapping

from jobdsl.lang.emitter import CompilationUnit, emit_is, emit_load, emit_store
from jobdsl.syntax import nodes as n
from jobdsl.values import LONG, Scalar, Value


def find_candidates(loop: n.Node, predicted_types: Mapping[str, type | None]) -> list[str]:
    """Return the variables that `loop` assigns, that are probably LONG, and that it never accesses indirectly."""
    assigned: set[str] = set()
    excluded: list[n.Node] = []
    for node in n.walk(loop):
        match node:
            case n.Query() | n.Metacode() | n.Definition() | n.Shadowed():
                return []
            case n.Assign([n.Name(name)]) | n.AugmentedAssign(_, n.Name(name)):
                assigned.add(name)
            case n.Assign(targets):
                excluded += targets
            case n.For(variable) | n.Try(_, variable):
                excluded.append(variable)
            case n.Call(n.FunctionName(builtin=False, link=link)):
                if any(parameter.mutable for parameter in link.function.parameters):
                    excluded += [*node.arguments, *(keyword.value for keyword in node.keywords)]
    assigned -= {node.name for node in excluded if isinstance(node, n.Name)}
    return sorted(name for name in assigned if predicted_types.get(name) is Scalar)


def wrap_loop(unit: CompilationUnit, loop: list[ast.stmt], shadows: Mapping[str, str]) -> list[ast.stmt]:
    """Wrap `loop` so that `shadows` are initialized before it and written back on every exit from it."""
    if not shadows:
        return loop
    updates: list[ast.stmt] = [
        ast.If(emit_is_unboxed(shadow), [ast.Assign([emit_store(name)], emit_box(unit, emit_load(shadow)))], [])
        for name, shadow in shadows.items()
    ]
    return [ast.Assign(list(map(emit_store, shadows.values())), ast.Constant(None)), ast.Try(loop, [], [], updates)]


def emit_read(unit: CompilationUnit, name: str, shadow: str) -> ast.expr:
    """Return an expression that reads the variable `name`, from `shadow` if that holds the value."""
    return ast.IfExp(emit_is(emit_load(shadow), ast.Constant(None)), emit_load(name), emit_box(unit, emit_load(shadow)))


def emit_write(unit: CompilationUnit, name: str, value: ast.expr) -> ast.expr:
    """Return an expression that assigns `value` to the variable `name` and evaluates to its new shadow value."""
    return unit.emit_call(_unbox_long, ast.NamedExpr(emit_store(name), value))


def emit_is_unboxed(shadow: str) -> ast.expr:
    """Return a test that `shadow` holds the variable's value."""
    return ast.Compare(emit_load(shadow), [ast.IsNot()], [ast.Constant(None)])


def emit_box(unit: CompilationUnit, number: ast.expr) -> ast.expr:
    """Return an expression that boxes the Python integer `number` as a LONG."""
    return unit.emit_call(Scalar, unit.emit_reference(LONG), number)


def _unbox_long(value: Value) -> int | None:
    return value.raw if type(value) is Scalar and value.type is LONG and value.raw != LONG.null else None
