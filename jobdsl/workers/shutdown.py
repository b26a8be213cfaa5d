"""Shuts a run's process down as the interpreter would, in separate steps between which the outcome can be reported.

`threading` is not imported here, because its at-fork hook would make each fork of a bare template a third slower.
"""

import atexit
import gc
import io
import sys
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

# The C base class. `io.IOBase` is abstract, which makes subclass checks slow.
_FILE_BASE_CLASS = io.IOBase.__mro__[1]
_TYPES_WITHOUT_FINALIZER = frozenset([dict, list, tuple, set, FunctionType, MethodType, ModuleType, CellType])


def finish_program() -> None:
    """Join the threads and call the `atexit` handlers, as `multiprocessing` does for the processes that it forks."""
    if threading := sys.modules.get("threading"):
        threading._shutdown()
    atexit._run_exitfuncs()


def has_threads_to_join() -> bool:
    """Return whether a non-daemon thread other than the main thread is running."""
    threading = sys.modules.get("threading")
    return threading is not None and sum(not thread.daemon for thread in threading.enumerate()) > 1


def flush_files() -> bool:
    """Flush each file that the run left open, and return whether any of its objects has a pending finalizer.

    The template's objects are frozen, so only the run's objects are visited.
    """
    objects = gc.get_objects()
    finalizable_types = {cls for cls in set(map(type, objects)) - _TYPES_WITHOUT_FINALIZER if hasattr(cls, "__del__")}
    finalizable = [instance for instance in objects if type(instance) in finalizable_types] if finalizable_types else []
    pending = [
        instance
        for instance in finalizable
        if not issubclass(type(instance), _FILE_BASE_CLASS) or _flush_file(instance)
    ]
    flush_output()
    if ctypes := sys.modules.get("ctypes"):
        ctypes.CDLL(None).fflush(None)
    return bool(pending)


def flush_output() -> None:
    """Flush the original standard streams, and any that the body has substituted."""
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        _flush_file(stream)


def _flush_file(file: Any) -> bool:
    """Flush `file` and return whether it is still open. It may be any object that replaces a standard stream."""
    try:
        # A daemon thread may hold the lock of a file from which it reads.
        if file.writable():
            file.flush()
        return not file.closed
    except OSError as error:
        print(f"Note: {getattr(file, 'name', 'a file')} was left open and cannot be written: {error}", file=sys.stderr)
        return True
    except Exception:
        return False
