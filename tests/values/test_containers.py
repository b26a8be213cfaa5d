import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from values.samples import fast_settings, vectors

from jobdsl import Error
from jobdsl import values as v
from jobdsl.values import arrow_conversion, factorize


def make_buffered_vector(items):
    """Return a vector of `items` with an unshared buffer, which it may write in place."""
    vector = v.pack_column(items)
    vector.put(0, items[0])
    return vector


@pytest.mark.parametrize(
    ("share", "read"),
    [
        (v.copy_value, list),
        (lambda x: x.slice(0, 3), list),
        (lambda x: v.Table.from_columns({"x": x}), lambda table: list(table.get_column("x"))),
        (lambda x: v.Matrix(x, 3, 1).data, lambda data: data[:, 0].tolist()),
        (arrow_conversion.to_arrow, lambda array: array.to_pylist()),
    ],
)
def test_a_write_does_not_affect_views_of_the_array(share, read):
    vector = make_buffered_vector([1, 2, 3])
    shared = share(vector)
    vector.put(1, 9)
    vector.append(4)
    assert (read(shared), list(vector)) == ([1, 2, 3], [1, 9, 3, 4])


def test_a_shortened_vector_does_not_overwrite_what_it_shared():
    vector = make_buffered_vector([1, 2, 3])
    shared = vector.copy()
    vector.truncate(1)
    vector.append(9)
    assert (list(shared), list(vector)) == ([1, 2, 3], [1, 9])


def test_large_batches_of_symbols_stay_encoded():
    column = v.Vector.full(v.SYMBOL, 2, "a")
    assert list(column) == ["a", "a"]
    column.append(v.Vector.full(v.STRING, 200, "b"))
    assert column.is_encoded
    assert list(column) == ["a"] * 2 + ["b"] * 200


def test_copies_append_independently():
    first = v.pack_column([1])
    first.append(2)
    second = first.copy()
    first.append(3)
    second.append(4)
    assert (list(first), list(second)) == ([1, 2, 3], [1, 2, 4])


def test_repeated_writes_rarely_reallocate():
    vector, reallocations = v.pack_column([0]), 0
    for number in range(2000):
        address = vector.data.ctypes.data
        vector.append(number)
        vector.put(0, number)
        reallocations += address != vector.data.ctypes.data
    assert reallocations < 20


@pytest.mark.parametrize(
    "pack", [lambda x: v.cast(x, v.SYMBOL), lambda x: arrow_conversion.from_arrow(arrow_conversion.to_arrow(x))]
)
def test_encoded_strings_behave_as_unencoded_ones(pack):
    packed = pack(v.pack_column(["a", "", "b"]))
    before = packed.copy()
    assert list(packed.take(np.array([2, -1, 9, 0]))) == ["b", "", "", "a"]
    assert packed.get_null_mask().tolist() == [False, True, False]
    packed.put(1, "c")
    packed.append("d")
    assert (list(packed), len(packed), packed.has_nulls, list(before)) == (list("acbd"), 4, False, ["a", "", "b"])


def test_a_failed_append_leaves_the_table_unchanged():
    table = v.Table.from_columns({"n": v.pack_column([1]), "px": v.pack_column([1.5])})
    with pytest.raises(Error, match="Column 'px': Cannot convert STRING to DOUBLE"):
        table.append(v.Table.from_columns({"n": v.pack_column([2]), "px": v.pack_column(["x"])}))
    assert [len(column) for column in table.columns] == [1, 1]


def test_a_keyed_table_replaces_rows():
    table = v.Table(["k", "n"], [v.pack_column(["a", "b"]), v.pack_column([1, 2])], keys=["k"])
    assert table.append(v.Table.from_columns({"k": v.pack_column(["c", "a", "c"]), "n": v.pack_column([3, 4, 5])})) == 1
    assert [list(column) for column in table.columns] == [["a", "b", "c"], [4, 2, 5]]


def make_sort_keys(vector):
    return [(0,) if v.is_null(item) else (1, v.get_raw(item)) for item in vector]


key_columns = st.integers(0, 12).flatmap(lambda size: st.lists(vectors(size), min_size=1, max_size=3))


@fast_settings
@given(key_columns)
def test_groups_are_numbered_by_first_appearance(columns):
    rows = list(zip(*map(make_sort_keys, columns), strict=True))
    distinct = list(dict.fromkeys(rows))
    groups = v.group_rows(columns)
    assert groups.codes.tolist() == [distinct.index(row) for row in rows]
    assert groups.first.tolist() == [rows.index(row) for row in distinct]
    assert groups.order.tolist() == sorted(range(len(rows)), key=groups.codes.__getitem__)
    assert factorize.find_rows(columns, columns).tolist() == [rows.index(row) for row in rows]


@fast_settings
@given(key_columns, st.lists(st.booleans(), min_size=3, max_size=3))
def test_sorts_are_stable_with_null_smallest(columns, directions):
    directions, expected = directions[: len(columns)], list(range(len(columns[0])))
    for column, ascending in reversed(list(zip(columns, directions, strict=True))):
        expected.sort(key=make_sort_keys(column).__getitem__, reverse=not ascending)
    assert v.argsort_rows(columns, directions).tolist() == expected


@pytest.mark.parametrize("type", [v.LONG, v.DOUBLE, v.STRING], ids=str)
def test_long_vectors_group_as_short_ones_do(type):
    short = v.cast(v.Vector.from_items(v.LONG, [v.make_integer(2**50), None, 3, None, 3]), type)
    long = v.Vector(type, np.tile(short.data, 5000))
    assert v.group_rows([long]).codes.tolist() == [0, 1, 2, 1, 2] * 5000
