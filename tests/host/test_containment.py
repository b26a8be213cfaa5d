"""A failure of one record, request or commit affects nothing else, and is reported truthfully."""

import errno
import itertools
import os
from pathlib import Path

import pytest
from support import wait_until

import jobdsl
from jobdsl.api import map_items
from jobdsl.scheduling import dispatch, handlers, requests
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.notifications import Notifications
from jobdsl.scheduling.run_factory import RunFactory
from jobdsl.scheduling.store import wal


def inject_error(monkeypatch, cls, method_name):
    """Make the method raise for a run or job named `poison`."""
    method = getattr(cls, method_name)

    def raise_for_poison(self, record, *args, **kwargs):
        if record.name == "poison":
            raise RecursionError("injected")
        return method(self, record, *args, **kwargs)

    monkeypatch.setattr(cls, method_name, raise_for_poison)


def fail_syncs(monkeypatch, failures):
    """Make each sync of the write-ahead log fail if the next item of `failures` is true."""
    failures = iter(failures)

    def sync_data(descriptor):
        if next(failures, False):
            raise OSError(errno.EIO, os.strerror(errno.EIO))

    monkeypatch.setattr(wal, "sync_data", sync_data)


def append_marker():
    with Path("marker").open("a") as file:
        file.write("x")


def get_total_length(first, second=b""):
    return len(first) + len(second)


def has_recovered(session):
    return not session.status().fault


@pytest.mark.parametrize(
    ("cls", "method_name"), [(Dispatcher, "_make_task"), (Dispatcher, "on_started"), (Notifications, "notify_outcome")]
)
def test_a_run_that_cannot_be_handled_fails_alone(session, monkeypatch, cls, method_name):
    inject_error(monkeypatch, cls, method_name)
    poison = session.submit(abs, -1, name="poison")
    assert session.submit(abs, -7).result(60) == 7
    with pytest.raises(jobdsl.JobFailed, match="RecursionError: injected"):
        poison.result(60)
    assert session.status().problems == []


def test_a_job_that_cannot_be_handled_is_quarantined_until_it_is_resumed(stage, monkeypatch):
    session = stage.session
    for name in ("poison", "healthy"):
        session.schedule(name, abs, -7, at="01:00")
    with monkeypatch.context() as patch:
        inject_error(patch, RunFactory, "create_run")
        stage.advance_clock(session.status().next_slot)
    assert session.get_run("healthy").result(60) == 7
    assert "RecursionError: injected" in session.job("poison").view.job.problem
    assert session.status().problems == ["1 job cannot be scheduled. `jobdsl jobs` shows why."]
    assert [notification.event for notification in session.notifications()] == ["Problem"]
    session.job("poison").resume()
    assert session.status().problems == []


def test_a_run_that_cannot_be_handled_can_be_cancelled_and_its_job_deleted(session, monkeypatch):
    job = session.schedule("poison", abs, -7, at="03:00")
    session.suspend_queue()
    first_run_id, _ = job.run(), job.run()
    inject_error(monkeypatch, Dispatcher, "on_attempt_over")
    session.get_run(first_run_id, latest=False).cancel()
    job.remove()
    assert not any(run.active for run in session.runs())
    assert session.jobs("poison") == []


def test_cancel_works_while_every_dispatch_fails(session, monkeypatch):
    def exhaust_memory(*_):
        raise MemoryError

    monkeypatch.setattr(Dispatcher, "_make_task", exhaust_memory)
    run = session.submit(abs, -7)
    assert "MemoryError" in session.status().fault
    run.cancel()
    wait_until(lambda: has_recovered(session))
    assert run.status() == "Cancelled"


def test_a_request_whose_handler_raises_fails_alone(session, monkeypatch):
    monkeypatch.setitem(handlers._HANDLERS, requests.ListActions, lambda *_: 1 / 0)
    with pytest.raises(jobdsl.Error, match=r"ListActions \(ZeroDivisionError"):
        session.actions()
    assert session.status().problems == []


def test_an_oversized_task_fails_and_an_oversized_batch_is_split(session, monkeypatch):
    monkeypatch.setattr(dispatch, "_MAX_BATCH_BYTES", 100_000)
    job = session.schedule("large", get_total_length, b"a" * 60_000, at="03:00")
    run_id = job.parameter("second", b"b" * 60_000).run()
    with pytest.raises(jobdsl.JobFailed, match="over the limit"):
        session.get_run(run_id, latest=False).result(60)
    assert [run.result(60) for run in session.map(len, [b"a" * 60_000] * 20)] == [60_000] * 20


@pytest.mark.parametrize("items", [range(10**10), range(10**30), itertools.count()])
def test_a_map_of_too_many_items_is_refused(session, monkeypatch, items):
    monkeypatch.setattr(map_items, "MAX_ACTIVE_RUNS", 100)
    with pytest.raises(jobdsl.Error, match="at most 100 runs"):
        session.map(abs, items)


def test_a_map_of_too_many_bytes_is_refused(session, monkeypatch):
    monkeypatch.setattr(map_items, "MAX_MESSAGE_BYTES", 2**20)
    with pytest.raises(jobdsl.Error, match="first 2 items"):
        session.map(len, itertools.repeat(b"a" * 600_000))


def test_a_submit_runs_once_after_one_failed_sync(session, monkeypatch):
    session.submit(abs, -7).result(60)
    fail_syncs(monkeypatch, [True])
    session.submit(append_marker).result(60)
    assert (Path("marker").read_text(), len(session.runs())) == ("x", 2)


def test_a_submit_whose_commit_was_erased_does_not_run(session, monkeypatch):
    session.submit(abs, -7).result(60)
    fail_syncs(monkeypatch, [True, False] * 2)
    with pytest.raises(jobdsl.Error, match=r"Input/output error$"):
        session.submit(append_marker)
    wait_until(lambda: has_recovered(session))
    assert len(session.runs()) == 1


def test_a_submit_whose_commit_is_uncertain_says_so_with_the_id(session, monkeypatch):
    session.submit(abs, -7).result(60)
    fail_syncs(monkeypatch, itertools.repeat(True))
    with pytest.raises(jobdsl.Error, match="may still take effect, as append_marker"):
        session.submit(append_marker)
