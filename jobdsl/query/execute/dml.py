"""`update`, `delete` and `insert into`."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.column_names import derive_column_name
from jobdsl.query.evaluation import Evaluator, broadcast_to_column, evaluate_constant, evaluate_table, fold_constants
from jobdsl.query.execute.streams import materialize_plan
from jobdsl.query.execute.windows import ContextGroups
from jobdsl.query.expressions import has_column_references, strip_alias
from jobdsl.query.group_evaluation import GroupEvaluator
from jobdsl.query.inlining import inline_functions
from jobdsl.query.plan.nodes import ROW_NUMBER, Filter, Join, Plan, Scan
from jobdsl.query.plan.sources import SourcePlanner
from jobdsl.query.scope import QueryScope
from jobdsl.storage.tables.table import StoredTable
from jobdsl.syntax import nodes as n
from jobdsl.syntax.printer import unparse
from jobdsl.values import (
    Column,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    as_column,
    as_vector,
    concat,
    make_null_column,
)
from jobdsl.values.casts import convert_column
from jobdsl.values.context import get_context

# Takes a table, its rows that the statement selects, and the name of their row number column. Returns the new table, or
# None if it is unchanged.
Change = Callable[[Table, Batch, str], Table | None]


def _apply_change(query: n.Update | n.Delete, change: Change, scope: QueryScope) -> None:
    """Apply `change` to the target of `query`. A stored table is rewritten per partition, in a single commit."""
    sources = SourcePlanner(query, scope)
    plan = sources.apply_where(sources.plan_source(query.source or query.table, None))
    target = _find_target_scan(query, plan, scope)
    table = target.table
    target.is_numbered = True
    matched_counts: list[int] = []

    def rewrite_partition(part: Table) -> Table | None:
        target.table = part
        rows = materialize_plan(plan, scope)
        matched_counts.append(rows.size)
        return change(part, rows, f"{target.name}.{ROW_NUMBER}".lstrip("."))

    if isinstance(table, StoredTable):
        _check_partitions_are_independent(query, plan, target, scope)
        table.rewrite(rewrite_partition, target.hints)
    elif (result := rewrite_partition(table)) is not None:
        table.replace_contents(result)
    get_context().matched_rows = sum(matched_counts)


def _find_target_scan(query: n.Update | n.Delete, plan: Plan, scope: QueryScope) -> Scan:
    """Return the scan in `plan` of the table that `query` modifies."""
    scans = [part for part in plan.walk() if isinstance(part, Scan)]
    if query.source is None and len(scans) == 1:
        return scans[0]
    scans_by_name = [scan for scan in scans if scan.name == derive_column_name(query.table)]
    table = None if scans_by_name else evaluate_table(strip_alias(query.table), scope)
    if matches := scans_by_name or [scan for scan in scans if scan.table is table]:
        return matches[0]
    raise Error(f"The from clause must include {unparse(query.table)}, the table to be changed.")


def _check_partitions_are_independent(query: n.Update | n.Delete, plan: Plan, target: Scan, scope: QueryScope) -> None:
    """Raise `Error` if an aggregate, window or join in `query` would silently see only one partition's rows."""
    table, layout = target.table, plan.layout
    columns = table.definition.partition_columns
    if query.map or not columns:
        return
    for part in plan.walk():
        if isinstance(part, Join) and (part.has_time_key or part.kind == "left semi") and target in part.right.walk():
            raise Error(
                f"{table.label} is changed partition by partition, so it cannot be the right table of a join that "
                "selects only the first, the latest or a window of the matching rows."
            )
        if isinstance(part, Filter) and not part.is_rowwise:
            raise Error(
                f"{table.label} is changed partition by partition, so a condition must depend on one row only: "
                f"{unparse(part.conditions[0])}. Add map to evaluate it per partition."
            )
    if isinstance(query, n.Delete):
        return
    key_slots = {layout.find_slot(strip_alias(key)) for key in query.context_by}
    if all(layout.get_slot(column) in key_slots for column in columns):
        return
    for assignment in query.assignments:
        if query.having or not _is_rowwise(assignment.value, layout, scope):
            raise Error(
                f"{table.label} is changed partition by partition, so {unparse(query.having or assignment.value)} "
                f"needs context by {', '.join(columns)}. Add map to evaluate it per partition."
            )


def _is_rowwise(node: n.Node, layout: Batch, scope: QueryScope) -> bool:
    """Return whether `node` is rowwise or constant. A constant vector may fill each cell of an array vector."""
    return not has_column_references(node, layout) or fold_constants(node, layout, scope).is_rowwise


def execute_update(query: n.Update, scope: QueryScope) -> None:
    if (query.csort or query.having) and not query.context_by:
        raise Error("csort and having require a context by clause.")
    query = replace(
        query,
        assignments=tuple(
            replace(assignment, value=inline_functions(assignment.value, scope)) for assignment in query.assignments
        ),
    )

    def update_rows(table: Table, batch: Batch, row_number: str) -> Table | None:
        rows = as_vector(batch.get(row_number)).data
        columns, selected_indices = _evaluate_assignments(query, batch, scope)
        if selected_indices is not None:
            rows = rows.take(selected_indices)
        covers_all_rows = len(rows) == len(table) and bool((rows[1:] > rows[:-1]).all()) and not (rows < 0).any()
        if not len(rows) and all(
            table.find_column_index(assignment.name) is not None for assignment in query.assignments
        ):
            return None
        result = Table(table.names, table.columns)
        for assignment, column in zip(query.assignments, columns, strict=True):
            name = (
                assignment.name.rpartition(".")[2]
                if table.find_column_index(assignment.name) is None
                else assignment.name
            )
            if name.lower() in map(str.lower, table.keys):
                raise Error(f"The key column '{name}' cannot be updated.")
            result.set_column(name, _overwrite_column(result, name, column, None if covers_all_rows else rows))
        return result

    _apply_change(query, update_rows, scope)


