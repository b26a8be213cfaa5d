"""Running scripts, and inspecting the session's variables and functions."""

import fnmatch
from collections.abc import Collection, Sequence
from pathlib import Path

from jobdsl.errors import Error, suggest_name
from jobdsl.home import require_writable_home
from jobdsl.lang import views
from jobdsl.lang.functions import ScriptFunction
from jobdsl.lang.interpreter import Interpreter, get_current_interpreter
from jobdsl.lang.linker import Declared
from jobdsl.library.meta.expressions import unpack_items
from jobdsl.library.text.vectorize import map_text
from jobdsl.storage.tables import shared
from jobdsl.syntax.nodes import EMPTY_SPAN
from jobdsl.syntax.parser import read_script
from jobdsl.values import (
    BOOL,
    INT,
    LONG,
    STRING,
    Function,
    LazyTable,
    Matrix,
    Table,
    Type,
    Value,
    Vector,
    get_form,
    get_size,
    get_value_type,
    make_integer,
)  # fmt: skip
from jobdsl.values.arguments import as_strings
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin, load_builtins, load_topics
from jobdsl.values.types import FORMS, OPTIONS

VAR, SHARED, DEF = (OPTIONS[name] for name in ("VAR", "SHARED", "DEF"))
FORM_NAMES = {number: name for name, number in FORMS.items()} | {FORMS["DICT"]: "DICTIONARY"}


@builtin
def run(script_file: str, new_session: bool = False, clean: bool = True) -> Value:
    """Run scriptFile in this session, or a new one if newSession is true. Its variables persist regardless of clean."""
    path = Path(script_file).expanduser()
    interpreter = Interpreter(get_context()) if new_session else get_current_interpreter()
    get_context().record_module(path)
    return interpreter.run(read_script(path), str(path))


@builtin
def run_script(script: str) -> Value:
    """Run the string script in this session."""
    return get_current_interpreter().run(script, "<runScript>")


@builtin
def matched_row_count() -> Value:
    """Return the number of rows that the session's latest insert added, or its latest update or delete matched."""
    return make_integer(get_context().matched_rows)


@builtin
def undef(obj: Value, obj_type: int = VAR) -> None:
    """Remove the variables (VAR), functions (DEF) or shared tables (SHARED) named in obj, or `all` of them."""
    interpreter = get_current_interpreter()
    existing_names = _list_object_names(obj_type)
    for name in list(existing_names) if isinstance(obj, Function) and obj.name == "all" else as_strings(obj, "obj"):
        if obj_type == SHARED:
            _drop_shared_table(name, interpreter.variables)
        elif obj_type == VAR:
            interpreter.variables.pop(name, None)
        elif name in existing_names:
            interpreter.namespace.links.pop(name).define(Declared(name))


def _list_object_names(kind: int) -> Collection[str]:
    if kind not in (VAR, SHARED, DEF):
        raise Error(f"The object type must be VAR, SHARED or DEF, not {kind}.")
    if kind == SHARED:
        return shared.list_names()
    return get_current_interpreter().functions if kind == DEF else get_current_interpreter().variables


@builtin
def defined(names: Value, type_: int = VAR) -> Value:
    """Return whether each of names is defined as a variable (VAR), a function (DEF) or a shared table (SHARED)."""
    existing_names = {*_list_object_names(type_), *((*load_topics(), *_load_views()) if type_ == DEF else ())}
    return map_text(names, existing_names.__contains__, type=BOOL)


def _drop_shared_table(name: str, variables: dict[str, Value]) -> None:
    """Drop the shared table `name`. Any of `variables` that references it gets an in-memory copy."""
    for variable, value in variables.items():
        if isinstance(value, shared.SharedTable) and value.name == name:
            variables[variable] = value.load().copy()
    shared.drop_table(name)


@builtin
def obj_by_name(name: str, shared_var: bool | None = None) -> Value:
    """Return the session variable or shared table called name, resolved at run time."""
    variables = {} if shared_var else get_current_interpreter().variables
    if name in variables:
        return variables[name]
    if shared_var is not False and (table := shared.find_table(name)) is not None:
        return table
    raise Error(f"There is no object named '{name}'.{suggest_name(name, [*variables, *shared.list_names()])}")


