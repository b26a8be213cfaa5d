"""Tables: ordered columns with case-insensitive names."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from jobdsl.errors import Error, suggest_name
from jobdsl.values import casts
from jobdsl.values.base import Column, Container
from jobdsl.values.column_matching import match_columns
from jobdsl.values.factorize import get_comparable_data
from jobdsl.values.mappings import Dictionary
from jobdsl.values.sequences import Tuple, make_null_column
from jobdsl.values.types import DICTIONARY, FORMS, Type
from jobdsl.values.vectors import Vector

Key = tuple[object, ...]  # a row's values in the key columns


class Table(Container):
    """A table in memory. With `keys`, appending a row replaces the row that has the same key."""

    type = DICTIONARY
    form = FORMS["TABLE"]
    name = ""
    keys: tuple[str, ...] = ()
    time_column = ""  # if set, a row replaces one with the same key only if its time is not earlier
    _key_rows: dict[Key, int] | None = None

    def __init__(
        self, names: Iterable[str], columns: Iterable[Column], name: str = "", keys: Sequence[str] = ()
    ) -> None:
        self._names = list(names)
        self._columns = [column.copy() for column in columns]
        self.name = name
        self.keys = tuple(keys)
        if len(self._names) != len(self._columns):
            raise Error(f"There are {len(self._names)} column names for {len(self._columns)} columns.")
        lowercase = [name.lower() for name in self._names]
        if len(set(lowercase)) < len(lowercase):
            duplicate = next(name for name in self._names if lowercase.count(name.lower()) > 1)
            raise Error(f"The column name '{duplicate}' is used twice.")
        if len(set(map(len, self._columns))) > 1:
            sizes = ", ".join(f"{name} has {len(c)}" for name, c in zip(self._names, self._columns, strict=True))
            raise Error(f"The columns of a table must have the same length, but {sizes}.")

    @staticmethod
    def from_columns(columns: Mapping[str, Column], name: str = "") -> Table:
        return Table(columns, columns.values(), name)

    @property
    def type_name(self) -> str:
        return "KEYED TABLE" if self.keys else "IN-MEMORY TABLE"

    @property
    def names(self) -> list[str]:
        return self._names

    @property
    def columns(self) -> list[Column]:
        return self._columns

    @property
    def types(self) -> list[Type]:
        return [column.type for column in self.columns]

    def __len__(self) -> int:
        columns = self.columns
        return len(columns[0]) if columns else 0

    def load(self) -> Table:
        """Return the current rows as an in-memory table."""
        return self

    def find_column_index(self, name: str) -> int | None:
        names = self.names
        if name in names:
            return names.index(name)
        lowercase = name.lower()
        return next((position for position, column_name in enumerate(names) if column_name.lower() == lowercase), None)

    def get_column_index(self, name: str) -> int:
        position = self.find_column_index(name)
        if position is None:
            raise Error(f"The table has no column '{name}'.{suggest_name(name, self.names)}")
        return position

    def get_column(self, name: str) -> Column:
        return self.columns[self.get_column_index(name)]

    def get_vector(self, name: str) -> Vector:
        """Return the column `name`, or raise `Error` if it is not a typed vector."""
        column = self.get_column(name)
        if not isinstance(column, Vector):
            raise Error(f"The column '{name}' must hold scalars of one type, but is of type {column.type}.")
        return column

    def get_row(self, position: int) -> Dictionary:
        return Dictionary.from_fields(
            {name: c.item(position) for name, c in zip(self.names, self.columns, strict=True)}
        )

    def select(self, names: Iterable[str]) -> Table:
        table = self.load()
        positions = [table.get_column_index(name) for name in names]
        return Table([table.names[i] for i in positions], [table.columns[i] for i in positions], self.name)

    def with_columns(self, columns: Iterable[Column]) -> Table:
        """Return a table of `columns` with the same column names."""
        return Table(self.names, columns, self.name)

    def take(self, positions: np.ndarray) -> Table:
        return self.with_columns(column.take(positions) for column in self.columns)

    def filter(self, mask: np.ndarray) -> Table:
        return self.take(np.flatnonzero(mask))

    def slice(self, start: int, stop: int) -> Table:
        return self.with_columns(column.slice(start, stop) for column in self.columns)

    def copy(self) -> Table:
        result = Table(self._names, self._columns, self.name, self.keys)
        result.time_column = self.time_column
        return result

    def replace_contents(self, other: Table) -> None:
        """Replace the names and columns with those of `other`. Raise `Error` if it lacks a key column."""
        other = other.load()
        if missing := [key for key in self.keys if other.find_column_index(key) is None]:
            raise Error(f"The key column '{missing[0]}' cannot be removed or renamed.")
        self._names, self._columns = list(other.names), [column.copy() for column in other.columns]
        self._key_rows = None

    def set_column(self, name: str, column: Column) -> None:
        """Replace the column `name` with `column`, or append it if there is none."""
        table = self.load()
        names, columns = list(table.names), list(table.columns)
        position = table.find_column_index(name)
        if position is None:
            names.append(name)
            columns.append(column)
        else:
            columns[position] = column
        self.replace_contents(Table(names, columns))

    def append(self, rows: Table) -> int:
        """Append `rows`, matching columns as `align` does. Return the increase in the row count."""
        incoming = self.convert_columns(self.align(rows).columns)
        old_row_count = len(self)
        if self.keys:
            incoming = self._replace_existing_rows(incoming)
        for column, new in zip(self._columns, incoming, strict=True):
            if isinstance(column, Tuple):
                column.items.extend(new.copy())
            elif old_row_count:
                column.append(new)
        if not old_row_count:
            self._columns = [new.copy() for new in incoming]
        return len(self) - old_row_count

    def align(self, rows: Table) -> Table:
        """Return `rows` with this table's column names and order, by the rule of `match_columns`."""
        names = self.names
        if rows.names == names:
            return rows.load()
        columns = rows.columns
        return Table(names, [columns[index] for index in match_columns(names, rows.names)])

    def convert_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Convert `columns` to this table's types, so that a conversion error is raised before any modification."""
        names = self.names
        if len(columns) != len(names):
            raise Error(f"The table has {len(names)} columns, but the new rows have {len(columns)}.")
        targets = zip(names, columns, self.types, strict=True)
        return [
            make_null_column(type, len(column))
            if is_untyped(column, type)
            else casts.convert_column(name, column, type).copy()
            for name, column, type in targets
        ]

    def _replace_existing_rows(self, incoming: list[Column]) -> list[Column]:
        """Overwrite the rows whose keys are in `incoming`, and return the incoming rows with new keys."""
        if self._key_rows is None:
            self._key_rows = {key: row for row, key in enumerate(self._iterate_keys(self._columns))}
        key_rows = self._key_rows
        size = len(self)
        latest = {key: source for source, key in enumerate(self._iterate_keys(incoming))}
        replaced: dict[int, int] = {}
        added: list[int] = []
        if self.time_column:
            latest = self._find_latest_rows(incoming, key_rows)
        for key, source in latest.items():
            if key in key_rows:
                replaced[key_rows[key]] = source
            else:
                key_rows[key] = size + len(added)
                added.append(source)
        if replaced:
            targets, sources = np.array(list(replaced)), np.array(list(replaced.values()))
            for column, new in zip(self._columns, incoming, strict=True):
                column.put(targets, new.take(sources))
        return [new.take(np.array(added, np.intp)) for new in incoming]

    def _find_latest_rows(self, incoming: list[Column], key_rows: Mapping[Key, int]) -> dict[Key, int]:
        """Map each key in `incoming` to its latest row there, omitting keys for which the table has a later row."""
        position = self.get_column_index(self.time_column)
        old, new = (casts.as_vector(columns[position]).data for columns in (self._columns, incoming))
        latest: dict[Key, int] = {}
        for source, key in enumerate(self._iterate_keys(incoming)):
            if key not in latest or new[source] >= new[latest[key]]:
                latest[key] = source
        return {
            key: source for key, source in latest.items() if key not in key_rows or new[source] >= old[key_rows[key]]
        }

    def _iterate_keys(self, columns: list[Column]) -> Iterable[Key]:
        vectors = [casts.as_vector(columns[self.get_column_index(key)]) for key in self.keys]
        return zip(*(get_comparable_data(vector).tolist() for vector in vectors), strict=True)


def is_untyped(column: Column, target_type: Type) -> bool:
    """Return whether `column` is text and `target_type` is not, but only nulls would have to be converted.

    A file's column that has no values loads as text.
    """
    return column.type.is_text and not target_type.is_text and bool(column.get_null_mask().all())


class LazyTable(Table):
    """A table whose rows are stored elsewhere and read on demand. All references to it share the same rows."""

    def __init__(self, name: str = "") -> None:
        self.name = name

    @abstractmethod
    def load(self) -> Table: ...

    @property
    def names(self) -> list[str]:
        return self.load().names

    @property
    def columns(self) -> list[Column]:
        return self.load().columns

    def copy(self) -> Table:
        return self

    def append(self, rows: Table) -> int:
        raise Error(f"Rows cannot be appended to the table '{self.name}'.")

    def replace_contents(self, other: Table) -> None:
        raise Error(
            f"The contents of the table '{self.name}' cannot be replaced in place. Select it into memory first."
        )
