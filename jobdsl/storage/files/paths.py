"""Validation of the file names that scripts pass, and atomic file replacement."""

import contextlib
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path

from jobdsl.errors import Error, suggest_name


def parse_local_path(name: str) -> Path:
    """Return `name` as a path with ~ expanded. Raise `Error` if it is empty or a URL."""
    if not name or "\0" in name or "://" in name:
        raise Error(f"'{name}' is not the name of a local file.")
    return Path(name).expanduser()


def require_file(name: str) -> Path:
    """Return the path of the regular file `name`. Raise `Error`, suggesting a similar name, if it is missing."""
    path = parse_local_path(name)
    with translate_os_errors(path):
        if path.exists() and not path.is_file():
            raise Error(f"{path} is a {'directory' if path.is_dir() else 'pipe or a device'}, not a file.")
        if not path.exists():
            sibling_names = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
            raise Error(f"The file {path.absolute()} does not exist.{suggest_name(path.name, sibling_names)}")
    return path


@contextlib.contextmanager
def translate_os_errors(location: object) -> Iterator[None]:
    """Convert an `OSError` into an `Error` that names `location`."""
    try:
        yield
    except OSError as error:
        raise Error(f"Cannot use {location}: {error.strerror or error}.") from None


@contextlib.contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` on success, so that no job reads a partial file."""
    with translate_os_errors(path):
        if path.exists() and not path.is_file():  # a pipe or a device
            yield path
            return
        target = path.resolve()
        target.parent.mkdir(parents=True, exist_ok=True)
        temp_path = target.with_name(f".{uuid.uuid4().hex}{target.suffix}")
        try:
            yield temp_path
            if target.exists():
                shutil.copymode(target, temp_path)
            temp_path.replace(target)
        finally:
            temp_path.unlink(missing_ok=True)