@builtin("objs")
def objs(shared_: bool = False) -> Table:
    """Return a table of the session's variables, including the shared tables if shared is true."""
    objects = [(name, value, False) for name, value in get_current_interpreter().variables.items()]
    objects += [(name, shared.find_table(name), True) for name in (shared.list_names() if shared_ else [])]
    columns = {
        "name": STRING,
        "type": STRING,
        "form": STRING,
        "rows": INT,
        "columns": INT,
        "bytes": LONG,
        "shared": BOOL,
    }
    return _build_table(columns, [(name, *_describe_object(value), is_shared) for name, value, is_shared in objects])


def _describe_object(value: Value) -> tuple[Value, ...]:
    form = FORM_NAMES[get_form(value)]
    if isinstance(value, Table):
        return "BASIC", form, len(value), len(value.names), _estimate_bytes(value)
    shape = (value.rows, value.cols) if isinstance(value, Matrix) else (get_size(value), 1)
    return get_value_type(value).name, form, *shape, _estimate_bytes(value)


def _estimate_bytes(value: Value) -> float:
    if isinstance(value, Table):
        return 0 if isinstance(value, LazyTable) else sum(map(_estimate_bytes, value.columns))
    return float(get_size(value) * get_value_type(value).dtype.itemsize)


@builtin
def defs(x: str = "%") -> Table:
    """Return a table of the functions whose names match X, in which % matches any string and ? any character."""
    functions: dict[str, Function] = {**load_builtins(), **_load_views(), **get_current_interpreter().functions}
    rows = []
    for name in sorted(fnmatch.filter(functions, x.replace("%", "*"))):
        function = functions[name]
        max_parameter_count = (
            -1 if any(parameter.variadic for parameter in function.parameters) else len(function.parameters)
        )
        syntax = function.signature.removeprefix(function.name)
        rows.append((name, False, isinstance(function, ScriptFunction), function.arity, max_parameter_count, syntax))
    columns = {"name": STRING, "isCommand": BOOL, "userDefined": BOOL, "minParamCount": INT, "maxParamCount": INT}
    return _build_table(columns | {"syntax": STRING}, rows)


@builtin
def syntax(x: Function) -> str:
    """Return the signature of the function X as a string."""
    return x.signature


@builtin
def add_function_view(udf: Value) -> None:
    """Store udf, which is named functions or a module name, so that every session and job can call it."""
    functions = (
        _load_module_functions(udf) if isinstance(udf, str) else {getattr(f, "name", ""): f for f in unpack_items(udf)}
    )
    named_functions = {
        name: candidate
        for name, candidate in functions.items()
        if isinstance(candidate, ScriptFunction) and candidate.definition.name
    }
    if len(named_functions) < len(functions):
        raise Error("udf must be a named function of a script, a tuple of them, or the name of a module.")
    for name, function in named_functions.items():
        views.save_view(require_writable_home(get_context().home), name, function)


def _load_module_functions(name: str) -> dict[str, Function]:
    interpreter = get_current_interpreter()
    module = interpreter.global_scope.find_module(name, EMPTY_SPAN)
    if module is None:
        raise Error(interpreter.global_scope.describe_missing_module(name, EMPTY_SPAN))
    return {f"{name}::{function}": interpreter.get_function(f"{name}::{function}") for function in module.links}


@builtin
def drop_function_view(name: str, is_namespace: bool = False) -> None:
    """Remove the function view name, or all views of that module if isNamespace is true."""
    home = get_context().home
    existing_names = views.list_view_names(home)
    matching_views = [view for view in existing_names if (view.rpartition("::")[0] if is_namespace else view) == name]
    if not matching_views:
        raise Error(f"There is no function view '{name}'.{suggest_name(name, existing_names)}")
    for view in matching_views:
        views.get_view_path(require_writable_home(home), view).unlink(missing_ok=True)


@builtin
def get_function_views() -> Table:
    """Return a table of the function views and their sources."""
    rows = [(name, function.definition.span.text) for name, function in _load_views().items()]
    return _build_table({"name": STRING, "body": STRING}, rows)


def _load_views() -> dict[str, ScriptFunction]:
    home = get_context().home
    return {
        name: view
        for name in views.list_view_names(home)
        if isinstance(view := views.find_view(home, name), ScriptFunction)
    }


def _build_table(columns: dict[str, Type], rows: Sequence[tuple[Value, ...]]) -> Table:
    types = enumerate(columns.values())
    return Table(list(columns), [Vector.from_items(type, [row[position] for row in rows]) for position, type in types])
