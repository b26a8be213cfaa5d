"""Programs, payloads and large arguments, by key. The data under a key is immutable."""

import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

from jobdsl.home import write_durably
from jobdsl.scheduling.store.database import DuckDBFile

# DuckDB needs several times a value's size in memory, so larger ones are files.
_MAX_DATABASE_BLOB_BYTES = 2**20
# DuckDB holds 2,048 rows in memory at once, so a value is split into rows of this size.
_ROW_BYTES = 2**14
_MAX_CACHE_BYTES = 32 * 2**20

BlobChanges = dict[str, bytes | None]


class Blobs:
    """The store's blobs. `logged` holds the changes that are in the write-ahead log and not yet in DuckDB."""

    def __init__(self, database: DuckDBFile, directory: Path, logged: BlobChanges) -> None:
        self._database = database
        self._directory = directory
        self._files = {path.name for path in directory.glob("*")}
        self._keys = {key for (key,) in database.execute_query("blob_keys")} | self._files | logged.keys()
        self._keys -= {key for key, data in logged.items() if data is None}
        self._logged = logged
        self._cache: dict[str, bytes] = {}
        self._cached_bytes = 0
        self.uncommitted: BlobChanges = {}

    def put(self, key: str, data: bytes) -> None:
        """Store `data` under `key` at the next commit, unless the key exists."""
        if key in self._keys:
            return
        self._keys.add(key)
        if len(data) <= _MAX_DATABASE_BLOB_BYTES:
            self.uncommitted[key] = data
        else:
            self._write_file(key, data)
            # This overrides an earlier deletion, and becomes the file's row in DuckDB.
            self.uncommitted[key] = b""

    def get(self, key: str) -> bytes | None:
        """Return the data under `key`, or None."""
        if key in self._files:
            return (self._directory / key).read_bytes()
        self.prefetch([key])
        return self._get_from_memory(key)

    def prefetch(self, keys: Iterable[str]) -> None:
        """Load the blobs of `keys` into the cache with one query."""
        if missing := [key for key in keys if key not in self._files and self._get_from_memory(key) is None]:
            rows = sorted(self._database.execute_query("blobs", keys=missing))
            for key, chunks in itertools.groupby(rows, lambda row: row[0]):
                self._add_to_cache(key, b"".join(data for _, _, data in chunks))

    def drop(self, keys: Iterable[str]) -> None:
        """Delete the blobs of `keys` at the next commit."""
        for key in keys:
            self._keys.discard(key)
            self.uncommitted[key] = None

    def delete_all_except(self, keys: set[str]) -> None:
        """Delete all blobs other than those of `keys` at the next commit."""
        self.drop(self._keys - keys)

    def on_commit(self) -> None:
        """Mark the changes as logged, and delete the files of dropped blobs."""
        self._logged |= self.uncommitted
        for key in self._files.intersection(self.uncommitted) - self._keys:
            self._files.remove(key)
            (self._directory / key).unlink(missing_ok=True)
        self.uncommitted = {}

    def write_to_database(self) -> None:
        """Write the changes to DuckDB, inside a checkpoint's transaction."""
        if changes := self._logged | self.uncommitted:
            self._database.execute_query("delete_blobs", keys=list(changes))
            self._database.append("blobs", _iter_rows(changes))

    def on_checkpoint(self) -> None:
        """Discard the logged changes, now that DuckDB has them."""
        self.on_commit()
        self._logged = {}

    def _get_from_memory(self, key: str) -> bytes | None:
        return self.uncommitted.get(key) or self._logged.get(key) or self._cache.get(key)

    def _add_to_cache(self, key: str, data: bytes) -> None:
        if self._cached_bytes > _MAX_CACHE_BYTES:
            self._cache = {}
            self._cached_bytes = 0
        self._cache[key] = data
        self._cached_bytes += len(data)

    def _write_file(self, key: str, data: bytes) -> None:
        self._directory.mkdir(exist_ok=True)
        write_durably(self._directory / key, data)
        self._files.add(key)


def _iter_rows(changes: BlobChanges) -> Iterator[tuple[str, bytes]]:
    for key, data in changes.items():
        if data is not None:
            yield from ((key, data[start : start + _ROW_BYTES]) for start in range(0, len(data) or 1, _ROW_BYTES))
