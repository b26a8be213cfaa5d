"""Extends cloudpickle to store code as source, and to leave per-process objects to the process that loads them."""

import builtins
import collections
import contextlib
import enum
import functools
import importlib.util
import io
import marshal
import operator
import os
import sys
from annotationlib import ForwardRef
from collections.abc import Collection, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NewType, NoDefault, ParamSpec, TypeAliasType, TypeVar, TypeVarTuple

import cloudpickle

from jobdsl.errors import Error
from jobdsl.pickling import deferred, restoring
from jobdsl.pickling.class_statements import find_class_statement, split_attributes
from jobdsl.pickling.classes import get_member_attributes, split_generated_members
from jobdsl.pickling.global_names import (
    IPYTHON_NAMES,
    CodeNames,
    collect_names,
    find_eager_names,
    find_names_in_strings,
    find_submodules,
    is_deferred_code,
)
from jobdsl.pickling.importable import is_importable, is_importable_module
from jobdsl.pickling.restoring import Statement
from jobdsl.pickling.sources import COPY_PREFIX, find_source, get_display_filename, is_user_file

type Reduction = tuple[Any, ...]

_CACHED_FUNCTION_TYPE = type(functools.cache(abs))
_DISPATCHER_CODE = functools.singledispatch(abs).__code__  # type: ignore[attr-defined]
_FUNCTION_SLOTS = ("__defaults__", "__kwdefaults__", "__doc__", "__type_params__")
# Pickle stores instances of these types by name, which fails unless they can be imported. Sentinels are new in 3.15.
_NAMED_TYPES = {TypeVar, ParamSpec, TypeVarTuple, NewType, TypeAliasType, getattr(builtins, "sentinel", NewType)}
# A copy of a library's global random generator would produce the same numbers in every run.
_GENERATOR_MODULES = {"Random": "random", "RandomState": "numpy.random"}


