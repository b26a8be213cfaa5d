"""Requests for the scheduler's status and for lists of jobs, runs and notifications."""

from datetime import date
from typing import Annotated

from msgspec import Meta

from jobdsl.api.listing_rows import build_notification_row
from jobdsl.dashboard.messages import Offset, Row, Text, UiContext, UiMessage
from jobdsl.dashboard.serializers import format_job_options, is_editable, serialize_job, serialize_run, strip_ansi_codes
from jobdsl.errors import Refused
from jobdsl.scheduling import requests
from jobdsl.scheduling.overview import FindJobs, GetOverview
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime, to_instant

PAGE_SIZE = 10
_MAX_NOTIFICATIONS = 50


class Health(UiMessage):
    """Get the scheduler's status, which needs no login, and the user's run counts, which do."""

    def handle(self, context: UiContext) -> Row:
        session = context.session
        health = {"status": session.status(), "now": session.now(), "zone": session.zone}
        try:
            overview = session.request(GetOverview())
        except Refused:
            return health
        counts = {name: getattr(overview, name) for name in ("running", "queued", "paused")}
        version = [*overview.version, *counts.values(), len(overview.delayed)]
        return health | counts | {"user": overview.user, "may_manage": overview.may_manage, "version": version}


class JobList(UiMessage):
    """Get a page of jobs. `next` in the response is the `offset` of the next page."""

    search: Text = ""
    offset: Offset = 0
    limit: Annotated[int, Meta(ge=1, le=100)] = PAGE_SIZE

    def handle(self, context: UiContext) -> Row:
        page = context.session.request(FindJobs(self.search.strip(), self.offset, self.limit))
        end = self.offset + self.limit
        rows = [serialize_job(context, view) for view in page.views]
        return {"rows": rows, "total": page.total, "next": end if end < page.total else None}


class JobDetails(UiMessage):
    """Get the details of `job`, a name or key."""

    job: Text

    def handle(self, context: UiContext) -> Row:
        session = context.session
        view = session.request(requests.GetJob(self.job))
        job = view.job
        return serialize_job(context, view) | {
            "next_slots": [to_datetime(slot, job.options.timezone) for slot in view.next_slots],
            "today": to_datetime(to_instant(session.now()), job.options.timezone).date(),
            "file": job.file,
            "directory": job.directory,
            "options": format_job_options(job),
            "parameters": {name: parameter.text for name, parameter in job.parameters.items()},
            "has_slots": bool(job.schedule or job.options.after),
            "editable": is_editable(job, session.whoami()),
            "deletable": not (job.deleted or job.built_in or job.options.system),
        }


class RunList(UiMessage):
    """Get a page of runs, newest first. `next` in the response is the `before` of the next page."""

    name: Text = ""
    states: tuple[State, ...] = ()
    search: Text = ""
    day: date | None = None
    before: requests.Count | None = None
    stale: bool = False

    def handle(self, context: UiContext) -> Row:
        search = self.search.strip()
        runs = context.session.request(
            requests.ListRuns(self.name, self.states, search, self.day, self.before, PAGE_SIZE + 1, self.stale)
        )
        rows = [serialize_run(run) for run in runs[:PAGE_SIZE]]
        return {"rows": rows, "next": runs[PAGE_SIZE - 1].number if len(runs) > PAGE_SIZE else None}


class NotificationList(UiMessage):
    """List the user's newest notifications."""

    def handle(self, context: UiContext) -> list[Row]:
        session = context.session
        user = session.whoami()
        notifications = session.request(requests.ListNotifications(limit=_MAX_NOTIFICATIONS))
        return [
            build_notification_row(notification, session.zone)
            | {"number": notification.number, "unread": user not in notification.read_by}
            | {"outcome": notification.outcome, "message": strip_ansi_codes(notification.message)}
            for notification in reversed(notifications)
        ]
