"""Databases. A database is a directory of tables with one partition scheme."""

import contextlib
import functools
import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any, NamedTuple

from jobdsl.errors import Error, suggest_name
from jobdsl.home import check_sandbox
from jobdsl.lazy import import_lazily
from jobdsl.storage.files.paths import translate_os_errors
from jobdsl.storage.tables.filesystem import StorageDirectory
from jobdsl.storage.tables.partitions import Level, format_partition_path
from jobdsl.storage.tables.table import StoredTable, TableDefinition, conversion
from jobdsl.values import (
    STRING,
    Column,
    Handle,
    Table,
    Tuple,
    Type,
    Value,
    Vector,
    codec,
    make_null_column,
    pack_column,
)
from jobdsl.values.context import get_context
from jobdsl.values.types import PARTITION_KINDS

if TYPE_CHECKING:
    import pyarrow as pa

    from jobdsl.storage.tables.transactions import Snapshot, Transaction
else:
    pa = import_lazily("pyarrow")

DFS = "dfs://"
_SETTINGS_FILE = "database.json"
_DATABASE_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)*")
_TABLE_NAME = re.compile(r"[^\W\d_]\w{0,79}")
_MAX_NAME_BYTES = 200
# As in DolphinDB, retention ignores partitions that expired longer ago than this.
_RETENTION_WINDOW = timedelta(days=10)


class Retention(NamedTuple):
    """How many hours partitions are retained, and the index of the level that determines their age."""

    hours: int
    level: int


def validate_table_name(name: str) -> str:
    """Return `name`. Raise `Error` if it is not a valid table name."""
    if not is_table_name(name):
        raise Error(f"'{name}' cannot name a table: use up to 80 letters, digits and underscores, with a letter first.")
    return name


def is_table_name(name: str) -> bool:
    """Return whether `name` is valid for a table, and so for the table's directory."""
    return _TABLE_NAME.fullmatch(name) is not None


def list_database_names() -> list[str]:
    """Return the dfs:// names of all databases."""
    root = StorageDirectory.from_location(get_context().data)
    with translate_os_errors(root):
        return [
            DFS + name.replace("+", "/") for name in root.list_subdirectories() if (root / name).has(_SETTINGS_FILE)
        ]


def resolve_database_directory(directory: str, root: str) -> StorageDirectory:
    """Return the storage of the database `directory`: under `root` for a dfs:// name, and otherwise that path."""
    if not directory.startswith(DFS):
        if "://" in directory or not directory:
            raise Error(f"'{directory}' is not a database. Expected a dfs:// name or a directory.")
        return StorageDirectory.from_location(directory)
    name = directory.removeprefix(DFS).rstrip("/")
    if not _DATABASE_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
        raise Error(f"'{directory}' cannot name a database: use letters, digits, _, - and ., as in dfs://market.")
    return StorageDirectory.from_location(root) / name.replace(
        "/", "+"
    )  # a nested name must not resolve inside another database


