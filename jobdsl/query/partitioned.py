"""Execution of a select one partition at a time, for `sqlDS` and backups."""

import dataclasses
from typing import Any

from jobdsl.errors import Error
from jobdsl.query.plan.nodes import Scan
from jobdsl.query.plan.sources import SourcePlanner
from jobdsl.storage.tables.partitions import Key
from jobdsl.syntax import nodes as n
from jobdsl.values import Value

_ROWS_VARIABLE = "#rows"


class PartitionQuery:
    """A select whose table is resolved once. `table` is None unless the source is a single stored table."""

    def __init__(self, code: Any) -> None:
        select, scope = code.node, code.scope
        if not isinstance(select, n.Select):
            raise Error("Expected a query such as <select * from t>.")
        self._select, self._scope = select, scope
        sources = SourcePlanner(dataclasses.replace(select, map=True), scope)
        self._scan: Any = sources.plan_source(select.source, None)
        self.table: Any = self._scan.table if isinstance(self._scan, Scan) and self._scan.is_stored else None
        if self.table is not None:
            sources.apply_where(self._scan)

    def list_partitions(self) -> list[Key]:
        """Return the keys of the partitions that the where clause does not prune."""
        return self.table.list_partitions(self._scan.hints)

    def execute_partition(self, key: Key) -> Value:
        """Execute the query on the partition `key` and return its result."""
        rows = self.table.read_partitions([key], conditions=self._scan.hints)
        name = self._scan.name
        # Pass the rows in a variable, so that no compiled copy of the query retains them.
        scope = self._scope.with_variable(_ROWS_VARIABLE, rows)
        source = n.Alias(n.Name(_ROWS_VARIABLE), (name or self.table.name,))
        return scope.evaluate(dataclasses.replace(self._select, source=source))

    @property
    def is_splittable(self) -> bool:
        """Whether concatenating the per-partition results equals the result of the full query."""
        select = self._select
        if select.order_by or select.limit or select.pivot_by or select.cgroup_by or select.distinct:
            return False
        keys = {key.name.lower() for key in select.group_by + select.context_by if isinstance(key, n.Name)}
        return not (select.group_by or select.context_by) or keys >= {
            name.lower() for name in self.table.definition.partition_columns
        }
