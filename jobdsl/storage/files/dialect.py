"""Detection of a text file's layout: its delimiter, title lines, header and column count."""

import itertools
import re
from collections import Counter
from dataclasses import dataclass, replace

from jobdsl.errors import Error
from jobdsl.storage.files.column_parsers import NULL_TOKENS
from jobdsl.storage.files.date_inference import detect_date_format
from jobdsl.storage.files.source import TextSource
from jobdsl.storage.files.tokenizer import Row, TextBlock, Tokenizer
from jobdsl.storage.files.type_inference import is_value
from jobdsl.values.column_matching import rename_case_collisions
from jobdsl.values.context import get_context

SAMPLE_ROWS = 60
DELIMITERS = (",", ";", "\t", "|")
_YEAR = re.compile(r"(?:19|20)\d\d")
_PERIOD = re.compile(rf"{_YEAR.pattern}(?:0[1-9]|1[0-2])?")


@dataclass(frozen=True)
class TextLayout:
    """The offset of a file's first row, and its column names. Cells from `len(names)` to `width` must be empty."""

    tokenizer: Tokenizer
    start: int
    names: list[str]
    width: int
    sample: list[list[str]]


def detect_layout(
    source: TextSource, delimiter: str | None, has_header: bool | None, array_marker: str | None
) -> TextLayout:
    """Detect the layout from the first rows of `source`. `delimiter` and `has_header` are inferred only if None."""
    if declared := re.match(rb"sep=([ -~\t])[\r\n]", source.read(source.start, source.start + 6)):  # Excel's sep= line
        delimiter = delimiter or declared[1].decode()
        source.skip_lines(1)
    size = _compute_sample_size(source)
    if delimiter is None:
        head = source.read_lines(source.start, size).decode()
        delimiter = max(DELIMITERS, key=lambda candidate: _score_delimiter(head, candidate))
    tokenizer = Tokenizer(source, delimiter, array_marker)
    blocks = list(tokenizer.iter_blocks(source.start, size, min(source.start + size + 1, source.stop)))
    block = TextBlock(
        source.start,
        blocks[-1].stop if blocks else source.start,
        b"".join(sample_block.data for sample_block in blocks),
    )
    rows = tokenizer.parse_rows(block)
    if has_header is not False:
        rows = list(itertools.dropwhile(lambda row: not any(row.cells), rows))
        rows = rows[_count_title_rows(rows) :] if rows else []
    if not rows:
        raise Error(f"{source.path} is empty, or has only lines that are skipped.")
    first_row = rows[0].cells
    other_rows = [row.cells for row in rows[1:]]
    if has_header is None and not (has_header := _is_header(first_row, other_rows)):
        line = f"{tokenizer.format_location(block, rows[0])}: '{delimiter.join(first_row)[:80]}'"
        if has_header is None:
            raise Error(f"{line} may be a header or a row of data. Pass containHeader=true or containHeader=false.")
        get_context().log(f"{line} was read as a row of data. If it is the header, pass containHeader=true.")
    data_rows = rows[1:] if has_header else rows
    if len(data_rows) > 1 and set(data_rows[0].cells) - {""} == {"-"}:  # a units row that has only placeholders
        data_rows = data_rows[1:]
    column_count = len(first_row)
    if has_header and column_count > 1 and not any(cell for row in rows for cell in row.cells[column_count - 1 :]):
        column_count -= 1  # a separator after the last field
    start = tokenizer.find_row_offset(block, data_rows[0]) if data_rows else block.stop
    # Concatenated files repeat their header. A lone name above text, or a row of numbers, could equally be data.
    has_values = any(is_value(cell) for row in data_rows for cell in row.cells)
    if has_header and (column_count > 1 or has_values) and not all(map(is_value, first_row[:column_count])):
        tokenizer = replace(tokenizer, header=tuple(first_row[:column_count]))
        data_rows = [row for row in data_rows if not tokenizer.is_repeated_header(block, row)]
    return TextLayout(
        tokenizer,
        start,
        _sanitize_names(first_row[:column_count] if has_header else [""] * column_count),
        len(data_rows[0].cells)
        if data_rows and len(data_rows[0].cells) > column_count and not any(data_rows[0].cells[column_count:])
        else column_count,
        [row.cells for row in data_rows if len(row.cells) >= column_count],
    )


