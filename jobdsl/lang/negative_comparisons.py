"""Decides whether `<-` before a number is a join, as in `1<-3`, or a comparison, as in `returns<-0.05`."""

from collections.abc import Sequence

from lark import Token

from jobdsl.lang import literals
from jobdsl.lang.symbol_table import SymbolTable
from jobdsl.lang.token_cursor import Item
from jobdsl.syntax.nodes import COMPARISON_LEVEL, INFIX_LEVEL, OPERATOR_LEVELS

_LITERAL_TERMINALS = ("NUMBER", "MOMENT", "STRING", "SYMBOLS")
_OPERATORS_IN_LITERALS = ("-", "..", "<-")


def split_negative_comparisons(items: Sequence[Item], names: SymbolTable) -> Sequence[Item]:
    """Return `items` with `<-` split into `<` and `-` wherever it joins no literal to an adjacent number."""
    if "<-" not in items:
        return items
    result: list[Item] = []
    for item, following in zip(items, [*items[1:], None], strict=True):
        if (
            isinstance(item, Token)
            and item == "<-"
            and _is_adjacent_number(item, following)
            and not _has_literal_last_operand(result, names)
        ):
            start = item.start_pos or 0
            result.append(Token("OPERATOR", "<", start, end_pos=start + 1))
            result.append(Token("OPERATOR", "-", start + 1, end_pos=start + 2))
        else:
            result.append(item)
    return result


def _is_adjacent_number(operator: Token, item: Item | None) -> bool:
    is_number = isinstance(item, Token) and item.type == "NUMBER" and literals.can_be_negative(item)
    return is_number and getattr(item, "start_pos", None) == operator.end_pos


def _has_literal_last_operand(items: Sequence[Item], names: SymbolTable) -> bool:
    """Return whether the operand with which `items` end has only literals. `x * 2` and `x[0]` do not."""
    start = len(items)
    while start and _is_literal(items[start - 1], names):
        start -= 1
    if start in (0, len(items)):
        return start == 0
    preceding, first = items[start - 1], items[start]
    if not isinstance(preceding, Token):
        return False
    if OPERATOR_LEVELS.get(preceding, INFIX_LEVEL) <= COMPARISON_LEVEL:
        return True
    # A call without parentheses, as in `print 1<-3`.
    return isinstance(first, Token) and first.type in _LITERAL_TERMINALS and names.is_function(preceding)


def _is_literal(item: Item | None, names: SymbolTable) -> bool:
    if isinstance(item, Token):
        return item.type in _LITERAL_TERMINALS or item in _OPERATORS_IN_LITERALS or names.is_literal(item)
    return item is None or all(_is_literal(child, names) for child in item.children)
