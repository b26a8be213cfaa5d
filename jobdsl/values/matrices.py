"""Matrices: one vector in column-major order, with optional labels."""

from collections.abc import Sequence

import numpy as np

from jobdsl.errors import Error
from jobdsl.values.base import Column, Container, copy_value
from jobdsl.values.sequences import concat
from jobdsl.values.types import FORMS, Type
from jobdsl.values.vectors import Vector


class Matrix(Container):
    """A matrix. `indexed` is "matrix" or "series" if operations align on the labels, and otherwise empty."""

    __slots__ = ("col_labels", "cols", "indexed", "row_labels", "rows", "values")
    form = FORMS["MATRIX"]

    def __init__(
        self,
        values: Vector,
        rows: int,
        cols: int,
        row_labels: Vector | None = None,
        col_labels: Vector | None = None,
        indexed: str = "",
    ) -> None:
        if rows < 0 or cols < 0 or len(values) != rows * cols:
            raise Error(f"Cannot reshape {len(values)} values into a matrix of {rows} rows and {cols} columns.")
        for labels, count, axis in ((row_labels, rows, "rows"), (col_labels, cols, "columns")):
            if labels is not None and len(labels) != count:
                raise Error(f"Expected {count} labels for the {axis}, not {len(labels)}.")
        self.values = values.copy()
        self.rows, self.cols = int(rows), int(cols)
        self.indexed = indexed
        self.row_labels: Vector | None = copy_value(row_labels)
        self.col_labels: Vector | None = copy_value(col_labels)

    @staticmethod
    def from_array(
        type: Type,
        data: np.ndarray,
        row_labels: Vector | None = None,
        col_labels: Vector | None = None,
        indexed: str = "",
    ) -> Matrix:
        return Matrix(Vector(type, data.ravel("F")), data.shape[0], data.shape[1], row_labels, col_labels, indexed)

    @staticmethod
    def from_columns(
        columns: Sequence[Column], row_labels: Vector | None = None, col_labels: Vector | None = None, indexed: str = ""
    ) -> Matrix:
        if len({len(column) for column in columns}) > 1:
            raise Error(
                f"The columns of a matrix must have the same length, but have from {min(map(len, columns))} to "
                f"{max(map(len, columns))} items."
            )
        vectors = [column for column in columns if isinstance(column, Vector)]
        if len(vectors) < len(columns):
            raise Error("The columns of a matrix must be typed vectors.")
        return Matrix(concat(vectors), len(columns[0]) if columns else 0, len(columns), row_labels, col_labels, indexed)

    @property
    def type(self) -> Type:  # type: ignore[override]
        return self.values.type

    @property
    def type_name(self) -> str:
        return f"FAST {self.type} MATRIX"

    @property
    def data(self) -> np.ndarray:
        return self.values.data.reshape((self.rows, self.cols), order="F")

    @property
    def columns(self) -> list[Vector]:
        return [self.get_column(position) for position in range(self.cols)]

    def __len__(self) -> int:
        return len(self.values)

    def get_column(self, position: int) -> Vector:
        if not 0 <= position < self.cols:
            return Vector.full(self.type, self.rows)
        return self.values.slice(position * self.rows, (position + 1) * self.rows)

    def get_row(self, position: int) -> Vector:
        return (
            Vector(self.type, self.data[position]) if 0 <= position < self.rows else Vector.full(self.type, self.cols)
        )

    def with_values(self, values: Vector) -> Matrix:
        """Return a matrix of `values` with the same shape and labels."""
        return Matrix(values, self.rows, self.cols, self.row_labels, self.col_labels, self.indexed)

    def get_cell_indices(self, rows: np.ndarray, cols: np.ndarray) -> np.ndarray:
        """Return the indices into `values` of the broadcast coordinates `rows` and `cols`, or -1 if out of range."""
        in_range = (rows >= 0) & (rows < self.rows) & (cols >= 0) & (cols < self.cols)
        return np.where(in_range, cols.astype(np.int64) * self.rows + rows, -1).ravel()

    def select(self, rows: np.ndarray | None, cols: np.ndarray | None) -> Matrix:
        """Return the submatrix of `rows` and `cols`. None selects all."""
        rows = np.arange(self.rows) if rows is None else rows
        cols = np.arange(self.cols) if cols is None else cols
        return Matrix(
            self.values.take(self.get_cell_indices(rows[None, :], cols[:, None])),
            len(rows),
            len(cols),
            None if self.row_labels is None else self.row_labels.take(rows),
            None if self.col_labels is None else self.col_labels.take(cols),
            self.indexed,
        )

    def transpose(self) -> Matrix:
        return Matrix.from_array(self.type, self.data.T, self.col_labels, self.row_labels, self.indexed and "matrix")

    def copy(self) -> Matrix:
        return self.with_values(self.values)

    def replace_contents(self, other: Matrix) -> None:
        for attribute in Matrix.__slots__:
            setattr(self, attribute, copy_value(getattr(other, attribute)))
