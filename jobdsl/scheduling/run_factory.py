"""Creates runs: for submissions, for jobs and their followers, and for callbacks and deliveries."""

import contextlib
from datetime import date

import msgspec
from msgspec.structs import replace

from jobdsl.errors import Error
from jobdsl.scheduling.accounts import Accounts, Caller
from jobdsl.scheduling.clock import DAY, get_day_bounds, resolve_time_limit
from jobdsl.scheduling.deadlines import TimeLimits
from jobdsl.scheduling.dependencies import list_preceding_names
from jobdsl.scheduling.dispatch import Dispatcher
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.preconditions import WaitingRuns
from jobdsl.scheduling.records import ADMIN, MAX_ACTIVE_RUNS, SYSTEM_PRIORITY, Job, Notification, Options, Origin, Run
from jobdsl.scheduling.requests import Submit
from jobdsl.scheduling.states import State
from jobdsl.triggers import to_datetime

# The delay doubles up to an hour, so these retries last just over three days.
_REPORT_OPTIONS = Options(system=True, retries=79, retry_delay=15.0, timeout=300.0)
_ALERT_OPTIONS = replace(_REPORT_OPTIONS, priority=SYSTEM_PRIORITY)


class RunFactory:
    """Assigns each new run its ID, date and time limits, and admits it to the queue."""

    def __init__(
        self, live: LiveState, accounts: Accounts, waiting: WaitingRuns, limits: TimeLimits, dispatcher: Dispatcher
    ) -> None:
        self._live = live
        self._accounts = accounts
        self._waiting = waiting
        self._limits = limits
        self._dispatcher = dispatcher

    def check_capacity(self, run_count: int) -> None:
        """Raise `Error` unless the queue has capacity for `run_count` more runs."""
        if len(self._live.runs) + run_count > MAX_ACTIVE_RUNS:
            raise Error(f"The queue holds at most {MAX_ACTIVE_RUNS:,} runs, and {len(self._live.runs):,} are in it.")

    def submit(self, request: Submit, options: Options, caller: Caller) -> list[Run]:
        """Create, admit and return a run for each of `request.calls`."""
        live = self._live
        name = request.name
        parent = caller.run
        program = live.add_program(request.program)
        now = live.clock()
        today = to_datetime(now, options.timezone).date()
        # A child inherits its parent's date, however late the parent runs.
        day, slot = (parent.date, parent.slot) if parent else (today, None)
        if request.date and request.date != day:
            day, slot = request.date, None
        parameters = live.store_parameters(request.parameters)
        allocate_id = live.ids.allocate_dated_id if request.has_dated_ids else live.ids.allocate_submission_id
        runs: list[Run] = []
        for arguments in request.calls:
            run_id = allocate_id(name, today)
            run = Run(
                live.allocate_number(), run_id, name, caller.name, request.description, program, options, now, day
            )
            run.arguments = live.store_values(arguments, is_shared=False)
            run.parameters = parameters
            if parent:
                run.parent = parent.id
                run.root = parent.root or parent.subject or parent.id
                run.slot = slot
            if len(request.calls) > 1:
                run.group = runs[0].number if runs else run.number
            self._set_limits(run, None)
            live.add_run(run)
            self._waiting.admit(run)
            runs.append(run)
        return runs

    def create_run(
        self,
        job: Job,
        origin: Origin,
        slot: int | None,
        day: date | None = None,
        occurrence_slot: int | None = None,
        is_ad_hoc: bool = False,
    ) -> Run:
        """Create and return a run of `job` that is in the live state but not yet admitted.

        `day` defaults to the run date of `slot`, or else today. `occurrence_slot` defaults to that of `slot`.
        """
        live = self._live
        now = live.clock()
        options = self._accounts.clamp_options(job.options, job.owner)
        run_dates = live.find_run_dates(job)
        if day is None and run_dates and slot is not None and origin == "slot":
            day = run_dates.get_run_date(slot)
        day = day or to_datetime(now if slot is None else slot, options.timezone).date()
        allocate_id = live.ids.allocate_job_run_id if live.has_script_ids(job.program) else live.ids.allocate_dated_id
        run_id = allocate_id(job.name, day)
        run = Run(live.allocate_number(), run_id, job.name, job.owner, job.description, job.program, options, now, day)
        run.origin = origin
        run.job = job.key
        run.slot = slot
        run.arguments = job.arguments
        run.parameters = job.parameters
        run.is_ad_hoc = is_ad_hoc
        if job.kind != "once" and not is_ad_hoc:
            slots = run_dates.get_first_slots(day) if run_dates else ()
            if slot is None and len(slots) == 1 and slots[0] <= now:
                run.makes_up_for = slots[0]
            run.assign_occurrence(is_intraday=len(slots) > 1)
            if occurrence_slot is not None:
                run.occurrence_slot = occurrence_slot
        run.line = self._select_lane(run, job)
        self._set_limits(run, job)
        live.add_run(run)
        return run

    def launch(self, run: Run, job: Job, downstream: bool = False) -> list[Run]:
        """Admit `run` of `job` with new runs of its followers, or of all dependents if `downstream`. Return them."""
        has_followers = downstream or not run.is_ad_hoc
        if run.is_intraday:
            self._advance_unstarted_followers(run, job)
        return self.admit_runs(
            [(job, run), *(self.create_follower_runs(run, job, downstream) if has_followers else ())]
        )

    def admit_runs(self, created: list[tuple[Job, Run]]) -> list[Run]:
        """Admit and return the `created` runs. They are created first, so that each finds its upstream runs."""
        for job, run in created:
            self.mark_latest(run, job)
            self._waiting.upstream.on_changed(run)
        for _, run in created:
            self._waiting.admit(run)
        return [run for _, run in created]

    def list_downstream_jobs(self, job: Job, with_scheduled: bool) -> list[Job]:
        """Return the unpaused jobs that transitively follow `job`, and `with_scheduled` those with their own times."""
        jobs = [job]
        seen = {job.key}
        for upstream_job in jobs:
            for dependent in self._live.list_dependents(upstream_job.name):
                is_excluded = dependent.key in seen or dependent.paused or (dependent.schedule and not with_scheduled)
                if not is_excluded and upstream_job.name in list_preceding_names(dependent):
                    seen.add(dependent.key)
                    jobs.append(dependent)
        return jobs[1:]

    def create_follower_runs(self, run: Run, job: Job, with_scheduled: bool = False) -> list[tuple[Job, Run]]:
        """Create a run with the date of `run` for each job downstream of `job`, unless one will still read `run`."""
        created = [
            (follower, self.create_run(follower, run.origin, run.slot, run.date, is_ad_hoc=run.is_ad_hoc))
            for follower in self.list_downstream_jobs(job, with_scheduled)
            if run.is_ad_hoc or not self._list_unstarted_runs(follower, run.date)
        ]
        if run.is_ad_hoc:
            run_ids = {job.name: run.id} | {follower.name: follower_run.id for follower, follower_run in created}
            for follower, follower_run in created:
                names = (job.name, *list_preceding_names(follower))
                follower_run.ad_hoc_upstream = {name: run_ids[name] for name in names if name in run_ids}
        return created

    def update_waiting_runs(self, job: Job) -> list[Run]:
        """Give the runs of `job` that await dispatch its present body and settings. Return its other active runs."""
        options = self._accounts.clamp_options(job.options, job.owner)
        unchanged = []
        for run in list(self._live.get_active_runs(job)):
            if not self._dispatcher.is_awaiting_dispatch(run):
                unchanged.append(run)
                continue
            if options.wait_for != run.options.wait_for:
                run.files = ()
            run.options = options
            run.inputs = {}
            run.program = job.program
            run.description = job.description
            run.arguments = job.arguments
            run.parameters = job.parameters | run.parameters if run.is_ad_hoc else job.parameters
            self._limits.cancel_timers(run)
            run.due_at = run.start_by = run.deadline = None
            self._set_limits(run, job)
            self._live.save_run(run)
            self._waiting.upstream.rechecks[run.number] = run
        return unchanged

    def mark_latest(self, run: Run, job: Job) -> None:
        """Make `run` the latest run of `job`, unless the current one is for a later slot or date."""
        due = run.requested_at
        zone = run.options.timezone
        if run.slot is None:
            due = min(due, get_day_bounds(run.date, run.date, zone)[1])
        # A re-run supersedes any run of its date, even one that was triggered after the slot.
        if due >= job.latest_due or (run.origin == "rerun" and run.date == to_datetime(job.latest_due, zone).date()):
            job.latest_run = run.id
            job.latest_due = due
            job.latest_state = None
            job.is_latest_ad_hoc = run.is_ad_hoc
            self._live.save_job(job)

    def enqueue_callback(self, ended: Run) -> None:
        """Queue the `onComplete` callback of the run `ended`."""
        options = ended.options
        callback_options = Options(
            options.timezone,
            options.priority,
            options.parallelism,
            timeout=options.timeout,
            local=options.local,
            alert=options.alert_recipients,
        )
        self._enqueue(
            Run(
                self._live.allocate_number(),
                f"{ended.id}\ncallback",
                ended.name,
                ended.owner,
                ended.description,
                ended.program,
                callback_options,
                self._live.clock(),
                ended.date,
                role="callback",
                subject=ended.id,
                slot=ended.slot,
            )
        )

    def enqueue_deliveries(self, notification: Notification) -> int:
        """Queue a delivery run for each undelivered target of `notification`, and return how many are new.

        Each target has its own run, so that a retry does not repeat a successful delivery.
        """
        live = self._live
        now = live.clock()
        ids = {target: f"{notification.number}\n{target}" for target in notification.undelivered}
        targets = [target for target, run_id in ids.items() if not live.is_active(run_id)]
        options = _REPORT_OPTIONS if notification.event == State.FINISHED else _ALERT_OPTIONS
        for target in targets:
            day = to_datetime(now, "UTC").date()
            run = Run(live.allocate_number(), ids[target], notification.name, ADMIN, target, "", options, now, day)
            run.role = "delivery"
            run.subject = str(notification.number)
            run.arguments = (msgspec.json.encode(notification),)
            self._enqueue(run)
        return len(targets)

    def _list_unstarted_runs(self, job: Job, day: date) -> list[Run]:
        """Return the runs of `job` for `day` that will read a new upstream run when they start."""
        return [
            run
            for run in self._live.occurrences.list_active_runs(job.name, day)
            if self._dispatcher.is_awaiting_dispatch(run) and not (run.is_intraday and run.is_backfill_or_rerun)
        ]

    def _advance_unstarted_followers(self, run: Run, job: Job) -> None:
        """Give the slot of the intraday `run` to each follower's last unstarted run, which will read it."""
        occurrences = self._live.occurrences
        for follower in self.list_downstream_jobs(job, with_scheduled=False):
            for waiting in self._list_unstarted_runs(follower, run.date)[-1:]:
                if waiting.is_intraday:
                    occurrences.remove_active_run(waiting)
                    self._waiting.upstream.on_changed(waiting)
                    waiting.slot = run.slot
                    waiting.assign_occurrence(is_intraday=True)
                    occurrences.add_active_run(waiting)
                    self._live.save_run(waiting)
                    self.mark_latest(waiting, follower)
                    self._waiting.upstream.rechecks[waiting.number] = waiting

    def _select_lane(self, run: Run, job: Job) -> str:
        if run.options.overlap == "allow" or not (job.schedule or run.options.after):
            return ""
        if run.origin != "slot" and run.occurrence_slot is not None:
            # It must not overlap the run that it supersedes.
            for other in self._live.occurrences.list_active_runs(run.name, run.date, run.occurrence_slot):
                if other.line and not self._dispatcher.is_awaiting_dispatch(other):
                    return other.line
        return f"{job.key} past" if run.is_backfill_or_rerun else job.key

    def _enqueue(self, run: Run) -> None:
        self._live.add_run(run)
        self._waiting.admit(run)

    def _set_limits(self, run: Run, job: Job | None) -> None:
        options = run.options
        start = run.requested_at
        has_conditions = bool(options.after or options.wait_for)
        if run.is_backfill_or_rerun:
            run.deadline = run.received if has_conditions else None
            return
        if options.due is not None:
            run.due_at = resolve_time_limit(start, options.due, options.timezone)
        if options.deadline is not None:
            run.start_by = resolve_time_limit(start, options.deadline, options.timezone)
        if has_conditions:
            run.deadline = run.start_by or (job and self._find_next_slot(job, run)) or run.received + DAY
        self._limits.set_timers(run)

    def _find_next_slot(self, job: Job, run: Run) -> int | None:
        """Return the next slot of `job`, or for a follower the first upstream slot after the date of `run`.

        An upstream slot on the same date may be the one that `run` waits for.
        """
        if job.schedule:
            return job.next_slot
        slots = []
        for root in self._live.graph.list_roots(job):
            run_dates = self._live.find_run_dates(root)
            if run_dates and root.next_slot is not None:
                with contextlib.suppress(Error):
                    slots.append(run_dates.find_next_slot(max(run_dates.get_bounds(run.date)[1], run.received)))
        return min(filter(None, slots), default=None)
