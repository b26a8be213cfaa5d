"""Embeds the local images of a notebook's Markdown, so that its executed copy shows them wherever it is opened."""

import base64
import contextlib
import functools
import mimetypes
import re
from pathlib import Path
from urllib.parse import unquote

from nbformat import NotebookNode

_MAX_TOTAL_BYTES = 16 * 2**20
# Code spans and blocks match first, without a target, so that their text stays unchanged.
_IMAGE_REFERENCE = re.compile(
    r"""(?P<fence>`+)(?s:.*?)(?P=fence)
    | (?P<markdown>!\[[^\[\]]*\]\(\s*)(?P<path><[^<>\n]+>|[^\s()]+)
    | (?P<html><img\b[^<>]*?\bsrc=["'])(?P<src>[^"'<>]+)""",
    re.VERBOSE,
)


def embed_local_images(notebook: NotebookNode, directory: Path) -> None:
    """Embed in `notebook` the image files that it references, relative to `directory`, up to `_MAX_TOTAL_BYTES`."""
    remaining_bytes = _MAX_TOTAL_BYTES

    def embed_image(match: re.Match[str], cell: NotebookNode) -> str:
        nonlocal remaining_bytes
        path = directory / unquote((match["path"] or match["src"] or "").strip("<>"))
        mime_type = mimetypes.guess_file_type(path)[0] or ""
        with contextlib.suppress(OSError, ValueError):
            if mime_type.startswith("image/") and path.is_file() and path.stat().st_size <= remaining_bytes:
                remaining_bytes -= path.stat().st_size
                data = base64.b64encode(path.read_bytes()).decode()
                if match["html"]:
                    return f"{match['html']}data:{mime_type};base64,{data}"
                # Markdown renderers reject some data URLs, such as those of SVG.
                name = f"embedded-{match.start()}{path.suffix}"
                cell.setdefault("attachments", {})[name] = {mime_type: data}
                return f"{match['markdown']}attachment:{name}"
        return match[0]

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _IMAGE_REFERENCE.sub(functools.partial(embed_image, cell=cell), cell.source)
