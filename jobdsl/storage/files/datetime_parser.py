"""The parser of dates and times in a known format, for text files and for `temporalParse`.

A string's shape is the string with its digits masked. The format's regular expression is matched once for each shape,
and the digits of all strings with that shape are then read as a matrix.

A format compiles to a `DatetimeFormat` from one of two notations: `compile_strptime_format` is for text files, and
`compile_script_format` follows DolphinDB's `temporalParse`. Arrow is imported only to parse an Arrow array.
"""

import functools
import re
import string
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.storage.files.arrow_buffers import AnyArray, get_string_buffers, replace_string_data
from jobdsl.values import MONTH, Type
from jobdsl.values.types import EPOCH_MONTH, NANOS_PER_DAY

if TYPE_CHECKING:
    import pyarrow as pa
else:
    pa = import_lazily("pyarrow")

_CENTURY_PIVOT = 40  # as in DolphinDB, two-digit years are from 1940 to 2039
_MONTH_NAMES = "january february march april may june july august september october november december"
_MONTH_NUMBERS = {name[:size]: number for number, name in enumerate(_MONTH_NAMES.split(), 1) for size in (3, None)}
_MONTH_ABBREVIATIONS = "|".join(name[:3] for name in _MONTH_NAMES.split())
_MERIDIEM_PATTERN = "(?P<meridiem>(?i:[ap]m))"

# The group name and the maximum digit count of each numeric directive. %g and %n are extensions of strptime.
_NUMERIC_DIRECTIVES = {
    "%Y": ("year", 4), "%y": ("short_year", 2), "%m": ("month", 2), "%d": ("day", 2), "%H": ("hour", 2),
    "%I": ("half_day_hour", 2), "%M": ("minute", 2), "%S": ("second", 2), "%g": ("fraction", 3),
    "%f": ("fraction", 6), "%n": ("fraction", 9),
}  # fmt: skip
_TEXT_DIRECTIVES = {
    "%b": "(?P<month_name>[a-z]+)",
    "%B": "(?P<month_name>[a-z]+)",
    "%p": _MERIDIEM_PATTERN,
    "%z": " ?(?:Z|UTC|(?P<sign>[-+])(?P<zone_hour>[0-9]{2})(?::?(?P<zone_minute>[0-9]{2}))?)",
    "%%": "%",
    " ": " +",
}
_SCHEMA_DIRECTIVES = {
    "yyyy": "%Y", "yy": "%y", "MMM": "%b", "MM": "%m", "M": "%m", "dd": "%d", "d": "%d", "HH": "%H", "H": "%H",
    "hh": "%I", "h": "%I", "mm": "%M", "m": "%M", "ss": "%S", "s": "%S", "aa": "%p", "SSS": "%g", "SSSSSS": "%f",
    "nnnnnn": "%f", "nnnnnnnnn": "%n", "SSSSSSSSS": "%n", "XXX": "%z",
    "%": "%%",
}  # fmt: skip
# The group name of each numeric field of a script's format, by its letter.
_SCRIPT_GROUPS = {
    "y": "short_year", "M": "month", "d": "day", "H": "hour", "h": "half_day_hour", "m": "minute", "s": "second",
    "S": "fraction", "n": "fine_fraction",
}  # fmt: skip

# The match of one shape, the indices of the strings that have the shape, and their bytes with a row for each string.
type _ShapeGroup = tuple[re.Match[bytes], np.ndarray | list[int] | slice, np.ndarray]


@dataclass(frozen=True)
class DatetimeFormat:
    """A compiled format."""

    pattern: re.Pattern[bytes]  # matches a shape, with a named group for each field
    digit_mask: bytes  # the table for `bytes.translate` that turns a string into its shape


def translate_schema_format(schema_format: str) -> str:
    """Return `schema_format`, such as MM/dd/yyyy, in strptime notation. Raise `Error` for an unknown field."""

    def translate_field(match: re.Match[str]) -> str:
        if match[0] not in _SCHEMA_DIRECTIVES:
            raise Error(f"The format '{schema_format}' has the unknown field '{match[0]}'.")
        return _SCHEMA_DIRECTIVES[match[0]]

    return re.sub(r"([yMdHhmsSnaX])\1*|%", translate_field, schema_format)


