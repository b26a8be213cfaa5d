"""Cards: a title, fields and sections, rendered as text and as HTML. All strings are escaped."""

import re
from dataclasses import dataclass, field
from html import escape
from typing import Any, NamedTuple

from jobdsl.display.html import MUTED_STYLE, disable_mathjax

# Jupyter removes style sheets from an untrusted notebook, so styles are inline. Greys are translucent, to suit both
# light and dark themes.
_MAX_TEXT_LENGTH = 20_000
_GREY = "#6b7280"
_COLOURS = {
    **dict.fromkeys(("new", "Finished", "exported", "applied"), "#15803d"),
    **dict.fromkeys(("updated", "submitted", "Running"), "#1d4ed8"),
    **dict.fromkeys(("Error", "Aborted", "needs attention"), "#b91c1c"),
    **dict.fromkeys(("paused", "Pausing", "Paused", "Skipped", "Missed", "Blocked"), "#b45309"),
    "stale": "#6d28d9",
}
_FRAME_STYLE = "border:1px solid #8884;border-left:4px solid {};border-radius:6px;padding:10px 14px;max-width:64em"
_HEADING_STYLE = "display:flex;flex-wrap:wrap;align-items:baseline;gap:2px 10px"
_BADGE_STYLE = "background:{};color:#fff;border-radius:9px;padding:1px 8px;font-size:.85em"
_FIELDS_STYLE = "display:grid;grid-template-columns:fit-content(40%) minmax(0,1fr);gap:2px 16px;margin-top:6px"
_TEXT_STYLE = "white-space:pre-wrap;overflow-wrap:anywhere"
_BLOCK_STYLE = (
    f"background:#8881;padding:8px;margin:4px 0;max-height:24em;overflow:auto;font-family:monospace;{_TEXT_STYLE}"
)
# A script's symbols, as in `IBM`MSFT, do not match.
_CODE_SPAN = re.compile(r"(?<![\w`])`([^`\n]*[^`\s])`(?![\w`])")


class CardField(NamedTuple):
    """A labelled line of a card. The label links to `link` if that is set."""

    label: str
    text: str
    link: str = ""


@dataclass
class Section:
    """A collapsible part of a card. `html`, if set, must already be escaped."""

    title: str
    text: str
    html: str = ""
    is_collapsed: bool = False

    def to_html(self) -> str:
        """Render the title above `html`, or above `text` if there is no HTML."""
        body = self.html or f'<pre style="{_BLOCK_STYLE}">{escape(self.text)}</pre>'
        summary = f'<summary style="cursor:pointer;font-weight:600">{escape(self.title)}</summary>'
        open_attribute = "" if self.is_collapsed else " open"
        return f'<details{open_attribute} style="margin-top:8px">{summary}{body}</details>'


@dataclass(repr=False)
class Card:
    """The output of a magic. `link` is the URL of its subject on the dashboard page."""

    title: str
    badges: list[str] = field(default_factory=list)
    fields: list[CardField] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    # The JobHandle, RunHandle or BackfillPlan that the card is about.
    handle: Any = None
    link: str = ""

    def __repr__(self) -> str:
        lines = [f"{self.title} ({', '.join(self.badges)})" if self.badges else self.title]
        fields = self._get_nonempty_fields()
        width = max((len(label) for label, _, _ in fields), default=0)
        lines += [f"  {label:{width}}  {_indent_continuation_lines(text, width + 4)}" for label, text, _ in fields]
        lines += [f"Note: {warning}" for warning in self.warnings]
        lines += [f"\n{section.title}\n  {_indent_continuation_lines(section.text, 2)}" for section in self.sections]
        return "\n".join(lines)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}

    def _repr_html_(self) -> str:
        colours = [_COLOURS.get(badge, _GREY) for badge in self.badges]
        parts = [f'<b style="font-size:1.1em;{_TEXT_STYLE}">{escape(self.title)}</b>']
        parts += [
            f'<span style="{_BADGE_STYLE.format(colour)}">{escape(badge)}</span>'
            for badge, colour in zip(self.badges, colours, strict=True)
        ]
        if self.link:
            parts.append(_render_link("Open in the dashboard", self.link))
        parts = [f'<div style="{_HEADING_STYLE}">{"".join(parts)}</div>']
        fields = "".join(
            f'<div style="{_TEXT_STYLE}">{_render_link(label, link)}</div>'
            f'<div style="{_TEXT_STYLE}">{_render_code_spans(text)}</div>'
            for label, text, link in self._get_nonempty_fields()
        )
        parts.append(f'<div style="{_FIELDS_STYLE}">{fields}</div>')
        parts += [
            f'<div style="margin-top:6px;{_TEXT_STYLE}"><b>Note:</b> {_render_code_spans(warning)}</div>'
            for warning in self.warnings
        ]
        parts += [section.to_html() for section in self.sections]
        return disable_mathjax("".join(parts), _FRAME_STYLE.format(colours[0] if colours else _GREY))

    def _get_nonempty_fields(self) -> list[CardField]:
        return [card_field for card_field in self.fields if card_field.text]


def truncate_middle(text: str) -> str:
    """Return `text` with its middle removed if it is longer than `_MAX_TEXT_LENGTH`."""
    omitted_count = len(text) - _MAX_TEXT_LENGTH
    if omitted_count <= 0:
        return text
    half = _MAX_TEXT_LENGTH // 2
    return f"{text[:half]}\n[... {omitted_count:,} characters are not shown ...]\n{text[-half:]}"


def _render_code_spans(text: str) -> str:
    """Escape `text`, and render the parts between backticks as code."""
    return _CODE_SPAN.sub(r"<code>\1</code>", escape(text))


def _render_link(text: str, link: str) -> str:
    if not link:
        return f'<span style="{MUTED_STYLE}">{escape(text)}</span>'
    return f'<a href="{escape(link)}" target="_blank" rel="noopener">{escape(text)}</a>'


def _indent_continuation_lines(text: str, width: int) -> str:
    return text.replace("\n", "\n" + " " * width)
