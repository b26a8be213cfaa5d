"""Injects faults into one home. Each fault that takes effect is a line of the file `faults`."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil

from chaos.client import append_record

# The system calls per thousand that fail, for each kind of file in io_faults.c.
FAILURE_RATES = {"wal": 20, "database": 5, "ledger": 4, "log": 300, "result": 80, "table": 30}
ROLES = ["host", "standby", "template", "run"]


class FaultInjector:
    """Signals the processes of `directory`/home, removes its runtime files and sets the rates of its I/O errors."""

    def __init__(self, directory, rng):
        self._directory = directory
        self._home = directory / "home"
        self._rng = rng
        # The time and the function that end each temporary fault.
        self._recoveries = []
        self.library_path = directory / "io_faults.so"
        (directory / "faults").touch()
        (directory / "rates").mkdir()
        source_path = Path(__file__).with_name("io_faults.c")
        definition = f'-DDIRECTORY="{directory}"'
        subprocess.run(["cc", "-shared", "-fPIC", definition, "-o", self.library_path, source_path], check=True)

    def start_io_faults(self):
        for target, rate in FAILURE_RATES.items():
            self._set_rate(target, rate)

    def inject_random_fault(self):
        actions = [self._kill_processes, self._stop_process, self._remove_runtime_file, self._start_outage]
        self._rng.choices(actions, weights=[4, 3, 2, 1])[0]()

    def end_expired_faults(self):
        self._recover(time.monotonic())

    def stop_faults(self):
        self._recover(float("inf"))
        for target in FAILURE_RATES:
            self._set_rate(target, 0)

    def _recover(self, now):
        for recovery in [recovery for recovery in self._recoveries if recovery[0] <= now]:
            self._recoveries.remove(recovery)
            with contextlib.suppress(psutil.Error):
                recovery[1]()

    def _set_rate(self, target, rate):
        (self._directory / "rates" / target).write_bytes(bytes(rate))

    def _start_outage(self):
        """Make every call on one kind of file fail until `end_expired_faults` is called."""
        target = self._rng.choice(list(FAILURE_RATES))
        self._set_rate(target, 1000)
        self._recoveries.append((0, lambda: self._set_rate(target, FAILURE_RATES[target])))

    def _kill_processes(self):
        (role,) = self._rng.choices([*ROLES, "all"], weights=[3, 2, 4, 10, 1])
        self._send_signal(role, signal.SIGKILL)

    def _stop_process(self):
        (role,) = self._rng.choices(ROLES, weights=[1, 2, 3, 3])
        for process in self._send_signal(role, signal.SIGSTOP):
            self._recoveries.append((time.monotonic() + self._rng.choice([0, 0, 0, 1, 7]), process.resume))

    def _send_signal(self, role, signal_number):
        """Send `signal_number` to one process with `role`, or to all, and return those that received it."""
        candidates = [process for found_role, process in self._iter_processes() if role in (found_role, "all")]
        targets = candidates if role == "all" else self._rng.sample(candidates, min(1, len(candidates)))
        signalled = []
        for process in targets:
            with contextlib.suppress(psutil.Error):
                if signal_number == signal.SIGKILL or process.status() != psutil.STATUS_STOPPED:
                    process.send_signal(signal_number)
                    signalled.append(process)
                    append_record(self._directory / "signalled", process.pid, signal_number.name)
        if signalled:
            append_record(self._directory / "faults", signal_number.name, role)
        return signalled

    def _iter_processes(self):
        """Yield the role and the process of each host, standby, template and run that has the home as an argument."""
        host_pid = ""
        with contextlib.suppress(FileNotFoundError):
            host_pid = (self._home / "runtime/host.lock").read_text()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if str(self._home) not in (arguments := process.cmdline()):
                    continue
                if str(process.pid) == host_pid:
                    yield "host", process
                elif "serve" in arguments:
                    yield "standby", process
                elif any(argument.endswith(".ledger") for argument in arguments):
                    yield "template" if os.getsid(process.pid) == process.pid else "run", process

    def _remove_runtime_file(self):
        runtime = self._home / "runtime"
        path = self._rng.choice([runtime, *sorted(runtime.glob("*"))])
        with contextlib.suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
            append_record(self._directory / "faults", "removal", "runtime")
