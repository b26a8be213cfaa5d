"""Type guards for stored tables. The storage package is slow to import, so it is loaded only for a lazy table."""

from typing import TYPE_CHECKING, TypeGuard

from jobdsl.lazy import import_lazily
from jobdsl.values import LazyTable, Table

if TYPE_CHECKING:
    from jobdsl.storage.tables import database, table
else:
    database = import_lazily("jobdsl.storage.tables.database")
    table = import_lazily("jobdsl.storage.tables.table")


def is_stored(x: Table) -> TypeGuard[table.StoredTable]:
    """Return whether `x` is a shared table or a database table."""
    return isinstance(x, LazyTable) and isinstance(x, table.StoredTable)


def is_in_database(x: Table) -> TypeGuard[database.DatabaseTable]:
    """Return whether `x` is a database table."""
    return isinstance(x, LazyTable) and isinstance(x, database.DatabaseTable)
