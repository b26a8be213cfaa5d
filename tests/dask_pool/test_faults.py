"""Failures of workers, hosts and Dask schedulers."""

import asyncio
import errno
import os
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import msgspec
import pytest
from dask_cluster import Cluster
from distributed import Client
from simulation import PROGRAM
from support import is_alive, wait_until

import jobdsl
from jobdsl.scheduling.pool import Task
from jobdsl.scheduling.records import Options
from jobdsl.workers import worker_proxy
from jobdsl.workers.dask import agent
from jobdsl.workers.dask import messages as m


@pytest.fixture
def gated_job():
    def wait_for_gate(name):
        with Path(f"{name}.starts").open("a") as starts:
            print(os.environ["WORKER"], os.getpid(), file=starts)
        print("before")
        while not Path(f"{name}.gate").exists():
            time.sleep(0.01)
        print("after")
        job = jobdsl.current_job()
        job.get_payload()["seen"] = name
        job.commit()
        return name * 1000

    return wait_for_gate


def read_starts(name):
    """Return the Dask worker and PID of each start of the run `name`."""
    path = Path(f"{name}.starts")
    return [(line.split()[0], int(line.split()[1])) for line in path.read_text().splitlines()] if path.exists() else []


def read_log_messages(run):
    return [line[27:] for line in run.log().splitlines()[1:]]


@pytest.fixture
def private_cluster(home, tmp_path, monkeypatch):
    (directory := tmp_path / "dask").mkdir()
    cluster = Cluster(directory)
    monkeypatch.setenv("JOBDSL_DASK", cluster.address)
    yield cluster
    cluster.close()


@pytest.fixture
def host(home):
    with subprocess.Popen([sys.executable, "-m", "jobdsl", "serve", "--home", str(home)]) as process:
        wait_until((home / "runtime/socket").exists)
        yield process
        process.kill()


def test_runs_in_flight_outlive_a_killed_host(home, host, cluster, gated_job):
    with jobdsl.connect(home) as session:
        for name in ("paused", "ends", "cancelled"):
            run = session.submit(gated_job, name, name=name)
            wait_until(lambda run=run: "before" in run.log())
            if name == "paused":
                run.pause()
        wait_until(lambda: session.get_run("paused").status() == "Paused")
    with Client(cluster.address, set_as_default=False) as dask:
        name = wait_until(lambda: [name for name in dask.list_datasets() if len(dask.get_dataset(name)) == 3])[0]
        host.kill()
        host.wait()
        assert len(dask.get_dataset(name)) == 3
    Path("ends.gate").touch()
    Path("paused.gate").touch()

    # A host that exits immediately must still kill the run.
    with jobdsl.connect(home) as session:
        assert session.get_run("cancelled").cancel() == "Aborted"
    wait_until(lambda: not is_alive(read_starts("cancelled")[0][1]))

    with jobdsl.connect(home) as session:
        ends, paused = session.get_run("ends"), session.get_run("paused")
        assert ends.result(60) == "ends" * 1000
        assert (paused.status(), read_log_messages(paused)) == ("Paused", ["before"])
        paused.resume()
        assert paused.result(60) == "paused" * 1000
        assert read_log_messages(ends) == read_log_messages(paused) == ["before", "after", "The job is done."]
    assert [len(read_starts(name)) for name in ("paused", "ends", "cancelled")] == [1, 1, 1]


def test_runs_wait_for_the_cluster_and_survive_the_loss_of_a_worker(private_cluster, session, gated_job):
    once = session.submit(gated_job, "once")
    retried = session.submit(gated_job, "retried", retries=1, retry_delay=0)
    fault = wait_until(lambda: session.status().fault)
    assert fault.startswith(f"The Dask cluster at {private_cluster.address} cannot be reached, so its runs wait: ")
    assert (once.status(), session.submit(abs, -1, local=True).result(60)) == ("Queued", 1)

    scheduler, killed_worker = private_cluster.start_scheduler(), private_cluster.start_worker("doomed", threads=2)
    wait_until(lambda: "before" in once.log() and "before" in retried.log())
    assert session.status().fault == ""
    private_cluster.start_worker("spare", threads=2)
    wait_until(lambda: session.status().workers == 6)
    killed_worker.send_signal(signal.SIGKILL)
    assert (once.wait(60).state, once.record().failure) == ("Error", "died")
    assert "was lost" in once.record().error
    wait_until(lambda: not is_alive(read_starts("once")[0][1]) and not is_alive(read_starts("retried")[0][1]))
    Path("retried.gate").touch()
    assert retried.result(60) == "retried" * 1000
    assert retried.log().count("before") == 2 and "Attempt 2 of 2" in retried.log()
    # Dask itself reruns the tasks of a lost worker.
    assert [[worker for worker, _ in read_starts(name)] for name in ("once", "retried")] == [
        ["doomed"],
        ["doomed", "spare"],
    ]

    scheduler.kill()
    wait_until(lambda: "cannot be reached" in session.status().fault)


def test_workers_with_no_jobdsl_or_another_are_named_and_avoided(private_cluster, session, tmp_path):
    private_cluster.start_scheduler()
    for name, source in {"older": "__version__ = '0.0.1'", "bare": "raise ModuleNotFoundError('no jobdsl')"}.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "jobdsl.py").write_text(source)
        private_cluster.start_worker(name, PYTHONPATH=str(tmp_path / name))
    wait_until(lambda: all(part in session.status().fault for part in ("has jobdsl 0.0.1", "cannot import jobdsl")))
    with pytest.raises(jobdsl.JobFailed, match=r"The Dask worker tcp://127.*: install .* there and restart it"):
        session.submit(abs, -1).result(60)

    private_cluster.start_worker("usable", threads=2)
    wait_until(lambda: session.status().workers == 4)
    assert {run.result(60) for run in session.map(os.getenv, ["WORKER"] * 6)} == {"usable"}


def test_a_run_fails_if_its_dask_worker_cannot_start_a_process(monkeypatch):
    def fail_to_spawn(*_, **__):
        raise BlockingIOError(errno.EAGAIN, "No more processes")

    async def grant():
        dask_agent = agent.Agent("home", threads=1)
        try:
            monkeypatch.setattr(worker_proxy, "spawn_detached", fail_to_spawn)
            dask_agent.add_reservation("ticket", agent._Reservation())
            task = Task(1, 1, "run", "run", "", Options(), date(2027, 1, 4), "token")
            orders = [m.Reconcile({}), m.Grant("ticket", "ticket", PROGRAM, [task])]
            dask_agent.apply(conversation := dask_agent.begin_conversation(), msgspec.msgpack.encode(orders))
            return msgspec.msgpack.decode(await dask_agent.listen(conversation), type=m.Updates).updates
        finally:
            dask_agent.close()

    report, *_ = msgspec.msgpack.decode(asyncio.run(grant()), type=list[m.FromAgent])
    assert report.event.state == "Error" and "No more processes" in report.event.error
