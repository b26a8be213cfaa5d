"""Every part of a mailed value is masked."""

import csv
import io
from email.message import EmailMessage

import pandas as pd

from jobdsl.display.email_report import EmailReport
from jobdsl.display.views import load_view
from jobdsl.serialization import pack_result


def test_a_mailed_table_is_masked_inline_and_in_its_attachment(monkeypatch):
    monkeypatch.setenv("API_TOKEN", 'hun"ter,22')
    frame = pd.DataFrame({"url": ["http://db:80", "x"], "user": ["ann@example.com", 'key hun"ter,22']})
    report = EmailReport("eod", "eod: Finished")
    report.add_value(load_view(pack_result(frame)))
    report.write_to(message := EmailMessage())
    page = message.get_body(["html"]).get_content()
    assert "key &lt;API_TOKEN&gt;" in page and "ter,22" not in page
    (attachment,) = message.iter_attachments()
    rows = list(csv.reader(io.StringIO(attachment.get_content().removeprefix("\ufeff"))))
    assert rows == [["url", "user"], ["http://db:80", "ann@example.com"], ["x", "key <API_TOKEN>"]]
