"""The dashboard's HTML page, shared by both servers."""

import base64
import functools
import hashlib
from typing import NamedTuple

from jobdsl.dashboard import assets
from jobdsl.display.html import FRAME_LOADER, FRAME_POLICY, SANDBOX

MAX_BODY_BYTES = 2**16
COMMON_HEADERS = {"X-Content-Type-Options": "nosniff", "Referrer-Policy": "same-origin", "Cache-Control": "no-store"}
_PAGE_TEMPLATE = """\
<!doctype html>
<html lang="en" class="jobdsl-page">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>jobdsl</title>
<link rel="icon" href="data:,">
<style>{styles}</style>
<main data-server="{server}"></main>
<script type="module">{script}</script>
</html>
"""


class Document(NamedTuple):
    """HTML, and the content security policy that it must be sent with."""

    html: bytes
    policy: str


# It contains no data, so it needs no login. It has its own URL so that it does not inherit the page's policy.
FRAME = Document(FRAME_LOADER.encode(), f"sandbox {SANDBOX}; {FRAME_POLICY}; frame-ancestors 'self'")


@functools.cache
def build_page(server: str) -> Document:
    """Build the page. `server` is the name that the page shows when its server does not respond."""
    script = assets.bundle_script("page")
    styles = assets.read_styles()
    policy = (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(styles)}; connect-src 'self'; "
        "img-src data:; frame-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
    return Document(_PAGE_TEMPLATE.format(script=script, styles=styles, server=server).encode(), policy)


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
