"""A cursor over a chain: an expression as a flat list of tokens and bracketed subtrees."""

import re
from collections.abc import Sequence

from lark import Token, Tree

from jobdsl.syntax.errors import IncompleteError, ParseError
from jobdsl.syntax.nodes import Source, Span
from jobdsl.syntax.parser import get_span

Item = Token | Tree


class TokenCursor:
    """Reads `items` from left to right. An `offset` is relative to the next unread item."""

    def __init__(self, items: Sequence[Item], source: Source) -> None:
        self.items = items
        self.source = source
        self.index = 0

    @property
    def remaining_count(self) -> int:
        return len(self.items) - self.index

    def peek_kind(self, offset: int = 0) -> str:
        """Return the terminal or rule name of the item at `offset`, or an empty string past the end."""
        if offset >= self.remaining_count:
            return ""
        item = self.items[self.index + offset]
        return item.type if isinstance(item, Token) else item.data

    def peek_text(self, offset: int = 0) -> str:
        """Return the text of the token at `offset`, or an empty string for a subtree or past the end."""
        item = self.items[self.index + offset] if offset < self.remaining_count else None
        return item.value if isinstance(item, Token) else ""

    def peek_span(self, offset: int = 0) -> Span:
        return get_span(self.items[min(self.index + offset, len(self.items) - 1)], self.source)

    def get_span_from(self, start: int) -> Span:
        """Return the span from the item at index `start` to the last consumed item."""
        return Span(self.source, self.peek_span(start - self.index).start, self.peek_span(-1).end)

    def is_adjacent(self, offset: int = 0) -> bool:
        """Return whether the item at `offset` follows the previous item without whitespace."""
        return offset < self.remaining_count and self.peek_span(offset).start == self.peek_span(offset - 1).end

    def peek_tree(self) -> Tree:
        item = self.items[self.index]
        assert isinstance(item, Tree)
        return item

    def consume_tree(self) -> Tree:
        tree = self.peek_tree()
        self.index += 1
        return tree

    def consume(self) -> str:
        text = self.peek_text()
        self.index += 1
        return text

    def accept(self, *lexemes: str) -> bool:
        """Consume `lexemes` if they come next, ignoring case, and return whether they did."""
        is_match = all(self.peek_text(offset).lower() == lexeme for offset, lexeme in enumerate(lexemes))
        if is_match:
            self.index += len(lexemes)
        return is_match

    def expect(self, lexeme: str) -> None:
        if not self.accept(lexeme):
            raise self.make_syntax_error(f"'{lexeme}'")

    def consume_name(self) -> str:
        """Consume and return a name, without its quotes if it has any."""
        if self.peek_kind() == "NAME":
            return self.consume()
        if self.peek_kind() not in ("STRING", "COLUMN", "SYMBOLS"):
            raise self.make_syntax_error("a name")
        text = self.consume().removeprefix("_")
        return text[1:] if text[0] == "`" else text[1:-1]

    def is_at_column_range(self) -> bool:
        return self.peek_kind() == self.peek_kind(3) == "NAME" and self.peek_text(1) + self.peek_text(2) == "..."

    def consume_column_range(self) -> tuple[str, ...]:
        """Consume a column range such as `price1...price5`, and return the names in it."""
        start = self.index
        text = "".join(self.consume() for _ in range(4))
        match = re.fullmatch(r"(\w*?)(\d{1,4})\.\.\.\1(\d{1,4})", text)
        if not match or int(match[2]) > int(match[3]):
            raise ParseError(
                f"Invalid column range '{text[:40]}': expected a form like price1...price5.", self.get_span_from(start)
            )
        return tuple(f"{match[1]}{number:0{len(match[2])}}" for number in range(int(match[2]), int(match[3]) + 1))

    def expect_end(self) -> None:
        if self.remaining_count:
            raise self.make_syntax_error("an operator or the end of the expression")

    def make_syntax_error(self, expected: str) -> ParseError:
        span = self.peek_span()
        if self.remaining_count:
            return ParseError(f"Expected {expected}, not '{span.text.splitlines()[0][:40]}'.", span)
        is_end_of_input = not self.source.text[span.end :].strip()
        return (IncompleteError if is_end_of_input else ParseError)(f"Expected {expected} after this.", span)


def get_token_text(tree: Tree, index: int = 0) -> str:
    """Return the text of the token that is child number `index` of `tree`."""
    token = tree.children[index]
    assert isinstance(token, Token)
    return token.value


def split_slots(brackets: Tree) -> list[list[Item]]:
    """Return the comma-separated chains in `brackets`.

    An omitted element is an empty chain, and empty brackets have no chains.
    """
    chains = [slot.children[0].children if slot.children else [] for slot in brackets.children]
    return [] if chains == [[]] else chains
