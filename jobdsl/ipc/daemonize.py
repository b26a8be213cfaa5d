"""Starting a process that is not a descendant of this one, because editors kill all descendants of a kernel."""

import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO

# Forking is unsafe among a notebook's threads, so a bare interpreter forks and exits. Its output is the orphan's
# process ID, followed by an error number if the command could not start.
_LAUNCHER = """
import _signal, os, sys
if os.fork() == 0:
    os.setsid()
    report = os.dup(1)
    os.dup2(2, 1)
    os.write(report, b"%d " % os.getpid())
    _signal.pthread_sigmask(_signal.SIG_SETMASK, [])
    for number in _signal.valid_signals():
        if _signal.getsignal(number) == _signal.SIG_IGN:
            _signal.signal(number, _signal.SIG_DFL)
    if sys.argv[1] == "True" and sys.platform == "linux":
        import ctypes
        ctypes.CDLL(None).prctl(36, *map(ctypes.c_ulong, (1, 0, 0, 0)))  # PR_SET_CHILD_SUBREAPER survives exec.
    try:
        os.execv(sys.argv[2], sys.argv[2:])
    except OSError as error:
        os.write(report, b"%d" % error.errno)
os._exit(0)
"""
# Outside any virtual environment, so that it still runs while that is being rebuilt.
_LAUNCHER_PYTHON = str(Path(sys.executable).resolve())


def spawn_detached(
    command: Sequence[str],
    *,
    output: IO[bytes],
    env: Mapping[str, str] | None = None,
    pass_fds: Sequence[int] = (),
    is_subreaper: bool = False,
) -> int:
    """Start `command` in `/` as the leader of a new session, and return its process ID.

    `command[0]` is an absolute path; if it cannot be executed, the OSError has it as `filename`. Its stdout and stderr
    go to `output`, and it inherits no ignored or blocked signals. It is not a child of this process, so its exit status
    is lost, and only a socket or lock that it holds shows reliably whether it is alive. With `is_subreaper`, it
    becomes the parent of its orphaned descendants, on Linux.
    """
    launcher = subprocess.run(
        [_LAUNCHER_PYTHON, "-I", "-S", "-c", _LAUNCHER, str(is_subreaper), *command],
        cwd="/",
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=output,
        pass_fds=pass_fds,
        start_new_session=True,
    )
    match list(map(int, launcher.stdout.split())):
        case [pid]:
            return pid
        case [_, error_number]:
            raise OSError(error_number, os.strerror(error_number), command[0])
    raise OSError(f"{_LAUNCHER_PYTHON} could not start a process (status {launcher.returncode})")
