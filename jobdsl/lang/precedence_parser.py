"""Parses a flat chain into an expression by operator precedence, once it is known which names are functions."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from jobdsl.lang import literals
from jobdsl.lang.analytic import is_at_analytic_call, parse_analytic_call
from jobdsl.lang.negative_comparisons import split_negative_comparisons
from jobdsl.lang.token_cursor import Item, TokenCursor, split_slots
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ParseError
from jobdsl.syntax.nodes import COMPARISON_LEVEL, INFIX_LEVEL, OPERATOR_LEVELS, PAIR_LEVEL, UNARY_LEVEL, Node, Span
from jobdsl.syntax.tokens import OPERATOR_KEYWORDS
from jobdsl.values.argument_names import JOIN_BUILTINS
from jobdsl.values.types import CONSTANTS

if TYPE_CHECKING:
    from jobdsl.lang.resolver import Resolver

OPERATOR_ALIASES = {"and": "&&", "or": "||", "AND": "&&", "OR": "||", "<>": "!=", "=": "=="}
PREDICATE_KEYWORDS = ("in", "like", "between", "notbetween")
FUNCTION_LEVELS = {name: OPERATOR_LEVELS[operator] for operator, name in n.OPERATOR_FUNCTIONS.items()} | {"at": 1}
ADVERB = re.compile(f"[{''.join(n.ADVERB_FUNCTIONS)}][CDUK]?")
FUNCTION_NODE_TYPES = (n.FunctionName, n.Definition, n.Partial, n.Adverb)


class ExpressionParser(TokenCursor):
    """A precedence parser over the items of one expression."""

    def __init__(self, items: Sequence[Item], resolver: Resolver) -> None:
        super().__init__(split_negative_comparisons(items, resolver.names), resolver.source)
        self.resolver = resolver
        self.names = resolver.names
        self.stops_at_colon = False

    def parse_all(self) -> Node:
        """Parse all remaining items as one expression, with an optional alias."""
        node = self.parse_aliased()
        self.expect_end()
        return node

    def parse_aliased(self, *, bare: bool = False) -> Node:
        """Parse an expression and its optional alias. If `bare` is true, the alias may omit `as`."""
        start = self.index
        node = self.parse_expression()
        if not (self.accept("as") or (bare and self.remaining_count == 1 and self.peek_kind() in ("NAME", "COLUMN"))):
            return node
        if self.peek_kind() == "MACRO":
            return n.Alias(node, (self.consume(),), span=self.get_span_from(start))
        if self.is_at_column_range():
            return n.Alias(node, self.consume_column_range(), span=self.get_span_from(start))
        has_multiple_names = self.peek_kind() == "SYMBOLS"
        name = self.consume_name()
        return n.Alias(node, tuple(name.split("`")) if has_multiple_names else (name,), span=self.get_span_from(start))

    def parse_expression(self, min_level: int = 1) -> Node:
        """Parse operands joined by operators whose precedence is at least `min_level`."""
        start = self.index
        left = n.Omitted(span=self.peek_span()) if self.peek_kind() == "COLON" else self.parse_operand()
        chained_operand: Node | None = None
        while (level := self.peek_precedence()) >= min_level:
            if not self.is_at_comparison():
                left = self.parse_infix(left, level, start)
                chained_operand = None
                continue
            comparison = self.parse_infix(chained_operand or left, level, start)
            assert isinstance(comparison, n.Binary)
            left = n.Binary("&&", left, comparison, span=comparison.span) if chained_operand else comparison
            chained_operand = comparison.right
        return left

    def parse_until_colon(self) -> Node:
        previous = self.stops_at_colon
        self.stops_at_colon = True
        node = self.parse_expression()
        self.stops_at_colon = previous
        self.expect(":")
        return node

    # Infix operators

    def peek_operator(self, offset: int = 0) -> str:
        text = self.peek_text(offset)
        return OPERATOR_ALIASES.get(text, text)

    def is_at_comparison(self) -> bool:
        return OPERATOR_LEVELS.get(self.peek_operator()) == COMPARISON_LEVEL and not self.is_at_adverb(1)

    def peek_precedence(self) -> int:
        """Return the precedence of the next item as an infix operator, or 0 if it is not one."""
        kind, lexeme = self.peek_kind(), self.peek_text().lower()
        if level := OPERATOR_LEVELS.get(self.peek_operator()):
            return level
        if kind == "COLON":
            return 0 if self.stops_at_colon else PAIR_LEVEL
        if self.remaining_count < 2 or lexeme == "as":
            return 0
        if lexeme in (*PREDICATE_KEYWORDS, "not", "is"):
            return COMPARISON_LEVEL
        return FUNCTION_LEVELS.get(self.peek_text(), INFIX_LEVEL) if kind in ("NAME", "braces") else 0

    def parse_infix(self, left: Node, level: int, start: int) -> Node:
        if self.accept(":"):
            high = self.parse_expression(level + 1) if self.remaining_count else n.Omitted(span=self.peek_span())
            return n.Pair(left, high, span=self.get_span_from(start))
        if self.peek_text() == "=" and not self.names.in_query:
            raise ParseError("Unexpected '='. To compare, write ==.", self.peek_span())
        if self.peek_text().lower() in (*PREDICATE_KEYWORDS, "not", "is") and not self.is_at_adverb(1):
            return self.parse_predicate(left, start)
        if (operator := self.peek_operator()) in OPERATOR_LEVELS and not self.is_at_adverb(1):
            self.consume()
            right = self.parse_expression(level + 1)
            if operator in ("==", "!="):
                left, right = _resolve_type_name(left, right), _resolve_type_name(right, left)
            return n.Binary(operator, left, right, span=self.get_span_from(start))
        if isinstance(left, n.Query) and self.accept("union"):
            keep_duplicates = self.accept("all")
            return n.Union(left, self.parse_expression(level + 1), keep_duplicates, span=self.get_span_from(start))
        function = self.parse_function()
        return self.build_call(function, (left, self.parse_expression(level + 1)), (), self.get_span_from(start))

    def parse_predicate(self, left: Node, start: int) -> Node:
        """Parse `is null`, `in`, `like`, `between` or a negation of them, with `left` as the operand."""
        if self.accept("is", "null") or self.accept("is", "not", "null"):
            name = "isValid" if self.peek_text(-2).lower() == "not" else "isNull"
            return n.Call(n.FunctionName(name), (left,), span=self.get_span_from(start))
        negated = self.accept("not")
        if (name := self.peek_text().lower()) not in PREDICATE_KEYWORDS:
            raise self.make_syntax_error("'in', 'like' or 'between'" if negated else "'is null' or 'is not null'")
        self.consume()
        right = self.parse_expression(COMPARISON_LEVEL + 1)
        if name == "notbetween":
            name = "between"
            negated = not negated
        if name == "between" and self.is_at_upper_bound(right):
            self.consume()
            right = n.Pair(right, self.parse_expression(COMPARISON_LEVEL + 1), span=self.get_span_from(start))
        call = n.Call(n.FunctionName(name), (left, right), span=self.get_span_from(start))
        return n.Unary("!", call, span=call.span) if negated else call

    def is_at_upper_bound(self, lower: Node) -> bool:
        """Return whether the next `and` belongs to `between lower and upper`, not to `between pair and condition`."""
        while isinstance(lower, n.Binary):
            lower = lower.left
        is_pair = isinstance(lower, n.Pair) or (isinstance(lower, n.Call) and lower.function == n.FunctionName("pair"))
        if is_pair or self.peek_text().lower() != "and":
            return False
        for offset in range(1, self.remaining_count):
            level = OPERATOR_LEVELS.get(self.peek_operator(offset), INFIX_LEVEL)
            if level <= COMPARISON_LEVEL or self.peek_text(offset).lower() in (*PREDICATE_KEYWORDS, "is"):
                return level < COMPARISON_LEVEL
        return True

    def parse_function(self) -> Node:
        """Parse a function in infix position or after a dot, with its adverbs and partially applied arguments."""
        start = self.index
        span = self.peek_span()
        if self.peek_kind() == "braces":
            function = self.parse_braces()
        elif self.peek_kind() == "OPERATOR":
            function = self.parse_operator_function()
        else:
            function = self.names.resolve_callee(self.consume(), span)
        while True:
            if self.is_at_adverb():
                function = self.parse_adverb(function, start)
            elif self.peek_kind() == "braces" and self.is_adjacent():
                function = self.parse_partial(function, start)
            else:
                return function

    def parse_operator_function(self) -> Node:
        name = n.OPERATOR_FUNCTIONS.get(self.peek_operator()) or n.UNARY_FUNCTIONS.get(self.peek_text())
        if name is None or self.peek_text() == "=":
            raise self.make_syntax_error("a value")
        self.consume()
        return n.FunctionName(name, span=self.peek_span(-1))

    def is_at_adverb(self, offset: int = 0) -> bool:
        if self.peek_kind(offset) != "COLON" or not self.is_adjacent(offset + 1):
            return False
        letters = self.peek_text(offset + 1)
        if not ADVERB.fullmatch(letters):
            return False
        # `0:N` and `i:T` are pairs when the letter is a variable, unless a function comes before the colon.
        previous_text = self.peek_text(offset - 1)
        after_function = self.peek_kind(offset - 1) in ("OPERATOR", "braces") or self.names.is_function(previous_text)
        is_call = self.peek_kind(offset + 2) == "parentheses"
        return after_function or is_call or not (self.names.in_query or self.names.is_variable(letters))

    def parse_adverb(self, function: Node, start: int) -> Node:
        self.consume()
        return n.Adverb(function, self.consume(), span=self.get_span_from(start))

    # Operands

    def parse_operand(self) -> Node:
        start = self.index
        sign = self.peek_text()
        if sign in ("-", "!", "+") and self.is_operand_start(1) and not self.is_at_negative_number():
            self.consume()
            if sign == "+":
                return self.parse_unary_plus(start)
            return n.Unary(sign, self.parse_expression(UNARY_LEVEL), span=self.get_span_from(start))
        if (
            sign.lower() == "not"
            and self.is_operand_start(1)
            and not (self.peek_kind(1) == "parentheses" and self.is_adjacent(1))
        ):
            self.consume()
            operand = self.parse_expression(COMPARISON_LEVEL if self.names.in_query else 1)
            return n.Unary("!", operand, span=self.get_span_from(start))
        is_enclosed = self.peek_kind() == "parentheses"
        node = self.parse_primary()
        if is_enclosed and self.peek_kind() == "brackets":  # (corr)[x, y] passes the items as arguments
            node = n.Index(node, self.parse_elements(), span=self.get_span_from(start))
        node = self.parse_postfix(node, start)
        if self.is_call_without_parentheses(node):
            return self.build_call(node, (self.parse_expression(),), (), self.get_span_from(start))
        if self.accept("?"):
            return n.Conditional(
                node, self.parse_until_colon(), self.parse_expression(), span=self.get_span_from(start)
            )
        return node

    def parse_unary_plus(self, start: int) -> Node:
        if self.peek_kind() == "parentheses" and len(split_slots(self.peek_tree())) == 2:
            return self.parse_postfix(n.FunctionName("add", span=self.peek_span(-1)), start)
        return self.parse_expression(UNARY_LEVEL)

    def is_operand_start(self, offset: int) -> bool:
        if self.peek_kind(offset) == "OPERATOR":
            return self.peek_text(offset) in ("-", "!")
        return self.peek_kind(offset) not in ("", "COLON")

    def is_call_without_parentheses(self, node: Node) -> bool:
        """Return whether `node` is called without parentheses, as in `print total`."""
        if not self.is_operand_start(0) or not isinstance(node, (*FUNCTION_NODE_TYPES, n.Name)):
            return False
        lexeme = self.peek_text()
        if self.peek_kind() == "NAME" and not (
            self.peek_kind(1) in ("parentheses", "braces", "COLON") and self.is_adjacent(1)
        ):
            is_operator = lexeme.lower() in OPERATOR_KEYWORDS - {"not"} or (
                self.peek_text(1).lower() in PREDICATE_KEYWORDS and lexeme == "not"
            )
            if is_operator or (self.names.requires_two_arguments(lexeme) and self.is_operand_start(1)):
                return False
        if not isinstance(node, n.Name):
            return True
        if self.peek_kind() == "OPERATOR" or lexeme.lower() in OPERATOR_KEYWORDS:
            return False
        if self.names.in_query:
            return self.names.is_function(node.name)
        return self.remaining_count == 1 or self.peek_kind() != "NAME" or not self.names.is_variable(node.name)

    def parse_primary(self) -> Node:
        start = self.index
        kind = self.peek_kind()
        span = self.peek_span()
        if self.is_at_literal() or self.is_at_negative_number():
            return self.parse_literals()
        if kind in ("NAME", "parentheses") and self.peek_text(1) == "->":
            parameters = [[self.items[start]]] if kind == "NAME" else split_slots(self.peek_tree())
            self.index += 2
            return self.resolver.resolve_arrow_function(
                parameters, self.parse_expression, lambda: self.get_span_from(start)
            )
        match kind:
            case "NAME" if self.names.in_query and is_at_analytic_call(self):
                return parse_analytic_call(self)
            case "NAME" if self.names.in_query and self.is_at_column_range():
                columns = tuple(self.names.resolve_variable(name, span) for name in self.consume_column_range())
                return n.TupleOf(columns, span=self.get_span_from(start))
            case "NAME":
                is_call = self.peek_kind(1) in ("parentheses", "braces") or (
                    self.names.in_query and self.is_at_adverb(1)
                )
                return (self.names.resolve_callee if is_call else self.names.resolve_name)(self.consume(), span)
            case "COLUMN":
                return self.names.resolve_variable(self.consume_name(), span)
            case "MACRO":
                return self.names.resolve_macro(self.consume(), span)
            case "OPERATOR" if self.peek_text() == "&" and self.peek_kind(1) == "NAME":
                self.consume()
                return self.names.resolve_callee(self.consume(), self.get_span_from(start), hidden=True)
            case "OPERATOR" if self.peek_kind(1) in ("", "parentheses", "braces") or self.is_at_adverb(1):
                return self.parse_operator_function()
            case "parentheses":
                items = self.parse_elements()
                return items[0] if len(items) == 1 else n.TupleOf(items, span=span)
            case "brackets":
                return n.VectorOf(self.parse_elements(), span=span)
            case "braces":
                return self.parse_braces()
            case "OPERATOR" | "COLON" | "":
                raise self.make_syntax_error("a value")
        return self.resolver.resolve_compound(self.consume_tree())

    def is_at_literal(self) -> bool:
        kind = self.peek_kind()
        if kind == "NAME":
            return (
                self.names.is_literal(self.peek_text())
                and self.peek_kind(1) != "parentheses"
                and self.peek_text(1) != "->"
            )
        return kind in ("NUMBER", "MOMENT", "STRING", "SYMBOLS")

    def is_at_negative_number(self) -> bool:
        return (
            self.peek_text() == "-"
            and self.peek_kind(1) == "NUMBER"
            and self.is_adjacent(1)
            and literals.can_be_negative(self.peek_text(1))
        )

    def parse_literals(self) -> Node:
        """Parse one literal, or a vector of adjacent literals such as `6 -2 9`."""
        start = self.index
        lexemes: list[str] = []
        while True:
            allows_negative = not lexemes or (not self.is_adjacent() and literals.can_be_negative(lexemes[-1]))
            if allows_negative and self.is_at_negative_number():
                lexemes.append(self.consume() + self.consume())
            elif self.is_at_literal():
                lexemes.append(self.consume())
            else:
                return self.names.resolve_constant(lexemes, self.get_span_from(start))

    def parse_elements(self) -> tuple[Node, ...]:
        omitted = n.Omitted(span=self.peek_span())
        return tuple(
            ExpressionParser(slot, self.resolver).parse_all() if slot else omitted
            for slot in split_slots(self.consume_tree())
        )

    def parse_braces(self) -> Node:
        """Parse a dictionary literal, or a function enclosed in braces."""
        span = self.peek_span()
        slots = split_slots(self.consume_tree())
        if not all(slots):
            raise ParseError("Empty entry in a dictionary literal: expected `key: value`.", span)
        chains = [ExpressionParser(slot, self.resolver) for slot in slots]
        if chains and (last := chains[-1]).peek_text(1) == "->" and last.peek_kind() == "NAME":
            last.index = 2
            return self.resolver.resolve_arrow_function([*slots[:-1], slots[-1][:1]], last.parse_all, lambda: span)
        if len(chains) == 1 and (chains[0].peek_kind() in ("lambda", "short_lambda") or ":" not in slots[0]):
            return chains[0].parse_all()
        entries = [(chain.parse_dictionary_key(), chain.parse_all()) for chain in chains]
        return n.DictOf(tuple(key for key, _ in entries), tuple(value for _, value in entries), span=span)

    def parse_dictionary_key(self) -> Node:
        if self.peek_kind() != "NAME" or self.peek_kind(1) != "COLON":
            return self.parse_until_colon()
        self.index += 2
        return literals.make_string_literal(self.peek_text(-2), self.peek_span(-2))

    # Postfix operators

    def parse_postfix(self, node: Node, start: int) -> Node:
        while True:
            kind = self.peek_kind()
            is_literal = isinstance(node, n.Constant)
            if kind == "parentheses" and not is_literal and not self.is_print_command(node):
                node = self.build_call(node, *self.parse_arguments(node), self.get_span_from(start))
            elif kind == "brackets" and not isinstance(node, FUNCTION_NODE_TYPES):
                node = n.Index(node, self.parse_elements(), span=self.get_span_from(start))
            elif kind == "braces" and not is_literal and not self.is_at_braced_operand(node):
                node = self.parse_partial(node, start)
            elif not is_literal and self.is_at_adverb():
                node = self.parse_adverb(node, start)
            elif (
                kind == "NUMBER" and re.fullmatch(r"\.\d+", self.peek_text()) and self.is_adjacent() and not is_literal
            ):
                key = self.names.resolve_constant(
                    [self.consume()[1:]], self.peek_span(-1)
                )  # d.2 is the entry with the key 2
                node = n.Call(n.FunctionName("member"), (node, key), span=self.get_span_from(start))
            elif self.accept("."):
                node = self.parse_member(node, start)
            else:
                return node

    def is_print_command(self, node: Node) -> bool:
        """Return whether `node` is a `print` whose argument extends past the parentheses, as in `print (a + b) / 2`."""
        is_print = isinstance(node, n.FunctionName) and node.name == "print"
        return is_print and self.remaining_count > 1 and len(split_slots(self.peek_tree())) == 1

    def is_at_braced_operand(self, preceding: Node) -> bool:
        """Return whether the braces after `preceding` are a dictionary or a lambda, not a partial application."""
        slots = [TokenCursor(slot, self.source) for slot in split_slots(self.peek_tree())]
        if not slots or (self.is_adjacent() and not isinstance(preceding, n.Definition)):
            return False
        return slots[-1].peek_text(1) == "->" or (slots[0].peek_kind() == "STRING" and slots[0].peek_kind(1) == "COLON")

    def parse_member(self, target: Node, start: int) -> Node:
        if self.names.in_query and isinstance(target, n.Name) and self.accept("*"):
            return n.Star(target.name, span=self.get_span_from(start))
        if self.peek_kind() == "MACRO":
            return n.Attribute(target, self.consume(), span=self.get_span_from(start))
        is_adverb = self.peek_kind(1) == "COLON" and self.peek_kind(3) == "parentheses" and self.is_at_adverb(1)
        if self.peek_kind() != "braces" and self.peek_kind(1) not in ("parentheses", "braces") and not is_adverb:
            return n.Attribute(target, self.consume_name(), span=self.get_span_from(start))
        if self.peek_kind(1) == "parentheses" and self.names.is_method(self.peek_text()):
            return n.MethodCall(target, self.consume(), *self.parse_arguments(target), span=self.get_span_from(start))
        if self.peek_kind() == "NAME" and self.peek_kind(1) == "braces":  # x.f{a} is f{x, a}
            function = self.names.resolve_callee(self.consume(), self.peek_span(-1))
            return self.parse_partial(function, start, target)
        function = self.parse_function()
        if self.peek_kind() != "parentheses":
            raise self.make_syntax_error("'('")
        arguments, keywords = self.parse_arguments(function)
        return self.build_call(function, (target, *arguments), keywords, self.get_span_from(start))

    def parse_partial(self, function: Node, start: int, *leading: Node) -> Node:
        arguments, keywords = self.parse_arguments(function)
        node = n.Partial(function, (*leading, *arguments), keywords, span=self.get_span_from(start))
        self.names.check_arguments(node)
        return node

    def build_call(
        self, function: Node, arguments: tuple[Node, ...], keywords: tuple[n.Keyword, ...], span: Span
    ) -> Node:
        if isinstance(function, n.Name):
            function = self.names.resolve_callee(function.name, function.span)
        if function == n.FunctionName("count") and self.is_count_star(arguments):
            arguments = (n.Star(span=arguments[0].span),)
        if self.names.in_query and arguments and self.names.is_higher_order(function):
            arguments = (self.names.resolve_function_argument(arguments[0]), *arguments[1:])
        node = n.Call(function, arguments, keywords, span=span)
        self.names.check_arguments(node)
        return node

    def is_count_star(self, arguments: tuple[Node, ...]) -> bool:
        """Return whether `arguments` are those of `count(*)`, or of `count(1)` in a query."""
        match arguments:
            case (n.Constant(text),):
                return self.names.in_query and text.isdigit()
        return arguments == (n.FunctionName("mul"),)

    def parse_arguments(self, function: Node) -> tuple[tuple[Node, ...], tuple[n.Keyword, ...]]:
        omitted = n.Omitted(span=self.peek_span())
        chains = [ExpressionParser(slot, self.resolver) for slot in split_slots(self.consume_tree())]
        positional_count = len(chains)
        while positional_count and chains[positional_count - 1].is_at_keyword_argument(function):
            positional_count -= 1
        for chain in chains[:positional_count]:
            if chain.is_at_keyword_argument(function) and not self.names.in_query:
                raise ParseError("A positional argument cannot follow a keyword argument.", chain.peek_span())
        table_count = (
            2 if isinstance(function, n.FunctionName) and function.builtin and function.name in JOIN_BUILTINS else 0
        )
        positional: list[Node] = []
        for position, chain in enumerate(chains[:positional_count]):
            if not chain.remaining_count:
                positional.append(omitted)
            else:
                positional.append(chain.parse_table() if position < table_count else chain.parse_all())
        return tuple(positional), tuple(chain.parse_keyword_argument() for chain in chains[positional_count:])

    def parse_table(self) -> Node:
        """Parse a table and its optional alias. `trades t` is never a call, even if `trades` is also a function."""
        if self.remaining_count == 2 and self.peek_kind() == self.peek_kind(1) == "NAME":
            table = self.names.resolve_name(self.consume(), self.peek_span(-1))
            return n.Alias(table, (self.consume(),), span=self.get_span_from(0))
        node = self.parse_aliased(bare=True)
        self.expect_end()
        return node

    def is_at_keyword_argument(self, function: Node) -> bool:
        if self.peek_kind() != "NAME" or self.peek_text(1) != "=":
            return False
        return not self.names.in_query or self.names.has_parameter(function, self.peek_text())

    def parse_keyword_argument(self) -> n.Keyword:
        start = self.index
        name = self.consume() if self.peek_kind() == "MACRO" else self.consume_name()
        self.expect("=")
        return n.Keyword(name, self.parse_all(), span=self.get_span_from(start))


def _resolve_type_name(operand: Node, other_operand: Node) -> Node:
    """Return `operand`, or its name if it is a constant such as INT and `other_operand` is a call of `typestr`."""
    match operand, other_operand:
        case n.Constant(text), n.Call(n.FunctionName("typestr")) if text in CONSTANTS:
            return n.Constant(f'"{text}"', text, span=operand.span)
    return operand