@functools.cache
def compile_strptime_format(strptime_format: str) -> DatetimeFormat:
    """Compile `strptime_format`. It ignores letter case, and a space in it matches one or more spaces."""
    tokens = re.findall("%.|.", strptime_format)
    pattern = ""
    for previous, token, following in zip(["", *tokens], tokens, [*tokens[1:], ""], strict=False):
        if token not in _NUMERIC_DIRECTIVES:
            pattern += _TEXT_DIRECTIVES.get(token) or re.escape(token)
            continue
        name, max_digits = _NUMERIC_DIRECTIVES[token]
        if f"<{name}>" in pattern:
            pattern += f"[0-9]{{{max_digits}}}"
            continue
        # A leading hour may have one digit, because 093000 loses its first zero when it is saved as a number.
        is_fixed_width = (
            "year" in name or previous in _NUMERIC_DIRECTIVES or (following in _NUMERIC_DIRECTIVES and token != "%H")
        )
        pattern += f"(?P<{name}>[0-9]{{{max_digits if is_fixed_width else 1},{max_digits}}})"
    regex = re.compile(pattern.encode(), re.IGNORECASE)
    return DatetimeFormat(regex, _build_digit_mask(strptime_format))


def compile_script_format(tokens: Sequence[tuple[str, str]]) -> DatetimeFormat:
    """Compile a `temporalParse` format. Each of `tokens` is a field such as "yyyy" and a literal, one of them empty."""
    pattern = ""
    for index, (field, literal) in enumerate(tokens):
        if not field:
            pattern += re.escape(literal)
        elif field == "MMM":
            pattern += f"(?P<month_name>(?i:{_MONTH_ABBREVIATIONS}))"
        elif field[0] == "a":
            pattern += _MERIDIEM_PATTERN
        else:
            neighbors = [*tokens[max(index - 1, 0) : index], *tokens[index + 1 : index + 2]]
            is_fixed_width = field[0] in "Sn" or (len(field) > 1 and any(neighbor for neighbor, _ in neighbors))
            pattern += f"(?P<{_SCRIPT_GROUPS[field[0]]}>[0-9]{{{len(field) if is_fixed_width else '1,4'}}})"
    regex = re.compile(f" *{pattern} *\n?".encode(errors="surrogatepass"))
    digit_mask = _build_digit_mask("".join(literal for _, literal in tokens))
    return DatetimeFormat(regex, digit_mask)


def _build_digit_mask(literals: str) -> bytes:
    """Return a translation table that maps all digits to one, except those in `literals`, which must match exactly."""
    digits = "".join(digit for digit in string.digits if digit not in literals).encode()
    return bytes.maketrans(digits, digits[:1] * len(digits))


