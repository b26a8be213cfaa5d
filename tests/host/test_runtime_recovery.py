"""The scheduler continues after its runtime files are removed or its processes are stopped."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
from support import is_alive, kill_home_processes, run_jobdsl, wait_until

import jobdsl
from jobdsl.home import Home
from jobdsl.host import server
from jobdsl.host.client import Client
from jobdsl.host.lock import open_host_lock
from jobdsl.scheduling.requests import GetStatus


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.01)
    return name


def remove_path(path):
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def start_background_host():
    """Schedule a job for every second, and return the status once a background host has a standby."""
    with jobdsl.connect() as session:
        session.schedule("tick", abs, -7, cron="* * * * * *")
        wait_until(lambda: session.status().role == "background" and session.status().standby)
        return session.status()


def wait_for_new_slot():
    with jobdsl.connect(lasting=False) as session:
        now = time.time_ns() // 1000
        wait_until(lambda: any(run.slot > now and run.state == "Finished" for run in session.runs("tick")))


@pytest.mark.parametrize("name", ["runtime/socket", "runtime/host.lock", "runtime"])
def test_a_host_restores_removed_runtime_files(session, home, monkeypatch, name):
    monkeypatch.setattr(server, "_MAX_SLEEP_SECONDS", 0.05)
    run = session.submit(wait_for_file, "done")
    wait_until(lambda: run.status() == "Running")
    remove_path(home / name)
    with jobdsl.connect(lasting=False) as other_session:
        assert other_session.status().scheduling
    Path("done").touch()
    assert run.result(60) == "done"
    wait_until((home / "runtime/host.lock").exists)
    assert session.submit(abs, -7).result(60) == 7


def test_the_next_host_records_a_run_whose_ledger_was_removed(home):
    with jobdsl.connect() as session:
        run = session.submit(wait_for_file, "done")
        wait_until(lambda: run.status() == "Running")
    shutil.rmtree(home / "runtime")
    with jobdsl.connect() as session:
        assert session.get_run(run.id).status() == "Running"
        Path("done").touch()
        assert session.get_run(run.id).result(60) == "done"


def test_the_lock_holds_when_its_file_is_removed(home):
    Home(home).create()
    first_lock = open_host_lock(Home(home))
    assert first_lock.acquire()
    (home / "runtime/host.lock").unlink()
    second_lock = open_host_lock(Home(home))
    assert not second_lock.acquire()
    first_lock.close()
    assert second_lock.acquire()
    second_lock.close()


def test_a_run_does_not_wait_for_the_host_of_a_deleted_home(home):
    with pytest.raises(jobdsl.Error, match="was deleted or moved"):
        Client(Home(home)).send(GetStatus())


def test_a_stop_at_a_time_in_the_future_can_be_undone(home):
    Home(home).create()
    (marker := home / "runtime/stopped").touch()
    os.utime(marker, (time.time() + 86_400,) * 2)
    with jobdsl.connect() as session:
        assert session.status().scheduling


@pytest.mark.slow
def test_a_standby_takes_over_a_home_without_runtime_files(background, home):
    status = start_background_host()
    wait_until(lambda: '"protocol":0' not in (home / "runtime/standby.holder").read_text())
    wait_for_new_slot()
    os.kill(status.pid, signal.SIGSTOP)
    shutil.rmtree(home / "runtime")
    os.kill(status.pid, signal.SIGKILL)
    wait_until((home / "runtime/socket").exists)
    wait_for_new_slot()


@pytest.mark.slow
def test_a_standby_whose_lock_was_removed_exits_for_its_replacement(background, home):
    status = start_background_host()
    (home / "runtime/standby.lock").unlink()
    wait_until(lambda: not is_alive(status.standby))
    with jobdsl.connect(lasting=False) as session:
        assert (session.status().pid, session.status().standby is not None) == (status.pid, True)


@pytest.mark.slow
@pytest.mark.parametrize("field", ["pid", "standby"])
def test_a_stopped_background_process_is_replaced(background, field):
    stopped_pid = getattr(start_background_host(), field)
    os.kill(stopped_pid, signal.SIGSTOP)
    wait_until(lambda: not is_alive(stopped_pid))
    wait_for_new_slot()
    run_jobdsl("status")


@pytest.mark.slow
def test_a_command_replaces_the_stopped_standby_of_a_dead_host(background):
    status = start_background_host()
    for pid, signal_number in ((status.pid, signal.SIGSTOP), (status.standby, signal.SIGSTOP)):
        os.kill(pid, signal_number)
    os.kill(status.pid, signal.SIGKILL)
    run_jobdsl("status", check=False)
    assert not is_alive(status.standby)
    wait_for_new_slot()


@pytest.mark.slow
def test_the_processes_of_a_deleted_home_exit(background, home):
    status = start_background_host()
    try:
        wait_until(lambda: shutil.rmtree(home, ignore_errors=True) or not home.exists())
        wait_until(lambda: not is_alive(status.pid) and not is_alive(status.standby))
        assert "tick" not in run_jobdsl("jobs").stdout
    finally:
        kill_home_processes(home)
