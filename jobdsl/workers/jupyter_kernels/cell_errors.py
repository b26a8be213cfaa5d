"""Formats the error of a failed cell, with cell and line numbers as the notebook's author sees them."""

import re
import traceback
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jobdsl.pickling.sources import is_user_file
from jobdsl.redaction import mask_passwords
from jobdsl.workers.tracebacks import format_frame_headline, format_headline

_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
# Matches a traceback frame of IPython 8 and later, and the location in a script error.
_CELL_LOCATION = re.compile(r"(?:Cell )?In ?\[(\d+)\], line (\d+)(: )?")
_CELL_LABEL = re.compile(r"In ?\[(\d+)\]")
_CELL_FILE = re.compile(r"^<|/ipykernel_\d+/")

# A filename or cell label, a line number and a function name.
CallSite = tuple[str, int, str]


class CellSource(NamedTuple):
    """A cell's source, and its location, such as `report.ipynb, cell 2`."""

    location: str
    text: str


def describe_cell_error(
    failed_cell: CellSource,
    cause: str,
    trace: str,
    frames: Sequence[CallSite],
    executed: Mapping[int, CellSource],
    is_python: bool,
) -> str:
    """Return the error text for `failed_cell`, headed by the innermost line of user code.

    `executed` maps execution counts to the earlier cells. `frames` are the exception's, if the kernel sent them.
    Otherwise the location is parsed from `trace`.
    """

    def locate_line(count: str, line: int) -> tuple[CellSource, int]:
        source = executed.get(int(count), failed_cell)
        return source, line + (_count_leading_blank_lines(source.text) if is_python else 0)

    def renumber_location(match: re.Match[str]) -> str:
        source, line = locate_line(match[1], int(match[2]))
        return f"{source.location}, line {line}{match[3] or ''}"

    def format_first_line() -> str:
        for filename, line, function in reversed(frames):
            if cell := _CELL_LABEL.fullmatch(filename):
                return _format_cell_headline(*locate_line(cell[1], line), cause)
            if filename.startswith("<timed ") and function == "<module>" and failed_cell.text.lstrip().startswith("%%"):
                magic_line = _count_leading_blank_lines(failed_cell.text) + 1
                magic_body = failed_cell.text.lstrip().partition("\n")[2]
                return _format_cell_headline(
                    failed_cell, magic_line + _count_leading_blank_lines(magic_body) + line, cause
                )
            if is_user_file(filename) and not _CELL_FILE.search(filename):
                return format_frame_headline(traceback.FrameSummary(filename, line, function), cause)
        if matches := _CELL_LOCATION.findall(trace):
            count, line_text, _ = matches[-1 if is_python else 0]
            return _format_cell_headline(*locate_line(count, int(line_text)), cause)
        return f"{failed_cell.location}: {cause}"

    trace = _ANSI_COLOR.sub("", trace).lstrip("-\n")
    cause = _CELL_LOCATION.sub("", cause.partition("\n")[0])
    return f"{format_first_line()}\n{_CELL_LOCATION.sub(renumber_location, trace)}".strip()


def _format_cell_headline(source: CellSource, line: int, cause: str) -> str:
    return format_headline(
        source.location, line, "".join(mask_passwords(source.text).split("\n")[line - 1 : line]), cause
    )


def _count_leading_blank_lines(text: str) -> int:
    """Count the leading blank lines of `text`, which IPython strips before it numbers the rest."""
    return text.removesuffix(text.lstrip()).count("\n")
