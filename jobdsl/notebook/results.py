"""The sections of `%job` for a run's outputs: its notebook, charts and value, and the changes in that value."""

import base64
import itertools
import shlex
from collections.abc import Iterator
from decimal import Decimal
from html import escape
from typing import Any

from pandas.api.types import infer_dtype

from jobdsl.api.attachments import list_attachments, read_attachment
from jobdsl.api.handles import RunHandle
from jobdsl.api.session import Session
from jobdsl.dashboard.results import open_packed_value
from jobdsl.display.documents import decode_charts, render_media, render_notebook, render_plotly_figures
from jobdsl.display.grid import Grid
from jobdsl.display.html import MUTED_STYLE, render_sandboxed_frame
from jobdsl.display.summaries import is_collection, is_number, iter_items, summarize_value
from jobdsl.display.text import ELLIPSIS, format_count
from jobdsl.display.views import Opaque, TableView, format_value, load_view
from jobdsl.errors import Error
from jobdsl.notebook.cards import Section, truncate_middle
from jobdsl.scheduling.requests import GetPreviousRun
from jobdsl.sizes import format_size

_MAX_ITEMS = 200
# A card is saved in its notebook, so it embeds at most this many bytes of attachments.
_MAX_EMBEDDED_BYTES = 5 * 10**6


def build_result_sections(session: Session, handle: RunHandle) -> list[Section]:
    """Return a section for each output that the run of `handle` has. Nothing that it stored is unpickled."""
    sections = [_build_notebook_section(handle), _build_charts_section(handle), _build_attachments_section(handle)]
    if handle.record().has_value:
        try:
            value = load_view(open_packed_value(session, handle.record()))
            # A notebook's value is its last output, which the notebook section already shows.
            sections.append(Section("Value", *_render_value(value), is_collapsed=bool(sections[0])))
            sections.append(_compare_with_previous_value(session, handle, value))
        except Error as error:
            sections.append(Section("Value", str(error)))
    return [section for section in sections if section]


def _build_notebook_section(handle: RunHandle) -> Section | None:
    if (notebook_json := handle.read_file(".ipynb")) is None:
        return None
    try:
        frame = render_sandboxed_frame(render_notebook(notebook_json), "Executed notebook")
    except Error as error:
        return Section("Notebook", str(error))
    return Section("Notebook", f"`jobdsl result {handle.id} --notebook FILE` saves the executed copy.", frame)


def _build_charts_section(handle: RunHandle) -> Section | None:
    images, figures = decode_charts(handle.read_file(".charts"))
    html = "".join(map(_render_image, images))
    if figures:
        html += render_sandboxed_frame(render_plotly_figures(figures), "Plotly charts")
    return Section("Charts", format_count(len(images) + len(figures), "chart"), html) if html else None


def _build_attachments_section(handle: RunHandle) -> Section | None:
    home = handle.session.home
    run = handle.record()
    remaining_bytes = _MAX_EMBEDDED_BYTES
    command = f"jobdsl result {shlex.quote(handle.id)} --attachments DIR"
    lines = []
    html_lines = []
    for name, size in list_attachments(home, run).items():
        lines.append(f"{name} ({format_size(size)})")
        if size > remaining_bytes:
            html_lines.append(f"{escape(lines[-1])}: use the dashboard, or <code>{escape(command)}</code>")
            continue
        remaining_bytes -= size
        url = f"data:application/octet-stream;base64,{base64.b64encode(read_attachment(home, run, name)).decode()}"
        html_lines.append(f'<a href="{url}" download="{escape(name)}">{escape(name)}</a> ({format_size(size)})')
    text = "\n".join([*lines, f"`{command}` saves them."])
    return Section("Attachments", text, "<br>".join(html_lines)) if lines else None


def _render_image(png: bytes) -> str:
    source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
    return f'<img src="{source}" alt="Chart" style="max-width:100%;background:#fff">'


