"""The rewrites of stored tables that the host has yet to apply, one file each in `rewrites/`.

A writer posts each as it commits, so that neither a killed run nor an interactive session, which may never contact a
host, leaves a stale result unmarked. Applying one twice changes nothing.
"""

import contextlib
import os
import time
from pathlib import Path

import msgspec

from jobdsl.home import Home, write_durably
from jobdsl.scheduling.records import TableUse

_SUFFIX = ".json"


class PostedRewrite(msgspec.Struct):
    """The commit `use`, made by the run `run_number`, or by an interactive session if that is 0."""

    use: TableUse
    run_number: int = 0


def post_rewrite(home: Home, use: TableUse, run_number: int = 0) -> None:
    """Post `use` if it is a rewrite and `home` has a store, without which no run can be stale."""
    if use.access == "rewrite" and home.store.exists():
        # The commit has succeeded, so an error here would make the caller repeat it.
        with contextlib.suppress(OSError):
            _get_directory(home).mkdir(exist_ok=True)
            path = _get_directory(home) / f"{time.time_ns()}-{os.urandom(4).hex()}{_SUFFIX}"
            write_durably(path, msgspec.json.encode(PostedRewrite(use, run_number)))


def list_posted_paths(home: Home) -> list[Path]:
    """Return the files of the rewrites posted in `home`, oldest first."""
    try:
        names = os.listdir(_get_directory(home))  # noqa: PTH208  This runs on every tick.
    except OSError:
        return []
    return [_get_directory(home) / name for name in sorted(names) if name.endswith(_SUFFIX)]


def read_posted_rewrite(path: Path) -> PostedRewrite | None:
    """Return the rewrite in the file `path`, or None if it is damaged."""
    try:
        return msgspec.json.decode(path.read_bytes(), type=PostedRewrite)
    except OSError, msgspec.DecodeError:
        return None


def _get_directory(home: Home) -> Path:
    return home.path / "rewrites"
