"""Compiles statements, functions and scripts to Python code."""

import ast
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

from jobdsl.lang import inline_arithmetic, inline_calls, nested_assignment, runtime, unboxing
from jobdsl.lang.compile_expressions import ExpressionCompiler
from jobdsl.lang.emitter import (
    LOAD,
    STORE,
    emit_attribute,
    emit_call,
    emit_is,
    emit_load,
    emit_or,
    emit_store,
    emit_tuple,
)
from jobdsl.lang.functions import ScriptFunction, find_omittable_parameters, get_is_nothing_argument
from jobdsl.lang.linker import Link
from jobdsl.lang.scope import Scope
from jobdsl.lang.symbol_table import get_modified_table
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import Node
from jobdsl.values import DEFAULT, Value, assign_item, copy_value, iterate_items
from jobdsl.values.operators import BINARY
from jobdsl.values.registry import get_builtin


class StatementCompiler(ExpressionCompiler):
    """Compiles statements. Each node class is dispatched to the method `compile_<class name>`."""

    def __init__(self, references: Mapping[str, Link]) -> None:
        super().__init__()
        self.references = references
        self.mutable_parameters: list[str] = []
        self.read_only_parameters: set[str] = set()
        self.omittable_parameters: set[str] = set()  # the parameters that the body passes to isNothing
        self.assigned_names: set[str] = set()
        self.result_call: Node | None = None  # the final in-place call, whose value the script returns

    def compile_closure(self, definition: n.Definition) -> ScriptFunction:
        return compile_function(definition)

    def compile_statements(self, statements: Sequence[Node]) -> list[ast.stmt]:
        return [line for statement in statements for line in self.compile_statement(statement)] or [ast.Pass()]

    def compile_statement(self, node: Node) -> list[ast.stmt]:
        temporary_count = self.unit.temporary_count
        compile_node = getattr(self, f"compile_{type(node).__name__}", None)
        lines = compile_node(node) if compile_node else [ast.Expr(self.compile_expression(node))]
        self.unit.temporary_count = temporary_count
        return [self.unit.set_location(line, node.span) for line in lines]

    def emit_target(self, name: str) -> ast.Name:
        self.assigned_names.add(name)
        return emit_store(name)

    def compile_expression(self, node: Node) -> ast.expr:
        if (name := get_is_nothing_argument(node)) in self.omittable_parameters:
            return emit_load(f".absent {name}")
        if (name := get_modified_table(node)) in self.read_only_parameters:
            check = self.unit.set_location(
                self.unit.emit_call(runtime.check_stored_table, emit_load(name), ast.Constant(name)), node.span
            )
            return self.unit.set_location(emit_or(check, super().compile_expression(node)), node.span)
        return super().compile_expression(node)

    def visit_Call(self, node: n.Call) -> ast.expr:
        """Compile the call `node`, then copy the final values of mutable parameters back to the variables passed."""
        result = super().visit_Call(node)
        callee = node.function
        if not isinstance(callee, n.FunctionName) or callee.builtin:
            return result
        if not any(parameter.mutable for parameter in callee.link.function.parameters):
            return result
        arguments_by_position = dict(enumerate(node.arguments))
        arguments_by_position |= {
            callee.link.function.get_parameter_index(keyword.name): keyword.value for keyword in node.keywords
        }
        steps = [result]
        for position, parameter in enumerate(callee.link.function.parameters):
            if parameter.mutable and isinstance(argument := arguments_by_position.get(position), n.Name):
                arguments = self.unit.emit_reference(callee.link), ast.Constant(position), emit_load(argument.name)
                final_value = self.unit.emit_call(runtime.load_mutable_parameter, *arguments)
                steps.append(ast.NamedExpr(self.emit_target(argument.name), final_value))
        return ast.Subscript(emit_tuple(steps), ast.Constant(0), LOAD) if steps[1:] else result

    def compile_Call(self, node: n.Call) -> list[ast.stmt]:
        if node is not self.result_call:
            nested_assignment.reject_write_to_copy(node)
        if nested_assignment.is_element_mutation(node):
            element: Node = node
            calls: list[ast.expr] = []
            while isinstance(element, n.Call):
                others = self.compile_arguments(n.Call(element.function, element.arguments[1:], element.keywords))
                calls.insert(0, emit_tuple([self.compile_expression(element.function), *others]))
                element = element.arguments[0]
            function = self.unit.emit_reference(nested_assignment.apply_calls)
            returns_result = node is self.result_call
            return [self.emit_modify_element(element, function, emit_tuple(calls), returns_result=returns_result)]
        match node:
            case n.Call(n.FunctionName("append!", True), [n.Name(name) as target, item], []) if (
                self.is_hot and name not in self.read_only_parameters and not isinstance(item, n.Omitted)
            ):
                operands = self.compile_expression(target), self.compile_expression(item)
                return [inline_calls.emit_append(self.unit, get_builtin("append!"), *operands)]
        return [ast.Expr(self.compile_expression(node))]

    # Assignment

    def emit_modify_element(
        self, element: Node, function: ast.expr, arguments: ast.expr, returns_result: bool = False
    ) -> ast.stmt:
        """Emit a call of `function` that modifies the nested `element` of a variable, such as `t["px"]`.

        See `nested_assignment.modify_element`. If `returns_result` is true, the statement returns the call's result.
        """
        steps: list[Node] = []
        while isinstance(element, n.Index | n.Attribute):
            steps.insert(0, element)
            element = element.target
        path = emit_tuple(
            ast.Constant(step.name)
            if isinstance(step, n.Attribute)
            else emit_tuple(self.compile_indices(cast(n.Index, step)))
            for step in steps
        )
        must_persist = ast.Constant(not returns_result and isinstance(element, n.Name | n.SharedName))
        result = self.unit.emit_call(
            nested_assignment.modify_element, self.compile_expression(element), path, must_persist, function, arguments
        )
        return ast.Return(result) if returns_result else ast.Expr(result)

    def emit_assignment(self, target: Node, value: ast.expr) -> ast.stmt:
        if isinstance(target, n.Index | n.Attribute) and isinstance(target.target, n.Index | n.Attribute):
            if isinstance(target, n.Attribute):
                arguments = emit_tuple([ast.Constant(target.name), value])
                return self.emit_modify_element(
                    target.target, self.unit.emit_reference(nested_assignment.assign_member), arguments
                )
            arguments = emit_tuple([emit_tuple(self.compile_indices(target)), value])
            return self.emit_modify_element(target.target, self.unit.emit_reference(assign_item), arguments)
        if isinstance(target, n.Index):
            return self.emit_set_item(self.compile_expression(target.target), self.compile_indices(target), value)
        if isinstance(target, n.Attribute):
            operands = self.compile_expression(target.target), ast.Constant(target.name), value
            return ast.Expr(self.unit.emit_call(nested_assignment.assign_member, *operands))
        assert isinstance(target, n.Name)
        if target.name in self.mutable_parameters:
            value = self.unit.emit_call(runtime.overwrite_in_place, emit_load(target.name), value)
        return ast.Assign([self.emit_target(target.name)], value)

    def emit_set_item(self, target: ast.expr, keys: list[ast.expr], value: ast.expr) -> ast.stmt:
        if self.is_hot and len(keys) == 1:
            return inline_calls.emit_set_item(self.unit, target, keys[0], value)
        return ast.Expr(self.unit.emit_call(assign_item, target, emit_tuple(keys), value))

    def compile_Assign(self, node: n.Assign) -> list[ast.stmt]:
        if len(node.targets) == 1:
            skips_copy = node.by_reference or not isinstance(node.targets[0], n.Name)
            value = self.compile_expression(node.value) if skips_copy else self.compile_unaliased(node.value)
            return [self.emit_assignment(node.targets[0], value)]
        temporaries = [self.unit.allocate_temporary() for _ in node.targets]
        values = self.unit.emit_call(
            runtime.unpack_values, self.compile_expression(node.value), ast.Constant(len(temporaries))
        )
        unpacking = ast.Assign([ast.Tuple(list(map(emit_store, temporaries)), STORE)], values)
        return [unpacking, *map(self.emit_assignment, node.targets, map(emit_load, temporaries), strict=False)]

    def compile_AugmentedAssign(self, node: n.AugmentedAssign) -> list[ast.stmt]:
        target = node.target
        unit = self.unit
        if isinstance(target, n.Name):
            return [ast.Assign([self.emit_target(target.name)], self.compile_updated_value(node))]
        assert isinstance(target, n.Index | n.Attribute)
        if isinstance(target, n.Attribute) or len(target.indices) != 1 or not isinstance(target.target, n.Name):
            step = (
                ast.Constant(target.name)
                if isinstance(target, n.Attribute)
                else emit_tuple(self.compile_indices(target))
            )
            arguments = emit_tuple(
                [step, unit.emit_reference(BINARY[node.operator]), self.compile_expression(node.value)]
            )
            return [
                self.emit_modify_element(
                    target.target, unit.emit_reference(nested_assignment.update_element), arguments
                )
            ]
        container = self.compile_expression(target.target)
        key, key_reference = unit.bind_temporary(*self.compile_indices(target))
        self.overrides[id(target)] = self.emit_get_item(container, [key_reference])
        return [
            self.emit_set_item(
                container, [key], self.compile_operation(n.Binary(node.operator, target, node.value, span=node.span))
            )
        ]

    def compile_updated_value(self, node: n.AugmentedAssign, into: str = "") -> ast.expr:
        """Compile the new value of the variable in `node`, an augmented assignment such as `x += y`."""
        operation = n.Binary(node.operator, node.target, node.value, span=node.span)
        return self.compile_operation(
            operation,
            lambda new: self.unit.emit_call(runtime.overwrite_in_place, self.compile_expression(node.target), new),
            into,
        )

    def compile_CreateTable(self, node: n.CreateTable) -> list[ast.stmt]:
        if node.database is None and isinstance(node.name, n.Constant):
            return [self.emit_assignment(n.Name(node.name.value), self.compile_expression(node))]
        return [ast.Expr(self.compile_expression(node))]

    # Control flow

    @contextmanager
    def enter_loop(self) -> Iterator[None]:
        previous = self.is_hot
        self.is_hot = True
        yield
        self.is_hot = previous

    def compile_Block(self, node: n.Block) -> list[ast.stmt]:
        return self.compile_statements(node.body)

    def compile_If(self, node: n.If) -> list[ast.stmt]:
        otherwise = self.compile_statements(node.otherwise) if node.otherwise else []
        return [ast.If(self.compile_condition(node.test), self.compile_statements(node.then), otherwise)]

    def compile_For(self, node: n.For) -> list[ast.stmt]:
        items = self.unit.set_location(
            self.unit.emit_call(iterate_items, self.compile_expression(node.items)), node.items.span
        )
        with self.enter_loop():
            return [ast.For(self.emit_target(node.variable.name), items, self.compile_statements(node.body), [])]

    def compile_While(self, node: n.While) -> list[ast.stmt]:
        """Emit `node` as `while True` with an explicit exit test, which CPython specializes while the loop runs."""
        with self.enter_loop():
            exit_test: ast.stmt = ast.If(self.compile_condition(node.test), [ast.Pass()], [ast.Break()])
            if not node.body_first:
                return [ast.While(ast.Constant(True), [exit_test, *self.compile_statements(node.body)], [])]
            has_started = self.unit.allocate_temporary()
            clear_flag, set_flag = (
                ast.Assign([emit_store(has_started)], ast.Constant(state)) for state in (False, True)
            )
            body = [ast.If(emit_load(has_started), [exit_test], [set_flag]), *self.compile_statements(node.body)]
            return [clear_flag, ast.While(ast.Constant(True), body, [])]

    def compile_Timer(self, node: n.Timer) -> list[ast.stmt]:
        iterations = self.unit.emit_call(
            runtime.iterate_timed, self.compile_expression(node.repeats) if node.repeats else ast.Constant(1)
        )
        if node.repeats:
            with self.enter_loop():
                return [
                    ast.For(
                        emit_store(self.unit.allocate_temporary()), iterations, self.compile_statements(node.body), []
                    )
                ]
        # Not emitted as a loop, so that `break` still exits the enclosing loop.
        timer = self.unit.allocate_temporary()
        start, stop = (ast.Expr(self.unit.emit_call(next, emit_load(timer), ast.Constant(None))) for _ in range(2))
        return [ast.Assign([emit_store(timer)], iterations), start, *self.compile_statements(node.body), stop]

    def compile_Try(self, node: n.Try) -> list[ast.stmt]:
        error = self.unit.allocate_temporary()
        binding = ast.Assign(
            [self.emit_target(node.variable.name)], self.unit.emit_call(runtime.make_error_pair, emit_load(error))
        )
        handler = ast.ExceptHandler(
            self.unit.emit_reference(Exception), error, [binding, *self.compile_statements(node.handler)]
        )
        return [ast.Try(self.compile_statements(node.body), [handler], [], [])]

    def compile_Return(self, node: n.Return) -> list[ast.stmt]:
        return [ast.Return(self.compile_expression(node.value) if node.value else None)]

    def compile_Throw(self, node: n.Throw) -> list[ast.stmt]:
        return [ast.Expr(self.unit.emit_call(runtime.raise_thrown, self.compile_expression(node.value)))]

    def compile_Assert(self, node: n.Assert) -> list[ast.stmt]:
        label = self.compile_expression(node.label) if node.label else ast.Constant(None)
        return [ast.Expr(self.unit.emit_call(runtime.check_assertion, self.compile_expression(node.test), label))]

    def compile_Break(self, node: n.Break) -> list[ast.stmt]:
        return [ast.Break()]

    def compile_Continue(self, node: n.Continue) -> list[ast.stmt]:
        return [ast.Continue()]


