"""Mail, webhooks and HTTP, against real servers on loopback."""

import email
import email.policy
import http.server
import json
import socket
import threading
from types import SimpleNamespace

import msgspec
import pandas as pd
import pytest
from aiosmtpd.controller import Controller
from aiosmtpd.smtp import AuthResult
from support import wait_until

import jobdsl
from jobdsl import mail
from jobdsl.api.execution import RunFailure
from jobdsl.home import Settings
from jobdsl.scheduling.alert_urls import hash_url
from jobdsl.scheduling.notifications import MAIL
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Notification
from jobdsl.workers.bodies import delivery

pytestmark = pytest.mark.filterwarnings("ignore:.*login_data")

MAILING_CALLBACK = """
def notify(jobId, jobDesc, success, result) {
    httpClient::sendEmail('jobs@example.com', getSecret("MAIL_KEY"), 'desk@example.com', jobId, "result " + result)
}
"""


class Mailbox:
    def __init__(self):
        self.messages = []
        self.logins = []
        self.envelopes = []
        # The error responses to send, per address or for "DATA", before accepting.
        self.responses = {}
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    async def handle_RCPT(self, server, session, envelope, address, options):
        if self.responses.get(address):
            return self.responses[address].pop(0)
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server, session, envelope):
        if self.responses.get("DATA"):
            return self.responses["DATA"].pop(0)
        self.envelopes.append(envelope)
        self.messages.append(email.message_from_bytes(envelope.content, policy=email.policy.default))
        return "250 OK"

    def authenticate(self, server, session, envelope, mechanism, credentials):
        self.logins.append((credentials.login, credentials.password))
        return AuthResult(success=True)


@pytest.fixture
def mailbox():
    handler = Mailbox()
    options = {"authenticator": handler.authenticate, "auth_require_tls": False, "enable_SMTPUTF8": False}
    server = Controller(handler, "127.0.0.1", handler.port, **options)
    server.start()
    yield handler
    server.stop()


@pytest.fixture
def web():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            server.requests.append((self.command, self.path, self.headers.get("X-Desk"), body))
            server.headers.append(self.headers)
            status, location = server.redirects.get(self.path, (server.status, ""))
            self.send_response(status)
            if location:
                self.send_header("Location", location)
            self.end_headers()
            self.wfile.write("café".encode())

        do_POST = do_PUT = do_DELETE = do_GET

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests = []
        server.headers = []
        server.redirects = {}
        server.status = 200
        server.address = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_callback_mails_through_the_configured_server(session, mailbox, monkeypatch):
    monkeypatch.setenv("MAIL_KEY", "hunter2")
    with pytest.raises(jobdsl.Error, match="No mail server is configured for jobs@example"):
        session.run(f"{MAILING_CALLBACK} notify(`a, `b, true, 1)")
    session.run(f"""httpClient::emailSmtpConfig("example.com", "127.0.0.1", {mailbox.port})
        submitJobEx2(`pnl, "", 4, 1, notify, add, 1, 2, env="MAIL_KEY")""")
    (message,) = wait_until(lambda: mailbox.messages)
    assert (message["To"], message["Subject"], message.get_content().strip()) == ("desk@example.com", "pnl", "result 3")
    assert mailbox.logins == [(b"jobs@example.com", b"hunter2")]


def test_a_rehearsal_records_mail_and_sends_none(stage):
    (stage.session.home.path).mkdir(exist_ok=True)
    stage.session.home.env_file.write_text("MAIL_KEY=hunter2")
    stage.session.run(f'{MAILING_CALLBACK} submitJobEx2(`pnl, "", 4, 1, notify, add, 1, 2)')
    stage.advance_clock(stage.session.parse_instant("2027-01-05", ""))
    assert "sends no mail. To desk@example.com: pnl: result 3" in stage.session.get_run("pnl").log()


