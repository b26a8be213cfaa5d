"""Sends mail by SMTP, only through a configured server. A password is sent only over TLS or loopback."""

import base64
import contextlib
import copy
import ipaddress
import platform
import re
import smtplib
import ssl
from collections.abc import Iterable, Sequence
from email import message_from_bytes, policy
from email.headerregistry import Address, AddressHeader, Group
from email.message import EmailMessage
from email.utils import formataddr, formatdate, getaddresses, make_msgid, parseaddr
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import idna
import msgspec
from filelock import FileLock

from jobdsl.errors import Error
from jobdsl.home import Home, Settings, write_durably

_TLS_PORT = 465
_TIMEOUT_SECONDS = 60.0
_POLICY = policy.default.clone(cte_type="7bit")
_IDENTITY_ENCODINGS = ("7bit", "8bit", "binary")
_MAX_LINE_BYTES = 998
_STORAGE_EXCEEDED_CODE = 552
# The text between two semicolons that are outside quoted strings and comments.
_ADDRESS_LIST = re.compile(r"""(?:"(?:[^"\\]|\\.)*+(?:"|$)|\((?:[^()\\]|\\.)*+\)|[^;])++""")


def save_server(home: Home, domain: str, server: str) -> None:
    """Store `server` (`host:port`) in `home` as the mail server for senders at `domain`."""
    _parse_server(server)
    home.create()
    with FileLock(home.runtime / "mail.lock"):
        write_durably(_get_servers_path(home), msgspec.json.encode(_read_servers(home) | {domain.lower(): server}))


def get_sender(settings: Settings) -> str:
    """Return the sender address of reports and alerts under `settings`."""
    return settings.smtp_sender or f"jobdsl@{platform.node()}"


def get_server(home: Home, sender: str, default: str) -> str:
    """Return the server that `emailSmtpConfig` set for the domain of `sender`, or else `default`."""
    domain = parseaddr(sender)[1].rpartition("@")[2].lower()
    if server := _read_servers(home).get(domain, default):
        return server
    raise Error(
        f"No mail server is configured for {sender}. Set `smtp` in {home.settings_file}, "
        f'or call httpClient::emailSmtpConfig("{domain}", host, port).'
    )


def parse_addresses(address_lists: Sequence[str]) -> list[str]:
    """Return the distinct addresses in `address_lists`, each of which may contain several."""
    addresses: list[str] = []
    for part in (part.strip(" ,") for address_list in address_lists for part in _ADDRESS_LIST.findall(address_list)):
        # getaddresses returns only empty addresses for a malformed list.
        parsed = [address for _, address in getaddresses([part]) if address] if part.isprintable() else []
        addresses += map(_validate_address, parsed or filter(None, [part]))
    return list(dict.fromkeys(addresses))


def compose_message(sender: str, recipients: Sequence[str], subject: str, text: str) -> EmailMessage:
    """Return a message with the plain-text body `text` in 7-bit lines of bounded length, which every server accepts."""
    message = EmailMessage(_POLICY)
    message["From"], message["To"] = _format_address(sender), ", ".join(map(_format_address, recipients))
    # The email package would decode an RFC 2047 encoded word in the subject, including its line breaks.
    message["Subject"] = " ".join(subject.splitlines()).replace("=?", "=\u200b?").encode(errors="replace").decode()
    message.set_content(text.encode(errors="replace").decode())
    return _add_required_headers(message, sender)


def parse_message(sender: str, text: str) -> EmailMessage:
    """Parse the complete message `text`, and encode the parts that have long lines or are not ASCII."""
    message = message_from_bytes(text.encode(), policy=_POLICY)
    for part in message.walk():
        headers = [(name, str(value)) for name, value in part.items()]
        for name in dict(headers):
            del part[name]
        for name, value in headers:
            part[name] = " ".join(value.splitlines())
        content: Any = part.get_payload(decode=True)
        is_raw = (
            isinstance(content, bytes) and part.get("Content-Transfer-Encoding", "7bit").lower() in _IDENTITY_ENCODINGS
        )
        if is_raw and not (content.isascii() and max(map(len, content.splitlines()), default=0) <= _MAX_LINE_BYTES):
            del part["Content-Transfer-Encoding"]
            part.set_payload(base64.encodebytes(content).decode())
            part["Content-Transfer-Encoding"] = "base64"
            if part.get_content_maintype() == "text":
                part.set_param("charset", "utf-8")
    return _add_required_headers(message, sender)