class FunctionCompiler(StatementCompiler):
    """Compiles a function body. Its variables are local, so its loops may keep LONG values unboxed."""

    def compile_statement(self, node: Node) -> list[ast.stmt]:
        if not isinstance(node, n.For | n.While):
            return super().compile_statement(node)
        previous = self.shadows
        names = unboxing.find_candidates(node, self.predicted_types)
        shadows = {
            name: f".unboxed {name}" for name in names if name not in previous and name not in self.mutable_parameters
        }
        self.shadows = previous | shadows
        lines = unboxing.wrap_loop(self.unit, super().compile_statement(node), shadows)
        self.shadows = previous
        return [self.unit.set_location(line, node.span) for line in lines]

    def compile_Assign(self, node: n.Assign) -> list[ast.stmt]:
        match node:
            case n.Assign([n.Name(name)], n.Binary(operator) as value) if (
                name in self.shadows and operator in inline_arithmetic.ARITHMETIC
            ):
                return [ast.Assign([emit_store(self.shadows[name])], self.compile_operation(value, into=name))]
        return super().compile_Assign(node)

    def compile_AugmentedAssign(self, node: n.AugmentedAssign) -> list[ast.stmt]:
        if isinstance(node.target, n.Name) and node.target.name in self.shadows:
            return [
                ast.Assign(
                    [emit_store(self.shadows[node.target.name])],
                    self.compile_updated_value(node, into=node.target.name),
                )
            ]
        return super().compile_AugmentedAssign(node)

    def emit_assignment(self, target: Node, value: ast.expr) -> ast.stmt:
        if isinstance(target, n.Name) and target.name in self.shadows:
            return ast.Assign(
                [emit_store(self.shadows[target.name])], unboxing.emit_write(self.unit, target.name, value)
            )
        return super().emit_assignment(target, value)

    def emit_variables(self) -> ast.expr:
        return self.unit.emit_call(locals)

    def emit_scope(self, node: Node) -> ast.expr:
        names = self.unit.emit_reference(n.collect_referenced_names(node))
        return self.unit.emit_call(
            Scope.from_locals, self.emit_variables(), names, self.unit.emit_reference(self.references)
        )


