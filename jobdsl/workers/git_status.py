"""The commit and the state of the git work tree that a run uses.

`git status` takes longer than a short run, so its result is cached in the home for a few seconds. A commit, a checkout
or an edit of one of the run's own files invalidates it at once.
"""

import contextlib
import os
import re
import subprocess
import time
import zlib
from collections.abc import Iterable
from pathlib import Path

import msgspec

from jobdsl.home import Home
from jobdsl.scheduling.programs import Program

_CACHE_NANOSECONDS = 3 * 10**9
_TIMEOUT_SECONDS = 5.0
_MAX_FILE_BYTES = 8192
# It takes no lock, so it cannot make a user's own git command fail.
_STATUS_COMMAND = ("git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no")
_GIT_STATE_FILES = ("HEAD", "index", "logs/HEAD")


class GitStatus(msgspec.Struct, frozen=True):
    """`commit` is empty outside a work tree. `checked_at` is a file timestamp, in nanoseconds since 1970."""

    commit: str = ""
    is_dirty: bool = False
    checked_at: int = 0


def get_git_status(home: Home, program: Program, module_paths: Iterable[str] = ()) -> GitStatus:
    """Return the status of the work tree that contains the file of `program`, or else its working directory.

    It was checked after the last change to that file and to `module_paths`.
    """
    path = program.body.path
    root = str(path.parent) if path else program.environment.directory
    while not os.access(f"{root}/.git", os.F_OK):
        if not root:
            return GitStatus()
        root = root.rpartition("/")[0]
    cache_path = f"{home.runtime}/git-{zlib.crc32(os.fsencode(root)):08x}"
    with contextlib.suppress(OSError, msgspec.DecodeError):
        status = msgspec.json.decode(_read_small_file(cache_path), type=GitStatus)
        is_recent = 0 <= time.time_ns() - status.checked_at < _CACHE_NANOSECONDS
        if is_recent and not has_changed_since(
            status, [*map(str, filter(None, [path])), *module_paths, *_list_state_files(root)]
        ):
            return status
    try:
        # File timestamps lag behind the clock, so the time of the check is taken from a file too.
        (temp_path := Path(f"{cache_path}.{os.getpid()}")).touch()
        status = _run_git_status(root or "/", temp_path.stat().st_mtime_ns)
        temp_path.write_bytes(msgspec.json.encode(status))
        temp_path.replace(cache_path)
    except OSError:
        return GitStatus()
    return status


def has_changed_since(status: GitStatus, paths: Iterable[str]) -> bool:
    """Return whether any existing file of `paths` may have changed after `status` was checked."""
    for path in paths:
        with contextlib.suppress(OSError):
            if os.stat(path).st_ctime_ns >= status.checked_at:  # noqa: PTH116  This runs for every short run.
                return True
    return False


def _list_state_files(root: str) -> list[str]:
    git_directory = f"{root}/.git"
    # In a linked work tree or a submodule, it is a file that names the directory.
    if not os.access(f"{git_directory}/HEAD", os.F_OK):
        target = os.fsdecode(_read_small_file(git_directory)).removeprefix("gitdir:").strip()
        git_directory = os.path.join(root, target)  # noqa: PTH118
    return [f"{git_directory}/{name}" for name in _GIT_STATE_FILES]


def _read_small_file(path: str) -> bytes:
    """Return the start of the file `path`. `Path` and file objects would cost a tenth of a short run."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        return os.read(descriptor, _MAX_FILE_BYTES)
    finally:
        os.close(descriptor)


def _run_git_status(root: str, checked_at: int) -> GitStatus:
    """Return the status of the work tree `root`, which has no commit if git is missing, fails or times out."""
    variables = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        output = subprocess.run(
            _STATUS_COMMAND,
            cwd=root,
            env=variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TIMEOUT_SECONDS,
            check=True,
        ).stdout
    except OSError, subprocess.SubprocessError:
        output = b""
    commit = re.search(rb"^# branch\.oid ([0-9a-f]+)$", output, re.MULTILINE)
    if commit is None:
        return GitStatus(checked_at=checked_at)
    return GitStatus(commit[1].decode(), any(not line.startswith(b"#") for line in output.splitlines()), checked_at)
