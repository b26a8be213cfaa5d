"""Measures the peak memory and CPU time of a run. Its own process reports them, and its template samples the rest."""

import contextlib
import os
import resource
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from jobdsl.scheduling.pool import Ended
from jobdsl.workers.process_tree import ProcessInfo

_MAXRSS_UNIT_BYTES = 1 if sys.platform == "darwin" else 1024
_LIMITED_SAMPLE_SECONDS = 0.05
_UNLIMITED_SAMPLE_SECONDS = 0.25
_MAX_SAMPLE_SECONDS = 2.0
# The interval is at least this multiple of a sample's CPU time, which grows with the run's memory.
_MIN_INTERVAL_FACTOR = 20


class UsageMeter:
    """Measures the runs of this process, with the children that they reaped."""

    def __init__(self) -> None:
        # The process's CPU time at the last measurement.
        self.cpu_seconds = 0.0
        self._max_rss = self._children_max_rss = self._children_faults = 0

    def measure(self, outcome: Ended) -> None:
        """Add to `outcome` the usage since the last measurement."""
        own = resource.getrusage(resource.RUSAGE_SELF)
        children = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu_seconds = own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
        max_rss = own.ru_maxrss
        if children.ru_maxrss > self._children_max_rss:
            max_rss = max(max_rss, children.ru_maxrss)
        outcome.peak_memory = max(outcome.peak_memory or 0, max_rss * _MAXRSS_UNIT_BYTES)
        outcome.cpu_seconds = (outcome.cpu_seconds or 0.0) + cpu_seconds - self.cpu_seconds
        self.cpu_seconds = cpu_seconds
        self._children_max_rss = children.ru_maxrss

    def reset_peak(self) -> None:
        """Reset the peak resident size if it has changed, so that the next run of this process does not inherit it."""
        if resource.getrusage(resource.RUSAGE_SELF).ru_maxrss != self._max_rss:
            with contextlib.suppress(OSError):
                Path("/proc/self/clear_refs").write_bytes(b"5")
            self._max_rss = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def poll_subprocesses(self) -> bool:
        """Return whether this process has a child, or may have had one since the last call."""
        previous_faults = self._children_faults
        self._children_faults = resource.getrusage(resource.RUSAGE_CHILDREN).ru_minflt
        if self._children_faults != previous_faults:
            return True
        try:
            os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        except ChildProcessError:
            return signal.getsignal(signal.SIGCHLD) is signal.SIG_IGN  # Such children leave no usage.
        return True


class UsageSampler:
    """Samples the processes that `list_processes` returns. `limit` is their memory limit in bytes, or None."""

    def __init__(self, list_processes: Callable[[], Sequence[ProcessInfo]], limit: int | None) -> None:
        self.peak_memory = 0
        self.cpu_seconds = 0.0
        self._list_processes = list_processes
        self._limit = limit
        self._start_time = time.monotonic()
        self.next_sample_at = self._start_time + (_LIMITED_SAMPLE_SECONDS if limit else _UNLIMITED_SAMPLE_SECONDS)

    @property
    def is_over_limit(self) -> bool:
        """Whether the peak so far exceeds the limit."""
        return self._limit is not None and self.peak_memory > self._limit

    def sample(self) -> None:
        """Update the peak and the CPU time, and schedule the next sample."""
        start_cpu_seconds = time.thread_time()
        with contextlib.suppress(OSError):
            processes = self._list_processes()
            self.cpu_seconds = max(self.cpu_seconds, sum(process.cpu_seconds for process in processes))
            if sum(process.resident_bytes for process in processes) > self.peak_memory:
                self.peak_memory = max(self.peak_memory, measure_memory(processes))
        now = time.monotonic()
        interval = _LIMITED_SAMPLE_SECONDS
        if not self._limit:
            interval = min(max(_UNLIMITED_SAMPLE_SECONDS, (now - self._start_time) / 20), _MAX_SAMPLE_SECONDS)
        self.next_sample_at = now + max(interval, _MIN_INTERVAL_FACTOR * (time.thread_time() - start_cpu_seconds))


def add_rusage(outcome: Ended, rusage: resource.struct_rusage) -> None:
    """Set the usage in `outcome` from the `rusage` of a process that exited without a report."""
    outcome.peak_memory = rusage.ru_maxrss * _MAXRSS_UNIT_BYTES
    outcome.cpu_seconds = rusage.ru_utime + rusage.ru_stime


def measure_memory(processes: Sequence[ProcessInfo]) -> int:
    """Return the resident bytes of `processes`. A page that several of them share counts once."""
    sizes = [process.resident_bytes for process in processes if process.resident_bytes]
    if len(sizes) <= 1:
        return sum(sizes)
    # The sum is not atomic: a page counts again if a process exits meanwhile, or is between vfork and exec.
    # It is therefore measured twice.
    total = sum(map(_read_proportional_bytes, processes))
    if total > max(sizes):
        total = min(total, sum(map(_read_proportional_bytes, processes)))
    return max(total, *sizes)


def read_peak_bytes(process: ProcessInfo) -> int:
    """Return the peak resident size of `process`, or its current size if the platform does not report a peak."""
    return _read_kilobyte_field(f"/proc/{process.pid}/status", b"VmHWM:") or process.resident_bytes


def _read_proportional_bytes(process: ProcessInfo) -> int:
    if sys.platform != "linux":
        return process.resident_bytes
    return _read_kilobyte_field(f"/proc/{process.pid}/smaps_rollup", b"Pss:")


def _read_kilobyte_field(path: str, name: bytes) -> int:
    """Return the field `name` of the /proc file `path` in bytes, or 0 if it is missing."""
    with contextlib.suppress(OSError, IndexError):
        return int(Path(path).read_bytes().partition(b"\n" + name)[2].split(maxsplit=1)[0]) * 1024
    return 0
