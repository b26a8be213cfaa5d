"""One column of a text file: its declared type, its current parser, and its conversion to a script column."""

import contextlib
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobdsl.errors import Error
from jobdsl.storage.files import type_inference
from jobdsl.storage.files.arrow_buffers import AnyArray
from jobdsl.storage.files.column_parsers import NULL_TOKENS, ColumnParser, NumberParser, StringParser, TemporalParser
from jobdsl.storage.files.date_inference import find_time_zones
from jobdsl.storage.files.dialect import TextLayout, sanitize_name
from jobdsl.storage.files.schemas import parse_schema_table
from jobdsl.storage.files.type_inference import Hints
from jobdsl.values import CHAR, SYMBOL, ArrayVector, Column, Table, Type, Vector, as_vector, is_null
from jobdsl.values.arrow_conversion import from_arrow
from jobdsl.values.column_matching import match_columns
from jobdsl.values.sequences import compute_offsets

_STRING_NULL_TOKENS = ("", "null", "NULL")
_CURRENCY = "^([-+]?)[$€£¥￥] ?"


class ColumnChunk(NamedTuple):
    """The values of one column in one block. For an array vector, `lengths` has the value count of each row."""

    values: AnyArray
    value_count: int = 0
    invalid_count: int = 0
    first_invalid_value: str = ""
    lengths: np.ndarray | None = None


@dataclass
class TextColumn:
    """A column to load: the cells at `index` in each row."""

    name: str
    index: int
    hints: Hints
    examples: list[str]
    null_values: tuple[str, ...]
    array_delimiter: str | None = None
    parser: ColumnParser = field(init=False)
    zones: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.examples = [
            item for text in self.examples for item in self.split_cell(text) if item not in self.null_values
        ]
        self.parser = type_inference.select_parser(self.examples, self.hints)

    @property
    def type(self) -> Type:
        """The type of the column with the current parser."""
        return self.parser.type.array if self.array_delimiter else self.parser.type

    @property
    def parsed_type(self) -> pa.DataType:
        """The Arrow type that is first requested from the tokenizer."""
        return pa.string() if self.array_delimiter or self.null_values else self.parser.parsed_type

    def split_cell(self, text: str) -> list[str]:
        """Return the trimmed values in the cell `text`."""
        items = map(str.strip, text.split(self.array_delimiter) if self.array_delimiter else [text])
        return [re.sub(_CURRENCY, r"\1", item) for item in items] if self._drops_currency else list(items)

    @property
    def _drops_currency(self) -> bool:
        """Whether currency symbols are removed. Unless a schema declares a numeric type, $5 is a string."""
        return self.hints.type is not None and self.hints.type.is_numeric and self.hints.type is not CHAR

    def parse_typed(self, cells: AnyArray) -> ColumnChunk | None:
        """Parse `cells` of `parsed_type`. Return None if they must be parsed again from strings."""
        return self._try_cast(cells) if pa.types.is_primitive(cells.type) else self.parse(cells)

    def parse(self, cells: AnyArray) -> ColumnChunk:
        """Parse the strings in `cells`. Invalid values become null and are counted."""
        if not self.array_delimiter:
            return self._parse_strings(cells)
        lists = pc.split_pattern(cells.fill_null(""), self.array_delimiter)
        return self._parse_strings(lists.flatten())._replace(lengths=pc.list_value_length(lists).to_numpy())

    def reinfer_type(self, invalid_value: str, is_rare: bool) -> bool:
        """Infer the column type again with `invalid_value`. Return True if the column should be parsed again."""
        previous_parser = self.parser
        self.examples.append(invalid_value)
        if self.hints.type or previous_parser is type_inference.EMPTY_PARSER or type_inference.is_value(invalid_value):
            self.parser = type_inference.select_parser(self.examples, self.hints)
        elif type_inference.is_code(invalid_value, self.examples) or not (
            is_rare or type_inference.is_unsupported_number(invalid_value)
        ):
            self.parser = type_inference.make_string_parser(self.examples)
        return self.parser != previous_parser

    def build_column(self, chunks: Sequence[ColumnChunk]) -> Column:
        """Concatenate the parsed `chunks` into a script column."""
        type = self.parser.type
        chunks = chunks or [self.parse(pa.array([], pa.string()))]
        if type.dtype.kind == "O":
            values = as_vector(from_arrow(pa.chunked_array([chunk.values for chunk in chunks]), type))
        else:
            stored: Iterable[AnyArray] = (
                chunk.values.cast(pa.from_numpy_dtype(type.dtype), safe=False) for chunk in chunks
            )
            arrays = [(array.fill_null(type.null) if array.null_count else array).to_numpy() for array in stored]
            values = Vector(type, np.concatenate(arrays))
        lengths = [chunk.lengths for chunk in chunks if chunk.lengths is not None]
        return ArrayVector(values, compute_offsets(np.concatenate(lengths))) if lengths else values

    def _parse_strings(self, strings: AnyArray) -> ColumnChunk:
        if isinstance(self.parser, StringParser):
            if self.parser.type is not SYMBOL:
                return ColumnChunk(self._normalize_strings(strings))
            encoded = strings.dictionary_encode()
            distinct = self._normalize_strings(encoded.dictionary).fill_null("")
            return ColumnChunk(pa.DictionaryArray.from_arrays(encoded.indices, distinct, safe=False))
        if isinstance(self.parser, TemporalParser) and self.parser.has_zone:
            suffixes: list[Any] = pc.utf8_slice_codeunits(strings, -len("+00:00")).unique().drop_null().to_pylist()
            self.zones |= find_time_zones(suffixes)
        if not self.null_values and (chunk := self._try_cast(strings)):
            return chunk
        strings = pc.utf8_trim_whitespace(strings)
        if self._drops_currency:
            strings = pc.replace_substring_regex(strings, _CURRENCY, r"\1")
        strings = _replace_with_null(strings, self.null_values, strings)
        if self.null_values and isinstance(self.parser, NumberParser):  # -999 also matches -999.00
            strings = _replace_with_null(strings, self.null_values, pc.replace_substring_regex(strings, "[.]0+$", ""))
        strings = _replace_with_null(strings, NULL_TOKENS, pc.ascii_lower(strings))
        if chunk := self._try_cast(strings):
            return chunk
        encoded = strings.dictionary_encode()
        values = self.parser.parse(encoded.dictionary).take(encoded.indices)
        invalid_values = strings.filter(pc.and_(strings.is_valid(), values.is_null()))
        return ColumnChunk(
            values,
            len(strings) - strings.null_count,
            len(invalid_values),
            invalid_values[0].as_py() if len(invalid_values) else "",
        )

    def _try_cast(self, strings: AnyArray) -> ColumnChunk | None:
        with contextlib.suppress(pa.ArrowInvalid):
            if (values := self.parser.try_cast(strings)) is not None:
                return ColumnChunk(values, len(strings) - strings.null_count)
        return None

    def _normalize_strings(self, strings: AnyArray) -> AnyArray:
        strings = pc.utf8_trim_whitespace(strings)
        if not pc.all(pc.string_is_ascii(strings), min_count=0).as_py():
            strings = _normalize_to_nfc(strings)
        return _replace_with_null(strings, _STRING_NULL_TOKENS + self.null_values, strings)


