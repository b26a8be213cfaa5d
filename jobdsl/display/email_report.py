"""The email report of a finished run. It includes the run's output, and lists whatever was omitted."""

import codecs
import csv
import functools
import html
import io
import json
import mimetypes
import os
import re
import shlex
from collections.abc import Callable
from email.message import EmailMessage
from typing import Any

from jobdsl.api.handles import RunHandle
from jobdsl.api.listing_rows import describe_run_marks
from jobdsl.display.documents import decode_charts, render_plotly_figures
from jobdsl.display.grid import Grid
from jobdsl.display.text import truncate_text
from jobdsl.display.views import Opaque, TableView, format_value, iter_parts, load_view, to_json_value
from jobdsl.redaction import find_secrets, mask_secrets, mask_variables
from jobdsl.serialization.previews import PLOTLY_MIME_TYPE

_MAX_INLINE_ROWS = 50
_MAX_INLINE_COLUMNS = 30
_MAX_ATTACHMENTS = 20
# Most mail servers reject a message over 25 MB, and base64 adds a third.
_MAX_ATTACHMENT_BYTES = 15 * 2**20
# A notification's text may be truncated beyond these limits.
_MAX_TEXT_ROWS = 10
_MAX_TEXT_LENGTH = 300
_STATIC_MIME_TYPES = {"text/html", "text/markdown", "text/latex", "image/png", "image/jpeg", "image/svg+xml"}
_WIDGET_MIME_TYPE = "application/vnd.jupyter.widget-view+json"


