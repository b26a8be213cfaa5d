"""The nodes of a query plan. Each node's `layout` is an empty batch with the names of its output columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jobdsl.query.batches import HIDDEN_PREFIX, Batch
from jobdsl.query.projection import SelectItem
from jobdsl.query.scope import QueryScope
from jobdsl.storage.tables.partitions import Condition
from jobdsl.storage.tables.shared import SharedTable
from jobdsl.storage.tables.table import StoredTable
from jobdsl.syntax import nodes as n
from jobdsl.values import Pair, Value

ROW_NUMBER = f"{HIDDEN_PREFIX}row"


class Keys(NamedTuple):
    """Expressions that group or sort rows. If `are_rowwise`, each row's values depend on that row alone."""

    nodes: Sequence[n.Node] = ()
    are_rowwise: bool = True


@dataclass(eq=False)
class Plan:
    layout: Batch

    @property
    def inputs(self) -> Sequence[Plan]:
        return ()

    def walk(self) -> Iterator[Plan]:
        yield self
        for plan in self.inputs:
            yield from plan.walk()

    @property
    def reads_storage(self) -> bool:
        return any(isinstance(plan, Scan) and plan.is_stored for plan in self.walk())


@dataclass(eq=False)
class Scan(Plan):
    """The rows of `table` that satisfy `conditions`. Only the columns in `layout` are read from a stored table."""

    table: Any
    name: str
    conditions: list[n.Node] = field(default_factory=list)
    hints: list[Condition] = field(default_factory=list)  # used to prune partitions
    is_numbered: bool = False  # whether to add the column ROW_NUMBER, for update and delete

    @property
    def is_stored(self) -> bool:
        """Whether the table is read from storage. A shared table is not, as it is cached in memory."""
        return isinstance(self.table, StoredTable) and not isinstance(self.table, SharedTable)


class WindowSpec(NamedTuple):
    """The window of a window join, the items evaluated over it, and the scope of their metacode."""

    window: Pair | None
    items: Sequence[SelectItem]
    scope: QueryScope


@dataclass(eq=False)
class Join(Plan):
    """`kind` is inner, left, left semi, right, full, cross, prefix, asof, window or prevailing window."""

    kind: str
    left: Plan
    right: Plan
    left_keys: Sequence[n.Node] = ()
    right_keys: Sequence[n.Node] = ()
    conditions: Sequence[n.Node] = ()  # residual conditions on pairs with equal keys
    is_rowwise: bool = True  # whether keys and conditions depend on one row only
    hidden_keys: tuple[Sequence[n.Node], Sequence[n.Node]] = ((), ())  # each side's keys that `*` excludes
    filters: tuple[Value, Value] = (None, None)  # a boolean per row of each side
    window_spec: WindowSpec | None = None

    @property
    def inputs(self) -> Sequence[Plan]:
        return self.left, self.right

    @property
    def has_time_key(self) -> bool:
        """Whether the last key is a time that is matched by inequality."""
        return self.kind in ("asof", "window", "prevailing window")

    @property
    def can_stream_left(self) -> bool:
        """Whether each left row is joined independently of the others, so that the left side can be streamed."""
        is_chained = self.window_spec is not None and self.window_spec.window is None
        return self.is_rowwise and self.kind not in ("right", "full") and not is_chained


@dataclass(eq=False)
class Union(Plan):
    """The left rows followed by the right rows, with the column names and types of the left."""

    left: Plan
    right: Plan

    @property
    def inputs(self) -> Sequence[Plan]:
        return self.left, self.right


@dataclass(eq=False)
class UnaryPlan(Plan):
    source: Plan

    @property
    def inputs(self) -> Sequence[Plan]:
        return (self.source,)


@dataclass(eq=False)
class Subquery(UnaryPlan):
    """The result of a nested select, as a table called `name`."""

    name: str


@dataclass(eq=False)
class NumberRows(UnaryPlan):
    """All input columns followed by the row number, under the names in `layout`."""


@dataclass(eq=False)
class RestoreColumns(UnaryPlan):
    """The input columns `source_names`, under the names in `layout`."""

    source_names: Sequence[str]


@dataclass(eq=False)
class Filter(UnaryPlan):
    """A filter in which each of `conditions` sees only the rows that passed the earlier ones."""

    conditions: list[n.Node]
    is_rowwise: bool = True


@dataclass(eq=False)
class Project(UnaryPlan):
    """The evaluation of the select list."""

    items: Sequence[SelectItem]
    is_rowwise: bool


@dataclass(eq=False)
class Aggregate(UnaryPlan):
    """One row per group, in key order, with the `keys` followed by the results of the built-in `calls`."""

    keys: Sequence[n.Node]
    calls: Sequence[n.Node]


@dataclass(eq=False)
class Apply(UnaryPlan):
    """The select list evaluated on complete groups, for items that `Aggregate` cannot compute."""

    keys: Keys
    items: Sequence[SelectItem]
    having: n.Node | None


@dataclass(eq=False)
class Intervals(Apply):
    """`group by` the keys and `interval(...)`. `bounds` holds the where clause's conditions on the time column."""

    interval: n.Call
    bounds: Sequence[Condition]


@dataclass(eq=False)
class Cumulate(Apply):
    """`group by` the keys and `cgroup by` the `steps`, which accumulate in the order of `orderings`."""

    steps: Sequence[n.Node]
    orderings: Sequence[n.Ordering]


@dataclass(eq=False)
class Window(Apply):
    """`context by`: one output row per input row, in group order. `limits` apply within each group."""

    csort: Sequence[n.Ordering]
    limits: tuple[int, int] | None
    keeps_order: bool


@dataclass(eq=False)
class Over(UnaryPlan):
    """The input rows, with one more column per analytic function. All `functions` share the partition `keys`."""

    keys: Keys
    functions: dict[str, n.Over]


@dataclass(eq=False)
class Pivot(UnaryPlan):
    keys: Sequence[SelectItem]
    items: Sequence[SelectItem]


@dataclass(eq=False)
class Distinct(UnaryPlan):
    pass


@dataclass(eq=False)
class Sort(UnaryPlan):
    """The first `count` rows in sorted order, or all rows if `count` is None."""

    orderings: Sequence[n.Ordering]
    is_rowwise: bool
    count: int | None = None


@dataclass(eq=False)
class Limit(UnaryPlan):
    start: int
    stop: int


@dataclass(eq=False)
class GroupLimit(UnaryPlan):
    """The rows of each group in the range `limits`, or its last rows if the stop is negative."""

    keys: Sequence[n.Node]
    csort: Sequence[n.Ordering]
    limits: tuple[int, int]
