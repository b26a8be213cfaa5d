"""Rendering of executed notebooks and interactive charts as complete HTML documents for a sandboxed frame."""

import importlib.util
import json
from collections.abc import Mapping
from html import escape
from pathlib import Path
from typing import Any

import msgspec

from jobdsl.errors import Error
from jobdsl.serialization.previews import PLOTLY_MIME_TYPE

_MAX_NOTEBOOK_BYTES = 64 * 2**20
_PLOTLY_CLASS = "jobdsl-plotly"
_DRAW_PLOTLY_SCRIPT = f"""
for (const container of document.querySelectorAll(".{_PLOTLY_CLASS}")) {{
  container.textContent = "";
  Plotly.newPlot(container, {{ ...JSON.parse(container.dataset.figure), config: {{ responsive: true }} }});
}}
"""
# `scrollIntoView` would also scroll the parent page.
_SCROLL_TO_ERROR_SCRIPT = """
addEventListener("load", () => {
  const failed = [...document.querySelectorAll(".output_error")].at(-1)?.closest(".cell");
  if (failed) scrollTo(0, failed.offsetTop - 12);
});
"""
# The sandbox can neither load another page nor open a tab, so a click on an external link reveals its URL.
_HANDLE_LINKS_SCRIPT = """
addEventListener("click", (event) => {
  const link = event.target.closest("a[href]");
  if (!link) return;
  event.preventDefault();
  const href = link.getAttribute("href");
  if (href.startsWith("#")) {
    const target = document.getElementById(href.slice(1)) ?? document.getElementById(decodeURIComponent(href.slice(1)));
    if (target) scrollBy(0, target.getBoundingClientRect().top);
  } else if (link.nextElementSibling?.className !== "link-url") {
    const url = Object.assign(document.createElement("code"), { className: "link-url", textContent: href });
    link.after(url);
    getSelection().selectAllChildren(url);
  }
});
"""


def render_notebook(notebook_json: bytes) -> str:
    """Render the cells and outputs of `notebook_json`. Raise `Error` if it is too large or invalid."""
    import nbformat
    from nbconvert import HTMLExporter
    from nbconvert.preprocessors import CoalesceStreamsPreprocessor

    if len(notebook_json) > _MAX_NOTEBOOK_BYTES:
        raise Error(f"The executed notebook is over {_MAX_NOTEBOOK_BYTES >> 20} MB. Download it instead.")
    try:
        notebook = nbformat.v4.reads(notebook_json.decode())
    except ValueError as error:
        raise Error(f"The executed notebook cannot be read: {error}") from error
    for cell in notebook.cells:
        for output in cell.get("outputs", ()):
            if "data" in output:
                output.data = _filter_mime_bundle(output.data)
    exporter = HTMLExporter(template_name="basic", exclude_anchor_links=True)
    # Keep only the last state of a progress bar, as Jupyter does.
    exporter.register_preprocessor(CoalesceStreamsPreprocessor, enabled=True)
    exporter.log.disabled = True
    return _wrap_document(exporter.from_notebook_node(notebook)[0])


def render_media(media: Mapping[str, Any]) -> str:
    """Render the Plotly or HTML entry of `media`, which is keyed by MIME type. Return "" if there is neither."""
    body = (
        _render_plotly_container(media[PLOTLY_MIME_TYPE]) if PLOTLY_MIME_TYPE in media else media.get("text/html", "")
    )
    return _wrap_document(body) if body else ""


def decode_charts(packed: bytes | None) -> tuple[list[bytes], list[str]]:
    """Return the PNG images and the JSON of the Plotly figures in `packed`, the content of a `.charts` file."""
    charts = msgspec.msgpack.decode(packed, type=list[bytes]) if packed else []
    figures = [chart.decode() for chart in charts if chart.startswith(b"{")]
    return [chart for chart in charts if not chart.startswith(b"{")], figures


def render_plotly_figures(figures: list[str]) -> str:
    """Render the JSON `figures` as one document. Return "" if there are none."""
    return _wrap_document("".join(map(_render_plotly_container, figures))) if figures else ""


def _filter_mime_bundle(bundle: Mapping[str, Any]) -> dict[str, Any]:
    """Return the MIME `bundle` without the representations that need Jupyter's scripts."""
    if PLOTLY_MIME_TYPE in bundle:
        return {"text/html": _render_plotly_container(json.dumps(bundle[PLOTLY_MIME_TYPE]))}
    supported = {mime_type: data for mime_type, data in bundle.items() if not mime_type.startswith("application/")}
    if "application/json" in bundle:
        supported["text/plain"] = json.dumps(bundle["application/json"], indent=2, ensure_ascii=False)
    return supported


def _render_plotly_container(figure: str) -> str:
    fallback_text = "This is a Plotly chart. Install plotly beside jobdsl to see it here."
    return f'<div class="{_PLOTLY_CLASS}" data-figure="{escape(figure)}">{fallback_text}</div>'


def _wrap_document(body: str) -> str:
    scripts = f"<script>{_SCROLL_TO_ERROR_SCRIPT}{_HANDLE_LINKS_SCRIPT}</script>"
    if _PLOTLY_CLASS in body and importlib.util.find_spec("plotly"):
        from plotly.offline import get_plotlyjs

        scripts += f"<script>{get_plotlyjs()}</script><script>{_DRAW_PLOTLY_SCRIPT}</script>"
    styles = Path(__file__).with_name("document.css").read_text(encoding="utf-8")
    return f"<style>{styles}</style><body>{body}{scripts}</body>"
