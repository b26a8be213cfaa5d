"""The table renderer for cards, the dashboard, mail and the terminal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from itertools import zip_longest
from typing import Protocol, Self

from rich.cells import cell_len

from jobdsl.display.html import MUTED_STYLE
from jobdsl.display.text import ELLIPSIS, truncate_text

_MAX_HTML_CELL_LENGTH = 200
_PREVIEW_MAX_ROWS = 60
_PREVIEW_EDGE_ROWS = 10
_PREVIEW_MAX_COLUMNS = 100


class RowSource(Protocol):
    """A table that formats its rows on demand."""

    names: list[str]
    types: list[str]

    def __len__(self) -> int: ...

    def format_rows(self, start: int, stop: int) -> list[list[str]]:
        """Return the rows from `start` up to `stop` as strings."""


@dataclass
class Grid:
    """The formatted cells of a table, or of a part of it. `types` may be empty."""

    names: Sequence[str]
    rows: list[list[str]]
    types: Sequence[str] = ()
    caption: str = ""

    @classmethod
    def from_range(cls, table: RowSource, start: int, stop: int, max_columns: int) -> Self:
        """Format the rows of `table` from `start` up to `stop`, limited to the first `max_columns` columns."""
        rows = [row[:max_columns] for row in table.format_rows(start, stop)]
        return cls(table.names[:max_columns], rows, table.types[:max_columns])

    @classmethod
    def preview_table(cls, table: RowSource, caption: str) -> Self:
        """Format all rows of a short `table`, or the first and last rows of a long one."""
        row_count = len(table)
        if row_count <= _PREVIEW_MAX_ROWS:
            grid = cls.from_range(table, 0, row_count, _PREVIEW_MAX_COLUMNS)
        else:
            grid = cls.from_range(table, 0, _PREVIEW_EDGE_ROWS, _PREVIEW_MAX_COLUMNS)
            tail = cls.from_range(table, row_count - _PREVIEW_EDGE_ROWS, row_count, _PREVIEW_MAX_COLUMNS)
            grid.rows += [[ELLIPSIS] * len(grid.names), *tail.rows]
        grid.caption = caption
        if len(table.names) > _PREVIEW_MAX_COLUMNS:
            grid.caption += f" (the first {_PREVIEW_MAX_COLUMNS} are shown)"
        return grid

    def to_html(self, has_borders: bool = False) -> str:
        """Render escaped HTML, with each column's type as its tooltip.

        Set `has_borders` where no style sheet formats tables, as in mail.
        """
        header = "".join(
            f'<th title="{escape(type_name)}">{_escape_cell(name)}</th>'
            if type_name
            else f"<th>{_escape_cell(name)}</th>"
            for name, type_name in zip_longest(self.names, self.types, fillvalue="")
        )
        body = "".join(f"<tr>{''.join(f'<td>{_escape_cell(cell)}</td>' for cell in row)}</tr>" for row in self.rows)
        attributes = (
            'border="1" cellpadding="4" style="border-collapse:collapse"' if has_borders else 'style="margin:4px 0"'
        )
        table = f"<table {attributes}><thead><tr>{header}</tr></thead><tbody>{body}</tbody></table>"
        caption = f'<div style="{MUTED_STYLE}">{escape(self.caption)}</div>' if self.caption else ""
        return f'<div style="overflow:auto">{table}</div>{caption}'

    def to_lines(self, align_right: bool = False, style_cell: Callable[[str, str], str] | None = None) -> list[str]:
        """Render the header and each row as one string of aligned columns.

        `style_cell` maps a column name and a cell of a row to that cell with ANSI escape codes.
        """
        rows = [self.names, *self.rows]
        widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
        lines = []
        for row_index, row in enumerate(rows):
            cells = []
            for name, cell, width in zip(self.names, row, widths, strict=True):
                padding = " " * (width - cell_len(cell))
                styled = style_cell(name, cell) if style_cell and row_index else cell
                cells.append(padding + styled if align_right else styled + padding)
            lines.append("  ".join(cells).rstrip())
        return lines

    def to_text(self) -> str:
        """Render right-aligned plain text, followed by the caption."""
        lines = self.to_lines(align_right=True)
        return "\n".join([*lines, self.caption] if self.caption else lines)


def _escape_cell(cell: str) -> str:
    return escape(truncate_text(cell, _MAX_HTML_CELL_LENGTH))
