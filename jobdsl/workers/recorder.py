"""Records each attempt: its claim and outcome in the ledger, and the first and last lines of its log."""

import contextlib
import functools
import os
import platform
import time
from collections.abc import Callable, Sequence

from jobdsl.home import Home
from jobdsl.redaction import Secrets, mask_secrets
from jobdsl.scheduling.clock import wall_clock
from jobdsl.scheduling.pool import Ended, Task
from jobdsl.scheduling.run_files import open_run_file, save_progress
from jobdsl.scheduling.states import State
from jobdsl.system_resources import get_pid_namespace
from jobdsl.workers.ledger import Claim, Entry, Ledger, get_boot_id
from jobdsl.workers.log import Log
from jobdsl.workers.process_tree import read_process_clock

_MAX_ERROR_LENGTH = 8_000
_RETRY_SECONDS = 0.2


class Recorder:
    """Records the tasks of one batch. `offset` is the ledger offset at which the next claim must be written.

    With `report_disk_error`, a failed ledger operation on a started task calls it and is retried until it succeeds.
    """

    def __init__(
        self, home: Home, ledger: Ledger, offset: int, report_disk_error: Callable[[], None] | None = None
    ) -> None:
        self.offset = offset
        self._home = home
        self._ledger = ledger
        self._start_offset = offset
        self._machine = platform.node()
        self._namespace = get_pid_namespace()
        self._template_pid = os.getsid(0)
        self._report_disk_error = report_disk_error

    def claim(self, task: Task, pid: int, previous_cpu_seconds: float, followers: Sequence[Task] | None = None) -> bool:
        """Claim `task` for process `pid`, and return whether it may start.

        A batch's first claim lists its `followers`.
        """
        started_at = wall_clock() + task.clock_shift
        claim = Claim(
            task.number, task.attempt, started_at, self._machine, self.offset, pid, task.token, time.monotonic()
        )
        claim.timeout = task.options.timeout
        claim.namespace = self._namespace
        claim.template = self._template_pid
        claim.process_clock = read_process_clock()
        claim.previous_cpu_seconds = previous_cpu_seconds
        if followers is not None:
            claim.followers = tuple((follower.number, follower.attempt) for follower in followers)
            claim.boot = get_boot_id()
        length = self._ledger.claim(claim)
        self.offset += length
        return bool(length)

    def start_log(self, task: Task, secrets: Secrets) -> Log:
        """Open the log of `task` and write its first line."""
        log = self.open_log(task, secrets)
        if task.attempt > 1:
            with contextlib.suppress(OSError):
                save_progress(self._home, task.id, b"")  # The last attempt's worker may have been killed.
        if task.role != "callback":
            log.write(f"Start the job [{task.id}]: {task.description}")
        return log

    def open_log(self, task: Task, secrets: Secrets) -> Log:
        """Return the log of `task`, which masks `secrets`."""
        open_file = functools.partial(self._open_log_file, task)
        on_progress = functools.partial(save_progress, self._home, task.id)
        return Log(open_file, on_progress, task.options.timezone, task.clock_shift, secrets)

    def finish(self, task: Task, outcome: Ended, log: Log) -> None:
        """Write the last line of `log`, and then append `outcome` to the ledger."""
        if outcome.state is State.ERROR:
            log.write(f"{'onComplete failed' if task.role == 'callback' else 'The job failed'}: {outcome.error}")
            outcome.error = mask_secrets(outcome.error, log.secrets)[:_MAX_ERROR_LENGTH]
        elif task.role != "callback":
            log.write("The job is done.")
        outcome.at = wall_clock() + task.clock_shift

        def append_outcome() -> int:
            log.flush()
            return self._ledger.append(outcome)

        self.offset += self._retry(append_outcome)

    def append(self, entry: Entry) -> None:
        """Append an `entry` of a started task, which invalidates the batch's remaining claims."""
        self._retry(lambda: self._ledger.append(entry))

    def has_ended(self, task: Task) -> bool:
        """Return whether another process has recorded the outcome of `task`, as a host does when it kills the run."""
        return bool(self._retry(lambda: self._list_outcomes(task)))

    def has_forced_outcome(self, task: Task) -> bool:
        """Return whether a host has ended `task`. An unreadable ledger counts as no."""
        with contextlib.suppress(OSError):
            return any(outcome.forced for outcome in self._list_outcomes(task)[:1])
        return False

    def revoke_unclaimed(self, tasks: Sequence[Task]) -> int:
        """Invalidate a child's remaining claims, and return how many of `tasks` it has claimed."""
        self._retry(self._ledger.append_fence)
        entries = self._retry(lambda: self._ledger.read_from(self.offset))
        claimed = {entry.number for entry in entries if isinstance(entry, Claim)}
        return sum(task.number in claimed for task in tasks)

    def _list_outcomes(self, task: Task) -> list[Ended]:
        entries = self._ledger.read_from(self._start_offset)
        return [entry for entry in entries if isinstance(entry, Ended) and entry.number == task.number]

    def _retry[Result](self, operation: Callable[[], Result]) -> Result:
        while True:
            try:
                return operation()
            except OSError:
                if self._report_disk_error is None or not os.fstat(self._ledger.descriptor).st_nlink:
                    raise
                self._report_disk_error()
                time.sleep(_RETRY_SECONDS)

    def _open_log_file(self, task: Task) -> int:
        if task.role != "delivery":
            with contextlib.suppress(FileNotFoundError):  # The home has been deleted.
                return open_run_file(self._home, task.id, ".msg", os.O_RDWR | os.O_APPEND)
        return os.open(os.devnull, os.O_WRONLY | os.O_APPEND)
