"""Builds the node of an analytic function: `f(x) over (partition by ... order by ... rows between ...)`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from lark import Token

from jobdsl.lang.token_cursor import Item, TokenCursor, split_slots
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ParseError

if TYPE_CHECKING:
    from jobdsl.lang.precedence_parser import ExpressionParser

_CURRENT_ROW = n.Constant("0", 0)
_FRAME_BOUND_KEYWORDS = ("preceding", "following", "between", "unbounded", "current")


def is_at_analytic_call(chain: TokenCursor) -> bool:
    """Return whether the next items of `chain` are a call with an `over` clause."""
    return chain.peek_kind(1) == chain.peek_kind(3) == "parentheses" and chain.peek_text(2).lower() == "over"


def parse_analytic_call(chain: ExpressionParser) -> n.Over:
    """Consume a call and its `over` clause from `chain`, and return the node."""
    start = chain.index
    span = chain.peek_span()
    name = chain.consume()
    if name.lower() in n.ANALYTIC_FUNCTIONS:
        name = name.lower()
        call: n.Node = n.Call(n.FunctionName(name, span=span), chain.parse_elements(), span=chain.get_span_from(start))
    else:
        function = chain.names.resolve_callee(name if chain.names.is_function(name) else name.lower(), span)
        call = chain.build_call(function, *chain.parse_arguments(function), chain.get_span_from(start))
    assert isinstance(call, n.Call)
    chain.consume()
    clauses = _split_clauses(chain, split_slots(chain.consume_tree()))
    return n.Over(
        call,
        tuple(_parse_expression(chain, items) for items in clauses.get("partition", ())),
        tuple(_parse_ordering(chain, items) for items in clauses.get("order", ())),
        *(_parse_frame(chain, clauses["frame"]) if "frame" in clauses else ()),
        span=chain.get_span_from(start),
    )


def _list_lowercase_tokens(items: Sequence[Item]) -> list[str]:
    return [item.lower() if isinstance(item, Token) else "" for item in items]


def _split_clauses(chain: ExpressionParser, slots: list[list[Item]]) -> dict[str, list[list[Item]]]:
    """Split `slots` into the "partition", "order" and "frame" clauses, each a list of comma-separated chains."""
    clauses: dict[str, list[list[Item]]] = {}
    current: list[list[Item]] = []
    for slot in slots:
        cursor = TokenCursor(slot, chain.source)
        current.append([])
        while cursor.remaining_count:
            keyword = cursor.peek_text().lower()
            lookahead = _list_lowercase_tokens(slot[cursor.index + 1 :][:2])
            is_frame = keyword in ("rows", "range") and any(lexeme in _FRAME_BOUND_KEYWORDS for lexeme in lookahead)
            if is_frame and "frame" not in clauses:
                current = clauses["frame"] = [[]]
            elif keyword in ("partition", "order") and keyword not in clauses and cursor.accept(keyword, "by"):
                current = clauses[keyword] = [[]]
                continue
            elif not clauses:
                raise cursor.make_syntax_error("'partition by', 'order by', 'rows' or 'range'")
            current[-1].append(slot[cursor.index])
            cursor.consume()
    return clauses


def _parse_expression(chain: ExpressionParser, items: Sequence[Item]) -> n.Node:
    if not items:
        raise ParseError("An expression is missing in this over clause.", chain.peek_span(-1))
    return type(chain)(items, chain.resolver).parse_all()


def _parse_ordering(chain: ExpressionParser, items: list[Item]) -> n.Ordering:
    keywords = _list_lowercase_tokens(items)
    nulls_first = None
    if keywords[-2:] in (["nulls", "first"], ["nulls", "last"]):
        keywords, nulls_first = keywords[:-2], keywords[-1] == "first"
    has_direction = keywords[-1:] in (["asc"], ["desc"])
    key = _parse_expression(chain, items[: len(keywords) - has_direction])
    return n.Ordering(key, keywords[-1] != "desc", nulls_first, span=key.span)


def _parse_frame(chain: ExpressionParser, slots: list[list[Item]]) -> tuple[str, n.Node | None, n.Node | None]:
    items = slots[0]
    keywords = _list_lowercase_tokens(items)
    if len(slots) > 1 or (keywords[1] == "between") != ("and" in keywords):
        raise ParseError(
            f"Invalid window frame: expected a form like {keywords[0]} between 2 preceding and current row.",
            chain.peek_span(-1),
        )
    if keywords[1] != "between":
        return keywords[0], _parse_frame_bound(chain, items[1:], "preceding"), _CURRENT_ROW
    and_index = keywords.index("and")
    return (
        keywords[0],
        _parse_frame_bound(chain, items[2:and_index], "preceding"),
        _parse_frame_bound(chain, items[and_index + 1 :], "following"),
    )


def _parse_frame_bound(chain: ExpressionParser, items: list[Item], unbounded_direction: str) -> n.Node | None:
    keywords = _list_lowercase_tokens(items)
    if keywords == ["current", "row"]:
        return _CURRENT_ROW
    if keywords == ["unbounded", unbounded_direction]:
        return None
    if keywords[-1:] not in (["preceding"], ["following"]) or keywords[0] == "unbounded":
        expected = f"unbounded {unbounded_direction}, n preceding, current row or n following"
        raise ParseError(f"Invalid window frame bound: expected {expected}.", chain.peek_span(-1))
    distance = _parse_expression(chain, items[:-1])
    return n.Unary("-", distance, span=distance.span) if keywords[-1] == "preceding" else distance
