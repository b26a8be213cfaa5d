"""Printing of listings as a table or as JSON."""

from collections.abc import Mapping, Sequence
from typing import Any

import click
import msgspec

from jobdsl.display.text import format_field

_COLOURS = {
    "Finished": "green",
    "Recovered": "green",
    "Late": "yellow",
    "Blocked": "yellow",
    "Running": "cyan",
    "Error": "red",
    "Aborted": "red",
    "Missed": "yellow",
    "Skipped": "yellow",
}
_STATE_HEADERS = ("STATUS", "LAST OUTCOME")


def write_json(value: Any) -> None:
    """Print `value` as indented JSON, with times in ISO 8601 format."""
    click.echo(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)))


def write_fields(fields: Mapping[str, Any]) -> None:
    """Print one line for each non-empty entry of `fields`."""
    width = max(map(len, fields))
    for name, value in fields.items():
        if text := format_field(value):
            click.echo(f"{name.replace('_', '-'):{width}}  {text}")


def write_rows(
    rows: Sequence[Mapping[str, Any]], columns: Sequence[str], as_json: bool, if_empty: str, remarks: Sequence[str] = ()
) -> None:
    """Print `rows` as JSON with all fields, or as a table of the non-empty `columns`.

    `remarks` names columns of long text, which a terminal shows below their row. If there are no rows, print `if_empty`
    to stderr.
    """
    if as_json:
        write_json(rows)
        return
    if not rows:
        click.echo(if_empty, err=True)
        return
    from rich.console import Console

    from jobdsl.display.grid import Grid

    console = Console()
    if not console.is_terminal:
        columns = (*columns, *remarks)
        remarks = ()
    columns = [column for column in columns if any(row[column] not in (None, "") for row in rows)]
    grid = Grid(
        [column.replace("_", " ").upper() for column in columns],
        [[format_field(row[column]) for column in columns] for row in rows],
    )
    has_colours = bool(console.color_system) and not console.no_color
    header, *lines = grid.to_lines(style_cell=_colour_state if has_colours else None)
    click.echo(click.style(header, bold=True) if console.color_system else header)
    for row, line in zip(rows, lines, strict=True):
        click.echo("\n    ".join([line, *(format_field(row[column]) for column in remarks if row[column])]))


def _colour_state(header: str, cell: str) -> str:
    return click.style(cell, fg=_COLOURS[cell]) if header in _STATE_HEADERS and cell in _COLOURS else cell
