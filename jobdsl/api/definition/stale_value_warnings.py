"""Warns about captured values that their author probably expects to differ between runs."""

import datetime
import functools
import time
from collections.abc import Iterable
from typing import Any

_GENERATORS = {("random", "Random"), ("numpy", "RandomState"), ("numpy", "Generator")}
_DATE_FORMATS = ("%Y-%m-%d", "%Y%m%d", "%Y.%m.%d", "%Y/%m/%d", "%Y_%m_%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y")
_MAX_STRING_LENGTH = 1000
_MAX_ITEMS = 30
_SECONDS_IN_DAY = 86_400


def list_stale_value_warnings(values: Iterable[tuple[str, Any]]) -> list[str]:
    """Return the warnings for `values`, which are pairs of a label and a value."""
    warnings = {}
    for name, value in values:
        value_type = type(value)
        if (value_type.__module__.partition(".")[0], value_type.__name__) in _GENERATORS:
            warnings[name] = (
                f"{name} is a random generator, which is stored as it is now, so every run will draw the same numbers. "
                "For new ones, make it inside the job."
            )
        elif _contains_recent_date(value):
            warnings[name] = (
                f"{name} holds a date or time of about now, and every run will get that same value. "
                "Compute it inside the job instead, or use run_date."
            )
    return list(warnings.values())


def _contains_recent_date(value: Any, depth: int = 3) -> bool:
    value_type = type(value)
    if value_type in (dict, list, tuple):
        items = value.values() if value_type is dict else value
        return depth > 0 and len(items) < _MAX_ITEMS and any(_contains_recent_date(item, depth - 1) for item in items)
    if value_type is float:
        return 0 <= time.time() - value < _SECONDS_IN_DAY
    if value_type.__name__ == "DatetimeIndex" and len(value):
        value = value[-1]
    if value_type.__name__ in ("datetime64", "PosixPath", "Period") or isinstance(value, datetime.date):
        value = str(value)
    is_short_string = isinstance(value, str) and 8 <= len(value) < _MAX_STRING_LENGTH
    return is_short_string and any(day in value for day in _format_recent_dates(datetime.date.today()))


@functools.lru_cache(maxsize=1)
def _format_recent_dates(today: datetime.date) -> list[str]:
    """Return `today`, yesterday and the previous weekday in each date format. Yesterday is today in some time zones."""
    days = (today - datetime.timedelta(days=offset) for offset in (0, 1, {0: 3, 6: 2}.get(today.weekday(), 1)))
    return [f"{day:{pattern}}" for day in days for pattern in _DATE_FORMATS]
