"""Selects the files to send with a run. They are read on the host's machine when the run is granted.

Nothing is unpickled or parsed to find them. A source file is sent if it is in the job's directory or on its author's
path, and its name is a token of the job or of another file that is sent. That finds every import, `use` and `run` with
a literal target. A package is sent with all its sources. Installed packages are not sent: the worker has its own.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.programs import Program
from jobdsl.serialization import is_pickled

MAX_BYTES = 64 * 2**20
_HOME_FILE_SUFFIXES = {"modules": ".dos", "views": ".view", "holidays": ".txt"}

_SOURCE_SUFFIXES = (".py", ".dos")
INSTALLED_PATH_PATTERN = re.compile(r"/(site|dist)-packages(/|$)|/lib(64)?/python\d")
_IDENTIFIER = re.compile(r"\w+")
_FILE_NAME = re.compile(r"(?<![\w-])[\w-]+\.(?:py|dos|ipynb)\b")
# In a notebook's JSON, "import helper\nimport other" must not produce the token "nimport".
_ESCAPE = re.compile(r"\\[nrt]")


class FileVersion(NamedTuple):
    """Identifies one version of a file, by its change time and size."""

    path: Path
    changed_at_ns: int
    size: int

    @classmethod
    def from_path(cls, path: Path) -> FileVersion:
        """Return the current version of `path`."""
        status = path.stat()
        return cls(path, status.st_ctime_ns, status.st_size)


FileVersions = dict[str, FileVersion]


def collect_run_files(program: Program, tasks: list[Task]) -> dict[bytes, bytes]:
    """Return the contents, by path, of the files that `tasks` of `program` may use."""
    body, environment = program.body, program.environment
    directories = {Path(entry) for entry in environment.path if not INSTALLED_PATH_PATTERN.search(entry)} | {
        Path(environment.directory)
    }
    values = [value for task in tasks for value in (*task.arguments, *(p.packed for p in task.parameters.values()))]
    tokens = set(_extract_body_tokens(body.code)).union(
        *(_extract_tokens(value) for value in values if is_pickled(value))
    )
    tokens |= _extract_body_tokens(program.check.code) if program.check else frozenset()
    required_paths: set[Path] = set()
    if (path := body.path) and path.is_file():
        # The names of the file's parent directories are not references to modules.
        tokens -= _extract_tokens(body.code)
        directories.add(path.parent)
        required_paths = {path}
    selected: dict[Path, FileVersion] = {}
    while True:
        for path in required_paths - selected.keys():
            selected[path] = FileVersion.from_path(path)
            _check_size(selected.values())
            tokens |= _extract_file_tokens(selected[path])
        referenced = {entry for directory in directories for entry in _find_referenced_paths(directory, tokens)}
        subdirectories = {entry for entry in referenced if entry.is_dir()}
        packages = {directory for directory in subdirectories if (directory / "__init__.py").is_file()}
        required_paths = (referenced - subdirectories).union(
            *(_iter_source_files(package, _SOURCE_SUFFIXES) for package in packages)
        )
        if required_paths <= selected.keys() and subdirectories - packages <= directories:
            return {bytes(path): path.read_bytes() for path in sorted(selected)}
        directories |= subdirectories - packages


def list_home_files(home: Home) -> FileVersions:
    """Return the versions of the modules, views and holidays of `home`, by relative path. `env` is excluded."""
    directories = {name: home.path / name for name in _HOME_FILE_SUFFIXES} | {"modules": home.modules}
    return {
        f"{name}/{path.relative_to(directory)}": FileVersion.from_path(path)
        for name, directory in directories.items()
        for path in _iter_source_files(directory, (_HOME_FILE_SUFFIXES[name],))
    }


def read_home_files(versions: FileVersions) -> dict[bytes, bytes]:
    """Return the contents of `versions`, by path relative to the proxy home."""
    _check_size(versions.values())
    return {os.fsencode(name): version.path.read_bytes() for name, version in versions.items()}


def mark_data_location(home: Home, name: str) -> str:
    """Return the location of the stored tables.

    A directory gets a marker file for `name`, by which a worker verifies that it sees the same directory.
    """
    data = home.data
    if "://" not in data and not (marker := get_data_marker_path(data, name)).exists():
        # A job that needs the tables reports that they are unreachable.
        with contextlib.suppress(OSError):
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
    return data


def get_data_marker_path(data: str, name: str) -> Path:
    """Return the path of the marker file of the home `name` in the table directory `data`."""
    return Path(data, f".{name}")


def apply_author_settings(home: Home, program: Program) -> Home:
    """Return `home` with the settings that the variables of the author of `program` select, not the host's."""
    author_home = Home(home.path)
    author_home.settings = home.load_settings(dict(program.environment.variables))
    return author_home


def _check_size(versions: Iterable[FileVersion]) -> None:
    versions = list(versions)
    if sum(version.size for version in versions) > MAX_BYTES:
        largest = max(versions, key=lambda version: version.size).path
        raise Error(
            f"they are over the limit of {MAX_BYTES // 2**20} MB, and the largest is {largest}. "
            "Install large packages on the workers, and clear a notebook's outputs."
        )


def _extract_tokens(content: bytes) -> frozenset[str]:
    text = _ESCAPE.sub(" ", content.decode(errors="replace"))
    return frozenset([*_IDENTIFIER.findall(text), *_FILE_NAME.findall(text)])


_extract_body_tokens = lru_cache(maxsize=16)(_extract_tokens)


@lru_cache(maxsize=4096)
def _extract_file_tokens(version: FileVersion) -> frozenset[str]:
    return _extract_tokens(version.path.read_bytes())


def _find_referenced_paths(directory: Path, tokens: set[str]) -> list[Path]:
    try:
        entries = _index_directory(FileVersion.from_path(directory))
    except OSError:
        return []  # Python also skips such an entry of `sys.path`.
    return [path for token in entries.keys() & tokens for path in entries[token]]


@lru_cache(maxsize=256)
def _index_directory(directory: FileVersion) -> dict[str, list[Path]]:
    """Return the entries of `directory`, keyed by the tokens that can refer to them."""
    entries: dict[str, list[Path]] = {}
    for path in directory.path.iterdir():
        if path.suffix in (*_SOURCE_SUFFIXES, ".ipynb") and path.is_file():
            names = [path.name, path.stem] if path.suffix in _SOURCE_SUFFIXES else [path.name]
        else:
            # A symbolic link could form a cycle, and the worker has its own jobdsl.
            is_package = os.access(path / "__init__.py", os.R_OK)
            is_searchable = is_package or (not path.is_symlink() and os.access(f"{path}/", os.R_OK | os.X_OK))
            names = (
                [path.name]
                if is_searchable and path.name != "jobdsl" and not INSTALLED_PATH_PATTERN.search(str(path))
                else []
            )
        for name in names:
            entries.setdefault(name, []).append(path)
    return entries


def _iter_source_files(root: Path, suffixes: tuple[str, ...]) -> Iterator[Path]:
    for directory, subdirectories, names in os.walk(root):
        subdirectories[:] = [name for name in subdirectories if not name.startswith((".", "__pycache__"))]
        yield from (path for name in names if name.endswith(suffixes) and (path := Path(directory, name)).is_file())
