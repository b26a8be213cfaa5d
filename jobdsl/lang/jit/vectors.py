"""Operations on vectors and ranges, compiled by Numba."""

import math

import numpy as np

from jobdsl.compute.jit import register_jitable
from jobdsl.lang.jit.layout import (
    CAPACITY,
    DOUBLE,
    FLOAT,
    INT,
    ITEMS,
    LONG,
    NULL,
    SIZE,
    VECTOR,
    VOID,
)
from jobdsl.lang.jit.native_bridge import (
    Call,
    Tagged,
    call_interpreter,
    is_float,
    is_unlikely,
    load_element,
    retain_value,
    set_tag,
    store_element,
)
from jobdsl.lang.jit.scalars import convert_number, get_bit_width, is_in_range, is_integer, is_number, make_integer


@register_jitable
def get_size(call: Call, site: int, x: Tagged) -> Tagged:
    """Return `size(x)`."""
    return INT, load_element(x[1], SIZE, np.int64) if x[0] >= VECTOR else call_interpreter(call, site, x, x, x)[1], 0.0


@register_jitable
def get_item(call: Call, site: int, vector: Tagged, key: Tagged) -> Tagged:
    """Return `vector[key]`, or null if `key` is out of range."""
    if (vector[0] < VECTOR) | (not is_integer(key[0])):
        return call_interpreter(call, site, vector, key, key)
    tag = vector[0] - VECTOR
    items = load_element(vector[1], ITEMS, np.int64)
    index = key[1]
    if is_unlikely(np.uint64(index) >= np.uint64(load_element(vector[1], SIZE, np.int64))):
        return (tag, 0, math.nan) if is_float(tag) else (tag, NULL, 0.0)
    if is_float(tag):
        return (
            tag,
            0,
            load_element(items, index, np.float64)
            if tag == DOUBLE
            else np.float64(load_element(items, index, np.float32)),
        )
    if get_bit_width(tag) > 16:
        return make_integer(
            tag,
            load_element(items, index, np.int64) if get_bit_width(tag) == 64 else load_element(items, index, np.int32),
        )
    return make_integer(
        tag, load_element(items, index, np.int16) if get_bit_width(tag) == 16 else load_element(items, index, np.int8)
    )


@register_jitable
def _try_write_item(vector: Tagged, index: int, x: Tagged) -> bool:
    """Write `x` at `index` of `vector` and return True, or return False if the interpreter must do it."""
    tag = vector[0] - VECTOR
    is_compatible = (x[0] == tag) | (is_number(x[0]) & is_number(tag) & is_in_range(x, tag))
    if is_unlikely((not is_compatible) | (index >= load_element(vector[1], CAPACITY, np.int64))):
        return False
    x = convert_number(x, tag)
    items = load_element(vector[1], ITEMS, np.int64)
    number = NULL >> (64 - get_bit_width(tag)) if x[1] == NULL else x[1]
    if tag == DOUBLE:
        store_element(items, index, x[2])
    elif tag == FLOAT:
        store_element(items, index, np.float32(x[2]))
    elif get_bit_width(tag) == 64:
        store_element(items, index, number)
    elif get_bit_width(tag) == 32:
        store_element(items, index, np.int32(number))
    elif get_bit_width(tag) == 16:
        store_element(items, index, np.int16(number))
    else:
        store_element(items, index, np.int8(number))
    return True


@register_jitable
def set_item(call: Call, site: int, vector: Tagged, key: Tagged, x: Tagged) -> None:
    """Assign `vector[key] = x`."""
    is_in_bounds = vector[0] >= VECTOR and is_integer(key[0]) and 0 <= key[1] < load_element(vector[1], SIZE, np.int64)
    if not (is_in_bounds and _try_write_item(vector, key[1], x)):
        call_interpreter(call, site, vector, key, x)


@register_jitable
def append_item(call: Call, site: int, vector: Tagged, x: Tagged) -> Tagged:
    """Append `x` to `vector`, as `append!` does, and return `vector`."""
    if vector[0] >= VECTOR and _try_write_item(vector, load_element(vector[1], SIZE, np.int64), x):
        store_element(vector[1], SIZE, load_element(vector[1], SIZE, np.int64) + 1)
    else:
        call_interpreter(call, site, vector, x, x)
    return vector


@register_jitable
def take_snapshot(call: Call, site: int, x: Tagged) -> Tagged:
    """Return a copy of `x` for a `for` loop to iterate over."""
    return retain_value(call, site, x) if x[0] >= VECTOR else call_interpreter(call, site, x, x, x)


@register_jitable
def take(call: Call, site: int, x: Tagged, count: Tagged) -> Tagged:
    """Return `take(x, count)`, with a tag derived from the tag of `x`."""
    vector = call_interpreter(call, site, x, count, count)
    return set_tag(VECTOR + x[0], vector) if VOID < x[0] <= DOUBLE else vector


@register_jitable
def compute_range(call: Call, site: int, a: Tagged, b: Tagged, inclusive: bool) -> tuple[int, int, int, int]:
    """Return the tag, start, step and length of `a:b`, or of `a..b` if `inclusive`.

    `site` converts its first operand to the common type of both.
    """
    if not (is_integer(a[0]) & is_integer(b[0])) or a[1] == NULL or b[1] == NULL:
        tag, a, b = max(a[0], b[0]), call_interpreter(call, site, a, b, b), call_interpreter(call, site, b, a, a)
        tag = tag if tag <= LONG else a[0]
    else:
        tag = max(a[0], b[0])
    if a[1] == NULL:
        return tag, 0, 1, 0
    if a[1] <= b[1]:
        return tag, a[1], 1, b[1] - a[1] + inclusive
    return tag, a[1] - 1 + inclusive, -1, a[1] - b[1] + inclusive


BUILTINS = {"size_1": get_size, "take_2": take}
