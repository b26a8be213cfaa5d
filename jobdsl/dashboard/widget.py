"""The dashboard as a notebook widget."""

import html
from datetime import datetime
from typing import Any

import anywidget
import msgspec
from IPython.display import display
from traitlets import Unicode

from jobdsl.api.session import Session, connect
from jobdsl.dashboard import assets
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.links import build_page_url
from jobdsl.dashboard.list_handlers import JobList, RunList
from jobdsl.dashboard.messages import UiContext
from jobdsl.dashboard.open_notebook import find_open_notebook
from jobdsl.display.grid import Grid
from jobdsl.display.html import FRAME_LOADER_URL, disable_mathjax
from jobdsl.display.text import format_field, format_job_status, truncate_text

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"
_MAX_SNAPSHOT_JOBS = 50
_MAX_CELL_LENGTH = 200
# A proxy may close the websocket, and so disconnect the kernel, if one message is large.
_MAX_PART_LENGTH = 2**19
_JOB_COLUMNS = ("name", "status", "schedule", "timezone", "next_slot", "last_outcome")
_RUN_COLUMNS = ("id", "status", "date", "started", "seconds", "detail")


class JobsWidget(anywidget.AnyWidget):
    """A live view of a session's jobs and runs. A saved notebook keeps them as static tables.

    The widget acts as the user of `session`. If that is None, it connects to the default home.
    """

    _esm = assets.bundle_script("widget")
    _css = assets.read_styles()
    frame_url = Unicode(FRAME_LOADER_URL).tag(sync=True)
    page_url = Unicode().tag(sync=True)
    notebook_path = Unicode().tag(sync=True)

    def __init__(self, session: Session | None = None) -> None:
        self._session = session or connect()
        self._backend = Backend(UiContext(self._session))
        super().__init__(page_url=build_page_url(self._session.home), notebook_path=str(find_open_notebook() or ""))
        self.add_traits(snapshot_class=Unicode(f"jobdsl-snapshot-{self.model_id}").tag(sync=True))
        self.on_msg(self._handle_comm_message)

    def _handle_comm_message(self, _widget: object, content: dict[str, Any], _buffers: object) -> None:
        text = msgspec.json.encode(self._backend.handle_batch(content["messages"])).decode()
        for start in range(0, len(text), _MAX_PART_LENGTH):
            end = start + _MAX_PART_LENGTH
            self.send({"id": content["id"], "part": text[start:end], "is_last": end >= len(text)})

    def _ipython_display_(self) -> None:
        # Use two outputs: for a widget whose kernel has exited, JupyterLab shows an error and never the other MIME
        # types. The live view hides the snapshot.
        snapshot = self._render_snapshot()
        view = {"version_major": 2, "version_minor": 1, "model_id": self.model_id}
        display({_WIDGET_VIEW: view, "text/plain": "Run this cell in Jupyter for a live dashboard."}, raw=True)
        display(snapshot, raw=True)

    def _render_snapshot(self) -> dict[str, str]:
        jobs = JobList(limit=_MAX_SNAPSHOT_JOBS).handle(self._backend.context)
        for row in jobs["rows"]:
            row["status"] = format_job_status(row["status"])
        runs = RunList().handle(self._backend.context)
        sections = {
            f"{'The first jobs' if jobs['next'] else 'Jobs'}, as of {_format_cell(self._session.now())}": (
                jobs,
                _JOB_COLUMNS,
            ),
            "Latest runs": (runs, _RUN_COLUMNS),
        }
        text_parts = []
        html_parts = []
        for title, (page, columns) in sections.items():
            grid = Grid(
                [column.replace("_", " ") for column in columns],
                [[_format_cell(row[column]) for column in columns] for row in page["rows"]],
            )
            text_parts += [title, grid.to_text() if grid.rows else "None."]
            html_parts += [f"<p><b>{html.escape(title)}</b></p>", grid.to_html() if grid.rows else "<p>None.</p>"]
        html_parts.append("<p>Run the cell again for the live dashboard.</p>")
        tables = f'<div class="{self.snapshot_class}">{disable_mathjax("".join(html_parts))}</div>'
        return {"text/plain": "\n".join(text_parts), "text/html": tables}


def _format_cell(value: object) -> str:
    text = truncate_text(format_field(value), _MAX_CELL_LENGTH)
    return f"{text} {value:%Z}" if isinstance(value, datetime) else text
