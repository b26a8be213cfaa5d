"""The moving averages of technical analysis, and exponentially weighted statistics."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from jobdsl.compute.nulls import align_nulls, get_valid_mask, set_null_where
from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.library.calendars import get_market_calendar
from jobdsl.library.numeric import smoothing
from jobdsl.library.numeric.operands import make_double_vector, require_in_range, require_numeric
from jobdsl.library.numeric.series import Series, register_series_function
from jobdsl.library.numeric.sliding import convert_to_ticks, get_window_length
from jobdsl.values import DATE, Duration, Tuple, Value, Vector, as_vector, check_size, is_scalar, make_scalar, to_text
from jobdsl.values.arguments import as_float, as_int, require_at_least
from jobdsl.values.registry import builtin

if TYPE_CHECKING:
    from scipy import signal
else:
    signal = import_lazily("scipy.signal")

Average = Callable[..., np.ndarray]

_AVERAGES_BY_MA_TYPE: dict[int, Average] = {
    0: smoothing.sma,
    1: smoothing.ema,
    2: smoothing.wma,
    3: smoothing.dema,
    4: smoothing.tema,
    5: smoothing.trima,
    6: smoothing.kama,
    8: smoothing.t3,
}


def _apply_average(average: Average, series: Series, x: Vector, window: int, *options: float) -> Vector:
    return make_double_vector(
        average(series, x.to_floats(), min(get_window_length(window), series.max_length + 1), *options)
    )


def _register_average(average: Average, help: str) -> None:
    def compute_average(series: Series, x: Vector, window: int) -> Vector:
        return _apply_average(average, series, x, window)

    compute_average.__doc__ = help
    register_series_function(1, average.__name__)(compute_average)


_register_average(smoothing.sma, "Return the simple moving average of X, starting at its first non-null value.")
_register_average(smoothing.wma, "Return the moving average of X with weights from 1 (oldest) to window (latest).")
_register_average(smoothing.trima, "Return the triangular moving average of X, weighted most at the window's centre.")
_register_average(smoothing.dema, "Return the double exponential moving average of X.")
_register_average(smoothing.tema, "Return the triple exponential moving average of X.")
_register_average(smoothing.wilder, "Return Wilder's moving average of X, whose smoothing factor is 1/window.")
_register_average(
    smoothing.kama, "Return Kaufman's adaptive moving average of X, which smooths noise more than trends."
)


@register_series_function(1)
def ema(series: Series, x: Vector, window: int, warmup: bool = False) -> Vector:
    """Return the exponential moving average of X, seeded by the first window's mean (with warmup, the first value)."""
    return _apply_average(smoothing.compute_warmup_ema if warmup else smoothing.ema, series, x, window)


@register_series_function(1)
def gema(series: Series, x: Vector, window: int, alpha: float) -> Vector:
    """Return the exponential moving average of X with the smoothing factor alpha."""
    return _apply_average(smoothing.gema, series, x, window, require_in_range(0, 1, alpha, "alpha"))


@register_series_function(1)
def t3(series: Series, x: Vector, window: int, vfactor: float = 1.0) -> Vector:
    """Return Tillson's T3 moving average of X with the volume factor vfactor."""
    return _apply_average(smoothing.t3, series, x, window, require_in_range(0, 1, vfactor, "vfactor"))


@register_series_function(1)
def ma(series: Series, x: Vector, window: int, ma_type: int) -> Vector:
    """Return the moving average selected by maType: 0 sma, 1 ema, 2 wma, 3 dema, 4 tema, 5 trima, 6 kama or 8 t3."""
    if ma_type not in _AVERAGES_BY_MA_TYPE:
        raise Error(f"maType must be from 0 to 6, or 8, not {ma_type}.")
    return _apply_average(_AVERAGES_BY_MA_TYPE[ma_type], series, x, window)


