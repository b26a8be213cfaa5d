"""The interpreter's side of one machine code call: it handles callbacks and owns every non-scalar value."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from jobdsl.lang.jit import layout
from jobdsl.lang.jit.layout import CALLBACK, CAPACITY, DEPTH, NULL, OBJECT, OPERANDS, SITE, SIZE, UNSET, VECTOR
from jobdsl.lang.runtime_errors import to_script_error
from jobdsl.syntax.nodes import Span
from jobdsl.values import (
    DEFAULT,
    Value,
    Vector,
    get_raw,
    get_value_type,
    is_null,
    is_scalar,
    make_null,
    make_scalar,
    resolve_type,
    typestr,
)

_MAX_SLOW_CALLBACKS = 1000


class CallbackSite(NamedTuple):
    """An operation that machine code can delegate to the interpreter. An unassigned operand arrives as DEFAULT."""

    fallback: Callable[..., Value]
    operand_count: int
    span: Span
    writes: bool = False  # whether machine code will write to the first operand afterwards
    is_in_loop: bool = False  # whether it is in a loop


def get_tag(x: Value) -> int:
    """Return the type tag that represents `x` in machine code. See layout.py."""
    if is_scalar(x):
        return get_value_type(x).id if get_value_type(x).id <= layout.DOUBLE else OBJECT
    return VECTOR + x.type.id if isinstance(x, Vector) and layout.VOID < x.type.id <= layout.DOUBLE else OBJECT


class Box:
    """A value with a header whose address machine code can hold."""

    def __init__(self, value: Value) -> None:
        self.value = value
        self.tag = get_tag(value)
        self.header = np.zeros(3, np.int64)
        self.address = self.header.ctypes.data
        self.items: np.ndarray | None = None  # keeps alive the buffer that the header points to
        self.update_header()

    def update_header(self) -> None:
        if get_tag(self.value) != self.tag:
            raise TypeError(
                f"A @jit function cannot change the type of a vector in place, here to {typestr(self.value)}."
            )
        if self.tag >= VECTOR and isinstance(self.value, Vector):
            self.items = items = np.require(self.value.data, requirements=["C", "A"])
            self.header[:] = items.ctypes.data, len(items), 0

    def grant_write_access(self) -> bool:
        """Let machine code write and append to the vector. Return False if its buffer is shared."""
        assert isinstance(self.value, Vector)
        self.items = None
        if (buffer := self.value.borrow_buffer()) is None:
            self.update_header()
            return False
        self.items = buffer
        self.header[:] = buffer.ctypes.data, len(self.value), len(buffer)
        return True

    def commit_writes(self) -> None:
        """Commit the writes of machine code to the vector, and revoke its write access."""
        if self.header[CAPACITY] and isinstance(self.value, Vector):
            self.value.commit_buffer(int(self.header[SIZE]))
            self.header[CAPACITY] = 0


class InterpreterBridge:
    """The mailbox and the boxed values of one call.

    Each site retains its latest result per call depth, and a box lives as long as a site retains it.
    """

    def __init__(self, sites: Sequence[CallbackSite], arguments: Sequence[Value]) -> None:
        self.sites = sites
        self.integers = np.zeros(OPERANDS + 2 * layout.MAX_OPERANDS, np.int64)
        self.floats = self.integers.view(np.float64)
        self.retained_boxes: dict[tuple[int, int], Box] = {}
        self.by_address: WeakValueDictionary[int, Box] = WeakValueDictionary()
        self.by_identity: WeakValueDictionary[int, Box] = WeakValueDictionary()
        self.writable_boxes: set[Box] = set()
        self.slow_callback_counts: Counter[int] = Counter()
        for index, argument in enumerate(arguments):
            self._write_operand(index, argument, (-1, index))

    def run(self, code: Callable[[int], None]) -> Value:
        self.integers[CALLBACK] = id(self)
        try:
            code(self.integers.ctypes.data)
        finally:
            self._close_boxes()
        return self._read_operand(0)[0]

    def __call__(self) -> None:
        site_index, depth = self.integers.item(SITE), self.integers.item(DEPTH)
        if site_index == layout.POLL:
            return
        site = self.sites[site_index]
        operands = [self._read_operand(index) for index in range(site.operand_count)]
        boxes = [box for _, box in operands if box]
        self._close_boxes()
        for box in boxes:
            box.items = None  # otherwise the vector would appear shared, and be copied before each write
            self.slow_callback_counts[site_index] += site.is_in_loop and box.tag == OBJECT
        try:
            result = site.fallback(*(value for value, _ in operands))
            for box in boxes:
                box.update_header()
        except Exception as error:
            script_error = to_script_error(error, site.span)
            raise script_error from script_error.__cause__
        if site.writes and (target := operands[0][1]) and target.tag >= VECTOR and target.grant_write_access():
            self.writable_boxes.add(target)
        self._write_operand(0, result, (depth, site_index))

    def find_slow_site(self) -> CallbackSite | None:
        """Return a site in a loop that has often received values that machine code cannot operate on, or None."""
        return next(
            (
                self.sites[site_index]
                for site_index, count in self.slow_callback_counts.items()
                if count > _MAX_SLOW_CALLBACKS
            ),
            None,
        )

    def _close_boxes(self) -> None:
        while self.writable_boxes:
            self.writable_boxes.pop().commit_writes()

    def _read_operand(self, index: int) -> tuple[Value, Box | None]:
        offset = OPERANDS + 2 * index
        tag, payload = self.integers.item(offset), self.integers.item(offset + 1)
        if tag >= OBJECT:
            box = self.by_address[payload]
            return box.value, box
        if tag == UNSET:
            return DEFAULT, None
        data_type = resolve_type(tag)
        if data_type.is_floating:
            return make_scalar(data_type, self.floats.item(offset + 1)), None
        return make_null(data_type) if payload == NULL else make_scalar(data_type, payload), None

    def _write_operand(self, index: int, value: Value, owner_key: tuple[int, int]) -> None:
        offset = OPERANDS + 2 * index
        tag = get_tag(value)
        self.integers[offset] = tag
        if tag >= OBJECT:
            box = self.retained_boxes[owner_key] = self.by_identity.get(id(value)) or Box(value)
            self.by_address[box.address] = self.by_identity[id(value)] = box
            self.integers[offset + 1] = box.address
        elif tag >= layout.FLOAT:
            self.floats[offset + 1] = get_raw(value)
        else:
            self.integers[offset + 1] = NULL if is_null(value) else get_raw(value)
