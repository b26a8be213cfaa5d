"""Returns the tables of a sandbox to the versions with which a run started."""

from collections.abc import Iterator

from jobdsl.errors import Error
from jobdsl.home import Home
from jobdsl.scheduling.records import Run, TableUse


def restore_table_versions(sandbox: Home, run: Run) -> Iterator[str]:
    """Rewind each table that `run` used in `sandbox`. Yield a sentence for each that it read and cannot be rewound."""
    uses_by_table: dict[str, list[TableUse]] = {}
    for use in run.tables:
        # A read of a version that was requested by number has no dates.
        if use.access != "read" or use.date_ranges != ():
            uses_by_table.setdefault(use.table, []).append(use)
    for label, uses in uses_by_table.items():
        reads = [use for use in uses if use.access == "read"]
        # The commits include those of earlier attempts, which the last attempt started with.
        first_use = min(reads if reads and run.attempt > 1 else uses, key=_get_preceding_version)
        if (problem := _rewind_before_use(sandbox, label, first_use)) and first_use in reads:
            yield problem


def _get_preceding_version(use: TableUse) -> tuple[int, int]:
    """Return the creation time and the version of the table just before `use`."""
    return use.created, use.version if use.access == "read" else max(use.version - 1, 0)


def _rewind_before_use(sandbox: Home, label: str, use: TableUse) -> str:
    """Rewind the table `label` to its version before `use`. Return why that is impossible, or an empty string."""
    from jobdsl.storage.tables.rewind import rewind_table  # It imports NumPy and deltalake.

    if "/" in label and not label.startswith("dfs://"):
        return f"{label} is outside the home's data directory, so it has no copy."
    try:
        if not rewind_table(sandbox.data, label, *_get_preceding_version(use)):
            return f"{label} has been dropped since the run read it."
    except Error as error:
        return str(error)
    return ""
