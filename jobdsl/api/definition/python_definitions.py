"""Finds the statement that defined a function, class or type alias, and checks that it would define it again."""

import ast
import contextlib
import functools
import textwrap
from collections.abc import Mapping
from types import FunctionType
from typing import Any, NamedTuple, TypeAliasType

from jobdsl.pickling.class_sources import find_class_source
from jobdsl.pickling.deferred import find_alias_source, find_annotation_names
from jobdsl.pickling.global_names import CodeNames, collect_names, find_eager_names
from jobdsl.pickling.importable import is_importable
from jobdsl.pickling.sources import Source, compile_quietly, find_source, parse_quietly


class PythonDefinition(NamedTuple):
    """A `def`, `class`, `type` or `lambda`, as text that starts in the first column."""

    text: str
    tree: Any
    names: CodeNames
    # The names that executing the statement reads, such as decorators, defaults and bases.
    eager_names: frozenset[str]
    lazy_annotations: bool

    @property
    def name(self) -> str:
        """The defined name, which is empty for a lambda."""
        return str(getattr(self.tree, "name", ""))

    @property
    def is_decorated(self) -> bool:
        """Whether the statement has a decorator."""
        return bool(getattr(self.tree, "decorator_list", None))


def find_function_definition(function: FunctionType) -> PythonDefinition | None:
    """Return the definition of `function`, or None if its source cannot be found."""
    source = find_source(function.__code__)
    return _build_function_definition(source) if source else None


def find_class_definition(cls: type, main: Any) -> PythonDefinition | None:
    """Return the definition of `cls`, or None if its source cannot be found. `main` is the author's globals."""
    source = find_class_source(cls, main)
    return _build_class_definition(source.text, source.node, source.lazy_annotations) if source else None


def find_alias_definition(alias: TypeAliasType) -> PythonDefinition | None:
    """Return the definition of `alias`, or None if its source cannot be found."""
    text = find_alias_source(alias)
    return _build_definition(text, parse_quietly(text).body[0], False) if text else None


def has_changed_default(function: FunctionType, definition: PythonDefinition, namespace: Mapping[str, Any]) -> bool:
    """Return whether a default of `function` differs from the current value of its expression in `definition`."""
    arguments = definition.tree.args
    keywords = function.__kwdefaults__ or {}
    pairs = [*zip(arguments.defaults, function.__defaults__ or (), strict=False)]
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        if default:
            pairs.append((default, keywords.get(argument.arg)))
    return any(_is_different(expression, value, namespace) for expression, value in pairs)


def find_changed_attribute(cls: type, definition: PythonDefinition, namespace: Mapping[str, Any]) -> str:
    """Return the name of a data attribute of `cls` that differs from `definition`, or an empty string."""
    assigned: dict[str, ast.expr | None] = {}
    for node in ast.walk(definition.tree):
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            assigned[node.id] = None
    for statement in definition.tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value):
                assigned[name] = value
    for name, member in vars(cls).items():
        if name[0] != "_" and not (callable(member) or hasattr(member, "__get__") or isinstance(member, cls)):
            expression = assigned.get(name)
            if (name not in assigned and not _is_inherited(cls, name)) or (
                expression and _is_different(expression, member, namespace)
            ):
                return name
    return ""


def _is_different(expression: ast.expr, value: Any, namespace: Mapping[str, Any]) -> bool:
    """Return whether the name or literal `expression` differs from `value`. Any other expression counts as equal."""
    if isinstance(expression, ast.Name) and expression.id in namespace:
        return namespace[expression.id] is not value
    with contextlib.suppress(ValueError, TypeError):
        return bool(repr(literal := ast.literal_eval(expression)) != repr(value) and literal != value)
    return False


@functools.lru_cache(maxsize=256)
def _build_function_definition(source: Source) -> PythonDefinition:
    return _build_definition(source.text, source.parse(), source.lazy_annotations)


def _is_inherited(cls: type, name: str) -> bool:
    """Return whether a library base of `cls` has the attribute `name`, which its metaclass then sets on subclasses."""
    return any(name in vars(base) and is_importable(base) and type(base) is not type for base in cls.__mro__[1:])


@functools.lru_cache(maxsize=256)
def _build_class_definition(text: str, node: ast.ClassDef, lazy_annotations: bool) -> PythonDefinition:
    definition = _build_definition(text, node, lazy_annotations)
    if lazy_annotations:
        # String annotations do not appear in the code as names.
        names = definition.names
        quoted = [name for name in dict.fromkeys(find_annotation_names(definition.text)) if name not in names.loaded]
        names = names._replace(loaded=(*names.loaded, *quoted), deferred=names.deferred.union(quoted))
        definition = definition._replace(names=names)
    # Libraries read the annotations of a class while they build it.
    return definition._replace(eager_names=definition.eager_names | definition.names.deferred)


def _build_definition(text: str, tree: Any, lazy_annotations: bool) -> PythonDefinition:
    statement = ast.copy_location(ast.Expr(tree), tree) if isinstance(tree, ast.Lambda) else tree
    text = text.strip() if isinstance(tree, ast.Lambda) else textwrap.dedent(text)
    try:
        is_intact = ast.dump(parse_quietly(text).body[0]) == ast.dump(statement)
    except SyntaxError:
        is_intact = False
    # Dedenting a definition also dedents the lines of its string literals.
    text = text if is_intact else ast.unparse(statement)
    try:
        code = compile_quietly(ast.Module([statement], []), "<definition>", lazy_annotations)
    except SyntaxError:  # It has `nonlocal`.
        code = compile_quietly(parse_quietly(text.replace("nonlocal ", "global ")), "<definition>", lazy_annotations)
    return PythonDefinition(text, tree, collect_names(code), frozenset(find_eager_names(code)), lazy_annotations)
