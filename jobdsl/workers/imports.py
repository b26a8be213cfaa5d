"""Tracks a process's imports: their versions, changes to their files, and user modules that shadow them."""

import contextlib
import functools
import itertools
import os
import platform
import sys
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import PathFinder, all_suffixes
from pathlib import Path

_SOURCE_CHECK_INTERVAL_SECONDS = 1.0


class PackageVersions:
    """The versions of the imported packages, which are stored with each run."""

    def __init__(self) -> None:
        self.versions = {"python": platform.python_version()}
        # Whether an installed library has been imported since this was last set to False.
        self.has_new_library = False
        self._newest_module = ""

    def update(self) -> dict[str, str]:
        """Record newly imported packages, and return all versions.

        Older modules are skipped, because accessing one in a forked process copies its memory page.
        """
        if next(reversed(sys.modules)) == self._newest_module:
            return self.versions
        try:
            names = list(itertools.takewhile(self._newest_module.__ne__, reversed(sys.modules)))
        except RuntimeError:  # Another thread is importing.
            names = list(sys.modules)[::-1]
        self._newest_module = names[0]
        for name in names:
            if name.isidentifier() and name not in sys.stdlib_module_names:
                members = getattr(sys.modules.get(name), "__dict__", {})
                self.has_new_library |= "-packages/" in str(members.get("__file__"))
                if name[0] != "_" and isinstance(version := members.get("__version__"), str):
                    self.versions[name] = version
        return self.versions


class FileWatcher:
    """Detects a change to the installed packages, to jobdsl's source files, or to any other watched file."""

    def __init__(self) -> None:
        self._signatures: dict[str, object] = {}
        # Installed packages are too many to check individually, but a change to any of them changes their directory.
        self.watch(entry for entry in sys.path if entry.endswith("-packages"))
        # An editable installation is modified in place.
        source_paths = (
            getattr(module, "__file__", "") for name, module in sys.modules.items() if name.startswith("jobdsl")
        )
        self._source_signatures = {path: _get_file_signature(path) for path in source_paths if path}
        self._sources_checked_at = time.monotonic()

    def watch(self, paths: Iterable[str | Path]) -> None:
        """Record the current state of `paths`, which need not exist."""
        for path in map(str, paths):
            self._signatures.setdefault(path, _get_file_signature(path))

    def has_changes(self) -> bool:
        """Return whether any watched file has changed."""
        signatures = self._signatures
        if (now := time.monotonic()) > self._sources_checked_at + _SOURCE_CHECK_INTERVAL_SECONDS:
            self._sources_checked_at = now
            signatures = signatures | self._source_signatures
        return any(_get_file_signature(path) != signature for path, signature in signatures.items())


def list_modules(directories: Iterable[str]) -> frozenset[str]:
    """Return the names of the modules and packages that are currently in `directories`."""
    return frozenset().union(*(_scan_modules(directory, _get_file_signature(directory)) for directory in directories))


def find_shadowed_modules(names: Iterable[str], path: list[str]) -> list[str]:
    """Return the imported modules in `names` that another file on `path` shadows, as a user's `secrets.py` does."""
    shadowed = []
    for name in names:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.has_location and name != "jobdsl":
            user_spec = PathFinder.find_spec(name, path)
            if user_spec and user_spec.origin and user_spec.origin != spec.origin:
                shadowed.append(name)
    return shadowed


def unload_modules(names: Iterable[str]) -> None:
    """Remove the packages in `names` from `sys.modules`. Existing references to them stay valid."""
    if packages := set(names):
        for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
            del sys.modules[name]


@contextlib.contextmanager
def block_import(name: str) -> Iterator[None]:
    """Make importing `name` raise ImportError within the block, unless it is already imported."""
    is_blocked = sys.modules.setdefault(name, None) is None  # type: ignore[arg-type]
    try:
        yield
    finally:
        if is_blocked:
            del sys.modules[name]


@functools.lru_cache(maxsize=64)
def _scan_modules(directory: str, signature: object) -> frozenset[str]:
    try:
        with os.scandir(directory) as entries:
            suffixes = tuple(all_suffixes())
            return frozenset(
                entry.name.partition(".")[0]
                for entry in entries
                if entry.name.endswith(suffixes) or (entry.is_dir() and os.access(Path(entry, "__init__.py"), os.F_OK))
            )
    except OSError:
        return frozenset()


def _get_file_signature(path: str) -> object:
    try:
        status = os.stat(path)  # noqa: PTH116  This runs before every batch.
    except OSError:
        return None
    return status.st_ctime_ns, status.st_size, status.st_ino
