"""The stored records.

Class and field names are the stored format: add fields with defaults, and write a migration for any other change.
"""

import datetime
from collections.abc import Container
from typing import Annotated, Literal

from msgspec import Meta, Struct

from jobdsl.home import FIRST_RUN_SUFFIX
from jobdsl.scheduling.states import ACTIVE_STATES, Failure, State
from jobdsl.triggers import Schedule

ADMIN = "admin"
DEFAULT_PRIORITY = 4
HIGHEST_PRIORITY = 8
SYSTEM_PRIORITY = 9
MAX_ACTIVE_RUNS = 1_000_000
MAX_PAYLOAD_BYTES = 16 * 2**20

Seconds = Annotated[float, Meta(ge=0, le=3650 * 86_400)]
Priority = Annotated[int, Meta(ge=0, le=SYSTEM_PRIORITY)]
TimeOfDay = Annotated[str, Meta(pattern=r"^([01]\d|2[0-3]):[0-5]\d$")]
Permission = Literal["MANAGE_JOBS", "PURGE_JOBS"]
Origin = Literal["submit", "slot", "once", "trigger", "backfill", "rerun"]


class Options(Struct, frozen=True, omit_defaults=True, gc=False):
    """How a job runs and who is notified. docs/scheduling.md describes each option."""

    timezone: str = "UTC"
    priority: Priority = DEFAULT_PRIORITY
    parallelism: Annotated[int, Meta(ge=0)] = 2
    retries: Annotated[int, Meta(ge=0, le=1000)] = 0
    retry_delay: Seconds = 10.0
    timeout: Annotated[float, Meta(gt=0, le=3650 * 86_400)] | None = None
    overlap: Literal["skip", "queue", "allow"] = "skip"
    missed: Literal["latest", "skip", "all"] = "latest"
    grace: Seconds = 3600.0
    topic: str = ""
    users: tuple[str, ...] = ()
    email: tuple[str, ...] = ()
    after: tuple[str, ...] = ()
    wait_for: str = ""
    deadline: Seconds | TimeOfDay | None = None
    system: bool = False
    local: bool = False
    resources: tuple[tuple[str, Annotated[float, Meta(ge=0, le=1e18)]], ...] = ()
    # The Jupyter kernel that runs a notebook, overriding the one that the notebook names.
    kernel: str = ""
    # Email addresses, and labels of URLs: see `alert_urls`.
    alert: tuple[str, ...] = ()
    due: Seconds | TimeOfDay | None = None
    # A script expression. A check that is a function is part of the program.
    check: str = ""
    # The limit, in bytes, on the resident memory of all of a run's processes.
    memory: Annotated[int, Meta(ge=10**6, le=2**60)] | None = None

    @property
    def alert_recipients(self) -> tuple[str, ...]:
        """The recipients of alerts."""
        return self.alert or self.email


class Parameter(Struct, frozen=True, omit_defaults=True, gc=False):
    """A keyword argument of a body: its packed value, and a short text for listings."""

    packed: bytes
    text: str
    # It was passed as `text`, which is coerced to the type of the function's default if there is one.
    is_text: bool = False

    def matches(self, other: Parameter) -> bool:
        """Return whether `other` has the same value. One that was passed as text is compared as text."""
        return self.packed == other.packed or (self.is_text != other.is_text and self.text == other.text)


class Trouble(Struct, frozen=True, gc=False):
    """The alerts that a job has sent since its last recovery. Its occurrences tell which dates are failed."""

    event: str
    date: datetime.date
    # The slot of the run, or when it was requested.
    at: int
    # The addresses and URLs that have been alerted since that success.
    alerted: tuple[str, ...]
    # Those that were alerted of the upstream incidents behind this one.
    alerted_upstream: tuple[str, ...] = ()


