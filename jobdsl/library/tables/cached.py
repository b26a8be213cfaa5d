"""Tables whose rows a function computes again when they have expired."""

import threading

from jobdsl.errors import Error
from jobdsl.values import Function, LazyTable, Table
from jobdsl.values.arguments import as_table, require_at_least
from jobdsl.values.context import get_context
from jobdsl.values.registry import builtin


class CachedTable(LazyTable):
    """The result of `update_function`, which is called on the first read after `retention_seconds` have passed."""

    def __init__(self, update_function: Function, retention_seconds: int) -> None:
        super().__init__("cachedTable")
        self._update_function = update_function
        self._retention_seconds = retention_seconds
        self._rows = Table([], [])
        self._expires_at = float("-inf")
        self._lock = threading.RLock()

    def load(self) -> Table:
        clock = get_context().clock
        with self._lock:
            if clock().timestamp() >= self._expires_at:
                self._rows = as_table(self._update_function(), "The result of updateFunc").load().copy()
                self._expires_at = clock().timestamp() + self._retention_seconds
            return self._rows.copy()


@builtin
def cached_table(update_func: Function, retention_seconds: int) -> Table:
    """Return a read-only table of the rows that updateFunc returns. A read after retentionSeconds calls it again."""
    if update_func.arity:
        raise Error(f"updateFunc must take no arguments, but requires {update_func.arity}.")
    return CachedTable(update_func, require_at_least(1, retention_seconds, "retentionSeconds"))
