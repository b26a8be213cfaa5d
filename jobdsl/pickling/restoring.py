"""The functions that pickles call during loading. Their names and positional parameters are a stored format."""

import builtins
import collections
import contextlib
import dataclasses
import functools
import importlib
import importlib.util
import marshal
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, ClassVar, NamedTuple, runtime_checkable

from jobdsl.errors import Error
from jobdsl.pickling.sources import Source, compile_quietly, parse_quietly, register_lines, register_source, split_lines


class Statement(NamedTuple):
    """A function body that returns a class, type alias, type parameter or annotate function, and its scopes."""

    text: str
    namespace: dict[str, Any]
    cells: dict[str, CellType]
    lazy_annotations: bool = False


# Classes that this process has stored or restored. A pickle that contains one again must not modify it.
complete_classes: weakref.WeakSet[type] = weakref.WeakSet()
# The statement that restored each class, for storing the class again.
class_statements: weakref.WeakKeyDictionary[type, Statement] = weakref.WeakKeyDictionary()
# A base class references its subclasses only weakly.
_retained_classes: set[type] = set()
_run_main: ContextVar[dict[str, Any] | None] = ContextVar("run_main", default=None)


@contextlib.contextmanager
def bind_restored_names(main: dict[str, Any]) -> Iterator[None]:
    """Bind the functions and classes restored from an author's `__main__` in `main`, where `pickle` looks them up."""
    token = _run_main.set(main)
    try:
        yield
    finally:
        _run_main.reset(token)


def main_namespace() -> dict[str, Any]:
    """Return the globals for a body's functions. In a run, the unpickler substitutes those of `__main__`."""
    return {"__name__": "__main__"}


def body(function: Any, variables: dict[str, Any], main: dict[str, Any]) -> Any:
    """Bind `variables` in `main`, where `pickle` and multiprocessing look them up, and return `function`."""
    main.update(variables)
    return function


def last(*values: Any) -> Any:
    """Return the last of `values`. The others are passed only to be loaded first."""
    return values[-1]


def code(name: str, filename: str, fields: tuple[Any, ...] | None, magic: bytes, bytecode: bytes) -> CodeType:
    """Return `bytecode` if `magic` is this Python's, or else compile the source in `fields`, or raise `Error`."""
    source = Source(*fields) if fields else None
    if source:
        register_source(filename, source)
    if magic == importlib.util.MAGIC_NUMBER:
        return _replace_filename(marshal.loads(bytecode), filename)
    if source and (compiled := source.compile(filename)).co_freevars == source.free_names:
        return compiled
    raise Error(f"{name} was stored by another version of Python, without its source. Schedule the job again.")


def function(
    code: CodeType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None, names: tuple[str, str, str]
) -> FunctionType:
    """Return a function with `code`, `namespace` and `closure`, but without its state, which may refer to it."""
    # C code that imports, such as `strftime`, reads `__builtins__` from the globals of its caller.
    namespace.setdefault("__builtins__", builtins)
    target = FunctionType(code, namespace, closure=closure)
    target.__name__, target.__qualname__, target.__module__ = names
    return target


def fill_function(target: FunctionType, state: tuple[dict[str, Any], dict[str, Any], dict[str, Any]]) -> None:
    """Set the globals, the slots (such as `__defaults__`) and the attributes of `target` from `state`."""
    variables, slots, attributes = state
    target.__globals__.update(variables)
    for name, value in slots.items():
        setattr(target, name, value)
    vars(target).update(attributes)
    _bind_in_run_main(target)


def import_modules(names: tuple[str, ...]) -> None:
    """Import the submodules `names`. A missing one is ignored, because the function may never use it."""
    for name in names:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def module(name: str) -> ModuleType:
    """Import and return the module `name`."""
    return importlib.import_module(name)


def attribute(name: str, path: str) -> Any:
    """Return the attribute at the dotted `path` of the module `name` in this process."""
    return functools.reduce(getattr, path.split("."), module(name))


def cell() -> CellType:
    """Return an empty closure cell. Functions that shared a cell share it again."""
    return CellType()


def fill_cell(target: CellType, state: tuple[Any]) -> None:
    """Set the contents of the cell `target`."""
    target.cell_contents = state[0]


def cached(wrapped: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    """Return `wrapped` decorated with `lru_cache(**parameters)`, with an empty cache."""
    return functools.lru_cache(**parameters)(wrapped)


def dispatching(default: Callable[..., Any]) -> Any:
    """Return `default` decorated with `singledispatch`, with no other implementation registered."""
    return functools.singledispatch(default)


def fill_dispatching(target: Any, registry: dict[type, Callable[..., Any]]) -> None:
    """Register the implementations in `registry` with `target`."""
    for argument_type, implementation in registry.items():
        target.register(argument_type, implementation)


def import_lazily(clause: str, submodules: tuple[str, ...]) -> Any:
    """Return the unresolved object that `lazy <clause>` binds. Python 3.14 imports at once instead.

    `submodules` were declared lazy too, and are accessed as attributes of the package.
    """
    namespace: dict[str, Any] = {"__name__": "__main__"}
    if sys.version_info >= (3, 15):
        exec("".join(f"lazy import {name}\n" for name in submodules) + f"lazy {clause}", namespace)
    else:
        import_modules(submodules)
        exec(clause, namespace)
    return namespace.popitem()[1]


def construct(
    factory: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], module_name: str | None
) -> Any:
    """Return `factory(*args, **kwargs)`. A factory that records its caller's module records `module_name`."""
    return eval("factory(*args, **kwargs)", {"__name__": module_name}, locals())


