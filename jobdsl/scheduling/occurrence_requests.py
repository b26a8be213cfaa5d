"""Requests about occurrences: their status, the incidents among them, and repeating the stale ones."""

import datetime
from typing import Annotated

from msgspec import Meta, Struct

from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.records import Cause
from jobdsl.scheduling.requests import BackfillPlan, Count, Request, WakingCommand


class ListOccurrences(Request[list[Occurrence]]):
    """Returns the newest `limit` occurrences of each job in `names` from `first` to `last`, oldest first.

    They have no `inputs` or tables. A date without one has had no run, or only ad hoc runs.
    """

    names: list[str]
    first: datetime.date | None = None
    last: datetime.date | None = None
    limit: Annotated[int, Meta(ge=1, le=50_000)] = 1_000


class Incident(Struct):
    """The failed or stale occurrences that have one `cause`."""

    cause: Cause
    # "Stale", or the state of the cause: Error, Aborted, Missed, Skipped, Cancelled, or "No run".
    outcome: str
    # The range of the stale dates, or else of the dates that the cause's job must run.
    first_date: datetime.date
    last_date: datetime.date
    # The number of affected occurrences, including a failed cause itself.
    count: int
    # The names of the affected jobs.
    jobs: list[str]
    description: str
    # The command that resolves it.
    command: str


class ListIncidents(Request[list[Incident]]):
    """Returns up to `limit` unresolved incidents of recurring jobs, newest first.

    With `since`, failures of earlier run dates are omitted. Stale results never are.
    """

    since: datetime.date | None = None
    limit: Count = 200


class RerunStale(WakingCommand[BackfillPlan]):
    """Runs the stale occurrences of `job`, or else of all the caller's jobs, in dependency order."""

    job: str = ""
    dry_run: bool = False
