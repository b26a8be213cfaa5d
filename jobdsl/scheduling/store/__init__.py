"""The store. A commit appends changes to the write-ahead log, and a checkpoint moves many into DuckDB at once.

It may import the records and states of `scheduling`, and `home`.
"""

import shutil
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import msgspec

from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.records import Action, Run
from jobdsl.scheduling.store.blobs import BlobChanges, Blobs
from jobdsl.scheduling.store.database import DuckDBFile
from jobdsl.scheduling.store.history import History, hash_run_id
from jobdsl.scheduling.store.occurrence_index import OccurrenceIndex
from jobdsl.scheduling.store.wal import (
    LostCommits,
    WriteAheadLog,
    get_wal_path,
    read_intact_commits,
    rewrite_log,
)

_MAX_LOG_BYTES = 16 * 2**20
_COMPACT_AFTER_ROWS = 50_000
_encode = msgspec.json.Encoder().encode


class Commit(msgspec.Struct, omit_defaults=True):
    """Records by type name and key, and blobs by key; None deletes. `position` is the journal's before the commit."""

    position: int = 0
    records: dict[str, dict[str, Any]] = {}
    blobs: BlobChanges = {}
    actions: list[Action] = []

    def merge(self, later: Commit) -> None:
        """Merge the records and actions of `later` into this commit. `Blobs` tracks the blobs."""
        for kind, records in later.records.items():
            self.records.setdefault(kind, {}).update(records)
        self.actions += later.actions


_decode_commit = msgspec.json.Decoder(Commit).decode


