"""`Batch`, the unit of rows that an operator processes, and the resolution of its column names."""

from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jobdsl.compute.take import Gather, take_or_fill
from jobdsl.errors import Error, suggest_name
from jobdsl.syntax.nodes import Attribute, Name, Node
from jobdsl.values import CHAR, VOID, Column, Table, Vector
from jobdsl.values.groups import gather_column

HIDDEN_PREFIX = "\0"  # the name prefix of a plan's internal columns, which `*` excludes


class Schema(NamedTuple):
    """The column names of a batch. A slot is a column's index.

    `slots_by_name` maps the lower-case `name` and `table.name` to a slot. `visible_slots` is the expansion of `*`.
    """

    names: Sequence[str]
    visible_slots: Sequence[int]
    slots_by_name: dict[str, int]
    table: str


class Batch:
    """A table whose columns are materialized lazily, so that a filter or join copies only those that are read."""

    is_scalar = False  # whether its single row consists only of aggregates, in which case `exec` returns a scalar

    def __init__(
        self,
        schema: Schema,
        size: int,
        fetch: Callable[[int], Column],
        take_from_sources: Callable[[np.ndarray], Batch] | None = None,
    ) -> None:
        """Create a batch. `take_from_sources` selects rows without fetching the whole columns of this batch."""
        self.schema, self.size = schema, size
        self._fetch, self._take_from_sources = fetch, take_from_sources
        self._fetched: dict[int, Column] = {}

    @staticmethod
    def from_table(table: Table, name: str | None = None) -> Batch:
        """Return a snapshot of `table`. `name` overrides the table's name."""
        table = table.load()
        return Batch.from_columns(
            table.names, [column.copy() for column in table.columns], table.name if name is None else name
        )

    @staticmethod
    def from_columns(names: Sequence[str], columns: Sequence[Column], table: str = "") -> Batch:
        return Batch(_build_schema(names, table), len(columns[0]) if columns else 0, columns.__getitem__)

    @staticmethod
    def from_names(names: Sequence[str], table: str = "") -> Batch:
        """Return a batch with the columns `names`, of unknown types, and no rows."""
        return Batch(_build_schema(names, table), 0, lambda slot: Vector.full(VOID, 0))

    @staticmethod
    def from_row_count(size: int = 1) -> Batch:
        return Batch(_build_schema([], ""), size, [].__getitem__)

    def find_slot(self, node: Node) -> int | None:
        """Return the slot of the column that `node` names, or None if `node` is not a column reference."""
        if isinstance(node, Name):
            return self.schema.slots_by_name.get(node.name.lower())
        if isinstance(node, Attribute) and isinstance(node.target, Name):
            return self.schema.slots_by_name.get(f"{node.target.name}.{node.name}".lower())
        return None

    def get_slot(self, name: str) -> int:
        slot = self.schema.slots_by_name.get(name.lower())
        if slot is None:
            table = f"'{self.schema.table}' " if self.schema.table else ""
            raise Error(f"The table {table}has no column '{name}'.{suggest_name(name, self)}")
        return slot

    def list_column_names(self, table: str) -> list[str]:
        """Return the expansion of `table.*`, with the original column names even if a join has renamed them."""
        prefix = f"{table.lower()}."
        names = [
            self.schema.names[slot][len(prefix) - len(name) :]
            for name, slot in self.schema.slots_by_name.items()
            if name.startswith(prefix) and not name.startswith(prefix + HIDDEN_PREFIX)
        ]
        if not names:
            raise Error(f"The query reads no table named '{table}'.")
        return names

    def get_column(self, slot: int) -> Column:
        if slot not in self._fetched:
            self._fetched[slot] = self._fetch(slot)
        return self._fetched[slot]

    @property
    def columns(self) -> list[Column]:
        """All columns, including hidden ones."""
        return list(map(self.get_column, range(len(self.schema.names))))

    def materialize(self) -> Batch:
        """Return a batch with every column fetched, which releases the reference to the source batch."""
        return Batch(self.schema, self.size, self.columns.__getitem__)

    def get(self, name: str) -> Column | None:
        if name == "*":
            return Vector(CHAR, np.ones(self.size, np.int8))
        slot = self.schema.slots_by_name.get(name.lower())
        return None if slot is None else self.get_column(slot)

    def __iter__(self) -> Iterator[str]:
        return (self.schema.names[slot] for slot in self.schema.visible_slots)

    def to_table(self) -> Table:
        return Table(self, map(self.get_column, self.schema.visible_slots), self.schema.table)

    def as_table(self, name: str) -> Batch:
        """Return the visible columns as a batch whose table name is `name`."""
        return Batch(
            _build_schema(list(self), name), self.size, lambda slot: self.get_column(self.schema.visible_slots[slot])
        )

    def with_column(self, name: str, column: Column, table: str = "") -> Batch:
        return self.concat_columns(Batch.from_columns([name], [column], table))

    def select_columns(self, schema: Schema, slots: Sequence[int]) -> Batch:
        """Return the columns `slots`, under the names in `schema`."""
        return Batch(
            schema,
            self.size,
            lambda slot: self.get_column(slots[slot]),
            lambda rows: self.take(rows).select_columns(schema, slots),
        )

    def drop_columns(self, *names: str) -> Batch:
        """Return the batch without the hidden columns `names`."""
        old_schema = self.schema
        retained_slots = [slot for slot, name in enumerate(old_schema.names) if name not in names]
        new_slots = {slot: new_slot for new_slot, slot in enumerate(retained_slots)}
        slots_by_name = {name: new_slots[slot] for name, slot in old_schema.slots_by_name.items() if slot in new_slots}
        schema = Schema(
            [old_schema.names[slot] for slot in retained_slots],
            [new_slots[slot] for slot in old_schema.visible_slots],
            slots_by_name,
            old_schema.table,
        )
        return self.select_columns(schema, retained_slots)

    def map_columns(self, transform: Callable[[Column], Column], size: int) -> Batch:
        return Batch(self.schema, size, lambda slot: transform(self.get_column(slot)))

    def slice(self, start: int, stop: int | None = None) -> Batch:
        rows = range(self.size)[start:stop]
        return self.map_columns(lambda column: column.slice(rows.start, rows.stop), len(rows))

    def take(self, rows: np.ndarray | None) -> Batch:
        """Return the rows at the indices `rows`, or all rows if it is None. Index -1 selects a row of nulls."""
        return self if rows is None else _Selection(self, rows)

    def select_rows(self, rows: np.ndarray) -> Batch:
        """Return the rows at the indices `rows`, which must be valid and strictly ascending."""
        return self if len(rows) == self.size else self.take(rows)

    def hide_columns(self, slots: Collection[int | None]) -> Batch:
        """Return a batch whose columns `slots` are excluded from `*` but can still be referenced by name."""
        visible_slots = [slot for slot in self.schema.visible_slots if slot not in slots]
        return Batch(self.schema._replace(visible_slots=visible_slots), self.size, self.get_column, self.take)

    def concat_columns(self, right: Batch) -> Batch:
        """Return this batch's columns followed by those of `right`, which must have the same row count.

        An unqualified name resolves to the left column. A conflicting column `px` of table `b` is renamed `b_px`.
        """
        left = self.schema
        offset = len(left.names)
        names = [*left.names, *right.schema.names]
        visible_slots = list(left.visible_slots)
        slots_by_name = {name: slot + offset for name, slot in right.schema.slots_by_name.items()} | left.slots_by_name
        used_names = {names[slot].lower() for slot in visible_slots}
        for slot in right.schema.visible_slots:
            name = names[offset + slot]
            while name.lower() in used_names:
                name = f"{right.schema.table or 'right'}_{name}"
            names[offset + slot] = name
            used_names.add(name.lower())
            slots_by_name[name.lower()] = offset + slot
            visible_slots.append(offset + slot)

        def fetch(slot: int) -> Column:
            return self.get_column(slot) if slot < offset else right.get_column(slot - offset)

        schema = Schema(names, visible_slots, slots_by_name, left.table)
        return Batch(schema, self.size, fetch, lambda rows: self.take(rows).concat_columns(right.take(rows)))


