"""Loads the source files that a run recorded, and substitutes them for the present files in one process."""

import importlib.util
import io
import os
import sys
from collections.abc import Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import IO, Any

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.pickling.sources import register_lines, split_lines
from jobdsl.redaction import find_secrets, mask_passwords, mask_secrets
from jobdsl.scheduling.debug_target import DebugTarget
from jobdsl.scheduling.module_sources import load_source


def load_recorded_sources(home: Home, target: DebugTarget) -> dict[str, bytes]:
    """Return the content, by path, of the file and the project modules that `target.run` executed.

    Raise `Error` if one of them is no longer stored.
    """
    run = target.run
    body = target.program.body
    recorded = {path: load_source(home, digest) for path, digest in run.module_hashes.items()}
    if body.path:
        snapshot_path = Path(home.get_run_file(run.id, ".source"))
        snapshot = snapshot_path.read_bytes() if snapshot_path.exists() else None
        if body.is_notebook:
            snapshot_path = Path(home.get_run_file(run.id, ".ipynb"))
            recorded[str(body.path)] = snapshot_path.read_bytes() if snapshot_path.exists() else None
        # The snapshot has its secrets masked, so an unchanged file is preferable.
        elif snapshot is None or snapshot != _read_masked_file(home, body.path):
            recorded[str(body.path)] = snapshot
    if missing_paths := [path for path, source in recorded.items() if source is None]:
        raise Error(f"The source of {missing_paths[0]} in the run {run.public_id} was purged or never recorded.")
    return {path: source for path, source in recorded.items() if source is not None}


def _read_masked_file(home: Home, path: Path) -> bytes | None:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError, ValueError:
        return None
    return mask_secrets(mask_passwords(text), find_secrets(home.read_secrets())).encode()


def substitute_sources(sources: Mapping[str, bytes]) -> None:
    """Make imports, and reads through `Path`, return `sources` in place of the files at those paths."""
    open_path = Path.open

    def open_recorded(path: Path, mode: str = "r", *arguments: Any, **keywords: Any) -> IO[Any]:
        source = sources.get(os.path.abspath(path))  # noqa: PTH100  The recorded paths keep their symlinks.
        if source is None or mode not in ("r", "rb"):
            return open_path(path, mode, *arguments, **keywords)
        return io.BytesIO(source) if mode == "rb" else io.TextIOWrapper(io.BytesIO(source), "utf-8-sig")

    Path.open = open_recorded  # type: ignore[method-assign, assignment]
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _RecordedFinder(sources))


class _RecordedLoader(SourceFileLoader):
    """Loads a module through `Path`, and never from cached bytecode."""

    def get_code(self, fullname: str) -> CodeType:
        source = importlib.util.decode_source(Path(self.path).read_bytes())
        register_lines(self.path, split_lines(source))
        return compile(source, self.path, "exec", dont_inherit=True)


class _RecordedFinder:
    """Finds the modules among `sources`, even those whose files have since been deleted."""

    def __init__(self, sources: Mapping[str, bytes]) -> None:
        self._sources = sources

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        candidates = [
            os.path.abspath(f"{directory or '.'}/{filename}")  # noqa: PTH100
            for directory in path or sys.path
            for filename in (f"{stem}/__init__.py", f"{stem}.py")
        ]
        # An editable install has a finder of its own, and no entry in `sys.path`.
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if spec := finder.find_spec(name, path):
                candidates.append(spec.origin or "")
                break
        location = next((candidate for candidate in candidates if candidate in self._sources), None)
        if location is None:
            return None
        return importlib.util.spec_from_file_location(name, location, loader=_RecordedLoader(name, location))
