"""Vectors of every type, with nulls and ties, for the property tests."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st

from jobdsl import values as v

fast_settings = settings(max_examples=60, derandomize=True, deadline=None, database=None)

NUMBERS = [v.BOOL, v.CHAR, v.SHORT, v.INT, v.LONG, v.FLOAT, v.DOUBLE]
TIMES = [v.DATE, v.MONTH, v.DATEHOUR, v.DATETIME, v.TIMESTAMP, v.NANOTIMESTAMP, v.MINUTE, v.SECOND, v.TIME, v.NANOTIME]
TYPES = [*NUMBERS, *TIMES, v.STRING, v.SYMBOL]


def list_raw_values(type):
    if type.is_text:
        return ["", "a", "b", "B", "né", "a b"]
    if type.is_floating:
        return [type.null, 0.0, -0.0, 0.5, -2.5, 3.0, float(np.finfo(type.dtype).max)]
    if type.is_temporal:
        return [type.null, *(24_000 * (type is v.MONTH) + count for count in (0, 1, 59, 1400))]
    return [type.null, 0, 1] if type is v.BOOL else [type.null, 0, 1, -1, 7, -type.null - 1, type.null + 1]


def make_sample_vector(type):
    return v.Vector(type, np.array(list_raw_values(type), type.dtype))


@st.composite
def vectors(draw, size, types=TYPES):
    pool = make_sample_vector(draw(st.sampled_from(types)))
    positions = draw(st.lists(st.integers(0, len(pool) - 1), min_size=size, max_size=size))
    return pool.take(np.array(positions, int))
