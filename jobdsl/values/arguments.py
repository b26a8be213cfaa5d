"""Converters from script arguments to the types in a built-in's annotations.

Each takes the argument `x` and the parameter's `name`, and raises `Error` naming both if `x` is invalid.
"""

from collections.abc import Callable
from typing import Any

from jobdsl.errors import Error
from jobdsl.values import (
    BOOL,
    CHAR,
    Dictionary,
    Duration,
    Function,
    Matrix,
    Table,
    Type,
    Value,
    as_vector,
    format_scalar,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    resolve_type,
    to_text,
    typestr,
)  # fmt: skip

Converter = Callable[[Value, str], Any]


def make_argument_error(x: Value, name: str, expected: str) -> Error:
    """Return the error for the parameter `name`, whose value `x` does not match the description `expected`."""
    if is_null(x):
        actual = "null"
    elif is_scalar(x):
        actual = f"the {typestr(x)} {to_text(x)[:40]}"
    else:
        actual = typestr(x)
    return Error(f"{name} must be {expected}, not {actual}.")


def require_at_least(minimum: int, number: int, name: str) -> int:
    """Return `number`, or raise `Error` naming the parameter `name` if it is below `minimum`."""
    if number < minimum:
        raise Error(f"{name} must be at least {minimum}, not {number}.")
    return number


def _is_number(x: Value) -> bool:
    return is_scalar(x) and get_value_type(x).is_numeric and not is_null(x)


def as_int(x: Value, name: str) -> int:
    """Convert `x`, a non-null number with no fractional part, to an int."""
    if type(x) is int:
        return x
    if not _is_number(x) or get_raw(x) % 1:
        raise make_argument_error(x, name, "an integer")
    if get_value_type(x).is_floating and abs(get_raw(x)) >= 2**62:
        raise make_argument_error(x, name, "an integer that fits a LONG")
    return int(get_raw(x))


def as_float(x: Value, name: str) -> float:
    """Convert `x`, a non-null number, to a float."""
    if not _is_number(x):
        raise make_argument_error(x, name, "a number")
    return float(get_raw(x))


def as_bool(x: Value, name: str) -> bool:
    """Convert `x`, a non-null BOOL or integer, to a bool."""
    if not _is_number(x) or not (get_value_type(x) is BOOL or get_value_type(x).is_integral):
        raise make_argument_error(x, name, "true or false")
    return bool(get_raw(x))


def as_str(x: Value, name: str) -> str:
    """Convert `x`, a string or a CHAR, to a str."""
    if isinstance(x, str):
        return str(x)
    if not is_scalar(x) or get_value_type(x) is not CHAR:
        raise make_argument_error(x, name, "a string")
    return format_scalar(x)


def as_strings(x: Value, name: str) -> list[str]:
    """Convert `x`, a string or a vector or tuple of strings, to a list."""
    if isinstance(x, list):
        return x
    return [as_str(item, f"Each item of {name}") for item in as_vector(x)]


def as_type(x: Value, name: str) -> Type:
    """Convert `x`, a type's constant, name or conversion function, to a `Type`."""
    if isinstance(x, Function):  # older scripts write array(int, 10)
        return resolve_type(x.name)
    if not isinstance(x, Type | int | str):
        raise make_argument_error(x, name, "a data type such as INT")
    return resolve_type(x)


def as_duration(x: Value, name: str) -> Duration:
    """Convert `x`, a duration or a string such as "5m", to a `Duration`."""
    if not isinstance(x, Duration | str):
        raise make_argument_error(x, name, "a duration such as 5m")
    return Duration.parse(x) if isinstance(x, str) else x


def make_instance_converter[T](cls: type[T], expected: str) -> Callable[[Value, str], T]:
    """Return a converter that accepts only instances of `cls`. `expected` describes them in its error."""

    def check_instance(x: Value, name: str) -> T:
        if not isinstance(x, cls):
            raise make_argument_error(x, name, expected)
        return x

    return check_instance


as_table = make_instance_converter(Table, "a table")
as_matrix = make_instance_converter(Matrix, "a matrix")
as_dictionary = make_instance_converter(Dictionary, "a dictionary")
as_function = make_instance_converter(Function, "a function")  # type: ignore[type-abstract]

_CONVERTERS: dict[str, Converter] = {
    "int": as_int,
    "float": as_float,
    "bool": as_bool,
    "str": as_str,
    "list[str]": as_strings,
    "Type": as_type,
    "Duration": as_duration,
    "Vector": lambda x, name: as_vector(x),
    "Table": as_table,
    "Matrix": as_matrix,
    "Dictionary": as_dictionary,
    "Function": as_function,
}


def get_converter(annotation: Any) -> Converter | None:
    """Return the converter for a parameter's `annotation`, ignoring `| None`, or None if there is none."""
    annotation_text = annotation.__name__ if type(annotation) is type else str(annotation)
    type_names = [member.rpartition(".")[2] for member in annotation_text.split(" | ") if member != "None"]
    return _CONVERTERS.get(type_names[0]) if len(type_names) == 1 else None
