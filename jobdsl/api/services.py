"""Resolves a service name to a function."""

import importlib
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jobdsl.api.connection import Connection
from jobdsl.errors import Error, suggest_name

_SERVICE_NAME = re.compile(r"(?P<path>\w+(?:\.\w+)*)\.(?P<verb>\w+)(?:#(?P<noun>\w+))?")
_CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])")
_MAINTENANCE_SERVICE_PATH = re.compile(r"org\.moqui\.impl\.(Server|Service|SystemMessage)Services")


def find_service(name: str, connection: Connection) -> Callable[..., Any]:
    """Return the function for the service `name`, or raise `Error`.

    `path.verb#noun` resolves to `verbNoun` in the script module `path`, or else to `verb_noun` in the Python module.
    """
    if not name:
        raise Error("The job's service name is empty.")
    if not (match := _SERVICE_NAME.fullmatch(name.replace("::", "."))):
        raise Error(f"The service '{name}' is unknown: a service is named path.verb#noun or path.function.")
    path, verb, noun = match["path"], match["verb"], match["noun"] or ""
    try:
        if _is_script_module(path, connection):
            return connection.interpreter.get_function(f"{path.replace('.', '::')}::{verb}{noun[:1].upper()}{noun[1:]}")
        candidate_names = (
            [_CAMEL_CASE_BOUNDARY.sub("_", f"{verb}_{noun}").lower(), f"{verb}_{noun}"] if noun else [verb]
        )
        return _find_python_function(path, candidate_names, connection)
    except Error as error:
        raise Error(f"The service '{name}' is unknown. {error}") from error


def get_service_error(name: str, connection: Connection) -> str:
    """Return the error message from resolving the service `name`, or "" if it resolves."""
    try:
        find_service(name, connection)
    except Error as error:
        return str(error)
    return ""


def _is_script_module(path: str, connection: Connection) -> bool:
    file = f"{path.replace('.', '/')}.dos"
    return any((directory / file).is_file() for directory in (Path.cwd(), connection.home.modules))


def _find_python_function(path: str, candidate_names: list[str], connection: Connection) -> Callable[..., Any]:
    # A console script's `sys.path` lacks the working directory, which is also searched for script modules.
    if (working_directory := str(Path.cwd())) not in sys.path:
        sys.path.append(working_directory)
    try:
        module = importlib.import_module(
            "jobdsl.api.maintenance_jobs" if _MAINTENANCE_SERVICE_PATH.fullmatch(path) else path
        )
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{path}.".startswith(f"{error.name}."):
            locations = f"the working directory or {connection.home.modules}"
            raise Error(
                f"There is no Python module '{path}', and no script module of that name in {locations}."
            ) from None
        raise Error(f"The Python module '{path}' cannot be imported: {type(error).__name__}: {error}") from error
    functions = {name: value for name, value in vars(module).items() if callable(value)}
    if not (matches := [functions[candidate] for candidate in candidate_names if candidate in functions]):
        raise Error(f"'{path}' has no function '{candidate_names[0]}'.{suggest_name(candidate_names[0], functions)}")
    return matches[0]
