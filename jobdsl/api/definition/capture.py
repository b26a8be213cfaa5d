"""Stores a Python function or cell as source, with the imports, definitions and values that it uses."""

import ast
import builtins
import functools
import hashlib
import inspect
import io
import operator
import sys
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FunctionType, ModuleType
from typing import Any

import msgspec

from jobdsl.api.definition.free_variables import analyze_globals
from jobdsl.api.definition.imports import find_leading_imports, list_user_module_files
from jobdsl.api.definition.prepared_body import PreparedBody
from jobdsl.api.definition.python_literals import describe_type, get_connect_arguments, is_session
from jobdsl.api.definition.source_export import SourceListing
from jobdsl.api.definition.stale_value_warnings import list_stale_value_warnings
from jobdsl.errors import Error, suggest_name
from jobdsl.pickling import restoring
from jobdsl.pickling.global_names import CodeNames, collect_names, find_submodules, is_deferred_code
from jobdsl.pickling.pickler import Call, Pickler, get_bound_values
from jobdsl.pickling.sources import find_source, get_display_filename, is_user_file
from jobdsl.scheduling.programs import Body, Cell
from jobdsl.serialization import is_pickled, pack, unpack

MAX_CAPTURED_BYTES = 64 * 2**20
_RUN_SUPPLIED_NAMES = ("__name__", "__annotations__", "__builtins__", "__spec__", "__package__", "__doc__")
_INCIDENTAL_MEMBERS = ("__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl")
# pydantic derives these from the fields, and they contain memory addresses.
_PYDANTIC_MEMBERS = ("__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__")
_MAX_CACHED_BYTES = 2**16

_cached_body: PreparedBody | None = None


class _BodyPickler(Pickler):
    """Records what it stores, for the source listing, warnings and errors.

    `supplied_names` are globals of `main` that the run supplies. `assigned` are those that a cell may assign before it
    reads them.
    """

    def __init__(
        self, main: dict[str, Any], supplied_names: Collection[str] = (), assigned: Collection[str] = ()
    ) -> None:
        super().__init__(main)
        self.supplied_names, self.assigned = supplied_names, assigned
        # The description of the referrer, the name that it uses, and that name's value.
        self.uses: list[tuple[str, str, Any]] = []
        self.undefined: list[tuple[str, str]] = []
        self.functions: list[FunctionType] = []
        self.omitted_values: list[Any] = []
        self.modules: dict[str, None] = {}

    def can_store(self, value: Any) -> bool:
        if not (is_storable := super().can_store(value)):
            self.omitted_values.append(value)
        return is_storable

    def clone(self) -> _BodyPickler:
        return _BodyPickler(self.main or {}, self.supplied_names, self.assigned)

    def reducer_override(self, value: Any) -> Any:
        reduction = super().reducer_override(value) if type(value) in (Call, FunctionType) else self._reduce(value)
        if isinstance(value, ModuleType):
            self._record_module(value.__name__)
        elif reduction is NotImplemented and isinstance(value, FunctionType | type):
            self._record_module(str(value.__module__))
        return reduction

    def select_function_globals(self, function: FunctionType) -> dict[str, Any]:
        if not is_user_file(get_display_filename(function.__code__)) or is_deferred_code(function.__code__):
            return super().select_function_globals(function)
        self.functions.append(function)
        names = collect_names(function.__code__)
        bound_values = get_bound_values(function)
        assigned = self.assigned if function.__globals__ is self.main else ()
        requested = {name: names.is_required(name) and name not in assigned for name in names.loaded}
        referrer = f"The function {function.__code__.co_name}"
        self.uses += [(referrer, name, value) for name, value in bound_values.items()]
        return self.capture_globals(referrer, requested, names, function.__globals__, bound_values.values())

    def capture_globals(
        self,
        referrer: str,
        requested: dict[str, bool],
        names: CodeNames,
        namespace: dict[str, Any],
        bound_values: Collection[Any] = (),
    ) -> dict[str, Any]:
        """Return the values that `referrer` needs from `namespace`.

        `requested` maps each name to whether it is required.
        """
        if "get_ipython" in requested and ("get_ipython" in namespace or referrer == "The cell"):
            raise Error(f"{referrer} uses a magic, a ! command or get_ipython(), and a job is plain Python.")
        supplied_names = (*_RUN_SUPPLIED_NAMES, *(self.supplied_names if namespace is self.main else ()))
        requested = {name: is_required for name, is_required in requested.items() if name not in supplied_names}
        missing = (name for name, is_required in requested.items() if is_required and name not in namespace)
        self.undefined += [(referrer, name) for name in missing if not hasattr(builtins, name)]
        values = {
            name: value
            for name, value in self.select_globals(requested, names, namespace, bound_values).items()
            if name not in supplied_names
        }
        # IPython adds a guarded `open` to the notebook's globals, and `display` to the built-ins.
        if getattr(values.get("open"), "__wrapped__", None) is open:
            del values["open"]
        # Its `exit` and `quit` refer to the shell. The run has Python's own.
        exiter = getattr(sys.modules.get("IPython.core.autocall"), "ExitAutocall", ())
        values = {name: value for name, value in values.items() if not isinstance(value, exiter)}
        if "display" in requested and hasattr(builtins, "display"):
            values.setdefault("display", builtins.display)
        self.uses += [(referrer, name, value) for name, value in values.items()]
        return values

    def _record_module(self, name: str) -> None:
        if name.partition(".")[0] not in ("builtins", "jobdsl", "cloudpickle"):
            self.modules[name] = None

    def _reduce(self, value: Any) -> Any:
        reduction = super().reducer_override(value)
        if reduction is not NotImplemented:
            return reduction
        if is_session(value):
            return operator.call, (Call(restoring.attribute, "jobdsl", "connect"), *get_connect_arguments(value))
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            raise Error("It is a file that is open in this process.")
        # The documented format remains readable after an upgrade of pandas.
        if (pandas := sys.modules.get("pandas")) and type(value) in (pandas.DataFrame, pandas.Series):
            self.modules["pandas"] = None
            return NotImplemented if is_pickled(packed := pack(value)) else (unpack, (packed,))
        return NotImplemented

    def explain_failure(self, referrer: str, error: Exception) -> Error:
        """Return an `Error` that names the variable that caused `error`.

        Later uses are nested deeper, so they are tried first.
        """
        if isinstance(error, Error) and str(error).startswith("The "):
            return error
        for variable_referrer, name, value in reversed(self.uses):
            try:
                self.clone().dumps(value)
            except Exception as cause:
                reason = str(cause)
                if not isinstance(cause, Error) or reason.startswith("The "):
                    reason = f"This {describe_type(value)} cannot be stored: {reason.rstrip('.')}."
                return Error(f"{variable_referrer} uses '{name}'. {reason} Create it inside the job instead.")
        return Error(f"{referrer} uses something that cannot be stored: {error}")


