"""Opening the DuckDB file: creation, the format version, migration and named SQL."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import msgspec

from jobdsl.errors import Error
from jobdsl.home import SYSTEM_ERRNOS, sync_directory
from jobdsl.scheduling.store.wal import UnusableStore, get_wal_path, pad_log, read_intact_commits


def _read_named_blocks(file: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", Path(__file__).with_name(file).read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


MIGRATIONS = list(_read_named_blocks("schema.sql").values())
_QUERIES = _read_named_blocks("queries.sql")
_APPEND_CHUNK_BYTES = 2**20
_CONFIG: dict[str, Any] = {
    "threads": 1,
    "autoinstall_known_extensions": False,
    "python_enable_replacements": False,
    "memory_limit": "256MB",
    # Part of format 2, and independent of the release of DuckDB, as several environments may share a home.
    "storage_compatibility_version": "v1.0.0",
}
_encode = msgspec.json.Encoder().encode


class DuckDBFile:
    """The open database file, migrated to the current format version."""

    def __init__(self, path: Path) -> None:
        if "?" in str(path):
            raise Error(f"DuckDB cannot open {path}, because its path contains a '?'. Choose another home.")
        if (version := _read_format_version(path)) < len(MIGRATIONS):
            _rebuild_database(path, version)
        self.connection = duckdb.connect(str(path), config=_CONFIG)

    def execute_query(self, query: str, /, **parameters: object) -> list[Any]:
        """Execute the query named `query` in `queries.sql` with `parameters`, and return its rows."""
        return self.connection.execute(_QUERIES[query], parameters).fetchall()

    def append(self, table: str, rows: Iterable[tuple[object, ...]]) -> None:
        """Append `rows` to `table`."""
        self.execute_in_chunks(f"append_{table}", rows)

    def execute_in_chunks(self, query: str, rows: Iterable[tuple[object, ...]]) -> list[Any]:
        """Execute `query` with `rows`. They are passed as JSON, which is fast, in chunks that fit the memory limit."""
        return [row for chunk in _encode_json_chunks(rows) for row in self.execute_query(query, rows=chunk)]

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Run the block in a transaction. A failure needs no rollback, as the host then reopens the store."""
        self.connection.begin()
        yield
        self.connection.commit()


def _encode_json_chunks(rows: Iterable[tuple[object, ...]]) -> Iterator[str]:
    chunk = bytearray()
    for row in rows:
        chunk += b"," + _encode(row)
        if len(chunk) > _APPEND_CHUNK_BYTES:
            yield f"[{chunk[1:].decode()}]"
            chunk.clear()
    if chunk:
        yield f"[{chunk[1:].decode()}]"


def _rebuild_database(path: Path, version: int) -> None:
    """Create the store at `path`, or migrate it from `version`, in a temporary file that then replaces it.

    A crash therefore leaves the old store or the new one, intact. Only a copy can change DuckDB's storage version.
    """
    temp_path = path.with_suffix(".draft")
    for stale_path in (temp_path, _get_duckdb_wal_path(temp_path)):
        stale_path.unlink(missing_ok=True)
    try:
        with duckdb.connect(str(temp_path), config=_CONFIG) as connection:
            if version:
                quoted = str(path).replace("'", "''")
                # DuckDB's own log must be empty, or it would be replayed onto the copy.
                connection.execute(f"ATTACH '{quoted}' AS previous; CHECKPOINT previous")
                connection.execute(f'COPY FROM DATABASE previous TO "{temp_path.stem}"; DETACH previous')
            for migration in MIGRATIONS[version:]:
                connection.execute(migration)
            connection.execute(f"DELETE FROM format; INSERT INTO format VALUES ({len(MIGRATIONS)}); CHECKPOINT")
    except duckdb.Error as error:
        temp_path.unlink(missing_ok=True)
        raise Error(f"Cannot write {path} in format {len(MIGRATIONS)}. Nothing was changed. ({error})") from error
    if version < 2:
        pad_log(get_wal_path(path))
    temp_path.rename(path)
    sync_directory(path.parent)


def _read_format_version(path: Path) -> int:
    """Return the format version of the store at `path`, or 0 if it does not exist."""
    if not path.exists():
        _reject_orphaned_logs(path)
        return 0
    try:
        with duckdb.connect(str(path), read_only=True, config=_CONFIG) as connection:
            ((version,),) = connection.execute("SELECT version FROM format").fetchall()
            if version <= len(MIGRATIONS):
                # Reading the live records checks their blocks before anything is written.
                connection.execute("SELECT max(position), max(kind), max(key), max(record) FROM journal")
    except (duckdb.Error, ValueError) as error:
        raise _make_open_error(path, str(error)) from error
    if version > len(MIGRATIONS):
        raise UnusableStore(
            f"The store {path} has format {version}, from a newer jobdsl; this one reads up to format "
            f"{len(MIGRATIONS)}. It was left untouched. Upgrade jobdsl to open it."
        )
    return int(version)


def _reject_orphaned_logs(path: Path) -> None:
    wal_path = get_wal_path(path)
    duckdb_log = _get_duckdb_wal_path(path)
    if read_intact_commits(wal_path):
        orphan = wal_path
    elif duckdb_log.exists() and duckdb_log.stat().st_size:
        orphan = duckdb_log
    else:
        return
    raise UnusableStore(f"{path} is missing, but {orphan} exists. Restore the database, or move the log away.")


def _make_open_error(path: Path, reason: str) -> Error:
    """Return the error for `path` by classifying DuckDB's message `reason`, as it has one exception type for all."""
    if "lock" in reason.split():
        return Error(f"Another program has {path} open. Close it there. ({reason})")
    if any(os.strerror(number) in reason for number in SYSTEM_ERRNOS):
        return Error(f"Cannot open {path} because of a system error, which may be temporary. ({reason})")
    if re.search("newer version of DuckDB|Unsupported Storage Version", reason):
        return UnusableStore(
            f"The store {path} was written by a newer DuckDB than this environment's, {duckdb.__version__}, and was "
            "left untouched. Upgrade duckdb in this environment."
        )
    return UnusableStore(
        f"The store {path} is damaged and was left untouched ({reason}). Restore it from a backup, "
        "or move the entire home away to start an empty one."
    )


def _get_duckdb_wal_path(path: Path) -> Path:
    return Path(f"{path}.wal")
