"""Default names for result columns that have no alias."""

from collections.abc import Collection

from jobdsl.syntax import nodes as n
from jobdsl.values import format_scalar, is_null, is_scalar


def derive_column_name(node: n.Node) -> str:
    """Return the column name for the expression `node`.

    `sum(qty)` is `sum_qty`, `px * 2` is `px_mul`, `count(*)` is `count`, and a constant is named by its value.
    """
    match node:
        case n.Alias(_, names):
            return names[0]
        case n.Name(name) | n.Attribute(_, name):
            return name
        case n.FunctionName(name):
            return name.rpartition("::")[2]
        case n.Constant(_, value) if is_scalar(value):
            return "NULL" if is_null(value) else format_scalar(value)
        case n.Call(function, (n.Name() | n.Attribute() as column, *_)):
            return f"{derive_column_name(function)}_{derive_column_name(column)}"
        case n.Call(function) | n.Partial(function) | n.Shadowed(_, function):
            return derive_column_name(function)
        case n.Adverb(_, letters):
            return n.ADVERB_FUNCTIONS[letters[0]]
        case n.Binary(operator, left, right):
            operand = right if isinstance(left, n.Constant) else left
            return f"{derive_column_name(operand)}_{n.OPERATOR_FUNCTIONS[operator]}"
        case n.Unary(operator, operand):
            return f"{n.UNARY_FUNCTIONS[operator]}_{derive_column_name(operand)}"
        case n.Index(target):
            return f"{derive_column_name(target)}_at"
        case n.Over(call):
            return derive_column_name(call.function)
        case n.Case():
            return "case"
    return "col"


def has_implicit_columns(node: n.Node) -> bool:
    """Return whether the column order of the query `node` comes from a table, as in `select *`, not from its text."""
    if isinstance(node, n.Union):
        return has_implicit_columns(node.left) or has_implicit_columns(node.right)
    return not isinstance(node, n.Select) or any(isinstance(item, n.Star) for item in node.items)


def make_unique_name(name: str, used_names: Collection[str]) -> str:
    """Return the first of `name`, `name_2`, `name_3`, ... that is not in the lower-case `used_names`."""
    candidate = name
    suffix = 1
    while candidate.lower() in used_names:
        suffix += 1
        candidate = f"{name}_{suffix}"
    return candidate
