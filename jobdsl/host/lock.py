"""File locks that record their holder, and that the OS releases however the holder exits."""

import contextlib
import fcntl
import os
import socket
import time
from pathlib import Path
from typing import IO, TYPE_CHECKING

import msgspec

from jobdsl.home import Home, is_open_file
from jobdsl.ipc.at_fork import close_in_child
from jobdsl.ipc.protocol import PROTOCOL

if TYPE_CHECKING:
    import psutil


class Holder(msgspec.Struct):
    """The identity that a process records when it takes a lock. It may have exited since, or be on another machine."""

    pid: int
    machine: str = ""
    # 0 while the process is starting.
    protocol: int = 0

    @property
    def is_remote(self) -> bool:
        """Whether the holder is on another machine."""
        return self.machine not in ("", socket.gethostname())


class Lock:
    """A lock file that contains its last holder's process ID. `descriptor` is an inherited, locked descriptor of it."""

    def __init__(self, path: Path, descriptor: int | None = None) -> None:
        self._path = path
        self._details_path = path.with_suffix(".holder")
        self._file = _open_lock_file(path, descriptor)

    def acquire(self, wait: bool = False, sign: bool = True) -> bool:
        """Try to take the lock, blocking if `wait`, and return whether it is held. With `sign`, record this process."""
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        if sign:
            self.record_holder(os.getpid(), PROTOCOL)
        return True

    def record_holder(self, pid: int, protocol: int = 0) -> None:
        """Record `pid` as the holder, where 0 is a process that is about to start.

        The lock holds even if this fails.
        """
        self.write_pid(pid)
        with contextlib.suppress(OSError):
            self._details_path.touch()
            with self._details_path.open("r+b", buffering=0) as details:
                _overwrite(details, msgspec.json.encode(Holder(pid, socket.gethostname(), protocol)))

    def write_pid(self, pid: int) -> None:
        """Record `pid`, a process that inherited the lock, without overwriting the details that it may have written."""
        with contextlib.suppress(OSError):
            _overwrite(self._file, b"%d" % pid)

    def is_held(self) -> bool:
        """Return whether another process or descriptor holds the lock."""
        if not self.acquire(sign=False):
            return True
        self._release()
        return False

    def read_holder(self) -> Holder | None:
        """Return the last recorded holder, or None."""
        if not (pid_bytes := os.pread(self.fileno(), 9, 0).strip()).isdigit():
            return None
        with contextlib.suppress(OSError, msgspec.DecodeError):
            details = msgspec.json.decode(self._details_path.read_bytes(), type=Holder)
            if details.pid in (0, int(pid_bytes)):
                return msgspec.structs.replace(details, pid=int(pid_bytes))
        return Holder(int(pid_bytes))

    def find_verified_holder(self) -> psutil.Process | None:
        """Return the holder if the local process with its ID has this lock file open, otherwise None.

        Only a process verified in this way may be signalled.
        """
        import psutil

        holder = self.read_holder()
        if holder is None or not holder.pid or holder.is_remote:
            return None
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(holder.pid)
            paths = [Path(file.path) for file in process.open_files()]
            if any(path.name == self._path.name and is_open_file(path, self.fileno()) for path in paths):
                return process
        return None

    @property
    def is_still_linked(self) -> bool:
        """Whether the path still refers to the open file. False once the home has been deleted or moved."""
        return is_open_file(self._path, self.fileno())

    def fileno(self) -> int:
        return self._file.fileno()

    def close(self) -> None:
        """Release the lock, unless another process has inherited it."""
        self._file.close()

    def _release(self) -> None:
        fcntl.flock(self._file, fcntl.LOCK_UN)


class HostLock(Lock):
    """The lock of a home's host. It also locks the home directory, so that it holds when its file is removed."""

    def __init__(self, home: Home) -> None:
        super().__init__(home.runtime / "host.lock")
        self._home = home
        self._directory_descriptor = os.open(home.path, os.O_RDONLY)
        close_in_child(self)

    def acquire(self, wait: bool = False, sign: bool = True) -> bool:
        try:
            fcntl.flock(self._directory_descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        except BlockingIOError:
            return False
        except OSError:
            pass  # Some network file systems lock only regular files.
        if super().acquire(wait, sign):
            return True
        self._release()
        return False

    def restore(self) -> bool:
        """Create and lock the file again if it was removed. Return False if the home was deleted or moved."""
        if self.is_still_linked:
            return True
        if not (is_open_file(self._home.path, self._directory_descriptor) and self._home.store.exists()):
            return False
        try:
            self._home.runtime.mkdir(exist_ok=True)
            new_file = _open_lock_file(self._path)
        except OSError:
            return True  # The directory's lock still holds, and the next call tries again.
        self._file.close()
        self._file = new_file
        return self.acquire()

    def close(self) -> None:
        super().close()
        descriptor, self._directory_descriptor = self._directory_descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    def _release(self) -> None:
        super()._release()
        with contextlib.suppress(OSError):
            fcntl.flock(self._directory_descriptor, fcntl.LOCK_UN)


def _open_lock_file(path: Path, descriptor: int | None = None) -> IO[bytes]:
    if descriptor is None:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    return close_in_child(os.fdopen(descriptor, "r+b", buffering=0))


def _overwrite(file: IO[bytes], data: bytes) -> None:
    """Replace the contents of `file` with `data` in place, which works on a full disk."""
    file.truncate(os.pwrite(file.fileno(), data, 0))


def wait_for_host_exit(home: Home, seconds: float, pid: int) -> None:
    """Wait up to `seconds` until process `pid` no longer hosts `home`."""
    deadline = time.monotonic() + seconds
    with contextlib.closing(open_host_lock(home)) as lock:
        while lock.is_held() and (holder := lock.read_holder()) and holder.pid == pid and time.monotonic() < deadline:
            time.sleep(0.01)


def open_host_lock(home: Home) -> HostLock:
    """Open the lock that the host of `home` holds, without acquiring it."""
    return HostLock(home)
