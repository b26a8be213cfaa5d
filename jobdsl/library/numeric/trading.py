"""Measures of a price or volume series: drawdowns, rank correlation, and sessions."""

import numpy as np

from jobdsl.compute.nulls import align_nulls
from jobdsl.compute.windows import Cumulative
from jobdsl.errors import Error
from jobdsl.library.core.sorting import rank
from jobdsl.library.numeric import statistics
from jobdsl.library.numeric.operands import make_double_vector, require_numeric
from jobdsl.library.numeric.series import Series, register_series_aggregate, register_series_function
from jobdsl.library.numeric.shifts import make_series_frames
from jobdsl.values import INT, Vector, arithmetic
from jobdsl.values.arguments import require_at_least


@register_series_function(1)
def cummdd(series: Series, x: Vector, ratio: bool = True) -> Vector:
    """Return the cumulative maximum drawdown of X, as a fraction of the peak unless ratio is false."""
    return statistics.find_maximum(Cumulative(series), _compute_drawdowns(series, x, ratio))


@register_series_aggregate(1)
def max_drawdown(series: Series, x: Vector, ratio: bool = True) -> Vector:
    """Return the maximum drawdown of X, as a fraction of the peak unless ratio is false."""
    return statistics.find_maximum(make_series_frames(series), _compute_drawdowns(series, x, ratio))


def _compute_drawdowns(series: Series, x: Vector, ratio: bool) -> Vector:
    peaks = statistics.find_maximum(Cumulative(series), require_numeric(x))
    drawdowns = arithmetic.sub(peaks, x)
    return arithmetic.ratio(drawdowns, peaks) if ratio else drawdowns


@register_series_aggregate(2)
def spearmanr(series: Series, x: Vector, y: Vector) -> Vector:
    """Return Spearman's rank correlation of X and Y."""
    groups = series.as_groups()
    ranks = (
        rank.call_grouped(groups, make_double_vector(values), tiesMethod="average")
        for values in align_nulls(x.to_floats(), y.to_floats())
    )
    return statistics.compute_correlation(groups, *ranks)


@register_series_aggregate(1)
def autocorr(series: Series, x: Vector, lag: int) -> Vector:
    """Return the autocorrelation of X at lag, centred on the mean of all of X."""
    frames = make_series_frames(series)
    deviations = frames.compute_deviations(require_numeric(x).to_floats())
    lagged = series.shift(deviations, min(require_at_least(1, lag, "lag"), series.size), np.nan)
    return make_double_vector(frames.compute_sum(deviations * lagged) / frames.compute_sum(deviations * deviations))


@register_series_function(2)
def sumbars(series: Series, x: Vector, y: Vector) -> Vector:
    """Return how many items of X, counting back from and including each, sum to at least Y, or 0 if too few."""
    values = np.nan_to_num(require_numeric(x).to_floats())
    if (values < 0).any():
        raise Error(f"X must not be negative, but contains {values.min():g}.")
    targets = require_numeric(y).to_floats()
    counts = np.zeros(len(x), np.int32)
    for start, end in zip(series.starts.tolist(), series.ends.tolist(), strict=True):
        totals = np.append(0, values[start:end].cumsum())
        rows = np.arange(end - start)
        tolerance = 4 * np.spacing(totals[1:])
        first_rows = np.minimum(totals.searchsorted(totals[1:] - targets[start:end] + tolerance, "right") - 1, rows)
        counts[start:end] = np.where(first_rows >= 0, rows + 1 - first_rows, 0)
    return Vector(INT, np.where(y.get_null_mask(), 0, counts))


@register_series_function(1, every=True)
def session_window(series: Series, x: Vector, session_gap: int) -> Vector:
    """Return the session start for each time in X. A gap of at least sessionGap starts a new session."""
    if not (x.type.is_temporal or x.type.is_integral):
        raise Error(f"X must contain times or integers, not {x.type} values.")
    latest = Vector(x.type, series.shift(Cumulative(series).maximum(x.data), 1, x.type.null))
    gaps = x.data.astype(np.int64) - latest.data
    is_session_start = ~x.get_null_mask() & (
        latest.get_null_mask() | (gaps >= require_at_least(1, session_gap, "sessionGap"))
    )
    return statistics.find_last_valid(Cumulative(series), Vector.from_masked(x.type, x.data, ~is_session_start))
