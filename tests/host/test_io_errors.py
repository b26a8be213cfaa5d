import contextlib
import errno
import os
import time

import duckdb
import psutil
import pytest
from support import wait_until

import jobdsl
from jobdsl import Error
from jobdsl.home import Home
from jobdsl.scheduling.pool import Returned
from jobdsl.scheduling.store import Store
from jobdsl.scheduling.store.wal import CommitError
from jobdsl.workers.ledger import Claim, Ledger
from jobdsl.workers.local import LocalPool


def test_a_pool_that_fails_to_open_leaks_no_descriptor(tmp_path, monkeypatch):
    def fail_to_append(ledger):
        raise OSError(errno.EIO, "Input/output error")

    (home := Home(tmp_path)).create()
    for name in ("first", "second"):
        (home.runtime / f"{name}.ledger").touch()
    monkeypatch.setattr(Ledger, "append_fence", fail_to_append)
    with pytest.raises(OSError, match="Input/output"):
        LocalPool(home)
    assert [file.path for file in psutil.Process().open_files() if file.path.startswith(str(tmp_path))] == []


@pytest.mark.parametrize("error_number", [errno.EMFILE, errno.EIO, errno.ENOSPC])
def test_a_store_that_a_system_error_keeps_closed_is_not_called_damaged(tmp_path, monkeypatch, error_number):
    def fail_to_connect(path, **_):
        raise duckdb.IOException(f'IO Error: Cannot open file "{path}": {os.strerror(error_number)}')

    Store(path := tmp_path / "jobs.duckdb").close()
    monkeypatch.setattr(duckdb, "connect", fail_to_connect)
    with pytest.raises(Error, match="system error") as raised:
        Store(path)
    assert type(raised.value) is Error


def test_the_request_of_a_run_waits_until_the_host_has_recovered(session, tmp_path, monkeypatch):
    def submit_child(directory):
        while not (directory / "failing").exists():
            time.sleep(0.01)
        return jobdsl.connect().submit(abs, -7, name="child").result()

    def commit_or_fail(store, use_reserve=False):
        if errors and any(run.name == "child" for run in store._uncommitted.records.get("Run", {}).values() if run):
            raise errors.pop()
        commit(store, use_reserve)

    commit = Store.commit
    errors = [CommitError(errno.EIO, "Input/output error") for _ in range(2)]
    run = session.submit(submit_child, tmp_path)
    wait_until(lambda: run.status() == "Running")
    monkeypatch.setattr(Store, "commit", commit_or_fail)
    (tmp_path / "failing").touch()
    wait_until(lambda: not errors and not session.status().fault)
    assert run.result(60) == 7
    assert len(session.runs("child")) == 1


@pytest.mark.parametrize(("is_claimed_again", "expected_numbers"), [(True, []), (False, [7])])
def test_recovery_requeues_a_returned_task_only_if_no_other_worker_has_claimed_it(
    tmp_path, is_claimed_again, expected_numbers
):
    (home := Home(tmp_path)).create()
    claim = Claim(7, 1, 0, "machine", offset=0, pid=0, token="", steady=0.0)
    entries_by_name = {"failed": [claim, Returned(7, 1)], "running": [claim] if is_claimed_again else []}
    for name, entries in entries_by_name.items():
        with contextlib.closing(Ledger.open(home.runtime / f"{name}.ledger")) as ledger:
            for entry in entries:
                ledger.append(entry)
    with contextlib.closing(LocalPool(home)) as pool:
        assert [event.number for event in pool._events if isinstance(event, Returned)] == expected_numbers
