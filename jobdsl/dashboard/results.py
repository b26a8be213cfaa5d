"""Requests for one run's details, log, source and results. Nothing that a run stored is unpickled or executed."""

import contextlib
import mmap
import re
import tempfile
from pathlib import Path
from typing import Literal

from jobdsl.api.attachments import list_attachments, read_attachment
from jobdsl.api.handles import RunHandle
from jobdsl.api.session import Session
from jobdsl.dashboard.incidents import find_superseding_run, has_job
from jobdsl.dashboard.messages import Offset, Row, Text, UiContext, UiMessage
from jobdsl.dashboard.pipelines import find_blocking_jobs
from jobdsl.dashboard.serializers import clean_log, serialize_run, strip_ansi_codes
from jobdsl.dashboard.value_pages import extract_number, get_value_page, write_value
from jobdsl.display.documents import decode_charts, render_notebook, render_plotly_figures
from jobdsl.errors import Error, NotFound
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import ListOccurrences
from jobdsl.scheduling.records import Run
from jobdsl.scheduling.states import State
from jobdsl.sizes import format_size

_MAX_LOG_LENGTH = 100_000
_MAX_TREND_POINTS = 250
# Superseded and ad hoc runs are fetched too, and then discarded.
_MAX_TREND_RUNS = 1000
# If none of this many runs returned a number, assume that the job returns none.
_TREND_PROBE_RUNS = 5
_MAX_NUMBER_BYTES = 4096
_MAX_FILENAME_PART_LENGTH = 40


class _RunRequest(UiMessage):
    run: Text

    def get_run_handle(self, context: UiContext) -> RunHandle:
        """Return a handle for `run` in the session of `context`. The host checks that the user may read it."""
        return context.session.get_run(self.run, latest=False)


class RunDetails(_RunRequest):
    """Get a run's summary, its available outputs, and the jobs that it blocks or is blocked by."""

    def handle(self, context: UiContext) -> Row:
        session = context.session
        run = self.get_run_handle(context).record()
        has_file = {
            suffix: Path(session.home.get_run_file(run.id, suffix)).exists() for suffix in (".ipynb", ".charts")
        }
        return serialize_run(run) | {
            "active": run.active,
            "system": run.options.system,
            "timezone": run.options.timezone,
            "has_value": run.has_value,
            "has_notebook": has_file[".ipynb"],
            "has_charts": has_file[".charts"],
            "attachments": [
                {"name": name, "size": format_size(size)} for name, size in list_attachments(session.home, run).items()
            ],
            "can_rerun": has_job(session, run),
            "replaced_by": [serialize_run(later) | {"name": later.id}]
            if (later := find_superseding_run(session, run))
            else [],
            **find_blocking_jobs(session, run),
        }


class RunLog(_RunRequest):
    """Get the tail of the log. It is not incremental, because a log over its size limit is truncated in the middle."""

    def handle(self, context: UiContext) -> Row:
        handle = self.get_run_handle(context)
        try:
            log = handle.log()
        except NotFound as error:
            return {"message": str(error)}
        tail = clean_log(log[-_MAX_LOG_LENGTH:])
        if len(log) <= _MAX_LOG_LENGTH:
            return {"text": tail}
        return {
            "text": tail.partition("\n")[2] or tail,
            "message": "This is the end of the log. The download has it all.",
        }


class RunSource(_RunRequest):
    """Get the source code that the run executed."""

    def handle(self, context: UiContext) -> Row:
        return {"text": self.get_run_handle(context).source()}


class RunValue(_RunRequest):
    """Get a page of the run's value, or of the nested item at the indices in `path`."""

    path: tuple[Offset, ...] = ()
    offset: Offset = 0

    def handle(self, context: UiContext) -> Row:
        run = self.get_run_handle(context).record()
        try:
            return get_value_page(open_packed_value(context.session, run), self.path, self.offset)
        except Error as error:
            return {"message": str(error)}


class RunCharts(_RunRequest):
    """Get the run's charts as PNG images, and its Plotly figures as a document."""

    def handle(self, context: UiContext) -> Row:
        images, figures = decode_charts(self.get_run_handle(context).read_file(".charts"))
        return {"images": images, "document": render_plotly_figures(figures)}


