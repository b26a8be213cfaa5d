"""Several real processes on one home."""

import json
import os
import resource
import signal
import socket
import subprocess
import sys
from datetime import date
from pathlib import Path

import msgspec
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import is_alive, kill_home_processes, run_jobdsl, wait_until

import jobdsl
from jobdsl.home import Home
from jobdsl.host import client
from jobdsl.host.lock import open_host_lock
from jobdsl.ipc import protocol
from jobdsl.scheduling.clock import to_instant_in_zone
from jobdsl.scheduling.requests import GetStatus
from jobdsl.simulation import Rehearsal

GATED_RUN_CODE = """
    def gated():
        print("began")
        while not Path("gate").exists():
            time.sleep(0.01)
        return 42
    run = session.submit(gated, on_complete=lambda *outcome: Path("callback").open("a").write(str(outcome[2:])))
    while "began" not in run.log():
        time.sleep(0.01)
"""


def test_a_run_outlives_its_killed_host_and_the_standby_takes_over(background, program, tmp_path):
    host = program(
        GATED_RUN_CODE
        + "    session.schedule('tick', lambda: Path('ticked').touch(), cron='* * * * * ?'); print(); input()"
    )
    host.stdout.readline()
    os.killpg(host.pid, signal.SIGKILL)
    host.wait()
    (tmp_path / "ticked").unlink(missing_ok=True)
    (tmp_path / "gate").touch()
    wait_until(lambda: (tmp_path / "ticked").exists() and (tmp_path / "callback").exists())
    with jobdsl.connect() as session:
        assert session.get_run("gated").result(60) == 42
        status = wait_until(lambda: (status := session.status()).standby and status)
        assert (status.role, (tmp_path / "callback").read_text()) == ("background", "(True, 42)")
        session.job("tick").remove()
    wait_until(lambda: not is_alive(status.pid) and not is_alive(status.standby))


def test_an_outcome_recorded_with_no_host_is_adopted_and_a_dead_worker_is_an_error(program, home, tmp_path):
    host = program(
        GATED_RUN_CODE
        + "    print(session.submit(lambda: (print(os.getpid()), time.sleep(600)), name='doomed').id); input()"
    )
    log = home / f"batchJobs/{host.stdout.readline().strip()}.msg"
    worker = int(wait_until(lambda: log.exists() and log.read_text().splitlines()[1:])[0].split()[-1])
    host.kill()
    host.wait()
    os.kill(worker, signal.SIGKILL)
    (tmp_path / "gate").touch()
    wait_until(lambda: "done" in next(home.glob("batchJobs/gated-*.msg")).read_text())
    with jobdsl.connect() as session:
        assert session.get_run("gated").result(60) == 42
        assert session.get_run("doomed").wait(60).failure == "died"


def test_three_programs_run_each_slot_once(background, program, tmp_path):
    code = """
        def tick():
            with open("ticks", "a") as file:
                print(jobdsl.current_job().slot, file=file)
        session.schedule("tick", tick, cron="* * * * * ?", repeat_count=4, overlap="queue", missed="all")
        while session.status().pending:
            time.sleep(0.1)
    """
    assert [process.wait(90) for process in [program(code) for _ in range(3)]] == [0, 0, 0]
    ticks = (tmp_path / "ticks").read_text().splitlines()
    assert len(ticks) == len(set(ticks)) == 4


@pytest.mark.parametrize(
    ("cause", "reason"),
    [
        ("session.schedule('later', print, at='00:00', start='2099-01-01')", "a slot is pending"),
        ("os.system(f'{sys.executable} -c \"import jobdsl; jobdsl.connect().status()\"')", "another program joined"),
        ("import ctypes; ctypes.PyDLL(None).sleep(3)", "the hosting program blocked the scheduler thread"),
        pytest.param("", "runs are taking long", marks=pytest.mark.slow),
    ],
)
def test_a_program_hands_over_to_the_standby(background, program, home, cause, reason):
    host = program(f"""
        from jobdsl.host import server
        server._LONG_RUN_SECONDS = {600 if cause else 1}
        server._MAX_LOOP_DELAY_SECONDS = {1 if "blocked" in reason else 600}
        session.suspend_queue()
        session.submit(abs, 0)
        print(session.status().role)
        {cause}
        while session.status().role == "in-process":
            time.sleep(0.05)
        print(session.status().role)
    """)
    assert host.communicate(timeout=60)[0].split() == ["in-process", "background"]
    assert f"handing over: {reason}" in (home / "host.log").read_text()


def test_a_client_continues_when_its_host_is_killed(program, session):
    host = program("session.create_user('desk', 'pw'); print(); input()")
    host.stdout.readline()
    session.login("desk", "pw")
    assert session.status().pid == host.pid
    host.kill()
    assert (session.submit(abs, -3).result(60), session.whoami(), session.status().pid) == (3, "desk", os.getpid())


