"""Search in sorted times per group, for as-of joins and time windows."""

import numpy as np

from jobdsl.compute.jit import Kernel
from jobdsl.compute.threads import map_chunks


@Kernel
def _search_segments(
    targets: np.ndarray, codes: np.ndarray, times: np.ndarray, offsets: np.ndarray, cursors: np.ndarray, out: np.ndarray
) -> None:
    """Gallop from the end of the group's previous search, since `targets` are usually ascending too."""
    for row in range(len(targets)):
        group = np.uint32(codes[row])
        time = targets[row]
        low, high, cursor = offsets[group], offsets[group + 1], cursors[group]
        if cursor > low and times[np.uint64(cursor - 1)] > time:
            high = cursor - 1
        else:
            low = cursor
            step = 1
            while low + step <= high and times[np.uint64(low + step - 1)] <= time:
                low, step = low + step, 2 * step
            high = min(high, low + step - 1)
        while low < high:
            middle = (low + high) >> 1
            low, high = (middle + 1, high) if times[np.uint64(middle)] <= time else (low, middle)
        out[row] = cursors[group] = low


def find_first_after(times: np.ndarray, offsets: np.ndarray, codes: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the index of the first time after each `targets[i]` in segment `codes[i]`, or that segment's end."""
    times, offsets, targets = (array.astype(np.int64, copy=False) for array in (times, offsets, targets))
    codes = codes.astype(np.int32, copy=False)
    indices = np.empty(len(targets), np.int32)
    map_chunks(
        lambda chunk: _search_segments(targets[chunk], codes[chunk], times, offsets, offsets.copy(), indices[chunk]),
        len(targets),
    )
    return indices
