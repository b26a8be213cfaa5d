"""An email report includes the run's output, or lists what was omitted."""

import email
import email.policy
import json
import sys
from types import SimpleNamespace

import msgspec
import nbformat
import pandas as pd
import plotly.graph_objects as go
import polars as pl
import pytest
from matplotlib.figure import Figure

from jobdsl import mail
from jobdsl.display import email_report
from jobdsl.serialization import pack_result


def build_email(value, **files):
    """Build the report for `value`, and return its text, HTML and attachments as the recipient decodes them."""
    run = SimpleNamespace(
        attachments=dict,
        record=lambda: SimpleNamespace(stale=""),
        get_packed_result=lambda: pack_result(value),
        read_file=lambda suffix: files.get(suffix[1:]),
    )
    report = email_report.EmailReport("eod", "eod: Finished")
    message = mail.compose_message("a@example.com", ["b@example.com"], "s", "")
    report.add_run(run)
    report.write_to(message)
    sent = message.as_bytes()
    assert sent.isascii() and max(map(len, sent.splitlines())) <= 78
    received = email.message_from_bytes(sent, policy=email.policy.default)
    page = received.get_body(["html"])
    attached = {part.get_filename(): part.get_payload(decode=True) for part in received.iter_attachments()}
    return received.get_body(["plain"]).get_content(), page.get_content() if page else "", attached


def build_notebook(*outputs):
    cells = [
        nbformat.v4.new_code_cell("hidden", outputs=[nbformat.v4.new_output("display_data", data)]) for data in outputs
    ]
    return nbformat.writes(nbformat.v4.new_notebook(cells=cells)).encode()


@pytest.mark.parametrize("frame_class", [pd.DataFrame, pl.DataFrame])
def test_a_long_table_is_complete_in_its_csv(frame_class):
    _, page, files = build_email(frame_class({"name": ["Société"] * 60, "n": range(2**53, 2**53 + 60)}))
    lines = files["eod.csv"].decode().split("\r\n")
    assert (lines[0], lines[60], len(lines)) == ("\ufeffname,n", f"Société,{2**53 + 59}", 62)
    assert (page.count("Société"), "beginning of 60 rows" in page) == (50, True)


def test_each_table_of_a_dictionary_is_attached():
    by_desk = pd.DataFrame({"desk": ["fx"], "px": [1.5]}).groupby("desk").agg({"px": ["min", "max"]})
    _, page, files = build_email(
        {"total": 7.25, "by/desk": by_desk, "<b>": pd.Series([1], pd.PeriodIndex(["2024-01"], freq="M"))}
    )
    assert files["eod-by_desk.csv"].decode("utf-8-sig").split() == ["desk,px.min,px.max", "fx,1.5,1.5"]
    assert files["eod-_b_.csv"].endswith(b"2024-01,1\r\n")
    assert "7.25" in page and "<b>" not in page


def test_a_styler_keeps_its_formats():
    _, page, files = build_email(pd.DataFrame({"px": [0.125]}).style.format("{:.1%}"))
    assert ("12.5%" in page, files["eod.csv"].endswith(b"0.125\r\n")) == (True, True)


def test_images_are_attached():
    (figure := Figure()).subplots().plot([1, 2])
    text, _, files = build_email(
        [figure, go.Figure(go.Bar(y=[918273])), object()], charts=msgspec.msgpack.encode([b"drawn"])
    )
    assert (files["eod-0.png"][1:4], b"918273" in files["eod-1.html"], files["eod-chart-1.png"]) == (
        b"PNG",
        True,
        b"drawn",
    )
    assert "The object '2' was left out" in text


def test_a_long_value_is_attached_in_full_except_for_secrets(monkeypatch):
    monkeypatch.setenv("API_KEY", "hunter22")
    assert json.loads(build_email(["hunter22"] * 99)[2]["eod.json"]) == ["<API_KEY>"] * 99
    assert json.loads(build_email(list(range(5000)))[2]["eod.json"]) == list(range(5000))
    assert build_email("é" * 5000)[2]["eod.txt"].decode() == "é" * 5000


def test_what_is_too_large_is_named(monkeypatch):
    monkeypatch.setattr(email_report, "_MAX_ATTACHMENT_BYTES", 100)
    text, page, files = build_email(pd.DataFrame({"n": range(90)}))
    assert not files
    assert all("too large to attach: eod.csv. `jobdsl result eod`" in part for part in (text, page))


def test_a_notebook_keeps_its_charts_or_names_them(monkeypatch):
    chart = {email_report.PLOTLY_MIME_TYPE: {"data": [{"y": [918273], "name": "</script>"}]}}
    notebook_json = build_notebook(
        chart, {"application/json": {"k": 4711}}, {"application/geo+json": {}, "text/plain": "<map>"}
    )
    text, _, files = build_email(None, ipynb=notebook_json)
    page = files["eod.html"].decode()
    assert [substring in page for substring in ("918273", "4711", '"</script>"', "cell 3 was left out")] == [
        True,
        True,
        False,
        True,
    ]
    assert "cell 3 was left out, as mail cannot show application/geo+json" in text
    monkeypatch.setitem(sys.modules, "plotly.io", None)
    assert (
        f"cell 1 was left out, as mail cannot show {email_report.PLOTLY_MIME_TYPE}"
        in build_email(None, ipynb=notebook_json)[0]
    )
