"""A common interface to the tables of all supported libraries: exact cells by row range, and CSV or Parquet export."""

import codecs
import csv
import functools
import io
import re
from collections.abc import Callable, Sequence
from typing import Any, BinaryIO, Literal

import numpy as np

from jobdsl.display.cells import find_coarsest_unit, format_value, to_cells
from jobdsl.display.text import format_count
from jobdsl.errors import Error

_CSV_BATCH_ROWS = 50_000
_FORMULA_PREFIX = re.compile(r"[=+\-@\t\r]")


class TableView:
    """A table to display or export. Each column is a NumPy, pandas or Arrow array, or any other sliceable object.

    The first `label_count` columns are the index. `form` is "vector" for a single unlabelled column and "matrix" for an
    unlabelled 2-D array. `to_view` converts each cell of an object column.
    """

    def __init__(
        self,
        names: Sequence[str],
        columns: Sequence[Any],
        row_count: int,
        label_count: int = 0,
        form: Literal["table", "vector", "matrix"] = "table",
        to_view: Callable[[Any], Any] = lambda cell: cell,
    ) -> None:
        self.names = _deduplicate_names(names)
        self.label_count = label_count
        self.form = form
        self.types = [str(column.dtype if hasattr(column, "dtype") else column.type) for column in columns]
        # The HTML of a pandas Styler, if the table came from one. It is not escaped.
        self.html = ""
        # The DataFrame that the table came from, if any.
        self.frame: Any = None
        self._columns = list(columns)
        self._row_count = row_count
        self._to_view = to_view
        self._get_time_unit = functools.cache(lambda column_index: find_coarsest_unit(self._columns[column_index][:]))

    def __len__(self) -> int:
        return self._row_count

    def __repr__(self) -> str:
        if self.form == "vector":
            first_cells = format_value(self._get_cells(0, 0, 100))
            return f"{first_cells}..." if self._row_count > 100 else first_cells
        return f"a table of {self.describe_shape()}"

    def describe_shape(self) -> str:
        """Return the row and column counts as text, excluding index columns."""
        column_count = len(self.names) - self.label_count
        return f"{format_count(self._row_count, 'row')} and {format_count(column_count, 'column')}"

    def get_rows(self, start: int = 0, stop: int | None = None) -> list[list[Any]]:
        """Return the rows from `start` up to `stop` as exact Python values, with None for null."""
        return self._collect_rows(self._get_cells, start, stop)

    def format_rows(self, start: int = 0, stop: int | None = None) -> list[list[str]]:
        """Return the rows from `start` up to `stop` as strings with full precision."""
        return self._collect_rows(self._format_column, start, stop)

    def write_csv(self, file: BinaryIO, for_spreadsheet: bool = False) -> None:
        """Write all rows to `file` as UTF-8 CSV.

        With `for_spreadsheet`, write a byte order mark, and prefix an apostrophe to text that would parse as a formula.
        """
        if for_spreadsheet:
            file.write(codecs.BOM_UTF8)
        file.write(_encode_csv_rows([map(_escape_formula, self.names) if for_spreadsheet else self.names]))
        for start in range(0, self._row_count, _CSV_BATCH_ROWS):
            format_column = self._format_for_spreadsheet if for_spreadsheet else self._format_column
            file.write(_encode_csv_rows(self._collect_rows(format_column, start, start + _CSV_BATCH_ROWS)))

    def write_parquet(self, file: BinaryIO) -> None:
        """Write all rows to `file`. Raise `Error` for a column that Parquet cannot store."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        from jobdsl.display.pandas_metadata import add_pandas_metadata

        table = self.to_arrow()
        if not table.num_columns:
            raise Error("Parquet cannot hold a table without columns.")
        dtypes = [getattr(column, "dtype", None) for column in self._columns]
        try:
            pq.write_table(add_pandas_metadata(table, dtypes, self.label_count, self.frame), file)
        except pa.ArrowException:
            for column_index in range(table.num_columns):
                try:
                    pq.write_table(table.select([column_index]), io.BytesIO())
                except pa.ArrowException as error:
                    raise self._make_parquet_error(column_index, str(error)) from None
            raise

    def to_arrow(self) -> Any:
        """Return an Arrow table of all rows, with the index as its first columns."""
        import pyarrow as pa

        return pa.table([self._convert_to_arrow(column_index) for column_index in range(len(self.names))], self.names)

    def to_pandas(self) -> Any:
        """Return a DataFrame of all rows, with the index as its first columns."""
        import pandas as pd

        def convert_column(column_index: int) -> Any:
            column = self._columns[column_index][:]
            if hasattr(column, "to_pandas"):
                return column.to_pandas()
            return pd.Series(column, dtype=object if isinstance(column, list) or column.dtype == object else None)

        return pd.DataFrame({name: convert_column(column_index) for column_index, name in enumerate(self.names)})

    def _collect_rows(
        self, read_column: Callable[[int, int, int], list[Any]], start: int, stop: int | None
    ) -> list[list[Any]]:
        start, stop, _ = slice(start, stop).indices(self._row_count)
        columns = [read_column(column_index, start, max(start, stop)) for column_index in range(len(self.names))]
        return list(map(list, zip(*columns, strict=True))) if columns else [[] for _ in range(start, stop)]

    def _get_cells(self, column_index: int, start: int, stop: int) -> list[Any]:
        column = self._columns[column_index][start:stop]
        cells = to_cells(column)
        return list(map(self._to_view, cells)) if getattr(getattr(column, "dtype", None), "kind", "") == "O" else cells

    def _format_column(self, column_index: int, start: int, stop: int) -> list[str]:
        column = self._columns[column_index][start:stop]
        if str(getattr(column, "type", "")) == "float":
            column = column.to_numpy(zero_copy_only=False)
        elif self.types[column_index] in ("Float32", "float[pyarrow]"):
            column = column.to_numpy(np.float32, na_value=np.nan)
        if isinstance(column, np.ndarray) and column.dtype.kind == "M":
            strings = np.datetime_as_string(column, self._get_time_unit(column_index)).tolist()
            return ["" if text == "NaT" else text.replace("T", " ") for text in strings]
        if isinstance(column, np.ndarray) and column.dtype.kind in "biu":
            return list(map(str, column.tolist()))
        if isinstance(column, np.ndarray) and column.dtype == np.float64:
            return ["" if text == "nan" else text for text in map(repr, column.tolist())]
        if isinstance(column, np.ndarray) and column.dtype.kind == "f" and column.itemsize < 8:
            return ["" if number != number else str(number) for number in column]  # 0.1, not 0.10000000149
        return list(map(format_value, self._get_cells(column_index, start, stop)))

    def _format_for_spreadsheet(self, column_index: int, start: int, stop: int) -> list[str]:
        strings = self._format_column(column_index, start, stop)
        if getattr(getattr(self._columns[column_index], "dtype", None), "kind", "O") in "biufM":
            return strings
        if not any(map(_FORMULA_PREFIX.match, strings)):
            return strings
        pairs = zip(strings, self._get_cells(column_index, start, stop), strict=True)
        return [text if hasattr(cell, "as_integer_ratio") else _escape_formula(text) for text, cell in pairs]

    def _convert_to_arrow(self, column_index: int) -> Any:
        import pyarrow as pa

        column = self._columns[column_index][:]
        if hasattr(column, "to_pylist"):
            return column
        if "interval" in str(getattr(getattr(column, "categories", None), "dtype", "")):
            column = column.rename_categories(str)  # Parquet has no interval type, and the bins of pd.cut are labels.
        column = column.to_dense() if hasattr(column, "to_dense") else column
        has_objects = isinstance(column, list) or column.dtype == object
        cells = to_cells(column) if has_objects else column
        try:
            array = pa.array(cells, from_pandas=True)
        except (pa.ArrowException, TypeError, ValueError, OverflowError) as error:
            raise self._make_parquet_error(column_index, str(error)) from None
        # Arrow infers one type for mixed objects, even if that truncates a datetime to a date.
        for row, (cell, converted) in enumerate(zip(cells, to_cells(array), strict=True)) if has_objects else ():
            if cell is not converted and not (
                format_value(cell) == format_value(converted) or _are_equal(cell, converted)
            ):
                raise self._make_parquet_error(
                    column_index, f"{format_value(cell)} (row {row}) would become {format_value(converted)}"
                )
        return array

    def _make_parquet_error(self, column_index: int, reason: str) -> Error:
        return Error(f"Parquet cannot hold the column '{self.names[column_index]}': {reason.rstrip('.')}. CSV can.")


def _are_equal(first: Any, second: Any) -> bool:
    return (first == second) is True and isinstance(first, bool) == isinstance(second, bool)


def _deduplicate_names(names: Sequence[str]) -> list[str]:
    """Return `names` with the suffix .1, .2 and so on added to duplicates, as `pandas.read_csv` does."""
    original_names = set(names)
    unique_names: dict[str, None] = {}
    for name in names:
        candidate = name
        count = 0
        while candidate in unique_names or (count and candidate in original_names):
            count += 1
            candidate = f"{name}.{count}"
        unique_names[candidate] = None
    return list(unique_names)


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA_PREFIX.match(text) else text


def _encode_csv_rows(rows: Any) -> bytes:
    csv.writer(lines := io.StringIO(newline="")).writerows(rows)
    return lines.getvalue().encode(errors="backslashreplace")
