"""A directory on a local disk or in an S3 bucket."""

import contextlib
import hashlib
import os
import shutil
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jobdsl.errors import Error
from jobdsl.home import UNSHARED_DATA_PREFIX
from jobdsl.lazy import import_lazily

if TYPE_CHECKING:
    import filelock
    from pyarrow import fs
else:
    filelock = import_lazily("filelock")
    fs = import_lazily("pyarrow.fs")

S3 = "s3://"
_TRUE_VALUES = ("true", "1", "on", "yes", "y")


@cache
def _get_s3_filesystem(cache_key: tuple[object, ...]) -> Any:
    """Return an S3 file system, cached for its connections. `cache_key` changes on a fork or new credentials."""
    endpoint = os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and endpoint.startswith("http:") and os.environ.get("AWS_ALLOW_HTTP", "").lower() not in _TRUE_VALUES:
        raise Error(f"The S3 store at {endpoint} has no TLS. Set AWS_ALLOW_HTTP=true if that is intended.")
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return fs.S3FileSystem(region=region, endpoint_override=endpoint)


@dataclass(frozen=True)
class StorageDirectory:
    """A local or S3 directory. `path` is absolute, or starts with the name of the bucket."""

    path: str
    is_local: bool

    @classmethod
    def from_location(cls, location: str) -> StorageDirectory:
        """Return the directory for `location`, a local path or an s3:// URL. Raise `Error` for any other."""
        if location.startswith(S3):
            path = location.removeprefix(S3).rstrip("/")
            if not all(path.split("/")):
                raise Error(f"'{location}' is not an address of the form s3://bucket/prefix.")
            return cls(path, is_local=False)
        if location.startswith(UNSHARED_DATA_PREFIX):
            raise Error(
                f"This Dask worker cannot see the stored tables in {location.removeprefix(UNSHARED_DATA_PREFIX)}. "
                "Set `data` to a shared directory or an s3:// address, or set the job option local."
            )
        if "://" in location:
            raise Error(f"Tables are stored in a directory or under an s3:// address, not at '{location}'.")
        return cls(str(Path(location).expanduser().absolute()), is_local=True)

    def __truediv__(self, name: str) -> StorageDirectory:
        return StorageDirectory(f"{self.path}/{name}", self.is_local)

    def __str__(self) -> str:
        return self.path if self.is_local else S3 + self.path

    @property
    def uri(self) -> str:
        """The URI that deltalake accepts."""
        return Path(self.path).as_uri() if self.is_local else S3 + self.path

    @property
    def filesystem(self) -> Any:
        """The Arrow file system that contains the directory."""
        if self.is_local:
            return fs.LocalFileSystem()
        return _get_s3_filesystem((os.getpid(), *(item for item in os.environ.items() if item[0].startswith("AWS_"))))

    def get_file_info(self, name: str) -> Any:
        """Return the type, size and modification time of the file `name`, which need not exist."""
        return self.filesystem.get_file_info(f"{self.path}/{name}")

    def get_fingerprint(self, name: str) -> object:
        """Return a value that changes when the file `name` is rewritten, or None if it is missing.

        In a bucket the content is hashed, because its modification times are too coarse.
        """
        with contextlib.suppress(FileNotFoundError):
            if not self.is_local:
                return hashlib.blake2b(self.read(name)).digest()
            status = Path(self.path, name).stat()
            return status.st_mtime_ns, status.st_size
        return None

    def has(self, name: str) -> bool:
        """Return whether the file or subdirectory `name` exists."""
        return (
            Path(self.path, name).exists() if self.is_local else self.get_file_info(name).type != fs.FileType.NotFound
        )

    def list_entries(self, only_directories: bool = False) -> list[str]:
        """Return the sorted names that do not start with a dot. With `only_directories`, omit files."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path)) if self.has("") else []
        names = (entry.base_name for entry in entries if entry.type == fs.FileType.Directory or not only_directories)
        return sorted(name for name in names if not name.startswith("."))

    def list_subdirectories(self) -> list[str]:
        """Return the sorted names of the subdirectories that do not start with a dot."""
        return self.list_entries(only_directories=True)

    def list_modification_times(self) -> dict[str, int]:
        """Return the modification time of each file in the directory, in nanoseconds since 1970."""
        entries = self.filesystem.get_file_info(fs.FileSelector(self.path))
        return {entry.base_name: entry.mtime_ns for entry in entries if entry.is_file}

    def read(self, name: str) -> bytes:
        """Return the content of the small file `name`."""
        with self.filesystem.open_input_stream(f"{self.path}/{name}", compression=None) as stream:
            return stream.read()

    def write(self, name: str, content: bytes) -> None:
        """Replace the small file `name` by `content` atomically."""
        temp_name = f".{uuid.uuid4().hex}" if self.is_local else name
        self.create()
        with self.filesystem.open_output_stream(f"{self.path}/{temp_name}", compression=None) as stream:
            stream.write(content)
        if self.is_local:
            self.sync(temp_name)
            Path(self.path, temp_name).replace(Path(self.path, name))

    def sync(self, name: str = ".") -> None:
        """Flush the file `name`, or by default the directory entry list, to disk."""
        if self.is_local:
            descriptor = os.open(Path(self.path, name), os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def create(self) -> None:
        """Create the directory if it is missing. In a bucket, this does nothing."""
        if self.is_local:
            Path(self.path).mkdir(parents=True, exist_ok=True)

    def delete_file(self, name: str) -> None:
        """Delete the file `name`, which must exist."""
        self.filesystem.delete_file(f"{self.path}/{name}")

    def rename(self, name: str) -> None:
        """Rename this local directory to `name` within its parent."""
        path = Path(self.path)
        path.rename(path.with_name(name))

    def delete(self) -> None:
        """Delete the directory recursively."""
        if self.is_local:  # renamed first, so that a kill cannot leave a partial table under its name
            path = Path(self.path)
            shutil.rmtree(path.rename(path.with_name(f".dropped-{uuid.uuid4().hex}")))
        else:
            self.filesystem.delete_dir_contents(self.path, missing_dir_ok=True)

    @contextlib.contextmanager
    def lock(self, name: str) -> Iterator[None]:
        """Exclude other writers of `name` in this directory. A bucket has no locks, so commits there retry instead."""
        if not self.is_local:
            yield
            return
        digest = hashlib.sha256(name.encode()).hexdigest()[:16]
        lock = filelock.FileLock(Path(self.path, ".locks", digest), is_singleton=True)
        if lock.is_locked:
            raise Error(f"'{name}' cannot be written from inside a statement that is writing it.")
        with lock.acquire(poll_interval=0.005):
            yield
