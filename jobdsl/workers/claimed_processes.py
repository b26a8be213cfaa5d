"""The host's view of the processes of a claimed run, which it identifies by PID and start time."""

from pathlib import Path

from jobdsl.workers.ledger import Claim
from jobdsl.workers.process_tree import ProcessInfo, list_processes, read_process, select_subtrees
from jobdsl.workers.processes import find_marked_pids


def find_claimed_process(claim: Claim, pid: int) -> ProcessInfo | None:
    """Return the live process `pid` of `claim`, or None if it has exited, even if its PID has been reused."""
    process = read_process(pid) if pid else None
    return process if process and not process.is_zombie and _predates_claim(process, claim) else None


def list_run_processes(claim: Claim, ledger_path: Path, is_recent: bool) -> list[ProcessInfo]:
    """Return the processes of the run of `claim`. They include the idle children of its template.

    Args:
        is_recent: Whether the worker was alive a moment ago, so that its process group and session cannot have been
            reused even if their leaders have exited.
    """
    marked_pids = find_marked_pids(claim.token, ledger_path)
    processes = {process.pid: process for process in list_processes()}

    def is_claimed(pid: int) -> bool:
        if pid in processes and claim.process_clock:
            return _predates_claim(processes[pid], claim)
        return bool(pid) and is_recent

    group = claim.pid if is_claimed(claim.pid) else None
    session = claim.template if is_claimed(claim.template) else None
    root_pids = {process.pid for process in processes.values() if process.group == group or process.session == session}
    selected = select_subtrees(processes.values(), root_pids.union(marked_pids))
    return [process for process in selected if process.pid != claim.template]


def _predates_claim(process: ProcessInfo, claim: Claim) -> bool:
    return process.start_time <= claim.process_clock
