"""Builders of Python AST nodes, and the compilation unit that holds the objects they reference."""

import ast
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from types import CodeType, FunctionType
from typing import Any

from jobdsl.lang.runtime_errors import SPANS_KEY
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.nodes import EMPTY_SPAN, Span

LOAD, STORE = ast.Load(), ast.Store()
COMPARISONS = {"<": ast.Lt, "<=": ast.LtE, ">": ast.Gt, ">=": ast.GtE, "==": ast.Eq, "!=": ast.NotEq}


class CompilationUnit:
    """The state of one Python function during compilation.

    The objects that it references replace Python's built-ins, under names that start with a dot. A script cannot write
    such a name, and the function has access to nothing else.
    """

    def __init__(self) -> None:
        self.spans = [EMPTY_SPAN]
        self.objects: dict[str, Any] = {SPANS_KEY: self.spans}
        self.temporary_count = 0

    def emit_reference(self, value: Any) -> ast.expr:
        if value is None or type(value) in (bool, int, float, str):
            return ast.Constant(value)
        self.objects[name := f".{id(value):x}"] = value
        return ast.Name(name, LOAD)

    def emit_call(self, function: Callable[..., Any], *arguments: ast.expr) -> ast.expr:
        return emit_call(self.emit_reference(function), *arguments)

    def allocate_temporary(self) -> str:
        self.temporary_count += 1
        return f".t{self.temporary_count}"

    def bind_temporary(self, value: ast.expr) -> tuple[ast.expr, ast.expr]:
        """Return an expression that evaluates `value` once, and another that reads the result again."""
        if isinstance(value, ast.Name | ast.Constant):
            return value, value
        name = self.allocate_temporary()
        return ast.NamedExpr(emit_store(name), value), emit_load(name)

    def set_location[A: ast.AST](self, node: A, span: Span) -> A:
        """Assign `span` to `node` and to its descendants that have no location yet, and return `node`."""
        self.spans.append(span)
        line = len(self.spans) - 1
        stack: list[ast.AST] = [node]
        while stack:
            current = stack.pop()
            if "lineno" not in current.__dict__:
                if current._attributes:
                    current.__dict__.update(lineno=line, col_offset=0)
                stack += ast.iter_child_nodes(current)
        return node

    def compile_code(
        self, name: str, parameters: Sequence[str], keywords: Sequence[str], body: list[ast.stmt], span: Span
    ) -> CodeType:
        arguments = ast.arguments(
            posonlyargs=[ast.arg(name) for name in parameters],
            args=[],
            kwonlyargs=[ast.arg(name) for name in keywords],
            kw_defaults=[None] * len(keywords),
            defaults=[],
        )
        function = ast.FunctionDef(name=name, args=arguments, body=body or [ast.Pass()], decorator_list=[])  # type: ignore[call-overload,unused-ignore]
        try:
            module = compile(ast.Module([self.set_location(function, span)], []), "<script>", "exec")
        except SyntaxError as error:
            raise ScriptError("Loops and try blocks are nested too deeply.", self.spans[error.lineno or 0]) from None
        return next(constant for constant in module.co_consts if isinstance(constant, CodeType))

    def make_function(self, code: CodeType) -> FunctionType:
        return FunctionType(code, {"__builtins__": self.objects})

    def make_function_with_globals(self, code: CodeType, variables: MutableMapping[str, Any]) -> FunctionType:
        """Return a function for `code` whose globals are `variables`.

        Python reads `__builtins__` only when it creates the function, so the entry is removed afterwards.
        """
        variables["__builtins__"] = self.objects
        function = FunctionType(code, variables)  # type: ignore[arg-type]
        del variables["__builtins__"]
        return function


def emit_load(name: str) -> ast.expr:
    """Return the AST that reads the variable `name`."""
    return ast.Name(name, LOAD)


def emit_store(name: str) -> ast.Name:
    """Return the AST of the variable `name` as an assignment target."""
    return ast.Name(name, STORE)


def emit_call(function: ast.expr, *arguments: ast.expr) -> ast.expr:
    """Return the AST of `function(*arguments)`."""
    return ast.Call(function, list(arguments), [])


def emit_attribute(target: ast.expr, name: str) -> ast.expr:
    """Return the AST of `target.name`."""
    return ast.Attribute(target, name, LOAD)


def emit_tuple(items: Iterable[ast.expr]) -> ast.expr:
    """Return the AST of a Python tuple of `items`."""
    return ast.Tuple(list(items), LOAD)


def emit_is(first: ast.expr, *others: ast.expr) -> ast.expr:
    """Return the AST of `first is others[0] is others[1] ...`."""
    return ast.Compare(first, [ast.Is() for _ in others], list(others))


def emit_and(*tests: ast.expr) -> ast.expr:
    """Return `tests` joined by `and`, or the constant True if there are none."""
    if not tests:
        return ast.Constant(True)
    return ast.BoolOp(ast.And(), list(tests)) if len(tests) > 1 else tests[0]


def emit_or(*tests: ast.expr) -> ast.expr:
    """Return `tests` joined by `or`."""
    return ast.BoolOp(ast.Or(), list(tests)) if len(tests) > 1 else tests[0]


def emit_after(steps: list[ast.expr], value: ast.expr) -> ast.expr:
    """Return an expression that evaluates `steps` and then `value`. Every step must evaluate to true."""
    return ast.IfExp(emit_and(*steps), value, ast.Constant(None)) if steps else value


def emit_type_check(unit: CompilationUnit, value: ast.expr, classes: set[type]) -> ast.expr:
    """Return a test that the exact type of `value` is one of `classes`."""
    return emit_or(
        *(emit_is(unit.emit_call(type, value), unit.emit_reference(cls)) for cls in sorted(classes, key=str))
    )


def emit_comparison(left: ast.expr, operator: str, right: ast.expr) -> ast.expr:
    """Return the native Python comparison of `left` and `right` for the script's `operator`."""
    return ast.Compare(left, [COMPARISONS[operator]()], [right])
