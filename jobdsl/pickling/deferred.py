"""Stores what Python evaluates lazily without evaluating it: annotations, type aliases, type parameters and imports."""

import ast
import contextlib
import functools
import gc
import re
import sys
import types
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType
from typing import Any, NamedTuple, TypeAliasType

from jobdsl.errors import Error
from jobdsl.pickling.restoring import Statement, compile_statement
from jobdsl.pickling.sources import get_first_line, parse_quietly, walk_code, walk_enclosing_statements

_EVALUATORS = ("evaluate_bound", "evaluate_constraints", "evaluate_default")
_ANNOTATE_TEMPLATE = """\
def __annotate__(format, /):
    if format > 2:
        raise NotImplementedError
    return {{{items}}}
return __annotate__"""


class LazyImport(NamedTuple):
    """An unresolved lazy import. `attribute` is empty for `import module`, which binds the top-level package."""

    module: str
    attribute: str

    def format_clause(self, alias: str = "") -> str:
        """Return the import statement without `lazy`, binding the name `alias` if one is passed."""
        clause = f"from {self.module} import {self.attribute}" if self.attribute else f"import {self.module}"
        return clause if alias in ("", self.attribute or self.module.partition(".")[0]) else f"{clause} as {alias}"

    def list_submodules(self) -> tuple[str, ...]:
        """Return the pending lazy imports in the same package, which all bind the same name."""
        prefix = f"{self.module.partition('.')[0]}."
        pending = () if self.attribute else getattr(sys, "lazy_modules", ())
        return tuple(sorted(name for name in pending if name.startswith(prefix) and _is_module(name)))


def _is_module(name: str) -> bool:
    """Return whether `name` is a module, as opposed to an attribute of one, without importing its packages."""
    search_path = None
    parts = name.split(".")
    for count in range(1, len(parts) + 1):
        specs = (finder.find_spec(".".join(parts[:count]), search_path) for finder in sys.meta_path)
        if not (spec := next(filter(None, specs), None)):
            return False
        search_path = list(spec.submodule_search_locations or ())
        if not search_path:
            return count == len(parts)
    return True


def get_lazy_import(value: Any) -> LazyImport | None:
    """Return what `value` would import, or None unless it is an unresolved lazy import of Python 3.15."""
    if type(value) is not getattr(types, "LazyImportType", None):
        return None
    # The object has no attributes, and its `repr` is the same for `import a.b` and `from a import b`.
    name = repr(value).split("'")[1]
    if name in [referent for referent in gc.get_referents(value) if isinstance(referent, str)]:
        return LazyImport(name, "")
    module, _, attribute = name.rpartition(".")
    return LazyImport(module, attribute)


