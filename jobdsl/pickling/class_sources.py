"""Finds the `class` statement that defined a class. A class records its first line, but not its file or cell."""

import __future__

import ast
import enum
import functools
import inspect
import linecache
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from jobdsl.pickling.deferred import matches_annotations
from jobdsl.pickling.sources import (
    extract_text,
    find_source,
    find_statements,
    get_first_line,
    is_user_file,
    parse_quietly,
    read_lines,
)


class ClassSource(NamedTuple):
    """A `class` statement, with the functions that it compiled and the globals in which it ran."""

    node: ast.ClassDef
    text: str
    functions: list[FunctionType]
    namespace: dict[str, Any]
    lazy_annotations: bool
    filename: str
    # The top-level statement that contains `node`.
    root: ast.AST


def find_class_source(cls: type, main: dict[str, Any] | None = None) -> ClassSource | None:
    """Return the statement of `cls`, or None if it is unavailable or has been edited."""
    methods = list(find_methods(cls))
    annotate = _find_compiled_annotate(cls)
    functions = [*methods, annotate] if annotate else methods
    if not all(find_source(method.__code__) for method in methods):
        return None
    if functions:
        code = functions[0].__code__
        namespace = functions[0].__globals__
        files = [(code.co_filename, read_lines(code.co_filename, code))]
    else:
        module = sys.modules.get(cls.__module__)
        namespace = main if main and main.get("__name__") == cls.__module__ else getattr(module, "__dict__", {})
        files = [(filename, read_lines(filename)) for filename in _list_filenames(namespace)]
    line = vars(cls).get("__firstlineno__") or (annotate.__code__.co_firstlineno if annotate else 0)
    for filename, lines in files:
        if line > len(lines) or not any(cls.__name__ in text for text in lines[line - 1 :]):
            continue
        for tree, _ in find_statements(filename, lines, line):
            for node in ast.walk(tree):
                is_candidate = isinstance(node, ast.ClassDef) and node.name == cls.__name__
                if is_candidate and get_first_line(node) == line and _matches(node, cls, annotate):  # type: ignore[arg-type]
                    is_lazy = not annotate and _has_lazy_annotations(cls, methods, namespace)
                    return ClassSource(node, extract_text(node, lines), functions, namespace, is_lazy, filename, tree)  # type: ignore[arg-type]
    return None


def find_enclosing_bindings(source: ClassSource) -> dict[str, ast.AST]:
    """Return the local variables of the functions around `source`, each with a node that binds it."""
    functions = (node for node in ast.walk(source.root) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    return {
        name: node
        for function in functions
        if function.lineno < source.node.lineno <= (function.end_lineno or 0)
        for name, node in _find_bindings(function)
    }


def find_rebound_globals(source: ClassSource) -> set[str]:
    """Return the globals that the author's file or cells bind both before and after `source`, other than by import."""
    filenames = list(reversed(_list_filenames(source.namespace)))
    if source.filename not in filenames or source.filename == source.namespace.get("__file__"):
        filenames = [source.filename]
    position = filenames.index(source.filename), source.node.lineno
    earlier_names, later_names = set(), set()
    for index, filename in enumerate(filenames):
        for name, line in _list_global_bindings("".join(read_lines(filename))):
            if (index, line) < position:
                earlier_names.add(name)
            elif (index, line) > position:
                later_names.add(name)
    return earlier_names & later_names


def find_methods(cls: type) -> Iterator[FunctionType]:
    """Yield the functions that `def` statements in the body of `cls` defined."""
    for member in vars(cls).values():
        function = unwrap_member(member)
        if function is None or (code := function.__code__).co_name == "__annotate__":
            continue
        if code.co_qualname == f"{cls.__qualname__}.{code.co_name}":
            yield function


def unwrap_member(member: Any) -> FunctionType | None:
    """Return the function inside a class `member`, such as a property or a decorated method, if there is one."""
    for attribute in ("__wrapped__", "__wrapped__", "fget", "func"):
        if inspect.getattr_static(member, attribute, None) is not None:
            member = getattr(member, attribute, member)
    return member if isinstance(member, FunctionType) else None


@functools.lru_cache(maxsize=1024)
def _list_global_bindings(text: str) -> list[tuple[str, int]]:
    try:
        bindings = _find_bindings(parse_quietly(text))
    except SyntaxError:
        return []
    return [(name, node.lineno) for name, node in bindings if not isinstance(node, ast.Import | ast.ImportFrom)]


def _find_bindings(scope: ast.AST) -> Iterator[tuple[str, Any]]:
    """Yield each name that `scope` binds outside its nested scopes, with the node that binds it."""
    for node in ast.iter_child_nodes(scope):
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name) | ast.arg(name):
                yield name, node
            case ast.Name(name, ast.Store()):
                yield name, node
            case ast.Import(aliases) | ast.ImportFrom(_, aliases):
                yield from ((alias.asname or alias.name.partition(".")[0], node) for alias in aliases)
            case ast.Lambda() | ast.comprehension():
                continue
            case _:
                yield from _find_bindings(node)


def _find_compiled_annotate(cls: type) -> FunctionType | None:
    annotate = vars(cls).get("__annotate_func__") or vars(cls).get("__annotate__")
    if not isinstance(annotate, FunctionType):
        return None
    # `TypedDict` wraps the function that the compiler generated.
    candidates = (
        [annotate, *inspect.getclosurevars(annotate).nonlocals.values()] if _is_wrapper(annotate) else [annotate]
    )
    return next((item for item in candidates if isinstance(item, FunctionType) and not _is_wrapper(item)), None)


def _is_wrapper(annotate: FunctionType) -> bool:
    return "__classdict__" not in annotate.__code__.co_freevars


def _list_filenames(namespace: Mapping[str, Any]) -> list[str]:
    """Return the files that may have run in `namespace`: its own, and then cached cells from newest to oldest."""
    filenames = [namespace["__file__"]] if namespace.get("__file__") else []
    if namespace.get("__name__") in ("__main__", "__mp_main__"):
        # Entries with no modification time were registered by IPython or by a run.
        entries = reversed(list(linecache.cache.items()))
        filenames += [name for name, entry in entries if len(entry) == 4 and entry[1] is None and is_user_file(name)]
        filenames.append("<string>")
    return filenames


def _matches(node: ast.ClassDef, cls: Any, annotate: FunctionType | None) -> bool:
    """Return whether `node` declares the annotations and members that `cls` has."""
    if annotate:
        return matches_annotations(node, annotate.__code__)
    targets = [statement.target for statement in node.body if isinstance(statement, ast.AnnAssign)]
    annotated_names = [target.id for target in targets if isinstance(target, ast.Name)]
    if issubclass(cls, enum.Enum):
        names = {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}
        return cls.__members__.keys() <= names and all(name in vars(cls) for name in names if name[0] != "_")
    if issubclass(cls, tuple) and "_fields" in vars(cls):
        return annotated_names == list(cls._fields)
    if "__required_keys__" in vars(cls):
        return set(annotated_names) <= cls.__required_keys__ | cls.__optional_keys__
    # These are already evaluated, or are strings.
    annotations = vars(cls).get("__annotations__") or vars(cls).get("__annotations_cache__") or {}
    return annotated_names == list(annotations)


def _has_lazy_annotations(cls: type, methods: list[FunctionType], namespace: Mapping[str, Any]) -> bool:
    if methods:
        return bool(methods[0].__code__.co_flags & __future__.annotations.compiler_flag)
    return "__annotations__" in vars(cls) or namespace.get("annotations") is __future__.annotations
