"""Requests that summarize the live state for one user, as the dashboard shows it."""

from msgspec import Struct

from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import Count, JobView, Request


class Overview(Struct):
    """A summary of only what the caller may see, so that it agrees with `ListRuns` and `ListJobs`."""

    user: str
    may_manage: bool
    running: int
    queued: int
    paused: int
    # Changes whenever a run is created or ends, so that a reader knows when to query the history again.
    version: tuple[int, int]
    # Active runs that are blocked or late.
    delayed: list[Run]
    # Jobs that have a problem, such as a slot that passed while nothing was scheduling.
    stalled: list[JobView]


class GetOverview(Request[Overview]):
    """Returns an `Overview`. Its `stalled` is filled only if `with_stalled`, because that checks every job's files."""

    with_stalled: bool = False


class ListActiveRuns(Request[list[Run]]):
    """Returns the started runs of `job`, and the newest `limit` of its queued runs."""

    job: str
    limit: Count = 20


class JobPage(Struct):
    """One page of matching jobs, and the total number of matches."""

    views: list[JobView]
    total: int


class FindJobs(Request[JobPage]):
    """Returns jobs in case-insensitive order of name. Dormant jobs appear only if `search` is set.

    With `in_pipelines`, only jobs that have an upstream job or a dependent are included.
    """

    search: str = ""
    offset: Count = 0
    limit: Count = 50
    in_pipelines: bool = False
