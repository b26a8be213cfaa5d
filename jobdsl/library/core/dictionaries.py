"""Dictionaries and sets."""

from jobdsl.errors import Error
from jobdsl.values import (
    DEFAULT,
    STRING,
    Code,
    Column,
    Container,
    Dictionary,
    Function,
    Set,
    Table,
    Tuple,
    Value,
    Vector,
    as_column,
    as_vector,
    is_scalar,
)  # fmt: skip
from jobdsl.values.arguments import as_type, make_argument_error
from jobdsl.values.mappings import KeyedContainer
from jobdsl.values.registry import builtin


@builtin
def dict_(key_obj: Value, value_obj: Value, ordered: bool = False) -> Dictionary:
    """Create a dictionary from the vectors keyObj and valueObj, or an empty one if they are types."""
    if isinstance(key_obj, Container):
        return Dictionary.from_columns(as_column(key_obj), as_column(value_obj, len(key_obj)), ordered)
    return Dictionary(as_type(key_obj, "The key type"), as_type(value_obj, "The value type"), ordered)


@builtin
def set_(x: Vector) -> Set:
    """Return the set of the elements of X."""
    return Set(x.type, x)


@builtin
def keys(x: Value) -> Vector:
    """Return the keys of the dictionary X, the members of a set, or the column names of a table."""
    if isinstance(x, Table):
        return Vector.from_items(STRING, x.names)
    if not isinstance(x, KeyedContainer):
        raise make_argument_error(x, "X", "a dictionary, a set or a table")
    return x.keys()


@builtin
def values(x: Value) -> Column:
    """Return the values of the dictionary X, or the columns of a table."""
    if isinstance(x, Table):
        return Tuple(x.columns).copy()
    if not isinstance(x, Dictionary):
        raise make_argument_error(x, "X", "a dictionary or a table")
    return x.values()


@builtin("erase!")
def erase(obj: Value, key: Value = DEFAULT, filter: Value = DEFAULT) -> Value:
    """Remove key from the dictionary or set obj, or the rows of a table for which the metacode filter is true."""
    if (key is DEFAULT) == (filter is DEFAULT):
        raise Error("Pass either key or filter, but not both.")
    key = filter if key is DEFAULT else key
    if isinstance(obj, KeyedContainer):
        obj.erase(key)
    elif not isinstance(obj, Table):
        raise make_argument_error(obj, "obj", "a dictionary, a set or a table")
    elif isinstance(key, Code):
        table = obj.load()
        obj.replace_contents(table.filter(~as_vector(as_column(key.evaluate_on(table), len(table))).to_bool_mask()))
    else:
        raise make_argument_error(key, "The filter", "code such as <qty = 0>")
    return obj


@builtin("dictUpdate!")
def dict_update(
    dictionary: Dictionary, function: Function, keys: Value, parameters: Value, init_func: Function | None = None
) -> Dictionary:
    """Set each key's value to function(value, parameter). A new key gets initFunc(parameter), or the parameter."""
    if is_scalar(keys):
        keys, parameters = Tuple([keys]), Tuple([parameters])
    keys = as_column(keys)
    parameters = as_column(parameters, len(keys))
    if len(keys) != len(parameters):
        raise Error(f"keys and parameters must have the same length, not {len(keys)} and {len(parameters)}.")
    for key, parameter in zip(keys, parameters, strict=True):
        if not dictionary.contains(key):
            dictionary.put(key, init_func(parameter) if init_func else parameter)
        elif (updated := function(old := dictionary.get(key), parameter)) is not old:
            dictionary.put(key, updated)
    return dictionary
