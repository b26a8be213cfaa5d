"""The template's supervision of a run's processes: it measures them, enforces `memory`, and kills them on failure.

Every descendant of a template that it did not start itself belongs to the current run. A Finished run may leave a
process running, as a program may. The template then exits, so that no later run owns that process.
"""

import contextlib
import signal
import time
from collections.abc import Iterable

from jobdsl.scheduling.pool import Ended, Task
from jobdsl.scheduling.states import Failure, State
from jobdsl.sizes import format_exact_size, format_size
from jobdsl.workers import processes
from jobdsl.workers.child import Child, list_worker_pids, reap_processes
from jobdsl.workers.log import Log
from jobdsl.workers.messages import Completion
from jobdsl.workers.process_tree import DescendantScanner, ProcessInfo, kill_processes, select_subtrees
from jobdsl.workers.recorder import Recorder
from jobdsl.workers.usage import UsageSampler, add_rusage

_REFRESH_SECONDS = 0.25
_scanner = DescendantScanner()


class RunSupervisor:
    """Supervises one started `task`, which runs in `child`."""

    def __init__(self, task: Task, child: Child, log: Log, recorder: Recorder) -> None:
        self._task = task
        self._child = child
        self._log = log
        self._recorder = recorder
        self._sampler = UsageSampler(self._list_processes, task.options.memory)
        self._next_refresh_at = time.monotonic() + _REFRESH_SECONDS

    def poll(self) -> float:
        """Do the periodic work that is due, and return the seconds until the next call."""
        now = time.monotonic()
        if now >= self._sampler.next_sample_at:
            self._sampler.sample()
            if self._sampler.is_over_limit:
                self.kill()
        if now >= self._next_refresh_at:
            self._next_refresh_at = now + _REFRESH_SECONDS
            self._log.refresh()
            reap_processes()
            # A host in another container or on another machine can only record that the run must end.
            if self._recorder.has_forced_outcome(self._task):
                self.kill()
        return min(self._sampler.next_sample_at, self._next_refresh_at) - now

    def kill(self, includes_child: bool = True) -> None:
        """Kill the run's processes, except the child unless `includes_child`."""
        spared_pids = () if includes_child else (self._child.pid,)
        with contextlib.suppress(OSError):
            kill_processes(
                lambda: (process.pid for process in self._list_processes() if process.pid not in spared_pids)
            )
        if includes_child:
            processes.signal_group(self._child.pid, signal.SIGKILL)

    def finalize_outcome(self, outcome: Ended, report: Completion | None) -> None:
        """Complete the usage in `outcome`, and apply the memory limit. If the run failed, kill its processes."""
        sampler = self._sampler
        if report is None and self._child.rusage:
            add_rusage(outcome, self._child.rusage)
        has_own_processes = report is None or (report.has_subprocesses and not report.is_reusable)
        if has_own_processes:
            cpu_seconds = outcome.cpu_seconds or 0.0
            if report is None:
                cpu_seconds -= self._child.cpu_seconds
            if not self._child.cpu_seconds:
                with contextlib.suppress(OSError):
                    others = [process for process in self._list_processes() if process.pid != self._child.pid]
                    cpu_seconds += sum(process.cpu_seconds for process in others)
                cpu_seconds = max(cpu_seconds, sampler.cpu_seconds)
            outcome.cpu_seconds = max(cpu_seconds, 0.0)
        outcome.peak_memory = sampler.peak_memory = max(outcome.peak_memory or 0, sampler.peak_memory)
        if sampler.is_over_limit:
            assert self._task.options.memory
            outcome.state = State.ERROR
            outcome.failure = Failure.MEMORY
            outcome.error = (
                f"The run's processes used {format_size(sampler.peak_memory)} of memory, "
                f"which exceeds the job's memory limit of {format_exact_size(self._task.options.memory)}."
            )
        if has_own_processes and outcome.state is not State.FINISHED:
            self.kill(includes_child=report is None)

    def _list_processes(self) -> list[ProcessInfo]:
        other_pids = list_worker_pids() - {self._child.pid}
        return [process for process in _scanner.list_descendants() if process.pid not in other_pids]


class LeftoverTracker:
    """Detects processes that ended runs have left. It scans only after a run that has started a process."""

    def __init__(self) -> None:
        self.needs_scan = False

    def has_leftovers(self, shared_children: Iterable[Child]) -> bool:
        """Return whether a leftover process is running, other than a descendant of one of `shared_children`."""
        if not self.needs_scan:
            return False
        reap_processes()
        descendants = _scanner.list_descendants()
        pids = {process.pid for process in descendants if not process.is_zombie} - list_worker_pids()
        self.needs_scan = bool(pids)
        owned = select_subtrees(descendants, [child.pid for child in shared_children])
        return bool(pids - {process.pid for process in owned})
