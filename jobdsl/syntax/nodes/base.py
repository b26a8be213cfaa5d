"""The base class of syntax tree nodes, source locations, and tree traversal."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Any, ClassVar, NamedTuple, dataclass_transform


class Source(NamedTuple):
    """The text of a script, which starts at line `first_line` of the file `filename`."""

    filename: str
    text: str
    first_line: int = 1


class Span(NamedTuple):
    """A range of `source.text`, as the character offsets `start` and `end`."""

    source: Source
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.source.text[self.start : self.end]


EMPTY_SPAN = Span(Source("", ""), 0, 0)


@dataclass_transform(eq_default=False, field_specifiers=(field,))
@dataclass(eq=False, repr=False)
class Node:
    """An immutable syntax tree node.

    Only `__init__` is generated for each subclass, because every generated method adds to the import time.
    """

    span: Span = field(default=EMPTY_SPAN, compare=False, kw_only=True)
    _structural_key: ClassVar[attrgetter]

    def __init_subclass__(cls) -> None:
        cls.__doc__ = cls.__doc__ or cls.__name__  # otherwise dataclass would generate one
        compared_names = [
            node_field.name for node_field in fields(dataclass(eq=False, repr=False)(cls)) if node_field.compare
        ]
        cls._structural_key = attrgetter("__class__", *compared_names)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._structural_key(self) == self._structural_key(other)

    def __hash__(self) -> int:
        return hash(self._structural_key(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, get_fields(self).values()))})"


def get_fields(node: Node) -> dict[str, Any]:
    """Return the fields of `node` by name, excluding its span."""
    names: tuple[str, ...] = node.__match_args__
    return {name: getattr(node, name) for name in names}


def iter_children(node: Node) -> Iterator[Node]:
    for value in get_fields(node).values():
        if isinstance(value, Node):
            yield value
        elif type(value) is tuple:
            yield from (item for item in value if isinstance(item, Node))


def walk(node: Node, skip: type[Node] | tuple[type[Node], ...] = ()) -> Iterator[Node]:
    """Yield `node` and its descendants in pre-order, without descending into instances of `skip`."""
    stack = [node]
    while stack:
        yield (current := stack.pop())
        if not isinstance(current, skip):
            stack.extend(reversed(list(iter_children(current))))


def map_children[N: Node](node: N, transform: Callable[[Any], Node]) -> N:
    """Return a copy of `node` with `transform` applied to each child."""
    new_fields: dict[str, Any] = {}
    for name, value in get_fields(node).items():
        if isinstance(value, Node):
            new_fields[name] = transform(value)
        elif type(value) is tuple:
            new_fields[name] = tuple(transform(item) if isinstance(item, Node) else item for item in value)
    return replace(node, **new_fields)