class Call:
    """Pickles as the result of calling `function` with `arguments` at load time."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self.function = function
        self.arguments = arguments

    def __reduce__(self) -> Reduction:
        return self.function, self.arguments


class Pickler(cloudpickle.Pickler):
    """Stores functions whose globals are `main` for the `__main__` of a run. Others get separate globals."""

    def __init__(self, main: dict[str, Any] | None = None) -> None:
        super().__init__(file := io.BytesIO())
        self.main = main
        self._file = file
        self._main_namespace = Call(restoring.main_namespace)
        self._namespaces: dict[int, Any] = {id(main): self._main_namespace}
        # The variables to bind in `main`, besides the globals that functions use.
        self._variables: dict[str, Any] = {}
        self._late_variables = Call(dict)
        self._is_trial = False
        self._uses_subclasses = False
        self._classes: list[type] = []
        # By the ID of a value, with the value to keep that ID valid. A reference cycle reduces a value repeatedly.
        self._statements: dict[int, tuple[Any, Statement | None]] = {}
        self._trial_results: dict[int, tuple[Any, bool]] = {}
        # The number of unfinished reductions of each class that has not been created yet, by ID.
        self._pending_classes: collections.Counter[int] = collections.Counter()

    def dumps(self, value: Any) -> bytes:
        """Return a pickle of `value`. If its code calls `__subclasses__`, include the subclasses of its classes."""
        self.dump(value)
        if self._uses_subclasses and (subclasses := list(dict.fromkeys(_find_subclasses(self._classes)))):
            self.clear_memo()
            self._file.seek(0)
            self._file.truncate()
            self.dump(Call(restoring.last, Call(restoring.retain_classes, subclasses), value))
        return self._file.getvalue()

    def dumps_body(self, function: Any, variables: dict[str, Any], submodules: Collection[str] = ()) -> bytes:
        """Return a pickle of `function` that also binds `variables` and the definitions of `main` in the run."""
        self._variables |= variables
        imports = Call(restoring.import_modules, tuple(submodules))
        loaded_function = Call(restoring.last, imports, variables, function)
        return self.dumps(Call(restoring.body, loaded_function, self._late_variables, self._main_namespace))

    def reducer_override(self, value: Any) -> Any:
        value_type = type(value)
        if value_type is Call:
            if value.function is _end_class_creation:
                del self._pending_classes[value.arguments[0]]
                return tuple, ()
            return (dict, (dict(self._variables),)) if value is self._late_variables else NotImplemented
        if value_type is FunctionType:
            return NotImplemented if is_importable(value) else self._reduce_function(value)
        if issubclass(value_type, type):
            return self._reduce_class(value)
        if value_type is CellType:
            return _reduce_cell(value)
        if value_type is CodeType:
            return _make_code_call(value, value.co_filename, value.co_qualname).__reduce__()
        if value_type is _CACHED_FUNCTION_TYPE and not is_importable(value):
            self._bind_in_main(value)
            return restoring.cached, (value.__wrapped__, value.cache_parameters())
        if value_type is functools.cached_property:
            return value_type, (value.func,), {"attrname": value.attrname}
        if value_type is ModuleType and is_importable_module(value.__name__):
            return restoring.module, (value.__name__,)
        if value_type in _NAMED_TYPES and not is_importable(value):
            return self._reduce_named_object(value)
        if value_type is ForwardRef:
            options = {"module": value.__forward_module__, "is_class": value.__forward_is_class__}
            return restoring.construct, (ForwardRef, (value.__forward_arg__,), options, None)
        if lazy_import := deferred.get_lazy_import(value):
            return restoring.import_lazily, (lazy_import.format_clause(), lazy_import.list_submodules())
        if location := _locate_process_object(value):
            return restoring.attribute, location
        return super().reducer_override(value)

    def select_function_globals(self, function: FunctionType) -> dict[str, Any]:
        """Return the globals to store with `function`."""
        names = collect_names(function.__code__)
        requested = {name: names.is_required(name) for name in names.loaded}
        return self.select_globals(requested, names, function.__globals__, get_bound_values(function).values())

    def select_globals(
        self,
        requested: dict[str, bool],
        names: CodeNames,
        namespace: dict[str, Any],
        bound_values: Collection[Any] = (),
    ) -> dict[str, Any]:
        """Return the values in `namespace` of the `requested` names, and of the names in the code's strings.

        `requested` maps each name to whether it is required. Any other is omitted if its value cannot be stored.
        """
        self._uses_subclasses |= "__subclasses__" in names.identifiers
        string_names = find_names_in_strings(names, [*bound_values, *map(namespace.get, requested)], namespace)
        return {
            name: namespace[name]
            for name, is_required in (string_names | requested).items()
            if name in namespace and (is_required or self.can_store(namespace[name]))
        }

    def can_store(self, value: Any) -> bool:
        """Return whether a trial pickle of `value` succeeds. A trial omits optional values, so that it terminates."""
        if self._is_trial:
            return False
        if id(value) not in self._trial_results:
            self._trial_results[id(value)] = value, False
            trial = self.clone()
            trial._is_trial = True
            with contextlib.suppress(Exception):
                self._trial_results[id(value)] = value, bool(trial.dumps(value))
        return self._trial_results[id(value)][1]

    def clone(self) -> Pickler:
        """Return a new pickler with the same configuration."""
        return Pickler(self.main)

    def encode_code(self, function: FunctionType) -> Any:
        """Return what represents the code of `function` in the pickle."""
        filename = get_display_filename(code := function.__code__)
        # The lines of a copy must not replace those of a file that the loading process also runs.
        if function.__globals__ is not self.main:
            filename = f"{COPY_PREFIX}{filename}>"
        return _make_code_call(code, filename, code.co_qualname)

    def get_tracker_id(self, value: Any) -> str:
        """Return the ID by which every process recognizes the class or type parameter `value`."""
        return cloudpickle.cloudpickle._get_or_create_tracker_id(value)

    def _reduce_function(self, function: FunctionType) -> Reduction:
        self._bind_in_main(function)
        if function.__code__ is _DISPATCHER_CODE:
            registry = dict(vars(function)["registry"])
            return restoring.dispatching, (registry[object],), registry, None, None, restoring.fill_dispatching
        closure = function.__closure__
        if is_deferred_code(function.__code__):
            if statement := self._find_statement(function, deferred.find_annotate_statement):
                return self._reduce_statement(statement)
            closure = _trim_class_scope(function)
        variables = self.select_function_globals(function)
        code = self.encode_code(function)
        values = (*variables.values(), *get_bound_values(function).values())
        if submodules := _list_submodules(values, collect_names(function.__code__)):
            code = Call(restoring.last, Call(restoring.import_modules, submodules), code)
        names = (function.__name__, function.__qualname__, function.__module__)
        arguments = (code, self._encode_namespace(function.__globals__), closure, names)
        # With no annotate function, reading `__annotations__` evaluates nothing.
        slot_names = (*_FUNCTION_SLOTS, "__annotate__" if function.__annotate__ else "__annotations__")
        slots = {name: value for name in slot_names if (value := getattr(function, name))}
        return restoring.function, arguments, (variables, slots, vars(function)), None, None, restoring.fill_function

    def _reduce_named_object(self, value: Any) -> Reduction:
        """Reduce `value`, which is a type alias, type parameter, `NewType` or sentinel."""
        value_type = type(value)
        statement = None
        if value_type is TypeAliasType and isinstance(value.evaluate_value, FunctionType):
            statement = self._find_statement(value, deferred.find_alias_statement)
        elif value_type in (TypeVar, ParamSpec, TypeVarTuple):
            statement = self._find_statement(value, deferred.find_parameter_statement)
        if statement:
            function, arguments, *state = self._reduce_statement(statement)
        else:
            function = restoring.construct
            arguments = _get_constructor_call(value)
            state = []
        if value_type in (TypeVar, ParamSpec, TypeVarTuple, NewType):
            return restoring.track_identity, (self.get_tracker_id(value), Call(function, *arguments)), *state
        return function, arguments, *state

    def _reduce_statement(self, statement: Statement) -> Reduction:
        fields, variables = self._encode_statement(statement)
        return restoring.execute_statement, fields, (fields[1], variables), None, None, restoring.update_globals

    def _reduce_class(self, cls: Any) -> Any:
        is_importable_module(str(cls.__module__))
        self._classes.append(cls)
        reduction = super().reducer_override(cls)
        if reduction is NotImplemented or len(reduction) < 6:
            return reduction
        self._bind_in_main(cls)
        restoring.complete_classes.add(cls)
        if origin := (generic := vars(cls).get("__pydantic_generic_metadata__", {})).get("origin"):
            return operator.getitem, (origin, generic["args"])
        if statement := self._find_statement(cls, lambda cls: find_class_statement(cls, self.main)):
            return self._reduce_class_statement(cls, statement)
        if hasattr(cls, "__struct_fields__"):
            raise Error(f"The class statement of {cls.__qualname__} was not found, or cannot be executed again.")
        make, arguments, (members, slots), _, _, setter = reduction
        members = {name: member for name, member in members.items() if not name.startswith("__annotat")}
        members["__qualname__"] = cls.__qualname__
        if annotate := vars(cls).get("__annotate_func__") or vars(cls).get("__annotate__"):
            members["__annotate__"] = annotate
        elif annotations := cls.__annotations__:
            members["__annotations__"] = annotations
        if issubclass(cls, enum.Enum):
            # cloudpickle omits aliases and composite flags.
            arguments[3].clear()
            arguments[3].update({name: member.value for name, member in cls.__members__.items()})
        elif "__slots__" in members and not issubclass(cls, tuple):
            arguments[3]["__slots__"] = members["__slots__"]
        members, generator = split_generated_members(cls, members)
        state = (setter, (members, slots), generator)
        return restoring.empty_class, (make, arguments, cls.__bases__), state, None, None, restoring.fill_class

    def _reduce_class_statement(self, cls: type, statement: Statement) -> Reduction:
        """Reduce `cls`, with the globals that its statement reads stored before it and all others after it.

        Libraries read annotations, and call an enumeration's methods, while they build a class. If the globals that
        those need refer back to `cls`, it is reduced again, each time with fewer of them.
        """
        attempt = self._pending_classes[id(cls)]
        self._pending_classes[id(cls)] += 1
        fields, variables = self._encode_statement(statement)
        code = _compile(statement)
        eager_names = set(find_eager_names(code))
        annotation_names = deferred.find_annotation_names(statement.text)
        for name, value in variables.items():
            is_useful = name in annotation_names or issubclass(cls, enum.Enum)
            is_acyclic = id(value) not in self._pending_classes if attempt < 2 else _is_stored_by_name(value)
            if is_useful and is_acyclic:
                eager_names.add(name)
        eager_variables = {name: value for name, value in variables.items() if name in eager_names}
        arguments = (self.get_tracker_id(cls), cls.__name__, cls.__bases__, fields, eager_variables)
        attributes, private_attributes = split_attributes(cls)
        private_attributes = {name: value for name, value in private_attributes.items() if self.can_store(value)}
        state = (variables, attributes, private_attributes, get_member_attributes(cls))
        ordered_state = Call(restoring.last, Call(_end_class_creation, id(cls)), state)
        return restoring.execute_class, arguments, ordered_state, None, None, restoring.set_class_state

    def _find_statement(self, value: Any, find: Any) -> Statement | None:
        if id(value) not in self._statements:
            self._statements[id(value)] = value, find(value)
        return self._statements[id(value)][1]

    def _encode_statement(self, statement: Statement) -> tuple[Reduction, dict[str, Any]]:
        """Return the fields that represent `statement` in the pickle, and the globals that it uses."""
        code = _compile(statement)
        names = collect_names(code)
        # Libraries resolve string annotations in the globals.
        requested = dict.fromkeys(deferred.find_annotation_names(statement.text), False)
        requested |= {name: names.is_required(name) for name in names.loaded}
        requested = {name: flag for name, flag in requested.items() if name not in IPYTHON_NAMES and name[:2] != "__"}
        variables = self.select_globals(requested, names, statement.namespace)
        namespace = self._encode_namespace(statement.namespace)
        if submodules := _list_submodules(variables.values(), names):
            namespace = Call(restoring.last, Call(restoring.import_modules, submodules), namespace)
        return (statement.text, namespace, statement.cells, statement.lazy_annotations), variables

    def _encode_namespace(self, namespace: dict[str, Any]) -> Any:
        if id(namespace) not in self._namespaces:
            self._namespaces[id(namespace)] = {key: namespace.get(key) for key in ("__name__", "__package__")}
        return self._namespaces[id(namespace)]

    def _bind_in_main(self, value: Any) -> None:
        if self.main is not None and self.main.get(name := value.__qualname__) is value:
            self._variables[name] = value


def get_bound_values(function: FunctionType) -> dict[str, Any]:
    """Return the defaults and the closure variables of `function`, by name."""
    code = function.__code__
    values = dict(function.__kwdefaults__ or {})
    if function.__defaults__:
        values |= zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__), strict=False)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            values[name] = cell.cell_contents
    return values


def _end_class_creation(_class_id: int) -> None:
    """Mark the point in a pickle after which the class `_class_id` exists. It is never stored."""


def _compile(statement: Statement) -> CodeType:
    return restoring.compile_statement(statement.text, tuple(statement.cells), statement.lazy_annotations)


def _is_stored_by_name(value: Any) -> bool:
    return isinstance(value, ModuleType) or bool(deferred.get_lazy_import(value)) or is_importable(value)


def _list_submodules(values: Collection[Any], names: CodeNames) -> tuple[str, ...]:
    modules = (value for value in values if type(value) is ModuleType)
    return tuple(name for module in modules for name in find_submodules(module, names.identifiers))


def _find_subclasses(classes: list[type]) -> Iterator[type]:
    """Yield the descendants of the user's `classes`, siblings in order of definition."""
    for cls in classes:
        if is_importable(cls):
            is_user_class = is_user_file(getattr(sys.modules[cls.__module__], "__file__", None) or "<built-in>")
        else:
            is_user_class = cls.__module__ != "builtins"
        if is_user_class:
            subclasses: list[type] = type.__subclasses__(cls)
            yield from subclasses
            yield from _find_subclasses(subclasses)


