"""A connection to one home. Handles, job definitions and sessions send their requests through it."""

import functools
import os
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import date, datetime
from typing import TYPE_CHECKING, Protocol

from jobdsl.api.input_recorder import InputRecorder
from jobdsl.api.notebook_guard import NotebookGuard
from jobdsl.api.type_errors import report_method_type_errors
from jobdsl.environment import RUN_VARIABLE
from jobdsl.errors import Error
from jobdsl.home import Home, check_sandbox
from jobdsl.host.client import Transport
from jobdsl.host.pause_lock import delay_pause
from jobdsl.host.persistence_checks import claim_persistence_notice, format_background_message
from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import Clock, to_instant_in_zone, wall_clock
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Run, TableUse
from jobdsl.scheduling.requests import Request
from jobdsl.scheduling.rewrite_inbox import post_rewrite
from jobdsl.triggers import get_local_timezone, parse_date, to_datetime

if TYPE_CHECKING:
    from jobdsl.lang import Interpreter
    from jobdsl.values.context import Context

_LOGGED_OUT_TOKEN = "nobody"
# Within the bounds of `requests.Instant`.
_INSTANT_YEARS = range(1000, 6500)


class ActiveAttempt(Protocol):
    """The interface of `Execution` that a connection inside a body uses."""

    task: Task
    inputs: InputRecorder

    @property
    def uninterruptible(self) -> Callable[[], AbstractContextManager[None]]:
        """A function that returns a context in which a pause is deferred."""

    def now(self) -> datetime:
        """Return the current time in the job's time zone."""

    def get_run_date(self) -> date:
        """Return the run's date."""

    def get_slot(self) -> datetime | None:
        """Return the run's slot, or None if no trigger created the run."""

    def configure_context(self, context: Context) -> None:
        """Connect the script `context` to the run."""


