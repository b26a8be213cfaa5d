"""A function or cell as text: its imports, its values, the definitions that it uses, and then its own source.

The display form hides values, which may be secrets. The standalone form is executable, and is for export. A run uses
neither: it loads the pickle, which also contains the values that have no literal.
"""

import builtins
import datetime
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from types import FunctionType, ModuleType, NoneType
from typing import Any, TypeAliasType

from jobdsl.api.definition import python_definitions
from jobdsl.api.definition.python_definitions import PythonDefinition, find_class_definition, find_function_definition
from jobdsl.api.definition.python_literals import LiteralFormatter, NoLiteralError, describe_type, format_import
from jobdsl.pickling.class_sources import find_methods
from jobdsl.pickling.global_names import find_names_in_strings, find_submodules
from jobdsl.pickling.importable import is_importable
from jobdsl.pickling.pickler import get_bound_values
from jobdsl.redaction import mask_passwords

_DISPLAYED_TYPES = (bool, int, float, datetime.date, NoneType)
_LAZY_ANNOTATIONS = "from __future__ import annotations"


class SourceListing:
    """`omitted_values` are not in the pickle. `supplied_names` are globals of `main` that the run supplies."""

    def __init__(
        self, main: Mapping[str, Any], omitted_values: Iterable[Any], supplied_names: Collection[str] = ()
    ) -> None:
        self.imports: dict[str, None] = {}
        self.values: dict[str, Any] = {}
        self.definitions: dict[str, str] = {}
        # The reason why the text is not equivalent to the pickle, or an empty string.
        self.export_error = ""
        self._main, self._supplied_names = main, supplied_names
        self._omitted_ids = set(map(id, omitted_values))
        self._bound: dict[str, Any] = {}
        self._formatter = LiteralFormatter()
        self._assignments: list[str] = []
        self._indirect_sources: dict[str, None] = {}
        self._listed_code: set[int] = set()
        self._footer = self._display_footer = ""

    def add_cell(self, cell: str, values: Mapping[str, Any], identifiers: frozenset[str]) -> None:
        """Add `cell`, which uses the globals `values` and the attribute names `identifiers`."""
        for name, value in values.items():
            self._add_variable(name, value, identifiers)
        self._check_subclass_use(identifiers)
        self._footer = self._display_footer = cell

    def add_callable(self, function: Any) -> None:
        """Add the callable `function`. The standalone form ends with an expression that evaluates to it."""
        if type(function) is not functools.partial:
            self._footer = self._bind_callable(function)
            return
        self.imports["import functools"] = None
        name = self._bind_callable(function.func)
        fixed_arguments = [self._format_value("a fixed argument", value) for value in function.args]
        fixed_arguments += [
            f"{key}={self._format_value(f'the argument {key}', value)}" for key, value in function.keywords.items()
        ]
        self._footer = f"functools.partial({', '.join([name, *fixed_arguments])})"
        self._display_footer = f"functools.partial({name}, ...)"

    def add_indirect_functions(self, functions: Iterable[FunctionType]) -> None:
        """Add to the display form those `functions` that the body reaches only through values."""
        for function in functions:
            if id(function.__code__) not in self._listed_code and (definition := find_function_definition(function)):
                self._indirect_sources[definition.text] = None

    def format_display(self, digest: Callable[[Any], str] | None = None) -> str:
        """Return the display form. With the function `digest`, it changes whenever a value does."""

        def describe_value(value: Any) -> str:
            if isinstance(value, _DISPLAYED_TYPES):
                return repr(value)
            return f"{describe_type(value)} with the digest {digest(value)}" if digest else describe_type(value)

        values = "\n".join([f"# {name}: {describe_value(value)}, as captured" for name, value in self.values.items()])
        parts = [
            "\n".join(self.imports),
            values,
            *self.definitions.values(),
            *self._indirect_sources,
            self._display_footer,
        ]
        return _without_passwords("\n\n".join(filter(None, parts)))

    def format_standalone(self) -> str:
        """Return the standalone form, or an empty string if the body cannot be exported."""
        imports = sorted(self.imports | self._formatter.imports, key=lambda statement: statement != _LAZY_ANNOTATIONS)
        parts = ["\n".join(imports), "\n".join(self._assignments), *self.definitions.values(), self._footer]
        return "" if self.export_error else "\n\n".join(filter(None, parts)) + "\n"

    def _bind_callable(self, function: Any) -> str:
        name = getattr(function, "__name__", "")
        if getattr(function, "__closure__", None) and self._main.get(name) is not function:
            # A decorator may have replaced its name by that of the wrapper.
            name = next((key for key, value in self._main.items() if value is function and key[0] != "_"), name)
        if inspect.ismethod(function) or not (isinstance(name, str) and name.isidentifier()):
            name = "job"
        self._add_variable(name, function)
        return str(name)

    def _add_variable(self, name: str, value: Any, identifiers: frozenset[str] = frozenset()) -> None:
        if id(value) in self._omitted_ids:
            return
        if isinstance(value, ModuleType):
            for submodule in find_submodules(value, identifiers):
                alias = "" if name == submodule.partition(".")[0] else f" as _{submodule.replace('.', '_')}"
                self.imports[f"import {submodule}{alias}"] = None
        if name in self._bound:
            if self._bound[name] is not value:
                self._record_export_error(f"it uses two different objects named '{name}'")
            return
        self._bound[name] = value
        if statement := format_import(name, value):
            self.imports[statement] = None
        elif not self._add_definition(name, value):
            if type(value) in (list, dict, set) and any(value is other for other in self.values.values()):
                self._record_export_error(f"'{name}' is one of two names for the same {describe_type(value)}")
            self.values[name] = value
            self._assignments.append(f"{name} = {self._format_value(repr(name), value)}")
            owner = type(value.__self__ if inspect.ismethod(value) else value)
            if self.export_error and owner.__module__ == "__main__":
                self._add_variable(owner.__name__, owner)

    def _add_definition(self, name: str, value: Any) -> bool:
        if isinstance(value, TypeAliasType):
            if name != value.__name__ or not (definition := python_definitions.find_alias_definition(value)):
                return False
            self._add_statement(name, definition.text, definition, self._main, {})
            return True
        return self._add_class(name, value) if isinstance(value, type) else self._add_function(name, value)

    def _check_subclass_use(self, identifiers: frozenset[str]) -> None:
        if "__subclasses__" in identifiers:
            self._record_export_error("it calls __subclasses__(), and its source does not name the subclasses")

    def _add_function(self, name: str, value: Any) -> bool:
        function = _find_decorated_function(value, name) or value
        if not isinstance(function, FunctionType) or not (definition := find_function_definition(function)):
            return False
        if definition.name not in ("", name):
            self._add_variable(definition.name, value)
            self.definitions[name] = f"{name} = {definition.name}"
            return True
        code = function.__code__
        closure = {key: item for key, item in get_bound_values(function).items() if key in code.co_freevars}
        if python_definitions.has_changed_default(
            function, definition, closure | function.__globals__ if closure else function.__globals__
        ):
            self._record_export_error(f"a default of {name} is no longer what its definition specifies")
        if (vars(function) and not definition.is_decorated) or (closure and "nonlocal " in definition.text):
            self._record_export_error(f"{name} keeps state that its definition does not show")
        if hasattr(value, "registry"):
            self._record_export_error(f"other functions are registered with {name}")
        self._listed_code.add(id(code))
        text = definition.text if definition.name else f"{name} = {definition.text}"
        self._add_statement(name, text, definition, function.__globals__, closure)
        return True

    def _add_class(self, name: str, cls: type) -> bool:
        methods = list(find_methods(cls))
        namespace = methods[0].__globals__ if methods else self._main
        if name != cls.__name__ or is_importable(cls) or not (definition := find_class_definition(cls, self._main)):
            return False
        if attribute := python_definitions.find_changed_attribute(cls, definition, namespace):
            self._record_export_error(f"{name}.{attribute} is no longer what the class statement assigns")
        class_names = {"__class__", "__classdict__", *(parameter.__name__ for parameter in cls.__type_params__)}
        if any(set(method.__code__.co_freevars) - class_names for method in methods):
            self._record_export_error(f"the class {name} uses the variables of a function")
        self._listed_code.update(id(method.__code__) for method in methods)
        self._add_statement(name, definition.text, definition, namespace, {})
        return True

    def _add_statement(
        self, name: str, text: str, definition: PythonDefinition, namespace: Mapping[str, Any], closure: dict[str, Any]
    ) -> None:
        """Add `definition` after the names that it reads eagerly, and before the others, which may refer to it."""
        names = definition.names
        is_main = namespace is self._main
        self._check_subclass_use(names.identifiers)
        if definition.lazy_annotations:
            self.imports[_LAZY_ANNOTATIONS] = None
        used_names = [
            *names.loaded,
            *find_names_in_strings(names, [*closure.values(), *map(namespace.get, names.loaded)], namespace),
        ]
        for is_eager in (True, False):
            if not is_eager:
                self.definitions[name] = text
            for used_name in used_names:
                if (used_name in definition.eager_names) != is_eager or (
                    used_name.startswith("__") and used_name != "__file__"
                ):
                    continue
                if used_name in closure:
                    self._add_variable(used_name, closure[used_name], names.identifiers)
                elif (is_main and used_name in self._supplied_names) or used_name == "open":
                    continue
                elif used_name in namespace:
                    self._add_variable(used_name, namespace[used_name], names.identifiers)
                elif used_name == "display" and used_name in vars(builtins):
                    self._add_variable(used_name, vars(builtins)[used_name])
                elif (
                    is_eager
                    and not hasattr(builtins, used_name)
                    and used_name in names.loaded
                    and used_name not in names.deferred
                    and used_name != name
                ):
                    self._record_export_error(f"{name} uses '{used_name}', which is no longer defined")

    def _format_value(self, label: str, value: Any) -> str:
        try:
            return "..." if self.export_error else self._formatter.format_literal(value)
        except NoLiteralError:
            self._record_export_error(f"{label} ({describe_type(value)}) cannot be written as source")
            return "..."

    def _record_export_error(self, reason: str) -> None:
        self.export_error = self.export_error or reason


_without_passwords = functools.lru_cache(maxsize=64)(mask_passwords)


def _find_decorated_function(value: Any, name: str, depth: int = 5) -> FunctionType | None:
    """Return the function `name` that decorators have turned into `value`, or None."""
    if not (depth and callable(value)):
        return None
    if isinstance(value, FunctionType) and value.__code__.co_name == name:
        definition = find_function_definition(value)
        return value if definition and definition.is_decorated else None
    inner = list(get_bound_values(value).values()) if isinstance(value, FunctionType) else []
    inner.append(inspect.getattr_static(value, "__wrapped__", None))
    return next(filter(None, (_find_decorated_function(item, name, depth - 1) for item in inner)), None)
