"""Finds how the top-level statements of Python source use global variables, without running it."""

import ast
import contextlib
import itertools
import re
from collections.abc import Iterator
from datetime import date, datetime, time
from decimal import Decimal
from pathlib import Path
from typing import Any

from jobdsl.api.parameters.statements import Statement
from jobdsl.pickling.sources import split_lines

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
# These functions and attributes can read a variable whose name is in a string.
_DYNAMIC_ACCESSORS = {"globals", "locals", "vars", "dir", "eval", "query", "get_ipython", "modules"}
_CONSTRUCTORS: dict[str, Any] = {"date": date, "datetime": datetime, "time": time, "Decimal": Decimal, "Path": Path}
_IPYTHON_LINE = re.compile(r"^([ \t]*)((?:\w+ *= *)?[%!].*|[\w.]+\?+)$", re.MULTILINE)
# A cell magic whose content is not Python.
_FOREIGN_CELL = re.compile(r"\s*%%(?!(?:time|capture|prun)\b)")


def list_python_statements(source: str, module: ast.Module) -> list[Statement]:
    """Return a `Statement` for each item of `module.body`, which was parsed from `source`."""
    lines = split_lines(source)
    line_offsets = [0, *itertools.accumulate(map(len, lines))]

    def get_offset(line: int, byte_column: int) -> int:
        return line_offsets[line - 1] + len(lines[line - 1].encode()[:byte_column].decode())

    statements = []
    for node in module.body:
        end = get_offset(node.end_lineno or node.lineno, node.end_col_offset or 0)
        statements.append(_analyze_statement(node, get_offset(node.lineno, node.col_offset), end))
    return statements


def list_cell_statements(source: str) -> list[Statement]:
    """Return the statements of the notebook cell `source`, which may contain IPython syntax."""
    # Each magic becomes an expression of the same length, so that offsets are preserved.
    masked = _IPYTHON_LINE.sub(lambda match: match[1] + "0" * len(match[2]), source)
    for text in () if _FOREIGN_CELL.match(source) else (source, masked):
        with contextlib.suppress(SyntaxError, ValueError, RecursionError):
            statements = list_python_statements(text, ast.parse(text))
            for statement in statements:
                if (original := source[statement.start : statement.end]) != text[statement.start : statement.end]:
                    _add_unparsed_code(statement, original)
            return statements
    statement = Statement(1, 0, len(source))
    _add_unparsed_code(statement, source)
    return [statement]


def _add_unparsed_code(statement: Statement, code: str) -> None:
    statement.deferred_reads = {*statement.deferred_reads, *re.findall(r"\w+", code)}
    statement.runs_other_code |= "%run " in code
    statement.is_inert = False


def _analyze_statement(node: ast.stmt, start: int, end: int) -> Statement:
    reads: set[str] = set()
    writes: set[str] = set()
    deferred_reads: set[str] = set()
    for name, is_write, is_deferred in _iter_global_uses(node):
        if is_write:
            writes |= set() if is_deferred else {name}
        elif is_deferred:
            deferred_reads.add(name)
        elif name not in writes:
            reads.add(name)
    children = list(ast.walk(node))
    identifiers = reads | deferred_reads | {child.attr for child in children if isinstance(child, ast.Attribute)}
    if identifiers & _DYNAMIC_ACCESSORS:
        strings = [child.value for child in children if isinstance(child, ast.Constant) and type(child.value) is str]
        deferred_reads.update(re.findall(r"\w+", " ".join(strings)))
        # `if "book" not in globals(): book = "all"` keeps the parameter.
        if isinstance(node, ast.If):
            reads |= writes.intersection(strings)
    is_inert = isinstance(node, ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom) and not any(
        isinstance(child, ast.Call) for child in children
    )
    targets = dict(_iter_targets(node))
    return Statement(node.lineno, start, end, targets, reads, writes, deferred_reads, is_inert, "exec" in identifiers)


def _iter_global_uses(statement: ast.stmt) -> Iterator[tuple[str, bool, bool]]:
    """Yield (name, is a write, is inside a definition) for each global in `statement`, in evaluation order."""
    stack: list[tuple[ast.AST, frozenset[str], bool]] = [(statement, frozenset(), False)]
    while stack:
        node, local_names, is_deferred = stack.pop()
        outer = list(ast.iter_child_nodes(node))
        inner: list[ast.AST] = []
        match node:
            case ast.Name(name, context) if name not in local_names:
                yield name, not isinstance(context, ast.Load), is_deferred
            case ast.alias(name, alias):
                yield alias or name.partition(".")[0], True, is_deferred
            case ast.AugAssign(ast.Name(name)) if name not in local_names:
                yield name, False, is_deferred
            case ast.AnnAssign(value=None):
                outer = []
            case ast.Assign(value=first) | ast.AnnAssign(value=ast.expr() as first) | ast.For(iter=first):
                outer.sort(key=lambda child: child is not first)
            case ast.Lambda(body=body):
                inner = [body]
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body) | ast.ClassDef(body=body):
                inner = [*body]
                yield node.name, True, is_deferred
            case _ if isinstance(node, _COMPREHENSIONS):
                stack.append((node.generators[0].iter, local_names, is_deferred))
                local_names |= _collect_local_names(node)
        if inner:
            inner_names = local_names | _collect_local_names(node) if isinstance(node, _FUNCTIONS) else local_names
            stack += [(child, inner_names, True) for child in inner]
            outer = [child for child in outer if child not in inner]
        stack += [(child, local_names, is_deferred) for child in reversed(outer)]


def _collect_local_names(scope: ast.AST) -> set[str]:
    local_names = set()
    global_names = set()
    for node in ast.walk(scope):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name):
                local_names.add(name)
            case ast.Global(names):
                global_names.update(names)
    return local_names - global_names


def _iter_targets(node: ast.stmt) -> Iterator[tuple[str, Any]]:
    pairs: list[tuple[ast.expr, ast.expr | None]] = []
    if isinstance(node, ast.Assign):
        pairs = [(target, node.value) for target in node.targets]
    elif isinstance(node, ast.AnnAssign) and node.value:
        pairs = [(node.target, node.value)]
    for target, value in pairs:
        if isinstance(target, ast.Name):
            yield target.id, value and _evaluate_constant(value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = value.elts if isinstance(value, ast.Tuple | ast.List) else []
            pairs += itertools.zip_longest(target.elts, items if len(items) == len(target.elts) else [])


def _evaluate_constant(node: ast.expr) -> Any:
    """Return the value of `node` if it is a literal or a call of literals such as `date(2027, 1, 4)`, else None."""
    with contextlib.suppress(ValueError, TypeError, ArithmeticError, RecursionError):
        match node:
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [_, *_] as arguments, []) if name in _CONSTRUCTORS:
                return _CONSTRUCTORS[name](*map(ast.literal_eval, arguments))
            case ast.Call(ast.Attribute(ast.Name("date") | ast.Attribute(attr="date"), "today")):
                return date.today()
            case ast.List(items) if items and isinstance(items[0], ast.Call):
                values = list(map(_evaluate_constant, items))
                return None if None in values else values
        return ast.literal_eval(node)
    return None