def track_identity(tracker_id: str, value: Any) -> Any:
    """Return the object that this process already has for `tracker_id`, or else register and return `value`."""
    from cloudpickle import cloudpickle  # slow to import

    return cloudpickle._lookup_class_or_track(tracker_id, value)


def execute_statement(
    text: str, namespace: dict[str, Any], cells: dict[str, CellType], lazy_annotations: bool, label: str = "stored"
) -> Any:
    """Execute the function body `text` with the globals `namespace` and the closure `cells`, and return its value."""
    filename = f"<{label} {zlib.crc32(text.encode()):08x}>"
    register_lines(filename, split_lines(text))
    compiled = compile_statement(text, tuple(cells), lazy_annotations, filename)
    namespace.setdefault("__builtins__", builtins)
    return FunctionType(compiled, namespace, closure=tuple(cells[name] for name in compiled.co_freevars))()


@functools.lru_cache(maxsize=1024)
def compile_statement(text: str, free_names: tuple[str, ...], lazy_annotations: bool, filename: str = "") -> CodeType:
    """Return the code of a function with the body `text`, nested in a scope that defines `free_names`."""
    tree: Any = parse_quietly(f"def _({', '.join(free_names)}):\n def restore(): pass")
    tree.body[0].body[0].body = parse_quietly(text).body
    compiled = compile_quietly(tree, filename, lazy_annotations)
    for _ in range(2):
        compiled = next(constant for constant in compiled.co_consts if isinstance(constant, CodeType))
    return _unqualify_aliases(compiled)