class Database(Handle):
    """A database handle. With an empty `directory` it is in memory, and can be a level of a COMPO scheme."""

    type_name = "HANDLE"

    def __init__(self, directory: str, levels: Sequence[Level] = (), engine: str = "OLAP", root: str = "") -> None:
        self.directory = directory
        self.levels = list(levels)
        self.engine = engine
        self.retention: Retention | None = None
        self._root = root or get_context().data
        if directory:
            check_sandbox(get_context().home)

    @functools.cached_property
    def storage_directory(self) -> StorageDirectory:
        """The directory in which the database is stored."""
        return resolve_database_directory(self.directory, self._root)

    def to_string(self) -> str:
        return f"DB[{self.directory}]"

    @classmethod
    def open(cls, directory: str, root: str = "") -> Database:
        """Open the existing database `directory` under `root`, a backup directory or by default the data directory."""
        database = cls(directory, root=root)
        if not database.exists():
            raise Error(f"The database {directory} does not exist.{suggest_name(directory, list_database_names())}")
        return database.refresh()

    def refresh(self) -> Database:
        """Reload the stored settings, since another process may have extended the scheme, and return `self`."""
        with translate_os_errors(self.storage_directory):
            settings = json.loads(self.storage_directory.read(_SETTINGS_FILE))
        self.levels = [Level(**level) for level in settings["levels"]]
        self.engine = settings["engine"]
        self.retention = Retention(*settings["retention"]) if settings.get("retention") else None
        return self

    def exists(self) -> bool:
        """Return whether the database has been created."""
        with translate_os_errors(self.storage_directory):
            return self.storage_directory.has(_SETTINGS_FILE)

    def create(self, any_scheme: bool = False) -> Database:
        """Create the database if it is missing, and return a handle with its stored settings.

        Unless `any_scheme` is set, raise `Error` if the stored scheme neither equals nor extends this one.
        """
        with self._lock_settings():
            if not self.exists():
                self._save_settings()
        existing = self.open(self.directory, self._root)
        is_same = len(existing.levels) == len(self.levels) and all(
            stored_level.normalize() == level.normalize() or stored_level.extends(level)
            for stored_level, level in zip(existing.levels, self.levels, strict=True)
        )
        if not (is_same or any_scheme):
            raise Error(f"The database {self.directory} exists with another partition scheme.")
        return existing

    def set_level(self, index: int, level: Level) -> None:
        """Replace the level at `index` by the extended `level`.

        The tables are updated before the database, so that an interrupted call can be repeated.
        """
        with self._lock_settings():
            stored_level = self.refresh().levels[index]
            if level.kind == "RANGE" and not level.extends(stored_level):
                raise Error(f"The scheme of {self.directory} was changed by another job during this operation.")
            for table in map(self.open_table, self.list_table_names()):
                levels = (definition := table.definition).levels
                if index < len(levels) and level.extends(levels[index]):
                    extended = replace(definition, levels=[*levels[:index], level.normalize(), *levels[index + 1 :]])
                    table.store.set_definition(extended.to_json())
            self.levels[index] = level
            self._save_settings()

    def set_retention(self, retention: Retention) -> None:
        """Store `retention`, and apply it to every table immediately."""
        with self._lock_settings():
            self.refresh().retention = retention
            self._save_settings()
        for name in self.list_table_names():
            self.open_table(name).run_transaction(lambda transaction: None)

    @contextlib.contextmanager
    def _lock_settings(self) -> Iterator[None]:
        with (
            get_context().uninterruptible(),
            translate_os_errors(self.storage_directory),
            self.storage_directory.lock(_SETTINGS_FILE),
        ):
            yield

    def _save_settings(self) -> None:
        settings: dict[str, Any] = {"levels": [asdict(level) for level in self.levels], "engine": self.engine}
        if self.retention:
            settings["retention"] = self.retention
        self.storage_directory.write(_SETTINGS_FILE, json.dumps(settings).encode())

    def rename_table(self, name: str, new_name: str) -> None:
        """Rename the table `name` to `new_name` atomically. Raise `Error` in a bucket, or if `new_name` exists."""
        table = self.open_table(name)
        if not self.storage_directory.is_local:
            raise Error("A table in a bucket cannot be renamed atomically. Use backupTable and restoreTable.")
        with (
            table.record_removal(),
            translate_os_errors(self.storage_directory),
            self.storage_directory.lock(name),
        ):
            if self.storage_directory.has(validate_table_name(new_name)):
                raise Error(f"{self.directory} already has a table '{new_name}'.")
            table.store.directory.rename(new_name)

    def drop(self) -> None:
        """Delete the database and its tables."""
        with get_context().uninterruptible(), translate_os_errors(self.storage_directory):
            for name in self.list_table_names():
                self.open_table(name).drop()
            if self.directory.startswith(DFS):
                self.storage_directory.delete()
            else:  # the directory may contain the user's other files
                self.storage_directory.delete_file(_SETTINGS_FILE)

    def list_table_names(self) -> list[str]:
        """Return the sorted names of the database's tables."""
        with translate_os_errors(self.storage_directory):
            return [name for name in self.storage_directory.list_subdirectories() if self.has_table(name)]

    def has_table(self, name: str) -> bool:
        """Return whether the table `name` exists."""
        return is_table_name(name) and DatabaseTable(self, name).store.exists()

    def open_table(self, name: str) -> DatabaseTable:
        """Return the table `name`. Raise `Error` if it does not exist."""
        if not self.has_table(validate_table_name(name)):
            raise Error(f"{self.directory} has no table '{name}'.{suggest_name(name, self.list_table_names())}")
        return DatabaseTable(self, name)

    def create_table(
        self, model: Table, name: str, definition: TableDefinition, may_exist: bool = False
    ) -> DatabaseTable:
        """Create the empty table `name` with the columns of `model`. If it exists, return it only with `may_exist`."""
        if not self.exists():
            raise Error(f"The database {self.directory} does not exist.")
        table = DatabaseTable(self, validate_table_name(name))
        level_types = [pa.string() if level.has_text_keys else pa.int64() for level in definition.levels]
        with get_context().uninterruptible():
            is_new = table.store.create(
                conversion.build_delta_schema(model.names, model.types), level_types, definition.to_json()
            )
        if not (is_new or may_exist):
            raise Error(f"The table {table.label} already exists. Use loadTable to open it, or dropTable first.")
        return table

    def resolve_partition_columns(self, model: Table, requested: Sequence[str]) -> list[str]:
        """Validate the `requested` partition columns against the scheme, and return them in the letter case of
        `model`.
        """
        levels = self.partition_levels
        requested = [name for name in requested if name]
        if len(requested) != len(levels):
            raise Error(
                f"partitionColumns must have one name per level of the database's scheme ({len(levels)}), not "
                f"{len(requested)}."
            )
        names = []
        for level, name in zip(levels, requested, strict=True):
            if model.find_column_index(name) is None and (call := re.fullmatch(r"(\w+)\((.*)\)", name)):
                if call[1].upper() != level.type_name:
                    raise Error(f"Partitioning by a function, as in {name}, is not supported. Store it as a column.")
                name = call[2].strip()
            position = model.get_column_index(name)
            if not level.supports_type(model.types[position]):
                raise Error(f"The column '{name}' is {model.types[position]}, but the scheme is {level.type_name}.")
            names.append(model.names[position])
        return names

    @property
    def partition_levels(self) -> list[Level]:
        """The levels that have a partition column. A SEQ level has none: its rows keep their insertion order."""
        return [level.normalize() for level in self.levels if level.kind != "SEQ"]

    def describe(self) -> dict[str, Value]:
        """Return the entries of the script function `schema`."""
        tables = map(self.open_table, self.refresh().list_table_names()) if self.directory else ()
        levels = _add_stored_values(self.levels, [table for table in tables if table.follows_scheme])
        entries = {"databaseDir": self.directory, "engineType": self.engine, **_describe_levels(levels)}
        if self.retention:
            entries |= {"retentionHours": self.retention.hours, "retentionDimension": self.retention.level}
        return entries


