"""The nodes of statements."""

from jobdsl.syntax.nodes.base import Node
from jobdsl.syntax.nodes.expressions import Definition, Name
from jobdsl.syntax.nodes.queries import CreateTable


class Statement(Node):
    """The base class of statements. An expression node is also valid as a statement."""


class Assign(Statement):
    targets: tuple[Node, ...]
    value: Node
    by_reference: bool = False


class AugmentedAssign(Statement):
    operator: str
    target: Node
    value: Node


class If(Statement):
    test: Node
    then: tuple[Node, ...]
    otherwise: tuple[Node, ...] = ()


class For(Statement):
    variable: Name
    items: Node
    body: tuple[Node, ...]


class While(Statement):
    test: Node
    body: tuple[Node, ...]
    body_first: bool = False


class Try(Statement):
    body: tuple[Node, ...]
    variable: Name
    handler: tuple[Node, ...]


class Block(Statement):
    body: tuple[Node, ...]


class Return(Statement):
    value: Node | None


class Throw(Statement):
    value: Node


class Break(Statement):
    pass


class Continue(Statement):
    pass


class Timer(Statement):
    repeats: Node | None
    body: tuple[Node, ...]


class Assert(Statement):
    label: Node | None
    test: Node


def is_expression(node: Node) -> bool:
    return not (isinstance(node, Statement | CreateTable) or (isinstance(node, Definition) and node.name))
