"""Helper functions that compiled code calls, other than operators and built-ins."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lang.functions import ScriptFunction
from jobdsl.lang.linker import Link
from jobdsl.lang.runtime_errors import to_script_error
from jobdsl.lang.symbol_table import Access
from jobdsl.lazy import import_lazily
from jobdsl.syntax.errors import ScriptError, Thrown
from jobdsl.values import (
    BOOL,
    Column,
    Dictionary,
    Function,
    Handle,
    LazyTable,
    Matrix,
    Pair,
    Table,
    Tuple,
    Value,
    Vector,
    as_vector,
    call_function,
    copy_value,
    get_raw,
    get_value_type,
    is_scalar,
    is_truthy,
    iterate_items,
    pack_column,
    to_text,
    typestr,
)  # fmt: skip
from jobdsl.values.context import get_context
from jobdsl.values.mappings import KeyedContainer
from jobdsl.values.registry import get_builtin
from jobdsl.values.scalars import SCALAR_CLASSES

if TYPE_CHECKING:
    from jobdsl.storage.tables import shared
else:
    shared = import_lazily("jobdsl.storage.tables.shared")

_mutable_results = threading.local()


def get_entry_point(function: Value, argument_count: int) -> Callable[..., Value]:
    """Return the fastest callable that invokes `function` with `argument_count` positional arguments."""
    if type(function) is ScriptFunction and function.parameter_count == argument_count:
        return function.python
    return function if isinstance(function, Function) else partial(call_function, function)


def resolve_shadowed_function(variable: Value, function: Function) -> Function:
    """Return `variable` if it is a function, otherwise the `function` that it shadows."""
    return variable if isinstance(variable, Function) else function


def get_method(target: Value, name: str) -> Function:
    """Return the method `name` of the handle `target`. Raise `Error` if it has none."""
    if isinstance(target, Handle) and (bound_method := target.get_method(name)):
        return bound_method
    raise Error(f"{typestr(target)} has no method '{name}'.")


def make_tuple(*items: Value) -> Tuple:
    """Return the value of the tuple literal `(a, b)`, with copies of `items`."""
    return Tuple(list(map(copy_value, items)))


def make_vector(*items: Value) -> Column:
    """Return the value of a vector literal such as `[a, b]`, whose elements are `items`."""
    return pack_column(items)


def make_dictionary(keys: Column, values: Column) -> Dictionary:
    """Return the value of a dictionary literal with `keys` and `values`."""
    return Dictionary.from_columns(keys, values, True) if len(keys) else Dictionary.from_fields({})


def choose_branch(test: Value, then: Value, otherwise: Value) -> Value:
    """Return `then` where `test` is true and `otherwise` elsewhere, as in `case`. A null test counts as false."""
    if is_scalar(test):
        return then if is_truthy(test) else otherwise
    return get_builtin("iif")(Vector(BOOL, as_vector(test).to_bool_mask()), then, otherwise)


def unpack_values(value: Value, count: int) -> Sequence[Value]:
    """Return the `count` values that `a, b = value` assigns. A `value` without elements is copied to every target."""
    if not isinstance(value, Column | Pair | Matrix | Table):
        return [copy_value(value) for _ in range(count)]
    size = value.cols if isinstance(value, Matrix) else len(value)
    if size != count:
        raise Error(f"Cannot assign {size} values to {count} variables.")
    return list(value if isinstance(value, Pair) else iterate_items(value))


def overwrite_in_place(old: Value, new: Value) -> Value:
    """Return `new`, or `old` overwritten in place with `new` where possible, so that aliases see the change."""
    if type(old) in SCALAR_CLASSES or old is new or isinstance(old, LazyTable) or isinstance(new, LazyTable):
        return new
    if isinstance(old, KeyedContainer) and isinstance(new, KeyedContainer) and typestr(old) == typestr(new):
        old.entries = new.entries
        return old
    have_same_form = isinstance(new, Vector if isinstance(old, Vector) else type(old)) or isinstance(old, type(new))
    if isinstance(old, Column | Matrix | Table) and have_same_form:
        old.replace_contents(new)  # type: ignore[arg-type]  # they have the same form
        return old
    return new


def check_stored_table(table: Value, parameter: str) -> None:
    """Raise `Error` unless `table`, the value of the read-only `parameter`, is a stored or shared table.

    Such a table is passed as a handle, so its rows may be modified through a read-only parameter.
    """
    if not isinstance(table, LazyTable):
        raise Error(Access.PARAMETER.value.format(parameter))


def save_mutable_parameters(*parameters: Value) -> None:
    """Save the final values of a call's mutable `parameters` for the caller, since scalars cannot change in place."""
    _mutable_results.parameters = parameters


def load_mutable_parameter(link: Link, position: int, unchanged: Value) -> Value:
    """Return the value that `save_mutable_parameters` saved at `position`, or `unchanged` if it is not mutable."""
    function = link.function
    is_mutable = isinstance(function, ScriptFunction) and function.parameters[position].mutable
    return _mutable_results.parameters[position] if is_mutable else unchanged


def raise_thrown(value: Value) -> None:
    """Raise `Thrown` with `value` as the message. Rethrowing the pair that `catch` bound preserves its message."""
    raise Thrown(to_text(value.second if isinstance(value, Pair) and value.type.is_text else value))


def make_error_pair(error: Exception) -> Pair:
    """Return the pair that `catch` binds for `error`: its origin and its message."""
    script_error = to_script_error(error)
    cause: BaseException | None = script_error
    while isinstance(cause, ScriptError):
        cause = cause.__cause__
    return Pair("USER" if isinstance(cause, Thrown) else "SYSTEM_Operator", script_error.message)


def check_assertion(value: Value, label: Value) -> None:
    """Raise `Error`, with `label` if it is not None, unless every element of `value` is true."""
    if not (is_truthy(value) if is_scalar(value) else as_vector(value).to_bool_mask().all()):
        raise Error("Assertion failed." if label is None else f"Assertion failed: {to_text(label)}")


def iterate_timed(repeats: Value) -> Iterator[None]:
    """Yield `repeats` times for a `timer` statement, then print the elapsed time."""
    if not (is_scalar(repeats) and get_value_type(repeats).is_integral and get_raw(repeats) > 0):
        raise Error(f"The repeat count of timer must be a positive integer, not {_describe_repeats(repeats)}.")
    start = time.perf_counter()
    for _ in range(get_raw(repeats)):
        yield
    get_context().write(f"Time elapsed: {(time.perf_counter() - start) * 1000:.3f} ms")


def _describe_repeats(repeats: Value) -> str:
    return to_text(repeats) if is_scalar(repeats) and get_value_type(repeats).is_integral else typestr(repeats)


def find_shared_table(name: str) -> Table | None:
    """Return the table shared as `name`, or None."""
    return shared.find_table(name)


def get_shared_table(name: str) -> Value:
    """Return the table shared as `name`. Raise `Error` if there is none."""
    table = find_shared_table(name)
    if table is None:
        raise Error(f"There is no shared table named '{name}'.")
    return table