class Job(Struct, omit_defaults=True, gc=False):
    """A named body with its options, its optional schedule and its scheduling state."""

    key: str
    name: str
    owner: str
    kind: Literal["schedule", "service", "once"]
    description: str = ""
    program: str = ""
    fingerprint: str = ""
    directory: str = ""
    options: Options = Options()
    arguments: tuple[bytes, ...] = ()
    parameters: dict[str, Parameter] = {}
    schedule: Schedule | None = None
    repeat_count: int | None = None
    built_in: bool = False
    # The paths that its program requires besides `directory`, so that a listing can report a missing one.
    interpreter: str = ""
    file: str = ""
    module_files: tuple[str, ...] = ()
    # The file of definitions that it was applied from.
    source: str = ""

    paused: bool = False
    deleted: bool = False
    problem: str = ""
    payload: str = ""
    # Every slot up to this instant is accounted for. Only `clock_correction` decreases it.
    accounted_until: int = 0
    # The first and last slot of each range that ran while the clock was ahead, and so does not run again. Sorted.
    early_slots: tuple[tuple[int, int], ...] = ()
    next_slot: int | None = None
    once_at: int | None = None
    slots_run: int = 0
    run_count: int = 0
    last_started: int | None = None
    last_due: int | None = None
    last_state: State | None = None
    # The outcomes of its last runs, oldest first.
    recent: tuple[State, ...] = ()
    latest_run: str = ""
    latest_due: int = 0
    # The outcome of `latest_run`. `last_state` excludes Skipped and Missed.
    latest_state: State | None = None
    trouble: Trouble | None = None
    is_latest_ad_hoc: bool = False
    # Its last successful run never read its run date.
    ignores_date: bool = False

    def is_overridden_by(self, parameters: dict[str, Parameter]) -> bool:
        """Return whether any of `parameters` differs from the job's own."""
        return not all(
            name in self.parameters and self.parameters[name].matches(parameters[name]) for name in parameters
        )

    @property
    def is_dormant(self) -> bool:
        """Whether it is a maintenance job that is still paused, which listings omit."""
        return self.built_in and self.paused

    @property
    def due(self) -> int | None:
        """The instant of its next run, or None.

        Unrelated to the option `due`, the time by which a run should succeed.
        """
        if self.paused or self.deleted:
            return None
        return min((at for at in (self.next_slot, self.once_at) if at is not None), default=None)


class TableUse(Struct, frozen=True, omit_defaults=True, gc=False):
    """A version of a stored table that a run read or committed."""

    table: str
    version: int
    # "rewrite" replaced, updated or deleted existing rows. "append" adds its rows again if it is repeated. "write" is
    # any other commit, such as a replace that matched no row, and every commit in formats 1 and 2.
    access: Literal["read", "append", "write", "rewrite"]
    # The sorted, disjoint, inclusive ranges of the partitions that a read's filter covered, whether or not they
    # existed, or of those that a rewrite changed. `date.min` and `date.max` are open ends. None is the whole table.
    date_ranges: tuple[tuple[datetime.date, datetime.date], ...] | None = None
    # When the table was created, in milliseconds since 1970. Versions restart if it is dropped and created again.
    created: int = 0

    @property
    def commit_order(self) -> tuple[int, int]:
        """A key that increases with each commit to a table of this name. A drop has the version after the last."""
        return self.created, self.version

    @property
    def covered_ranges(self) -> tuple[tuple[datetime.date, datetime.date], ...]:
        """`date_ranges`, with the whole table as one range."""
        return ((datetime.date.min, datetime.date.max),) if self.date_ranges is None else self.date_ranges


class Cause(Struct, frozen=True, omit_defaults=True, gc=False):
    """The occurrence that blocks a run, or the run that made a result stale: by superseding another, or in `table`."""

    name: str
    date: datetime.date
    run: str = ""
    table: str = ""

    def describe_change(self) -> str:
        """Describe the change that made a result stale."""
        if not self.name:
            return f"an interactive session rewrote rows of {self.table} on {self.date}"
        action = f"rewrote rows of {self.table}" if self.table else "was run again"
        return f"{self.name} for {self.date} {action}, in the run {format_run_id(self.run, [self.name])}"


class RunInput(Struct, frozen=True, array_like=True, gc=False):
    """A run that another used, with the job name, date and slot of its occurrence."""

    name: str
    date: datetime.date
    slot: int
    number: int
    run: str


def format_run_id(run_id: str, job_names: Container[str]) -> str:
    """Return `run_id` as Python, the magics and the commands show it: with a suffix if it is one of `job_names`."""
    return run_id + FIRST_RUN_SUFFIX if run_id in job_names else run_id


