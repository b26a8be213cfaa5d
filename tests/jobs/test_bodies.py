"""Bodies in real workers."""

import datetime
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from support import is_alive, wait_until

import jobdsl
from jobdsl.serialization import is_pickled
from jobdsl.workers import log


def get_failure(run):
    with pytest.raises(jobdsl.JobFailed):
        run.result(60)
    return run.record().failure, run.record().error


def test_values_come_back_as_they_were_and_tables_without_pickle(session, home):
    frame = pd.DataFrame({"sym": ["000001", None], "px": [1.5, np.nan]}, index=[3, 4])
    values = [None, 2**70, "é", (1, 2), {"a": [1, None], "d": datetime.date(2027, 1, 4)}, {1: 2}, b"x" * 5_000_000]
    total = session.submit(np.sum, [1.5]).result(60)
    assert (type(total), total) == (np.float64, 1.5)
    runs = session.map(lambda value: value, [*values, frame, np.arange(3)])
    assert [run.result(60) for run in runs[:-2]] == values
    pd.testing.assert_frame_equal(runs[-2].result(60), frame)
    assert runs[-1].result(60).tolist() == [0, 1, 2]
    assert not any(is_pickled((home / "batchJobs" / f"{run.id}.object").read_bytes()) for run in runs[-2:])


def test_the_log_has_python_and_native_output_in_order(session):
    def print_lines():
        print("one")
        subprocess.run(["echo", "two"])
        print("three", file=sys.stderr, end="")

    run = session.submit(print_lines, name="../odd/id", description="Noisy")
    run.wait(60)
    lines = [line[27:] for line in run.log().splitlines()]
    assert lines == [f"Start the job [{run.id}]: Noisy", "one", "two", "three", "The job is done."]
    assert [path.name for path in session.home.run_files.iterdir()] == [
        f"%2E.%2Fodd%2Fid-{run.record().date:%Y%m%d}-1.msg"
    ]


def test_endless_printing_keeps_head_and_tail(session):
    def print_past_limit():
        print("first")
        for _ in range(300):
            print("x" * 100_000)
        os.system("yes | head -c 30000000")
        print("last")

    (run := session.submit(print_past_limit)).wait(60)
    text = run.log()
    assert len(text) <= log.HEAD_BYTES + 2 * log.TAIL_BYTES
    assert "first" in text[:200] and "last" in text[-200:] and "bytes were cut here" in text


