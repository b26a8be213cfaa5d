"""The detached process that waits on the home's lock, and takes over however the host ends."""

import contextlib
import logging
import os
import time

# Imported eagerly: a host needs it to hand over, even while its environment is being rebuilt.
import psutil

from jobdsl.home import Home
from jobdsl.host.lock import Holder, Lock
from jobdsl.host.upgrades import build_serve_command
from jobdsl.ipc.daemonize import spawn_detached
from jobdsl.ipc.protocol import PROTOCOL

# Holds the descriptor through which a standby inherits its lock, so that no second one is started meanwhile.
_LOCK_VARIABLE = "JOBDSL_STANDBY_LOCK"
_EXIT_TIMEOUT_SECONDS = 5.0
_VERIFY_TIMEOUT_SECONDS = 0.1
_MAX_IMMEDIATE_STARTS = 3
_RETRY_SECONDS = 15.0

log = logging.getLogger(__name__)


def open_standby_lock(home: Home, inherit: bool = False) -> Lock:
    """Open the lock that the standby of `home` holds while it waits. With `inherit`, use the inherited descriptor."""
    descriptor = os.environ.pop(_LOCK_VARIABLE, None) if inherit else None
    return Lock(home.runtime / "standby.lock", int(descriptor) if descriptor else None)


class Standby:
    """The host's handle on its standby process."""

    def __init__(self, home: Home) -> None:
        self._home = home
        # Start attempts since a standby was last seen ready.
        self._start_count = 0
        self._started_at = 0.0

    def get_pid(self) -> int | None:
        """Return the standby's process ID, or None if there is no standby."""
        holder = self._read_holder()
        return holder.pid if holder else None

    def is_ready(self) -> bool:
        """Return whether the standby has finished its imports and can take the lock immediately."""
        holder = self._read_holder()
        return bool(holder and holder.protocol) and not is_holder_stopped(holder)

    def is_stopped(self) -> bool:
        """Return whether a signal has stopped the standby, which then cannot take over."""
        return is_holder_stopped(self._read_holder())

    @property
    def error_message(self) -> str:
        """The error to report if several consecutive standbys died during startup, otherwise empty."""
        if self._start_count <= _MAX_IMMEDIATE_STARTS:
            return ""
        return f"The background process cannot start, so jobs end with this host. See {self._home.log_file}."

    def ensure(self, force: bool = False) -> None:
        """Start a standby if there is none. After repeated startup failures, back off unless `force`."""
        if holder := self._read_holder():
            if holder.protocol >= PROTOCOL:
                self._start_count = 0
            return
        if self.error_message and not force and time.monotonic() < self._started_at + _RETRY_SECONDS:
            return
        with contextlib.closing(open_standby_lock(self._home)) as lock:
            if lock.acquire(sign=False):
                self._start_count += 1
                self._started_at = time.monotonic()
                self._start(lock)

    def dismiss(self) -> None:
        """Kill the standby. Only the host may call this: while it holds the lock, a standby has no state to lose.

        A standby that cannot be verified, such as one on another machine, is left. It exits when it finds no work.
        """
        deadline = time.monotonic() + _VERIFY_TIMEOUT_SECONDS
        with contextlib.closing(open_standby_lock(self._home)) as lock:
            while lock.is_held() and time.monotonic() < deadline:
                if kill_background_holder(lock):
                    deadline = time.monotonic() + _EXIT_TIMEOUT_SECONDS
                    while lock.is_held() and time.monotonic() < deadline:
                        time.sleep(0.002)
                    return
                time.sleep(0.005)

    def _start(self, lock: Lock) -> None:
        command = build_serve_command(self._home, "--until-idle")
        variables = os.environ | {_LOCK_VARIABLE: str(lock.fileno())}
        lock.record_holder(0)
        with self._home.log_file.open("ab") as output:
            pid = spawn_detached(command, output=output, env=variables, pass_fds=[lock.fileno()])
        lock.write_pid(pid)
        log.info("Started a standby, process %d.", pid)

    def _read_holder(self) -> Holder | None:
        with contextlib.suppress(OSError), contextlib.closing(open_standby_lock(self._home)) as lock:
            return lock.read_holder() if lock.is_held() else None
        return None


def is_holder_stopped(holder: Holder | None) -> bool:
    """Return whether `holder` is a local process that a signal has stopped."""
    if holder and holder.pid and not holder.is_remote:
        with contextlib.suppress(psutil.Error):
            return bool(psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)
    return False


def kill_background_holder(lock: Lock) -> bool:
    """Kill the holder of `lock` if it is a standby or a background host, and return whether it was."""
    with contextlib.suppress(psutil.Error):
        # A host that was once the standby still has its ID in the file, and has just opened it.
        if (
            (process := lock.find_verified_holder())
            and process.pid != os.getpid()
            and "--until-idle" in process.cmdline()
        ):
            process.kill()
            return True
    return False
