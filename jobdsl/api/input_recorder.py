"""Records what an attempt uses: stored tables, the results of other runs, and project modules."""

import _thread
import contextlib
import os
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from jobdsl.home import FIRST_RUN_SUFFIX, Home
from jobdsl.scheduling.module_sources import store_source
from jobdsl.scheduling.records import TableUse
from jobdsl.scheduling.rewrite_inbox import post_rewrite

if TYPE_CHECKING:
    from jobdsl.values.context import Context

_MAX_TABLE_USES = 200


class _Entry(msgspec.Struct, omit_defaults=True):
    """One use, as a line of the spool file."""

    table: TableUse | None = None
    result: str = ""
    # The path and the hash of the source.
    module: tuple[str, str] | None = None


def get_spool_path(home: Home, run_number: int) -> str:
    """Return the path of the spool file of run `run_number`."""
    return f"{home.runtime}/run.inputs{run_number}"


class InputRecorder:
    """The uses of the attempt with `token`.

    They are kept in the process `pid`, which reports the outcome. Any other process of the run, such as a notebook's
    kernel or a worker of `multiprocessing`, appends them to a spool file.
    """

    def __init__(self, home: Home, token: str, pid: int | None = None) -> None:
        self._home = home
        self._run_number = int(token.partition(":")[0] or 0)
        self._spool_path = get_spool_path(home, self._run_number)
        self._pid = pid
        self._lock = _thread.allocate_lock()
        self.tables: dict[TableUse, None] = {}
        self.results_read: dict[str, None] = {}
        self.module_hashes: dict[str, str] = {}

    def configure_context(self, context: Context) -> None:
        """Record the tables and modules that scripts use in `context`."""
        context.record_table_access = lambda *fields: self._record_table_use(TableUse(*fields))
        context.records_reads = True
        context.record_module = self.record_module

    def record_result(self, run_id: str) -> None:
        """Record that the result of the run `run_id` was read."""
        self._record(_Entry(result=run_id.removesuffix(FIRST_RUN_SUFFIX)))

    def record_module(self, path: str | os.PathLike[str]) -> None:
        """Store the source of the project module at `path`, which is being imported."""
        absolute_path = os.path.abspath(path)  # noqa: PTH100  Unlike `Path.resolve`, it keeps symlinks.
        with contextlib.suppress(OSError), open(absolute_path, "rb") as file:  # noqa: PTH123
            source_hash = store_source(self._home, file.read())
            self._record(_Entry(module=(absolute_path.encode(errors="replace").decode(), source_hash)))

    def merge_spool(self) -> None:
        """Add the uses of the run's other processes, and delete the spool file."""
        path = self._spool_path
        if os.access(path, os.F_OK):
            with open(path, "rb") as spool:  # noqa: PTH123
                for line in spool:
                    # A process that was killed while writing leaves an incomplete line.
                    with contextlib.suppress(msgspec.DecodeError):
                        self._record(msgspec.json.decode(line, type=_Entry))
            os.unlink(path)  # noqa: PTH108

    def _record_table_use(self, use: TableUse) -> None:
        post_rewrite(self._home, use, self._run_number)
        self._record(_Entry(table=use))

    def _record(self, entry: _Entry) -> None:
        if os.getpid() != self._pid:
            # The process may have outlived the run's home.
            with contextlib.suppress(FileNotFoundError), open(self._spool_path, "ab") as spool:  # noqa: PTH123
                spool.write(msgspec.json.encode(entry) + b"\n")
        elif entry.table:
            with self._lock:
                self._add_table_use(entry.table)
        elif entry.module:
            self.module_hashes.update([entry.module])
        else:
            self.results_read[entry.result] = None

    def _add_table_use(self, use: TableUse) -> None:
        """Add `use`, merged with the last similar one if that has the same version or there are too many."""
        from jobdsl.storage.tables.date_ranges import merge_ranges

        kind = use.table, use.created, use.access
        last = next((old for old in reversed(self.tables) if (old.table, old.created, old.access) == kind), None)
        if last and (last.version == use.version or len(self.tables) >= _MAX_TABLE_USES):
            del self.tables[last]
            # The earliest read and the latest commit miss no stale result.
            version = (min if use.access == "read" else max)(last.version, use.version)
            date_ranges = None
            if last.date_ranges is not None and use.date_ranges is not None:
                date_ranges = merge_ranges(last.date_ranges + use.date_ranges)
            use = replace(use, version=version, date_ranges=date_ranges)
        self.tables[use] = None