def _trim_class_scope(annotate: FunctionType) -> tuple[CellType, ...] | None:
    """Return the closure of `annotate`, with only those variables of its class scope that it reads."""
    code = annotate.__code__
    cells = dict(zip(code.co_freevars, annotate.__closure__ or (), strict=True))
    if class_cell := cells.get("__classdict__"):
        names = (*code.co_names, *code.co_freevars)
        cells["__classdict__"] = CellType({key: item for key, item in class_cell.cell_contents.items() if key in names})
    return tuple(cells.values()) or None


def _get_constructor_call(value: Any) -> Reduction:
    """Return the arguments with which `restoring.construct` recreates `value`, which has nothing left to evaluate."""
    args = [value.__name__]
    kwargs = {}
    if isinstance(value, NewType):
        args.append(value.__supertype__)
    elif isinstance(value, TypeAliasType):
        args.append(value.__value__)
        kwargs["type_params"] = value.__type_params__
    else:
        args += getattr(value, "__constraints__", ())
        for option in ("bound", "covariant", "contravariant", "infer_variance"):
            if setting := getattr(value, f"__{option}__", None):
                kwargs[option] = setting
        if getattr(value, "__default__", NoDefault) is not NoDefault:
            kwargs["default"] = value.__default__
    return type(value), tuple(args), kwargs, value.__module__


@functools.lru_cache(maxsize=1024)
def _make_code_call(code: CodeType, filename: str, qualname: str) -> Call:
    source = find_source(code)
    # marshal's output depends on reference counts, which are reproducible only in a fresh copy of the code.
    bytecode = marshal.dumps(marshal.loads(marshal.dumps(code)))
    return Call(restoring.code, qualname, filename, source and tuple(source), importlib.util.MAGIC_NUMBER, bytecode)


def _reduce_cell(cell: CellType) -> Reduction:
    try:
        return restoring.cell, (), (cell.cell_contents,), None, None, restoring.fill_cell
    except ValueError:
        return restoring.cell, ()


def _locate_process_object(value: Any) -> tuple[str, str] | None:
    """Return the module and attribute path of `value` if every process has its own instance of it."""
    if value is os.environ:
        return "os", "environ"
    if value is sys.stdout or value is sys.stderr:
        return "sys", "stdout" if value is sys.stdout else "stderr"
    library = sys.modules.get(_GENERATOR_MODULES.get(type(value).__name__, ""))
    if library and value is getattr(library.random, "__self__", None):
        return library.__name__, "random.__self__"
    return None
