"""Linear recurrences, in which each row depends on the previous one."""

import numpy as np

from jobdsl.compute.jit import Kernel
from jobdsl.compute.segments import Segments
from jobdsl.compute.threads import map_segments


@Kernel
def _scan_segments(addends: np.ndarray, decay: np.ndarray, offsets: np.ndarray, levels: np.ndarray) -> None:
    for segment in range(len(offsets) - 1):
        level = 0.0
        for row in range(offsets[segment], offsets[segment + 1]):
            levels[row] = level = decay[row if len(decay) > 1 else 0] * level + addends[row]


def scan_linear_recurrence(segments: Segments, decay: np.ndarray | float, addends: np.ndarray) -> np.ndarray:
    """Return `y[i] = decay[i] * y[i - 1] + addends[i]` within each of `segments`. Neither input may hold nulls."""
    factors = np.atleast_1d(np.asarray(decay, np.float64))
    levels = np.empty(len(addends))
    offsets = segments.offsets
    map_segments(lambda part: _scan_segments(addends, factors, offsets[part.start : part.stop + 1], levels), offsets)
    return levels
