"""Expression nodes and the operator tables."""

from collections.abc import Sequence
from dataclasses import field
from functools import reduce
from typing import Any

from jobdsl.syntax.nodes.base import Node, walk

OPERATOR_FUNCTIONS = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "\\": "ratio", "%": "mod", "**": "dot", "$": "cast",
    "<-": "join", "..": "seq", "<<": "lshift", ">>": "rshift", "&": "bitAnd", "|": "bitOr", "^": "bitXor",
    "<": "lt", "<=": "le", ">": "gt", ">=": "ge", "==": "eq", "!=": "ne", "&&": "and", "||": "or", "@": "eachAt",
}  # fmt: skip
OPERATOR_LEVELS = {
    "||": 1, "&&": 2, "<": 3, "<=": 3, ">": 3, ">=": 3, "==": 3, "!=": 3, "|": 4, "^": 5, "&": 6, "<<": 7, ">>": 7,
    "+": 8, "-": 8, "*": 10, "/": 10, "\\": 10, "%": 10, "**": 10, "$": 10, "<-": 10, "@": 10, "..": 15,
}  # fmt: skip
COMPARISON_LEVEL, INFIX_LEVEL, PAIR_LEVEL, UNARY_LEVEL = 3, 10, 15, 18
UNARY_FUNCTIONS = {"-": "neg", "!": "not"}
ADVERB_FUNCTIONS = {
    "E": "each", "U": "loop", "L": "eachLeft", "R": "eachRight", "P": "eachPre", "O": "eachPost", "A": "accumulate",
    "T": "reduce", "C": "cross", "G": "groupby", "X": "contextby", "H": "byRow", "V": "byColumn",
}  # fmt: skip


class Constant(Node):
    """A literal, a sequence of literals such as `1 2 3`, or a value embedded in metacode."""

    text: str
    value: Any = field(compare=False)
    identity: int = 0  # distinguishes embedded values that have the same text


class Name(Node):
    """A variable. In a query or metacode it resolves to a column first, then a variable, then a function."""

    name: str


class FunctionName(Node):
    """A name resolved to a function: a built-in, a user-defined function, or a qualified name such as `a::b::f`."""

    name: str
    builtin: bool = True
    link: Any = field(default=None, compare=False)  # the Link to a function that is not built in


class Shadowed(Node):
    """A callee whose name is both a variable and a function. The variable is called if its value is a function."""

    variable: Name
    function: FunctionName


class SharedName(Node):
    name: str


class Macro(Node):
    """`_$name` or `_$$name` in metacode: the column or columns that a variable names."""

    name: str
    many: bool


class Star(Node):
    """`*` or `t.*` in a select list, and the argument of `count(*)`."""

    table: str | None = None


class Omitted(Node):
    """An omitted argument, element or bound: `f(1,,3)`, `[4,,8]`, `m[1,]`, `(2:)`."""


class Unary(Node):
    operator: str
    operand: Node


class Binary(Node):
    operator: str
    left: Node
    right: Node


class Pair(Node):
    low: Node
    high: Node


class Conditional(Node):
    test: Node
    then: Node
    otherwise: Node


class Keyword(Node):
    """A keyword argument, or one assignment of an `update` statement."""

    name: str
    value: Node


class Call(Node):
    """A function call in any syntax: `f(x, y)`, `x.f(y)`, `x f y`, `f x`."""

    function: Node
    arguments: tuple[Node, ...]
    keywords: tuple[Keyword, ...] = ()


class MethodCall(Node):
    """`x.f(y)` where `f` is not a function, and is looked up on `x` at run time."""

    target: Node
    name: str
    arguments: tuple[Node, ...]
    keywords: tuple[Keyword, ...] = ()


class Partial(Node):
    function: Node
    arguments: tuple[Node, ...]
    keywords: tuple[Keyword, ...] = ()


class Adverb(Node):
    """`f:E` or `+:RU`: a function, and one or two letters."""

    function: Node
    letters: str


class Attribute(Node):
    target: Node
    name: str


class Index(Node):
    target: Node
    indices: tuple[Node, ...]


class VectorOf(Node):
    items: tuple[Node, ...]


class TupleOf(Node):
    items: tuple[Node, ...]


class DictOf(Node):
    keys: tuple[Node, ...]
    values: tuple[Node, ...]


class Alias(Node):
    """`value as name`, or ``value as `low`high``."""

    value: Node
    names: tuple[str, ...]


class Case(Node):
    """`case when test then result ... else otherwise end`. A subject has been folded into the tests."""

    tests: tuple[Node, ...]
    results: tuple[Node, ...]
    otherwise: Node | None


class Metacode(Node):
    body: Node


class Parameter(Node):
    name: str
    default: Node | None = None
    mutable: bool = False


class Definition(Node):
    """A function definition. `name` is None for a lambda."""

    name: str | None
    parameters: tuple[Parameter, ...]
    body: tuple[Node, ...]
    aggregate: bool = False
    captures: tuple[str, ...] = ()
    references: dict[str, Any] = field(default_factory=dict, compare=False)  # Links of referenced functions
    tables: list[Name] = field(default_factory=list, compare=False)  # the shared tables that its queries reference

    @property
    def is_jit(self) -> bool:
        """Whether the function is annotated with `@jit`, the only annotation that is stored in its source text."""
        return self.name is not None and self.span.text.startswith("@")


def make_conjunction(tests: Sequence[Node]) -> Node:
    return reduce(lambda left, right: Binary("&&", left, right, span=right.span), tests)


def collect_referenced_names(node: Node) -> frozenset[str]:
    """Return the names in `node` that may refer to variables."""
    names: set[str] = set()
    for descendant in walk(node, skip=Definition):
        if isinstance(descendant, Definition):
            names.update(descendant.captures)
        elif isinstance(descendant, Name | Macro):
            names.add(descendant.name)
        elif macro := get_macro_name(descendant):
            names.add(macro[1:].lstrip("$"))
    return frozenset(names)


def get_macro_name(node: Node) -> str:
    """Return the `_$name` macro that `node` uses as an alias, member or updated column name, or an empty string."""
    if isinstance(node, Alias):
        name = node.names[0]
    elif isinstance(node, Attribute | Keyword):
        name = node.name
    else:
        return ""
    return name if name.startswith("_$") else ""


def has_macro(node: Node) -> bool:
    return isinstance(node, Macro) or bool(get_macro_name(node))
