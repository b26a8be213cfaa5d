"""The attempt in progress, as exposed to a job's body."""

import base64
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from datetime import date, datetime
from functools import cached_property
from typing import TYPE_CHECKING

from jobdsl.api.input_recorder import InputRecorder
from jobdsl.environment import Environment
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.pause_lock import get_pause_flag_path
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.run_files import replace_run_file, write_run_file
from jobdsl.scheduling.states import Failure
from jobdsl.triggers import to_datetime

if TYPE_CHECKING:
    from jobdsl.api.admin import BaseSession
    from jobdsl.host.client import Client
    from jobdsl.scheduling.requests import Request
    from jobdsl.values.context import Context


_MAX_CHARTS = 100


class RunFailure(Error):
    """An exception that ends a run in the Error state, with the category `failure`."""

    def __init__(self, failure: Failure, message: str) -> None:
        super().__init__(message)
        self.failure = failure


class HomeChannel:
    """A run's access to its home. On a Dask worker, `home` is a local proxy that relays to the real home."""

    def __init__(self, home: Home) -> None:
        self.home = home
        self._client: Client | None = None

    def get_client(self, task: Task) -> Client:
        """Return the client for the host, authenticated with the token of `task`."""
        from jobdsl.host.client import Client  # Most runs send no request, and OpenSSL slows every fork.

        self._client = self._client or Client(self.home)
        self._client.run_token = task.token
        return self._client

    def save_file(self, task: Task, suffix: str, data: bytes, sync: bool) -> None:
        """Write `data` to the file of `task` with this `suffix`. If `sync` is true, flush it to disk."""
        (write_run_file if suffix == ".object" else replace_run_file)(self.home, task.id, suffix, data, sync)

    def close(self) -> None:
        """Close the connection to the host."""
        if self._client:
            self._client.close()

    def is_pause_requested(self, task: Task) -> bool:
        """Return whether a pause has been requested for the run of `task`."""
        return get_pause_flag_path(self.home, task.number).exists()


@dataclass
class Execution:
    """The state of one attempt. `has_read_date` tells a backfill that the body depends on its run date."""

    task: Task
    channel: HomeChannel
    write: Callable[[str], None]
    uninterruptible: Callable[[], AbstractContextManager[None]]
    inputs: InputRecorder
    environment: Environment | None = None
    has_read_date: bool = False
    # Set if the body ran in another process, whose imports differ from those of the run's process.
    packages: dict[str, str] | None = None
    charts: list[bytes] = field(default_factory=list)

    def now(self) -> datetime:
        """Return the current time in the job's zone. In a backfill or a re-run, the clock starts at the slot."""
        self.has_read_date = True
        return to_datetime(wall_clock() + self.task.clock_shift + self.task.now_shift, self.task.options.timezone)

    def get_run_date(self) -> date:
        """Return the run's date."""
        self.has_read_date = True
        return self.task.date

    def get_slot(self) -> datetime | None:
        """Return the time at which the run was due, or None if no trigger created it."""
        self.has_read_date = True
        return None if self.task.slot is None else to_datetime(self.task.slot, self.task.options.timezone)

    def record_display_bundle(self, bundle: Mapping[str, str]) -> None:
        """Store the PNG image of the Jupyter display `bundle`, if it has one, with the run."""
        if "image/png" in bundle:
            self.record_chart(base64.b64decode(bundle["image/png"]))

    def record_chart(self, png: bytes) -> None:
        """Store the image `png` with the run, or log a warning if the chart limit is reached."""
        if len(self.charts) < _MAX_CHARTS:
            self.charts.append(png)
        else:
            self.write(f"Note: a chart was discarded: the limit is {_MAX_CHARTS} per run.")

    def configure_context(self, context: Context) -> None:
        """Connect the script `context` to this run's log, date, thread limit, pause lock and records."""
        context.write = context.log = self.write
        context.run_date = self.get_run_date
        context.parallelism = self.task.options.parallelism
        context.uninterruptible = self.uninterruptible
        context.show = self.record_display_bundle

    def send[Response](self, request: Request[Response], user_token: str = "") -> Response:
        """Send `request` to the host and return the response. A pause is deferred until the response arrives."""
        with self.uninterruptible():
            return self.channel.get_client(self.task).send(request, user_token)

    def close(self) -> None:
        """Do nothing: the process owns the connection, which outlives any session that the body closes."""

    @cached_property
    def session(self) -> BaseSession:
        """The session that runs the body's scripts and holds its job handle."""
        from jobdsl.api.admin import BaseSession

        return BaseSession(self.channel.home, self, execution=self)


# A process runs one task at a time, so all threads of the body share this.
current: Execution | None = None