class _Selection(Batch):
    """A lazy row selection. Successive filters compose their indices, so each column is copied at most once."""

    def __init__(self, source: Batch, rows: np.ndarray) -> None:
        gather = Gather(rows, source.size)
        bypasses: list[Batch] = []  # at most one, created on first use

        def fetch(slot: int) -> Column:
            if source._take_from_sources is None or slot in source._fetched or 2 * len(rows) > source.size:
                return gather_column(source.get_column(slot), gather)
            if not bypasses:
                bypasses.append(source._take_from_sources(rows))
            return bypasses[0].get_column(slot)

        super().__init__(source.schema, len(rows), fetch, lambda subset: source.take(take_or_fill(rows, subset, -1)))
        self._source, self._rows = source, rows

    def slice(self, start: int, stop: int | None = None) -> Batch:
        return self._source.take(self._rows[start:stop])

    def select_rows(self, rows: np.ndarray) -> Batch:
        return self if len(rows) == self.size else self._source.take(self._rows.take(rows))


def _build_schema(names: Sequence[str], table: str) -> Schema:
    slots_by_name = {name.lower(): slot for slot, name in enumerate(names)}
    if table:
        slots_by_name = {f"{table.lower()}.{name}": slot for name, slot in slots_by_name.items()} | slots_by_name
    return Schema(
        names, [slot for slot, name in enumerate(names) if not name.startswith(HIDDEN_PREFIX)], slots_by_name, table
    )
