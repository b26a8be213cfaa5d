"""Dispatches calls of a `@jit` function, which is compiled once per combination of argument types."""

import functools
import hashlib
import math
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core.errors import NumbaError
from numba.extending import register_jitable

from jobdsl.compute.jit import jit_compile
from jobdsl.home import write_durably
from jobdsl.lang import runtime
from jobdsl.lang.functions import ScriptFunction
from jobdsl.lang.jit import layout, native_bridge, scalars, vectors
from jobdsl.lang.jit.codegen import BUILTINS, NotCompilable, Translation
from jobdsl.lang.jit.interpreter_bridge import CallbackSite, InterpreterBridge, get_tag
from jobdsl.lang.linker import Link
from jobdsl.syntax.errors import format_location
from jobdsl.syntax.parser import get_private_cache_directory
from jobdsl.values import Value
from jobdsl.values.context import get_context

MachineCode = Callable[[int], None]

_lock = threading.Lock()


class JitFunction:
    """A callable that replaces the interpreted body of a `@jit` function."""

    def __init__(self, function: ScriptFunction, interpreted: Callable[..., Value]) -> None:
        self.function = function
        self.interpreted = interpreted
        self.has_mutable = any(parameter.mutable for parameter in function.parameters)
        self.variants: dict[tuple[int, ...], tuple[MachineCode, list[CallbackSite]] | None] = {}
        self.generation = Link.generation
        self.logged_warnings: set[str] = set()

    def __call__(self, *args: Value) -> Value:
        if len(args) < self.function.parameter_count:
            args = tuple(self.function.bind(args, {}))
        if self.generation != Link.generation:  # a callee may have been redefined
            self.variants = {}
            self.generation = Link.generation
        tags = () if self.function.gaps else tuple(map(get_tag, args))
        if tags not in self.variants:
            self.variants[tags] = self._compile_variant(tags)
        if not (variant := self.variants[tags]):
            return self.interpreted(*args)
        code, sites = variant
        bridge = InterpreterBridge(sites, args)
        try:
            return bridge.run(code)
        finally:
            if self.has_mutable:
                runtime.save_mutable_parameters(*args)
            if site := bridge.find_slow_site():
                self.variants[tags] = None
                self._warn_once(NotCompilable("a value that is neither a number nor a time", site.span))

    def _compile_variant(self, tags: tuple[int, ...]) -> tuple[MachineCode, list[CallbackSite]] | None:
        span = self.function.definition.span
        try:
            if self.function.gaps:
                raise NotCompilable("isNothing", span)
            translation = Translation(self.function, tags)
            if not translation.has_loop_or_recursion:  # without a loop, the call overhead exceeds the gain
                return None
            with _lock:
                return _compile_source(translation.source, cache=not translation.is_recursive), translation.sites
        except NotCompilable as error:
            self._warn_once(error)
        except NumbaError, SyntaxError, RecursionError:
            self._warn_once(NotCompilable("a function of this structure or size", span))
        return None

    def _warn_once(self, error: NotCompilable) -> None:
        location = format_location(error.span)
        warning = f"{location}: @jit cannot compile {error.construct}, so {self.function.name} is interpreted."
        if warning not in self.logged_warnings:
            self.logged_warnings.add(warning)
            get_context().log(warning)


@functools.lru_cache(maxsize=256)
def _compile_source(source: str, cache: bool) -> MachineCode:
    """Compile `source` and return its entry point. If `cache` is true, use Numba's disk cache.

    That cache requires a source file, and is unsound for recursive functions.
    """
    path = _save_source(source) if cache else None
    namespace: dict[str, Any] = (
        vars(native_bridge)
        | vars(scalars)
        | vars(vectors)
        | BUILTINS
        | {"nan": math.nan, "recursive": _make_recursive_decorator}
    )
    namespace["inlined"] = register_jitable(error_model="numpy", forceinline=True)
    exec(compile(source, path or "<jit>", "exec"), namespace)
    return jit_compile(namespace["entry"], cache=bool(path)).compile((numba.int64,))


def _make_recursive_decorator(parameter_count: int) -> Callable[[Callable[..., object]], object]:
    def decorate(function: Callable[..., object]) -> object:
        signature = native_bridge.TAGGED(native_bridge.CALL, *[native_bridge.TAGGED] * parameter_count)
        dispatcher = function.__globals__[function.__name__] = jit_compile(function, cache=False)
        dispatcher.compile(signature)
        dispatcher.disable_compile()
        return dispatcher

    return decorate


def _save_source(source: str) -> Path | None:
    """Write `source` to the cache directory and return its path, or None if that fails.

    Numba detects changes only in a function's own file, so the file name also hashes the operation modules.
    """
    if not (directory := get_private_cache_directory()):
        return None
    operations = b"".join(
        Path(module.__file__ or "").read_bytes() for module in (layout, native_bridge, scalars, vectors)
    )
    path = directory / "jit" / f"f{hashlib.sha256(operations + source.encode()).hexdigest()[:32]}.py"
    try:
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_durably(path, source.encode())
    except OSError:
        return None
    return path
