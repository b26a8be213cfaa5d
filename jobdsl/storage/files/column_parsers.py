"""Parsers for a column of strings. Each returns null for a string that it does not accept."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from jobdsl.storage.files.arrow_buffers import AnyArray, get_string_buffers, replace_string_data
from jobdsl.storage.files.datetime_parser import compile_strptime_format, parse_datetimes
from jobdsl.values import DATE, DATETIME, MINUTE, SYMBOL, TIMESTAMP, Type
from jobdsl.values.arrow_conversion import to_arrow_type

NULL_TOKENS = ("", "null", "na", "n/a", "#n/a", "nan", "none", "nat", "-", "--", ".", "\\n")
THOUSANDS_SEPARATORS = {".": ", \u00a0\u202f", ",": ". \u00a0\u202f"}
_MAX_EXACT_INTEGER = 2.0**53
_BOOLEAN_TOKENS = ("false", "f", "no", "n", "0", "true", "t", "yes", "y", "1")
_ISO_TIME = re.compile(r"%H:%M(:%S(\.%[gfn])?)?")
_ISO_DATETIME = re.compile(rf"%Y([-./])%m\1%d([T ]{_ISO_TIME.pattern})?")


@dataclass(frozen=True)
class Ambiguity:
    """Values that have two interpretations. It is an error unless a later value resolves it."""

    pattern: str
    cause: str
    formats: str


@dataclass(frozen=True)
class ColumnParser:
    """The base parser, which accepts no value. It is used for a column that has been empty so far."""

    type: Type
    ambiguity: Ambiguity | None = None

    @property
    def parsed_type(self) -> pa.DataType:
        """The Arrow type to which the tokenizer can convert regular cells directly."""
        return pa.string()

    def parse(self, strings: AnyArray) -> AnyArray:
        """Return the trimmed `strings` as the raw values that a vector of `self.type` stores."""
        return pa.nulls(len(strings), pa.string())

    def try_cast(self, cells: AnyArray) -> AnyArray | None:
        """Parse `cells`, which are strings or of `parsed_type`, with a fast cast.

        Return None or raise `ArrowInvalid` if the result could differ from that of `parse`.
        """
        return None


@dataclass(frozen=True)
class StringParser(ColumnParser):
    """Keeps strings unparsed."""

    @property
    def parsed_type(self) -> pa.DataType:
        return pa.dictionary(pa.int32(), pa.string()) if self.type is SYMBOL else pa.string()


@dataclass(frozen=True)
class BooleanParser(ColumnParser):
    """Parses booleans, ignoring letter case."""

    tokens: tuple[str, ...] = _BOOLEAN_TOKENS

    def parse(self, strings: AnyArray) -> AnyArray:
        return pc.divide(pc.index_in(pc.ascii_lower(strings), pa.array(self.tokens)), len(self.tokens) // 2)


@dataclass(frozen=True)
class CharParser(ColumnParser):
    """Parses one character, optionally in single quotes."""

    def parse(self, strings: AnyArray) -> AnyArray:
        unquoted = pc.replace_substring_regex(strings, "^'(.)'$", r"\1")
        return pc.add(pc.index_in(unquoted, pa.array([chr(code) for code in range(32, 127)])), 32)


@dataclass(frozen=True)
class NumberParser(ColumnParser):
    """Parses numbers that match `pattern` and do not match `rejected_pattern`."""

    pattern: str = ""
    decimal_mark: str = "."
    rejected_pattern: str = ""
    allows_cast: bool = True

    def parse(self, strings: AnyArray) -> AnyArray:
        is_valid = pc.match_substring_regex(strings, f"^(?:{self.pattern})$")
        if self.rejected_pattern:
            is_valid = pc.and_not(is_valid, pc.match_substring_regex(strings, f"^(?:{self.rejected_pattern})$"))
        digits: Any = pc.if_else(is_valid, strings, None)
        digits = pc.replace_substring_regex(digits, f"^[+]|[{THOUSANDS_SEPARATORS[self.decimal_mark]}]", "")
        digits = pc.replace_substring(digits, self.decimal_mark, ".")
        if self.type.is_floating:
            numbers = digits.cast(pa.float64())
            max_value = pa.scalar(float(np.finfo(self.type.dtype).max))
            return pc.if_else(pc.less_equal(pc.abs(numbers), max_value), numbers, None)
        digits = pc.replace_substring_regex(digits, "[.]0*$", "")
        short_digits: Any = pc.if_else(pc.less(pc.binary_length(digits), pa.scalar(38)), digits, None)
        numbers = short_digits.cast(pa.decimal128(38))
        # The minimum integer represents null.
        is_valid = pc.less_equal(pc.abs(numbers), pa.scalar(np.iinfo(self.type.dtype).max, pa.decimal128(38)))
        return pc.if_else(is_valid, numbers, None).cast(pa.int64())

    def try_cast(self, cells: AnyArray) -> AnyArray | None:
        if not self.allows_cast or _has_leading_zeros(cells):
            return None
        numbers: AnyArray = cells.cast(pa.float64() if self.type.is_floating else to_arrow_type(self.type))
        values = (numbers.fill_null(0) if numbers.null_count else numbers).to_numpy()
        # inf and nan also fail this range check.
        limit = _MAX_EXACT_INTEGER if self.type.is_floating else -self.type.null
        return numbers if -limit < values.min(initial=0) and values.max(initial=0) < limit else None


@dataclass(frozen=True)
class TemporalParser(ColumnParser):
    """Parses dates or times in any of `formats`.

    While the order of day and month is ambiguous, a value must also match one of `swapped_formats`.
    """

    formats: tuple[str, ...] = ()
    swapped_formats: tuple[str, ...] = ()
    is_padded: bool = False
    is_exact: bool = False  # whether a value that is finer than `type` is invalid, not truncated

    @property
    def parsed_type(self) -> pa.DataType:
        return to_arrow_type(self.type) if self._iso_separator in ("-", ":") else pa.string()

    @property
    def has_zone(self) -> bool:
        """Whether the strings end in a time zone. Either all values of a column have one, or none has."""
        return "%z" in "".join(self.formats)

    @property
    def _iso_separator(self) -> str:
        """The separator after the first field, if the main format is otherwise ISO 8601 and Arrow has the type."""
        if self.swapped_formats or not self.formats or not self.is_padded:
            return ""
        if self.type.is_time_of_day and self.type is not MINUTE:
            return ":" if _ISO_TIME.fullmatch(self.formats[0]) else ""
        match = _ISO_DATETIME.fullmatch(self.formats[0])
        return match[1] if match and self.type in (DATE, DATETIME, TIMESTAMP) else ""

    def parse(self, strings: AnyArray) -> AnyArray:
        counts = self._parse_formats(strings, self.formats)
        return (
            pc.if_else(self._parse_formats(strings, self.swapped_formats).is_valid(), counts, None)
            if self.swapped_formats
            else counts
        )

    def try_cast(self, cells: AnyArray) -> AnyArray | None:
        if cells.type == pa.string():
            if not (self._iso_separator and self.type.has_date):
                return counts if (counts := self.parse(cells)).null_count == cells.null_count else None
            cells = _replace_date_separator(cells, self._iso_separator).cast(to_arrow_type(self.type))
        return cells.view(pa.type_for_alias(f"int{cells.type.bit_width}")).cast(pa.from_numpy_dtype(self.type.dtype))

    def _parse_formats(self, strings: AnyArray, formats: tuple[str, ...]) -> AnyArray:
        result: AnyArray = pa.nulls(len(strings), pa.int64())
        for strptime_format in formats:
            if result.null_count == strings.null_count:
                break
            counts, is_valid = parse_datetimes(
                strings, compile_strptime_format(strptime_format), self.type, self.is_exact
            )
            parsed = pa.array(counts, mask=None if is_valid.all() else ~is_valid)
            result = parsed if result.null_count == len(strings) else pc.coalesce(result, parsed)
        return result


def _has_leading_zeros(strings: AnyArray) -> bool:
    """Return whether a cast would misread any of `strings`: it drops the zeros of 007, and accepts 0x1F."""
    offsets, data = get_string_buffers(strings)
    rows = np.flatnonzero(data.take(offsets[:-1], mode="clip") == ord("0")) if len(data) else offsets[:0]
    multi_digit_rows = rows[offsets[rows + 1] - offsets[rows] > 1]
    return bool((data.take(offsets[multi_digit_rows] + 1) != ord(".")).any())


def _replace_date_separator(strings: AnyArray, separator: str) -> AnyArray:
    """Replace `separator` in the date part of `strings` by a dash, which is the only form that Arrow casts."""
    offsets, data = get_string_buffers(strings)
    data = data.copy()
    date_offsets = offsets[:-1][np.diff(offsets) >= len("yyyy.MM.dd")]
    for indices in (date_offsets + len("yyyy"), date_offsets + len("yyyy.MM")):
        data[indices] = np.where(data.take(indices) == ord(separator), ord("-"), ord("?"))
    return replace_string_data(strings, data)
