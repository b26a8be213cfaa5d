import sys
from datetime import date

import pytest
from support import run_jobdsl

import jobdsl


def test_submit_takes_date(session):
    assert session.submit(lambda run_date: run_date, date="2026-12-31").result() == date(2026, 12, 31)
    with pytest.raises(jobdsl.Error, match="date"):
        session.submit(print, date="yesterday-ish")


def test_command_takes_date_python_and_directory(session, tmp_path):
    (tmp_path / "desk").mkdir()
    (tmp_path / "job.py").write_text("import os\nf'{run_date} {os.getcwd()}'")
    flags = ["--date", "2026-12-31", "--python", sys.executable, "--directory", "desk"]
    run_id = run_jobdsl("submit", "job.py", *flags).stdout.strip()
    assert session.get_run(run_id).result() == f"2026-12-31 {tmp_path / 'desk'}"


def test_script_takes_date(session):
    run_id = session.run('def f() { return string(today()) }; submitJobEx(`f, "", 4, 1, f, date=2026.12.31)')
    assert session.get_run(run_id).result() == "2026.12.31"


@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ("len(value) > 0", "for len(), use value.rows()"),
        ("value.shape[0] > 0", "for .shape, use rows()"),
        ("not value.empty", "for .empty, use rows() == 0"),
        ("value is not None", "for is, use isVoid"),
        ("value.px.notna().all()", "for .notna, use isValid()"),
        ("0 < value < 10", "use a < b && b < c"),
    ],
)
def test_python_check_gets_hint(session, capsys, check, expected):
    try:
        session.schedule("eod", print, check=check)
        message = capsys.readouterr().err
    except jobdsl.Error as error:
        message = str(error)
    assert "looks like Python" in message
    assert expected in message


def test_script_check_gets_no_hint(session, capsys):
    session.schedule("eod", print, check="value.rows() > 0 and all(value.px > 0) == true")
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_persistence_note_appears_once_and_backfill_takes_wait(home, tmp_path, monkeypatch):
    monkeypatch.setenv("JOBDSL_BACKGROUND", "true")
    (tmp_path / "job.py").write_text("run_date")
    assert "background process" in run_jobdsl("schedule", "a", "job.py", "--at", "03:00").stderr
    for arguments in (["schedule", "b", "job.py", "--at", "03:00"], ["jobs"], ["start"]):
        assert run_jobdsl(*arguments).stderr == ""
    result = run_jobdsl("backfill", "a", "--from", "2026-01-05", "--until", "2026-01-05", "--wait")
    assert result.stdout == "1 of 1 runs succeeded.\n"
