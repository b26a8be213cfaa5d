"""Syntax highlighting for the REPL and for exported notebooks."""

from typing import ClassVar

from pygments.lexer import RegexLexer, words
from pygments.token import Comment, Keyword, Name, Number, Operator, String, Text

from jobdsl.syntax import tokens

_PHRASES = (*tokens.COMMANDS, *tokens.CLAUSES, *tokens.JOINS, *tokens.PHRASES["_CASE"])
KEYWORDS = frozenset(
    {*tokens.KEYWORDS, *tokens.OPERATOR_KEYWORDS, *tokens.DECLARATION_KEYWORDS, *" ".join(_PHRASES).split()}
    | {"def", "defg", "mutable", "timer", "assert", "go", "select", "exec", "top", "case", "on", "asc", "desc"}
) - {"table", "database", "local", "temporary", "exists", "left", "right"}


class ScriptLexer(RegexLexer):
    """The Pygments lexer for scripts."""

    name = "jobdsl"
    aliases: ClassVar = ["jobdsl", "dos"]
    filenames: ClassVar = ["*.dos"]
    tokens: ClassVar = {
        "root": [
            (r"//.*|/\*[\s\S]*?(\*/|\Z)", Comment),
            (r""""(\\[\s\S]|[^"\\])*"?|'(\\[\s\S]|[^'\\])*'?""", String),
            (r"`[\w.]*", String.Symbol),
            (r"\d([\w:]|\.(?!\.))*", Number),
            (words(("true", "false", "NULL"), suffix=r"\b"), Keyword.Constant),
            (words(sorted(KEYWORDS), suffix=r"\b"), Keyword),
            (r"\w+!?(?=[({])", Name.Function),
            (r"\w+", Name),
            (r"[-+*/\\%$<>=!&|^@?.:]", Operator),
            (r"\s+|.", Text),
        ]
    }
