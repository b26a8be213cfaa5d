"""Functions, partial application, unevaluated code and handles."""

import inspect
import re
from abc import abstractmethod
from annotationlib import Format
from collections.abc import Callable, Collection, Mapping, Sequence
from enum import Enum
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from jobdsl.compute.window_frames import Frames
from jobdsl.errors import Error, suggest_name
from jobdsl.values.base import Container, Object, typestr
from jobdsl.values.formatting import format_item
from jobdsl.values.sequences import Tuple, as_column, pack_column
from jobdsl.values.tables import Table
from jobdsl.values.types import CODE, FUNCTIONDEF, HANDLE, VOID, Value
from jobdsl.values.vectors import Vector


class Marker(Object, Enum):
    """A sentinel that takes the place of a value in an argument list."""

    REQUIRED = "a parameter without a default"
    DEFAULT = "an argument that was left out"
    PINNED = "DFLT in a partial application"

    def __init__(self, description: str) -> None:
        self.type = VOID


REQUIRED, DEFAULT, PINNED = Marker


class Parameter(NamedTuple):
    """One parameter of a function."""

    name: str
    default: Value = REQUIRED
    mutable: bool = False
    variadic: bool = False

    def __str__(self) -> str:
        if self.variadic:
            return f"{self.name}..."
        return self.name if self.default is REQUIRED else f"[{self.name}]"


