"""The scope in which a query or metacode resolves names."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error, suggest_name
from jobdsl.lang.linker import Link
from jobdsl.lang.runtime import choose_branch, find_shared_table
from jobdsl.lazy import import_lazily
from jobdsl.syntax.nodes import Constant, FunctionName, Node, Query
from jobdsl.values import CONSTANTS, Function, Value, get_member, is_scalar
from jobdsl.values.registry import find_builtin, get_builtin

if TYPE_CHECKING:
    from jobdsl.lang import compiler, metacode
    from jobdsl.query import statements
else:
    # Import cycle: compiled code creates scopes, and a scope compiles the expressions that it evaluates.
    compiler = import_lazily("jobdsl.lang.compiler")
    metacode = import_lazily("jobdsl.lang.metacode")
    statements = import_lazily("jobdsl.query.statements")  # never loaded by a script without SQL

# Any object whose `get(name)` returns a column, or None if there is no such column.
Columns = Any


class Scope:
    """The visible variables and script functions, with methods that evaluate expressions against them."""

    def __init__(self, variables: Mapping[str, Value], functions: Mapping[str, Link]) -> None:
        self.variables = variables
        self.functions = functions

    @classmethod
    def from_locals(cls, variables: Mapping[str, Value], names: Iterable[str], functions: Mapping[str, Link]) -> Scope:
        """Return a scope with a snapshot of the `variables` in `names`, since metacode may outlive the call."""
        return cls({name: variables[name] for name in names if name in variables}, functions)

    def lookup(self, name: str) -> Value:
        return self.read(name, None)

    def read(self, name: str, columns: Columns) -> Value:
        """Resolve `name` to a column, variable, constant, function or shared table, in that order, or raise `Error`."""
        if columns is not None and (column := columns.get(name)) is not None:
            return column
        for values in (self.variables, CONSTANTS):
            if name in values:
                return values[name]
        if name in self.functions:
            return self.functions[name].function
        if (table := find_shared_table(name)) is not None:
            return table
        if function := find_builtin(name):
            return function
        valid_names = [*(columns if isinstance(columns, Iterable) else ()), *self.variables]
        kind = "name" if columns is None else "column or variable"
        raise Error(f"Unknown {kind} '{name}'.{suggest_name(name, valid_names)}")

    def read_member(self, owner: str, name: str, columns: Columns) -> Value:
        column = None if columns is None else columns.get(f"{owner}.{name}")
        return get_member(self.read(owner, columns), name) if column is None else column

    def function(self, node: FunctionName) -> Function:
        return get_builtin(node.name) if node.builtin else node.link.function

    def compile(self, node: Node) -> Callable[[Columns], Value]:
        """Return a function of the columns that evaluates `node`. The compiled code is cached on the node."""
        if "in_query" not in vars(node):
            vars(node)["in_query"] = compiler.compile_in_query(node)
        return partial(vars(node)["in_query"], self)

    def evaluate(self, node: Node, columns: Columns = None) -> Value:
        if isinstance(node, Constant) and is_scalar(node.value):
            return node.value
        return self.compile(node)(columns)

    def execute(self, node: Query) -> Value:
        return statements.execute_statement(node, self)

    def with_variable(self, name: str, value: Value) -> Scope:
        return Scope(ChainMap({name: value}, self.variables), self.functions)  # type: ignore[arg-type]

    def choose(self, test: Value, then: Value, otherwise: Value) -> Value:
        return choose_branch(test, then, otherwise)

    def quote(self, node: Node) -> metacode.Code:
        return metacode.Code(metacode.expand_macros(node, self), self)
