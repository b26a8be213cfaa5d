"""Finds the files of the user modules that a body imports."""

import re
from collections.abc import Iterator
from pathlib import Path

from jobdsl.api.connection import Connection
from jobdsl.api.definition import validation
from jobdsl.api.definition.prepared_body import PreparedBody

# Matches only unindented imports, which are unconditional. A regex, as notebook cells may not be valid Python.
_IMPORT = re.compile(r"^(?:import|use) +([\w.:, ]+)|^from +([\w.]+) +import +(?:\(([^)]*)|(.*))", re.MULTILINE)
_MODULE_SUFFIXES = (".py", "/__init__.py", ".dos")


def find_module_files(connection: Connection, prepared_body: PreparedBody, directory: str) -> tuple[str, ...]:
    """Return the files of the user modules that `prepared_body` needs.

    For a file or a service, they are inferred from the import statements or the service name.
    """
    body = prepared_body.body
    search_directories = [Path(directory), connection.home.modules]
    names = []
    if body.is_service:
        names = [body.title.replace("::", ".").rpartition(".")[0]]
    elif (file := body.path) and not body.runs_in_shell:
        search_directories.insert(0, file.parent)
        names = list(_iter_imported_modules(validation.read_code(file).decode(errors="replace")))
    stems = [re.sub(r"\.|::", "/", name) for name in names if name[:1] not in ("", ".")]
    candidates = (
        [parent / f"{stem}{suffix}" for parent in search_directories for suffix in _MODULE_SUFFIXES] for stem in stems
    )
    module_files = (next((str(path) for path in paths if path.is_file()), "") for paths in candidates)
    return (*prepared_body.module_files, *filter(None, module_files))


def _iter_imported_modules(code: str) -> Iterator[str]:
    """Yield the module names that `code` may import. `from a import b` yields both `a` and `a.b`."""
    for modules, package, *members in _IMPORT.findall(code):
        names = re.findall(r"(?:^|,)\s*([\w.:]+)", re.sub("#.*", "", modules + "".join(members)))
        yield from [package, *(f"{package}.{name}" for name in names)] if package else names
