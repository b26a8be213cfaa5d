"""The request with which a scheduled notebook finds out whether a call concerns its own job."""

from msgspec import Struct

from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import JobView, Request


class CallingNotebook(Struct):
    """The calling run of the notebook at `path`. `jobs` are its own job, first, and all others that run that file."""

    run: Run
    path: str
    jobs: list[JobView]
    # Whether running the request's `started_job` would run one of `jobs`.
    starts_notebook: bool


class GetCallingNotebook(Request[CallingNotebook | None]):
    """Returns None unless the caller is the body of a run, and that body is a notebook.

    `started_job` is a job that the caller is about to run, with its followers and its scheduled dependents as flagged.
    """

    started_job: str = ""
    with_followers: bool = False
    with_scheduled: bool = False
