"""Dedicated host processes: `jobdsl serve` and the standby."""

import contextlib
import logging
import signal
import time
from pathlib import Path

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host import upgrades
from jobdsl.host.client import Client
from jobdsl.host.failover import Role
from jobdsl.host.identity import adopt_copy
from jobdsl.host.lock import HostLock, open_host_lock
from jobdsl.host.log import FORMATTER, log_to_home
from jobdsl.host.server import Host
from jobdsl.host.standby import open_standby_lock
from jobdsl.host.supervisor import PoolFactory
from jobdsl.host.watchdog import watch_host
from jobdsl.scheduling.requests import GetStatus, Stop
from jobdsl.scheduling.store import Store, repair
from jobdsl.scheduling.store.wal import LostCommits

log = logging.getLogger(__name__)


def acquire_host_lock(home: Home) -> HostLock:
    """Acquire and return the host lock of `home`, making any notebook or standby yield it.

    Raise `Error` if another `jobdsl serve` holds it.
    """
    home.create()
    lock = open_host_lock(home)
    while not lock.acquire():
        # A short-lived host may exit before it responds, and this process must then take the lock itself.
        with (
            contextlib.closing(Client(home, timeout_seconds=3.0, awaits_host=False)) as client,
            contextlib.suppress(TimeoutError),
        ):
            status = client.send(GetStatus())
            if status.role == "serve":
                raise Error(f"Process {status.pid} already serves {home.path}.")
            client.send(Stop(make_way=True))
        time.sleep(0.02)
    return lock


def serve(home: Home, make_pools: PoolFactory) -> None:
    """Host `home` until stopped."""
    logging.getLogger("jobdsl").addHandler(terminal := logging.StreamHandler())
    terminal.setFormatter(FORMATTER)
    lock = acquire_host_lock(home)
    if original_path := adopt_copy(home):
        log.warning("This home was a copy of %s, and now runs its jobs independently.", original_path)
    Store(home.store).close()  # A store that cannot be opened ends the command with the reason.
    if not _run_host(home, lock, "serve", make_pools).was_stopped and upgrades.is_outdated():
        upgrades.restart()


def repair_home(home: Home) -> Path | None:
    """Accept the loss of commits from the write-ahead log of `home`.

    Return the path of a copy of the damaged log, or None if it was missing. Raise `Error` if the store is intact.
    """
    with contextlib.closing(acquire_host_lock(home)), log_to_home(home):
        try:
            Store(home.store).close()
        except LostCommits as error:
            log.warning("Repairing the store. %s", error)
            return repair(home.store)
    raise Error("The store is intact. Nothing was changed.")


def run_standby(home: Home, make_pools: PoolFactory) -> None:
    """Wait for the host of `home` to exit, then host it until nothing is pending."""
    if not home.runtime.is_dir():
        return
    with contextlib.closing(open_standby_lock(home, inherit=True)) as waiting_lock:
        # A host that checks for a standby holds this lock for a moment.
        for _ in range(10):
            if waiting_lock.acquire():
                break
            time.sleep(0.01)
        else:
            return
        lock = open_host_lock(home)
        with watch_host(home, waiting_lock):
            lock.acquire(wait=True)
    if upgrades.is_outdated():
        upgrades.restart()
    if lock.restore():
        _run_host(home, lock, "background", make_pools)


def _run_host(home: Home, lock: HostLock, role: Role, make_pools: PoolFactory) -> Host:
    host = Host(home, lock, role, make_pools)
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(
            signal_number,
            lambda number, _: host.request_shutdown(f"it got {signal.Signals(number).name}", stop=True),
        )
    host.run()
    return host
