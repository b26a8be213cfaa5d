"""The session methods that look up and manage jobs, runs, the queue, notifications and users."""

import functools
import threading
from collections.abc import Callable, Iterable
from datetime import date, datetime
from typing import get_args

from jobdsl.api.connection import Connection
from jobdsl.api.handles import JobHandle, RunHandle, request_plan
from jobdsl.api.result_prefetch import Submissions
from jobdsl.api.type_errors import report_method_type_errors
from jobdsl.errors import Error
from jobdsl.scheduling import requests
from jobdsl.scheduling.occurrence_requests import RerunStale
from jobdsl.scheduling.option_types import Names, normalize_names
from jobdsl.scheduling.records import Account, Action, Notification, Permission, Run
from jobdsl.scheduling.requests import JobView
from jobdsl.scheduling.states import State
from jobdsl.triggers import parse_date

_PAGE_SIZE = 20_000


@report_method_type_errors
class BaseSession(Connection):
    """A connection with lookup and management methods. Built-ins and job files need only this part of `Session`."""

    @functools.cached_property
    def submissions(self) -> Submissions:
        """The handles of the runs that the current user recently submitted."""
        return Submissions()

    @functools.cached_property
    def current_job(self) -> JobHandle:
        """The handle of the running job. Only valid inside a body."""
        return JobHandle(self, self.request(requests.GetCurrentJob()))

    def job(self, name: str) -> JobHandle:
        """Return the handle of the job whose name or key is `name`. Raise `NotFound` if there is none."""
        return JobHandle(self, self.request(requests.GetJob(name)))

    def get_run(self, name: str, date: date | str | None = None, *, latest: bool = True) -> RunHandle:
        """Return the handle of a run. Raise `NotFound` if there is none.

        Args:
            name: A run ID, or a job name, which selects the job's latest run.
            date: Select the job's current run for this date instead, which is never an ad hoc run.
            latest: If False, `name` is interpreted only as a run ID.
        """
        run_date = None if date is None else parse_date(date, "date")
        run = self.request(requests.GetRun(name, latest, run_date))
        return RunHandle(self, run.id, record=run)

    def jobs(self, pattern: str = "") -> list[JobView]:
        """Return the jobs whose names match `pattern`, with the wildcards % and ?. The default matches all."""
        return self.request(requests.ListJobs(pattern))

    def runs(
        self,
        name: str = "",
        limit: int | None = None,
        states: Names = (),
        *,
        date: date | str | None = None,
        stale: bool = False,
    ) -> list[Run]:
        """Return run records, oldest first.

        Args:
            name: Select the runs of this job, or the submissions with this name.
            limit: The maximum number of runs. The newest are selected.
            states: Select runs in these states, such as "Error".
            date: Select the runs for this run date.
            stale: Select the current runs whose inputs have changed. The field `stale` of each has the cause.
        """
        selected_states = tuple(map(_parse_state, normalize_names(states)))
        run_date = None if date is None else parse_date(date, "date")
        runs: list[Run] = []
        while limit is None or len(runs) < limit:
            page_size = _PAGE_SIZE if limit is None else min(_PAGE_SIZE, limit - len(runs))
            before = runs[-1].number if runs else None
            page = self.request(requests.ListRuns(name, selected_states, "", run_date, before, page_size, stale))
            runs += page
            if len(page) < page_size:
                break
        return runs[::-1]

    def rerun_stale(self, name: str = "", *, dry_run: bool = False) -> requests.BackfillPlan:
        """Run the stale results again, in dependency order, and return the plan.

        Args:
            name: Select only those of this job.
            dry_run: Return the plan without running it.
        """
        return request_plan(self, RerunStale(name, dry_run))

    def actions(self, limit: int = 100) -> list[Action]:
        """Return the newest `limit` entries of the audit log, oldest first."""
        return self.request(requests.ListActions(limit))[::-1]

    def suspend_queue(self) -> None:
        """Stop starting runs, except those of system jobs. Due slots are still queued."""
        self.request(requests.SuspendQueue())

    def resume_queue(self) -> None:
        """Resume starting runs after `suspend_queue`."""
        self.request(requests.ResumeQueue())

    def purge(self, before: datetime | date | str, *, files_only: bool = False, dry_run: bool = False) -> int:
        """Delete old runs with their logs and values, and return the run count.

        Args:
            before: Delete the runs that ended before this time.
            files_only: Delete only the logs and values, not the records.
            dry_run: Count the runs without deleting them.
        """
        return self.request(requests.Purge(self.parse_instant(before, "before"), files_only, dry_run))

    def notifications(self, *, unread: bool = False, mark_read: bool = True) -> list[Notification]:
        """Return the current user's notifications, oldest first.

        Args:
            unread: Select only unread notifications.
            mark_read: If False, do not mark them as read.
        """
        notifications = self.request(requests.ListNotifications(unread=unread))
        if notifications and mark_read:
            self.mark_read(notifications)
        return notifications

    def mark_read(self, notifications: Iterable[Notification]) -> None:
        """Mark exactly these `notifications` as read."""
        self.request(requests.MarkRead(numbers=tuple(notification.number for notification in notifications)))

    def on_notification(self, callback: Callable[[Notification], object], topic: str | None = None) -> None:
        """Call `callback` in a background thread with each new notification, until the session closes.

        If `topic` is set, skip the notifications of other topics.
        """
        newest = self.request(requests.ListNotifications(limit=1))
        threading.Thread(
            target=self._poll_notifications, args=(callback, topic, newest[0].number if newest else 0), daemon=True
        ).start()

    def whoami(self) -> str:
        """Return the name of the session's user."""
        return self.request(requests.WhoAmI())

    def accounts(self) -> list[Account]:
        """Return the users and groups, with their permissions and limits."""
        return self.request(requests.ListAccounts())

    def create_user(self, name: str, password: str, groups: Names = (), is_admin: bool = False) -> None:
        """Create the user `name` with `password`, as a member of `groups`. `is_admin` grants every permission."""
        self.request(requests.CreateAccount(name, False, password, is_admin, normalize_names(groups)))

    def delete_user(self, name: str) -> None:
        """Delete the user `name`."""
        self.request(requests.DeleteAccount(name))

    def change_password(self, old: str, new: str) -> None:
        """Change the current user's password from `old` to `new`."""
        self._token = self.request(requests.SetPassword(new, old))

    def reset_password(self, user: str, new: str) -> None:
        """Set the password of `user` to `new`. Requires an administrator."""
        self._token = self.request(requests.SetPassword(new, user=user)) or self._token

    def create_group(self, name: str, users: Names = ()) -> None:
        """Create the group `name`, with `users` as its members."""
        self.request(requests.CreateAccount(name, True, related=normalize_names(users)))

    def delete_group(self, name: str) -> None:
        """Delete the group `name`, but not its members."""
        self.request(requests.DeleteAccount(name, True))

    def add_group_member(self, users: Names, groups: Names) -> None:
        """Add each of `users` to each of `groups`."""
        self.request(requests.SetMembership(normalize_names(users), normalize_names(groups), True))

    def delete_group_member(self, users: Names, groups: Names) -> None:
        """Remove each of `users` from each of `groups`."""
        self.request(requests.SetMembership(normalize_names(users), normalize_names(groups), False))

    def grant(self, account: str, permission: str) -> None:
        """Grant `permission`, "MANAGE_JOBS" or "PURGE_JOBS", to the user or group `account`."""
        self.request(requests.SetPermission(account, _parse_permission(permission), "grant"))

    def deny(self, account: str, permission: str) -> None:
        """Deny `permission` to the user or group `account`, even if a group grants it."""
        self.request(requests.SetPermission(account, _parse_permission(permission), "deny"))

    def revoke(self, account: str, permission: str) -> None:
        """Remove a grant or denial of `permission` from the user or group `account`."""
        self.request(requests.SetPermission(account, _parse_permission(permission), "revoke"))

    def set_max_job_priority(self, user: str, priority: int) -> None:
        """Limit the priority of the runs of `user` to `priority`, from 0 to 8."""
        self.request(requests.SetCaps(user, priority=priority))

    def set_max_job_parallelism(self, user: str, parallelism: int) -> None:
        """Limit the thread count of each run of `user` to `parallelism`, from 1 to 64."""
        self.request(requests.SetCaps(user, parallelism=parallelism))

    def _switch_user(self, token: str) -> None:
        super()._switch_user(token)
        # Cached results must not be visible to the next user.
        self.submissions = Submissions()

    def _poll_notifications(self, callback: Callable[[Notification], object], topic: str | None, after: int) -> None:
        while not self._closed.is_set():
            try:
                for notification in self.request(requests.ListNotifications(after, seconds=10)):
                    after = notification.number
                    if topic in (None, notification.topic):
                        callback(notification)
            except Exception as error:
                if not self._closed.wait(1):
                    self.emit_warnings(f"Cannot handle a notification: {error!r}")


def _parse_state(name: str) -> State:
    try:
        return State(name.capitalize())
    except ValueError:
        raise Error(f"states must be one of {', '.join(State)}, not '{name}'.") from None


def _parse_permission(name: str) -> Permission:
    permissions: tuple[Permission, ...] = get_args(Permission)
    for permission in permissions:
        if permission == name:
            return permission
    raise Error(f"jobdsl enforces only the permissions {' and '.join(permissions)}, not {name}.")