def test_forks_neither_keep_the_lock_nor_harm_the_store(program):
    host = program("""
        import multiprocessing
        session.suspend_queue()
        session.submit(abs, 0)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            pool.map(abs, range(4))
        if os.fork() == 0:
            session.submit(abs, 0)
            sys.exit(0)
        os.wait()
        for number in range(9):
            session.submit(abs, number)
        if os.fork() == 0:
            time.sleep(600)
        print()
        input()
    """)
    host.stdout.readline()
    host.kill()
    with jobdsl.connect() as session:
        assert len(session.runs()) == 11


def test_a_long_home_path_works(home):
    path = home.parent / ("long name " * 12) / ("x" * 150)
    with jobdsl.connect(path) as session:
        assert session.submit(lambda: jobdsl.connect().status().pid).result(60) == os.getpid()
    kill_home_processes(path)


def test_incompatible_versions_say_so(program, session, monkeypatch):
    host = program("session.status(); print(); input()")
    host.stdout.readline()
    monkeypatch.setattr(client, "PROTOCOL", 999)
    with pytest.raises(jobdsl.Error, match=f"Process {host.pid} hosts this home with jobdsl"):
        session.status()


def test_a_client_that_times_out_names_the_host(program, session):
    host = program("session.status(); print(); input()")
    host.stdout.readline()
    host.send_signal(signal.SIGSTOP)
    os.waitpid(host.pid, os.WUNTRACED)
    with pytest.raises(jobdsl.Timeout, match=f"process {host.pid}, has not responded"):
        client.Client(session.home, timeout_seconds=0.2).send(GetStatus())
    with pytest.raises(jobdsl.Error, match=f"process {host.pid}, is suspended"):
        session.status()


def test_a_failed_commit_is_an_error_that_shows_in_status_and_passes(program, session):
    host = program(
        "import signal; signal.signal(signal.SIGXFSZ, signal.SIG_IGN); session.suspend_queue(); print(); input()"
    )
    host.stdout.readline()
    committed = session.submit(abs, -1)
    resource.prlimit(host.pid, resource.RLIMIT_FSIZE, (1, resource.RLIM_INFINITY))
    with pytest.raises(jobdsl.Error, match="File too large"):
        session.submit(abs, -2, name="refused")
    assert "File too large" in session.status().fault
    assert "does not apply to this error" in run_jobdsl("repair", check=False).stderr
    assert session.status().pid == host.pid
    resource.prlimit(host.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    wait_until(lambda: not session.status().fault)
    session.resume_queue()
    assert (committed.result(60), session.status().fault, session.runs("refused")) == (1, "", [])


def test_reading_starts_no_job_and_status_says_that_nothing_will(home, tmp_path):
    with Rehearsal(Home(home), to_instant_in_zone(date(2020, 1, 1), "UTC")).session as session:
        session.create_job("overdue", Path("ran").touch, at="2020-01-02")
    assert "No scheduler is running" in run_jobdsl("jobs").stderr
    status = run_jobdsl("status", "--json", check=False)
    assert (status.returncode, json.loads(status.stdout)["stalled"]) == (1, True)
    assert json.loads(run_jobdsl("runs", "--json").stdout) == []


def test_serve_takes_over_and_ends_cleanly(background, session, home):
    session.schedule("later", print, at="00:00", start="2099-01-01")
    server = subprocess.Popen([sys.executable, "-m", "jobdsl", "serve", "--home", str(home)])
    wait_until(lambda: session.status().pid == server.pid)
    assert "already serves" in run_jobdsl("serve", check=False).stderr
    standby = wait_until(lambda: session.status().standby)
    server.terminate()
    assert (server.wait(60), is_alive(standby), open_host_lock(session.home).acquire()) == (0, False, True)


VALUES = st.recursive(st.none() | st.integers(-(2**63), 2**63) | st.text(max_size=5) | st.binary(max_size=5), st.lists)
REQUESTS = st.fixed_dictionaries(
    {"type": st.sampled_from(["Cancel", "Purge", "ListRuns", "ListJobs", "GetRun", "ReadFile", "Login", "Nonsense"])},
    optional=dict.fromkeys(["run", "before", "name", "pattern", "limit", "offset", "user", "password"], VALUES),
)


@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(garbage=st.binary(max_size=30), request=REQUESTS)
def test_bad_messages_do_not_fail_the_host(session, garbage, request):
    session.status()
    with socket.socket(socket.AF_UNIX) as peer, protocol.resolve_socket_address(session.home) as address:
        peer.connect(address)
        peer.sendall(
            protocol.encode_frame(protocol.Hello(protocol.PROTOCOL)) + protocol.encode_frame(["c", 1, "", "", request])
        )
        frames = protocol.FrameReader()
        frames.receive(peer)
        assert "scheduler failed" not in msgspec.msgpack.decode(frames.receive(peer), type=protocol.Reply).error
        peer.sendall(protocol.encode_frame(msgspec.Raw(garbage)))
    assert session.status().fault == ""
