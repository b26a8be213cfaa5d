"""Adds an attempt's inputs and the version of its code to its outcome."""

from jobdsl.api.execution import Execution
from jobdsl.scheduling.pool import Ended
from jobdsl.scheduling.programs import Program
from jobdsl.workers.git_status import GitStatus, get_git_status, has_changed_since


class ProvenanceRecorder:
    """Records the provenance of the attempts that one process runs."""

    def __init__(self) -> None:
        self._program: Program | None = None
        self._group = 0
        self._git_status = GitStatus()
        # The items of a `map` call that share this process also share the Python modules that it has imported.
        self._imported_hashes: dict[str, str] = {}

    def start(self, execution: Execution, program: Program) -> None:
        """Check the git work tree of `program`, before `execution` runs it. Items of one `map` share a check."""
        is_same_map = execution.task.group and execution.task.group == self._group
        self._group = execution.task.group
        if is_same_map:
            return
        self._program = program
        self._git_status = GitStatus()
        if execution.task.role == "body":
            self._git_status = get_git_status(execution.channel.home, program)

    def finish(self, execution: Execution, outcome: Ended) -> None:
        """Set the fields of `outcome` that describe what `execution` used."""
        inputs = execution.inputs
        inputs.merge_spool()
        status = self._git_status
        if self._program and status.commit and not status.is_dirty and has_changed_since(status, inputs.module_hashes):
            latest = get_git_status(execution.channel.home, self._program, inputs.module_hashes)
            outcome.git_dirty = latest.is_dirty or latest.commit != status.commit
        else:
            outcome.git_dirty = status.is_dirty
        outcome.git_commit = status.commit
        outcome.tables = tuple(inputs.tables)
        outcome.results_read = tuple(inputs.results_read)
        outcome.module_hashes = self._imported_hashes | inputs.module_hashes
        self._imported_hashes = {path: digest for path, digest in outcome.module_hashes.items() if path.endswith(".py")}
