"""Formats an import or a simple value as Python source."""

import datetime
import decimal
import inspect
import logging
import math
import pathlib
import re
import sys
import typing
from types import ModuleType
from typing import Any

from jobdsl.home import Home
from jobdsl.pickling.deferred import get_lazy_import
from jobdsl.pickling.importable import is_importable, is_importable_module

_MAX_ITEMS = 2_000
_MAX_STRING_LENGTH = 100_000
_BRACKETS: dict[type, str] = {list: "[{}]", tuple: "({},)", set: "{{{}}}", frozenset: "frozenset([{}])"}


class NoLiteralError(Exception):
    """The value is too large, or its type has no literal."""


def format_import(name: str, value: Any) -> str:
    """Return the statement that binds `name` to the module, session or importable definition `value`, or an empty
    string.
    """
    if lazy_import := get_lazy_import(value):
        submodules = [name for name in lazy_import.list_submodules() if name != lazy_import.module]
        return "; ".join([*(f"lazy import {name}" for name in submodules), f"lazy {lazy_import.format_clause(name)}"])
    if isinstance(value, ModuleType):
        return (
            f"import {value.__name__}{_format_alias(name, value.__name__)}"
            if is_importable_module(value.__name__)
            else ""
        )
    if is_session(value):
        return f"import jobdsl; {name} = jobdsl.connect({', '.join(map(repr, get_connect_arguments(value)))})"
    if not (callable(value) and isinstance(original_name := getattr(value, "__name__", None), str)):
        return ""
    # `gauss` and `normal` are methods of their modules' global generators.
    owner = getattr(value, "__self__", None)
    defining_module = (
        getattr(value, "__module__", None) if owner is None or inspect.ismodule(owner) else type(owner).__module__
    )
    parts = str(defining_module or type(value).__module__).split(".")
    # The shortest name is the public one.
    for module in (*(".".join(parts[:count]) for count in range(1, len(parts) + 1)), "random"):
        exported = vars(sys.modules[module]).get(original_name) if is_importable_module(module) else None
        if exported is value and (not inspect.isfunction(value) or is_importable(value)):
            return f"from {module} import {original_name}{_format_alias(name, original_name)}"
    return ""


def is_session(value: Any) -> bool:
    """Return whether `value` is a `Session`, whose module cannot be imported here without a cycle."""
    return (type(value).__module__, type(value).__name__) == ("jobdsl.api.session", "Session")


def get_connect_arguments(session: Any) -> tuple[str, ...]:
    """Return the arguments of `connect` for a new session on the home of `session`."""
    return () if session.home.path == Home.find().path else (str(session.home.path),)


def describe_type(value: Any) -> str:
    """Return the type name of `value`, with the shape if it is a table or array."""
    shape = getattr(value, "shape", None) if hasattr(type(value), "shape") else None
    size = f", {' × '.join(map(str, shape))}" if isinstance(shape, tuple) and shape else ""
    return "class" if inspect.isclass(value) else f"{type(value).__name__}{size}"


class LiteralFormatter:
    """Formats simple values as expressions, and collects the imports that those need."""

    def __init__(self) -> None:
        self.imports: dict[str, None] = {}
        self._item_count = 0

    def format_literal(self, value: Any) -> str:
        """Return an expression that evaluates to a value equal to `value`, or raise `NoLiteralError`."""
        value_type = type(value)
        self._item_count += 1
        if self._item_count > _MAX_ITEMS or (value_type in (str, bytes) and len(value) > _MAX_STRING_LENGTH):
            raise NoLiteralError
        if (
            value is None
            or value_type in (bool, str, bytes, range)
            or (value_type is int and value.bit_length() < 1000)
        ):
            return repr(value)
        if value_type is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if value_type is dict:
            entries = (f"{self._format_item(key)}: {self._format_item(item)}" for key, item in value.items())
            return f"{{{', '.join(entries)}}}"
        if value_type in _BRACKETS:
            items = (sorted if value_type in (set, frozenset) else list)(map(self._format_item, value))
            return _BRACKETS[value_type].format(", ".join(items)) if items else repr(value)
        if value_type in (datetime.date, datetime.datetime, datetime.time, datetime.timedelta):
            if getattr(value, "tzinfo", None) is None:
                return self._qualify_expression("datetime", repr(value).removeprefix("datetime."))
        elif value_type is decimal.Decimal:
            return self._qualify_expression("decimal", repr(value))
        elif value_type is pathlib.PosixPath:
            return self._qualify_expression("pathlib", f"Path({str(value)!r})")
        elif value_type is re.Pattern:
            return self._qualify_expression("re", f"compile({value.pattern!r}, {value.flags})")
        elif value_type is typing.NewType and (supertype := value.__supertype__) in (bool, int, float, str, bytes):
            return self._qualify_expression("typing", f"NewType({value.__name__!r}, {supertype.__name__})")
        elif isinstance(value, logging.Logger):
            return self._qualify_expression("logging", f"getLogger({value.name!r})" if value.parent else "getLogger()")
        raise NoLiteralError

    def _format_item(self, value: Any) -> str:
        try:
            return self.format_literal(value)
        except RecursionError:
            raise NoLiteralError from None

    def _qualify_expression(self, module: str, expression: str) -> str:
        """Qualify `expression` with an alias of `module`, because the author may bind `datetime` to the class."""
        self.imports[f"import {module} as _{module}"] = None
        return f"_{module}.{expression}"


def _format_alias(name: str, original_name: str) -> str:
    return "" if name == original_name else f" as {name}"
