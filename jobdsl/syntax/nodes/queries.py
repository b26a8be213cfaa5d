"""The nodes of SQL statements and their clauses."""

from collections.abc import Sequence

from jobdsl.syntax.nodes.base import Node
from jobdsl.syntax.nodes.expressions import Alias, Call, Keyword, TupleOf

# Functions that are valid only with an `over` clause, where they are 1-based as in standard SQL.
ANALYTIC_FUNCTIONS = (
    "row_number", "rank", "dense_rank", "percent_rank", "cume_dist", "ntile", "lead", "lag", "first_value",
    "last_value", "nth_value",
)  # fmt: skip


class Ordering(Node):
    key: Node
    ascending: bool = True
    nulls_first: bool | None = None


class Over(Node):
    """`function(arguments) over (partition by ... order by ... rows between low and high)`.

    A bound is an offset from the current row, negative for `preceding`, or None for `unbounded`.
    """

    call: Call
    partition_by: tuple[Node, ...] = ()
    order_by: tuple[Ordering, ...] = ()
    unit: str = ""  # "rows" or "range"; empty without a frame clause
    low: Node | None = None
    high: Node | None = None


class Join(Node):
    """`left kind join right on condition`. A comma between tables is a cross join."""

    kind: str  # inner, left, left semi, right, full or cross
    left: Node
    right: Node
    condition: Node | None = None


class Limit(Node):
    """`limit count`, `limit skip, count`, `top count` or `top skip:end`."""

    count: Node
    skip: Node | None = None


class Query(Node):
    """A SQL statement, which `jobdsl.query.statements` executes."""


class Select(Query):
    items: tuple[Node, ...]
    source: Node | None
    where: tuple[Node, ...] = ()
    group_by: tuple[Node, ...] = ()
    cgroup_by: tuple[Node, ...] = ()
    context_by: tuple[Node, ...] = ()
    pivot_by: tuple[Node, ...] = ()
    csort: tuple[Ordering, ...] = ()
    having: Node | None = None
    order_by: tuple[Ordering, ...] = ()
    limit: Limit | None = None
    is_exec: bool = False
    distinct: bool = False
    hints: tuple[str, ...] = ()
    map: bool = False


class With(Query):
    """`with name(columns) as (table) body`. Multiple common table expressions are nested `With` nodes."""

    name: str
    columns: tuple[str, ...]
    table: Node
    body: Node


class Union(Query):
    left: Node
    right: Node
    keep_duplicates: bool


class Update(Query):
    table: Node
    assignments: tuple[Keyword, ...]
    source: Node | None = None
    where: tuple[Node, ...] = ()
    context_by: tuple[Node, ...] = ()
    csort: tuple[Ordering, ...] = ()
    having: Node | None = None
    map: bool = False


class Delete(Query):
    table: Node
    source: Node | None = None
    where: tuple[Node, ...] = ()
    map: bool = False


class Insert(Query):
    """`insert into table (columns) values (row), (row)`, or from a query."""

    table: Node
    columns: tuple[str, ...]
    rows: tuple[TupleOf, ...] = ()
    query: Node | None = None


class ColumnDefinition(Node):
    """`name TYPE[comment="..."]`. The type is as written, in upper case: `INT`, `DOUBLE[]`, `DECIMAL64(2)`."""

    name: str
    type: str
    options: tuple[Keyword, ...] = ()


class CreateTable(Query):
    """`create table`. If `database` is None, the compiler assigns the new table to the variable called `name`."""

    database: Node | None
    name: Node
    columns: tuple[ColumnDefinition, ...]
    partitioned_by: tuple[Node, ...] = ()
    options: tuple[Keyword, ...] = ()


class CreateDatabase(Query):
    """`create database path partitioned by VALUE(...), HASH(...), engine="TSDB"`."""

    path: Node
    schemes: tuple[Keyword, ...]  # each partition kind, with its scheme
    options: tuple[Keyword, ...] = ()


def expand_select_item(item: Node) -> Sequence[Node]:
    """Return the columns of the select list `item`. A tuple, as in `select price1...price3 as p1...p3`, is expanded."""
    if isinstance(item, Alias) and isinstance(item.value, TupleOf) and len(item.value.items) == len(item.names):
        return [Alias(value, (name,), span=item.span) for value, name in zip(item.value.items, item.names, strict=True)]
    return item.items if isinstance(item, TupleOf) else [item]
