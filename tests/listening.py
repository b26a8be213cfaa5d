"""Starts `jobdsl listen` for tests, and builds requests by hand."""

import contextlib
import os
import struct
import subprocess
import sys
from typing import NamedTuple

from support import kill_home_processes, run_jobdsl

PASSWORD = "s3cret"


class Server(NamedTuple):
    port: int
    pid: int


@contextlib.contextmanager
def start_server(home, *options):
    """Give admin of the new `home` a password, and yield a server on a free loopback port."""
    environment = os.environ | {"JOBDSL_HOME": str(home), "JOBDSL_BACKGROUND": "false", "JOBDSL_WORKERS": "1"}
    run_jobdsl("run", "-c", f'changePwd("", "{PASSWORD}")', env=environment)
    command = [sys.executable, "-m", "jobdsl", "listen", "--port", "0", *map(str, options)]
    with subprocess.Popen(command, env=environment, cwd=home.parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Server(int(process.stdout.readline().split()[-1]), process.pid)
        finally:
            process.terminate()
            process.wait()
            kill_home_processes(home)


def pack_request(command, objects=b"", flags=32):
    return b"API2 0 %d / %d_1_4_2\n%s%s" % (len(command.encode()), flags, command.encode(), objects)


def pack_vector(type_id, row_count, items, form=1):
    return struct.pack("<BBii", type_id, form, row_count, 1) + items
