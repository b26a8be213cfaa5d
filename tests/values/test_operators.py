import itertools

import numpy as np
import pytest
from values.samples import NUMBERS, TIMES, TYPES, make_sample_vector

from jobdsl import Error
from jobdsl import values as v
from jobdsl.values import operators
from jobdsl.values.context import Context


@pytest.fixture(autouse=True)
def active_context():
    with Context().activate():
        yield


def assert_scalars_agree_with_vectors(operation, left, right):
    rows = np.array(list(itertools.product(range(len(left)), range(len(right)))))
    a, b = left.take(rows[:, 0]), right.take(rows[:, 1])
    for x, y, expected in zip(a, b, operation(a, b), strict=True):
        actual = operation(x, y)
        assert (v.typestr(actual), v.to_text(actual)) == (v.typestr(expected), v.to_text(expected)), (x, y)
    for y in right:
        assert v.are_equal(operation(left, y), operation(left, v.Vector.full(right.type, len(left), y))), y


@pytest.mark.parametrize("symbol", ["+", "-", "*", "/", "\\", "%", "<", "<=", "==", "!=", "&&", "||"])
def test_numeric_scalars_agree_with_vectors(symbol):
    for left, right in itertools.product(NUMBERS, [v.BOOL, v.INT, v.LONG, v.DOUBLE]):
        assert_scalars_agree_with_vectors(operators.BINARY[symbol], make_sample_vector(left), make_sample_vector(right))


@pytest.mark.parametrize("type", TIMES, ids=str)
def test_temporal_scalars_agree_with_vectors(type):
    steps = v.Vector.from_items(v.INT, [None, 0, 5, -100_000])
    for operation, other in (operators.add, steps), (operators.sub, steps), (operators.sub, make_sample_vector(type)):
        assert_scalars_agree_with_vectors(operation, make_sample_vector(type), other)


@pytest.mark.parametrize("target", [*NUMBERS, v.STRING], ids=str)
def test_scalar_casts_agree_with_vector_casts(target):
    for vector in map(make_sample_vector, TYPES):
        assert v.are_equal(
            v.Vector.from_items(target, [v.cast(item, target) for item in vector]), v.cast(vector, target)
        )


@pytest.mark.parametrize("type", TIMES, ids=str)
def test_times_are_read_as_they_are_written(type):
    assert v.are_equal(v.cast(v.cast(make_sample_vector(type), v.STRING), type), make_sample_vector(type))


def test_a_long_vector_that_wraps_to_null_stays_null():
    near_maximum = v.Vector.full(v.INT, 200_000, 2**31 - 2)
    wrapped = operators.add(operators.add(near_maximum, 1), 1)
    assert operators.add(wrapped, 1).get_null_mask().all()


def test_an_oversized_range_is_rejected():
    with pytest.raises(Error, match="do not fit in memory"):
        operators.seq(0, v.make_integer(2**40))