class _CanonicalPickler(_BodyPickler):
    """Pickles for comparison only. It omits the cell names, line numbers and IDs that differ in every kernel."""

    def persistent_id(self, value: Any) -> Any:
        """Return the sorted items of `value` if it is a set, whose iteration order differs between processes."""
        return sorted(self.dumps_canonical(item) for item in value) if type(value) in (set, frozenset) else None

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            return tuple, ((value.co_code, value.co_consts, value.co_names, value.co_varnames),)
        reduction = super().reducer_override(value)
        if isinstance(value, type) and reduction is not NotImplemented and reduction[0] is restoring.empty_class:
            _, (members, _), generated = reduction[2]
            members = {
                name: item
                for name, item in sorted(members.items())
                if name not in _INCIDENTAL_MEMBERS + _PYDANTIC_MEMBERS
            }
            enum_values = {name: member.value for name, member in getattr(value, "__members__", {}).items()}
            # The members are passed as state, because they may refer to the class.
            return tuple, ((value.__qualname__, value.__bases__, enum_values),), (members, generated)
        return reduction

    def get_tracker_id(self, value: Any) -> str:
        return ""

    def encode_code(self, function: FunctionType) -> Any:
        source = find_source(function.__code__)
        return source.text.lstrip() if source else function.__code__

    def dumps_canonical(self, value: Any) -> bytes:
        return _CanonicalPickler(self.main or {}, self.supplied_names, self.assigned).dumps(value)


def function_draft(function: Callable[..., Any]) -> PreparedBody:
    """Return the body that calls the Python callable `function`. Importable objects are stored by name."""
    global _cached_body
    inner = function.func if isinstance(function, functools.partial) else function
    title = getattr(inner, "__name__", type(inner).__name__)
    main = _get_main_namespace(inner)
    pickler = _BodyPickler(main)
    try:
        code = pickler.dumps_body(function, {})
    except Exception as error:
        raise pickler.explain_failure(f"The function {title}", error) from error
    # The same function is often submitted repeatedly, and the remaining steps take longer than pickling.
    if (last := _cached_body) and last.function is function and last.body.code == code:
        return last
    listing = SourceListing(main, pickler.omitted_values)
    listing.add_callable(function)
    listing.add_indirect_functions(pickler.functions)
    fixed_arguments = [*function.args, *function.keywords.values()] if isinstance(function, functools.partial) else []
    warnings = [
        *_list_warnings(pickler),
        *list_stale_value_warnings(("A fixed argument", value) for value in fixed_arguments),
        *(f"{referrer} uses '{name}', which is not defined." for referrer, name in dict.fromkeys(pickler.undefined)),
    ]
    source = find_source(function.__code__) if isinstance(function, FunctionType) else None
    imports = (*pickler.modules, *(find_leading_imports(source.text) if source and pickler.functions else ()))
    body = Body(
        "python", code, title, listing.format_display(), imports, listing.format_standalone(), listing.export_error
    )
    serialize_canonical = functools.partial(_CanonicalPickler(main).dumps_canonical, function)
    draft = PreparedBody(body, serialize_canonical, tuple(warnings), function, list_user_module_files(imports))
    _cached_body = draft if len(code) < _MAX_CACHED_BYTES else None
    return draft


