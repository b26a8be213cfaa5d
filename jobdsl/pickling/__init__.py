"""Pickles that remain loadable after an upgrade of Python or jobdsl. This package may import only `jobdsl.errors`.

A function that cannot be imported is stored with its source, which any other version of Python compiles again.
`pickler` writes the pickles, `restoring` defines the functions that they call, and `legacy` adapts those of earlier
releases.
"""

import io
import pickle
from typing import Any

from jobdsl.pickling import legacy, restoring

# Maps module names in the pickles of earlier releases to their current names.
_MOVED = {
    "jobdsl.session": "jobdsl.api.session",
    "jobdsl.handles": "jobdsl.api.handles",
    "jobdsl.management": "jobdsl.api.admin",
    "jobdsl.summaries": "jobdsl.api.listing_rows",
    "jobdsl.services.housekeeping": "jobdsl.api.maintenance_jobs",
    "jobdsl.lang.errors": "jobdsl.syntax.errors",
    "jobdsl.query.stored.frames": "jobdsl.api.tables",
    "jobdsl.api.management": "jobdsl.api.admin",
    "jobdsl.api.summaries": "jobdsl.api.listing_rows",
    "jobdsl.api.housekeeping": "jobdsl.api.maintenance_jobs",
    "jobdsl.api.authoring.options": "jobdsl.api.definition.options",
}
# Maps the (module, name) pairs in those pickles to the current pairs.
_RENAMED = {
    ("jobdsl.values.types", "type_named"): ("jobdsl.values.types", "resolve_type"),
    ("jobdsl.values.registry", "builtin_named"): ("jobdsl.values.registry", "get_builtin"),
    ("jobdsl.library.registry", "builtin_named"): ("jobdsl.values.registry", "get_builtin"),
}


class Unpickler(pickle.Unpickler):
    """Loads the pickles of every release. `main` receives the globals that a body captured from its `__main__`."""

    def __init__(self, data: bytes | memoryview, main: dict[str, Any] | None = None) -> None:
        super().__init__(io.BytesIO(data))
        self._main = main

    def find_class(self, module: str, name: str) -> Any:
        module, name = _RENAMED.get((module, name), (module, name))
        try:
            target = super().find_class(_MOVED.get(module, module), name)
        except AttributeError:
            if legacy.is_standard_library_internal(module, name):
                return legacy.make_missing_function(f"{module}.{name}")
            raise
        if target is restoring.main_namespace and self._main is not None:
            return lambda main=self._main: main
        if module.startswith("cloudpickle"):
            if name == "subimport":
                return lambda module_name: target(_MOVED.get(module_name, module_name))
            if name == "_builtin_type":
                return lambda type_name: self.build_code if type_name == "CodeType" else target(type_name)
        return legacy.adapt_global(module, name, target)

    def build_code(self, *fields: Any) -> Any:
        """Return the code object for the `CodeType` arguments `fields`, which cloudpickle stores with no version."""
        return legacy.build_code(fields)


def loads(data: bytes | memoryview) -> Any:
    """Return the value that `dumps`, or cloudpickle in an earlier release, stored as `data`."""
    return Unpickler(data).load()


def dumps(value: Any) -> bytes:
    """Return a pickle of `value` that includes the functions and classes that cannot be imported."""
    from jobdsl.pickling.pickler import Pickler  # cloudpickle is slow to import, and most runs store no pickle

    return Pickler().dumps(value)