@register_series_function(1)
def linear_time_trend(series: Series, x: Vector, window: int) -> Tuple:
    """Return the intercepts and slopes of the least-squares lines through the moving windows of X."""
    length = min(require_at_least(2, window, "window"), series.max_length + 2)
    return Tuple([*map(make_double_vector, smoothing.fit_linear_trend(series, x.to_floats(), length))])


@builtin
def talib_null(*args: Value) -> Tuple:
    """Return the vectors in args with nulls before the first index at which all of them are non-null."""
    vectors = [as_vector(arg) for arg in args]
    if len({len(x) for x in vectors}) != 1:
        raise Error(f"The arguments must be vectors of the same length, not of lengths {[len(x) for x in vectors]}.")
    leading = np.logical_and.accumulate(np.any([x.get_null_mask() for x in vectors], axis=0))
    return Tuple([Vector.from_masked(x.type, x.data, leading) for x in vectors])


@builtin
def iterate(init: Vector, coeffs: Vector, input: Value) -> Vector:
    """Evaluate a linear recurrence from init: prior values times coeffs, plus input. A scalar input is a count."""
    if len(init) != len(coeffs) or not len(init):
        raise Error(f"init and coeffs must have the same length, at least 1, not {len(init)} and {len(coeffs)}.")
    increments = np.zeros(check_size(as_int(input, "input"))) if is_scalar(input) else as_vector(input).to_floats()
    feedback = np.append(1, -coeffs.to_floats()[::-1])
    return make_double_vector(
        signal.lfilter([1], feedback, increments, zi=signal.lfiltic([1], feedback, init.to_floats()[::-1]))[0]
    )


def _compute_decay_factor(com: float | None, span: float | None, half_life: Value, alpha: float | None) -> float:
    """Return `1 - alpha`. Exactly one of `com`, `span`, `half_life` and `alpha` must be set."""
    if sum(option is not None for option in (com, span, half_life, alpha)) != 1:
        raise Error("Specify exactly one of com, span, halfLife and alpha.")
    if com is not None:
        alpha = 1 / (1 + require_in_range(0, np.inf, com, "com"))
    elif span is not None:
        alpha = 2 / (1 + require_in_range(1, np.inf, span, "span"))
    elif alpha is None:
        alpha = 1 - 0.5 ** (1 / _require_positive(as_float(half_life, "halfLife"), "halfLife"))
    return 1 - require_in_range(0, 1, _require_positive(alpha, "alpha"), "alpha")


def _require_positive(number: float, name: str) -> float:
    if number <= 0:
        raise Error(f"{name} must be positive, not {number:g}.")
    return number


def _count_half_lives(series: Series, times: Vector, half_life: Duration) -> np.ndarray:
    """Return the interval between each item of `times` and the previous one, in units of `half_life`."""
    if len(times) != series.size and len(times) * len(series) == series.size:
        times = times.take(np.tile(np.arange(len(times)), len(series)))
    if len(times) != series.size or not times.type.is_temporal or times.has_nulls:
        raise Error(
            f"times must be temporal values, one for each row ({series.size}), with no nulls, not {to_text(times):.60}."
        )
    ticks, length = _convert_to_common_unit(times, half_life)
    gaps = np.diff(ticks, prepend=0)
    gaps[series.get_head_rows(1)] = 0
    if (gaps < 0).any():
        raise Error(f"times must be in ascending order, but decreases at index {np.argmax(gaps < 0)}.")
    return gaps / _require_positive(length, "halfLife")


def _convert_to_common_unit(times: Vector, half_life: Duration) -> tuple[np.ndarray, int]:
    """Return `times` and `half_life` as counts of one unit, which may be business or trading days."""
    if times.type is not DATE or not half_life.unit.isupper() or half_life.unit in ("M", "H") or not len(times):
        return times.data, convert_to_ticks(half_life, times)
    if half_life.unit == "B":
        day_ends = times.data.astype("M8[D]") + np.timedelta64(1, "D")
        return np.busday_count(np.datetime64(0, "D"), day_ends), half_life.count
    days = get_market_calendar(half_life.unit, make_scalar(DATE, times.data.min()), make_scalar(DATE, times.data.max()))
    return as_vector(days).data.searchsorted(times.data, "right"), half_life.count