def _render_value(value: Any) -> tuple[str, str]:
    """Return `value` as text and as HTML. The HTML is empty if the text is sufficient."""
    if isinstance(value, TableView):
        grid = Grid.preview_table(value, summarize_value(value))
        return truncate_middle(grid.to_text()), grid.to_html()
    if isinstance(value, Opaque):
        if document := render_media(value.media):
            return summarize_value(value), render_sandboxed_frame(document, value.kind)
        png = value.media.get("image/png")
        return summarize_value(value), _render_image(png) if png else ""
    if not is_collection(value):
        return truncate_middle(format_value(value)) or repr(value), ""
    text_parts: list[str] = []
    html_parts: list[str] = []
    for key, item in itertools.islice(_iter_leaves(value), _MAX_ITEMS + 1):
        text, html = _render_value(item) if not is_collection(item) else (summarize_value(item), "")
        if len(text_parts) == _MAX_ITEMS:
            key, text, html = ELLIPSIS, ELLIPSIS, ""
        text_parts.append(f"{key}:\n{text}" if "\n" in text else f"{key}: {text}")
        line = f'<span style="{MUTED_STYLE}">{escape(key)}</span> {escape(summarize_value(item) if html else text)}'
        details = f'<details><summary style="cursor:pointer">{line}</summary>{html}</details>'
        html_parts.append(details if html else f"<div>{line}</div>")
    return truncate_middle("\n".join(text_parts)) or summarize_value(value), "".join(html_parts)


def _iter_leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of the nested `value` with its key path, prefixed by `prefix`."""
    for key, item in iter_items(value):
        if is_collection(item) and len(item):
            yield from _iter_leaves(item, f"{prefix}{key} › ")
        else:
            yield prefix + key, item


def _compare_with_previous_value(session: Session, handle: RunHandle, value: Any) -> Section | None:
    previous_run = session.request(GetPreviousRun(handle.id))
    if previous_run is None:
        return None
    title = f"Value against {previous_run.id} ({previous_run.date})"
    try:
        previous_value = load_view(open_packed_value(session, previous_run))
    except Error as error:
        return Section(title, str(error))
    old, new = (dict(_iter_leaves(root)) if is_collection(root) else {"": root} for root in (previous_value, value))
    lines = (
        f"{key}: {line}" if key else line
        for key in {**old, **new}
        for line in (
            _diff_values(old[key], new[key]) if key in old and key in new else [_describe_key_change(key in new, key)]
        )
    )
    changes = "\n".join(itertools.islice(lines, _MAX_ITEMS))
    has_tables = any(isinstance(item, TableView) for item in new.values())
    no_change_text = "The rows, columns and totals are the same." if has_tables else "No difference shows."
    return Section(title, truncate_middle(changes) or no_change_text)


def _describe_key_change(is_new: bool, key: str) -> str:
    if not key:
        return "It is another kind of value."
    return "new" if is_new else "gone"


def _diff_values(old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, TableView) and isinstance(new, TableView):
        yield from _diff_tables(old, new)
    elif is_number(old) and is_number(new):
        yield from _diff_numbers("", old, new)
    elif summarize_value(old) != summarize_value(new):
        yield f"{summarize_value(old)} → {summarize_value(new)}"


def _diff_tables(old: TableView, new: TableView) -> Iterator[str]:
    yield from _diff_numbers("Rows: ", len(old), len(new))
    old_types, new_types = (dict(zip(table.names, table.types, strict=True)) for table in (old, new))
    for heading, present, other_types in (
        ("New columns", new_types, old_types),
        ("Columns gone", old_types, new_types),
    ):
        if names := [name for name in present if name not in other_types]:
            yield f"{heading}: {', '.join(names)}"
    old_totals, new_totals = _sum_columns(old), _sum_columns(new)
    for name, type_name in new_types.items():
        if old_types.get(name, type_name) != type_name:
            yield f"Type of {name}: {old_types[name]} → {type_name}"
        if name in old_totals and name in new_totals:
            yield from _diff_numbers(f"Total of {name}: ", old_totals[name], new_totals[name])


def _sum_columns(table: TableView) -> dict[str, Any]:
    totals: dict[str, Any] = {}
    for name, (_, column) in list(zip(table.names, table.to_pandas().items(), strict=True))[table.label_count :]:
        numbers = column.dropna()
        if (kind := infer_dtype(numbers)) == "floating":
            # The last digits of a sum of floats depend on the order of its rows.
            totals[name] = float(f"{numbers.astype('float64').sum():.14g}")
        elif kind in ("integer", "decimal"):
            # A sum of 64-bit integers can overflow, so use Python integers.
            totals[name] = sum(numbers.tolist())
    return totals


def _diff_numbers(label: str, old: Any, new: Any) -> Iterator[str]:
    before, after = (Decimal(format_value(number) or "nan") for number in (old, new))
    if before != after and not (before.is_nan() and after.is_nan()):
        difference = f" ({after - before:+,})" if before.is_finite() and after.is_finite() else ""
        yield f"{label}{before:,} → {after:,}{difference}"
