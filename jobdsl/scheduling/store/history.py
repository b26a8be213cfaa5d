"""Searching and purging archived runs."""

import heapq
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date

import msgspec

from jobdsl.scheduling.records import Action, Run
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store.database import DuckDBFile

_BATCH_SPAN = 20_000
_decode_run = msgspec.json.Decoder(Run).decode


def hash_run_id(run_id: str) -> int:
    """Return a hash of `run_id`. DuckDB scans a million faster than it plans the query, so no index is needed."""
    return zlib.crc32(run_id.encode())


@dataclass(frozen=True)
class RunFilter:
    """A filter for runs numbered below `before`. An empty field matches all; `text` is a lowercase part of an ID."""

    before: int
    name: str = ""
    day: date | None = None
    owner: str = ""
    states: tuple[State, ...] = ()
    text: str = ""
    # Besides those of `owner`: the runs of these jobs, as "owner/name", and the submissions with one of these `users`.
    shared_jobs: tuple[str, ...] = ()
    users: tuple[str, ...] = ()

    def matches(self, run: Run) -> bool:
        """Return whether `run` matches. This mirrors the query `runs`, for runs that are not yet in DuckDB."""
        return (
            self.name in ("", run.name)
            and run.number < self.before
            and (self.owner in ("", run.owner) or self._is_shared(run))
            and self.day in (None, run.date)
            and (not self.states or run.state in self.states)
            and self.text in run.id.lower()
        )

    def _is_shared(self, run: Run) -> bool:
        if run.origin == "submit":
            return any(user in self.users for user in run.options.users)
        return f"{run.owner}/{run.name}" in self.shared_jobs


class History:
    """The archived runs and the audit log."""

    def __init__(self, database: DuckDBFile) -> None:
        self._database = database
        # Archived since the last checkpoint. `purge` and `list_program_keys` do not see these.
        self.newest: dict[str, Run] = {}
        self.newest_actions: list[Action] = []

    def find_run(self, run_id: str) -> Run | None:
        """Return the archived run `run_id`, or None."""
        if run_id in self.newest:
            return self.newest[run_id]
        runs = (
            _decode_run(record) for (record,) in self._database.execute_query("runs_by_tag", tag=hash_run_id(run_id))
        )
        return next((run for run in runs if run.id == run_id), None)

    def search_runs(self, search: RunFilter, limit: int) -> list[Run]:
        """Return up to `limit` runs that match `search`, newest first.

        It queries growing ranges of run numbers, so that a long history does not slow a search for recent runs.
        """
        matches = heapq.nlargest(limit, filter(search.matches, reversed(self.newest.values())), key=_get_number)
        filters = vars(search) | {"states": " ".join(search.states), "limit": limit}
        before = search.before
        span = 4 * limit
        while before > (matches[-1].number if len(matches) == limit else 0):
            rows = self._database.execute_query("runs", **filters | {"before": before, "since": before - span})
            matches = heapq.nlargest(limit, matches + [_decode_run(record) for (record,) in rows], key=_get_number)
            before -= span
            span *= 32
        return matches

    def list_runs(self, run_ids: list[str]) -> list[Run]:
        """Return the archived runs among `run_ids`, unordered."""
        stored_ids = {run_id for run_id in run_ids if run_id not in self.newest}
        tags = {(hash_run_id(run_id),) for run_id in stored_ids}
        stored = (_decode_run(record) for (record,) in self._database.execute_in_chunks("runs_by_tags", tags))
        newest = [self.newest[run_id] for run_id in run_ids if run_id in self.newest]
        return newest + [run for run in stored if run.id in stored_ids]

    def list_finished_dates(self, name: str, first: date, last: date) -> list[date]:
        """Return the dates from `first` to `last` for which a run of `name` is Finished, newest first."""
        days = {day for (day,) in self._database.execute_query("finished_dates", name=name, first=first, last=last)}
        days.update(run.date for run in self.newest.values() if run.name == name and run.state is State.FINISHED)
        return sorted((day for day in days if first <= day <= last), reverse=True)

    def iter_job_runs(self) -> Iterator[list[Run]]:
        """Yield the archived runs of jobs in batches, oldest first. Checkpoint first."""
        for (since,) in self._database.execute_query("job_run_numbers", span=_BATCH_SPAN):
            rows = self._database.execute_query("job_runs", since=since, before=since + _BATCH_SPAN)
            yield sorted((_decode_run(record) for (record,) in rows), key=_get_number)

    def list_ended_before(self, before: int, excluded_ids: list[str]) -> list[str]:
        """Return the IDs of the runs that ended before `before`, except `excluded_ids`."""
        stored = [
            run_id for (run_id,) in self._database.execute_query("ended_before", before=before, spared=excluded_ids)
        ]
        newest = (run for run in self.newest.values() if run.ended is not None and run.ended < before)
        return stored + [run.id for run in newest if run.id not in excluded_ids]

    def purge(self, before: int, excluded_ids: list[str], values_only: bool) -> None:
        """Delete the runs that ended before `before`, or only their values, except `excluded_ids`. Checkpoint first."""
        with self._database.transaction():
            self._database.execute_query("purge_values" if values_only else "purge", before=before, spared=excluded_ids)

    def list_module_hashes(self) -> set[str]:
        """Return the hashes of the modules that the archived runs imported. Checkpoint first."""
        return {digest for (digest,) in self._database.execute_query("module_hashes_in_history")}

    def list_program_keys(self) -> set[str]:
        """Return the program keys of the archived runs. Checkpoint first."""
        return {program for (program,) in self._database.execute_query("programs_in_history")}

    def list_actions(self, limit: int) -> list[Action]:
        """Return the last `limit` entries of the audit log, newest first."""
        newest = self.newest_actions[::-1][:limit]
        return newest + [Action(*row) for row in self._database.execute_query("actions", limit=limit - len(newest))]


def _get_number(run: Run) -> int:
    return run.number