def _apply_min_periods(decay: smoothing.ExponentialWeights, values: np.ndarray, min_periods: int) -> Vector:
    return make_double_vector(set_null_where(values, decay.count < max(min_periods, 1)))


@register_series_function(1)
def ewm_mean(
    series: Series,
    x: Vector,
    com: float | None = None,
    span: float | None = None,
    half_life: Value = None,
    alpha: float | None = None,
    min_periods: int = 0,
    adjust: bool = True,
    ignore_NA: bool = False,
    times: Vector | None = None,
) -> Vector:
    """Return the cumulative exponentially weighted mean of X. Specify one of com, span, halfLife and alpha."""
    values = require_numeric(x).to_floats()
    decay_factor: np.ndarray | float
    if times is None and not isinstance(half_life, Duration):
        decay_factor = _compute_decay_factor(com, span, half_life, alpha)
    elif times is not None and isinstance(half_life, Duration) and adjust and com is span is alpha is None:
        decay_factor = 0.5 ** _count_half_lives(series, times, half_life)
    else:
        raise Error(
            "times requires a duration as halfLife, and a duration as halfLife requires times. With them, adjust "
            "must be true, and com, span and alpha must be omitted."
        )
    decay = smoothing.ExponentialWeights(series, get_valid_mask(values), decay_factor, adjust, ignore_NA)
    return _apply_min_periods(decay, decay.compute_mean(values), min_periods)


def _register_ewm_dispersion(name: str, power: float, help: str) -> None:
    def compute_dispersion(
        series: Series,
        x: Vector,
        com: float | None = None,
        span: float | None = None,
        half_life: float | None = None,
        alpha: float | None = None,
        min_periods: int = 0,
        adjust: bool = True,
        ignore_NA: bool = False,
        bias: bool = False,
    ) -> Vector:
        values = require_numeric(x).to_floats()
        decay = smoothing.ExponentialWeights(
            series, get_valid_mask(values), _compute_decay_factor(com, span, half_life, alpha), adjust, ignore_NA
        )
        return _apply_min_periods(decay, decay.compute_covariance(values, values, bias) ** power, min_periods)

    compute_dispersion.__doc__ = help
    register_series_function(1, name)(compute_dispersion)


_register_ewm_dispersion("ewmVar", 1, "Return the cumulative exponentially weighted variance of X.")
_register_ewm_dispersion("ewmStd", 0.5, "Return the cumulative exponentially weighted standard deviation of X.")


def _register_ewm_covariance(name: str, is_correlation: bool, help: str) -> None:
    def compute_covariance(
        series: Series,
        x: Vector,
        com: float | None = None,
        span: float | None = None,
        half_life: float | None = None,
        alpha: float | None = None,
        min_periods: int = 0,
        adjust: bool = True,
        ignore_NA: bool = False,
        other: Vector | None = None,
        bias: bool = False,
    ) -> Vector:
        if other is not None and len(other) != len(x):
            raise Error(f"X and other must have the same length, but have {len(x)} and {len(other)} items.")
        a, b = align_nulls(require_numeric(x).to_floats(), require_numeric(x if other is None else other).to_floats())
        decay = smoothing.ExponentialWeights(
            series, get_valid_mask(a), _compute_decay_factor(com, span, half_life, alpha), adjust, ignore_NA
        )
        result = decay.compute_covariance(a, b, bias or is_correlation)
        if is_correlation:
            result /= np.sqrt(decay.compute_covariance(a, a, True) * decay.compute_covariance(b, b, True))
        return _apply_min_periods(decay, result, min_periods)

    compute_covariance.__doc__ = help
    register_series_function(1, name)(compute_covariance)


_register_ewm_covariance("ewmCov", False, "Return the cumulative exponentially weighted covariance of X and other.")
_register_ewm_covariance("ewmCorr", True, "Return the cumulative exponentially weighted correlation of X and other.")
