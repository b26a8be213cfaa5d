"""Converts a parse tree to syntax nodes, and reports every error that can be detected statically."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from lark import Token, Tree

from jobdsl.lang import literals
from jobdsl.lang.linker import Declared
from jobdsl.lang.nested_assignment import reject_write_to_copy
from jobdsl.lang.precedence_parser import ExpressionParser
from jobdsl.lang.queries import QueryBuilder
from jobdsl.lang.symbol_table import Access, Frame, SymbolTable
from jobdsl.lang.token_cursor import Item, get_token_text
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ParseError
from jobdsl.syntax.nodes import Node, Source, Span
from jobdsl.syntax.parser import get_span
from jobdsl.values import REQUIRED, Parameter

Body = tuple[Node, ...]


class Resolver:
    """Builds nodes. Each `visit_<rule>` method takes the span and the children of that grammar rule."""

    def __init__(self, source: Source, names: SymbolTable) -> None:
        self.source = source
        self.names = names

    def get_span(self, item: Item) -> Span:
        return get_span(item, self.source)

    def make_parser(self, tree: Tree) -> ExpressionParser:
        return ExpressionParser(tree.children, self)

    def resolve_expression(self, tree: Tree) -> Node:
        return self.make_parser(tree).parse_all()

    def resolve_expression_list(self, chains: Tree) -> Node:
        items = tuple(map(self.resolve_expression, chains.children))
        return items[0] if len(items) == 1 else n.TupleOf(items, span=self.get_span(chains))

    def resolve_script(self, statements: Sequence[Tree]) -> Body:
        """Resolve `statements`. Functions and modules are declared first, so a call may precede the definition."""
        self.declare_globals(statements)
        return self.resolve_statements(statements)

    def declare_globals(self, statements: Sequence[Tree]) -> None:
        for tree in statements:
            if tree.data == "module":
                self.names.module = get_token_text(tree)
            elif tree.data == "use":
                self.names.use_module(get_token_text(tree), self.get_span(tree))
            elif tree.data == "definition":
                self.names.declare_function(parse_declaration(tree), self.get_span(tree.children[1]))

    def resolve_statements(self, trees: Iterable[Tree]) -> Body:
        return tuple(map(self.resolve_statement, trees))

    def resolve_statement(self, tree: Tree) -> Node:
        if tree.data == "definition":
            return self.resolve_definition(tree)
        return getattr(self, f"visit_{tree.data}")(self.get_span(tree), *tree.children)

    def resolve_body(self, tree: Tree) -> Body:
        return self.resolve_statements(tree.children)

    def resolve_compound(self, tree: Tree) -> Node:
        """Resolve `tree`, an operand that has its own grammar rule: a lambda, metacode or a SQL statement."""
        span = self.get_span(tree)
        if tree.data in ("lambda", "short_lambda"):
            return self.resolve_function(tree)
        if tree.data in ("alter", "drop"):  # these become function calls, and cannot reference columns
            return getattr(QueryBuilder(self), f"visit_{tree.data}")(span, *tree.children)
        with self.names.enter_query(metacode=tree.data == "metacode"):
            if tree.data == "metacode":
                return n.Metacode(self.resolve_metacode_body(tree.children[0]), span=span)
            return getattr(QueryBuilder(self), f"visit_{tree.data}")(span, *tree.children)

    def resolve_metacode_body(self, tree: Tree) -> Node:
        return n.Star(span=self.get_span(tree)) if tree.children == ["*"] else self.resolve_expression(tree)

    # Functions

    def resolve_definition(self, tree: Tree) -> Node:
        span = self.get_span(tree.children[1])
        if self.names.in_function:
            raise ParseError("A named function cannot be defined inside another. Use a lambda.", span)
        self.names.declare_function(parse_declaration(tree), span)
        return self.resolve_function(tree) if tree.children[-1] else n.Block((), span=span)

    def resolve_function(self, tree: Tree) -> n.Definition:
        *_, header, body = tree.children
        parameters = tuple(
            self.resolve_parameter(self.get_span(parameter_tree), *parameter_tree.children)
            for parameter_tree in header.children
        )
        with self.names.enter_function(parameters) as frame:
            statements = (
                self.resolve_body(body)
                if body.data == "block"
                else (n.Return(self.resolve_expression(body), span=self.get_span(body)),)
            )
        if len(statements) == 1 and _is_implicit_return(statements[0]):
            statements = (n.Return(statements[0], span=statements[0].span),)
        name = get_token_text(tree, 1) if tree.data == "definition" else None
        return _make_definition(
            name, parameters, statements, get_token_text(tree) == "defg", frame, self.get_span(tree)
        )

    def resolve_arrow_function(
        self, slots: list[list[Item]], parse_body: Callable[[], Node], get_span: Callable[[], Span]
    ) -> Node:
        parameters = []
        for slot in slots:
            if len(slot) != 1 or not isinstance(slot[0], Token) or slot[0].type != "NAME":
                raise ParseError("Only names of parameters may come before '->'.", get_span())
            parameters.append(n.Parameter(slot[0].value, span=self.get_span(slot[0])))
        with self.names.enter_function(parameters) as frame:
            value = parse_body()
        return _make_definition(None, tuple(parameters), (n.Return(value, span=value.span),), False, frame, get_span())

    def resolve_parameter(self, span: Span, mutable: Token | None, name: Token, default: Tree | None) -> n.Parameter:
        if default is None:
            return n.Parameter(name.value, mutable=mutable is not None, span=span)
        if mutable:
            self.names.report_error(f"The mutable parameter '{name}' cannot have a default.", span)
        value = self.resolve_expression(default)
        for descendant in n.walk(value):
            if isinstance(descendant, n.Name | n.SharedName) or (
                isinstance(descendant, n.FunctionName) and not descendant.builtin
            ):
                self.names.report_error(f"The default of parameter '{name}' must be a constant.", descendant.span)
        return n.Parameter(name.value, value, span=span)

    # Control flow

    def visit_block(self, span: Span, *statements: Tree) -> Node:
        return n.Block(self.resolve_statements(statements), span=span)

    def visit_if_statement(self, span: Span, test: Tree, then: Tree, otherwise: Tree | None) -> Node:
        return n.If(
            self.resolve_expression(test),
            self.resolve_body(then),
            self.resolve_body(otherwise) if otherwise else (),
            span=span,
        )

    def visit_for_loop(self, span: Span, header: Tree, body: Tree) -> Node:
        chain = self.make_parser(header)
        variable = n.Name(chain.consume_name(), span=chain.peek_span(-1))
        if not chain.accept(":"):
            chain.expect("in")
        items = chain.parse_all()
        self.names.declare_variable(variable.name, variable.span, over_constant=True)
        with self.enter_loop():
            return n.For(variable, items, self.resolve_body(body), span=span)

    def visit_while_loop(self, span: Span, test: Tree, body: Tree) -> Node:
        with self.enter_loop():
            return n.While(self.resolve_expression(test), self.resolve_body(body), span=span)

    def visit_do_loop(self, span: Span, body: Tree, test: Tree) -> Node:
        with self.enter_loop():
            statements = self.resolve_body(body)
        return n.While(self.resolve_expression(test), statements, body_first=True, span=span)

    @contextmanager
    def enter_loop(self, *, breakable: bool = True) -> Iterator[None]:
        frame = self.names.frame
        previous = frame.in_loop
        frame.in_loop = breakable
        yield
        frame.in_loop = previous

    def visit_try_statement(self, span: Span, body: Tree, name: Token, handler: Tree) -> Node:
        with self.names.enter_try():
            statements = self.resolve_body(body)
        variable = n.Name(name.value, span=self.get_span(name))
        self.names.declare_variable(variable.name, variable.span, over_constant=True)
        return n.Try(statements, variable, self.resolve_body(handler), span=span)

    def visit_timer(self, span: Span, repeats: Tree | None, body: Tree) -> Node:
        with self.enter_loop(breakable=self.names.frame.in_loop and repeats is None):
            return n.Timer(self.resolve_expression(repeats) if repeats else None, self.resolve_body(body), span=span)

    def visit_return_statement(self, span: Span, values: Tree | None) -> Node:
        return n.Return(self.resolve_expression_list(values) if values else None, span=span)

    def visit_throw_statement(self, span: Span, value: Tree) -> Node:
        return n.Throw(self.resolve_expression(value), span=span)

    def visit_break_statement(self, span: Span) -> Node:
        return self.check_inside_loop(n.Break(span=span))

    def visit_continue_statement(self, span: Span) -> Node:
        return self.check_inside_loop(n.Continue(span=span))

    def check_inside_loop(self, node: Node) -> Node:
        if not self.names.frame.in_loop:
            self.names.report_error(f"'{node.span.text}' is outside any loop.", node.span)
        return node

    def visit_assertion(self, span: Span, chains: Tree) -> Node:
        *labels, last = chains.children
        test = self.resolve_expression(last)
        if not labels and isinstance(test, n.TupleOf) and len(test.items) == 2:
            return n.Assert(*test.items, span=span)
        if len(labels) > 1:
            raise ParseError("Expected 'assert condition' or 'assert label, condition'.", span)
        return n.Assert(self.resolve_assert_label(labels[0]) if labels else None, test, span=span)

    def resolve_assert_label(self, tree: Tree) -> Node:
        chain = self.make_parser(tree)
        is_bare_name = (
            chain.remaining_count == 1 and chain.peek_kind() == "NAME" and not self.names.is_variable(chain.peek_text())
        )
        return literals.make_string_literal(chain.peek_text(), chain.peek_span()) if is_bare_name else chain.parse_all()

    def visit_use(self, span: Span, name: Token) -> Node:
        self.names.use_module(name.value, span)
        return n.Block((), span=span)

    def visit_module(self, span: Span, name: Token) -> Node:
        return n.Block((), span=span)

    def visit_go(self, span: Span) -> Node:
        return n.Block((), span=span)

    # Assignments and expressions

    def visit_assignment(self, span: Span, const: Token | None, left: Tree, right: Tree) -> Node:
        value = self.resolve_expression_list(right)
        chains = list(map(self.make_parser, left.children))
        by_reference = all([chain.accept("&") for chain in chains])  # noqa: C419 - every `&` must be consumed
        targets = tuple(
            self.resolve_assignment_target(chain, Access.CONSTANT if const else Access.FREE) for chain in chains
        )
        return n.Assign(targets, value, by_reference, span=span)

    def resolve_assignment_target(self, chain: ExpressionParser, access: Access) -> Node:
        if chain.remaining_count == 1 and chain.peek_kind() == "NAME":
            self.names.declare_variable(chain.peek_text(), chain.peek_span(), access)
            return n.Name(chain.peek_text(), span=chain.peek_span())
        return self.resolve_mutable_target(chain)

    def resolve_mutable_target(self, chain: ExpressionParser) -> Node:
        root = node = chain.parse_all()
        while isinstance(root, n.Index | n.Attribute):
            root = root.target
        if root is node and not isinstance(node, n.Name):
            self.names.report_error("Only a variable, or a part of one, can be assigned to.", node.span)
        reject_write_to_copy(node)
        self.names.check_mutable(root, rebinding=root is node, rows=False)
        return node

    def visit_augmented_assignment(self, span: Span, left: Tree, sign: Token, right: Tree) -> Node:
        if len(left.children) > 1:
            raise ParseError(f"'{sign}' changes one variable at a time.", span)
        return n.AugmentedAssign(
            sign[0],
            self.resolve_mutable_target(self.make_parser(left.children[0])),
            self.resolve_expression_list(right),
            span=span,
        )

    def visit_chains(self, span: Span, first: Tree, *others: Tree) -> Node:
        """Resolve the chains `first` and `others` as an expression statement, or a command without parentheses."""
        chain = self.make_parser(first)
        command = (
            chain.peek_text() if chain.remaining_count > 1 and not self.names.is_variable(chain.peek_text()) else ""
        )
        if command == "share" and len(chain.items) > 3 and chain.items[-2] == "as":
            return self.resolve_share_command(span, chain.items)
        rest = tuple(map(self.resolve_expression, others))
        if command == "undef" and chain.peek_text(1) == "all":
            kinds = rest or (literals.parse_constant([kind], span) for kind in ("VAR", "DEF"))
            undef, all_function = n.FunctionName("undef"), n.FunctionName("all")
            return n.Block(tuple(n.Call(undef, (all_function, kind), span=span) for kind in kinds), span=span)
        if command and others and chain.peek_kind(1) != "parentheses" and self.names.is_function(command):
            function = self.names.resolve_callee(chain.consume(), chain.peek_span(-1))
            return chain.build_call(function, (chain.parse_all(), *rest), (), span)
        return n.TupleOf((chain.parse_all(), *rest), span=span) if rest else chain.parse_all()

    def resolve_share_command(self, span: Span, items: Sequence[Any]) -> Node:
        if self.names.in_function:
            self.names.report_error("Inside a function, write share(table, name) instead.", span)
        table, name = ExpressionParser(items[1:-2], self).parse_all(), ExpressionParser(items[-1:], self).consume_name()
        self.names.shared.add(name)
        return n.Call(
            self.names.resolve_callee("share", span), (table, literals.make_string_literal(name, span)), span=span
        )


def parse_declaration(definition: Tree) -> Declared:
    """Return the name and parameters of `definition`, without resolving its body."""
    parameters = (
        Parameter(get_token_text(tree, 1), REQUIRED if tree.children[2] is None else None, tree.children[0] is not None)
        for tree in definition.children[2].children
    )
    return Declared(get_token_text(definition, 1), tuple(parameters))


def _is_implicit_return(statement: Node) -> bool:
    """Return whether `statement`, as the only one in a body, is returned implicitly: `def f(a, b) { a pow b }`."""
    match statement:
        case n.Update() | n.Delete() | n.Insert() | n.CreateDatabase():
            return False
        case n.Call(n.FunctionName(name)) if name.endswith("!"):
            return False
    return n.is_expression(statement)


def _make_definition(
    name: str | None, parameters: tuple[n.Parameter, ...], body: Body, aggregate: bool, frame: Frame, span: Span
) -> n.Definition:
    return n.Definition(
        name, parameters, body, aggregate, tuple(frame.captures), frame.references, frame.tables, span=span
    )
