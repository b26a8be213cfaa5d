"""Creating and routing notifications. A notification is committed together with the outcome that it reports.

A report of a successful run goes to `email`. An incident and its recovery go to `alert`, or to `email` without it.
Each incident is one alert: a recipient of a job's failure is not also alerted that its dependents are blocked.
"""

from collections.abc import Collection

from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.scheduling import remediation_hints
from jobdsl.scheduling.alert_urls import AlertUrls, hash_url
from jobdsl.scheduling.clock import SECOND
from jobdsl.scheduling.dependencies import list_upstream_names
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.placeholders import make_placeholder_notification
from jobdsl.scheduling.record_repair import DamagedRecord
from jobdsl.scheduling.records import ADMIN, Backfill, Job, Notification, Run, Trouble
from jobdsl.scheduling.states import Failure, State
from jobdsl.triggers import format_instant

MAIL = "mail"
_DEDUPLICATION_WINDOW = 3600 * SECOND
_MAX_REPEAT_KEYS = 10_000
_MAX_LISTED_DATES = 10


class Notifications:
    """The notifications of a home, and the rules that create them."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.urls = AlertUrls(live.home)
        stored = live.store.load(Notification, salvage=make_placeholder_notification)
        stored.sort(key=lambda notification: notification.number)
        self.all = {notification.number: notification for notification in stored}
        self._by_repeat_key: dict[tuple[object, ...], Notification] = {}
        # New notifications, for which the scheduler creates delivery runs.
        self.outbox: list[Notification] = []

    def notify_outcome(self, run: Run, causes: Collection[str] = ()) -> None:
        """Notify of the outcome of `run`. `causes` names the upstream jobs that caused a failure."""
        options = run.options
        if run.state is State.FINISHED:
            if (options.topic or options.email) and run.origin != "backfill":
                notification = self._make_notification(run, run.state, run.summary)
                notification.users = tuple(sorted({run.caller or run.owner, *options.users}))
                notification.topic = options.topic
                self._send(notification, options.email)
            self._notify_recovery(run)
        elif run.state in (State.ERROR, State.SKIPPED, State.MISSED) and run.origin != "backfill":
            notification = self._make_notification(run, run.state, run.error)
            notification.failure = run.failure
            if run.state is State.ERROR and (options.topic or options.alert_recipients):
                notification.users = tuple(sorted({run.owner, run.caller or run.owner, *options.users}))
                notification.topic = options.topic
            self._notify_incident(run, notification, causes)

    def notify_blocked(self, run: Run, reason: str, blockers: list[str]) -> None:
        """Notify that `run` waits for `blockers`, which will not succeed without intervention."""
        self._notify_incident(run, self._make_notification(run, "Blocked", f"It is {reason}."), blockers)

    def notify_late(self, run: Run, status_text: str, blockers: list[str]) -> None:
        """Notify that `run` has not succeeded by its `due`. `status_text` describes its state."""
        due = format_instant(run.due_at or 0, run.options.timezone)
        message = f"It was due by {due}, and is {status_text}."
        limit = run.start_by or run.deadline
        if limit and run.started is None:
            message += f" It waits until {format_instant(limit, run.options.timezone)}."
        self._notify_incident(run, self._make_notification(run, "Late", message), blockers)

    def notify_callback_failure(self, run: Run) -> None:
        """Notify that `run`, an `onComplete` callback, has failed."""
        self._send(self._make_notification(run, "Callback failed", run.error), run.options.alert_recipients)

    def notify_problem(self, job: Job, problem: str) -> None:
        """Notify that `job` gets no more slots because of `problem`."""
        self._send(self._make_notification(job, "Problem", problem), job.options.alert_recipients)

    def notify_backfill_ended(self, backfill: Backfill, subject: Job | Run) -> None:
        """Notify that `backfill` has ended. An alert is sent only if a run failed or it was stopped."""
        label = "re-run" if backfill.is_rerun else "backfill"
        has_failed = bool(backfill.failed or backfill.stopped)
        summary = f"{backfill.finished} of {backfill.total} runs of the {label} succeeded. {backfill.stopped}"
        notification = self._make_notification(subject, "Backfill", summary.strip())
        notification.failure = Failure.BODY if has_failed else None
        notification.next_step = "See `jobdsl runs --status Error`." if backfill.failed and not backfill.stopped else ""
        self._send(notification, subject.options.alert_recipients if has_failed else ())

    def notify_owner(self, subject: Run | Job, event: str, message: str) -> None:
        """Notify the owner of `subject` of `event`, without using the job's addresses."""
        self._send(self._make_notification(subject, event, message), ())

    def notify_repair(self, damaged: DamagedRecord) -> None:
        """Notify the administrator that `damaged` was repaired. Its text is omitted, as it may contain a secret."""
        message = (
            f"The stored {damaged.kind} record {damaged.key!r} could not be loaded ({damaged.reason}). "
            "Its damaged fields were reset."
        )
        self._send(Notification(0, self._live.clock(), damaged.kind, "", "Problem", message, (ADMIN,)), ())

    def save(self, notification: Notification) -> None:
        """Store the new or changed `notification`."""
        self._live.store.put(str(notification.number), notification)

    def remove(self, notification: Notification) -> None:
        """Delete `notification`."""
        del self.all[notification.number]
        self._live.store.remove(str(notification.number), Notification)

    def list_unread(self, user: str) -> list[Notification]:
        """Return the notifications that `user` has not read, oldest first."""
        return [
            notification
            for notification in self.all.values()
            if user in notification.users and user not in notification.read_by
        ]

    def _notify_incident(self, run: Run, notification: Notification, causes: Collection[str]) -> None:
        live = self._live
        # The failure of an ad hoc run is not an incident of its job.
        job = None if run.is_ad_hoc else live.jobs.get(run.job)
        alerted_upstream = self._list_alerted_upstream(run, notification.event, causes)
        recipients = [recipient for recipient in run.options.alert_recipients if recipient not in alerted_upstream]
        if run.failure is Failure.BLOCKED and run.reported_blocked:
            recipients = []
        repeat_key = self._make_repeat_key(run, notification)
        previous = self._by_repeat_key.get(repeat_key) if repeat_key else None
        # After a recovery, the same failure is a new incident.
        if previous and self._can_merge_into(previous) and (job is None or job.trouble):
            previous.count += 1
            previous.run = run.id
            previous.message = notification.message
            self.save(previous)
        else:
            if notification.event == "Blocked":
                notification.next_step = remediation_hints.format_unblock_hint(live, run.blocked_by)
            elif notification.event != "Late":
                notification.next_step = remediation_hints.format_failure_hint(live, run)
            self._send(notification, recipients)
            if len(self._by_repeat_key) > _MAX_REPEAT_KEYS:
                self._by_repeat_key.clear()
            self._by_repeat_key[repeat_key] = notification
        if job:
            alerted = tuple(dict.fromkeys((*(job.trouble.alerted if job.trouble else ()), *recipients)))
            newest = Trouble(notification.event, run.date, run.requested_at, alerted, tuple(alerted_upstream))
            if job.trouble and (job.trouble.date, job.trouble.at) > (newest.date, newest.at):
                newest = replace(job.trouble, alerted=alerted)
            job.trouble = newest
            live.save_job(job)

    def _list_alerted_upstream(self, run: Run, event: str, causes: Collection[str]) -> list[str]:
        """Return the recipients who know of an incident, at or upstream of the jobs `causes`, that explains `event`."""
        live = self._live
        days = (run.date, run.blocked_by and run.blocked_by.date)
        alerted: list[str] = []
        # A job with two upstream jobs is reported as missed only once for a date.
        job = live.jobs.get(run.job)
        if causes and job and job.trouble and (job.trouble.date, job.trouble.event) == (run.date, State.MISSED):
            alerted += job.trouble.alerted
        names = list(causes)
        seen = set(names)
        for upstream_job in (upstream_job for name in names for upstream_job in live.get_jobs_by_name(name)):
            incident = upstream_job.trouble
            # A late upstream job explains why this run is late, but not why it will never run.
            if incident and incident.date in days and (incident.event != "Late" or event == "Late"):
                alerted += (*incident.alerted, *incident.alerted_upstream)
            else:
                names += [name for name in list_upstream_names(upstream_job.options.after) if name not in seen]
                seen.update(list_upstream_names(upstream_job.options.after))
        return list(dict.fromkeys(alerted))

    def _make_repeat_key(self, run: Run, notification: Notification) -> tuple[object, ...]:
        """Return the key under which repeats of `notification` are counted as one, or () if they are not.

        Repeats are, for example, consecutive skipped slots or the failed items of a map.
        """
        if notification.topic or (run.job and notification.event in (State.ERROR, State.MISSED)):
            return ()
        scope = run.job or (run.options.alert_recipients and (run.group or run.number))
        return run.owner, run.name, notification.event, scope

    def _can_merge_into(self, notification: Notification) -> bool:
        return (
            notification.number in self.all
            and not notification.read_by
            and notification.at > self._live.clock() - _DEDUPLICATION_WINDOW
        )

    def _notify_recovery(self, run: Run) -> None:
        job = self._live.jobs.get(run.job)
        if job is None and run.reported_late and run.options.alert_recipients and not run.group:
            self._send(
                self._make_notification(run, "Recovered", "It has succeeded, late."), run.options.alert_recipients
            )
        if job is None or run.is_ad_hoc or (incident := job.trouble) is None:
            return
        # The success of an earlier slot does not resolve the incident. A re-run's slot may have moved.
        if (run.date, run.requested_at) < (incident.date, 0 if run.origin == "rerun" else incident.at):
            return
        job.trouble = None
        self._live.save_job(job)
        recipients = [recipient for recipient in incident.alerted if recipient in job.options.alert_recipients]
        if recipients or (not job.options.alert_recipients and self._live.home.reload_settings().notify):
            message = f"It has succeeded. The last incident was: {incident.event}, for {incident.date}."
            if failed_dates := self._live.occurrences.list_failed_dates(job.name):
                listed = ", ".join(map(str, failed_dates[-_MAX_LISTED_DATES:]))
                omitted_count = len(failed_dates) - _MAX_LISTED_DATES
                suffix = f", and {omitted_count:,} earlier dates" if omitted_count > 0 else ""
                message += f" Still failed: {listed}{suffix}."
            self._send(self._make_notification(run, "Recovered", message), recipients)

    def _make_notification(self, subject: Run | Job, event: str, message: str) -> Notification:
        notification = Notification(0, self._live.clock(), subject.name, "", event, message, (subject.owner,))
        if isinstance(subject, Run):
            notification.run = subject.subject or subject.id
            notification.date = subject.date
            if subject.is_ad_hoc:
                sentences = ("This is an ad hoc run.", subject.describe_parameters())
                notification.message = f"{message}\n\n{' '.join(filter(None, sentences))}".strip()
        return notification

    def _send(self, notification: Notification, recipients: Collection[str]) -> None:
        live = self._live
        destinations = []
        for entry in recipients:
            try:
                destinations.append(self.urls.resolve(entry))
            except Error as error:
                notification.refusals += (str(error),)
        notification.number = live.allocate_number()
        notification.delivery_error = " ".join(notification.refusals)
        notification.email = tuple(dict.fromkeys(destination for destination in destinations if "@" in destination))
        if not (live.clock.is_rehearsal or live.home.is_sandbox):
            targets = [MAIL if "@" in destination else destination for destination in destinations]
            notification.undelivered = tuple(
                dict.fromkeys([*targets, *map(hash_url, live.home.reload_settings().notify)])
            )
            self.outbox.append(notification)
        self.all[notification.number] = notification
        self.save(notification)
