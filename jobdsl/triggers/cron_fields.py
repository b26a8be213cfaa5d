"""One field of a cron expression: values, ranges, steps and lists."""

import re
from functools import lru_cache
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.triggers.descriptions import MONTHS, WEEKDAYS

_ITEM = re.compile(r"(?:\*|(?P<first>\w+)(?:-(?P<last>\w+))?|(?=/))(?:/(?P<step>\d{1,4}))?", re.ASCII)


class Field(NamedTuple):
    """The valid values of one field of a cron expression."""

    name: str
    low: int
    high: int
    # The period of the values, so that FRI-MON can wrap around. None for years.
    cycle: int | None
    value_names: tuple[str, ...] = ()

    def make_error(self, text: str, reason: str) -> Error:
        """Return the error for the invalid field value `text`."""
        return Error(f"the {self.name} field has {text!r}, but {reason}")

    def parse_value(self, text: str) -> int:
        """Return the value of the number or name `text`. Raise `Error` if it is out of range."""
        for number, name in enumerate(self.value_names, self.low):
            if text in (name.upper(), name[:3].upper()):
                return number
        if re.fullmatch("[0-9]{1,4}", text) and self.low <= int(text) <= self.high:
            return int(text)
        names = f" or {self.value_names[0][:3]} to {self.value_names[-1][:3]}" if self.value_names else ""
        raise self.make_error(text, f"its values are {self.low} to {self.high}{names}")


SECOND = Field("second", 0, 59, 60)
MINUTE = Field("minute", 0, 59, 60)
HOUR = Field("hour", 0, 23, 24)
MONTH_DAY = Field("day-of-month", 1, 31, 31)
MONTH = Field("month", 1, 12, 12, MONTHS)
QUARTZ_WEEKDAY = Field("day-of-week", 1, 7, 7, WEEKDAYS)
UNIX_WEEKDAY = Field("day-of-week", 0, 7, 7, WEEKDAYS)
YEAR = Field("year", 1970, 2199, None)


@lru_cache(maxsize=4096)
def expand_field(field: Field, text: str) -> tuple[int, ...]:
    """Return the sorted values that the upper-case `text` selects in `field`."""
    return tuple(sorted({value for item in text.split(",") for value in _expand_item(field, item)}))


def _expand_item(field: Field, item: str) -> list[int]:
    parts = _ITEM.fullmatch(item)
    if not parts:
        raise field.make_error(item, "it takes *, a value, a range such as 1-5, a step such as */2, or a list of those")
    first = field.parse_value(parts["first"]) if parts["first"] else field.low
    if parts["last"]:
        last = field.parse_value(parts["last"])
    else:
        last = first if parts["first"] and not parts["step"] else field.high
    step = int(parts["step"] or 1)
    max_step = field.cycle or field.high
    if not 1 <= step <= max_step:
        raise field.make_error(item, f"a step must be from 1 to {max_step}")
    if first <= last:
        return list(range(first, last + 1, step))
    if not field.cycle:
        raise field.make_error(item, "a range must not end before it starts")
    return [(value - field.low) % field.cycle + field.low for value in range(first, last + field.cycle + 1, step)]
