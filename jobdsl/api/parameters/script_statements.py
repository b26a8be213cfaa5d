"""Finds how the top-level statements of a script use its variables, without running it."""

import contextlib
import re
from typing import Any

from lark import Token, Tree

from jobdsl.api.parameters.statements import Signature, Statement, build_signature
from jobdsl.errors import Error
from jobdsl.lang import Interpreter, read_script
from jobdsl.lang.function_serialization import FrozenScript, deserialize_function
from jobdsl.scheduling.programs import Body
from jobdsl.syntax.parser import get_span, make_source, parse
from jobdsl.values import REQUIRED, Function

# An expression with no other names has no side effects, so it can be evaluated for its type.
_CONSTANT_NAMES = {"true", "false", "today", "now", "date", "symbol", "long", "double", "dict", "STRING", "ANY"}
# These functions can read a variable whose name is in a string.
_DYNAMIC_ACCESSORS = {"parseExpr", "objByName", "defined", "runScript", "expr"}


def get_script_signature(interpreter: Interpreter, body: Body) -> Signature:
    """Return the signature of `body`: a script file, cell or function."""
    if body.path:
        return build_signature(list_script_statements(read_script(body.path), str(body.path)), is_script=True)
    return get_script_function_signature(deserialize_function(interpreter, body.code))


def get_script_function_signature(function: Function) -> Signature:
    """Return the signature of `function`, which may be a stored cell."""
    if isinstance(function, FrozenScript):
        return build_signature(list_script_statements(function.source, function.filename), is_script=True)
    defaults = {
        parameter.name: None if parameter.default is REQUIRED else parameter.default
        for parameter in function.parameters
    }
    examples = {name: None for name, default in defaults.items() if default is None}
    return Signature(defaults, examples, is_script=True, ignores_case=True)


def list_script_statements(text: str, filename: str) -> list[Statement]:
    """Return the top-level statements of the script `text`. Functions are omitted: they cannot see its variables."""
    source = make_source(text, filename)
    statements = []
    for tree in parse(source).children:
        if not isinstance(tree, Tree) or tree.data == "definition" or not (tokens := _list_name_tokens(tree)):
            continue
        span = get_span(tree, source)
        reads, writes = _find_variable_uses(tree, tokens)
        statement = Statement(tokens[0].line or 1, span.start, span.end, {}, reads, writes)
        if tree.data == "assignment":
            *_, target, value = tree.children
            if (name := get_span(target, source).text) in writes:
                is_constant = set(map(str, _list_name_tokens(value))) <= _CONSTANT_NAMES
                statement.targets = {name: _evaluate_constant(get_span(value, source).text) if is_constant else None}
                statement.is_inert = is_constant
        if reads & _DYNAMIC_ACCESSORS:
            statement.deferred_reads = set(re.findall(r"\w+", span.text))
            # `if (!defined("book")) book = "all"` keeps the parameter.
            reads |= writes if "defined" in reads else set()
        statement.runs_other_code = "run" in reads
        statements.append(statement)
    return statements


def _find_variable_uses(tree: Tree, tokens: list[Token]) -> tuple[set[str], set[str]]:
    """Return the names in `tokens` that the statement `tree` reads before it assigns them, and those it assigns."""
    # An assignment takes effect after its last token.
    write_offsets = {}
    for assignment in tree.find_data("assignment"):
        end = max(token.start_pos or 0 for token in _list_name_tokens(assignment) or tokens)
        for chain in assignment.children[-2].children:
            match chain.children:
                case [Token(type="NAME") as token]:
                    write_offsets[token.start_pos] = end + 1
    reads = set()
    writes = set()
    for token in sorted(tokens, key=lambda token: write_offsets.get(token.start_pos, token.start_pos or 0)):
        if token.start_pos in write_offsets:
            writes.add(str(token))
        elif token not in writes:
            reads.add(str(token))
    return reads, writes


def _list_name_tokens(tree: Tree) -> list[Token]:
    return list(tree.scan_values(lambda leaf: isinstance(leaf, Token) and leaf.type == "NAME"))


def _evaluate_constant(expression: str) -> Any:
    with contextlib.suppress(Error):
        return Interpreter().run(expression)
    return None
