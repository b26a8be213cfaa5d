"""A second hard link to each ledger, so that the outcomes of runs survive the removal of `runtime/`.

It is skipped on a file system without hard links.
"""

import contextlib
from pathlib import Path

from jobdsl.home import Home


def link_ledger(home: Home, path: Path) -> None:
    """Create the second link to the ledger at `path`."""
    with contextlib.suppress(OSError):
        _get_link_directory(home).mkdir(exist_ok=True)
        (_get_link_directory(home) / path.name).hardlink_to(path)


def unlink_ledger(home: Home, path: Path) -> None:
    """Delete the second link to the ledger at `path`."""
    (_get_link_directory(home) / path.name).unlink(missing_ok=True)


def list_ledgers(home: Home) -> list[Path]:
    """Return the paths of the ledgers of `home`, after restoring those that were removed from `runtime/`."""
    for link in _get_link_directory(home).glob("*.ledger"):
        if not (path := home.runtime / link.name).exists():
            path.hardlink_to(link)
    return list(home.runtime.glob("*.ledger"))


def _get_link_directory(home: Home) -> Path:
    return home.path / "ledgers"
