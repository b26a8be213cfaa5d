"""A run's environment on a Dask worker: the worker's interpreter and variables, and the files sent with the run."""

import hashlib
import os
import re
import shutil
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import msgspec
from msgspec.structs import replace

from jobdsl.environment import Environment, get_path_additions
from jobdsl.home import PROXY_HOME_MARKER, UNSHARED_DATA_PREFIX, Home
from jobdsl.scheduling.pool import Ended
from jobdsl.scheduling.programs import Body, Program
from jobdsl.workers import processes
from jobdsl.workers.dask.file_transfer import INSTALLED_PATH_PATTERN, get_data_marker_path
from jobdsl.workers.dask.messages import Grant
from jobdsl.workers.git_status import GitStatus

_MAX_UNUSED_MIRRORS = 64
_UNKNOWN_NAME = re.compile(r"Unknown (table|name|column or variable) '|There is no shared table")


@dataclass(frozen=True)
class Workspace:
    """`mirror` represents the root of the author's file system. It is empty if the worker sees identical files."""

    author_environment: Environment
    mirror: str
    program: Program
    unreachable_data: str
    git_status: GitStatus

    def restore_provenance(self, outcome: Ended, proxy_home: Home) -> None:
        """Make `outcome` describe the author's files. The path of a module in `proxy_home` becomes relative to it."""
        outcome.git_commit = self.git_status.commit
        outcome.git_dirty = self.git_status.is_dirty
        outcome.module_hashes = {
            path.removeprefix(self.mirror).removeprefix(f"{proxy_home.path}/"): digest
            for path, digest in outcome.module_hashes.items()
        }

    def add_error_hint(self, error: str) -> str:
        """Return `error`, with a hint if its cause may be that the worker cannot access the stored tables."""
        if self.unreachable_data and _UNKNOWN_NAME.search(error):
            return (
                f"{error}\nIf that is a shared table: "
                f"this Dask worker cannot see the tables in {self.unreachable_data}."
            )
        return error

    def restore_author_paths(self, program: Program) -> Program:
        """Return `program`, which a remote run created, with its parent's original paths and environment.

        The new job may run on the author's machine, or much later.
        """
        directory = program.environment.directory
        is_mirrored = self.mirror and directory.startswith(self.mirror)
        directory = (
            directory.removeprefix(self.mirror) if is_mirrored or not self.mirror else self.author_environment.directory
        )

        def restore_body(body: Body) -> Body:
            if not body.path:
                return body
            code = body.code.removeprefix(os.fsencode(self.mirror))
            return replace(body, code=code, source=body.source.removeprefix(self.mirror))

        environment = replace(self.author_environment, directory=directory or "/")
        on_complete = program.on_complete and restore_body(program.on_complete)
        return replace(program, body=restore_body(program.body), environment=environment, on_complete=on_complete)


class Workspaces:
    """Stores the files that a home has sent to this worker."""

    def __init__(self, home: Home, name: str) -> None:
        self._home = home
        self._name = name
        # Ordered from least to most recently used.
        self._mirrors: dict[str, None] = {}
        self._home_files: set[Path] = set()
        (home.path / PROXY_HOME_MARKER).touch()

    def set_home_files(self, files: dict[bytes, bytes]) -> None:
        """Replace the proxy home's modules, views and holidays with `files`."""
        contents = {self._home.path / os.fsdecode(name): content for name, content in files.items()}
        for path in self._home_files - contents.keys():
            path.unlink(missing_ok=True)
        for path, content in contents.items():
            if not _has_content(path, content):
                _write_atomically(path, content)
        self._home_files = set(contents)

    def prepare(self, grant: Grant, in_use: Collection[str]) -> Workspace:
        """Return a workspace for `grant`, writing its files unless the worker has them.

        Mirrors in `in_use` are retained.
        """
        body = grant.program.body
        author_environment = grant.program.environment
        files = {os.fsdecode(path): content for path, content in grant.files.items()}
        is_shared = os.access(author_environment.directory, os.X_OK) and all(
            map(_has_content, map(Path, files), files.values(), strict=False)
        )
        mirror = "" if is_shared else self._write_mirror(grant, in_use)
        is_data_reachable = "://" in grant.data or os.access(get_data_marker_path(grant.data, self._name), os.F_OK)
        variables = {name: value for name, value in os.environ.items() if not name.startswith("JOBDSL_")}
        data = grant.data if is_data_reachable else UNSHARED_DATA_PREFIX + grant.data
        worker_environment = processes.get_process_environment(
            variables | {"JOBDSL_DATA": data, "JOBDSL_SMTP": grant.smtp}
        )
        before, after = (
            [mirror + entry for entry in part if not INSTALLED_PATH_PATTERN.search(entry)]
            for part in get_path_additions(author_environment)
        )
        environment = replace(
            worker_environment,
            directory=mirror + author_environment.directory,
            path=(*before, *worker_environment.path, *after),
        )
        if body.path and str(body.path) in files:
            body = replace(body, code=os.fsencode(mirror) + body.code)
        program = replace(grant.program, body=body, environment=environment, on_complete=None)
        return Workspace(author_environment, mirror, program, "" if is_data_reachable else grant.data, grant.git_status)

    def _write_mirror(self, grant: Grant, in_use: Collection[str]) -> str:
        """Write the files of `grant` to a directory named by their hash, so that unchanged files reuse a warm
        worker.
        """
        digest = hashlib.blake2b(msgspec.msgpack.encode(grant.files), digest_size=8).hexdigest()
        mirror = str(self._home.path / "files" / digest)
        for path, content in grant.files.items():
            if not _has_content(copy := Path(mirror + os.fsdecode(path)), content):
                _write_atomically(copy, content)
        Path(mirror + grant.program.environment.directory).mkdir(parents=True, exist_ok=True)
        self._mirrors.pop(mirror, None)
        for unused in [candidate for candidate in self._mirrors if candidate not in in_use][:-_MAX_UNUSED_MIRRORS]:
            del self._mirrors[unused]
            shutil.rmtree(unused, ignore_errors=True)
        self._mirrors[mirror] = None
        return mirror


def _has_content(path: Path, content: bytes) -> bool:
    try:
        return path.stat().st_size == len(content) and path.read_bytes() == content
    except OSError:
        return False


def _write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, since another run may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    (temp_path := path.with_name(".draft")).write_bytes(content)
    temp_path.replace(path)
