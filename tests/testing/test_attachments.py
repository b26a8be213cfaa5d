import base64
import os
from email.message import EmailMessage
from pathlib import Path

import pytest
from support import run_jobdsl

import jobdsl
from jobdsl.display.email_report import EmailReport
from jobdsl.notebook.job_cards import build_run_report

EXPECTED = {"<pnl> é.csv": b"a,b\r\n\xff", "archive.tar.gz": b"second"}


@pytest.fixture
def run(session):
    def write_files():
        for name, content in [("archive.tar.gz", b"first"), *EXPECTED.items()]:
            Path(name).write_bytes(content)
            jobdsl.current_job().attach(name)
            Path(name).unlink()

    run = session.submit(write_files)
    run.result()
    return run


def test_attachments_are_kept_until_purged(session, run, tmp_path):
    assert run.attachments() == EXPECTED
    run_jobdsl("result", run.id, "--attachments", "saved")
    assert {path.name: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == EXPECTED
    session.purge("2100-01-01")
    assert list(session.home.run_files.iterdir()) == []


def test_report_and_card_have_attachments(session, run):
    report = EmailReport(run.id, "Finished")
    report.add_run(run)
    report.write_to(message := EmailMessage())
    assert {part.get_filename(): part.get_payload(decode=True) for part in message.iter_attachments()} == EXPECTED
    html = build_run_report(session, run)._repr_html_()
    assert f'{base64.b64encode(EXPECTED["<pnl> é.csv"]).decode()}" download="&lt;pnl&gt; é.csv"' in html


def test_retry_does_not_inherit_attachments(session):
    def fail_once():
        if not Path("first.txt").exists():
            Path("first.txt").touch()
            jobdsl.current_job().attach("first.txt")
            raise ValueError

    run = session.submit(fail_once, retries=1, retry_delay=0)
    assert (run.result(), run.attachments()) == (None, {})


def test_script_attaches_file(session, tmp_path):
    (tmp_path / "out.txt").write_text("text")
    run_id = session.run('def f() { currentJob().attach("out.txt") }; submitJob(`f, "", f)')
    run = session.get_run(run_id)
    assert (run.result(), run.attachments()) == (None, {"out.txt": b"text"})


@pytest.mark.parametrize(
    ("name", "expected"), [("large", "the limit is 100 files of 100 MB"), (".", "not a file"), ("none", "not a file")]
)
def test_invalid_attachment_is_refused(session, tmp_path, name, expected):
    (tmp_path / "large").touch()
    os.truncate(tmp_path / "large", 10**8 + 1)
    with pytest.raises(jobdsl.JobFailed, match=expected):
        session.submit(lambda: jobdsl.current_job().attach(name)).result()
