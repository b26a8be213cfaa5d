"""Recognition of total predicates: those that depend on one row, are never null, and raise for no particular value.

Only a total predicate may be evaluated on other rows than the query specifies.
"""

from collections.abc import Callable

from jobdsl.query.expressions import MIRRORED_COMPARISONS, get_builtin_name, resolve_callee
from jobdsl.query.scope import QueryScope
from jobdsl.syntax import nodes as n
from jobdsl.values import Type, is_scalar

ARITHMETIC_OPERATORS = ("+", "-", "*", "/", "\\")
_SEARCH_FUNCTIONS = ("in", "notIn", "between", "like", "notLike", "ilike", "isNull", "isValid")


def is_total_predicate(node: n.Node, is_operand: Callable[[n.Node], bool], scope: QueryScope) -> bool:
    """Return whether `node` only combines comparisons and searches of values that satisfy `is_operand`."""
    match node:
        case n.Binary("&&" | "||") | n.Unary("!"):
            return all(is_total_predicate(child, is_operand, scope) for child in n.iter_children(node))
        case n.Binary(operator, left, right) if operator in MIRRORED_COMPARISONS:
            return is_operand(left) and is_operand(right)
        case n.Call(_, (subject, *arguments), ()):
            name = get_builtin_name(resolve_callee(node, scope))
            if name == "not":
                return is_total_predicate(subject, is_operand, scope)
            return name in _SEARCH_FUNCTIONS and is_operand(subject) and all(map(_is_literal, arguments))
    return False


def is_scalar_constant(node: n.Node) -> bool:
    return isinstance(node, n.Constant) and is_scalar(node.value)


def _is_literal(node: n.Node) -> bool:
    return all(isinstance(part, n.Constant | n.Pair | n.VectorOf | n.TupleOf) for part in n.walk(node))


def are_exact_key_types(left: Type, right: Type) -> bool:
    """Return whether keys of the types `left` and `right` match by hashing exactly where `==` is true."""
    if not (left.is_element_type and right.is_element_type):
        return False
    if left.category == "TEMPORAL":
        return left is right
    return (left.is_text and right.is_text) or left.category == right.category == "INTEGRAL"