class TopLevelCompiler(StatementCompiler):
    """Compiles top-level statements, with the session's variables as the globals."""

    def __init__(
        self, references: Mapping[str, Link], links: Mapping[str, Link], variables: Mapping[str, Value]
    ) -> None:
        super().__init__(references)
        self.links = links
        self.session_variables = variables

    def emit_variables(self) -> ast.expr:
        return self.unit.emit_reference(self.session_variables)

    def emit_scope(self, node: Node) -> ast.expr:
        return self.unit.emit_reference(Scope(self.session_variables, self.references))

    def compile_Definition(self, node: n.Definition) -> list[ast.stmt]:
        if node.name is None:
            return []
        return [
            ast.Expr(
                emit_call(
                    emit_attribute(self.unit.emit_reference(self.links[node.name]), "define"),
                    self.compile_expression(node),
                )
            )
        ]


class QueryExpressionCompiler(ExpressionCompiler):
    """Compiles an expression in a query or metacode, whose names are resolved at run time."""

    def emit_variables(self) -> ast.expr:
        return emit_attribute(emit_load(".scope"), "variables")

    def emit_scope(self, node: Node) -> ast.expr:
        return emit_load(".scope")

    def compile_closure(self, definition: n.Definition) -> ScriptFunction:
        return compile_function(definition)

    def visit_Name(self, node: n.Name) -> ast.expr:
        return emit_call(emit_attribute(emit_load(".scope"), "read"), ast.Constant(node.name), emit_load(".columns"))

    def visit_Star(self, node: n.Star) -> ast.expr:
        return self.visit_Name(n.Name("*"))

    def visit_Attribute(self, node: n.Attribute) -> ast.expr:
        if not isinstance(node.target, n.Name):
            return super().visit_Attribute(node)
        names = ast.Constant(node.target.name), ast.Constant(node.name)
        return emit_call(emit_attribute(emit_load(".scope"), "read_member"), *names, emit_load(".columns"))


