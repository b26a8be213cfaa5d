"""SQL built-ins. In a `from` clause the query engine executes the join itself, copying only the needed columns."""

from dataclasses import replace
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lang.metacode import Code
from jobdsl.lang.scope import Scope
from jobdsl.lazy import import_lazily
from jobdsl.syntax.nodes import Select
from jobdsl.values import Table, Value
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.query import statements
else:
    statements = import_lazily("jobdsl.query.statements")


def _execute_join(name: str, left: Table, right: Table, *options: Value) -> Table:
    tables = [(table, get_argument_label(index) or table.name) for index, table in enumerate((left, right))]
    return statements.execute_join(name, tables, options, Scope({}, {}))


def _register_filtered_join(name: str, help: str) -> None:
    @builtin(name, help=help)
    def join(
        left_table: Table,
        right_table: Table,
        matching_cols: Value,
        right_matching_cols: Value = None,
        left_filter: Value = None,
        right_filter: Value = None,
    ) -> Table:
        return _execute_join(
            name, left_table, right_table, matching_cols, right_matching_cols, left_filter, right_filter
        )


def _register_unfiltered_join(name: str, help: str) -> None:
    @builtin(name, help=help)
    def join(left_table: Table, right_table: Table, matching_cols: Value, right_matching_cols: Value = None) -> Table:
        return _execute_join(name, left_table, right_table, matching_cols, right_matching_cols)


def _register_window_join(name: str, help: str) -> None:
    @builtin(name, help=help)
    def join(
        left_table: Table,
        right_table: Table,
        window: Value,
        aggs: Value,
        matching_cols: Value,
        right_matching_cols: Value = None,
    ) -> Table:
        return _execute_join(name, left_table, right_table, window, aggs, matching_cols, right_matching_cols)


_register_filtered_join("ej", "Return the inner join of leftTable and rightTable on matchingCols.")
_register_filtered_join("sej", "Return the inner join, like `ej`, sorted by matchingCols.")
_register_filtered_join("lj", "Return each row of leftTable with every matching row of rightTable, or with nulls.")
_register_filtered_join("lsj", "Return each row of leftTable with the first matching row of rightTable, or with nulls.")
_register_unfiltered_join("fj", "Return the full outer join of leftTable and rightTable on matchingCols.")
_register_unfiltered_join("pj", "Return the pairs of rows in which leftTable's string starts with rightTable's.")
_register_unfiltered_join(
    "aj", "Return each row of leftTable with the last matching row of rightTable at or before its time."
)
_register_window_join(
    "wj", "Return each row of leftTable with aggs computed over the matching rows of rightTable in window."
)
_register_window_join("pwj", "Join like `wj`, but begin each window with the last row at or before its start.")


@builtin
def cj(x: Table, y: Table) -> Table:
    """Return the cross join: every row of X paired with every row of Y."""
    return _execute_join("cj", x, y)


@builtin
def interval(
    x: Value,
    duration: Value,
    fill: Value,
    step: Value = None,
    explicit_offset: Value = False,
    closed: Value = "left",
    label: Value = "left",
    origin: Value = "start_day",
) -> Value:
    """Group X into time windows of length duration, filling empty windows by fill. Valid only as a group by key."""
    raise Error("This function can be used only as a key of group by.")


@builtin(addition=True)
def explain(query: Value) -> Value:
    """Return the plan of a query such as <select * from t> as a string, with each operator above its inputs."""
    if not (isinstance(query, Code) and isinstance(query.node, Select)):
        raise make_argument_error(query, "query", "metacode of a query, such as <select * from t>")
    return query.scope.execute(replace(query.node, hints=(*query.node.hints, "HINT_EXPLAIN")))