@report_method_type_errors
class Connection:
    """The request channel to a home's host, with the caller's login, clock, time zone and script interpreter."""

    def __init__(
        self, home: Home, link: Transport, execution: ActiveAttempt | None = None, clock: Clock = wall_clock
    ) -> None:
        self.home = home
        self.execution = execution
        self.is_rehearsal = clock.is_virtual or home.is_sandbox or bool(execution and execution.task.clock_shift)
        # If set, receives the warnings that are otherwise printed.
        self.listener: Callable[[str], object] | None = None
        self._link = link
        self._clock = clock
        self._token = ""
        self._closed = threading.Event()
        self._has_checked_persistence = False
        # A forked kernel has an execution. An installed kernel and a subprocess of any run have the variable.
        may_be_notebook = "ipykernel" in sys.modules if execution else RUN_VARIABLE in os.environ
        self.notebook_guard = NotebookGuard(lambda request: self._link.send(request, self._token), may_be_notebook)

    def request[Response](self, request: Request[Response]) -> Response:
        """Send `request` to the host and return the response. If there is no host, this process becomes the host."""
        check_sandbox(self.home.path)
        if not self._token and (user := os.environ.get("JOBDSL_USER")):
            self.login(user, os.environ.get("JOBDSL_PASSWORD", ""))
        return _use_public_ids(self.notebook_guard.send(request))

    def close(self) -> None:
        """Close the connection. A background process takes over any pending work."""
        self._closed.set()
        self._link.close()

    def login(self, user: str, password: str) -> None:
        """Authenticate later requests as `user`. Raise `Refused` if `password` is wrong."""
        self._switch_user(self._link.send(requests.Login(user, password)))

    def logout(self) -> None:
        """Discard the login. Requests are unauthenticated until the next `login`."""
        self._switch_user(_LOGGED_OUT_TOKEN)

    def status(self) -> requests.Status:
        """Return the scheduler's state, the counts of queued and running runs, and the next slot."""
        return self.request(requests.GetStatus())

    @property
    def user_token(self) -> str:
        """The token of the current login, or an empty string if there is none."""
        return self._token

    @property
    def zone(self) -> str:
        """The time zone for display: the job's inside a body, otherwise the system's, or UTC if that is unknown."""
        return self.execution.task.options.timezone if self.execution else get_local_timezone(default="UTC")

    def get_default_zone(self) -> str:
        """Return the time zone for new jobs and naive times: the job's inside a body, otherwise the system's.

        Raise `Error` if the system's time zone is unknown.
        """
        return self.zone if self.execution else get_local_timezone()

    def now(self) -> datetime:
        """Return the current time in `zone`. In a backfill or a re-run, the clock starts at the slot."""
        return self.execution.now() if self.execution else to_datetime(self._clock(), self.zone)

    def parse_instant(self, value: object, parameter_name: str) -> int:
        """Convert `value`, a date, datetime or ISO string, to epoch microseconds. Errors name `parameter_name`."""
        if isinstance(value, str):
            try:
                value = datetime.fromisoformat(value)
            except ValueError:
                value = parse_date(value, parameter_name)
        if not isinstance(value, date):
            raise Error(f"{parameter_name} must be a date or a date with a time, not {value!r}.")
        if value.year not in _INSTANT_YEARS:
            raise Error(
                f"{parameter_name} must be in the years {_INSTANT_YEARS[0]} to {_INSTANT_YEARS[-1]}, not {value}."
            )
        return to_instant_in_zone(value, "UTC" if getattr(value, "tzinfo", None) else self.get_default_zone())

    def get_execution(self) -> ActiveAttempt:
        """Return the attempt in progress. Raise `Error` outside a body."""
        if self.execution is None:
            raise Error("Only the body of a running job has a run date, a slot and a run ID.")
        return self.execution

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        """The interpreter for this connection's scripts."""
        from jobdsl.lang import Interpreter

        return Interpreter(self._create_context())

    @functools.cached_property
    def inputs(self) -> InputRecorder | None:
        """The recorder of the run that this process belongs to, or None if it is not a run of this home."""
        if self.execution:
            return self.execution.inputs
        token = os.environ.get(RUN_VARIABLE)
        return InputRecorder(self.home, token) if token and Home.find().path == self.home.path else None

    def emit_warnings(self, *messages: str) -> None:
        """Print each of `messages` as a warning, or pass it to `listener` if that is set."""
        for message in messages:
            if self.listener:
                self.listener(message)
            else:
                # Jupyter renders stderr in red, like an error.
                is_in_notebook = type(sys.stderr).__module__ == "ipykernel.iostream"
                print(f"Note: {message}", file=sys.stdout if is_in_notebook else sys.stderr)

    def emit_persistence_warning(self) -> None:
        """Report what runs the jobs after this process exits: once per home or, if nothing does, per connection."""
        if self._has_checked_persistence or self.execution or self.is_rehearsal:
            return
        self._has_checked_persistence = True
        if self.home.settings.background:
            if claim_persistence_notice(self.home):
                self.emit_warnings(format_background_message(self.home))
        elif self.status().role == "in-process":
            self.emit_warnings(
                "The setting `background` is off, so jobs run only while a notebook or `jobdsl serve` is open."
            )

    def _switch_user(self, token: str) -> None:
        self._token = token

    def _create_context(self) -> Context:
        from jobdsl.values.context import Context

        context = Context(self.home.path, self.home.data, [self.home.modules], connect=lambda: self)
        if self.execution or self.is_rehearsal:
            context.zone = self.zone
            context.clock = self.now
        if self.execution:
            self.execution.configure_context(context)
        elif token := os.environ.get(RUN_VARIABLE):
            context.uninterruptible = functools.partial(delay_pause, Home.find(), token)
        if self.inputs:
            self.inputs.configure_context(context)
        else:
            context.record_table_access = lambda *fields: post_rewrite(self.home, TableUse(*fields))
        return context


def _use_public_ids[Response](response: Response) -> Response:
    """Replace the ID of each run record in `response` by its `public_id`, and return `response`."""
    for record in response if isinstance(response, list) else [response]:
        if isinstance(record, Run) and record.id == record.name:
            record.id = record.public_id
    return response
