"""Function views: functions stored in the home and visible to every session and job."""

import os
from pathlib import Path
from urllib.parse import quote, unquote

from jobdsl.home import write_durably
from jobdsl.values import Function, codec
from jobdsl.values.arguments import as_function

DIRECTORY_NAME = "views"
SUFFIX = ".view"


def get_view_path(home: Path, name: str) -> Path:
    """Return the path of the view `name` in `home`, whether or not it exists."""
    return home / DIRECTORY_NAME / f"{quote(name, safe='')}{SUFFIX}"


def list_view_names(home: Path) -> list[str]:
    """Return the sorted names of the views in `home`."""
    return sorted(unquote(path.stem) for path in (home / DIRECTORY_NAME).glob(f"*{SUFFIX}"))


def find_view(home: Path, name: str) -> Function | None:
    """Load the view `name` from `home`, or return None if there is no readable one."""
    path = get_view_path(home, name)
    return as_function(codec.decode(path.read_bytes()), name) if os.access(path, os.R_OK) else None


def save_view(home: Path, name: str, function: Function) -> None:
    """Store `function` as the view `name` in `home`, replacing any existing view of that name."""
    path = get_view_path(home, name)
    serialized = codec.encode(function)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_durably(path, serialized)
