"""Inline code for scalar arithmetic, where a function call would cost more than the operation.

Each fast path guards its assumptions and falls back to the generic operator, so it affects only speed.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any, cast

from jobdsl.lang import unboxing
from jobdsl.lang.emitter import (
    COMPARISONS,
    CompilationUnit,
    emit_after,
    emit_and,
    emit_attribute,
    emit_comparison,
    emit_is,
    emit_load,
    emit_type_check,
)
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import Node
from jobdsl.values import (
    DOUBLE,
    INT,
    LONG,
    Scalar,
    get_value_type,
    is_null,
    is_scalar,
)
from jobdsl.values.operators import BINARY, IN_PLACE_BINARY

ARITHMETIC = {"+": ast.Add, "-": ast.Sub, "*": ast.Mult, "/": ast.Div, "\\": ast.Div, "%": ast.Mod}
# An integer within its bound has not overflowed. The INT bound is also the size that Python compares fastest.
BOUNDS = {int: 2**30 - 1, Scalar: 2**63}

# The result types of built-ins for a scalar argument. `Scalar` represents LONG throughout this module.
RESULT_TYPES = {
    **dict.fromkeys(["sqrt", "log", "exp", "sin", "cos", "pow", "double"], float),
    **dict.fromkeys(["long", "floor", "ceil"], Scalar),
    **dict.fromkeys(["size", "strlen", "int"], int),
}

PredictedTypes = Mapping[str, type | None]


def predict_types(statements: Sequence[Node]) -> PredictedTypes:
    """Return the probable type of each variable that `statements` assign: INT, LONG, DOUBLE, or None if unknown."""
    predicted_types: dict[str, type | None] = {}
    for node in (node for statement in statements for node in n.walk(statement, skip=(n.Definition, n.Query))):
        match node:
            case n.For(n.Name(name), n.Pair()):
                value_type: type | None = int
            case n.Assign([n.Name(name)], value) | n.AugmentedAssign(_, n.Name(name), value):
                value_type = _predict_type(value, predicted_types)
            case _:
                continue
        predicted_types[name] = _promote_types(predicted_types.get(name, int), value_type)
    return predicted_types


def _predict_type(node: Node, predicted_types: PredictedTypes) -> type | None:
    if isinstance(node, n.Binary) and node.operator in ARITHMETIC:
        return (
            float
            if node.operator == "\\"
            else _promote_types(_predict_type(node.left, predicted_types), _predict_type(node.right, predicted_types))
        )
    if isinstance(node, n.Constant) and is_scalar(node.value) and get_value_type(node.value) in (INT, LONG, DOUBLE):
        return type(node.value)
    if isinstance(node, n.Call) and isinstance(node.function, n.FunctionName) and node.function.builtin:
        return RESULT_TYPES.get(node.function.name)
    return predicted_types.get(node.name) if isinstance(node, n.Name) else None


def _promote_types(a: type | None, b: type | None) -> type | None:
    if float in (a, b):
        return float
    if Scalar in (a, b):
        return Scalar
    return a and b


def _is_long_literal(node: Node) -> bool:
    return (
        isinstance(node, n.Constant)
        and _predict_type(node, {}) is Scalar
        and node.value.type is LONG
        and not is_null(node.value)
    )


def get_operator_function(node: n.Binary) -> Callable[..., Any]:
    """Return the function for the operator of `node`.

    If the left operand is an arithmetic result, nothing else references it, so the operator may overwrite it.
    """
    is_temporary = isinstance(node.left, n.Binary) and node.left.operator in ARITHMETIC
    return (IN_PLACE_BINARY.get(node.operator) if is_temporary else None) or BINARY[node.operator]


class InlineArithmetic:
    """An arithmetic expression or comparison, compiled to type guards on its leaves and native Python operators."""

    def __init__(
        self,
        unit: CompilationUnit,
        root: n.Binary,
        compile_leaf: Callable[[Node], ast.expr],
        overrides: Mapping[int, object],
        shadows: Mapping[str, str],
    ) -> None:
        self.unit = unit
        self.root = root
        self.shadows: dict[int, str] = {}
        self.steps: dict[int, ast.expr] = {}  # code that evaluates the leaves other than simple names
        self.leaves: dict[int, tuple[Node, ast.expr]] = {}
        self.operators = {root.operator}
        stack = [root.right, root.left]
        while stack:
            node = stack.pop()
            if isinstance(node, n.Binary) and node.operator in ARITHMETIC and id(node) not in overrides:
                self.operators.add(node.operator)
                stack += [node.right, node.left]
            elif isinstance(node, n.Name) and node.name in shadows and id(node) not in overrides:
                self.leaves[id(node)] = node, compile_leaf(node)
                self.shadows[id(node)] = shadows[node.name]
            else:
                evaluation, reference = unit.bind_temporary(compile_leaf(node))
                self.leaves[id(node)] = node, reference
                if evaluation is not reference:
                    self.steps[id(node)] = evaluation

    def emit_code(
        self, predicted_types: PredictedTypes, finish: Callable[[ast.expr], ast.expr], into: str = ""
    ) -> ast.expr:
        """Return the guarded fast paths and their generic fallback, to whose result `finish` is applied.

        If `into` is set, the result is assigned to that variable, and the code evaluates to its new shadow value.
        """

        def emit_result(value: ast.expr, is_long: bool = False) -> ast.expr:
            if into:
                return value if is_long else unboxing.emit_write(self.unit, into, value)
            return unboxing.emit_box(self.unit, value) if is_long else value

        result = emit_result(finish(self._emit_generic(self.root)))
        specializations = self._list_specializations(predicted_types)
        pending_steps = dict(self.steps)
        for leaf_types in reversed(specializations):
            checks, tested = (
                self._emit_first_guard(leaf_types, pending_steps) if leaf_types is specializations[0] else ([], [])
            )
            tests = {
                ast.dump(value): self._emit_type_guard(leaf_types[key], key)
                for key, (node, value) in self.leaves.items()
                if not (
                    key in tested
                    or isinstance(value, ast.Constant)
                    or (leaf_types[key] is Scalar and _is_long_literal(node))
                )
            }
            checks += tests.values()
            value, value_type = self._emit_checked(self.root, leaf_types, checks)
            result = ast.IfExp(emit_and(*checks), emit_result(value, value_type is Scalar), result)
        return emit_after(
            [emit_is(evaluation, self.leaves[key][1]) for key, evaluation in pending_steps.items()], result
        )

    def _emit_first_guard(
        self, leaf_types: dict[int, type], pending_steps: dict[int, ast.expr]
    ) -> tuple[list[ast.expr], list[int]]:
        """Return a type guard that also evaluates the last `pending_steps`, and the keys of the leaves it covers.

        `type(a := f()) is type(b := g()) is int` always evaluates both operands.
        """
        keys = list(pending_steps)[-2:]
        keys = [key for key in keys if leaf_types[key] is leaf_types[keys[-1]] is not Scalar]
        if not keys:
            return [], []
        actual_types = [self.unit.emit_call(type, pending_steps.pop(key)) for key in keys]
        return [emit_is(*actual_types, self.unit.emit_reference(leaf_types[keys[0]]))], keys

    def _emit_type_guard(self, value_type: type, key: int) -> ast.expr:
        if value_type is Scalar and key in self.shadows:
            return unboxing.emit_is_unboxed(self.shadows[key])
        value = self.leaves[key][1]
        test = emit_type_check(self.unit, value, {value_type})
        if value_type is not Scalar:
            return test
        is_long = emit_is(emit_attribute(value, "type"), self.unit.emit_reference(LONG))
        return emit_and(
            test, is_long, emit_comparison(emit_attribute(value, "raw"), "!=", ast.Constant(int(LONG.null)))
        )

    def _list_specializations(self, predicted_types: PredictedTypes) -> list[dict[int, type]]:
        """Return the combinations of leaf types to try, given `predicted_types`.

        Unknown leaves are tried as all int and as all float.
        """
        constants = {key: type(leaf.value) for key, (_, leaf) in self.leaves.items() if isinstance(leaf, ast.Constant)}
        if set(constants.values()) == {str} and self.operators <= {"+", *COMPARISONS}:
            return [dict.fromkeys(self.leaves, str)]
        if not set(constants.values()) <= {int, float}:
            return []
        inferred_types = {
            key: _predict_type(node, predicted_types) for key, (node, _) in self.leaves.items()
        } | constants
        if None not in inferred_types.values():
            defaults: list[type] = [int]
        elif float in inferred_types.values():
            defaults = [float, int]
        else:
            defaults = [int, float]
        return [{key: value_type or default for key, value_type in inferred_types.items()} for default in defaults]

    def _emit_generic(self, node: Node) -> ast.expr:
        if id(node) in self.leaves:
            return self.leaves[id(node)][1]
        assert isinstance(node, n.Binary)
        operands = self._emit_generic(node.left), self._emit_generic(node.right)
        return self.unit.set_location(self.unit.emit_call(get_operator_function(node), *operands), node.span)

    def _emit_raw_long(self, leaf: Node) -> ast.expr:
        if isinstance(leaf, n.Constant) and _is_long_literal(leaf):
            return ast.Constant(leaf.value.raw)
        return (
            emit_load(self.shadows[id(leaf)])
            if id(leaf) in self.shadows
            else emit_attribute(self.leaves[id(leaf)][1], "raw")
        )

    def _emit_checked(self, node: Node, leaf_types: dict[int, type], checks: list[ast.expr]) -> tuple[ast.expr, type]:
        """Return native code for `node` and its type. The value is neither null nor infinite if `checks` pass."""
        value, value_type = self._emit_native(node, leaf_types, checks)
        if value_type is float:
            evaluation, value = self.unit.bind_temporary(value)
            checks.append(emit_comparison(ast.BinOp(evaluation, ast.Sub(), value), "==", ast.Constant(0.0)))
        return value, value_type

    def _emit_native(self, node: Node, leaf_types: dict[int, type], checks: list[ast.expr]) -> tuple[ast.expr, type]:
        """Return native code for `node` and its type, and append the guards it needs to `checks`.

        Null and infinity propagate through float arithmetic, so the caller can check for them once.
        """
        if id(node) in self.leaves:
            value_type = leaf_types[id(node)]
            return self._emit_raw_long(node) if value_type is Scalar else self.leaves[id(node)][1], value_type
        assert isinstance(node, n.Binary)
        operator = node.operator
        if operator in COMPARISONS:
            left, right = (self._emit_checked(operand, leaf_types, checks)[0] for operand in (node.left, node.right))
            return emit_comparison(left, operator, right), bool
        is_division = operator in ("/", "\\", "%")
        left, left_type = self._emit_native(node.left, leaf_types, checks)
        right, right_type = (self._emit_checked if is_division else self._emit_native)(node.right, leaf_types, checks)
        value_type = float if operator == "\\" else _promote_types(right_type, left_type) or left_type
        if is_division:
            evaluation, right = self.unit.bind_temporary(right)
            checks.append(evaluation)
        value: ast.expr = ast.BinOp(
            left, ast.FloorDiv() if operator == "/" and value_type in BOUNDS else ARITHMETIC[operator](), right
        )
        if value_type in BOUNDS and not is_division:
            evaluation, value = self.unit.bind_temporary(value)
            limits = [("<", BOUNDS[value_type]), (">", -BOUNDS[value_type])]
            if operator in ("+", "-") and isinstance(right, ast.Constant) and cast(int, right.value) >= 0:
                # A non-negative constant can overflow in only one direction.
                limits = limits[:1] if operator == "+" else limits[1:]
            checks += [
                emit_comparison(side, test, ast.Constant(limit))
                for side, (test, limit) in zip((evaluation, value), limits, strict=False)
            ]
        return value, value_type
