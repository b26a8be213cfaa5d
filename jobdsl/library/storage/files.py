"""Files, directories and the shell."""

import contextlib
import itertools
import os
import re
import shutil
import weakref
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import IO, TYPE_CHECKING

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.storage.files.paths import parse_local_path, replace_atomically, require_file, translate_os_errors
from jobdsl.storage.tables.database import DFS, Database
from jobdsl.values import (
    BOOL,
    LONG,
    STRING,
    TIMESTAMP,
    Handle,
    Table,
    Value,
    Vector,
    format_scalar,
    from_python,
    is_scalar,
    to_text,
)
from jobdsl.values.arguments import make_argument_error
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    import subprocess
else:
    subprocess = import_lazily("subprocess")

_MODES = ("r", "r+", "w", "w+", "a", "a+")
_LOG_LEVELS = ("DEBUG", "INFO", "WARNING", "ERROR")


class File(Handle):
    """An open text file."""

    type_name = "HANDLE"

    def __init__(self, path: Path, mode: str) -> None:
        self.path = path
        with translate_os_errors(path):
            self.stream: IO[str] = path.open(mode, encoding="utf-8-sig" if mode == "r" else "utf-8", newline="")
        weakref.finalize(self, self.stream.close)  # scripts rarely close their files

    def to_string(self) -> str:
        return f"FILE[{self.path}]"


@contextlib.contextmanager
def _use_stream(handle: Value) -> Iterator[IO[str]]:
    if not isinstance(handle, File):
        raise make_argument_error(handle, "handle", "a file that file() opened")
    if handle.stream.closed:
        raise Error(f"The file {handle.path} is closed.")
    try:
        with translate_os_errors(f"{handle.path}, opened as '{handle.stream.mode}'"):
            yield handle.stream
    except UnicodeDecodeError:
        raise Error(f"{handle.path} is not UTF-8 text.") from None


@builtin
def file(name: str, mode: str = "r", is_little_endian: bool = True) -> File:
    """Open the text file name in mode, for readLine or writeLine."""
    if mode not in _MODES:
        raise Error(f"mode must be one of {', '.join(_MODES)}, not {mode[:20]!r}.")
    return File(require_file(name) if mode.startswith("r") else parse_local_path(name), mode)


@builtin
def close(x: Value) -> None:
    """Close the file handle X."""
    if not (isinstance(x, File) and x.stream.closed):
        with _use_stream(x) as stream:
            stream.close()


@builtin
def read_line(handle: Value) -> str | None:
    """Return the next line of the file handle, or NULL at its end."""
    with _use_stream(handle) as stream:
        line = stream.readline()
    return line.rstrip("\r\n") if line else None


@builtin
def read_lines(handle: Value, length: int = 1024) -> Vector:
    """Return up to length further lines of the file handle."""
    with _use_stream(handle) as stream:
        return Vector.from_items(STRING, [line.rstrip("\r\n") for line in itertools.islice(stream, length)])


@builtin
def write_line(handle: Value, line: str, windows_line_ending: bool = False) -> int:
    """Write line to the file handle."""
    return _write_lines(handle, [line], windows_line_ending)


@builtin
def write_lines(
    handle: Value, object: list[str], offset: int = 0, length: int | None = None, windows_line_ending: bool = False
) -> int:
    """Write the strings in object to the file handle, one per line, and return their number."""
    if offset < 0 or (length or 0) < 0:
        raise Error(f"offset and length cannot be negative, but one is {min(offset, length or 0)}.")
    return _write_lines(handle, object[offset:][:length], windows_line_ending)


def _write_lines(handle: Value, lines: list[str], windows_line_ending: bool) -> int:
    with _use_stream(handle) as stream:
        stream.write(("\r\n" if windows_line_ending else "\n").join([*lines, ""]))
        stream.flush()
    return len(lines)


@builtin
def save_text_file(content: str, filename: str, append: bool = False, last_modified: int | None = None) -> None:
    """Write the string content to the file filename."""
    path = parse_local_path(filename)
    with translate_os_errors(path):
        with (
            contextlib.nullcontext(path) if append else replace_atomically(path) as target,
            target.open("ab") as output,
        ):
            output.write(content.encode())
        if last_modified is not None:
            os.utime(path, (last_modified / 1000,) * 2)


