"""Writing a run's files. It uses raw descriptors, because file objects would cost a tenth of a short run."""

import os
from pathlib import Path

from jobdsl.home import Home


def write_all(descriptor: int, data: bytes) -> None:
    """Write all of `data` to `descriptor`, retrying after short writes."""
    unwritten = memoryview(data)
    while unwritten:
        unwritten = unwritten[os.write(descriptor, unwritten) :]


def open_run_file(home: Home, run_id: str, suffix: str, flags: int) -> int:
    """Open or create a file of the run `run_id`, and return its descriptor.

    The directory is recreated if it was deleted to free space.
    """
    try:
        return os.open(home.get_run_file(run_id, suffix), flags | os.O_CREAT, 0o600)
    except FileNotFoundError:
        home.run_files.mkdir(exist_ok=True)
        return os.open(home.get_run_file(run_id, suffix), flags | os.O_CREAT, 0o600)


def write_run_file(home: Home, run_id: str, suffix: str, data: bytes, sync: bool) -> None:
    """Write `data` in place to a file of the run `run_id`. With `sync`, it survives a power failure."""
    descriptor = open_run_file(home, run_id, suffix, os.O_WRONLY | os.O_TRUNC)
    try:
        write_all(descriptor, data)
        if sync:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace_run_file(home: Home, run_id: str, suffix: str, data: bytes, sync: bool) -> None:
    """Replace a file of the run `run_id` with `data` atomically, for files that are read while the run is active."""
    # The run's process and its template may each be replacing a file.
    draft_suffix = f"{suffix}-draft"
    write_run_file(home, run_id, draft_suffix, data, sync)
    os.replace(home.get_run_file(run_id, draft_suffix), home.get_run_file(run_id, suffix))  # noqa: PTH105


def save_progress(home: Home, run_id: str, line: bytes) -> None:
    """Store the current `line` of a progress bar of the run `run_id`, or remove the file if `line` is empty."""
    if line:
        replace_run_file(home, run_id, ".progress", line, sync=False)
    else:
        Path(home.get_run_file(run_id, ".progress")).unlink(missing_ok=True)