def parse_datetimes(
    strings: AnyArray | list[str], datetime_format: DatetimeFormat, type: Type, is_exact: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Return `strings` as counts of the unit of `type`, and a mask of the valid counts.

    A count is invalid if its string does not match `datetime_format`, is an impossible date or time, or is out of
    range for `type`. With `is_exact`, it is also invalid if the unit of `type` would truncate it.
    """
    counts = np.zeros(len(strings), np.int64)
    is_valid = np.zeros(len(strings), bool)
    groups: Iterable[_ShapeGroup]
    if isinstance(strings, list):
        groups = _match_list_shapes(strings, datetime_format)
    else:
        groups = _match_array_shapes(strings, datetime_format)
    for match, rows, characters in groups:
        counts[rows], is_valid[rows] = _compute_counts(match, characters, type, is_exact)
    return counts, is_valid


def _match_list_shapes(strings: list[str], datetime_format: DatetimeFormat) -> Iterator[_ShapeGroup]:
    """Yield a group for each shape in the list `strings` that matches `datetime_format`."""
    encoded = [text.encode(errors="surrogatepass") for text in strings]
    rows_by_shape = defaultdict(list)
    for row, text in enumerate(encoded):
        rows_by_shape[text.translate(datetime_format.digit_mask)].append(row)
    for shape, rows in rows_by_shape.items():
        if match := datetime_format.pattern.fullmatch(shape):
            data = np.frombuffer(b"".join([encoded[row] for row in rows]), np.uint8)
            yield match, rows, data.reshape(len(rows), len(shape))


def _match_array_shapes(strings: AnyArray, datetime_format: DatetimeFormat) -> Iterator[_ShapeGroup]:
    """Yield a group for each shape in the Arrow array `strings` that matches `datetime_format`."""
    offsets, data = get_string_buffers(strings)
    masked = data.tobytes().translate(datetime_format.digit_mask)
    width = len(data) // max(len(strings), 1)
    if width and (np.diff(offsets) == width).all() and masked == masked[:width] * len(strings):
        if match := datetime_format.pattern.fullmatch(masked[:width]):
            yield match, slice(None), data.reshape(-1, width)
        return
    shapes = replace_string_data(strings, masked).fill_null("").dictionary_encode()
    codes = shapes.indices.to_numpy()
    # NumPy's stable sort is a radix sort for integers of up to 16 bits.
    order = np.argsort(codes.astype(np.min_scalar_type(len(shapes.dictionary))), kind="stable")
    bounds = np.concatenate([[0], np.cumsum(np.bincount(codes))])
    distinct_shapes: AnyArray = shapes.dictionary.cast(pa.large_binary())
    for code, match in enumerate(map(datetime_format.pattern.fullmatch, distinct_shapes.to_numpy(False))):
        if match and re.search(b"[0-9]", match[0]):
            rows = order[bounds[code] : bounds[code + 1]]
            yield match, rows, np.lib.stride_tricks.sliding_window_view(data, match.end())[offsets[rows]]


@functools.cache
def _get_month_starts() -> np.ndarray:
    """Return the first day of each month from the year 0 to 9999, as days since 1970."""
    return (np.arange(10_000 * 12 + 1) - EPOCH_MONTH).astype("M8[M]").astype("M8[D]").astype(np.int64)


def _compute_counts(
    match: re.Match[bytes], characters: np.ndarray, type: Type, is_exact: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the counts and the validity mask for the rows of `characters`, whose fields are located by `match`."""
    fields = {name: text for name, text in match.groupdict().items() if text}

    def read_field(name: str, default: int = 0) -> np.ndarray:
        if name not in fields:
            return np.full(1, default, np.int32)
        values = np.zeros(len(characters), np.int32)
        for index in range(*match.span(name)):
            values *= 10
            values += characters[:, index] - np.uint8(ord("0"))
        return values

    year = read_field("year", 1970)
    if "short_year" in fields:
        year = read_field("short_year")
        year = np.where(year < _CENTURY_PIVOT, year + 2000, np.where(year < 100, year + 1900, year))
    month = read_field("month", _MONTH_NUMBERS.get(fields.get("month_name", b"jan").decode().lower(), 0))
    day = read_field("day", 1)
    month_starts = _get_month_starts()
    months = year * 12 + month - 1
    days = month_starts.take(months, mode="clip") + (day - 1)
    is_valid = (month > 0) & (month < 13) & (day > 0) & (days < month_starts.take(months + 1, mode="clip"))

    hour, minute, second = read_field("hour"), read_field("minute"), read_field("second")
    if "half_day_hour" in fields:
        hour = read_field("half_day_hour")
        is_valid = is_valid & (hour <= 12)
        if "meridiem" in fields:
            hour = hour % 12 + 12 * (fields["meridiem"].lower() == b"pm")
    is_valid = is_valid & (hour < 24) & (minute < 60) & (second < 60)
    nanos = ((hour * 60 + minute) * 60 + second).astype(np.int64) * 10**9
    for name in fields.keys() & {"fraction", "fine_fraction"}:
        nanos = nanos + read_field(name) * 10 ** (9 - len(fields[name]))

    if "sign" in fields:
        zone_minute = read_field("zone_minute")
        utc_offset = (read_field("zone_hour") * 60 + zone_minute).astype(np.int64) * 60 * 10**9
        is_valid = is_valid & (utc_offset < NANOS_PER_DAY) & (zone_minute < 60)
        carried_days, nanos = np.divmod(nanos + (utc_offset if fields["sign"] == b"-" else -utc_offset), NANOS_PER_DAY)
        days = days + carried_days
        if type is MONTH:
            months = np.searchsorted(month_starts, days, "right") - 1
    if is_exact and type is MONTH:
        is_valid = is_valid & (days == month_starts.take(months, mode="clip")) & (nanos == 0)
    elif is_exact:
        is_valid = is_valid & (nanos % type.nanos == 0)
    if type is MONTH:
        return months, is_valid
    if type.is_time_of_day:
        return nanos // type.nanos, is_valid
    units_per_day = NANOS_PER_DAY // type.nanos
    is_in_range = abs(days) < np.iinfo(type.dtype).max // units_per_day
    return days * units_per_day + nanos // type.nanos, is_valid & is_in_range
