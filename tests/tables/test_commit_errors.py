"""A write whose commit is visible must not raise, since its caller would repeat it."""

import errno

import pyarrow as pa
import pytest
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError

from jobdsl import Error
from jobdsl.storage.tables import delta
from jobdsl.storage.tables.filesystem import StorageDirectory

ROWS = pa.table({"price": [1.5]})


@pytest.fixture
def table(session):
    return session.create_table("dfs://market", "prices", ROWS)


def fail_log_sync(monkeypatch, failure_count):
    sync = StorageDirectory.sync
    errors = [OSError(errno.EIO, "Input/output error")] * failure_count

    def sync_or_fail(directory, name="."):
        if name.endswith(".json") and errors:
            raise errors.pop()
        sync(directory, name)

    monkeypatch.setattr(StorageDirectory, "sync", sync_or_fail)
    return errors


def test_a_failed_sync_of_a_commit_is_retried(table, monkeypatch):
    errors = fail_log_sync(monkeypatch, 2)
    assert table.append(ROWS) == 1
    assert (errors, len(table.read())) == ([], 1)


def test_a_commit_that_cannot_be_synced_says_that_it_may_have_taken_effect(table, monkeypatch):
    fail_log_sync(monkeypatch, 1)
    monkeypatch.setattr(delta, "COMMIT_RETRY_TIMEOUT_SECONDS", -1)
    with pytest.raises(Error, match="may have taken effect"):
        table.append(ROWS)


def test_an_error_after_the_commit_does_not_fail_the_write(table, monkeypatch):
    commit = DeltaTable.create_write_transaction

    def commit_and_fail(*args, **kwargs):
        commit(*args, **kwargs)
        raise DeltaError("the checkpoint cannot be written")

    monkeypatch.setattr(DeltaTable, "create_write_transaction", commit_and_fail)
    assert table.append(ROWS) == 1
    assert len(table.read()) == 1
