"""Helpers that embed untrusted HTML safely in a notebook or the dashboard page."""

import re
from html import escape
from urllib.parse import quote

MUTED_STYLE = "opacity:.65"

# A run's output may contain scripts. Without allow-same-origin, the frame has an opaque origin.
SANDBOX = "allow-scripts"
FRAME_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline' 'unsafe-eval' blob:; style-src 'unsafe-inline'; "
    "img-src data: blob:; media-src data:; font-src data:; base-uri 'none'; form-action 'none'"
)
# The document is passed as the frame's name. A `srcdoc` frame could read the page's URL, which may contain a token.
FRAME_LOADER = (
    f'<!doctype html><meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{FRAME_POLICY}">'
    "<script>document.write(window.name)</script>"
)
FRAME_LOADER_URL = f"data:text/html,{quote(FRAME_LOADER)}"
# Jupyter's sanitizer removes the frame and keeps this text.
_UNTRUSTED_FALLBACK = "Jupyter hides this output because the notebook is not trusted. Run the cell again to see it."


def render_sandboxed_frame(document: str, title: str) -> str:
    """Return an iframe for `document`, whose scripts can access neither the parent page nor the network."""
    return (
        f'<iframe sandbox="{SANDBOX}" referrerpolicy="no-referrer" src="{FRAME_LOADER_URL}" title="{escape(title)}" '
        f'name="{escape(document)}" style="width:100%;height:36em;border:1px solid #8884;resize:vertical">'
        f"{_UNTRUSTED_FALLBACK}</iframe>"
    )


def disable_mathjax(html: str, style: str = "") -> str:
    """Wrap `html` so that MathJax does not parse dollar signs as formulas."""
    html = re.sub(r"(<[^>]*>)|\$", lambda match: match[1] or "<span>$</span>", html)
    return f'<div class="tex2jax_ignore mathjax_ignore" style="{style}">{html}</div>'
