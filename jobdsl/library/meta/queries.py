"""Building metacode for SQL statements and their columns."""

from collections.abc import Sequence

from jobdsl.errors import Error
from jobdsl.lang.metacode import Code, Composer, get_session_variables
from jobdsl.lang.scope import Scope
from jobdsl.library.meta.expressions import unpack_items
from jobdsl.query.column_names import derive_column_name
from jobdsl.syntax import nodes as n
from jobdsl.syntax.nodes import Node
from jobdsl.syntax.printer import unparse
from jobdsl.syntax.tokens import HINTS
from jobdsl.values import Function, Pair, Table, Tuple, Value, as_column, is_scalar, is_truthy, typestr
from jobdsl.values.arguments import as_int, as_strings
from jobdsl.values.registry import builtin

GROUPING_CLAUSES = {0: "context_by", 1: "group_by", 2: "pivot_by"}


@builtin
def sql_col(col_name: Value, func: Function | None = None, alias: Value = None, qualifier: str = "") -> Value:
    """Return metacode for the column or columns colName, optionally wrapped in func and named alias."""
    columns = []
    for name in as_strings(col_name, "colName"):
        composer = Composer()
        column = n.Attribute(n.Name(qualifier), name) if qualifier else n.Name(name)
        node = n.Star(qualifier or None) if name == "*" else column
        columns.append(composer.build_code(n.Call(composer.to_node(func), (node,)) if func else node))
    result = columns[0] if is_scalar(col_name) else Tuple(columns)
    return result if alias is None else sql_col_alias(result, alias)


@builtin
def sql_col_alias(col_defs: Value, col_names: list[str] | None = None) -> Value:
    """Return metacode for colDefs aliased as colNames, by default the names that a query would assign."""
    columns = _flatten_metacode(col_defs if isinstance(col_defs, Tuple) else Tuple([col_defs]), "colDefs")
    if not columns:
        raise Error("colDefs must name at least one column.")
    if len(columns) > 1 and col_names and len(col_names) != len(columns):
        raise Error(f"colNames must have one name per item of colDefs ({len(columns)}), not {len(col_names)}.")
    aliased = []
    for position, column in enumerate(columns):
        node = column.node.value if col_names and isinstance(column.node, n.Alias) else column.node
        if not col_names:
            names = [derive_column_name(node)]
        elif len(columns) == 1:
            names = col_names
        else:
            names = [col_names[position]]
        aliased.append(Code(node if isinstance(node, n.Alias) else n.Alias(node, tuple(names)), column.scope))
    return Tuple(aliased) if isinstance(col_defs, Tuple) else aliased[0]


@builtin
def sql_tuple(col_names: list[str]) -> Code:
    """Return metacode for a tuple of the columns colNames."""
    return Composer().build_code(n.TupleOf(tuple(map(n.Name, col_names))))


@builtin
def sql(
    select: Value,
    from_: Value,
    where: Value = None,
    group_by: Value = None,
    group_flag: int = 1,
    csort: Value = None,
    asc_sort: Value = True,
    having: Value = None,
    order_by: Value = None,
    asc_order: Value = True,
    limit: Value = None,
    hint: int = 0,
    exec_: bool = False,
    map_: bool = False,
    cgroup_by: Value = None,
) -> Code:
    """Return metacode for a query, built from the metacode of its clauses."""
    if group_flag not in GROUPING_CLAUSES:
        raise Error(f"groupFlag must be CONTEXTBY (0), GROUPBY (1) or PIVOTBY (2), not {group_flag}.")
    clauses = _ClauseBuilder()
    keys = clauses.build_nodes(group_by, "groupBy")
    if cgroup_by is not None and is_scalar(cgroup_by):
        split = len(keys) - as_int(cgroup_by, "cgroupBy")
        keys, cumulative_keys = keys[:split], keys[split:]
    else:
        cumulative_keys = clauses.build_nodes(cgroup_by, "cgroupBy")
    query = n.Select(
        clauses.build_nodes(select, "select"),
        clauses.build_table(from_),
        clauses.build_nodes(where, "where"),
        cgroup_by=cumulative_keys,
        csort=clauses.build_orderings(csort, asc_sort, "csort"),
        having=clauses.build_having(having),
        order_by=clauses.build_orderings(order_by, asc_order, "orderBy"),
        limit=clauses.build_limit(limit),
        is_exec=exec_,
        map=map_,
        hints=tuple(name for name, bit in HINTS.items() if hint & bit),
        **{GROUPING_CLAUSES[group_flag]: keys},  # type: ignore[arg-type]
    )
    return clauses.build_code(query)


