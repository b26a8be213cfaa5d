"""Tables in text files."""

import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lang.metacode import Code
from jobdsl.lazy import import_lazily
from jobdsl.library.storage.loading import BatchSource, load_batches
from jobdsl.library.storage.sources import DataSource
from jobdsl.storage.files import schemas
from jobdsl.storage.tables.table import StoredTable
from jobdsl.values import Column, Function, Matrix, Pair, Table, Tuple, Value
from jobdsl.values.arguments import as_str, make_argument_error
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from jobdsl.storage.files import csv_reader, csv_writer
else:
    csv_reader = import_lazily("jobdsl.storage.files.csv_reader")
    csv_writer = import_lazily("jobdsl.storage.files.csv_writer")


def parse_array_marker(marker: Value) -> str | None:
    """Return `marker`, the argument arrayMarker as a string or a pair of characters, as a string."""
    if marker is None:
        return None
    return "".join(as_str(part, "arrayMarker") for part in (marker if isinstance(marker, Pair) else [marker]))


@builtin("loadText", "ploadText")
def load_text(
    filename: str,
    delimiter: str | None = None,
    schema: Table | None = None,
    skip_rows: int = 0,
    array_delimiter: str | None = None,
    contain_header: bool | None = None,
    array_marker: Value = None,
    skip_footer: int = 0,
    null_values: list[str] | None = None,
    encoding: str | None = None,
) -> Table:
    """Load the delimited text file filename as a table."""
    marker = parse_array_marker(array_marker)
    return csv_reader.TextFile(
        filename,
        delimiter,
        schema,
        skip_rows,
        array_delimiter,
        contain_header,
        marker,
        skip_footer,
        null_values,
        encoding,
    ).load()


@builtin
def load_text_ex(
    db_handle: Value,
    table_name: str,
    partition_columns: list[str] | None = None,
    filename: str = "",
    delimiter: str | None = None,
    schema: Table | None = None,
    skip_rows: int = 0,
    transform: Function | None = None,
    sort_columns: list[str] | None = None,
    atomic: bool = True,
    array_delimiter: str | None = None,
    contain_header: bool | None = None,
    array_marker: Value = None,
    skip_footer: int = 0,
    null_values: list[str] | None = None,
    encoding: str | None = None,
) -> Table:
    """Append the text file filename, of any size, to the stored table tableName in one commit, creating it if
    necessary.
    """

    def make_batch_source(existing: Table | None) -> BatchSource:
        columns = schema
        if existing is not None and schema is None:
            columns = schemas.build_schema_table(existing.names, existing.types)
        marker = parse_array_marker(array_marker)
        text_file = csv_reader.TextFile(
            filename,
            delimiter,
            columns,
            skip_rows,
            array_delimiter,
            contain_header,
            marker,
            skip_footer,
            null_values,
            encoding,
            is_exact=schema is None,
        )
        text_file.resolve_types()
        return text_file.iter_batches

    return load_batches(db_handle, table_name, partition_columns, make_batch_source, transform, sort_columns)


@builtin
def extract_text_schema(
    filename: str,
    delimiter: str | None = None,
    skip_rows: int = 0,
    contain_header: bool | None = None,
    skip_footer: int = 0,
    null_values: list[str] | None = None,
    encoding: str | None = None,
) -> Table:
    """Return the name and the type that loadText would infer for each column of the file filename."""
    return csv_reader.TextFile(
        filename, delimiter, None, skip_rows, None, contain_header, None, skip_footer, null_values, encoding
    ).infer_schema()


@builtin("textChunkDS")
def text_chunks(
    filename: str,
    chunk_size: int,
    delimiter: str | None = None,
    schema: Table | None = None,
    skip_rows: int = 0,
    array_delimiter: str | None = None,
    contain_header: bool | None = None,
    array_marker: Value = None,
    skip_footer: int = 0,
    null_values: list[str] | None = None,
    encoding: str | None = None,
) -> Tuple:
    """Return data sources for mr that each load about chunkSize MB of the text file filename."""
    if chunk_size < 1:
        raise Error(f"chunkSize must be positive, not {chunk_size}.")
    marker = parse_array_marker(array_marker)
    text_file = csv_reader.TextFile(
        filename,
        delimiter,
        schema,
        skip_rows,
        array_delimiter,
        contain_header,
        marker,
        skip_footer,
        null_values,
        encoding,
    )
    text_file.resolve_types()

    def make_source(start: int, stop: int) -> DataSource:
        return DataSource(f"{filename}, bytes {start} to {stop}", lambda: text_file.load_chunk(start, stop))

    return Tuple(
        list(itertools.starmap(make_source, itertools.pairwise(text_file.find_chunk_offsets(chunk_size * 2**20))))
    )


@builtin
def save_text(
    obj: Value, filename: str, delimiter: str = ",", append: bool = False, header: bool = True, bom: str = ""
) -> None:
    """Save obj, which is a table, a matrix, a vector or a query, as delimited text in filename."""
    if bom.strip().upper() not in ("", "UTF-8"):
        raise Error(f'bom must be "UTF-8" or empty, not {bom[:20]!r}.')
    if not delimiter or set(delimiter) & set('"\r\n'):
        raise Error(f"The delimiter cannot be empty, or contain a quote or a line break, but is {delimiter[:20]!r}.")
    if isinstance(obj, Matrix | Column):
        columns = obj.columns if isinstance(obj, Matrix) else [obj]
        obj = Table([f"col{index}" for index in range(len(columns))], columns)
        header = False
    csv_writer.save_text(iter_argument_batches(obj, "obj"), filename, delimiter, append, header, bool(bom.strip()))


def iter_argument_batches(source: Value, name: str) -> Iterator[Table]:
    """Return the rows of `source`, a table or a query, in batches. `name` is its parameter name in errors."""
    rows = source.evaluate() if isinstance(source, Code) else source
    if not isinstance(rows, Table):
        raise make_argument_error(rows, name, "a table or a query")
    return rows.scan() if isinstance(rows, StoredTable) else iter([rows.load()])
