"""The heartbeat URL that a healthy scheduler requests every minute, so that an external monitor detects outages."""

import logging
import threading
import time
from collections.abc import Callable

from jobdsl.home import Home

_INTERVAL_SECONDS = 60.0
_TIMEOUT_SECONDS = 15.0

log = logging.getLogger(__name__)


class Heartbeat:
    """Sends each request from its own thread, so that a slow monitor delays no job."""

    def __init__(self, home: Home) -> None:
        self._home = home
        self._due_at = 0.0
        self._thread: threading.Thread | None = None
        self._failure = self._logged_failure = ""

    def send_if_due(self, is_healthy: Callable[[], bool]) -> None:
        """Request the heartbeat URL if the interval has elapsed, the previous request has ended and `is_healthy`."""
        if self._failure != self._logged_failure:
            self._logged_failure = self._failure
            log.warning("The heartbeat %s.", self._failure or "succeeds again")
        if time.monotonic() < self._due_at or (self._thread and self._thread.is_alive()):
            return
        url = self._home.reload_settings().heartbeat
        if url and not is_healthy():
            return
        self._due_at = time.monotonic() + _INTERVAL_SECONDS
        if url:
            self._thread = threading.Thread(target=self._request_url, args=[url], name="jobdsl heartbeat", daemon=True)
            self._thread.start()

    def _request_url(self, url: str) -> None:
        """Request `url`. A failure is recorded without the URL, which is often the monitor's only secret."""
        import requests

        try:
            with requests.get(url, timeout=_TIMEOUT_SECONDS, stream=True) as response:
                self._failure = "" if response.ok else f"got HTTP status {response.status_code}"
        except (OSError, ValueError) as error:
            self._failure = f"failed with {type(error).__name__}"