@builtin
def sql_update(
    table: Value,
    updates: Value,
    from_: Value = None,
    where: Value = None,
    context_by: Value = None,
    csort: Value = None,
    asc_sort: Value = True,
    having: Value = None,
) -> Code:
    """Return metacode that updates table. Each element of updates has the form `<value as column>`."""
    clauses = _ClauseBuilder()
    assignments = []
    for change in clauses.build_nodes(updates, "updates"):
        if not isinstance(change, n.Alias):
            raise Error(f"Each item of updates must have the form <value as column>, not <{unparse(change):.60}>.")
        assignments.append(n.Keyword(change.names[0], change.value))
    statement = n.Update(
        clauses.build_table(table),
        tuple(assignments),
        None if from_ is None else clauses.build_table(from_),
        clauses.build_nodes(where, "where"),
        clauses.build_nodes(context_by, "contextBy"),
        clauses.build_orderings(csort, asc_sort, "csort"),
        clauses.build_having(having),
    )
    return clauses.build_code(statement)


@builtin
def sql_delete(table: Value, where: Value = None, from_: Value = None) -> Code:
    """Return metacode that deletes the rows of table that match where."""
    clauses = _ClauseBuilder()
    source = None if from_ is None else clauses.build_table(from_)
    return clauses.build_code(n.Delete(clauses.build_table(table), source, clauses.build_nodes(where, "where")))


class _ClauseBuilder(Composer):
    def build_nodes(self, value: Value, parameter: str) -> tuple[Node, ...]:
        return tuple(map(self.to_node, _flatten_metacode(value, parameter)))

    def build_table(self, value: Value) -> Node:
        """Return a node that references `value`. A table is bound by name, so that an update mutates the original."""
        variables = get_session_variables()
        if isinstance(value, Table):
            name = next((name for name in variables if variables[name] is value), f"t{id(value):x}")
            return self.to_node(Code(n.Name(name), Scope({name: value}, {})))
        return self.to_node(Code(n.Name(value), Scope(variables, {})) if isinstance(value, str) else value)

    def build_having(self, value: Value) -> Node | None:
        conditions = self.build_nodes(value, "having")
        return n.make_conjunction(conditions) if conditions else None

    def build_orderings(self, value: Value, ascending: Value, parameter: str) -> tuple[n.Ordering, ...]:
        keys = self.build_nodes(value, parameter)
        directions = [ascending] * len(keys) if is_scalar(ascending) else list(as_column(ascending))
        if keys and len(directions) != len(keys):
            raise Error(f"{parameter} must have one sort direction per column ({len(keys)}), not {len(directions)}.")
        return tuple(map(n.Ordering, keys, map(is_truthy, directions), strict=False))

    def build_limit(self, value: Value) -> n.Limit | None:
        if isinstance(value, Pair):
            start, end = (as_int(bound, "limit") for bound in value)
            return n.Limit(self.to_node(end - start), self.to_node(start))
        return None if value is None else n.Limit(self.to_node(as_int(value, "limit")))


def _flatten_metacode(value: Value, parameter: str) -> Sequence[Code]:
    if isinstance(value, Tuple):
        return [
            code
            for item in value
            for code in ([item] if isinstance(item, Code) else _flatten_metacode(item, parameter))
        ]
    parts = unpack_items(value)
    codes = [part for part in parts if isinstance(part, Code)]
    if len(codes) < len(parts):
        raise Error(f"{parameter} must be metacode or a tuple of metacode, not {typestr(value)}.")
    return codes
