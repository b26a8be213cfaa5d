"""The pattern of the option `wait_for`: a path with wildcards, the run's date and the previous trading day."""

import contextlib
import glob
import os
import re
from collections.abc import Callable
from datetime import date, timedelta
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.triggers import TradingCalendar

_FIELD = re.compile(r"\{([^{}]*)\}")
_DATE_PART = re.compile("yyyy|yy|MM|dd")
_FORMAT = re.compile(rf"(?:{_DATE_PART.pattern}|[-_./ ])+")
_WILDCARD = re.compile(r"[*?[]")
# The suffixes that browsers and transfer programs add to a file until it is complete.
_PARTIAL_SUFFIX = re.compile(
    r"\.(part|partial|filepart|crdownload|download|tmp|temp|incomplete|inprogress|uploading|_copying_)\Z", re.IGNORECASE
)
_MAX_CLOSURE_DAYS = 366


def check_pattern(pattern: str) -> None:
    """Raise `Error` if `pattern` has a field in braces that is not a date."""
    if unknown := _FIELD.search(fill_dates(_split_literal_directory(pattern)[1], date.min, lambda: date.min)):
        raise Error(
            f"the run's date is written as {{date}} or {{yyyyMMdd}}, not {unknown[0]}. "
            "Other formats go after a colon, as in {date:yyyy/MM/dd}, and the previous trading day is {previous}."
        )


def fill_dates(pattern: str, day: date, previous: Callable[[], date]) -> str:
    """Return `pattern` with `{date}` and `{yyyyMMdd}` replaced by `day`, and `{previous}` by `previous()`.

    A field may have a format, as in `{previous:yyyyMMdd}`. Unknown fields are left unchanged.
    """

    def substitute_field(field: re.Match[str]) -> str:
        name, colon, date_format = field[1].partition(":")
        if not colon:
            name, date_format = ("date", name) if name == "yyyyMMdd" else (name, "yyyy-MM-dd")
        if name not in ("date", "previous") or not (_FORMAT.fullmatch(date_format) and _DATE_PART.search(date_format)):
            return field[0]
        year, month, day_of_month = (day if name == "date" else previous()).isoformat().split("-")
        parts = {"yyyy": year, "yy": year[2:], "MM": month, "dd": day_of_month}
        return _DATE_PART.sub(lambda part: parts[part[0]], date_format)

    directory, remainder = _split_literal_directory(pattern)
    return directory + _FIELD.sub(substitute_field, remainder)


def _split_literal_directory(pattern: str) -> tuple[str, str]:
    """Split `pattern` after the last existing directory that has braces in its name, which are not fields."""
    for end in reversed([match.end() for match in re.finditer(r"\}[^/]*/", pattern)]):
        if os.path.isdir(pattern[:end]):  # noqa: PTH112  The prefix is text, which `Path` would normalize.
            return pattern[:end], pattern[end:]
    return "", pattern


def find_previous_trading_day(day: date, calendar: TradingCalendar | None) -> date:
    """Return the last day before `day` on which `calendar` is open, or the previous weekday without a calendar."""
    for candidate in (day - timedelta(days=offset) for offset in range(1, _MAX_CLOSURE_DAYS)):
        if calendar.is_open(candidate) if calendar else candidate.isoweekday() <= 5:
            return candidate
    raise Error(f"The calendar has no trading day in the year before {day}.")


def stat_matching_files(pattern: str) -> dict[str, tuple[int, int]]:
    """Return the size and modification time of each file that matches `pattern`, ordered by path."""
    try:
        path = Path(pattern)
        # An existing prefix is taken literally, so a directory may have brackets in its name.
        root = next(prefix for prefix in (path, *path.parents) if not _WILDCARD.search(str(prefix)) or prefix.exists())
        relative_pattern = str(path.relative_to(root))
        names = glob.glob(relative_pattern, root_dir=root, recursive=True) if root != path else [relative_pattern]  # noqa: PTH207  Skips hidden files.
    except OSError, ValueError, StopIteration:
        return {}
    files = {}
    for match in (root / name for name in sorted(names)):
        with contextlib.suppress(OSError, ValueError):  # It has just been renamed, or is a broken symlink.
            status = match.stat()
            files[str(match)] = status.st_size, status.st_mtime_ns
    return files


def select_complete_files(pattern: str, files: dict[str, tuple[int, int]]) -> list[str]:
    """Return the paths among `files`, the matches of `pattern`, that are not the start of a transfer.

    A file that `pattern` names exactly may be empty, as a marker is.
    """
    name = Path(pattern).name
    accepts_partial_suffix = bool(_PARTIAL_SUFFIX.search(name))
    return [
        path
        for path, (size, _) in files.items()
        if Path(path).name == name or (size and (accepts_partial_suffix or not _PARTIAL_SUFFIX.search(path)))
    ]


def encode_path(path: str) -> str:
    """Return the absolute `path` in a form that a record can store: a file URI if it is not valid UTF-8."""
    return path if path.encode(errors="replace").decode() == path else Path(path).as_uri()


def decode_path(stored: str) -> str:
    """Return the path that `encode_path` converted to `stored`."""
    return str(Path.from_uri(stored)) if stored.startswith("file:") else stored
