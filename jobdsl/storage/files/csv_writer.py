"""Saving of tables as delimited text, with dates and times formatted as script literals."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobdsl.errors import Error
from jobdsl.storage.files.arrow_buffers import AnyArray, get_string_buffers, replace_string_data
from jobdsl.storage.files.compression import open_stream
from jobdsl.storage.files.dialect import SAMPLE_ROWS, sanitize_name
from jobdsl.storage.files.paths import parse_local_path, replace_atomically, translate_os_errors
from jobdsl.storage.files.source import TextSource
from jobdsl.storage.files.tokenizer import Tokenizer
from jobdsl.values import (
    ANY,
    CHAR,
    DATETIME,
    NANOTIMESTAMP,
    STRING,
    SYMBOL,
    TIMESTAMP,
    ArrayVector,
    Column,
    Table,
    Vector,
    cast,
    to_text,
)
from jobdsl.values.arrow_conversion import to_arrow
from jobdsl.values.column_matching import match_columns
from jobdsl.values.threads import map_parallel

BLOCK_ROWS = 250_000
_MAX_CONCURRENT_BLOCKS = 4


def save_text(batches: Iterable[Table], filename: str, delimiter: str, append: bool, header: bool, bom: bool) -> None:
    """Write the rows of `batches` to `filename`. Unless `append` is set, the file is replaced atomically."""
    path = parse_local_path(filename)
    with translate_os_errors(path):
        if append and path.is_file() and (source := TextSource(path, None)).stop:
            tables = iter(batches)
            first = next(tables)
            indices = _match_header(source, delimiter, first.names)
            ordered = (table.select(table.names[i] for i in indices) for table in itertools.chain([first], tables))
            with open_stream(path, "ab") as output:
                output.write(b"" if source.read(source.stop - 1, source.stop) in b"\r\n" else b"\n")
                _write_batches(ordered, output, delimiter, header=False)
            return
    with replace_atomically(path) as temp_path, open_stream(temp_path, "wb") as output:
        output.write("\ufeff".encode() if bom else b"")
        _write_batches(batches, output, delimiter, header)


def _match_header(source: TextSource, delimiter: str, names: list[str]) -> Sequence[int]:
    """Return the index in `names` for each column of `source`. A first row that has none of `names` is no header."""
    tokenizer = Tokenizer(source, delimiter)
    rows = (row for block in tokenizer.iter_blocks(source.start, 1) for row in tokenizer.parse_rows(block))
    try:
        # A title line has one cell.
        first_rows = (row.cells for row in itertools.islice(rows, SAMPLE_ROWS) if len(row.cells) > 1)
        header = [sanitize_name(cell) for cell in next(first_rows, [])]
    except Error as error:
        raise Error(f"Cannot append to a file whose first row cannot be read. {error}") from None
    names = list(map(sanitize_name, names))
    if {name.lower() for name in header}.isdisjoint(name.lower() for name in names):
        return range(len(names))
    return match_columns(header, names, f"Nothing was appended to {source.path}.")


def _write_batches(batches: Iterable[Table], output: BinaryIO | pa.NativeFile, delimiter: str, header: bool) -> None:
    for table in batches:
        if header:
            output.write(
                _format_lines(table.with_columns(Vector.from_items(STRING, [name]) for name in table.names), delimiter)
            )
            header = False
        blocks = [table.slice(start, start + BLOCK_ROWS) for start in range(0, len(table), BLOCK_ROWS)]
        for start in range(0, len(blocks), _MAX_CONCURRENT_BLOCKS):
            for lines in map_parallel(
                lambda block: _format_lines(block, delimiter), blocks[start : start + _MAX_CONCURRENT_BLOCKS]
            ):
                output.write(lines)


def _format_lines(table: Table, delimiter: str) -> pa.Buffer:
    cells = [_format_cells(column, delimiter) for column in table.columns]
    lines: Any = _join_strings(*cells, separator=delimiter)
    is_blank = pc.equal(pc.binary_length(lines), pa.scalar(len(delimiter.encode()) * (len(cells) - 1)))
    if is_blank.true_count:  # a row of nulls must be distinguishable from an empty line
        lines = pc.if_else(is_blank, _join_strings('""', lines), lines)
    lines = _join_strings(lines, "\n")
    return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]


def _join_strings(*parts: AnyArray | str, separator: str = "") -> AnyArray:
    strings: list[Any] = [
        pa.scalar(part, pa.large_string()) if isinstance(part, str) else part for part in (*parts, separator)
    ]
    return pc.binary_join_element_wise(*strings, null_handling="replace")


def _format_cells(column: Column, delimiter: str) -> AnyArray:
    if column.type is SYMBOL:
        encoded: Any = to_arrow(column)
        return _quote_strings(encoded.dictionary.cast(pa.large_string()), delimiter).take(encoded.indices)
    strings = _format_column(column)
    is_number_or_time = (column.type.is_numeric or column.type.is_temporal) and column.type is not CHAR
    return strings if is_number_or_time and delimiter in (",", ";", "\t", "|") else _quote_strings(strings, delimiter)


def _quote_strings(strings: AnyArray, delimiter: str) -> AnyArray:
    needs_quotes = pc.match_substring_regex(strings, f'["\r\n]|{re.escape(delimiter)}')
    if not needs_quotes.true_count:
        return strings
    return pc.if_else(needs_quotes, _join_strings('"', pc.replace_substring(strings, '"', '""'), '"'), strings)


def _format_column(column: Column) -> AnyArray:
    type = column.type
    if isinstance(column, ArrayVector):
        offsets: Any = column.offsets
        rows = pa.LargeListArray.from_arrays(offsets, _format_column(column.values).fill_null(""))
        joined: Any = pc.binary_join(rows, pa.scalar(",", pa.large_string()))
        return joined
    if type is ANY:
        return pa.array([to_text(item) for item in column], pa.large_string())
    if type is CHAR:
        literals = [f"'{chr(code)}'" if 32 <= code < 127 else str(code) for code in range(-128, 128)]
        return pa.array(literals, pa.large_string()).take(
            pc.add(to_arrow(column).cast(pa.int16()), pa.scalar(128, pa.int16()))
        )
    if type in (DATETIME, TIMESTAMP, NANOTIMESTAMP):
        strings = to_arrow(column).cast(pa.string())
        if pc.all(pc.match_substring_regex(strings, r"^\d{4}-"), min_count=0).as_py():
            offsets, data = get_string_buffers(strings)
            data = data.copy()
            value_offsets = offsets[:-1][np.diff(offsets) > 0]
            data[value_offsets + len("yyyy")] = data[value_offsets + len("yyyy.MM")] = ord(".")
            data[value_offsets + len("yyyy.MM.dd")] = ord("T")
            return replace_string_data(strings, data).cast(pa.large_string())
    matches_arrow_format = not type.is_temporal or type.name in ("SECOND", "TIME", "NANOTIME")
    return to_arrow(column if matches_arrow_format else cast(column, STRING)).cast(pa.large_string())
