"""Rewrites the statement of a class that a library builds, so that executing it again gives an equivalent class.

A dataclass, enumeration, protocol or model has generated members that only its library can recreate, so its statement
is executed again. Its bases, defaults and attribute values are replaced by stored values, because an expression may
have side effects, or evaluate differently now. The author's own decorators are omitted, because their effects are
among the stored attributes.
"""

import abc
import ast
import builtins
import copy
import dataclasses
import enum
import functools
import inspect
from types import CellType
from typing import Any, Generic

from jobdsl.pickling import restoring
from jobdsl.pickling.class_sources import (
    ClassSource,
    find_class_source,
    find_enclosing_bindings,
    find_rebound_globals,
    unwrap_member,
)
from jobdsl.pickling.classes import get_field_options
from jobdsl.pickling.deferred import find_annotation_names, get_cells, get_lazy_import
from jobdsl.pickling.global_names import collect_names, find_eager_names
from jobdsl.pickling.importable import is_importable
from jobdsl.pickling.restoring import Statement
from jobdsl.pickling.sources import is_user_file

_DECORATOR_MARKERS = {"__dataclass_fields__", "__attrs_attrs__"}
_FIELD_SPECIFIERS = {"field", "Field", "ib", "attrib", "PrivateAttr"}
_FIELD_MARKERS = {"_FIELD": "", "_FIELD_INITVAR": "InitVar", "_FIELD_CLASSVAR": "ClassVar"}
_MISSING = object()


def is_built_by_library(cls: type) -> bool:
    """Return whether an importable decorator, metaclass or `__init_subclass__` has generated members of `cls`."""
    if _DECORATOR_MARKERS & vars(cls).keys() or (issubclass(cls, tuple) and "_fields" in vars(cls)):
        return True
    builders = [*inspect.getmro(type(cls)), *(base for base in cls.__mro__ if "__init_subclass__" in vars(base))]
    return any(builder not in (object, type, abc.ABCMeta, Generic) and is_importable(builder) for builder in builders)


def find_class_statement(cls: type, main: dict[str, Any] | None) -> Statement | None:
    """Return the statement that recreates `cls`, or None if there is no source that can be executed again."""
    if statement := restoring.class_statements.get(cls):
        return statement
    if not (is_built_by_library(cls) and (source := find_class_source(cls, main))):
        return None
    rewriter = _ClassRewriter(cls, source)
    node = rewriter.rewrite_class()
    if _DECORATOR_MARKERS & vars(cls).keys() and not node.decorator_list:
        return None
    text = f"{ast.unparse(ast.fix_missing_locations(node))}\nreturn {node.name}"
    code = restoring.compile_statement(text, tuple(rewriter.cells), source.lazy_annotations)
    eager_names = set(find_eager_names(code))
    local_bindings = find_enclosing_bindings(source)
    imports: dict[str, None] = {}
    for name in sorted(eager_names):
        if isinstance(binding := local_bindings.get(name), ast.Import | ast.ImportFrom):
            imports[f"{ast.unparse(binding)}\n"] = None
        elif binding or not (name in source.namespace or hasattr(builtins, name)):
            return None  # It is a local of a function that has returned, or a deleted global.
    if "__pydantic_fields__" in vars(cls):
        eager_names.update(find_annotation_names(text))
    elif "__new_member__" in vars(cls):
        eager_names.update(collect_names(code).loaded)
    variable_names = {name for name in eager_names & source.namespace.keys() if not name.startswith("__")}
    if variable_names and (variable_names - {cls.__name__}) & find_rebound_globals(source):
        return None
    cells = {name: rewriter.cells[name] for name in code.co_freevars}
    return Statement("".join([*imports, text]), source.namespace, cells, source.lazy_annotations)


