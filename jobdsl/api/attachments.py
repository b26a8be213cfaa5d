"""The files that a run keeps. They are the members of its `.attachments` file, an uncompressed ZIP archive.

The archive's comment is the number of the attempt that wrote it, so that a retry does not inherit files.
"""

import os
import shutil
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from jobdsl.errors import Error, NotFound, suggest_name
from jobdsl.home import Home
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Run

MAX_TOTAL_BYTES = 100 * 10**6
MAX_FILE_COUNT = 100


def attach_file(home: Home, task: Task, path: Path) -> None:
    """Copy the file `path` into the archive of `task`, replacing a member of the same name."""
    import filelock

    if task.role != "body":
        raise Error("Only a job's body can attach a file: its callback runs after the run has ended.")
    if not path.is_file():
        raise Error(f"Cannot attach {path.absolute()}: it is not a file. Pack a directory with shutil.make_archive.")
    name = "".join(character if character.isprintable() and character != "\\" else "_" for character in path.name)
    archive_path = Path(home.get_run_file(task.id, ".attachments"))
    draft_path = Path(home.get_run_file(task.id, ".attachments-draft"))
    try:
        # A run may attach from several threads or processes.
        with filelock.FileLock(home.runtime / "attachments.lock"), _open_archive(archive_path, task.attempt) as old:
            retained = [member for member in (old.infolist() if old else []) if member.filename != name]
            total_bytes = path.stat().st_size + sum(member.file_size for member in retained)
            if total_bytes > MAX_TOTAL_BYTES or len(retained) >= MAX_FILE_COUNT:
                raise Error(
                    f"Cannot attach {name}: the run would have {len(retained) + 1} files of {total_bytes:,} bytes, "
                    f"and the limit is {MAX_FILE_COUNT} files of {MAX_TOTAL_BYTES // 10**6} MB in total."
                )
            with draft_path.open("wb") as draft:
                with zipfile.ZipFile(draft, "w", strict_timestamps=False) as new:
                    new.comment = str(task.attempt).encode()
                    for member in retained:
                        assert old
                        with old.open(member) as source, new.open(member.filename, "w") as destination:
                            shutil.copyfileobj(source, destination)
                    new.write(path, name)
                draft.flush()
                os.fsync(draft.fileno())
            draft_path.replace(archive_path)
    except OSError as error:
        draft_path.unlink(missing_ok=True)
        raise Error(f"Cannot attach {path.absolute()}: {error.strerror}.") from error


def list_attachments(home: Home, run: Run) -> dict[str, int]:
    """Return the size in bytes of each file of `run`, by name. `run` must come from the host, which authorizes it."""
    with _open_archive(home.get_run_file(run.id, ".attachments"), run.attempt) as archive:
        return {member.filename: member.file_size for member in archive.infolist()} if archive else {}


def read_attachment(home: Home, run: Run, name: str) -> bytes:
    """Return the content of the file `name` of `run`, or raise `NotFound`. `run` must come from the host."""
    with _open_archive(home.get_run_file(run.id, ".attachments"), run.attempt) as archive:
        names = archive.namelist() if archive else []
        if archive is None or name not in names:
            raise NotFound(f"The run {run.id} has no attachment '{name}'.{suggest_name(name, names)}")
        return archive.read(name)


def unpack_attachments(file: IO[bytes], attempt: int) -> dict[str, bytes]:
    """Return the content of each member of the archive `file` by name, or nothing unless `attempt` wrote it."""
    with _open_archive(file, attempt) as archive:
        return {name: archive.read(name) for name in archive.namelist()} if archive else {}


@contextmanager
def _open_archive(file: str | Path | IO[bytes], attempt: int) -> Iterator[zipfile.ZipFile | None]:
    """Yield the archive `file`, or None if it is missing, is still arriving from Dask, or is of another `attempt`."""
    if not zipfile.is_zipfile(file):
        yield None
        return
    with zipfile.ZipFile(file) as archive:
        yield archive if archive.comment == str(attempt).encode() else None
