"""A process that waits for its agent to exit for any reason, and then kills its runs and removes its home.

A local run outlives its host by design. A remote run must not outlive its Dask worker, since it may be retried
elsewhere.
"""

import os
import shutil
import socket
from pathlib import Path

from jobdsl.home import Home
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.workers import processes
from jobdsl.workers.local import LocalPool


def start(home: Home) -> socket.socket:
    """Start a watchdog for `home`, and return a socket. The watchdog cleans up when that socket closes."""
    agent_socket, watchdog_socket = socket.socketpair()
    with watchdog_socket, Path(os.devnull).open("wb") as output:
        arguments = home.path, watchdog_socket.fileno()
        processes.spawn(processes.get_process_environment({}), __name__, arguments, arguments[1:], output)
    return close_in_child(agent_socket)


def main(home_path: str, descriptor: str) -> None:
    """Wait until the socket `descriptor` closes, and then abort the runs in `home_path` and delete it."""
    os.read(int(descriptor), 1)
    pool = LocalPool(Home(Path(home_path)))
    for number in pool.list_occupants():
        pool.abort(number, "The Dask worker has ended.")
    shutil.rmtree(home_path, ignore_errors=True)