def test_a_password_is_never_sent_without_tls(mailbox, monkeypatch):
    monkeypatch.setattr(mail, "is_loopback", lambda host: False)
    message = mail.compose_message("a@example.com", ["b@example.com"], "s", "t")
    with pytest.raises(jobdsl.Error, match="offers no TLS"):
        mail.send_message(message, "a@example.com", ["b@example.com"], f"127.0.0.1:{mailbox.port}", "a", "secret")
    assert (mailbox.logins, mailbox.messages) == ([], [])


def test_text_cannot_add_a_header():
    message = mail.compose_message("a@example.com", ["b@example.com"], "s\r\nBcc: c@example.com", "t")
    assert (message["Bcc"], message["Subject"]) == (None, "s Bcc: c@example.com")
    encoded = mail.compose_message("a@example.com", ["b@example.com"], "=?utf-8?q?s=0D=0ABcc:_c@example.com?=", "t")
    assert email.message_from_bytes(encoded.as_bytes())["Bcc"] is None
    with pytest.raises(jobdsl.Error, match="not a mail address"):
        mail.compose_message("a@example.com", ["b@example.com\r\nBcc: c@example.com"], "s", "t")


def test_a_table_is_mailed_with_its_csv(session, mailbox):
    session.status()
    session.home.settings_file.write_text(f'smtp = "127.0.0.1:{mailbox.port}"\nsmtp_sender = "jobs@example.com"')
    run = session.submit(
        lambda: pd.DataFrame({"sym": ["=1+1", "<b>"], "px": [-1.5, 2]}), name="pnl", email="d@example.com"
    )
    (message,) = wait_until(lambda: mailbox.messages)
    (attachment,) = message.iter_attachments()
    assert message["Subject"].startswith("[jobdsl] pnl: Finished for ")
    assert attachment.get_filename() == f"{run.id}.csv"
    assert attachment.get_content().splitlines() == ["\ufeffsym,px", "'=1+1,-1.5", "<b>,2.0"]
    assert "<td>&lt;b&gt;</td>" in message.get_body(["html"]).get_content()


def test_a_failure_reaches_a_webhook_once_even_if_its_directory_is_missing(session, web, tmp_path, monkeypatch):
    session.suspend_queue()
    session.home.settings_file.write_text(f'notify = ["json://{web.address}/up"]')
    (directory := tmp_path / "project").mkdir()
    monkeypatch.chdir(directory)
    run = session.submit(abs, 1, name="eod")
    directory.rmdir()
    received = []
    session.on_notification(received.append)
    session.resume_queue()
    wait_until(lambda: received and not session.notifications()[0].undelivered)
    ((_, path, _, body),) = web.requests
    assert (path, json.loads(body)["title"][:19], received[0].run) == ("/up", "[jobdsl] eod: Error", run.id)
    assert "working directory" in json.loads(body)["message"]


def test_a_rejected_delivery_reports_the_cause_and_waits_for_a_retry(session, web):
    web.status = 500
    session.status()
    session.home.settings_file.write_text(f'notify = "json://{web.address}/secret-path"')
    session.submit(abs, 1, topic="all")
    error = wait_until(lambda: "".join(notification.delivery_error for notification in session.notifications()))
    assert "did not reach json://127.0.0.1" in error and "500" in error and "secret-path" not in error
    assert session.status().held == 1


def test_http_requests(session, web):
    session["url"] = web.address
    session.run('got = httpClient::httpGet(url, dict([`q], ["a&b"]), 1000, "X-Desk: fx")')
    session.run('httpClient::httpPost("http://" + url + "/p", "é", , dict(["X-Desk"], ["rates"]))')
    assert (session["got"]["responseCode"], session["got"]["text"]) == (200, "café")
    assert web.requests == [("GET", "/?q=a%26b", "fx", ""), ("POST", "/p", "rates", "é")]
    session.run('httpClient::httpPut(url, dict([`n], [1])); httpClient::httpDelete(url + "/7")')
    assert web.requests[2:] == [("PUT", "/", None, "n=1"), ("DELETE", "/7", None, "")]
    with pytest.raises(jobdsl.Error, match="InvalidHeader"):
        session.run('httpClient::httpGet(url, , , "X-Desk: a\\r\\nX-Other: b")')


