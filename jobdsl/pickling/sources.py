"""Finds the source of a function, and compiles that source in isolation to an equal code object."""

import __future__

import ast
import contextlib
import functools
import inspect
import itertools
import linecache
import re
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CellType, CodeType, FunctionType
from typing import NamedTuple

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda

COPY_PREFIX = "<copy of "
_INTERACTIVE_PREFIXES = (
    "<Cell ",
    "<python -c>",
    "<stdin",
    "<python-input-",
    "<ipython-input-",
    "<timed exec>",
    "<class ",
)
_INSTALLED_PREFIXES = (f"{Path(ast.__file__).parent}/", f"{Path(__file__).parent.parent}/")
_EXTENSION_SUFFIXES = (".pyx", ".pxi", ".pxd", ".c", ".so")


class Source(NamedTuple):
    """A `def` or `lambda` with its location and the context that affects its code. Field order is a stored format."""

    line: int
    # Each character is in its original column.
    text: str
    qualname: str
    free_names: tuple[str, ...]
    # Python compiles `name.f()` differently where the file imports `name`.
    imported: tuple[str, ...]
    lazy_annotations: bool

    def parse(self) -> Definition:
        """Return the syntax tree, with the line numbers of the original file."""
        if self.qualname.endswith("<lambda>"):
            statement = parse_quietly(f"(\n{self.text}\n)").body[0]
            node = statement.value  # type: ignore[attr-defined]
        elif self.text[0].isspace():
            node = parse_quietly(f"if 1:\n{self.text}").body[0].body[0]  # type: ignore[attr-defined]
        else:
            node = parse_quietly(f"\n{self.text}").body[0]
        return ast.increment_lineno(node, self.line - 2)

    def compile(self, filename: str) -> CodeType:
        """Return the function's code, compiled as `filename` inside empty scopes with the original names.

        Nothing is executed.
        """
        node = self.parse()
        inner: ast.stmt = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
        free_names = self.free_names
        parts = self.qualname.split(".")
        # From Python 3.12, a comprehension supplies free variables to a lambda but is not in its qualified name.
        parts = ["<listcomp>", *parts] if parts == ["<lambda>"] and free_names else parts
        for name, following in reversed(list(itertools.pairwise(parts))):
            if name == "<locals>":
                continue
            is_function = following == "<locals>" or name.startswith("<")
            scope = ast.parse(f"def _({', '.join(free_names)}): pass" if is_function else "class _: pass").body[0]
            scope.name, scope.body = name, [inner]  # type: ignore[attr-defined]
            inner = scope
            if is_function:
                free_names = ()
        if isinstance(inner, ast.ClassDef):
            # With no enclosing function, a method's free variables are type parameters of its class.
            names = [name for name in free_names if not name.startswith("__class")]
            inner.type_params = [ast.copy_location(ast.TypeVar(name), inner) for name in names]
        imports = [ast.parse(f"import {name}").body[0] for name in self.imported]
        code = compile_quietly(ast.Module([*imports, inner], []), filename, self.lazy_annotations)
        qualname = ".".join(parts).replace("<locals>.", "")
        return next(nested for nested in walk_code(code) if nested.co_qualname.replace("<locals>.", "") == qualname)


# The functions that this process has restored, by filename.
_restored_sources: dict[str, dict[Source, None]] = {}


def find_source(code: CodeType) -> Source | None:
    """Return the source that compiles to exactly `code`, or None if it is unavailable or has been edited."""
    return _find_source(code, code.co_filename, code.co_qualname)


def get_display_filename(code: CodeType) -> str:
    """Return the name that the author sees for the file or notebook cell of `code`."""
    filename = code.co_filename
    if filename.startswith(COPY_PREFIX):
        return filename[len(COPY_PREFIX) : -1]
    shell = (ipython := sys.modules.get("IPython")) and ipython.get_ipython()
    if shell and (label := shell.compile.format_code_name(filename)):
        return f"<{' '.join(label)}>"
    if filename == "<stdin>":  # In the REPL, every statement starts at line 1.
        return f"<stdin {code.co_qualname.partition('.')[0].strip('<>')}>"
    return "<python -c>" if filename == "<string>" and sys.argv[:1] == ["-c"] else filename


