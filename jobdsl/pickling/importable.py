"""Decides whether another process can import a function, class or module by name."""

import functools
import sys
from typing import Any

import cloudpickle


def is_importable(value: Any) -> bool:
    """Return whether another process finds `value` under its own module and name."""
    module_name = getattr(value, "__module__", None)
    if not (isinstance(module_name, str) and is_importable_module(module_name)):
        return False
    target = sys.modules.get(module_name)
    for name in (getattr(value, "__qualname__", None) or getattr(value, "__name__", "")).split("."):
        target = getattr(target, name, None)
    return target is value


def is_importable_module(name: str) -> bool:
    """Return whether the module `name` can be imported. One loaded directly from a file is then pickled by value."""
    module = sys.modules.get(name)
    return name not in ("__main__", "__mp_main__") and module is not None and _has_spec(name, id(module))


@functools.cache
def _has_spec(name: str, _module_id: int) -> bool:
    module = sys.modules[name]
    if not str(vars(module).get("__file__") or ".py").endswith(".py"):
        return True
    package = name.partition(".")[0]
    if any(finder.find_spec(package, None) for finder in sys.meta_path if hasattr(finder, "find_spec")):
        return True
    if vars(module).get("__file__"):
        cloudpickle.register_pickle_by_value(module)
    return False