class RunNotebook(_RunRequest):
    """Get the executed notebook as a document for a sandboxed frame."""

    def handle(self, context: UiContext) -> Row:
        handle = self.get_run_handle(context)
        try:
            return {"document": render_notebook(_read_notebook(handle))}
        except Error as error:
            return {"message": str(error)}


class Download(_RunRequest):
    """Write the log, the notebook, the attachment `name` or the value at `path` to a file for `DownloadPart`."""

    format: Literal["log", "ipynb", "csv", "spreadsheet.csv", "parquet", "json", "attachment"]
    path: tuple[Offset, ...] = ()
    name: Text = ""

    def handle(self, context: UiContext) -> Row:
        handle = self.get_run_handle(context)
        run = handle.record()
        name_parts = [run.name, str(run.date)]
        with contextlib.ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile())
            if self.format == "log":
                file.write(strip_ansi_codes(handle.log()).encode())
            elif self.format == "ipynb":
                file.write(_read_notebook(handle))
            elif self.format == "attachment":
                file.write(read_attachment(context.session.home, run, self.name))
            else:
                keys = write_value(open_packed_value(context.session, run), self.path, self.format, file)
                name_parts += map(_format_filename_part, keys, self.path, strict=True)
            key = context.downloads.add(file)
            on_failure.pop_all()
        filename = self.name if self.format == "attachment" else f"{'-'.join(name_parts)}.{self.format}"
        return {"name": filename, "key": key}


class DownloadPart(UiMessage):
    """Get the next chunk of a file that `Download` created."""

    key: Text

    def handle(self, context: UiContext) -> Row:
        data, is_last = context.downloads.read_next_part(self.key)
        return {"data": data, "is_last": is_last}


class Trend(UiMessage):
    """List the numeric values of the latest successful current runs of the job `name`, ordered by date."""

    name: Text

    def handle(self, context: UiContext) -> list[Row]:
        session = context.session
        occurrences = session.request(ListOccurrences([self.name], limit=_MAX_TREND_RUNS))
        current_numbers = {occurrence.number for occurrence in occurrences}
        runs = session.request(requests.ListRuns(self.name, (State.FINISHED,), limit=_MAX_TREND_RUNS))
        if occurrences:
            runs = [run for run in runs if run.number in current_numbers]
        else:  # A one-off job has no occurrences.
            runs = [run for run in runs if run.job and not run.is_ad_hoc]
        runs.sort(key=lambda run: (run.date, run.covered_slot or run.received), reverse=True)
        points: list[Row] = []
        for index, run in enumerate(runs[:_MAX_TREND_POINTS]):
            if index == _TREND_PROBE_RUNS and not points:
                break
            if number := _read_number(session, run):
                points.append({"id": run.id, "date": run.date, "stale": run.stale, **number})
        return points[::-1]


def open_packed_value(session: Session, run: Run) -> memoryview:
    """Return the packed value of `run`, memory-mapped if it is in a file. `run` must come from the host.

    Raise `NotFound` if there is no value.
    """
    if not run.has_value:
        raise NotFound("This run has no value.")
    if run.value:
        return memoryview(run.value)
    try:
        with Path(session.home.get_run_file(run.id, ".object")).open("rb") as file:
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except FileNotFoundError:
        raise NotFound(f"The value of the run {run.id} has been purged.") from None
    except (OSError, ValueError) as error:
        raise Error(f"The value cannot be read: {error}") from error


def _format_filename_part(key: str, index: int) -> str:
    """Return `key` as part of a file name. A key that had to be changed gets its `index`, so that it stays unique."""
    safe_key = re.sub(r"[^\w .]", "_", key)[:_MAX_FILENAME_PART_LENGTH]
    return key if safe_key == key else f"{safe_key}({index})"


def _read_number(session: Session, run: Run) -> Row | None:
    try:
        packed = open_packed_value(session, run)
        return extract_number(packed) if len(packed) <= _MAX_NUMBER_BYTES else None
    except Error:
        return None


def _read_notebook(handle: RunHandle) -> bytes:
    if (data := handle.read_file(".ipynb")) is None:
        raise NotFound("This run has no executed notebook.")
    return data
