"""Building and evaluating expression metacode."""

from collections.abc import Sequence

from jobdsl.errors import Error
from jobdsl.lang.interpreter import get_current_interpreter
from jobdsl.lang.metacode import Code, Composer
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import INFIX_LEVEL, OPERATOR_FUNCTIONS, OPERATOR_LEVELS, UNARY_FUNCTIONS, Node
from jobdsl.values import (
    DEFAULT,
    Column,
    Dictionary,
    Function,
    Tuple,
    Value,
    as_vector,
    get_value_type,
    is_scalar,
    typestr,
)
from jobdsl.values.registry import builtin

OPERATORS_BY_FUNCTION = {name: operator for operator, name in OPERATOR_FUNCTIONS.items()}
UNARY_OPERATORS_BY_FUNCTION = {name: operator for operator, name in UNARY_FUNCTIONS.items()} | {"sub": "-"}


@builtin
def eval_(x: Value) -> Value:
    """Evaluate the metacode X and return its value."""
    if isinstance(x, Tuple):
        return Tuple([eval_(item) for item in x])
    if not isinstance(x, Code):
        raise Error(f"X must be metacode, not {typestr(x)}.")
    return x.evaluate()


@builtin
def parse_expr(
    x: Value,
    var_dict: Dictionary | None = None,
    modules: list[str] | None = None,
    overloaded_operators: Dictionary | None = None,
) -> Value:
    """Parse the string X into metacode. Names resolve to the keys of varDict, or else to the session's variables."""
    if not get_value_type(x).is_text:
        raise Error(f"X must be a string, not {typestr(x)}.")
    if not is_scalar(x):
        return Tuple(
            [_parse_metacode(text, var_dict, modules, overloaded_operators) for text in as_vector(x).to_strings()]
        )
    return _parse_metacode(str(x), var_dict, modules, overloaded_operators)


def _parse_metacode(
    text: str, var_dict: Dictionary | None, modules: list[str] | None, overloaded: Dictionary | None
) -> Code:
    if var_dict is not None and not var_dict.key_type.is_text:
        raise Error(f"The keys of varDict must be strings, not {var_dict.key_type}.")
    interpreter = get_current_interpreter()
    code = interpreter.parse_expression(text, interpreter.variables if var_dict is None else var_dict.entries, modules)
    return code if overloaded is None else Code(_apply_operator_overloads(code.node, overloaded), code.scope)


def _apply_operator_overloads(node: Node, operators: Dictionary) -> Node:
    node = n.map_children(node, lambda child: _apply_operator_overloads(child, operators))
    if isinstance(node, n.Binary) and operators.contains(node.operator):
        return n.Call(Composer().to_node(operators.get(node.operator)), (node.left, node.right), span=node.span)
    return node


@builtin
def func_by_name(name: str) -> Function:
    """Return the function or operator called name."""
    return get_current_interpreter().get_function(OPERATOR_FUNCTIONS.get(name) or UNARY_FUNCTIONS.get(name) or name)


@builtin(keeps_gaps=True)
def make_call(f: Function, *args: Value) -> Code:
    """Return metacode that calls F with args."""
    composer = Composer()
    arguments = tuple(n.Omitted() if arg is DEFAULT else composer.to_node(arg) for arg in args)
    return composer.build_code(n.Call(composer.to_node(f), arguments))


@builtin
def make_unified_call(func: Function, args: Value) -> Value:
    """Return metacode that calls func with the elements of the tuple args."""
    return make_call(func, *unpack_items(args))


@builtin
def expr(*args: Value) -> Code:
    """Return metacode built from args: operands, with infix and prefix operators or functions."""
    if len(args) < 2:
        raise Error(f"Expected at least two arguments, not {len(args)}.")
    composer = Composer()
    return composer.build_code(_parse_by_precedence(list(reversed(args)), composer, 0))


@builtin
def binary_expr(x: Value, y: Value, optr: Function) -> Value:
    """Return metacode that applies the operator optr to X and Y."""
    if isinstance(x, Tuple) and any(isinstance(item, Code) for item in x):
        others = unpack_items(y) if isinstance(y, Column) else [y] * len(x)
        return Tuple([expr(left, optr, right) for left, right in zip(x, others, strict=True)])
    return expr(x, optr, y)


@builtin
def unified_expr(objs: Value, optrs: Value) -> Value:
    """Return metacode that joins the operands objs with the operators optrs."""
    if not unpack_items(objs):
        raise Error("objs must contain at least one operand.")
    first, *operands = unpack_items(objs)
    operators = unpack_items(optrs) if isinstance(optrs, Column) else [optrs] * len(operands)
    if len(operators) != len(operands):
        raise Error(f"{len(operands) + 1} operands need {len(operands)} operators, not {len(operators)}.")
    return expr(first, *(part for pair in zip(operators, operands, strict=True) for part in pair))


def unpack_items(value: Value) -> Sequence[Value]:
    """Return the elements of a vector, tuple or list metacode `value`; [] for NULL; and otherwise [`value`]."""
    if isinstance(value, Code) and isinstance(value.node, n.VectorOf | n.TupleOf):
        return [Code(item, value.scope) for item in value.node.items]
    if value is None:
        return []
    return list(value) if isinstance(value, Column) else [value]


def _parse_by_precedence(parts: list[Value], composer: Composer, min_level: int) -> Node:
    """Pop an expression from the reversed list `parts`, consuming only operators with precedence above `min_level`."""
    if not parts:
        raise Error("The last operator lacks an operand.")
    first = parts.pop()
    left: Node
    if not (isinstance(first, Function) and parts):
        left = composer.to_node(first)
    elif sign := UNARY_OPERATORS_BY_FUNCTION.get(first.to_string()):
        left = n.Unary(sign, _parse_by_precedence(parts, composer, n.UNARY_LEVEL if sign == "-" else 0))
    else:
        left = n.Call(composer.to_node(first), (_parse_by_precedence(parts, composer, 0),))
    chained_operand: Node | None = None  # the operand that the next comparison shares with the last, as in 4 <= x <= 8
    while parts:
        if not isinstance(parts[-1], Function):
            raise Error(f"Expected an operator between two operands, not {typestr(parts[-1])}.")
        operator = OPERATORS_BY_FUNCTION.get(parts[-1].to_string(), "")
        level = n.COMPARISON_LEVEL if parts[-1].to_string() in ("in", "like", "between") else INFIX_LEVEL
        if (level := OPERATOR_LEVELS.get(operator, level)) <= min_level:
            break
        function = composer.to_node(parts.pop())
        right = _parse_by_precedence(parts, composer, level)
        is_comparison = bool(operator) and level == n.COMPARISON_LEVEL
        if is_comparison and chained_operand:
            left = n.Binary("&&", left, n.Binary(operator, chained_operand, right))
        else:
            left = n.Binary(operator, left, right) if operator else n.Call(function, (left, right))
        chained_operand = right if is_comparison else None
    return left
