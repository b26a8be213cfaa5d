"""The handles of runs and jobs."""

import io
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import date, datetime
from pathlib import Path
from typing import Any, Self, Unpack

from jobdsl.api.connection import Connection
from jobdsl.api.definition.options import JobChanges, get_job_keywords
from jobdsl.api.definition.parameter_checks import check_trigger_parameters
from jobdsl.api.definition.update import edit_job
from jobdsl.api.parameters import pack_parameters
from jobdsl.api.progress_line import ProgressLine
from jobdsl.api.signatures import expand_keyword_signatures
from jobdsl.api.type_errors import report_method_type_errors
from jobdsl.errors import Error, JobFailed, NotFound, Timeout
from jobdsl.scheduling import requests
from jobdsl.scheduling.dependencies import parse_dependency
from jobdsl.scheduling.file_sensor import decode_path
from jobdsl.scheduling.records import MAX_PAYLOAD_BYTES, Job, Run, format_run_id
from jobdsl.scheduling.states import Failure, State
from jobdsl.serialization import pack, unpack
from jobdsl.triggers import format_instant, parse_date, to_datetime

_AWAIT_BATCH_SIZE = 256
_MAX_WAIT_SECONDS = 3.0
# A run can be paused only between requests.
_MAX_WAIT_IN_RUN_SECONDS = 1.0
_LOG_POLL_SECONDS = 0.1
# Every run waits briefly for a worker, so shorter waits are not reported.
_WAIT_WARNING_SECONDS = 2.0


