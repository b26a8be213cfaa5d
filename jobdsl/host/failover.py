"""The host's state machine, and the handover to its successor."""

import contextlib
import enum
import logging
import os
import socket
import time
from typing import Literal

from jobdsl.home import Home
from jobdsl.host import upgrades
from jobdsl.host.identity import find_original, is_recorded
from jobdsl.host.lock import HostLock
from jobdsl.host.standby import Standby
from jobdsl.version import VERSION

Role = Literal["in-process", "background", "serve"]

_CHECK_INTERVAL_SECONDS = 0.25
# Seconds for which an idle host keeps the lock. A program keeps it for as long as idle workers stay warm.
_IDLE_TIMEOUT_SECONDS: dict[Role, float] = {"background": 2.0, "in-process": 120.0, "serve": float("inf")}

log = logging.getLogger(__name__)


class HostState(enum.StrEnum):
    """The host's state, which `jobdsl status --json` shows as `state`."""

    # Starts nothing: it was opened only to read, or was stopped.
    READING = "reading"
    SCHEDULING = "scheduling"
    # Schedules until the standby is ready, and then yields the lock to it.
    HANDING_OVER = "handing over"
    # Fires slots but starts no run, because a worker would have newer code. It also yields to the standby.
    OUTDATED = "outdated"
    # Stopped, and starts only what the runs in progress need.
    DRAINING = "draining"
    # Terminal states: the loop exits. In the first, another process is about to take the lock.
    YIELDING = "making way"
    ENDED = "ended"


SCHEDULING_STATES = frozenset({HostState.SCHEDULING, HostState.HANDING_OVER, HostState.OUTDATED})
TERMINAL_STATES = frozenset({HostState.YIELDING, HostState.ENDED})