def _add_required_headers(message: EmailMessage, sender: str) -> EmailMessage:
    domain = _get_envelope_address(sender).rpartition("@")[2]
    required = {"From": _format_address(sender), "Date": formatdate(), "Message-ID": make_msgid(domain=domain)}
    for name, value in (required | {"MIME-Version": "1.0"}).items():
        if name not in message:
            message[name] = value
    return message


class DeliveryOutcome(msgspec.Struct):
    """The recipients that a message did not reach, each with the reason. Only those in `deferred` may be retried."""

    deferred: dict[str, str] = {}
    refused: dict[str, str] = {}
    is_too_large: bool = False

    def record_failure(self, recipients: Iterable[str], reason: str, is_final: bool) -> None:
        """Record that delivery to `recipients` failed for `reason`, permanently if `is_final`."""
        (self.refused if is_final else self.deferred).update(dict.fromkeys(recipients, reason))

    def describe_failures(self, server: str) -> str:
        """Return one sentence for each reason why delivery through `server` failed, or "" if it succeeded."""
        by_reason: dict[str, list[str]] = {}
        for recipient, reason in (self.refused | self.deferred).items():
            by_reason.setdefault(reason.rstrip("."), []).append(recipient)
        return " ".join(
            f"The mail to {', '.join(recipients)} was not sent through {server}: {reason}."
            for reason, recipients in by_reason.items()
        )


def send_message(
    message: EmailMessage, sender: str, recipients: Sequence[str], server: str, user: str, password: str
) -> None:
    """Send `message`, and raise `Error` unless `server` accepted it for all `recipients`."""
    if error_message := try_send_message(message, sender, recipients, server, user, password).describe_failures(server):
        raise Error(error_message)


def try_send_message(
    message: EmailMessage, sender: str, recipients: Sequence[str], server: str, user: str, password: str
) -> DeliveryOutcome:
    """Submit `message` to `server` once. A reply code of 500 or above is permanent; other failures are temporary."""
    outcome = DeliveryOutcome()
    pending = {_get_envelope_address(recipient): recipient for recipient in recipients}
    try:
        with contextlib.closing(_connect(*_parse_server(server))) as smtp:
            is_secure = _start_tls(smtp)
            if password and smtp.has_extn("auth"):
                if not is_secure:
                    raise smtplib.SMTPNotSupportedError("it offers no TLS, so the password was not sent to it")
                _log_in(smtp, parseaddr(user)[1] if user == sender else user, password)
            for address in [address for address in pending if not (address.isascii() or smtp.has_extn("smtputf8"))]:
                outcome.record_failure([pending.pop(address)], "it accepts only ASCII addresses", is_final=True)
            if pending:
                _submit_message(smtp, message, _get_envelope_address(sender), pending, outcome)
            with contextlib.suppress(OSError):  # The message is already accepted, so a failed QUIT is ignored.
                smtp.quit()
    except smtplib.SMTPResponseException as error:
        outcome.record_failure(
            pending.values(), _format_reply(error.smtp_code, error.smtp_error), error.smtp_code >= 500
        )
        outcome.is_too_large = error.smtp_code == _STORAGE_EXCEEDED_CODE
    except (OSError, UnicodeError) as error:
        outcome.record_failure(
            pending.values(), str(error), isinstance(error, smtplib.SMTPNotSupportedError | UnicodeError)
        )
    return outcome


def _submit_message(
    smtp: smtplib.SMTP, message: EmailMessage, sender: str, pending: dict[str, str], outcome: DeliveryOutcome
) -> None:
    is_utf8 = not all(address.isascii() for address in (sender, *pending))
    if is_utf8 and not smtp.has_extn("smtputf8"):
        raise smtplib.SMTPNotSupportedError(f"it accepts only ASCII addresses, but the sender is {sender}")
    options = ("SMTPUTF8", "BODY=8BITMIME") if is_utf8 else ()
    try:
        # `send_message` would rewrite each line that starts with "From ".
        refusals = smtp.sendmail(sender, list(pending), _serialize_message(message, is_utf8), options)
    except smtplib.SMTPRecipientsRefused as error:
        # If the server disconnected partway, the recipients that it had accepted received nothing either.
        refusals = dict.fromkeys(pending, (421, b"The server closed the connection")) | error.recipients
    for address, (code, reply) in refusals.items():
        # RFC 5321 treats 552 for a recipient as the temporary "too many recipients".
        outcome.record_failure(
            [pending[address]], _format_reply(code, reply), code >= 500 and code != _STORAGE_EXCEEDED_CODE
        )


