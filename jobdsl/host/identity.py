"""A home's identity, which distinguishes a copy from a home that was moved or restored."""

import contextlib
import secrets
from pathlib import Path

import msgspec

from jobdsl.errors import Error
from jobdsl.home import Home, write_durably

_FILE_NAME = "identity.json"
# The files that refer to the processes of the original home.
_PROCESS_FILE_PATTERNS = ("ledgers/*", "runtime/*.ledger", "runtime/cluster.*", "runtime/run.*")


class _Identity(msgspec.Struct):
    id: str
    # A URI, because a path need not be valid Unicode.
    location: str


def find_original(home: Home) -> Path | None:
    """Return the path of the home of which `home` is a copy, or None if it is not a copy."""
    identity = _read_identity(home.path)
    if identity is None or identity.location == home.path.as_uri():
        return None
    with contextlib.suppress(OSError, ValueError):
        path = Path.from_uri(identity.location)
        original = _read_identity(path)
        if original and original.id == identity.id and not path.samefile(home.path):
            return path
    return None


def is_recorded(home: Home) -> bool:
    """Return whether the identity of `home` has its current path."""
    identity = _read_identity(home.path)
    return identity is not None and identity.location == home.path.as_uri()


def record_identity(home: Home) -> None:
    """Store the current path of `home`, which is not a copy, and an ID if it has none.

    A failure is ignored, so that a home on a full disk still opens. The next host tries again.
    """
    if not is_recorded(home):
        identity = _read_identity(home.path)
        with contextlib.suppress(OSError):
            _write_identity(home, identity.id if identity else secrets.token_hex(16))


def adopt_copy(home: Home) -> Path | None:
    """Make `home` an independent home and return the original's path. Return None if it is not a copy."""
    if (original := find_original(home)) is None:
        return None
    try:
        for pattern in _PROCESS_FILE_PATTERNS:
            for path in home.path.glob(pattern):
                path.unlink(missing_ok=True)
        _write_identity(home, secrets.token_hex(16))
    except OSError as error:
        raise Error(f"Cannot adopt the copy {home.path}: {error.strerror}.") from error
    return original


def describe_copy(home: Home, original: Path) -> str:
    """Return the error message for work that is requested of `home`, a copy of `original`."""
    return (
        f"{home.path} is a copy of the home {original}, so it starts no run. "
        "To run its jobs too, adopt it with `jobdsl start` or `jobdsl serve`."
    )


def _read_identity(home_path: Path) -> _Identity | None:
    try:
        return msgspec.json.decode((home_path / _FILE_NAME).read_bytes(), type=_Identity)
    except OSError, msgspec.DecodeError:
        return None


def _write_identity(home: Home, home_id: str) -> None:
    write_durably(home.path / _FILE_NAME, msgspec.json.encode(_Identity(home_id, home.path.as_uri())))