def _evaluate_assignments(query: n.Update, batch: Batch, scope: QueryScope) -> tuple[list[Column], np.ndarray | None]:
    """Return the new column values, and the indices of their rows in `batch` (None for all rows).

    Each assignment sees the old values of existing columns, and any new columns assigned before it.
    """
    columns = []
    if not query.context_by:
        evaluator = Evaluator(batch, scope)
        for name, node in ((assignment.name, assignment.value) for assignment in query.assignments):
            value = evaluator.aliases[name.lower()] = evaluator.evaluate(node)
            slot = batch.find_slot(n.Name(name))
            fills_cells = isinstance(value, Vector) and slot is not None and batch.get_column(slot).type.element
            columns.append(broadcast_to_column(Tuple([value] * batch.size) if fills_cells else value, batch.size, node))
        return columns, None
    contexts = ContextGroups(batch, list(map(strip_alias, query.context_by)), query.csort, scope)
    selected_indices = contexts.select_indices(query.having)
    columns = [
        contexts.restore_order(column, selected_indices)
        for column in _evaluate_grouped_assignments(query, contexts.evaluator)
    ]
    return columns, None if selected_indices is None else np.sort(contexts.original_rows.take(selected_indices))


def _evaluate_grouped_assignments(query: n.Update, evaluator: GroupEvaluator) -> list[Column]:
    columns = []
    for assignment in query.assignments:
        result = evaluator.aliases[assignment.name.lower()] = evaluator.evaluate(assignment.value)
        columns.append(evaluator.to_row_column(result, assignment.value))
    return columns


def _overwrite_column(table: Table, name: str, values: Column, rows: np.ndarray | None) -> Column:
    """Return the column `name` of `table` with `values` written at `rows`, or at all rows if that is None.

    An existing column keeps its type. A negative index marks a padding row of an outer join and is skipped.
    """
    column_index = table.find_column_index(name)
    column = make_null_column(values.type, len(table)) if column_index is None else table.columns[column_index].copy()
    values = convert_column(name, values, column.type)
    if rows is None:
        return values
    valid_indices = np.flatnonzero(rows >= 0)
    column.put(rows.take(valid_indices), values.take(valid_indices))
    return column


def execute_delete(query: n.Delete, scope: QueryScope) -> None:
    def delete_rows(table: Table, batch: Batch, row_number: str) -> Table | None:
        if not batch.size:
            return None
        rows = as_vector(batch.get(row_number)).data
        mask = np.ones(len(table), bool)
        mask[rows[rows >= 0]] = False
        return table.filter(mask)

    _apply_change(query, delete_rows, scope)


def execute_insert(query: n.Insert, scope: QueryScope) -> None:
    table = evaluate_table(query.table, scope)
    names, types = table.names, table.types
    column_indices = [table.get_column_index(name) for name in query.columns] or list(range(len(names)))
    if len(set(column_indices)) < len(column_indices):
        raise Error(f"insert into has a duplicate column name in ({', '.join(query.columns)}).")

    def align(source: Table) -> Table:
        return source if query.columns else table.align(source)

    if query.query is None:
        rows = [[evaluate_constant(item, scope) for item in row.items] for row in query.rows]
        rows = [[align(row[0])] if len(row) == 1 and isinstance(row[0], Table) else row for row in rows]
        parts = [
            _convert_values(row, {names[column_index]: types[column_index] for column_index in column_indices})
            for row in rows
        ]
        input_columns = parts[0] if len(parts) == 1 else [concat(chunks) for chunks in zip(*parts, strict=True)]
    else:
        input_columns = align(evaluate_table(query.query, scope)).columns
        _check_value_count(len(input_columns), len(column_indices))
    columns = dict(zip(column_indices, input_columns, strict=True))
    size = len(input_columns[0])
    get_context().matched_rows = table.append(
        Table(
            names,
            [
                columns[column_index] if column_index in columns else make_null_column(type, size)
                for column_index, type in enumerate(types)
            ],
        )
    )


def _check_value_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise Error(f"insert into expected {expected} values, one per column, but got {actual}.")


def _convert_values(values: Sequence[Value], types: dict[str, Type]) -> list[Column]:
    """Convert one row of `values` to columns of `types`.

    Scalars are broadcast to the length of the vectors. A vector for an array vector column is one cell.
    """
    if len(values) == 1 < len(types) and isinstance(values[0], Tuple | Table):
        values = list(values[0].columns if isinstance(values[0], Table) else values[0])
    _check_value_count(len(values), len(types))
    values = [
        Tuple([value]) if type.element and isinstance(value, Vector) else value
        for value, type in zip(values, types.values(), strict=True)
    ]
    size = max((len(value) for value in values if isinstance(value, Column)), default=1)
    return [
        convert_column(name, as_column(value, size), types[name]) for value, name in zip(values, types, strict=True)
    ]
