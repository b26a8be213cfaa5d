"""Diagnosing an unresponsive host, so that a command fails fast with the cause."""

import contextlib
import time

from jobdsl.errors import Error, Timeout
from jobdsl.home import Home
from jobdsl.host.lock import Holder, open_host_lock

# A host binds its socket as soon as it has the lock. One in another container has a different hostname but can still be
# reachable, so it gets a grace period too.
_BIND_GRACE_SECONDS = 2.0
_REMOTE_BIND_GRACE_SECONDS = 0.5


class HealthCheck:
    """Monitors one call. Only a host that stays unreachable or suspended is reported, as both also occur briefly."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._unreachable: tuple[Holder | None, float] | None = None
        self._was_suspended = False

    def on_connection_refused(self) -> bool:
        """Return whether the lock is held after a refused connection. Raise `Error` if its holder is unreachable."""
        try:
            lock = open_host_lock(self._home)
        except OSError:
            return False
        with contextlib.closing(lock):
            if not lock.is_held():
                self._unreachable = None
                return False
            holder = lock.read_holder()
            now = time.monotonic()
            if self._unreachable is None or self._unreachable[0] != holder:
                self._unreachable = holder, now
            grace_seconds = _REMOTE_BIND_GRACE_SECONDS if holder and holder.is_remote else _BIND_GRACE_SECONDS
            if now < self._unreachable[1] + grace_seconds:
                return True
            if lock.find_verified_holder():
                self._unreachable = None
                self.on_no_response()
                return True
            if holder is None and not (self._home.runtime / "host.holder").exists():
                raise Error(
                    f"Files in {self._home.runtime} were removed, and the host has not restored them. "
                    "Resume or end the program that hosts the home."
                )
        process_label = f"process {holder.pid}" if holder else "a process"
        machine_label = f"the machine {holder.machine}" if holder and holder.is_remote else "another machine"
        raise Error(
            f"The home {self._home.path} is hosted by {process_label} on {machine_label}, which cannot be reached "
            "from this one. Work there, or run `jobdsl stop` there, or give this machine a home of its own with "
            "JOBDSL_HOME."
        )

    def on_no_response(self) -> None:
        """Raise `Error` if the host's process was suspended at both this check and the previous one."""
        import psutil

        with contextlib.suppress(OSError, psutil.Error), contextlib.closing(open_host_lock(self._home)) as lock:
            process = lock.find_verified_holder()
            was_suspended = self._was_suspended
            self._was_suspended = bool(process and process.status() in ("stopped", "tracing-stop"))
        if self._was_suspended and was_suspended and process:
            raise Error(
                f"The host, process {process.pid}, is suspended, as by Ctrl-Z or a debugger. Resume it (`fg`, or "
                f"`kill -CONT {process.pid}`) or end it. The request may still take effect."
            )

    def make_timeout_error(self, seconds: float) -> Timeout:
        """Return the error for a call that timed out after `seconds`."""
        with contextlib.suppress(OSError), contextlib.closing(open_host_lock(self._home)) as lock:
            if lock.is_held() and (holder := lock.read_holder()):
                return Timeout(
                    f"The host, process {holder.pid}, has not responded for {seconds:.0f} s. "
                    "Interrupt or end it. The request may still take effect."
                )
        return Timeout(f"No process hosts {self._home.path}. Start one with `jobdsl start`.")
