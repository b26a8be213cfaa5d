"""The types of job options: how a value is parsed into its stored form, and exported as a keyword argument again."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import time, timedelta
from pathlib import Path
from typing import Any, Literal

from jobdsl.errors import Error
from jobdsl.scheduling.alert_urls import is_address, is_url
from jobdsl.scheduling.file_sensor import check_pattern
from jobdsl.sizes import format_exact_size, parse_size
from jobdsl.triggers import get_timezone, parse_duration

Duration = float | str | timedelta
Names = str | Iterable[str]

_URL_SEPARATOR = re.compile(r"[,;\s]+(?=[\w+.-]+://|\$)")


def _keep_value(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class OptionType:
    """The conversions that options of one type share.

    Attributes:
        expected: The valid values, for error messages.
        parse: Converts a keyword argument to the stored value, which the stored field's annotation then validates.
        export: Converts the stored value to a keyword argument made of strings, numbers, lists and dictionaries.
        syntax: The form on a command line or in a form field. "names" are separated by commas. "lines" may contain
            commas, so each needs its own flag or line, as do "assignments", which are NAME=VALUE. A "block" is one
            string that may have several lines.
    """

    expected: str
    parse: Callable[[Any], Any] = _keep_value
    export: Callable[[Any], Any] = _keep_value
    syntax: Literal["string", "integer", "flag", "names", "lines", "assignments", "block"] = "string"


def format_option_value(value: object, separator: str = ", ") -> str:
    """Format the exported option `value` as text, with `separator` between the items of a list or dictionary."""
    if isinstance(value, Mapping):
        value = [f"{name}={amount:.15g}" for name, amount in value.items()]
    if isinstance(value, list):
        return separator.join(value)
    if isinstance(value, bool):
        return "yes" if value else ""
    return "" if value is None else str(value)


def format_duration(seconds: float) -> str:
    """Format `seconds` as a duration option, in the largest unit that divides it exactly."""
    units = ((86_400, "d"), (3600, "h"), (60, "m"))
    size, unit = next(((size, unit) for size, unit in units if seconds and not seconds % size), (1, "s"))
    return f"{seconds / size:.6f}".rstrip("0").rstrip(".") + unit


def normalize_names(value: Names) -> tuple[str, ...]:
    """Return `value`, one name or several, as a tuple without duplicates."""
    return tuple(dict.fromkeys([value] if isinstance(value, str) else value))


def _parse_addresses(value: Any) -> tuple[str, ...]:
    from jobdsl.mail import parse_addresses

    return tuple(parse_addresses(normalize_names(value)))


def _parse_alerts(value: Any) -> tuple[str, ...]:
    entries: list[str] = []
    for text in normalize_names(value):
        for chunk in filter(None, _URL_SEPARATOR.split(text.strip())):
            if is_address(chunk):
                entries += _parse_addresses(chunk)
                continue
            # A comma within a URL's query belongs to the URL.
            url, *rest = re.split(r",?\s+" if "?" in chunk else r"[,\s]+(?=\S*@|.*<)", chunk, maxsplit=1)
            entries += [_parse_alert_url(url), *_parse_addresses(rest)] if rest else [_parse_alert_url(url)]
    return normalize_names(entries)


def _parse_alert_url(text: str) -> str:
    """Validate the alert URL or variable reference `text`. Errors quote only a URL's scheme, as it may hold a token."""
    if text.startswith("$"):
        if not (variable := re.fullmatch(r"\$(\w+)|\$\{(\w+)\}", text)):
            raise Error(f"a variable of the home's env file must have the form $NAME, not {text}.")
        return f"${variable[1] or variable[2]}"
    if is_url(text):
        import apprise

        if apprise.Apprise.instantiate(text) is None:
            hint = " For a webhook, use json:// or jsons://." if text.startswith("http") else ""
            raise Error(f"the {text.partition(':')[0][:20]}:// URL is not a valid Apprise URL.{hint}")
    return text


def _parse_wait_for(value: Any) -> str:
    check_pattern(os.fspath(value))
    return str(Path(value).expanduser().absolute())


def _parse_time_or_duration(value: Any) -> str | float:
    text = value.isoformat() if isinstance(value, time) else value
    if not (isinstance(text, str) and ":" in text):
        try:
            return parse_duration(value)
        except Error as error:
            raise Error(f"{error} A time of day has the form 18:30.") from None
    return re.sub(r"(?<=:\d\d)(:00|m)$", "", text.strip()).zfill(5)


def _export_time_or_duration(value: str | float) -> str:
    return value if isinstance(value, str) else format_duration(value)


_STRINGS = "a string or a list of strings"

TEXT = OptionType("text")
BLOCK = OptionType("text", syntax="block")
ARGUMENTS = OptionType("a list, or a command line", syntax="lines")
INTEGER = OptionType("an integer", syntax="integer")
FLAG = OptionType("true or false", syntax="flag")
NAMES = OptionType(_STRINGS, normalize_names, list, "names")
ADDRESSES = OptionType(_STRINGS, _parse_addresses, list, "names")
ALERTS = OptionType(_STRINGS, _parse_alerts, list, "lines")
DURATION = OptionType("a positive duration of at most ten years", parse_duration, format_duration)
SIZE = OptionType("a size of at least 1MB, such as 500M or 4G", lambda value: parse_size(str(value)), format_exact_size)
TIME_OR_DURATION = OptionType(
    "a duration, or a time of day such as 18:30", _parse_time_or_duration, _export_time_or_duration
)
TIMEZONE = OptionType("text", lambda value: get_timezone(str(value)).key)
FILE_PATTERN = OptionType("a path", _parse_wait_for)
AMOUNTS = OptionType(
    "a dictionary of names and amounts", lambda amounts: tuple(sorted(dict(amounts).items())), dict, "assignments"
)
