"""The card of unread notifications and stalled jobs that is shown when a notebook starts."""

import contextlib
import os

from jobdsl.api.session import Session
from jobdsl.dashboard.incidents import find_superseding_run
from jobdsl.dashboard.links import build_page_url
from jobdsl.dashboard.serializers import strip_ansi_codes
from jobdsl.display.text import format_count
from jobdsl.environment import RUN_VARIABLE
from jobdsl.errors import Error, NotFound, Refused
from jobdsl.home import Home
from jobdsl.host.client import Client
from jobdsl.notebook.cards import Card, CardField
from jobdsl.notebook.hints import replace_commands_with_magics
from jobdsl.scheduling.overview import GetOverview
from jobdsl.scheduling.records import Job, Notification, Run
from jobdsl.scheduling.requests import GetRun, ListNotifications, MarkRead
from jobdsl.scheduling.states import Failure, State
from jobdsl.workers import make_pools

_MAX_DISPLAYED = 10
_MAX_CHECKED_FAILURES = 30
_TIMEOUT_SECONDS = 2.0


def build_notification_card(has_magics: bool = True) -> Card | None:
    """Return a card of stalled jobs and unread notifications, failures first, and mark the displayed ones as read.

    It neither creates a store nor starts a job, and returns None if the home is unreadable. Without `has_magics`, as in
    the script kernel, hints name CLI commands.
    """
    with contextlib.suppress(Error):
        home = Home.find()
        if home.store.exists() and RUN_VARIABLE not in os.environ:
            with Session(home, Client(home, make_pools, timeout_seconds=_TIMEOUT_SECONDS)) as session:
                return _build_card(session, has_magics)
    return None


def _build_card(session: Session, has_magics: bool) -> Card | None:
    notifications = session.request(ListNotifications(unread=True))
    status = session.status()
    stalled = [view.job for view in session.request(GetOverview(with_stalled=True)).stalled]
    if not (notifications or stalled):
        return None
    failures = [notification for notification in notifications if notification.is_incident]
    resolved = {
        notification.number: run
        for notification in failures[-_MAX_CHECKED_FAILURES:]
        if (run := _find_resolving_run(session, notification))
    }
    unresolved = {notification.number for notification in failures} - resolved.keys()
    # Sort unresolved failures first, then causes before consequences, then newest first.
    ranked = sorted(
        notifications,
        key=lambda notification: (
            notification.number not in unresolved,
            _is_consequence(notification),
            -notification.number,
        ),
    )
    displayed, omitted = ranked[:_MAX_DISPLAYED], ranked[_MAX_DISPLAYED:]
    title = format_count(len(notifications), "unread notification") if notifications else "Jobs that are not running"
    card = Card(title, ["needs attention"] if stalled or unresolved else [], link=build_page_url(session.home))
    card.fields = [_build_job_field(session, job, has_magics) for job in stalled[:_MAX_DISPLAYED]]
    card.fields += [
        _build_notification_field(session, notification, resolved.get(notification.number), has_magics)
        for notification in displayed
    ]
    dashboard = "`%jobs`" if has_magics else "The dashboard"
    if stalled and not (status.scheduling or status.standby):
        card.warnings.append(f"The scheduler is stopped. `{'%jobs' if has_magics else 'jobdsl start'}` starts it.")
    if len(stalled) > _MAX_DISPLAYED:
        card.warnings.append(f"{len(stalled) - _MAX_DISPLAYED} more jobs are not running. {dashboard} lists them.")
    if omitted:
        count = sum(notification.number in unresolved for notification in omitted)
        failure_suffix = f", {count} of them about failures" if count else ""
        card.warnings.append(f"{len(omitted)} more stay unread{failure_suffix}. {dashboard} lists them.")
    if displayed:
        session.request(MarkRead(numbers=tuple(notification.number for notification in displayed)))
    return card


def _find_resolving_run(session: Session, notification: Notification) -> Run | None:
    """Return the run that has since completed the work of `notification`, so that no hint suggests repeating it."""
    # The run may have been purged, or belong to another user.
    with contextlib.suppress(NotFound, Refused):
        run = session.request(GetRun(notification.run))
        latest = find_superseding_run(session, run) or run
        return latest if latest.state is State.FINISHED and notification.event != State.FINISHED else None
    return None


def _is_consequence(notification: Notification) -> bool:
    return notification.event in ("Blocked", "Late", State.SKIPPED) or notification.failure is Failure.BLOCKED


def _build_job_field(session: Session, job: Job, has_magics: bool) -> CardField:
    text = replace_commands_with_magics(job.problem) if has_magics else job.problem
    return CardField(job.name, text, build_page_url(session.home, job=job.key))


def _build_notification_field(
    session: Session, notification: Notification, resolving_run: Run | None, has_magics: bool
) -> CardField:
    headline = notification.outcome
    if notification.date:
        headline += f" for {notification.date}"
    if notification.count > 1:
        headline += f" ({notification.count} times)"
    first_line = strip_ansi_codes(notification.message).partition("\n")[0]
    lines = [f"{headline}. {first_line}".strip()]
    if resolving_run:
        lines.append(f"It has since succeeded, as {resolving_run.id}.")
    elif notification.is_incident and notification.next_step:
        lines.append(replace_commands_with_magics(notification.next_step) if has_magics else notification.next_step)
    return CardField(
        notification.name,
        "\n".join(lines),
        build_page_url(session.home, run=notification.run) if notification.run else "",
    )
