"""The requests that a front end can send to the host. A request's type argument is the type of its response.

Class and field names are the wire format, and the responses to commands are stored in receipts.
"""

import datetime
from collections.abc import Callable
from typing import Annotated, Literal, Self

from msgspec import Meta, Struct

from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import (
    Account,
    Action,
    Backfill,
    Job,
    Notification,
    Options,
    Parameter,
    Permission,
    Priority,
    Run,
)
from jobdsl.scheduling.states import State
from jobdsl.triggers import Schedule

Count = Annotated[int, Meta(ge=0, lt=2**62)]
Instant = Annotated[int, Meta(ge=-(2**55), le=2**57)]
JobStatus = Literal["New", "Rescheduled", "Queued", "Running", "Finished", "Error", "Deleted", "Unknown"]
RunFile = Literal[".msg", ".object", ".ipynb", ".charts", ".progress", ".attachments"]

CHUNK_BYTES = 4 * 2**20


class Request[Response](Struct, tag=True, omit_defaults=True):
    """A request to the host. It is read-only unless it is a `Command`."""

    @classmethod
    def bind_handler[Context, Sender](
        cls, handler: Callable[[Context, Self, Sender], Response]
    ) -> tuple[type[Self], Callable[[Context, Self, Sender], Response]]:
        """Return this class paired with `handler`, so that mypy checks the handler's request and response types."""
        return cls, handler


class Poll[Response](Request[Response], kw_only=True):
    """A long poll: the host defers an empty response for up to `seconds`."""

    seconds: Annotated[float, Meta(ge=0, le=60)] = 0.0


class Command[Response](Request[Response]):
    """A request that changes state. It is on disk before its response is sent, and a resend has no further effect."""


class WakingCommand[Response](Command[Response]):
    """A command that also starts scheduling on a read-only host, unless it is a dry run."""


# Creating jobs


class Submit(WakingCommand[list[str]]):
    """Queues one run for each entry of `calls`, which holds its packed arguments. Returns the run IDs."""

    name: str
    description: str
    program: Program
    options: Options
    calls: list[tuple[bytes, ...]]
    parameters: dict[str, Parameter] = {}
    # False for `submitJob`, whose runs get DolphinDB's IDs.
    has_dated_ids: bool = False
    # The run date. By default it is today, or the date of the calling run.
    date: datetime.date | None = None


class JobView(Struct):
    """A snapshot of a job. Its `problem` also reports missing paths and a slot that no scheduler has fired."""

    job: Job
    status: JobStatus
    next_slots: list[int] = []
    # The state of the job's latest run.
    outcome: State | None = None
    # The newest run dates that have a failed occurrence, oldest first, and how many there are in all.
    failed_dates: list[datetime.date] = []
    failed_date_count: int = 0
    stale_dates: list[datetime.date] = []
    stale_date_count: int = 0

    def __repr__(self) -> str:
        job = self.job
        details = ("Paused" if job.paused else self.status, self.outcome and f"latest run {self.outcome}", job.problem)
        return f"<job {job.name}: {', '.join(filter(None, details))}>"


class Defined(Struct):
    """The result of `Define`, with warnings for the job's author in `notices`."""

    view: JobView
    change: Literal["new", "updated", "unchanged"]
    notices: list[str]
    # A line for each setting that changed.
    changes: list[str] = []


class Define(WakingCommand[Defined]):
    """Creates, replaces or edits a job.

    `if_taken` applies when `name` is in use; "replace" refuses a job that was created in another directory. Without a
    `program`, the replaced job keeps its program and arguments.
    """

    name: str
    kind: Literal["schedule", "service", "once"]
    description: str
    program: Program | None
    options: Options
    fingerprint: str = ""
    if_taken: Literal["suffix", "replace", "force"] = "replace"
    schedule: Schedule | None = None
    at: Instant | None = None
    arguments: tuple[bytes, ...] = ()
    parameters: dict[str, Parameter] = {}
    payload: bytes | None = None
    paused: bool | None = None
    problem: str = ""
    repeat_count: Count | None = None
    module_files: tuple[str, ...] = ()
    # The key of the job that this edits, whatever its name.
    edits: str = ""


class GetDefinition(Request[Define]):
    """Returns the request that would recreate `job`."""

    job: str


class Applied(Struct):
    """The result of `DefineAll` for each job, and the names of the jobs that it deleted."""

    jobs: list[Defined]
    pruned: list[str]