def is_user_file(filename: str) -> bool:
    """Return whether `filename` contains user code, as opposed to installed or generated code."""
    if filename.startswith(COPY_PREFIX):
        return is_user_file(filename[len(COPY_PREFIX) : -1])
    if filename.startswith("<"):
        return filename.startswith(_INTERACTIVE_PREFIXES)
    return not (
        "-packages/" in filename or filename.startswith(_INSTALLED_PREFIXES) or filename.endswith(_EXTENSION_SUFFIXES)
    )


def read_lines(filename: str, code: CodeType | None = None) -> list[str]:
    """Return the current lines of the file or cell `filename`. REPL input is located through its `code`."""
    if filename == "<string>" and sys.argv[:1] == ["-c"]:
        return split_lines(sys.orig_argv[-len(sys.argv)])
    if code and filename == "<stdin>" and "readline" in sys.modules:
        return _read_repl_history(code)
    linecache.checkcache(filename)
    if not (lines := linecache.getlines(filename)) and code and filename.startswith("<"):
        with contextlib.suppress(OSError, TypeError):
            # `findsource` has access to REPL input, but requires a function object.
            cells = tuple(CellType() for _ in code.co_freevars)
            lines = inspect.findsource(FunctionType(code, {"__name__": "__main__"}, closure=cells))[0]
    return lines


def split_lines(text: str) -> list[str]:
    """Split `text` into lines as the compiler does. `str.splitlines` also splits at form feeds."""
    return [f"{line}\n" for line in text.replace("\r\n", "\n").replace("\r", "\n").split("\n")]


def register_lines(filename: str, lines: list[str]) -> None:
    """Make tracebacks display `lines` for `filename`, regardless of the file's content on disk."""
    linecache.cache[filename] = (0, None, lines, filename)


