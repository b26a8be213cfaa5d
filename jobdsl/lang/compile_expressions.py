"""Compiles expressions to Python AST nodes."""

import ast
from abc import abstractmethod
from collections.abc import Callable

from jobdsl.lang import inline_arithmetic, inline_calls, runtime, unboxing
from jobdsl.lang.emitter import (
    COMPARISONS,
    LOAD,
    CompilationUnit,
    emit_and,
    emit_attribute,
    emit_call,
    emit_is,
    emit_load,
    emit_or,
    emit_store,
    emit_tuple,
)
from jobdsl.lang.functions import AdverbFunction, ClockPartial, ScriptFunction
from jobdsl.lang.intrinsics import INTRINSICS
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.nodes import Node
from jobdsl.values import (
    DEFAULT,
    Function,
    Pair,
    Partial,
    Value,
    call_function,
    copy_value,
    get_member,
    index_value,
    is_scalar,
    is_truthy,
)
from jobdsl.values.argument_names import LABELLED_BUILTINS, call_with_labels
from jobdsl.values.operators import BINARY, UNARY
from jobdsl.values.registry import get_builtin

CLOCK_FUNCTIONS = (n.FunctionName("today"), n.FunctionName("now"))


class ExpressionCompiler:
    """Compiles expressions. Each node class is dispatched to the method `visit_<class name>`.

    Subclasses define where variables are stored.
    """

    def __init__(self) -> None:
        self.unit = CompilationUnit()
        self.is_hot = False  # whether the code may run often enough to justify emitting fast paths
        self.predicted_types: inline_arithmetic.PredictedTypes = {}
        self.shadows: dict[str, str] = {}  # shadow variables of the LONGs unboxed by the enclosing loops
        self.overrides: dict[int, ast.expr] = {}  # single-use replacement code, keyed by node id

    @abstractmethod
    def emit_variables(self) -> ast.expr:
        """Return an expression that evaluates to the mapping of variables in scope."""

    @abstractmethod
    def emit_scope(self, node: Node) -> ast.expr:
        """Return an expression that evaluates to the `Scope` for the query or metacode `node`."""

    @abstractmethod
    def compile_closure(self, definition: n.Definition) -> ScriptFunction: ...

    def compile_expression(self, node: Node) -> ast.expr:
        if self.overrides and id(node) in self.overrides:
            return self.overrides.pop(id(node))
        visit = getattr(self, "visit_Query" if isinstance(node, n.Query) else f"visit_{type(node).__name__}", None)
        if visit is None:
            raise ScriptError(f"This {type(node).__name__} expression cannot be used as a value here.", node.span)
        return self.unit.set_location(visit(node), node.span)

    def compile_condition(self, node: Node) -> ast.expr:
        """Compile `node` as the condition of an `if` or a loop, where && and || short-circuit."""
        if isinstance(node, n.Binary) and node.operator in ("&&", "||") and not get_shared_operand(node):
            return (emit_and if node.operator == "&&" else emit_or)(
                self.compile_condition(node.left), self.compile_condition(node.right)
            )
        if isinstance(node, n.Binary) and node.operator in COMPARISONS:
            return self.compile_operation(node, lambda result: self.unit.emit_call(is_truthy, result))
        evaluation, reference = self.unit.bind_temporary(self.compile_expression(node))
        if isinstance(evaluation, ast.Constant):
            return self.unit.set_location(self.unit.emit_call(is_truthy, evaluation), node.span)
        return self.unit.set_location(
            emit_or(emit_is(evaluation, ast.Constant(True)), self.unit.emit_call(is_truthy, reference)), node.span
        )

    def compile_unaliased(self, node: Node) -> ast.expr:
        """Compile `node` so that its value is copied if it may be aliased."""
        match node:
            case n.Call(n.FunctionName("asis", True), [shared], []):
                return self.compile_expression(shared)
        value = self.compile_expression(node)
        is_new = isinstance(node, n.Constant | n.VectorOf | n.TupleOf | n.DictOf | n.Pair)
        is_new |= isinstance(node, n.Binary) and node.operator not in ("$", "@", "<-")
        # The result of a handle's method, such as a job's payload, is not copied, so that changes reach the handle.
        if is_new or isinstance(node, n.MethodCall):
            return value
        return inline_calls.emit_copy(self.unit, value) if self.is_hot else self.unit.emit_call(copy_value, value)

    def compile_operation(
        self, node: n.Binary, finish: Callable[[ast.expr], ast.expr] = lambda result: result, into: str = ""
    ) -> ast.expr:
        """Compile the binary operation `node`. See `InlineArithmetic.emit_code` for `finish` and `into`."""
        if self.is_hot and (node.operator in inline_arithmetic.ARITHMETIC or node.operator in COMPARISONS):
            result = inline_arithmetic.InlineArithmetic(
                self.unit, node, self.compile_expression, self.overrides, self.shadows
            ).emit_code(self.predicted_types, finish, into)
        else:
            is_builtin = node.operator not in BINARY
            function = (
                get_builtin(n.OPERATOR_FUNCTIONS[node.operator])
                if is_builtin
                else inline_arithmetic.get_operator_function(node)
            )
            result = finish(
                self.unit.emit_call(function, self.compile_expression(node.left), self.compile_expression(node.right))
            )
            result = unboxing.emit_write(self.unit, into, result) if into else result
        return self.unit.set_location(result, node.span)

    def emit_get_item(self, target: ast.expr, keys: list[ast.expr]) -> ast.expr:
        if self.is_hot and len(keys) == 1:
            return inline_calls.emit_get_item(self.unit, target, keys[0])
        return self.unit.emit_call(index_value, target, *keys)

    def compile_indices(self, node: n.Index) -> list[ast.expr]:
        return [self.compile_argument(key) for key in node.indices]

    def compile_argument(self, node: Node) -> ast.expr:
        return self.unit.emit_reference(DEFAULT) if isinstance(node, n.Omitted) else self.compile_expression(node)

    def compile_arguments(self, node: n.Call | n.Partial | n.MethodCall) -> tuple[ast.expr, ast.expr]:
        """Compile the arguments of `node` to a tuple of positional arguments and a dictionary of keyword arguments."""
        positional = emit_tuple(map(self.compile_argument, node.arguments))
        names: list[ast.expr | None] = [ast.Constant(keyword.name) for keyword in node.keywords]
        return positional, ast.Dict(names, [self.compile_expression(keyword.value) for keyword in node.keywords])

    def emit_generic_call(self, function: ast.expr, node: n.Call | n.MethodCall) -> ast.expr:
        positional, keywords = self.compile_arguments(node)
        return ast.Call(
            self.unit.emit_reference(call_function),
            [function, ast.Starred(positional, LOAD)],
            [ast.keyword(None, keywords)],
        )

    # Values

    def visit_Constant(self, node: n.Constant) -> ast.expr:
        value = self.unit.emit_reference(node.value)
        return value if is_scalar(node.value) or node.identity else self.unit.emit_call(copy_value, value)

    def visit_Omitted(self, node: n.Omitted) -> ast.expr:
        return ast.Constant(None)

    def visit_Name(self, node: n.Name) -> ast.expr:
        return (
            unboxing.emit_read(self.unit, node.name, self.shadows[node.name])
            if node.name in self.shadows
            else emit_load(node.name)
        )

    def visit_SharedName(self, node: n.SharedName) -> ast.expr:
        return self.unit.emit_call(runtime.get_shared_table, ast.Constant(node.name))

    def visit_FunctionName(self, node: n.FunctionName) -> ast.expr:
        if node.builtin:
            return self.unit.emit_reference(get_builtin(node.name))
        return emit_attribute(self.unit.emit_reference(node.link), "function")

    def visit_Shadowed(self, node: n.Shadowed) -> ast.expr:
        variable_value = emit_call(emit_attribute(self.emit_variables(), "get"), ast.Constant(node.variable.name))
        return self.unit.emit_call(
            runtime.resolve_shadowed_function, variable_value, self.compile_expression(node.function)
        )

    def visit_Alias(self, node: n.Alias) -> ast.expr:
        return self.compile_expression(node.value)

    def visit_VectorOf(self, node: n.VectorOf) -> ast.expr:
        return self.unit.emit_call(runtime.make_vector, *map(self.compile_expression, node.items))

    def visit_TupleOf(self, node: n.TupleOf) -> ast.expr:
        return self.unit.emit_call(runtime.make_tuple, *map(self.compile_expression, node.items))

    def visit_DictOf(self, node: n.DictOf) -> ast.expr:
        columns = (self.visit_VectorOf(n.VectorOf(items)) for items in (node.keys, node.values))
        return self.unit.emit_call(runtime.make_dictionary, *columns)

    def visit_Pair(self, node: n.Pair) -> ast.expr:
        return self.unit.emit_call(Pair, self.compile_expression(node.low), self.compile_expression(node.high))

    def visit_Attribute(self, node: n.Attribute) -> ast.expr:
        return self.unit.emit_call(get_member, self.compile_expression(node.target), ast.Constant(node.name))

    def visit_Index(self, node: n.Index) -> ast.expr:
        return self.emit_get_item(self.compile_expression(node.target), self.compile_indices(node))

    # Operators

    def visit_Unary(self, node: n.Unary) -> ast.expr:
        return self.unit.emit_call(UNARY[node.operator], self.compile_expression(node.operand))

    def visit_Binary(self, node: n.Binary) -> ast.expr:
        if not (middle := get_shared_operand(node)):
            return self.compile_operation(node)
        self.overrides[id(middle)], reference = self.unit.bind_temporary(self.compile_expression(middle))
        left = self.compile_expression(node.left)
        self.overrides[id(middle)] = reference
        return self.unit.emit_call(BINARY[node.operator], left, self.compile_expression(node.right))

    def visit_Conditional(self, node: n.Conditional) -> ast.expr:
        """Compile `node`, `test ? a : b`.

        A scalar test evaluates one branch; any other evaluates both, element-wise.
        """
        unit = self.unit
        evaluate_test, test = unit.bind_temporary(self.compile_expression(node.test))
        decision, then, otherwise = unit.allocate_temporary(), unit.allocate_temporary(), unit.allocate_temporary()
        store_decision = ast.NamedExpr(
            emit_store(decision),
            ast.IfExp(unit.emit_call(is_scalar, evaluate_test), unit.emit_call(is_truthy, test), ast.Constant(None)),
        )
        steps = [
            emit_or(
                emit_is(store_decision, ast.Constant(False)),
                emit_is(ast.NamedExpr(emit_store(then), self.compile_expression(node.then)), emit_load(then)),
            ),
            emit_or(
                emit_load(decision),
                emit_is(
                    ast.NamedExpr(emit_store(otherwise), self.compile_expression(node.otherwise)), emit_load(otherwise)
                ),
            ),
        ]
        elementwise = emit_call(
            self.visit_FunctionName(n.FunctionName("iif")), test, emit_load(then), emit_load(otherwise)
        )
        scalar = ast.IfExp(emit_load(decision), emit_load(then), emit_load(otherwise))
        return ast.IfExp(emit_and(*steps, emit_is(emit_load(decision), ast.Constant(None))), elementwise, scalar)

    def visit_Case(self, node: n.Case) -> ast.expr:
        result = self.compile_expression(node.otherwise) if node.otherwise else ast.Constant(None)
        for test, then in zip(reversed(node.tests), reversed(node.results), strict=True):
            result = self.unit.emit_call(
                runtime.choose_branch, self.compile_expression(test), self.compile_expression(then), result
            )
        return result

    # Functions

    def visit_Call(self, node: n.Call) -> ast.expr:
        callee = node.function
        is_positional = not node.keywords and not any(isinstance(argument, n.Omitted) for argument in node.arguments)
        if not isinstance(callee, n.FunctionName):
            if not is_positional:
                return self.emit_generic_call(self.compile_expression(callee), node)
            function = self.unit.emit_call(
                runtime.get_entry_point, self.compile_expression(callee), ast.Constant(len(node.arguments))
            )
        elif callee.builtin and callee.name in LABELLED_BUILTINS:
            labels = self.unit.emit_reference(_list_argument_labels(get_builtin(callee.name), node))
            return self.unit.emit_call(
                call_with_labels, self.compile_expression(callee), labels, *self.compile_arguments(node)
            )
        elif not is_positional:
            return self.emit_generic_call(self.compile_expression(callee), node)
        elif self.is_hot and callee.builtin and (intrinsic := INTRINSICS.get((callee.name, len(node.arguments)))):
            return inline_calls.emit_intrinsic_call(
                self.unit, get_builtin(callee.name), intrinsic, [*map(self.compile_expression, node.arguments)]
            )
        elif callee.builtin:
            function = self.compile_expression(callee)
        else:  # `True and` is optimized away, but prevents Python's slower method lookup
            function = emit_and(ast.Constant(True), emit_attribute(self.unit.emit_reference(callee.link), "call"))
        return emit_call(function, *map(self.compile_expression, node.arguments))

    def visit_MethodCall(self, node: n.MethodCall) -> ast.expr:
        return self.emit_generic_call(
            self.unit.emit_call(runtime.get_method, self.compile_expression(node.target), ast.Constant(node.name)), node
        )

    def visit_Partial(self, node: n.Partial) -> ast.expr:
        descendants = (
            descendant
            for argument in (*node.arguments, *node.keywords)
            for descendant in n.walk(argument, skip=n.Definition)
        )
        reads_clock = any(
            isinstance(descendant, n.Call) and descendant.function in CLOCK_FUNCTIONS for descendant in descendants
        )
        return self.unit.emit_call(
            ClockPartial if reads_clock else Partial,
            self.compile_expression(node.function),
            *self.compile_arguments(node),
        )

    def visit_Adverb(self, node: n.Adverb) -> ast.expr:
        return self.unit.emit_call(AdverbFunction, self.compile_expression(node.function), ast.Constant(node.letters))

    def visit_Definition(self, node: n.Definition) -> ast.expr:
        function = self.unit.emit_reference(self.compile_closure(node))
        return (
            emit_call(emit_attribute(function, ScriptFunction.bind_captures.__name__), self.emit_variables())
            if node.captures
            else function
        )

    # Queries and metacode

    def visit_Over(self, node: n.Over) -> ast.expr:
        raise ScriptError("over is allowed only in the select list or the order by of a query.", node.span)

    def visit_Metacode(self, node: n.Metacode) -> ast.expr:
        return emit_call(emit_attribute(self.emit_scope(node.body), "quote"), self.unit.emit_reference(node.body))

    def visit_Query(self, node: n.Query) -> ast.expr:
        has_macros = any(map(n.has_macro, n.walk(node)))
        scope, query = self.emit_scope(node), self.unit.emit_reference(node)
        if has_macros:
            return emit_call(emit_attribute(emit_call(emit_attribute(scope, "quote"), query), "evaluate"))
        return emit_call(emit_attribute(scope, "execute"), query)


def get_shared_operand(node: n.Binary) -> Node | None:
    """Return the operand that the two comparisons in `node` share, as in `0 < x <= 9`, or None."""
    left = node.left
    if isinstance(left, n.Binary) and left.operator == "&&":
        left = left.right
    if isinstance(left, n.Binary) and isinstance(node.right, n.Binary) and left.right is node.right.left:
        return left.right
    return None


def _list_argument_labels(function: Function, node: n.Call) -> list[Value]:
    keywords = {keyword.name: _get_argument_label(keyword.value) for keyword in node.keywords}
    positional = [
        DEFAULT if isinstance(argument, n.Omitted) else _get_argument_label(argument) for argument in node.arguments
    ]
    return function.merge_arguments(positional, keywords)


def _get_argument_label(node: Node) -> str:
    """Return the name or alias with which the argument `node` was written, or an empty string."""
    if isinstance(node, n.Alias):
        return node.names[0]
    return node.name if isinstance(node, n.Name | n.SharedName | n.Attribute) else ""
