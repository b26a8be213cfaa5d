"""The modules that a session has loaded."""

from jobdsl.lang.interpreter import get_current_interpreter
from jobdsl.values import BOOL, STRING, Table, Vector
from jobdsl.values.registry import builtin


@builtin
def clear_cached_modules() -> None:
    """Read the file of each loaded module again. A file with a new size or modification time is read without this."""
    get_current_interpreter().global_scope.reload_modules()


@builtin
def get_loaded_modules() -> Table:
    """Return a table of the modules that the session has loaded from files."""
    modules = get_current_interpreter().global_scope.modules.values()
    names = sorted({module.namespace.module for module in modules if module.stamp})
    return Table.from_columns(
        {
            "moduleName": Vector.from_items(STRING, names),
            "moduleVersion": Vector.full(STRING, len(names)),
            "isFree": Vector.full(BOOL, len(names), True),
        }
    )