@report_method_type_errors
class RunHandle:
    """The handle of one run, as returned by `submit`, `map` and `get_run`. `id` is the run ID."""

    def __init__(
        self, session: Connection, run_id: str, siblings: list[RunHandle] | None = None, record: Run | None = None
    ) -> None:
        """Create a handle. Handles that share the list `siblings` fetch their outcomes in one request."""
        self.id = run_id
        self.session = session
        self._final_record = None if record is None or record.active else record
        self._siblings = [] if siblings is None else siblings
        self._sibling_index = len(self._siblings)
        self._siblings.append(self)

    def __repr__(self) -> str:
        return f"<run {self.id}>"

    def record(self) -> Run:
        """Return the run's current record: its state, times, parameters and error."""
        run = self._final_record or self.session.request(requests.GetRun(self.id))
        self._final_record = None if run.active else run
        return run

    def status(self) -> str:
        """Return the state: Queued, Running, Pausing, Paused, Finished, Error, Cancelled, Aborted, Skipped or
        Missed.
        """
        return self.record().state.value

    def wait(self, timeout: float | None = None) -> Run:
        """Wait until the run reaches any final state, and return its record. Warn if the run is blocked.

        Args:
            timeout: Seconds to wait before raising `Timeout`. By default there is no limit.
        """
        if self._final_record is None and self.session.notebook_guard.ignore_wait(self.id):
            return self.record()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        max_wait_seconds = _MAX_WAIT_IN_RUN_SECONDS if self.session.execution else _MAX_WAIT_SECONDS
        reported_reason = ""
        while self._final_record is None:
            batch = self._siblings[self._sibling_index : self._sibling_index + _AWAIT_BATCH_SIZE]
            seconds = max(0.0, min(deadline - time.monotonic(), max_wait_seconds))
            final_records = self.session.request(requests.AwaitRuns([sibling.id for sibling in batch], seconds=seconds))
            for handle, run in zip(batch, final_records, strict=False):
                handle._final_record = run
            if final_records or (self.session.execution and time.monotonic() < deadline):
                continue
            blocking_reason = self.record().held_by
            if time.monotonic() >= deadline and self._final_record is None:
                detail = f" It is {blocking_reason}." if blocking_reason else ""
                raise Timeout(f"The job [{self.id}] is not complete yet.{detail}")
            if blocking_reason not in ("", reported_reason):
                reported_reason = blocking_reason
                self.session.emit_warnings(f"The run {self.id} is {reported_reason}.")
        return self._final_record

    def result(self, timeout: float | None = None, *, check: bool = True) -> Any:
        """Wait for the run and return its value. Raise `JobFailed` unless its state is Finished.

        Args:
            timeout: Seconds to wait before raising `Timeout`. By default there is no limit.
            check: If False, also return the value of a run that failed its `check`.
        """
        return unpack(self.get_packed_result(timeout, check=check))

    def get_packed_result(self, timeout: float | None = None, *, check: bool = True, is_input: bool = True) -> bytes:
        """Return the run's value in serialized form. `timeout` and `check` are as for `result`.

        Inside a body, the run becomes one of its inputs if `is_input` is set.
        """
        run = self.wait(timeout)
        if run.active:  # A notebook's wait for its own run is ignored.
            return pack(None)
        if run.state is not State.FINISHED and (check or run.failure is not Failure.CHECK):
            outcome = "failed" if run.state is State.ERROR else f"was {run.state.lower()}"
            hint = " Its value is stored: set check to false to read it." if run.failure is Failure.CHECK else ""
            raise JobFailed(f"The job [{self.id}] {outcome}: {run.error}{hint}")
        packed = (run.value or self.read_file(".object")) if run.has_value else pack(None)
        if not packed:
            raise NotFound(f"The value of the job [{self.id}] has been deleted by a purge.")
        if is_input and self.session.inputs:
            self.session.inputs.record_result(run.id)
        return packed

    def previous(self) -> RunHandle | None:
        """Return the preceding successful run with this name, of the same or an earlier date, or None."""
        run = self.session.request(requests.GetPreviousRun(self.id))
        return None if run is None else RunHandle(self.session, run.id, record=run)

    def log(self) -> str:
        """Return the run's log so far, with a timestamp on each line. An active progress bar is its last line."""
        content = self.read_file(".msg")
        if content is None:
            return self._get_fallback_log()
        # The file remains if the run's worker was killed.
        if (progress_line := self.read_file(".progress")) and self.record().active:
            content += progress_line
        return content.decode(errors="replace")

    def follow(self, *, until_blocked: bool = False, progress: bool = False) -> Iterator[str]:
        """Yield chunks of the log as they are written, until the run ends. Warn if the run is waiting.

        Args:
            until_blocked: Raise `Error` if the run depends on a job that is neither running nor about to start.
            progress: Also yield the redraws of a progress bar, which start with a carriage return.
        """
        if self.session.notebook_guard.ignore_wait(self.id):
            return
        progress_line = ProgressLine()
        offset = 0
        is_active = True
        reported_reason = ""
        last_blocked_at = time.monotonic()
        while is_active:
            run = self.record()
            is_active = run.active
            if run.held_by:
                last_blocked_at = time.monotonic()
            if run.held_by or (
                run.state is State.QUEUED and time.monotonic() > last_blocked_at + _WAIT_WARNING_SECONDS
            ):
                wait_status = self.session.request(requests.ExplainWait(self.id))
                if until_blocked and wait_status.is_blocked:
                    message = (
                        f"The run {run.id} is blocked: it is {wait_status.reason}. It stays queued until that happens."
                    )
                    raise Error(f"{message} {wait_status.next_step}".strip())
                if wait_status.reason not in ("", reported_reason):
                    reported_reason = wait_status.reason
                    self.session.emit_warnings(f"The run {run.id} is {reported_reason}.")
            chunk = self.read_file(".msg", offset) or b""
            chunk = chunk[: chunk.rfind(b"\n") + 1]
            offset += len(chunk)
            if chunk:
                yield progress_line.erase() + chunk.decode(errors="replace")
            if progress and (redraw := progress_line.draw(self.read_file(".progress") if is_active else None)):
                yield redraw
            if is_active and not chunk:
                time.sleep(_LOG_POLL_SECONDS)
        if not offset:
            yield self._get_fallback_log()

    def source(self) -> str:
        """Return the source code that the run executed."""
        return self.session.request(requests.GetSource(self.id))

    def attachments(self) -> dict[str, bytes]:
        """Return the content of each file that the run has attached, by name."""
        archive = self.read_file(".attachments")
        if archive is None:
            return {}
        from jobdsl.api.attachments import unpack_attachments

        return unpack_attachments(io.BytesIO(archive), self.record().attempt)

    def read_file(self, suffix: requests.RunFile, offset: int = 0) -> bytes | None:
        """Return the run's file with `suffix` from byte `offset`, or None if there is no such file."""
        chunks: list[bytes] = []
        while not chunks or len(chunks[-1]) == requests.CHUNK_BYTES:
            chunk = self.session.request(
                requests.ReadFile(self.id, suffix, offset + len(chunks) * requests.CHUNK_BYTES)
            )
            if chunk is None:
                return None
            chunks.append(chunk)
        return b"".join(chunks)

    def rerun(self, *, downstream: bool = False, force: bool = False, dry_run: bool = False) -> requests.BackfillPlan:
        """Run this run's job again for its date, with the same parameters if it is ad hoc.

        See `JobHandle.rerun` for `downstream`, `force` and `dry_run`.
        """
        run = self.record()
        if not run.job:
            raise Error(f"The run {self.id} was submitted, so it has no job to run again. Submit it again.")
        ad_hoc_run = run.id if run.is_ad_hoc else ""
        request = requests.StartBackfill(run.job, run.date, run.date, True, downstream, force, dry_run, ad_hoc_run)
        return request_plan(self.session, request)

    def cancel(self) -> str:
        """Remove the run from the queue, or kill it if it is running. Return its new state."""
        return self.session.request(requests.Cancel(self.id)).value

    def pause(self) -> str:
        """Pause the run at its next safe point and release its worker. Return its new state."""
        return self.session.request(requests.Pause(self.id)).value

    def resume(self) -> str:
        """Resume a paused run. Return its new state."""
        return self.session.request(requests.Resume(self.id)).value

    def set_priority(self, priority: int) -> int:
        """Set the `priority` of a queued run, from 0 to 8. Return the priority after the user's limit is applied."""
        return self.session.request(requests.SetPriority(self.id, priority))

    def _get_fallback_log(self) -> str:
        run = self.record()
        if run.active:
            return ""
        if run.started is None:
            return f"{run.state}: {run.error}\n"
        raise NotFound(f"The log of the job [{self.id}] has been deleted by a purge.")


