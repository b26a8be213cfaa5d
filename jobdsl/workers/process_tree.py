"""Finds and kills the processes of a run.

On Linux a template is a child subreaper, so every process that a run starts remains a descendant of its template. This
module reads /proc itself there, because importing psutil into a template would slow every fork.
"""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import NamedTuple

_TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")
_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")
_MAX_STAT_BYTES = 4096
# Bounds the search for new descendants, since a process of another user cannot be stopped and may keep forking.
_MAX_KILL_ROUNDS = 20


class ProcessInfo(NamedTuple):
    """A snapshot of one process. `start_time` is on the clock of `read_process_clock`."""

    pid: int
    parent: int
    group: int
    session: int
    start_time: float
    # Includes the children that the process has reaped.
    cpu_seconds: float
    resident_bytes: int
    is_stopped: bool
    is_zombie: bool


def read_process_clock() -> float:
    """Return the current time on the clock of process start times, in seconds."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) if sys.platform == "linux" else time.time()


def read_process(pid: int) -> ProcessInfo | None:
    """Return a snapshot of the process `pid`, or None if it does not exist or is inaccessible."""
    try:
        return _read_stat_file(pid) if sys.platform == "linux" else _read_with_psutil(pid)
    except OSError:
        return None


def list_processes() -> list[ProcessInfo]:
    """Return a snapshot of every process."""
    return [process for pid, _ in _list_process_keys() if (process := read_process(pid))]


def select_subtrees(processes: Iterable[ProcessInfo], root_pids: Collection[int]) -> list[ProcessInfo]:
    """Return those of `processes` that are in `root_pids` or descend from one of them."""
    children: dict[int, list[ProcessInfo]] = {}
    selected = []
    for process in processes:
        if process.pid in root_pids:
            selected.append(process)
        else:
            children.setdefault(process.parent, []).append(process)
    pending = list(root_pids)
    while pending:
        for child in children.pop(pending.pop(), ()):
            selected.append(child)
            pending.append(child.pid)
    return selected


class DescendantScanner:
    """Lists this process's descendants. It reads an unrelated process only once, since that cannot become one."""

    def __init__(self) -> None:
        self._unrelated: set[tuple[int, int]] = set()

    def list_descendants(self) -> list[ProcessInfo]:
        """Return a snapshot of each descendant of this process, including zombies."""
        keys = set(_list_process_keys())
        self._unrelated &= keys
        processes = {key: process for key in keys - self._unrelated if (process := read_process(key[0]))}
        descendants = select_subtrees(processes.values(), [os.getpid()])
        related_pids = {process.pid for process in descendants}
        # A process whose parent exited during the scan may have been reparented to this one.
        live_pids = {0, *(pid for pid, _ in self._unrelated), *(pid for pid, _ in processes)}
        orphan_pids = [process.pid for process in processes.values() if process.parent not in live_pids]
        related_pids.update(process.pid for process in select_subtrees(processes.values(), orphan_pids))
        self._unrelated.update(key for key in processes if key[0] not in related_pids)
        return [process for process in descendants if process.pid != os.getpid()]


def kill_processes(find_pids: Callable[[], Iterable[int]]) -> None:
    """Kill the processes that `find_pids` returns. All are stopped first, so that none escapes by forking."""
    stopped_pids: set[int] = set()
    for _ in range(_MAX_KILL_ROUNDS):
        if not (new_pids := set(find_pids()) - stopped_pids):
            break
        for pid in new_pids:
            signal_process(pid, signal.SIGSTOP)
        stopped_pids |= new_pids
    for pid in stopped_pids:
        signal_process(pid, signal.SIGKILL)


def signal_process(pid: int, number: signal.Signals) -> None:
    """Send the signal `number` to the process `pid`, if it still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _list_process_keys() -> list[tuple[int, int]]:
    """Return each process's PID with a number that changes when the PID is reused."""
    if sys.platform == "linux":
        with os.scandir("/proc") as entries:
            return [(int(entry.name), entry.inode()) for entry in entries if entry.name.isdigit()]
    import psutil

    return [(process.pid, int(process.info["create_time"] or 0)) for process in psutil.process_iter(["create_time"])]


def _read_stat_file(pid: int) -> ProcessInfo:
    with Path(f"/proc/{pid}/stat").open("rb", buffering=0) as file:
        # proc_pid_stat(5) lists the fields. The command name before them may contain any character.
        state, *fields = file.read(_MAX_STAT_BYTES).rpartition(b")")[2].split()
    return ProcessInfo(
        pid,
        parent=int(fields[0]),
        group=int(fields[1]),
        session=int(fields[2]),
        start_time=int(fields[18]) / _TICKS_PER_SECOND,
        cpu_seconds=sum(map(int, fields[10:14])) / _TICKS_PER_SECOND,
        resident_bytes=int(fields[20]) * _PAGE_BYTES,
        is_stopped=state in b"Tt",
        is_zombie=state in b"ZX" and int(fields[16]) <= 1,  # Other threads may outlive the main thread.
    )


def _read_with_psutil(pid: int) -> ProcessInfo | None:
    import psutil

    with contextlib.suppress(psutil.Error), (process := psutil.Process(pid)).oneshot():
        return ProcessInfo(
            pid,
            parent=process.ppid(),
            group=os.getpgid(pid),
            session=os.getsid(pid),
            start_time=process.create_time(),
            cpu_seconds=sum(process.cpu_times()[:4]),
            resident_bytes=process.memory_info().rss,
            is_stopped=process.status() == psutil.STATUS_STOPPED,
            is_zombie=process.status() == psutil.STATUS_ZOMBIE,
        )
    return None
