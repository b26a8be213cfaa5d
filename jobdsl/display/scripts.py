"""Views of script values. Functions are represented by name and never compiled."""

from typing import Any

import numpy as np

from jobdsl.display.cells import to_cell
from jobdsl.display.tables import TableView
from jobdsl.values import (
    ANY,
    FLOAT,
    MONTH,
    Column,
    Dictionary,
    Matrix,
    Pair,
    Set,
    Table,
    Tuple,
    Value,
    as_vector,
    codec,
    get_value_type,
    is_scalar,
    to_python,
    to_text,
)
from jobdsl.values.arrow_conversion import to_arrow
from jobdsl.values.temporal import as_datetime64


def load_script_view(data: memoryview) -> Any:
    """Load a view like `views.load_view`, from `data` written by the script value codec."""
    return _to_view(codec.decode_for_display(data))


class _LazyColumn:
    """A script column that converts only the rows of the requested slice."""

    def __init__(self, column: Column) -> None:
        self._column = column
        self.type = column.type

    def __getitem__(self, rows: slice) -> Any:
        part = self._column.slice(*rows.indices(len(self._column))[:2])
        if self.type is ANY:
            return list(map(_to_view, part))
        return as_datetime64(as_vector(part).data, MONTH) if self.type is MONTH else to_arrow(part)


def _to_view(value: Value) -> Any:
    if is_scalar(value) and get_value_type(value) is MONTH:
        return to_cell(as_datetime64(as_vector(value).data, MONTH)[0])
    if is_scalar(value) and get_value_type(value) is FLOAT and (number := to_cell(to_python(value))) is not None:
        return np.float32(number)
    if is_scalar(value):
        return to_cell(to_python(value))
    if isinstance(value, Table):
        return TableView(value.names, list(map(_LazyColumn, value.columns)), len(value))
    if isinstance(value, Tuple | Pair):
        return list(map(_to_view, value))
    if isinstance(value, Column):
        return TableView(["value"], [_LazyColumn(value)], len(value), form="vector")
    if isinstance(value, Set):
        return list(map(_to_view, value.keys()))
    if isinstance(value, Dictionary):
        return {_to_view(key): _to_view(item) for key, item in value.items()}
    return _to_matrix_view(value) if isinstance(value, Matrix) else to_text(value)


def _to_matrix_view(matrix: Matrix) -> TableView:
    names = [str(_to_view(label)) for label in (range(matrix.cols) if matrix.col_labels is None else matrix.col_labels)]
    if matrix.row_labels is not None:
        return TableView(
            ["index", *names], list(map(_LazyColumn, [matrix.row_labels, *matrix.columns])), matrix.rows, label_count=1
        )
    return TableView(
        names,
        list(map(_LazyColumn, matrix.columns)),
        matrix.rows,
        form="matrix" if matrix.col_labels is None else "table",
    )
