"""Adapts the pickles that earlier releases wrote under earlier versions of Python.

cloudpickle stores bytecode with no version, and the bytecode of another version crashes the interpreter. Unless it is
known to be native, it is replaced by code that raises `Error`, so that the data around it remains readable.
"""

import contextlib
import functools
import inspect
import opcode
import sys
from annotationlib import ForwardRef
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import CodeType
from typing import Any, NamedTuple

from jobdsl.errors import Error
from jobdsl.pickling import restoring
from jobdsl.pickling.classes import split_generated_members

_PROLOGUE_OPCODES = bytes(
    opcode.opmap[name] for name in ("COPY_FREE_VARS", "MAKE_CELL", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG")
)
_is_same_python: ContextVar[bool] = ContextVar("is_same_python", default=False)


class CodeFields(NamedTuple):
    """The arguments of `CodeType`, which are the same from Python 3.11 to 3.15."""

    argument_count: int
    positional_only_count: int
    keyword_only_count: int
    local_count: int
    stack_size: int
    flags: int
    bytecode: bytes
    constants: tuple[Any, ...]
    names: tuple[str, ...]
    local_names: tuple[str, ...]
    filename: str
    name: str
    qualname: str
    first_line: int
    line_table: bytes
    exception_table: bytes
    free_names: tuple[str, ...]
    cell_names: tuple[str, ...]


class _LegacyForwardRef:
    """A `typing.ForwardRef` of Python 3.13 or earlier, which turns into the current class when it gets its state."""

    __slots__ = ForwardRef.__slots__

    def __setstate__(self, state: tuple[None, dict[str, Any]]) -> None:
        slots = state[1]
        self.__class__ = ForwardRef  # type: ignore[assignment]
        ForwardRef.__init__(
            self,  # type: ignore[arg-type]
            slots["__forward_arg__"],
            module=slots["__forward_module__"],
            is_class=slots["__forward_is_class__"],
        )


@contextlib.contextmanager
def declare_python(is_same: bool) -> Iterator[None]:
    """Declare, by `is_same`, whether this version of Python wrote the pickles that are loaded in the context."""
    token = _is_same_python.set(is_same)
    try:
        yield
    finally:
        _is_same_python.reset(token)


def is_native(fields: CodeFields) -> bool:
    """Return whether `fields` were declared to be of this Python, and also begin as its bytecode does."""
    first_opcode = fields.bytecode[::2].lstrip(_PROLOGUE_OPCODES)[:1]
    return _is_same_python.get() and first_opcode == bytes([opcode.opmap["RESUME"]])


def build_code(arguments: tuple[Any, ...]) -> CodeType:
    """Return `CodeType(*arguments)` if that is native, or else code with the same closure that raises `Error`."""
    fields = CodeFields(*arguments)
    if is_native(fields):
        return CodeType(*arguments)
    message = (
        f"{fields.qualname} was stored by jobdsl 0.1.0 as bytecode that may be for another version of Python, so it "
        "cannot be called. Schedule the job again, or read the value with jobdsl 0.1.0 under the Python that stored it "
        "(for a result, from a file: jobdsl.packing.unpack(Path('batchJobs/<ID>.object').read_bytes()))."
    )
    free_names = tuple(f"_{index}" for index in range(len(fields.free_names)))
    text = (
        "def _(*args, **kwargs):\n"
        f"    from jobdsl.errors import Error; raise Error({message!r}); [{', '.join(free_names)}]"
    )
    enclosing = restoring.compile_statement(text, free_names, False, "<foreign bytecode>")
    return next(filter(inspect.iscode, enclosing.co_consts)).replace(co_name=fields.name, co_qualname=fields.qualname)


def is_standard_library_internal(module: str, name: str) -> bool:
    """Return whether `module.name` is private to the standard library, and so may be missing from a later version."""
    return module.partition(".")[0] in sys.stdlib_module_names and name.startswith("_")


def make_missing_function(qualified_name: str) -> Callable[..., Any]:
    """Return a placeholder for the removed function `qualified_name`. Usually only regenerated methods refer to it."""

    def raise_missing(*_args: Any, **_kwargs: Any) -> None:
        raise Error(f"The stored value needs {qualified_name}, which this Python lacks. Schedule the job again.")

    return raise_missing


def adapt_global(module: str, name: str, target: Any) -> Any:
    """Return what replaces `target`, the global `module.name` of a pickle. For current pickles that is `target`."""
    if (module, name) == ("typing", "ForwardRef"):
        return _LegacyForwardRef
    if module.startswith("cloudpickle") and name == "_class_setstate":
        # `restoring.fill_class`, which later releases pass it to, unwraps it.
        return functools.partial(_set_class_state, target)
    return target


def _set_class_state(setter: Callable[[type, Any], None], cls: type, state: tuple[Any, Any]) -> None:
    """Fill `cls` as 0.1.0 stored it, and regenerate its generated methods, which are bytecode."""
    members, generator = split_generated_members(cls, state[0])
    restoring.fill_class(cls, (setter, (members, state[1]), generator))