def get_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the closure of `function` by name, with the variables that it reads from an enclosing class scope."""
    code = function.__code__
    cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
    if class_cell := cells.pop("__classdict__", None):
        class_scope = class_cell.cell_contents
        cells |= {name: CellType(class_scope[name]) for name in (*code.co_names, *cells) if name in class_scope}
    return cells


def find_annotate_statement(annotate: FunctionType) -> Statement | None:
    """Return a statement that recreates the compiler-generated `annotate`, or None if its source is unavailable."""
    text = _find_annotate_text(annotate.__code__, annotate.__code__.co_filename)
    return Statement(text, annotate.__globals__, get_cells(annotate)) if text else None


def matches_annotations(node: ast.AST, code: CodeType) -> bool:
    """Return whether the annotations of `node` have the keys, names and constants of the annotate function `code`."""
    return _has_same_symbols(_format_annotate(node), code)


@functools.lru_cache(maxsize=1024)
def find_annotation_names(text: str) -> tuple[str, ...]:
    """Return the identifiers in the variable annotations of the source `text`, including those inside strings."""
    annotations = (node.annotation for node in ast.walk(parse_quietly(text)) if isinstance(node, ast.AnnAssign))
    return tuple(name for node in annotations for name in re.findall(r"(?<![\w.])[^\W\d]\w*", ast.unparse(node)))


def find_alias_source(alias: TypeAliasType) -> str:
    """Return the `type` statement of `alias`, or an empty string if its source is unavailable."""
    evaluator = alias.evaluate_value
    if isinstance(evaluator, FunctionType):
        for node in walk_enclosing_statements(evaluator.__code__):
            is_candidate = isinstance(node, ast.TypeAlias) and node.name.id == alias.__name__
            if is_candidate and _has_same_symbols(f"return {ast.unparse(node.value)}", evaluator.__code__):  # type: ignore[attr-defined]
                return ast.unparse(node)
    return ""


def find_alias_statement(alias: TypeAliasType) -> Statement:
    """Return a statement that recreates `alias`. Raise `Error` if its source is unavailable."""
    if not (text := find_alias_source(alias)):
        raise Error(f"The source of the type alias {alias.__name__} was not found, or has been edited.")
    evaluator: Any = alias.evaluate_value
    return Statement(f"{text}\nreturn {alias.__name__}", evaluator.__globals__, get_cells(evaluator))


def find_parameter_statement(parameter: Any) -> Statement | None:
    """Return a statement that recreates the type `parameter`, or None if it has no deferred bound or default."""
    evaluators = [getattr(parameter, name, None) for name in _EVALUATORS]
    if not (functions := [evaluator for evaluator in evaluators if isinstance(evaluator, FunctionType)]):
        return None
    code = functions[0].__code__
    cells = {name: cell for function in functions for name, cell in get_cells(function).items()}
    for node in walk_enclosing_statements(code):
        is_candidate = isinstance(node, ast.TypeVar | ast.TypeVarTuple | ast.ParamSpec) and node.name == code.co_name
        if is_candidate and node.lineno <= code.co_firstlineno <= node.end_lineno:  # type: ignore[attr-defined]
            text = f"def _[{ast.unparse(node)}](): pass\nreturn _.__type_params__[0]"
            return Statement(text, functions[0].__globals__, cells)
    raise Error(f"The source of the type parameter {parameter.__name__} was not found, or has been edited.")


@functools.lru_cache(maxsize=1024)
def _find_annotate_text(code: CodeType, _filename: str) -> str:
    """Return the text for the annotate function `code`. Code objects compare equal across files, hence `_filename`."""
    if "__conditional_annotations__" in (*code.co_freevars, *code.co_names):
        return ""
    for node in walk_enclosing_statements(code):
        if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            continue
        if get_first_line(node) <= code.co_firstlineno <= node.body[0].lineno and matches_annotations(node, code):
            return _format_annotate(node)
    return ""


def _format_annotate(node: ast.AST) -> str:
    # `*args: *Ts` evaluates to the only item of the unpacked value.
    items = (
        f"{name!r}: ({ast.unparse(annotation)},)[0]"
        if isinstance(annotation, ast.Starred)
        else f"{name!r}: {ast.unparse(annotation)}"
        for name, annotation in _list_annotations(node)
    )
    return _ANNOTATE_TEMPLATE.format(items=", ".join(items))


def _list_annotations(node: Any) -> Iterator[tuple[str, ast.expr]]:
    if isinstance(node, ast.ClassDef):
        for statement in node.body:
            if isinstance(statement, ast.AnnAssign) and statement.simple:
                yield statement.target.id, statement.annotation  # type: ignore[union-attr]
        return
    arguments = node.args
    # This is the order of the compiler.
    for argument in (*arguments.args, *arguments.posonlyargs, arguments.vararg, *arguments.kwonlyargs, arguments.kwarg):
        if argument and argument.annotation:
            yield argument.arg, argument.annotation
    if node.returns:
        yield "return", node.returns


def _has_same_symbols(text: str, code: CodeType) -> bool:
    """Return whether `text` and `code` have the same names and strings, which detects an edited source file."""
    with contextlib.suppress(SyntaxError):
        compiled = compile_statement(text, (), False)
        compiled = next((nested for nested in walk_code(compiled) if nested.co_name == "__annotate__"), compiled)
        return _collect_symbols(compiled) == _collect_symbols(code)
    return False


def _collect_symbols(code: CodeType) -> set[str]:
    symbols: set[str] = set()
    for nested in walk_code(code):
        symbols.update(nested.co_names, nested.co_freevars)
        for constant in nested.co_consts:
            symbols.update(item for item in (constant if type(constant) is tuple else [constant]) if type(item) is str)
    return symbols - {"NotImplementedError", "__classdict__", "__conditional_annotations__"}
