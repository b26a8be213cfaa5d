import http.server
import queue
import threading

import pytest
from support import wait_until

import jobdsl
from jobdsl.host import heartbeat, server


@pytest.fixture
def monitor(home, monkeypatch):
    """Two queues: the paths that were requested, and the status codes that the requests wait for."""
    calls, statuses = queue.Queue(), queue.Queue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            calls.put(self.path)
            self.send_response(statuses.get())
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("JOBDSL_HEARTBEAT", f"http://127.0.0.1:{listener.server_port}/s3cret")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(heartbeat, "_INTERVAL_SECONDS", 0)
        monkeypatch.setattr(server, "_MAX_SLEEP_SECONDS", 0.01)
        yield calls, statuses
        statuses.put(200)
        listener.shutdown()


def test_a_slow_or_failing_monitor_delays_nothing_and_is_logged_without_its_url(monitor, home):
    calls, statuses = monitor
    with jobdsl.connect() as session:
        session.status()
        assert calls.get(timeout=60) == "/s3cret"
        assert session.submit(abs, -1).result(60) == 1
        statuses.put(503)
        assert calls.get(timeout=60) == "/s3cret"
        wait_until(lambda: "got HTTP status 503" in (home / "host.log").read_text())
    assert "s3cret" not in (home / "host.log").read_text()


def test_a_host_that_only_reads_sends_no_heartbeat(monitor, monkeypatch):
    checks, beats = [], []
    monkeypatch.setattr("jobdsl.host.supervisor.Supervisor.check_disk_space", lambda _: checks.append(1))
    monkeypatch.setattr(heartbeat.Heartbeat, "send_if_due", lambda *_: beats.append(1))
    with jobdsl.connect(lasting=False) as session:
        session.status()
        wait_until(lambda: len(checks) > 2)
    assert not beats


def test_there_is_no_heartbeat_while_status_reports_a_problem(monitor, monkeypatch):
    calls, _ = monitor
    problems, checks = ["A problem."], []
    monkeypatch.setattr(server, "list_problems", lambda _: checks.append(1) or problems)
    with jobdsl.connect() as session:
        assert session.status().problems == ["A problem."]
        wait_until(lambda: len(checks) > 3)
        assert calls.empty()
        problems.clear()
        assert calls.get(timeout=60) == "/s3cret"


def test_the_setting_must_be_a_url(session, monkeypatch):
    monkeypatch.setenv("JOBDSL_HEARTBEAT", "monitor.example.com")
    with pytest.raises(jobdsl.Error, match="invalid value for 'heartbeat'"):
        session.status()