class Run(Struct, omit_defaults=True, gc=False):
    """One execution of a job, or one submission. Instants are microseconds since 1970."""

    number: int
    id: str
    name: str
    owner: str
    description: str
    program: str
    options: Options
    received: int
    date: datetime.date
    # Callbacks and deliveries share the queue and its guarantees, but not the history. `subject` identifies their run
    # or notification.
    role: Literal["body", "callback", "delivery"] = "body"
    subject: str = ""
    origin: Origin = "submit"
    job: str = ""
    slot: int | None = None
    # It runs once, at a time that was set in advance.
    is_timed: bool = False
    # One Missed run represents a range of this many slots, which began on `first_date`.
    slots: int = 1
    first_date: datetime.date | None = None
    first_slot: int | None = None
    # The slot that a triggered run covers, so that a backfill does not repeat it.
    makes_up_for: int | None = None
    # With `name` and `date`, the key of its occurrence: 0 unless `is_intraday`. None if it has no occurrence.
    occurrence_slot: int | None = None
    # Its job has several slots on its date.
    is_intraday: bool = False
    # It has other parameters than its job, or depends on the runs in `ad_hoc_upstream`, by job name, which do.
    is_ad_hoc: bool = False
    ad_hoc_upstream: dict[str, str] = {}
    # The IDs of the runs that must end before it starts, besides those that `after` selects.
    waits_for: tuple[str, ...] = ()
    caller: str = ""
    parent: str = ""
    root: str = ""
    backfill: str = ""
    # The number of the first run of its `map` call.
    group: int = 0
    arguments: tuple[bytes, ...] = ()
    parameters: dict[str, Parameter] = {}

    state: State = State.QUEUED
    attempt: int = 1
    # The name of its lane. Runs in the same lane are serialized, so that they do not overlap.
    line: str = ""
    # A description of what a queued run waits for besides a worker.
    held_by: str = ""
    # What it waits for, or gave up on, that will not succeed without intervention.
    blocked_by: Cause | None = None
    reported_blocked: bool = False
    # It had not succeeded by `due_at`.
    reported_late: bool = False
    not_before: int | None = None
    # When it stops waiting for its upstream jobs and files. None once they are available.
    deadline: int | None = None
    # The option `deadline`: no attempt starts after it.
    start_by: int | None = None
    due_at: int | None = None
    # What `wait_for` matched.
    files: tuple[str, ...] = ()
    reschedule_at: int | None = None
    removes_job: bool = False

    started: int | None = None
    ended: int | None = None
    machine: str = ""
    error: str = ""
    failure: Failure | None = None
    has_value: bool = False
    # A small value is committed with the outcome, which avoids an fsync of its file.
    value: bytes | None = None
    # A short rendering of the value, if a notification will include it.
    summary: str = ""
    # The runs that each entry of `after` selected for the last attempt.
    inputs: dict[str, list[RunInput]] = {}
    # Why its result is stale. It is set in responses, and not stored.
    stale: str = ""
    # The reads of the last attempt, and the commits of all attempts.
    tables: tuple[TableUse, ...] = ()
    # The IDs of the runs whose results the last attempt read.
    results_read: tuple[str, ...] = ()
    packages: dict[str, str] = {}
    # The resource usage of the last attempt's processes, or None if it is unknown. `peak_memory` is in bytes.
    peak_memory: int | None = None
    cpu_seconds: float | None = None
    # The commit of the git work tree that it ran in, and whether tracked files differed from that commit.
    git_commit: str = ""
    git_dirty: bool = False
    # The hash of the source of each project module that it imported, by path.
    module_hashes: dict[str, str] = {}

    def __repr__(self) -> str:
        cause = self.held_by or self.error.partition("\n")[0]
        suffix = f", {cause}" if cause else ""
        return f"<run {self.id} of {self.name} for {self.date}: {self.state}{suffix}>"

    def assign_occurrence(self, is_intraday: bool) -> None:
        """Set `occurrence_slot` from the run's slot. `is_intraday` is whether its job has several slots on its date."""
        self.is_intraday = is_intraday
        self.occurrence_slot = (self.covered_slot or 0) if is_intraday else 0

    def describe_parameters(self) -> str:
        """Return a sentence that lists its parameters, or an empty string if it has none."""
        listed = ", ".join(f"{name}={parameter.text}" for name, parameter in self.parameters.items())
        return f"Parameters: {listed}." if listed else ""

    @property
    def public_id(self) -> str:
        """Its ID for Python, the magics and the commands."""
        return self.id if self.origin == "submit" else format_run_id(self.id, [self.name])

    @property
    def active(self) -> bool:
        """Whether it has not ended."""
        return self.state in ACTIVE_STATES

    @property
    def covered_slot(self) -> int | None:
        """The slot that it covers, or None."""
        return self.slot or self.makes_up_for

    @property
    def requested_at(self) -> int:
        """Its own slot, or else the instant at which it was requested."""
        return self.received if self.slot is None or self.parent else self.slot

    @property
    def is_scheduled(self) -> bool:
        """Whether a scheduled time started it, as opposed to a request to run now."""
        return self.origin == "slot" or self.is_timed

    @property
    def is_backfill_or_rerun(self) -> bool:
        """Whether a backfill or a re-run created it."""
        return self.origin in ("backfill", "rerun")


