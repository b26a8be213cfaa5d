"""Upgrades under a running host: detecting that jobdsl was reinstalled, and replacing a host of an older protocol."""

import contextlib
import os
import socket
import sys
import time
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.host.lock import wait_for_host_exit
from jobdsl.ipc.protocol import Call, FrameReader, Hello, Reply, Welcome, encode_frame, resolve_socket_address

# Every installer rewrites these. Only the command keeps its path when the environment is rebuilt with another Python.
_INSTALLED_FILES = (Path(__file__).parents[1] / "version.py", Path(sys.executable).with_name("jobdsl"))
_INSTALL_GRACE_SECONDS = 2.0
_RESPONSE_TIMEOUT_SECONDS = 30.0


def _stat_installed_files() -> dict[Path, os.stat_result]:
    """Return the status of each installed file that exists. One may be missing during an upgrade."""
    statuses = {}
    for path in _INSTALLED_FILES:
        with contextlib.suppress(OSError):
            statuses[path] = path.stat()
    return statuses


def _find_stable_interpreter() -> str:
    """Return the interpreter path that survives a rebuild with another Python: `python`, not `python3.14`."""
    unversioned = Path(sys.executable).with_name("python")
    return str(unversioned) if unversioned.exists() and unversioned.samefile(sys.executable) else sys.executable


PYTHON = _find_stable_interpreter()
_LOADED_MTIMES = {path: status.st_mtime for path, status in _stat_installed_files().items()}


def is_outdated() -> bool:
    """Return whether the files that this process loaded were replaced, and the installer has had time to finish."""
    replaced = [
        status for path, status in _stat_installed_files().items() if status.st_mtime != _LOADED_MTIMES.get(path)
    ]
    return bool(replaced) and all(abs(time.time() - status.st_ctime) > _INSTALL_GRACE_SECONDS for status in replaced)


def build_serve_command(home: Home, *flags: str) -> list[str]:
    """Return the command that serves `home` with whichever jobdsl is installed in this environment when it runs."""
    return [PYTHON, "-P", "-m", "jobdsl", "serve", *flags, "--home", str(home.path)]


def restart() -> NoReturn:
    """Re-execute this process's command with the code that is installed now."""
    os.execv(PYTHON, [PYTHON, *sys.orig_argv[1:]])


def replace_older_host(home: Home, welcome: Welcome) -> bool:
    """Make the host that sent `welcome` yield the lock of `home`, and return whether it was scheduling.

    Its runs continue. Raise `Error` if it rejects the request.
    """
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(_RESPONSE_TIMEOUT_SECONDS)
        with resolve_socket_address(home) as address:
            connection.connect(address)
        frames = FrameReader()
        connection.sendall(encode_frame(Hello(welcome.protocol)))
        if msgspec.msgpack.decode(frames.receive(connection), type=Welcome) != welcome:
            return False

        def send_request(**request: Any) -> Reply:
            raw = msgspec.Raw(msgspec.msgpack.encode(request))
            connection.sendall(encode_frame(Call(os.urandom(8).hex(), 1, "", "", raw)))
            return msgspec.msgpack.decode(frames.receive(connection), type=Reply)

        # These two requests keep their wire form in every protocol.
        status = msgspec.msgpack.decode(send_request(type="GetStatus").response)
        if error := send_request(type="Stop", make_way=True).error:
            raise Error(
                f"Process {welcome.pid} hosts this home with jobdsl {welcome.version} and refused to stop. "
                f"End that process. Its error: {error}"
            )
    # The old host dismisses its standby as it shuts down.
    wait_for_host_exit(home, _RESPONSE_TIMEOUT_SECONDS, welcome.pid)
    return bool(status["scheduling"] or status["standby"])
