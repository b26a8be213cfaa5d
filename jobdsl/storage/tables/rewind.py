"""Returns a copy of a stored table to an earlier version, by deleting its later history."""

from jobdsl.storage.tables.database import DFS, resolve_database_directory
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.table import StoredTable, get_ordered_table


def rewind_table(data: str, label: str, created: int, version: int) -> bool:
    """Make `version` the latest of the dfs:// or shared table `label`, in the copy `data` of the data directory.

    Return False if the table that was `created` at that time has been dropped. Raise `Error` if `version` was vacuumed.
    """
    database, _, name = label.rpartition("/")
    if database.startswith(DFS):
        parent = resolve_database_directory(database, data)
    else:
        parent = StorageDirectory.from_location(data) / ".shared"
    table = get_ordered_table(parent, name, label, StoredTable.retention_days)
    if not table.exists() or created not in (0, table.get_snapshot().created):
        return False
    table.delete_versions_after(version)
    return True
