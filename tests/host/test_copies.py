"""A copy of a home is inert until it is adopted. A moved or restored home is not a copy."""

import shutil
import subprocess
from pathlib import Path

import pytest
from support import is_alive, kill_home_processes, run_jobdsl, wait_until

import jobdsl
from jobdsl.home import Home
from jobdsl.host.identity import adopt_copy


def run_subprocess():
    process = subprocess.Popen(["sleep", "120"])
    Path("pid").write_text(str(process.pid))
    process.wait()


def copy_home(source, destination):
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("socket", "reserve"))


@pytest.fixture
def backup(home, tmp_path):
    """The path of a copy of a closed home that has the job `daily`."""
    with jobdsl.connect() as session:
        session.schedule("daily", abs, -7, at="03:00")
    copy_home(home, path := tmp_path / "backup")
    yield path
    kill_home_processes(path)


def test_a_copy_leaves_the_live_runs_of_the_original_alone(session, home, tmp_path):
    run = session.submit(run_subprocess)
    pid = int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text()))
    wait_until(lambda: run.status() == "Running")
    copy_home(home, tmp_path / "backup")
    with jobdsl.connect(tmp_path / "backup") as copy_session:
        assert [record.state for record in copy_session.runs()] == ["Running"]
        with pytest.raises(jobdsl.Error, match="is a copy of"):
            copy_session.get_run(run.id).result(60)
        adopt_copy(Home(tmp_path / "backup"))
        assert [record.state for record in copy_session.runs()] == ["Error"]
    assert (is_alive(pid), run.status()) == (True, "Running")
    run.cancel()


def test_a_copy_can_be_read_and_pruned_but_starts_nothing(backup, home):
    with jobdsl.connect(backup) as session:
        status = session.status()
        assert not status.scheduling and f"is a copy of the home {home}" in status.problems[0]
        with pytest.raises(jobdsl.Error, match="jobdsl start"):
            session.job("daily").run()
        session.job("daily").remove()


def test_an_adopted_copy_and_its_original_both_work(backup, home):
    assert adopt_copy(Home(backup)) == home
    for path in (backup, home):
        with jobdsl.connect(path) as session:
            assert session.status().scheduling


def test_a_cancel_in_an_adopted_copy_leaves_the_same_run_of_the_original(backup, home):
    adopt_copy(Home(backup))
    with jobdsl.connect(home) as session, jobdsl.connect(backup) as copy_session:
        runs, pids = [], []
        for home_session in (session, copy_session):
            runs.append(home_session.submit(run_subprocess))
            pids.append(int(wait_until(lambda: Path("pid").exists() and Path("pid").read_text())))
            Path("pid").unlink()
        runs[1].cancel()
        wait_until(lambda: not is_alive(pids[1]))
        assert (is_alive(pids[0]), runs[0].status()) == (True, "Running")
        runs[0].cancel()


def test_a_moved_home_works_and_its_copies_are_inert(backup, home, tmp_path):
    home.rename(tmp_path / "moved")
    with jobdsl.connect(tmp_path / "moved") as session:
        assert session.status().scheduling
    copy_home(tmp_path / "moved", home)
    with jobdsl.connect(home) as session:
        assert not session.status().scheduling


def test_a_backup_that_was_read_can_be_restored(backup, home):
    with jobdsl.connect(backup) as session:
        session.runs()
    shutil.rmtree(home)
    copy_home(backup, home)
    with jobdsl.connect() as session:
        assert session.status().scheduling


@pytest.mark.slow
def test_start_adopts_a_copy(backup, background):
    assert run_jobdsl("status", "--home", backup, check=False).returncode == 1
    assert "No scheduler" in run_jobdsl("stop", "--wait", "--home", backup).stdout
    assert "was a copy of" in run_jobdsl("start", "--home", backup).stderr
    run_jobdsl("status", "--home", backup)