def _serialize_message(message: EmailMessage, is_utf8: bool) -> bytes:
    """Return `message` as bytes for SMTP, without its Bcc headers. Unless `is_utf8`, all headers are ASCII."""
    outgoing = copy.copy(message)
    for name in message:
        del outgoing[name]
    for name, header in message.items():
        if name.lower() in ("bcc", "resent-bcc"):
            continue
        if not is_utf8 and isinstance(header, AddressHeader) and not str(header).isascii():
            outgoing[name] = [downgraded for group in header.groups for downgraded in _downgrade_group(group)]
        else:
            outgoing[name] = header
    return outgoing.as_bytes(policy=_POLICY.clone(linesep="\r\n", utf8=is_utf8))


def _downgrade_group(group: Group) -> list[Group]:
    """Return `group` with ASCII domains. An address with a non-ASCII local part becomes an empty group (RFC 6857)."""
    members = [
        Address(address.display_name, address.username, _encode_domain(address.domain))
        for address in group.addresses
        if address.username.isascii()
    ]
    empty_groups = [Group(address.addr_spec) for address in group.addresses if not address.username.isascii()]
    return [Group(group.display_name, members), *empty_groups] if members or group.display_name else empty_groups


def _format_reply(code: int, reply: bytes | str) -> str:
    return " ".join(f"{code} {reply.decode(errors='replace') if isinstance(reply, bytes) else reply}".split())


def _log_in(smtp: smtplib.SMTP, user: str, password: str) -> None:
    if (user + password).isascii():
        smtp.login(user, password)
        return
    # smtplib accepts only ASCII credentials, but RFC 4616 allows UTF-8.
    code, reply = smtp.docmd("AUTH PLAIN", base64.b64encode(f"\0{user}\0{password}".encode()).decode())
    if code != 235:
        raise smtplib.SMTPAuthenticationError(code, reply)


def _get_envelope_address(address: str) -> str:
    """Return `address` without its display name, and with its domain in ASCII."""
    local, _, domain = parseaddr(_validate_address(address))[1].rpartition("@")
    try:
        return f"{local}@{_encode_domain(domain)}"
    except UnicodeError as error:
        raise Error(f"{address!r} is not a mail address: {error}.") from None


def _encode_domain(domain: str) -> str:
    """Return `domain` in ASCII by IDNA 2008. Python's own codec has IDNA 2003, which maps "ß" to "ss"."""
    return domain if domain.isascii() else idna.encode(domain, uts46=True).decode()


def _format_address(address: str) -> str:
    envelope_address = _get_envelope_address(address)
    return formataddr((parseaddr(address)[0], envelope_address)) if envelope_address.isascii() else envelope_address


def is_loopback(host: str) -> bool:
    """Return whether `host` is a loopback address or `localhost`."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _connect(host: str, port: int) -> smtplib.SMTP:
    if port == _TLS_PORT:
        return smtplib.SMTP_SSL(host, port, timeout=_TIMEOUT_SECONDS, context=ssl.create_default_context())
    return smtplib.SMTP(host, port, timeout=_TIMEOUT_SECONDS)


def _start_tls(smtp: smtplib.SMTP) -> bool:
    """Start TLS on `smtp` if the server offers it. Return whether the connection is encrypted or on loopback."""
    assert smtp.sock
    is_local = is_loopback(smtp.sock.getpeername()[0])
    smtp.ehlo_or_helo_if_needed()
    if smtp.has_extn("starttls"):
        context = ssl.create_default_context()
        if is_local:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        smtp.starttls(context=context)
        smtp.ehlo()
    return is_local or isinstance(smtp.sock, ssl.SSLSocket)


def _parse_server(server: str) -> tuple[str, int]:
    try:
        parts = urlsplit(f"//{server}")
        if parts.hostname and parts.netloc == server and not parts.username:
            return _encode_domain(parts.hostname), parts.port or 25
    except ValueError:
        pass
    raise Error("A mail server must be specified as host or host:port, such as mail.example.com:587.")


def _validate_address(address: str) -> str:
    if not address.isprintable() or "@" not in parseaddr(address)[1].strip("@"):
        raise Error(f"{address!r} is not a mail address.")
    return address


def _get_servers_path(home: Home) -> Path:
    return home.path / "mail-servers.json"


def _read_servers(home: Home) -> dict[str, str]:
    try:
        return msgspec.json.decode(_get_servers_path(home).read_bytes(), type=dict[str, str])
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise Error(f"Cannot read {_get_servers_path(home)}: {error}") from error
