"""The holidays that users add: `holidays/<CALENDAR>.txt` in the home, one date a line."""

import os
import re
from collections.abc import Iterable
from datetime import date
from functools import lru_cache
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.home import write_durably
from jobdsl.triggers.calendars import resolve_exchange_code
from jobdsl.triggers.parsing import parse_date


def read_holidays(home: Path, calendar: str | None) -> frozenset[date]:
    """Return the holidays added to `home` under any alias of `calendar`. A file is reread only when it changes."""
    if calendar is None:
        return frozenset()
    try:
        files = [
            path
            for path in (home / "holidays").glob("*.txt")
            if _normalize_name(path.stem) == _normalize_name(calendar)
        ]
        versions = [(path, path.stat()) for path in files]
        return frozenset().union(
            *(_read_holiday_file(path, (s.st_ino, s.st_mtime_ns, s.st_size)) for path, s in versions)
        )
    except OSError as error:
        raise Error(f"Cannot read the holidays of {calendar}: {error}") from None


def stat_holiday_files(home: Path) -> frozenset[tuple[object, ...]]:
    """Return a value that changes whenever a holiday file of `home` does."""
    try:
        with os.scandir(f"{home}/holidays") as entries:
            statuses = [(entry.name, entry.stat()) for entry in entries if entry.name.endswith(".txt")]
    except OSError:
        return frozenset()
    return frozenset((name, status.st_ino, status.st_mtime_ns, status.st_size) for name, status in statuses)


def add_holidays(home: Path, calendar: str, days: Iterable[date]) -> None:
    """Append the `days` that the file of `calendar` lacks. Existing lines are preserved."""
    from filelock import FileLock

    if not re.fullmatch(r"\w{1,32}", calendar, re.ASCII):
        raise Error(f"A calendar's name is up to 32 letters, digits and underscores, not {calendar!r}.")
    path = home / "holidays" / f"{_normalize_name(calendar)}.txt"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            added = sorted(set(days) - read_holidays(home, calendar))
            lines = path.read_bytes().splitlines() if path.exists() else []
            write_durably(path, b"".join(line + b"\n" for line in lines + [str(day).encode() for day in added]))
    except OSError as error:
        raise Error(f"Cannot save the holidays of {calendar}: {error}") from None


def _normalize_name(calendar: str) -> str:
    return resolve_exchange_code(calendar) or calendar.upper()


@lru_cache(maxsize=256)
def _read_holiday_file(path: Path, version: tuple[int, ...]) -> frozenset[date]:
    lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    entries = ((number, line.partition("#")[0].strip()) for number, line in enumerate(lines, 1))
    return frozenset(parse_date(text, f"Line {number} of {path}") for number, text in entries if text)
