"""Finds the file of the notebook that this kernel runs."""

import contextlib
import json
import os
import urllib.request
from pathlib import Path

from IPython.core.getipython import get_ipython

_TIMEOUT_SECONDS = 5


def find_open_notebook() -> Path | None:
    """Return the path of the notebook that this kernel belongs to, or None if it is unknown or was never saved."""
    namespace = getattr(get_ipython(), "user_ns", {})
    # VS Code sets the first variable. Jupyter sets the second when the kernel starts, so a rename makes it stale.
    name = namespace.get("__vsc_ipynb_file__") or _query_server_sessions() or namespace.get("__session__")
    path = Path(name or "")
    return path.absolute() if path.suffix.lower() == ".ipynb" and path.is_file() else None


def _query_server_sessions() -> Path | None:
    """Return the current path of this kernel's notebook, according to the Jupyter server that started the kernel."""
    from ipykernel.connect import get_connection_file

    with contextlib.suppress(OSError, RuntimeError, ValueError, KeyError):
        connection_file = Path(get_connection_file())
        server = json.loads(connection_file.with_name(f"jpserver-{os.environ['JPY_PARENT_PID']}.json").read_bytes())
        headers = {"Authorization": f"token {server['token']}"}
        request = urllib.request.Request(f"{server['url']}api/sessions", headers=headers)
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(request, timeout=_TIMEOUT_SECONDS) as response:
            sessions = json.load(response)
        for session in sessions:
            if session["type"] == "notebook" and connection_file.stem == f"kernel-{session['kernel']['id']}":
                return Path(server["root_dir"], session["path"])
    return None
