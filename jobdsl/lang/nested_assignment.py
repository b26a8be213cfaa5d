"""Modifies nested elements, as in `t["px"][0] = 9`. A change either reaches the container or raises an error."""

from collections.abc import Callable, Mapping, Sequence

from jobdsl.errors import Error
from jobdsl.syntax import nodes as n
from jobdsl.syntax.errors import ScriptError
from jobdsl.values import (
    Column,
    Dictionary,
    Function,
    Matrix,
    Table,
    Tuple,
    Value,
    assign_item,
    get_member,
    index_value,
    is_scalar,
    typestr,
)

Step = str | tuple[Value, ...]  # the name after a dot, or the indices in brackets

# Built-ins that may return an alias of a stored value, and built-ins that return a copy of a part of one.
_ALIASING_BUILTINS = {"asis", "objByName", "loadTable", "at", "member", "eval", "call"}
_COPYING_BUILTINS = {"col", "column", "row", "keys", "values", "loc", "subarray", "columnNames", "rowNames"}


def reject_write_to_copy(node: n.Node) -> None:
    """Raise `ScriptError` if `node` modifies a copy that a built-in returns, as in `m.col(0)[1] = 9`."""
    is_assignment = isinstance(node, n.Index | n.Attribute)
    match node:
        case n.Call(n.FunctionName(name, True)) if not name.endswith("!"):
            return
    root = node
    while True:
        match root:
            case n.Index(target) | n.Attribute(target):
                root = target
            case n.Call(n.FunctionName(name, True), [first, *_]) if name.endswith("!"):
                root = first
            case n.Call(n.FunctionName(name, True)) if name in _COPYING_BUILTINS or (
                is_assignment and name not in _ALIASING_BUILTINS
            ):
                raise ScriptError(
                    f"{name} returns a copy, so the change would be lost. Assign to the variable.", node.span
                )
            case _:
                return


def is_element_mutation(node: n.Node) -> bool:
    """Return whether `node` is an in-place call on an element, such as `t["px"].nullFill!(0)`, or a chain of them."""
    match node:
        case n.Call(n.FunctionName(name, True), [first, *_]) if name.endswith("!"):
            return isinstance(first, n.Index | n.Attribute) or is_element_mutation(first)
    return False


def apply_calls(element: Value, *calls: tuple[Function, Sequence[Value], Mapping[str, Value]]) -> Value:
    """Pipe `element` through `calls`, each a function with its remaining arguments, and return the last result."""
    for function, args, kwargs in calls:
        element = function(element, *args, **kwargs)
    return element


def modify_element(
    container: Value,
    path: Sequence[Step],
    must_persist: bool,
    function: Callable[..., Value],
    args: Sequence[object],
) -> Value:
    """Call `function` with `args` on the element of `container` at `path`, and return its result.

    If `must_persist` is true, raise `Error` when that element is only a copy.
    """
    if not path:
        return function(container, *args)
    step = path[0]
    element = _read_element(container, step)
    is_column = (
        not isinstance(step, str)
        and len(step) == 1
        and _is_column_key(container, step[0])
        and isinstance(element, Column)
    )
    if must_persist and not (is_column or _is_stored_element(container, step)):
        if isinstance(container, Table) and isinstance(step, str):
            raise _make_read_only_error(step)
        raise Error(
            f"This part of the {typestr(container)} is a copy, so the change would be lost. Assign to the part itself."
        )
    result = modify_element(element, path[1:], must_persist, function, args)
    if is_column:
        assign_item(container, tuple(step), element)
    return result


def update_element(container: Value, step: Step, operation: Callable[[Value, Value], Value], operand: Value) -> None:
    """Apply an augmented assignment such as `container[step] += operand`."""
    if isinstance(step, str):
        assign_member(container, step, operation(get_member(container, step), operand))
        return
    # A cell of a columnar tuple is read as [column, row], but assigned to as [row, column].
    is_cell = isinstance(container, Tuple) and container.columnar and len(step) == 2 and all(map(is_scalar, step))
    assign_item(container, step, operation(index_value(container, *(step[::-1] if is_cell else step)), operand))


def assign_member(target: Value, name: str, value: Value) -> None:
    """Assign `target.name = value`. Raise `Error` if `target` is a table."""
    if isinstance(target, Table):
        raise _make_read_only_error(name)
    assign_item(target, (name,), value)


def _read_element(container: Value, step: Step) -> Value:
    return get_member(container, step) if isinstance(step, str) else index_value(container, *step)


def _is_stored_element(container: Value, step: Step) -> bool:
    """Return whether reading `step` from `container` returns the stored element itself, not a copy."""
    for key in [step] if isinstance(step, str) else step:
        if not (
            is_scalar(key)
            and (isinstance(container, Dictionary) or (isinstance(container, Tuple) and not container.columnar))
        ):
            return False
        container = index_value(container, key)
    return True


def _is_column_key(container: Value, key: Value) -> bool:
    return isinstance(key, str) if isinstance(container, Table) else isinstance(container, Matrix) and type(key) is int


def _make_read_only_error(column: str) -> Error:
    return Error(f'A column read with a dot cannot be changed. Write t["{column}"] = ..., or use update.')
