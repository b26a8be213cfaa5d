"""The stored occurrences, by job name and run date, and the reverse index of their inputs.

DuckDB holds one row for each. Memory holds the pages that were used recently, including every page that has changed
since the last checkpoint, and a count for each date that has a failed or stale occurrence. So neither start-up nor
memory grows with the number of successful runs.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from jobdsl.scheduling.occurrence_records import Occurrence, OccurrenceKey, Rewrite
from jobdsl.scheduling.states import State
from jobdsl.scheduling.store.database import DuckDBFile

_MAX_CACHED_ENTRIES = 100_000
# An input that spans more days than this is indexed under None instead of under each date.
_MAX_INDEXED_DAYS = 62
# The stored readers of a job or table are loaded for this many dates at once, or for one date of an intraday job.
_READER_BLOCK_DAYS = 32
_decode_occurrence = msgspec.json.Decoder(Occurrence).decode
_encode = msgspec.json.Encoder().encode


class Source(NamedTuple):
    """The dates `first` to `last` of a job's occurrences with `slot`, or of a stored table, whose `slot` is 0."""

    name: str
    slot: int
    first: date
    last: date

    def get_ordinals(self) -> range | None:
        """Return the ordinals of its dates, or None if there are too many to index."""
        ordinals = range(self.first.toordinal(), self.last.toordinal() + 1)
        return ordinals if len(ordinals) <= _MAX_INDEXED_DAYS else None


class _ReaderRow(NamedTuple):
    """The occurrence `key` has read the dates `first` to `last` of a source."""

    first: date
    last: date
    key: OccurrenceKey


class Counts(NamedTuple):
    """The numbers of failed and of stale occurrences of one job and date."""

    failed: int = 0
    stale: int = 0


class Page:
    """The occurrences of one job and date. `latest` is the one with the latest time, preferring one that was run."""

    __slots__ = ("by_slot", "latest", "missed_range_slots")

    def __init__(self) -> None:
        self.by_slot: dict[int, Occurrence] = {}
        self.latest: Occurrence | None = None
        self.missed_range_slots: tuple[int, ...] = ()

    def put(self, occurrence: Occurrence) -> None:
        """Add `occurrence`, replacing the one with its slot."""
        self.by_slot[occurrence.slot] = occurrence
        if occurrence.missed_count and occurrence.slot not in self.missed_range_slots:
            self.missed_range_slots += (occurrence.slot,)
        if self.latest is None or _rank_by_time(occurrence) >= _rank_by_time(self.latest):
            self.latest = occurrence
        elif self.latest.slot == occurrence.slot:
            self.latest = max(self.by_slot.values(), key=_rank_by_time)

    def remove(self, slot: int) -> None:
        """Remove the occurrence with `slot`."""
        self.missed_range_slots = tuple(other for other in self.missed_range_slots if other != slot)
        if self.by_slot.pop(slot) is self.latest:
            self.latest = max(self.by_slot.values(), key=_rank_by_time, default=None)


_EMPTY_PAGE = Page()