class DefineAll(WakingCommand[Applied]):
    """Validates all `definitions`, and then applies them in one commit, marking each job with `source`.

    `prune` deletes the caller's other jobs from that source.
    """

    definitions: list[Define]
    source: str = ""
    prune: bool = False
    dry_run: bool = False


class Trigger(WakingCommand[str]):
    """Runs `job` now, for `date` or else today. Returns the run ID.

    Its followers run too, unless `parameters` make it ad hoc. With `downstream`, all its dependents do.
    """

    job: str
    parameters: dict[str, Parameter] = {}
    date: datetime.date | None = None
    downstream: bool = False


class PlannedRun(Struct, array_like=True):
    """A run that a backfill or re-run starts."""

    name: str
    date: datetime.date
    slot: int | None = None


class BackfillPlan(Struct):
    """The slots of a backfill or re-run, and the IDs of its runs. `key` identifies its progress, if that is kept."""

    key: str
    timezone: str
    slots: list[int]
    runs: list[str]
    notices: list[str]
    # The downstream jobs that also run.
    followers: list[str] = []
    # The IDs of downstream runs that were already waiting, and are released if a re-run succeeds.
    released: list[str] = []
    # Every run that starts, including those of dependents, in the order of `runs`.
    planned: list[PlannedRun] = []


class StartBackfill(WakingCommand[BackfillPlan]):
    """Runs the slots of `job` from `first` to `last`.

    With `repeat` it is a re-run: slots that succeeded also run, or else the date's run that had no slot.
    """

    job: str
    first: datetime.date
    last: datetime.date
    repeat: bool = False
    downstream: bool = False
    force: bool = False
    dry_run: bool = False
    # The ID of an ad hoc run to repeat instead, with its parameters.
    ad_hoc_run: str = ""


# Queries


class ListJobs(Request[list[JobView]]):
    """Returns the jobs that match `pattern`, which takes the wildcards % and ?. `detailed` adds their next slots."""

    pattern: str = ""
    offset: Count = 0
    limit: Count | None = None
    detailed: bool = False


class GetJob(Request[JobView]):
    """Returns the job whose name or key is `job`."""

    job: str


class ListRuns(Request[list[Run]]):
    """Returns the matching runs, newest first. `before` is a run number, for pagination."""

    name: str = ""
    states: tuple[State, ...] = ()
    search: str = ""
    date: datetime.date | None = None
    before: Count | None = None
    limit: Annotated[int, Meta(ge=1, le=50_000)] = 50
    stale: bool = False


class GetRun(Request[Run]):
    """Returns the run whose ID is `name`. With `latest`, first tries that job's latest run, or `date`'s current one."""

    name: str
    latest: bool = False
    date: datetime.date | None = None


class AwaitRuns(Poll[list[Run]]):
    """Returns the leading runs of `ids` that have ended."""

    ids: list[str]


class Wait(Struct):
    """Why a run has not started. `reason` is empty if it has."""

    reason: str
    # It waits for a job that is neither active nor about to start.
    is_blocked: bool = False
    next_step: str = ""


class ExplainWait(Request[Wait]):
    """Returns why the run with the ID `run` has not started."""

    run: str


class ReadFile(Request[bytes | None]):
    """Returns up to `CHUNK_BYTES` of a run's file from `offset`, or None if there is no such file."""

    run: str
    suffix: RunFile
    offset: Count = 0


class GetPreviousRun(Request[Run | None]):
    """Returns the last successful run with the same name as `run`: of an earlier date, or earlier on the same one."""

    run: str


class GetSource(Request[str]):
    """Returns the code that `run` executed."""

    run: str


class GetBackfill(Request[Backfill]):
    """Returns the progress of the backfill whose plan has `key`."""

    key: str


class ListNotifications(Poll[list[Notification]]):
    """Returns the last `limit` notifications numbered above `after`, oldest first."""

    after: Count = 0
    unread: bool = False
    limit: Count = 10_000


class ListActions(Request[list[Action]]):
    """Returns the last `limit` entries of the audit log, newest first."""

    limit: Count = 100


class Status(Struct):
    """The state of the host and its queue."""

    pid: int
    role: str = ""
    state: str = ""
    machine: str = ""
    # False if the host is read-only or was stopped, and so starts no run.
    scheduling: bool = False
    standby: int | None = None
    fault: str = ""
    last_tick: int | None = None
    suspended: bool = False
    pending: bool = False
    busy: bool = False
    queued: int = 0
    held: int = 0
    running: int = 0
    paused: int = 0
    workers: int = 0
    next_slot: int | None = None
    next_job: str = ""
    next_event: int | None = None
    unread: int = 0
    # Every reason why due work is not being done, including `fault`. It is empty if the scheduler is healthy.
    problems: list[str] = []

    @property
    def is_stalled(self) -> bool:
        """Whether work is pending and no process will run it."""
        return self.pending and not self.scheduling and (not self.standby or self.state == "draining")