class Backfill(Struct, omit_defaults=True):
    """The progress of one request to run past slots."""

    key: str
    name: str
    owner: str
    total: int
    # True until a run has shown that the job reads its date.
    probing: bool
    finished: int = 0
    failed: int = 0
    stopped: str = ""
    ended: int | None = None
    # Its runs send their own notifications.
    is_rerun: bool = False


_FAILURE_LABELS: dict[Failure | None, str] = {
    Failure.CHECK: "check failed",
    Failure.BLOCKED: "blocked",
    Failure.TIMEOUT: "timed out",
    Failure.MEMORY: "over its memory limit",
    Failure.DIED: "crashed",
}


class Notification(Struct, omit_defaults=True, gc=False):
    """A message for `users`: a run's outcome, or an event such as "Late", "Blocked", "Recovered" or "Problem"."""

    number: int
    at: int
    name: str
    run: str
    event: str
    message: str
    users: tuple[str, ...]
    topic: str = ""
    email: tuple[str, ...] = ()
    count: int = 1
    read_by: tuple[str, ...] = ()
    # The delivery targets that it has not reached.
    undelivered: tuple[str, ...] = ()
    delivery_error: str = ""
    # The errors of permanently failed deliveries.
    refusals: tuple[str, ...] = ()
    # The date of the run that it is about.
    date: datetime.date | None = None
    failure: Failure | None = None
    # A remediation hint, with the command to run.
    next_step: str = ""

    def __repr__(self) -> str:
        return f"<notification {self.subject.partition(' ')[2]}: {self.message[:100]!r}>"

    @property
    def is_incident(self) -> bool:
        """Whether it reports a failure."""
        return self.event not in (State.FINISHED, "Recovered", "Backfill") or self.failure is not None

    @property
    def outcome(self) -> str:
        """The event, with the kind of failure where that adds information."""
        return f"{self.event} ({_FAILURE_LABELS[self.failure]})" if self.failure in _FAILURE_LABELS else self.event

    @property
    def subject(self) -> str:
        """The subject of its mail, and the title of its chat message."""
        return f"[jobdsl] {self.name}: {self.outcome}" + (f" for {self.date}" if self.date else "")

    @property
    def text(self) -> str:
        """The body of its mail or chat message."""
        return "\n\n".join(
            filter(
                None,
                [f"{format_run_id(self.run, [self.name]) or self.name}: {self.outcome}", self.message, self.next_step],
            )
        )


class Account(Struct, omit_defaults=True):
    """A user or a group."""

    name: str
    is_group: bool = False
    is_admin: bool = False
    password: str = ""
    groups: set[str] = set()
    granted: set[Permission] = set()
    denied: set[Permission] = set()
    max_priority: int = HIGHEST_PRIORITY
    max_parallelism: int = 2


class Action(Struct, frozen=True):
    """An entry of the audit log."""

    at: int
    user: str
    action: str
    target: str


class Receipt(Struct, gc=False):
    """A client's last command and its encoded response, which make a resend idempotent."""

    client: str
    sequence: int
    at: int
    answer: bytes


class Totals(Struct):
    """The singleton record of the home's global state."""

    secret: bytes
    last_number: int = 0
    suspended: bool = False
    # False until the runs that an earlier format stored have been indexed.
    has_occurrences: bool = False