@builtin
def exists(path: Value) -> Value:
    """Return whether path exists as a file, a directory, or a dfs:// database or table."""
    if isinstance(path, str):
        return _exists(path)
    if not (isinstance(path, Vector) and path.type.is_text):
        raise make_argument_error(path, "path", "a string or a vector of strings")
    return Vector.from_items(BOOL, map(_exists, path.data))


def _exists(name: str) -> bool:
    if name.startswith(DFS):
        database, _, table = name.rpartition("/")
        return Database(name).exists() or (len(database) > len(DFS) and Database(database).has_table(table))
    with translate_os_errors(name):
        return bool(name) and parse_local_path(name).exists()


@builtin
def files(directory: str, pattern: str = "%") -> Table:
    """List the entries of directory, sorted by name. In pattern, % matches any text and ? one character."""
    matches = re.compile(re.escape(pattern).replace("%", ".*").replace(r"\?", "."), re.I | re.S).fullmatch
    with translate_os_errors(directory):
        paths = sorted(path for path in parse_local_path(directory).iterdir() if matches(path.name))
        stat_results = [path.stat() if path.exists() else path.lstat() for path in paths]
    directory_flags = [path.is_dir() for path in paths]

    def to_timestamps(seconds: list[float]) -> Vector:
        zone = get_context().tzinfo
        return Vector.from_items(
            TIMESTAMP,
            [from_python(datetime.fromtimestamp(timestamp, zone).replace(tzinfo=None)) for timestamp in seconds],
        )

    sizes = [
        from_python(0 if is_directory else stat_result.st_size)
        for stat_result, is_directory in zip(stat_results, directory_flags, strict=True)
    ]
    return Table.from_columns(
        {
            "filename": Vector.from_items(STRING, [path.name for path in paths]),
            "isDir": Vector.from_items(BOOL, directory_flags),
            "fileSize": Vector.from_items(LONG, sizes),
            "lastAccessed": to_timestamps([stat_result.st_atime for stat_result in stat_results]),
            "lastModified": to_timestamps([stat_result.st_mtime for stat_result in stat_results]),
        }
    )


@builtin
def get_home_dir() -> str:
    """Return the directory of the jobdsl home."""
    return str(get_context().home)


@builtin
def mkdir(directory: str) -> None:
    """Create directory and any missing parents."""
    with translate_os_errors(directory):
        parse_local_path(directory).mkdir(parents=True, exist_ok=True)


@builtin
def rm(filename: str) -> None:
    """Delete the file filename."""
    with translate_os_errors(filename):
        parse_local_path(filename).unlink()


@builtin
def rmdir(dir: str, recursive: bool = False, keep_root_dir: bool = False) -> None:
    """Delete the directory dir, which must be empty unless recursive is true."""
    path = parse_local_path(dir)
    if keep_root_dir and not recursive:
        raise Error("keepRootDir needs recursive=true.")
    with translate_os_errors(path):
        for entry in path.iterdir() if recursive and not path.is_symlink() else ():
            if entry.is_dir() and not entry.is_symlink():
                shutil.rmtree(entry)
            else:
                entry.unlink()
        if not keep_root_dir:
            path.rmdir()


@builtin
def shell(cmd: str) -> int:
    """Run the shell command cmd, print its output and return its exit code."""
    with (
        translate_os_errors("the shell"),
        subprocess.Popen(
            cmd,
            shell=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child,
    ):
        try:
            for line in child.stdout or ():
                get_context().write(line.rstrip("\n"))
        except BaseException:
            child.kill()
            raise
    return child.returncode


@builtin
def write_log_level(level: int, *args: Value) -> None:
    """Write each argument to the log at level: DEBUG (0), INFO (1), WARNING (2) or ERROR (3)."""
    if not 0 <= level < len(_LOG_LEVELS):
        raise Error(f"level must be one of {', '.join(_LOG_LEVELS)}, not {level}.")
    for value in args:
        get_context().log(f"<{_LOG_LEVELS[level]}> {format_scalar(value) if is_scalar(value) else to_text(value)}")
