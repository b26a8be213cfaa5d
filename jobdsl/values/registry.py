"""The registry of built-ins. Static checks, completion and the reference page all read it.

Built-ins are defined in higher packages. The index names the module of each, which is imported when a script first
uses it. `python -m jobdsl.library.reference` writes the index.
"""

import functools
import importlib
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np

from jobdsl.compute.window_frames import Frames
from jobdsl.errors import Error
from jobdsl.values import DEFAULT, REQUIRED, Parameter, Value, as_column, codec, is_scalar, make_integer
from jobdsl.values.arguments import Converter, get_converter
from jobdsl.values.functions import NativeFunction, to_script_name
from jobdsl.values.python_conversion import from_numpy_scalar
from jobdsl.values.vectors import Vector

Implementation = Callable[..., Any]  # returns a Value, or a NumPy scalar that is converted to one

# `Error`, and the exceptions that NumPy and similar libraries raise for invalid arguments.
_ARGUMENT_ERRORS = (Error, MemoryError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError)

INDEX_PATH = Path(__file__).parent.with_name("library") / "index.txt"

_registered: dict[str, Builtin] = {}


class Builtin(NativeFunction):
    """A function that every script can call. Its annotations determine how arguments are validated and converted."""

    def __init__(
        self,
        names: Sequence[str],
        implementation: Implementation,
        help: str = "",
        aggregate: bool = False,
        elementwise: bool = False,
        mutating: bool = False,
        addition: bool = False,
        keeps_gaps: bool = False,
    ) -> None:
        super().__init__(names[0], implementation)
        self.aliases = tuple(names[1:])
        self.help = help or " ".join((implementation.__doc__ or "").split())
        self.topic = ""  # the module whose import registers it
        self.is_aggregate = aggregate or getattr(implementation, "is_aggregate", False)
        self.is_elementwise = elementwise or getattr(implementation, "is_elementwise", False)
        self.is_mutating |= mutating
        self.is_addition = addition
        self.keeps_gaps = keeps_gaps
        self.grouped_implementation: Implementation | None = None
        self._spread_count: int = getattr(implementation, "spread_count", 0)

    def __repr__(self) -> str:
        return f"<built-in {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return get_builtin, (self.name,)

    @functools.cached_property
    def _converters(self) -> list[tuple[int, Parameter, Converter]]:
        """The converter of each parameter, except those that a broadcasting decorator handles."""
        return [
            (position, self.parameters[position], converter)
            for position, declared in enumerate(self.declared)
            if position >= self._spread_count
            and declared.kind is not declared.VAR_POSITIONAL
            and (converter := get_converter(declared.annotation))
        ]

    @functools.cached_property
    def _trailing_defaults(self) -> dict[int, tuple[Value, ...]]:
        """For each valid argument count, the defaults of the remaining parameters."""
        defaults = tuple(parameter.default for parameter in self.parameters if not parameter.variadic)
        return {count: defaults[count:] for count in range(self.arity, len(defaults) + 1)}

    def _bind_arguments(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> Sequence[Value]:
        """Bind `args` and `kwargs`, one per parameter. NULL selects an optional default, unless that is DEFAULT."""
        omitted = self._trailing_defaults.get(len(args))
        if omitted is not None and not kwargs:
            for arg in args:
                if arg is None or arg is DEFAULT:
                    break
            else:
                return (*args, *omitted) if omitted else args
        bound = self.bind(args, kwargs)
        for position, parameter in enumerate(self.parameters[: len(bound)]):
            if bound[position] is None and parameter.default not in (REQUIRED, DEFAULT):
                bound[position] = parameter.default
        return bound

    def _convert_arguments(self, bound: Sequence[Value]) -> list[Value]:
        converted = list(bound)
        for position, parameter, converter in self._converters:
            if converted[position] is not parameter.default:
                converted[position] = converter(converted[position], parameter.name)
        return converted

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        bound = self._bind_arguments(args, kwargs)
        try:
            result = self.implementation(*(self._convert_arguments(bound) if self._converters else bound))
        except _ARGUMENT_ERRORS as error:
            raise self._wrap_error(error) from None
        if isinstance(result, np.generic):
            return make_integer(result) if isinstance(result, np.integer) else from_numpy_scalar(result)
        if isinstance(result, Vector) and args and result is args[0] and not self.is_mutating:
            return result.copy()  # otherwise `double(v).append!(1)` could modify v
        return result

    def _wrap_error(self, error: Exception) -> Error:
        """Return `error` as an `Error` prefixed with this function's name, unless it has a function or location
        already.
        """
        if isinstance(error, MemoryError):
            error = Error("There is not enough memory.")
        elif not isinstance(error, Error):
            error = Error(f"Invalid arguments for {self.signature}: {error}")
        if type(error) is Error and not vars(error):
            error.args = (f"{self.name}: {error}",)
            error.function = self.name  # type: ignore[attr-defined]
        return error

    def register_grouped(self, implementation: Implementation) -> Implementation:
        """Register `implementation`, which takes `Groups` and whole columns, to avoid one call per group."""
        self.grouped_implementation = implementation
        return implementation

    def call_grouped(self, groups: Frames, /, *args: Value, **kwargs: Value) -> Any:
        if self.grouped_implementation is None:
            return NotImplemented
        bound = self._bind_arguments(args, kwargs)
        columns = bound[: self._spread_count]
        if columns and isinstance(columns[0], Vector):  # scalar arguments are broadcast to its length
            columns = [as_column(x, len(columns[0])) if is_scalar(x) and x is not None else x for x in columns]
            bound = [*columns, *bound[self._spread_count :]]
        if not all(isinstance(column, Vector) or column is None for column in columns):
            return NotImplemented
        try:
            return self.grouped_implementation(groups, *self._convert_arguments(bound))
        except _ARGUMENT_ERRORS as error:
            raise self._wrap_error(error) from None


@overload
def builtin(implementation: Implementation, /) -> Builtin: ...
@overload
def builtin(*names: str, help: str = "", **flags: bool) -> Callable[[Implementation], Builtin]: ...
def builtin(*names: Any, help: str = "", **flags: bool) -> Any:
    """Register a function under `names`, where all but the first are aliases, or else under its name in camelCase."""
    if names and callable(names[0]):
        return builtin()(names[0])

    return lambda code: register(Builtin(names or (to_script_name(code.__name__),), code, help, **flags))


def register(function: Builtin) -> Builtin:
    """Add `function` to the registry, recording the module that is being imported as its topic."""
    frame = sys._getframe()
    while frame.f_code.co_name != "<module>" and frame.f_back:  # skip the frames of factory functions
        frame = frame.f_back
    function.topic = frame.f_globals["__name__"]
    _registered.update(dict.fromkeys((function.name, *function.aliases), function))
    return function


@functools.cache
def load_topics() -> Mapping[str, str]:
    """Return a mapping from every built-in name and alias to the module that defines it."""
    lines = map(str.split, INDEX_PATH.read_text(encoding="utf-8").splitlines())
    return {name: topic for topic, *names in lines for name in names}


def get_registered_builtins() -> Mapping[str, Builtin]:
    """Return the built-ins of the modules imported so far, by name and alias."""
    return _registered


@functools.cache
def load_builtins() -> Mapping[str, Builtin]:
    """Import the whole library and return every built-in, by name and alias."""
    for topic in dict.fromkeys(load_topics().values()):
        _import_topic(topic)
    return _registered


_import_topic = functools.cache(importlib.import_module)


def find_builtin(name: str) -> Builtin | None:
    """Return the built-in called `name`, importing only its module, or None if there is none."""
    if topic := load_topics().get(name):
        _import_topic(topic)
        return _registered[name]
    return None


def get_builtin(name: str) -> Builtin:
    """Return the built-in called `name`, or raise `Error` if there is none."""
    if function := find_builtin(name):
        return function
    raise Error(f"There is no built-in function '{name}'.")


codec.register("builtin", Builtin, lambda function: function.name, get_builtin)