def _add_stored_values(levels: Sequence[Level], tables: Sequence[StoredTable]) -> list[Level]:
    """Return `levels` with each VALUE scheme extended by the values that are stored in `tables`."""
    keys = [key for table in tables for key in table.list_partitions()]
    return [
        level.with_keys({key[index] for key in keys}) if level.kind == "VALUE" else level
        for index, level in enumerate(levels)
    ]


def _describe_levels(levels: Sequence[Level]) -> dict[str, Value]:
    if not levels:
        return {}
    schemes = [level.describe_scheme() for level in levels]
    return {
        "partitionSchema": schemes[0] if len(schemes) == 1 else Tuple(schemes),
        "partitionType": _to_scalar_or_vector([PARTITION_KINDS[level.kind] for level in levels]),
        "partitionTypeName": _to_scalar_or_vector([level.kind for level in levels]),
        "partitionColumnType": _to_scalar_or_vector([level.type.id for level in levels]),
    }


class DatabaseTable(StoredTable):
    """A table of a database."""

    def __init__(self, database: Database, name: str) -> None:
        super().__init__(database.storage_directory, name, f"{database.directory.rstrip('/')}/{name}")
        self.database = database

    @property
    def type_name(self) -> str:
        return "SEGMENTED DFS TABLE" if self.definition.levels else "DFS TABLE"

    @property
    def follows_scheme(self) -> bool:
        """Whether the table uses its database's scheme. A table created from Python may have a different one."""
        return self.definition.levels == [level.normalize() for level in self.database.levels] != []

    def run_transaction[Result](self, edit: Callable[[Transaction], Result]) -> Result:
        """Commit `edit`, and in the same commit drop the expired partitions that it does not write."""
        retention = self.database.refresh().retention if self.store.exists() else None
        if not (retention and self.follows_scheme):
            return super().run_transaction(edit)
        levels = self.definition.levels
        level = levels[retention.level]
        now = get_context().now()
        expired: list[str] = []

        def edit_and_expire(transaction: Transaction) -> Result:
            result = edit(transaction)
            expired.clear()
            for key, files in transaction.snapshot.partitions.items():
                end_seconds = level.get_upper_bound(key[retention.level]) * level.type.nanos / 1e9
                overdue_seconds = (now - datetime(1970, 1, 1)).total_seconds() - end_seconds - retention.hours * 3600
                if 0 <= overdue_seconds < _RETENTION_WINDOW.total_seconds() and transaction.get_files(key) is files:
                    transaction.replace(key, None)
                    expired.append(format_partition_path(levels, key))
            return result

        result = super().run_transaction(edit_and_expire)
        if expired:
            get_context().log(
                f"{self.label}: the retention policy deleted {len(expired)} partitions, up to {expired[-1]}."
            )
        return result

    def project_columns(self, names: Sequence[str], output_names: Sequence[str]) -> None:
        """Keep only the columns `names`, in that order, renamed to `output_names`. Every row is rewritten."""
        new_names = dict(zip(self.resolve_column_names(names), output_names, strict=True))
        for name in self.definition.fixed_columns:
            if new_names.get(name) != name:
                raise Error(
                    f"'{name}' is a partition, sort or key column of {self.label}, so it cannot be renamed or dropped."
                )
        model = Table(output_names, (make_null_column(self.types[self.get_column_index(name)]) for name in names))
        conversion.build_delta_schema(model.names, model.types)  # rejects reserved names
        self._rewrite_rows(lambda rows: conversion.rename_columns(rows, new_names))

    def set_column_type(self, name: str, type: Type) -> None:
        """Convert the column `name` to `type`, which must be lossless or a string type. Every row is rewritten."""
        (name,) = self.resolve_column_names([name])
        if name in self.definition.fixed_columns:
            raise Error(f"'{name}' is a partition, sort or key column of {self.label}, so its type cannot be changed.")
        self._rewrite_rows(lambda rows: conversion.convert_column_type(rows, name, type))

    def _rewrite_rows(self, change: Callable[[pa.Table], pa.Table]) -> None:
        original_schema = self.store.get_snapshot().schema

        def fill(latest: Snapshot, transaction: Transaction) -> None:
            if latest.schema != original_schema:
                raise Error(f"The columns of {self.label} were changed by another job during this operation.")
            for key, files in latest.partitions.items():
                for file_group in latest.split_file_groups([files]):
                    transaction.append(key, change(latest.read(file_group, original_schema.names)))

        self.rebuild(change(original_schema.empty_table()).schema, fill)

    def get_column(self, name: str) -> Column:
        return self.read([name]).columns[0]

    def describe(self) -> dict[str, Value]:
        """Return the entries of the script function `schema`, other than the columns."""
        definition = self.definition
        entries: dict[str, Value] = {
            "dbUrl": self.database.directory,
            "tableName": self.name,
            "engineType": self.database.engine,
            "keepDuplicates": definition.keep_duplicates,
            "partitionColumnIndex": _to_scalar_or_vector(
                [self.get_column_index(name) for name in definition.partition_columns] or [-1]
            ),
        }
        if self.comment:
            entries["tableComment"] = self.comment
        if definition.levels:
            scheme = self.database.refresh().levels
            entries |= _describe_levels(
                _add_stored_values(scheme if self.follows_scheme else definition.levels, [self])
            )
            entries["partitionColumnName"] = _to_scalar_or_vector(definition.partition_columns)
        if names := definition.sort_columns or definition.key_columns:
            entries["sortColumns" if definition.sort_columns else "primaryKey"] = Vector.from_items(STRING, names)
        return entries


def _to_scalar_or_vector(items: Sequence[Value]) -> Value:
    return items[0] if len(items) == 1 else pack_column(items)


def _dump_database(database: Database) -> Value:
    """Serialize a stored `database` as its name, and one in memory as its scheme."""
    return database.directory or Tuple([json.dumps([asdict(level) for level in database.levels])])


def _load_database(dumped: str | Tuple) -> Database:
    if isinstance(dumped, str):
        return Database.open(dumped)
    return Database("", [Level(**level) for level in json.loads(str(dumped.item(0)))])


codec.register("database", Database, _dump_database, _load_database)
codec.register(
    "stored table",
    DatabaseTable,
    lambda table: Tuple([table.database, table.name]),
    lambda parts: DatabaseTable(parts.item(0), validate_table_name(parts.item(1))),
)
