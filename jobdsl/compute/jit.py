"""Lazy Numba compilation with a disk cache.

A kernel is a Python function that Numba can compile. Short inputs are interpreted, to avoid the compiler's latency.
Both modes must return identical bits, so a kernel computes in int64 or float64, and divides only NumPy scalars.
"""

import threading
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

# The interpreter takes about a microsecond per row. Importing Numba costs as much as the first row count below, and
# loading one kernel from the cache as much as the second.
MIN_ROWS_TO_IMPORT = 250_000
MIN_ROWS_TO_LOAD = 10_000

_helpers: list[Callable[..., Any]] = []
_lock = threading.RLock()


def register_jitable[F: Callable[..., Any]](function: F) -> F:
    """Make `function` callable from compiled kernels. It remains an ordinary Python function."""
    _helpers.append(function)
    return function


def jit_compile(function: Callable[..., Any], cache: bool = True, **options: Any) -> Any:
    """Import Numba and return its dispatcher for `function`, which runs without the GIL.

    Machine code is cached beside the function's file or, if that directory is read-only, in the user's cache directory.
    If neither is writable, or the function has no file, each process recompiles it.
    """
    import numba.extending

    with _lock:
        while _helpers:
            numba.extending.register_jitable(error_model="numpy", forceinline=True)(_helpers.pop())
    options = {"nogil": True, "error_model": "numpy", **options}
    try:
        return numba.njit(function, cache=cache, **options)
    except RuntimeError:
        return numba.njit(function, **options)


class Kernel:
    """A function of contiguous arrays and numbers, whose cost is proportional to the length of its first argument."""

    _total_rows = 0

    def __init__(self, function: Callable[..., Any]) -> None:
        self.python: Any = function
        self._rows = 0
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def should_compile(self, rows: int) -> bool:
        """Record work that costs `rows` interpreted rows, and return whether the total now justifies compiling."""
        self._rows += rows
        Kernel._total_rows += rows
        return self._rows >= MIN_ROWS_TO_LOAD and Kernel._total_rows >= MIN_ROWS_TO_IMPORT

    def __call__(self, *args: Any) -> Any:
        return self.run(len(args[0]), *args)

    def run(self, rows: int, *args: Any) -> Any:
        """Call the kernel with `args`, at an estimated cost of `rows` interpreted rows."""
        if self.should_compile(rows):
            return self.run_compiled(*args)
        with np.errstate(all="ignore"):
            return self.python(*args)

    def run_compiled(self, *args: Any) -> Any:
        """Call the compiled kernel with `args`, regardless of their length."""
        signature = tuple([(arg.dtype, arg.ndim) if type(arg) is np.ndarray else type(arg) for arg in args])
        code = self._compiled.get(signature) or self._compile(signature, args)
        return code(*[np.ascontiguousarray(arg) if type(arg) is np.ndarray else arg for arg in args])

    def _compile(self, signature: tuple[Any, ...], args: tuple[Any, ...]) -> Callable[..., Any]:
        """Compile for the types of `args`. Read-only and writable arrays share code, unlike in Numba's dispatch."""
        import numba

        types = tuple(
            numba.types.Array(numba.from_dtype(arg.dtype), arg.ndim, "C")
            if type(arg) is np.ndarray
            else numba.typeof(arg)
            for arg in args
        )
        # A distinct name gives each variant its own cache files. Concurrent processes can corrupt a shared cache index.
        source = self.python
        variant = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
        variant.__qualname__ = "_".join(
            [source.__name__, *(str(getattr(numba_type, "dtype", numba_type)) for numba_type in types)]
        )
        with _lock:
            if signature not in self._compiled:
                self._compiled[signature] = jit_compile(variant).compile(types)
        return self._compiled[signature]