def update_globals(_owner: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Update the namespace in `state` with the variables in it, which may refer to `_owner`."""
    namespace, variables = state
    namespace.update(variables)


def execute_class(
    tracker_id: str, name: str, bases: tuple[type, ...], fields: tuple[Any, ...], variables: dict[str, Any]
) -> type:
    """Return the class `tracker_id`. If it is new, execute the `Statement` in `fields`, which reads `variables`."""
    if cls := _find_tracked_class(tracker_id):
        return cls
    statement = Statement(*fields)
    _bind_class_globals(statement, variables)
    with _suspend_methods(_list_ancestors(bases), "__init_subclass__"):
        cls = execute_statement(*statement, label=f"class {name}")
    class_statements[cls] = statement
    return track_identity(tracker_id, cls)


def apply_dataclass(options: dict[str, bool], markers: dict[str, str], cls: Any) -> Any:
    """Return `dataclass(cls, **options)`. `markers` maps each string annotation to the marker that it names, or "".

    `dataclass` would look those up in this process's module of the same name, which is not the author's.
    """
    if not markers:
        return dataclasses.dataclass(cls, **options)
    annotations = cls.__annotations__
    values = {"ClassVar": ClassVar, "InitVar": dataclasses.InitVar, "KW_ONLY": dataclasses.KW_ONLY}
    cls.__annotations__ = {name: values.get(markers[name], text) for name, text in annotations.items()}
    cls = dataclasses.dataclass(cls, **options)
    cls.__annotations__ = annotations
    for name in annotations.keys() & cls.__dataclass_fields__.keys():
        cls.__dataclass_fields__[name].type = annotations[name]
    return cls


def set_class_state(target: type, state: tuple[Any, ...]) -> None:
    """Apply to `target` what its statement does not reproduce: its globals, and the current values of its attributes.

    A value in `optional_attributes` may be a library's internal state, so it never replaces an existing attribute.
    """
    variables, attributes, optional_attributes, member_attributes = state
    if target in complete_classes:
        return
    complete_classes.add(target)
    _bind_class_globals(statement := class_statements[target], variables)
    attributes |= {name: value for name, value in optional_attributes.items() if name not in vars(target)}
    for name, value in attributes.items():
        setattr(target, name, value)
    as_enum(target, member_attributes)
    if vars(target).get("__pydantic_complete__") is False and hasattr(target, "model_rebuild"):
        target.model_rebuild(raise_errors=False, _types_namespace=statement.namespace)
    _bind_in_run_main(target)


def retain_classes(classes: Iterable[type]) -> None:
    """Keep `classes` alive, so that `__subclasses__()` lists them."""
    _retained_classes.update(classes)


def empty_class(make: Callable[..., type], arguments: tuple[Any, ...], bases: tuple[type, ...]) -> type:
    """Return the existing class, or else the skeleton that cloudpickle's `make(*arguments)` creates."""
    if cls := _find_tracked_class(arguments[-2]):
        return cls
    metaclasses = arguments[0].__mro__ if isinstance(arguments[0], type) else ()
    with (
        _suspend_methods(_list_ancestors(bases), "__init_subclass__"),
        _suspend_methods(metaclasses, "__new__", "__init__"),
    ):
        return make(*arguments)


def fill_class(target: type, state: tuple[Callable[[type, Any], None], Any, tuple[Any, ...] | None]) -> None:
    """Set the members of `target` through cloudpickle's setter, and regenerate those that Python had generated."""
    setter, (members, slots), generator = state
    if target in complete_classes:
        return
    complete_classes.add(target)
    # The hook of Python 3.11 calls functions that `typing` no longer has. The skeleton already has the current hook.
    if "._proto_hook" in getattr(members.get("__subclasshook__"), "__qualname__", ""):
        del members["__subclasshook__"]
    if isinstance(setter, functools.partial):  # See `legacy.adapt_global`.
        setter = setter.args[0]
    setter(target, (members, slots))
    if vars(target).get("_is_protocol") and "__protocol_attrs__" not in members:
        type(target).__init__(target, target.__name__, target.__bases__, {})
        if members.get("_is_runtime_protocol"):
            runtime_checkable(target)
    if generator:
        generator[0](target, *generator[1:])
    _bind_in_run_main(target)


def as_named_tuple(
    target: type, fields: tuple[str, ...], defaults: tuple[Any, ...] | None, stored_names: tuple[str, ...]
) -> None:
    """Add the members that `namedtuple` generates to `target`, except for `stored_names`."""
    model = collections.namedtuple("model", fields, rename=True, defaults=defaults)  # type: ignore[misc]
    for name in vars(model).keys() - set(stored_names):
        setattr(target, name, vars(model)[name])


def as_dataclass(target: Any, options: dict[str, bool], fields: list[tuple[str, str, Any, dict[str, Any]]]) -> None:
    """Add the members that `dataclass` generates. `fields` has each name, kind, type and the arguments of `field`."""
    members = dict(vars(target))
    annotate = target.__annotate__
    annotations = None if annotate else target.__annotations__
    placeholders = {"field": object, "init": dataclasses.InitVar, "class": ClassVar}
    target.__annotations__ = {name: placeholders[kind] for name, kind, _, _ in fields}
    for name, kind, _, arguments in fields:
        if kind != "class":
            setattr(target, name, dataclasses.field(**arguments))
    dataclasses.dataclass(target, **options)
    for name, _, annotation, _ in fields:
        target.__dataclass_fields__[name].type = annotation
        if name in members:
            setattr(target, name, members[name])
    if annotate:
        target.__annotate__ = annotate
    else:
        target.__annotations__ = annotations


def as_enum(target: Any, attributes: dict[str, dict[str, Any]]) -> None:
    """Set the instance `attributes` of each member of the enumeration `target`."""
    for name, values in attributes.items():
        vars(target[name]).update(values)


def _unqualify_aliases(compiled: CodeType) -> CodeType:
    """Remove the enclosing functions from each type alias in `compiled`: Python 3.15 derives its name from them."""
    if compiled.co_varnames[:1] == (".format",):
        return compiled.replace(co_qualname=compiled.co_name)
    constants = (_unqualify_aliases(value) if isinstance(value, CodeType) else value for value in compiled.co_consts)
    return compiled.replace(co_consts=tuple(constants))


def _find_tracked_class(tracker_id: str) -> type | None:
    from cloudpickle import cloudpickle  # slow to import

    return cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID.get(tracker_id)


def _bind_class_globals(statement: Statement, variables: dict[str, Any]) -> None:
    statement.namespace.update(variables)
    # Libraries resolve string annotations in `sys.modules["__main__"]`.
    if statement.lazy_annotations and (main := _run_main.get()) is not None:
        main.update({name: value for name, value in variables.items() if name not in main})


def _list_ancestors(bases: tuple[type, ...]) -> set[type]:
    return {ancestor for base in bases for ancestor in base.__mro__}


@contextlib.contextmanager
def _suspend_methods(classes: Iterable[type], *names: str) -> Iterator[None]:
    """Remove the class-creation hooks `names` from the stored `classes`, since the pickle contains their effects."""
    stored_classes = [cls for cls in classes if cls in complete_classes or cls in class_statements]
    hooks = [(cls, name, vars(cls)[name]) for cls in stored_classes for name in names if name in vars(cls)]
    for cls, name, _ in hooks:
        delattr(cls, name)
    try:
        yield
    finally:
        for cls, name, hook in hooks:
            setattr(cls, name, hook)


def _bind_in_run_main(target: type | FunctionType) -> None:
    main = _run_main.get()
    if main is not None and target.__module__ == "__main__" and target.__qualname__.isidentifier():
        main.setdefault(target.__qualname__, target)


def _replace_filename(code: CodeType, filename: str) -> CodeType:
    if code.co_filename == filename:
        return code
    constants = tuple(
        _replace_filename(value, filename) if isinstance(value, CodeType) else value for value in code.co_consts
    )
    return code.replace(co_filename=filename, co_consts=constants)
