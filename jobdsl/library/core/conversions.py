"""A cast for each type, and functions that inspect a value's type and size."""

from jobdsl.errors import Error
from jobdsl.values import (
    INT,
    Column,
    Groups,
    Matrix,
    Pair,
    Table,
    Type,
    Value,
    Vector,
    are_equal,
    cast,
    copy_value,
    get_form,
    get_size,
    get_value_type,
    resolve_type,
    typestr,
)  # fmt: skip
from jobdsl.values.registry import builtin

_CAST_DESCRIPTIONS = {
    "bool": "a boolean",
    "char": "an 8-bit integer, shown as a character",
    "short": "a 16-bit integer",
    "int": "a 32-bit integer. Floats are rounded",
    "long": "a 64-bit integer. Floats are rounded",
    "float": "a 32-bit float",
    "double": "a 64-bit float",
    "string": "a string",
    "symbol": "a dictionary-encoded string, which suits a column with few distinct values",
    "blob": "a string of any length",
    "uuid": "a UUID",
    "duration": 'a duration, from a string such as "5m"',
    "date": "a date",
    "month": "a month of a year",
    "minute": "a time of day in minutes",
    "second": "a time of day in seconds",
    "time": "a time of day in milliseconds",
    "nanotime": "a time of day in nanoseconds",
    "datehour": "a date and hour",
    "datetime": "a date and time in seconds",
    "timestamp": "a date and time in milliseconds",
    "nanotimestamp": "a date and time in nanoseconds",
}


def _register_cast(type: Type, description: str) -> None:
    builtin(type.name.lower(), help=f"Convert X to {description}.", elementwise=True)(lambda x=None: cast(x, type))


for _name, _description in _CAST_DESCRIPTIONS.items():
    _register_cast(resolve_type(_name), _description)


@builtin
def type_(x: Value) -> int:
    """Return the type code of X, for comparison with INT, DOUBLE and so on."""
    return get_value_type(x).id


@builtin("typestr")
def type_text(x: Value) -> str:
    """Return the name of the type and form of X."""
    return typestr(x)


@builtin
def form(x: Value) -> int:
    """Return the form code of X, for comparison with SCALAR, VECTOR, TABLE and so on."""
    return get_form(x)


@builtin(aggregate=True)
def size(x: Value) -> int:
    """Return the number of elements of X, including nulls, or the row count of a table."""
    return get_size(x)


@size.register_grouped
def _get_group_sizes(groups: Groups, x: Value) -> Value:
    return Vector(INT, groups.sizes) if isinstance(x, Column) else NotImplemented


@builtin
def shape(x: Value) -> Pair:
    """Return the row count and column count of X as a pair."""
    if isinstance(x, Matrix):
        return Pair(x.rows, x.cols)
    return Pair(get_size(x), len(x.names) if isinstance(x, Table) else 1)


@builtin
def is_nothing(x: Value) -> bool:
    """Return whether X is a parameter for which the caller passed no argument. An explicit NULL is an argument."""
    return False  # the compiler handles the case in which X is a parameter


@builtin
def is_void(x: Value) -> bool:
    """Return whether X is the untyped NULL."""
    return x is None


@builtin
def eq_obj(obj1: Value, obj2: Value, precision: int | None = None) -> bool:
    """Return whether obj1 and obj2 have equal form, category and elements, comparing floats to precision decimals."""
    if precision is not None and precision < 0:
        raise Error(f"precision cannot be negative, but is {precision}.")
    return are_equal(obj1, obj2, precision)


@builtin("copy", "deepCopy")
def copy(obj: Value) -> Value:
    """Return a deep copy of obj."""
    return copy_value(obj.load() if isinstance(obj, Table) else obj)


@builtin
def asis(obj: Value) -> Value:
    """Return obj unchanged."""
    return obj