class EmailReport:
    """The body and attachments of one message. `text` is the notification's text, with the value in console format."""

    def __init__(self, run_id: str, text: str, with_files: bool = True) -> None:
        self.warnings: list[str] = []
        self._run_id = run_id
        self._text = text
        self._remaining_bytes = _MAX_ATTACHMENT_BYTES if with_files else 0
        self._sections: list[str] = []
        self._attachments: dict[str, bytes] = {}
        self._omitted_files: list[str] = []
        # The attachments that the run supplied, whose encoding is unknown.
        self._run_filenames: set[str] = set()

    def add_run(self, run: RunHandle) -> None:
        """Add the files that `run` attached, and its executed notebook or else its value and charts."""
        for filename, content in run.attachments().items():
            if len(content) > self._remaining_bytes or len(self._attachments) >= _MAX_ATTACHMENTS:
                self._omitted_files.append(filename)
            else:
                self._attachments[filename] = content
                self._run_filenames.add(filename)
                self._remaining_bytes -= len(content)
        if run.record().stale:
            self.warnings.append(describe_run_marks(run.record()))
        notebook = run.read_file(".ipynb")
        if notebook:
            self._attach_file("", "html", lambda: self._render_notebook(notebook))
        else:
            images, figures = decode_charts(run.read_file(".charts"))
            for number, image in enumerate(images, 1):
                self._attach_file(f"chart-{number}", "png", functools.partial(bytes, image))
            if figures:
                self._attach_file("charts", "html", lambda: _wrap_page(render_plotly_figures(figures)))
        try:
            value = load_view(run.get_packed_result())
            if not notebook:
                self.add_value(value)
            # The notebook shows only its first and last rows.
            elif isinstance(value, TableView) and len(value) > _MAX_TEXT_ROWS:
                self._attach_table("", value)
        except Exception as error:  # No value may prevent the notification that the run has finished.
            self.warnings.append(_redact_secrets(f"The value was left out. {error}"))

    def add_value(self, value: Any) -> None:
        """Add `value`, from `load_view`: each table as its first rows and a CSV attachment, each image as a file."""
        for path, part in iter_parts(value):
            name = _redact_secrets(".".join(path))
            if isinstance(part, Opaque):
                self._add_object(name, part)
            elif part.form == "table" or len(part) > _MAX_TEXT_ROWS:
                if len(self._sections) < _MAX_ATTACHMENTS:
                    heading = f"<h3>{html.escape(name)}</h3>" if name else ""
                    self._sections.append(heading + _render_table(part))
                self._attach_table(name, part)
                if len(part) > _MAX_INLINE_ROWS and part.html:
                    self._attach_file(name, "html", functools.partial(_wrap_page, _redact_html(part.html)))
        if not isinstance(value, TableView | Opaque):
            if self._sections:
                self._sections.insert(
                    0, f"<pre>{html.escape(truncate_text(_redact_secrets(format_value(value)), 10_000))}</pre>"
                )
            if len(text := format_value(value)) > _MAX_TEXT_LENGTH and isinstance(value, str):
                self._attach_file("", "txt", lambda: _redact_secrets(text))
            elif len(text) > _MAX_TEXT_LENGTH:
                self._attach_file(
                    "", "json", lambda: _redact_secrets(json.dumps(to_json_value(value), indent=2, ensure_ascii=False))
                )

    def write_to(self, message: EmailMessage) -> None:
        """Set the body and attachments of `message`."""
        warnings = list(dict.fromkeys(self.warnings))
        if self._omitted_files:
            names = ", ".join(self._omitted_files[:10])
            if len(self._omitted_files) > 10:
                names += ", …"
            command = f"jobdsl result {shlex.quote(self._run_id)}"
            warnings.append(f"Left out, as too large to attach: {names}. `{command}` gives the whole result.")
        message.set_content("\n\n".join([self._text, *warnings]).encode(errors="replace").decode())
        if self._sections:
            headline, *footer = (f"<p>{html.escape(line)}</p>" for line in [self._text.partition("\n")[0], *warnings])
            page = "\n".join([headline, *self._sections, *footer])
            message.add_alternative(page.encode(errors="replace").decode(), "html")
        for name, content in self._attachments.items():
            mime_type, compression = mimetypes.guess_file_type(name)
            # A message/* part cannot be base64-encoded.
            if mime_type is None or compression or mime_type.startswith(("message/", "multipart/")):
                mime_type = "application/octet-stream"
            main_type, subtype = mime_type.split("/")
            charset = {"charset": "utf-8"} if main_type == "text" and name not in self._run_filenames else None
            message.add_attachment(content, main_type, subtype, filename=name, params=charset)

    def _add_object(self, name: str, part: Opaque) -> None:
        subject = f"The {part.kind} '{name}'" if name else f"The {part.kind}"
        if "image/png" in part.media:
            self._attach_file(name, "png", lambda: part.media["image/png"])
        elif PLOTLY_MIME_TYPE in part.media and (
            chart := _render_plotly(_redact_json(json.loads(part.media[PLOTLY_MIME_TYPE])), with_library=True)
        ):
            self._attach_file(name, "html", lambda: _wrap_page(chart))
            self.warnings.append(f"{subject} is in the attached page. Open that in a browser.")
        elif "text/html" in part.media:
            self._attach_file(name, "html", lambda: _wrap_page(_redact_html(part.media["text/html"])))
        elif not part.text or PLOTLY_MIME_TYPE in part.media:
            self.warnings.append(f"{subject} was left out, because mail cannot show it. Load the result in Python.")
        elif len(part.text) > _MAX_TEXT_LENGTH:
            self._attach_file(name, "txt", lambda: _redact_secrets(part.text))

    def _attach_table(self, name: str, table: TableView) -> None:
        def render_csv() -> bytes | None:
            if len(table) * len(table.names) > self._remaining_bytes:
                return None
            table.write_csv(file := io.BytesIO(), for_spreadsheet=True)
            return _redact_csv(file.getvalue())

        self._attach_file(name, "csv", render_csv)

    def _attach_file(self, name: str, suffix: str, render_content: Callable[[], str | bytes | None]) -> None:
        stem = re.sub(r"[^\w.-]+", "_", "-".join(filter(None, [self._run_id, name])))[:100]
        filename = (
            f"{stem}-{len(self._attachments)}.{suffix}"
            if f"{stem}.{suffix}" in self._attachments
            else f"{stem}.{suffix}"
        )
        content = render_content() if self._remaining_bytes and len(self._attachments) < _MAX_ATTACHMENTS else None
        content = content.encode(errors="replace") if isinstance(content, str) else content
        if content is None or len(content) > self._remaining_bytes:
            self._omitted_files.append(filename)
        elif (
            content not in self._attachments.values() or suffix != "png"
        ):  # A returned figure may also have been drawn.
            self._attachments[filename] = content
            self._remaining_bytes -= len(content)

    def _render_notebook(self, notebook_json: bytes) -> str:
        """Render `notebook_json` as an HTML page without its code cells' source."""
        import nbconvert
        import nbformat

        notebook = nbformat.reads(notebook_json.decode(), as_version=4)
        outputs = [(cell, output) for cell in notebook.cells for output in cell.get("outputs", []) if "data" in output]
        has_library = False
        for cell, output in outputs:
            data = output["data"]
            if (
                PLOTLY_MIME_TYPE in data
                and "image/png" not in data
                and (chart := _render_plotly(data[PLOTLY_MIME_TYPE], not has_library))
            ):
                output["data"] = {"text/html": chart}
                has_library = True
                self.warnings.append("The report has interactive charts. Open it in a browser to see them.")
            elif "application/json" in data and not _STATIC_MIME_TYPES & data.keys():
                output["data"] = {"text/plain": json.dumps(data["application/json"], indent=2, ensure_ascii=False)}
            elif _WIDGET_MIME_TYPE in data or not (_STATIC_MIME_TYPES & data.keys() or data.keys() <= {"text/plain"}):
                mime_types = ", ".join(sorted(data.keys() - {"text/plain"}))
                cell_number = notebook.cells.index(cell) + 1
                warning = f"An output of cell {cell_number} was left out, as mail cannot show {mime_types}."
                output["data"] = {"text/plain": f"{data.get('text/plain', '')}\n[{warning}]".strip()}
                self.warnings.append(warning)
        exporter = nbconvert.HTMLExporter(template_name="classic", exclude_input=True, exclude_output_prompt=True)
        return str(exporter.from_notebook_node(nbformat.from_dict(notebook))[0])


