"""The request for all that is needed to repeat a run under a debugger."""

import datetime

from msgspec import Struct

from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.requests import JobView, Request


class DebugTarget(Struct):
    """The `run` to repeat, with its arguments and parameters loaded, and the `program` to execute.

    If `run.started` is None, the job has not run for that date, and `run` is not stored.
    """

    run: Run
    program: Program
    # None for a submitted run.
    job: JobView | None
    # The upstream runs of `run`, and the runs whose results it read.
    runs_read: list[Run]


class GetDebugTarget(Request[DebugTarget]):
    """Selects a run as `GetRun` does. The program is the job's present one or, with `as_run`, the run's."""

    name: str
    date: datetime.date | None = None
    as_run: bool = False
