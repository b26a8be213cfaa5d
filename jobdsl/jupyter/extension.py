"""The server extension: it starts the homes registered for autostart, and prevents idle culling while jobs are due."""

import atexit
import contextlib
import threading
import time
from datetime import UTC, datetime

from jupyter_server.serverapp import ServerApp

from jobdsl.api.session import connect
from jobdsl.dashboard.jupyter import add_handlers
from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.autostart import list_jupyter_homes
from jobdsl.host.client import Client
from jobdsl.scheduling.requests import GetStatus

# The server treats each setting whose name ends in `_last_activity` as activity, and reports it to JupyterHub.
_ACTIVITY_SETTING = "jobdsl_last_activity"
_POLL_INTERVAL_SECONDS = 5.0


def _load_jupyter_server_extension(server: ServerApp) -> None:
    add_handlers(server)
    threading.Thread(target=_start_and_watch, args=[server], name="jobdsl extension", daemon=True).start()


def _start_and_watch(server: ServerApp) -> None:
    """Start the registered homes, then report their activity to `server`.

    It runs in a thread, so as not to block it.
    """
    for home in list_jupyter_homes():
        try:
            _start_scheduler(home)
            server.log.info("jobdsl: started the scheduler of %s", home.path)
        except (Error, OSError) as error:
            server.log.error("jobdsl: cannot start the scheduler of %s: %s", home.path, error)
    while True:
        with contextlib.suppress(OSError):
            if any(map(_has_work_to_keep_alive, [Home.find(), *list_jupyter_homes()])):
                server.web_app.settings[_ACTIVITY_SETTING] = datetime.now(UTC)
        time.sleep(_POLL_INTERVAL_SECONDS)


def _start_scheduler(home: Home) -> None:
    """Start the scheduler of `home`.

    Closing the session hands over to a background process; otherwise the server hosts.
    """
    if not home.path.is_dir():
        raise Error(f"The home {home.path} does not exist. Unregister it with `jobdsl autostart --jupyter --remove`.")
    session = connect(home.path)
    atexit.register(session.close)
    error_message = session.status().fault
    if home.settings.background:
        session.close()
    if error_message:
        raise Error(error_message)


def _has_work_to_keep_alive(home: Home) -> bool:
    """Return whether `home` has running or scheduled work and `keep_alive` set.

    This neither hosts nor starts anything.
    """
    with contextlib.suppress(Error), contextlib.closing(Client(home, timeout_seconds=5.0, awaits_host=False)) as client:
        if home.settings.keep_alive:
            status = client.send(GetStatus())
            return bool(status.running or (status.pending and status.scheduling))
    return False