def _compute_sample_size(source: TextSource) -> int:
    """Return the byte count of the first `SAMPLE_ROWS` lines of `source` that contain more than separators."""
    size = 2**13
    while True:
        data = source.read(source.start, source.start + size)
        lines = list(itertools.islice(re.finditer(rb"[^\s,;|][^\r\n]*", data), SAMPLE_ROWS))
        if len(lines) == SAMPLE_ROWS or len(data) < size:
            return lines[-1].end() if lines else 0
        source.find_next_line(source.start + (lines[-1].start() if lines else 0))  # raises for a line that is too long
        size *= 4


def _score_delimiter(head: str, delimiter: str) -> tuple[int, bool]:
    """Return how many lines of `head` have the most common count of `delimiter`, and a tie-breaker.

    The delimiter must also occur in the header line, if there is one.
    """
    text = re.sub(r'"[^"]*"', "x", head)
    if delimiter not in text:
        return 0, False
    counts = [(line.count(delimiter), line) for line in text.splitlines() if line.strip()]
    most_common = Counter(count for count, _ in counts if count).most_common(1)
    if not most_common or 2 * most_common[0][1] < len(counts) or counts[-1][0] == counts[0][0] == 0:
        return 0, False
    # With decimal commas and no header, commas are as regular as semicolons.
    has_decimal_commas = delimiter == ";" and all(re.search(r"\d,\d", line) for _, line in counts)
    return most_common[0][1], has_decimal_commas


def _count_title_rows(rows: list[Row]) -> int:
    """Return the number of `rows` above the header, which have fewer values than it.

    A header is recognized only if the row below it has numbers or dates.
    """
    width = max(Counter(len(cells) for _, cells in rows).items(), key=lambda item: item[::-1])[0]
    value_counts = [sum(map(bool, cells)) for _, cells in rows]
    for index, ((_, cells), (_, next_cells)) in enumerate(itertools.pairwise(rows)):
        if len(cells) != width or value_counts[index] < max(value_counts) - 1:
            continue
        if not any(map(is_value, cells)) and any(map(is_value, next_cells)):
            return index if all(count < value_counts[index] for count in value_counts[:index]) else 0
        if all(cells):
            break
    return 0


def _is_header(first_row: list[str], other_rows: list[list[str]]) -> bool | None:
    """Return whether `first_row` is a header, or None if that is ambiguous.

    A number or a date counts as a name if it differs in kind from the values below it in `other_rows`.
    """
    if not any(map(is_value, first_row)):
        return True
    if len(first_row) > 1 and first_row == list(map(str, range(len(first_row)))):  # pandas' default column names
        return None
    columns = [
        (name, cells)
        for name, *column in zip(
            first_row, *(row for row in other_rows if len(row) >= len(first_row) - 1), strict=False
        )
        if name.lower() not in NULL_TOKENS and (cells := [cell for cell in column if cell.lower() not in NULL_TOKENS])
    ]
    value_columns = [(name, cells) for name, cells in columns if all(map(is_value, cells))]
    if any(not is_value(name) for name, _ in value_columns):
        return True if len(other_rows) > 1 else None
    cells_below_dates = (cells for name, cells in value_columns if detect_date_format(name) and not name.isdigit())
    if any(not any(map(detect_date_format, cells)) for cells in cells_below_dates):
        return True
    # Years, dates or tenors, each above values of another kind.
    dissimilar_names = [
        name
        for name, cells in value_columns
        if 2 * sum(_classify_value(cell) == _classify_value(name) for cell in cells) < len(cells)
    ]
    years = [int(name) for name, _ in value_columns if _YEAR.fullmatch(name)]
    if len(years) > 1 and {later - year for year, later in itertools.pairwise(years)} in ({1}, {-1}):
        return True if len(years) == len(value_columns) == len(dissimilar_names) else None
    if (
        not dissimilar_names
        or len(dissimilar_names) < len(value_columns)
        or not all(map(str.isdecimal, dissimilar_names))
    ):
        return False
    return None if len(dissimilar_names) > 1 or _classify_value(dissimilar_names[0]) != "integer" else False


def _classify_value(value: str) -> str:
    if detect_date_format(value):
        return "datetime"
    if _PERIOD.fullmatch(value):
        return "period"
    return "integer" if value.lstrip("+-").isdecimal() else "fraction"


def sanitize_name(text: str) -> str:
    """Return the header cell `text` as a column name that a script can write."""
    name = re.sub(r"\W", "_", text)
    return name if name[:1].isalpha() else f"c{name}"


def _sanitize_names(header: list[str]) -> list[str]:
    names: dict[str, str] = {}
    candidates = [sanitize_name(text) if text else f"col{index}" for index, text in enumerate(header)]
    for index, name in enumerate(rename_case_collisions(candidates)):
        while name.casefold() in names:
            name = f"{name}_{index}"
        names[name.casefold()] = name
    return list(names.values())
