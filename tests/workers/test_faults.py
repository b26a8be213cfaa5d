"""A run's processes end with it, and its outcome is true whatever happens to its descriptors and its disk."""

import errno
import os
import platform
import signal
import sys
from datetime import date
from pathlib import Path

import pytest
from support import is_alive, wait_until

from jobdsl.home import Home
from jobdsl.scheduling.pool import Ended, Returned, Task
from jobdsl.scheduling.records import Options
from jobdsl.scheduling.states import State
from jobdsl.workers import ledger as ledgers
from jobdsl.workers import recorder as recorders

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs a subreaper and /proc")

DAEMON_SOURCE = """
import os, time
if os.fork() == 0:
    os.setsid()
    if os.fork() == 0:
        os.closerange(0, 1024)
        open("draft", "w").write(str(os.getpid()))
        os.rename("draft", "daemon")
        {daemon}
    os._exit(0)
while not os.path.exists("daemon"):
    time.sleep(0.01)
{ending}
"""


def start_daemon_run(session, ending, daemon="os.execve('/bin/sleep', ['sleep', '60'], {})", **options):
    Path("daemon").unlink(missing_ok=True)
    Path("daemonizes.py").write_text(DAEMON_SOURCE.format(daemon=daemon, ending=ending))
    run = session.submit("daemonizes.py", **options)
    wait_until(Path("daemon").exists)
    return run, int(Path("daemon").read_text())


@linux_only
def test_a_cancel_kills_a_daemon_after_the_host_name_has_changed(shared_session, monkeypatch):
    run, pid = start_daemon_run(shared_session, "time.sleep(60)")
    monkeypatch.setattr(platform, "node", lambda: "renamed")
    assert run.cancel() == "Aborted"
    wait_until(lambda: not is_alive(pid))
    assert run.record().peak_memory > 10**6


@linux_only
@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "1 / 0"])
def test_a_failed_attempt_leaves_no_daemon(shared_session, ending):
    run, pid = start_daemon_run(shared_session, ending)
    assert run.wait(60).state == "Error"
    wait_until(lambda: not is_alive(pid))


@linux_only
def test_a_forked_daemon_ends_when_its_template_is_killed(shared_session):
    run, pid = start_daemon_run(shared_session, "os.kill(os.getppid(), 9); time.sleep(60)", daemon="time.sleep(60)")
    assert run.wait(60).failure == "died"
    wait_until(lambda: not is_alive(pid))


@linux_only
def test_the_daemon_of_a_finished_run_survives_the_failure_of_the_next(shared_session):
    run, pid = start_daemon_run(shared_session, "")
    try:
        assert run.wait(60).state == "Finished"
        assert shared_session.submit(os._exit, 1).wait(60).failure == "died"
        assert is_alive(pid)
    finally:
        os.kill(pid, signal.SIGKILL)


def test_a_stopped_template_is_continued(shared_session):
    assert shared_session.submit(lambda: os.kill(os.getppid(), signal.SIGSTOP) or 7).result(60) == 7


@linux_only
def test_the_kernel_kills_a_run_before_its_host(shared_session):
    assert shared_session.submit(lambda: int(Path("/proc/self/oom_score_adj").read_text())).result(60) == 1000


def reuse_descriptors(index):
    if index in (3, 5):
        os.closerange(3, 256)
        for _ in range(40):
            os.open(f"reused-{index}", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    if index == 5:
        raise ValueError("after closing")
    return index


def test_a_body_that_reuses_its_descriptors_has_its_true_outcome(shared_session):
    assert shared_session.submit(reuse_descriptors, 3).result(60) == 3
    assert "ValueError: after closing" in shared_session.submit(reuse_descriptors, 5).wait(60).error
    shared_session.map(abs, range(20))[-1].wait(60)
    runs = shared_session.map(reuse_descriptors, range(8))
    assert [index for index, run in enumerate(runs) if run.wait(60).state != "Finished"] == [5]
    assert Path("reused-3").read_bytes() == Path("reused-5").read_bytes() == b""


@pytest.mark.parametrize("length", [1, 10_000])
def test_a_body_that_exhausts_its_descriptors_returns_its_value(shared_session, length):
    def exhaust_descriptors(length):
        import contextlib
        import resource

        resource.setrlimit(resource.RLIMIT_NOFILE, (64, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        with contextlib.suppress(OSError):
            while True:
                os.dup(1)
        return "x" * length

    assert shared_session.submit(exhaust_descriptors, length).result(60) == "x" * length


@pytest.fixture
def ledger(tmp_path):
    ledger = ledgers.Ledger.open(tmp_path / "worker.ledger")
    yield ledger
    ledger.close()


def raise_io_error(*_):
    raise OSError(errno.EIO, "Input/output error")


TASK = Task(1, 1, "eod", "eod", "", Options(), date.min, "token")


def test_an_outcome_is_retried_until_the_ledger_accepts_it(tmp_path, ledger, monkeypatch):
    monkeypatch.setattr(recorders, "_RETRY_SECONDS", 0)
    patch = pytest.MonkeyPatch()
    patch.setattr(ledger, "append", raise_io_error)
    recorder = recorders.Recorder(Home(tmp_path), ledger, 0, report_disk_error=patch.undo)
    log = recorder.start_log(TASK, ())
    recorder.finish(TASK, Ended(1, 1, State.FINISHED), log)
    log.close()
    assert [entry.state for entry in ledger.read()] == [State.FINISHED]


def test_a_claim_that_cannot_be_synced_is_returned(tmp_path, ledger, monkeypatch):
    monkeypatch.setattr(ledgers, "sync_data", raise_io_error)
    with pytest.raises(OSError, match="Input/output"):
        recorders.Recorder(Home(tmp_path), ledger, 0).claim(TASK, 0, 0.0, followers=[])
    assert ledger.read()[-1] == Returned(1, 1)
