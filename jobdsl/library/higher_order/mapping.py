"""Calling a function on each element, or on each pair of elements."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TypeGuard

import numpy as np

from jobdsl.compute.segments import Segments
from jobdsl.errors import Error
from jobdsl.lang.functions import Composition
from jobdsl.library.higher_order.collect import assemble_results, get_column_labels, list_elements, parse_assemble_rule
from jobdsl.library.higher_order.parallel import Runner, call_in_parallel, call_sequentially
from jobdsl.values import (
    BOOL,
    Dictionary,
    Function,
    Groups,
    Matrix,
    Pair,
    Partial,
    Table,
    Tuple,
    Value,
    Vector,
    apply_elementwise,
    as_vector,
    call_function,
    check_size,
    get_form,
    is_null,
    pack_column,
)
from jobdsl.values.registry import builtin


def _to_callable(func: Value) -> Callable[..., Value]:
    return func if isinstance(func, Function) else functools.partial(call_function, func)


def _is_elementwise(func: Value) -> TypeGuard[Function]:
    return isinstance(func, Function) and func.is_elementwise


def _map_elements(run: Runner, func: Value, args: Sequence[Value], rule: str) -> Value:
    """Call `func` on the elements of `args` through `run`. Scalars are broadcast, and dictionaries align by key."""
    if not args:
        raise Error("Expected at least one argument to apply func to.")
    if rule == "D" and len(args) == 1 and isinstance(args[0], Vector) and _is_elementwise(func):
        with contextlib.suppress(Error):  # fall back to one call per element if `func` accepts only scalars
            return func(args[0])
    source = next((arg for arg in args if get_form(arg)), args[0])
    if isinstance(source, Dictionary):
        args = [arg.get_many(source.keys()) if isinstance(arg, Dictionary) else arg for arg in args]
    columns = {position: list_elements(arg) for position, arg in enumerate(args) if get_form(arg)}
    sizes = set(map(len, columns.values())) or {1}
    if len(sizes) > 1:
        raise Error(f"The arguments must have the same number of items, but have {min(sizes)} and {max(sizes)}.")
    size = sizes.pop()
    calls = list(zip(*(columns.get(position) or [arg] * size for position, arg in enumerate(args)), strict=True))
    return assemble_results(run(_to_callable(func), calls), source, rule)


@builtin
def each(func: Value, *args: Value, rule: str = "D") -> Value:
    """Call func on each element. Scalar results form a vector, compatible vectors a matrix, and others a tuple."""
    return _map_elements(call_sequentially, func, args, rule)


@builtin
def peach(func: Value, *args: Value) -> Value:
    """Call func like `each`, on as many threads as the run's parallelism allows."""
    return _map_elements(call_in_parallel, func, args, "D")


@builtin
def loop(func: Value, *args: Value) -> Value:
    """Call func on each element, and return a tuple of the results."""
    return _map_elements(call_sequentially, func, args, "U")


@builtin
def ploop(func: Value, *args: Value) -> Value:
    """Call func like `loop`, on as many threads as the run's parallelism allows."""
    return _map_elements(call_in_parallel, func, args, "U")


@builtin
def each_left(func: Function, x: Value, y: Value, assemble_rule: Value = "D", consistent: bool = False) -> Value:
    """Call func(element, Y) for each element of X."""
    return assemble_results(
        [func(item, y) for item in list_elements(x)], x, parse_assemble_rule(assemble_rule, consistent)
    )


@builtin
def each_right(func: Function, x: Value, y: Value, assemble_rule: Value = "D", consistent: bool = False) -> Value:
    """Call func(X, element) for each element of Y."""
    return assemble_results(
        [func(x, item) for item in list_elements(y)], y, parse_assemble_rule(assemble_rule, consistent)
    )


def _map_adjacent_pairs(func: Function, x: Value, boundary_value: Value, step: int, rule: str) -> Value:
    """Call `func` on each element of `x` and the one at offset `step`, which is `boundary_value` out of range."""
    if func.is_elementwise and isinstance(x, Vector) and boundary_value is None and rule == "D":
        return func(x, x.take(np.arange(len(x)) + step))
    items = list_elements(x)
    if not items:
        return x
    if boundary_value is None and isinstance(x, Matrix):
        boundary_value = x.get_column(-1)
    elif boundary_value is None and isinstance(x, Vector):
        boundary_value = x.item(-1)
    padded = [boundary_value, *items, boundary_value][1 + step :]
    edge_is_null = boundary_value is None and isinstance(x, Table)
    results = [
        None if edge_is_null and neighbour is None else func(item, neighbour)
        for item, neighbour in zip(items, padded, strict=False)
    ]
    return assemble_results(results, x, rule)


