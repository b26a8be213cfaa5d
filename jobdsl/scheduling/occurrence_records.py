"""The stored records of occurrences and table rewrites. Class and field names are the stored format."""

import datetime
import sys
from collections.abc import Iterator
from typing import Self

from msgspec import Struct

from jobdsl.scheduling.records import Cause, Run, RunInput, TableUse
from jobdsl.scheduling.states import State

# A run in one of these states did no work, and leaves the status of an earlier run in place.
NO_OP_STATES = (State.SKIPPED, State.CANCELLED)

type OccurrenceKey = tuple[str, datetime.date, int]


class Occurrence(Struct, frozen=True, omit_defaults=True, gc=False):
    """A job, run date and slot, with the ID, number and state of its current run. A purge keeps it."""

    name: str
    date: datetime.date
    # 0 if the job has one slot on the date. For a range of Missed slots, the negative of the first.
    slot: int
    state: State
    # The run's slot, or when it was requested.
    at: int
    run: str = ""
    number: int = 0
    ended: int = 0
    covered_slot: int | None = None
    is_intraday: bool = False
    # For a range of Missed slots, how many have had no run since.
    missed_count: int = 0
    blocked_by: Cause | None = None
    stale: Cause | None = None
    inputs: tuple[RunInput, ...] = ()
    tables_read: tuple[TableUse, ...] = ()
    tables_written: tuple[str, ...] = ()
    # The commits of its current run that replace rows, and so would rewrite its own rows if it were repeated.
    replacements: tuple[TableUse, ...] = ()
    # The tables that hold rows which a run of this occurrence appended, and a re-run would append again.
    tables_appended: tuple[str, ...] = ()

    @classmethod
    def from_run(cls, run: Run) -> Self:
        """Return the occurrence whose current run is `run`, without its inputs."""
        return cls(
            run.name,
            run.date,
            run.occurrence_slot or 0,
            run.state,
            run.requested_at,
            run.id,
            run.number,
            run.ended or 0,
            run.covered_slot,
            run.is_intraday,
            blocked_by=run.blocked_by,
            tables_written=tuple(dict.fromkeys(use.table for use in run.tables if use.access != "read")),
            replacements=tuple(use for use in run.tables if use.access in ("write", "rewrite")),
            tables_appended=tuple(dict.fromkeys(use.table for use in run.tables if use.access == "append")),
        )

    def to_input(self) -> RunInput:
        """Return the reference to its current run that a reader records."""
        return RunInput(self.name, self.date, self.slot, self.number, self.run)

    def has_input(self, name: str, day: datetime.date) -> bool:
        """Return whether its inputs include a run of the job `name` for `day`."""
        return any(run_input.name == name and run_input.date == day for run_input in self.inputs)

    def replaces_input_of(self, reader: Occurrence) -> bool:
        """Return whether this triggered run of an intraday job replaces the slot of its date that `reader` read."""
        return self.state not in NO_OP_STATES and not (reader.is_intraday and reader.date == self.date)

    def predict_rewrites(self) -> Iterator[Rewrite]:
        """Yield the rewrites expected of a re-run: of its run date, and of the dates that its current run rewrote."""
        for use in self.replacements:
            date_ranges = ((self.date, self.date), *(use.covered_ranges if use.access == "rewrite" else ()))
            future_use = TableUse(use.table, sys.maxsize, "rewrite", tuple(dict.fromkeys(date_ranges)), sys.maxsize)
            yield Rewrite(0, 0, future_use, Cause(self.name, self.date), "")

    @property
    def key(self) -> OccurrenceKey:
        """Its name, date and slot."""
        return self.name, self.date, self.slot

    @property
    def is_valid(self) -> bool:
        """Whether it is Finished and not stale."""
        return self.state is State.FINISHED and self.stale is None

    @property
    def is_failed(self) -> bool:
        """Whether it needs another run. A skipped slot of a job that has several a day does not."""
        is_lost = self.state is State.SKIPPED and not self.is_intraday
        return is_lost or self.state in (State.ERROR, State.ABORTED, State.MISSED)

    def supersedes(self, other: Occurrence) -> bool:
        """Return whether its run replaces that of `other` as the current run. Otherwise equal, the newer one does."""
        if (self.state in NO_OP_STATES) != (other.state in NO_OP_STATES):
            return other.state in NO_OP_STATES
        # A scheduler that starts records its Missed slots after the re-run that started it was created.
        if self.state is State.MISSED and other.state is not State.MISSED and other.at >= self.at:
            return False
        if other.state is State.MISSED and self.state is not State.MISSED and self.at >= other.at:
            return True
        return self.number > other.number


class Rewrite(Struct, frozen=True, gc=False):
    """A commit `use` that changed existing rows. `root` is the run that submitted the run that made it, if any."""

    number: int
    at: int
    use: TableUse
    cause: Cause
    root: str

    def invalidates(self, reader: Occurrence) -> bool:
        """Return whether it changed a partition after `reader` had read it."""
        # A job that keeps state in a table changes it for each new date, which is no input of its earlier dates.
        is_own_state = reader.name == self.cause.name and reader.date <= self.cause.date
        if is_own_state or reader.run == self.root:
            return False
        return any(
            first <= changed_last and changed_first <= last
            for use in reader.tables_read
            if use.table == self.use.table and use.commit_order < self.use.commit_order
            for first, last in use.covered_ranges
            for changed_first, changed_last in self.use.covered_ranges
        )
