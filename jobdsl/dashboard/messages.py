"""The base class and context of the front end's requests."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from jobdsl.api.session import Session
from jobdsl.dashboard.downloads import Downloads
from jobdsl.scheduling.records import Run

Text = Annotated[str, Meta(max_length=4096)]
Offset = Annotated[int, Meta(ge=0, le=2**53)]
Row = dict[str, Any]


@dataclass
class UiContext:
    """The session that handles requests, and the directory against which the forms resolve relative paths."""

    session: Session
    directory: Path = field(default_factory=Path.cwd)
    # Cache by job key: a version derived from the job's record, and the job's last ended runs at that version.
    ended_runs: dict[str, tuple[object, list[Run]]] = field(default_factory=dict)
    downloads: Downloads = field(default_factory=Downloads)


class UiMessage(Struct, tag=True, forbid_unknown_fields=True):
    """A query or an action. It is sent to the host as the session's user, with that user's permissions."""

    @abstractmethod
    def handle(self, context: UiContext) -> Any:
        """Execute the request in `context`, and return the JSON-serializable response."""


@contextlib.contextmanager
def capture_warnings(session: Session) -> Iterator[list[str]]:
    """Collect the warnings that `session` would print in the yielded list."""
    warnings: list[str] = []
    previous_listener = session.listener
    session.listener = warnings.append
    try:
        yield warnings
    finally:
        session.listener = previous_listener
