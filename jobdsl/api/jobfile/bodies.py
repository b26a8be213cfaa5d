"""Converts functions and cells to source files, and back."""

import ast
import importlib.util
import re
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from jobdsl.api.definition.bodies import PreparedBody, prepare_body, prepare_script_body
from jobdsl.api.definition.validation import read_code
from jobdsl.errors import Error
from jobdsl.pickling.sources import register_lines, split_lines
from jobdsl.scheduling.programs import Body, Cell

if TYPE_CHECKING:
    from jobdsl.api.connection import Connection
    from jobdsl.lang import Interpreter

_MAIN_GUARD = re.compile(r"__name__ == '__main__'|'__main__' == __name__")


class SourceFile(NamedTuple):
    """The text of a `cell` is the body. The text of a `function` ends with an expression that evaluates to the body."""

    kind: Literal["function", "cell"]
    suffix: str
    text: str


def build_source_file(session: Connection, body: Body, parameters: Collection[str]) -> SourceFile:
    """Return the source file that recreates `body`. Raise `Error` with the reason if there is none."""
    if body.is_script:
        return _build_script_file(session, body, parameters)
    text = body.standalone
    if not (text or body.unexportable) and body.is_python_cell:
        cell = msgspec.msgpack.decode(body.code, type=Cell)
        text = "" if cell.values else f"{cell.source}\n"
    if not text:
        raise Error(body.unexportable or "jobdsl 0.1.0 stored it without its source, so schedule it again first")
    # A session on the job's own home must refer to the new home after the job is applied there.
    text = text.replace(f"jobdsl.connect({str(session.home.path)!r})", "jobdsl.connect()")
    return SourceFile("cell" if body.is_python_cell else "function", ".py", text)


def read_source_file(kind: Literal["function", "cell"], path: Path) -> SourceFile:
    """Return the source file at `path`. Raise `Error` if it is missing or cannot be parsed."""
    if (suffix := path.suffix.lower()) not in (".py", ".dos"):
        raise Error(f"{kind} names a .py or .dos file, not {path.name}.")
    if not path.is_file():
        raise Error(f"There is no file {path}.")
    code = read_code(path)
    return SourceFile(kind, suffix, importlib.util.decode_source(code) if suffix == ".py" else code.decode())


def prepare_source_body(
    session: Connection, source: SourceFile, path: Path, title: str, parameters: Collection[str]
) -> PreparedBody:
    """Return the body that `source`, read from `path`, defines. A function's file is executed, but not a cell's."""
    if source.suffix == ".dos":
        return _prepare_script_body(session, source, f"<{path.name}>", title, parameters)
    from jobdsl.api.definition.capture import Capture  # cloudpickle is slow to import

    if source.kind == "cell":
        return Capture(source.text, {"__name__": "__main__"}, parameters, first_line=1).draft(title)
    function = _load_python_function(source.text, path)
    if not callable(function):
        raise Error(f"{path.name} must end with the job's function: its definition, or its name on a line by itself.")
    return prepare_body(function)


def _load_python_function(text: str, path: Path) -> Any:
    """Execute `text` as `__main__`, without its `__name__ == "__main__"` blocks, and return its last value."""
    register_lines(filename := str(path), split_lines(text))
    statements = [
        statement
        for statement in ast.parse(text).body
        if not (isinstance(statement, ast.If) and _MAIN_GUARD.fullmatch(ast.unparse(statement.test)))
    ]
    last = statements.pop() if statements and isinstance(statements[-1], ast.Expr) else None
    main: dict[str, Any] = {"__name__": "__main__", "__file__": filename}
    try:
        exec(compile(ast.Module(statements, []), filename, "exec"), main)
        if isinstance(last, ast.Expr):
            return eval(compile(ast.Expression(last.value), filename, "eval"), main)
    except (Exception, SystemExit) as error:
        raise Error(f"{path.name} cannot be loaded: {type(error).__name__}: {error}") from error
    return main.get(getattr(statements[-1], "name", "")) if statements else None


def _build_script_file(session: Connection, body: Body, parameters: Collection[str]) -> SourceFile:
    from jobdsl.api.jobfile.script_literals import format_script_literal
    from jobdsl.lang.function_serialization import (
        FrozenScript,
        compute_fingerprint,
        deserialize_function,
        get_function_source,
    )

    interpreter = _create_interpreter(session)
    function = deserialize_function(interpreter, body.code)
    with interpreter.activate():
        text = get_function_source(body.code).strip("\n")
        if not (is_cell := isinstance(function, FrozenScript)):
            definitions = f"\n\n{text}".removesuffix(f"\n\n{function.to_string()}")
            text = f"{definitions}\n\n{format_script_literal(function)}".lstrip("\n")
        source = SourceFile("cell" if is_cell else "function", ".dos", f"{text}\n")
        try:
            rebuilt_code = _prepare_script_body(session, source, "<export>", body.title, parameters).body.code
        except Error as error:
            raise Error(f"its source does not stand alone ({str(error).splitlines()[0]})") from error
        if not is_cell and compute_fingerprint(rebuilt_code) != compute_fingerprint(body.code):
            raise Error("it holds values or uses functions that its source does not show")
    return source


def _prepare_script_body(
    session: Connection, source: SourceFile, filename: str, title: str, parameters: Collection[str]
) -> PreparedBody:
    from jobdsl.lang import serialize_script
    from jobdsl.values import Function

    interpreter = _create_interpreter(session)
    with interpreter.activate():
        if source.kind == "cell":
            return prepare_script_body(serialize_script(interpreter, source.text, filename, parameters), title)
        if not isinstance(function := interpreter.run(source.text, filename), Function):
            raise Error(f"{filename.strip('<>')} must end with the job's function, on a line by itself.")
        return prepare_body(function)


def _create_interpreter(session: Connection) -> Interpreter:
    """Return an empty interpreter, so that the definitions of `session` cannot hide any that a file lacks."""
    from jobdsl.lang import Interpreter

    return Interpreter(session.interpreter.context)
