from pathlib import Path

import pytest
from browsing import get_button

import jobdsl

pytestmark = pytest.mark.slow


def test_attachment_is_downloaded(page, server, session):
    def write_report():
        Path("<b>pnl é.xlsx").write_bytes(b"\x00\xff" * 1000)
        jobdsl.current_job().attach("<b>pnl é.xlsx")

    run = session.submit(write_report)
    run.result()
    page.goto(server.url)
    page.get_by_text(run.id).first.click()
    with page.expect_download() as download:
        get_button(page, "Download <b>pnl é.xlsx").click()
    assert download.value.suggested_filename.endswith("pnl é.xlsx")
    assert download.value.path().read_bytes() == b"\x00\xff" * 1000
