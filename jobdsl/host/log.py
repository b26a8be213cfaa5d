"""The host's log, `host.log` in the home: failovers, and errors with their tracebacks."""

import contextlib
import logging
import logging.handlers
import threading
from collections.abc import Iterator

from jobdsl.home import Home

FORMATTER = logging.Formatter("%(asctime)s [%(process)d] %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S%z")
_MAX_FILE_BYTES = 2**20
_BACKUP_COUNT = 3


class _SilentFileHandler(logging.handlers.RotatingFileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        """Ignore the failure to write `record`. On a full disk, the default would print into the running cell."""


@contextlib.contextmanager
def log_to_home(home: Home) -> Iterator[None]:
    """Redirect this thread's `jobdsl` log records to the log file of `home`, bypassing the program's handlers.

    Only the holder of the home's lock may call this, because it rotates the file.
    """
    handler = _SilentFileHandler(
        home.log_file, maxBytes=_MAX_FILE_BYTES, backupCount=_BACKUP_COUNT, encoding="utf-8", delay=True
    )
    handler.setFormatter(FORMATTER)
    thread_id = threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id)
    logger = logging.getLogger("jobdsl")
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        with contextlib.suppress(OSError):
            handler.close()
