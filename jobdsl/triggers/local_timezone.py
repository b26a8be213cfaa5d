"""Finds the IANA name of the local time zone. A job stores a name, but a system often has only a TZif file."""

import contextlib
import itertools
import os
import re
import time
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from zoneinfo import TZPATH, ZoneInfo, available_timezones

from jobdsl.errors import Error
from jobdsl.triggers.zones import SECONDS_PER_DAY, get_timezone

_LOCALTIME_FILE = "/etc/localtime"
# The POSIX form without daylight saving, as in CST-8. Offsets in the Etc names are also positive westward.
_FIXED_OFFSET = re.compile(r"(?:[A-Za-z]{3,}|<[\w+-]+>)([+-]?\d{1,2})(?::00){0,2}")
_SAMPLE_INTERVAL_SECONDS = 7 * SECONDS_PER_DAY
_SAMPLE_HORIZON_SECONDS = 730 * SECONDS_PER_DAY


def get_local_timezone(default: str = "") -> str:
    """Return the IANA name of the local time zone. If there is none, return `default` or raise `Error`."""
    name = os.environ.get("TZ", _LOCALTIME_FILE).removeprefix(":") or "UTC"
    if fixed := _FIXED_OFFSET.fullmatch(name):
        name = f"Etc/GMT{int(fixed[1]):+d}" if int(fixed[1]) else "UTC"
    try:
        return _identify_zone_file(name) if name.startswith("/") else get_timezone(name).key
    except Error as error:
        if default:
            return default
        raise Error(f"Cannot determine the local time zone. {error} Set the option timezone, or TZ.") from None


def _identify_zone_file(path: str) -> str:
    try:
        stat = os.stat(path)  # noqa: PTH116  This runs for every submission.
    except OSError as error:
        if path == _LOCALTIME_FILE:
            return "UTC"
        raise Error(f"{path}: {error.strerror}.") from None
    return _find_zone_by_rules(path, (stat.st_ino, stat.st_mtime_ns))


@lru_cache(maxsize=8)
def _find_zone_by_rules(file_name: str, version: tuple[int, int]) -> str:
    """Return the name of a zone whose rules equal those in `file_name`. `version` only invalidates the cache.

    A name that the system reports is only a candidate, because the file may be a copy or a bind mount.
    """
    path = Path(file_name)
    try:
        with path.open("rb") as file:
            rules = ZoneInfo.from_file(file)
    except Exception as error:  # A truncated file raises several exception types.
        raise Error(f"{path} is not a time zone file ({error}).") from None
    instants = range(int(time.time()) + _SAMPLE_HORIZON_SECONDS, 0, -_SAMPLE_INTERVAL_SECONDS)
    is_utc = not any(_get_offset_and_name(rules, instant)[0] for instant in instants[:104])
    linked_name = str(path.resolve()).partition("/zoneinfo/")[2]
    for name in filter(None, itertools.chain([linked_name], _iter_candidate_names())):
        # If the file is mounted over a link to UTC's file, ZoneInfo also finds these rules under that name.
        if not is_utc and name.endswith(("UTC", "UCT", "Universal", "Zulu")):
            continue
        with contextlib.suppress(Error):
            zone = get_timezone(name)
            if name == linked_name or all(
                _get_offset_and_name(zone, instant) == _get_offset_and_name(rules, instant) for instant in instants
            ):
                return name
    raise Error(f"No known zone has the rules of {path}.")


def _iter_candidate_names() -> Iterator[str]:
    """Yield candidate zone names, the most likely first and canonical names before aliases."""
    import tzlocal

    with contextlib.suppress(KeyError, ValueError):
        yield tzlocal.get_localzone_name() or "UTC"
    yield "UTC"
    for table in filter(Path.exists, (Path(directory, "zone1970.tab") for directory in TZPATH)):
        yield from (line.split("\t")[2] for line in table.read_text("utf-8").splitlines() if line[:1] not in "#")
    yield from sorted(available_timezones() - {"localtime"})


def _get_offset_and_name(zone: ZoneInfo, instant: int) -> tuple[object, object]:
    timestamp = datetime.fromtimestamp(instant, zone)
    return timestamp.utcoffset(), timestamp.tzname()
