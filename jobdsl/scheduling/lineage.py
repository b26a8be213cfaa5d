"""Records each outcome as its occurrence's status, and marks the results that it makes stale."""

from collections import deque
from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from jobdsl.scheduling.dependencies import parse_dependency
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_records import Occurrence, Rewrite
from jobdsl.scheduling.records import Cause, Run, RunInput, TableUse
from jobdsl.scheduling.rewrite_inbox import PostedRewrite
from jobdsl.scheduling.run_dates import iter_dates
from jobdsl.scheduling.states import STARTED_STATES, State
from jobdsl.scheduling.store.history import RunFilter
from jobdsl.triggers import to_datetime

_MIN_RETAINED_REWRITES = 256


class Lineage:
    """The only writer of the occurrence index."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._index = live.store.occurrences
        # A run reports what it read only when it ends, so it is then checked against the rewrites that it overlapped.
        rewrites = live.repair.load(Rewrite, lambda _: None)
        self._rewrites = deque(sorted(rewrites, key=lambda rewrite: rewrite.number))
        self._prune_at = 2 * _MIN_RETAINED_REWRITES

    def record_outcome(self, run: Run) -> None:
        """Make the ended `run` the current run of its occurrence, unless a later one has ended."""
        if run.occurrence_slot is None:
            return
        if run.slots > 1:
            for occurrence in self._iter_missed_dates(run):
                self._store(occurrence)
            return
        occurrence = Occurrence.from_run(run)
        if run.state is State.FINISHED:
            occurrence = self._add_inputs(occurrence, run)
        self._store(occurrence)
        if run.state is State.FINISHED:
            self._mark_incomplete_dependents(occurrence)

    def record_rewrites(self, run: Run | None, uses: Iterable[TableUse]) -> None:
        """Mark the readers of the partitions that `uses` rewrote, in an attempt of `run` or else interactively."""
        for use in uses:
            if use.access != "rewrite":
                continue
            now = self._live.clock()
            cause = Cause("", to_datetime(now, "UTC").date(), "", use.table)
            if run:
                cause = Cause(run.name, run.date, run.id, use.table)
            rewrite = Rewrite(self._live.allocate_number(), now, use, cause, run.root if run else "")
            self._rewrites.append(rewrite)
            self._live.store.put(str(rewrite.number), rewrite)
            self._mark_stale(self._index.list_invalidated(rewrite), cause)
        if len(self._rewrites) > self._prune_at:
            self._prune_rewrites()

    def record_posted_rewrite(self, posted: PostedRewrite) -> None:
        """Mark the readers of the partitions that `posted` rewrote."""
        run = self._live.runs.get(posted.run_number)
        if posted.run_number and run is None:
            earlier_runs = self._live.store.history.search_runs(RunFilter(posted.run_number + 1), 1)
            run = next((earlier for earlier in earlier_runs if earlier.number == posted.run_number), None)
        self.record_rewrites(run, [posted.use])

    def _store(self, occurrence: Occurrence) -> None:
        page = self._index.get_page(occurrence.name, occurrence.date)
        if occurrence.is_intraday:
            previous = [page.by_slot[occurrence.slot]] if occurrence.slot in page.by_slot else []
        else:
            # This also supersedes the slots of a time when the job had several a day.
            previous = list(page.by_slot.values())
        if not all(map(occurrence.supersedes, previous)):
            return
        previous_latest = page.latest
        replaced_tables = {use.table for use in occurrence.replacements}
        appended = [table for other in (*previous, occurrence) for table in other.tables_appended]
        retained = tuple(table for table in dict.fromkeys(appended) if table not in replaced_tables)
        for other in previous:
            if other.slot != occurrence.slot:
                self._index.remove(other)
        self._index.put(replace(occurrence, tables_appended=retained))
        if occurrence.is_intraday and not (previous or occurrence.missed_count):
            self._shrink_missed_range(occurrence)
        cause = Cause(occurrence.name, occurrence.date, occurrence.run)
        for other in previous:
            if other.state is State.FINISHED:
                self._mark_stale(self._index.list_dependents(other), cause)
        if occurrence.is_intraday and not occurrence.slot and previous_latest:
            readers = self._index.list_dependents(previous_latest)
            self._mark_stale(list(filter(occurrence.replaces_input_of, readers)), cause)

    def _mark_incomplete_dependents(self, occurrence: Occurrence) -> None:
        """Mark the results whose `after` now selects the date of `occurrence`, but did not when they ran."""
        name, day, _ = occurrence.key
        for job in self._live.list_dependents(name):
            bounds = self._index.get_bounds(job.name)
            for dependency in map(parse_dependency, job.options.after):
                if bounds is None or dependency.name != name or dependency.selector in ("", "date"):
                    continue
                readers = [
                    reader
                    for reader_day in self._live.occurrences.iter_reader_dates(dependency, day, bounds[1])
                    for reader in self._index.get_page(job.name, reader_day).by_slot.values()
                    if reader.is_valid and not reader.has_input(name, day)
                ]
                self._mark_stale(readers, Cause(name, day, occurrence.run))

    def _shrink_missed_range(self, occurrence: Occurrence) -> None:
        page = self._index.get_page(occurrence.name, occurrence.date)
        for missed in [page.by_slot[slot] for slot in page.missed_range_slots]:
            if not -missed.slot <= occurrence.slot <= missed.at:
                continue
            if missed.missed_count > 1:
                self._index.put(replace(missed, missed_count=missed.missed_count - 1))
            else:
                self._index.remove(missed)

    def _iter_missed_dates(self, run: Run) -> Iterator[Occurrence]:
        """Yield an occurrence for each date in the range of slots that the Missed `run` represents."""
        job = self._live.jobs.get(run.job)
        run_dates = job and self._live.find_run_dates(job)
        template = Occurrence.from_run(run)
        if not (run_dates and run.slot):
            yield template
            return
        for day in iter_dates(run.first_date or run.date, run.date):
            slots = run_dates.get_first_slots(day)
            cause = template.blocked_by and replace(template.blocked_by, date=day)
            missed = replace(template, date=day, is_intraday=len(slots) > 1, blocked_by=cause)
            if len(slots) == 1:
                yield replace(missed, slot=0, at=slots[0], covered_slot=slots[0])
            elif slots:
                first = max(slots[0], run.first_slot or 0)
                last = min(run_dates.get_bounds(day)[1], run.slot)
                if slot_count := run_dates.count_slots(day, first, last):
                    yield replace(missed, slot=-first, at=last, covered_slot=None, missed_count=slot_count)

    def _add_inputs(self, occurrence: Occurrence, run: Run) -> Occurrence:
        """Return `occurrence` with the inputs of `run`, and stale if one changed while it ran."""
        inputs = [run_input for run_inputs in run.inputs.values() for run_input in run_inputs]
        tables_read = [use for use in run.tables if use.access == "read"]
        run_ids = list(run.results_read)
        seen = {run.id, *run_ids}
        for run_id in run_ids:
            source = self._live.find_run(run_id)
            if source and source.root == run.id:
                # What its own submissions read, the run has read through them.
                tables_read += [use for use in source.tables if use.access == "read"]
                run_ids += [other_id for other_id in source.results_read if other_id not in seen]
                seen.update(source.results_read)
            elif source and self._was_current_during(source, run):
                inputs.append(Occurrence.from_run(source).to_input())
        own_key = (run.name, run.date, occurrence.slot)
        occurrence = replace(
            occurrence,
            inputs=tuple(
                run_input
                for run_input in dict.fromkeys(inputs)
                if (run_input.name, run_input.date, run_input.slot) != own_key
            ),
            tables_read=tuple(dict.fromkeys(tables_read)),
        )
        cause = (
            self._find_changed_input(occurrence, run)
            or self._find_added_input(occurrence, run)
            or self._find_overlapping_rewrite(occurrence, run)
        )
        return replace(occurrence, stale=cause)

    def _was_current_during(self, source: Run, reader: Run) -> bool:
        """Return whether `source` was a current run after `reader` started. An older one was read deliberately."""
        if source.origin == "submit" or source.is_ad_hoc:
            return False
        current = self._find_stored(Occurrence.from_run(source).to_input())
        return current is not None and (current.number == source.number or current.ended > (reader.started or 0))

    def _find_stored(self, run_input: RunInput) -> Occurrence | None:
        page = self._index.get_page(run_input.name, run_input.date)
        return page.by_slot.get(run_input.slot) or page.latest

    def _find_changed_input(self, occurrence: Occurrence, run: Run) -> Cause | None:
        for run_input in occurrence.inputs:
            current = self._find_stored(run_input)
            if current and current.number != run_input.number:
                return Cause(current.name, current.date, current.run)
            if current and current.stale:
                return current.stale
            triggered = self._index.get_page(run_input.name, run_input.date).by_slot.get(0) if run_input.slot else None
            if triggered and triggered.ended > (run.started or 0) and triggered.replaces_input_of(occurrence):
                return Cause(triggered.name, triggered.date, triggered.run)
        return None

    def _find_added_input(self, occurrence: Occurrence, run: Run) -> Cause | None:
        """Return a Finished upstream date that the `after` of `run` has come to select since it started, or None."""
        for dependency in map(parse_dependency, run.options.after):
            if dependency.selector in ("", "date"):
                continue
            for name, day, _ in self._live.occurrences.list_requirements(run, dependency):
                added = self._index.get_page(name, day).latest
                if added and added.state is State.FINISHED and not occurrence.has_input(name, day):
                    return Cause(name, day, added.run)
        return None

    def _find_overlapping_rewrite(self, occurrence: Occurrence, run: Run) -> Cause | None:
        """Return the cause of a rewrite that invalidated `occurrence` while its `run` was running, or None."""
        for index, rewrite in enumerate(reversed(self._rewrites) if occurrence.tables_read else ()):
            if index >= _MIN_RETAINED_REWRITES and rewrite.at < (run.started or 0):
                break
            if rewrite.invalidates(occurrence):
                return rewrite.cause
        return None

    def _mark_stale(self, occurrences: list[Occurrence], cause: Cause) -> None:
        """Mark `occurrences` and all that read them, transitively, as stale because of `cause`."""
        for occurrence in occurrences:
            self._index.put(replace(occurrence, stale=cause))
        while occurrences:
            for dependent in self._index.list_dependents(occurrences.pop()):
                self._index.put(replace(dependent, stale=cause))
                occurrences.append(dependent)

    def _prune_rewrites(self) -> None:
        started = (run.started or 0 for run in self._live.runs.values() if run.state in STARTED_STATES)
        oldest_start = min(started, default=self._live.clock())
        while len(self._rewrites) > _MIN_RETAINED_REWRITES and self._rewrites[0].at <= oldest_start:
            self._live.store.remove(str(self._rewrites.popleft().number), Rewrite)
        self._prune_at = 2 * len(self._rewrites)