def register_source(filename: str, source: Source) -> None:
    """Merge `source` into the cached lines of `filename`, for tracebacks and for storing the function again."""
    lines = linecache.getlines(filename) if filename in _restored_sources else []
    _restored_sources.setdefault(filename, {})[source] = None
    source_lines = source.text.split("\n")
    lines += ["\n"] * (source.line - 1 + len(source_lines) - len(lines))
    for index, text in enumerate(source_lines, source.line - 1):
        if lines[index] != "\n":  # Two lambdas may share a line.
            pairs = itertools.zip_longest(text, lines[index][:-1], fillvalue=" ")
            text = "".join(old if new == " " else new for new, old in pairs)
        lines[index] = f"{text}\n"
    register_lines(filename, lines)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code` and its nested code objects in preorder."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def parse_quietly(text: str) -> ast.Module:
    """Parse `text` without repeating the warnings that its author has already seen."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(text)


def compile_quietly(module: ast.Module, filename: str, lazy_annotations: bool = False) -> CodeType:
    """Compile `module` without warnings and without this file's `__future__` flags."""
    flags = __future__.annotations.compiler_flag if lazy_annotations else 0
    with warnings.catch_warnings(action="ignore"):
        return compile(module, filename, "exec", flags, dont_inherit=True)


def get_first_line(node: ast.stmt | ast.Lambda) -> int:
    """Return the first line number of `node`, including its decorators."""
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


@functools.lru_cache(maxsize=1024)
def _find_source(code: CodeType, filename: str, qualname: str) -> Source | None:
    has_lazy_annotations = bool(code.co_flags & __future__.annotations.compiler_flag)
    names: set[str] = set()
    for nested in walk_code(code):
        names.update(nested.co_names, nested.co_varnames, nested.co_freevars, nested.co_cellvars)
    for text, imports in _find_candidates(code):
        for imported in dict.fromkeys(tuple(sorted(names & candidate)) for candidate in imports):
            source = Source(code.co_firstlineno, text, qualname, code.co_freevars, imported, has_lazy_annotations)
            with contextlib.suppress(SyntaxError, ValueError, StopIteration):
                if _is_same_code(source.compile(filename), code):
                    return source
    return None


def _is_same_code(compiled: CodeType, code: CodeType) -> bool:
    return compiled.replace(co_flags=compiled.co_flags & ~inspect.CO_NESTED | code.co_flags & inspect.CO_NESTED) == code


def _read_repl_history(code: CodeType) -> list[str]:
    """Return the lines of the latest statement in the REPL history that may have defined `code`."""
    readline = sys.modules["readline"]
    name = code.co_qualname.partition(".")[0]
    history = [readline.get_history_item(n + 1) or "" for n in range(readline.get_current_history_length())]
    pattern = re.compile(r"\S.*lambda|lambda" if name.startswith("<") else rf"(async +def|def|class) +{name}\b")
    first = last = max((index for index, line in enumerate(history) if pattern.match(line)), default=len(history))
    while first and history[first - 1].startswith("@"):
        first -= 1
    while last + 1 < len(history) and history[last + 1].startswith((" ", "\t", ")", "]", "}")):
        last += 1
    return [f"{line}\n" for line in history[first : last + 1]]


def find_statements(filename: str, lines: list[str], line: int) -> list[tuple[ast.AST, list[set[str]]]]:
    """Return the top-level statements of `filename` that span `line`, each with the possible sets of imported names."""
    if filename in _restored_sources:
        return [(source.parse(), [set(source.imported)]) for source in _restored_sources[filename]]
    statements, imported = _parse_file("".join(lines))
    # IPython compiles each statement of a cell separately.
    return [
        (statement, [imported, _find_imported_names(statement)])
        for statement in statements
        if get_first_line(statement) <= line <= (statement.end_lineno or 0)
    ]


def walk_enclosing_statements(code: CodeType) -> Iterator[ast.AST]:
    """Yield every node of the top-level statements that span the first line of `code`."""
    for tree, _ in find_statements(code.co_filename, read_lines(code.co_filename, code), code.co_firstlineno):
        yield from ast.walk(tree)


def _find_candidates(code: CodeType) -> Iterator[tuple[str, list[set[str]]]]:
    """Yield the text of each definition on the first line of `code`, with the possible sets of imported names."""
    lines = read_lines(code.co_filename, code)
    for tree, imports in find_statements(code.co_filename, lines, code.co_firstlineno):
        for node in ast.walk(tree):
            if isinstance(node, Definition) and get_first_line(node) == code.co_firstlineno:
                yield extract_text(node, lines), imports


@functools.lru_cache(maxsize=16)
def _parse_file(text: str) -> tuple[list[ast.stmt], set[str]]:
    try:
        module = parse_quietly(text)
    except SyntaxError, ValueError, RecursionError:
        return [], set()
    return module.body, _find_imported_names(module)


def _find_imported_names(node: ast.AST) -> set[str]:
    """Return the names that the import statements in `node` bind at module scope."""
    if isinstance(node, ast.alias):
        return {node.asname or node.name.partition(".")[0]}
    if isinstance(node, Definition | ast.ClassDef | ast.expr):
        return set()
    return set().union(*map(_find_imported_names, ast.iter_child_nodes(node)))


def extract_text(node: Definition | ast.ClassDef, lines: list[str]) -> str:
    """Return the source of `node` from `lines`, with each character in its original column."""
    encoded_lines = [line.rstrip("\n").encode() for line in lines[get_first_line(node) - 1 : node.end_lineno]]
    if isinstance(node, ast.Lambda):
        encoded_lines[-1] = encoded_lines[-1][: node.end_col_offset]
        encoded_lines[0] = b" " * node.col_offset + encoded_lines[0][node.col_offset :]
    return b"\n".join(encoded_lines).decode()