def _normalize_to_nfc(strings: AnyArray) -> AnyArray:
    """Return `strings` in NFC, since macOS stores accents as combining characters.

    Arrow's `utf8_normalize` is not used, because some releases decompose characters when NFC is requested.
    """
    has_combining_marks: AnyArray = pc.match_substring_regex(strings, r"[\p{M}\x{1160}-\x{11FF}]").fill_null(False)
    decomposed: list[Any] = strings.filter(has_combining_marks).to_pylist()
    if not decomposed:
        return strings
    normalized = [unicodedata.normalize("NFC", text) for text in decomposed]
    return pc.replace_with_mask(strings, has_combining_marks, pa.array(normalized, pa.string()))


def _replace_with_null(strings: AnyArray, null_tokens: Sequence[str], search_keys: AnyArray) -> AnyArray:
    """Return `strings` with null wherever `search_keys` has one of `null_tokens`."""
    is_null_token = pc.is_in(search_keys, pa.array(null_tokens, pa.string()))
    return pc.if_else(is_null_token, None, strings) if is_null_token.true_count else strings


def create_text_columns(
    layout: TextLayout, schema: Table | None, array_delimiter: str | None, null_values: tuple[str, ...], is_exact: bool
) -> list[TextColumn]:
    """Return the columns that `schema` declares, or all columns of `layout` if `schema` is None."""
    cells = [cell for row in layout.sample for cell in row]
    delimiter = layout.tokenizer.delimiter
    hints = Hints(
        decimal_mark=type_inference.detect_decimal_mark(cells, delimiter), delimiter=delimiter, is_exact=is_exact
    )

    def get_examples(index: int) -> list[str]:
        return [row[index] for row in layout.sample]

    if schema is None:
        return [
            TextColumn(name, index, hints, get_examples(index), null_values) for index, name in enumerate(layout.names)
        ]
    columns = parse_schema_table(schema)
    fields = []
    formats = [None] * len(columns) if schema.find_column_index("format") is None else schema.get_column("format")
    indices = _resolve_column_indices(schema, [name for name, _ in columns], layout)
    for (name, type), format_, index in zip(columns, formats, indices, strict=True):
        element = type.element or type
        if not element.is_element_type or element.name == "VOID":
            raise Error(f"The column '{name}' cannot be loaded as {type}.")
        declared_hints = replace(hints, type=element, format=None if is_null(format_) else str(format_))
        item_delimiter = (array_delimiter or ",") if type.element else None
        fields.append(TextColumn(name, index, declared_hints, get_examples(index), null_values, item_delimiter))
    return fields


def _resolve_column_indices(schema: Table, names: list[str], layout: TextLayout) -> list[int]:
    """Return the file's column index for each of `names`.

    Without `col` in `schema`, columns match by name if the header has all of `names`, and otherwise as
    `match_columns` does, because a schema may rename columns.
    """
    header_names = [name.casefold() for name in layout.names]
    if schema.find_column_index("col") is not None:
        indices = schema.get_vector("col").data.tolist()
        if not all(isinstance(index, int) and 0 <= index < len(header_names) for index in indices):
            raise Error(
                f"The schema's col must contain indices from 0 to {len(header_names) - 1}, not {indices!s:.60}."
            )
        return indices
    names = [name if name.casefold() in header_names else sanitize_name(name) for name in names]
    if all(name.casefold() in header_names for name in names):
        return [header_names.index(name.casefold()) for name in names]
    hint = f"To choose columns of {layout.tokenizer.source.path}, list their positions in a schema's col."
    return match_columns(names, layout.names, hint)