class Store:
    """The durable records of one home. Only the holder of the home's lock may open it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._database = DuckDBFile(path)
        try:
            self._recover()
        except BaseException:
            self._database.connection.close()
            raise

    def _recover(self) -> None:
        ((self._journal_rows, self._position),) = self._database.execute_query("journal_extent")
        self._compact_at = self._journal_rows + _COMPACT_AFTER_ROWS
        self._uncommitted = Commit()
        self._logged = Commit()
        self._log = WriteAheadLog(get_wal_path(self._path))
        blobs: BlobChanges = {}
        for changes in map(_decode_commit, self._log.recovered):
            if changes.position > self._position:
                self._log.close()
                raise LostCommits(
                    get_wal_path(self._path), f"is ahead of {self._path.name}, which must be an older copy"
                )
            # After a crash, the log may still hold commits that DuckDB already has.
            if changes.position == self._position:
                self._logged.merge(changes)
                blobs |= changes.blobs
        self._log.recovered.clear()
        self.history = History(self._database)
        self.history.newest_actions += self._logged.actions
        self.blobs = Blobs(self._database, self._path.with_name("blobs"), blobs)
        logged_occurrences = self._logged.records.get(Occurrence.__name__, {})
        self.occurrences = OccurrenceIndex(self._database, logged_occurrences, self._log_occurrence)
        self._runs_in_journal: set[str] = set()

    @property
    def is_dirty(self) -> bool:
        """Whether there are uncommitted changes."""
        return bool(self._uncommitted.records or self._uncommitted.actions or self.blobs.uncommitted)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether the write-ahead log holds any commit."""
        return self._log.size > 0

    def load[Record](
        self, record_type: type[Record], salvage: Callable[[str, str, str], Record | None]
    ) -> list[Record]:
        """Return the live records of `record_type`.

        `salvage(key, json, reason)` replaces one that cannot be decoded, or returns None to omit it.
        """
        json_by_key = dict(self._database.execute_query("live_records", kind=record_type.__name__))
        if record_type is Run:
            self._runs_in_journal = {key for key, text in json_by_key.items() if text}
        json_by_key |= {
            key: _to_json(record) for key, record in self._logged.records.get(record_type.__name__, {}).items()
        }
        decode = msgspec.json.Decoder(record_type).decode
        records = []
        for key, text in json_by_key.items():
            try:
                if text is not None:
                    records.append(decode(text))
            except msgspec.DecodeError as error:
                if (replacement := salvage(key, text, str(error))) is not None:
                    records.append(replacement)
        return records

    def put(self, key: str, record: object) -> None:
        """Store `record` under `key`, in the state that it has at the next commit."""
        self._uncommitted.records.setdefault(type(record).__name__, {})[key] = record

    def remove(self, key: str, record_type: type) -> None:
        """Delete the record of `record_type` under `key` at the next commit."""
        self._uncommitted.records.setdefault(record_type.__name__, {})[key] = None

    def archive(self, run: Run) -> None:
        """Move `run`, which has ended, to the history."""
        self.put(run.id, run)
        self.history.newest[run.id] = run

    def record_action(self, action: Action) -> None:
        """Append `action` to the audit log."""
        self._uncommitted.actions.append(action)
        self.history.newest_actions.append(action)

    def commit(self, use_reserve: bool = False) -> None:
        """Write all changes to disk. `use_reserve` is for a full disk, and uses the log's preallocated reserve."""
        if not self.is_dirty:
            return
        self._uncommitted.position = self._position
        self._uncommitted.blobs = self.blobs.uncommitted
        line = _encode(self._uncommitted)
        if self._log.size + len(line) > _MAX_LOG_BYTES:
            self.checkpoint()
            return
        self._log.append(line, use_reserve)
        self._logged.merge(self._uncommitted)
        self._uncommitted = Commit()
        self.blobs.on_commit()

    def checkpoint(self) -> None:
        """Commit directly to DuckDB, together with the contents of the write-ahead log."""
        if not (self.is_dirty or self.needs_checkpoint):
            return
        self._log.check_still_linked()
        self._logged.merge(self._uncommitted)
        # No deletion ever supersedes the last row, so the journal's position survives compaction.
        journal = [*self._iter_journal_rows(), ("Checkpoint", "", {})]
        numbered = enumerate(journal, start=self._position + 1)
        with self._database.transaction():
            self._database.append(
                "journal", ((position, kind, key, _to_json(record)) for position, (kind, key, record) in numbered)
            )
            self._database.append("runs", map(_to_row, self.history.newest.values()))
            self._database.append("actions", map(msgspec.structs.astuple, self._logged.actions))
            self.blobs.write_to_database()
            self.occurrences.write_to_database()
        self._log.clear()
        self.blobs.on_checkpoint()
        self.occurrences.on_checkpoint()
        self._position += len(journal)
        self._journal_rows += len(journal)
        self._uncommitted = Commit()
        self._logged = Commit()
        self.history.newest = {}
        self.history.newest_actions = []
        if self._journal_rows > self._compact_at:
            ((self._journal_rows,),) = self._database.execute_query("compact_journal")
            self._compact_at = 2 * self._journal_rows + _COMPACT_AFTER_ROWS

    def close(self) -> None:
        """Close the store, discarding uncommitted changes."""
        self._log.close()
        self._database.connection.close()

    def _log_occurrence(self, key: str, occurrence: Occurrence | None) -> None:
        self._uncommitted.records.setdefault(Occurrence.__name__, {})[key] = occurrence

    def _iter_journal_rows(self) -> Iterable[tuple[str, str, object]]:
        """Yield the journal rows for the logged changes. A run created and ended since the last checkpoint has none."""
        for kind, records in self._logged.records.items():
            if kind == Occurrence.__name__:
                continue  # They have a table of their own.
            for key, record in records.items():
                if kind == "Run":
                    if record is not None and key not in self.history.newest:
                        self._runs_in_journal.add(key)
                    elif key in self._runs_in_journal:
                        self._runs_in_journal.remove(key)
                        record = None
                    else:
                        continue
                yield kind, key, record


def repair(path: Path) -> Path | None:
    """Make the store at `path` usable after its write-ahead log lost commits.

    Return the path of a copy of the damaged log, or None if it was missing.
    """
    database = DuckDBFile(path)
    wal_path = get_wal_path(path)
    ((_, position),) = database.execute_query("journal_extent")
    database.connection.close()
    commits = [commit for commit in read_intact_commits(wal_path) if _decode_commit(commit).position == position]
    backup = Path(shutil.copy(wal_path, f"{wal_path}.damaged-{time.time_ns()}")) if wal_path.exists() else None
    rewrite_log(wal_path, commits)
    return backup


def _to_json(record: object) -> str | None:
    return None if record is None else _encode(record).decode()


def _to_row(run: Run) -> tuple[object, ...]:
    searchable = (run.number, run.id, run.name, run.owner, run.state.value, run.date, run.covered_slot, run.ended)
    return (*searchable, run.program, hash_run_id(run.id), _to_json(run), run.origin, run.value is not None)
