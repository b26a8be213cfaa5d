"""Conversion of script columns for `odbc::append`. A value that its target column would change is an error."""

import contextlib
import datetime
import decimal
import re
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from jobdsl.errors import Error
from jobdsl.storage.connectors.odbc_results import parse_datetime
from jobdsl.values import ANY, BOOL, DATE, DOUBLE, FLOAT, LONG, Column, Type, as_vector, to_text
from jobdsl.values.arrow_conversion import to_arrow
from jobdsl.values.lossless_conversion import convert_column_losslessly

_DECLARED_SCALE = re.compile(r"\(\d+, *(-?\d+)\)")
_EXACT_ARITHMETIC = decimal.Context(prec=decimal.MAX_PREC, Emax=decimal.MAX_EMAX, Emin=decimal.MIN_EMIN)
_MAX_SINGLE_PRECISION_DIGITS = 9
_MAX_FRACTION_DIGITS = 6
_NUMBER_TYPES = (bool, int, float, Decimal)
_TEMPORAL_TYPES = (datetime.date, datetime.datetime, datetime.time)


class TargetColumn(NamedTuple):
    """A column of another database."""

    name: str
    python_type: type
    scale: int | None  # The decimals that it keeps of a number or a second. None means all.
    float_type: Type | None = None

    @classmethod
    def from_description(cls, description: Sequence[Any], declared_type: str, is_sqlite: bool) -> TargetColumn:
        """Return the column for its DB-API `description` and, unless that is empty, its SQL `declared_type`."""
        name, python_type, _, _, precision, scale, _ = description
        if python_type in _TEMPORAL_TYPES:
            return cls(name, python_type, _MAX_FRACTION_DIGITS if is_sqlite else min(scale, _MAX_FRACTION_DIGITS))
        if python_type in (bool, int) or (declared_type.startswith("bit") and python_type is not str):
            return cls(name, bool if python_type is bool else int, 0)
        match = _DECLARED_SCALE.search(declared_type)
        declared_scale = int(match[1]) if match else None
        if python_type is Decimal or declared_type.startswith("money"):
            return cls(name, Decimal, declared_scale if declared_type else scale)
        if python_type is not float:
            return cls(name, python_type, None)
        if declared_type:
            is_single = declared_type.startswith(("real", "float"))
        else:  # A precision is in decimal digits or in bits.
            is_single = not is_sqlite and (precision <= _MAX_SINGLE_PRECISION_DIGITS or precision == 24)
        return cls(name, float, declared_scale, FLOAT if is_single else DOUBLE)


def to_driver_values(column: Column, target: TargetColumn, times_as_text: bool) -> list[Any]:
    """Return `column` as Python values for the driver. Raise `Error` if the `target` column would change one."""
    name, python_type, _, float_type = target
    if column.type.element or column.type is ANY:
        raise Error(f"The column '{name}' is of type {column.type}, which cannot be written to another database.")
    if column.get_null_mask().all():
        return [None] * len(column)
    _validate_category(column.type, target)
    if column.type.is_text:
        _validate_text(to_arrow(column).to_pylist(), target)
    elif column.type.is_temporal:
        return _to_temporal_values(column, target, times_as_text)
    elif python_type is bool or (python_type is int and column.type.is_floating):
        column = convert_column_losslessly(name, column, BOOL if python_type is bool else LONG)
    elif column.type.is_numeric and column.type is not BOOL and python_type is not int:
        if float_type:
            convert_column_losslessly(name, column, float_type)
        if target.scale is not None or not float_type:
            # A server would convert a float to a decimal or to text with only 15 digits.
            strings = to_arrow(column).cast(pa.string()).to_pylist()
            _validate_text(strings, target._replace(float_type=None))
            return [text and Decimal(text) for text in strings] if python_type is Decimal else strings
    return to_arrow(column).to_pylist()


def _validate_category(source: Type, target: TargetColumn) -> None:
    """Raise `Error` if a value of type `source` would be reinterpreted by `target`, as a time of day by a date."""
    if target.python_type is datetime.time:
        expected, is_compatible = "times of day", source.is_time_of_day
    elif target.python_type in _TEMPORAL_TYPES:
        expected, is_compatible = "dates", source.has_date
    else:
        expected, is_compatible = "numbers", not (source.is_temporal and target.python_type in _NUMBER_TYPES)
    if not (is_compatible or source.is_text):
        raise Error(f"The column '{target.name}' is of type {source}, but the database's column stores {expected}.")


def _validate_text(strings: list[str | None], target: TargetColumn) -> None:
    """Raise `Error` if `target` would round one of `strings`. A format that is unknown here is left to the server."""
    if target.python_type not in (*_NUMBER_TYPES, *_TEMPORAL_TYPES):
        return
    for text in filter(None, dict.fromkeys(strings)):
        with contextlib.suppress(ValueError, ArithmeticError):
            if target.python_type in _TEMPORAL_TYPES:
                _validate_temporal_text(text, target)
            elif (number := Decimal(text)).is_finite() and number:
                _validate_number(number, target)


def _validate_number(number: Decimal, target: TargetColumn) -> None:
    if target.scale is not None and -int(_EXACT_ARITHMETIC.normalize(number).as_tuple().exponent) > target.scale:
        raise _make_rounding_error(target, str(number))
    if target.float_type:
        with np.errstate(over="ignore"):
            nearest = target.float_type.dtype.type(float(number))
        if number not in (Decimal(str(nearest)), Decimal(float(nearest))):
            raise Error(f"The column '{target.name}' has {number}, which {target.float_type} cannot represent.")


def _validate_temporal_text(text: str, target: TargetColumn) -> None:
    fraction = re.search(r":\d\d\.(\d+)", text)
    if fraction and len(fraction[1].rstrip("0")) > (target.scale or 0):
        raise _make_rounding_error(target, text)
    has_date = re.match(r"\d{4}-\d\d-\d\d", text) is not None
    if target.python_type is datetime.time:
        is_changed = has_date
    elif has_date:
        is_changed = target.python_type is datetime.date and parse_datetime(text).time() != datetime.time()
    else:
        is_changed = re.fullmatch(r"\d\d?:[\d:.]+", text) is not None
    if is_changed:
        kind = target.python_type.__name__
        raise Error(f"The column '{target.name}' has {text}, but the database's column stores a {kind}.")


def _to_temporal_values(column: Column, target: TargetColumn, times_as_text: bool) -> list[Any]:
    is_text_target = target.python_type is str
    if target.python_type is datetime.date:
        column = convert_column_losslessly(target.name, column, DATE)
    if 0 < column.type.nanos < 10**9 and target.scale is not None:
        step = max(10 ** (9 - target.scale) // column.type.nanos, 1)
        if (is_rounded := (as_vector(column).data % step != 0) & ~column.get_null_mask()).any():
            raise _make_rounding_error(target, to_text(column.item(int(is_rounded.argmax()))))
    array = to_arrow(column)
    if column.type.unit == "ns" and target.scale is not None:
        array = array.cast(pa.timestamp("us") if column.type.has_date else pa.time64("us"))
    # Drivers drop the fraction of a second from other forms.
    is_text = column.type.is_time_of_day or times_as_text or is_text_target
    return (array.cast(pa.string()) if is_text else array).to_pylist()


def _make_rounding_error(target: TargetColumn, value: str) -> Error:
    return Error(
        f"The column '{target.name}' has {value}, but the database keeps only {target.scale} decimals. Round it first."
    )
