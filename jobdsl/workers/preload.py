"""Selects the modules that a template can import before a run without changing its result.

Those are the program's leading eager imports. After a function call, or an import of an unknown module, the program may
have set a variable that a library reads on import, so the list ends there. It also ends at a lazy import, which any
later use of its name can trigger.
"""

import ast
import contextlib
import functools
import json
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.programs import Body
from jobdsl.serialization import is_pickled

KERNEL_MODULE = "jobdsl.workers.jupyter_kernels.forked"
NOTEBOOK_CLIENT_MODULE = "jobdsl.workers.bodies.notebook"
MAX_NOTEBOOK_BYTES = 256 * 2**20
# The prefix of a packed DataFrame or Series, which cannot be unpacked without pandas.
_PANDAS_VALUE = re.compile(rb"V.{,4}pandas\.", re.DOTALL)
_SCRIPT_KERNEL_MODULE = "jobdsl_kernel.kernel"
# Importing these starts no thread that a fork would lose. Each of them imports NumPy.
_FORK_SAFE_LIBRARIES = {
    *("numpy", "pandas", "pyarrow", "pyarrow.parquet", "matplotlib", "matplotlib.pyplot", "seaborn"),
    *("scipy", "scipy.stats", "scipy.optimize", "scipy.interpolate", "scipy.linalg", "sklearn", "statsmodels.api"),
}
_LAZY_IMPORT = re.compile(r"\blazy\s+(import|from)\b|\b__lazy_modules__\b")
_HARMLESS_MAGIC = re.compile(r"^%(matplotlib inline|(re)?load_ext (jobdsl|autoreload)|autoreload \d)\s*$", re.MULTILINE)


def needs_kernel(body: Body, kernel: str) -> bool:
    """Return whether `body` is a notebook, or a Python file whose job names a `kernel`."""
    return body.is_notebook or (bool(kernel) and body.accepts_kernel)


def get_packed_values(task: Task) -> tuple[bytes, ...]:
    """Return the packed arguments and parameters of `task`."""
    return (
        (*task.arguments, *(value.packed for value in task.parameters.values())) if task.parameters else task.arguments
    )


def select_preload_modules(body: Body, tasks: list[Task], local_modules: frozenset[str]) -> frozenset[str]:
    """Return the modules to preload for all `tasks` of `body`.

    `local_modules` are the user's modules, which may have the name of a library.
    """
    kernel = tasks[0].options.kernel if tasks else ""
    modules: set[str] = set()
    if needs_kernel(body, kernel):
        modules = {NOTEBOOK_CLIENT_MODULE} if kernel else {NOTEBOOK_CLIENT_MODULE, KERNEL_MODULE}
    values = [get_packed_values(task) for task in tasks]
    # Unpickling may import a user module.
    if kernel or _are_all_imports_lazy() or any(is_pickled(value) for packed in values for value in packed):
        return frozenset(modules)
    names = list(_get_body_imports(body))
    if values and all(any(map(_PANDAS_VALUE.match, packed)) for packed in values):
        names[:0] = ["pandas"]
    for name in names:
        package = name.partition(".")[0]
        if package in local_modules and package != "jobdsl":
            break
        if name == _SCRIPT_KERNEL_MODULE:
            modules.add(name)
        elif libraries := {library for library in _FORK_SAFE_LIBRARIES if f"{name}.".startswith(f"{library}.")}:
            modules |= {"numpy", *libraries}
        elif package not in sys.stdlib_module_names and package != "jobdsl":
            break
    return frozenset(modules)


def uses_jobdsl(body: Body) -> bool:
    """Return whether `body` imports jobdsl. Any template may preload the API, because that changes no result."""
    return body.is_service or any(name.partition(".")[0] == "jobdsl" for name in _get_body_imports(body))


def _are_all_imports_lazy() -> bool:
    """Return whether `PYTHON_LAZY_IMPORTS=all` is in effect."""
    return hasattr(sys, "get_lazy_imports") and sys.get_lazy_imports() == "all"


def _get_body_imports(body: Body) -> tuple[str, ...]:
    if (path := body.path) is None:
        # The stored list does not say which of its imports are lazy.
        return () if body.imports and _LAZY_IMPORT.search(body.source) else body.imports
    # The run itself reports any error in its file.
    with contextlib.suppress(Exception):
        if (status := path.stat()).st_size <= MAX_NOTEBOOK_BYTES:
            return _read_file_imports(path, (status.st_ctime_ns, status.st_size))
    return ()


@functools.lru_cache(maxsize=256)
def _read_file_imports(path: Path, cache_key: object) -> tuple[str, ...]:
    if path.suffix.lower() != ".ipynb":
        return tuple(_iter_leading_imports([path.read_bytes()])) if path.suffix.lower() == ".py" else ()
    notebook = json.loads(path.read_bytes())
    if notebook["metadata"].get("kernelspec", {}).get("language", "").lower() == "jobdsl":
        return (_SCRIPT_KERNEL_MODULE,)
    cells = ("".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == "code")
    return tuple(_iter_leading_imports([_HARMLESS_MAGIC.sub("", cell).encode() for cell in cells]))


def _iter_leading_imports(sources: list[bytes]) -> Iterator[str]:
    for source in sources:
        try:
            statements = ast.parse(source).body
        except SyntaxError:
            return
        for statement in statements:
            if _has_lazy_import(statement):
                return
            if isinstance(statement, ast.Import):
                yield from (alias.name for alias in statement.names)
            elif isinstance(statement, ast.ImportFrom) and not statement.level:
                yield from (f"{statement.module}.{alias.name}" for alias in statement.names)
            elif not _is_side_effect_free(statement):
                return


def _has_lazy_import(statement: ast.stmt) -> bool:
    return any(
        getattr(node, "is_lazy", False) or (isinstance(node, ast.Name) and node.id == "__lazy_modules__")
        for node in ast.walk(statement)
    )


def _is_side_effect_free(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef) and not statement.decorator_list:
        nodes = ast.walk(statement.args)
    elif isinstance(statement, ast.Assign | ast.AnnAssign | ast.Expr):
        nodes = ast.walk(statement)
    else:
        return False
    return not any(
        isinstance(node, ast.Call) or (isinstance(node, ast.Attribute | ast.Subscript) and type(node.ctx) is ast.Store)
        for node in nodes
    )
