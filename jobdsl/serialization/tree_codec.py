"""Python values as a tree of MessagePack lists, each beginning with its kind. docs/formats.md lists the kinds.

Only exact instances of the supported classes get a node, since a subclass may have more state. All other objects in a
value go into one pickle, and the tree stores their indices in it.
"""

import dataclasses
import datetime as dt
import importlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from jobdsl import pickling
from jobdsl.serialization import previews

MAX_DEPTH = 50
_MAX_FULL_PREVIEWS = 20

_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"dict": dict, "OrderedDict": OrderedDict, "Counter": Counter}
# For each class: its kind, a function that splits a value into parts, and one that rebuilds it.
_RECORDS: dict[type, tuple[str, Callable[[Any], Iterable[Any]], Callable[..., Any]]] = {
    int: ("int", lambda x: [hex(x)], lambda digits: int(digits, 16)),
    str: ("str", lambda x: [x.encode(errors="surrogatepass")], lambda data: data.decode(errors="surrogatepass")),
    bytearray: ("bytearray", lambda x: [bytes(x)], lambda data: bytearray(memoryview(data))),
    complex: ("complex", lambda x: [x.real, x.imag], complex),
    range: ("range", lambda x: [x.start, x.stop, x.step], range),
    Decimal: ("decimal", lambda x: [str(x)], Decimal),
    Fraction: ("fraction", lambda x: [x.numerator, x.denominator], Fraction),
    UUID: ("uuid", lambda x: [str(x)], UUID),
    type(Path()): ("path", lambda x: [str(x)], Path),
    PurePosixPath: ("pure path", lambda x: [str(x)], PurePosixPath),
    dt.date: ("date", lambda x: [x.isoformat()], dt.date.fromisoformat),
    dt.timedelta: ("timedelta", lambda x: [x.days, x.seconds, x.microseconds], dt.timedelta),
    dt.timezone: ("offset", lambda x: x.__getinitargs__(), dt.timezone),
    ZoneInfo: ("zone", lambda x: [x.key], ZoneInfo),
    **{
        cls: (
            cls.__name__,
            lambda x: [x.replace(tzinfo=None).isoformat(), x.tzinfo, x.fold],
            lambda text, zone, fold, cls=cls: cls.fromisoformat(text).replace(tzinfo=zone, fold=fold),
        )
        for cls in (dt.datetime, dt.time)
    },
}
_BUILDERS = {kind: make for kind, _, make in _RECORDS.values()}
# For each library, the module that writes its classes and reads the kinds prefixed with its name.
_CODEC_MODULES = {
    "numpy": "jobdsl.serialization.array_codec",
    "pyarrow": "jobdsl.serialization.array_codec",
    "polars": "jobdsl.serialization.array_codec",
    "pandas": "jobdsl.serialization.pandas_codec",
}


@dataclasses.dataclass(eq=False, repr=False)
class Opaque:
    """A placeholder for a pickled object. In a result, `text`, `media` and `contents` are its stored preview."""

    kind: str
    text: str = ""
    media: dict[str, Any] = dataclasses.field(default_factory=dict)
    contents: Any = None

    def __repr__(self) -> str:
        if self.text or self.contents is None:
            return self.text or f"<a Python {self.kind}>"
        return str(self.contents)


class _DepthLimitError(Exception):
    """The value is nested deeper than `MAX_DEPTH`, or contains itself."""


def is_atom(value: Any) -> bool:
    """Return whether MessagePack can store `value` natively."""
    cls = type(value)
    if cls is int:
        return bool(-(2**63) <= value < 2**63)
    if cls is str:
        return bool(value.isascii() or value.encode(errors="replace").decode() == value)
    return value is None or cls in (float, bool, bytes)


def encode_tree(value: Any, prefix: bytes, describe: bool) -> bytes:
    """Return `prefix` followed by the tree and the pickle of `value`.

    With `describe`, add previews of pickled objects.
    """
    writer = Writer(describe)
    try:
        tree = writer.encode(value)
    except _DepthLimitError:
        writer = Writer(describe)
        tree = writer.encode_pickled(value)
    return prefix + msgspec.msgpack.encode([tree, pickling.dumps(writer.objects) if writer.objects else None])


def has_pickles(data: memoryview) -> bool:
    """Return whether `data`, from `encode_tree`, contains a pickle."""
    return msgspec.msgpack.decode(data, type=tuple[msgspec.Raw, memoryview | None])[1] is not None


