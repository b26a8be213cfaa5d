"""Splits a text file into blocks of complete rows, and blocks into cells with Arrow's CSV parser.

Arrow is lenient with quotes, and would merge the lines between two unmatched ones, so a block's quoting is validated
first.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from jobdsl.errors import Error
from jobdsl.storage.files.arrow_buffers import AnyArray
from jobdsl.storage.files.source import MAX_LINE_BYTES, TextSource

# Replaces a multi-byte delimiter, because Arrow accepts only one byte.
_UNIT_SEPARATOR = "\x1f"
_MAX_SLOW_PATH_BYTES = 2**16
_HEADER_PADDING = ' \t\ufeff"'  # a concatenated file's byte order mark also prevents its first cell from being unquoted


class TextBlock(NamedTuple):
    """Complete rows in the standard CSV form that Arrow parses, and their offsets in the source."""

    start: int
    stop: int
    data: bytes


class Row(NamedTuple):
    """The trimmed cells of a row, and its zero-based line index in its block."""

    line: int
    cells: list[str]


class _UnclosedQuoteError(Exception):
    """The data ends inside quotes. The arguments are the offsets of the quote and of its row."""


@dataclass(frozen=True)
class Tokenizer:
    """Splits `source` into rows, and rows into cells at `delimiter`."""

    source: TextSource
    delimiter: str
    array_marker: str | None = None
    header: tuple[str, ...] = ()  # a later row with these cells is skipped

    @property
    def _separator(self) -> str:
        return self.delimiter if len(self.delimiter.encode()) == 1 else _UNIT_SEPARATOR

    def iter_blocks(self, start: int, size: int, stop: int | None = None) -> Iterator[TextBlock]:
        """Yield the rows between the offsets `start` and `stop`, in blocks of about `size` bytes."""
        stop = self.source.stop if stop is None else stop
        while start < stop:
            yield (block := self._read_block(start, min(size, stop - start - 1)))
            start = block.stop

    def parse_typed(self, block: TextBlock, types: Sequence[pa.DataType], column_count: int) -> list[AnyArray] | None:
        """Return the first `column_count` columns of `block` without empty rows, or None unless all rows match
        `types`.
        """
        try:
            columns = self._parse(block.data, types)
        except pa.ArrowInvalid:
            return None
        if any(column.null_count < len(column) for column in columns[column_count:]):
            return None
        if self._may_repeat_header(block, columns):
            return None
        is_empty = _find_empty_rows(columns)
        return [column if is_empty is None else column.filter(pc.invert(is_empty)) for column in columns[:column_count]]

    def parse_strings(self, block: TextBlock, width: int, column_count: int) -> list[AnyArray]:
        """Return the first `column_count` columns of `block` as strings.

        Rows normally have `width` cells. Raise `Error` if a row has too few, or if an extra cell is not empty.
        """
        if columns := self.parse_typed(block, [pa.string()] * width, column_count):
            return columns
        if len(block.data) > _MAX_SLOW_PATH_BYTES and (halves := self._split_block(block)):
            parts = zip(*(self.parse_strings(half, width, column_count) for half in halves), strict=True)
            return [pa.concat_arrays(list(part)) for part in parts]
        rows = [row for row in self.parse_rows(block) if not self.is_repeated_header(block, row)]
        for row in rows:
            if len(row.cells) < column_count or any(row.cells[column_count:]):
                raise Error(
                    f"{self.format_location(block, row)}: {len(row.cells)} fields where the table has {column_count}, "
                    f"in '{self.delimiter.join(row.cells)[:80]}'. Correct the line, or set skipRows for lines above "
                    "the table, skipFooter for lines below it, or delimiter."
                )
        return [pa.array([row.cells[index] for row in rows], pa.string()) for index in range(column_count)]

    def is_repeated_header(self, block: TextBlock, row: Row) -> bool:
        """Return whether `row` of `block` equals `header`. Raise `Error` if it has the names in another order."""
        if not self.header or row.cells[0].strip(_HEADER_PADDING) not in self.header:
            return False
        cells = tuple(cell.strip(_HEADER_PADDING) for cell in row.cells[: len(self.header)])
        if cells != self.header and sorted(cells) == sorted(self.header):
            raise Error(
                f"{self.format_location(block, row)}: the header is repeated with its columns in another order, "
                f"'{self.delimiter.join(cells)[:80]}'. Load each part of the file separately."
            )
        return cells == self.header

    def _may_repeat_header(self, block: TextBlock, columns: Sequence[AnyArray]) -> bool:
        """Return whether a row of `columns`, which are parsed from `block`, has only names from `header`."""
        if not self.header or any(pa.types.is_primitive(column.type) for column in columns):
            return False
        if max(self.header, key=len).encode() not in block.data:
            return False
        names = pa.array(self.header)
        is_candidate: Any = pa.scalar(True)
        for column in columns[: len(self.header)]:
            cells = pc.utf8_trim(column.cast(pa.string()), _HEADER_PADDING).fill_null("")
            is_candidate = pc.and_(is_candidate, pc.is_in(cells, names))
            if not is_candidate.true_count:
                return False
        return True

    def parse_rows(self, block: TextBlock) -> list[Row]:
        """Return the non-empty rows of `block`, which may differ in width. This is the slow path."""
        records: dict[int, list[tuple[int, bytes]]] = defaultdict(list)
        line = 0
        ending = self._separator.encode() + b"\n"

        def collect_row(record: csv.InvalidRow) -> Literal["skip"]:
            nonlocal line
            records[record.actual_columns].append((line, record.text.encode().replace(ending, b"\n")))
            line += record.text.count("\n") + 1
            return "skip"

        # Each line gets an extra field, so none matches the one-column schema and Arrow passes each to the handler.
        self._parse(b"".join(text + ending for text in block.data.splitlines()) or ending, [pa.string()], collect_row)
        rows = []
        for width, same_width_records in records.items():
            columns = self._parse(b"\n".join(text for _, text in same_width_records) + b"\n", [pa.string()] * width)[
                :-1
            ]
            for (line_index, _), *cells in zip(
                same_width_records, *(column.to_pylist() for column in columns), strict=True
            ):
                if any(cell is not None and not cell.isspace() for cell in cells):
                    rows.append(Row(line_index, [(cell or "").strip() for cell in cells]))
        return sorted(rows)

    def find_row_offset(self, block: TextBlock, row: Row) -> int:
        """Return the offset in the source at which `row` of `block` starts."""
        return block.start + sum(map(len, self.source.read(block.start, block.stop).splitlines(True)[: row.line]))

    def format_location(self, block: TextBlock, row: Row) -> str:
        """Return the file's path and the line number of `row`, for an error message."""
        return self.source.format_location(self.find_row_offset(block, row))

    def _split_block(self, block: TextBlock) -> list[TextBlock]:
        """Split `block` so that only rows near an irregular one take the slow path. Return [] for a single long row."""
        halves = list(self.iter_blocks(block.start, (block.stop - block.start) // 2, block.stop))
        return halves if len(halves) > 1 else []

    def _parse(
        self,
        data: bytes,
        types: Sequence[pa.DataType],
        on_invalid_row: Callable[[csv.InvalidRow], Literal["skip"]] | None = None,
    ) -> list[AnyArray]:
        names = [str(index) for index in range(len(types))]
        table = csv.read_csv(
            pa.BufferReader(data),
            csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            csv.ParseOptions(delimiter=self._separator, invalid_row_handler=on_invalid_row),
            csv.ConvertOptions(
                check_utf8=False,
                column_types=dict(zip(names, types, strict=True)),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,  # "" marks a row of nulls, while a line of only separators is skipped
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _read_block(self, start: int, size: int) -> TextBlock:
        data = self.source.read_lines(start, size)
        if self._separator == self.delimiter and not self.array_marker:
            if b'"' not in data:
                return TextBlock(start, start + len(data), data)
            if (complete_rows := _truncate_to_paired_quotes(data)) and self._has_standard_quoting(complete_rows):
                return TextBlock(start, start + len(complete_rows), complete_rows)
        while True:
            try:
                return TextBlock(start, start + len(data), self._normalize_quoting(start, data))
            except _UnclosedQuoteError as quote:
                opening, row_start = quote.args
                if start + len(data) == self.source.stop or len(data) - opening > MAX_LINE_BYTES:
                    raise Error(f"{self.source.format_location(start + opening)}: a quote is not closed.") from None
                # Truncate before the unclosed row if another row precedes it. Otherwise, read more.
                data = data[:row_start] if row_start else self.source.read_lines(start, 2 * len(data))

    def _has_standard_quoting(self, data: bytes) -> bool:
        ends = f"\\x{ord(self._separator):02x}\\r\\n"
        field = f'(?:"(?:[^"]|"")*"|[^"{ends}]*)'
        return pc.match_substring_regex(pa.array([data], pa.binary()), f"^(?:{field}[{ends}])*{field}$")[0].as_py()

    def _normalize_quoting(self, start: int, data: bytes) -> bytes:
        """Return `data` without spaces around quotes, with array markers as quotes, and with a one-byte delimiter."""
        delimiter = re.escape(self.delimiter)
        spaces = "" if " " in self.delimiter else " *+"
        array_pattern = "{}(?P<items>.*?){}".format(*map(re.escape, self.array_marker or "\n\n"))
        token = (
            rf'(?:\A|(?<=[\r\n])|(?<={delimiter})){spaces}(?:"(?P<text>(?:[^"]++|"")*+)(?P<closed>")?'
            rf"|{'' if self.array_marker else '(?!)'}{array_pattern}){spaces}(?P<ends>(?={delimiter}|[\r\n]|\Z))?"
            rf"|{delimiter}|(?P<line_end>\r\n?|\n)"
        )

        row_start = 0

        def normalize_token(match: re.Match[bytes]) -> bytes:
            nonlocal row_start
            if match["line_end"]:
                row_start = match.end()
                return match[0]
            if match["text"] is None:
                return self._separator.encode() if match["items"] is None else b'"%b"' % match["items"]
            if not match["closed"]:
                raise _UnclosedQuoteError(match.start(), row_start)
            if match["ends"] is None:
                raise Error(
                    f"{self.source.format_location(start + match.start())}: a quote is not closed at the field's end."
                )
            return b'"%b"' % match["text"]

        return re.sub(token.encode(), normalize_token, data)


def _truncate_to_paired_quotes(data: bytes) -> bytes:
    """Return the longest prefix of the lines in `data` that has an even number of quotes."""
    stop = len(data)
    quote_count = data.count(b'"')
    while quote_count % 2:
        line_start = data.rfind(b"\n", 0, data.rfind(b'"', 0, stop)) + 1
        quote_count -= data.count(b'"', line_start, stop)
        stop = line_start
    return data[:stop]


def _find_empty_rows(columns: Sequence[AnyArray]) -> AnyArray | None:
    """Return a mask of the rows that are blank in all `columns`, or None if there are no such rows."""
    if any(pa.types.is_primitive(column.type) and not column.null_count for column in columns):
        return None
    is_empty: Any = None
    is_blank: Any
    for column in columns:
        if isinstance(column, pa.DictionaryArray):
            is_blank = pc.ascii_is_space(column.dictionary).take(column.indices).fill_null(True)
        else:
            is_blank = pc.ascii_is_space(column).fill_null(True) if column.type == pa.string() else column.is_null()
        is_empty = is_blank if is_empty is None else pc.and_(is_empty, is_blank)
        if not is_empty.true_count:
            return None
    return is_empty
