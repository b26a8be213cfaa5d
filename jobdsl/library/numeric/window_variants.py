"""Registration of a statistic's variants as built-ins, such as `avg`, `mavg`, `tmavg`, `cumavg` and `rowAvg`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from inspect import Parameter
from typing import Any

import numpy as np

from jobdsl.compute import ranks
from jobdsl.compute.nulls import to_sort_keys
from jobdsl.compute.window_frames import Buckets, SingleFrame
from jobdsl.compute.windows import Cumulative
from jobdsl.errors import Error
from jobdsl.library.broadcasting import aggregating, rowwise
from jobdsl.library.numeric.operands import require_choice, to_ordinals
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.library.numeric.sliding import compute_moving_statistic, find_window_starts, make_time_windows
from jobdsl.library.numeric.statistics import MERGE_STRATEGIES
from jobdsl.values import Groups, Matrix, Value, Vector, as_vector, concat
from jobdsl.values.arguments import as_int, require_at_least
from jobdsl.values.groups import FrameAggregate, MergeStrategy
from jobdsl.values.registry import Builtin, builtin

Statistic = Callable[..., Vector]

_TIMES = Parameter("T", Parameter.POSITIONAL_OR_KEYWORD)
_WINDOW = Parameter("window", Parameter.POSITIONAL_OR_KEYWORD)
_MIN_PERIODS = Parameter("min_periods", Parameter.POSITIONAL_OR_KEYWORD, default=None, annotation=int | None)
_SORT_KEY = Parameter("S", Parameter.POSITIONAL_OR_KEYWORD)
_TOP = Parameter("top", Parameter.POSITIONAL_OR_KEYWORD, annotation=int)
_ASCENDING = Parameter("ascending", Parameter.POSITIONAL_OR_KEYWORD, default=True, annotation=bool)
_TIES = Parameter("ties_method", Parameter.POSITIONAL_OR_KEYWORD, annotation=str)


@functools.cache
def _split_parameters(statistic: Statistic) -> tuple[list[Parameter], list[Parameter], list[Parameter]]:
    """Return the vector, other required, and optional parameters of `statistic`."""
    _, *declared = inspect.signature(statistic).parameters.values()
    vectors = [parameter for parameter in declared if parameter.annotation is Vector]
    optional = [parameter for parameter in declared if parameter.default is not parameter.empty]
    return vectors, declared[len(vectors) : len(declared) - len(optional)], optional


def _rename_parameters(vectors: list[Parameter], names: Sequence[str]) -> list[Parameter]:
    return [parameter.replace(name=name) for parameter, name in zip(vectors, names, strict=True)] if names else vectors


def _set_help_and_signature(function: Any, statistic: Statistic, scope: str, parameters: Sequence[Parameter]) -> None:
    summary = (statistic.__doc__ or "").removesuffix(".")
    function.__doc__ = f"{summary} {scope}".rstrip() + "."
    function.__signature__ = inspect.Signature(parameters)


def compute_scalar(statistic: Statistic, x: Vector, *rest: Value) -> Value:
    """Return `statistic` of all of `x` as a scalar."""
    return statistic(SingleFrame(len(x)), x, *rest).item(0)


def register_aggregate(
    name: str, statistic: Statistic, *, aliases: Sequence[str] = (), names: Sequence[str] = (), every: bool = False
) -> Builtin:
    """Register `statistic` as an aggregate. `names` replaces the names of its vector parameters."""
    vectors, required, optional = _split_parameters(statistic)
    vectors = _rename_parameters(vectors, names)

    def reduce_vector(x: Vector, *rest: Value) -> Value:
        return compute_scalar(statistic, x, *rest)

    _set_help_and_signature(reduce_vector, statistic, "", [*vectors, *required, *optional])
    function = builtin(name, *aliases)(aggregating(len(vectors), every=every)(reduce_vector))
    function.register_grouped(FrameAggregate(statistic, MERGE_STRATEGIES.get(statistic, MergeStrategy.NEVER)))
    return function


def register_cumulative(name: str, statistic: Statistic) -> Builtin:
    vectors, required, optional = _split_parameters(statistic)

    def compute_cumulative(series: Series, *args: Value) -> Vector:
        return statistic(Cumulative(series), *args)

    _set_help_and_signature(compute_cumulative, statistic, "up to each item", [*vectors, *required, *optional])
    return register_series_function(len(vectors), name)(compute_cumulative)


def register_moving(name: str, statistic: Statistic, names: Sequence[str] = ()) -> Builtin:
    vectors, required, optional = _split_parameters(statistic)
    count = len(vectors)
    window_index = count + len(required)

    def compute_windowed(series: Series, *args: Value) -> Vector:
        options = (*args[count:window_index], *args[window_index + 1 : -1])
        min_periods = None if args[-1] is None else as_int(args[-1], "minPeriods")
        return compute_moving_statistic(
            series, statistic, list(map(as_vector, args[:count])), options, args[window_index], min_periods
        )

    parameters = [*_rename_parameters(vectors, names), *required, _WINDOW, *optional, _MIN_PERIODS]
    _set_help_and_signature(compute_windowed, statistic, "in each moving window", parameters)
    return register_series_function(count, name)(compute_windowed)


def register_time_window(name: str, statistic: Statistic) -> Builtin:
    vectors, required, optional = _split_parameters(statistic)
    window_index = len(vectors) + len(required)

    def compute_windowed(series: Series, times: Vector, *args: Value) -> Vector:
        return statistic(
            make_time_windows(series, times, args[window_index]), *args[:window_index], *args[window_index + 1 :]
        )

    parameters = [_TIMES, *vectors, *required, _WINDOW, *optional]
    _set_help_and_signature(compute_windowed, statistic, "in each window of the ascending times T", parameters)
    return register_series_function(1 + len(vectors), name)(compute_windowed)


def iterate_top_rows(keys: Vector, starts: np.ndarray, top: int, ascending: bool, ties: str) -> Iterator[Any]:
    """Yield, for batches of windows, each window's `top` rows ordered by `keys`, and the offsets between windows."""
    sort_keys = to_sort_keys(to_ordinals(keys))
    require_at_least(1, top, "top")
    return ranks.find_smallest_rows(
        sort_keys if ascending else -sort_keys, starts, top, require_choice(ranks.TIES, ties, "tiesMethod")
    )


