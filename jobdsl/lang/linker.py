"""Late binding of function names to script-defined functions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from jobdsl.errors import Error
from jobdsl.values import Function, Parameter, Value


class Declared(Function):
    """A function that has a name and parameters but no body yet."""

    gaps = ()

    def __init__(self, name: str, parameters: tuple[Parameter, ...] = ()) -> None:
        self.name = name
        self.parameters = parameters

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        raise Error(f"The function '{self.name}' has no definition.")


class Unsupported(Function):
    """A function of DolphinDB that is not implemented. It accepts any arguments, and raises `Error` when called."""

    gaps = ()
    parameters = (Parameter("args", variadic=True),)

    def __init__(self, name: str) -> None:
        self.name = name

    def merge_arguments(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
        return [*args, *kwargs.values()]

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        raise Error(f"DolphinDB's '{self.name}' is not supported.")


class Link:
    """The current binding of a function name. Callers reference the link, so a redefinition reaches all of them."""

    __slots__ = ("call", "function", "prepare")
    generation: ClassVar[int] = 0  # incremented by every definition, to invalidate caches

    def __init__(self, function: Function) -> None:
        self.function = function
        self.call: Callable[..., Value] = getattr(function, "python", function)  # takes positional arguments only
        self.prepare: Callable[[], None] | None = None  # compiles a module's function on its first reference

    def define(self, function: Function) -> None:
        self.function = function
        self.call = getattr(function, "python", function)
        Link.generation += 1

    def ensure_compiled(self) -> None:
        prepare, self.prepare = self.prepare, None
        try:
            if prepare:
                prepare()
        except BaseException:
            self.prepare = prepare
            raise

    @property
    def is_defined(self) -> bool:
        return not isinstance(self.function, Declared)


@dataclass(eq=False)
class Namespace:
    """The functions of a session, or of one module."""

    module: str = ""
    links: dict[str, Link] = field(default_factory=dict)
    used: dict[str, Namespace] = field(default_factory=dict)
