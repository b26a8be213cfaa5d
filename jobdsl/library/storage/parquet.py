"""Tables in Parquet files, as in DolphinDB's parquet plugin."""

import functools
from typing import TYPE_CHECKING

from jobdsl.lazy import import_lazily
from jobdsl.library.storage.loading import BatchSource, load_batches
from jobdsl.library.storage.sources import DataSource
from jobdsl.library.storage.text import iter_argument_batches
from jobdsl.storage.files.schemas import parse_schema_table
from jobdsl.values import Function, Table, Tuple, Value, Vector
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.storage.files import parquet
else:
    parquet = import_lazily("jobdsl.storage.files.parquet")


def _open_file(
    filename: str,
    schema: Table | None,
    columns: Vector | None = None,
    first_group: int = 0,
    group_count: int | None = None,
) -> parquet.ParquetFile:
    declared = None if schema is None else parse_schema_table(schema)
    return parquet.ParquetFile(
        filename, declared, None if columns is None else columns.data.tolist(), first_group, group_count or None
    )


@builtin("parquet::loadParquet")
def load_parquet(
    file_name: str,
    schema: Table | None = None,
    columns_to_load: Vector | None = None,
    start_row_group: int = 0,
    row_group_num: int | None = None,
) -> Table:
    """Load the Parquet file fileName as a table."""
    return _open_file(file_name, schema, columns_to_load, start_row_group, row_group_num).load()


@builtin("parquet::loadParquetEx")
def load_parquet_ex(
    db_handle: Value,
    table_name: str,
    partition_columns: list[str] | None = None,
    file_name: str = "",
    schema: Table | None = None,
    columns_to_load: Vector | None = None,
    start_row_group: int = 0,
    row_group_num: int | None = None,
    transform: Function | None = None,
) -> Table:
    """Append the Parquet file fileName to the stored table tableName in one commit, creating it if necessary."""

    def make_batch_source(existing: Table | None) -> BatchSource:
        file = _open_file(file_name, schema, columns_to_load, start_row_group, row_group_num)
        file.resolve_types(existing)
        return file.iter_batches

    return load_batches(db_handle, table_name, partition_columns, make_batch_source, transform, None)


@builtin("parquet::parquetDS")
def parquet_sources(file_name: str, schema: Table | None = None) -> Tuple:
    """Return a data source for mr for each row group of the Parquet file fileName."""
    file = _open_file(file_name, schema)
    file.resolve_types()
    return Tuple(
        [DataSource(f"{file_name}, row group {group}", functools.partial(file.load, [group])) for group in file.groups]
    )


@builtin("parquet::extractParquetSchema")
def extract_parquet_schema(file_name: str) -> Table:
    """Return the name and type of each column of the Parquet file fileName."""
    return parquet.ParquetFile(file_name).infer_schema()


@builtin("parquet::saveParquet")
def save_parquet(table: Value, file_name: str, compress_method: str = "snappy") -> None:
    """Save table, or the result of a query, as the Parquet file fileName."""
    parquet.save_parquet(iter_argument_batches(table, "table"), file_name, compress_method)
