"""Loading of delimited text files, with validation of every value of every column."""

import itertools
import re
import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from jobdsl.errors import Error
from jobdsl.storage.files.arrow_buffers import AnyArray
from jobdsl.storage.files.columns import ColumnChunk, TextColumn, create_text_columns
from jobdsl.storage.files.dialect import detect_layout
from jobdsl.storage.files.paths import require_file, translate_os_errors
from jobdsl.storage.files.schemas import build_schema_table
from jobdsl.storage.files.source import TextSource
from jobdsl.storage.files.tokenizer import TextBlock
from jobdsl.storage.files.type_inference import MAJORITY_FRACTION, SHORT_YEAR_PARSER
from jobdsl.values import Table
from jobdsl.values.context import get_context
from jobdsl.values.lossless_conversion import warn_about_timezones
from jobdsl.values.threads import map_parallel

BLOCK_BYTES = 2**23
_MIN_BLOCK_BYTES = 2**19
_BLOCKS_PER_BATCH = 8
_MAX_PASSES = 12
_TOTALS_LABELS = ("total", "totals", "grand total", "合计", "总计")


class TextFile:
    """A text file that loads as one table or in batches. The arguments are those of loadText.

    With `is_exact`, `schema` comes from an existing table, not from the user, so its types must not change a value.
    """

    def __init__(
        self,
        filename: str,
        delimiter: str | None = None,
        schema: Table | None = None,
        skip_rows: int = 0,
        array_delimiter: str | None = None,
        contain_header: bool | None = None,
        array_marker: str | None = None,
        skip_footer: int = 0,
        null_values: Sequence[str] | None = None,
        encoding: str | None = None,
        is_exact: bool = False,
    ) -> None:
        for name, count in (("skipRows", skip_rows), ("skipFooter", skip_footer)):
            if count < 0:
                raise Error(f"{name} cannot be negative, but is {count}.")
        if delimiter and re.search('["\r\n\0]', delimiter):
            raise Error(f"The delimiter cannot contain a quote, a line break or NUL, but is {delimiter[:20]!r}.")
        if array_marker is not None and len(array_marker) != 2:
            raise Error(f'arrayMarker must be two characters, such as "[]", not {array_marker[:20]!r}.')
        self._path = require_file(filename)
        with translate_os_errors(self._path):
            source = TextSource(self._path, encoding)
            source.skip_lines(skip_rows)
            source.skip_last_lines(skip_footer)
            self._layout = detect_layout(source, delimiter or None, contain_header, array_marker)
        self._tokenizer = self._layout.tokenizer
        self._fields = create_text_columns(
            self._layout, schema, array_delimiter, tuple(map(str.strip, null_values or ())), is_exact
        )
        self._has_schema = schema is not None

    def load(self) -> Table:
        """Return all rows as one table."""
        return self._build_table(self.resolve_types(keep_values=True))

    def infer_schema(self) -> Table:
        """Return the schema inferred from the entire file. Invalid values are ignored here, and reported by `load`."""
        self._infer_types(keep_values=False, ignore_invalid=True)
        return build_schema_table((field.name for field in self._fields), (field.type for field in self._fields))

    def resolve_types(self, keep_values: bool = False) -> list[list[ColumnChunk]]:
        """Parse the file until each column's parser accepts all its values, and return each column's chunks.

        The chunks contain values only with `keep_values`. Raise `Error` for an invalid or ambiguous value.
        """
        self._reject_ambiguities([field for field in self._fields if field.parser == SHORT_YEAR_PARSER])
        blocks = self._infer_types(keep_values, ignore_invalid=False)
        self._reject_ambiguities(self._fields)
        self._reject_totals_row()
        for field in self._fields:
            warn_about_timezones(field.name, field.zones)
        return blocks

    def iter_batches(self) -> Generator[Table]:
        """Yield at least one batch of bounded size. `resolve_types` must have been called."""
        if self._layout.start == self._tokenizer.source.stop:
            yield self._build_table([])
        blocks = self._iter_blocks()
        for first in blocks:
            yield self._load_blocks(itertools.chain([first], itertools.islice(blocks, _BLOCKS_PER_BATCH - 1)))

    def find_chunk_offsets(self, size: int) -> list[int]:
        """Return the offsets that split the rows into chunks of about `size` bytes."""
        offsets = [self._layout.start]
        for block in self._tokenizer.iter_blocks(self._layout.start, _MIN_BLOCK_BYTES):
            if block.stop - offsets[-1] >= size or block.stop == self._tokenizer.source.stop:
                offsets.append(block.stop)
        return offsets

    def load_chunk(self, start: int, stop: int) -> Table:
        """Return the rows between the offsets `start` and `stop`. `resolve_types` must have been called."""
        return self._load_blocks(self._tokenizer.iter_blocks(start, BLOCK_BYTES, stop))

    def _iter_blocks(self) -> Iterator[TextBlock]:
        # Each block has a fixed cost, and each thread should get several.
        size = max(self._tokenizer.source.stop // (4 * get_context().parallelism) + 1, _MIN_BLOCK_BYTES)
        return self._tokenizer.iter_blocks(self._layout.start, min(size, BLOCK_BYTES))

    def _read_strings(self, block: TextBlock) -> list[AnyArray]:
        return self._tokenizer.parse_strings(block, self._layout.width, len(self._layout.names))

    def _parse_block(
        self, block: TextBlock, fields: Sequence[TextColumn], types: list[pa.DataType]
    ) -> list[ColumnChunk]:
        if columns := self._tokenizer.parse_typed(block, types, len(self._layout.names)):
            chunks = [field.parse_typed(columns[field.index]) for field in fields]
            if all(chunks):
                return list(filter(None, chunks))
        types[:] = [pa.string()] * len(types)  # later blocks are likely to be as irregular
        columns = self._read_strings(block)
        return [field.parse(columns[field.index]) for field in fields]

    def _parse_blocks(
        self, blocks: Iterable[TextBlock], fields: Sequence[TextColumn], keep_values: bool
    ) -> list[list[ColumnChunk]]:
        """Return a chunk of each of `fields` for each of `blocks`. Each thread takes the next block when it is idle."""
        remaining = enumerate(blocks)
        lock = threading.Lock()
        parsed_blocks: dict[int, list[ColumnChunk]] = {}
        requested_types = {field.index: field.parsed_type for field in fields}
        types = [requested_types.get(index, pa.string()) for index in range(self._layout.width)]
        if len(requested_types) < len(fields):  # a schema loads one column twice
            types = [pa.string()] * len(types)

        def take_next_block() -> tuple[int, TextBlock] | None:
            with lock:
                return next(remaining, None)

        def process_blocks(_: int) -> None:
            for block_index, block in iter(take_next_block, None):
                chunks = self._parse_block(block, fields, types)
                if not keep_values:
                    chunks = [chunk._replace(values=pa.nulls(0), lengths=None) for chunk in chunks]
                parsed_blocks[block_index] = chunks

        with translate_os_errors(self._path):
            map_parallel(
                process_blocks,
                range(get_context().parallelism),
                use_threads=self._tokenizer.source.stop > _MIN_BLOCK_BYTES,
            )
        return [parsed_blocks[block_index] for block_index in range(len(parsed_blocks))]

    def _infer_types(self, keep_values: bool, ignore_invalid: bool) -> list[list[ColumnChunk]]:
        """Return the chunks of each column. A column is parsed again whenever an invalid value changes its parser.

        Raise for a value that stays invalid, unless `ignore_invalid`.
        """
        columns: list[list[ColumnChunk]] = [[] for _ in self._fields]
        pending = list(range(len(self._fields)))
        for pass_count in itertools.count():
            if not pending:
                break
            blocks = self._parse_blocks(
                self._iter_blocks(), [self._fields[field_index] for field_index in pending], keep_values
            )
            for pending_index, field_index in enumerate(list(pending)):
                field = self._fields[field_index]
                columns[field_index] = [chunks[pending_index] for chunks in blocks]
                invalid_value = next(
                    (chunk.first_invalid_value for chunk in columns[field_index] if chunk.invalid_count), None
                )
                invalid_count = sum(chunk.invalid_count for chunk in columns[field_index])
                value_count = sum(chunk.value_count for chunk in columns[field_index])
                is_rare = invalid_count <= max(1, (1 - MAJORITY_FRACTION) * value_count)
                if invalid_value is None or pass_count == _MAX_PASSES or not field.reinfer_type(invalid_value, is_rare):
                    pending.remove(field_index)
                    if invalid_value is not None and not ignore_invalid:
                        raise self._make_invalid_value_error(field, invalid_value)
        return columns

    def _load_blocks(self, blocks: Iterable[TextBlock]) -> Table:
        parsed_blocks = self._parse_blocks(blocks, self._fields, keep_values=True)
        if any(chunk.invalid_count for chunks in parsed_blocks for chunk in chunks):
            raise Error(f"{self._path} changed while it was being read.")
        return self._build_table([list(chunks) for chunks in zip(*parsed_blocks, strict=True)])

    def _build_table(self, columns: list[list[ColumnChunk]]) -> Table:
        pairs = list(zip(self._fields, columns or [[]] * len(self._fields), strict=True))
        script_columns = map_parallel(
            lambda pair: pair[0].build_column(pair[1]), pairs, use_threads=len(pairs[0][1]) > 1
        )
        return Table([field.name for field in self._fields], script_columns)

    def _locate_value(self, field: TextColumn, predicate: Callable[[str], object]) -> str | None:
        """Return the location and text of the first value of `field` that satisfies `predicate`, or None."""
        for block in self._tokenizer.iter_blocks(self._layout.start, _MIN_BLOCK_BYTES):
            cells: list[Any] = pc.unique(self._read_strings(block)[field.index]).drop_null().to_pylist()
            if any(predicate(item) for cell in cells for item in field.split_cell(cell)):
                for row in self._tokenizer.parse_rows(block):
                    for item in filter(predicate, field.split_cell(row.cells[field.index])):
                        return (
                            f"{self._tokenizer.format_location(block, row)}: '{item[:80]}' in the column {field.name}"
                        )
        return None

    def _make_invalid_value_error(self, field: TextColumn, value: str) -> Error:
        location = self._locate_value(field, value.__eq__) or f"{self._path}: '{value[:80]}' in the column {field.name}"
        format_ = f" in the format {field.hints.format}" if field.hints.format else ""
        if self._has_schema and field.hints.is_exact:
            detail = ", which is that column's type in the table"
            hint = "change that type with replaceColumn!, or pass a schema to convert the value"
        elif self._has_schema:
            detail = ""
            setting = "type or format" if field.parser.type.is_temporal else "type"
            hint = f"change the column's {setting} in the schema"
        else:
            detail = ", as the rest of that column is"
            hint = "declare the column as SYMBOL in a schema"
        return Error(
            f"{location} is not a valid {field.parser.type}{format_}{detail}. "
            "If it represents a missing value, list it in nullValues. "
            f"If the line is not part of the table, set skipRows or skipFooter. Otherwise, {hint}."
        )

    def _reject_ambiguities(self, fields: Sequence[TextColumn]) -> None:
        for field in fields:
            ambiguity = field.parser.ambiguity
            if ambiguity and (location := self._locate_value(field, re.compile(ambiguity.pattern).fullmatch)):
                raise Error(f"{location} {ambiguity.cause}. In a schema, set the column's format: {ambiguity.formats}.")

    def _reject_totals_row(self) -> None:
        """Raise `Error` if the last row is a spreadsheet's totals row, which would double every sum."""
        source = self._tokenizer.source
        first = self._fields[0]
        if self._has_schema or not any(field.type.is_numeric for field in self._fields):
            return
        tail = source.read(max(self._layout.start, source.stop - 2**16), source.stop).rstrip(b" \t\r\n,;|")
        line = tail[max(tail.rfind(b"\n"), tail.rfind(b"\r")) + 1 :].decode(errors="replace")
        label = line.partition(self._tokenizer.delimiter)[0].strip(' "')
        if label.lower().rstrip(":") in _TOTALS_LABELS:
            cells = (pc.utf8_trim_whitespace(self._read_strings(block)[first.index]) for block in self._iter_blocks())
            if sum(pc.equal(block_cells, pa.scalar(label)).true_count for block_cells in cells) == 1:
                location = self._locate_value(first, label.__eq__)
                raise Error(
                    f"{location} looks like a row of totals. Pass skipFooter=1, or a schema to load it as data."
                )