def deliver_notification(session, target, settings, **fields):
    """Make one delivery attempt, as a worker does."""
    session.home.create()
    notification = Notification(
        **{"number": 1, "at": 1, "name": "eod", "run": "", "event": "Error", "message": "", "users": ()} | fields
    )
    task = SimpleNamespace(description=target, arguments=[msgspec.json.encode(notification)])
    delivery.run(Body("delivery", msgspec.json.encode(settings), ""), SimpleNamespace(task=task, session=session))


def test_only_deferred_recipients_are_tried_again(session, mailbox):
    mailbox.responses = {"gone@example.com": ["550 No such user"], "full@example.com": ["452 Later"] * 2}
    settings = Settings(smtp=f"127.0.0.1:{mailbox.port}", smtp_sender="jobs@example.com")
    recipients = ("desk@example.com", "gone@example.com", "full@example.com", "josé@example.com")
    for _ in range(2):
        with pytest.raises(jobdsl.Error, match=r"full@example.com was not sent .* 452 Later") as raised:
            deliver_notification(session, MAIL, settings, email=recipients)
        assert not isinstance(raised.value, RunFailure)
    with pytest.raises(RunFailure, match=r"only ASCII addresses.* gone@example.com was not sent .* 550 No such user"):
        deliver_notification(session, MAIL, settings, email=recipients)
    assert [envelope.rcpt_tos for envelope in mailbox.envelopes] == [["desk@example.com"], ["full@example.com"]]
    assert not list((session.home.runtime / "deliveries").iterdir())


@pytest.mark.parametrize(("response", "is_final"), [("451 Busy", False), ("554 Spam", True)])
def test_a_message_is_retried_unless_it_is_rejected_permanently(session, mailbox, response, is_final):
    mailbox.responses = {"DATA": [response]}
    with pytest.raises(jobdsl.Error, match=response) as raised:
        deliver_notification(session, MAIL, Settings(smtp=f"127.0.0.1:{mailbox.port}"), email=("desk@example.com",))
    assert isinstance(raised.value, RunFailure) == is_final


def test_every_attempt_has_the_same_message_id(session, mailbox):
    settings = Settings(smtp=f"127.0.0.1:{mailbox.port}", smtp_sender="jobs@example.com")
    for number in (1, 1, 2):
        deliver_notification(session, MAIL, settings, email=("desk@example.com",), number=number)
    message_ids = [message["Message-ID"] for message in mailbox.messages]
    assert message_ids == ["<jobdsl.1.1@example.com>", "<jobdsl.1.1@example.com>", "<jobdsl.2.1@example.com>"]


def test_an_oversized_report_is_resent_without_attachments(session, mailbox):
    mailbox.responses = {"DATA": ["552 Too large"]}
    run = session.submit(pd.DataFrame, {"n": [1]}, name="eod")
    run.wait()
    settings = Settings(smtp=f"127.0.0.1:{mailbox.port}")
    deliver_notification(session, MAIL, settings, email=("desk@example.com",), event="Finished", run=run.id)
    (message,) = mailbox.messages
    assert f"too large to attach: {run.id}.csv" in message.get_body(["plain"]).get_content()


@pytest.mark.parametrize("is_raw_message", [False, True])
def test_mail_is_ascii_in_short_lines(mailbox, is_raw_message):
    sender = "Bücher <jobs@bücher.example>"
    subject = "Société " * 40 + "x" * 1200
    text = "é" * 2000 + "\n.\nend\n"
    message = mail.compose_message(sender, ["desk@bücher.example"], subject, text)
    if is_raw_message:
        message = mail.parse_message(sender, f"Subject: {subject}\n\n{text}")
    mail.send_message(message, sender, ["desk@bücher.example"], f"127.0.0.1:{mailbox.port}", sender, "pässword")
    (envelope,) = mailbox.envelopes
    (received,) = mailbox.messages
    assert envelope.content.isascii() and max(map(len, envelope.content.splitlines())) <= 998
    assert (envelope.mail_from, envelope.rcpt_tos) == ("jobs@xn--bcher-kva.example", ["desk@xn--bcher-kva.example"])
    assert (received["Subject"].strip(), received.get_content().splitlines()) == (subject, text.splitlines())
    assert (received["From"].addresses[0].display_name, bool(received["Date"])) == ("Bücher", True)
    assert mailbox.logins[0][1].decode() == "pässword"