def split_attributes(cls: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the author's attributes of `cls`, and the private ones, which may be the author's or a library's."""
    attributes, private_attributes = {}, {}
    enum_members = cls.__members__ if issubclass(cls, enum.Enum) else {}
    for name, value in vars(cls).items():
        if name in enum_members or name in ("_abc_impl", "__firstlineno__") or name.startswith("__annotat"):
            continue
        if function := unwrap_member(value):
            if is_user_file(function.__code__.co_filename):
                attributes[name] = value
        elif _is_descriptor(value) and is_importable(type(value)):
            continue
        elif not name.startswith("_") or (name.startswith("__") and type(value) is str):
            attributes[name] = value
        elif not name.endswith("_"):
            private_attributes[name] = value
    return attributes, private_attributes


class _ClassRewriter:
    """Rewrites the statement in `source`. `cells` collects the closure that the result needs."""

    def __init__(self, cls: Any, source: ClassSource) -> None:
        self._cls = cls
        self._source = source
        self.cells = {name: cell for function in source.functions for name, cell in get_cells(function).items()}
        self.cells.pop("__class__", None)
        self.cells |= {parameter.__name__: CellType(parameter) for parameter in vars(cls).get("__type_params__", ())}

    def rewrite_class(self) -> ast.ClassDef:
        cls = self._cls
        node = copy.deepcopy(self._source.node)
        node.bases = [self._store(base) for base in vars(cls).get("__orig_bases__", cls.__bases__)]
        node.keywords = [keyword for keyword in node.keywords if keyword.arg not in self._list_hook_parameters()]
        for keyword in node.keywords:
            if keyword.arg == "metaclass":
                keyword.value = self._store(type(cls))
        node.decorator_list = [self._rewrite_decorator(item) for item in node.decorator_list if self._is_library(item)]
        body = [self._rewrite_statement(statement) for statement in node.body if not isinstance(statement, ast.Expr)]
        header = {"__qualname__": ast.Constant(cls.__qualname__), "__module__": ast.Constant(cls.__module__)}
        if node.type_params:
            header["__type_params__"] = self._store(cls.__type_params__)  # type: ignore[assignment]
            node.type_params = []
        docstring = node.body[:1] if ast.get_docstring(node) else []
        node.body = [*docstring, *(_make_assignment(name, value) for name, value in header.items()), *body]
        return node

    def _store(self, value: Any) -> ast.expr:
        name = f"__stored_{len(self.cells)}__"
        self.cells[name] = CellType(value)
        return ast.Name(name)

    def _list_hook_parameters(self) -> list[str]:
        """Return the parameters of the author's `__init_subclass__` hooks, which are not called again."""
        hooks = (vars(base).get("__init_subclass__") for base in self._cls.__mro__[1:] if not is_importable(base))
        codes = [function.__code__ for function in map(unwrap_member, hooks) if function]
        return [name for code in codes for name in code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]]

    def _resolve(self, expression: ast.expr) -> Any:
        """Return the global that `expression` names or calls, or `_MISSING`."""
        match expression:
            case ast.Call(function):
                return self._resolve(function)
            case ast.Attribute(owner, name) if inspect.ismodule(module := self._resolve(owner)):
                return getattr(module, name, _MISSING)
            case ast.Attribute(owner):
                return self._resolve(owner)
            case ast.Name(name):
                return self._source.namespace.get(name, _MISSING)
        return _MISSING

    def _is_library(self, decorator: ast.expr) -> bool:
        """Return False if `decorator` is a function, class or object that is itself stored with its effects."""
        value = self._resolve(decorator)
        if value is _MISSING or get_lazy_import(value):
            return True
        return is_importable(value if inspect.isroutine(value) or inspect.isclass(value) else type(value))

    def _rewrite_decorator(self, decorator: ast.expr) -> ast.expr:
        if self._resolve(decorator) is not dataclasses.dataclass:
            return decorator
        parameters = self._cls.__dataclass_params__
        options = {name: getattr(parameters, name) for name in parameters.__slots__}
        markers = {}
        if self._source.lazy_annotations:
            for name in self._cls.__annotations__:
                field = self._cls.__dataclass_fields__.get(name)
                markers[name] = _FIELD_MARKERS[field._field_type.name] if field else "KW_ONLY"
        return self._store(functools.partial(restoring.apply_dataclass, options, markers))

    def _rewrite_statement(self, statement: ast.stmt) -> ast.stmt:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                statement.value = self._rewrite_value(name, value)
            case ast.ClassDef(name) if inspect.isclass(nested := vars(self._cls).get(name)):
                return _make_assignment(name, self._store(nested))
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name):
                statement.decorator_list = list(filter(self._is_library, statement.decorator_list))
                function = unwrap_member(vars(self._cls).get(name))
                if function and len(defaults := function.__defaults__ or ()) == len(statement.args.defaults):
                    statement.args.defaults = [self._store(default) for default in defaults]
        return statement

    def _rewrite_value(self, name: str, expression: ast.expr) -> ast.expr:
        """Return what replaces `expression`, which the class body assigns to `name`."""
        cls = self._cls
        field = vars(cls).get("__dataclass_fields__", {}).get(name)
        if field and field._field_type.name != "_FIELD_CLASSVAR" and "__pydantic_fields__" not in vars(cls):
            return ast.Call(self._store(functools.partial(dataclasses.field, **get_field_options(field))))
        if (value := _find_original_value(cls, name)) is _MISSING:
            return expression
        if not (isinstance(expression, ast.Call) and _get_callee_name(expression) in _FIELD_SPECIFIERS):
            return self._store(value)
        if expression.args:
            expression.args[0] = self._store(value)
        for keyword in expression.keywords:
            if keyword.arg == "default":
                keyword.value = self._store(value)
        return expression


def _find_original_value(cls: Any, name: str) -> Any:
    """Return the default, enumeration value or data attribute `name` of `cls`, or `_MISSING` if it is unknown."""
    members = vars(cls)
    if issubclass(cls, enum.Enum) and name in cls.__members__:
        # With a custom constructor, `value` is not necessarily what the statement assigned.
        constructor_names = getattr(getattr(cls.__init__, "__code__", None), "co_names", ())
        is_custom = hasattr(cls, "__new_member__") and not is_importable(cls.__new_member__)
        is_unchanged = cls._member_type_ in (object, int, str, float) and "_value_" not in constructor_names
        return cls[name].value if is_unchanged and not is_custom else _MISSING
    if name in members.get("_field_defaults", ()):
        return cls._field_defaults[name]
    if name in members.get("__pydantic_fields__", ()):
        field = cls.__pydantic_fields__[name]
        return _MISSING if field.is_required() or field.default_factory else field.default
    if name in getattr(cls, "__struct_fields__", ()):
        defaults = dict(zip(reversed(cls.__struct_fields__), reversed(cls.__struct_defaults__), strict=False))
        return _exclude_markers(defaults.get(name, _MISSING), "msgspec")
    for attribute in members.get("__attrs_attrs__", ()):
        if attribute.name == name:
            return _exclude_markers(attribute.default, "attr")
    value = members.get(name, _MISSING)
    return _MISSING if _is_descriptor(value) or type(value) is cls or name.endswith("_") else value


def _exclude_markers(default: Any, package: str) -> Any:
    """Return `default`, or `_MISSING` if it is the object by which `package` represents a factory or no default."""
    return _MISSING if type(default).__module__.partition(".")[0] == package else default


def _is_descriptor(value: Any) -> bool:
    return hasattr(type(value), "__get__")


def _get_callee_name(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]


def _make_assignment(name: str, value: ast.expr) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], value)