class Failover:
    """A host's state and all its transitions.

    A stop outlives the host, as the file `runtime/stopped`, until a client requests work again. While
    `original_path` is set, the home is a copy of the one at that path, and the host stays in `READING`.
    """

    def __init__(self, home: Home, lock: HostLock, role: Role, keeps_standby: bool) -> None:
        self.role = role
        self.state = HostState.READING
        self.standby = Standby(home)
        # When the scheduler was stopped, in nanoseconds, or 0 if it is not.
        self.stopped_at = 0
        self._stop_marker = home.runtime / "stopped"
        self._home = home
        self._lock = lock
        self.original_path = find_original(home)
        self.keeps_standby = keeps_standby
        self._checked_at = self._standby_checked_at = 0.0
        self._last_active_at = time.monotonic()
        with contextlib.suppress(OSError):
            self.stopped_at = self._stop_marker.stat().st_mtime_ns

    def is_after_stop(self, instant_ns: int) -> bool:
        """Return whether `instant_ns` is after the last stop. If the clock has stepped back since, every instant is."""
        return instant_ns >= self.stopped_at or time.time_ns() < self.stopped_at

    def check_adoption(self) -> bool:
        """Return whether the home was a copy and has been adopted since the last call. If so, start scheduling."""
        if not (self.original_path and is_recorded(self._home)):
            return False
        self.original_path = None
        self.wake()
        return True

    def begin(self) -> None:
        """Enter the initial state. An in-process host stays read-only until a client requests work."""
        if self.role == "background" and self.stopped_at:
            self.drain()
        elif self.role != "in-process":
            self.wake()

    def record_activity(self, now: float) -> None:
        """Reset the idle timer to `now`."""
        self._last_active_at = now

    def wake(self) -> None:
        """Start scheduling if this host is read-only or draining."""
        if self.state in (HostState.READING, HostState.DRAINING) and not self.original_path:
            self._stop_marker.unlink(missing_ok=True)
            self.stopped_at = 0
            self._enter_state(HostState.SCHEDULING, f"jobdsl {VERSION} on {socket.gethostname()}, {self.role}")

    def hand_over(self, reason: str) -> None:
        """Start a permanent handover to the standby for `reason`. The hosting program can be suspended or busy."""
        if self.state is HostState.SCHEDULING and self.role == "in-process" and self.keeps_standby:
            self._enter_state(HostState.HANDING_OVER, reason)

    def stop(self, reason: str) -> None:
        """Start draining for `reason`, and persist the stop so that the next host starts no new run either."""
        self.stopped_at = time.time_ns()
        with contextlib.suppress(OSError):
            self._stop_marker.touch()
            os.utime(self._stop_marker, ns=(self.stopped_at, self.stopped_at))
        if self.state not in TERMINAL_STATES and not self.original_path:
            self._enter_state(HostState.DRAINING, reason)

    def drain(self) -> None:
        """Serve the runs in progress of a stopped scheduler."""
        if self.state is HostState.READING and not self.original_path:
            self._enter_state(HostState.DRAINING, f"jobdsl {VERSION}, {self.role}, after a stop")

    def on_drained(self) -> None:
        """Complete a stop."""
        self._dismiss_standby()
        self._enter_state(HostState.READING if self.role == "in-process" else HostState.ENDED, "stopped")

    def yield_lock(self) -> None:
        """Yield the lock to the process that requested it."""
        self._dismiss_standby()
        self._enter_state(HostState.YIELDING, "another process requested the lock")

    def abandon_store(self) -> None:
        """End an in-process host that cannot open the store. The standby stays, as another environment may succeed."""
        if self.role == "in-process" and self.state not in TERMINAL_STATES:
            self.state = HostState.ENDED

    def shut_down(self, pending: bool, reason: str) -> None:
        """End this host, and pass the work to the standby if any is `pending`."""
        if self.state in TERMINAL_STATES:
            return
        if self.keeps_standby and self._has_work(pending):
            self._ensure_standby(force=True)
            self._enter_state(HostState.YIELDING, reason)
        elif self.state is HostState.READING:
            # A standby that a previous host started is still needed.
            self.state = HostState.ENDED
        else:
            self._dismiss_standby()
            self._enter_state(HostState.ENDED, reason)

    def update_state(self, pending: bool, now: float) -> None:
        """Keep a standby while work is `pending`, yield to it when a handover is due, and end when idle."""
        if self._has_work(pending):
            self._last_active_at = now
        if now > self._checked_at + _CHECK_INTERVAL_SECONDS and self.state not in TERMINAL_STATES:
            self._checked_at = now
            self._check_exit_conditions(pending, now - self._last_active_at)
        if now > self._standby_checked_at + _CHECK_INTERVAL_SECONDS and self.keeps_standby and self._has_work(pending):
            self._standby_checked_at = now
            self._ensure_standby()
            if self.state in (HostState.HANDING_OVER, HostState.OUTDATED) and self.standby.is_ready():
                self._enter_state(HostState.YIELDING, "the standby is ready")

    def _check_exit_conditions(self, pending: bool, idle_seconds: float) -> None:
        if not self._lock.restore():
            self._enter_state(HostState.ENDED, "the home was deleted or moved")
            return
        if self.standby.is_stopped():
            log.warning("The standby was stopped by a signal, and is replaced.")
            self._dismiss_standby()
            self._ensure_standby()
        if idle_seconds > _IDLE_TIMEOUT_SECONDS[self.role] and (self.keeps_standby or self.role == "background"):
            self.shut_down(pending, "nothing is pending")
        elif self.state is HostState.READING:
            if self.standby.is_ready():
                self.state = HostState.YIELDING
        elif self.state in (HostState.SCHEDULING, HostState.HANDING_OVER) and upgrades.is_outdated():
            if self.role == "serve":
                self.shut_down(pending, "jobdsl was upgraded")
            elif self.keeps_standby:
                self._dismiss_standby()
                self._enter_state(HostState.OUTDATED, "jobdsl was upgraded")
        elif idle_seconds > _IDLE_TIMEOUT_SECONDS["background"]:
            self._dismiss_standby()

    def _has_work(self, pending: bool) -> bool:
        return self.state is HostState.DRAINING or (pending and self.state in SCHEDULING_STATES)

    def _ensure_standby(self, force: bool = False) -> None:
        try:
            self.standby.ensure(force)
        except OSError as error:
            log.error("Cannot start a standby: %s", error)

    def _dismiss_standby(self) -> None:
        self._standby_checked_at = 0.0
        try:
            self.standby.dismiss()
        except Exception:  # A stop must end the host regardless. A surviving standby finds the stop marker on disk.
            log.exception("Cannot end the standby.")

    def _enter_state(self, state: HostState, reason: str) -> None:
        self.state = state
        log.info("The host is now %s: %s.", state, reason)
