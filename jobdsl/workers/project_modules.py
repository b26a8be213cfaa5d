"""Detects the import of a project module: one that is not part of Python, of an installed package or of jobdsl."""

import os
from collections.abc import Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from typing import Any

from jobdsl.api import execution as executions

_INSTALLED_PREFIXES = (f"{Path(os.__file__).parent}/", f"{Path(__file__).parents[1]}/")
_INSTALLED_PARTS = ("/site-packages/", "/dist-packages/", "/jobdsl_kernel/")
_get_path_stats = SourceFileLoader.path_stats


def install_import_hook() -> None:
    """Record the source of each project module when it is imported, so that a later edit is not attributed to the run.

    The loader calls `path_stats` once for each source file. Unlike a finder, it is in no traceback of the module.
    """
    SourceFileLoader.path_stats = _record_and_get_path_stats  # type: ignore[method-assign, assignment]


def record_if_project_module(path: str) -> None:
    """Record the module at `path` as an input of the current run, unless it is installed."""
    is_installed = path.startswith(_INSTALLED_PREFIXES) or any(part in path for part in _INSTALLED_PARTS)
    if executions.current and not is_installed:
        executions.current.inputs.record_module(path)


def _record_and_get_path_stats(loader: SourceFileLoader, path: str) -> Mapping[str, Any]:
    record_if_project_module(os.fspath(path))
    return _get_path_stats(loader, path)
