"""The post-lexer, which makes the context-dependent token decisions.

It decides which newlines end a statement, which identifiers are keywords, whether a brace opens a block, and whether
`<` and `>` are comparisons or metacode delimiters.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise

from lark import Token
from lark.lark import PostLex

from jobdsl.values.types import OPTIONS

MAX_NESTING = 100

KEYWORDS = {
    "if", "else", "for", "while", "do", "try", "catch", "return", "throw", "break", "continue",
}  # fmt: skip
OPERATOR_KEYWORDS = {"and", "or", "not", "in", "like", "between", "as", "is"}
# Keywords that start a statement only if a name follows.
DECLARATION_KEYWORDS = {"module": "_MODULE", "use": "_USE", "const": "CONST"}
UNSUPPORTED_STATEMENTS = {
    "class": "Classes are not supported.",
    "transaction": "transaction is not supported: statements take effect one by one.",
    "mapr": "mapr is not supported, and not needed: a function made with defg works on stored tables as it is.",
}
COMMANDS = {
    "update": "_UPDATE", "delete": "_DELETE", "insert into": "_INSERT", "alter table": "_ALTER",
    "create table": "_CREATE_TABLE", "create local temporary table": "_CREATE_TABLE",
    "create database": "_CREATE_DATABASE", "drop table": "DROP", "drop table if exists": "DROP",
    "drop database": "DROP", "drop database if exists": "DROP",
}  # fmt: skip
CLAUSES = {
    "from": "_FROM", "union": "UNION", "union all": "UNION", "order by": "SORT", "csort": "SORT",
    **dict.fromkeys(["where", "group by", "context by", "cgroup by", "pivot by", "having", "limit"], "CLAUSE"),
}  # fmt: skip
JOINS = {
    "join": "inner", "inner join": "inner", "cross join": "cross", "left semijoin": "left semi",
    "left semi join": "left semi",
    **{f"{side}{outer} join": side for side in ("left", "right", "full") for outer in ("", " outer")},
}  # fmt: skip
# The keyword phrases that can follow an operand, keyed by the token type that started the current clause.
PHRASES = {
    **dict.fromkeys(["SELECT", "CLAUSE", "UNION", "_SET", "_DELETE"], CLAUSES),
    "_FROM": CLAUSES | dict.fromkeys(JOINS, "JOIN") | {"on": "_ON"},
    "SORT": CLAUSES | {"asc": "DIRECTION", "desc": "DIRECTION", "nulls first": "NULLS", "nulls last": "NULLS"},
    "_UPDATE": {"set": "_SET"},
    "_INSERT": {"values": "_VALUES"},
    "_CREATE_TABLE": {"partitioned by": "_PARTITIONED_BY"},
    "_CREATE_DATABASE": {"partitioned by": "_PARTITIONED_BY"},
    "_CASE": {"when": "_WHEN", "then": "_THEN", "else": "_ELSE", "end": "_END_CASE"},
}
HINTS = {name: bit for name, bit in OPTIONS.items() if name.startswith("HINT_")}
MAX_PHRASE_TOKENS = 4
CREATE_OPTIONS = {
    "engine", "atomic", "chunkGranularity", "sortColumns", "keepDuplicates", "sortKeyMappingFunction", "softDelete",
    "comment", "primaryKey", "indexes",
}  # fmt: skip
BRACKETS = {"(": ("_OPEN", ")"), "[": ("_OPEN_BRACKET", "]"), "{": ("_OPEN_BRACE", "}")}
CLOSERS = {")": "_CLOSE", "]": "_CLOSE_BRACKET", "}": "_CLOSE_BRACE"}
OPERANDS = {"NAME", "NUMBER", "MOMENT", "STRING", "SYMBOLS", "COLUMN", "MACRO"}
OPERAND_ENDS = OPERANDS | {*CLOSERS.values(), "_CLOSE_CODE", "_END_CASE", "DIRECTION", "NULLS", "MAP"}
MALFORMED_DATE = re.compile(r"(\d{4}-\d\d-\d\d|(19|20)\d\d([-/])(0?[1-9]|1[0-2])\3(0?[1-9]|[12]\d|3[01]))(?!\d)")
END_OF_TEXT = Token("NEWLINE", "")


class TokenError(Exception):
    """A lexical error. Its arguments are the message, the offending token, and whether more input could fix it."""


class BracketKind(Enum):
    """The syntactic role of a bracket pair."""

    BLOCK = auto()
    HEADER = auto()  # the parentheses of if, for, while, catch and timer
    PARAMETERS = auto()
    ARGUMENTS = auto()
    GROUP = auto()


@dataclass
class Bracket:
    """An entry in the stack of open brackets."""

    kind: BracketKind
    opener: Token
    closer: str
    inside_query: bool = False
    clause: str | None = None


class PostLexer(PostLex):
    """Assigns to Lark's tokens the terminal types that the grammar declares."""

    always_accept = ("NEWLINE", "PUNCTUATION", "UNCLOSED_COMMENT", "INCLUDE")

    def process(self, stream: Iterable[Token]) -> Iterator[Token]:
        return _TokenClassifier(list(_expand_includes(stream))).generate_tokens()


