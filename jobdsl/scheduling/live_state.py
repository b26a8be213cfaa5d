"""The in-memory jobs and active runs. Every change is also written to the store."""

import contextlib
import hashlib
import secrets
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterable
from datetime import date
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from jobdsl.errors import Error, NotFound, suggest_name
from jobdsl.home import FIRST_RUN_SUFFIX, Home
from jobdsl.scheduling.clock import Clock, format_log_timestamp, wall_clock
from jobdsl.scheduling.dependencies import JobGraph, list_upstream_names
from jobdsl.scheduling.ids import RunIds
from jobdsl.scheduling.occurrences import Occurrences
from jobdsl.scheduling.placeholders import make_placeholder_job, make_placeholder_run
from jobdsl.scheduling.programs import Program
from jobdsl.scheduling.record_repair import RecordRepair
from jobdsl.scheduling.records import ADMIN, Backfill, Job, Parameter, Run, Totals
from jobdsl.scheduling.run_dates import RunDates
from jobdsl.scheduling.states import TRANSITIONS, State
from jobdsl.scheduling.store import Store
from jobdsl.triggers import read_holidays

_MAX_CACHED_RUNS = 20_000
_MAX_CACHED_PROGRAMS = 10_000
_MAX_SUGGESTION_CANDIDATES = 2_000
# The limit for all arguments together, and again for the parameters: DuckDB holds 2,048 records in memory at once.
_MAX_INLINE_BYTES = 16 * 2**10
_REFERENCE_PREFIX = b"@"
_decode_program = msgspec.msgpack.Decoder(Program).decode


class _ProgramTraits(NamedTuple):
    """The properties of a program that every run needs, cached to avoid decoding it."""

    has_callback: bool = False
    is_script_function: bool = False


