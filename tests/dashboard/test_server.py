"""The access checks and requests of the `jobdsl ui` server."""

import base64
import json
import subprocess
import sys
from datetime import UTC, datetime
from http.client import HTTPConnection
from urllib.parse import urlsplit

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook
from support import run_jobdsl

from jobdsl.dashboard import timeline
from jobdsl.dashboard.api import Backend
from jobdsl.dashboard.messages import UiContext
from jobdsl.triggers import to_instant

SUSPEND = '[{"type": "SuspendQueue"}]'


def fetch(port, method, path, body=None, **headers):
    connection = HTTPConnection("127.0.0.1", port)
    connection.request(method, path, body, headers)
    with connection.getresponse() as response:
        return response.status, response.read().decode(), response.headers


def send_request(session, request_type, **fields):
    (reply,) = Backend(UiContext(session)).handle_batch([{"type": request_type, **fields}])
    return reply.get("response", reply)


def test_only_the_token_from_the_same_origin_is_accepted(server, session):
    port = server.server_port
    auth_headers = {"Authorization": f"Bearer {server.token}"}
    for headers in (
        {},
        {"Authorization": "Bearer é"},
        auth_headers | {"Host": f"example.com:{port}"},
        auth_headers | {"Host": f"localhost.example.com:{port}"},
        auth_headers | {"Origin": "http://example.com"},
        auth_headers | {"Origin": "http://127.0.0.1:1"},
        auth_headers | {"Origin": "null"},
    ):
        assert fetch(port, "POST", "/api", **headers)[0] == 403, headers
    assert fetch(port, "GET", "/")[0] == 403
    assert fetch(port, "GET", f"/../jobs.duckdb?token={server.token}")[0] == 404
    assert fetch(port, "POST", "/api", "[" * 5000, **auth_headers)[0] == 400
    assert fetch(port, "POST", "/api", **auth_headers, **{"Content-Length": "99999999"})[0] == 413

    tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
    assert json.loads(fetch(port, "POST", "/api", SUSPEND, **auth_headers, **tunnel)[1]) == [{"response": None}]
    assert session.status().suspended


def test_the_command_serves_until_it_is_terminated(home):
    with subprocess.Popen([sys.executable, "-m", "jobdsl", "ui"], stdout=subprocess.PIPE, text=True) as process:
        try:
            url = urlsplit(process.stdout.readline().strip())
            status, _, headers = fetch(url.port, "GET", f"/?{url.query}")
            second = run_jobdsl("ui", "--port", url.port, check=False)
        finally:
            process.terminate()
    assert (url.hostname, status, process.returncode) == ("127.0.0.1", 200, 0)
    assert "default-src 'none'" in headers["Content-Security-Policy"]
    assert second.stderr == f"Error: Cannot listen on port {url.port}: Address already in use.\n"


@pytest.mark.parametrize(
    "messages",
    [
        [{"type": "Purge", "before": 0}],
        [{"type": "RunNow", "job": "eod", "parameters": {}}],
        [{"type": "Trigger", "job": "eod"}],
        [{"type": "SetPriority", "run": "eod", "priority": 99}],
        [{"type": "RunList", "day": "yesterday"}],
        [{"type": "Health"}] * 17,
        {"type": "Health"},
    ],
)
def test_other_requests_are_refused(session, messages):
    (reply,) = Backend(UiContext(session)).handle_batch(messages)
    assert reply["error"].startswith("The request is not valid")


def test_a_user_sees_and_manages_only_their_own(session):
    session.schedule("payroll", lambda: "private").run()
    session.get_run("payroll").wait()
    session.create_user("quant", "secret")
    session.login("quant", "secret")
    assert send_request(session, "JobList")["rows"] == send_request(session, "RunList")["rows"] == []
    assert send_request(session, "RunTimeline", hours=1)["lanes"] == []
    for request_type in ("RunDetails", "RunLog", "RunValue", "RunSource", "RunCharts", "RunNotebook", "Cancel"):
        assert "belongs to admin" in send_request(session, request_type, run="payroll")["error"]
    assert "belongs to admin" in send_request(session, "Download", run="payroll", format="json")["error"]
    assert send_request(session, "Trend", name="payroll") == send_request(session, "IncidentList")["rows"] == []
    for request_type in ("RunNow", "PauseSchedule", "JobDetails", "FormFields"):
        assert "belongs to admin" in send_request(session, request_type, job="payroll")["error"]


