"""The operators that need no groups, such as Scan, Union, Filter, Project, Distinct, Sort and Limit."""

import numpy as np

from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import Evaluator, filter_batch
from jobdsl.query.execute.sort import argsort_by_orderings
from jobdsl.query.execute.streams import (
    Stream,
    add_row_numbers,
    coalesce_batches,
    concat_batches,
    execute_plan,
    get_memory_limit,
    map_groups_in_order,
    materialize_plan,
    reduce_stream,
    sort_stream,
    try_materialize,
)
from jobdsl.query.expressions import is_ordinal
from jobdsl.query.plan import nodes as p
from jobdsl.query.projection import project_batch
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import INT, Column, Table, Vector, group_rows

_CHUNK_COLUMN_BYTES = 16 * 10**6  # approximate memory to read one column of one chunk
BATCH_ROWS = 2**26  # for an in-memory table; a stored table is batched by its files


@execute_plan.register
def execute_scan(plan: p.Scan, scope: QueryScope) -> Stream:
    def filter_chunk(chunk: Table) -> Table:
        return filter_batch(Batch.from_table(chunk, plan.name), plan.conditions, scope).to_table()

    if not plan.is_stored:
        rows = Batch.from_table(plan.table, plan.name)
        if plan.is_numbered:
            rows = rows.with_column(p.ROW_NUMBER, Vector(INT, np.arange(rows.size, dtype=np.int32)), plan.name)
        return (filter_batch(batch, plan.conditions, scope) for batch in split_batch(rows, BATCH_ROWS))
    if not (list(plan.layout) or plan.conditions):
        return split_batch(Batch.from_row_count(plan.table.count_rows()), 2**20)
    concurrent_reads = get_memory_limit() // (4 * _CHUNK_COLUMN_BYTES * max(len(plan.layout.schema.names), 1))
    chunks = plan.table.scan(list(plan.layout), plan.hints, filter_chunk, min(max(concurrent_reads, 1), 8))
    return (batch for chunk in chunks for batch in split_batch(Batch.from_table(chunk, plan.name), BATCH_ROWS))


def split_batch(batch: Batch, size: int) -> Stream:
    if batch.size <= size:
        return iter([batch])
    return (batch.slice(start, start + size) for start in range(0, batch.size, size))


@execute_plan.register
def execute_subquery(plan: p.Subquery, scope: QueryScope) -> Stream:
    return (batch.as_table(plan.name) for batch in execute_plan(plan.source, scope))


@execute_plan.register
def execute_number_rows(plan: p.NumberRows, scope: QueryScope) -> Stream:
    for batch in add_row_numbers(execute_plan(plan.source, scope), p.ROW_NUMBER):
        yield batch.select_columns(plan.layout.schema, range(len(batch.schema.names)))


@execute_plan.register
def execute_restore_columns(plan: p.RestoreColumns, scope: QueryScope) -> Stream:
    slots = list(map(plan.source.layout.get_slot, plan.source_names))
    return (batch.select_columns(plan.layout.schema, slots) for batch in execute_plan(plan.source, scope))


@execute_plan.register
def execute_union(plan: p.Union, scope: QueryScope) -> Stream:
    for batch in coalesce_batches(execute_plan(plan.left, scope), lambda: 1):
        yield batch.as_table("")
        prototype = batch.slice(0, 0).to_table()
    for batch in execute_plan(plan.right, scope):
        yield Batch.from_columns(prototype.names, prototype.convert_columns(batch.to_table().columns))


def _open_input(plan: p.Filter | p.Project, scope: QueryScope) -> Stream:
    return execute_plan(plan.source, scope) if plan.is_rowwise else iter([materialize_plan(plan.source, scope)])


@execute_plan.register
def execute_filter(plan: p.Filter, scope: QueryScope) -> Stream:
    return (filter_batch(batch, plan.conditions, scope) for batch in _open_input(plan, scope))


@execute_plan.register
def execute_project(plan: p.Project, scope: QueryScope) -> Stream:
    return (project_batch(plan.items, batch, scope) for batch in _open_input(plan, scope))


@execute_plan.register
def execute_distinct(plan: p.Distinct, scope: QueryScope) -> Stream:
    def drop_duplicates(batch: Batch) -> Batch:
        return batch.select_rows(group_rows(list(map(batch.get_column, batch.schema.visible_slots))).first)

    keys = p.Keys(list(map(n.Name, plan.layout)))
    return map_groups_in_order(
        reduce_stream(execute_plan(plan.source, scope), drop_duplicates), keys, drop_duplicates, scope
    )


@execute_plan.register
def execute_sort(plan: p.Sort, scope: QueryScope) -> Stream:
    def evaluate_key(node: n.Node, batch: Batch) -> Column:
        if not is_ordinal(node):
            return Evaluator(batch, scope).evaluate_column(node)
        slots = batch.schema.visible_slots
        if not 0 < node.value <= len(slots):
            raise Error(f"order by {node.value} is out of range for the {len(slots)} columns of the result.")
        return batch.get_column(slots[node.value - 1])

    def sort_batch(batch: Batch) -> Batch:
        return batch.take(
            argsort_by_orderings(
                [evaluate_key(ordering.key, batch) for ordering in plan.orderings], plan.orderings, plan.count
            )
        )

    stream = execute_plan(plan.source, scope)
    if not plan.is_rowwise:
        return iter([sort_batch(concat_batches(stream))])
    single_batch, stream = try_materialize(stream if plan.count is None else reduce_stream(stream, sort_batch))
    return sort_stream(stream, plan.orderings, scope) if single_batch is None else iter([sort_batch(single_batch)])


@execute_plan.register
def execute_limit(plan: p.Limit, scope: QueryScope) -> Stream:
    row_offset = 0
    for batch in execute_plan(plan.source, scope):
        is_within_limit = plan.start <= row_offset and row_offset + batch.size <= plan.stop
        yield batch if is_within_limit else batch.slice(max(plan.start - row_offset, 0), plan.stop - row_offset)
        if (row_offset := row_offset + batch.size) >= plan.stop:
            return
