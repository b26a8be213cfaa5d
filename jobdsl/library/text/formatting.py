"""Formatting numbers by a pattern, and interpolating values into a template."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache

import numpy as np

from jobdsl.errors import Error
from jobdsl.library.broadcasting import elementwise
from jobdsl.library.temporal.formats import format_times
from jobdsl.library.text.vectorize import apply_to_distinct
from jobdsl.values import (
    DEFAULT,
    FLOAT,
    STRING,
    VOID,
    Dictionary,
    Tuple,
    Value,
    Vector,
    format_scalar,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    to_text,
)
from jobdsl.values.arguments import as_int, make_argument_error
from jobdsl.values.registry import builtin

_NUMBER_PATTERN = re.compile(
    r"(?P<prefix>[^#0.,]*)(?P<integer>[#0]*(?:,[#0]+)*)(?:\.(?P<fraction>0*#*))?(?:E(?P<exponent>0+))?(?P<suffix>[^#0.,]*)"
)
_PLACEHOLDER = re.compile(
    r"%(?:\((?P<key>[^)]*)\))?(?P<flags>[-+#0]*)(?P<width>\*|\d*)(?:\.(?P<precision>\*|\d+))?(?P<kind>.?)", re.DOTALL
)
_MAX_FIELD_WIDTH = 65_536


@dataclass(frozen=True)
class _NumberPattern:
    prefix: str
    suffix: str
    min_integer_digits: int
    group_size: int
    min_decimals: int
    max_decimals: int
    exponent_width: int

    @property
    def template(self) -> str | None:
        """Return the equivalent template for Python's much faster `str.format`, or None if there is none."""
        is_simple = (
            self.min_integer_digits == 1 and self.min_decimals == self.max_decimals < 12 and self.group_size in (0, 3)
        )
        if not is_simple or self.exponent_width or re.search("[%{}]", self.prefix + self.suffix):
            return None
        separator = "," if self.group_size else ""
        return f"{self.prefix}{{:{separator}.{self.max_decimals}f}}{self.suffix}"

    def format_magnitude(self, magnitude: Decimal) -> str:
        if "%" in self.suffix:
            magnitude = magnitude.scaleb(2)
        exponent = ""
        if self.exponent_width:
            mantissa, power = format(magnitude, f".{self.max_decimals}e").split("e") if magnitude else ("0", "0")
            magnitude = Decimal(mantissa)
            sign = "-" if int(power) < 0 else ""
            exponent = f"E{sign}{abs(int(power)):0{self.exponent_width}}"
        integer_part, _, decimals = format(magnitude, f".{self.max_decimals}f").partition(".")
        decimals = decimals.rstrip("0").ljust(self.min_decimals, "0")
        integer_part = integer_part.lstrip("0").zfill(self.min_integer_digits) or ("" if decimals else "0")
        if step := self.group_size:
            integer_part = ",".join(
                integer_part[max(stop - step, 0) : stop] for stop in range(len(integer_part), 0, -step)[::-1]
            )
        point = "." if decimals else ""
        return f"{self.prefix}{integer_part}{point}{decimals}{exponent}{self.suffix}"


@lru_cache(maxsize=256)
def _parse_number_pattern(pattern: str) -> _NumberPattern:
    match = _NUMBER_PATTERN.fullmatch(pattern)
    if not match or not (match["integer"] or match["fraction"]):
        raise Error(f'\'{pattern}\' is not a format for numbers, such as "#,##0.00" or "0.0%".')
    integer_part, fraction = match["integer"], match["fraction"] or ""
    return _NumberPattern(
        match["prefix"],
        match["suffix"],
        min_integer_digits=integer_part.count("0") or int("#" in integer_part),
        group_size=len(integer_part.rpartition(",")[2]) if "," in integer_part else 0,
        min_decimals=fraction.count("0"),
        max_decimals=len(fraction),
        exponent_width=len(match["exponent"] or ""),
    )


