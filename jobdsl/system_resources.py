"""The CPU count, memory and PID namespace available to this process, which a container may restrict."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")


def count_usable_cores() -> int:
    """Return the number of CPUs in this process's affinity mask, capped by its cgroup's quota rounded up."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *_read_cpu_quotas()])


@functools.cache
def get_usable_memory() -> int:
    """Return the physical memory in bytes, capped by this process's cgroup."""
    limits = [
        _read_limits(directory, name)
        for directory in _iter_cgroups("memory")
        for name in ("memory.max", "memory.limit_in_bytes")
    ]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit[0] for limit in limits if limit)])


@functools.cache
def get_pid_namespace() -> int:
    """Return the ID of this process's PID namespace, or 0 if unknown.

    Containers that share a host name differ in it.
    """
    with contextlib.suppress(OSError):
        return Path("/proc/self/ns/pid").stat().st_ino
    return 0


@functools.cache
def _read_cpu_quotas() -> list[int]:
    """Return the CPU quotas of this process's cgroups, in CPUs.

    cgroup v2 has the quota and its period in one file, and v1 in two.
    """
    quotas = (
        _read_limits(directory, "cpu.max") or _read_limits(directory, "cpu.cfs_quota_us", "cpu.cfs_period_us")
        for directory in _iter_cgroups("cpu")
    )
    return [math.ceil(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]


def _iter_cgroups(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and its ancestors, whose limits also apply.

    A container sees its own cgroup as the root.
    """
    with contextlib.suppress(OSError):
        for line in _CGROUP_MEMBERSHIP_FILE.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(name.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / ancestor for ancestor in (group, *group.parents))


def _read_limits(directory: Path, *names: str) -> list[int]:
    """Return the integers in the files `names` of `directory`, or [] if there is no limit ("max" or -1)."""
    try:
        tokens = [token for name in names for token in (directory / name).read_text().split()]
    except OSError:
        return []
    return list(map(int, tokens)) if all(map(str.isdigit, tokens)) else []