def decode_tree(data: memoryview, unpickle: Callable[[Any], Any] | None, as_view: bool) -> Any:
    """Decode `data`, from `encode_tree`. Without `unpickle`, no code runs. See `Reader` for `as_view`."""
    tree, pickled = msgspec.msgpack.decode(data, type=tuple[msgspec.Raw, memoryview | None])
    objects = None
    if unpickle is not None:
        objects = [] if pickled is None else unpickle(pickled)
    return Reader(objects, as_view).decode(msgspec.msgpack.decode(tree, ext_hook=lambda _, block: block))


def wrap_buffer(data: Any) -> msgspec.msgpack.Ext:
    """Wrap the buffer `data` so that it is read back as a zero-copy view."""
    return msgspec.msgpack.Ext(0, data)


class Writer:
    """Builds the tree, and collects in `objects` the values that must be pickled."""

    def __init__(self, describe: bool, depth: int = 0) -> None:
        self.objects: list[Any] = []
        self._describe = describe
        self._depth = depth

    def encode_all(self, values: Iterable[Any]) -> list[Any]:
        """Return the nodes for `values`, one level deeper. Raise `_DepthLimitError` beyond `MAX_DEPTH`."""
        if self._depth >= MAX_DEPTH:
            raise _DepthLimitError
        self._depth += 1
        nodes = [value if is_atom(value) else self.encode(value) for value in values]
        self._depth -= 1
        return nodes

    def encode(self, value: Any) -> Any:
        """Return the node for `value`."""
        cls = type(value)
        if is_atom(value):
            return value
        if _COLLECTIONS.get(name := cls.__name__) is cls:
            items = self.encode_all(value)
            # Sorted, so that equal sets give equal bytes in every process.
            return [name, *(sorted(items, key=msgspec.msgpack.encode) if name.endswith("set") else items)]
        if _MAPPINGS.get(name) is cls:
            return [name, self.encode_all(value), self.encode_all(value.values())]
        if cls in _RECORDS and _has_supported_timezone(value):
            kind, parts, _ = _RECORDS[cls]
            return [kind, *self.encode_all(parts(value))]
        module = _CODEC_MODULES.get(str(cls.__module__).partition(".")[0])
        return (module and importlib.import_module(module).write_node(self, value)) or self.encode_pickled(value)

    def encode_pickled(self, value: Any) -> list[Any]:
        """Add `value` to `objects`, and return a node that refers to it."""
        self.objects.append(value)
        node: list[Any] = ["pickled", len(self.objects) - 1, type(value).__name__]
        if not self._describe:
            return node
        has_full_preview = len(self.objects) <= _MAX_FULL_PREVIEWS
        text, media, contents = previews.build_preview(value, has_full_preview)
        try:
            # Use a separate writer and discard its objects: the contents are only displayed.
            contents_node = Writer(True, self._depth).encode_all([contents])[0]
        except _DepthLimitError:
            if self._depth:
                raise
            contents_node = None
        return [*node, text, media, contents_node]


class Reader:
    """Rebuilds values from the tree. `objects` are the unpickled objects; if it is None, each is an `Opaque`.

    With `as_view`, no array is copied, and Polars frames are returned as Arrow tables.
    """

    def __init__(self, objects: list[Any] | None, as_view: bool) -> None:
        self._objects = objects
        self.as_view = as_view

    def decode_all(self, nodes: Iterable[Any]) -> list[Any]:
        """Return the values of `nodes`."""
        return [self.decode(node) if type(node) is list else node for node in nodes]

    def decode(self, node: Any) -> Any:
        """Return the value of `node`."""
        if type(node) is not list:
            return node
        kind, *parts = node
        if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](self.decode_all(parts))
        if kind in _MAPPINGS:
            return _MAPPINGS[kind](dict(zip(self.decode_all(parts[0]), self.decode_all(parts[1]), strict=True)))
        if kind in _BUILDERS:
            return _BUILDERS[kind](*self.decode_all(parts))
        if kind == "pickled":
            return Opaque(*self.decode_all(parts[1:])) if self._objects is None else self._objects[parts[0]]
        library = kind.partition(".")[0]
        return importlib.import_module(_CODEC_MODULES[library]).READERS[kind](self, *parts)


def _has_supported_timezone(value: Any) -> bool:
    zone = value if isinstance(value, dt.tzinfo) else getattr(value, "tzinfo", None)
    return zone is None or type(zone) is dt.timezone or (type(zone) is ZoneInfo and zone.key is not None)
