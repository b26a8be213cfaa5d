"""A night with four failures, on a virtual clock, with real workers, a mail server and a webhook."""

import email
import email.policy
import http.server
import json
import os
import re
import shlex
import socket
import threading
from datetime import datetime
from pathlib import Path

import pandas as pd
import pytest
from aiosmtpd.controller import Controller

import jobdsl
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.scheduling.clock import VirtualClock, to_instant_in_zone
from jobdsl.simulation import Rehearsal
from jobdsl.workers import make_pools

ZONE = "America/New_York"


def parse_instant(text):
    return to_instant_in_zone(datetime.fromisoformat(f"2027-01-{text}"), ZONE)


class DeliveringRehearsal(Rehearsal):
    """A rehearsal that sends its notifications instead of only recording them."""

    def __init__(self, home, start):
        self._clock = VirtualClock(parse_instant(start), is_rehearsal=False)
        client = Client(Home(home), make_pools, is_persistent=True, clock=self._clock)
        self.session = jobdsl.Session(Home(home), client, clock=self._clock)


class Inboxes:
    """Received messages by recipient: the local part of an email address, or a webhook's path."""

    def __init__(self):
        self.messages = []

    async def handle_DATA(self, server, session, envelope):
        message = email.message_from_bytes(envelope.content, policy=email.policy.default)
        text = message.get_body(("plain",)).get_content()
        self.messages += [(address.partition("@")[0], message["Subject"], text) for address in envelope.rcpt_tos]
        return "250 OK"

    def pop_messages(self):
        messages, self.messages = self.messages, []
        return sorted((recipient, subject.removeprefix("[jobdsl] "), text) for recipient, subject, text in messages)


@pytest.fixture
def inboxes(home):
    receiver = Inboxes()

    class Webhook(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            receiver.messages.append((self.path.strip("/"), body["title"], body["message"]))
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    home.mkdir()
    (home / "jobdsl.toml").write_text(f'smtp = "127.0.0.1:{port}"\nsmtp_sender = "jobs@example.com"\n')
    smtp_server = Controller(receiver, "127.0.0.1", port)
    smtp_server.start()
    with http.server.HTTPServer(("127.0.0.1", 0), Webhook) as http_server:
        receiver.chat = f"json://127.0.0.1:{http_server.server_port}/chat"
        threading.Thread(target=http_server.serve_forever, args=(0.01,)).start()
        yield receiver
        http_server.shutdown()
    smtp_server.stop()


def define_jobs(session, chat):
    def load():
        return pd.concat(map(pd.read_csv, jobdsl.current_job().files))

    def positions():
        return pd.read_csv("positions.csv")

    def risk(run_date):
        if Path("bad driver").exists():
            os.kill(os.getpid(), 9)
        return str(run_date)

    def schedule_job(name, function, **options):
        session.schedule(name, function, timezone=ZONE, **options)

    schedule_job(
        "prices", load, at="22:00", wait_for="px_{date}_*.csv", due="23:00", deadline="12:00", alert="data@x.test"
    )
    schedule_job("fx", load, at="22:10", wait_for="fx_{previous}.csv", deadline="00:05", alert="data@x.test")
    schedule_job(
        "positions", positions, at="23:30", check="value.rows() > 0", alert=["ops@x.test", chat], email="desk@x.test"
    )
    schedule_job("pnl", dict, after="positions", due="23:50", alert="ops@x.test", email="desk@x.test")
    schedule_job("risk", risk, at="23:55", alert=chat)
    schedule_job("flash", dict, at="01:00", email="cfo@x.test")


@pytest.mark.slow
def test_each_failure_sends_one_alert_and_one_rerun_resolves_it(home, inboxes):
    Path("positions.csv").write_text("sym,qty\n")
    Path("bad driver").touch()
    night = DeliveringRehearsal(home, "05T21:00")
    with night.session as session:
        define_jobs(session, inboxes.chat)
        night.advance_clock(parse_instant("06T00:30"))
    # The machine is off until the morning.
    morning = DeliveringRehearsal(home, "06T07:00")
    with morning.session as session:
        morning.advance_clock(parse_instant("06T07:01"))
        alerts = inboxes.pop_messages()
        assert [alert[:2] for alert in alerts] == [
            ("cfo", "flash: Missed for 2027-01-06"),
            ("chat", "positions: Error (check failed) for 2027-01-05"),
            ("chat", "risk: Error (crashed) for 2027-01-05"),
            ("data", "fx: Error (blocked) for 2027-01-05"),
            ("data", "prices: Late for 2027-01-05"),
            ("ops", "positions: Error (check failed) for 2027-01-05"),
        ]
        assert session.get_run("positions").result(check=False).empty

        for name in ("px_2027-01-05_a.csv", "px_2027-01-05_b.csv", "fx_2027-01-04.csv", "positions.csv"):
            Path(name).write_text("sym,qty\nA,1\n")
        Path("bad driver").unlink()
        commands = {command for *_, text in alerts for command in re.findall("`jobdsl rerun (.*?)`", text)}
        assert len(commands) == 4
        for name, _, day, *downstream in map(shlex.split, commands):
            session.job(name).rerun(day, downstream=bool(downstream))
        morning.advance_clock(parse_instant("06T08:00"))

        assert {view.outcome for view in session.jobs() if not view.job.built_in} == {"Finished"}
        assert (len(session.get_run("prices").result()), session.get_run("risk").result()) == (2, "2027-01-05")
        assert [(recipient, subject.partition(" for")[0]) for recipient, subject, _ in inboxes.pop_messages()] == [
            ("cfo", "flash: Finished"),
            ("cfo", "flash: Recovered"),
            ("chat", "positions: Recovered"),
            ("chat", "risk: Recovered"),
            ("data", "fx: Recovered"),
            ("data", "prices: Recovered"),
            ("desk", "pnl: Finished"),
            ("desk", "positions: Finished"),
            ("ops", "positions: Recovered"),
        ]