@expand_keyword_signatures
@report_method_type_errors
class JobHandle:
    """The handle of one job, as returned by `schedule`, `job` and `current_job`.

    After `schedule` or `update`, `change` is "new", "updated" or "unchanged", and `changes` has a line for each
    difference. Changes to the payload, and a time passed to `reschedule`, are buffered in the handle until `commit`.
    """

    def __init__(
        self, session: Connection, view: requests.JobView, change: str = "", changes: Sequence[str] = ()
    ) -> None:
        self.change = change
        self.changes = list(changes)
        self.view = view
        self.session = session
        self._key = view.job.key
        self._parameters: dict[str, Any] = {}
        self._payload: Any = None
        self._stored_payload: bytes | None = None
        self._reschedule: tuple[int | None, bool] = (None, False)

    def __repr__(self) -> str:
        return self.to_string()

    def get_id(self) -> str:
        """Return the job's generated key, which is accepted wherever its name is."""
        return self._key

    def get_name(self) -> str:
        """Return the job's name."""
        return self.view.job.name

    def get_priority(self) -> int:
        """Return the priority of the job's runs: 0 to 8, or 9 for a system job."""
        return self._fetch_job().options.priority

    def get_run_count(self) -> int:
        """Return the number of runs that have started."""
        return self._fetch_job().run_count

    def get_run_date(self) -> datetime | None:
        """Return the start time of the last run, or None if no run has started."""
        return self._to_datetime(self._fetch_job().last_started)

    def get_schedule_date(self) -> datetime | None:
        """Return the next due time or, if there is none, the due time of the last run."""
        job = self._fetch_job()
        return self._to_datetime(job.due or job.once_at or job.last_due)

    def get_status(self) -> str:
        """Return New, Rescheduled, Queued, Running, Finished, Error, Deleted or, after a purge, Unknown."""
        self._fetch_job()
        return self.view.status

    def to_string(self) -> str:
        """Return the job's name, status, schedule, next slots and latest changes as text."""
        job = self._fetch_job()
        schedule_text = f"{job.schedule.describe()} ({job.options.timezone})" if job.schedule else ""
        next_slots = "; ".join(format_instant(slot, job.options.timezone) for slot in self.view.next_slots)
        details = (
            self.change or self.view.status,
            schedule_text,
            "paused" if job.paused else "",
            next_slots and f"next {next_slots}",
            job.problem,
        )
        return "\n  ".join([f"Job {job.name} [{job.key}]: {', '.join(filter(None, details))}", *self.changes])

    def settings(self) -> dict[str, Any]:
        """Return the schedule, the time zone and the non-default options, as keyword arguments for `update`."""
        return get_job_keywords(self._fetch_job())

    def update(self, **changes: Unpack[JobChanges]) -> Self:
        """Change the specified settings only, and return this handle with `changes` set.

        The keywords are those of `Session.schedule`, such as `at="17:30"` or `retries=2`. None or "" resets a setting
        to its default. Runs that have not started get the new settings too.

        Args:
            **changes: Those of `JobChanges`.
        """
        was_due = self.view.job.due is not None
        response = edit_job(self.session, self._key, changes)
        self.view = response.view
        self.change = response.change
        self.changes = response.changes
        self.session.emit_warnings(*response.notices)
        if response.view.next_slots and not was_due:
            self.session.emit_persistence_warning()
        return self

    def get_payload(self) -> Any:
        """Return the dictionary that persists between runs. Modify it in place, then call `commit`."""
        if self._payload is None:
            self._payload = self._unpack_payload(self.session.request(requests.GetPayload(self._key)) or pack({}))
            self._stored_payload = self._pack_payload(self._payload)
        return self._payload

    def set_payload(self, payload: Any) -> None:
        """Replace the payload with the dictionary `payload`, of at most 16 MB. Only `commit` stores it."""
        if len(self._pack_payload(payload)) > MAX_PAYLOAD_BYTES:
            raise Error("payload exceeds the limit of 16 MB. Write large data to a stored table.")
        self._payload = payload

    def commit(self) -> None:
        """Store the payload and the time passed to `reschedule`."""
        packed = None if self._payload is None else self._pack_payload(self._payload)
        changed = None if packed == self._stored_payload else packed
        self.session.request(requests.CommitJob(self._key, changed, *self._reschedule))
        self._stored_payload = packed
        self._reschedule = (None, False)

    def reschedule(self, when: datetime | date) -> None:
        """Run the job again at the future time `when`. Takes effect on `commit`, or when the job's own run succeeds."""
        self._stage_reschedule(when, only_if_unique=False)

    def reschedule_if_unique(self, when: datetime | date) -> bool:
        """Reschedule to `when` and return True, unless another job with this owner and name is pending."""
        return self._stage_reschedule(when, only_if_unique=True)

    def remove(self) -> None:
        """Delete the job. If it is running, the deletion takes effect when the run ends."""
        self.session.request(requests.DeleteJob(self._key, after_run=True))

    def pause(self) -> None:
        """Pause the job's schedule until `resume`. Runs in progress continue."""
        self.session.request(requests.PauseSchedule(self._key))

    def resume(self) -> None:
        """Resume the job's schedule. Slots that passed during the pause do not run."""
        self.session.request(requests.ResumeSchedule(self._key))

    def parameter(self, name: str, value: Any) -> Self:
        """Set the parameter `name` to `value` for the runs that `run` starts. Return this handle."""
        return self.parameters({name: value})

    def parameters(self, values: Mapping[str, Any]) -> Self:
        """Call `parameter` for each entry of `values`. Return this handle."""
        self._parameters.update(values)
        return self

    def run(self, date: date | str | None = None, *, downstream: bool = False) -> str:
        """Start a run now, with the parameters set on this handle, and return its ID without waiting.

        With other parameters than the job's, the run is ad hoc: it is not the date's result and starts no dependent.

        Args:
            date: The run's date. By default, today.
            downstream: Also run all the jobs that depend on this one. After an ad hoc run, those are ad hoc too.
        """
        run_date = None if date is None else parse_date(date, "date")
        parameters = pack_parameters(self._parameters)
        check_trigger_parameters(self.session, self._key, parameters)
        run_id = self.session.request(requests.Trigger(self._key, parameters, run_date, downstream))
        return format_run_id(run_id, [self.get_name()])

    def backfill(
        self,
        first: date | str,
        last: date | str,
        *,
        downstream: bool = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> requests.BackfillPlan:
        """Run the slots in a date range that have not succeeded, oldest first. Return the slots and run IDs.

        Args:
            first: The first date.
            last: The last date.
            downstream: Also run the jobs that depend on this one.
            force: Continue even if the job never reads its run date.
            dry_run: Return the slots without running them.
        """
        date_range = parse_date(first, "from"), parse_date(last, "until")
        return request_plan(
            self.session, requests.StartBackfill(self._key, *date_range, False, downstream, force, dry_run)
        )

    def rerun(
        self,
        day: date | str | None = None,
        until: date | str | None = None,
        *,
        downstream: bool = False,
        force: bool = False,
        dry_run: bool = False,
    ) -> requests.BackfillPlan:
        """Run the slots of a date or a date range again, including those that succeeded. Return the plan.

        Args:
            day: The first date. By default, the job's latest run is repeated.
            until: The last date. Defaults to `day`.
            downstream: Also run the jobs that depend on this one.
            force: Continue even if the job never reads its run date.
            dry_run: Return the plan without running it.
        """
        if day is None and until is None:
            latest = self.session.request(requests.GetRun(self._key, True))
            handle = RunHandle(self.session, latest.id, record=latest)
            return handle.rerun(downstream=downstream, force=force, dry_run=dry_run)
        first = parse_date(day, "date")
        last = first if until is None else parse_date(until, "until")
        request = requests.StartBackfill(self._key, first, last, True, downstream, force, dry_run)
        return request_plan(self.session, request)

    @property
    def inputs(self) -> dict[str, RunHandle | list[RunHandle] | None]:
        """Inside a body: the run that each entry of `after` selected, or a list of them for a week or month.

        An entry with `@previous` has None if there is no earlier date.
        """
        execution = self.session.get_execution()
        # The inputs vary by date, so reading them counts as reading the run date for a backfill.
        execution.get_run_date()
        inputs: dict[str, RunHandle | list[RunHandle] | None] = {}
        for entry, run_inputs in self.session.request(requests.GetRun(execution.task.id)).inputs.items():
            runs = [RunHandle(self.session, format_run_id(used.run, [used.name])) for used in run_inputs]
            inputs[entry] = runs if parse_dependency(entry).is_range else next(iter(runs), None)
        return inputs

    def attach(self, path: str | os.PathLike[str]) -> None:
        """Keep a copy of the file `path` with the current run, for its report and for download. Call it inside a body.

        It replaces an attachment of the same name. A run can have 100 files, of 100 MB in total.
        """
        from jobdsl.api.attachments import attach_file  # `zipfile` is slow to import.

        execution = self.session.get_execution()
        with execution.uninterruptible():
            attach_file(self.session.home, execution.task, Path(path).expanduser())

    @property
    def run_date(self) -> date:
        """Inside a body: the date of the run's slot in the job's zone, however late it runs."""
        return self.session.get_execution().get_run_date()

    @property
    def slot(self) -> datetime | None:
        """Inside a body: the time of the run's slot in the job's zone. None for a manually started run."""
        return self.session.get_execution().get_slot()

    @property
    def files(self) -> list[str]:
        """Inside a body: the paths that the option `wait_for` matched, in order."""
        execution = self.session.get_execution()
        # The files vary by date, so reading them counts as reading the run date for a backfill.
        execution.get_run_date()
        return [decode_path(path) for path in self.session.request(requests.GetRun(execution.task.id)).files]

    @property
    def run_id(self) -> str:
        """Inside a body: the ID of the run."""
        task = self.session.get_execution().task
        return format_run_id(task.id, [task.name])

    def _pack_payload(self, payload: Any) -> bytes:
        return pack_payload(payload)

    def _unpack_payload(self, packed: bytes) -> Any:
        return unpack(packed)

    def _stage_reschedule(self, when: datetime | date, only_if_unique: bool) -> bool:
        at = self.session.parse_instant(when, "The time to reschedule to")
        is_staged = self.session.request(requests.Reschedule(self._key, at, only_if_unique))
        if is_staged:
            self._reschedule = (at, only_if_unique)
        return is_staged

    def _fetch_job(self) -> Job:
        try:
            self.view = self.session.request(requests.GetJob(self._key))
        except NotFound:
            self.view = requests.JobView(self.view.job, "Unknown")
        return self.view.job

    def _to_datetime(self, instant: int | None) -> datetime | None:
        return None if instant is None else to_datetime(instant, self.view.job.options.timezone)


def request_plan(session: Connection, request: requests.Request[requests.BackfillPlan]) -> requests.BackfillPlan:
    """Send the backfill or re-run `request`, emit its warnings, and return its plan with public run IDs."""
    plan = session.request(request)
    job_names = {planned.name for planned in plan.planned}
    plan.runs = [format_run_id(run_id, job_names) for run_id in plan.runs]
    session.emit_warnings(*plan.notices)
    return plan


def pack_payload(payload: Any) -> bytes:
    """Serialize `payload`. Raise `Error` unless it is a mapping."""
    if not isinstance(payload, Mapping):
        raise Error(f"payload must be a dictionary, not {type(payload).__name__}.")
    return pack(dict(payload))
