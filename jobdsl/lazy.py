"""Deferred imports of heavy libraries, so that a small script starts quickly."""

import importlib
from typing import Any


class _LazyModule:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        value = getattr(importlib.import_module(self._name), attribute)
        setattr(self, attribute, value)
        return value


def import_lazily(name: str) -> Any:
    """Return a proxy that imports the module `name` on the first attribute access."""
    return _LazyModule(name)
