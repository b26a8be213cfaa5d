"""Supervises the scheduler: after any failure it is discarded and rebuilt from disk."""

import contextlib
import logging
import time
from collections.abc import Callable

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.disk_space import DiskSpace
from jobdsl.host.listener import Listener
from jobdsl.ipc.at_fork import leak_in_child
from jobdsl.scheduling.clock import Clock
from jobdsl.scheduling.pool import Pool
from jobdsl.scheduling.quarantine import RecordFailure, describe_exception, get_record_failure
from jobdsl.scheduling.scheduler import Scheduler
from jobdsl.scheduling.store import Store
from jobdsl.scheduling.store.wal import UnusableStore

PoolFactory = Callable[[Home], dict[str, Pool]]
_REOPEN_AFTER_SECONDS = 1.0
# Failures of single records or requests, after which a step is repeated at once. This bounds the delay of its replies.
_MAX_ISOLATED_FAILURES = 10

log = logging.getLogger(__name__)


class Supervisor:
    """Owns the scheduler with its store and pools, and tracks their failures."""

    def __init__(self, home: Home, clock: Clock, make_pools: PoolFactory) -> None:
        self._home = home
        self._clock = clock
        self._make_pools = make_pools
        self._resources = contextlib.ExitStack()
        self._reopen_at = 0.0
        self._failure = ""
        self._isolated_failure_count = 0
        # Their records are quarantined by the next scheduler.
        self._record_failures: list[RecordFailure] = []
        # The store is damaged or too new for this environment, so a retry cannot succeed.
        self.is_store_unusable = False
        self.disk_space = DiskSpace(home)
        self.scheduler: Scheduler | None = None

    @property
    def error_message(self) -> str:
        """The error that keeps jobs from running, or an empty string."""
        if self.disk_space.disk_error:
            return (
                f"There is no space left in {self._home.path} ({self.disk_space.disk_error}), so no run starts. "
                "Free some space, as with `jobdsl purge`, and scheduling resumes."
            )
        return self._failure

    def open(self, listener: Listener, is_inert: bool = False, is_urgent: bool = False) -> Scheduler:
        """Return the scheduler, building it if needed and registering its pools with `listener`.

        If `is_inert`, it gets no pools, so it reads no ledger and signals no process. If `is_urgent`, the delay after a
        failure is skipped.
        """
        if self.scheduler:
            return self.scheduler
        if time.monotonic() < self._reopen_at and not is_urgent:
            raise Error(self._failure)
        store = Store(self._home.store)
        self.is_store_unusable = False
        leak_in_child(store)
        self._resources.callback(store.close)
        pools = {} if is_inert else self._make_pools(self._home)
        for pool in pools.values():
            self._resources.callback(pool.close)
            listener.register(pool.fileno())
            self._resources.callback(listener.unregister, pool.fileno())
        self.scheduler = Scheduler(self._home, store, pools, self._clock, self._record_failures)
        if self._record_failures:
            store.commit()
            self._record_failures = []
        if self._failure:
            self.scheduler.live.save_totals()  # Forces a commit, which tests whether the store works again.
        return self.scheduler

    def on_step_done(self) -> None:
        """Clear the failure if a full step has succeeded and left nothing to commit."""
        if self._failure and not self.disk_space.disk_error and self.scheduler and not self.scheduler.store.is_dirty:
            log.info("The scheduler works again.")
            self._failure = ""
        if self.scheduler:
            self._isolated_failure_count = 0

    def check_disk_space(self) -> None:
        """Check the disk, and log when it becomes full or has free space again."""
        previous_error = self.disk_space.disk_error
        self.disk_space.check_if_low()
        self.disk_space.allocate_reserve()
        if self.disk_space.disk_error and not previous_error:
            log.error("%s", self.error_message)
        elif previous_error and not self.disk_space.disk_error:
            log.info("The disk has free space again.")
            self._failure, self._reopen_at = "", 0.0

    def handle_failure(self, error: Exception, is_request_error: bool = False) -> bool:
        """Discard the scheduler after `error`, and return whether an immediate retry may succeed.

        `is_request_error` says that one request caused `error`, and will be rejected.
        """
        self.close()
        if record_failure := get_record_failure(error):
            self._record_failures.append(record_failure)
        if (record_failure or is_request_error) and self._isolated_failure_count < _MAX_ISOLATED_FAILURES:
            log.error("A record or request could not be handled.", exc_info=error)
            self._isolated_failure_count += 1
            self._reopen_at = 0.0
            return True
        if str(error) == self._failure and time.monotonic() < self._reopen_at:
            return False
        failure = str(error) if isinstance(error, Error) else f"The scheduler failed: {describe_exception(error)}"
        if failure != self._failure:
            log.error("%s", failure, exc_info=error)
        self.is_store_unusable = isinstance(error, UnusableStore)
        was_full = bool(self.disk_space.disk_error)
        self.disk_space.check()
        if self.disk_space.disk_error:
            can_retry = not was_full or self.disk_space.release_reserve()
        else:  # A first failure may be transient.
            can_retry = not self._failure and not isinstance(error, Error)
        self._failure = failure
        self._reopen_at = 0.0 if can_retry else time.monotonic() + _REOPEN_AFTER_SECONDS
        return can_retry

    def close(self) -> None:
        """Discard the scheduler, and close its store and pools."""
        self.scheduler = None
        # DuckDB writes as it closes, which fails on a full disk. Its own log then keeps the commits.
        with contextlib.suppress(Exception):
            self._resources.close()
