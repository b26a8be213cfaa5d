"""The environment of one script execution: paths, clock, output and connection."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from datetime import date, datetime, tzinfo
from functools import cached_property
from pathlib import Path
from typing import Any, TextIO
from zoneinfo import ZoneInfo

import numpy as np

from jobdsl.system_resources import count_usable_cores


def _print_escaped(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream)
    except UnicodeEncodeError:
        print(text.encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream)


@dataclass
class Context:
    """The settings and callbacks of one execution.

    `write` and `log` take one message without a trailing newline. `clock` returns a timezone-aware datetime.
    """

    home: Path = field(default_factory=Path.cwd)
    data: str = ""
    modules: list[Path] = field(default_factory=list)
    parallelism: int = field(default_factory=count_usable_cores)
    zone: str | tzinfo | None = None
    run_date: Callable[[], date] | None = None
    clock: Callable[[], datetime] = lambda: datetime.now().astimezone()
    write: Callable[[str], Any] = lambda text: _print_escaped(text, sys.stdout)
    log: Callable[[str], Any] = lambda text: _print_escaped(text, sys.stderr)
    uninterruptible: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    # Takes the fields of `scheduling.records.TableUse`. Reads are reported only with `records_reads`.
    record_table_access: Callable[..., Any] = lambda *fields: None
    records_reads: bool = False
    # Takes the path of a script module or file that is about to be loaded.
    record_module: Callable[[Path], Any] = lambda path: None
    # Displays a chart, passed as a MIME bundle. None if there is no frontend.
    show: Callable[[dict[str, Any]], Any] | None = None
    matched_rows: int = 0  # the row count of the latest insert, update or delete
    client_address: tuple[str, int] | None = None  # the IP address and port of a client of `jobdsl listen`
    interpreter: Any = None
    connect: Callable[[], Any] = lambda: None

    def __post_init__(self) -> None:
        self.home = Path(self.home)
        self.data = self.data or str(self.home / "data")
        self.modules = self.modules or [self.home / "modules"]

    @property
    def session(self) -> Any:
        """The session with the scheduler, or None. It may be opened on first access."""
        return self.connect()

    @property
    def tzinfo(self) -> tzinfo | None:
        """The configured timezone, or None for the system timezone."""
        return ZoneInfo(self.zone) if isinstance(self.zone, str) else self.zone

    @cached_property
    def random(self) -> np.random.Generator:
        return np.random.default_rng()

    def now(self) -> datetime:
        """Return the current time in `tzinfo` as a naive datetime, since script values have no timezone."""
        return self.clock().astimezone(self.tzinfo).replace(tzinfo=None)

    def today(self) -> date:
        return self.run_date() if self.run_date else self.now().date()

    @contextlib.contextmanager
    def activate(self) -> Iterator[Context]:
        """Make this the current context, and silence NumPy's warnings: in a script, overflow yields null."""
        token = _current.set(self)
        try:
            with np.errstate(all="ignore"):
                yield self
        finally:
            _current.reset(token)


_current: ContextVar[Context] = ContextVar("jobdsl_context")


def get_context() -> Context:
    """Return the context of the running script, or a default context if none is running."""
    return _current.get(None) or Context()