def compile_function(definition: n.Definition) -> ScriptFunction:
    """Compile `definition` and return the function, which is cached on the node."""
    if "compiled" not in vars(definition):
        vars(definition)["compiled"] = _compile_function(definition)
    return vars(definition)["compiled"]


def _compile_function(definition: n.Definition) -> ScriptFunction:
    compiler = FunctionCompiler(definition.references)
    parameters = definition.parameters
    compiler.is_hot = True
    compiler.predicted_types = inline_arithmetic.predict_types(definition.body)
    compiler.mutable_parameters = [parameter.name for parameter in parameters if parameter.mutable]
    compiler.read_only_parameters = {parameter.name for parameter in parameters if not parameter.mutable}
    compiler.omittable_parameters = find_omittable_parameters(definition)
    body = compiler.compile_statements(definition.body)
    unit = compiler.unit
    if compiler.mutable_parameters:
        last_values = (
            emit_load(parameter.name) if parameter.mutable else ast.Constant(None) for parameter in parameters
        )
        body = [ast.Try(body, [], [], [ast.Expr(unit.emit_call(runtime.save_mutable_parameters, *last_values))])]
    defaults = {
        parameter.name: Scope({}, {}).evaluate(parameter.default) for parameter in parameters if parameter.default
    }
    for name in compiler.omittable_parameters:
        flag = ast.NamedExpr(emit_store(f".absent {name}"), emit_is(emit_load(name), unit.emit_reference(DEFAULT)))
        body.insert(
            0,
            ast.If(
                flag,
                [ast.Assign([emit_store(name)], unit.emit_call(copy_value, unit.emit_reference(defaults.get(name))))],
                [],
            ),
        )
        if name in defaults:
            defaults[name] = DEFAULT
    names = [parameter.name for parameter in parameters]
    code = unit.compile_code(definition.name or "lambda", names, definition.captures, body, definition.span)
    return ScriptFunction.from_definition(definition, unit.make_function(code), list(defaults.values()))