class Capture:
    """A Python `cell` with the values that it uses from the namespace `notebook`, except for `parameters`.

    `first_line` is the number of the cell's first line. In a notebook, the line of the magic precedes it.
    """

    def __init__(
        self, cell: str, notebook: dict[str, Any], parameters: Collection[str] = (), first_line: int = 2
    ) -> None:
        self._source = "\n" * (first_line - 1) + cell.rstrip()
        tree, code = _compile_cell(self._source)
        usage = analyze_globals(tree, code)
        names = collect_names(code)
        self._pickler = pickler = _BodyPickler(notebook, (*parameters, "run_date"), usage.assigned)
        self._values = pickler.capture_globals(
            "The cell",
            usage.external,
            names._replace(local=frozenset(usage.assigned - usage.external.keys())),
            notebook,
        )
        modules = (value for value in self._values.values() if isinstance(value, ModuleType))
        submodules = [name for module in modules for name in find_submodules(module, names.identifiers)]
        try:
            self._captured = pickler.dumps_body(None, self._values, submodules)
        except Exception as error:
            raise pickler.explain_failure("The cell", error) from error
        self._validate_capture(
            has_star_import=any(isinstance(node, ast.alias) and node.name == "*" for node in ast.walk(tree))
        )
        self._dumps_canonical = _CanonicalPickler(notebook, pickler.supplied_names, pickler.assigned).dumps_canonical
        self._listing = SourceListing(notebook, pickler.omitted_values, pickler.supplied_names)
        self._listing.add_cell(cell.strip("\n").rstrip(), self._values, names.identifiers)
        self._listing.add_indirect_functions(pickler.functions)

    def draft(self, title: str) -> PreparedBody:
        """Return the body, which tracebacks identify by `title`."""
        listing = self._listing
        modules = self._pickler.modules
        code = msgspec.msgpack.encode(Cell(self._source, captured=self._captured))
        display_source = listing.format_display(
            lambda value: hashlib.blake2b(self._dumps_canonical(value), digest_size=8).hexdigest()
        )
        imports = (*modules, *find_leading_imports(self._source))
        body = Body("cell", code, title, display_source, imports, listing.format_standalone(), listing.export_error)
        serialize_canonical = functools.partial(self._dumps_canonical, (self._source.lstrip("\n"), self._values))
        return PreparedBody(
            body,
            serialize_canonical,
            tuple(_list_warnings(self._pickler)),
            module_files=list_user_module_files(imports),
        )

    def summary(self) -> list[tuple[str, str]]:
        """Return the captured imports, functions and values as the labelled rows of a card."""
        listing = self._listing
        return [
            ("Imports", "\n".join(listing.imports)),
            ("Functions", ", ".join(listing.definitions)),
            ("Values", ", ".join(f"{name} ({describe_type(value)})" for name, value in listing.values.items())),
        ]

    def _validate_capture(self, has_star_import: bool) -> None:
        pickler = self._pickler
        if pickler.undefined and not has_star_import:
            referrer, name = pickler.undefined[0]
            raise Error(f"{referrer} uses '{name}', which is not defined.{suggest_name(name, pickler.main or ())}")
        if len(self._captured) > MAX_CAPTURED_BYTES:
            values = (use for use in pickler.uses if not callable(use[2]))
            referrer, name, _ = max(values, key=lambda use: len(pickler.clone().dumps(use[2])), default=pickler.uses[0])
            raise Error(
                f"{referrer} uses '{name}', which takes the captured values over the limit of "
                f"{MAX_CAPTURED_BYTES >> 20} MB. Load it inside the cell, from a file or a stored table."
            )


def _get_main_namespace(function: Any) -> dict[str, Any]:
    """Return the main namespace of `function`, which under `%run` or `runpy` is not that of the module `__main__`."""
    namespace: Mapping[str, Any] = getattr(inspect.unwrap(function), "__globals__", {})
    return namespace if namespace.get("__name__") == "__main__" else vars(sys.modules["__main__"])  # type: ignore[return-value]


def _list_warnings(pickler: _BodyPickler) -> list[str]:
    warnings = list_stale_value_warnings((f"'{name}'", value) for _, name, value in pickler.uses)
    codes = (function.__code__ for function in pickler.functions)
    if sourceless_names := [code.co_qualname for code in codes if not find_source(code)]:
        warnings.append(
            f"The source of {', '.join(dict.fromkeys(sourceless_names))} was not found, or has been edited since it "
            "was loaded. The job will run, but its errors will not show their lines, and it will need this version of "
            "Python."
        )
    return warnings


def _compile_cell(source: str) -> tuple[ast.Module, CodeType]:
    try:
        tree = ast.parse(source)
        return tree, compile(tree, "<cell>", "exec", dont_inherit=True)
    except SyntaxError as error:
        line = (error.text or "").strip()
        hint = " Magics and ! commands cannot be stored." if line.startswith(("%", "!")) else ""
        raise Error(f"The cell is not valid Python, at line {error.lineno}: {error.msg}.{hint}\n    {line}") from None
    except (ValueError, RecursionError, MemoryError) as error:
        raise Error(f"The cell is not valid Python: {error}") from None
