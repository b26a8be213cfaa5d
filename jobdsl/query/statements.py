"""The entry points that execute each kind of SQL statement."""

from collections.abc import Callable
from typing import Any

from jobdsl.errors import Error
from jobdsl.query.column_names import has_implicit_columns
from jobdsl.query.evaluation import evaluate_constant
from jobdsl.query.execute import materialize_plan
from jobdsl.query.execute.dml import execute_delete, execute_insert, execute_update
from jobdsl.query.execute.pivots import execute_pivot_matrix
from jobdsl.query.plan.explain import explain_plan
from jobdsl.query.plan.nodes import Join, Pivot, Plan, Scan
from jobdsl.query.plan.optimizer import optimize_plan
from jobdsl.query.plan.select import plan_select
from jobdsl.query.plan.sources import plan_join_call, plan_scan
from jobdsl.query.scope import QueryScope
from jobdsl.query.subqueries import inline_common_table
from jobdsl.storage.tables.table import StoredTable
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values import (
    CONSTANTS,
    Dictionary,
    Table,
    Tuple,
    Value,
    as_column,
    concat,
    group_rows,
    make_null_column,
    pack_column,
    resolve_type,
)
from jobdsl.values.registry import get_builtin


def execute_statement(query: n.Query, scope: QueryScope) -> Value:
    """Execute the SQL statement `query` and return its result."""
    return _EXECUTORS[type(query)](query, scope)


def execute_select(query: n.Select, scope: QueryScope) -> Value:
    plan = plan_select(query, scope)
    if not query.map:  # `map` depends on the written order, in which its partitioned table is the first scan
        plan = optimize_plan(plan, scope)
    if any("EXPLAIN" in hint.upper() for hint in query.hints):
        return explain_plan(plan)
    first_scan = next(part for part in plan.walk() if isinstance(part, Scan))
    if query.map and isinstance(first_scan.table, StoredTable) and first_scan.table.definition.levels:
        return _map_partitions(query, plan, first_scan, scope)
    return _compute_result(query, plan, scope)


def _compute_result(query: n.Select, plan: Plan, scope: QueryScope) -> Value:
    if query.is_exec and isinstance(plan, Pivot):
        return execute_pivot_matrix(plan, scope)
    result = materialize_plan(plan, scope)
    if query.is_exec and len(result.schema.visible_slots) == 1:
        column = result.get_column(result.schema.visible_slots[0])
        return column.item(0) if result.is_scalar else column.copy()
    return result.as_table("").to_table()


def _map_partitions(query: n.Select, plan: Plan, first_scan: Scan, scope: QueryScope) -> Value:
    """Execute `plan` on each partition of the table of `first_scan`, and concatenate the results."""
    if query.pivot_by:
        raise Error("map cannot be used with pivot by, whose columns would differ between partitions.")
    if any(
        isinstance(part, Join) and first_scan in part.left.walk() and not part.can_stream_left for part in plan.walk()
    ):
        raise Error("map cannot be used with this join, which requires all rows of its left table.")
    results = []
    for rows in first_scan.table.iter_partitions(list(first_scan.layout), first_scan.hints):
        first_scan.table = rows
        results.append(_compute_result(query, plan, scope))
    tables = list(map(as_table, results))
    combined = tables[0].with_columns(map(concat, zip(*(table.columns for table in tables), strict=True)))
    return combined if isinstance(results[0], Table) else combined.columns[0]


def execute_join(
    function: str, tables: list[tuple[Table, str]], arguments: tuple[Value, ...], scope: QueryScope
) -> Table:
    """Execute the join built-in `function`, such as `ej`, outside a query. `tables` holds (table, name) pairs."""
    left, right = (plan_scan(*named_table) for named_table in tables)
    return materialize_plan(plan_join_call(function, left, right, *arguments), scope).to_table()


def as_table(result: Value) -> Table:
    return result if isinstance(result, Table) else Table(["value"], [as_column(result)])


def execute_union(query: n.Union, scope: QueryScope) -> Value:
    """Execute the union `query` in `scope`. The left query determines the column names and types."""
    left_result, right_result = evaluate_constant(query.left, scope), evaluate_constant(query.right, scope)
    left_table, right_table = as_table(left_result), as_table(right_result)
    if has_implicit_columns(query):
        right_table = left_table.align(right_table)
    combined = left_table.with_columns(
        map(concat, zip(left_table.columns, left_table.convert_columns(right_table.columns), strict=True))
    )
    if not query.keep_duplicates:
        combined = combined.take(group_rows(combined.columns).first)
    return combined if isinstance(left_result, Table) else combined.columns[0]


def execute_with(query: n.With, scope: QueryScope) -> Value:
    if not isinstance(nested := inline_common_table(query), n.With):
        return evaluate_constant(nested, scope)
    rows = as_table(evaluate_constant(query.table, scope))
    if query.columns and len(query.columns) != len(rows.names):
        raise Error(f"'{query.name}' has {len(query.columns)} names for {len(rows.names)} columns.")
    table = Table(query.columns or rows.names, rows.columns, query.name)
    return evaluate_constant(query.body, scope.with_variable(query.name, table))


def _evaluate_options(options: tuple[n.Keyword, ...], scope: QueryScope) -> dict[str, Value]:
    return {option.name: scope.evaluate(option.value) for option in options if option.name != "comment"}


def create_table(query: n.CreateTable, scope: QueryScope) -> Value:
    names = [column.name for column in query.columns]
    prototype = Table(names, [make_null_column(resolve_type(column.type)) for column in query.columns])
    if query.database is None:
        if query.partitioned_by or query.options:
            raise Error('Partitions and options require a stored table, such as "dfs://market"."bars".')
        return prototype
    arguments = [get_builtin("database")(scope.evaluate(query.database)), prototype, scope.evaluate(query.name)]
    if query.partitioned_by:
        arguments.append(
            pack_column(key.name if isinstance(key, n.Name) else unparse(key) for key in query.partitioned_by)
        )
    create = get_builtin("createPartitionedTable" if query.partitioned_by else "createDimensionTable")
    table = create(*arguments, **_evaluate_options(query.options, scope))
    columns = ((column.name, option) for column in query.columns for option in column.options)
    if comments := {name: scope.evaluate(option.value) for name, option in columns if option.name == "comment"}:
        get_builtin("setColumnComment")(table, Dictionary.from_fields(comments))
    for option in query.options:
        if option.name == "comment":
            get_builtin("setTableComment")(table, scope.evaluate(option.value))
    return table


def create_database(query: n.CreateDatabase, scope: QueryScope) -> None:
    database = get_builtin("database")
    if unknown := [scheme.name for scheme in query.schemes if scheme.name not in ("VALUE", "RANGE", "LIST", "HASH")]:
        raise Error(f"A database is partitioned by VALUE, RANGE, LIST or HASH, not {unknown[0]}.")
    levels = [(CONSTANTS[scheme.name], scope.evaluate(scheme.value)) for scheme in query.schemes]
    if len(levels) > 1:
        levels = [(CONSTANTS["COMPO"], Tuple([database("", *level) for level in levels]))]
    database(scope.evaluate(query.path), *(levels[0] if levels else ()), **_evaluate_options(query.options, scope))


_EXECUTORS: dict[type, Callable[[Any, QueryScope], Value]] = {
    n.Select: execute_select,
    n.Union: execute_union,
    n.With: execute_with,
    n.Update: execute_update,
    n.Delete: execute_delete,
    n.Insert: execute_insert,
    n.CreateTable: create_table,
    n.CreateDatabase: create_database,
}
