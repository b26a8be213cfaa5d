"""The `__main__` module of a Python body, and its copy in a child that multiprocessing spawns.

Such a child runs its parent's main file again to define the same functions. A stored body has no file, so its
`__spec__` names the module `spawn_main`, and that name carries the body when multiprocessing pickles it.
"""

import builtins
import pickle
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Namespace = dict[str, Any]
# A picklable function that adds a body's definitions to a namespace.
MainInitializer = Callable[[Namespace], object]

_SPAWN_MODULE_NAME = "jobdsl.workers.bodies.spawn_main"
_pickled_initializer = b""


class _NameWithBody(str):
    make_initializer: Callable[[], MainInitializer]

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickled separately, because it can be loaded only after the child has its parent's `sys.path`.
        return _receive_initializer, (pickle.dumps(self.make_initializer()),)


def create_main_namespace() -> Namespace:
    """Replace `__main__` with an empty module, and return its namespace."""
    sys.modules["__main__"] = main = ModuleType("__main__")
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins)
    return vars(main)


def share_with_children(main: Namespace, make_initializer: Callable[[], MainInitializer]) -> None:
    """Make spawned children initialize their `__main__` with the function that `make_initializer` returns then."""
    name = _NameWithBody(_SPAWN_MODULE_NAME)
    name.make_initializer = make_initializer
    main["__spec__"] = ModuleSpec(name, None)


def initialize_from_parent(main: Namespace) -> None:
    """Add the parent's definitions to the module `main` of a spawned child."""
    initializer = pickle.loads(_pickled_initializer)
    share_with_children(main, lambda: initializer)
    initializer(main)


def _receive_initializer(pickled_initializer: bytes) -> str:
    global _pickled_initializer
    _pickled_initializer = pickled_initializer
    return _SPAWN_MODULE_NAME
