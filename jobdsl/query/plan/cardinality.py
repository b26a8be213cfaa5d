"""Estimates of row counts and distinct values for join ordering. They affect only the speed of a query."""

from typing import NamedTuple

import numpy as np

from jobdsl.query.batches import Batch
from jobdsl.query.evaluation import filter_batch
from jobdsl.query.plan import nodes as p
from jobdsl.query.plan.predicates import is_movable
from jobdsl.query.scope import QueryScope
from jobdsl.values import Vector, group_rows

_SAMPLE_ROWS = 1000
_DEFAULT_SELECTIVITY = 0.3
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def count_base_rows(plan: p.Plan) -> int:
    """Return the row count of the largest table that `plan` scans."""
    if isinstance(plan, p.Scan):
        return plan.table.count_rows() if plan.is_stored else Batch.from_table(plan.table).size
    return max(map(count_base_rows, plan.inputs))


class InputStatistics(NamedTuple):
    """The row counts of a join input before and after its filters, and a sample if it is a table in memory."""

    base_rows: int
    rows: float
    sample: Batch | None = None

    def estimate_distinct_count(self, slot: int) -> int:
        """Estimate the number of distinct values in the column `slot`, before filtering."""
        if self.sample is not None and isinstance(column := self.sample.get_column(slot), Vector):
            distinct_count = group_rows([column]).count
            if distinct_count < 0.9 * self.sample.size:
                return distinct_count
        return self.base_rows


def collect_statistics(plan: p.Plan, scope: QueryScope) -> InputStatistics:
    """Return the statistics of `plan`. Only movable conditions are evaluated on the sample."""
    base_rows = count_base_rows(plan)
    if not isinstance(plan, p.Scan):
        return InputStatistics(base_rows, base_rows * _DEFAULT_SELECTIVITY)
    if plan.is_stored:
        return InputStatistics(base_rows, base_rows * _DEFAULT_SELECTIVITY ** len(plan.conditions))
    sample = Batch.from_table(plan.table, plan.name)
    if base_rows > _SAMPLE_ROWS:  # a fixed stride could coincide with a period of the data
        sample = sample.take(np.sort(np.arange(_SAMPLE_ROWS) * _GOLDEN_RATIO % 1 * base_rows).astype(np.int32))
    conditions = [condition for condition in plan.conditions if is_movable(condition, plan.layout, scope)]
    selectivity = max(filter_batch(sample, conditions, scope).size, 0.5) / max(sample.size, 1)
    selectivity *= _DEFAULT_SELECTIVITY ** (len(plan.conditions) - len(conditions))
    return InputStatistics(base_rows, base_rows * selectivity, sample)