def test_pages_of_jobs_are_in_the_order_of_names_whatever_the_case(session):
    names = ["alpha", "Beta", "gamma", "Omega", "zeta"]
    for name in reversed(names):
        session.schedule(name, abs, 1)
    pages, offset = [], 0
    while offset is not None:
        page = send_request(session, "JobList", offset=offset, limit=2)
        pages.append([row["name"] for row in page["rows"]])
        offset = page["next"]
    assert pages == [names[:2], names[2:4], names[4:]]
    assert [row["name"] for row in send_request(session, "JobList", search="bET")["rows"]] == ["Beta"]


def test_a_notebook_is_scheduled_in_the_kernel_that_it_was_saved_in(session, tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    (tmp_path / "kernels/risk").mkdir(parents=True)
    spec = {
        "argv": ["env", sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "language": "python",
    }
    (tmp_path / "kernels/risk/kernel.json").write_text(json.dumps(spec))
    for name, kernel in (("risk", "risk"), ("python3", ""), ("uninstalled", "")):
        nbformat.write(new_notebook(metadata={"kernelspec": {"name": name, "display_name": name}}), f"{name}.ipynb")
        assert "job" in send_request(session, "ScheduleFile", file=f"{name}.ipynb", fields={})
        assert session.job(name).view.job.options.kernel == kernel
    assert "exists" in send_request(session, "ScheduleFile", file="risk.ipynb", fields={})["error"]


def test_an_edit_changes_only_what_was_changed(session):
    parameters = {"books": list(range(100)), "day": 1, "old": 2}
    session.schedule("eod", dict, at="17:00", on="mon-fri", retries=2, timeout="1h", parameters=parameters)
    form_values = {field["name"]: field["value"] for field in send_request(session, "FormFields", job="eod")}
    lines = form_values["parameters"].replace("day=1", "day=5").replace("old=2", "")
    assert "retries: 'x' is not" in send_request(session, "EditJob", job="eod", fields={"retries": "x"})["error"]
    send_request(session, "EditJob", job="eod", fields={"at": "17:30", "timeout": "", "parameters": lines})
    job = session.job("eod")
    assert (job.view.job.options.retries, job.view.job.options.timeout) == (2, None)
    assert job.view.job.schedule.describe() == "at 17:30 on Monday to Friday"
    assert session.get_run(job.run()).result() == {"books": list(range(100)), "day": 5}


def test_a_long_log_shows_its_end(session):
    run = session.submit(lambda: print("\n".join(f"line {number}" for number in range(50_000))))
    run.wait()
    log = send_request(session, "RunLog", run=run.id)
    assert " line 4" in log["text"].partition("\n")[0] and "line 49999\n" in log["text"]
    assert "end of the log" in log["message"]


def test_a_dense_timeline_merges_runs_and_reports_where_it_stops(stage, monkeypatch):
    session = stage.session
    session.schedule("tick", abs, 1, cron="*/2 0 * * *")
    stage.advance_clock(to_instant(datetime(2027, 1, 4, 1, tzinfo=UTC)))
    week = send_request(session, "RunTimeline", hours=168)
    assert week["lanes"][0]["complete_since"] == week["since"]
    marks = week["lanes"][0]["marks"]
    assert len(marks) <= 3 and sum(mark["count"] for mark in marks) == len(session.runs())

    monkeypatch.setattr(timeline, "INITIAL_RUN_LIMIT", 2)
    monkeypatch.setattr(timeline, "MAX_RUNS", 5)
    for run in session.map(abs, range(6), name="sweep"):
        run.wait()
    sweep, tick = send_request(session, "RunTimeline", hours=1)["lanes"]
    assert (sweep["name"], tick["name"]) == ("sweep", "tick")
    assert tick["complete_since"] == session.runs("tick")[-5].started // 1000


def test_a_progress_bar_keeps_its_last_state(session):
    cell = new_code_cell("for done in (10, 55): print(f'\\r{done}%', end='', flush=True)")
    nbformat.write(new_notebook(cells=[cell]), "bar.ipynb")
    session.submit("bar.ipynb").result()
    for text in (
        send_request(session, "RunLog", run="bar")["text"],
        send_request(session, "RunNotebook", run="bar")["document"],
    ):
        assert "55%" in text and "10%" not in text.rpartition("</style>")[2]


def test_only_the_newest_downloads_are_kept(session):
    session.submit(abs, -1).wait()
    backend = Backend(UiContext(session))
    replies = backend.handle_batch([{"type": "Download", "run": "abs", "format": "json"}] * 9)
    oldest, *others = backend.handle_batch(
        [{"type": "DownloadPart", "key": reply["response"]["key"]} for reply in replies]
    )
    assert "Start it again" in oldest["error"]
    assert others == [{"response": {"data": base64.b64encode(b"1").decode(), "is_last": True}}] * 8