def test_a_long_chat_message_is_truncated_in_the_middle(session, web, monkeypatch):
    from apprise.plugins.discord import NotifyDiscord

    monkeypatch.setattr(NotifyDiscord, "notify_url", f"http://{web.address}")
    url = f"discord://{'1' * 24}/{'t' * 64}"
    deliver_notification(
        session, hash_url(url), Settings(notify=[url]), message="The cause. " + "é" * 9000, next_step="Rerun it."
    )
    ((*_, body),) = web.requests
    content = json.loads(body)["content"]
    assert len(content) <= 2000 and all(
        part in content for part in ("eod: Error", "The cause.", "cut to fit", "Rerun it.")
    )


@pytest.mark.parametrize(("status", "is_final"), [(404, True), (429, False), (503, False)])
def test_a_webhook_is_retried_unless_the_error_is_permanent(session, web, status, is_final):
    web.status = status
    url = f"json://{web.address}/hook"
    with pytest.raises(jobdsl.Error, match=str(status)) as raised:
        deliver_notification(session, hash_url(url), Settings(notify=[url]))
    assert isinstance(raised.value, RunFailure) == is_final


def test_explicit_arguments_override_netrc_and_the_environment(session, web, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login ann password stored")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    session["url"] = web.address
    web.redirects = {"/old": (302, "/new")}
    session.run("""httpClient::httpGet(url + "/old", , , "Authorization: Bearer given")
        httpClient::httpGet("http://a:b@" + url); httpClient::httpGet(url)""")
    expected = ["Bearer given", "Bearer given", "Basic YTpi", "Basic YW5uOnN0b3JlZA=="]
    assert [headers["Authorization"] for headers in web.headers] == expected
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{unused_socket.getsockname()[1]}")
        session.run('httpClient::httpGet(url + "/x", , 5000, , dict([`proxy], ["http://" + url]))')
    assert web.requests[-1][1] == f"http://{web.address}/x"


def test_parameters_keep_their_letters_and_digits(session, web):
    session["url"] = web.address
    session.run(
        'httpClient::httpGet(url, "q=平", , "X-Desk: 平"); httpClient::httpGet(url, dict(["é"], [0.123456789]))'
    )
    assert [path for _, path, *_ in web.requests] == ["/?q=%E5%B9%B3", "/?%C3%A9=0.123456789"]
    assert web.requests[0][2].encode("latin-1").decode() == "平"


@pytest.mark.parametrize(
    ("status", "redirected_requests", "warning"),
    [
        (301, [], "not followed"),
        (302, [], "not followed"),
        (303, [("GET", "")], "with GET"),
        (307, [("POST", "a=1")], ""),
    ],
)
def test_a_redirected_post_is_never_silently_a_get(session, web, capsys, status, redirected_requests, warning):
    session["url"] = web.address
    web.redirects = {"/old": (status, "/new")}
    assert session.run('httpClient::httpPost(url + "/old", "a=1")')["responseCode"] == (
        200 if redirected_requests else status
    )
    assert [(method, body) for method, _, _, body in web.requests] == [("POST", "a=1"), *redirected_requests]
    assert warning in capsys.readouterr().err


def test_credentials_do_not_follow_a_redirect_to_another_host(session, web):
    session["url"] = web.address
    web.redirects = {"/old": (302, f"http://localhost:{web.server_port}/new")}
    session.run('httpClient::httpGet(url + "/old", , , dict(["X-Api-Key", "X-Desk"], ["k", "fx"]))')
    assert [(headers["X-Api-Key"], headers["X-Desk"]) for headers in web.headers] == [("k", "fx"), (None, "fx")]
