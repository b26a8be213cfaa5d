from pathlib import Path

import pytest

import jobdsl

pytestmark = pytest.mark.slow


def test_remote_run_keeps_its_attachments(session):
    def write_report():
        Path("report.bin").write_bytes(b"\xff" * 3_000_000)
        jobdsl.current_job().attach("report.bin")

    run = session.submit(write_report)
    assert (run.result(60), run.attachments()) == (None, {"report.bin": b"\xff" * 3_000_000})
