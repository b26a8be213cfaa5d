"""Keeps a pause from freezing one of a run's processes inside a table write, where it would block other writers.

Each writing process holds the run's lock file shared, and the run holds it exclusively before it counts as paused.
"""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from jobdsl.home import Home

# One item for each active `delay_pause` block in this process. A nested block must not wait for a pause to end.
_open_sections: list[None] = []


def get_pause_flag_path(home: Home, run_number: int) -> Path:
    """Return the path of the file whose existence requests a pause of run `run_number`."""
    return home.runtime / f"run.pause{run_number}"


def get_pause_lock_path(home: Home, run_number: int) -> Path:
    """Return the path of the write lock of run `run_number`."""
    return home.runtime / f"run.writing{run_number}"


@contextlib.contextmanager
def delay_pause(home: Home, token: str) -> Iterator[None]:
    """Keep the run with `token` from pausing until the block exits. For use in a process that the run started."""
    run_number = int(token.partition(":")[0])
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # The process may have outlived the run's home.
            fcntl.flock(lock := stack.enter_context(get_pause_lock_path(home, run_number).open("ab")), fcntl.LOCK_SH)
            while not _open_sections and get_pause_flag_path(home, run_number).exists():
                fcntl.flock(lock, fcntl.LOCK_UN)
                time.sleep(0.01)
                fcntl.flock(lock, fcntl.LOCK_SH)
        _open_sections.append(None)
        stack.callback(_open_sections.pop)
        yield
