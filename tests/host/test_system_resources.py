import os
import signal
import sys

import psutil
import pytest
from support import wait_until

from jobdsl import system_resources
from jobdsl.ipc.daemonize import spawn_detached

V2, V1 = "0::/pod/box", "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n0::/"


@pytest.mark.parametrize(
    ("membership", "files", "cores", "memory"),
    [
        (V2, {"pod/box/cpu.max": "max 100000", "pod/box/memory.max": "max"}, 64, None),
        (V2, {"pod/box/cpu.max": "250000 100000", "pod/box/memory.max": "4096"}, 3, 4096),
        (V2, {"pod/cpu.max": "50000 100000", "pod/memory.max": "2048", "pod/box/memory.max": "4096"}, 1, 2048),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "-1", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 64, None),
        (V1, {"cpu,cpuacct/cpu.cfs_quota_us": "400000", "cpu,cpuacct/cpu.cfs_period_us": "100000"}, 4, None),
        (V1, {"memory/memory.limit_in_bytes": "8192"}, 64, 8192),
        (V1, {"memory/docker/abc/memory.limit_in_bytes": "9223372036854771712"}, 64, None),
    ],
)
def test_cores_and_memory_are_the_cgroups(tmp_path, monkeypatch, membership, files, cores, memory):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(system_resources, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(system_resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(system_resources, "_read_cpu_quotas", system_resources._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert system_resources.count_usable_cores() == cores
    assert system_resources.get_usable_memory.__wrapped__() == (memory or psutil.virtual_memory().total)


def test_a_detached_process_leads_a_session_and_is_no_descendant(tmp_path):
    read_fd, write_fd = os.pipe()
    with (tmp_path / "out").open("wb") as output:
        pid = spawn_detached([sys.executable, "-c", f"open({read_fd}).read()"], output=output, pass_fds=[read_fd])
        try:
            assert os.getsid(pid) == pid
            assert psutil.Process() not in psutil.Process(pid).parents()
        finally:
            os.close(write_fd)
            os.close(read_fd)
        with pytest.raises(FileNotFoundError, match="/no/python"):
            spawn_detached(["/no/python"], output=output)


def test_a_detached_process_handles_a_signal_that_its_parent_ignores(tmp_path):
    previous_handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # As an idle kernel does.
    try:
        with (tmp_path / "out").open("wb") as output:
            spawn_detached([sys.executable, "-c", "import signal; print(signal.getsignal(2))"], output=output)
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert "default_int_handler" in wait_until((tmp_path / "out").read_text)
