"""Sandboxes: temporary homes that replace the real one. A rehearsal adds a virtual clock, to run days in seconds."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

from jobdsl.api import session as sessions
from jobdsl.api.admin import BaseSession
from jobdsl.api.session import Session, create_pools
from jobdsl.environment import HOME_VARIABLE
from jobdsl.errors import Error
from jobdsl.home import SANDBOX_VARIABLE, Home
from jobdsl.host.client import Client
from jobdsl.scheduling.clock import VirtualClock
from jobdsl.scheduling.requests import Cancel
from jobdsl.scheduling.states import ACTIVE_STATES

_EXCLUDED_PATTERNS = (
    "jobs.duckdb*",
    "blobs",
    "jobdsl.toml",
    "batchJobs",
    "runtime",
    "ledgers",
    "identity.json",
    "modules",
    "sources",
    "data",
    "host.log*",
    "alert-urls",
)


class Rehearsal:
    """A session on `home` with a virtual clock, which stays at `start` until it is advanced."""

    def __init__(self, home: Home, start: int) -> None:
        self._clock = VirtualClock(start)
        self.session = Session(
            home, Client(home, create_pools, is_persistent=True, clock=self._clock), clock=self._clock
        )

    @contextlib.contextmanager
    def redirect_connections(self) -> Iterator[None]:
        """Make `jobdsl.connect` use this home and clock within the block, regardless of its `home` argument."""
        self.session.status()  # Become the host first: this session owns the clock and outlives the others.
        sessions.rehearsal = self.session.home, self._clock
        try:
            yield
        finally:
            sessions.rehearsal = None

    def advance_clock(self, until: int) -> None:
        """Run all jobs due up to `until`. The clock stops while a run is active, then jumps to the next event."""
        while True:
            status = self.session.status()
            if status.fault:
                raise Error(status.fault)
            if status.busy:
                time.sleep(0.002)
            elif status.next_event is not None and status.next_event <= until:
                self._clock.now = max(self._clock.now, status.next_event)
            else:
                self._clock.now = until
                return


@contextlib.contextmanager
def rehearse(source_home: Home, start: int) -> Iterator[Rehearsal]:
    """Yield a rehearsal at `start`, in a sandbox that is a copy of `source_home`."""
    with copy_home(source_home) as home:
        rehearsal = Rehearsal(home, start)
        with mock.patch.dict(os.environ, build_sandbox_variables(source_home, home)), rehearsal.session:
            yield rehearsal


@contextlib.contextmanager
def copy_home(source_home: Home) -> Iterator[Home]:
    """Yield a temporary home with copies of the stored tables, secrets, views and holidays of `source_home`.

    Raise `Error` if the tables are on remote storage.
    """
    if "://" in source_home.data:
        raise Error(f"This needs a copy of the stored tables, which cannot be made from {source_home.data}.")
    with tempfile.TemporaryDirectory(prefix="jobdsl-sandbox-", ignore_cleanup_errors=True) as directory:
        home = Home(Path(directory).resolve())
        for path in source_home.path.glob("*"):
            if not any(path.match(pattern) for pattern in _EXCLUDED_PATTERNS) and path != Path(source_home.data):
                (shutil.copytree if path.is_dir() else shutil.copy)(path, home.path / path.name)
        if Path(source_home.data).is_dir():
            shutil.copytree(source_home.data, home.path / "data", copy_function=_link_or_copy)
        yield home


def build_sandbox_variables(source_home: Home, home: Home) -> dict[str, str]:
    """Return the environment variables that make `home` the sandbox, with the script modules of `source_home`."""
    return {
        SANDBOX_VARIABLE: str(home.path),
        HOME_VARIABLE: str(home.path),
        "JOBDSL_MODULES": str(source_home.modules),
        "JOBDSL_WORKERS": str(source_home.settings.workers),
        "JOBDSL_DATA": "data",
        "JOBDSL_DASK": "",
        "JOBDSL_BACKGROUND": "false",
        "JOBDSL_USER": "",
    }


def cancel_active_runs(session: BaseSession) -> None:
    """Cancel the active runs in the home of `session`, so that no process outlives a sandbox."""
    if not session.home.store.exists():
        return
    # A run may have ended meanwhile, and a test may have set a password.
    with contextlib.suppress(Error):
        for run in list(session.runs(states=tuple(ACTIVE_STATES))):
            with contextlib.suppress(Error):
                session.request(Cancel(run.id))


def _link_or_copy(source: str, destination: str) -> None:
    """Copy the file `source`. A data file is immutable, so it gets a hard link if both are on one file system."""
    if source.endswith(".parquet") and "/_delta_log/" not in source:
        with contextlib.suppress(OSError):
            os.link(source, destination)
            return
    shutil.copy2(source, destination)
