import contextlib
import os
import signal
import subprocess
import sys
import textwrap

import pytest


@pytest.fixture
def program(home):
    """A function that starts a program with a session, in its own process group."""
    processes = []

    def start_program(code):
        source = "import jobdsl, os, sys, time\nfrom pathlib import Path\nsession = jobdsl.connect()\n"
        command = [sys.executable, "-u", "-c", source + textwrap.dedent(code), str(home)]
        processes.append(
            subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, start_new_session=True)
        )
        return processes[-1]

    yield start_program
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def background(home, monkeypatch):
    monkeypatch.setenv("JOBDSL_BACKGROUND", "true")
