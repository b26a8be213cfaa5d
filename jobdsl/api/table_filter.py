"""The `where` argument of `TableHandle.read` and `TableHandle.replace`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jobdsl.errors import Error
from jobdsl.lang import Interpreter
from jobdsl.lang.metacode import Code
from jobdsl.lang.resolver import Resolver
from jobdsl.lang.scope import Scope
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ScriptError
from jobdsl.syntax.parser import parse
from jobdsl.values import Table, Value, from_python, get_value_type, is_null, make_null_column
from jobdsl.values.arguments import as_table
from jobdsl.values.context import Context

_TABLE_VARIABLE = "jobdslTable"
_COMPARISON_FUNCTIONS = ("in", "notIn", "between", "notBetween")


class TableFilter:
    """A where clause, parsed and validated against the columns of a table. Other clauses are rejected."""

    def __init__(self, context: Context, table: Table, text: str, variables: Mapping[str, Any] | None) -> None:
        self._interpreter = Interpreter(dataclasses.replace(context))
        self._variables = {name: _convert_variable(table, name, value) for name, value in (variables or {}).items()}
        if not text.strip():
            raise Error("where is empty. Expected a condition, such as 'date = day'.")
        # `text` is on its own line, so that an error quotes only the user's input.
        source = n.Source("<where>", f"select * from {_TABLE_VARIABLE} where\n{text}", first_line=0)
        with self._interpreter.activate():
            names = self._interpreter.make_symbol_table({**self._variables, _TABLE_VARIABLE: table})
            match Resolver(source, names).resolve_statements(parse(source).children):
                case [n.Select(items, origin, conditions) as query] if query == n.Select(items, origin, conditions):
                    self._conditions = conditions
                    self._scope = Scope(self._variables, names.frame.references)
                case _:
                    raise Error(f"where must be a condition and nothing else, not '{text}'.")
            self._reject_integer_date_comparisons(Table(table.names, map(make_null_column, table.types)))

    def select(self, table: Table, columns: Sequence[str]) -> Table:
        """Return `columns` of the rows of `table` that match the condition."""
        query = n.Select(tuple(map(n.Name, columns)), n.Name(_TABLE_VARIABLE), self._conditions)
        return as_table(self._execute_query(query, table), "The rows")

    def delete(self, table: Table) -> None:
        """Delete the rows of `table` that match the condition."""
        if null_names := [name for name, value in self._variables.items() if is_null(value)]:
            raise Error(
                f"The variable '{null_names[0]}' is null, which is less than every value. Use isNull for nulls."
            )
        self._execute_query(n.Delete(n.Name(_TABLE_VARIABLE), where=self._conditions), table)

    def _execute_query(self, query: n.Query, table: Table) -> Value:
        with self._interpreter.activate():
            return self._scope.with_variable(_TABLE_VARIABLE, table).execute(query)

    def _reject_integer_date_comparisons(self, schema: Table) -> None:
        """Raise `ScriptError` if a temporal value is compared with an integer, given the column types in `schema`.

        A script reads 20240102 or 2024-01 as a count of the column's units, so every row could match.
        """
        for node in (
            child for condition in self._conditions for child in n.walk(condition, skip=(n.Query, n.Definition))
        ):
            try:
                types = [
                    get_value_type(Code(operand, self._scope).evaluate_on(schema))
                    for operand in _get_comparison_operands(node)
                ]
            except Error:  # The operand needs rows, or the query reports the error later.
                continue
            if any(type.is_temporal for type in types) and any(type.is_integral for type in types):
                hint = 'Write it as 2024.01.02 or "2024-01-02", or pass a date in variables.'
                raise ScriptError(f"A date or a time is compared with a number. {hint}", node.span)


def _get_comparison_operands(node: n.Node) -> Sequence[n.Node]:
    match node:
        case n.Binary(operator, left, right) if n.OPERATOR_LEVELS.get(operator) == n.COMPARISON_LEVEL:
            return left, right
        case n.Call(n.FunctionName(name), arguments) if name in _COMPARISON_FUNCTIONS:
            return arguments
    return ()


def _convert_variable(table: Table, name: str, value: Any) -> Value:
    if table.find_column_index(name) is not None:
        raise Error(f"In a condition, '{name}' is the table's column. Rename the variable.")
    try:
        return from_python(value)
    except Error as error:
        raise Error(f"The variable '{name}': {error}") from None
