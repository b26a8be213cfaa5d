"""A real Dask cluster on loopback, started as a user would start it."""

import os
import socket
import subprocess
import sys


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Cluster:
    def __init__(self, directory, protocol="tcp", variables=None):
        self.directory = directory
        self.address = f"{protocol}://127.0.0.1:{find_free_port()}"
        self._variables = variables or {}
        self._processes = []

    def start_scheduler(self):
        return self._start("scheduler", "--host", self.address, "--no-jupyter")

    def start_worker(self, name, *arguments, threads=1, **variables):
        """Start a worker, whose runs have its `name` in the variable WORKER."""
        options = "--host", "127.0.0.1", "--no-nanny", "--memory-limit", "0", "--nthreads", str(threads), "--name", name
        return self._start("worker", self.address, *options, *arguments, WORKER=name, **variables)

    def close(self):
        for process in self._processes:
            process.kill()
            process.wait()

    def _start(self, *arguments, **variables):
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("JOBDSL_", "AWS_"))}
        dashboard_options = "--no-dashboard", "--dashboard-address", "127.0.0.1:0"
        with (self.directory / f"{len(self._processes)}-{arguments[0]}.log").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "dask", *arguments, *dashboard_options],
                cwd=self.directory,
                env=inherited | {"TMPDIR": str(self.directory)} | self._variables | variables,
                stdout=log,
                stderr=log,
            )
        self._processes.append(process)
        return process
