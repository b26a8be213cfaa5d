"""Summary statistics."""

from jobdsl.errors import Error
from jobdsl.library.numeric import statistics
from jobdsl.library.numeric.operands import require_choice
from jobdsl.library.numeric.window_variants import Statistic, compute_scalar
from jobdsl.library.tables.constructors import get_vector_name
from jobdsl.values import (
    DOUBLE,
    LONG,
    STRING,
    ArrayVector,
    Dictionary,
    Matrix,
    Table,
    Type,
    Value,
    Vector,
    as_vector,
    pack_column,
)
from jobdsl.values.argument_names import get_argument_label
from jobdsl.values.registry import builtin

_STAT_FIELDS = {
    "Count": statistics.count_valid,
    "Min": statistics.find_minimum,
    "Max": statistics.find_maximum,
    "Avg": statistics.compute_mean,
    "Median": statistics.compute_median,
    "Stdev": statistics.compute_stdev,
}
_CHARACTERISTICS = {"avg": statistics.compute_mean, "std": statistics.compute_stdev}


@builtin
def stat(x: Value) -> Dictionary:
    """Return the size, count, minimum, maximum, mean, median and standard deviation of X, per column of a matrix."""

    def compute_statistic(statistic: Statistic) -> Value:
        if isinstance(x, Matrix):
            return pack_column([compute_scalar(statistic, column) for column in x.columns])
        return compute_scalar(statistic, as_vector(x))

    size = x.rows if isinstance(x, Matrix) else len(as_vector(x))
    label = get_vector_name(x) or get_argument_label(0)
    name_field = {"Name": label} if label else {}
    return Dictionary.from_fields(
        name_field | {"Size": size} | {name: compute_statistic(statistic) for name, statistic in _STAT_FIELDS.items()}
    )


@builtin
def summary(
    x: Table,
    interpolation: str = "linear",
    characteristic: list[str] | None = None,
    percentile: Vector | None = None,
    precision: float = 1e-3,
    partition_sampling: Value = None,
) -> Table:
    """Return the extremes, counts, mean, standard deviation and exact percentiles of each numeric column of X."""
    if partition_sampling is not None:
        raise Error("partitionSampling is not supported: every row is read.")
    if precision <= 0:
        raise Error(f"precision must be positive, not {precision:g}.")
    table = x.load()
    columns = {
        name: table.get_vector(name) for name, type in zip(table.names, table.types, strict=True) if type.is_numeric
    }
    percents = [25, 50, 75] if percentile is None else percentile.to_floats().tolist()

    def compute_statistic(statistic: Statistic, type: Type = DOUBLE) -> Vector:
        return Vector.from_items(type, [compute_scalar(statistic, column) for column in columns.values()])

    def compute_percentiles(column: Vector) -> Vector:
        return Vector.from_items(
            DOUBLE,
            [compute_scalar(statistics.compute_percentile, column, percent, interpolation) for percent in percents],
        )

    requested = [
        require_choice(_CHARACTERISTICS, name, "characteristic") for name in characteristic or _CHARACTERISTICS
    ]
    return Table.from_columns(
        {
            "name": Vector.from_items(STRING, columns),
            "min": compute_statistic(statistics.find_minimum),
            "max": compute_statistic(statistics.find_maximum),
            "nonNullCount": compute_statistic(statistics.count_valid, LONG),
            "count": Vector.full(LONG, len(columns), len(table)),
            **{name: compute_statistic(_CHARACTERISTICS[name]) for name in requested},
            "percentile": ArrayVector.from_rows(DOUBLE, [compute_percentiles(column) for column in columns.values()]),
        }
    )
