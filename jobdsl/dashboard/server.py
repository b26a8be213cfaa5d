"""The dashboard's HTTP server on the loopback interface.

Every request for data needs the token. It is never stored in a cookie, which a browser would send to other ports and on
behalf of other sites. The Host check prevents DNS rebinding, and the Origin check cross-origin requests.
"""

import hmac
import re
import secrets
import sys
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs

import msgspec

from jobdsl.api.session import Session
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.dashboard.page import COMMON_HEADERS, FRAME, MAX_BODY_BYTES, Document, build_page
from jobdsl.errors import Error

# Any port, since an SSH tunnel may change it.
_LOOPBACK = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")


class DashboardServer(ThreadingHTTPServer):
    """The server of `jobdsl ui`. `url` is the page's URL, including the token."""

    def __init__(self, session: Session, port: int = 0) -> None:
        try:
            super().__init__(("127.0.0.1", port), _Handler)
        except OSError as error:
            raise Error(f"Cannot listen on port {port}: {error.strerror}.") from error
        self.backend = Backend(UiContext(session))
        self.token = secrets.token_urlsafe(32)
        self.url = f"http://127.0.0.1:{self.server_port}/?token={self.token}"

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Report the error in `request`, unless the client has disconnected."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class _Handler(BaseHTTPRequestHandler):
    server: DashboardServer
    timeout = 30

    def do_GET(self) -> None:
        path, _, query = self.path.partition("?")
        if path == "/frame":
            self._send_document(FRAME)
        elif self._authorize_request(parse_qs(query).get("token", [""])[0], path == "/"):
            self._send_document(build_page("`jobdsl ui`"))

    def do_POST(self) -> None:
        if not self._authorize_request(
            self.headers.get("Authorization", "").removeprefix("Bearer "), self.path == "/api"
        ):
            return
        length = self.headers.get("Content-Length", "")
        if not re.fullmatch("[0-9]{1,9}", length) or int(length) > MAX_BODY_BYTES:
            self._reject_request(HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "A request must state a length of at most 64 KB.")
            return
        try:
            messages = msgspec.json.decode(self.rfile.read(int(length)))
        except ValueError, RecursionError:
            self._reject_request(HTTPStatus.BAD_REQUEST, "The request is not JSON.")
            return
        self._send_body(
            HTTPStatus.OK, msgspec.json.encode(self.server.backend.handle_batch(messages)), "application/json"
        )

    def log_message(self, format: str, *args: Any) -> None:
        """Discard the access log entry `format`: the page polls every second, and its URL contains the token."""

    def _authorize_request(self, token: str, is_valid_path: bool) -> bool:
        host = self.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host) or self.headers.get("Origin") not in (None, f"http://{host}"):
            self._reject_request(
                HTTPStatus.FORBIDDEN, "The Host and Origin headers must be the dashboard's loopback address."
            )
        elif not hmac.compare_digest(token.encode(), self.server.token.encode()):
            self._reject_request(HTTPStatus.FORBIDDEN, "The token is wrong. Open the address that `jobdsl ui` printed.")
        elif not is_valid_path:
            self._reject_request(HTTPStatus.NOT_FOUND, "The requested path does not exist.")
        else:
            return True
        return False

    def _reject_request(self, status: HTTPStatus, reason: str) -> None:
        self._send_body(status, reason.encode(), "text/plain")

    def _send_document(self, document: Document) -> None:
        self._send_body(HTTPStatus.OK, document.html, "text/html", document.policy)

    def _send_body(self, status: HTTPStatus, body: bytes, media_type: str, policy: str = "default-src 'none'") -> None:
        self.send_response(status)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Content-Security-Policy", policy)
        for name, value in COMMON_HEADERS.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)
