"""The attempt of a debugging session, which reads from the real home and changes only its sandbox."""

import contextlib
import os
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jobdsl.api.execution import Execution, HomeChannel
from jobdsl.api.input_recorder import InputRecorder
from jobdsl.api.session import Session, create_pools
from jobdsl.errors import NotFound
from jobdsl.home import FIRST_RUN_SUFFIX, Home
from jobdsl.host.client import Client
from jobdsl.scheduling import requests
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Job, Run
from jobdsl.simulation import cancel_active_runs
from jobdsl.workers.debugging.plan import DebugPlan

_REAL_HOME_QUERIES = (requests.ListJobs, requests.ListRuns, requests.Login, requests.WhoAmI)


class DebugExecution(Execution):
    """An attempt that repeats `plan.target`. No `Command` reaches the real home."""

    def __init__(self, plan: DebugPlan, sandbox: Home) -> None:
        inputs = InputRecorder(sandbox, "", os.getpid())
        task = _make_task(plan.target.run)
        super().__init__(
            task, HomeChannel(sandbox), print, contextlib.nullcontext, inputs, plan.target.program.environment
        )
        self._plan = plan
        self._sandbox = sandbox
        self._real_client = Client(Home(Path(plan.home)))
        self._sandbox_client = Client(sandbox, create_pools, is_persistent=True)
        self._job = plan.target.job or _make_job_view(plan.target.run)
        self._payload: bytes | None = None

    def send[Response](self, request: requests.Request[Response], user_token: str = "") -> Response:
        """Return the response to `request`: from the recorded run, the sandbox or the real home."""
        response: Any = self._route_request(request, user_token or self._plan.user_token)
        return response

    def close_sandbox(self) -> None:
        """Cancel the runs that the body submitted, and stop hosting the sandbox."""
        with Session(self._sandbox, self._sandbox_client) as session:
            cancel_active_runs(session)

    def _route_request(self, request: requests.Request[Any], user_token: str) -> object:
        target = self._plan.target
        own_ids = (target.run.id, target.run.public_id)
        match request:
            case requests.GetCurrentJob():
                return self._job
            case requests.GetJob() if request.job == self._job.job.key:
                return self._job
            case requests.GetPayload() if request.job == self._job.job.key and (self._payload or not target.job):
                return self._payload
            case requests.CommitJob() | requests.DeleteJob() | requests.Reschedule():
                if isinstance(request, requests.CommitJob) and request.job == self._job.job.key:
                    self._payload = request.payload or self._payload
                return isinstance(request, requests.Reschedule) or None
            case requests.GetPreviousRun() if request.run in own_ids and not target.run.number:
                return None
            case requests.GetRun() if request.name in own_ids and not request.latest:
                return replace(target.run)
            case requests.GetRun() if request.latest and (run := self._find_run_read(request)):
                return replace(run)
            case requests.Submit():
                request.date = request.date or target.run.date
                return self._send_command(request)
            case requests.Command():
                return self._send_command(request)
        return self._send_query(request, user_token)

    def _send_query(self, query: requests.Request[Any], user_token: str) -> Any:
        """Return the sandbox's response if the body has created the subject of `query`, or else the real home's."""
        if type(query) not in _REAL_HOME_QUERIES and self._sandbox.store.exists():
            with contextlib.suppress(NotFound):
                return self._sandbox_client.send(query)
        return self._real_client.send(query, user_token)

    def _send_command(self, command: requests.Command[Any]) -> Any:
        try:
            return self._sandbox_client.send(command)
        except NotFound:
            raise NotFound("The jobs and runs of the real home cannot be started or changed while debugging.") from None

    def _find_run_read(self, request: requests.GetRun) -> Run | None:
        """Return the run that the recorded run used for the job and date of `request`, or None."""
        if request.name.endswith(FIRST_RUN_SUFFIX):
            return None
        runs_read = self._plan.target.runs_read
        matches = [run for run in runs_read if run.name == request.name and request.date in (None, run.date)]
        return max(matches, key=lambda run: (run.date, run.number), default=None)


def _make_task(run: Run) -> Task:
    """Return the task that repeats `run`. Its clock starts where that of `run` did."""
    start = run.started if run.started and not (run.slot and run.is_backfill_or_rerun) else run.slot
    return Task(
        run.number,
        run.attempt,
        run.id,
        run.name,
        run.description,
        run.options,
        run.date,
        "",
        slot=run.slot,
        now_shift=start - wall_clock() if start else 0,
        arguments=run.arguments,
        parameters=run.parameters,
    )


def _make_job_view(run: Run) -> requests.JobView:
    """Return the job that `current_job` would create for the submitted `run`."""
    return requests.JobView(Job("debug", run.name, run.owner, "once", run.description, options=run.options), "Running")
