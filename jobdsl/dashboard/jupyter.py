"""The dashboard as a page of the Jupyter server, behind Jupyter's authentication."""

import asyncio
import os
import threading
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
from jupyter_server.auth.decorator import allow_unauthenticated, authorized
from jupyter_server.base.handlers import JupyterHandler
from jupyter_server.utils import url_path_join
from tornado import web

from jobdsl.dashboard.links import PAGE_VARIABLE
from jobdsl.dashboard.page import COMMON_HEADERS, FRAME, MAX_BODY_BYTES, Document, build_page
from jobdsl.home import Home

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp

    from jobdsl.dashboard.api import Backend


def add_handlers(server: ServerApp) -> None:
    """Serve the page at `jobdsl/` under the base URL of `server`, and export that URL to its kernels."""
    root = url_path_join(server.base_url, "jobdsl")
    handlers = [
        (root, web.RedirectHandler, {"url": f"{root}/", "permanent": False}),
        (f"{root}/", _PageHandler),
        (f"{root}/frame", _FrameHandler),
        (f"{root}/api", _ApiHandler, {"backends": _Backends(Path(server.root_dir))}),
    ]
    server.web_app.add_handlers(".*$", handlers)
    os.environ[PAGE_VARIABLE] = f"{root}/"


class _Backends:
    """One `Backend` for each home, since a notebook's project may have its own home."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._backends_by_home: dict[Path, Backend] = {}
        self._lock = threading.Lock()

    def handle_batch(self, home_path: str, messages: object) -> list[dict[str, Any]]:
        # These take half a second to import, which would delay Jupyter's startup.
        from jobdsl.api.session import connect
        from jobdsl.dashboard.api import Backend
        from jobdsl.dashboard.messages import UiContext

        home = Home.find(home_path)
        # A link must not create a home in an arbitrary directory.
        if not (home.store.is_file() or home.path == Home.find().path):
            raise web.HTTPError(404, f"There are no jobs in {home.path} yet.")
        with self._lock:
            if home.path not in self._backends_by_home:
                self._backends_by_home[home.path] = Backend(
                    UiContext(connect(home.path, lasting=False), self._directory)
                )
        return self._backends_by_home[home.path].handle_batch(messages)


class _Handler(JupyterHandler):
    # Scheduling a file runs code, so it needs the same permission as using a kernel.
    auth_resource = "kernels"

    def send_body(self, body: bytes, media_type: str, policy: str = "default-src 'none'") -> None:
        headers = {"Content-Type": f"{media_type}; charset=utf-8", "Content-Security-Policy": policy}
        for name, value in (COMMON_HEADERS | headers).items():
            self.set_header(name, value)
        self.finish(body)

    def send_document(self, document: Document) -> None:
        self.send_body(document.html, "text/html", document.policy)


class _PageHandler(_Handler):
    @web.authenticated
    @authorized
    def get(self) -> None:
        self.xsrf_token  # noqa: B018  Reading it sets the cookie that the page's requests need.
        self.send_document(build_page("Jupyter"))


class _FrameHandler(_Handler):
    @allow_unauthenticated
    def get(self) -> None:
        self.send_document(FRAME)


class _ApiHandler(_Handler):
    def initialize(self, backends: _Backends) -> None:
        self._backends = backends

    def write_error(self, status_code: int, **details: Any) -> None:
        """Send the error for `status_code` as plain text, which the page displays."""
        reason = getattr(details.get("exc_info", [None, None])[1], "log_message", None) or "Jupyter returned an error."
        self.send_body(("Log in to Jupyter again." if status_code == 403 else reason).encode(), "text/plain")

    @web.authenticated
    @authorized(action="execute")
    async def post(self) -> None:
        if len(self.request.body) > MAX_BODY_BYTES:
            raise web.HTTPError(413, "A request has at most 64 KB.")
        replies = await asyncio.to_thread(
            self._backends.handle_batch, self.get_argument("home", ""), self.get_json_body()
        )
        self.send_body(msgspec.json.encode(replies), "application/json")
