"""Vectorizing scalar string functions."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jobdsl.errors import Error
from jobdsl.lazy import import_lazily
from jobdsl.values import (
    ANY,
    BLOB,
    CHAR,
    STRING,
    VOID,
    Type,
    Value,
    Vector,
    apply_elementwise,
    as_vector,
    cast,
    group_rows,
    make_scalar,
)
from jobdsl.values.threads import map_chunks
from jobdsl.values.vectors import MIN_ARROW_LENGTH

if TYPE_CHECKING:
    import pyarrow as pa

    from jobdsl.values import arrow_conversion
else:
    pa = import_lazily("pyarrow")
    arrow_conversion = import_lazily("jobdsl.values.arrow_conversion")

Text = str  # for use inside the built-ins whose own parameter is named `str`, as in DolphinDB

_SAMPLE_SIZE = 2000  # the number of elements sampled to estimate whether a long vector has duplicates


def check_text(x: Vector) -> Vector:
    """Return `x` as a string vector, converting CHAR and VOID. Raise `Error` for any other non-string type."""
    if x.type.is_text:
        return x
    if x.type not in (CHAR, VOID):
        raise Error(f"Expected text, not {x.type} values.")
    return cast(x, STRING)


def _can_hold_text(type: Type) -> bool:
    return type.is_text or type is ANY


def _expand_by_codes(results: Vector, codes: np.ndarray) -> Vector:
    if results.type.is_text:
        results.dictionary_encode()  # so that `take` copies dictionary codes, not strings
    return results.take(codes)


def apply_to_distinct(x: Vector, kernel: Callable[[Vector], Vector]) -> Vector:
    """Apply the expensive `kernel` to `x`, computing each distinct element only once if there are many duplicates."""
    if x.is_encoded:
        codes, strings = x.dictionary_encode()
        return _expand_by_codes(kernel(Vector(STRING, strings)), codes) if len(strings) < len(x) else kernel(x)
    if len(x) > _SAMPLE_SIZE and group_rows([x.slice(0, _SAMPLE_SIZE)]).count < 0.9 * _SAMPLE_SIZE:
        groups = group_rows([x])
        return _expand_by_codes(kernel(x.take(groups.first)), groups.codes)
    return kernel(x)


def map_text(
    x: Value,
    scalar_function: Callable[[str], Any],
    arrow_function: Callable[[Any], Any] | None = None,
    type: Type = STRING,
) -> Value:
    """Apply `scalar_function` to every string in `x`. Long vectors use the equivalent `arrow_function`, if any."""
    if isinstance(x, str):
        return make_scalar(BLOB, scalar_function(x)) if type is BLOB else scalar_function(x)

    def map_vector(strings: Vector) -> Vector:
        if arrow_function is None or len(strings) < MIN_ARROW_LENGTH:
            return Vector(type, np.array([*map(scalar_function, strings.data.tolist())], type.dtype))
        arrow_strings = arrow_conversion.to_arrow(strings).cast(pa.large_string())
        results = map_chunks(lambda chunk: arrow_function(arrow_strings[chunk].fill_null("")), len(arrow_strings))
        return as_vector(arrow_conversion.from_arrow(pa.chunked_array(results), type))

    def apply(vector: Vector) -> Vector:
        strings = check_text(vector)
        return (
            apply_to_distinct(strings, map_vector)
            if arrow_function is None or strings.is_encoded
            else map_vector(strings)
        )

    return apply_elementwise(apply, x, accepts=_can_hold_text)


def map_text_pairs(x: Value, y: Value, scalar_function: Callable[[str, Any], Any], type: Type) -> Value:
    """Apply `scalar_function` to each string in `x` and the corresponding element of `y`."""

    def map_vectors(strings: Vector, others: Vector) -> Vector:
        return Vector(
            type, np.frompyfunc(scalar_function, 2, 1)(check_text(strings).data, np.array(list(others), object))
        )

    return apply_elementwise(map_vectors, x, y, accepts=_can_hold_text)