def test_failures_are_distinct_and_each_reaches_the_callback(session, tmp_path):
    def record_outcome(run_id, description, success, result):
        (tmp_path / run_id).write_text(f"{success} {result}")

    bodies = {
        "body": (lambda: 1 / 0, "ZeroDivisionError"),
        "died": (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory"),
        "value": (lambda: threading.Lock(), "cannot be stored"),
        "timeout": (lambda: time.sleep(600), "timeout of 0.2 s"),
    }
    for kind, (body, message) in bodies.items():
        run = session.submit(body, name=kind, on_complete=record_outcome, timeout=0.2 if kind == "timeout" else None)
        with pytest.raises(jobdsl.JobFailed, match=message):
            run.result(60)
        assert run.record().failure == kind
        callback_path = tmp_path / run.id
        assert (
            wait_until(lambda path=callback_path: path.exists() and path.read_text()) == f"False {run.record().error}"
        )


def test_a_failing_callback_neither_changes_nor_repeats_the_run(session):
    run = session.submit(lambda: 7, on_complete=lambda *_: 1 / 0, retries=3)
    wait_until(lambda: session.notifications(mark_read=False))
    assert (run.result(), run.record().attempt, run.log().count("onComplete failed")) == (7, 1, 1)


@pytest.mark.parametrize("cause", ["timeout", "cancel"])
def test_the_entire_process_tree_is_killed(session, tmp_path, cause):
    def ignore_sigterm():
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.system("sleep 600 & echo $! > child; setsid sleep 600 & echo $! > daemon")
        print("spinning")
        sum(range(10**15))

    session.submit(lambda: None).wait(60)  # Warm the worker up, so that its imports do not use up the timeout.
    run = session.submit(ignore_sigterm, timeout=2 if cause == "timeout" else None)
    wait_until(lambda: "spinning" in run.log())
    if cause == "cancel":
        assert run.cancel() == "Aborted"
    assert run.wait(60).state == {"timeout": "Error", "cancel": "Aborted"}[cause]
    wait_until(lambda: not any(is_alive(int((tmp_path / name).read_text())) for name in ("child", "daemon")))
    assert "spinning" in run.log()


@pytest.mark.parametrize("language", ["python", "script"])
def test_pause_stops_the_body_and_resume_continues_it(session, tmp_path, language):
    def count():
        while not Path("done").exists():
            print(os.getpid())
            time.sleep(0.01)

    if language == "python":
        run = session.submit(count)
    else:
        run = session.get_run(
            session.run('def f() { do { print 1; sleep(10) } while (!exists("done")) }\nsubmitJob("f",, f)')
        )
    wait_until(lambda: run.log().count("\n") > 2)
    assert run.pause() == "Pausing"
    wait_until(lambda: run.status() == "Paused")
    before = run.log()
    (tmp_path / "done").touch()
    assert session.submit(abs, -1).result(60) == 1
    assert (run.status(), run.log()) == ("Paused", before)
    run.resume()
    assert run.wait(60).state == "Finished"


def test_paused_time_does_not_count_toward_a_timeout(session, tmp_path):
    def wait_for_file():
        print("waiting")
        while not Path("done").exists():
            time.sleep(0.01)

    session.submit(lambda: None).wait(60)
    run = session.submit(wait_for_file, timeout=2)
    wait_until(lambda: "waiting" in run.log())
    run.pause()
    wait_until(lambda: run.status() == "Paused")
    time.sleep(2.1)
    (tmp_path / "done").touch()
    run.resume()
    assert run.wait(60).state == "Finished"


def test_a_pause_waits_for_a_write_to_end(session, tmp_path):
    def write():
        with jobdsl.connect().execution.uninterruptible():
            print("writing")
            while not Path("written").exists():
                time.sleep(0.01)
        time.sleep(600)

    run = session.submit(write)
    wait_until(lambda: "writing" in run.log())
    run.pause()
    assert session.submit(abs, -1).result(60) == 1
    assert run.status() == "Pausing"
    (tmp_path / "written").touch()
    wait_until(lambda: run.status() == "Paused")
    assert run.cancel() == "Aborted"


def test_waiting_for_children_does_not_deadlock(session):
    def submit_recursively(depth):
        return 0 if depth == 0 else 1 + jobdsl.connect().submit(submit_recursively, depth - 1).result()

    def poll_child():
        child = jobdsl.connect().submit(abs, -1)
        while child.status() != "Finished":
            time.sleep(0.01)

    assert session.submit(submit_recursively, 3).result(60) == 3
    assert [run.wait(60).state for run in session.map(lambda _: poll_child(), range(2))] == ["Finished"] * 2


def test_fast_runs_do_not_wait_behind_a_slow_one_of_their_batch(session):
    runs = session.map(lambda number: time.sleep(600) if number == 100 else number, range(300))
    assert [run.result(60) for run in runs[101:] + runs[:100]] == [*range(101, 300), *range(100)]
    assert runs[100].cancel() == "Aborted"


def test_a_run_starts_from_its_authors_environment(session, tmp_path, monkeypatch):
    def read_and_modify_environment():
        seen = (Path.cwd(), os.environ.get("LEAKED"), os.environ.get("UNSAVED"), os.environ.get("API_TOKEN"))
        os.chdir("/")
        os.environ["LEAKED"] = "1"
        return seen

    monkeypatch.setenv("UNSAVED", "1")
    monkeypatch.setenv("API_TOKEN", "it's $ecret # \\n")
    assert session.submit(read_and_modify_environment).result(60) == (tmp_path, None, None, None)
    assert session.submit(read_and_modify_environment, env="API_TOKEN").result(60) == (
        tmp_path,
        None,
        None,
        "it's $ecret # \\n",
    )
    assert session.home.env_file.stat().st_mode & 0o077 == 0


def test_scheduling_points_out_missing_variables_and_captured_secrets(session, monkeypatch, capsys):
    monkeypatch.setenv("FEED_URL", "ftp://feed")
    monkeypatch.setenv("API_TOKEN", token := "abcdef123456")
    session.schedule("load", lambda: (os.environ["FEED_URL"], token), at="01:00")
    stderr = capsys.readouterr().err
    assert "FEED_URL will not be set" in stderr and "equal to the secret API_TOKEN" in stderr and token not in stderr


def test_an_edited_helper_takes_effect_at_the_next_run(session, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for value in (1, 22):
        (tmp_path / "helper.py").write_text(f"VALUE = {value}")
        assert session.submit(lambda: __import__("helper").VALUE).result(60) == value


def test_a_run_names_its_missing_directory_or_interpreter(session, tmp_path, monkeypatch):
    session.suspend_queue()
    (directory := tmp_path / "project").mkdir()
    monkeypatch.chdir(directory)
    run_without_directory = session.submit(abs, 1)
    monkeypatch.chdir(tmp_path)
    directory.rmdir()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "executable", str(tmp_path / "venv/python"))
        run_without_interpreter = session.submit(abs, 1)
    session.resume_queue()
    assert get_failure(run_without_directory)[1].startswith(f"The job's working directory, {directory}, is missing")
    assert get_failure(run_without_interpreter)[1].startswith(
        f"The job's interpreter, {tmp_path}/venv/python, is missing"
    )


def test_a_run_is_detached_from_its_authors_terminal(session):
    pid, group, session_id = session.submit(lambda: (os.getpid(), os.getpgrp(), os.getsid(0))).result(60)
    assert group == pid and session_id != os.getsid(0)
    session.close()
    wait_until(lambda: not is_alive(pid))


def test_files_as_jobs(session, tmp_path):
    (tmp_path / "a.py").write_text("print(__name__)\n(size * 2, run_date.year > 2000)")
    (tmp_path / "a.dos").write_text("size * 3")
    assert session.submit("a.py", parameters={"size": 2}).result(60) == (4, True)
    assert session.submit("a.dos", parameters={"size": 2}).result(60) == 6


def test_a_payload_keeps_a_watermark_and_the_run_sees_its_slot(stage):
    def load(run_date):
        job = jobdsl.current_job()
        job.get_payload().setdefault("days", []).append(run_date.day)
        if run_date.day != 5:
            job.commit()
        return job.slot.isoformat()

    job = stage.session.schedule("load", load, at="08:00", timezone="Europe/Paris")
    stage.advance_clock(stage.session.parse_instant("2027-01-07", ""))
    assert (job.get_payload(), job.get_run_count()) == ({"days": [4, 6]}, 3)
    assert stage.session.get_run("load").result() == "2027-01-06T08:00:00+01:00"
    assert stage.session.get_run("load", "2027-01-05").result() == "2027-01-05T08:00:00+01:00"


def test_exactly_one_of_many_racing_runs_reschedules(session):
    def reschedule_job():
        return jobdsl.current_job().reschedule_if_unique(datetime.datetime(2100, 1, 1))

    session.suspend_queue()
    for _ in range(50):
        session.create_job("racer", reschedule_job)
    session.resume_queue()
    results = [session.get_run(run.id, latest=False).result(60) for run in session.runs("racer")]
    assert sorted(results) == [False] * 49 + [True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"retires": 1}, "no job option 'retires'. Did you mean 'retries'"),
        ({"priority": 10}, "priority must be an integer from 0 to 9"),
        ({"timeout": "soon"}, "timeout: "),
        ({"overlap": "never"}, 'overlap must be "skip", "queue" or "allow"'),
        ({"timezone": "Europe/Pariss"}, "Europe/Paris'"),
        ({"resources": {"GPU": float("nan")}}, "resources must be a dictionary of names and amounts"),
        ({"description": "x" * 10_001}, "description has at most 10,000 characters"),
        ({"name": "x" * 300}, "too long"),
        ({"name": "a\nb"}, "control characters"),
    ],
)
def test_bad_options_are_named(session, options, message):
    with pytest.raises(jobdsl.Error, match=message):
        session.submit(abs, 1, **options)


def test_large_arguments_and_parameters_are_files_that_go_with_their_runs(session, home):
    def get_sizes(first, second):
        return len(first), len(second)

    session.suspend_queue()
    run = session.submit(get_sizes, bytes(3 * 2**20), parameters={"second": bytes(2 * 2**20)})
    job = session.schedule("kept", get_sizes, bytes(2**20 + 9), bytes(20_000))
    session.close()
    session.resume_queue()
    assert run.result(60) == (3 * 2**20, 2 * 2**20)
    assert len(list((home / "blobs").iterdir())) == 2
    session.purge("2100-01-01")
    assert len(list((home / "blobs").iterdir())) == 1
    assert session.get_run(job.run()).result(60) == (2**20 + 9, 20_000)