class GetStatus(Request[Status]):
    """Returns the host's status. It needs no login."""


# The job handle


class GetCurrentJob(Command[JobView]):
    """Returns the calling run's job. It is a command, because it creates a job for a submitted run."""


class GetPayload(Request[bytes | None]):
    """Returns the packed payload of `job`, or None if it has never had one."""

    job: str


class CommitJob(WakingCommand[None]):
    """Stores a payload, a time to run again, or both."""

    job: str
    payload: bytes | None = None
    reschedule_at: Instant | None = None
    only_if_unique: bool = False


class Reschedule(Command[bool]):
    """Validates `at`. From the job's own run it also reserves that time until the run ends."""

    job: str
    at: Instant
    only_if_unique: bool = False


class DeleteJob(Command[None]):
    """Deletes `job`. With `after_run`, a running job stays until its run ends."""

    job: str
    after_run: bool = False


# Management


class Cancel(Command[State]):
    """Removes `run` from the queue, or kills it. Returns its state."""

    run: str


class Pause(Command[State]):
    """Pauses the running `run` at its next safe point. Returns its state."""

    run: str


class Resume(WakingCommand[State]):
    """Resumes the paused `run`. Returns its state."""

    run: str


class SetPriority(Command[int]):
    """Sets the priority of the queued `run`. Returns the priority after clamping to the caller's limit."""

    run: str
    priority: Priority


class PauseSchedule(Command[None]):
    """Stops scheduling slots for `job` until it is resumed."""

    job: str


class ResumeSchedule(WakingCommand[None]):
    """Schedules slots for `job` again, without catching up on those that passed during the pause."""

    job: str


class SuspendQueue(Command[None]):
    """Suspends the queue. Only system jobs and notifications start until it is resumed."""


class ResumeQueue(WakingCommand[None]):
    """Resumes the suspended queue."""


class Purge(Command[int]):
    """Deletes the runs that ended before `before`, or only their files. Returns their count."""

    before: Instant
    files_only: bool = False
    dry_run: bool = False


class MarkRead(Command[None]):
    """Marks as read the notifications numbered up to `until`, and those in `numbers`."""

    until: Count = 0
    numbers: tuple[int, ...] = ()


class Redeliver(WakingCommand[int]):
    """Retries the undelivered notifications. Returns the number of deliveries."""


class Stop(Command[None]):
    """Stops the scheduler.

    With `make_way`, the host instead yields the home's lock to `jobdsl serve` or a newer host.
    """

    make_way: bool = False


# Users


class Login(Request[str]):
    """Returns the token that authenticates later requests."""

    user: str
    password: str


class WhoAmI(Request[str]):
    """Returns the caller's name."""


class ListAccounts(Request[list[Account]]):
    """Returns the users and groups that the caller may see."""


class CreateAccount(Command[None]):
    """Creates a user or a group. `related` names a user's groups, or a group's members."""

    name: str
    is_group: bool = False
    password: str = ""
    is_admin: bool = False
    related: tuple[str, ...] = ()


class DeleteAccount(Command[None]):
    """Deletes the user `name`, or with `is_group` the group."""

    name: str
    is_group: bool = False


class SetPassword(Command[str]):
    """Sets the password of `user`, or of the caller given the `old` one. Returns the caller's token if it changed."""

    new: str
    old: str = ""
    user: str = ""


class SetMembership(Command[None]):
    """Adds `users` to `groups`, or removes them if `member` is false."""

    users: tuple[str, ...]
    groups: tuple[str, ...]
    member: bool


class SetPermission(Command[None]):
    """Changes a permission of `account`. A denial overrides a grant, and "revoke" removes either."""

    account: str
    permission: Permission
    setting: Literal["grant", "deny", "revoke"]


class SetCaps(Command[None]):
    """Sets the maximum priority and parallelism of the runs of `user`. None leaves a limit unchanged."""

    user: str
    priority: Annotated[int, Meta(ge=0, le=8)] | None = None
    parallelism: Annotated[int, Meta(ge=1, le=64)] | None = None