class Function(Object):
    """Anything that a script can call."""

    type = FUNCTIONDEF
    name: str
    parameters: tuple[Parameter, ...]
    is_aggregate = False
    is_elementwise = False
    keeps_gaps = False  # whether a variadic parameter gets DEFAULT for an empty argument, rather than NULL
    # If not None, an empty argument for a required parameter is NULL, or DEFAULT for the parameters listed.
    gaps: Collection[str] | None = None
    omissible: Collection[str] = ()  # required parameters that are NULL if omitted

    @abstractmethod
    def __call__(self, /, *args: Value, **kwargs: Value) -> Value: ...

    def call_grouped(self, groups: Frames, /, *args: Value, **kwargs: Value) -> Any:
        """Return the results for all the contiguous `groups` at once, or NotImplemented if each needs a separate call.

        If the result is a Python tuple of columns, each group's result is a tuple of its rows of those columns.
        """
        return NotImplemented

    @property
    def arity(self) -> int:
        """The number of required arguments."""
        return sum(parameter.default is REQUIRED and not parameter.variadic for parameter in self.parameters)

    @property
    def signature(self) -> str:
        return f"{self.name}({', '.join(map(str, self.parameters))})"

    def to_string(self) -> str:
        return self.name

    def get_parameter_index(self, keyword: str) -> int:
        """Return the index of the parameter that `keyword` names, ignoring case and underscores, or raise `Error`."""
        names = [parameter.name for parameter in self.parameters]
        lowercase_names = [name.lower() for name in names]
        if keyword in names:
            return names.index(keyword)
        if keyword.replace("_", "").lower() in lowercase_names:
            return lowercase_names.index(keyword.replace("_", "").lower())
        raise Error(f"{self.signature} has no parameter '{keyword}'.{suggest_name(keyword, names)}")

    def merge_arguments(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
        """Merge `args` and `kwargs` into one positional list, with DEFAULT for omitted arguments."""
        fixed_parameters = [parameter for parameter in self.parameters if not parameter.variadic]
        if len(args) > len(fixed_parameters) == len(self.parameters):
            raise Error(
                f"{self.signature} takes at most {_format_argument_count(len(fixed_parameters))}, but got {len(args)}."
            )
        positional = [*args, *[DEFAULT] * (len(fixed_parameters) - len(args))]
        for keyword, value in kwargs.items():
            position = self.get_parameter_index(keyword)
            if position == len(positional):
                positional.append(value)
            elif positional[position] is DEFAULT:
                positional[position] = value
            else:
                raise Error(f"{self.signature} got two values for '{keyword}'.")
        return positional

    def bind(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
        """Merge `args` and `kwargs` into one positional list with defaults applied. Raise `Error` if one is missing."""
        bound = self.merge_arguments(args, kwargs)
        for position, value in enumerate(bound):
            if value is DEFAULT:
                parameter = self.parameters[min(position, len(self.parameters) - 1)]
                if position < len(args) and parameter.default is REQUIRED and self.gaps is not None:
                    bound[position] = DEFAULT if parameter.name in self.gaps else None
                    continue
                is_null = parameter.variadic or parameter.name in self.omissible
                if parameter.default is REQUIRED and not is_null:
                    raise Error(f"{self.signature} needs a value for '{parameter.name}'.")
                if not (parameter.variadic and self.keeps_gaps):
                    bound[position] = None if is_null else parameter.default
        return bound


def _format_argument_count(count: int) -> str:
    return "1 argument" if count == 1 else f"{count} arguments"


class Partial(Function):
    """A function with some arguments fixed. An optional parameter before a fixed one becomes required."""

    def __init__(self, function: Value, args: Sequence[Value], kwargs: Mapping[str, Value] | None = None) -> None:
        if not isinstance(function, Function):
            raise Error(f"Only a function can be partially applied, not {typestr(function)}.")
        self.function: Function = function
        self.name = function.name
        self.is_aggregate = function.is_aggregate
        self.omissible = function.omissible
        positional = function.merge_arguments(args, kwargs or {})
        self.fixed = {position: value for position, value in enumerate(positional) if value is not DEFAULT}
        declared = function.parameters
        last = max(self.fixed, default=-1)
        remaining = []
        for position in range(max(len(declared), last + 1)):
            parameter = declared[min(position, len(declared) - 1)]
            if position not in self.fixed and parameter.name in function.omissible:
                remaining.append(parameter._replace(default=None))
            elif position not in self.fixed:
                remaining.append(parameter._replace(default=REQUIRED, variadic=False) if position < last else parameter)
            elif self.fixed[position] is PINNED and parameter.default is REQUIRED:
                raise Error(
                    f"The parameter '{parameter.name}' of {self.name} has no default value, so it cannot be DFLT."
                )
        if declared and declared[-1].variadic and last >= len(declared) - 1:
            remaining.append(declared[-1])
        self.parameters = tuple(remaining)
        self._template = [DEFAULT if value is PINNED else value for value in positional[: last + 1]]
        self._holes = [position for position in range(last) if position not in self.fixed]

    def _insert_fixed_arguments(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
        if kwargs or not len(self._holes) <= len(args) <= len(self.parameters):
            self.bind(args, kwargs)
            args = self.merge_arguments(args, kwargs)
        merged = [*self._template, *args[len(self._holes) :]]
        for position, value in zip(self._holes, args, strict=False):
            merged[position] = value
        return merged

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        return self.function(*self._insert_fixed_arguments(args, kwargs))

    def call_grouped(self, groups: Frames, /, *args: Value, **kwargs: Value) -> Any:
        if any(isinstance(value, Container) for value in self.fixed.values()):
            return NotImplemented  # each group must receive a fixed container unsplit
        return self.function.call_grouped(groups, *self._insert_fixed_arguments(args, kwargs))

    def to_string(self) -> str:
        arguments = ["" if value is DEFAULT else format_item(value) for value in self._template]
        return f"{self.function.to_string()}{{{', '.join(arguments)}}}"


def to_script_name(python_name: str) -> str:
    """Convert `python_name` to camelCase: `min_periods` becomes `minPeriods`, and `type_` becomes `type`."""
    return re.sub(r"_(\w)", lambda match: match[1].upper(), python_name.strip("_"))


class NativeFunction(Function):
    """A function written in Python. Its parameters are read from its signature when first needed."""

    def __init__(self, name: str, implementation: Callable[..., Value]) -> None:
        self.name, self.implementation = name, implementation
        self.is_mutating = name.endswith("!")

    @cached_property
    def declared(self) -> list[inspect.Parameter]:
        """The Python parameters that scripts can pass. Keyword-only parameters are for Python callers only."""
        parameters = inspect.signature(self.implementation, annotation_format=Format.FORWARDREF).parameters.values()
        return [parameter for parameter in parameters if parameter.kind is not parameter.KEYWORD_ONLY]

    @cached_property
    def parameters(self) -> tuple[Parameter, ...]:  # type: ignore[override]
        return tuple(
            Parameter(
                declared.name.upper() if declared.name in ("x", "y") else to_script_name(declared.name),
                REQUIRED if declared.default is declared.empty else declared.default,
                mutable=self.is_mutating and position == 0,
                variadic=declared.kind is declared.VAR_POSITIONAL,
            )
            for position, declared in enumerate(self.declared)
        )

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        return self.implementation(*self.bind(args, kwargs))


def call_function(function: Value, /, *args: Value, **kwargs: Value) -> Value:
    """Call `function`, or each function of a tuple. A tuple's results form a table if they are vectors."""
    if isinstance(function, Function):
        return function(*args, **kwargs)
    if isinstance(function, Tuple) and len(function):
        results = [call_function(member, *args, **kwargs) for member in function]
        sizes = {len(result) for result in results if isinstance(result, Vector)}
        names = [member.name for member in function if isinstance(member, Function)]
        if len(sizes) != 1 or len(set(names)) < len(results):
            return pack_column(results)
        return Table(names, [as_column(result, min(sizes)) for result in results])
    raise Error(f"Only a function can be called, not {typestr(function)}.")


class Code(Object):
    """An expression that has not been evaluated."""

    type = CODE

    @abstractmethod
    def to_string(self) -> str: ...

    def evaluate_on(self, table: Table) -> Value:
        """Evaluate the expression with the columns of `table` in scope."""
        raise Error("This code cannot be evaluated on the columns of a table.")


class Handle(Object):
    """An opaque resource such as a file or a job. `methods` maps the names that scripts may call to Python's."""

    type = HANDLE
    methods: ClassVar[Mapping[str, str]] = {}

    def get_method(self, name: str) -> Function | None:
        return NativeFunction(name, getattr(self, self.methods[name])) if name in self.methods else None
