"""Translates a script function to Python source that calls the operations in scalars.py and vectors.py.

Numeric and temporal scalars, vector indexing, branches, loops and calls become machine code. Any other expression
becomes a callback site that the interpreter evaluates, which is fast enough outside loops and for vectorized
operations. A loop over strings, dictionaries or tables would be slower than interpreted code, and is rejected.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from jobdsl.errors import Error
from jobdsl.lang import runtime
from jobdsl.lang.compile_expressions import get_shared_operand
from jobdsl.lang.functions import ScriptFunction
from jobdsl.lang.jit import layout, scalars, vectors
from jobdsl.lang.jit.interpreter_bridge import CallbackSite, get_tag
from jobdsl.lang.jit.layout import DOUBLE, FLOAT, LONG, NULL, OBJECT, UNSET, VECTOR
from jobdsl.lang.nested_assignment import is_element_mutation
from jobdsl.lang.scope import Scope
from jobdsl.lang.symbol_table import get_modified_table
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import Node, Span
from jobdsl.values import (
    DEFAULT,
    Pair,
    Tuple,
    Value,
    Vector,
    assign_item,
    copy_value,
    get_raw,
    index_value,
    is_null,
    is_truthy,
    iterate_items,
    operators,
)
from jobdsl.values.registry import get_builtin

BUILTINS = scalars.BUILTINS | vectors.BUILTINS

# The topics of the built-ins that work on numbers, times and their vectors.
_NUMERIC_TOPICS = ("numeric", "core", "temporal")
_NOT_NUMERIC = {"dict", "set", "string", "symbol", "blob", "uuid", "typestr", "temporalFormat", "keys", "values"}
_OUTPUT_BUILTINS = ("print", "writeLog")
_VOID_LITERAL = f"(0, {NULL}, 0.0)"


class NotCompilable(Exception):
    """Raised for a `construct` at `span` that cannot be compiled to machine code."""

    def __init__(self, construct: str, span: Span) -> None:
        self.construct = construct
        self.span = span


class Translation:
    """The generated source of `function` and of the callees in its loops, for arguments with the type `tags`."""

    def __init__(self, function: ScriptFunction, tags: Sequence[int]) -> None:
        self.sites = [
            CallbackSite(lambda: None, 0, n.EMPTY_SPAN),
            CallbackSite(_raise_recursion_error, 0, function.definition.span),
        ]
        self.function_names: dict[int, str] = {}  # generated function names, keyed by the id of the definition
        self.in_progress: list[n.Definition] = []
        self.function_sources: list[str] = []
        self.is_recursive = False
        definition = function.definition
        is_recursive = any(link.function is function for link in definition.references.values())
        self.has_loop_or_recursion = is_recursive or any(
            isinstance(node, n.For | n.While) for node in n.walk(definition)
        )
        opaque = {parameter.name for parameter, tag in zip(definition.parameters, tags, strict=True) if tag == OBJECT}
        name = self.add_function(definition, opaque, is_in_loop=is_recursive or not self.has_loop_or_recursion)
        arguments = "".join(f", read_operand(call, {position}, {tag})" for position, tag in enumerate(tags))
        self.function_sources.append(
            f"def entry(mailbox):\n    call = (mailbox, 0)\n    write_operand(call, 0, {name}(call{arguments}))\n"
        )
        self.source = "\n\n".join(self.function_sources)

    def add_function(self, definition: n.Definition, opaque: set[str], is_in_loop: bool) -> str:
        """Translate `definition` unless that is already done, and return its generated name."""
        if id(definition) not in self.function_names:
            self.function_names[id(definition)] = name = f"f{len(self.function_names)}"
            self.in_progress.append(definition)
            self.function_sources.append(_FunctionGenerator(self, definition, opaque, is_in_loop).generate_source(name))
            self.in_progress.pop()
        return self.function_names[id(definition)]


class _FunctionGenerator:
    def __init__(self, translation: Translation, definition: n.Definition, opaque: set[str], is_in_loop: bool) -> None:
        self.translation = translation
        self.definition = definition
        self.opaque_variables = opaque  # the variables that are neither numeric nor temporal
        self.is_called_in_loop = is_in_loop
        self.is_in_loop = is_in_loop  # whether the current code runs in a loop
        self.assigned = {parameter.name for parameter in definition.parameters}  # definitely assigned at this point
        self.variables = set(self.assigned)
        for node in (node for statement in definition.body for node in n.walk(statement, skip=n.Definition)):
            if isinstance(node, n.Assign):
                self.variables.update(target.name for target in node.targets if isinstance(target, n.Name))
            elif isinstance(node, n.For):
                self.variables.add(node.variable.name)
        self.lines: list[str] = []
        self.indent_level = 1
        self.temporary_count = 0
        self.overrides: dict[int, str] = {}  # single-use replacement code, keyed by node id
        self.is_recursive = False
        self.span = definition.span  # of the current statement

    def generate_source(self, name: str) -> str:
        if self.definition.captures:
            raise NotCompilable("a lambda", self.definition.span)
        if len(self.variables) > layout.MAX_OPERANDS:
            raise NotCompilable(f"more than {layout.MAX_OPERANDS} variables", self.definition.span)
        self.write_line("steps = 1")
        for variable in sorted(self.variables - self.assigned):
            self.write_line(f"v_{variable} = ({UNSET}, 0, 0.0)")
        self.translate_block(self.definition.body)
        self.write_line(f"return finish_call(call, steps, {_VOID_LITERAL})")
        parameters = [f"v_{parameter.name}" for parameter in self.definition.parameters]
        decorator = f"@recursive({len(parameters)})" if self.is_recursive else "@inlined"
        return "\n".join([decorator, f"def {name}({', '.join(['call', *parameters])}):", *self.lines, ""])

    def write_line(self, line: str) -> None:
        self.lines.append("    " * self.indent_level + line)

    def allocate_temporary(self) -> str:
        self.temporary_count += 1
        return f"t{self.temporary_count}"

    def emit_operation(
        self, operation: str, fallback: Callable[..., Value], span: Span, *operands: str, writes: bool = False
    ) -> str:
        """Return a call of the native `operation`, with `fallback` as its implementation in the interpreter."""
        return f"{operation}(call, {self.add_site(fallback, len(operands), span, writes)}, {', '.join(operands)})"

    def add_site(self, fallback: Callable[..., Value], operand_count: int, span: Span, writes: bool = False) -> int:
        self.translation.sites.append(CallbackSite(fallback, operand_count, span, writes, self.is_in_loop))
        return len(self.translation.sites) - 1

    @contextmanager
    def enter_block(self, header: str, *, loop: bool = False) -> Iterator[None]:
        self.write_line(header)
        previous = set(self.assigned), self.is_in_loop
        self.indent_level += 1
        self.is_in_loop = self.is_in_loop or loop
        self.write_line("steps = count_step(call, steps)" if loop else "pass")
        yield
        self.indent_level -= 1
        self.assigned, self.is_in_loop = previous

    @contextmanager
    def exit_loop_context(self) -> Iterator[None]:
        """Treat the block as outside any loop: its code ends the call, or gains nothing from compilation."""
        previous = self.is_in_loop
        self.is_in_loop = False
        yield
        self.is_in_loop = previous

    # Statements

    def translate_block(self, statements: Sequence[Node]) -> None:
        for statement in statements:
            self.translate_statement(statement)

    def translate_statement(self, node: Node) -> None:
        self.span = node.span
        match node:
            case n.Block(body):
                self.translate_block(body)
            case n.Assign(_, n.Call(n.FunctionName("asis", True))):
                raise NotCompilable("this statement", node.span)
            case n.Assign([target], value, False):
                self.emit_assignment(target, self.translate_expression(value), self.is_opaque(value))
            case n.Assign(targets, value, False):
                self.translate_multiple_assignment(targets, value)
            case n.AugmentedAssign(operator, n.Name() as target, value):
                change = n.Binary(operator, target, value, span=node.span)
                self.emit_assignment(target, self.translate_expression(change), self.is_opaque(change))
            case n.AugmentedAssign(operator, n.Index(n.Name(), [key]) as target, value):
                self.write_line(f"{(temporary := self.allocate_temporary())} = {self.translate_expression(key)}")
                self.overrides[id(key)] = temporary
                changed = self.translate_expression(n.Binary(operator, target, value, span=node.span))
                self.overrides[id(key)] = temporary
                self.emit_assignment(target, changed, False)
            case n.If(test, then, otherwise):
                with self.enter_block(f"if {self.translate_condition(test)}:"):
                    self.translate_block(then)
                with self.enter_block("else:"):
                    self.translate_block(otherwise)
            case n.For():
                self.translate_for_loop(node)
            case n.While(test, body, body_first):
                self.write_line(f"{(should_test := self.allocate_temporary())} = {not body_first}")
                with self.enter_block("while True:", loop=True):
                    self.write_line(f"if {should_test} and not {self.translate_condition(test)}: break")
                    self.write_line(f"{should_test} = True")
                    self.translate_block(body)
            case n.Break() | n.Continue():
                self.write_line(type(node).__name__.lower())
            case n.Return(value):
                previous = self.is_in_loop
                self.is_in_loop = self.is_called_in_loop  # runs once per call, even inside a loop
                result = self.translate_expression(value) if value else _VOID_LITERAL
                self.write_line(f"return finish_call(call, steps, {result})")
                self.is_in_loop = previous
            case n.Throw(value):
                with self.exit_loop_context():
                    message = self.translate_expression(value)
                    self.write_line(self.emit_callback(runtime.raise_thrown, node.span, message))
            case n.Assert(label, test):
                self.write_line(f"{(temporary := self.allocate_temporary())} = {self.translate_expression(test)}")
                header = f"if {temporary}[0] != {layout.BOOL} or {temporary}[1] != 1:"
                with self.enter_block(header), self.exit_loop_context():
                    message = self.translate_expression(label) if label else _VOID_LITERAL
                    self.write_line(self.emit_callback(runtime.check_assertion, node.span, temporary, message))
            case n.Call(n.FunctionName(name, True)) if name in _OUTPUT_BUILTINS:
                with self.exit_loop_context():
                    self.write_line(self.translate_expression(node))
            case _ if n.is_expression(node) and not is_element_mutation(node):
                self.write_line(self.translate_expression(node))
            case _:
                raise NotCompilable("this statement", node.span)

    def emit_assignment(self, target: Node, value: str, is_opaque: bool) -> None:
        match target:
            case n.Name(name):
                if any(parameter.name == name for parameter in self.definition.parameters):
                    raise NotCompilable("an assignment that rebinds a mutable parameter", target.span)
                self.write_line(f"v_{name} = {self.emit_operation('retain_value', copy_value, target.span, value)}")
                self.assigned.add(name)
                if is_opaque:
                    self.opaque_variables.add(name)
            case n.Index(n.Name() as vector, [key]) if not isinstance(key, n.Omitted):
                operands = self.translate_expression(vector), self.translate_expression(key), value
                self.write_line(self.emit_operation("set_item", _assign_item, self.span, *operands, writes=True))
            case _:
                raise NotCompilable("this assignment", target.span)

    def translate_multiple_assignment(self, targets: Sequence[Node], value: Node) -> None:
        temporaries = [self.allocate_temporary() for _ in targets]
        if isinstance(value, n.TupleOf) and len(value.items) == len(targets):
            for temporary, item in zip(temporaries, value.items, strict=True):
                retained = self.emit_operation("retain_value", copy_value, item.span, self.translate_expression(item))
                self.write_line(f"{temporary} = {retained}")
        else:
            unpacked = self.emit_callback(
                lambda x: Tuple(list(runtime.unpack_values(x, len(temporaries)))),
                value.span,
                self.translate_expression(value),
            )
            self.write_line(f"{(tuple_name := self.allocate_temporary())} = {unpacked}")
            for position, temporary in enumerate(temporaries):
                element = self.emit_callback(index_value, value.span, tuple_name, _format_literal(position))
                self.write_line(f"{temporary} = {element}")
        for target, temporary in zip(targets, temporaries, strict=True):
            self.emit_assignment(target, temporary, False)

    def translate_for_loop(self, node: n.For) -> None:
        items = self.allocate_temporary()
        count = self.allocate_temporary()
        span = node.items.span
        match node.items:
            case n.Pair(low, high) | n.Binary("..", low, high) if n.Omitted not in (type(low), type(high)):
                inclusive = isinstance(node.items, n.Binary)
                site = self.add_site(partial(_get_range_start, inclusive), 2, span)
                bounds = f"{self.translate_expression(low)}, {self.translate_expression(high)}"
                self.write_line(f"{items} = compute_range(call, {site}, {bounds}, {inclusive})")
                length = f"{items}[3]"
                item = f"({items}[0], {items}[1] + {count} * {items}[2], 0.0)"
            case _:
                iterable = self.translate_expression(node.items)
                self.write_line(f"{items} = {self.emit_operation('take_snapshot', _copy_iterable, span, iterable)}")
                length = self.emit_operation("get_size", len, span, items) + "[1]"
                item = self.emit_operation("get_item", index_value, span, items, f"({LONG}, {count}, 0.0)")
        with self.enter_block(f"for {count} in range({length}):", loop=True):
            self.emit_assignment(node.variable, item, self.is_opaque(node.items))
            self.translate_block(node.body)

    # Expressions

    def translate_condition(self, node: Node) -> str:
        if isinstance(node, n.Binary) and node.operator in ("&&", "||") and not get_shared_operand(node):
            keyword = "and" if node.operator == "&&" else "or"
            return f"({self.translate_condition(node.left)} {keyword} {self.translate_condition(node.right)})"
        return self.emit_operation("is_true", is_truthy, node.span, self.translate_expression(node))

    def translate_expression(self, node: Node) -> str:
        if id(node) in self.overrides:
            return self.overrides.pop(id(node))
        match node:
            case n.Constant(_, value) if get_tag(value) <= DOUBLE:
                return _format_literal(value)
            case n.Name(name) if name in self.variables:
                self.check_numeric(node)
                if name in self.assigned:
                    return f"v_{name}"
                site = self.add_site(partial(_raise_unassigned, name), 0, node.span)
                return f"check_assigned(call, {site}, v_{name})"
            case n.Binary() if (middle := get_shared_operand(node)) and not _is_pure(middle):
                return self.emit_interpreted(node)
            case n.Binary(operator, left, right) if (name := f"{n.OPERATOR_FUNCTIONS[operator]}_2") in BUILTINS:
                operands = self.translate_expression(left), self.translate_expression(right)
                return self.emit_operation(name, operators.BINARY[operator], node.span, *operands)
            case n.Unary(operator, operand):
                name = f"{n.UNARY_FUNCTIONS[operator]}_1"
                fallback = operators.UNARY[operator]
                return self.emit_operation(name, fallback, node.span, self.translate_expression(operand))
            case n.Index(target, [key]) if not isinstance(key, n.Omitted | n.Pair | n.Constant) or _is_number(key):
                return self.emit_operation(
                    "get_item",
                    index_value,
                    node.span,
                    self.translate_expression(target),
                    self.translate_expression(key),
                )
            case n.Conditional(test, then, otherwise) if self.is_in_loop and _is_pure(test):
                condition = self.emit_operation("is_true", is_truthy, test.span, self.translate_expression(test))
                choice = f"{self.translate_expression(then)} if {condition} else {self.translate_expression(otherwise)}"
                is_scalar = f"{self.translate_expression(test)}[0] <= {DOUBLE}"
                return f"(({choice}) if {is_scalar} else {self.emit_interpreted(node)})"
            case n.Call(n.FunctionName() as callee, arguments, []) if n.Omitted not in map(type, arguments):
                return self.translate_call(node, callee, arguments)
        return self.emit_interpreted(node)

    def translate_call(self, node: n.Call, callee: n.FunctionName, arguments: Sequence[Node]) -> str:
        if not callee.builtin:
            function = callee.link.function
            is_translatable = isinstance(function, ScriptFunction) and not function.gaps
            if is_translatable and (self.is_in_loop or any(parameter.mutable for parameter in function.parameters)):
                return self.translate_script_call(node, function, arguments)
            return self.emit_interpreted(node)
        function = get_builtin(callee.name)
        name = f"{function.name}_{len(arguments)}"
        if name in BUILTINS:
            return self.emit_operation(name, function, node.span, *map(self.translate_expression, arguments))
        if name == "append!_2" and not self.is_read_only_mutation(node):
            return self.emit_operation(
                "append_item", function, node.span, *map(self.translate_expression, arguments), writes=True
            )
        if function.name == "array" and (tag := _get_element_tag(arguments[0])):
            return f"set_tag({VECTOR + tag}, {self.emit_interpreted(node)})"
        return self.emit_interpreted(node)

    def translate_script_call(self, node: n.Call, function: ScriptFunction, arguments: Sequence[Node]) -> str:
        if function.definition is self.definition:
            self.is_recursive = self.translation.is_recursive = True
        elif any(function.definition is definition for definition in self.translation.in_progress):
            raise NotCompilable("mutually recursive functions", node.span)
        defaults = [
            n.Constant("", parameter.default, span=node.span) for parameter in function.parameters[len(arguments) :]
        ]
        operands = "".join(f", {self.translate_expression(argument)}" for argument in (*arguments, *defaults))
        name = self.translation.add_function(function.definition, set(), is_in_loop=True)
        return self.emit_operation(
            "retain_value", lambda result: result, node.span, f"{name}(enter_call(call){operands})"
        )

    def emit_callback(self, fallback: Callable[..., Value], span: Span, *operands: str) -> str:
        """Return code that has the interpreter evaluate `fallback` on up to three `operands`."""
        padded = [*operands, *[_VOID_LITERAL] * (3 - len(operands))]
        return f"call_interpreter(call, {self.add_site(fallback, len(operands), span)}, {', '.join(padded)})"

    def emit_interpreted(self, node: Node) -> str:
        for descendant in n.walk(node, skip=n.Definition):
            self.check_numeric(descendant, is_root=descendant is node)
            if self.needs_function_context(descendant):
                raise NotCompilable("this call", descendant.span)
        names = sorted(n.collect_referenced_names(node) & self.variables)
        references = self.definition.references

        def evaluate(*values: Value) -> Value:
            variables = {name: value for name, value in zip(names, values, strict=True) if value is not DEFAULT}
            return Scope(variables, references).evaluate(node)

        operand_writes = "".join(f"write_operand(call, {position}, v_{name}), " for position, name in enumerate(names))
        return f"({operand_writes}evaluate_site(call, {self.add_site(evaluate, len(names), node.span)}),)[{len(names)}]"

    def needs_function_context(self, node: Node) -> bool:
        """Return whether `node` depends on the enclosing function, which a callback site cannot access."""
        match node:
            case n.Call(n.FunctionName("isNothing", True)) | n.MethodCall():
                return True
            case n.Call(n.FunctionName(_, False, link)):
                return any(parameter.mutable for parameter in link.function.parameters)
        return self.is_read_only_mutation(node)

    def is_read_only_mutation(self, node: Node) -> bool:
        return any(
            parameter.name == get_modified_table(node) and not parameter.mutable
            for parameter in self.definition.parameters
        )

    # Restrictions on values in loops

    def check_numeric(self, node: Node, is_root: bool = True) -> None:
        """Raise `NotCompilable` if `node` is in a loop and is neither numeric nor temporal.

        Unless `is_root` is true, a constant or tuple is allowed, because it may be an option of a numeric built-in.
        """
        if self.is_in_loop and self.is_opaque(node) and (is_root or not isinstance(node, n.Constant | n.TupleOf)):
            raise NotCompilable(
                f"'{node.span.text.splitlines()[0][:40]}', which is neither a number nor a time", node.span
            )

    def is_opaque(self, node: Node) -> bool:
        match node:
            case n.Constant(_, value):
                return get_tag(value) == OBJECT
            case n.Name(name):
                return name in self.opaque_variables
            case n.Binary("$", _, n.Pair()) | n.VectorOf([]):
                return True
            case n.Binary(_, left, right):
                return self.is_opaque(left) or self.is_opaque(right)
            case n.Call(n.FunctionName("array", True), [n.Constant() as type_constant, *_]):
                return not _get_element_tag(type_constant)
            case n.Call(n.FunctionName(name, True)):
                topic = get_builtin(name).topic.split(".")[2]
                return name in _NOT_NUMERIC or (topic not in _NUMERIC_TOPICS and name not in ("rows", "cols"))
        return isinstance(node, n.DictOf | n.TupleOf | n.Metacode | n.Definition)


def _format_literal(value: Value) -> str:
    tag = get_tag(value)
    if tag in (FLOAT, DOUBLE):
        return f"({tag}, 0, {get_raw(value)!r})"
    return f"({tag}, {NULL if is_null(value) else int(get_raw(value))}, 0.0)"


def _is_pure(node: Node) -> bool:
    """Return whether `node` is safe to evaluate twice. Numba miscompiles `:=`, which would avoid the repetition."""
    calls = (part for part in n.walk(node) if isinstance(part, n.Call))
    return all(
        isinstance(call.function, n.FunctionName)
        and call.function.builtin
        and f"{call.function.name}_{len(call.arguments)}" in BUILTINS
        for call in calls
    )


def _is_number(node: Node) -> bool:
    return isinstance(node, n.Constant) and get_tag(node.value) <= DOUBLE


def _get_element_tag(node: Node) -> int:
    """Return the tag of the type that `node`, a constant such as DOUBLE, names, or 0 if it has no native form."""
    return node.value if isinstance(node, n.Constant) and type(node.value) is int and 0 < node.value <= DOUBLE else 0


def _assign_item(target: Value, key: Value, value: Value) -> None:
    assign_item(target, (key,), value)


def _copy_iterable(items: Value) -> Value:
    return items.copy() if isinstance(items, Vector) else Tuple(list(iterate_items(items)))


def _get_range_start(inclusive: bool, first: Value, last: Value) -> Value:
    if inclusive:
        return operators.seq(first, last).item(0)
    iterate_items(ends := Pair(first, last))
    return ends.first


def _raise_unassigned(name: str) -> None:
    raise Error(f"The variable '{name}' has no value here.")


def _raise_recursion_error() -> None:
    raise RecursionError