class LiveState:
    """The jobs and the active runs, indexed by name, by job and by upstream job."""

    def __init__(self, home: Home, store: Store, clock: Clock) -> None:
        self.home = home
        self.store = store
        self.clock = clock
        self._program_traits: dict[str, _ProgramTraits] = {}
        self.repair = repair = RecordRepair(store)
        self.ids = RunIds(store, repair, lambda name: name in self._jobs_by_name)
        # The time in microseconds exceeds every number that was allocated.
        stored_totals = repair.load(Totals, lambda _: Totals(secrets.token_bytes(32), wall_clock()))
        self.totals = next(iter(stored_totals), None) or Totals(secrets.token_bytes(32), has_occurrences=True)
        backfills = repair.load(Backfill, lambda key: Backfill(key, key, ADMIN, total=0, probing=False))
        self.backfills = {backfill.key: backfill for backfill in backfills}

        self.jobs: dict[str, Job] = {}
        self._jobs_by_name: dict[str, list[Job]] = {}
        self._jobs_by_upstream: dict[str, list[Job]] = {}
        self.graph = JobGraph(self.get_jobs_by_name)
        for job in sorted(store.load(Job, salvage=make_placeholder_job), key=lambda job: job.name):
            self.add_job_to_indexes(job)

        self.runs: dict[int, Run] = {}
        self.active_children: Counter[str] = Counter()
        self._by_id: dict[str, Run] = {}
        self._by_job: dict[str, dict[int, Run]] = {}
        self.occurrences = Occurrences(self)
        self._recent: OrderedDict[str, Run] = OrderedDict()
        for run in sorted(store.load(Run, salvage=make_placeholder_run), key=lambda run: run.number):
            if run.active:
                self._index_run(run)
            else:
                store.archive(run)
        for backfill in backfills:
            if repair.is_repaired(Backfill, backfill.key):
                self._recount_backfill(backfill)

    def allocate_number(self) -> int:
        """Allocate the next number of the sequence that runs, jobs, backfills and notifications share."""
        self.totals.last_number += 1
        self.save_totals()
        return self.totals.last_number

    def save_totals(self) -> None:
        """Store a change to `totals`."""
        self.store.put("", self.totals)

    # Programs

    def add_program(self, program: Program) -> str:
        """Store `program`, and return its key."""
        encoded = msgspec.msgpack.encode(program)
        key = hashlib.blake2b(encoded, digest_size=16).hexdigest()
        self.store.blobs.put(key, encoded)
        self._cache_traits(key, program)
        return key

    def has_callback(self, program: str) -> bool:
        """Return whether the program with the key `program` has an `on_complete`."""
        return self._get_traits(program).has_callback

    def has_script_ids(self, program: str) -> bool:
        """Return whether the runs of the program with the key `program` get DolphinDB's IDs."""
        return self._get_traits(program).is_script_function

    def _get_traits(self, key: str) -> _ProgramTraits:
        if key not in self._program_traits:
            with contextlib.suppress(Error):
                self._cache_traits(key, self.load_program(key))
        return self._program_traits.get(key) or _ProgramTraits()

    def _cache_traits(self, key: str, program: Program) -> None:
        if len(self._program_traits) > _MAX_CACHED_PROGRAMS:
            self._program_traits.clear()
        self._program_traits[key] = _ProgramTraits(program.on_complete is not None, program.body.kind == "script")

    def load_program(self, key: str) -> Program:
        """Return the program stored under `key`. Raise `Error` if it cannot be decoded."""
        try:
            return _decode_program(self.store.blobs.get(key) or b"")
        except msgspec.DecodeError as error:
            raise Error(f"The job's stored body cannot be read ({error}). Schedule it again.") from error

    # Arguments and parameters

    def store_values(self, values: Collection[bytes], is_shared: bool = True) -> tuple[bytes, ...]:
        """Return the packed `values` as a record holds them, with large ones stored as blobs and replaced by
        references.

        This keeps records small, as they are rewritten at every change. Unless `is_shared`, a blob is deleted with its
        run.
        """
        max_bytes = _MAX_INLINE_BYTES // (len(values) or 1)
        return tuple([self._store_value(packed, max_bytes, is_shared) for packed in values])

    def store_parameters(self, parameters: dict[str, Parameter]) -> dict[str, Parameter]:
        """Return `parameters` with their values stored as by `store_values`."""
        stored = self.store_values([parameter.packed for parameter in parameters.values()])
        return {name: replace(parameters[name], packed=packed) for name, packed in zip(parameters, stored, strict=True)}

    def _store_value(self, packed: bytes, max_bytes: int, is_shared: bool) -> bytes:
        if len(packed) <= max_bytes and (is_shared or packed[:1] != _REFERENCE_PREFIX):
            return packed
        key = hashlib.blake2b(packed, digest_size=16).hexdigest() if is_shared else secrets.token_hex(16)
        self.store.blobs.put(key, packed)
        return _REFERENCE_PREFIX + key.encode()

    def load_value(self, stored: bytes) -> bytes:
        """Return the packed value that `stored` contains or references."""
        keys = find_blob_keys([stored])
        return (self.store.blobs.get(keys[0]) or b"") if keys else stored

    # Jobs

    def allocate_job_key(self) -> str:
        """Return a key that no job of this home has had."""
        return f"j{self.allocate_number()}-{secrets.token_hex(3)}"

    def add_job_to_indexes(self, job: Job) -> None:
        """Add `job` to the indexes. Call `remove_job_from_indexes` before changing its name or `after`."""
        self.jobs[job.key] = job
        self.graph.clear_cache()
        if not job.deleted:
            self._jobs_by_name.setdefault(job.name, []).append(job)
            for name in list_upstream_names(job.options.after):
                self._jobs_by_upstream.setdefault(name, []).append(job)

    def remove_job_from_indexes(self, job: Job) -> None:
        """Remove `job` from the indexes, but not from the store."""
        del self.jobs[job.key]
        self.graph.clear_cache()
        upstream_names = list_upstream_names(job.options.after)
        for index, names in ((self._jobs_by_name, [job.name]), (self._jobs_by_upstream, upstream_names)):
            for name in names:
                if others := [other for other in index.pop(name, []) if other is not job]:
                    index[name] = others

    def save_job(self, job: Job) -> None:
        """Store the new or changed `job`."""
        self.store.put(job.key, job)

    def get_jobs_by_name(self, name: str) -> list[Job]:
        """Return the jobs called `name` that have not been deleted."""
        return self._jobs_by_name.get(name, [])

    def find_recurring_job(self, name: str) -> Job | None:
        """Return the job called `name` that is not a one-off job, or None. There is at most one."""
        return next((job for job in self.get_jobs_by_name(name) if job.kind != "once"), None)

    def list_dependents(self, name: str) -> list[Job]:
        """Return the jobs that have `name` in their `after`, except one-off jobs."""
        return [job for job in self._jobs_by_upstream.get(name, ()) if job.kind != "once"]

    def find_run_dates(self, job: Job) -> RunDates | None:
        """Return the run dates of the schedule that `job` has or follows, or None if there is none."""
        if (schedule := self.graph.resolve_schedule(job)) is None:
            return None
        holidays: frozenset[date] = frozenset()
        with contextlib.suppress(Error):  # The schedule queue reports an invalid file as the job's problem.
            holidays = read_holidays(self.home.path, schedule.calendar)
        return RunDates(schedule, holidays)

    def has_several_slots(self, job: Job, day: date) -> bool:
        """Return whether `job` has more than one slot with the run date `day`."""
        run_dates = self.find_run_dates(job)
        return run_dates is not None and len(run_dates.get_first_slots(day)) > 1

    def get_job(self, name_or_key: str, owner: str) -> Job:
        """Return the job `name_or_key`, preferring those of `owner`.

        Raise `Error` if there is none or it is ambiguous.
        """
        if job := self.jobs.get(name_or_key):
            return job
        matches = self.get_jobs_by_name(name_or_key)
        matches = [job for job in matches if job.owner == owner] or matches
        if not matches and self.find_run(name_or_key):
            raise NotFound(f"There is no job '{name_or_key}': that is the ID of a run, as getJobStatus takes.")
        if not matches:
            raise NotFound(f"There is no job '{name_or_key}'.{self.suggest_job_name(name_or_key, owner)}")
        if len(matches) > 1:
            keys = ", ".join(job.key for job in matches[:20])
            raise Error(f"{len(matches)} jobs are named '{name_or_key}'. Use the key of one: {keys}.")
        return matches[0]

    def suggest_job_name(self, name: str, owner: str) -> str:
        """Return a sentence that suggests a job of `owner` with a name similar to `name`, or an empty string."""
        owned = [job.name for job in self.jobs.values() if job.owner == owner and not job.deleted]
        return suggest_name(name, owned[:_MAX_SUGGESTION_CANDIDATES])

    # Runs

    def add_run(self, run: Run) -> None:
        """Index and store the new `run`."""
        self._index_run(run)
        self.save_run(run)

    def save_run(self, run: Run) -> None:
        """Store a change to the active `run`."""
        self.store.put(run.id, run)

    def attach(self, run: Run, job: Job) -> None:
        """Attach the submitted `run` to `job`, which was created for its handle."""
        run.job = job.key
        self._by_job[job.key] = {run.number: run}
        self.save_run(run)

    def set_state(self, run: Run, state: State) -> None:
        """Set the state of `run`. A transition that `TRANSITIONS` lacks is a bug in the scheduler."""
        if state not in TRANSITIONS.get(run.state, ()):
            raise AssertionError(f"run {run.id} cannot transition from {run.state} to {state}")
        run.state = state

    def archive(self, run: Run) -> None:
        """Move `run`, which has ended, to the history."""
        del self.runs[run.number], self._by_id[run.id]
        if run.job:
            self.occurrences.remove_active_run(run)
            del self._by_job[run.job][run.number]
            if not self._by_job[run.job]:
                del self._by_job[run.job]
        if run.parent:
            self.active_children[run.parent] -= 1
            if not self.active_children[run.parent]:
                del self.active_children[run.parent]
        if run.role != "body":
            self.store.remove(run.id, Run)
            return
        if not run.job:
            self.store.blobs.drop(find_blob_keys(run.arguments))
        run.arguments = ()
        run.line = run.held_by = ""
        self.store.archive(run)
        self._recent[run.id] = run
        if len(self._recent) > _MAX_CACHED_RUNS:
            self._recent.popitem(last=False)

    def find_run(self, run_id: str) -> Run | None:
        """Return the active or archived run `run_id`, or None."""
        run_id = run_id.removesuffix(FIRST_RUN_SUFFIX)
        return self._by_id.get(run_id) or self._recent.get(run_id) or self.store.history.find_run(run_id)

    def get_cached_run(self, run_id: str) -> Run | None:
        """Return the archived run `run_id` if it is cached, without querying the history."""
        return self._recent.get(run_id)

    def get_active_run(self, run_id: str) -> Run | None:
        """Return the run `run_id` if it is active, otherwise None."""
        return self._by_id.get(run_id)

    def is_active(self, run_id: str) -> bool:
        """Return whether the run `run_id` is active."""
        return run_id in self._by_id

    def get_active_runs(self, job: Job) -> Collection[Run]:
        """Return the active runs of `job`."""
        return self._by_job.get(job.key, {}).values()

    def log(self, run: Run, text: str) -> None:
        """Append `text` to the log of `run`. It is dropped on a full disk, as the record has the same information."""
        if run.role == "delivery":
            return
        line = f"{format_log_timestamp(self.clock(), run.options.timezone)} {text}\n"
        with (
            contextlib.suppress(OSError),
            Path(self.home.get_run_file(run.subject or run.id, ".msg")).open("ab") as log,
        ):
            log.write(line.encode(errors="replace"))

    def clear_run_cache(self) -> None:
        """Clear the cache of archived runs, as a purge requires."""
        self._recent.clear()

    def _recount_backfill(self, backfill: Backfill) -> None:
        """Correct the total of the repaired `backfill`, so that it ends with its last active run."""
        active_count = sum(run.backfill == backfill.key for run in self.runs.values())
        backfill.total = backfill.finished + backfill.failed + active_count
        backfill.ended = None if active_count else self.clock()

    def _index_run(self, run: Run) -> None:
        self.runs[run.number] = self._by_id[run.id] = run
        if run.job:
            self._by_job.setdefault(run.job, {})[run.number] = run
            self.occurrences.add_active_run(run)
        if run.parent:
            self.active_children[run.parent] += 1


def find_blob_keys(values: Iterable[bytes]) -> list[str]:
    """Return the keys of the blobs that `values` reference."""
    return [value[1:].decode(errors="replace") for value in values if value[:1] == _REFERENCE_PREFIX]
