"""Runs clients, a loopback mail server and the fault injector against one temporary home."""

import contextlib
import itertools
import os
import random
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pyarrow as pa
from aiosmtpd.controller import Controller
from support import kill_home_processes, wait_until

import jobdsl
from chaos.faults import FaultInjector
from chaos.invariants import Invariants, get_kind, read_records

CLIENT_COUNT = 2
RECOVERY_TIMEOUT_SECONDS = 90


class MailSink:
    def __init__(self):
        self.messages = []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    async def handle_DATA(self, server, session, envelope):
        self.messages.append(envelope.content.decode())
        return "250 OK"


def start_client(directory, name, library_path=""):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("JOBDSL_")}
    variables["LD_PRELOAD"] = str(library_path)
    command = [sys.executable, Path(__file__).with_name("client.py"), directory / "home", name]
    with (directory / "client-output").open("a") as output:
        return subprocess.Popen(command, cwd=directory, env=variables, stderr=output, start_new_session=True)


def kill_during_creation(directory, rng):
    """Kill a client while it creates the store of `directory`/home, and check that the store then opens."""
    directory.mkdir()
    home = directory / "home"
    client = start_client(directory, "creator")
    while not (home / "jobs.draft").exists() and not (home / "jobs.duckdb").exists():
        assert client.poll() is None, (directory / "client-output").read_text()
        time.sleep(0.001)
    time.sleep(rng.random() * 0.08)
    client.kill()
    client.wait()
    kill_home_processes(home)
    with jobdsl.connect(home, lasting=False) as session:
        assert len(session.jobs("%_%_%")) >= 3, "the store lacks its housekeeping jobs"
    kill_home_processes(home)


def create_home(directory, smtp_port, library_path):
    home = directory / "home"
    home.mkdir()
    (directory / "attempted").mkdir()
    settings = f'workers = 3\nsmtp = "127.0.0.1:{smtp_port}"\nsmtp_sender = "jobs@example.com"\n'
    (home / "jobdsl.toml").write_text(settings)
    (home / "env").write_text(f"LD_PRELOAD={library_path}\n")
    with jobdsl.connect(home, lasting=False) as session:
        session.create_table("dfs://chaos", "tokens", pa.table({"token": ["text"]}))


def inject_faults(directory, injector, fault_count, rng):
    """Inject faults until `fault_count` have taken effect, and replace each client that is killed as the host."""
    names = (f"c{number}" for number in itertools.count())
    clients = [start_client(directory, next(names), injector.library_path)]
    executed_path = directory / "executed"
    try:
        wait_until(lambda: (directory / "acknowledged").exists() or clients[0].poll() is not None)
        injector.start_io_faults()
        while (directory / "faults").read_bytes().count(b"\n") < fault_count:
            exit_codes = {client.poll() for client in clients}
            assert exit_codes <= {None, -signal.SIGKILL}, (directory / "client-output").read_text()
            clients = [client for client in clients if client.returncode is None]
            while len(clients) < CLIENT_COUNT:
                clients.append(start_client(directory, next(names), injector.library_path))
            executed_path.touch()
            previous_size = executed_path.stat().st_size
            injector.inject_random_fault()
            time.sleep(rng.uniform(0.05, 0.4))
            injector.end_expired_faults()
            # Most faults should hit a home that is running jobs, and some one that is still recovering.
            deadline = time.monotonic() + rng.choice([0, 3, 6])
            while executed_path.stat().st_size < previous_size + 100 and time.monotonic() < deadline:
                time.sleep(0.05)
                injector.end_expired_faults()
    finally:
        injector.stop_faults()
        for client in clients:
            client.kill()
            client.wait()


def poll_until(condition, timeout_seconds):
    """Wait until `condition` is true or `timeout_seconds` have passed. The invariants report what is left undone."""
    deadline = time.monotonic() + timeout_seconds
    while time.monotonic() < deadline:
        with contextlib.suppress(jobdsl.Error):
            if condition():
                return
        time.sleep(0.3)


def check_home(directory, messages):
    with jobdsl.connect(directory / "home") as session:
        poll_until(lambda: session.job("tick").pause() is None, RECOVERY_TIMEOUT_SECONDS)
        poll_until(lambda: not any(run.active for run in session.runs()), RECOVERY_TIMEOUT_SECONDS)
        invariants = Invariants(directory, session, messages)
        poll_until(lambda: not any(invariants.check_alerts()), RECOVERY_TIMEOUT_SECONDS)
        faults = read_records(directory / "faults")
        return {
            "violations": invariants.list_violations(),
            "fault_count": len(faults),
            "faults": Counter(name for name, _ in faults),
            "targets": Counter(target for _, target in faults),
            "acknowledged": Counter(map(get_kind, invariants.acknowledged)),
            "states": Counter(f"{run.state} {run.failure or ''}".strip() for run in invariants.runs.values()),
            "unmailed_alert_count": len(invariants.list_unmailed_alerts()),
        }


def run_chaos_test(directory, fault_count, seed):
    """Inject `fault_count` faults into a new home in `directory`, and return the violations and the counts."""
    rng = random.Random(seed)
    for index in range(max(1, fault_count // 1000)):
        kill_during_creation(directory / f"creation-{index}", rng)
    injector = FaultInjector(directory, rng)
    sink = MailSink()
    controller = Controller(sink, hostname="127.0.0.1", port=sink.port, ready_timeout=60)
    controller.start()
    try:
        create_home(directory, sink.port, injector.library_path)
        inject_faults(directory, injector, fault_count, rng)
        return check_home(directory, sink.messages)
    finally:
        kill_home_processes(directory / "home")
        controller.stop()
