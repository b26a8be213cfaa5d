"""One run on a Dask worker, and which of its events and files have been sent to the host."""

import contextlib
import os
import time
import typing
from collections.abc import Iterator
from pathlib import Path

from jobdsl.home import Home
from jobdsl.scheduling.module_sources import load_source
from jobdsl.scheduling.pool import Ended, Event, Halted, Started, Task
from jobdsl.workers.dask.messages import Chunk, FromAgent, RunEvent, Suffix
from jobdsl.workers.dask.workspace import Workspace
from jobdsl.workers.log import HEAD_BYTES
from jobdsl.workers.runner import INLINE_VALUE_BYTES

CHUNK_BYTES = 2**20
_NOTEBOOK_SNAPSHOT_SECONDS = 0.5
# Enough of the log's truncation marker to include its byte count.
_TRUNCATION_MARKER_BYTES = 64


class RemoteRun:
    """Converts a run's events and files to messages for the host."""

    def __init__(self, home: Home, ticket: str, reservation: str, task: Task, workspace: Workspace | None) -> None:
        self.ticket = ticket
        self.reservation = reservation
        self.task = task
        self.workspace = workspace
        self.should_pause = False
        self.started: Started | None = None
        self.outcome: Ended | None = None
        self._home = home
        self._halted: Halted | None = None
        self._files: dict[Suffix, Path] = {".msg": Path(home.get_run_file(task.id, ".msg"))}
        self._truncation_marker = b""
        self._notebook_hash = 0
        self._next_snapshot_at = 0.0
        self.reset_sent_state()

    def reset_sent_state(self) -> None:
        """Mark all events and files as unsent, since the host may have received none of them."""
        self._unsent: list[Started | Halted] = [event for event in (self.started, self._halted) if event]
        self._sent: dict[Suffix, int] = {}
        self._is_reported = False
        self._sent_progress = b""

    def record_event(self, event: Event) -> None:
        """Record an `event` of the worker's local pool."""
        match event:
            case Started():
                self.started = Started(event.number, event.attempt, event.at, event.machine)
                self._unsent.append(self.started)
            case Halted():
                self._halted = Halted(event.number, event.attempt)
                self._unsent.append(self._halted)
            case Ended():
                self.outcome = event
                if self.workspace:
                    event.error = self.workspace.add_error_hint(event.error)
                    self.workspace.restore_provenance(event, self._home)
                self._move_files_to_staging()
            case _:
                self._halted = None

    def iter_updates(self) -> Iterator[FromAgent]:
        """Yield the unsent events and file chunks. An item counts as sent once it is yielded."""
        if self._is_reported:
            return
        if self.started:
            if isinstance(next(iter(self._unsent), None), Started):
                yield RunEvent(self.ticket, self._unsent.pop(0))
            if not self.outcome:
                self._save_notebook_snapshot()
            for suffix, path in self._files.items():
                yield from self._iter_chunks(suffix, path)
            if (progress := self._read_progress()) != self._sent_progress:
                self._sent_progress = progress
                yield Chunk(self.ticket, self.task.number, ".progress", 0, len(progress), progress, False)
        while self._unsent:
            yield RunEvent(self.ticket, self._unsent.pop(0))
        if self.outcome:
            self._is_reported = True
            sources = (load_source(self._home, digest) for digest in self.outcome.module_hashes.values())
            yield RunEvent(self.ticket, self.outcome, [source for source in sources if source is not None])

    def remove_files(self) -> None:
        """Delete the run's files. Call this once the host has committed the outcome."""
        for path in self._files.values():
            path.unlink(missing_ok=True)

    def _read_progress(self) -> bytes:
        """Return the current line of the run's progress bar, or no bytes if it has none."""
        with contextlib.suppress(FileNotFoundError):
            if not self.outcome:
                return Path(self._home.get_run_file(self.task.id, ".progress")).read_bytes()
        return b""

    def _move_files_to_staging(self) -> None:
        """Move the run's files away, since a retry or callback has the same ID and may start before they are sent."""
        self._files = {}
        self._sent[".ipynb"] = 0
        Path(self._home.get_run_file(self.task.id, ".progress")).unlink(missing_ok=True)
        for suffix in typing.get_args(Suffix):
            if os.access(path := self._home.get_run_file(self.task.id, suffix), os.F_OK):
                self._files[suffix] = Path(path).rename(self._get_staging_path(suffix))

    def _iter_chunks(self, suffix: Suffix, path: Path) -> Iterator[Chunk]:
        if not path.exists():
            return
        with path.open("rb", buffering=0) as file:
            if suffix == ".msg":
                self._handle_truncation(file.fileno())
            size = os.fstat(file.fileno()).st_size
            sync = bool(self.outcome) and suffix != ".msg" and size > INLINE_VALUE_BYTES
            while (offset := self._sent.get(suffix, 0)) < size:
                if not (data := os.pread(file.fileno(), min(CHUNK_BYTES, size - offset), offset)):
                    return
                self._sent[suffix] = offset + len(data)
                yield Chunk(self.ticket, self.task.number, suffix, offset, size, data, sync)

    def _handle_truncation(self, log: int) -> None:
        """Resend everything after the head of `log` if it has been truncated, which rewrites that part."""
        if (marker := os.pread(log, _TRUNCATION_MARKER_BYTES, HEAD_BYTES)) != self._truncation_marker:
            self._truncation_marker = marker
            self._sent[".msg"] = min(self._sent.get(".msg", 0), HEAD_BYTES)

    def _save_notebook_snapshot(self) -> None:
        """Queue the executed notebook so far at intervals, since a cancelled or lost run sends nothing more."""
        path = Path(self._home.get_run_file(self.task.id, ".ipynb"))
        if time.monotonic() < self._next_snapshot_at or not path.exists():
            return
        content = path.read_bytes()
        if hash(content) != self._notebook_hash:
            self._files[".ipynb"] = self._get_staging_path(".ipynb")
            self._files[".ipynb"].write_bytes(content)
            self._notebook_hash = hash(content)
            self._sent[".ipynb"] = 0
        self._next_snapshot_at = time.monotonic() + _NOTEBOOK_SNAPSHOT_SECONDS * (1 + len(content) / CHUNK_BYTES)

    def _get_staging_path(self, suffix: Suffix) -> Path:
        return self._home.path / f"{self.ticket}-{self.task.number}{suffix}"