def _render_plotly(figure: dict[str, Any], with_library: bool) -> str:
    """Render `figure` as HTML that needs no network. Return "" if Plotly is not installed."""
    try:
        import plotly.io
    except ImportError:
        return ""
    chart = plotly.io.to_html(figure, include_plotlyjs=with_library, full_html=False, validate=False)
    # plotly.js may register with the page's AMD loader instead of defining its global.
    return (
        f"<script>var loader = window.define; window.define = undefined</script>{chart}"
        "<script>window.define = loader</script><noscript>Open this page in a browser to see the chart.</noscript>"
    )


def _render_table(table: TableView) -> str:
    if table.html and len(table) <= _MAX_INLINE_ROWS and len(table.html) < 2**20:
        return _redact_html(table.html)
    grid = Grid.from_range(table, 0, _MAX_INLINE_ROWS, _MAX_INLINE_COLUMNS)
    secrets = find_secrets(os.environ)
    grid.names, *grid.rows = ([mask_secrets(cell, secrets) for cell in row] for row in [grid.names, *grid.rows])
    if len(table) > _MAX_INLINE_ROWS or len(table.names) > _MAX_INLINE_COLUMNS:
        grid.caption = f"This is the beginning of {len(table):,} rows and {len(table.names):,} columns."
    return grid.to_html(has_borders=True)


def _redact_secrets(text: str) -> str:
    """Redact from `text` the same secrets as from the notification's text."""
    return mask_secrets(text, find_secrets(os.environ))


def _redact_html(markup: str) -> str:
    return mask_variables(markup, find_secrets(os.environ), "&lt;{}&gt;")


def _redact_json(value: Any) -> Any:
    """Redact each string in the decoded JSON `value`."""
    secrets = find_secrets(os.environ)

    def redact_node(node: Any) -> Any:
        if isinstance(node, dict):
            return {key: redact_node(item) for key, item in node.items()}
        if isinstance(node, list):
            return list(map(redact_node, node))
        return mask_secrets(node, secrets) if isinstance(node, str) else node

    return redact_node(value)


def _redact_csv(content: bytes) -> bytes:
    """Redact the CSV `content` cell by cell, so that no match spans a delimiter."""
    secrets = find_secrets(os.environ)
    text = content.decode("utf-8-sig")
    if mask_secrets(text, secrets) == text:
        return content
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    rows = csv.reader(io.StringIO(text, newline=""))
    csv.writer(output := io.StringIO()).writerows([mask_secrets(cell, secrets) for cell in row] for row in rows)
    return output.getvalue().encode("utf-8-sig" if content.startswith(codecs.BOM_UTF8) else "utf-8")


def _wrap_page(content: str) -> str:
    return f'<!doctype html><meta charset="utf-8">{content}'
