"""Formatting of counts, long strings and listing fields. It does not import NumPy, so that commands start fast."""

from datetime import datetime

ELLIPSIS = "…"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun` in the singular or plural: "1 row", "1,200 rows"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def format_job_status(status: str) -> str:
    """Return "Scheduled" for either `status` of a job that awaits its time, and any other `status` unchanged."""
    return "Scheduled" if status in ("New", "Rescheduled") else status


def truncate_text(text: str, max_length: int) -> str:
    """Return the first `max_length` characters of `text`, followed by an ellipsis if any were removed."""
    return text if len(text) <= max_length else text[:max_length] + ELLIPSIS


def format_field(value: object) -> str:
    """Format `value`, a field of a job or run listing, as one line of printable text."""
    match value:
        case None:
            return ""
        case datetime():
            return f"{value:%a %Y-%m-%d %H:%M:%S}"
        case dict():
            text = ", ".join(f"{name}={item}" for name, item in value.items())
        case list():
            text = ", ".join(value)
        case _:
            text = str(value)
    first_line, _, other_lines = text.strip().partition("\n")
    printable = "".join(character if character.isprintable() else " " for character in first_line)
    return f"{printable} ..." if other_lines else printable