def _format_numbers(x: Vector, pattern: str) -> Vector:
    if not (x.type.is_numeric or x.type is VOID):
        raise Error(f"X must contain numbers, not {x.type} values.")
    for_positive, _, for_negative = pattern.partition(";")
    positive, negative = _parse_number_pattern(for_positive), _parse_number_pattern(for_negative or f"-{for_positive}")

    def format_vector(numbers: Vector) -> Vector:
        # Round from the shortest representation of a float, so that 0.345 is a tie and rounds up.
        data = np.nan_to_num(numbers.data)
        strings, needs_decimal = np.empty(len(data), object), np.ones(len(data), bool)
        for number_pattern, rows in ((positive, data >= 0), (negative, data < 0)):
            if number_pattern.template and numbers.type is not FLOAT:
                scaled = np.abs(numbers.to_floats()) * 10.0**number_pattern.max_decimals
                rows &= (scaled < 1e12) & (np.abs(scaled % 1 - 0.5) > 1e-3)  # where both rounding modes agree
                strings[rows] = [*map(number_pattern.template.format, np.abs(data[rows]).tolist())]
                needs_decimal[rows] = False
        decimals = map(
            Decimal, map(str, data[needs_decimal] if numbers.type is FLOAT else data[needs_decimal].tolist())
        )
        with localcontext(rounding=ROUND_HALF_UP):
            strings[needs_decimal] = [
                (negative if number < 0 else positive).format_magnitude(abs(number)) for number in decimals
            ]
        return Vector.from_masked(STRING, strings, numbers.find_nulls())

    return apply_to_distinct(x, format_vector)


@builtin
@elementwise
def decimal_format(x: Vector, format: str) -> Vector:
    """Format the numbers X by a pattern such as "#,##0.00", "0.0%" or "0.00E00"."""
    return _format_numbers(x, format)


@builtin("format")
@elementwise
def format_(x: Vector, format: str) -> Vector:
    """Format X like `decimalFormat` if it is numeric, or like `temporalFormat` if it is temporal."""
    return format_times(x, format) if x.type.is_temporal else _format_numbers(x, format)


@builtin
def string_format(format: str, *args: Value) -> str:
    """Interpolate args into format: %i and %l take integers, %F floats, %W strings, %d dates and %T timestamps."""
    if not args:
        return format
    remaining = iter(args)
    filled = _PLACEHOLDER.sub(lambda match: _format_placeholder(match, args[0], remaining), format)
    if list(remaining) and "%(" not in format:
        raise Error(f"There are more values ({len(args)}) than placeholders in format, {format[:60]!r}.")
    return filled


def _format_placeholder(match: re.Match[str], first: Value, remaining: Iterator[Value]) -> str:
    if match[0] == "%%":
        return "%"
    if match["key"] is not None:
        if not isinstance(first, Dictionary) or not first.contains(match["key"]):
            raise Error(f"{match[0]} needs a dictionary with the key '{match['key']}'.")
        value = first.get(match["key"])
    elif (value := next(remaining, DEFAULT)) is DEFAULT:
        raise Error(f"format has no argument for the placeholder {match[0]}.")
    sizes = [match["width"], match["precision"] or ""]
    if star_count := sizes.count("*"):
        if not isinstance(value, Tuple) or len(value) != star_count + 1:
            raise Error(f"{match[0]} needs a tuple with a size for each * and then the value.")
        *size_arguments, value = value
        sizes = [str(as_int(size_arguments.pop(0), "A size")) if size == "*" else size for size in sizes]
    if any(not 0 <= int(size) <= _MAX_FIELD_WIDTH for size in sizes if size):
        raise Error(f"The sizes in {match[0]} must be from 0 to {_MAX_FIELD_WIDTH}.")
    conversion, operand = _get_conversion(match["kind"], value)
    return f"%{match['flags']}{sizes[0]}{sizes[1] and '.'}{sizes[1]}{conversion}" % operand


def _get_conversion(kind: str, value: Value) -> tuple[str, Value]:
    """Return Python's conversion character for the placeholder `kind`, and `value` as its operand."""
    if not kind or kind not in "hiloxXfFbcdMtmsDTnNSWA":
        raise Error(f"%{kind} is not a placeholder. Write %% for a percent sign.")
    if is_null(value):
        return "s", ""
    type = get_value_type(value)
    if kind in "fF":
        if not (is_scalar(value) and type.is_numeric):
            raise make_argument_error(value, f"The value for %{kind}", "a number")
        return "f", get_raw(value)
    if kind in "hiloxX":
        return "d" if kind in "hil" else kind, as_int(value, f"The value for %{kind}")
    if kind in "dMtmsDTnN" and not type.is_temporal:
        raise make_argument_error(value, f"The value for %{kind}", "a date or time (%i takes an integer, and %W text)")
    return "s", format_scalar(value) if is_scalar(value) else to_text(value)
