"""Sends one notification to one destination, as a system run that is retried unless the failure is permanent."""

import os
import re
from email.message import EmailMessage
from email.utils import formatdate
from typing import Any

import msgspec

from jobdsl import mail
from jobdsl.api.admin import BaseSession
from jobdsl.api.execution import Execution, RunFailure
from jobdsl.errors import Error, NotFound
from jobdsl.home import Settings, write_durably
from jobdsl.scheduling.alert_urls import hash_url
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.notifications import MAIL
from jobdsl.scheduling.programs import Body
from jobdsl.scheduling.records import Notification
from jobdsl.scheduling.states import Failure, State

# Apprise reports the HTTP status only in the text of its log.
_HTTP_STATUS = re.compile(r"error=(\d{3})\b")
_TEMPORARY_4XX = {408, 409, 425, 429}
_TRUNCATION_MARKER = "\n[… cut to fit; `jobdsl notifications --all` has the rest]\n"
_MARKUP_RESERVE_BYTES = 16


def run(body: Body, execution: Execution) -> None:
    """Send the notification of the task of `execution` to the destination in the task's description."""
    settings = msgspec.json.decode(body.code, type=Settings)
    target = execution.task.description
    notification = msgspec.json.decode(execution.task.arguments[0], type=Notification)
    if target == MAIL:
        _send_mail(execution.session, notification, settings)
    # Skip a URL that has since been removed from the settings.
    for url in dict.fromkeys(url for url in settings.notify if hash_url(url) == target):
        _send_to_url(url, notification)


def _send_to_url(url: str, notification: Notification) -> None:
    import apprise

    scheme = url.partition(":")[0][:20]
    service: Any = apprise.Apprise.instantiate(url)
    if service is None:
        raise RunFailure(Failure.REFUSED, f"The {scheme}:// URL is not one that Apprise understands.")
    sends_smtp_password = hasattr(service, "smtp_host") and service.password and not mail.is_loopback(service.smtp_host)
    if sends_smtp_password and (service.secure_mode == "insecure" or not service.verify_certificate):
        raise RunFailure(Failure.REFUSED, f"The {scheme}:// URL would send its password without verified TLS.")
    text = notification.text
    if service.overflow_mode == apprise.OverflowMode.UPSTREAM:  # The URL sets no overflow mode.
        service.overflow_mode = apprise.OverflowMode.TRUNCATE
        text = truncate_middle(text, service.body_maxlen - len(notification.subject.encode()) - _MARKUP_RESERVE_BYTES)
    outcome = apprise.Apprise([service]).notify(
        text, notification.subject, "failure" if notification.is_incident else "success", "text"
    )
    if not outcome:
        reasons = " ".join(entry.message for entry in outcome.logs() if entry.level in ("WARNING", "ERROR"))
        # For a service with a fixed endpoint, the URL's host is a token, which must not be logged.
        destination = f"{scheme}://{service.host if scheme.startswith(('json', 'xml', 'form', 'mailto')) else ''}"
        error_message = f"The notification did not reach {destination}. {reasons}".strip()
        statuses = set(map(int, _HTTP_STATUS.findall(reasons)))
        is_permanent = statuses and all(400 <= status < 500 and status not in _TEMPORARY_4XX for status in statuses)
        raise RunFailure(Failure.REFUSED, error_message) if is_permanent else Error(error_message)


def truncate_middle(text: str, max_bytes: int) -> str:
    """Return `text` with its middle removed if it exceeds `max_bytes`. The cause is first and the hint last."""
    data = text.encode(errors="replace")
    available_bytes = max_bytes - len(_TRUNCATION_MARKER.encode())
    if len(data) <= max_bytes or available_bytes < len(_TRUNCATION_MARKER):
        return text
    start, end = data[: available_bytes - available_bytes // 3], data[-(available_bytes // 3) :]
    return f"{start.decode(errors='ignore')}{_TRUNCATION_MARKER}{end.decode(errors='ignore')}"


def _send_mail(session: BaseSession, notification: Notification, settings: Settings) -> None:
    """Mail `notification`, skipping recipients that an earlier attempt reached or that were permanently rejected."""
    sender = mail.get_sender(settings)
    server = mail.get_server(session.home, sender, settings.smtp)
    outcome_path = session.home.runtime / "deliveries" / f"{notification.number}-{notification.at}.json"
    previous_outcome = (
        msgspec.json.decode(outcome_path.read_bytes(), type=mail.DeliveryOutcome) if outcome_path.exists() else None
    )

    def send_message(with_files: bool) -> mail.DeliveryOutcome:
        message = _build_message(session, notification, sender, with_files)
        recipients = list(previous_outcome.deferred if previous_outcome else notification.email)
        password = os.environ.get("SMTP_PASSWORD", "")
        return mail.try_send_message(message, sender, recipients, server, settings.smtp_user or sender, password)

    outcome = send_message(with_files=True)
    if outcome.is_too_large:
        outcome = send_message(with_files=False)
    outcome.refused |= previous_outcome.refused if previous_outcome else {}
    if outcome.deferred:
        outcome_path.parent.mkdir(exist_ok=True)
        write_durably(outcome_path, msgspec.json.encode(outcome))
        raise Error(outcome.describe_failures(server))
    outcome_path.unlink(missing_ok=True)
    if outcome.refused:
        raise RunFailure(Failure.REFUSED, outcome.describe_failures(server))


def _build_message(session: BaseSession, notification: Notification, sender: str, with_files: bool) -> EmailMessage:
    message = mail.compose_message(sender, notification.email, notification.subject, notification.text)
    message["Auto-Submitted"] = "auto-generated"  # Suppresses out-of-office replies.
    # Every attempt has the same ID and date, so that a mailbox can discard a duplicate.
    domain = message["Message-ID"].rstrip(">").rpartition("@")[2]
    message.replace_header("Message-ID", f"<jobdsl.{notification.number}.{notification.at}@{domain}>")
    message.replace_header("Date", formatdate(notification.at / SECOND))
    if notification.event == State.FINISHED and notification.run:
        from jobdsl.display.email_report import EmailReport

        report = EmailReport(notification.run, notification.text, with_files)
        try:
            report.add_run(session.get_run(notification.run, latest=False))
        except NotFound:
            report.warnings.append("The run's report has been cleaned away.")
        report.write_to(message)
    return message
