"""Ignores the calls with which a scheduled notebook would trigger, schedule, edit or await itself.

A notebook is saved with the cells that manage its job. In a run, they would start runs without end, or undo edits.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from jobdsl.scheduling import requests
from jobdsl.scheduling.calling_notebook import CallingNotebook, GetCallingNotebook
from jobdsl.scheduling.occurrence_requests import RerunStale
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.records import Job

_GUARDED_REQUESTS = (
    requests.Trigger,
    requests.StartBackfill,
    RerunStale,
    requests.Submit,
    requests.Define,
    requests.DefineAll,
)


class NotebookGuard:
    """The guard of one connection, which sends its requests with `send`.

    `is_enabled` is False where the caller cannot be a scheduled notebook, to save a request.
    """

    def __init__(self, send: Callable[[requests.Request[Any]], Any], is_enabled: bool) -> None:
        self.ignored_count = 0
        self._send = send
        self._is_enabled = is_enabled

    def get_notebook(self, request: requests.Request[Any] | None = None) -> CallingNotebook | None:
        """Return the scheduled notebook that this process belongs to, or None. It says whether `request` starts it."""
        if not self._is_enabled:
            return None
        query = GetCallingNotebook()
        if isinstance(request, requests.Trigger):
            # Parameters that equal the job's own do not make a run ad hoc, so followers may run in any case.
            query = GetCallingNotebook(request.job, True, request.downstream)
        elif isinstance(request, requests.StartBackfill):
            query = GetCallingNotebook(request.job, request.downstream, request.downstream)
        notebook: CallingNotebook | None = self._send(query)
        self._is_enabled = notebook is not None
        return notebook

    def ignore_wait(self, run_id: str) -> bool:
        """Return whether `run_id` is the notebook's own run, and if so log that the wait is ignored."""
        notebook = self.get_notebook()
        if notebook is None or run_id not in (notebook.run.id, notebook.run.public_id):
            return False
        self._log_ignored(f"follow or wait for {run_id}")
        return True

    def send(self, request: requests.Request[Any]) -> Any:
        """Send `request` and return its response. If it concerns the notebook's own job, respond without sending it."""
        if not isinstance(request, _GUARDED_REQUESTS) or (notebook := self.get_notebook(request)) is None:
            return self._send(request)
        match request:
            case requests.Trigger() if notebook.starts_notebook:
                self._log_ignored(f"run {self._get_job_name(request.job)}")
                return notebook.run.id
            case requests.StartBackfill(dry_run=False) if notebook.starts_notebook:
                self._log_ignored(f"re-run or backfill {self._get_job_name(request.job)}")
                return requests.BackfillPlan("", notebook.run.options.timezone, [], [], [])
            case RerunStale(dry_run=False):
                planned = self._send(replace(request, dry_run=True)).planned
                if any(_find_job(notebook, run.name) for run in planned):
                    self._log_ignored("re-run stale results")
                    return requests.BackfillPlan("", notebook.run.options.timezone, [], [], [])
            case requests.Submit() if _has_notebook_body(request.program, notebook):
                self._log_ignored(f"submit {Path(notebook.path).name}")
                return [notebook.run.id] * len(request.calls)
            case requests.Define() if _is_own_definition(request, notebook):
                self._log_ignored(f"{'edit' if request.edits else 'schedule'} {request.name}")
                job = Job("", request.name, notebook.run.owner, request.kind)
                view = _find_job(notebook, request.edits or request.name) or requests.JobView(job, "Unknown")
                return requests.Defined(view, "unchanged", [])
            case requests.DefineAll(dry_run=False):
                request = replace(request, definitions=self._restore_own_definitions(request.definitions, notebook))
        return self._send(request)

    def _restore_own_definitions(
        self, definitions: list[requests.Define], notebook: CallingNotebook
    ) -> list[requests.Define]:
        """Return `definitions` with the notebook's own jobs as they are stored. If omitted, they could be pruned."""
        selected = []
        for definition in definitions:
            if not _is_own_definition(definition, notebook):
                selected.append(definition)
                continue
            self._log_ignored(f"schedule {definition.name}")
            if view := _find_job(notebook, definition.name):
                selected.append(self._send(requests.GetDefinition(view.job.key)))
        return selected

    def _get_job_name(self, name_or_key: str) -> str:
        return str(self._send(requests.GetJob(name_or_key)).job.name)

    def _log_ignored(self, action: str) -> None:
        self.ignored_count += 1
        # A warning could go to a card instead of the log.
        sys.stdout.write(f"Note: the call to {action} was ignored, because this is a run of the notebook itself.\n")


def _find_job(notebook: CallingNotebook, name_or_key: str) -> requests.JobView | None:
    return next((view for view in notebook.jobs if name_or_key in (view.job.key, view.job.name)), None)


def _has_notebook_body(program: Program | None, notebook: CallingNotebook) -> bool:
    path = program.body.path if program else None
    return path is not None and path.resolve() == Path(notebook.path).resolve()


def _is_own_definition(request: requests.Define, notebook: CallingNotebook) -> bool:
    if request.edits:
        return _find_job(notebook, request.edits) is not None
    view = _find_job(notebook, request.name)
    replaces_job = view is not None and "once" not in (request.kind, view.job.kind)
    return replaces_job or _has_notebook_body(request.program, notebook)
