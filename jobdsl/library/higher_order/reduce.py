"""Folds and iteration, which pass each result of a function to its next call."""

from collections.abc import Iterator

from jobdsl.errors import Error
from jobdsl.library.higher_order.collect import assemble_results, list_elements, parse_assemble_rule
from jobdsl.values import Function, Matrix, Tuple, Value, are_equal, copy_value, get_form, is_null, is_truthy, to_text
from jobdsl.values.arguments import as_int
from jobdsl.values.registry import builtin


def _iterate_function(func: Function, until: Value, value: Value) -> Iterator[Value]:
    """Yield `value` and successive applications of `func`.

    `until` is a count, a predicate, or null for a fixed point.
    """
    if value is None:
        raise Error(f"init is required, because func ({func.name}) takes one argument.")
    yield value
    if isinstance(until, Function):
        while is_truthy(until(value)):
            yield (value := func(value))
    elif is_null(until):
        # Comparing the strings distinguishes a tuple from a vector with the same elements.
        while not are_equal(next_value := func(value), value) or to_text(next_value) != to_text(value):
            yield (value := next_value)
    else:
        for _ in range(as_int(until, "X")):
            yield (value := func(value))


def _fold_elements(func: Function, x: Value, value: Value) -> Iterator[Value]:
    if func.arity > 2:
        if not isinstance(x, Tuple) or len(x) != func.arity - 1 or value is None:
            raise Error(f"{func.name} needs init, and X as a tuple of {func.arity - 1} vectors.")
        columns = [list_elements(column) for column in x]
        if len(set(map(len, columns))) > 1:
            raise Error(f"The vectors in X must have the same length, not {[len(column) for column in columns]}.")
        for row in zip(*columns, strict=True):
            yield (value := func(value, *row))
        return
    items = list_elements(x)
    if value is None and items:
        value = copy_value(items[0])
        items = items[1:]
        yield value
    for item in items:
        yield (value := func(value, item))


def _generate_results(func: Function, x: Value, init: Value) -> Iterator[Value]:
    generate = _iterate_function if func.arity <= 1 and not get_form(x) else _fold_elements
    return generate(func, x, copy_value(init))


@builtin
def accumulate(
    func: Function, x: Value = None, init: Value = None, assemble_rule: Value = "D", consistent: bool = False
) -> Value:
    """Return every intermediate result of func(result, element) over X. A unary func is applied X times to init."""
    results = [copy_value(result) for result in _generate_results(func, x, init)]
    return (
        assemble_results(results, x if isinstance(x, Matrix) else None, parse_assemble_rule(assemble_rule, consistent))
        if results
        else x
    )


@builtin
def reduce(
    func: Function, x: Value = None, init: Value = None, assemble_rule: Value = "D", consistent: bool = False
) -> Value:
    """Return the last result that `accumulate` produces for func, X and init."""
    parse_assemble_rule(assemble_rule, consistent)  # validation only: the rule does not affect a single result
    result = init
    for result in _generate_results(func, x, init):  # noqa: B007
        pass
    return result
