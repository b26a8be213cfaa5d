"""Inline code for calls and indexing, where a function call would cost more than the operation.

Each fast path guards its assumptions and falls back to the generic function, so it affects only speed.
"""

import ast

from jobdsl.lang.emitter import (
    LOAD,
    STORE,
    CompilationUnit,
    emit_after,
    emit_and,
    emit_attribute,
    emit_call,
    emit_is,
    emit_load,
    emit_or,
    emit_store,
    emit_type_check,
)
from jobdsl.lang.intrinsics import Intrinsic
from jobdsl.values import (
    Dictionary,
    Function,
    Vector,
    assign_item,
    copy_value,
    index_value,
)
from jobdsl.values.scalars import NATIVE_TYPES


def emit_copy(unit: CompilationUnit, value: ast.expr) -> ast.expr:
    """Return inline code for `copy_value(value)`."""
    evaluation, reference = unit.bind_temporary(value)
    is_primitive = emit_or(
        emit_is(unit.emit_call(type, evaluation), unit.emit_reference(int)),
        emit_is(unit.emit_call(type, reference), unit.emit_reference(float)),
    )
    return ast.IfExp(is_primitive, reference, unit.emit_call(copy_value, reference))


def emit_intrinsic_call(
    unit: CompilationUnit, function: Function, intrinsic: Intrinsic, arguments: list[ast.expr]
) -> ast.expr:
    """Return a call of `intrinsic` with `arguments` that falls back to the built-in `function`."""
    steps: list[ast.expr] = []
    arguments = [_bind_operand(unit, argument, steps) for argument in arguments]
    tests = [
        emit_type_check(unit, argument, classes)
        for argument, classes in zip(arguments, intrinsic.argument_types, strict=True)
        if not (isinstance(argument, ast.Constant) and type(argument.value) in classes)
    ]
    if intrinsic.guard:
        tests.append(unit.emit_call(intrinsic.guard, *arguments))
    guard = emit_and(*steps, *tests)
    return ast.IfExp(guard, unit.emit_call(intrinsic.function, *arguments), unit.emit_call(function, *arguments))


def emit_get_item(unit: CompilationUnit, target: ast.expr, key: ast.expr) -> ast.expr:
    """Return inline code for `target[key]`."""
    steps: list[ast.expr] = []
    target = _bind_operand(unit, target, steps)
    key = _bind_operand(unit, key, steps)
    entry_name = unit.allocate_temporary()
    entry = ast.NamedExpr(
        emit_store(entry_name), emit_call(emit_attribute(emit_attribute(target, "entries"), "get"), key)
    )
    in_dictionary = emit_and(
        _emit_dictionary_guard(unit, target, key), ast.Compare(entry, [ast.IsNot()], [ast.Constant(None)])
    )
    otherwise = ast.IfExp(in_dictionary, emit_load(entry_name), unit.emit_call(index_value, target, key))
    return emit_after(
        steps,
        ast.IfExp(
            _emit_vector_guard(unit, target, key),
            emit_call(emit_attribute(target, Vector.item.__name__), key),
            otherwise,
        ),
    )


def emit_set_item(unit: CompilationUnit, target: ast.expr, key: ast.expr, value: ast.expr) -> ast.stmt:
    """Return inline code for `target[key] = value`."""
    steps: list[ast.expr] = []
    target, key, value = (_bind_operand(unit, operand, steps) for operand in (target, key, value))
    has_element_type = emit_is(
        emit_call(emit_attribute(unit.emit_reference(NATIVE_TYPES), "get"), unit.emit_call(type, value)),
        emit_attribute(target, "type"),
    )
    entry = ast.Assign([ast.Subscript(emit_attribute(target, "entries"), key, STORE)], value)
    fallback = ast.Expr(unit.emit_call(assign_item, target, ast.Tuple([key], LOAD), value))
    otherwise = ast.If(emit_and(_emit_dictionary_guard(unit, target, key), has_element_type), [entry], [fallback])
    in_vector = ast.Expr(emit_call(emit_attribute(target, Vector.put.__name__), key, value))
    return ast.If(emit_and(*steps, _emit_vector_guard(unit, target, key)), [in_vector], [otherwise])


def emit_append(unit: CompilationUnit, function: Function, target: ast.expr, value: ast.expr) -> ast.stmt:
    """Return inline code for the statement `target.append!(value)`, with `function` as the fallback."""
    steps: list[ast.expr] = []
    target, value = _bind_operand(unit, target, steps), _bind_operand(unit, value, steps)
    has_element_type = emit_is(unit.emit_call(type, value), emit_attribute(emit_attribute(target, "type"), "native"))
    direct, fallback = (
        emit_call(emit_attribute(target, Vector.append.__name__), value),
        unit.emit_call(function, target, value),
    )
    return ast.Expr(
        ast.IfExp(emit_and(*steps, emit_type_check(unit, target, {Vector}), has_element_type), direct, fallback)
    )


def _bind_operand(unit: CompilationUnit, value: ast.expr, steps: list[ast.expr]) -> ast.expr:
    """Return a name or constant for `value`. If it needs evaluation, append an always-true test for it to `steps`."""
    evaluation, reference = unit.bind_temporary(value)
    if evaluation is not reference:
        steps.append(emit_is(evaluation, reference))
    return reference


def _emit_vector_guard(unit: CompilationUnit, target: ast.expr, key: ast.expr) -> ast.expr:
    return emit_and(emit_type_check(unit, target, {Vector}), emit_type_check(unit, key, {int}))


def _emit_dictionary_guard(unit: CompilationUnit, target: ast.expr, key: ast.expr) -> ast.expr:
    return emit_and(
        emit_type_check(unit, target, {Dictionary}),
        emit_is(unit.emit_call(type, key), emit_attribute(target, "key_class")),
    )
