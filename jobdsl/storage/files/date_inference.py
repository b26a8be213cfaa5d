"""Detection of the date and time formats in a column of strings, in strptime notation.

%g, %f and %n are fractions of a second with up to three, six and nine digits.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass

_DIGIT_MASK = str.maketrans("0123456789", "1" * 10)
_MONTH_NAME = r"(?P<name>(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*)"
_DATE_FORMATS = {
    r"\d{4}(?P<s>[-./])\d\d?(?P=s)\d\d?": "%Y{s}%m{s}%d",
    r"\d\d?(?P<s>[-./])\d\d?(?P=s)\d{4}": "{first}{s}{second}{s}%Y",
    r"\d{4}年\d\d?月\d\d?日": "%Y年%m月%d日",
    rf"\d\d?(?P<s>[- /]?){_MONTH_NAME}(?P=s)\d{{4}}": "%d{s}{month}{s}%Y",
    rf"{_MONTH_NAME} \d\d?(?P<s>,?) \d{{4}}": "{month} %d{s} %Y",
    r"(?:19|20)\d\d(?:0[1-9]|1[0-2])(?:0[1-9]|[12]\d|3[01])": "%Y%m%d",
}
_TIME = r"\d\d?:\d\d(?:(?P<seconds>:\d\d)(?P<fraction>[.,]\d{1,9})?|(?P<m>m))?(?P<half> ?[ap]m)?"
_ZONE = r"Z|UTC|[-+]\d\d(?::?\d\d)?"
_DATE_PATTERNS = {
    re.compile(rf"{day}(?:(?P<gap>[T ]){_TIME}(?P<zone> ?(?:{_ZONE}))?)?", re.I): text
    for day, text in _DATE_FORMATS.items()
}
_TIME_PATTERN = re.compile(_TIME, re.I)
_SHORT_YEAR = re.compile(rf"(?:\d\d?([-/])\d\d?\1\d\d|\d\d\.\d\d\.\d\d|\d\d?-[a-z]{{3}}-\d\d)(?:[T ]{_TIME})?", re.I)
_OTHER_FORMATS = {
    re.compile(r"\d{4}\.\d\dM"): ("MONTH", "%Y.%mM"),
    re.compile(r"\d{4}-[01]\d"): ("MONTH", "%Y-%m"),
    re.compile(r"\d{4}\.\d\d\.\d\dT\d\d"): ("DATEHOUR", "%Y.%m.%dT%H"),
}
# Formats that look like numbers, and so apply only when a schema declares the type.
_DIGIT_ONLY_FORMATS = {
    "MONTH": ("%Y%m", "%Y.%m"),
    "DATETIME": ("%Y%m%d%H%M%S",),
    "TIMESTAMP": ("%Y%m%d%H%M%S%g",),
    "MINUTE": ("%H%M",),
    "SECOND": ("%H%M%S",),
    "TIME": ("%H%M%S%g",),
}

# From coarse to fine: a column gets the finest type among its values.
DATED_TYPES = ("MONTH", "DATE", "DATEHOUR", "DATETIME", "TIMESTAMP", "NANOTIMESTAMP")
TIME_OF_DAY_TYPES = ("MINUTE", "SECOND", "TIME", "NANOTIME")


@dataclass(frozen=True)
class DateFormat:
    """A detected format. In `format`, {first} and {second} represent day and month in an unknown order."""

    type: str
    format: str

    def resolve_order(self, day_first: bool) -> str:
        """Return the strptime format, with the day before the month if `day_first`."""
        first, second = ("%d", "%m") if day_first else ("%m", "%d")
        return self.format.replace("{first}", first).replace("{second}", second)


def detect_date_format(text: str) -> DateFormat | None:
    """Return the date or time format of `text`, or None if it has none.

    Digits are masked so that a column's values share a cache entry, except in 20240102 and 2024-01, where they matter.
    """
    return _detect_format(text if len(text) < 8 or text[:8].isdigit() else text.translate(_DIGIT_MASK))


@functools.lru_cache(256)
def _detect_format(text: str) -> DateFormat | None:
    for pattern, date_format in _DATE_PATTERNS.items():
        if match := pattern.fullmatch(text):
            parts = match.groupdict()
            month = "%b" if len(parts.get("name", "")) == 3 else "%B"
            date_format = date_format.replace("{s}", parts.get("s", "")).replace("{month}", month)
            if not match["gap"]:
                return DateFormat("DATE", date_format)
            time_format = _detect_time_format(match)
            type_name = {"TIME": "TIMESTAMP", "NANOTIME": "NANOTIMESTAMP"}.get(time_format.type, "DATETIME")
            zone = "%z" if match["zone"] else ""
            return DateFormat(type_name, date_format + match["gap"] + time_format.format + zone)
    if match := _TIME_PATTERN.fullmatch(text):
        return _detect_time_format(match)
    return next(
        (
            DateFormat(*type_and_format)
            for pattern, type_and_format in _OTHER_FORMATS.items()
            if pattern.fullmatch(text)
        ),
        None,
    )


def _detect_time_format(match: re.Match[str]) -> DateFormat:
    type_name = "MINUTE"
    time_format = "%I:%M" if match["half"] else "%H:%M"
    if match["seconds"]:
        type_name = "SECOND"
        time_format += ":%S"
    if fraction := match["fraction"]:
        separator = fraction[0]
        digit_count = len(fraction) - 1
        if digit_count <= 3:
            type_name = "TIME"
            time_format += separator + "%g"
        else:
            type_name = "NANOTIME"
            time_format += separator + ("%f" if digit_count <= 6 else "%n")
    return DateFormat(
        type_name, time_format + (match["m"] or "") + (match["half"][:-2] + "%p" if match["half"] else "")
    )


def find_time_zones(strings: Sequence[str]) -> set[str]:
    """Return the time zones, other than UTC, with which `strings` end."""
    zones = {match[0] for text in strings if (match := re.search(f"(?:{_ZONE})$", text))}
    return {f"UTC{zone}" for zone in zones if zone.strip("ZUTC+-:0")}


def has_short_year(text: str) -> bool:
    """Return whether the date `text` has a two-digit year, which makes the order of its fields ambiguous."""
    return _SHORT_YEAR.fullmatch(text) is not None


def is_in_datetime_range(text: str) -> bool:
    """Return whether the year in `text` is in range for DATETIME, which counts seconds in 32 bits."""
    year = re.search(r"\d{4}", text)
    return year is None or 1902 <= int(year[0]) <= 2037


def is_day_first(strings: Sequence[str]) -> bool | None:
    """Return whether the day precedes the month in `strings`, as in 13/01/2024, or None if both orders are valid."""
    for first, second in re.findall(r"(?m)^(\d\d?)[-./](\d\d?)[-./]\d{4}", "\n".join(strings)):
        if max(int(first), int(second)) > 12:
            return int(first) > 12
    return None


def get_digit_only_formats(type_name: str) -> tuple[str, ...]:
    """Return the formats without separators that the declared type `type_name` accepts."""
    return _DIGIT_ONLY_FORMATS.get(type_name, ())
