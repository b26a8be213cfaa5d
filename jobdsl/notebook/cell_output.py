"""A script value as cell output: console text and, for a table, HTML of its first and last rows."""

from typing import Any

import numpy as np

from jobdsl.display.grid import Grid
from jobdsl.display.html import disable_mathjax
from jobdsl.display.text import format_count
from jobdsl.lang import Interpreter
from jobdsl.values import LazyTable, Table, Value, copy_value, to_python, to_text
from jobdsl.values.context import get_context
from jobdsl.values.formatting import MAX_DISPLAYED_ROWS, format_column_cells


class CellOutput:
    """A script value displayed as a cell's output."""

    def __init__(self, value: Value) -> None:
        """Render `value`. The script's context must be active, because a stored table's first rows are read here."""
        self._value = copy_value(value)
        self._context = get_context()
        in_memory = _read_first_rows(value) if isinstance(value, LazyTable) else value
        self.text = to_text(in_memory)
        self.html = ""
        if isinstance(value, Table) and isinstance(in_memory, Table):
            caption = f"{format_count(len(value), 'row')} × {format_count(len(in_memory.names), 'column')}"
            grid = Grid.preview_table(_ConsoleRows(in_memory, len(value)), caption)
            self.html = disable_mathjax(grid.to_html())

    @property
    def value(self) -> Any:
        """The value converted to Python, NumPy or pandas."""
        with self._context.activate():
            return to_python(self._value)

    def __repr__(self) -> str:
        return self.text

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": self.text} | ({"text/html": self.html} if self.html else {})


def _read_first_rows(table: LazyTable) -> Value:
    interpreter = Interpreter(get_context())
    interpreter.variables["source"] = table
    return interpreter.run(f"select top {MAX_DISPLAYED_ROWS + 1} * from source")


class _ConsoleRows:
    """A `RowSource` in the console's number format. `table` may contain only the first of `row_count` rows."""

    def __init__(self, table: Table, row_count: int) -> None:
        self.names = list(table.names)
        self.types = [column.type.name for column in table.columns]
        self._table = table
        self._row_count = row_count

    def __len__(self) -> int:
        return self._row_count

    def format_rows(self, start: int, stop: int) -> list[list[str]]:
        indices = np.arange(start, min(stop, len(self._table)))
        columns = (format_column_cells(column.take(indices)) for column in self._table.columns)
        return list(map(list, zip(*columns, strict=True)))