@builtin
def each_pre(
    func: Function, x: Value, pre: Value = None, assemble_rule: Value = "D", consistent: bool = False
) -> Value:
    """Call func on each element of X and its predecessor. The first element is paired with pre."""
    return _map_adjacent_pairs(func, x, pre, -1, parse_assemble_rule(assemble_rule, consistent))


@builtin
def each_post(
    func: Function, x: Value, post: Value = None, assemble_rule: Value = "D", consistent: bool = False
) -> Value:
    """Call func on each element of X and its successor. The last element is paired with post."""
    return _map_adjacent_pairs(func, x, post, 1, parse_assemble_rule(assemble_rule, consistent))


def _make_grouped_adjacent_map(step: int) -> Callable[..., Value]:
    def apply_to_groups(
        groups: Groups, func: Function, x: Value, boundary_value: Value, assemble_rule: Value, consistent: bool
    ) -> Value:
        if not (func.is_elementwise and isinstance(x, Vector) and boundary_value is None and assemble_rule == "D"):
            return NotImplemented
        return func(x, x.take(Segments(groups.offsets).shift(np.arange(len(x)), -step, -1)))

    return apply_to_groups


each_pre.register_grouped(_make_grouped_adjacent_map(-1))
each_post.register_grouped(_make_grouped_adjacent_map(1))


def _map_cross_product(run: Runner, func: Function, x: Value, y: Value) -> Value:
    y = x if y is None else y
    if func.is_elementwise and isinstance(x, Vector) and isinstance(y, Vector):
        cols, rows = np.divmod(np.arange(check_size(len(x) * len(y))), len(x) or 1)
        return Matrix(as_vector(func(x.take(rows), y.take(cols))), len(x), len(y), x, y)
    lefts, rights = list_elements(x), list_elements(y)
    check_size(len(lefts) * len(rights), 100)
    cells = pack_column(run(func, [(left, right) for right, left in itertools.product(rights, lefts)]))
    if isinstance(cells, Vector):
        return Matrix(cells, len(lefts), len(rights), get_column_labels(x), get_column_labels(y))
    return Tuple([Tuple(list(cells)[row :: len(lefts)]) for row in range(len(lefts))])


@builtin
def cross(func: Function, x: Value, y: Value = None) -> Value:
    """Call func on every combination of an element of X and one of Y. The result has a row per element of X."""
    return _map_cross_product(call_sequentially, func, x, y)


@builtin
def pcross(func: Function, x: Value, y: Value = None) -> Value:
    """Call func like `cross`, on as many threads as the run's parallelism allows."""
    return _map_cross_product(call_in_parallel, func, x, y)


@builtin("call", keeps_gaps=True)
def call_(func: Value, *args: Value) -> Value:
    """Call func with args."""
    return call_function(func, *args)


@builtin
def pcall(func: Function, *args: Value) -> Value:
    """Call func with args, like `call`. Operators already process long vectors on several threads."""
    return func(*args)


@builtin("nothrowCall", "nothrow")
def nothrow_call(func: Function, *args: Value) -> Value:
    """Call func with args, and return NULL on any error except a wrong argument count."""
    func.bind(args, {})
    try:
        return func(*args)
    except Error:
        return None


@builtin
def compose(first: Function, second: Function) -> Function:
    """Return a function that calls first, and then calls second on its result."""
    second.bind([None], {})
    return Composition(first, second)


@builtin
def unified_call(func: Value, args: Value) -> Value:
    """Call func with the elements of the tuple args as its arguments."""
    return call_function(func, *list_elements(args))


@builtin(keeps_gaps=True)
def partial(func: Function, *args: Value) -> Function:
    """Return func with args bound. An omitted argument stays unbound."""
    return Partial(func, args)


@builtin
def null_compare(func: Function, x: Value, y: Value) -> Value:
    """Compare X and Y with func, but return null wherever an operand is null."""
    compared = func(x, y)
    if func.name == "in":
        y = 0
    elif isinstance(y, Pair):
        y = None if any(map(is_null, y)) else 0

    def mask_nulls(results: Vector, a: Vector, b: Vector) -> Vector:
        if results.type is not BOOL:
            raise Error(f"func must be a comparison such as <, between or in, not {func.name}.")
        return Vector.from_masked(
            BOOL, results.data, np.broadcast_to(a.get_null_mask() | b.get_null_mask(), len(results))
        )

    return apply_elementwise(mask_nulls, compared, x, y)
