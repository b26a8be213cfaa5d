"""Data sources for `mr`, including those that are built from queries."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lang.metacode import Code
from jobdsl.lazy import import_lazily
from jobdsl.storage.tables.partitions import Key, format_partition_path
from jobdsl.syntax import nodes as n
from jobdsl.values import Function, Handle, Table, Tuple, Value, as_vector, to_text
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.registry import builtin
from jobdsl.values.types import PARTITION_KINDS

if TYPE_CHECKING:
    from jobdsl.query import partitioned
else:
    partitioned = import_lazily("jobdsl.query.partitioned")


class DataSource(Handle):
    """A unit of data that `load` reads on demand."""

    type_name = "DATASOURCE"

    def __init__(self, description: str, load: Callable[[], Value]) -> None:
        self.description = description
        self.load = load

    def to_string(self) -> str:
        return f"DataSource< {self.description} >"


@builtin("sqlDS")
def sql_sources(sql_obj: Value, force_partition: bool = False) -> Tuple:
    """Return a data source for mr for each partition that the query sqlObj reads."""
    code = _require_select(sql_obj, "sqlObj")
    query = partitioned.PartitionQuery(code)
    if query.table is None or not query.table.definition.levels:
        return Tuple([_make_query_source(code)])
    if not (force_partition or query.is_splittable):
        raise Error(
            "The query sorts, limits or groups across partitions. To run it on each anyway, use forcePartition."
        )
    levels = query.table.definition.levels

    def make_source(key: Key) -> DataSource:
        return DataSource(
            f"{code.to_string()[2:-2]} [partition = {format_partition_path(levels, key)}]",
            lambda: query.execute_partition(key),
        )

    return Tuple([make_source(key) for key in query.list_partitions()])


@builtin("loadTableBySQL")
def load_table_by_sql(sql: Value) -> Table:
    """Return the rows that the query sql selects, in memory."""
    rows = _require_select(sql, "sql").evaluate()
    if not isinstance(rows, Table):
        raise make_argument_error(rows, "The result of sql", "a table")
    return rows.load()


@builtin("repartitionDS")
def repartition_sources(
    query: Value,
    column: str = "",
    partition_type: int | None = None,
    partition_scheme: Value = None,
    local: bool = True,
) -> Tuple:
    """Return data sources that each run query on one value or range of column, or one source for each of a tuple of
    queries.
    """
    if isinstance(query, Tuple):
        if column or partition_type is not None or partition_scheme is not None:
            raise Error("column, partitionType and partitionScheme must be omitted with a tuple of queries.")
        return Tuple([_make_query_source(_require_select(element, "query")) for element in query])
    code = _require_select(query, "query")
    if not column:
        raise Error("column is required: it names the column by which the query is split.")
    if partition_type is None and partition_scheme is None:
        return Tuple([*_split_by_partitions(code, column)])
    if partition_scheme is None or partition_type not in (PARTITION_KINDS["VALUE"], PARTITION_KINDS["RANGE"]):
        raise Error("partitionType must be VALUE or RANGE, with a partitionScheme.")
    scheme = as_vector(partition_scheme)
    if partition_type == PARTITION_KINDS["VALUE"]:
        return Tuple([_make_filtered_source(code, column, ("==", value)) for value in scheme])
    if len(scheme) < 2 or not np.all(scheme.data[:-1] < scheme.data[1:]):
        raise Error(
            f"With RANGE, partitionScheme must have at least two bounds, in ascending order, not {to_text(scheme):.60}."
        )
    return Tuple(
        [_make_filtered_source(code, column, (">=", low), ("<", high)) for low, high in itertools.pairwise(scheme)]
    )


@builtin("transDS!")
def transform_sources(ds: Value, trans_func: Function) -> Value:
    """Make the data source ds, or each of a tuple of them, apply transFunc to its rows."""
    for source in as_data_sources(ds):
        source.load = functools.partial(lambda load: trans_func(load()), source.load)
    return ds


def as_data_sources(ds: Value) -> list[DataSource]:
    """Return the argument `ds`, one data source or a tuple of them, as a list. Raise `Error` for anything else."""
    items = list(ds) if isinstance(ds, Tuple) else [ds]
    sources = [item for item in items if isinstance(item, DataSource)]
    if len(sources) < len(items):
        raise make_argument_error(ds, "ds", "data sources, from sqlDS, repartitionDS or textChunkDS")
    return sources


def _require_select(code: Value, name: str) -> Code:
    if not (isinstance(code, Code) and isinstance(code.node, n.Select)):
        raise make_argument_error(code, name, "a query in angle brackets, such as <select * from t>")
    return code


def _make_query_source(code: Code) -> DataSource:
    return DataSource(code.to_string()[2:-2], code.evaluate)


def _make_filtered_source(code: Code, column: str, *comparisons: tuple[str, Value]) -> DataSource:
    conditions = [
        n.Binary(operator, n.Name(column), n.Constant(to_text(value), value)) for operator, value in comparisons
    ]
    assert isinstance(code.node, n.Select)
    return _make_query_source(Code(dataclasses.replace(code.node, where=(*conditions, *code.node.where)), code.scope))


def _split_by_partitions(code: Code, column: str) -> list[DataSource]:
    query = partitioned.PartitionQuery(code)
    names = [name.lower() for name in query.table.definition.partition_columns] if query.table is not None else []
    if column.lower() not in names:
        raise Error(f"'{column}' is not a partition column, so partitionType and partitionScheme are required.")
    index = names.index(column.lower())
    level = query.table.definition.levels[index]
    if level.kind == "HASH":
        raise Error(f"'{column}' is partitioned by HASH, so partitionType and partitionScheme are required.")
    keys = sorted({key[index] for key in query.list_partitions()})
    column_type = query.table.types[query.table.get_column_index(column)]
    return [_make_filtered_source(code, column, *level.build_comparisons(key, column_type)) for key in keys]
