"""Selects the runs that repair stale results, and their order. Planning changes no state."""

import graphlib
import itertools
from collections.abc import Container, Iterable
from datetime import date

from jobdsl.scheduling.dependencies import list_preceding_names, list_upstream_names
from jobdsl.scheduling.live_state import LiveState
from jobdsl.scheduling.occurrence_records import Occurrence
from jobdsl.scheduling.records import Job
from jobdsl.scheduling.rerun_plans import PlannedOccurrence

type _OccurrencesByName = dict[str, list[Occurrence]]


def plan_stale(live: LiveState, jobs: Iterable[Job]) -> list[PlannedOccurrence]:
    """Return the occurrences of `jobs` that are stale or that those re-runs will make stale, in dependency order."""
    jobs_by_name = {job.name: job for job in jobs}
    stale = [occurrence for name in jobs_by_name for occurrence in live.occurrences.list_stale(name)]
    selected = _add_affected(live, stale, jobs_by_name)
    selected.sort(key=lambda occurrence: (occurrence.date, occurrence.at))
    plans = {
        occurrence.key: PlannedOccurrence(
            jobs_by_name[occurrence.name], occurrence.date, occurrence.covered_slot, occurrence.slot, occurrence
        )
        for occurrence in selected
    }
    by_name = _group_by_name(selected)
    sources = _find_source_names(by_name, jobs_by_name)
    try:
        names = list(graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        sequence = [plans[occurrence.key] for occurrence in _order_by_date(selected, jobs_by_name)]
        for predecessor, planned in itertools.pairwise(sequence):
            planned.waits_for = [predecessor]
        return sequence
    for name in names:
        predecessors = [plans[by_name[source][-1].key] for source in sources[name]]
        for occurrence in by_name[name]:
            plans[occurrence.key].waits_for = predecessors
            predecessors = [plans[occurrence.key]]
    return [plans[occurrence.key] for name in names for occurrence in by_name[name]]


def _add_affected(live: LiveState, stale: list[Occurrence], names: Container[str]) -> list[Occurrence]:
    """Return `stale` and the occurrences of the jobs `names` that transitively read the rows that they replace."""
    index = live.store.occurrences
    selected = list(stale)
    seen = {occurrence.key for occurrence in stale}
    for occurrence in selected:
        # The dependents of a stale occurrence are already stale.
        readers = [] if occurrence.stale else index.list_dependents(occurrence)
        for rewrite in occurrence.predict_rewrites():
            readers += index.list_invalidated(rewrite)
        for reader in readers:
            if reader.key not in seen and reader.name in names and not live.occurrences.list_active_runs(*reader.key):
                seen.add(reader.key)
                selected.append(reader)
    return selected


def _group_by_name(occurrences: Iterable[Occurrence]) -> _OccurrencesByName:
    by_name: _OccurrencesByName = {}
    for occurrence in occurrences:
        by_name.setdefault(occurrence.name, []).append(occurrence)
    return by_name


def _find_source_names(
    by_name: _OccurrencesByName, jobs_by_name: dict[str, Job], day: date | None = None
) -> dict[str, list[str]]:
    """Return, for each job in `by_name`, the other ones whose runs, results or tables it reads, or reads for `day`."""
    writers: dict[str, set[str]] = {}
    for name, occurrences in by_name.items():
        for table in (table for occurrence in occurrences for table in occurrence.tables_written):
            writers.setdefault(table, set()).add(name)
    sources = {}
    for name, occurrences in by_name.items():
        job = jobs_by_name[name]
        names = set(list_preceding_names(job) if day else list_upstream_names(job.options.after))
        tables: set[str] = set()
        for occurrence in occurrences:
            names.update(run_input.name for run_input in occurrence.inputs if day in (None, run_input.date))
            tables.update(
                use.table
                for use in occurrence.tables_read
                if day is None or any(first <= day <= last for first, last in use.covered_ranges)
            )
        names.update(writer for table in tables for writer in writers.get(table, ()))
        sources[name] = sorted(source for source in names if source in by_name and source != name)
    return sources


def _order_by_date(occurrences: list[Occurrence], jobs_by_name: dict[str, Job]) -> list[Occurrence]:
    """Return one sequence for the date-sorted `occurrences` of jobs that read each other's earlier dates."""
    ordered: list[Occurrence] = []
    for day, group in itertools.groupby(occurrences, key=lambda occurrence: occurrence.date):
        by_name = _group_by_name(group)
        try:
            names = list(graphlib.TopologicalSorter(_find_source_names(by_name, jobs_by_name, day)).static_order())
        except graphlib.CycleError:
            first_ended = sorted(by_name, key=lambda name: by_name[name][0].ended)
            after = {name: list_preceding_names(jobs_by_name[name]) for name in first_ended}
            names = list(graphlib.TopologicalSorter(after).static_order())
        ordered += (occurrence for name in names for occurrence in by_name.get(name, ()))
    return ordered
