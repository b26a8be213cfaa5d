"""Function values that scripts create: definitions, lambdas, adverbs and partial applications."""

from collections.abc import Callable, Mapping
from functools import cache
from types import FunctionType
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.syntax.nodes import ADVERB_FUNCTIONS, Call, Definition, FunctionName, Name, Node, walk
from jobdsl.values import DEFAULT, REQUIRED, Function, Parameter, Partial, Value, typestr
from jobdsl.values.registry import get_builtin

if TYPE_CHECKING:
    from jobdsl.lang.jit import dispatcher as jit
else:
    jit = import_lazily("jobdsl.lang.jit.dispatcher")  # it imports Numba

# With these adverbs the seed is written first, as in `0 +:A v`, but their functions take it last.
SEED_FIRST = "PAT"


def get_is_nothing_argument(node: Node) -> str:
    """Return the name of the variable if `node` is `isNothing(variable)`, otherwise an empty string."""
    match node:
        case Call(FunctionName("isNothing", True), [Name(name)]):
            return name
    return ""


def find_omittable_parameters(definition: Definition) -> set[str]:
    """Return the parameters of `definition` that its body passes to `isNothing`, and whose omission it must see."""
    if "absent" not in vars(definition):
        nodes = (node for statement in definition.body for node in walk(statement, skip=Definition))
        vars(definition)["absent"] = {parameter.name for parameter in definition.parameters}.intersection(
            map(get_is_nothing_argument, nodes)
        )
    return vars(definition)["absent"]


class ScriptFunction(Function):
    """A function defined in a script.

    `interpreted` is its body as a Python function, with captured variables as defaults of keyword-only parameters.
    """

    def __init__(self, definition: Definition, python: FunctionType, parameters: tuple[Parameter, ...]) -> None:
        self.definition = definition
        self.interpreted = python
        self.parameters = parameters
        self.python: Callable[..., Value] = python  # replaced by the JIT dispatcher under `@jit`
        self.name = definition.name or "lambda"
        self.is_aggregate = definition.aggregate
        self.parameter_count = len(parameters)
        self.gaps = find_omittable_parameters(definition)
        if definition.is_jit:
            compiled = cache(lambda: jit.JitFunction(self, python))
            self.python = lambda *args: compiled()(*args)

    @classmethod
    def from_definition(cls, definition: Definition, python: FunctionType, defaults: list[Value]) -> ScriptFunction:
        python.__defaults__ = tuple(defaults)
        padded = [REQUIRED] * (len(definition.parameters) - len(defaults)) + defaults
        parameters = zip(definition.parameters, padded, strict=True)
        return cls(
            definition,
            python,
            tuple(Parameter(parameter.name, value, parameter.mutable) for parameter, value in parameters),
        )

    def bind_captures(self, variables: Mapping[str, Value]) -> ScriptFunction:
        python = FunctionType(
            self.interpreted.__code__, self.interpreted.__globals__, None, self.interpreted.__defaults__
        )
        python.__kwdefaults__ = {name: variables.get(name) for name in self.definition.captures}
        return ScriptFunction(self.definition, python, self.parameters)

    @property
    def captured(self) -> Mapping[str, Value]:
        return self.interpreted.__kwdefaults__ or {}

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        bound = self.bind(args, kwargs) if kwargs or len(args) != self.parameter_count or DEFAULT in args else args
        try:
            return self.python(*bound)
        except Error as error:
            vars(error).setdefault("function", self.name)  # so that a higher-order caller is not named instead
            raise

    def to_string(self) -> str:
        return self.definition.name or self.definition.span.text


class AdverbFunction(Function):
    """A function with an adverb, such as `f:E`: a higher-order built-in with `f` as its first argument."""

    parameters = (Parameter("args", variadic=True),)

    def __init__(self, function: Value, letters: str) -> None:
        if not isinstance(function, Function):
            raise Error(f"The adverb :{letters} must follow a function, not {typestr(function)}.")
        self.function = function
        self.letters = letters
        self.name = f"{function.name}:{letters}"

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        if self.letters[0] in SEED_FIRST and len(args) == 2:
            args = args[::-1]
        # the `each` built-in has no assembleRule parameter
        if self.letters[1:] and self.letters[0] == "E" and not kwargs:
            return get_builtin("each").implementation(self.function, *args, rule=self.letters[1])
        if self.letters[1:]:
            kwargs["assembleRule"] = self.letters[1]
        return get_builtin(ADVERB_FUNCTIONS[self.letters[0]])(self.function, *args, **kwargs)


class Composition(Function):
    """The function that `compose(first, second)` returns."""

    def __init__(self, first: Function, second: Function) -> None:
        self.first, self.second = first, second
        self.name = f"{first.name}_{second.name}"
        self.parameters = first.parameters
        self.is_aggregate = first.is_aggregate or second.is_aggregate

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        return self.second(self.first(*args, **kwargs))

    def to_string(self) -> str:
        return f"compose({self.first.to_string()}, {self.second.to_string()})"


class ClockPartial(Partial):
    """A partial application with a bound argument that was computed from `today()` or `now()`."""


def has_bound_clock_value(function: Value) -> bool:
    """Return whether `function` has a bound argument computed from `today()` or `now()`, as in `f{today()}`."""
    if not isinstance(function, Partial):
        return False
    return isinstance(function, ClockPartial) or any(
        map(has_bound_clock_value, [function.function, *function.fixed.values()])
    )
