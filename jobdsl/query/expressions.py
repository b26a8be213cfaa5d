"""Static analysis and rewriting of a query's expressions."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeGuard

from jobdsl.errors import Error
from jobdsl.query.batches import Batch
from jobdsl.query.column_names import derive_column_name
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import (
    BOOL,
    DEFAULT,
    Column,
    Dictionary,
    Function,
    Value,
    Vector,
    argsort_rows,
    as_column,
    as_vector,
    index_value,
    to_text,
)
from jobdsl.values.argument_names import LABELLED_BUILTINS
from jobdsl.values.base import Object
from jobdsl.values.groups import FrameAggregate
from jobdsl.values.operators import BINARY, UNARY, is_in, not_
from jobdsl.values.registry import Builtin, find_builtin

JOIN_KINDS = {
    "ej": "inner", "sej": "inner", "lj": "left", "lsj": "left semi", "fj": "full", "cj": "cross", "pj": "prefix",
    "aj": "asof", "wj": "window", "pwj": "prevailing window",
}  # fmt: skip
TRUE = n.Constant("true", True)
MIRRORED_COMPARISONS = {"==": "==", "!=": "!=", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
_NEGATED_COMPARISONS = {"==": "!=", "!=": "==", "<": ">=", "<=": ">", ">": "<=", ">=": "<"}
_NON_ELEMENTWISE_OPERATORS = ("**", "<-", "..", "@", "$")
_FILL_FUNCTIONS = ("ffill", "bfill", "lfill", "nullFill", "interpolate")


class Application(NamedTuple):
    """An expression as a call of `function` on `parts`. The trailing `parts` are passed by the names in `keywords`."""

    function: Callable[..., Value]
    parts: Sequence[n.Node]
    keywords: Sequence[str] = ()
    is_elementwise: bool = True
    collection: int | None = None  # the index of the part that is searched, as in `x in collection`

    def __call__(self, values: Sequence[Value], function: Callable[..., Value] | None = None) -> Value:
        if self.is_elementwise:
            for part, value in zip(self.parts, values, strict=True):
                check_is_data(part, value)
        positional_count = len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[positional_count:], strict=True))
        return (function or self.function)(*values[:positional_count], **kwargs)

    @property
    def is_aggregate(self) -> bool:
        return isinstance(self.function, Function) and self.function.is_aggregate and not self.is_elementwise

    def is_rowwise(self, constants: dict[int, Value]) -> bool:
        """Return whether each result depends on one row only. `constants` holds the constant parts by index."""
        if self.function is index_value:
            return isinstance(constants.get(0), Dictionary | Vector) and list(constants) == [0]
        if self.collection is not None and self.collection not in constants:
            return False
        vector_indices = (part_index for part_index, value in constants.items() if isinstance(value, Column))
        return self.is_elementwise and all(part_index == self.collection for part_index in vector_indices)


def check_is_data(node: n.Node, value: Value) -> None:
    """Raise `Error` if the name `node` resolved to a function, as a missing column such as `date` does."""
    if isinstance(value, Function) and isinstance(node, n.Name | n.FunctionName):
        raise Error(f"The table has no column '{node.name}', and a function cannot be used as a column.")


def make_constant(value: Value, text: str | None = None) -> n.Constant:
    """Return a constant node for `value` that is printed as `text`."""
    if text is None:
        text = f'"{value}"' if isinstance(value, str) else to_text(value) or "NULL"
    return n.Constant(text, value, id(value))


def make_column_reference(node: n.Node, name: str) -> n.Name:
    """Return a reference to the hidden column `name`, which holds the result of `node` and is printed as `node`."""
    column = n.Name(name, span=node.span)
    vars(column)["stands_for"] = node
    return column


def mark_shared(node: n.Node) -> n.Node:
    """Mark `node` as a common subexpression, which is evaluated only once, and return it."""
    vars(node)["is_shared"] = True
    return node


def is_shared(node: n.Node) -> bool:
    return "is_shared" in vars(node)


def is_ordinal(node: n.Node) -> TypeGuard[n.Constant]:
    """Return whether the key `node` is an integer, which is a 1-based index into the select list."""
    return isinstance(node, n.Constant) and type(node.value) is int


def decompose_expression(node: n.Node, scope: QueryScope) -> Application | None:
    """Decompose `node` into a function and its operands. Return None if only the compiler can evaluate it."""
    match node:
        case n.Binary(operator, left, n.Call(n.FunctionName("any" | "all" as quantifier), (items,))) if (
            operator in MIRRORED_COMPARISONS
        ):
            compare = partial(_compare_any if quantifier == "any" else _compare_all, operator)
            return Application(compare, (left, items), collection=1)
        case n.Binary("$", left, n.Constant() as type):
            return Application(BINARY["$"], (left, type), is_elementwise=isinstance(type.value, int))
        case n.Binary(operator, left, right) if operator in BINARY:
            return Application(
                BINARY[operator], (left, right), is_elementwise=operator not in _NON_ELEMENTWISE_OPERATORS
            )
        case n.Unary(operator, operand):
            return Application(UNARY[operator], (operand,))
        case n.Index(target, (key,)) if not isinstance(key, n.Omitted):
            return Application(index_value, (target, key))
        case n.Case(tests, results, otherwise):
            branches = itertools.chain.from_iterable(zip(tests, results, strict=True))
            return Application(partial(_evaluate_case, scope), (*branches, otherwise or make_constant(None)))
        case n.Call() if function := resolve_callee(node, scope):
            return _decompose_call(function, node)
    return None


def resolve_callee(node: n.Node, scope: QueryScope) -> Function | None:
    """Return the function that `node` calls, or None if `node` is not a call by name."""
    if not isinstance(node, n.Call):
        return None
    callee = node.function
    variable = callee.variable if isinstance(callee, n.Shadowed) else callee
    if isinstance(variable, n.Name) and isinstance(local_function := scope.variables.get(variable.name), Function):
        return local_function
    callee = callee.function if isinstance(callee, n.Shadowed) else callee
    if not isinstance(callee, n.FunctionName):
        return None
    return find_builtin(callee.name) if callee.builtin else scope.function(callee)


class _Unevaluated(Object):
    """A wrapper that passes an expression node through `Function.bind`."""

    def __init__(self, node: n.Node) -> None:
        self.node = node


def bind_call_arguments(function: Function, call: n.Call) -> list[n.Node]:
    """Return, for each parameter of `function`, its argument in `call` or else its default value."""
    arguments = [DEFAULT if isinstance(argument, n.Omitted) else _Unevaluated(argument) for argument in call.arguments]
    bound = function.bind(arguments, {keyword.name: _Unevaluated(keyword.value) for keyword in call.keywords})
    return [argument.node if isinstance(argument, _Unevaluated) else make_constant(argument) for argument in bound]


def get_builtin_name(function: object) -> str:
    """Return the name of `function` if it is a built-in, or an empty string otherwise."""
    return function.name if isinstance(function, Builtin) else ""


def get_frame_aggregate(function: object) -> FrameAggregate | None:
    """Return the `FrameAggregate` implementation of the built-in aggregate `function`, or None."""
    grouped = function.grouped_implementation if isinstance(function, Builtin) else None
    return grouped if isinstance(grouped, FrameAggregate) else None


def is_row_reduction(name: str) -> bool:
    """Return whether `name` is a built-in that reduces each row, such as `rowSum`."""
    return name.startswith("row") and name not in ("row", "rows", "rowNo", "rowNames")


def needs_grid(node: n.Node, scope: QueryScope) -> bool:
    """Return whether, under `pivot by`, `node` contains a call that fills nulls or reduces a row of cells."""
    calls = [(get_builtin_name(resolve_callee(part, scope)), part) for part in n.walk(node) if isinstance(part, n.Call)]
    return any(name in _FILL_FUNCTIONS or (is_row_reduction(name) and len(call.arguments) == 1) for name, call in calls)


def _decompose_call(function: Function, node: n.Call) -> Application | None:
    name = get_builtin_name(function)
    if (
        name in LABELLED_BUILTINS
        or name == "eval"
        or any(isinstance(part, n.Omitted | n.Alias) for part in node.arguments)
    ):
        return None
    parts = (*node.arguments, *(keyword.value for keyword in node.keywords))
    is_pairwise = name in ("max", "min") and len(parts) == 2
    is_row_function = is_row_reduction(name) or name == "fixedLengthArrayVector"
    is_elementwise = function.is_elementwise or is_pairwise or is_row_function or name == "in"
    keywords = [keyword.name for keyword in node.keywords]
    return Application(function, parts, keywords, is_elementwise, collection=1 if name == "in" else None)


def _evaluate_case(scope: QueryScope, *values: Value) -> Value:
    """Evaluate a `case`. `values` holds alternating tests and results, followed by the default result."""
    result = values[-1]
    for test, then in zip(values[-3::-2], values[-2::-2], strict=True):
        result = scope.choose(test, then, result)
    return result


def _compare_any(operator: str, x: Value, collection: Value) -> Value:
    """Evaluate `x <operator> any(collection)`. An inequality needs only the minimum and maximum items."""
    items = as_vector(collection)
    if operator == "==" or not len(items):
        return is_in(x, items) if len(items) else Vector.full(BOOL, len(as_column(x)), False)
    order = argsort_rows([items])
    test = BINARY[operator]
    return BINARY["||"](test(x, items.item(int(order[0]))), test(x, items.item(int(order[-1]))))


def _compare_all(operator: str, x: Value, collection: Value) -> Value:
    return not_(_compare_any(_NEGATED_COMPARISONS[operator], x, collection))


def replace_nodes(node: n.Node, parts: Mapping[int, n.Node]) -> n.Node:
    """Return `node` with each subexpression whose `id` is a key of `parts` replaced by the mapped node."""
    if id(node) in parts or isinstance(node, n.Name):
        return parts.get(id(node), node)
    return n.map_children(node, lambda child: replace_nodes(child, parts))


def split_conjuncts(node: n.Node) -> Iterator[n.Node]:
    if isinstance(node, n.Binary) and node.operator == "&&":
        yield from split_conjuncts(node.left)
        yield from split_conjuncts(node.right)
    else:
        yield node


def strip_alias(node: n.Node) -> n.Node:
    return node.value if isinstance(node, n.Alias) else node


def is_count_star(node: n.Node) -> bool:
    return isinstance(node, n.Call) and node.arguments == (n.Star(),) and derive_column_name(node) == "count"


def find_outer_references(query: n.Node, batch: Batch) -> list[n.Node]:
    """Return the references in the subquery `query` to columns of the outer `batch`, written as `table.column`."""
    sources = [part.source for part in n.walk(query) if isinstance(part, n.Select) and part.source]
    inner_tables = {name for source in sources for name in iterate_table_names(source)}
    return [
        part
        for part in n.walk(query)
        if isinstance(part, n.Attribute) and batch.find_slot(part) is not None and part.target not in inner_tables
    ]


def iterate_table_names(source: n.Node) -> Iterator[n.Node]:
    """Yield the names that may qualify the columns of `source`."""
    if isinstance(source, n.Alias):
        yield n.Name(source.names[0])
    elif isinstance(source, n.Name):
        yield source
    elif isinstance(source, n.Call | n.Join):
        for child in n.iter_children(source):
            yield from iterate_table_names(child)


def find_column_references(node: n.Node, batch: Batch) -> Iterator[n.Node]:
    """Yield the subexpressions of `node` that read columns of `batch`."""
    if batch.find_slot(node) is not None or isinstance(node, n.Star):
        yield node
    elif isinstance(node, n.Query):
        yield from find_outer_references(node, batch)
    else:
        for child in n.iter_children(node):
            yield from find_column_references(child, batch)


def has_column_references(node: n.Node, batch: Batch) -> bool:
    return next(find_column_references(node, batch), None) is not None


def compute_structural_key(node: n.Node, batch: Batch) -> Hashable:
    """Return a key that is equal for equivalent forms of `node`, such as `minute(ts)` and `t.TS.minute()`."""
    slot = batch.find_slot(node)
    if slot is not None:
        return slot
    if isinstance(node, n.Call):
        return node.function, node.keywords, *(compute_structural_key(argument, batch) for argument in node.arguments)
    if isinstance(node, n.Binary):
        return node.operator, compute_structural_key(node.left, batch), compute_structural_key(node.right, batch)
    return node