def compile_script(
    statements: Sequence[Node],
    references: Mapping[str, Link],
    links: Mapping[str, Link],
    variables: MutableMapping[str, Value],
) -> Callable[[], Value]:
    """Return a function that runs `statements` and returns the value of the last one, if it is an expression."""
    compiler = TopLevelCompiler(references, links, variables)
    compiler.predicted_types = inline_arithmetic.predict_types(statements)
    if statements and nested_assignment.is_element_mutation(statements[-1]):
        compiler.result_call = statements[-1]
    elif statements and n.is_expression(statements[-1]):
        statements = [*statements[:-1], n.Return(statements[-1], span=statements[-1].span)]
    body = compiler.compile_statements(statements)
    declarations: list[ast.stmt] = [ast.Global(sorted(compiler.assigned_names))] if compiler.assigned_names else []
    return compiler.unit.make_function_with_globals(
        compiler.unit.compile_code("script", (), (), declarations + body, n.EMPTY_SPAN), variables
    )


def compile_in_query(node: Node) -> Callable[[Scope, Any], Value]:
    """Return a function that takes a scope and columns, and evaluates the expression `node`."""
    compiler = QueryExpressionCompiler()
    body: list[ast.stmt] = [ast.Return(compiler.compile_expression(node))]
    return compiler.unit.make_function(compiler.unit.compile_code("query", (".scope", ".columns"), (), body, node.span))
