"""The checks that a standby makes while it waits for the host's lock."""

import contextlib
import os
import threading
from collections.abc import Iterator

from jobdsl.home import Home
from jobdsl.host.lock import Lock, open_host_lock
from jobdsl.host.standby import Standby, is_holder_stopped, kill_background_holder

_CHECK_INTERVAL_SECONDS = 1.0
_MAX_STOPPED_CHECKS = 4


@contextlib.contextmanager
def watch_host(home: Home, standby_lock: Lock) -> Iterator[None]:
    """Kill a background host of `home` that stays stopped during the block. A user's own program is never killed.

    Exit the process if the file of `standby_lock` was removed, and the host has started another standby.
    """
    has_exited = threading.Event()
    thread = threading.Thread(
        target=_check_host, args=[home, standby_lock, has_exited], name="jobdsl watchdog", daemon=True
    )
    thread.start()
    try:
        yield
    finally:
        has_exited.set()
        thread.join()


def _check_host(home: Home, standby_lock: Lock, has_exited: threading.Event) -> None:
    stopped_check_count = 0
    while not has_exited.wait(_CHECK_INTERVAL_SECONDS):
        if not standby_lock.is_still_linked and Standby(home).is_ready():
            os._exit(0)  # The main thread is blocked in `flock`, and has no state to lose.
        with contextlib.suppress(OSError), contextlib.closing(open_host_lock(home)) as lock:
            stopped_check_count = stopped_check_count + 1 if is_holder_stopped(lock.read_holder()) else 0
            if stopped_check_count >= _MAX_STOPPED_CHECKS:
                kill_background_holder(lock)