class OccurrenceIndex:
    """The occurrences whose current run has ended. `log_change(key, occurrence)` adds a change to the next commit."""

    def __init__(
        self, database: DuckDBFile, logged: Mapping[str, Any], log_change: Callable[[str, Occurrence | None], None]
    ) -> None:
        self._database = database
        self._log_change = log_change
        self._pages: dict[tuple[str, date], Page] = {}
        self._cached_count = 0
        self._changed: dict[OccurrenceKey, Occurrence | None] = {}
        self._replaced: set[OccurrenceKey] = set()
        # The changed occurrences, by the name and slot of each input, and then by date ordinal.
        self._readers: dict[tuple[str, int], dict[int | None, set[OccurrenceKey]]] = {}
        # The rows of `inputs` by source name, whether the source is intraday and first date, and then by source slot.
        self._reader_blocks: dict[tuple[str, bool, date], dict[int, list[_ReaderRow]]] = {}
        for text, record in logged.items():
            day, slot, name = text.split(" ", 2)
            self._apply((name, date.fromisoformat(day), int(slot)), record and msgspec.convert(record, Occurrence))

    @cached_property
    def _stored_bounds(self) -> dict[str, tuple[date, date]]:
        return {name: (first, last) for name, first, last in self._database.execute_query("occurrence_bounds")}

    @cached_property
    def _bounds(self) -> dict[str, tuple[date, date]]:
        return dict(self._stored_bounds)

    @cached_property
    def _stored_sources(self) -> set[str]:
        return {name for (name,) in self._database.execute_query("input_sources")}

    @cached_property
    def _counts(self) -> dict[str, dict[date, Counts]]:
        counts: dict[str, dict[date, Counts]] = {}
        for name, day, failed_count, stale_count in self._database.execute_query("unresolved_dates"):
            counts.setdefault(name, {})[day] = Counts(failed_count, stale_count)
        return counts

    def get_bounds(self, name: str) -> tuple[date, date] | None:
        """Return the first and last date on which the job `name` has an occurrence, or None if it has none."""
        return self._bounds.get(name)

    def get_unresolved_counts(self, name: str) -> Mapping[date, Counts]:
        """Return the dates on which the job `name` has a failed or stale occurrence, unordered."""
        return self._counts.get(name, {})

    def get_page(self, name: str, day: date) -> Page:
        """Return the occurrences of the job `name` on `day`. The caller must not change the page."""
        if (name, day) not in self._pages:
            self.prefetch(name, day, day)
        return self._pages.get((name, day), _EMPTY_PAGE)

    def prefetch(self, name: str, first: date, last: date) -> None:
        """Load the pages of the job `name` from `first` to `last` with at most one query."""
        if (bounds := self._stored_bounds.get(name)) is None:
            return
        days = map(date.fromordinal, range(max(first, bounds[0]).toordinal(), min(last, bounds[1]).toordinal() + 1))
        if not (pages := {day: Page() for day in days if (name, day) not in self._pages}):
            return
        rows = self._database.execute_query("occurrences", name=name, first=min(pages), last=max(pages))
        for day, record in rows:
            if day in pages:
                pages[day].put(_decode_occurrence(record))
        self._pages |= {(name, day): page for day, page in pages.items()}
        self._cached_count += len(rows) + len(pages)

    def put(self, occurrence: Occurrence) -> None:
        """Store `occurrence` at the next commit."""
        self._change(occurrence.key, occurrence)

    def remove(self, occurrence: Occurrence) -> None:
        """Delete `occurrence` at the next commit."""
        self._change(occurrence.key, None)

    def list_readers(self, source: Source) -> list[Occurrence]:
        """Return the Finished occurrences that are not stale and may have read `source`. It can return extra ones."""
        keys: set[OccurrenceKey] = set()
        by_ordinal = self._readers.get((source.name, source.slot), {})
        ordinals = source.get_ordinals()
        for ordinal in by_ordinal if ordinals is None else (None, *ordinals):
            keys.update(by_ordinal.get(ordinal, ()))
        if source.name in self._stored_sources:
            rows = self._load_reader_rows(source).get(source.slot, ())
            keys.update(row.key for row in rows if row.first <= source.last and source.first <= row.last)
        readers = (self.get_page(name, day).by_slot.get(slot) for name, day, slot in sorted(keys))
        return [reader for reader in readers if reader and reader.is_valid]

    def list_dependents(self, occurrence: Occurrence) -> list[Occurrence]:
        """Return the Finished occurrences that are not stale and have the current run of `occurrence` as an input."""
        readers = self.list_readers(Source(occurrence.name, occurrence.slot, occurrence.date, occurrence.date))
        return [
            reader for reader in readers if any(run_input.number == occurrence.number for run_input in reader.inputs)
        ]

    def list_invalidated(self, rewrite: Rewrite) -> list[Occurrence]:
        """Return the Finished occurrences that are not stale and that `rewrite` invalidates."""
        sources = (Source(rewrite.use.table, 0, first, last) for first, last in rewrite.use.covered_ranges)
        readers = {reader.key: reader for source in sources for reader in self.list_readers(source)}
        return list(filter(rewrite.invalidates, readers.values()))

    def write_to_database(self) -> None:
        """Write the changes to DuckDB, inside a checkpoint's transaction."""
        self._database.execute_in_chunks("delete_occurrences", self._replaced)
        self._database.execute_in_chunks("delete_inputs", self._replaced)
        changed = {key: occurrence for key, occurrence in self._changed.items() if occurrence}
        self._database.append(
            "occurrences",
            (
                (*key, occurrence.is_failed, occurrence.stale is not None, _encode(occurrence).decode())
                for key, occurrence in changed.items()
            ),
        )
        self._database.append(
            "inputs", ((*source, *key) for key, occurrence in changed.items() for source in _iter_sources(occurrence))
        )

    def on_checkpoint(self) -> None:
        """Discard the changes, now that DuckDB has them, and the cached pages if there are too many."""
        if self._changed:
            self._stored_bounds = dict(self._bounds)
            self._stored_sources.update(name for name, _ in self._readers)
        self._changed = {}
        self._replaced = set()
        self._readers = {}
        self._reader_blocks = {}
        if self._cached_count > _MAX_CACHED_ENTRIES:
            self._pages = {}
            self._cached_count = 0

    def _load_reader_rows(self, source: Source) -> dict[int, list[_ReaderRow]]:
        """Return the stored rows that overlap `source`, and possibly others, by source slot."""
        if source.first != source.last:
            return self._query_reader_rows(source)
        day_count = 1 if source.slot else _READER_BLOCK_DAYS
        first_ordinal = source.first.toordinal() - (source.first.toordinal() - 1) % day_count
        last_ordinal = min(first_ordinal + day_count - 1, date.max.toordinal())
        block = source._replace(first=date.fromordinal(first_ordinal), last=date.fromordinal(last_ordinal))
        key = (block.name, block.slot != 0, block.first)
        if key not in self._reader_blocks:
            self._reader_blocks[key] = self._query_reader_rows(block)
        return self._reader_blocks[key]

    def _query_reader_rows(self, source: Source) -> dict[int, list[_ReaderRow]]:
        rows: dict[int, list[_ReaderRow]] = {}
        for source_slot, first, last, name, day, slot in self._database.execute_query("readers", **source._asdict()):
            rows.setdefault(source_slot, []).append(_ReaderRow(first, last, (name, day, slot)))
        return rows

    def _change(self, key: OccurrenceKey, occurrence: Occurrence | None) -> None:
        self._apply(key, occurrence)
        name, day, slot = key
        self._log_change(f"{day} {slot} {name}", occurrence)

    def _apply(self, key: OccurrenceKey, occurrence: Occurrence | None) -> None:
        name, day, slot = key
        if (page := self.get_page(name, day)) is _EMPTY_PAGE:
            page = self._pages[name, day] = Page()
        previous = page.by_slot.get(slot)
        if previous and key in self._changed:
            for readers in self._iter_reader_sets(previous):
                readers.discard(key)
        elif previous:
            self._replaced.add(key)
        self._changed[key] = occurrence
        if occurrence:
            page.put(occurrence)
            self._cached_count += previous is None
            first, last = self._bounds.get(name, (day, day))
            self._bounds[name] = min(first, day), max(last, day)
            for readers in self._iter_reader_sets(occurrence):
                readers.add(key)
        elif previous:
            page.remove(slot)
        self._update_counts(name, day, _count_unresolved(previous), _count_unresolved(occurrence))

    def _update_counts(self, name: str, day: date, removed: Counts, added: Counts) -> None:
        by_date = self._counts.setdefault(name, {})
        before = by_date.pop(day, Counts())
        after = Counts(before.failed - removed.failed + added.failed, before.stale - removed.stale + added.stale)
        if any(after):
            by_date[day] = after

    def _iter_reader_sets(self, occurrence: Occurrence) -> Iterator[set[OccurrenceKey]]:
        for source in _iter_sources(occurrence):
            by_ordinal = self._readers.setdefault((source.name, source.slot), {})
            for ordinal in source.get_ordinals() or (None,):
                yield by_ordinal.setdefault(ordinal, set())


def _iter_sources(occurrence: Occurrence) -> Iterator[Source]:
    """Yield what `occurrence` read, if a change to that could still make it stale."""
    if occurrence.is_valid:
        for run_input in occurrence.inputs:
            yield Source(run_input.name, run_input.slot, run_input.date, run_input.date)
        for use in occurrence.tables_read:
            for first, last in use.covered_ranges:
                yield Source(use.table, 0, first, last)


def _count_unresolved(occurrence: Occurrence | None) -> Counts:
    return Counts(int(occurrence.is_failed), int(occurrence.stale is not None)) if occurrence else Counts()


def _rank_by_time(occurrence: Occurrence) -> tuple[bool, int, int]:
    return occurrence.state not in (State.SKIPPED, State.CANCELLED), occurrence.at, occurrence.number
