"""Plan execution. Each plan node has one operator, which consumes and yields batches of rows."""

from jobdsl.query.execute import aggregates, analytic, cumulative, intervals, joins, pivots, row_operators, windows
from jobdsl.query.execute.streams import execute_plan, materialize_plan

__all__ = [
    "aggregates",
    "analytic",
    "cumulative",
    "execute_plan",
    "intervals",
    "joins",
    "materialize_plan",
    "pivots",
    "row_operators",
    "windows",
]
