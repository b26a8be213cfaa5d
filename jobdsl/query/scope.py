"""The interfaces through which a query accesses the enclosing script."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

from jobdsl.syntax.nodes import FunctionName, Node, Query
from jobdsl.values import Function, Value


class QueryScope(Protocol):
    """A script's variables and functions. `columns` is any object whose `get(name)` returns a column or None."""

    variables: Mapping[str, Value]

    def lookup(self, name: str) -> Value: ...

    def function(self, node: FunctionName) -> Function: ...

    def compile(self, node: Node) -> Callable[[Any], Value]: ...

    def evaluate(self, node: Node, columns: Any = None) -> Value: ...

    def execute(self, node: Query) -> Value: ...

    def with_variable(self, name: str, value: Value) -> QueryScope: ...

    def choose(self, test: Value, then: Value, otherwise: Value) -> Value:
        """Return `then` where `test` is true and `otherwise` elsewhere, as one branch of a `case` does."""


@runtime_checkable
class Metacode(Protocol):
    """A quoted expression and the scope in which it was defined."""

    @property
    def node(self) -> Node: ...

    @property
    def scope(self) -> QueryScope: ...
