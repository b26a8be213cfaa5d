"""Helpers for tests that use real processes."""

import contextlib
import os
import subprocess
import sys
import time

import psutil


def wait_until(condition, seconds=60):
    """Return the first truthy result of `condition`. The limit of `seconds` only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.01)
    return value


def run_jobdsl(*arguments, check=True, **keywords):
    result = subprocess.run(
        [sys.executable, "-m", "jobdsl", *map(str, arguments)], capture_output=True, text=True, **keywords
    )
    assert not check or result.returncode == 0, result.stderr
    return result


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_home_processes(home):
    """Kill the hosts, standbys and workers of `home`, which all have its path on their command line."""

    def kill_matching():
        has_killed = False
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and str(home) in process.cmdline():
                    process.kill()
                    has_killed = True
        return has_killed

    wait_until(lambda: not kill_matching())