def register_top_n(family: str, stem: str, statistic: Statistic, ties: str, names: Sequence[str] = ()) -> Builtin:
    """Register a variant such as `msumTopN`. `family` is "m", "tm" or "cum", and `ties` is the default tiesMethod."""
    vectors, required, optional = _split_parameters(statistic)
    times = [_TIMES] if family == "tm" else []
    window = [] if family == "cum" else [_WINDOW]
    parameters = [
        *times,
        *_rename_parameters(vectors, names),
        _SORT_KEY,
        *required,
        *window,
        _TOP,
        *optional,
        _ASCENDING,
    ]

    def compute_windowed(series: Series, *args: Any) -> Vector:  # `args` are already converted by their annotations
        arguments = {parameter.name: arg for parameter, arg in zip(parameters, args, strict=False)}
        if family == "tm":
            starts = make_time_windows(series, arguments["T"], arguments["window"]).starts
        else:
            starts = find_window_starts(series, arguments["window"]) if window else series.row_starts
        if family == "m" and series.labels is None and not 1 <= arguments["top"] <= arguments["window"]:
            raise Error(f"top must be from 1 to the window, {arguments['window']}, not {arguments['top']}.")
        columns = args[len(times) :][: len(vectors)]
        options = [arguments[parameter.name] for parameter in (*required, *optional)]
        batches = iterate_top_rows(arguments["S"], starts, arguments["top"], arguments["ascending"], args[-1])
        return concat(
            [
                statistic(Groups.from_offsets(offsets), *(x.take(rows) for x in columns), *options)
                for rows, offsets in batches
            ]
        )

    scopes = {"m": "in each moving window", "tm": "in each window of the ascending times T", "cum": "up to each item"}
    scope = f"of the top rows by S {scopes[family]}"
    _set_help_and_signature(compute_windowed, statistic, scope, [*parameters, _TIES.replace(default=ties)])
    return register_series_function(len(times) + len(vectors) + 1, f"{family}{stem}TopN")(compute_windowed)


def register_rowwise(name: str, statistic: Statistic) -> Builtin:
    """Register a row-wise variant. A `statistic` of one vector and no options takes any number of columns."""
    vectors, required, optional = _split_parameters(statistic)
    parameters = [*vectors, *required, *optional]

    def reduce_rows(x: Matrix, *rest: Value) -> Vector:
        others = (arg.values if isinstance(arg, Matrix) else arg for arg in rest)
        return statistic(Buckets(np.tile(np.arange(x.rows, dtype=np.int32), x.cols), x.rows), x.values, *others)

    def reduce_variadic(*args: Matrix) -> Vector:
        return reduce_rows(*args)

    is_variadic = len(parameters) == 1
    kernel = reduce_variadic if is_variadic else reduce_rows
    _set_help_and_signature(
        kernel, statistic, "in each row", [Parameter("args", Parameter.VAR_POSITIONAL)] if is_variadic else parameters
    )
    return builtin(name)(rowwise(len(vectors))(kernel))
