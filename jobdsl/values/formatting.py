"""Formatting of values for `print` and the console."""

from collections.abc import Sequence

import numpy as np

from jobdsl.values.base import Column
from jobdsl.values.mappings import Dictionary, Set
from jobdsl.values.matrices import Matrix
from jobdsl.values.scalars import Duration, Scalar, get_raw, get_value_type, is_null, is_scalar
from jobdsl.values.sequences import Pair, Tuple
from jobdsl.values.tables import Table
from jobdsl.values.temporal import format_temporal
from jobdsl.values.types import BOOL, CHAR, UUID, Value
from jobdsl.values.vectors import Vector

MAX_DISPLAYED_ITEMS = 100
MAX_DISPLAYED_ROWS = 100

NULL_SUFFIXES = {
    "BOOL": "b", "CHAR": "c", "SHORT": "h", "INT": "i", "LONG": "l", "FLOAT": "f", "DOUBLE": "F", "DATE": "d",
    "MONTH": "M", "TIME": "t", "MINUTE": "m", "SECOND": "s", "DATETIME": "D", "TIMESTAMP": "T", "NANOTIME": "n",
    "NANOTIMESTAMP": "N",
}  # fmt: skip


def format_float(number: float) -> str:
    """Format `number` with up to six decimals, in scientific notation if it is very large or small."""
    if number != number:
        return ""
    if number and not 1e-6 <= abs(number) < 1e15:
        mantissa, exponent = f"{number:.6E}".split("E")
        return f"{mantissa.rstrip('0').rstrip('.')}E{int(exponent)}"
    return f"{number + 0.0:.6f}".rstrip("0").rstrip(".")


def format_scalar(x: Value) -> str:
    """Format the scalar `x` as the script's `string` does: unquoted, and empty if null."""
    if type(x) in (str, int, Duration):
        return str(x)
    if is_null(x):
        return ""
    kind, raw = get_value_type(x), get_raw(x)
    if kind.is_floating:
        return format_float(raw)
    if kind is BOOL:
        return "true" if x else "false"
    if kind.is_temporal:
        return str(format_temporal(np.array([raw], kind.dtype), kind)[0])
    return chr(raw) if kind is CHAR and _is_printable(raw) else str(raw)


def _is_printable(code: int) -> bool:
    return 32 <= code < 127 or code in (9, 10, 13)


def format_vector(x: Vector) -> list[str]:
    """Return `format_scalar` of each item of `x`."""
    if x.type.dtype.kind == "O":
        return x.data.tolist()
    if x.type.is_temporal:
        return np.where(x.get_null_mask(), "", format_temporal(x.data, x.type)).tolist()
    if x.type.is_integral and x.type is not CHAR and not x.has_nulls:
        return list(map(str, x.data.tolist()))
    return list(map(format_float, x.data.tolist()) if x.type.is_floating else map(format_scalar, x))


def format_item(x: Value) -> str:
    """Format `x` as an item of a container, where strings are quoted."""
    if not is_scalar(x):
        return to_text(x)
    if isinstance(x, str):
        return x and f'"{x}"'
    if isinstance(x, Scalar) and x.type is CHAR:
        if is_null(x):
            return ""
        return f"'{chr(x.raw)}'" if 32 <= x.raw < 127 else str(x.raw)
    return format_scalar(x)


def to_text(x: Value) -> str:
    """Format `x` for `print` and the console. Long containers are truncated with "..."."""
    if is_scalar(x):
        if is_null(x) and (suffix := NULL_SUFFIXES.get(get_value_type(x).name)):
            return f"00{suffix}"
        if is_null(x) and get_value_type(x) is UUID:
            return "00000000-0000-0000-0000-000000000000"
        return x if isinstance(x, str) else format_item(x)
    if isinstance(x, Column):
        return f"({_format_items(x)})" if isinstance(x, Tuple) else f"[{_format_items(x)}]"
    if isinstance(x, Pair):
        return f"{format_item(x.first)} : {format_item(x.second)}"
    if isinstance(x, Set):
        return f"set({_format_items(x.keys())})"
    if isinstance(x, Dictionary):
        keys = format_vector(x.keys().slice(0, MAX_DISPLAYED_ROWS))
        lines = [f"{key}->{_format_entry(value)}" for key, value in zip(keys, x.entries.values(), strict=False)]
        return _join_lines(lines, is_truncated=len(x) > MAX_DISPLAYED_ROWS)
    if isinstance(x, Matrix):
        return _format_matrix(x)
    if isinstance(x, Table):
        head = x.slice(0, MAX_DISPLAYED_ROWS + 1)
        lines = _format_grid(
            head.names, [format_column_cells(column.slice(0, MAX_DISPLAYED_ROWS)) for column in head.columns]
        )
        return _join_lines([line.rstrip() for line in lines], is_truncated=len(head) > MAX_DISPLAYED_ROWS)
    return x.to_string()


def _join_lines(lines: list[str], is_truncated: bool) -> str:
    return "\n".join([*lines, "..."] if is_truncated else lines)


def _format_items(x: Column) -> str:
    text = ",".join(
        f"{format_item(item)}\n" if _is_multiline(item) else format_item(item)
        for item in x.slice(0, MAX_DISPLAYED_ITEMS)
    )
    return f"{text}..." if len(x) > MAX_DISPLAYED_ITEMS else text


def _is_multiline(x: Value) -> bool:
    return isinstance(x, Table | Matrix | Dictionary)


def _format_entry(value: Value) -> str:
    text = value if isinstance(value, str) else format_item(value)
    return f"\n{text}" if _is_multiline(value) else text


def format_column_cells(column: Column) -> list[str]:
    """Format the items of `column` as table cells."""
    if isinstance(column, Vector) and column.type is not CHAR:
        return format_vector(column)
    return [item if isinstance(item, str) else format_item(item).replace("\n", " ") for item in column]


def _format_grid(headers: Sequence[str], columns: Sequence[list[str]]) -> list[str]:
    padded = []
    for header, cells in zip(headers, columns, strict=True):
        width = max(map(len, [header, *cells]))
        padded.append([header.ljust(width), "-" * width, *(cell.ljust(width) for cell in cells)])
    return [" ".join(line) for line in zip(*padded, strict=True)]


def _format_matrix(x: Matrix) -> str:
    head = x.select(np.arange(min(x.rows, MAX_DISPLAYED_ROWS)), np.arange(min(x.cols, MAX_DISPLAYED_ITEMS)))
    headers = [f"#{i}" for i in range(head.cols)] if head.col_labels is None else format_vector(head.col_labels)
    lines = _format_grid(headers, [format_column_cells(column) for column in head.columns])
    if head.row_labels is not None and lines:
        labels = format_vector(head.row_labels)
        width = max(map(len, labels), default=0)
        margin = [" " * (width + 1)] * 2 + [f"{label.ljust(width)}|" for label in labels]
        lines = [left + line for left, line in zip(margin, lines, strict=True)]
    return _join_lines([line.rstrip() for line in lines], is_truncated=len(head) < len(x))
