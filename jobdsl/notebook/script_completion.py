"""Completion and help for script text, shared by the kernel, the REPL and the magics."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jobdsl.api.session import Session
from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.functions import ScriptFunction
from jobdsl.lang.lexer import KEYWORDS
from jobdsl.values import CONSTANTS, Function, LazyTable, Table, Value, to_python, to_text, typestr
from jobdsl.values.registry import Builtin, load_builtins

_MAX_NAME_LENGTH = 200
_MAX_PREVIEW_LENGTH = 2_000
_MAX_RECENT_RUNS = 200
_MAX_FILES = 500
_MAX_TABLE_CANDIDATES = 2_000
# Matches a line that ends in an unterminated string or symbol, and captures that literal's text.
_OPEN_LITERAL = re.compile(r"""((?:"[^"]*"|'[^']*'|[^"'])*)(?:"([^"]*)|'([^']*)|`(\w*))""")
_STRING = r"""(?:"[^"\\]*"|'[^'\\]*'|`\w+)"""
# Matches the text before a job name, including earlier names in the same list.
_JOB_NAME_CONTEXT = re.compile(
    rf"\b(?:(?:\w*(?:Job|Schedule)\w*|latestRun)\(|(?:after|jobId|jobName)\s*(?:==?|in))"
    rf"\s*(?:\[\s*(?:{_STRING}\s*,\s*)*|(?:`\w+)*)$"
)
# Calls with literal arguments, which are safe to evaluate because they only read.
_STORED_TABLE = rf"(?:loadTable\(\s*(?:{_STRING}|\w+)\s*,|\w+\.loadTable\()\s*{_STRING}\s*\)"
_TEXT_FILE = rf"p?loadText\(\s*({_STRING})\s*\)"
_TABLE = rf"{_STORED_TABLE}|p?loadText\(\s*{_STRING}\s*\)|\w+"


def complete_script(interpreter: Interpreter, before_cursor: str, cell: str) -> tuple[str, dict[str, str]]:
    """Return the prefix at the end of `before_cursor`, and its completions with their kinds, most likely first."""
    line = before_cursor[-_MAX_PREVIEW_LENGTH:].rpartition("\n")[2]
    if in_literal := _complete_literal(interpreter, line):
        return in_literal
    match = re.search(r"(?:(\w+)\.)?((?:\w+::)*\w*)$", line[-_MAX_NAME_LENGTH:])
    qualifier, prefix = match.groups() if match else (None, "")
    aliased_table = _resolve_alias(qualifier, before_cursor, cell) if qualifier else ""
    tables = (
        [aliased_table or qualifier] if qualifier else dict.fromkeys(re.findall(_TABLE, cell)[:_MAX_TABLE_CANDIDATES])
    )
    with interpreter.context.activate():
        columns = {name: "property" for table in tables for name in _list_columns(interpreter, table, cell)}
    functions = dict.fromkeys([*sorted(_get_functions(interpreter)), *sorted(load_builtins())], "function")
    others = dict.fromkeys(interpreter.variables, "instance") | dict.fromkeys(sorted(KEYWORDS), "keyword")
    groups = [columns, others, functions, dict.fromkeys(CONSTANTS, "instance")]
    if qualifier:
        groups = [columns] if aliased_table else [columns, functions]
    matches: dict[str, str] = {}
    for group in groups:
        for name, kind in group.items():
            if name.lower().startswith(prefix.lower()) if kind == "property" else name.startswith(prefix):
                matches.setdefault(name, kind)
    return prefix, matches


def get_help_at_cursor(interpreter: Interpreter, code: str, cursor: int) -> str:
    """Return help for the name at `cursor` in `code`, or else for the enclosing call."""
    for name in _iter_names_at_cursor(code, cursor):
        value = interpreter.variables.get(name, _get_functions(interpreter).get(name, load_builtins().get(name)))
        if value is not None:
            with interpreter.context.activate(), contextlib.suppress(Error):
                return _describe_value(name, value)
    return ""


def list_job_names(session: Session) -> list[str]:
    """Return the names of the jobs and recent submissions of `session`, without creating a store."""
    if not session.home.store.exists():
        return []
    names = [view.job.name for view in session.jobs() if not view.job.is_dormant]
    return names + [run.name for run in session.runs(limit=_MAX_RECENT_RUNS)]


def compute_indent(code: str) -> str:
    """Return the indentation for the line after `code`."""
    return "    " * max(0, sum(map(code.count, "{([")) - sum(map(code.count, "})]")))


def _get_functions(interpreter: Interpreter) -> dict[str, Function]:
    used = {
        name: link.function for module in interpreter.namespace.used.values() for name, link in module.links.items()
    }
    return used | interpreter.functions


def _complete_literal(interpreter: Interpreter, line: str) -> tuple[str, dict[str, str]] | None:
    """Complete the unterminated literal that ends `line`, or return None.

    It is a job name where a call takes one, a column name in a table's index, and a file path in any other string.
    """
    if not (match := _OPEN_LITERAL.fullmatch(line)):
        return None
    prefix = match[2] or match[3] or match[4] or ""
    if _JOB_NAME_CONTEXT.search(match[1]) and (session := interpreter.context.session):
        with contextlib.suppress(Error):
            return prefix, {name: "instance" for name in list_job_names(session) if name.startswith(prefix)}
    if (indexed := re.search(r"(\w+)\[$", match[1])) and (columns := _list_columns(interpreter, indexed[1], "")):
        return prefix, {name: "property" for name in columns if name.startswith(prefix)}
    if match[4] is not None:
        return None
    directory, name_prefix = os.path.split(prefix)
    with contextlib.suppress(OSError, ValueError, RuntimeError), os.scandir(Path(directory).expanduser()) as entries:
        matches = (entry for entry in entries if entry.name.startswith(name_prefix))
        names = (f"{entry.name}/" if entry.is_dir() else entry.name for entry in matches)
        return name_prefix, dict.fromkeys(
            sorted(name for name in names if name_prefix or name[0] != ".")[:_MAX_FILES], "path"
        )
    return name_prefix, {}


def _resolve_alias(alias: str, before_cursor: str, cell: str) -> str:
    """Return the table or subquery named `alias` in the query at the cursor, or else in the nearest one that has it."""
    queries = [
        match.start() for match in re.finditer(r"(?im)(?:^|[;=])\s*(?:select|exec|update|delete)\b", before_cursor)
    ]
    start = queries[-1] if queries else 0
    source = rf"{_TABLE}|\((?i:\s*select\b)(?:[^()]|\([^()]*\))*\)"
    alias_pattern = rf"(?:\b(?i:from|join)\b|[(,])\s*({source})\s+(?:(?i:as)\s+)?{alias}\b(?!\.)"
    return next(iter(re.findall(alias_pattern, cell[start:]) or re.findall(alias_pattern, cell[:start])[::-1]), "")


def _list_columns(interpreter: Interpreter, table: str, cell: str) -> list[str]:
    """Return the column names of `table`: a variable, a subquery or a loading call. `cell` need not have been run."""
    if subquery := re.match(rf"(?is)\(\s*select\b(.*?)\bfrom\s+({_TABLE})", table):
        items = re.sub(r"\([^()]*\)", "()", subquery[1])
        inherited = _list_columns(interpreter, subquery[2], cell) if re.search(r"(?:^|,)\s*\*", items) else []
        return inherited + re.findall(r"(\w+)\s*(?:,|$)", items)
    if table.isidentifier() and table not in interpreter.variables:
        assigned = re.search(rf"\b{table}\s*=\s*({_TABLE})", cell) if "load" in cell else None
        return _list_columns(interpreter, assigned[1], cell) if assigned and "(" in assigned[1] else []
    with contextlib.suppress(Error):
        if file := re.fullmatch(_TEXT_FILE, table):
            return list(to_python(interpreter.run(f"exec name from extractTextSchema({file[1]})")))
        value = interpreter.run(table) if "(" in table else interpreter.variables.get(table)
        return list(value.names) if isinstance(value, Table) else []
    return []


def _iter_names_at_cursor(code: str, cursor: int) -> Iterator[str]:
    start = max(0, cursor - _MAX_PREVIEW_LENGTH)
    open_calls: list[str] = []
    for token in re.finditer(r"(\w++!?)?([({])|[)}]|(\w++!?)", code[start : cursor + _MAX_NAME_LENGTH]):
        name = token[1] or token[3]
        if name and token.start() <= cursor - start <= token.start() + len(name):
            yield name
        if token.end() > cursor - start:
            break
        if token[2]:
            open_calls.append(token[1] or "")
        elif not name:
            del open_calls[-1:]
    yield from reversed(open_calls)


def _describe_value(name: str, value: Value) -> str:
    if isinstance(value, Builtin):
        return f"{value.signature}\n\n{value.help}"
    if isinstance(value, ScriptFunction):
        return f"{value.signature}\n\n{value.definition.span.text}"
    if isinstance(value, Function):
        return value.signature
    if isinstance(value, Table):
        size = "" if isinstance(value, LazyTable) else f" of {len(value):,} rows"
        columns = (f"  {column} {type_.name}" for column, type_ in zip(value.names, value.types, strict=True))
        return "\n".join([f"{name}: {typestr(value)}{size}", *columns])
    return f"{name}: {typestr(value)}\n\n{to_text(value)[:_MAX_PREVIEW_LENGTH]}"
