"""The addresses and the content that an SMTP server receives."""

import email
import email.policy
import socket

import pytest
from aiosmtpd.controller import Controller

from jobdsl import Error, mail

SENDER = "jobs@example.com"


class Recorder:
    def __init__(self):
        self.envelopes = []

    async def handle_DATA(self, server, session, envelope):
        self.envelopes.append(envelope)
        return "250 OK"


def deliver(message, recipients, has_utf8=False, sender=SENDER):
    """Send `message` to a new server, and return the outcome and the envelopes that it received."""
    recorder = Recorder()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = Controller(recorder, "127.0.0.1", port, enable_SMTPUTF8=has_utf8)
    server.start()
    try:
        return mail.try_send_message(message, sender, recipients, f"127.0.0.1:{port}", sender, ""), recorder.envelopes
    finally:
        server.stop()


def parse_envelope(envelope):
    return email.message_from_string(envelope.content.decode(), policy=email.policy.default)


def test_lines_that_start_with_from_are_unchanged():
    lines = ["From Monday on", ">From here", ".", "From "]
    message = mail.compose_message(SENDER, ["a@example.com"], "s", "\n".join(lines))
    message.add_attachment("\n".join(lines), filename="notes.txt")
    for outgoing in (message, mail.parse_message(SENDER, message.as_string())):
        _, (envelope,) = deliver(outgoing, ["a@example.com"])
        assert [part.get_content().splitlines() for part in parse_envelope(envelope).iter_parts()] == [lines, lines]


@pytest.mark.parametrize(
    ("domain", "expected"),
    [
        ("straße.example", "xn--strae-oqa.example"),
        ("βόλος.example", "xn--nxasmm1c.example"),
        ("BÜCHER.example", "xn--bcher-kva.example"),
        ("build_7", "build_7"),
    ],
)
def test_a_domain_is_encoded_by_idna_2008(domain, expected):
    address = f"a@{domain}"
    for message in (
        mail.compose_message(SENDER, [address], "s", "t"),
        mail.parse_message(SENDER, f"To: {address}\n\nt"),
    ):
        _, (envelope,) = deliver(message, [address])
        assert (envelope.rcpt_tos, parse_envelope(envelope)["To"]) == ([f"a@{expected}"], f"a@{expected}")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Doe; Jane" <a@example.com>; b@example.com', ["a@example.com", "b@example.com"]),
        (r'"Doe \"; J" <a@example.com>, b@example.com (desk; night);', ["a@example.com", "b@example.com"]),
        ('"a;b"@example.com', ['"a;b"@example.com']),
        ("Desk: a@example.com, b@example.com;", ["a@example.com", "b@example.com"]),
    ],
)
def test_a_semicolon_separates_addresses_only_outside_quotes_and_comments(text, expected):
    assert mail.parse_addresses([text]) == expected


@pytest.mark.parametrize("text", ['"Doe; a@example.com', "a@example.com b@example.com", "a@example.com; desk"])
def test_a_malformed_address_list_is_rejected(text):
    with pytest.raises(Error, match="is not a mail address"):
        mail.parse_addresses([text])


@pytest.mark.parametrize("is_raw_message", [False, True])
def test_a_non_ascii_address_does_not_block_the_others(is_raw_message):
    recipients = ["a@example.com", "josé@example.com"]
    message = mail.compose_message(SENDER, recipients, "s", "t")
    if is_raw_message:
        message = mail.parse_message(
            SENDER, f"To: {', '.join(recipients)}\nCc: Zoë <z@example.com>\nBcc: c@example.com\n\nt"
        )
    outcome, (envelope,) = deliver(message, recipients)
    received = parse_envelope(envelope)
    assert (list(outcome.refused), envelope.rcpt_tos) == (["josé@example.com"], ["a@example.com"])
    assert [address.addr_spec for address in received["To"].addresses] == ["a@example.com"]
    assert (envelope.content.isascii(), received["Bcc"]) == (True, None)
    assert received["Cc"] == ("Zoë <z@example.com>" if is_raw_message else None)
    outcome, (envelope,) = deliver(message, recipients, has_utf8=True)
    assert (outcome, envelope.rcpt_tos) == (mail.DeliveryOutcome(), recipients)
    assert parse_envelope(envelope)["To"] == ", ".join(recipients)


def test_a_non_ascii_sender_needs_smtputf8():
    sender = "josé@example.com"
    outcome, envelopes = deliver(
        mail.compose_message(sender, ["a@example.com"], "s", "t"), ["a@example.com"], sender=sender
    )
    assert (envelopes, sender in outcome.refused["a@example.com"]) == ([], True)