def _expand_includes(stream: Iterable[Token]) -> Iterator[Token]:
    """Yield the tokens of `stream`, with each `#include "file"` expanded to `run "file"; go;`."""
    for token in stream:
        if token.type != "INCLUDE":
            yield token
            continue
        path = token.removeprefix("#include").lstrip()
        end = ("PUNCTUATION", ";")
        for token_type, text in (("NAME", "run"), ("STRING", path), end, ("NAME", "go"), end):
            yield Token.new_borrow_pos(token_type, text, token)


class _TokenClassifier:
    def __init__(self, tokens: list[Token]) -> None:
        self.tokens = tokens
        self.index = 0
        self.brackets = [Bracket(BracketKind.BLOCK, END_OF_TEXT, "")]
        self.previous = self.before_previous = Token("_END", "")
        self.is_at_statement_start = True
        self.is_after_parameters = False
        self.pending_jit_token: Token | None = None  # the `@` of a `@jit` whose function has not been reached yet

    @property
    def bracket(self) -> Bracket:
        return self.brackets[-1]

    @property
    def is_after_operand(self) -> bool:
        if self.is_at_statement_start:
            return False
        if self.previous.type == "NAME":
            return self.before_previous == "." or self.previous.lower() not in OPERATOR_KEYWORDS
        return self.previous.type in OPERAND_ENDS or (self.previous == "*" and self.bracket.clause == "SELECT")

    def peek(self, offset: int = 0) -> Token:
        index = self.index + offset
        return self.tokens[index] if index < len(self.tokens) else END_OF_TEXT

    def skip_tokens(self, *lexemes: str) -> None:
        while self.peek() in lexemes:
            self.index += 1

    def generate_tokens(self) -> Iterator[Token]:
        while self.index < len(self.tokens):
            token = self.tokens[self.index]
            self.index += 1
            token_type = self.classify_token(token)
            bracket = self.bracket
            if token_type is None:
                continue
            is_closing = token_type in CLOSERS.values() or token_type in ("_CLOSE_CODE", "_END_CASE")
            closed = self.brackets.pop().kind if is_closing else None
            self.is_at_statement_start = self.bracket.kind is BracketKind.BLOCK and (
                token_type in ("_END", "_BEGIN", "_ELSE", "_DO", "_TRY", "_TIMER")
                or closed is BracketKind.HEADER
                or (closed is BracketKind.BLOCK and self.peek() not in ("(", "{", "."))
            )
            if token_type in ("_END", "_ELSE") and self.bracket.kind is BracketKind.BLOCK:
                self.bracket.clause = None
            self.is_after_parameters = closed is BracketKind.PARAMETERS
            if token_type == "_CLOSE" and bracket.clause:
                self.drop_newlines_around_union()
            if self.pending_jit_token and token_type != "_END":
                # The annotation becomes part of the definition's text, and so is stored with it.
                token.start_pos = self.pending_jit_token.start_pos if token_type == "DEF" else token.start_pos
                self.pending_jit_token = None
            token.type = token_type
            self.before_previous, self.previous = self.previous, token
            yield token
        if len(self.brackets) > 1:
            raise TokenError(f"This '{self.bracket.opener}' is never closed.", self.bracket.opener, True)

    def drop_newlines_around_union(self) -> None:
        """Drop the newlines around a `union` that follows a parenthesized query."""
        end = self.index
        while end < len(self.tokens) and self.tokens[end].lower() in ("\n", "union", "all"):
            end += 1
        union_tokens = [token for token in self.tokens[self.index : end] if token != "\n"]
        if union_tokens and union_tokens[0].lower() == "union":
            self.index = end - len(union_tokens)
            self.tokens[self.index : end] = union_tokens

    def classify_token(self, token: Token) -> str | None:
        """Return the terminal type of `token`, or None to drop it."""
        if token.type == "NAME":
            return self.classify_identifier(token)
        if token.type == "NEWLINE" or token == ";":
            return self.classify_separator(token)
        if token.type == "OPERATOR":
            return self.classify_operator(token)
        if token.type == "UNCLOSED_COMMENT":
            raise TokenError("This comment is never closed.", token, True)
        if token.type == "NUMBER":
            self.reject_malformed_date(token)
        if token.type != "PUNCTUATION":
            return token.type
        if token in BRACKETS:
            return self.classify_opening_bracket(token)
        if token in CLOSERS:
            if token != self.bracket.closer:
                reason = f"'{self.bracket.opener}' is still open" if self.bracket.closer else "nothing is open"
                raise TokenError(f"Unexpected '{token}': {reason}.", token, False)
            return CLOSERS[token]
        if token == ":":
            return "_YIELDS" if self.is_after_parameters else "COLON"
        return self.classify_comma()

    def reject_malformed_date(self, year: Token) -> None:
        """Raise `TokenError` if the token `year` starts a date written with dashes or slashes.

        Otherwise 2026-12-21 would evaluate to 1993, and a condition such as `date > 2026-12-21` would always be true.
        """
        parts = [year, *(self.peek(offset) for offset in range(4))]
        if len(year) != 4 or any(left.end_pos != right.start_pos for left, right in pairwise(parts)):
            return
        if match := MALFORMED_DATE.match("".join(parts)):
            date = "{}.{:0>2}.{:0>2}".format(*re.split("[-/]", match[0]))
            year.end_pos = (year.start_pos or 0) + match.end()
            hint = f"Write {date} for the date, or put spaces around the operators for arithmetic."
            raise TokenError(f"{match[0]} is not a date here. {hint}", year, False)

    def push_bracket(self, kind: BracketKind, opener: Token, closer: str, *, query: bool = False) -> None:
        if len(self.brackets) > MAX_NESTING:
            raise TokenError(f"Brackets may be nested at most {MAX_NESTING} deep.", opener, False)
        self.brackets.append(
            Bracket(kind, opener, closer, query or self.bracket.inside_query or bool(self.bracket.clause))
        )

    def classify_opening_bracket(self, token: Token) -> str | None:
        token_type, closer = BRACKETS[token]
        kind = BracketKind.GROUP
        if token == "{" and (
            self.is_after_parameters or (self.is_at_statement_start and not self.is_at_dictionary_or_lambda())
        ):
            token_type, kind = "_BEGIN", BracketKind.BLOCK
        elif token == "[" and self.previous.type in ("SELECT", "HINT") and self.is_at_hint():
            token.value = next(
                (token_type for token_type, bit in HINTS.items() if self.peek() == str(bit)), self.peek().value
            )
            self.index += 2
            return "HINT"
        elif token == "(" and self.previous.type in ("_IF", "_FOR", "_WHILE", "_CATCH"):
            kind = BracketKind.HEADER
        elif token == "(" and self.previous.type == "_TIMER" and self.peek(1) == ")":
            token_type, kind = "_OPEN_REPEATS", BracketKind.HEADER
        elif token == "(" and "DEF" in (self.previous.type, self.before_previous.type):
            kind = BracketKind.PARAMETERS
        elif token != "(" or (self.previous.type == "NAME" and self.is_after_operand):
            kind = BracketKind.ARGUMENTS
        self.push_bracket(kind, token, closer)
        return token_type

    def is_at_hint(self) -> bool:
        return self.peek().startswith("HINT_") or (self.peek().isdigit() and self.peek(1) + self.peek(2) == "]*")

    def is_at_dictionary_or_lambda(self) -> bool:
        if self.previous.type != "_END":
            return False
        first = 0
        while self.peek(first) == "\n" or (self.peek(first).type == "NAME" and self.peek(first + 1) == ","):
            first += 1 if self.peek(first) == "\n" else 2
        if self.peek(first) in ("def", "defg"):
            return self.peek(first + 1) == "("
        return self.peek(first).type in OPERANDS and self.peek(first + 1) in (":", "->")

    def classify_comma(self) -> str:
        bracket = self.bracket
        if bracket.kind is BracketKind.ARGUMENTS and bracket.clause != "SELECT":
            self.skip_tokens("\n")
            if bracket.clause == "_FROM" or self.peek().lower() in ("select", "exec"):
                bracket.clause = None
        if bracket.clause is None:
            return "_COMMA"
        return "JOIN" if bracket.clause == "_FROM" else "_AND_ALSO"

    def classify_separator(self, token: Token) -> str | None:
        self.skip_tokens("\n")
        if self.bracket.kind is not BracketKind.BLOCK:
            return "_END" if token == ";" else None
        if self.peek() == "else" or (self.peek() == ";" and self.previous.type != "_END" and self.peek(1) == "else"):
            return None
        if token == ";":
            return "_END"
        if self.bracket.clause in ("_CREATE_TABLE", "_CREATE_DATABASE") and self.peek() in CREATE_OPTIONS:
            return "_AND_ALSO" if self.is_after_operand else None
        return None if self.is_line_continued() else "_END"

    def is_line_continued(self) -> bool:
        next_token = self.peek()
        if self.previous.type in ("_RETURN", "_BREAK", "_CONTINUE", "_GO"):
            return False
        if self.is_at_statement_start and self.previous.type != "_CLOSE_BRACE":
            return True
        if not self.is_at_statement_start and not self.is_after_operand:
            return True
        if self.is_after_parameters:
            return next_token in ("{", ":")
        if next_token in (",", ":") or (next_token.type == "OPERATOR" and next_token not in ("-", "!", "<", "&", "@")):
            return True
        if self.bracket.clause is None:
            return False
        if self.bracket.clause == "_WITH":
            return True
        if next_token == "(":
            return self.bracket.clause == "_CREATE_TABLE"
        if self.peek(1) == "=" or (self.peek(1) == "(" and next_token.lower() in ("in", "like", "between")):
            return False
        continuation_tokens = ("-", "and", "or", "in", "like", "between", "as", "map")
        return (
            next_token.lower() in continuation_tokens
            or self.match_phrase(0, PHRASES.get(self.bracket.clause, {})) is not None
        )

    def classify_operator(self, token: Token) -> str | None:
        if (
            token == "="
            and self.bracket.kind in (BracketKind.BLOCK, BracketKind.PARAMETERS)
            and self.bracket.clause is None
        ):
            return "_ASSIGN"
        if token == "->" and self.is_after_parameters:
            return "_YIELDS"
        if token == "@" and self.is_at_statement_start:
            self.pending_jit_token = token if self.peek() == "jit" else self.pending_jit_token
            while self.peek().type != "NEWLINE" and self.peek() not in ("def", "defg"):
                self.index += 1
            return None
        if token in ("<", "<-") and self.is_metacode_start():
            self.split_operator(token)
            self.push_bracket(BracketKind.GROUP, token, ">", query=True)
            return "_OPEN_CODE"
        if token in (">", ">>") and self.bracket.closer == ">" and self.is_metacode_end():
            self.split_operator(token)
            return "_CLOSE_CODE"
        return "OPERATOR"

    def split_operator(self, token: Token) -> None:
        """Split a two-character operator `token`, and push its second character back as a separate token."""
        if len(token) > 1 and token.start_pos is not None:
            self.index -= 1
            self.tokens[self.index] = Token("OPERATOR", token[1], token.start_pos + 1, end_pos=token.end_pos)
            token.end_pos = token.start_pos + 1

    def is_metacode_start(self) -> bool:
        expects_operand = not self.is_after_operand or self.previous in ("eval", "print")
        return expects_operand and self.peek() not in (",", ":", *CLOSERS)

    def is_metacode_end(self) -> bool:
        next_token = self.peek()
        begins_operand = next_token.type in OPERANDS or next_token in ("(", "[", "-", "!")
        return not begins_operand or next_token in ("as", "else")

    def classify_identifier(self, token: Token) -> str | None:
        bracket = self.bracket
        if self.previous == ".":
            return "NAME"
        if bracket.clause in PHRASES and (self.is_after_operand or self.previous.type in ("_CASE", "_DELETE")):
            if token_type := self.consume_phrase(token, PHRASES[bracket.clause]):
                return token_type
            is_last = self.peek().type not in OPERANDS or self.match_phrase(0, CLAUSES) is not None
            if token in ("map", "MAP") and bracket.clause != "SELECT" and is_last:
                return "MAP"
        if token == "return" and self.is_query_operand_expected():
            return "NAME"
        if token in KEYWORDS:
            return f"_{token.upper()}"
        if token in ("def", "defg"):
            return "DEF"
        if token == "mutable" and bracket.kind is BracketKind.PARAMETERS:
            return "MUTABLE"
        if token == "const" and bracket.kind is BracketKind.PARAMETERS:
            return None  # parameters are read-only by default
        if self.peek() == "=":
            return "NAME"
        if token_type := self.classify_query_keyword(token):
            return token_type
        if self.is_at_statement_start and (token_type := self.classify_statement_keyword(token)):
            return token_type
        return "NAME"

    def is_query_operand_expected(self) -> bool:
        """Return whether a query expects an operand at the current position."""
        in_query = self.bracket.clause or (self.bracket.inside_query and self.bracket.kind is not BracketKind.BLOCK)
        return bool(in_query) and not self.is_after_operand and self.previous.type != "_YIELDS"

    def classify_statement_keyword(self, token: Token) -> str | None:
        if token in ("timer", "assert") or (token == "go" and self.peek() in ("\n", ";", "}", "")):
            return f"_{token.upper()}"
        is_followed_by_name = self.peek().type == "NAME" and self.peek(1) in ("{", "(", ":")
        if token in UNSUPPORTED_STATEMENTS and (is_followed_by_name or (token == "transaction" and self.peek() == "{")):
            raise TokenError(UNSUPPORTED_STATEMENTS[token], token, False)
        return DECLARATION_KEYWORDS.get(token) if self.peek().type == "NAME" else None

    def classify_query_keyword(self, token: Token) -> str | None:
        next_token = self.peek()
        if token in ("select", "exec", "SELECT", "EXEC"):
            self.bracket.clause = "SELECT"
            return "SELECT"
        if token in ("with", "WITH") and self.is_at_cte_name():
            self.bracket.clause = "_WITH"
            return "_WITH"
        if (self.is_at_statement_start or self.previous.type == "_OPEN_CODE") and next_token.type == "NAME":
            return self.consume_phrase(token, COMMANDS) or self.classify_case_keyword(token)
        begins_item = next_token.type in OPERANDS and next_token.lower() not in ("from", "as")
        if self.previous.type in ("SELECT", "HINT", "DISTINCT") or self.before_previous.type == "_TOP":
            if token in ("top", "TOP") and begins_item:
                return "_TOP"
            if token in ("distinct", "DISTINCT") and (begins_item or next_token in ("*", "\n")):
                return "DISTINCT"
        return self.classify_case_keyword(token)

    def is_at_cte_name(self) -> bool:
        offset = int(self.peek() == "\n")
        return self.peek(offset).type == "NAME" and self.peek(offset + 1).lower() in ("as", "(")

    def classify_case_keyword(self, token: Token) -> str | None:
        if token not in ("case", "CASE") or not (self.bracket.clause or self.bracket.inside_query):
            return None
        if self.peek().type not in (*OPERANDS, "NEWLINE") or self.peek().lower() in ("from", "as"):
            return None
        self.push_bracket(BracketKind.GROUP, token, "end")
        self.bracket.clause = "_CASE"
        return "_CASE"

    def match_phrase(self, offset: int, phrases: dict[str, str]) -> str | None:
        """Return the longest key of `phrases` that starts `offset` tokens ahead, or None."""
        lookahead = self.tokens[self.index + offset : self.index + offset + MAX_PHRASE_TOKENS]
        candidates = (" ".join(lookahead[:length]).lower() for length in range(len(lookahead), 0, -1))
        return next((phrase for phrase in candidates if phrase in phrases), None)

    def consume_phrase(self, token: Token, phrases: dict[str, str]) -> str | None:
        phrase = self.match_phrase(-1, phrases)
        if phrase is None:
            return None
        self.index += phrase.count(" ")
        token.value = phrase
        token.end_pos = self.peek(-1).end_pos
        token_type = phrases[phrase]
        if token_type in PHRASES or token_type in ("_VALUES", "_ALTER", "DROP"):
            self.bracket.clause = token_type
        return token_type
