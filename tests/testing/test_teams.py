import pytest
from support import run_jobdsl

import jobdsl
from jobdsl.scheduling.debug_target import GetDebugTarget


@pytest.fixture
def reader(session, home):
    """Ann's session. She is in the group desk, the `users` of the job pnl, and not a user of the job private."""
    session.create_user("ann", "long enough")
    session.create_group("desk", "ann")
    session.run("def compute() { print 'computed'; return 42 }; serviceJob(`pnl, compute, users=`desk)")
    session.run("serviceJob(`private, compute)")
    for name in ("pnl", "private"):
        session.get_run(session.job(name).run("2027-01-04")).wait()
    with jobdsl.connect(home) as reader:
        reader.login("ann", "long enough")
        yield reader


def test_users_read_runs_until_removed(session, reader, monkeypatch):
    shared = session.submit(lambda: 7, name="shared", users="ann")
    shared.wait()
    session.submit(lambda: 8, name="unshared", users="admin").wait()
    assert [view.job.name for view in reader.jobs()] == ["pnl"]
    assert [run.name for run in reader.runs()] == ["pnl", "shared"]
    session.purge("2000-01-01")  # It moves the archived runs to DuckDB.
    assert [run.name for run in reader.runs()] == ["pnl", "shared"]
    run = reader.get_run("pnl", "2027-01-04")
    assert (run.result(), reader.get_run(shared.id).result()) == (42, 7)
    assert "computed" in run.log()
    assert "return 42" in run.source()
    monkeypatch.setenv("JOBDSL_PASSWORD", "long enough")
    assert "Finished" in run_jobdsl("show", "pnl", "--user", "ann").stdout
    with pytest.raises(jobdsl.Refused):
        reader.get_run("private")

    session.job("pnl").update(users=None)
    assert [run.name for run in reader.runs()] == ["shared"]
    with pytest.raises(jobdsl.Refused):
        run.log()


def test_users_change_nothing(reader):
    job = reader.job("pnl")
    actions = [
        job.run,
        job.rerun,
        job.remove,
        job.get_payload,
        reader.get_run("pnl").cancel,
        lambda: job.update(retries=1),
        lambda: job.backfill("2027-01-04", "2027-01-05"),
        lambda: reader.request(GetDebugTarget("pnl")),
        lambda: reader.rerun_stale("pnl"),
        lambda: reader.run("pauseSchedule(`pnl)"),
    ]
    for action in actions:
        with pytest.raises(jobdsl.Error, match="belongs to admin"):
            action()
