"""The sources of the project modules that runs imported. Each is stored once, unmasked, in `sources/<hash>`."""

import contextlib
import os
from _blake2 import blake2b  # `hashlib` loads OpenSSL, which slows every fork.
from collections.abc import Container

from jobdsl.home import Home


def store_source(home: Home, source: bytes) -> str:
    """Store `source` unless `home` has it, and return its hash. On a full disk, only the hash is returned."""
    source_hash = blake2b(source, digest_size=16).hexdigest()
    path = home.module_sources / source_hash
    with contextlib.suppress(OSError):
        if load_source(home, source_hash) == source:
            # The modification time protects it from a purge until the run has ended.
            path.touch()
        else:
            home.module_sources.mkdir(exist_ok=True)
            (temp_path := path.with_suffix(f".{os.getpid()}")).write_bytes(source)
            temp_path.replace(path)
    return source_hash


def load_source(home: Home, source_hash: str) -> bytes | None:
    """Return the source with `source_hash`, or None if `home` does not have it."""
    try:
        return (home.module_sources / source_hash).read_bytes()
    except OSError:
        return None


def delete_unused_sources(home: Home, used_hashes: Container[str], before: float) -> None:
    """Delete the sources that are not in `used_hashes` and were last imported `before`, in seconds since 1970."""
    for path in home.module_sources.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if path.name not in used_hashes and path.stat().st_mtime < before:
                path.unlink()
