"""Pagination and export of a run's value."""

import itertools
import math
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, BinaryIO

import msgspec

from jobdsl.dashboard.messages import Row
from jobdsl.display.documents import render_media
from jobdsl.display.grid import Grid
from jobdsl.display.summaries import (
    MAX_CELL_LENGTH,
    is_collection,
    is_number,
    iter_items,
    summarize_value,
    truncate_cell,
)
from jobdsl.display.views import Opaque, TableView, format_value, load_view, to_json_value
from jobdsl.errors import Error, NotFound

PAGE_ROWS = 50
_MAX_COLUMNS = 200
_MAX_TEXT_LENGTH = 100_000


def get_value_page(packed: memoryview, path: Sequence[int], offset: int) -> Row:
    """Return the page at `offset` of the item at `path` in `packed`.

    `breadcrumbs` lists the keys along `path`, and `formats` the available download formats.
    """
    value, breadcrumbs = _resolve_path(load_view(packed), path)
    page: Row = {"breadcrumbs": breadcrumbs, "formats": ["json"]}
    if isinstance(value, Opaque):
        return page | _get_opaque_page(value)
    if isinstance(value, TableView):
        page |= _get_table_page(value, offset)
    elif is_collection(value):
        items = itertools.islice(iter_items(value, offset), PAGE_ROWS)
        page["items"] = [
            {"key": truncate_cell(key), "text": summarize_value(item), "is_expandable": _is_expandable(item)}
            for key, item in items
        ]
    else:
        text = "None" if value is None else truncate_cell(format_value(value), _MAX_TEXT_LENGTH)
        return page | {"text": text, "is_number": is_number(value)}
    next_offset = offset + PAGE_ROWS
    pagination = {"total": len(value), "offset": offset, "next": next_offset if next_offset < len(value) else None}
    return {"message": f"{summarize_value(value)}."} | page | pagination


def write_value(packed: memoryview, path: Sequence[int], format: str, file: BinaryIO) -> list[str]:
    """Write the item at `path` in `packed` to `file`, and return the keys along `path`.

    `format` is "csv", "spreadsheet.csv", "parquet" or "json".
    """
    value, keys = _resolve_path(load_view(packed), path)
    if format == "json":
        file.write(msgspec.json.encode(to_json_value(value)))
    elif not isinstance(value, TableView):
        raise Error(f"Only a table can be written as {format}, not a value of type {type(value).__name__}.")
    elif format == "parquet":
        value.write_parquet(file)
    else:
        value.write_csv(file, for_spreadsheet=format == "spreadsheet.csv")
    return keys


def extract_number(packed: memoryview) -> Row | None:
    """Return `packed` as a float for plotting and as exact text, or None if it is not a number.

    The float is None if it is not finite.
    """
    value = load_view(packed)
    if not is_number(value):
        return None
    number = float(Decimal(format_value(value)))
    return {"number": number if math.isfinite(number) else None, "text": format_value(value)}


def _get_table_page(table: TableView, offset: int) -> Row:
    grid = Grid.from_range(table, offset, offset + PAGE_ROWS, _MAX_COLUMNS)
    page: Row = {
        "columns": [truncate_cell(name) for name in grid.names],
        "types": grid.types,
        "rows": [[truncate_cell(cell) for cell in row] for row in grid.rows],
        "formats": ["csv", "spreadsheet.csv", "parquet"],
    }
    if len(table.names) > _MAX_COLUMNS:
        page["message"] = f"{summarize_value(table)}. The first {_MAX_COLUMNS} are shown, and a download has them all."
    return page


def _get_opaque_page(value: Opaque) -> Row:
    if document := render_media(value.media):
        return {"document": document, "formats": []}
    if "image/png" in value.media:
        return {"images": [value.media["image/png"]], "formats": []}
    message = f"A Python {value.kind}, which could run code if it were loaded here. %getJobReturn loads it."
    return {"message": message, "text": truncate_cell(value.text, _MAX_TEXT_LENGTH), "formats": []}


def _resolve_path(value: Any, path: Sequence[int]) -> tuple[Any, list[str]]:
    breadcrumbs = []
    for index in path:
        if not is_collection(value) or index >= len(value):
            raise NotFound(f"The value has no such item: index {index} does not exist.")
        key, value = next(iter_items(value, index))
        breadcrumbs.append(truncate_cell(key))
    return value, breadcrumbs


def _is_expandable(value: Any) -> bool:
    is_long = isinstance(value, str) and len(value) > MAX_CELL_LENGTH
    return is_long or isinstance(value, TableView | Opaque) or is_collection(value)
