"""The local pool, when a job's environment or behaviour interferes with it."""

import sys

from jobdsl.workers import local, worker_proxy
from jobdsl.workers.ledger import Ledger


def test_an_interpreter_that_is_no_program_fails_only_its_own_runs(session, tmp_path, monkeypatch):
    (broken := tmp_path / "python").touch(mode=0o700)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(broken))
        patch.setattr(sys, "path", [*sys.path, "another environment"])
        run = session.submit(abs, -1)
    assert "is missing or cannot be executed (Exec format error)" in run.wait(60).error
    assert session.submit(abs, -2).result(60) == 2


def test_a_worker_counts_as_alive_after_a_backup_job_has_read_its_ledger(session, home):
    assert session.submit(lambda: len([path.read_bytes() for path in home.glob("runtime/*.ledger")])).result(60) == 1
    ledger = Ledger.open(*home.glob("runtime/*.ledger"))
    assert ledger.is_locked()
    ledger.close()


def test_a_worker_that_is_killed_as_it_starts_fails_no_run_and_no_request(session, monkeypatch):
    spawn = worker_proxy.spawn_detached

    def fail_once(*_, **__):
        monkeypatch.setattr(worker_proxy, "spawn_detached", spawn)
        raise OSError("python could not start a process (status 0)")

    monkeypatch.setattr(worker_proxy, "spawn_detached", fail_once)
    monkeypatch.setattr(local, "_BACKOFF_SECONDS", 0.1)
    assert session.submit(abs, -1).result(60) == 1
