"""Atomic loading of external rows into a table, in batches."""

import contextlib
import itertools
from collections.abc import Callable, Generator, Iterator

from jobdsl.library.storage.databases import build_table_definition, resolve_database
from jobdsl.storage.tables.database import Database
from jobdsl.storage.tables.table import StoredTable
from jobdsl.values import LONG, Function, Table, Type, Value
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.lossless_conversion import convert_column_losslessly

# Each call restarts the batches, because a conflicting commit is retried. There is at least one batch.
BatchSource = Callable[[], Generator[Table]]


def apply_transform(rows: Table, transform: Function | None) -> Table:
    """Return `transform(rows)`, or `rows` if `transform` is None. Raise `Error` if the result is not a table."""
    result = rows if transform is None else transform(rows)
    if not isinstance(result, Table):
        raise make_argument_error(result, "The result of transform", "a table")
    return result.load()


def append_batches(table: Table, batch_source: BatchSource, transform: Function | None) -> None:
    """Append all batches of `batch_source` to `table`, or none if one fails."""
    if isinstance(table, StoredTable):
        _commit_batches(table, iter(lambda: _iter_transformed(batch_source, transform), None))
    else:
        table.append(_convert_losslessly(_concat_batches(batch_source, transform), table))


def load_batches(
    database: Value,
    name: str,
    partition_columns: list[str] | None,
    make_batch_source: Callable[[Table | None], BatchSource],
    transform: Function | None,
    sort_columns: list[str] | None,
    keep_duplicates: int = 0,
) -> Table:
    """Append to the table `name` of `database`, creating it if necessary.

    `make_batch_source` receives the existing table whose columns the batches must match, or None.
    """
    parent = resolve_database(database) if database != "" else Database("")
    if not parent.directory:
        return _concat_batches(make_batch_source(None), transform)
    table = parent.open_table(name) if parent.has_table(name) else None
    batch_source = make_batch_source(None if transform else table)
    if table is not None:
        append_batches(table, batch_source, transform)
        return table
    with contextlib.closing(_iter_transformed(batch_source, transform)) as first_attempt:
        model = next(first_attempt)
        definition = build_table_definition(parent, model, partition_columns or [], sort_columns, keep_duplicates)
        table = parent.create_table(model, name, definition, may_exist=True)
        retries = iter(lambda: _iter_transformed(batch_source, transform), None)
        _commit_batches(table, itertools.chain([itertools.chain([model], first_attempt)], retries))
    return table


def _commit_batches(table: StoredTable, attempts: Iterator[Iterator[Table]]) -> None:
    table.run_transaction(
        lambda transaction: [
            table.append_in_transaction(transaction, _convert_losslessly(rows, table)) for rows in next(attempts)
        ]
    )


def _iter_transformed(batch_source: BatchSource, transform: Function | None) -> Generator[Table]:
    with contextlib.closing(batch_source()) as batches:
        for rows in batches:
            yield apply_transform(rows, transform)


def _concat_batches(batch_source: BatchSource, transform: Function | None) -> Table:
    result, *rest = _iter_transformed(batch_source, transform)
    for rows in rest:
        result.append(_convert_losslessly(rows, result))
    return result


def _convert_losslessly(rows: Table, table: Table) -> Table:
    """Align `rows` with `table`. Raise `Error` where a script's append would round a number or truncate a time."""
    rows = table.align(rows)
    parts = zip(table.names, rows.columns, table.types, strict=True)
    return rows.with_columns(
        convert_column_losslessly(name, column, type) if _may_lose_digits(column.type, type) else column
        for name, column, type in parts
    )


def _may_lose_digits(source: Type, target: Type) -> bool:
    are_temporal = source.is_temporal and target.is_temporal
    return target.is_integral or are_temporal or (source is LONG and target.is_floating)
