"""Stopping, repairing, and a home that another machine hosts."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import run_jobdsl, wait_until

import jobdsl
from jobdsl.home import Home
from jobdsl.host.lock import open_host_lock
from jobdsl.host.standby import Standby, open_standby_lock
from jobdsl.scheduling.requests import Stop


def submit_child_when_released():
    Path("began").touch()
    while not Path("gate").exists():
        time.sleep(0.01)
    job = jobdsl.current_job()
    job.set_payload({"watermark": jobdsl.connect().submit(abs, -100).result()})
    job.commit()


def test_a_stop_drains_and_no_read_undoes_it(background, program, home, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBDSL_WORKERS", "1")
    with jobdsl.connect() as session:
        session.create_job("load", submit_child_when_released)
        wait_until((tmp_path / "began").exists)
        queued = session.submit(Path("paid").touch, name="pay")
        assert "ends after 1 run in progress" in run_jobdsl("stop").stdout
    (tmp_path / "gate").touch()
    wait_until(lambda: "ended: stopped" in (home / "host.log").read_text())
    assert "not complete" in run_jobdsl("result", "pay", check=False).stderr
    with session:  # It was open before the stop, like a notebook.
        assert session.job("load").get_payload() == {"watermark": 100}
        with pytest.raises(jobdsl.Error, match=f"was stopped, so {queued.id} will not start"):
            queued.result(60)
    assert not (tmp_path / "paid").exists()
    run_jobdsl("start")
    wait_until((tmp_path / "paid").exists)


def test_serve_without_a_standby_drains_before_it_ends(session, home, tmp_path):
    with subprocess.Popen([sys.executable, "-m", "jobdsl", "serve", "--home", home]) as server:
        wait_until(lambda: session.status().role == "serve")
        session.create_job("load", submit_child_when_released)
        wait_until((tmp_path / "began").exists)
        session.close()
        server.terminate()
        wait_until(lambda: "draining: it got SIGTERM" in (home / "host.log").read_text())
        (tmp_path / "gate").touch()
        assert server.wait(60) == 0
    assert session.job("load").get_payload() == {"watermark": 100}


def test_a_suspended_program_stops_no_slot(background, program, session, tmp_path):
    author = program("""
        session.schedule("tick", Path("ticked").touch, cron="* * * * * ?")
        while session.status().role == "in-process":
            time.sleep(0.05)
        print()
        input()
    """)
    author.stdout.readline()
    author.send_signal(signal.SIGSTOP)
    for _ in range(2):
        (tmp_path / "ticked").unlink(missing_ok=True)
        wait_until((tmp_path / "ticked").exists)
    assert session.status().role == "background"


def test_a_program_that_cannot_use_the_store_frees_the_home_for_others(session):
    session.home.create()
    session.home.store.write_bytes(b"x" * 20_000)
    with pytest.raises(jobdsl.Error, match="damaged"):
        session.jobs()
    with contextlib.closing(open_host_lock(session.home)) as lock:
        wait_until(lambda: not lock.is_held())
    session.home.store.unlink()
    assert session.runs() == []


def test_a_stop_that_another_program_undoes_says_so(session):
    run = session.submit(time.sleep, 600)
    wait_until(lambda: run.record().started)
    with subprocess.Popen([sys.executable, "-m", "jobdsl", "stop", "--wait"], stderr=subprocess.PIPE) as stop:
        assert b"Waiting for 1 run" in stop.stderr.readline()
        session.submit(abs, -1)
        assert (b"has restarted the scheduler" in stop.stderr.read(), stop.wait()) == (True, 1)
    run.cancel()


def test_a_timeout_holds_after_a_stop(session, tmp_path):
    run = session.submit(lambda: (Path("began").touch(), time.sleep(600)), timeout=1)
    wait_until(lambda: run.record().started)
    session.request(Stop())
    assert run.wait(60).failure == "timeout"
    assert wait_until(lambda: session.status().state == "reading")


def test_an_editor_that_kills_all_descendants_does_not_kill_the_standby(background, program, session, monkeypatch):
    monkeypatch.setenv("JOBDSL_USER", "admin")  # The standby inherits it, and must not ask for a password.
    host = program("session.suspend_queue(); session.submit(abs, -7); print(session.status().standby); input()")
    standby, kernel = int(host.stdout.readline()), psutil.Process(host.pid)
    for process in [*kernel.children(recursive=True), kernel]:
        process.kill()
    wait_until(lambda: session.status().pid == standby)
    session.resume_queue()
    assert session.get_run("abs").result(60) == 7


def test_repair_recovers_from_a_lost_log(home):
    assert "Nothing was changed" in run_jobdsl("repair").stdout
    (home / "jobs.duckdb.intake").unlink()
    status = run_jobdsl("status", check=False)
    assert (status.returncode, "is missing" in status.stdout) == (1, True)
    assert "Traceback" in (home / "host.log").read_text()
    assert "Repaired" in run_jobdsl("repair").stdout
    with jobdsl.connect() as session:
        assert session.status().fault == ""


@pytest.fixture
def bystander():
    """An unrelated local process whose ID equals that of a lock's holder on another machine."""
    with subprocess.Popen([sys.executable, "-c", "input()", "--until-idle"], stdin=subprocess.PIPE) as process:
        yield process
        process.kill()


@pytest.mark.parametrize(("machine", "expected"), [("desk-7", "the machine desk-7"), ("", "another machine")])
def test_another_machines_host_is_named_and_its_pid_never_signalled(session, bystander, machine, expected):
    session.home.create()
    locks = {"host": open_host_lock(session.home), "standby": open_standby_lock(session.home)}
    for name, lock in locks.items():
        assert lock.acquire(sign=False)
        (session.home.runtime / f"{name}.lock").write_text(str(bystander.pid))
        if machine:
            details = {"pid": bystander.pid, "machine": machine, "protocol": 2}
            (session.home.runtime / f"{name}.holder").write_text(json.dumps(details))
    with pytest.raises(jobdsl.Error, match=f"hosted by process {bystander.pid} on {expected}"):
        session.status()
    Standby(session.home).dismiss()
    assert bystander.poll() is None


def test_a_host_that_was_the_standby_does_not_kill_itself(session):
    session.home.create()
    code = """if True:
        from jobdsl.home import Home
        from jobdsl.host.standby import Standby, open_standby_lock
        assert (lock := open_standby_lock(Home.find())).acquire()
        Standby(Home.find()).dismiss()
    """
    assert subprocess.run([sys.executable, "-c", code, "--until-idle"]).returncode == 0


def test_the_log_is_rotated(home, monkeypatch):
    monkeypatch.setattr("jobdsl.host.log._MAX_FILE_BYTES", 150)
    for _ in range(4):
        with jobdsl.connect() as session:
            session.status()
    assert sorted(path.name for path in home.glob("host.log*")) == [
        "host.log",
        "host.log.1",
        "host.log.2",
        "host.log.3",
    ]
    assert f"[{os.getpid()}] INFO The host is now ended: its session closed." in Home(home).log_file.read_text()
