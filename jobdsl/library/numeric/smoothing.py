"""Recursive averages, and the TA-Lib averages, which start at the first non-null value."""

import math

import numpy as np

from jobdsl.compute.nulls import get_valid_mask, set_null_where
from jobdsl.compute.scans import scan_linear_recurrence
from jobdsl.compute.segments import Segments
from jobdsl.compute.windows import Cumulative, Ranges

KAMA_FAST, KAMA_SLOW = 2 / 3, 2 / 31


def smooth_exponentially(segments: Segments, values: np.ndarray, alphas: np.ndarray | float) -> np.ndarray:
    """Return a running level that each non-null value moves towards itself by the fraction `alphas`."""
    is_valid = get_valid_mask(values)
    return scan_linear_recurrence(segments, np.where(is_valid, 1 - alphas, 1), np.where(is_valid, alphas * values, 0))


def compute_ages(segments: Segments, values: np.ndarray) -> np.ndarray:
    """Return, for each row of `values`, the number of rows from its segment's first non-null value through that row."""
    rows = np.arange(segments.size)
    valid_rows = np.append(np.flatnonzero(get_valid_mask(values)), segments.size)
    return rows + 1 - segments.repeat(valid_rows[np.searchsorted(valid_rows, segments.starts)])


def compute_weighted_sum(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the dot product of `weights` and each trailing window of `values`, with nulls as zeros."""
    padded = np.concatenate([np.zeros(len(weights)), np.where(get_valid_mask(values), values, 0)])
    return np.correlate(padded, weights)[1:]


def compute_weighted_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    is_valid = get_valid_mask(values)
    return compute_weighted_sum(values, weights) / (
        weights.sum() if is_valid.all() else compute_weighted_sum(is_valid * 1.0, weights)
    )


def sma(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    return set_null_where(
        Ranges(segments.get_window_starts(window)).mean(values), compute_ages(segments, values) < window
    )


def wma(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    return set_null_where(
        compute_weighted_mean(values, np.arange(1.0, window + 1)), compute_ages(segments, values) < window
    )


def trima(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    return sma(segments, sma(segments, values, window // 2 + 1), (window + 1) // 2)


def gema(segments: Segments, values: np.ndarray, window: int, alpha: float) -> np.ndarray:
    """Return the exponential average of `values` seeded by the first window's mean, in which value n has weight 1/n."""
    age = compute_ages(segments, values)
    warmup_rows = np.flatnonzero((age > 0) & (age <= window))
    valid_counts = np.cumsum(get_valid_mask(values[warmup_rows]))
    alphas = np.full(len(values), alpha)
    alphas[warmup_rows] = 1 / (valid_counts + 1 - valid_counts[np.arange(len(warmup_rows)) + 1 - age[warmup_rows]])
    return set_null_where(smooth_exponentially(segments, values, alphas), age < window)


def ema(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    return gema(segments, values, window, 2 / (window + 1))


def compute_warmup_ema(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    age = compute_ages(segments, values)
    return set_null_where(smooth_exponentially(segments, values, 2 / (np.clip(age - 1, 1, window) + 1)), age < 1)


def wilder(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    return gema(segments, values, window, 1 / window)


def dema(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    once = ema(segments, values, window)
    return 2 * once - ema(segments, once, window)


def tema(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    once = ema(segments, values, window)
    twice = ema(segments, once, window)
    return 3 * (once - twice) + ema(segments, twice, window)


def t3(segments: Segments, values: np.ndarray, window: int, factor: float = 1) -> np.ndarray:
    """Return a binomial combination of the third to sixth iterated exponential averages of `values`."""
    values = ema(segments, ema(segments, values, window), window)
    result = np.zeros(len(values))
    for step in range(4):
        values = ema(segments, values, window)
        result += math.comb(3, step) * (1 + factor) ** (3 - step) * (-factor) ** step * values
    return result


def kama(segments: Segments, values: np.ndarray, window: int) -> np.ndarray:
    """Return an average of `values` whose smoothing factor grows with the ratio of net to total change in `window`."""
    age = compute_ages(segments, values)
    net_change = np.abs(values - segments.shift(values, window, np.nan))
    total_change = Ranges(segments.get_window_starts(window)).compute_sum(
        np.abs(values - segments.shift(values, 1, np.nan))
    )
    efficiency = np.where(total_change > net_change, net_change / total_change, 1)
    alphas = np.where(age > window, (efficiency * (KAMA_FAST - KAMA_SLOW) + KAMA_SLOW) ** 2, 1)
    return set_null_where(smooth_exponentially(segments, values, alphas), age <= window)


def fit_linear_trend(segments: Segments, values: np.ndarray, window: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the least-squares intercept and slope of each `window` rows of `values`, with the first row at time 0."""
    middle = (window - 1) / 2
    times = np.arange(window) - middle
    slope = set_null_where(
        compute_weighted_sum(values, times) / (times @ times), compute_ages(segments, values) < window
    )
    return Ranges(segments.get_window_starts(window)).mean(np.nan_to_num(values)) - slope * middle, slope


class ExponentialWeights:
    """Weights that decay by `decay_factor` from each row to the next, as in pandas' `ewm`."""

    def __init__(
        self, segments: Segments, is_valid: np.ndarray, decay_factor: np.ndarray | float, adjust: bool, skip_nulls: bool
    ) -> None:
        self.segments, self.is_valid = segments, is_valid
        self.count = Cumulative(segments).count_true(is_valid)
        row_decay = np.where(is_valid, decay_factor, 1) if skip_nulls else decay_factor
        if adjust:
            self.alphas = 1 / scan_linear_recurrence(segments, row_decay, is_valid * 1.0)
            return
        # The history has weight 1 just after each non-null value, and decays from there.
        history_weight = decay_factor if is_valid.all() else row_decay * self._compute_decay_since_valid(row_decay)
        self.alphas = np.where(self.count > 1, (1 - decay_factor) / (history_weight + (1 - decay_factor)), 1)

    def compute_mean(self, values: np.ndarray) -> np.ndarray:
        return smooth_exponentially(self.segments, values, self.alphas)

    def compute_covariance(self, x: np.ndarray, y: np.ndarray, biased: bool) -> np.ndarray:
        alphas = np.where(self.is_valid, self.alphas, 0)
        decay_factor = 1 - alphas
        innovation = np.nan_to_num(self._compute_innovation(x))
        products = innovation * (innovation if y is x else np.nan_to_num(self._compute_innovation(y)))
        biased_covariance = scan_linear_recurrence(self.segments, decay_factor, decay_factor * alphas * products)
        if biased:
            return biased_covariance
        return set_null_where(
            biased_covariance / (1 - scan_linear_recurrence(self.segments, decay_factor**2, alphas**2)), self.count < 2
        )

    def _compute_innovation(self, values: np.ndarray) -> np.ndarray:
        shifted = values - Cumulative(self.segments).maximum(set_null_where(values, self.count > 1))
        return shifted - self.segments.shift(self.compute_mean(shifted), 1, 0)

    def _compute_decay_since_valid(self, row_decay: np.ndarray | float) -> np.ndarray:
        weights = scan_linear_recurrence(self.segments, np.where(self.is_valid, 0, row_decay), self.is_valid * 1.0)
        return self.segments.shift(weights, 1, 0)
