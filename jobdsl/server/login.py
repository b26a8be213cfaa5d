"""Logins: the check that admin has a password, and the rate limit that all connections share."""

import contextlib
import threading
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection as Pipe

from jobdsl.errors import Error, Refused
from jobdsl.host.client import Transport
from jobdsl.scheduling import requests

FAILED_LOGIN_DELAY_SECONDS = 1.0
_SUCCESS = b"success"


def require_admin_password(host_client: Transport) -> None:
    """Raise `Error` if the home of `host_client` accepts a request without a login."""
    with contextlib.suppress(Refused):
        host_client.send(requests.WhoAmI())
        raise Error(
            "The user admin has no password, and a connection can run any code as your account. "
            """Set one first: jobdsl run -c 'changePwd("", "PASSWORD")'"""
        )


@contextlib.contextmanager
def acquire_login_permit(listener_pipe: Pipe) -> Iterator[None]:
    """Wait until the `LoginThrottle` behind `listener_pipe` permits a login. An exception marks it as failed."""
    listener_pipe.send_bytes(b"")
    listener_pipe.recv_bytes()
    outcome = b""
    try:
        yield
        outcome = _SUCCESS
    finally:
        listener_pipe.send_bytes(outcome)
        listener_pipe.recv_bytes()


class LoginThrottle:
    """Permits one login at a time and pauses after a failure, so that more connections give no more attempts."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def grant_permit(self, connection_pipe: Pipe) -> bool:
        """Serve one `acquire_login_permit` on `connection_pipe`, and return whether the login succeeded."""
        connection_pipe.recv_bytes()
        with self._lock:
            connection_pipe.send_bytes(b"")
            has_succeeded = connection_pipe.recv_bytes() == _SUCCESS
            if not has_succeeded:
                time.sleep(FAILED_LOGIN_DELAY_SECONDS)
        connection_pipe.send_bytes(b"")
        return has_succeeded
