"""Helpers for the job built-ins: session access, keyword options, and conversion of records to tables."""

import copy
import functools
import inspect
from annotationlib import Format
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jobdsl.api.admin import BaseSession
from jobdsl.errors import Error
from jobdsl.scheduling.option_table import JobOptions
from jobdsl.triggers import to_datetime
from jobdsl.values import (
    ANY,
    CHAR,
    STRING,
    TIMESTAMP,
    Code,
    Column,
    Pair,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    as_vector,
    convert,
    format_scalar,
    from_python,
    get_value_type,
    is_scalar,
    to_python,
)
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.functions import to_script_name
from jobdsl.values.registry import Builtin, Implementation, register

OPTION_NAMES = frozenset(map(to_script_name, (*JobOptions.__annotations__, "calendar", "every", "between")))
# The required parameters that may be omitted if an option replaces them.
_REPLACED_PARAMETERS = {"command": ("jobFunc", "jobDef", "func", "service"), "every": ("scheduleTime",)}


def get_session() -> BaseSession:
    """Return the session of the running script. Raise `Error` if it has none."""
    active_session: BaseSession | None = get_context().session
    if active_session is None:
        raise Error("Jobs need a session. Open one with jobdsl.connect().")
    return active_session


class JobOptionsBuiltin(Builtin):
    """A built-in that passes job option keywords to its implementation's `**options` as Python values."""

    omissible: Collection[str] = ("jobDesc",)  # as in submitJob(id,, f)

    @functools.cached_property
    def declared(self) -> list[inspect.Parameter]:
        """The implementation's parameters, without `**options`."""
        signature = inspect.signature(self.implementation, annotation_format=Format.FORWARDREF)
        return list(signature.parameters.values())[:-1]

    @functools.cached_property
    def _option_names(self) -> frozenset[str]:
        names = OPTION_NAMES | {"date"} if self.name.startswith("submitJob") else OPTION_NAMES
        return names - {parameter.name for parameter in self.parameters}

    def get_parameter_index(self, keyword: str) -> int:
        """Return the index of the parameter `keyword`. The error for an unknown keyword also lists the job options."""
        try:
            return super().get_parameter_index(keyword)
        except Error as error:
            raise Error(f"{error} Its other options are {', '.join(sorted(self._option_names))}.") from None

    def bind(self, args: Sequence[Value], kwargs: Mapping[str, Value]) -> list[Value]:
        """Bind `args` and `kwargs` to the parameters, ignoring job options."""
        binder = self
        if replaced := [name for option in kwargs for name in _REPLACED_PARAMETERS.get(option, ())]:
            binder = copy.copy(self)
            binder.omissible = (*self.omissible, *replaced)
        return Builtin.bind(
            binder, args, {name: value for name, value in kwargs.items() if name not in self._option_names}
        )

    def __call__(self, /, *args: Value, **kwargs: Value) -> Value:
        try:
            options = {name: to_option_value(value) for name, value in kwargs.items() if name in self._option_names}
            return self.implementation(*self._convert_arguments(self._bind_arguments(args, kwargs)), **options)
        except Error as error:
            raise self._wrap_error(error) from None


def register_job_builtin(*, addition: bool = False) -> Callable[[Implementation], Builtin]:
    """Register a built-in that takes the job options by keyword. `addition` marks one that DolphinDB lacks."""
    return lambda implementation: register(
        JobOptionsBuiltin([to_script_name(implementation.__name__)], implementation, addition=addition)
    )


def to_option_value(value: Value) -> Any:
    """Convert the script `value` to the Python value that a job option accepts."""
    if isinstance(value, Column | Pair):
        return [to_option_value(item) for item in value]
    if isinstance(value, Code):
        return value.to_string()[1:-1].strip()
    return format_scalar(value) if is_scalar(value) and get_value_type(value) is CHAR else to_python(value)


def to_epoch_microseconds(value: Value, name: str) -> int:
    """Convert the script date or timestamp `value` to epoch microseconds. Errors name the parameter `name`."""
    if not is_scalar(value) or not get_value_type(value).has_date or (timestamp := to_python(value)) is None:
        raise make_argument_error(value, name, "a date or a date with a time")
    return get_session().parse_instant(
        timestamp if hasattr(timestamp, "year") else to_python(convert(value, TIMESTAMP)), name
    )


def to_local_datetime(at: int | None, zone: str) -> Any:
    """Convert the instant `at` to a naive datetime in `zone`, because script timestamps have no time zone."""
    return None if at is None else to_datetime(at, zone).replace(tzinfo=None)


def make_string_vector(items: Sequence[str]) -> Vector:
    """Return `items` as a STRING vector."""
    return Vector(STRING, np.array(items, STRING.dtype))


def build_table(records: Iterable[Any], columns: Mapping[str, tuple[Type, Callable[[Any], Any]]]) -> Table:
    """Return a table with a row per record. `columns` maps each name to a type and a getter for the Python value."""
    records = list(records)
    return Table.from_columns(
        {
            name: _build_column(type_, [getter(record) for record in records])
            for name, (type_, getter) in columns.items()
        }
    )


def _build_column(type_: Type, items: list[Any]) -> Column:
    if type_ is ANY:
        return Tuple(items)
    if type_.has_date:
        return as_vector(convert(from_python(np.array(items, f"datetime64[{type_.unit}]")), type_))
    return Vector(type_, np.array(items, type_.dtype))
